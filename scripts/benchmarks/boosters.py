"""Shapley values and pairs of trees on Adult, with default settings."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

import catboost
import lightgbm
import numpy as np
import pandas as pd
import shap
import woodelf
import xgboost
from sklearn.ensemble import RandomForestClassifier

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, named, relative_error
from scripts.benchmarks.samples import Array
from scripts.reproduction.backgrounds import over_all_rows
from xai_torch import InputError

_ROWS, _TREES = 20_000, 300
_EXPLAINED_ROWS, _CHECKED_ROWS, _CHECKED_CATBOOST_ROWS = 2000, 5, 2
# Woodelf's numbers are float32.
_ROUNDING = 1e-5
_FOREST_ROWS, _PEERS_FOREST_ROWS = 100, 20
# A run of the one-row job explains so many rows, one call each, and no run repeats a row.
_SINGLE_ROWS = 100


def raw_adult(setting: Setting) -> tuple[pd.DataFrame, "pd.Series[bool]"]:
    path = setting.data / "adult.csv"
    if not path.is_file():
        raise InputError(f"{path} is not there. Name its folder with --data.")
    table = pd.read_csv(path, nrows=_ROWS)
    return table.drop(columns=["income", "split"]), table["income"] == ">50K"


def adult(setting: Setting) -> tuple[pd.DataFrame, "pd.Series[bool]"]:
    """Categories are codes, as shap and Woodelf read no others."""
    X, y = raw_adult(setting)
    for name in X.select_dtypes(exclude="number"):
        X[name] = X[name].astype("category").cat.codes
    # One block of numbers, so that neither side pays for joining a row's columns.
    return pd.DataFrame(X.to_numpy(float), columns=X.columns), y


def adult_boosters(setting: Setting) -> Iterator[tuple[str, Any, pd.DataFrame]]:
    """Each booster's name, itself and its table."""
    X, y = adult(setting)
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
        yield Race(
            f"Shapley, the probability, Adult, {name}, 100 rows, with set-up",
            named("shap", "Tree"),
            partial(_values, model, X, 100, "probability", setting.device),
            partial(_probability_mode, model, X, 100),
            partial(_errors, truth, 0.05),
            0.8,
            3,
        )


def exact_values(setting: Setting) -> Iterator[Race]:
    """The log-odds, beside the libraries' own values, which take less time than Woodelf's.

    Those follow the trees' paths, so they are another game's. Woodelf's are the truth.
    """
    for name, model, X in adult_boosters(setting):
        library, rows = type(model).__module__.split(".")[0], X[:_EXPLAINED_ROWS]
        truth = woodelf.WoodelfExplainer(model, X).shap_values(rows, verbose=False)
        yield Race(
            f"Shapley, exact log-odds, Adult, {name}, 2,000 rows, with set-up",
            named(library, "its own values"),
            partial(_values, model, X, len(rows), "raw", setting.device),
            partial(_contributions, model, rows),
            partial(_errors, truth, _ROUNDING),
            3,
            20,
        )
        ready = _explainer(model, X, "raw", setting.device)
        yield Race(
            f"The same from a ready explainer, {_SINGLE_ROWS} calls of one new row each",
            named(library, "its own values"),
            _one_by_one(partial(_explained, ready), X),
            _one_by_one(partial(_contributions, model), X),
            partial(_errors, truth[:_SINGLE_ROWS], _ROUNDING),
            3,
            10,
        )


def exact_pairs(setting: Setting) -> Iterator[Race]:
    """XGBoost's own pairs take less time than Woodelf's. LightGBM has none."""
    for name, model, X in adult_boosters(setting):
        job = f"Exact pairs, Adult, {name}, 2,000 rows, with set-up"
        rows, ours = X[:_EXPLAINED_ROWS], partial(_pairs, model, X, setting.device)
        agreement: Callable[[Array, Array], str]
        if isinstance(model, xgboost.XGBModel):
            peer, theirs = named("xgboost", "its own pairs"), partial(_own_pairs, model, rows)
            agreement = partial(_errors, _woodelf_pairs(model, X, rows), _ROUNDING)
        else:
            peer, theirs = named("woodelf-explainer"), partial(_woodelf_pairs, model, X, rows)
            agreement = _distance
        yield Race(job, peer, ours, theirs, agreement, 5, 20)


def catboost_values(setting: Setting) -> Iterator[Race]:
    """The default model of 1,000 oblivious trees. Its own values follow the trees' paths.

    The truth is sampled from CatBoost's own answers, with an error of about 0.1%.
    """
    texts, y = raw_adult(setting)
    for column in texts.select_dtypes(exclude="number"):
        texts[column] = texts[column].fillna("?").astype("category")
    for name, X in (("numbers alone", adult(setting)[0]), ("with its categories", texts)):
        model = catboost.CatBoostClassifier(
            cat_features=list(X.select_dtypes("category")),
            thread_count=setting.threads,
            allow_writing_files=False,
            verbose=0,
        ).fit(X, y)
        # The sampler mixes the numbers of rows, and each cell is then looked up in its row.
        places = np.arange(len(X))[:, None].repeat(X.shape[1], 1)
        truth = over_all_rows(partial(_catboost_sums, model, X), places, _CHECKED_CATBOOST_ROWS)
        yield Race(
            f"Shapley, exact log-odds, Adult, CatBoost, {name}, 2,000 rows, with set-up",
            named("catboost", "its own values"),
            partial(_values, model, X, _EXPLAINED_ROWS, "raw", setting.device),
            partial(_catboost_values, model, X[:_EXPLAINED_ROWS], setting.threads),
            partial(_errors, truth, 0.005),
            1,
            5,
        )


