"""Our own time and working memory when one size grows tenfold."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from scripts.benchmarks.race import Setting, duration, peak_bytes, seconds
from scripts.benchmarks.samples import labels, mlp, table

Work = Callable[[], Any]


def growth(setting: Setting) -> Iterator[list[str]]:
    @cache
    def net(d: int) -> tuple[xt.BlackBox, Any, Any]:
        x, y = table(200_000 if d == 20 else 5000, d)
        return (
            xt.wrap(mlp(x, labels(y), 200), x[:2000], output="logit", device=setting.device),
            x,
            labels(y),
        )

    @cache
    def trees(leaves: int, single: bool) -> tuple[xt.BlackBox, Any]:
        x, y = table(100_000, 20)
        tree = DecisionTreeClassifier(max_leaf_nodes=leaves, random_state=0)
        model = (
            tree.fit(x, labels(y))
            if single
            else HistGradientBoostingRegressor(
                max_iter=leaves // 64, max_leaf_nodes=64, max_depth=6, early_stopping=False
            ).fit(x, y)
        )
        return xt.wrap(model, x, device=setting.device), x

    def shapley(rows: int = 10, d: int = 20) -> Work:
        box, x, _ = net(d)
        return partial(xt.LogicSHAP(box, x[:2000], background=10).explain, x[:rows])

    def tree_shapley(rows: int = 1000, leaves: int = 6400) -> Work:
        box, x = trees(leaves, False)
        return partial(xt.LogicSHAP(box, x).explain, x[:rows])

    def sampled(rows: int = 10, d: int = 20) -> Work:
        box, x, _ = net(d)
        return partial(xt.PAXp(box, x[:2000]).explain, x[:rows])

    def tree_reasons(rows: int = 1000, leaves: int = 1000) -> Work:
        box, x = trees(leaves, True)
        return partial(xt.PAXp(box, x).explain, x[:rows])

    def screening(d: int) -> Work:
        box, x, _ = net(d)
        return lambda: xt.MetaANOVA(box, x[:2000]).screen()

    def calibrated(kind: Any, rows: int = 1000, d: int = 20, calibration: int = 2000) -> Work:
        box, x, y = net(d)
        return lambda: kind(box, x[:calibration], y[:calibration]).explain(x[-rows:])

    local, fast = (
        partial(calibrated, xt.CalibratedExplainer),
        partial(calibrated, xt.FastCalibratedExplainer),
    )
    cases: list[tuple[str, Callable[..., Work], dict[str, int]]] = [
        ("Shapley, MLP", shapley, {"rows": 30, "d": 20}),
        ("Shapley, boosted trees", tree_shapley, {"rows": 2000, "leaves": 6400}),
        ("Reasons, MLP", sampled, {"rows": 20, "d": 10}),
        ("Reasons, one tree", tree_reasons, {"rows": 2000, "leaves": 1000}),
        ("Screening, MLP", screening, {"d": 20}),
        ("Calibrated, with its set-up", local, {"rows": 10_000, "d": 20, "calibration": 2000}),
        ("Fast calibrated, with its set-up", fast, {"rows": 10_000, "d": 20, "calibration": 2000}),
    ]
    nouns = {"d": "features", "calibration": "calibration rows"}
    yield [
        "Job",
        "From",
        "Time",
        "At ten times that",
        "Time grows",
        "Memory added",
        "Of that, the result",
    ]
    for job, build, sizes in cases:
        for name, size in sizes.items():
            works = [build(**{name: size * factor}) for factor in (1, 10)]
            results = [_result_bytes(work()) for work in works]
            added = [peak - before for before, peak in map(peak_bytes, works)]
            times = list(map(seconds, works))
            memory = (
                "{:.0f} to {:.0f} MB".format(*(amount / 1e6 for amount in pair))
                for pair in (added, results)
            )
            yield [
                job,
                f"{size:,} {nouns.get(name, name)}",
                *map(duration, times),
                f"{times[1] / times[0]:.1f}×",
                *memory,
            ]


def _result_bytes(result: Any) -> int:
    return sum(getattr(field, "nbytes", 0) for field in vars(result).values())
