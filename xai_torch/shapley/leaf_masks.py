"""A booster's outputs along permutations, from bit masks of its leaves (as in QuickScorer).

Each value of a feature has a mask of the leaves that admit it, and an input reaches the leaves that
all its masks keep. Along a permutation the inputs share their beginnings and their ends, so a step
costs a tree a few operations.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch import devices
from xai_torch.models.box import BlackBox
from xai_torch.models.leaves import leaves_of
from xai_torch.models.trees import TreeEnsemble

Array = NDArray[Any]
_WORD = 64
# With more words a tree, calling the model is as quick.
_MOST_WORDS_A_TREE, _MOST_CELLS = 8, 2**23


@dataclass(frozen=True)
class LeafMasks:
    """A tree takes one word for every 64 leaves.

    Attributes:
        cuts: Each feature's upper ends of bins. One more holds the rest, and one a missing value.
        first_bins: `[features]`.
        masks: `[blocks, bins, words]`.
        values: `[blocks, words, 65]` of each bit's leaf, and 0 for a word without one.
        outputs: `[blocks]` to which each block's trees add.
    """

    core: TreeEnsemble
    cuts: list[Array]
    first_bins: Array
    masks: Array
    values: Array
    outputs: Array

    @classmethod
    def of(cls, box: BlackBox) -> "LeafMasks | None":
        """None for any other model, for very large trees, and off the CPU."""
        core = box.core
        if not isinstance(core, TreeEnsemble) or not devices.is_host(box.device):
            return None
        if core.value.shape[1] > 1 or box.outputs.label is not None:
            return None
        leaves = leaves_of(core, _MOST_WORDS_A_TREE * _WORD * len(core.roots))
        if leaves is None:
            return None
        from xai_torch.shapley.tree_kernels import BLOCK_WORDS, clear_leaves

        tree, output = leaves.tree.numpy(), core.first_output.numpy()
        words = -(-np.bincount(tree) // _WORD)
        first_word, outputs = np.empty_like(words), list[int]()
        for index in range(len(core.base)):
            sizes = words[output == index]
            first_word[output == index] = len(outputs) * BLOCK_WORDS + sizes.cumsum() - sizes
            outputs += [index] * -(-sizes.sum() // BLOCK_WORDS)
        places = _WORD * first_word[tree] + np.arange(len(tree)) - np.searchsorted(tree, tree)
        values = np.zeros((len(outputs) * BLOCK_WORDS, _WORD + 1))
        values[places // _WORD, places % _WORD] = core.value[leaves.node, 0].numpy()

        cuts = [_cuts(core, feature) for feature in range(len(core.level_counts))]
        first_bins = np.cumsum([0, *(len(ends) + 2 for ends in cuts)])
        if first_bins[-1] * len(values) > _MOST_CELLS:
            return None
        # Line `k` has a value from the bin `k` of every feature.
        samples = np.full((max(map(len, cuts)) + 2, len(cuts)), np.nan)
        for feature, ends in enumerate(cuts):
            samples[: len(ends) + 1, feature] = [*ends, np.inf]
        masks = np.full((len(values), first_bins[-1]), ~np.uint64(0))
        admitted = leaves.admit(torch.from_numpy(samples)).T
        clear_leaves(
            masks, places, first_bins, *devices.arrays(leaves.sides, leaves.feature, admitted)
        )
        # Bits past a tree's last leaf stay set. They come last, and their value is 0.
        masks = np.ascontiguousarray(
            masks.reshape(len(outputs), BLOCK_WORDS, -1).transpose(0, 2, 1)
        )
        in_blocks = values.reshape(len(outputs), BLOCK_WORDS, -1)
        return cls(core, cuts, first_bins[:-1], masks, in_blocks, np.array(outputs))

    def bins(self, rows: Tensor) -> Tensor:
        """`[rows, features]` each value's line of `masks`."""
        columns = rows.numpy().T
        places = [
            np.where(np.isnan(column), len(ends) + 1, np.searchsorted(ends, column))
            for ends, column in zip(self.cuts, columns, strict=True)
        ]
        return torch.from_numpy(np.column_stack(places) + self.first_bins)

    def steps(
        self, rows: Tensor, row: Tensor, others: Tensor, orders: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `Permutations._steps`, from each unit's `row`, background row's bins and order."""
        from xai_torch.kernels import shared_out
        from xai_torch.shapley.tree_kernels import sum_steps

        first = int(row[0]) if len(row) else 0
        explained = self.bins(rows[first : first + len(row.unique())])[row - first]
        explained, others = explained.gather(1, orders), others.gather(1, orders)
        sums = np.zeros((len(row), 2, orders.shape[1] - 1, len(self.core.base)))
        bins = devices.arrays(explained, others)

        def work(part: slice) -> None:
            sum_steps(
                sums[part], bins[0][part], bins[1][part], self.masks, self.values, self.outputs
            )

        shared_out(work, len(row), 2 * orders.shape[1] * self.values[..., 0].size)
        return self.core.link(torch.from_numpy(sums) + self.core.base), explained != others


def _cuts(core: TreeEnsemble, feature: int) -> Array:
    levels = int(core.level_counts[feature])
    if levels:
        return np.arange(levels, dtype=np.float64)
    thresholds = core.threshold.numpy()[core.feature.numpy() == feature]
    return np.unique(thresholds[np.isfinite(thresholds)])
