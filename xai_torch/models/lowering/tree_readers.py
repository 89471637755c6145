"""The trees of scikit-learn, XGBoost and LightGBM, read through treelite."""

import copy
import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import treelite
from numpy.typing import NDArray
from sklearn import ensemble, tree
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from xai_torch.data.features import Vocabulary
from xai_torch.models import boosters
from xai_torch.models.arithmetic import SINGLE, Chain
from xai_torch.models.host import label_pairs
from xai_torch.models.lowering.heads import Forest, Head, NoTensorForm

_SET_SPLIT = 2
_LINKS = {
    "identity": "identity",
    "identity_multiclass": "identity",
    "exponential": "exp",
    "sigmoid": "sigmoid",
    "multiclass_ova": "sigmoid",
    "hinge": "step",
    "signed_square": "signed_square",
    "logarithm_one_plus_exp": "softplus",
}
_SINGLE_TREES = (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor)
_FORESTS = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
_BOOSTERS = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
HISTOGRAM = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
FAMILY = (*_SINGLE_TREES, *_FORESTS, *_BOOSTERS, *HISTOGRAM)
_LIGHTGBM_ZERO = float(np.float32(1e-35))
# Bits 2 and 3 of a LightGBM decision type say what counts as missing.
_MISSING_BITS, _ZERO_IS_MISSING, _NAN_IS_MISSING = 12, 4, 8
_UBJ_LENGTH_4 = b"L" + (4).to_bytes(8, "big")
_RAW_LOGIT = (
    "XGBoost gives margins for binary:logitraw. Each P(...) is a logistic function of them."
)


def read_forest(model: Any, is_strict: bool = False, scale: float = 1.0) -> Forest:
    """`scale` multiplies the sums."""
    header = model.get_header_accessor().get_field
    if not model.num_tree:
        raise NoTensorForm("it has no trees")
    trees = [model.get_tree_accessor(i).get_field for i in range(model.num_tree)]
    lefts = [field("cleft") for field in trees]
    sizes = [len(left) for left in lefts]
    roots = np.cumsum([0, *sizes[:-1]])

    def joined(name: str) -> NDArray[Any]:
        return np.concatenate([field(name) for field in trees])

    children = np.stack([np.concatenate(lefts), joined("cright")], 1).astype(np.int64)
    is_leaf = children[:, 0] < 0
    children += np.repeat(roots, sizes)[:, None]
    children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
    column = np.where(is_leaf, 0, joined("split_index")).astype(np.int64)
    if len(trees[0]("leaf_vector")):
        value = np.concatenate(
            [_leaf_vectors(field, left < 0) for field, left in zip(trees, lefts, strict=True)]
        )
    else:
        value = joined("leaf_value")[:, None]
    value = np.where(is_leaf[:, None], value.astype(np.float64), 0.0)
    sets = _sets(trees, roots, np.flatnonzero(joined("node_type") == _SET_SPLIT))
    first_output = (header("class_id").clip(0) + header("target_id").clip(0)).astype(np.int64)
    base = np.array(header("base_scores"), np.float64)[: first_output.max() + value.shape[1]]
    divisor = int((first_output == 0).sum()) if header("average_tree_output")[0] else 1
    threshold = joined("threshold").astype(np.float64)
    nodes = column, threshold, joined("default_left") == 0, children, scale * value
    return Forest(*nodes, sets, is_strict, roots, first_output, scale * base, divisor)


def meaning(model: Any, is_classifier: bool) -> tuple[str, str]:
    """A booster's kind of output and link. Its sums are logits wherever they can be."""
    name = model.get_header_accessor().get_field("postprocessor")
    if is_classifier and name not in ("hinge", "multiclass_ova"):
        return "logit", "identity"
    if name not in _LINKS:
        raise NoTensorForm(f"its output function, {name}, is not known")
    return "probability" if is_classifier else "value", _LINKS[name]


