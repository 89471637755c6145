"""The one form of a tree, a forest or a booster: flat node tensors over encoded rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch import devices
from xai_torch.blocks import in_blocks
from xai_torch.models.box import Core, level_slots
from xai_torch.models.callables import refuse_gradients
from xai_torch.models.curves import Curve, link_function

if TYPE_CHECKING:
    from xai_torch.models.grids import Grids
    from xai_torch.models.tree_walk import Walk

_TENSOR_WALK_CELLS = 2**24


@dataclass(frozen=True)
class Nodes:
    """The nodes of all trees. A leaf is both its own children, and nodes may be shared.

    A number goes right above `threshold`, or if it is missing and `missing_right`. A category goes
    by the table of number `table`, which has an entry for each of its `level_slots`. Other nodes
    have -1 there.
    """

    feature: NDArray[np.int64]
    threshold: NDArray[np.float64]
    missing_right: NDArray[np.bool_]
    children: NDArray[np.int64]
    table: NDArray[np.int64]
    value: NDArray[np.float64]

    def take(self, nodes: NDArray[np.int64]) -> "Nodes":
        return Nodes(*(array[nodes] for array in vars(self).values()))

    def depths(self, roots: NDArray[np.int64]) -> NDArray[np.int64]:
        depths = np.zeros(len(roots), np.int64)
        level, trees = roots, np.arange(len(roots))
        while (is_split := self.children[level, 0] != level).any():
            depths[trees[is_split]] += 1
            level, first = np.unique(self.children[level[is_split]], return_index=True)
            trees = trees[is_split][first // 2]
        return depths


class TreeEnsemble(Core):
    """`link((base + Σ leaves) / divisor)`."""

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
        nodes: Nodes,
        tables: Sequence[NDArray[np.bool_]],
        level_counts: NDArray[np.int64],
        roots: NDArray[np.int64],
        first_output: NDArray[np.int64],
        base: NDArray[np.float64],
        divisor: float,
        link: str | Curve,
    ) -> None:
        super().__init__()
        self.register_load_state_dict_post_hook(_forget_layout)  # type: ignore[no-untyped-call]
        self.divisor, self.link_name = divisor, link
        # Entry 0 says "left" and serves every numeric split, so that the walk needs no branch.
        level_start = np.cumsum([0, 1, *map(len, tables)])[nodes.table + 1]
        is_numeric = (level_start == 0) & (nodes.children[:, 0] != nodes.children[:, 1])
        # The walk reads a missing value as ±inf, which must still pass a split on missingness.
        finite = np.minimum(nodes.threshold, np.finfo(np.float64).max)
        arrays = {
            "feature": nodes.feature,
            "threshold": np.where(is_numeric, finite, np.inf),
            "missing_right": nodes.missing_right & is_numeric,
            "branches": nodes.children,
            "level_start": level_start,
            "level_right": np.concatenate([np.zeros(1, bool), *tables]),
            "level_counts": level_counts,
            "value": nodes.value,
            "roots": roots,
            "depths": nodes.depths(roots),
            "first_output": first_output,
            "base": base,
        }
        self.depth = int(arrays["depths"].max())
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(np.ascontiguousarray(array)))

    @classmethod
    def from_buffers(cls, buffers: Mapping[str, Tensor], divisor: float, link: str | Curve) -> Self:
        """The compiled walk checks no index, so all are checked here."""
        core = cls.__new__(cls)
        Core.__init__(core)
        core.register_load_state_dict_post_hook(_forget_layout)  # type: ignore[no-untyped-call]
        core.divisor, core.link_name, core.depth = divisor, link, int(buffers["depths"].max())
        for name in cls.__annotations__:
            core.register_buffer(name, buffers[name])
        nodes, trees = len(core.feature), len(core.roots)
        by_node = [core.threshold, core.missing_right, core.level_start, core.value]
        fits = {*map(len, by_node), len(core.branches[:, 1])} == {nodes}
        fits = fits and len(core.depths) == len(core.first_output) == trees
        slots = (core.level_counts[core.feature] + 1) * (core.level_start > 0)
        limits = [
            (core.feature, len(core.level_counts)),
            (core.branches, nodes),
            (core.roots, nodes),
            (core.depths, nodes),
            (core.level_start, len(core.level_right)),
            (core.level_start + slots, len(core.level_right)),
            (core.first_output, len(core.base) - core.value.shape[1] + 1),
        ]
        for indices, end in limits:
            fits = fits and indices.dtype == torch.int64
            fits = fits and bool(((indices >= 0) & (indices < end)).all())
        if not fits:
            raise ValueError("the trees' indices do not fit their nodes")
        return core

    @property
    def why_no_gradients(self) -> str:
        return "is made of trees"

    @cached_property
    def used_features(self) -> frozenset[int]:  # type: ignore[override]
        return frozenset(self.feature[self.branches[:, 0] != self.branches[:, 1]].tolist())

    def forward(self, rows: Tensor) -> Tensor:
        refuse_gradients(rows, self.why_no_gradients)
        if devices.is_host(rows.device):
            return self.link(self.compiled_sum(rows))
        return self.link(self.tensor_sum(rows))

    def link(self, total: Tensor) -> Tensor:
        return link_function(self.link_name)(total if self.divisor == 1 else total / self.divisor)

    def compiled_sum(self, rows: Tensor) -> Tensor:
        from xai_torch.models.tree_walk import sum_leaves

        (cells,) = devices.arrays(rows)
        grids = self.grids
        return torch.from_numpy(grids.sums(cells) if grids else sum_leaves(cells, self.layout))

    @cached_property
    def grids(self) -> "Grids | None":
        """For a large ensemble of oblivious trees, each tree as a table."""
        from xai_torch.models.grids import grids_of

        return grids_of({name: buffer.cpu().numpy() for name, buffer in self.named_buffers()})

    @cached_property
    def layout(self) -> "Walk":
        from xai_torch.models.tree_walk import laid_out

        return laid_out({name: buffer.numpy() for name, buffer in self.named_buffers()})

    def tensor_sum(self, rows: Tensor) -> Tensor:
        width = self.value.shape[1]
        outputs = (self.first_output[:, None] + torch.arange(width, device=rows.device)).flatten()
        # A matmul, since `index_add` sums in no fixed order on a GPU.
        spread = (outputs[:, None] == torch.arange(len(self.base), device=rows.device)).double()
        step = max(1, _TENSOR_WALK_CELLS // len(outputs))
        return self.base + in_blocks(
            lambda at: self.value[self.walk(rows[at])].flatten(1) @ spread, len(rows), step
        )

    def walk(self, rows: Tensor, steps: int | None = None, roots: Tensor | None = None) -> Tensor:
        """`[rows, trees]` nodes that the rows reach after `steps` splits; by default their leaves.

        Args:
            roots: `[rows, trees]` where each row starts; by default in every tree.
        """
        nodes = self.roots.expand(len(rows), -1) if roots is None else roots
        for _ in range(self.depth if steps is None else steps):
            nodes = self.child(nodes, rows.gather(1, self.feature[nodes]))
        return nodes

    def child(self, nodes: Tensor, x: Tensor) -> Tensor:
        """Where each node sends a row that has `x` in its feature."""
        right = torch.where(x.isnan(), self.missing_right[nodes], x > self.threshold[nodes])
        if len(self.level_right) > 1:
            start = self.level_start[nodes]
            slots = level_slots(x, self.level_counts[self.feature[nodes]])
            right = right | self.level_right[start + slots * (start > 0)]
        return self.branches.flatten()[2 * nodes + right]


def _forget_layout(core: TreeEnsemble, _: Any) -> None:
    for name in ("layout", "grids", "used_features"):
        vars(core).pop(name, None)
