"""A model that treelite has imported, as a `Forest`."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.data.features import Vocabulary
from xai_torch.models.lowering.heads import Forest, NoTensorForm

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
    trees = [model.get_tree_accessor(tree).get_field for tree in range(model.num_tree)]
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
    nodes = (
        column,
        joined("threshold").astype(np.float64),
        joined("default_left") == 0,
        children,
        scale * value,
    )
    return Forest(*nodes, sets, is_strict, roots, first_output, scale * base, divisor)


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


def _leaf_vectors(field: Any, is_leaf: NDArray[np.bool_]) -> NDArray[Any]:
    """`[nodes, outputs]` of one tree. The vectors need not be stored in the order of their nodes."""
    vectors: NDArray[Any] = field("leaf_vector")
    starts = field("leaf_vector_begin").astype(np.int64) * is_leaf
    return np.asarray(vectors[starts[:, None] + np.arange(len(vectors) // is_leaf.sum())])


def _sets(
    trees: list[Any], roots: NDArray[np.int64], nodes: NDArray[np.intp]
) -> dict[int, tuple[tuple[int, ...], bool]]:
    """`Forest.sets`, for the `nodes` that split on a set."""
    sets = {}
    tree_of = np.searchsorted(roots, nodes, "right") - 1
    for tree in np.unique(tree_of).tolist():
        parts = ("", "_begin", "_end", "_right_child")
        listed, begin, end, go_right = (
            trees[tree](f"category_list{part}").tolist() for part in parts
        )
        root = int(roots[tree])
        for node in (nodes[tree_of == tree] - root).tolist():
            sets[root + node] = (tuple(listed[begin[node] : end[node]]), bool(go_right[node]))
    return sets
