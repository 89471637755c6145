"""A regressor's intervals: their coverage in each fifth of the prediction, width and time."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import compose, ensemble, impute, linear_model, pipeline, preprocessing

import xai_torch as xt
from scripts.reproduction.calibration import parts
from scripts.reproduction.teachers import Lines

_FILES = {
    "California": ("california_housing.csv", "median_house_value", []),
    "Bike": ("bike_sharing_hourly.csv", "cnt", ["instant", "dteday", "casual", "registered"]),
    "Abalone": ("abalone.csv", "rings", []),
}
_KINDS: dict[str, dict[str, Any]] = {
    "Constant": {"difficulty": None, "bounds": None},
    '`"forest"`': {"difficulty": "forest", "bounds": None},
    "Default": {},
}


def _tables(folder: Path) -> Iterator[tuple[str, pd.DataFrame, Any]]:
    for name, (file, label, dropped) in _FILES.items():
        table = pd.read_csv(folder / file).drop(columns=dropped)
        yield name, table.drop(columns=label), table[label]
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(8000, 8))).add_prefix("x")
    yield "Equal errors", X, 2 * X["x0"] + X["x1"] + random.normal(size=len(X))


def _fitted(kind: str, X: pd.DataFrame, y: Any) -> Any:
    levels = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    steps = compose.make_column_transformer(
        (levels, list(X.select_dtypes(exclude="number"))), remainder=impute.SimpleImputer()
    )
    head = linear_model.LinearRegression()
    if kind == "Booster":
        head = ensemble.HistGradientBoostingRegressor(random_state=0)
    return xt.wrap(pipeline.make_pipeline(steps, head).fit(X, y), X)


def _figures(box: Any, calibration: Any, test: Any, **options: Any) -> list[float]:
    """Coverage, that of each fifth, the mean width, the share of negative ends, and seconds."""
    start = time.process_time()
    explainer = xt.CalibratedExplainer(box, *calibration, progress=False, **options)
    seconds = time.process_time() - start
    result = explainer.reliability(*test)
    assert result.coverage is not None and result.by_range is not None
    low, high = explainer.explain(test[0][:300]).prediction_interval.numpy().T
    return [
        result.coverage,
        *result.by_range["coverage"],
        (high - low).mean(),
        (low < 0).mean(),
        seconds,
    ]


def fifths(folder: Path, splits: int = 5) -> Lines:
    figures = ["Coverage", "By fifth, in %", "Mean width", "Below 0", "Seconds"]
    yield ["Data", "Model", "Intervals", *figures]
    for name, X, y in _tables(folder):
        for model in ("Booster", "Linear") if name in _FILES else ("Linear",):
            runs = []
            for seed in range(splits):
                train, calibration, test = parts(X, y, seed)
                box = _fitted(model, *train)
                runs.append([_figures(box, calibration, test, **one) for one in _KINDS.values()])
            for kind, means in zip(_KINDS, np.mean(runs, 0), strict=True):
                share, *parts_inside, width, negative, seconds = means.tolist()
                shown = " ".join(f"{100 * fifth:.0f}" for fifth in parts_inside)
                size = f"{width:,.0f}" if width > 100 else f"{width:.2f}"
                below = f"{negative:.0%}" if name in _FILES else ""
                yield [name, model, kind, share, shown, size, below, f"{seconds:.2f}"]


def few_rows(folder: Path, draws: int = 40) -> Lines:
    """The default beside constant intervals, over many small calibration sets of one booster."""
    yield ["Data", "Rows", "Adapted", "Coverage", "Its standard deviation", "Worst fifth"]
    for name, X, y in _tables(folder):
        train, (X_cal, y_cal), test = parts(X, y, 0)
        box = _fitted("Booster" if name in _FILES else "Linear", *train)
        for count in (200, 500):
            runs, adapted = [], 0
            for seed in range(draws):
                # The test rows are drawn anew too, or their own luck would stay in the mean.
                rows, labels = pd.concat([X_cal, test[0]]), pd.concat([y_cal, test[1]])
                order = np.random.default_rng(seed).permutation(len(rows))
                rows, labels = rows.iloc[order], labels.iloc[order]
                results: list[Any] = [
                    xt.CalibratedExplainer(
                        box, rows[:count], labels[:count], **_KINDS[kind]
                    ).reliability(rows[count:], labels[count:])
                    for kind in ("Constant", "Default")
                ]
                adapted += np.ptp(results[1].by_range["width"]) > 0.01 * results[1].width
                runs.append([[one.coverage, one.by_range["coverage"].min()] for one in results])
            shares, worst = np.transpose(runs, (2, 0, 1))
            pairs = shares.mean(0), shares.std(0), worst.mean(0)
            cells = [f"{before:.3f} → {after:.3f}" for before, after in pairs]
            yield [name, count, f"{adapted} of {draws}", *cells]
