"""scikit-learn's trees, forests and gradient boosters as a `TreeEnsemble`, read through treelite."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import treelite
from numpy.typing import NDArray
from sklearn import ensemble, tree
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from xai_torch.models.trees import Tree, TreeEnsemble
from xai_torch.tables.features import Feature
from xai_torch.tables.schema import Schema

_SINGLE = (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor)
_FORESTS = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
_BOOSTERS = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
_HISTOGRAM = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)


@dataclass(frozen=True)
class _Input:
    """A column as the trees see it: the feature behind it and, for a category, each level's number."""

    feature: int
    level_values: NDArray[np.float64] | None


def is_tree_model(estimator: Any) -> bool:
    return isinstance(estimator, (*_SINGLE, *_FORESTS, *_BOOSTERS, *_HISTOGRAM))


def lower(estimator: Any, schema: Schema) -> TreeEnsemble:
    """Raises `NotImplementedError` or `TreeliteError` for a model that has no such form."""
    model = treelite.sklearn.import_model(_importable(estimator))
    header = model.get_header_accessor()
    inputs = _inputs(estimator, schema)
    # This loss predicts half the log-odds.
    scale = 2.0 if getattr(estimator, "loss", None) == "exponential" else 1.0
    trees = [
        _read_tree(model.get_tree_accessor(t), inputs, not isinstance(estimator, _HISTOGRAM), scale, max(0, first))
        for t, first in enumerate(np.asarray(header.get_field("class_id")))
    ]
    width = max(tree.first_output + tree.value.shape[1] for tree in trees)
    lowered = TreeEnsemble(
        trees,
        [len(feature.levels or ()) for feature in schema.features],
        scale * np.array(header.get_field("base_scores"), np.float64)[:width],
        divisor=len(trees) if header.get_field("average_tree_output")[0] else 1,
        log_link=header.get_field("postprocessor") == "exponential",
    )
    lowered.accepts_missing = get_tags(estimator).input_tags.allow_nan
    return lowered


def _importable(estimator: Any) -> Any:
    """The model in a form that treelite reads rightly."""
    if isinstance(estimator, _SINGLE):
        forest = (ensemble.RandomForestClassifier if is_classifier(estimator) else ensemble.RandomForestRegressor)(1)
        fitted = {name: value for name, value in vars(estimator).items() if name.endswith("_")}
        vars(forest).update(fitted, estimators_=[estimator])
        return forest
    importable = copy.copy(estimator)
    if isinstance(estimator, _HISTOGRAM):
        # treelite refuses text categories, so `_inputs` does the encoder's work.
        importable._preprocessor = None
    if isinstance(estimator, _BOOSTERS):
        # Early stopping leaves fewer trees than were asked for.
        importable.n_estimators = len(estimator.estimators_)
    return importable


def _inputs(estimator: Any, schema: Schema) -> list[_Input]:
    features = schema.features
    encoded = getattr(estimator, "is_categorical_", None)
    if encoded is None:
        return [_plain_input(j, feature) for j, feature in enumerate(features)]
    # The booster's own encoder puts its categories first, and reads an unknown level as missing.
    known = estimator._preprocessor.named_transformers_["encoder"].categories_
    inputs = []
    for j, levels in zip(np.flatnonzero(encoded).tolist(), known, strict=True):
        code_of = {level: code for code, level in enumerate(levels.tolist())}
        inputs.append(_Input(j, np.array([code_of.get(level, np.nan) for level in features[j].levels or ()], float)))
    return inputs + [_plain_input(j, features[j]) for j in np.flatnonzero(~encoded).tolist()]


def _plain_input(position: int, feature: Feature) -> _Input:
    return _Input(position, None if feature.levels is None else np.array(feature.levels, np.float64))


def _read_tree(accessor: Any, inputs: list[_Input], float32: bool, scale: float, first_output: int) -> Tree:
    field = accessor.get_field
    children = np.stack([field("cleft"), field("cright")], 1).astype(np.int64)
    is_leaf = children[:, 0] < 0
    children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
    column = np.where(is_leaf, 0, field("split_index"))
    threshold = _last_left(field("threshold")) if float32 else np.array(field("threshold"), np.float64)
    missing_right = field("default_left") == 0

    level_right = {}
    is_category = np.array([source.level_values is not None for source in inputs])
    node_type, listed = field("node_type"), field("category_list")
    begin, end = field("category_list_begin"), field("category_list_end")
    for node in np.flatnonzero(is_category[column] & ~is_leaf):
        values = np.append(inputs[column[node]].level_values, np.nan)
        is_set_split = node_type[node] == 2
        right = ~np.isin(values, listed[begin[node] : end[node]]) if is_set_split else values > threshold[node]
        level_right[int(node)] = np.where(np.isnan(values), missing_right[node], right)

    leaf_values = field("leaf_vector") if len(field("leaf_vector")) else field("leaf_value")[is_leaf]
    value = np.zeros((len(children), len(leaf_values) // is_leaf.sum()))
    value[is_leaf] = scale * leaf_values.reshape(is_leaf.sum(), -1)
    feature = np.array([source.feature for source in inputs], np.int64)[column]
    return Tree(feature, threshold, missing_right, children, level_right, value, int(first_output))


def _last_left(threshold: NDArray[np.float64]) -> NDArray[np.float64]:
    """The greatest float64 that goes left when, as in scikit-learn, it is first rounded to float32."""
    rounded = threshold.astype(np.float32)
    below = np.where(rounded > threshold, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    middle = (below.astype(np.float64) + np.nextafter(below, np.float32(np.inf))) / 2
    return np.where(middle.astype(np.float32) == below, middle, np.nextafter(middle, -np.inf))
