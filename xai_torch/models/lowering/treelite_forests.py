"""A model that treelite has imported, as a `Forest`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from xai_torch.models.lowering.heads import Forest, NoTensorForm
from xai_torch.tables.features import Vocabulary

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


def read_forest(model: Any, is_strict: bool = False, scale: float = 1.0) -> Forest:
    """`scale` multiplies the sums."""
    header = model.get_header_accessor().get_field
    if not model.num_tree:
        raise NoTensorForm("it has no trees")
    parts, sets, roots = [], {}, [0]
    for tree in range(model.num_tree):
        field = model.get_tree_accessor(tree).get_field
        parts.append(_nodes(field, roots[-1]))
        listed, begin, end, go_right = (field(f"category_list{s}") for s in ("", "_begin", "_end", "_right_child"))
        for node in np.flatnonzero(field("node_type") == _SET_SPLIT).tolist():
            sets[roots[-1] + node] = (tuple(listed[begin[node] : end[node]].tolist()), bool(go_right[node]))
        roots.append(roots[-1] + len(parts[-1][0]))
    column, threshold, missing_right, children, value = map(np.concatenate, zip(*parts, strict=True))
    first_output = (header("class_id").clip(0) + header("target_id").clip(0)).astype(np.int64)
    base = np.array(header("base_scores"), np.float64)[: first_output.max() + value.shape[1]]
    divisor = int((first_output == 0).sum()) if header("average_tree_output")[0] else 1
    nodes = column, threshold, missing_right, children, scale * value
    return Forest(*nodes, sets, is_strict, np.array(roots[:-1]), first_output, scale * base, divisor)


def meaning(model: Any, is_classifier: bool) -> tuple[str, str]:
    """The kind of output and the link of a booster, whose sums are logits wherever its probabilities allow."""
    name = model.get_header_accessor().get_field("postprocessor")
    if is_classifier and name not in ("hinge", "multiclass_ova"):
        return "logit", "identity"
    if name not in _LINKS:
        raise NoTensorForm(f"its output function, {name}, is not known")
    return "probability" if is_classifier else "value", _LINKS[name]


def listed_levels(forest: Forest, inputs: Iterable[int]) -> dict[int, Vocabulary]:
    """The categories that the splits name for each of these inputs. All others go the same way."""
    levels: dict[int, set[int]] = defaultdict(set)
    for node, (members, _) in forest.sets.items():
        levels[int(forest.input[node])].update(members)
    return {j: Vocabulary(tuple(sorted(levels[j])), partial=True) for j in inputs}


def _nodes(field: Any, root: int) -> tuple[Any, ...]:
    children = np.stack([field("cleft"), field("cright")], 1).astype(np.int64)
    is_leaf = children[:, 0] < 0
    children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
    value = np.array(field("leaf_value"), np.float64)[:, None]
    if len(vectors := field("leaf_vector")):
        # The vectors need not be stored in the order of their nodes.
        starts = field("leaf_vector_begin").astype(np.int64) * is_leaf
        value = vectors[starts[:, None] + np.arange(len(vectors) // is_leaf.sum())].astype(np.float64)
    column = np.where(is_leaf, 0, field("split_index")).astype(np.int64)
    threshold = np.array(field("threshold"), np.float64)
    return column, threshold, field("default_left") == 0, children + root, np.where(is_leaf[:, None], value, 0.0)
