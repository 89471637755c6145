"""One tree's leaves as boxes: for each feature on a leaf's path, the values that lead there."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from xai_torch.models.trees import TreeEnsemble

# (low, high, admits a gap, admitted levels or None for a number)
_Side = tuple[float, float, bool, bytes | None]
_WHOLE_LINE: _Side = (-np.inf, np.inf, True, None)


@dataclass(frozen=True)
class Leaves:
    """Leaves share their sides, so each distinct side is stored once. Side 0 admits everything.

    Attributes:
        outputs: `[leaves, outputs]` raw outputs. A leaf that several paths reach stands once for each.
        sides: `[leaves, slots]` the sides of each leaf, padded with side 0.
        feature, low, high, admits_gap: `[sides]`; a number is inside if `low < x <= high`.
        level_count: `[sides]` the levels of the side's feature; 0 for a number.
        admits_level: `[sides, levels + 1]` for each level of a category, and then for any other.
    """

    outputs: Tensor
    sides: Tensor
    feature: Tensor
    low: Tensor
    high: Tensor
    admits_gap: Tensor
    level_count: Tensor
    admits_level: Tensor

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
        x = rows[:, self.feature]
        codes = x.nan_to_num(0.0).clamp(min=0).minimum(self.level_count).long()
        inside = torch.where(self.is_category, self.admits_level.T.gather(0, codes), (self.low < x) & (x <= self.high))
        return torch.where(x.isnan(), self.admits_gap, inside)


def leaves_of(tree: TreeEnsemble) -> Leaves:
    """The boxes of an ensemble that holds one tree."""
    paths = _paths(tree)
    numbers: dict[tuple[int, _Side], int] = {(0, _WHOLE_LINE): 0}
    sides = np.zeros((len(paths), max(1, *(len(path) for _, path in paths))), np.int64)
    for leaf, (_, path) in enumerate(paths):
        sides[leaf, : len(path)] = [numbers.setdefault(item, len(numbers)) for item in path.items()]
    admits_level = np.zeros((len(numbers), int(tree.level_counts.max()) + 1), bool)
    for (_, (*_, levels)), number in numbers.items():
        admits_level[number, : len(levels or b"")] = np.frombuffer(levels or b"", bool)
    columns = zip(*((feature, *side[:3], len(side[3] or b" ") - 1) for feature, side in numbers), strict=True)
    arrays = [sides, *map(np.array, columns), admits_level]
    device = tree.value.device
    outputs = tree.link(tree.base + tree.value[torch.tensor([node for node, _ in paths], device=device)])
    return Leaves(outputs, *(torch.from_numpy(array).to(device) for array in arrays))


def _paths(tree: TreeEnsemble) -> list[tuple[int, dict[int, _Side]]]:
    """For each path that a row can take, its leaf and the side that it leaves to each feature."""
    children, feature, threshold = tree.branches.tolist(), tree.feature.tolist(), tree.threshold.tolist()
    missing_right, level_start = tree.missing_right.tolist(), tree.level_start.tolist()
    level_right, level_counts = tree.level_right.cpu().numpy(), tree.level_counts.tolist()
    paths = []
    stack: list[tuple[int, dict[int, _Side]]] = [(0, {})]
    while stack:
        node, path = stack.pop()
        if children[node][0] == node:
            paths.append((node, path))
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
                bounds = (max(low, threshold[node]), high) if right else (low, min(high, threshold[node]))
                side = (bounds[0], bounds[1], gap and missing_right[node] == right, None)
            if side[2] or (side[0] < side[1] if side[3] is None else any(side[3])):
                stack.append((child, {**path, j: side}))
    return paths
