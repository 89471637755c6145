"""Oblivious trees whose splits read several features at once, as trees that read one at a time.

Each split becomes an ordered decision diagram (Bryant, 1986), and a tree the product of its splits'
diagrams. Paths that leave the same questions open share their nodes, which keeps that small.
"""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.blocks import block_size, blocks_of
from xai_torch.models.lowering.heads import NoTensorForm

Array = NDArray[Any]
# The most entries, in all, of the tables that say which levels go right.
_MOST_ENTRIES, _BLOCK_CELLS = 2**27, 2**18
TOO_MANY_LEVELS = "its combinations of categories have too many levels"


class Variable(NamedTuple):
    """A test of one input, or with more than two `outcomes` its level. Diagrams take them in order.

    Attributes:
        levels: How many the feature behind the input has; 0 for a number.
        right: A byte for each slot of a category, 1 if it goes right. Empty for a `threshold`.
    """

    levels: int
    feature: int
    outcomes: int
    input: int
    threshold: float = np.inf
    missing_right: bool = False
    right: bytes = b""


class Splits(NamedTuple):
    """Nodes that follow all the leaves.

    Attributes:
        variable: `[nodes]` positions in `variables`.
        table: `[nodes]` for a variable of many outcomes, which of `tables` parts them; else -1.
    """

    variables: Sequence[Variable]
    variable: Array
    children: Array
    table: Array
    tables: list[Array]
    roots: Array


class Diagrams:
    """The diagrams of some splits. Node 0 says "left" and node 1 "right"."""

    def __init__(self) -> None:
        self._numbers: dict[Variable, int] = {}
        self._variable = [-1, -1]
        self._children: list[Array] = [np.zeros(0, np.int64)]

    def add_test(self, test: Variable) -> int:
        """The root of a split that is one test."""
        return int(self._add(test, np.array([[0, 1]]))[0])

    def add_tables(self, variables: Sequence[Variable], right: Array) -> list[int]:
        """The roots of splits that go `right [splits, *outcomes]`, for variables in their order."""
        nodes = right.astype(np.int64)
        for variable in reversed(variables):
            lines = nodes.reshape(-1, variable.outcomes)
            nodes = lines[:, 0].copy()
            matters = (lines != lines[:, :1]).any(1)
            examples, kinds = _distinct(lines[matters])
            nodes[matters] = self._add(variable, examples)[kinds]
        return list(nodes.tolist())

    def product(self, splits: Array, first_leaves: Array, leaves: int) -> Splits:
        """Trees in which split `d` of `splits [trees, depth]` gives bit `d` of the leaf."""
        variables = sorted(self._numbers)
        ranks = np.argsort([*(self._numbers[one] for one in variables), len(variables)])
        variable = ranks[self._variable]
        outcomes = np.array([one.outcomes for one in variables] + [0])
        starts = outcomes[variable].cumsum() - outcomes[variable]
        product = _Product(variable, outcomes, starts, np.concatenate(self._children), leaves)
        return product.splits(variables, np.column_stack([first_leaves, splits]))

    def _add(self, variable: Variable, children: Array) -> Array:
        number = self._numbers.setdefault(variable, len(self._numbers))
        first = len(self._variable)
        self._variable += [number] * len(children)
        self._children.append(children.ravel())
        return np.arange(first, len(self._variable))


