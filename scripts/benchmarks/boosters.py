"""Shapley values of boosters on Adult, with default settings and the set-up in the time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import shap
import xgboost

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, named, relative_error
from scripts.benchmarks.samples import Array
from scripts.reproduction.backgrounds import over_all_rows
from xai_torch import InputError

_ROWS, _TREES = 20_000, 300
_CHECKED_ROWS = 10


def adult_boosters(setting: Setting) -> Iterator[tuple[str, Any, pd.DataFrame]]:
    """Each booster's name, itself and its table. Categories are codes, as shap reads no others."""
    path = setting.data / "adult.csv"
    if not path.is_file():
        raise InputError(f"{path} is not there. Name its folder with --data.")
    table = pd.read_csv(path, nrows=_ROWS)
    X, y = table.drop(columns=["income", "split"]), table["income"] == ">50K"
    for name in X.select_dtypes(exclude="number"):
        X[name] = X[name].astype("category").cat.codes
    X = X.astype(float)
    options: dict[str, Any] = {
        "n_estimators": _TREES,
        "learning_rate": 0.1,
        "n_jobs": setting.threads,
    }
    yield "XGBoost of depth 6", xgboost.XGBClassifier(max_depth=6, **options).fit(X, y), X
    yield "LightGBM of 31 leaves", lightgbm.LGBMClassifier(verbose=-1, **options).fit(X, y), X


def report_values(setting: Setting) -> Iterator[Race]:
    """The values that the report shows: those of the probability."""
    for name, model, X in adult_boosters(setting):
        truth = over_all_rows(partial(_probability, model), X.to_numpy(), _CHECKED_ROWS)
        for count in (100, 1000):
            yield Race(
                f"Shapley, the probability, Adult, {name}, {count:,} rows, with set-up",
                named("shap", "Tree"),
                partial(_ours, model, X, count, "probability", setting.device),
                partial(_probability_mode, model, X, count),
                partial(_errors, truth, 0.05),
                0.8,
                3,
            )


def exact_values(setting: Setting) -> Iterator[Race]:
    """The log-odds. The peer's values follow the trees' paths, so they are another game's."""
    for name, model, X in adult_boosters(setting):
        truth = over_all_rows(partial(_log_odds, model), X.to_numpy(), _CHECKED_ROWS)
        yield Race(
            f"Shapley, exact log-odds, Adult, {name}, 2,000 rows, with set-up",
            named(type(model).__module__.split(".")[0], "its own values"),
            partial(_ours, model, X, 2000, "raw", setting.device),
            partial(_contributions, model, X[:2000]),
            partial(_errors, truth, 0.02),
            3,
            20,
        )


def _ours(model: Any, X: pd.DataFrame, count: int, scale: str, device: str) -> Array:
    explainer = xt.LogicSHAP(xt.wrap(model, X, device=device), X, scale=scale, target=1)
    return explainer.explain(X[:count]).values.cpu().numpy()


def _probability_mode(model: Any, X: pd.DataFrame, count: int) -> Array:
    explainer = shap.TreeExplainer(
        model, X, feature_perturbation="interventional", model_output="probability"
    )
    return np.asarray(explainer.shap_values(X[:count], check_additivity=False))


def _contributions(model: Any, rows: pd.DataFrame) -> Array:
    if isinstance(model, xgboost.XGBModel):
        return np.asarray(model.get_booster().predict(xgboost.DMatrix(rows), pred_contribs=True))[
            :, :-1
        ]
    return np.asarray(model.predict(rows, pred_contrib=True))[:, :-1]


def _probability(model: Any, rows: Array) -> Array:
    return np.asarray(model.predict_proba(rows))[:, 1]


def _log_odds(model: Any, rows: Array) -> Array:
    flag = "output_margin" if isinstance(model, xgboost.XGBModel) else "raw_score"
    return np.asarray(model.predict(rows, **{flag: True}))


def _errors(truth: Array, allowed: float, ours: Array, theirs: Array) -> str:
    error, peers = (relative_error(values[: len(truth)], truth) for values in (ours, theirs))
    return agreed(
        error < allowed, f"Error {error:.1%} against all of the data; the peer's {peers:.0%}"
    )
