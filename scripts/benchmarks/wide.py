"""Our own time on ten times the features or the classes, from the bare model and its frame."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from sklearn.linear_model import LogisticRegression

import xai_torch as xt
from scripts.benchmarks.race import Setting, duration, peak_bytes
from scripts.benchmarks.samples import Array, labels, mlp

_ROWS, _CALIBRATION_ROWS, _CLASS_FEATURES = 2000, 5000, 50
_TREES, _LINEAR, _MLP = "50 trees of depth 3", "a logistic regression", "a torch MLP"
Work = Callable[[], Any]


def wide(setting: Setting) -> Iterator[list[str]]:
    @cache
    def fitted(kind: str, d: int) -> tuple[Any, pd.DataFrame]:
        X, y = _table(d)
        if kind == _MLP:
            return mlp(X.to_numpy(), y, 200), X
        trees = xgboost.XGBClassifier(n_estimators=50, max_depth=3, n_jobs=setting.threads)
        return (trees if kind == _TREES else LogisticRegression(C=0.01)).fit(X, y), X

    def box(kind: str, d: int) -> xt.BlackBox:
        output = "logit" if kind == _MLP else None
        return xt.wrap(*fitted(kind, d), output=output, device=setting.device)

    def screening(kind: str, d: int) -> Work:
        X = fitted(kind, d)[1]
        return lambda: xt.MetaANOVA(box(kind, d), X, progress=False).screen()

    def reason(kind: str, d: int) -> Work:
        X = fitted(kind, d)[1]
        return lambda: xt.PAXp(box(kind, d), X, progress=False).explain(X[:1])

    def fast_start(classes: int) -> Work:
        x, y = _clusters(classes)
        model = LogisticRegression().fit(x[_CALIBRATION_ROWS:], y[_CALIBRATION_ROWS:])
        x, y = x[:_CALIBRATION_ROWS], y[:_CALIBRATION_ROWS]
        wrapped = partial(xt.wrap, model, x, device=setting.device)
        return lambda: xt.FastCalibratedExplainer(wrapped(), x, y, progress=False)

    cases: list[tuple[str, Callable[[int], Work], int, str]] = []
    for kind in (_TREES, _LINEAR, _MLP):
        cases.append((f"Screening, {kind}", partial(screening, kind), 200, "features"))
        cases.append((f"One row's reason, {kind}", partial(reason, kind), 200, "features"))
    cases.append((f"The fast calibrated method's start, {_LINEAR}", fast_start, 10, "classes"))
    yield ["Job, with set-up", "From", "Time", "At ten times that", "Time grows", "Peak memory"]
    for job, build, size, noun in cases:
        small, large = build(size), build(10 * size)
        small()
        (first, _), (second, peak) = _measured(small), _measured(large)
        growth = f"{second / first:.1f}×"
        yield [job, f"{size} {noun}", duration(first), duration(second), growth, f"{peak:.2f} GB"]


def _measured(work: Work) -> tuple[float, float]:
    """The seconds of one run, and its peak memory in GB."""
    times = []

    def timed() -> None:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)

    peak = peak_bytes(timed)[1]
    return times[0], peak / 1e9


def _table(d: int) -> tuple[pd.DataFrame, Array]:
    """Ten features decide the label, two of them as a product. The others are noise."""
    x = np.random.default_rng(0).normal(size=(_ROWS, d)).astype(np.float32)
    y = labels(x[:, 0] + x[:, 1] * x[:, 2] + x[:, 3:10].sum(1) / 2)
    return pd.DataFrame(x).add_prefix("x"), y


def _clusters(classes: int) -> tuple[Array, Array]:
    random = np.random.default_rng(0)
    y = random.integers(classes, size=2 * _CALIBRATION_ROWS)
    centres = random.normal(size=(classes, _CLASS_FEATURES)) / 2
    return centres[y] + random.normal(size=(len(y), _CLASS_FEATURES)), y
