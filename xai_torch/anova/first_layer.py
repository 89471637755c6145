"""A wide linear model or MLP on masked inputs, which are never built.

Its first layer is a sum over the features. So a masked input's sum is the row's, plus what each
absent feature changes, and a set of a few players costs as much at any width.
"""

import torch
from torch import Tensor

from xai_torch.blocks import CACHED_CELLS, block_size
from xai_torch.models.arithmetic import apply
from xai_torch.models.box import level_slots
from xai_torch.models.curves import link_function
from xai_torch.models.dense import Dense, Levels, Numbers


class FirstLayer:
    """For `[samples, d]` rows, each with one background sample."""

    def __init__(self, model: Dense, rows: Tensor, background: Tensor) -> None:
        self._model, self._rows, self._background = model, rows, background
        self._sums = model.first_sums(rows)
        self.sets_at_once = block_size(self._sums.numel(), CACHED_CELLS)

    def outputs(self, absent: Tensor, samples: Tensor | None) -> Tensor:
        """Raw `[sets × samples, outputs]`.

        Args:
            absent: `[sets, d]` flags of features.
            samples: `[sets, some]` each set's own, if not all.
        """
        sums = self._sums.expand(len(absent), -1, -1)
        for share in self._model.shares:
            assert isinstance(share, Numbers | Levels)
            flags = absent[:, share.features]
            moved = flags.any(0).nonzero()[:, 0]
            if len(moved):
                sums = sums + self._changes(share, moved, flags[:, moved].to(sums.dtype))
        if samples is not None:
            sums = sums.take_along_dim(samples[..., None], 1)
        return link_function(self._model.link)(self._model.later_sums(sums.flatten(0, 1)))

    def _changes(self, share: Numbers | Levels, moved: Tensor, flags: Tensor) -> Tensor:
        """`[sets, samples, units]` from `[sets, moved]` flags of some of the share's inputs."""
        features = share.features[moved]
        ends = self._rows[:, features], self._background[:, features]
        if isinstance(share, Numbers):
            before, after = (apply(share.kinds, share.constants[:, moved], end) for end in ends)
            return (after - before) @ (flags[..., None] * share.weight[moved])
        before, after = (
            share.starts[moved] + level_slots(end, share.counts[moved]) for end in ends
        )
        changes = self._sums.new_zeros(len(flags), *self._sums.shape)
        for j in range(len(moved)):
            step = share.table[after[:, j]] - share.table[before[:, j]]
            changes = torch.addcmul(changes, flags[:, j, None, None], step)
        return changes
