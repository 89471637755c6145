"""An ensemble's leaves as boxes: for each feature on a leaf's path, the values that lead there."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from xai_torch import devices
from xai_torch.data.feature_box import FeatureBox, above, below
from xai_torch.data.partition import Partition
from xai_torch.models.trees import TreeEnsemble

_ANY_NUMBER = FeatureBox(-math.inf, math.inf, missing=True)
# A step's tree, its parent step and direction, its feature, the path's boxes, and its leaf or -1.
_Step = tuple[int, tuple[int, int], int, dict[int, FeatureBox], int]
_Lines = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Leaves:
    """A leaf's *sides* are its `FeatureBox`es. Each distinct one is stored once; side 0 admits all.

    Attributes:
        node, tree: `[leaves]` in the ensemble. A leaf stands once for each path that reaches it.
        sides: `[leaves, slots]` the sides of each leaf, padded with side 0.
        boxes: Each side. A category's bit after those of its levels stands for any other level.
        feature, low, high, missing: `[sides]` the same as tensors.
        level_count: `[sides]` the levels of the side's feature; 0 for a number.
        levels: `[sides, levels + 1]` the bits of each side's levels.
        forks: `[steps, 2]` the steps that follow each step of a path, or -1. Step 0 is the first
            tree's root.
        step_side, step_leaf: `[steps]` the side that a step narrows, and its leaf or -1.
    """

    boxes: list[FeatureBox]
    node: Tensor
    tree: Tensor
    sides: Tensor
    feature: Tensor
    low: Tensor
    high: Tensor
    missing: Tensor
    level_count: Tensor
    levels: Tensor
    forks: Tensor
    step_side: Tensor
    step_leaf: Tensor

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

            boxes = self.low, self.high, self.missing, self.level_count, self.levels
            return torch.from_numpy(admitted(*devices.arrays(rows.T, self.feature, *boxes))).T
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


def leaves_of(trees: TreeEnsemble, most: float = np.inf) -> Leaves | None:
    """None if there are more than `most` leaves."""
    if int((trees.branches[:, 0] == trees.branches[:, 1]).sum()) > most:
        return None
    numbers = {(0, _ANY_NUMBER): 0}
    ends: list[tuple[int, int]] = []
    paths: list[list[int]] = []
    steps: list[list[int]] = []
    for tree, (parent, right), feature, path, leaf in _steps(trees):
        if parent >= 0:
            steps[parent][right] = len(steps)
        side = numbers.setdefault((feature, path[feature]), len(numbers)) if path else 0
        steps.append([-1, -1, side, -1 if leaf < 0 else len(ends)])
        if leaf >= 0:
            ends.append((leaf, tree))
            paths.append([numbers[item] for item in path.items()])
            if len(ends) > most:
                return None
    sides = _padded(paths)
    features = np.array([feature for feature, _ in numbers])
    boxes = [box for _, box in numbers]
    low, high, missing, bits, _ = zip(*boxes, strict=True)
    level_count = trees.level_counts.cpu().numpy()[features] * (np.array(low) > high)
    width = int(trees.level_counts.max()) + 1
    packed = np.frombuffer(b"".join(one.to_bytes(width // 8 + 1, "little") for one in bits), "u1")
    levels = np.unpackbits(packed.reshape(len(boxes), -1), 1, width, "little").astype(bool)
    table = np.array(steps)
    arrays = [*np.array(ends).T, sides, features, low, high, missing, level_count, levels]
    arrays += [table[:, :2], table[:, 2], table[:, 3]]
    device = trees.value.device
    return Leaves(boxes, *(torch.from_numpy(np.ascontiguousarray(a)).to(device) for a in arrays))


def _steps(trees: TreeEnsemble) -> Iterator[_Step]:
    """Each step that a row can take, depth first."""
    children = trees.branches.tolist()
    features = trees.feature.tolist()
    thresholds = trees.threshold.tolist()
    missing_right = trees.missing_right.tolist()
    level_start = trees.level_start.tolist()
    level_right = trees.level_right.cpu().numpy()
    level_counts = trees.level_counts.tolist()
    roots = list(enumerate(trees.roots.tolist()))
    stack: list[_Step] = [(tree, (-1, 0), 0, {}, root) for tree, root in reversed(roots)]
    step = -1
    while stack:
        tree, way, j, path, node = stack.pop()
        step += 1
        is_leaf = children[node][0] == node
        yield tree, way, j, path, node if is_leaf else -1
        if is_leaf:
            continue
        j = features[node]
        if level_start[node]:
            goes_right = level_right[level_start[node] :][: level_counts[j] + 2]
            halves = _split_levels(path.get(j), goes_right)
        else:
            halves = _split_numbers(path.get(j, _ANY_NUMBER), thresholds[node], missing_right[node])
        for right, half in enumerate(halves):
            if not half.is_empty:
                stack.append((tree, (step, right), j, {**path, j: half}, children[node][right]))


def _split_numbers(
    box: FeatureBox, threshold: float, missing_right: bool
) -> tuple[FeatureBox, FeatureBox]:
    start = above(threshold)
    left = FeatureBox(box.low, min(box.high, threshold), box.missing and not missing_right)
    right = FeatureBox(max(box.low, start), box.high, box.missing and missing_right)
    # An infinite threshold parts all numbers from the missing value.
    if threshold == -math.inf:
        left = FeatureBox(missing=left.missing)
    if start == math.inf:
        right = FeatureBox(missing=right.missing)
    return left, right


def _split_levels(box: FeatureBox | None, goes_right: np.ndarray) -> tuple[FeatureBox, FeatureBox]:
    """`goes_right` has an entry for each level, for any other, and for the missing value."""
    if box is None:
        box = FeatureBox(missing=True, levels=(1 << len(goes_right) - 1) - 1)
    bits = int.from_bytes(np.packbits(goes_right, bitorder="little"), "little")
    missing_right = bool(goes_right[-1])
    return (
        FeatureBox(missing=box.missing and not missing_right, levels=box.levels & ~bits),
        FeatureBox(missing=box.missing and missing_right, levels=box.levels & bits),
    )
