"""An ensemble's leaves as boxes: for each feature on a leaf's path, the values that lead there."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch import devices
from xai_torch.data.feature_box import FeatureBox, below
from xai_torch.data.partition import Partition
from xai_torch.devices import to_device
from xai_torch.models.trees import TreeEnsemble

Array = NDArray[Any]
_WORD = 64
_Lines = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Leaves:
    """A leaf's *sides* are its `FeatureBox`es. Each distinct one is stored once; side 0 admits all.

    Attributes:
        node, tree: `[leaves]` in the ensemble. A leaf stands once for each path that reaches it.
        sides: `[leaves, slots]` the sides of each leaf, padded with side 0.
        feature, low, high, missing: `[sides]` as in a `FeatureBox`.
        level_count: `[sides]` the levels of the side's feature; 0 for a number.
        levels: `[sides, levels + 1]` the bits of each side's levels. A category's bit after those
            of its levels stands for any other level.
        opposite: `[sides]` a side that admits just the values that this one does not, or -1.
        forks: `[steps, 2]` the steps that follow each step of a path, or -1. Step 0 is the first
            tree's root.
        step_side, step_leaf: `[steps]` the side that a step narrows, and its leaf or -1.
    """

    node: Tensor
    tree: Tensor
    sides: Tensor
    feature: Tensor
    low: Tensor
    high: Tensor
    missing: Tensor
    level_count: Tensor
    levels: Tensor
    opposite: Tensor
    forks: Tensor
    step_side: Tensor
    step_leaf: Tensor

    @cached_property
    def boxes(self) -> list[FeatureBox]:
        """Each side."""
        packed = np.packbits(self.levels.cpu().numpy(), 1, "little")
        levels = [int.from_bytes(line.tobytes(), "little") for line in packed]
        parts = self.low.tolist(), self.high.tolist(), self.missing.tolist(), levels
        return [FeatureBox(*box) for box in zip(*parts, strict=True)]

    @cached_property
    def side_arrays(self) -> list[Array]:
        """For a kernel: `feature`, `low`, `high`, `missing`, `level_count` and `levels`."""
        parts = self.feature, self.low, self.high, self.missing, self.level_count, self.levels
        return devices.arrays(*(part.cpu() for part in parts))

    @property
    def is_category(self) -> Tensor:
        return self.level_count > 0

    def thresholds(self, features: int) -> list[list[float]]:
        """For each feature, in order, the `t` of its splits `x <= t`."""
        ends = torch.stack([below(self.low), self.high])
        is_real = ends.isfinite() & torch.stack([self.low, self.high]).isfinite()
        ends, owners = ends[is_real].cpu(), self.feature.expand(2, -1)[is_real].cpu()
        return [np.unique(ends[owners == j].numpy()).tolist() for j in range(features)]

    def admit_codes(self, count: int) -> Tensor:
        """`[sides, count]` whether each side admits each code, unseen categories included."""
        codes = torch.arange(count, device=self.low.device)
        return self.levels.gather(1, codes.minimum(self.level_count[:, None]))

    def admit(self, rows: Tensor) -> Tensor:
        """`[rows, sides]` whether each row's value lies inside each side."""
        if devices.is_host(rows.device):
            from xai_torch.models.tree_walk import admitted

            return torch.from_numpy(admitted(*devices.arrays(rows.T), *self.side_arrays).T)
        x = rows[:, self.feature]
        codes = x.nan_to_num(0.0).clamp(min=0).minimum(self.level_count).long()
        is_between = (self.low <= x) & (x <= self.high)
        inside = torch.where(self.is_category, self.levels.T.gather(0, codes), is_between)
        return torch.where(x.isnan(), self.missing, inside)


class PlayerLeaves:
    """Leaves with one side for each player on their path.

    Where a leaf has several sides in one player, they become one *joint* side, which is numbered
    after all plain ones.

    Attributes:
        sides: `[leaves, slots]`, padded with side 0.
        player: `[sides]`.
        members: `[joint sides, any]` the plain sides that each joins, padded likewise.
    """

    def __init__(self, leaves: Leaves, players: Partition) -> None:
        self.leaves, self.players = leaves, players
        player = torch.from_numpy(players.ids).to(leaves.feature.device)[leaves.feature]
        self.sides, self.members = leaves.sides, leaves.sides[:0]
        if not players.is_identity:
            lines, members = _joint_sides(leaves.sides.tolist(), player.tolist())
            self.sides = torch.from_numpy(_padded(lines)).to(player.device)
            self.members = torch.from_numpy(_padded(members)).to(player.device)
        self.player = torch.cat([player, player[self.members[:, 0]]])

    def joined(self, weights: Tensor) -> Tensor:
        """`[rows, sides]` from the plain sides' weights: a joint side has their product."""
        if not len(self.members):
            return weights
        factors = (weights.T[self.members[:, i]] for i in range(self.members.shape[1]))
        return torch.cat([weights.T, reduce(torch.mul, factors)]).T

    def admit(self, rows: Tensor) -> Tensor:
        """`[rows, sides]` whether each side admits each row."""
        return self.joined(self.leaves.admit(rows))


