"""Conditions as trees: one for each rule, and one for a whole rule model if that stays small.

A number's *cells* lie between the constants that it is compared with, and a category's are its
levels and then any other. The missing value is last. A set of cells is the bits of an integer.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from xai_torch.data.feature_box import below
from xai_torch.models.trees import Nodes, TreeEnsemble
from xai_torch.rules.values import Formula, joined_range

# Some cells of each feature. A feature that is left out has all of its own.
Box = dict[int, int]
# A feature, and the cells that a split is to part from its others.
_Wish = tuple[int, int]


class _Condition(NamedTuple):
    """A connective of `parts`, or for one `feature` the cells with each truth, from 0 to 1."""

    kind: str
    parts: tuple["_Condition", ...] = ()
    feature: int = 0
    cells: tuple[tuple[float, int], ...] = ()

    def truth_range(self, box: Box) -> tuple[float, float]:
        if self.parts:
            return joined_range(self.kind, [part.truth_range(box) for part in self.parts])
        allowed = box.get(self.feature, -1)
        truths = [truth for truth, cells in self.cells if cells & allowed]
        return truths[0], truths[-1]

    def wishes(self, box: Box, wanted: float | None) -> Iterator[_Wish]:
        """Splits that help to settle whether it has the `wanted` truth, or which truth it has."""
        low, high = self.truth_range(box)
        if low == high or wanted not in (None, low, high):
            return
        if not self.parts:
            yield self.feature, dict(self.cells)[high if wanted is None else wanted]
        for place, part in enumerate(self.parts):
            if wanted is None or self.kind not in ("all", "any", "negate", "implies"):
                yield from part.wishes(box, None)
            else:
                is_negated = self.kind in ("negate", "implies") and place == 0
                yield from part.wishes(box, 1 - wanted if is_negated else wanted)


class Grown(NamedTuple):
    """A tree, whose root is node 0.

    Attributes:
        splits: Each node's feature, the cells that go right, its threshold and its left child,
            which the right one follows. None for a leaf.
        leaves: By node, the rules that match there.
        boxes: By node, the cells that reach each leaf.
    """

    splits: list[tuple[int, int, float, int] | None]
    leaves: dict[int, tuple[int, ...]]
    boxes: dict[int, Box]


class Cells:
    """The cells of some conditions, none of whose tests has arithmetic or several features.

    Args:
        counts: Each feature's levels; 0 for a number.
    """

    def __init__(self, conditions: Sequence[Formula], counts: Sequence[int]) -> None:
        self._counts = counts
        cuts = [set[float]() for _ in counts]
        for test in (test for condition in conditions for test in condition.tests()):
            for j in test.features:
                finite = filter(np.isfinite, test.constants)
                cuts[j].update(end for constant in finite for end in (below(constant), constant))
        self._cuts = [sorted(ends) for ends in cuts]
        pairs = zip(counts, self._cuts, strict=True)
        self._missing = [(count or len(ends)) + 1 for count, ends in pairs]

    def tree_of(self, formula: Formula, most: int) -> Grown | None:
        """Its leaves have the rule 0 where the formula is true. None past `most` leaves."""
        condition = self._condition(formula)

        def step(_: None, box: Box, __: int) -> tuple[Any, _Wish | None]:
            wish = next(condition.wishes(box, 1.0), None)
            if wish is not None:
                return None, wish
            return (0,) if condition.truth_range(box)[0] == 1 else (), None

        return self._grown(None, step, most)

    def joint_tree(
        self,
        trees: Sequence[Grown],
        settled: Callable[[list[Any], tuple[int, ...]], Any],
        most: int,
    ) -> Grown | None:
        """One tree for all rules, from each one's own. None past `most` leaves.

        Args:
            settled: From the rules that may still match, as (rule, box) in order, and those that
                do: the same two without what cannot change the outcome.
        """

        def step(state: Any, box: Box, j: int) -> tuple[Any, _Wish | None]:
            waiting, matched = [], state[1]
            allowed = box.get(j, -1)
            for entry in state[0]:
                rule, needs = entry
                if j in needs and not allowed & needs[j]:
                    continue
                if j in needs and not allowed & ~needs[j]:
                    needs = {k: cells for k, cells in needs.items() if k != j}
                    entry = rule, needs
                if needs:
                    waiting.append(entry)
                else:
                    matched = (*matched, rule)
            waiting, matched = settled(waiting, matched)
            if not waiting:
                return matched, None
            # Of the first rule's features, the one that most others wait for too.
            needs = waiting[0][1]
            if len(needs) > 1:
                uses = Counter(k for _, others in waiting for k in others)
                j = max(needs, key=uses.__getitem__)
            else:
                (j,) = needs
            return (waiting, matched), (j, needs[j])

        boxes = [
            (rule, tree.boxes[node])
            for rule, tree in enumerate(trees)
            for node, matched in tree.leaves.items()
            if matched
        ]
        return self._grown((boxes, ()), step, most)

    def ensemble(
        self,
        trees: Sequence[Grown],
        values: Sequence[NDArray[np.float64]],
        first_output: Sequence[int],
        base: NDArray[np.float64],
    ) -> TreeEnsemble:
        """`values` has `[leaves, outputs]` for each tree, in the order of its `leaves`."""
        roots = np.cumsum([0, *(len(tree.splits) for tree in trees)])
        size = int(roots[-1])
        nodes = Nodes(
            feature=np.zeros(size, np.int64),
            threshold=np.zeros(size),
            missing_right=np.zeros(size, bool),
            children=np.arange(size).repeat(2).reshape(size, 2),
            table=np.full(size, -1),
            value=np.zeros((size, values[0].shape[1])),
        )
        tables: dict[tuple[int, int], int] = {}
        for root, tree, leaf_values in zip(roots.tolist(), trees, values, strict=False):
            nodes.value[root + np.array(list(tree.leaves))] = leaf_values
            for node, split in enumerate(tree.splits, root):
                if split is not None:
                    j, right, nodes.threshold[node], child = split
                    nodes.feature[node], nodes.children[node] = j, (root + child, root + child + 1)
                    nodes.missing_right[node] = right >> self._missing[j] & 1
                    if self._counts[j]:
                        nodes.table[node] = tables.setdefault((j, right), len(tables))
        flags = [
            np.array([right >> cell & 1 for cell in range(self._missing[j] + 1)], bool)
            for j, right in tables
        ]
        counts, outputs = np.array(self._counts, np.int64), np.array(first_output, np.int64)
        return TreeEnsemble(nodes, flags, counts, roots[:-1], outputs, base, 1.0, "identity")

    def _condition(self, formula: Formula) -> _Condition:
        if len(formula.features) > 1:
            return _Condition(formula.kind, tuple(map(self._condition, formula.parts)))
        j = min(formula.features, default=0)
        count = self._counts[j]
        values = range(count + 1) if count else [*self._cuts[j], np.finfo(np.float64).max]
        points = torch.tensor([*values, np.nan], dtype=torch.float64, device="cpu")
        cells = Counter[float]()
        for cell, truth in enumerate(formula(points[:, None].expand(-1, j + 1)).tolist()):
            cells[truth] |= 1 << cell
        return _Condition("", feature=j, cells=tuple(sorted(cells.items())))

    def _grown(
        self, start: Any, step: Callable[[Any, Box, int], tuple[Any, _Wish | None]], most: int
    ) -> Grown | None:
        """`step` takes a parent's state, a node's box, and the feature that was just split.

        It gives the node's own state and a wish, or a leaf's rules and None.
        """
        tree = Grown([None], {}, {})
        waiting: list[tuple[int, Any, Box, int]] = [(0, start, {}, -1)]
        while waiting:
            node, state, box, j = waiting.pop()
            state, wish = step(state, box, j)
            if wish is None:
                tree.leaves[node], tree.boxes[node] = state, box
                continue
            if len(tree.splits) >= 2 * most - 1:
                return None
            j, child = wish[0], len(tree.splits)
            allowed = box.get(j, (2 << self._missing[j]) - 1)
            right, threshold = self._split(j, allowed, wish[1])
            tree.splits[node] = j, right, threshold, child
            tree.splits.extend([None, None])
            waiting.append((child, state, box | {j: allowed & ~right}, j))
            waiting.append((child + 1, state, box | {j: allowed & right}, j))
        return tree

    def _split(self, j: int, allowed: int, wished: int) -> tuple[int, float]:
        """The cells that go right, and the threshold. A number may take several splits."""
        if self._counts[j]:
            return wished, 0.0
        missing = 1 << self._missing[j]
        numbers = allowed & ~missing
        is_first_wished = bool(numbers & -numbers & wished)
        unlike = numbers & ~wished if is_first_wished else numbers & wished
        if not unlike:
            return missing, np.inf
        cell = (unlike & -unlike).bit_length() - 1
        right = missing - (1 << cell)
        if bool(wished & missing) != is_first_wished:
            right |= missing
        return right, self._cuts[j][cell - 1]
