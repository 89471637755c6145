"""Screening pairs, and fitting the surrogate."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import shapiq
import xgboost
from interpret.glassbox import ExplainableBoostingRegressor
from interpret.utils import measure_interactions
from sklearn.metrics import r2_score, roc_auc_score
from torch import nn

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, first_to_reach, named
from scripts.benchmarks.samples import Array, OnArrays, mlp
from trainers.experiment import Experiment
from trainers.synthetic import FUNCTIONS

_PAIRS = list(combinations(range(10), 2))
_NEARLY = 0.01

Scorer = Callable[[nn.Module, Array, int], Any]


def screening(setting: Setting) -> Iterator[Race]:
    """Each side takes the fewest rows that bring it within 0.01 of the best AUROC both reach."""
    tables = [function.table(20_000, 0).to_numpy() for function in FUNCTIONS.values()]
    cases = [(mlp(xy[:, :-1], xy[:, -1], 2000).to(setting.device), xy[:, :-1]) for xy in tables]
    truths = [
        [(f"x{i + 1}", f"x{j + 1}") in function.pairs for i, j in _PAIRS]
        for function in FUNCTIONS.values()
    ]

    def scores(scorer: Scorer, rows: int) -> list[Any]:
        return [scorer(net, x, rows) for net, x in cases]

    def auroc(found: list[Any]) -> float:
        return float(np.mean(list(map(roc_auc_score, truths, found))))

    def agreement(sizes: list[int], ours: Any, theirs: Any) -> str:
        finding = f"AUROC {auroc(ours):.3f} from {sizes[0]:,} rows; "
        finding += f"the peer's {auroc(theirs):.3f} from {sizes[1]:,}"
        return agreed(auroc(ours) > auroc(theirs) - _NEARLY, finding)

    quality = cache(lambda scorer, rows: auroc(scores(scorer, rows)))
    doubling = [2**k for k in range(2, 15)]
    for peer, scorer, ladder in (
        (named("interpret-core", "FAST"), _fast, doubling[6:]),
        (named("shapiq"), _shapiq, doubling[:4]),
    ):
        level = (
            min(max(quality(scorer, rows) for rows in ladder), quality(_secants, 2048)) - _NEARLY
        )
        sizes = [
            first_to_reach(level, partial(quality, side), steps)
            for side, steps in ((_secants, doubling), (scorer, ladder))
        ]
        sides = partial(scores, _secants, sizes[0]), partial(scores, scorer, sizes[1])
        yield Race(
            "Pair screening, MLPs of F1 to F10, at equal AUROC",
            peer,
            *sides,
            partial(agreement, sizes),
            4,
            20,
        )


def _secants(net: nn.Module, x: Array, rows: int) -> Any:
    pairs = [(f"x{i}", f"x{j}") for i, j in _PAIRS]
    return xt.MetaANOVA(net, x[: max(rows, 256)], samples=rows).score(pairs).cpu()


def _fast(net: nn.Module, x: Array, rows: int) -> Any:
    """The main effects come from least squares on hinges, far quicker than from boosting."""
    x, y = x[:rows], OnArrays(net)(x[:rows])
    hinges = np.maximum(
        x[..., None] - np.quantile(x, np.linspace(0, 0.875, 8), axis=0).T, 0
    ).reshape(rows, -1)
    hinges -= hinges.mean(0)
    additive = y.mean() + hinges @ np.linalg.solve(hinges.T @ hinges, hinges.T @ y)
    strengths = dict(
        measure_interactions(
            x, y, init_score=additive, feature_types=["continuous"] * 10, objective="rmse"
        )
    )
    return [strengths[pair] for pair in _PAIRS]


def _shapiq(net: nn.Module, x: Array, rows: int) -> Any:
    explainer = shapiq.TabularExplainer(
        OnArrays(net), x[-256:], index="SII", sample_size=4, random_state=0
    )
    found = [explainer.explain(row, budget=256) for row in x[:rows]]
    return np.square([[values[pair] for pair in _PAIRS] for values in found]).mean(0)


def california(setting: Setting) -> tuple[Any, Any, xt.BlackBox]:
    split = Experiment(
        data=str(setting.data / "california_housing.csv"), label="median_house_value"
    ).split()
    options = {
        "max_depth": 6,
        "learning_rate": 0.1,
        "enable_categorical": True,
        "n_jobs": setting.threads,
    }
    teacher = xgboost.XGBRegressor(n_estimators=300, **options).fit(split.X, split.y)
    return split, teacher, xt.wrap(teacher, split.X, device=setting.device)


def copy(setting: Setting) -> Iterator[Race]:
    """Each side takes its fewest steps to the same held-out R². Ours includes the screening."""
    split, teacher, box = california(setting)
    level = 0.96

    def ours(steps: int) -> Any:
        return (
            xt.MetaANOVA(box, split.X, progress=False)
            .fit(held_out=split.X_test, steps=steps)
            .predict(split.X_test)
            .cpu()
        )

    def theirs(rounds: int) -> Any:
        quick = {
            "outer_bags": 1,
            "smoothing_rounds": 0,
            "interaction_smoothing_rounds": 0,
            "validation_size": 0,
        }
        ebm = ExplainableBoostingRegressor(
            interactions=36, learning_rate=0.25, max_rounds=rounds, n_jobs=setting.threads, **quick
        )
        return ebm.fit(split.X, pd.Series(teacher.predict(split.X))).predict(split.X_test)

    def fidelity(predicted: Any) -> float:
        return float(r2_score(teacher.predict(split.X_test), predicted))

    steps = first_to_reach(
        level, lambda count: fidelity(ours(count)), [375, 500, 750, 1000, 1500, 2000, 3000, 6000]
    )
    rounds = first_to_reach(
        level, lambda count: fidelity(theirs(count)), [5, 7, 10, 15, 20, 30, 50, 100, 200, 500]
    )

    def agreement(mine: Any, other: Any) -> str:
        finding = f"R² {fidelity(mine):.3f} in {steps:,} steps; "
        finding += f"the peer's {fidelity(other):.3f} in {rounds} rounds"
        return agreed(min(fidelity(mine), fidelity(other)) >= level, finding)

    sides = partial(ours, steps), partial(theirs, rounds)
    yield Race(
        "NIM fit, California, at equal fidelity",
        named("interpret-core", "EBM"),
        *sides,
        agreement,
        1,
        5,
        box.core,
    )