class _Product:
    """Walks the diagrams of all trees together.

    A *state* is a tree's first leaf, and then the node that each of its splits has reached. Until
    the end, state `s` stands as the child `~s`.
    """

    def __init__(
        self, variable: Array, outcomes: Array, starts: Array, children: Array, leaves: int
    ) -> None:
        self._variable, self._outcomes = variable, outcomes
        self._starts, self._children = starts, children
        self._node_count, self._state_count, self._entries = leaves, 0, 0
        self._nodes = [np.zeros((0, 4), np.int64)]
        self._tables: dict[bytes, int] = {}

    def splits(self, variables: Sequence[Variable], states: Array) -> Splits:
        trees = self._state_count = len(states)
        numbers, settled = np.arange(trees), []
        first = _least(self._variable[states[:, 1:]])
        while len(states):
            # Levels wait for all earlier variables, so that equal states meet.
            is_chosen = self._outcomes[first] == 0
            if not is_chosen.any():
                is_test = self._outcomes[first] == 2
                is_chosen = is_test if is_test.any() else first == first.min()
            distinct, kinds = _distinct(states[is_chosen])
            born = self._state_count
            outcomes = int(self._outcomes[first[is_chosen.argmax()]])
            blocks = blocks_of(len(distinct), block_size(outcomes + states.shape[1], _BLOCK_CELLS))
            parts = [self._expand(distinct[block], outcomes) for block in blocks]
            nodes, later = map(np.concatenate, zip(*parts, strict=True))
            settled.append((numbers[is_chosen], nodes[kinds]))
            numbers = np.append(numbers[~is_chosen], np.arange(born, self._state_count))
            first = np.append(first[~is_chosen], _least(self._variable[later[:, 1:]]))
            states = np.concatenate([states[~is_chosen], later])
        node_of = np.empty(self._state_count, np.int64)
        for numbers, nodes in settled:
            node_of[numbers] = nodes
        found = np.concatenate(self._nodes)
        children = found[:, 2:]
        children[children < 0] = node_of[~children[children < 0]]
        tables = [np.frombuffer(right, bool) for right in self._tables]
        return Splits(variables, found[:, 0], children, found[:, 1], tables, node_of[:trees])

    def _expand(self, states: Array, outcomes: int) -> tuple[Array, Array]:
        """Each state's node, and the states that follow. A leaf's state has no `outcomes`."""
        reached = states[:, 1:]
        if not outcomes:
            return states[:, 0] + reached @ (1 << np.arange(reached.shape[1])), states[:0]
        variables = self._variable[reached]
        variable = _least(variables)
        moves = variables == variable[:, None]
        groups, parent, outcome = self._groups(reached, moves, outcomes)
        later = states[parent]
        for split, is_moving in enumerate(moves.T, 1):
            moved = np.flatnonzero(is_moving[parent])
            later[moved, split] = self._children[self._starts[later[moved, split]] + outcome[moved]]

        # A state with `g` groups gets the nodes 1 to `g - 1`. Node `m` parts the first `m` groups
        # from the others, and the nodes form a balanced search tree.
        sizes = np.bincount(parent)
        state = np.repeat(np.arange(len(sizes)), sizes - 1)
        before = (sizes - 1).cumsum() - sizes
        m = np.arange(len(state)) - before[state]
        own = self._node_count + np.arange(len(state))
        group = self._state_count + (sizes.cumsum() - sizes)[state] + m
        down = (m & -m) // 2
        up = np.minimum(down, _highest_bit(sizes[state] - 1 - m))
        left, right = np.where(down, own - down, ~(group - 1)), np.where(up, own + up, ~group)
        table = np.full(len(state), -1)
        if outcomes > 2:
            self._spend(len(state) * outcomes)
            table = self._add_tables(groups[state] >= m[:, None])
        self._nodes.append(np.column_stack([variable[state], table, left, right]))
        tops = self._node_count + before + _highest_bit(sizes - 1)
        self._node_count += len(state)
        self._state_count += len(later)
        return tops, later

    def _groups(self, reached: Array, moves: Array, outcomes: int) -> tuple[Array, Array, Array]:
        """Outcomes that lead to the same state form a group.

        Returns:
            `[states, outcomes]` each one's group, and for each group its state and an outcome.
        """
        if outcomes == 2:
            return (np.zeros((0, 2)), *np.divmod(np.arange(2 * len(reached)), 2))
        keys = np.zeros((len(reached), outcomes), np.int64)
        for nodes, is_moving, salt in zip(reached.T, moves.T, _salts(len(moves.T)), strict=True):
            places = self._starts[nodes[is_moving], None] + np.arange(outcomes)
            keys[is_moving] += salt * self._children[places]
        order = keys.argsort(1)
        keys = np.take_along_axis(keys, order, 1)
        is_first = np.ones(keys.shape, bool)
        is_first[:, 1:] = keys[:, 1:] != keys[:, :-1]
        groups = np.empty(keys.shape, np.int16)
        np.put_along_axis(groups, order, is_first.cumsum(1) - 1, 1)
        return groups, is_first.nonzero()[0], order[is_first]

    def _add_tables(self, right: Array) -> Array:
        examples, kinds = _distinct(np.packbits(right, 1))
        tables = map(np.ndarray.tobytes, np.unpackbits(examples, 1, right.shape[1]))
        return np.array([self._tables.setdefault(one, len(self._tables)) for one in tables])[kinds]

    def _spend(self, entries: int) -> None:
        self._entries += entries
        if self._entries > _MOST_ENTRIES:
            raise NoTensorForm(TOO_MANY_LEVELS)


def _distinct(lines: Array) -> tuple[Array, Array]:
    """The distinct lines, and which of them each line is. They are told apart by a 64-bit hash."""
    kinds, keys = pd.factorize(lines @ _salts(lines.shape[1]))
    examples = np.empty(len(keys), np.int64)
    examples[kinds] = np.arange(len(lines))
    return lines[examples], kinds


@cache
def _salts(count: int) -> Array:
    return np.random.default_rng(0).integers(2**63, size=count)


def _least(lines: Array) -> Array:
    """Of each line. NumPy is slow along a short axis."""
    return np.asarray(reduce(np.minimum, lines.T))


def _highest_bit(numbers: Array) -> Array:
    """The greatest power of 2 in each; 0 for 0."""
    return np.asarray((1 << np.frexp(numbers)[1].astype(np.int64)) >> 1)
