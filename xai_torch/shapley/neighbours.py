"""The value of a coalition as the mean output of the real rows that are near on its features."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from xai_torch import devices
from xai_torch.blocks import blocks_of, in_blocks
from xai_torch.core.batching import retry_on_oom
from xai_torch.core.game import Game
from xai_torch.distributions.draws import sample_rows, to_device
from xai_torch.shapley.backgrounds import grouping, weighted_mean
from xai_torch.shapley.coalitions import FULL
from xai_torch.shapley.stratified import is_category
from xai_torch.shapley.value_functions import IMPLIED_CREDIT, Batch, ValueFunction, both_ends
from xai_torch.wording import counted, number

MAX_ROWS = 20_000
# Distances that differ by less than this share are tied. A matmul adds terms in no fixed order.
_TIED = 1e-9
_BLOCK_CELLS = 2**20
_CACHED_CELLS = 2**16


class NeighbourValue(ValueFunction):
    """The mean over the `count` nearest rows and their ties, or else under a Gaussian kernel."""

    def __init__(
        self,
        game: Game,
        pool: Tensor,
        count: int | None,
        bandwidth: float,
        random: np.random.Generator,
    ) -> None:
        data = sample_rows(pool, MAX_ROWS, random)
        self.size, self.used = len(data), np.ones(len(game.players), bool)
        self._count, self._bandwidth = count, bandwidth
        self._players = game.players
        self._player_sizes = game.players.sum(data.new_ones(data.shape[1]))
        self._groups = grouping(len(data), len(pool), data)
        self._outputs = game.target.columns(game.table_outputs(data)[0]).T
        categories = [is_category(feature) for feature in game.box.schema.features]
        self._is_category = to_device(np.array(categories), data)
        shifted = data - data.nan_to_num(-torch.inf).amax(0)
        self._scale = (shifted - shifted.nanmean(0)).square().nanmean(0).sqrt()
        self._columns = data.T.contiguous()
        all_vary = ((self._scale > 0) & ~self._is_category).all()
        self._is_plain = bool(all_vary and not data.isnan().any())

    def __call__(self, game: Game, batch: Batch, coalitions: Tensor) -> Tensor:
        """The full coalition is pinned to the prediction, so that the values add up to it."""
        padding = (0, self._groups.shape[1])
        pinned = torch.nn.functional.pad(batch.predictions[:, None, None], padding)
        return torch.where(coalitions.all(1)[:, None], pinned, self._unpinned(batch, coalitions))

    def ends(self, game: Game, batch: Batch) -> Tensor:
        return self._unpinned(batch, both_ends(game))[..., 0]

    def notes(self, game: Game, batch: Batch) -> list[str]:
        if self._count is None:
            near = f"a kernel of width {self._bandwidth:g} over"
        else:
            near = f"the {self._count:,} nearest of"
        rows = counted(self.size, "real row")
        notes = [f"A coalition's value is the mean output of {near} {rows}. {IMPLIED_CREDIT}"]
        if len(batch.rows):
            miss = (self.ends(game, batch)[:, FULL] - batch.predictions).abs().max()
            notes.append(
                "With every feature known the game is pinned to the prediction. Its neighbours "
                f"missed that by up to {number(float(miss))}."
            )
        return notes

    def _unpinned(self, batch: Batch, coalitions: Tensor) -> Tensor:
        work = partial(self._in_blocks, batch.rows, batch.targets, coalitions.double())
        return retry_on_oom(work, batch.rows.device)

    def _in_blocks(self, rows: Tensor, targets: Tensor, masks: Tensor, factor: int) -> Tensor:
        cells = factor * _BLOCK_CELLS
        some_masks = min(len(masks), max(1, cells // self.size))
        some_rows = max(1, cells // (self.size * max(some_masks, rows.shape[1])))
        is_plain = self._is_plain and not rows.isnan().any()

        def of_block(block: slice) -> Tensor:
            squares = self._players.sum(self._squares(rows[block], is_plain).mT).mT
            scores = self._outputs[targets[block], None]
            parts = blocks_of(len(masks), some_masks)
            return torch.cat([self._means(masks[part], squares, scores) for part in parts], 1)

        return in_blocks(of_block, len(rows), some_rows)

    def _squares(self, rows: Tensor, is_plain: bool) -> Tensor:
        """`[rows, d, data]` in standard deviations. Another level or a missing value is 1 away."""
        x, data = rows[..., None], self._columns
        scale = self._scale[:, None]
        apart = (x - data).div_(scale).square_()
        if is_plain:
            return apart
        apart = torch.where(self._is_category[:, None], (x != data).double(), apart)
        # A constant column is equally far from every row of the data.
        apart = apart.masked_fill(~(scale > 0), 0.0)
        return torch.where(x.isnan() | data.isnan(), (x.isnan() != data.isnan()).double(), apart)

    def _means(self, masks: Tensor, squares: Tensor, scores: Tensor) -> Tensor:
        count = min(self._count or 0, self.size)
        if count and devices.is_host(masks.device):
            return self._compiled_means(masks, squares.contiguous(), scores[:, 0], count)
        distances = masks @ squares
        if count:
            nearest = distances.topk(count, largest=False, sorted=False).values
            weights = (distances <= nearest.amax(-1, keepdim=True) * (1 + _TIED)).double()
        else:
            known_features = (masks @ self._player_sizes).clamp(min=1)[:, None]
            weights = (distances / (-2 * self._bandwidth**2 * known_features)).softmax(-1)
        means = weighted_mean(
            scores.expand_as(weights).flatten(0, 1), weights.flatten(0, 1), self._groups
        )
        return means.reshape(*weights.shape[:2], means.shape[1])

    def _compiled_means(self, masks: Tensor, squares: Tensor, scores: Tensor, count: int) -> Tensor:
        from xai_torch.shapley.nearest_kernel import nearest_means

        means = scores.new_zeros(len(scores), len(masks), 1 + self._groups.shape[1])
        outputs, groups = devices.arrays(scores, self._groups)
        for row in range(len(scores)):
            for block in blocks_of(len(masks), max(1, _CACHED_CELLS // self.size)):
                distances = (masks[block] @ squares[row]).numpy()
                found = means.numpy()[row, block]
                nearest_means(distances, outputs[row], found, count, _TIED, groups)
        return means
