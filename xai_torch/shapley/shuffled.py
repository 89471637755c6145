"""One sampled design, with the features in another order for each background row.

The marginal game is a mean of one game for each background row. If all used the same coalitions, their sampling
errors would be alike and would add up. In different orders they are unrelated, so they cancel, at no further cost.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.distributions.draws import to_device
from xai_torch.models.targets import Target
from xai_torch.shapley.backgrounds import Background
from xai_torch.shapley.design import EMPTY, FULL, Design, Estimate

# All hybrids of a row and a background row are built at once.
MOST_CELLS = 2**22


class Shuffled:
    """`is_movable` marks the features that the design treats alike."""

    def __init__(
        self,
        design: Design,
        is_movable: NDArray[np.bool_],
        background: Background,
        readout: Target,
        random: np.random.Generator,
    ) -> None:
        self._design, self._background, self._readout = design, background, readout
        self._columns = design.coalitions.T.contiguous()
        orders = np.tile(np.arange(len(is_movable)), (len(background), 1))
        orders[:, is_movable] = random.permuted(orders[:, is_movable], axis=1)
        self._orders = to_device(orders, background.rows)

    def __call__(
        self, evaluator: Game, rows: Tensor, targets: Tensor, predictions: Tensor
    ) -> Estimate:
        design, background = self._design, self._background
        size, d = background.rows.shape

        def step(units: Tensor) -> Tensor:
            assert design.variance is not None
            row, donor = units // size, units % size
            order = self._orders[donor]
            # Along coalitions, one feature at a time, `where` is five times faster on a CPU than along a row.
            known = self._columns.index_select(0, order.T.flatten()).reshape(
                d, len(units), len(design.coalitions)
            )
            own, other = (
                cells.T.contiguous()[..., None] for cells in (rows[row], background.rows[donor])
            )
            mixed = torch.where(known, own, other).permute(1, 2, 0)
            worth = self._readout.read(evaluator.evaluate(mixed), targets[row])
            gains = worth - worth[:, EMPTY, None]
            parts = gains @ design.weights, design.variance(gains.detach())
            return torch.cat([*(part.gather(1, order) for part in parts), worth[:, : FULL + 1]], 1)

        found = evaluator.map(step, len(rows) * size, len(design.coalitions)).reshape(
            len(rows), size, 2 * d + 2
        )
        means = background.mean(found.mT)
        values, ends = means[:, :d, 0], means[:, 2 * d :, 0]
        # The values' spread over the background holds the coalitions' error too, but for the share that was drawn.
        variance = (
            means[:, :d, 1:].square().sum(-1) + background.share * means[:, d : 2 * d, 0] / size
        )
        return Estimate(
            values, values, variance.detach().clamp(min=0).sqrt(), ends[:, EMPTY], ends[:, FULL]
        )