def listed_levels(forest: Forest, inputs: Iterable[int]) -> dict[int, Vocabulary]:
    """The categories that the splits name for each input. All others go the same way."""
    levels: dict[int, set[int]] = defaultdict(set)
    for node, (members, _) in forest.sets.items():
        levels[int(forest.input[node])].update(members)
    return {j: Vocabulary(tuple(sorted(levels[j])), partial=True) for j in inputs}


def _leaf_vectors(field: Any, is_leaf: NDArray[np.bool_]) -> NDArray[Any]:
    """`[nodes, outputs]` of one tree. The vectors need not be in the order of their nodes."""
    vectors: NDArray[Any] = field("leaf_vector")
    starts = field("leaf_vector_begin").astype(np.int64) * is_leaf
    return np.asarray(vectors[starts[:, None] + np.arange(len(vectors) // is_leaf.sum())])


def _sets(
    trees: list[Any], roots: NDArray[np.int64], nodes: NDArray[np.intp]
) -> dict[int, tuple[tuple[int, ...], bool]]:
    """`Forest.sets`, for the `nodes` that split on a set."""
    sets = {}
    tree_of = np.searchsorted(roots, nodes, "right") - 1
    for index in np.unique(tree_of).tolist():
        parts = ("", "_begin", "_end", "_right_child")
        listed, begin, end, go_right = (
            trees[index](f"category_list{part}").tolist() for part in parts
        )
        root = int(roots[index])
        for node in (nodes[tree_of == index] - root).tolist():
            sets[root + node] = (tuple(listed[begin[node] : end[node]]), bool(go_right[node]))
    return sets


def read_sklearn(estimator: Any) -> Head:
    model = treelite.sklearn.import_model(_importable(estimator))
    # This loss predicts half the log-odds.
    scale = 2.0 if getattr(estimator, "loss", None) == "exponential" else 1.0
    forest = read_forest(model, scale=scale)
    kind, link = meaning(model, is_classifier(estimator))
    if kind == "logit" and not isinstance(estimator, (*_BOOSTERS, *HISTOGRAM)):
        kind = "probability"
        forest = forest if estimator.n_outputs_ == 1 else _of_labels(forest, estimator)
    chain = () if isinstance(estimator, HISTOGRAM) else (SINGLE,)
    inputs = [(j, chain) for j in range(estimator.n_features_in_)]
    # This booster alone gives a logit of exactly 0 to the second class.
    border = -math.ulp(0.0) if isinstance(estimator, _BOOSTERS) else 0.0
    return Head(forest, inputs, kind, link, border, get_tags(estimator).input_tags.allow_nan)


def _of_labels(forest: Forest, estimator: Any) -> Forest:
    """Of several outputs, a leaf holds the shares of all classes. Each label takes its own."""
    count, classes = estimator.n_outputs_, estimator.classes_
    shares = forest.value.reshape(len(forest.value), count, -1)
    labels = [
        shares[:, j, np.flatnonzero(classes[j] == label)].sum(1)
        for j, label in label_pairs(estimator, count)
    ]
    if len(labels) > count:
        raise NoTensorForm("it picks one of several classes for each of several outputs")
    return replace(forest, value=np.column_stack(labels), base=np.zeros(count))


def _importable(estimator: Any) -> Any:
    """The model in a form that treelite reads rightly."""
    if isinstance(estimator, _SINGLE_TREES):
        forest = ensemble.RandomForestRegressor(1)
        if is_classifier(estimator):
            forest = ensemble.RandomForestClassifier(1)
        fitted = {name: value for name, value in vars(estimator).items() if name.endswith("_")}
        vars(forest).update(fitted, estimators_=[estimator])
        return forest
    importable = copy.copy(estimator)
    if isinstance(estimator, HISTOGRAM):
        # treelite refuses text categories, so the booster's own encoder is converted as a step.
        importable._preprocessor = None
    if isinstance(estimator, _BOOSTERS):
        # Early stopping leaves fewer trees than were asked for.
        importable.n_estimators = len(estimator.estimators_)
    return importable


def read_xgboost(estimator: Any, is_sparse: bool) -> Head:
    booster = boosters.booster_of(estimator)
    learner = json.loads(booster.save_config())["learner"]
    if learner["gradient_booster"]["name"] == "gblinear":
        raise NoTensorForm("XGBoost's linear booster has no tensor form")
    saved = booster[: boosters.xgboost_rounds(estimator)].save_raw("ubj")
    # treelite refuses a model that stores its categories' names, but skips an unknown key.
    saved = saved.replace(_UBJ_LENGTH_4 + b"cats{", _UBJ_LENGTH_4 + b"skip{")
    model = treelite.frontend.from_xgboost_ubjson(saved, allow_unknown_field=True)
    forest = read_forest(model, is_strict=True)

    missing = float(np.float32(getattr(estimator, "missing", np.nan)))
    # A cell that a sparse matrix leaves out is missing, not 0.
    chain: Chain = (("blank", 0.0), SINGLE) if is_sparse else (SINGLE,)
    if not np.isnan(missing):
        chain += (("blank", missing),)
    kind, link = meaning(model, hasattr(estimator, "classes_"))
    is_raw = kind == "logit" and learner["objective"]["name"] == "binary:logitraw"
    # The wrapper takes these margins for probabilities when it picks a class.
    border = 0.5 if is_raw and not isinstance(estimator, boosters.BareBooster) else 0.0
    categories = listed_levels(forest, boosters.category_positions(booster))
    inputs = [(j, chain) for j in range(model.num_feature)]
    notes = (_RAW_LOGIT,) if is_raw else ()
    return Head(forest, inputs, kind, link, border, True, categories, notes)


def read_lightgbm(estimator: Any, is_sparse: bool) -> Head:
    booster = boosters.booster_of(estimator)
    text = booster.model_to_string()
    count = booster.num_model_per_iteration()
    has_own_loss = "\nobjective=" not in text
    if has_own_loss and count > 1:
        # treelite reads several outputs only under this objective.
        text = text.replace("\n", f"\nobjective=multiclass num_class:{count}\n", 1)
    if "\nis_linear=1" in text:
        raise NoTensorForm("LightGBM's linear leaves have no tensor form")
    rewritten = re.sub(r"\ndecision_type=(.*)", _with_nan_as_missing, text)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.txt")
        path.write_text(rewritten, encoding="utf-8")
        model = treelite.frontend.load_lightgbm_model(path)
    scale = float(model.get_header_accessor().get_field("sigmoid_alpha")[0])
    forest = read_forest(model, scale=scale)

    categories = listed_levels(forest, boosters.category_positions(booster))
    # Of a dense row, LightGBM leaves out what is all but 0. A sparse one it takes as it is.
    number: Chain = () if is_sparse and rewritten == text else (("snap", _LIGHTGBM_ZERO),)
    if rewritten != text:
        number += (("blank", 0.0),)
    inputs = [(j, () if j in categories else number) for j in range(model.num_feature)]
    is_classifier = hasattr(estimator, "classes_")
    kind, link = meaning(model, is_classifier or has_own_loss)
    kind = kind if is_classifier else "value"
    return Head(forest, inputs, kind, link, 0.0, True, categories)


def _with_nan_as_missing(line: re.Match[str]) -> str:
    """treelite misreads `zero_as_missing`, so zeros are blanked before the trees instead."""
    types = line[1].split()
    zeros = [kind for kind in set(types) if int(kind) & _MISSING_BITS == _ZERO_IS_MISSING]
    if not zeros:
        return line[0]
    changed = {kind: str(int(kind) - _ZERO_IS_MISSING + _NAN_IS_MISSING) for kind in zeros}
    return "\ndecision_type=" + " ".join(changed.get(kind, kind) for kind in types)
