"""One sampled design, with the features in another order for each background row.

The marginal game is a mean of one game for each background row. If all used the same coalitions, their sampling
errors would be alike and would add up. In different orders they are unrelated, so they cancel, at no further cost.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.models.outputs import Readout
from xai_torch.sampling.draws import onto
from xai_torch.sampling.evaluator import Evaluator
from xai_torch.shapley.design import EMPTY, FULL, Design, student_factor

# All hybrids of a row and a background row are built at once.
MOST_CELLS = 2**22


class Estimate(NamedTuple):
    values: Tensor
    stderr: Tensor
    base: Tensor
    prediction: Tensor


class Shuffled:
    """`is_movable` marks the features that the design treats alike, and `population` is what the background samples."""

    def __init__(
        self,
        design: Design,
        is_movable: NDArray[np.bool_],
        background: Tensor,
        population: int,
        random: np.random.Generator,
    ) -> None:
        self._design, self._background, self._columns = design, background, design.coalitions.T.contiguous()
        self._sampled_share = len(background) / population
        orders = np.tile(np.arange(len(is_movable)), (len(background), 1))
        orders[:, is_movable] = random.permuted(orders[:, is_movable], axis=1)
        self._orders = onto(orders, background)

    @property
    def cells(self) -> int:
        """What is kept of each explained row, until its block is done."""
        return 2 * (self._background.numel() + len(self._background))

    def __call__(self, evaluator: Evaluator, readout: Readout, rows: Tensor, targets: Tensor) -> Estimate:
        design, (size, d) = self._design, self._background.shape

        def step(units: Tensor) -> Tensor:
            assert design.variance is not None
            row, donor = units // size, units % size
            order = self._orders[donor]
            # Along coalitions, one feature at a time, `where` is five times faster on a CPU than along a row.
            known = self._columns.index_select(0, order.T.flatten()).reshape(d, len(units), len(design.coalitions))
            own, other = (cells.T.contiguous()[..., None] for cells in (rows[row], self._background[donor]))
            mixed = torch.where(known, own, other).permute(1, 2, 0)
            worth = readout.read(evaluator.outputs(mixed), targets[row])
            gains = worth - worth[:, EMPTY, None]
            parts = gains @ design.weights, design.variance(gains.detach())
            return torch.cat([*(part.gather(1, order) for part in parts), worth[:, : FULL + 1]], 1)

        found = evaluator.map(step, len(rows) * size, len(design.coalitions)).reshape(len(rows), size, 2 * d + 2)
        # Measured from the first, a constant model's mean has no rounding error.
        means = found[:, 0] + (found - found[:, :1]).mean(1)
        # The values' spread over the background holds the coalitions' error too, so each part counts by its share.
        spread = (found[..., :d] - means[:, None, :d]).square().sum(1) / (size - 1) * student_factor(size - 1) ** 2
        variance = ((1 - self._sampled_share) * spread + self._sampled_share * means[:, d : 2 * d]) / size
        return Estimate(
            means[:, :d], variance.detach().clamp(min=0).sqrt(), means[:, 2 * d + EMPTY], means[:, 2 * d + FULL]
        )