def forest_values(setting: Setting) -> Iterator[Race]:
    """scikit-learn has no values of its own, so shap's stand in. They follow the trees' paths."""
    X, y = adult(setting)
    model = RandomForestClassifier(50, random_state=0, n_jobs=setting.threads).fit(X, y)
    whole = xt.LogicSHAP(model, X, background=X, target=1)
    yield Race(
        f"Shapley, Adult, a forest of 50 deep trees, {_FOREST_ROWS} rows, with set-up",
        named("shap", "Tree, by paths"),
        partial(_values, model, X, _FOREST_ROWS, "raw", setting.device),
        partial(_by_paths, model, X[:_PEERS_FOREST_ROWS]),
        partial(_errors, _explained(whole, X[:_CHECKED_ROWS]), 0.05),
        2,
        10,
        peer_share=_PEERS_FOREST_ROWS / _FOREST_ROWS,
    )


def _explainer(model: Any, X: pd.DataFrame, scale: str, device: str) -> xt.LogicSHAP:
    return xt.LogicSHAP(xt.wrap(model, X, device=device), X, scale=scale, target=1)


def _explained(explainer: xt.LogicSHAP, rows: pd.DataFrame) -> Array:
    return explainer.explain(rows).values.cpu().numpy()


def _values(model: Any, X: pd.DataFrame, rows: int, scale: str, device: str) -> Array:
    return _explained(_explainer(model, X, scale, device), X[:rows])


def _pairs(model: Any, X: pd.DataFrame, device: str) -> Array:
    found = _explainer(model, X, "raw", device).interactions(X[:_EXPLAINED_ROWS])
    return _above_diagonal(found.values.cpu().numpy())


def _one_by_one(explain: Callable[[pd.DataFrame], Array], X: pd.DataFrame) -> Callable[[], Array]:
    waiting = cycle([X[i : i + 1] for i in range(len(X))])
    return lambda: np.concatenate([explain(row) for row in islice(waiting, _SINGLE_ROWS)])


def _probability_mode(model: Any, X: pd.DataFrame, rows: int) -> Array:
    explainer = shap.TreeExplainer(
        model, X, feature_perturbation="interventional", model_output="probability"
    )
    return np.asarray(explainer.shap_values(X[:rows], check_additivity=False))


def _by_paths(model: Any, rows: pd.DataFrame) -> Array:
    return np.asarray(shap.TreeExplainer(model).shap_values(rows, check_additivity=False))[..., 1]


def _contributions(model: Any, rows: pd.DataFrame) -> Array:
    if isinstance(model, xgboost.XGBModel):
        found = model.get_booster().predict(xgboost.DMatrix(rows), pred_contribs=True)
    else:
        found = model.booster_.predict(rows, pred_contrib=True)
    return np.asarray(found)[:, :-1]


def _catboost_values(model: Any, rows: pd.DataFrame, threads: int) -> Array:
    pool = catboost.Pool(rows, cat_features=model.get_cat_feature_indices(), thread_count=threads)
    found = model.get_feature_importance(pool, type="ShapValues", thread_count=threads)
    return np.asarray(found)[:, :-1]


def _catboost_sums(model: Any, X: pd.DataFrame, places: Array) -> Array:
    columns = {name: X[name].array.take(places[:, j]) for j, name in enumerate(X)}
    return np.asarray(model.predict(pd.DataFrame(columns), "RawFormulaVal"))


def _own_pairs(model: Any, rows: pd.DataFrame) -> Array:
    found = model.get_booster().predict(xgboost.DMatrix(rows), pred_interactions=True)
    return _above_diagonal(found[:, :-1, :-1])


def _woodelf_pairs(model: Any, X: pd.DataFrame, rows: pd.DataFrame) -> Array:
    """Without the main effects, for which it would count the background a second time."""
    found = woodelf.WoodelfExplainer(model, X).shap_interaction_values(
        rows, include_interaction_with_itself=False, verbose=False
    )
    return _above_diagonal(found)


def _above_diagonal(matrices: Array) -> Array:
    first, second = np.triu_indices(matrices.shape[1], 1)
    return matrices[:, first, second]


def _probability(model: Any, rows: Array) -> Array:
    return np.asarray(model.predict_proba(rows))[:, 1]


def _distance(ours: Array, theirs: Array) -> str:
    error = relative_error(ours, theirs)
    return agreed(error < _ROUNDING, f"Apart by {error:.0e} of their size")


def _errors(truth: Array, allowed: float, ours: Array, theirs: Array) -> str:
    error, peers = (relative_error(values[: len(truth)], truth) for values in (ours, theirs))
    shown = f"{error:.1%}" if error > _ROUNDING else f"{error:.0e}"
    return agreed(error < allowed, f"Error {shown} against all of the data; the peer's {peers:.0%}")
