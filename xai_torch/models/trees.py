"""The one form of a tree, a forest or a booster: flat node tensors over encoded rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.models.box import Core
from xai_torch.models.callables import refuse_gradients

_TENSOR_WALK_CELLS = 2**24


@dataclass(frozen=True)
class Tree:
    """One tree's nodes, the root first. A leaf is both of its own children.

    A number goes right above `threshold`, or if it is missing and `missing_right`. A category goes by
    `level_right[node]`, which has an entry for each level and a last one for a missing value.
    """

    feature: NDArray[np.int64]
    threshold: NDArray[np.float64]
    missing_right: NDArray[np.bool_]
    children: NDArray[np.int64]
    level_right: dict[int, NDArray[np.bool_]]
    value: NDArray[np.float64]
    first_output: int

    @property
    def depth(self) -> int:
        depth, level = 0, np.zeros(1, np.int64)
        while len(level := level[self.children[level, 0] != level]):
            depth, level = depth + 1, self.children[level].ravel()
        return depth


class TreeEnsemble(Core):
    """`(base + Σ leaves) / divisor`, exponentiated for a log link."""

    feature: Tensor
    threshold: Tensor
    missing_right: Tensor
    branches: Tensor
    level_start: Tensor
    level_right: Tensor
    level_counts: Tensor
    value: Tensor
    roots: Tensor
    depths: Tensor
    first_output: Tensor
    base: Tensor

    def __init__(
        self,
        trees: Sequence[Tree],
        level_counts: Sequence[int],
        base: NDArray[np.float64],
        divisor: float = 1.0,
        log_link: bool = False,
    ) -> None:
        super().__init__()
        self.divisor, self.log_link = divisor, log_link
        roots = np.cumsum([0, *(len(tree.feature) for tree in trees)])
        tables = {
            root + node: t for root, tree in zip(roots, trees, strict=False) for node, t in tree.level_right.items()
        }
        # Entry 0 says "left" and serves every numeric split, so that the walk needs no branch.
        level_start = np.zeros(roots[-1], np.int64)
        level_start[list(tables)] = np.cumsum([1, *map(len, tables.values())])[:-1]
        threshold = np.concatenate([tree.threshold for tree in trees])
        children = np.concatenate([tree.children + root for root, tree in zip(roots, trees, strict=False)])
        is_numeric = (level_start == 0) & (children[:, 0] != children[:, 1])
        arrays = {
            "feature": np.concatenate([tree.feature for tree in trees]),
            # The walk reads a gap as ±inf, which must still pass a split on missingness alone.
            "threshold": np.where(is_numeric, np.minimum(threshold, np.finfo(np.float64).max), np.inf),
            "missing_right": np.concatenate([tree.missing_right for tree in trees]) & is_numeric,
            "branches": children,
            "level_start": level_start,
            "level_right": np.concatenate([np.zeros(1, bool), *tables.values()]),
            "level_counts": np.array(level_counts, np.int64),
            "value": np.concatenate([tree.value for tree in trees]),
            "roots": roots[:-1],
            "depths": np.array([tree.depth for tree in trees]),
            "first_output": np.array([tree.first_output for tree in trees]),
            "base": base,
        }
        self.depth = int(arrays["depths"].max())
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(np.ascontiguousarray(array)))

    def forward(self, rows: Tensor) -> Tensor:
        refuse_gradients(rows, "is made of trees")
        return self.link(self.compiled_sum(rows) if rows.device.type == "cpu" else self.tensor_sum(rows))

    def link(self, total: Tensor) -> Tensor:
        return (total / self.divisor).exp() if self.log_link else total / self.divisor

    def compiled_sum(self, rows: Tensor) -> Tensor:
        from xai_torch.models.tree_walk import sum_leaves  # numba takes a second to import

        arrays = {name: buffer.numpy() for name, buffer in self.named_buffers()}
        return torch.from_numpy(sum_leaves(rows.detach().contiguous().numpy(), arrays, torch.get_num_threads()))

    def tensor_sum(self, rows: Tensor) -> Tensor:
        width = self.value.shape[1]
        outputs = (self.first_output[:, None] + torch.arange(width, device=rows.device)).flatten()
        # A matmul, since `index_add` sums in no fixed order on a GPU.
        spread = (outputs[:, None] == torch.arange(len(self.base), device=rows.device)).double()
        step = max(1, _TENSOR_WALK_CELLS // len(outputs))
        parts = [self.value[self.walk(rows[i : i + step])].flatten(1) @ spread for i in range(0, len(rows), step)]
        return self.base + torch.cat(parts)

    def walk(self, rows: Tensor, steps: int | None = None) -> Tensor:
        """`[rows, trees]` nodes that the rows reach after `steps` splits; by default their leaves."""
        codes = torch.where(rows.isnan() | (self.level_counts == 0), self.level_counts, rows).long()
        nodes = self.roots.expand(len(rows), -1)
        for _ in range(self.depth if steps is None else steps):
            feature = self.feature[nodes]
            x = rows.gather(1, feature)
            start = self.level_start[nodes]
            right = torch.where(x.isnan(), self.missing_right[nodes], x > self.threshold[nodes])
            right = right | self.level_right[start + codes.gather(1, feature) * (start > 0)]
            nodes = self.branches.flatten()[2 * nodes + right]
        return nodes
