"""How close sampled Shapley values come to those over all of the data."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import xai_torch as xt

Array = NDArray[Any]
_ROWS, _SEEDS, _DATA_ROWS = 8, 10, 20_000


def over_all_rows(predict: Callable[[Array], Array], data: Array, count: int) -> Array:
    """The first rows' values from one permutation and its reverse for every data row.

    A small table is repeated, so that there are about 20,000 orders.
    """
    others = np.tile(data, (max(1, _DATA_ROWS // len(data)), 1))
    random, (size, d) = np.random.default_rng(0), others.shape
    start, values = predict(others), np.zeros((count, d))
    for row, found in zip(data, values, strict=False):
        orders = random.permuted(np.tile(np.arange(d), (size, 1)), axis=1)
        for order in (orders, orders[:, ::-1]):
            mixed, before = others.copy(), start
            for features in order.T:
                mixed[np.arange(size), features] = row[features]
                after = predict(mixed)
                found += np.bincount(features, after - before, d) / (2 * size)
                before = after
    return values


def backgrounds(folder: Path) -> Iterator[list[Any]]:
    yield [
        "Table",
        "Model",
        "Error by default",
        "Covered",
        "Error with `background=100`",
        "Covered",
    ]
    for table_name, model_name, model, X in _models(folder):
        box = xt.wrap(model, X)
        truth = over_all_rows(partial(_last_output, box), box.schema.encode(X).numpy(), _ROWS)
        options: dict[str, Any] = (
            {} if box.classes is None else {"scale": "probability", "target": box.classes[-1]}
        )
        cells = [table_name, model_name]
        # With 100 rows the coalitions add almost no error, so a smaller budget only saves time.
        for chosen in (options, options | {"background": 100, "budget": 256}):
            explainers = (
                xt.LogicSHAP(box, X, **chosen, random_state=seed) for seed in range(_SEEDS)
            )
            runs = [explainer.explain(X[:_ROWS]) for explainer in explainers]
            errors = np.array([run.values.numpy() - truth for run in runs])
            error = (np.linalg.norm(errors, axis=-1) / np.linalg.norm(truth, axis=-1)).mean()
            covered = np.abs(errors) <= 2 * np.array([run.stderr.numpy() for run in runs])
            cells += [f"{error:.1%}", f"{covered[:, truth != 0].mean():.0%}"]
        yield cells


def _models(folder: Path) -> Iterator[tuple[str, str, Any, pd.DataFrame]]:
    for name, file, label in (
        ("Adult", "adult.csv", "income"),
        ("German credit", "german_credit.csv", "credit_risk"),
    ):
        X, y = _table(folder / file, label)
        yield (
            name,
            "Boosted trees, the probability",
            HistGradientBoostingClassifier(random_state=0).fit(X, y),
            X,
        )
    X, y = _table(folder / "california_housing.csv", "median_house_value")
    X = X.select_dtypes("number").fillna(0)
    net = make_pipeline(
        StandardScaler(), MLPRegressor(hidden_layer_sizes=(64, 64), max_iter=20, random_state=0)
    )
    yield "California", "MLP", net.fit(X, y / 1e5), X
    yield (
        "California",
        "20 trees of full depth",
        RandomForestRegressor(20, random_state=0).fit(X, y),
        X,
    )


def _table(path: Path, label: str) -> tuple[pd.DataFrame, Any]:
    table = (
        pd.read_csv(path)
        .drop(columns="split", errors="ignore")
        .sample(frac=1, random_state=0)[:_DATA_ROWS]
    )
    X = table.drop(columns=label)
    return X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category")), table[label]


def _last_output(box: xt.BlackBox, rows: Array) -> Array:
    raw = box(torch.from_numpy(rows))
    return np.asarray((raw if box.classes is None else box.outputs.probabilities(raw))[:, -1])
