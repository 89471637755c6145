"""An ensemble's leaves as boxes: for each feature on a leaf's path, the values that lead there."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from xai_torch import devices
from xai_torch.models.trees import TreeEnsemble

# (low, high, admits a gap, admitted levels or None for a number)
_Side = tuple[float, float, bool, bytes | None]
_WHOLE_LINE: _Side = (-np.inf, np.inf, True, None)


@dataclass(frozen=True)
class Leaves:
    """Leaves share their sides, so each distinct side is stored once. Side 0 admits everything.

    Attributes:
        node, tree: `[leaves]` in the ensemble. A leaf that several paths reach stands once for each.
        sides: `[leaves, slots]` the sides of each leaf, padded with side 0.
        feature, low, high, admits_gap: `[sides]`; a number is inside if `low < x <= high`.
        level_count: `[sides]` the levels of the side's feature; 0 for a number.
        admits_level: `[sides, levels + 1]` for each level of a category, and then for any other.
        forks: `[steps, 2]` the steps that follow each step of a path, or -1. Step 0 is the first tree's root.
        step_side, step_leaf: `[steps]` the side that a step narrows, and the leaf at which it ends, or -1.
    """

    node: Tensor
    tree: Tensor
    sides: Tensor
    feature: Tensor
    low: Tensor
    high: Tensor
    admits_gap: Tensor
    level_count: Tensor
    admits_level: Tensor
    forks: Tensor
    step_side: Tensor
    step_leaf: Tensor

    @property
    def is_category(self) -> Tensor:
        return self.level_count > 0

    def admit_codes(self, count: int) -> Tensor:
        """`[sides, count]` whether each side admits each code, unseen levels included."""
        return self.admits_level.gather(
            1, torch.arange(count, device=self.low.device).minimum(self.level_count[:, None])
        )

    def admit(self, rows: Tensor) -> Tensor:
        """`[rows, sides]` whether each row's value lies inside each side."""
        if devices.is_host(rows.device):
            from xai_torch.models.leaf_kernel import admitted

            parts = (
                rows.T,
                self.feature,
                self.low,
                self.high,
                self.admits_gap,
                self.level_count,
                self.admits_level,
            )
            return torch.from_numpy(admitted(*devices.arrays(*parts))).T
        x = rows[:, self.feature]
        codes = x.nan_to_num(0.0).clamp(min=0).minimum(self.level_count).long()
        inside = torch.where(
            self.is_category,
            self.admits_level.T.gather(0, codes),
            (self.low < x) & (x <= self.high),
        )
        return torch.where(x.isnan(), self.admits_gap, inside)


def leaves_of(trees: TreeEnsemble, most: float = np.inf) -> Leaves | None:
    """None if there are more than `most` leaves."""
    if int((trees.branches[:, 0] == trees.branches[:, 1]).sum()) > most:
        return None
    numbers: dict[tuple[int, _Side], int] = {(0, _WHOLE_LINE): 0}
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
    slots = max(1, *map(len, paths))
    sides = np.array([path + [0] * (slots - len(path)) for path in paths])
    admits_level = np.zeros((len(numbers), int(trees.level_counts.max()) + 1), bool)
    for (_, (*_, levels)), number in numbers.items():
        if levels:
            admits_level[number, : len(levels)] = np.frombuffer(levels, bool)
    columns = zip(
        *((feature, *side[:3], len(side[3] or b" ") - 1) for feature, side in numbers), strict=True
    )
    table = np.array(steps)
    arrays = [
        *np.array(ends).T,
        sides,
        *map(np.array, columns),
        admits_level,
        table[:, :2],
        *table[:, 2:].T,
    ]
    return Leaves(
        *(torch.from_numpy(np.ascontiguousarray(array)).to(trees.value.device) for array in arrays)
    )


def _steps(tree: TreeEnsemble) -> Iterator[tuple[int, tuple[int, int], int, dict[int, _Side], int]]:
    """Each step that a row can take: its tree, its parent and direction, its feature, all sides, and its leaf or -1."""
    children, feature, threshold = (
        tree.branches.tolist(),
        tree.feature.tolist(),
        tree.threshold.tolist(),
    )
    missing_right, level_start = tree.missing_right.tolist(), tree.level_start.tolist()
    level_right, level_counts = tree.level_right.cpu().numpy(), tree.level_counts.tolist()
    stack: list[tuple[int, tuple[int, int], int, dict[int, _Side], int]] = [
        (number, (-1, 0), 0, {}, root)
        for number, root in reversed(list(enumerate(tree.roots.tolist())))
    ]
    step = -1
    while stack:
        number, way, j, path, node = stack.pop()
        step += 1
        yield number, way, j, path, node if children[node][0] == node else -1
        if children[node][0] == node:
            continue
        j = feature[node]
        low, high, gap, levels = path.get(j, _WHOLE_LINE)
        for right, child in enumerate(children[node]):
            side: _Side
            if level_start[node]:
                goes = level_right[level_start[node] :][: level_counts[j] + 2] == right
                kept = goes[:-1] if levels is None else goes[:-1] & np.frombuffer(levels, bool)
                side = (low, high, gap and bool(goes[-1]), kept.tobytes())
            else:
                bounds = (
                    (max(low, threshold[node]), high)
                    if right
                    else (low, min(high, threshold[node]))
                )
                side = (bounds[0], bounds[1], gap and missing_right[node] == right, None)
            if side[2] or (side[0] < side[1] if side[3] is None else any(side[3])):
                stack.append((number, (step, right), j, {**path, j: side}, child))
