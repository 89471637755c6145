"""XGBoost, LightGBM and CatBoost as estimators. None is imported without one of its models."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import combinations, islice, pairwise
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.data.features import Vocabulary
from xai_torch.data.frames import as_frame, is_named
from xai_torch.data.level_hashes import level_hash
from xai_torch.errors import InputError

_MOST_CHOICES = 10_000
# For each library, what makes `predict` give the sums of the trees.
_MARGIN_OPTIONS: dict[str, dict[str, Any]] = {
    "xgboost": {"output_margin": True},
    "lightgbm": {"raw_score": True},
    "catboost": {"prediction_type": "RawFormulaVal"},
}


def library_of(model: Any) -> str | None:
    """`"xgboost"`, `"lightgbm"` or `"catboost"`, for a wrapper or a booster."""
    model = model.booster if isinstance(model, BareBooster) else model
    homes = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return next((library for library in _MARGIN_OPTIONS if library in homes), None)


def is_bare(model: Any) -> bool:
    library = library_of(model)
    if library == "catboost":
        return type(model) is sys.modules[library].CatBoost
    return library is not None and isinstance(model, sys.modules[library].Booster)


def has_library_rule(estimator: Any) -> bool:
    """Whether a booster picks its class by its library's `predict`, not a subclass's."""
    home = getattr(estimator.predict, "__module__", "").partition(".")[0]
    return isinstance(estimator, BareBooster) or home == library_of(estimator)


def booster_of(estimator: Any) -> Any:
    if isinstance(estimator, BareBooster):
        return estimator.booster
    if library_of(estimator) == "catboost":
        return estimator
    return estimator.get_booster() if library_of(estimator) == "xgboost" else estimator.booster_


def margin_options(estimator: Any) -> dict[str, Any]:
    """What makes `predict` give the sums of the trees."""
    return dict(_MARGIN_OPTIONS[str(library_of(estimator))])


def catboost_loss(model: Any) -> str:
    """Its name without parameters. A sum of models has none."""
    params = json.loads(model.get_metadata().get("params") or "{}")
    return str(params.get("loss_function", {}).get("type", ""))


def xgboost_rounds(estimator: Any) -> int:
    """The rounds that `predict` uses: a wrapper stops at the best, and a bare booster never."""
    booster = booster_of(estimator)
    best = None if isinstance(estimator, BareBooster) else booster.attr("best_iteration")
    return int(booster.num_boosted_rounds()) if best is None else int(best) + 1


def stored_names(estimator: Any) -> list[str]:
    booster = booster_of(estimator)
    if library_of(booster) == "xgboost":
        return list(booster.feature_names or ())
    if library_of(booster) == "catboost":
        names, prefix = list(booster.feature_names_ or ()), ""
    else:
        names, prefix = list(booster.feature_name()), "Column_"
    is_numbered = names == [f"{prefix}{j}" for j in range(len(names))]
    return [] if is_numbered or not all(names) else names


def category_positions(booster: Any) -> list[int]:
    if library_of(booster) == "xgboost":
        return [j for j, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    # A number has its range, "[0:9]", where a category has its codes, and a constant has "none".
    text = booster.model_to_string(num_iteration=1)
    infos = re.findall(r"^feature_infos=(.*)", text, re.MULTILINE)[0]
    return [j for j, info in enumerate(infos.split()) if info[0] not in "[n"]


class BareBooster:
    """A `Booster` with an estimator's methods. It has `classes_` if it classifies."""

    def __init__(self, booster: Any) -> None:
        self.booster = booster
        if library_of(booster) == "catboost":
            if not booster.is_fitted():
                raise InputError("This CatBoost is not fitted. Call its `fit` first.")
            if len(booster.classes_):
                self.classes_ = np.asarray(booster.classes_)
            return
        if library_of(booster) == "xgboost":
            learner = json.loads(booster.save_config())["learner"]
            objective, sizes = learner["objective"]["name"], learner["learner_model_param"]
            width, targets = int(sizes["num_class"]), int(sizes["num_target"])
        else:
            objective = booster.dump_model(num_iteration=1).get("objective", "")
            width, targets = booster.num_model_per_iteration(), 1
        self._lacks_probabilities = objective in ("multi:softmax", "binary:logitraw")
        if objective.startswith(("binary", "multi")) and targets == 1:
            self.classes_ = np.arange(max(width, 2))

    def predict(self, table: Any, **options: Any) -> NDArray[Any]:
        if options or not hasattr(self, "classes_"):
            return self._answer(table, **options)
        if library_of(self.booster) == "catboost":
            return self._answer(table, prediction_type="Class")
        return np.asarray(self.predict_proba(table).argmax(1))

    @property
    def predict_proba(self) -> Callable[[Any], NDArray[Any]]:
        if not hasattr(self, "classes_"):
            raise AttributeError("Only a booster that classifies has probabilities.")
        return self._probabilities

    def _probabilities(self, table: Any) -> NDArray[Any]:
        from scipy.special import expit, softmax

        if library_of(self.booster) == "catboost":
            return self._answer(table, prediction_type="Probability")
        scores = self._answer(table, **(margin_options(self) if self._lacks_probabilities else {}))
        if self._lacks_probabilities:
            scores = expit(scores) if scores.ndim == 1 else softmax(scores, 1)
        return np.column_stack([1 - scores, scores]) if scores.ndim == 1 else scores

    def _answer(self, table: Any, **options: Any) -> NDArray[Any]:
        booster = self.booster
        if library_of(booster) != "xgboost":
            return np.asarray(booster.predict(table, **options))
        matrix = sys.modules["xgboost"].DMatrix(table, enable_categorical=True)
        return np.asarray(booster.predict(matrix, validate_features=False, **options))


