"""False alarms and misses of the check for training rows and swapped classes."""

import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import (
    compose,
    ensemble,
    impute,
    linear_model,
    neighbors,
    neural_network,
    pipeline,
    preprocessing,
    tree,
)
from xgboost import XGBClassifier, XGBRegressor

import xai_torch as xt
from scripts.reproduction.teachers import Lines
from xai_torch.apps.label_check import require_honest_labels

_SEED, _MAX_TRAINING_ROWS, _FILE_ROWS, _SMALL_FILE_ROWS = 1, 10_000, 2000, 300
# The label, whether it is a class, and the columns to leave out.
_TABLES = {
    "titanic": ("Survived", True, ["PassengerId", "Name", "Ticket", "Cabin"]),
    "german_credit": ("credit_risk", True, []),
    "adult": ("income", True, ["split"]),
    "abalone": ("rings", False, []),
    "california_housing": ("median_house_value", False, []),
    "bike_sharing_hourly": ("cnt", False, ["instant", "dteday", "casual", "registered"]),
    "letter_recognition": ("letter", True, []),
}
_FOREST = {"n_estimators": 30, "random_state": 0}
_FAMILIES: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "Unpruned tree": (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor, {"random_state": 0}),
    "Extra trees": (ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor, _FOREST),
    "Random forest": (ensemble.RandomForestClassifier, ensemble.RandomForestRegressor, _FOREST),
    "XGBoost": (XGBClassifier, XGBRegressor, {"n_jobs": 1}),
    "LightGBM": (LGBMClassifier, LGBMRegressor, {"n_jobs": 1, "verbose": -1}),
    "MLP": (
        neural_network.MLPClassifier,
        neural_network.MLPRegressor,
        {"max_iter": 100, "random_state": 0},
    ),
    "5 nearest neighbours": (neighbors.KNeighborsClassifier, neighbors.KNeighborsRegressor, {}),
    "Linear": (linear_model.LogisticRegression, linear_model.Ridge, {}),
}


def labels(folder: Path) -> Lines:
    yield ["Model", "False alarms", "Training rows found", "Largest overfit missed", "Swaps found"]
    for family, (classifier, regressor, options) in _FAMILIES.items():
        counts, missed = Counter[str](), []
        for X, y, has_classes in _tables(folder):
            end = min(int(0.7 * len(X)), _MAX_TRAINING_ROWS)
            model = _fitted((classifier if has_classes else regressor)(**options), X[:end], y[:end])
            box = xt.wrap(model, X)
            trained, unseen = slice(end), slice(end, end + _FILE_ROWS)
            for rows in (
                [unseen, slice(-_SMALL_FILE_ROWS, None)] if len(X) > 2 * _FILE_ROWS else [unseen]
            ):
                counts.update(honest=1, alarms=bool(_refusal(box, X[rows], y[rows])))
            if "trained on" in _refusal(box, X[trained], y[trained]):
                counts.update(found=1)
            else:
                missed.append(_loss(box, X[unseen], y[unseen]) / _loss(box, X[trained], y[trained]))
            if has_classes:
                swapped = y[unseen].replace({0: 1, 1: 0})
                counts.update(swaps=1, swaps_found="swapped" in _refusal(box, X[unseen], swapped))
        yield [
            family,
            f"{counts['alarms']} of {counts['honest']}",
            f"{counts['found']} of {len(_TABLES)}",
            f"{max(missed):.1f}×" if missed else "",
            f"{counts['swaps_found']} of {counts['swaps']}",
        ]


def _tables(folder: Path) -> Iterator[tuple[pd.DataFrame, "pd.Series[Any]", bool]]:
    for name, (label, has_classes, dropped) in _TABLES.items():
        table = pd.read_csv(folder / f"{name}.csv").drop(columns=dropped)
        table = table.sample(frac=1, random_state=_SEED, ignore_index=True)
        y = table.pop(label)
        yield (
            table,
            pd.Series(pd.factorize(y, sort=True)[0]) if has_classes else (y - y.mean()) / y.std(),
            has_classes,
        )


def _fitted(head: Any, X: pd.DataFrame, y: Any) -> Any:
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    steps = compose.make_column_transformer(
        (encoder, list(X.select_dtypes(exclude="number"))), remainder=numbers
    )
    with warnings.catch_warnings(action="ignore"):
        return pipeline.make_pipeline(steps, head).fit(X, y)


def _refusal(box: Any, X: pd.DataFrame, y: Any) -> str:
    try:
        require_honest_labels(box, X, y)
    except xt.InputError as error:
        return str(error)
    return ""


def _loss(box: Any, X: pd.DataFrame, y: Any) -> float:
    """The mean squared error, which for classes is the Brier score."""
    if box.classes is None:
        return float(np.mean((box.predict(X) - y.to_numpy()) ** 2))
    return float(((box.predict_proba(X) - np.eye(len(box.classes))[y]) ** 2).sum(1).mean())
