"""Games that average the model over the real rows which are near a row on its known features."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from xai_torch import devices
from xai_torch.blocks import blocks_of, in_blocks
from xai_torch.core.batching import retry_on_oom
from xai_torch.core.game import Game
from xai_torch.distributions.draws import to_device
from xai_torch.models.box import BlackBox
from xai_torch.models.targets import Target
from xai_torch.shapley.backgrounds import grouping, weighted_mean
from xai_torch.shapley.games.base import IMPLIED_CREDIT
from xai_torch.wording import counted

MAX_ROWS = 20_000
# Distances that differ by less than this share are tied. A matmul adds their terms in no fixed order.
_TIED = 1e-9
_BLOCK_CELLS = 2**20
_CACHED_CELLS = 2**16


class NeighbourGame:
    """The mean over the `count` nearest rows and all that tie with them, or without a count under a Gaussian kernel."""

    calls = 0

    def __init__(
        self,
        box: BlackBox,
        readout: Target,
        data: Tensor,
        population: int,
        count: int | None,
        bandwidth: float,
    ) -> None:
        self._readout, self._data, self._count, self._bandwidth = readout, data, count, bandwidth
        self.size, self.features, self._groups = (
            len(data),
            range(data.shape[1]),
            grouping(len(data), population, data),
        )
        self._outputs = readout.columns(Game(box).evaluate(data)).T
        self._is_category = to_device(
            np.array([f.levels is not None or f.seen_only for f in box.schema.features]), data
        )
        shifted = data - data.nan_to_num(-torch.inf).amax(0)
        self._scale = (shifted - shifted.nanmean(0)).square().nanmean(0).sqrt()
        self._columns = data.T.contiguous()
        self._is_plain = bool(
            ((self._scale > 0) & ~self._is_category).all() and not data.isnan().any()
        )
        near = (
            f"a kernel of width {bandwidth:g} over"
            if count is None
            else f"the {count:,} nearest of"
        )
        self.notes = [
            f"A coalition is worth the mean output of {near} {counted(len(data), 'real row')}. {IMPLIED_CREDIT}"
        ]

    def worth(self, evaluator: Game, rows: Tensor, targets: Tensor, coalitions: Tensor) -> Tensor:
        """The full coalition is pinned to the prediction, so that the values add up to it."""
        own = self._readout.read(evaluator.evaluate(rows), targets)
        pinned = torch.nn.functional.pad(own[:, None, None], (0, self._groups.shape[1]))
        return torch.where(
            coalitions.all(1)[:, None], pinned, self.unpinned(rows, targets, coalitions)
        )

    def unpinned(self, rows: Tensor, targets: Tensor, coalitions: Tensor) -> Tensor:
        return retry_on_oom(
            partial(self._in_blocks, rows, targets, coalitions.double()), rows.device
        )

    def _in_blocks(self, rows: Tensor, targets: Tensor, masks: Tensor, room: int) -> Tensor:
        outputs, (size, d), cells = self._outputs, self._data.shape, room * _BLOCK_CELLS
        some_masks, is_plain = (
            min(len(masks), max(1, cells // size)),
            self._is_plain and not rows.isnan().any(),
        )
        some_rows = max(1, cells // (size * max(some_masks, d)))

        def of_block(block: slice) -> Tensor:
            squares, scores = self._squares(rows[block], is_plain), outputs[targets[block], None]
            own = (masks[start : start + some_masks] for start in range(0, len(masks), some_masks))
            return torch.cat([self._means(mask, squares, scores) for mask in own], 1)

        return in_blocks(of_block, len(rows), some_rows)

    def _squares(self, rows: Tensor, is_plain: bool) -> Tensor:
        """`[rows, features, data]` in standard deviations. Another level, or a gap against a value, is 1 away."""
        x, data, scale = rows[..., None], self._columns, self._scale[:, None]
        apart = (x - data).div_(scale).square_()
        if is_plain:
            return apart
        apart = torch.where(self._is_category[:, None], (x != data).double(), apart)
        # A constant column is equally far from every row of the data.
        apart = apart.masked_fill(~(scale > 0), 0.0)
        return torch.where(x.isnan() | data.isnan(), (x.isnan() != data.isnan()).double(), apart)

    def _means(self, masks: Tensor, squares: Tensor, scores: Tensor) -> Tensor:
        if self._count is not None and devices.is_host(masks.device):
            return self._compiled_means(
                masks, squares.contiguous(), scores[:, 0], min(self._count, self.size)
            )
        distances = masks @ squares
        if self._count is None:
            weights = (
                distances / (-2 * self._bandwidth**2 * masks.sum(1, keepdim=True).clamp(min=1))
            ).softmax(-1)
        else:
            reach = distances.topk(
                min(self._count, self.size), largest=False, sorted=False
            ).values.amax(-1, keepdim=True)
            weights = (distances <= reach * (1 + _TIED)).double()
        means = weighted_mean(
            scores.expand_as(weights).flatten(0, 1), weights.flatten(0, 1), self._groups
        )
        return means.reshape(*weights.shape[:2], means.shape[1])

    def _compiled_means(self, masks: Tensor, squares: Tensor, scores: Tensor, count: int) -> Tensor:
        from xai_torch.shapley.games.nearest_kernel import nearest_means

        means = scores.new_zeros(len(scores), len(masks), 1 + self._groups.shape[1])
        (own, groups), size = (
            devices.arrays(scores, self._groups),
            max(1, _CACHED_CELLS // self.size),
        )
        for row in range(len(scores)):
            for block in blocks_of(len(masks), size):
                nearest_means(
                    (masks[block] @ squares[row]).numpy(),
                    own[row],
                    means.numpy()[row, block],
                    count,
                    _TIED,
                    groups,
                )
        return means