@dataclass(frozen=True)
class CategoryCodes:
    """What a booster does to a frame's categories before its trees, as a pipeline step."""

    vocabularies: Mapping[int, Vocabulary]

    @classmethod
    def of(cls, estimator: Any, table: Any) -> "CategoryCodes":
        if not is_named(table) or library_of(estimator) == "catboost":
            return cls({})
        booster = booster_of(estimator)
        columns = [column for _, column in as_frame(table).items()]
        listed = {}
        for j, column in enumerate(columns):
            if column.dtype == "category":
                listed[j] = column.cat.categories.tolist()
        if library_of(booster) == "xgboost":
            listed |= _xgboost_levels(booster, listed) if category_positions(booster) else {}
            return cls({j: Vocabulary(tuple(levels), closed=True) for j, levels in listed.items()})
        lists = booster.pandas_categorical or []
        positions = list(listed)
        if len(positions) != len(lists):
            positions = _lightgbm_positions(booster, columns)
        pairs = zip(positions, lists, strict=False)
        return cls({j: Vocabulary(tuple(levels)) for j, levels in pairs})

    def transform(self, table: Any) -> NDArray[np.float64]:
        columns = []
        for j, (_, column) in enumerate(as_frame(table).items()):
            if j in self.vocabularies:
                columns.append(self._codes(j, column))
            else:
                columns.append(column.to_numpy(np.float64, na_value=np.nan))
        return np.column_stack(columns)

    def _codes(self, j: int, column: "pd.Series[Any]") -> NDArray[np.float64]:
        levels = pd.Index(self.vocabularies[j].levels, dtype=object)
        codes = levels.get_indexer(column.to_numpy(object))
        return np.where(codes < 0, np.nan, codes)


class CategoryHashes(CategoryCodes):
    """The same for CatBoost, which keeps no list of its levels, and takes no missing one."""

    @classmethod
    def of(cls, estimator: Any, table: Any) -> "CategoryHashes":
        positions = booster_of(estimator).get_cat_feature_indices()
        return cls(dict.fromkeys(positions, Vocabulary(partial=True)))

    def _codes(self, j: int, column: "pd.Series[Any]") -> NDArray[np.float64]:
        codes, levels = pd.factorize(column.to_numpy(object), use_na_sentinel=False)
        if not all(isinstance(level, str | bytes | Integral | np.bool_) for level in levels):
            raise ValueError("CatBoost's levels are text or whole numbers.")
        return np.array(list(map(level_hash, levels.tolist())), np.float64)[codes]


def _lightgbm_positions(booster: Any, columns: list["pd.Series[Any]"]) -> list[int]:
    """LightGBM stores its lists of levels in column order, but not whose they are."""
    lists = [set(levels) for levels in booster.pandas_categorical or []]
    sure = {j for j, column in enumerate(columns) if column.dtype.kind not in "fiub"}
    sure |= set(category_positions(booster)) if len(sure) < len(lists) else set()
    if len(sure) >= len(lists):
        return sorted(sure)
    # An ordered or unused category is stored like a number, so only its values show it.
    others = [j for j in range(len(columns)) if j not in sure]
    values = {j: set(columns[j].dropna().unique().tolist()) for j in others}
    possible = [j for j in others if any(values[j] <= levels for levels in lists)]
    fits = []
    for more in islice(combinations(possible, len(lists) - len(sure)), _MOST_CHOICES):
        choice = sorted([*sure, *more])
        if all(j in sure or values[j] <= levels for j, levels in zip(choice, lists, strict=True)):
            fits.append(choice)
    if len(fits) != 1:
        raise InputError(
            f"The model was fitted on {len(lists)} categorical columns, and the table does not "
            "show which they are. Give them a categorical dtype, and pass the frame to "
            "`xt.explain`."
        )
    return fits[0]


def _xgboost_levels(booster: Any, listed: Mapping[int, list[Any]]) -> dict[int, list[Any]]:
    """The categories that XGBoost stores from 3.1 on. Earlier ones take a frame's own codes."""
    # Parsing the trees too would take three times as long.
    _, found, rest = booster.save_raw("json").decode().partition('"cats":{')
    categories = json.JSONDecoder().raw_decode("{" + rest)[0] if found else {}
    stored = {}
    for j, entry in enumerate(categories.get("enc", ())):
        if "offsets" not in entry:
            stored[j] = entry["values"]
        elif entry["offsets"]:
            is_utf8 = "utf8_bytes" in entry
            text = bytes(value % 256 for value in entry["utf8_bytes" if is_utf8 else "values"])
            # Older releases cut text beyond ASCII wrongly, so the frame's own list stands in.
            if is_utf8 or text.isascii() or j not in listed:
                ends = pairwise(entry["offsets"])
                stored[j] = [text[start:stop].decode(errors="replace") for start, stop in ends]
    return stored