def _joint_sides(paths: list[list[int]], player_of: list[int]) -> tuple[_Lines, _Lines]:
    """Each leaf's side in each player, and each joint side's plain ones."""
    numbers: dict[tuple[int, ...], int] = {}

    def number(members: list[int]) -> int:
        if len(members) == 1:
            return members[0]
        return numbers.setdefault(tuple(sorted(members)), len(player_of) + len(numbers))

    lines = []
    for path in paths:
        by_player = defaultdict(list)
        for side in filter(None, path):
            by_player[player_of[side]].append(side)
        lines.append(list(map(number, by_player.values())))
    return lines, list(numbers)


def _padded(lines: _Lines) -> np.ndarray:
    """`[lines, slots]`, with at least one slot."""
    slots = max([1, *map(len, lines)])
    padded = [[*line] + [0] * (slots - len(line)) for line in lines]
    return np.array(padded, np.int64).reshape(-1, slots)


class _Boxes(NamedTuple):
    """`FeatureBox`es side by side, with `levels` as `[boxes, words]` of 64 bits."""

    feature: Array
    low: Array
    high: Array
    missing: Array
    levels: Array

    def at(self, index: Array) -> "_Boxes":
        return _Boxes(*(part[index] for part in self))

    def joined(self, other: "_Boxes") -> "_Boxes":
        return _Boxes(*map(np.concatenate, zip(self, other, strict=True)))

    def numbered(self) -> Array:
        """`[boxes]` the same number for equal ones, in the order in which they first come."""
        numbers = np.zeros(len(self.feature), np.int64)
        for column in (self.feature, self.low, self.high, self.missing, *self.levels.T):
            codes, distinct = pd.factorize(column)
            numbers = pd.factorize(numbers * len(distinct) + codes)[0]
        return numbers


class _Steps(NamedTuple):
    """The steps that a row can take from the roots, level by level. The roots come first.

    Attributes:
        boxes: What each step has left of its parent's feature. A root's admits all.
        earlier: The step that last narrowed that feature, or 0.
        forks: `[steps, 2]` as in `Leaves`.
        levels: The steps at each depth.
        ends: `[leaves, 3]` the step, node and tree of each leaf.
        paths: `[leaves, slots]` for each feature on a leaf's path its last step, padded with 0.
    """

    boxes: _Boxes
    earlier: Array
    forks: Array
    levels: list[Array]
    ends: Array
    paths: Array

    def depth_first(self) -> Array:
        """`[steps]` each one's place in a walk that goes right first."""
        # A last entry stands for the fork -1.
        sizes, places = np.zeros((2, len(self.forks) + 1), np.int64)
        for steps in reversed(self.levels):
            sizes[steps] = 1 + sizes[self.forks[steps]].sum(1)
        roots = self.levels[0]
        places[roots] = sizes[roots].cumsum() - sizes[roots]
        for steps in self.levels:
            left, right = self.forks[steps].T
            places[right] = places[steps] + 1
            places[left] = places[steps] + 1 + sizes[right]
        places[-1] = -1
        return places


def leaves_of(trees: TreeEnsemble, most: float = np.inf) -> Leaves | None:
    """None if there are more than `most` leaves."""
    if int((trees.branches[:, 0] == trees.branches[:, 1]).sum()) > most:
        return None
    nodes = {name: buffer.cpu().numpy() for name, buffer in trees.named_buffers()}
    steps = _steps(nodes, most)
    if steps is None:
        return None
    places = steps.depth_first()
    order = np.argsort(places[:-1])
    step_side = steps.boxes.at(order).numbered()
    side_of = step_side[places[:-1]]
    example = np.empty(step_side.max() + 1, np.int64)
    example[step_side] = order
    boxes = steps.boxes.at(example)

    in_order = np.argsort(places[steps.ends[:, 0]])
    last_step, node, tree = steps.ends[in_order].T
    step_leaf = np.full(len(order), -1)
    step_leaf[places[last_step]] = np.arange(len(node))

    # A feature's first split on a path parts all of its values in two.
    halves = steps.forks[(steps.forks >= 0).all(1)]
    halves = side_of[halves[steps.earlier[halves[:, 0]] == 0]]
    opposite = np.full(len(example), -1)
    opposite[halves] = halves[:, ::-1]

    counts = nodes["level_counts"]
    levels = np.unpackbits(boxes.levels.view(np.uint8), 1, counts.max() + 1, "little")
    arrays = {
        "node": node,
        "tree": tree,
        "sides": side_of[steps.paths[in_order]],
        "feature": boxes.feature,
        "low": boxes.low,
        "high": boxes.high,
        "missing": boxes.missing,
        "level_count": counts[boxes.feature] * (boxes.low > boxes.high),
        "levels": levels.astype(bool),
        "opposite": opposite,
        "forks": places[steps.forks[order]],
        "step_side": step_side,
        "step_leaf": step_leaf,
    }
    return Leaves(**{name: to_device(array, trees.value) for name, array in arrays.items()})


def _steps(nodes: Mapping[str, Array], most: float) -> _Steps | None:
    """From the buffers of a `TreeEnsemble`. None if there are more than `most` leaves."""
    children, node = nodes["branches"], nodes["roots"]
    table_of, tables = _level_tables(nodes)
    tree = step = np.arange(len(node))
    zeros, no_levels = np.zeros_like(node), np.zeros((len(node), tables.shape[2]), np.uint64)
    boxes = _Boxes(zeros, zeros - np.inf, zeros + np.inf, zeros == 0, no_levels)
    path, width = zeros[:, None], zeros
    all_earlier, all_forks, levels, ends, paths = [zeros], [], [], [], []
    leaves = 0
    while len(step):
        is_leaf = children[node, 0] == node
        if leaves + len(step) > most:
            return None
        leaves += is_leaf.sum()
        levels.append(step)
        ends.append(np.column_stack([step, node, tree])[is_leaf])
        paths.append(path[is_leaf])
        node, tree, path, width = (part[~is_leaf] for part in (node, tree, path, width))

        is_same = (boxes.feature[path] == nodes["feature"][node, None]) & (path > 0)
        slot = np.where(is_same.any(1), is_same.argmax(1), width)
        if (slot == path.shape[1]).any():
            path = np.pad(path, ((0, 0), (0, 1)))
        earlier = path[np.arange(len(path)), slot]
        halves = _halves(nodes, node, boxes.at(earlier), tables[table_of[node]])
        is_taken = (halves.low <= halves.high) | halves.missing | halves.levels.any(1)
        taken = np.flatnonzero(is_taken)
        parent, right = np.divmod(taken, 2)

        step = len(boxes.feature) + np.arange(len(taken))
        boxes = boxes.joined(halves.at(taken))
        forks = np.full((len(is_leaf), 2), -1)
        forks[np.flatnonzero(~is_leaf)[parent], right] = step
        all_forks.append(forks)
        all_earlier.append(earlier[parent])
        node, tree, path = children[node[parent], right], tree[parent], path[parent]
        path[np.arange(len(path)), slot[parent]] = step
        width = np.maximum(width, slot + 1)[parent]
    padded = np.zeros((leaves, path.shape[1]), np.int64)
    for stop, part in zip(np.cumsum([len(part) for part in paths]), paths, strict=True):
        padded[stop - len(part) : stop, : part.shape[1]] = part
    earlier, forks = np.concatenate(all_earlier), np.concatenate(all_forks)
    return _Steps(boxes, earlier, forks, levels, np.concatenate(ends), padded)


def _level_tables(nodes: Mapping[str, Array]) -> tuple[Array, Array]:
    """Each node's table, and `[tables, 2, words]` the levels that go left, and right."""
    starts, first, table_of = np.unique(nodes["level_start"], True, True)
    counts = nodes["level_counts"]
    codes = np.arange((counts.max() // _WORD + 1) * _WORD)
    is_level = (codes <= counts[nodes["feature"][first], None]) & (starts[:, None] > 0)
    goes_right = nodes["level_right"].take(starts[:, None] + codes, mode="clip")
    flags = np.stack([is_level & ~goes_right, is_level & goes_right], 1)
    return table_of, np.packbits(flags, 2, "little").view(np.uint64)


def _halves(nodes: Mapping[str, Array], node: Array, whole: _Boxes, tables: Array) -> _Boxes:
    """What each split leaves of a box on its left, and on its right, in turns."""
    feature, threshold = nodes["feature"][node], nodes["threshold"][node]
    level_start = nodes["level_start"][node]
    is_category = level_start > 0
    with np.errstate(over="ignore"):
        start = np.nextafter(threshold, np.inf)
    low = np.column_stack([whole.low, np.maximum(whole.low, start)])
    high = np.column_stack([np.minimum(whole.high, threshold), whole.high])
    # An infinite threshold parts all numbers from the missing value.
    has_no_numbers = np.column_stack([threshold == -np.inf, start == np.inf]) | is_category[:, None]
    low[has_no_numbers], high[has_no_numbers] = np.inf, -np.inf

    missing_slot = (level_start + nodes["level_counts"][feature] + 1) * is_category
    missing_right = nodes["missing_right"][node] | nodes["level_right"][missing_slot]
    missing = whole.missing[:, None] & np.column_stack([~missing_right, missing_right])
    # Only the box that admits all has numbers in a category.
    is_narrowed = whole.low > whole.high
    levels = np.where(is_narrowed[:, None, None], tables & whole.levels[:, None], tables)
    levels = levels.reshape(-1, tables.shape[2])
    return _Boxes(feature.repeat(2), low.ravel(), high.ravel(), missing.ravel(), levels)
