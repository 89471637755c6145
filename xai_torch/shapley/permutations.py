"""Shapley values of the marginal game from one permutation of the features, and its reverse, for each background row.

Most of a sampled value's error comes from the choice of background rows, not of coalitions. So the calls go to many
rows, each with the fewest coalitions that give every feature a value. Opposite permutations make pairs exact.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch import devices
from xai_torch.core.game import Game
from xai_torch.distributions.draws import to_device
from xai_torch.models.targets import Target
from xai_torch.shapley.backgrounds import Background
from xai_torch.shapley.design import Estimate
from xai_torch.shapley.leaf_masks import LeafMasks


class Permutations:
    """`players` are the features that can change the output. With `masks`, trees are read instead of called."""

    def __init__(
        self,
        players: NDArray[np.int64],
        background: Background,
        readout: Target,
        random: np.random.Generator,
        masks: LeafMasks | None,
    ) -> None:
        self._background, self._readout, self._masks = background, readout, masks
        size, d = background.rows.shape
        orders = random.permuted(np.tile(players, (size, 1)), axis=1)
        # Any other feature comes after the last step.
        ranks = np.full((size, d), len(players))
        np.put_along_axis(ranks, orders, np.arange(len(players)), 1)
        self._orders, self._ranks = (
            to_device(orders, background.rows),
            to_device(ranks, background.rows),
        )
        self._bins = None if masks is None else masks.bins(background.rows)

    def __call__(
        self, evaluator: Game, rows: Tensor, targets: Tensor, predictions: Tensor
    ) -> Estimate:
        background = self._background
        size, d = background.rows.shape
        starts = self._readout.columns(evaluator.evaluate(background.rows)).T[targets]
        totals = (predictions[:, None] - starts).flatten()

        def step(units: Tensor) -> Tensor:
            row, donor = units // size, units % size
            outputs, is_new = self._steps(evaluator, rows, row, donor)
            scores = self._readout.read(outputs, targets[row])
            gains = _gains(scores[:, 0] - scores[:, 1], is_new, totals[units])
            return gains.gather(1, self._ranks[donor])

        steps = self._orders.shape[1] - 1
        width = 2 * steps if self._masks is None else -(-steps * evaluator.box.outputs.width // d)
        means = background.mean(
            evaluator.map(step, len(rows) * size, width).reshape(len(rows), size, d).mT
        )
        values, stderr = means[..., 0], means[..., 1:].detach().norm(dim=-1)
        return Estimate(values, values, stderr, background.mean(starts)[:, 0], predictions)

    def _steps(
        self, evaluator: Game, rows: Tensor, row: Tensor, donor: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The outputs along each unit's permutation.

        Returns:
            `[units, 2, players - 1, outputs]` with the players so far taken from the row, and with all others; and
            `[units, players]` whether a player changes the input. Outputs are only there after such a step.
        """
        if self._masks is not None and self._bins is not None:
            return self._masks.steps(rows, row, self._bins[donor], self._orders[donor])
        explained, other, order = rows[row], self._background.rows[donor], self._orders[donor]
        is_known = (
            self._ranks[donor][:, None]
            <= torch.arange(order.shape[1] - 1, device=rows.device)[:, None]
        )
        both = torch.stack([explained, other], 1)[:, :, None]
        inputs = torch.where(is_known[:, None], both, both.flip(1))
        # An equal value still has a gradient, and a device would have to wait to skip it.
        if evaluator.traces or not devices.is_host(rows.device):
            return evaluator.evaluate(inputs), torch.ones_like(order, dtype=torch.bool)
        is_new = ((explained != other) & ~(explained.isnan() & other.isnan())).gather(1, order)
        is_needed = (is_new & ~_is_complete(is_new))[:, None, :-1]
        return evaluator.evaluate(
            inputs, None if is_needed.all() else is_needed.expand(-1, 2, -1)
        ), is_new


def _is_complete(is_new: Tensor) -> Tensor:
    """`[units, players]` whether no later step changes the input."""
    return is_new.cumsum(1) == is_new.sum(1, keepdim=True)


def _gains(leads: Tensor, is_new: Tensor, totals: Tensor) -> Tensor:
    """`[units, players + 1]` each step's mean gain in the two directions, and then 0.

    Args:
        leads: `[units, players - 1]` the worth of the players so far, less that of the others.
        totals: `[units]` the worth of all, less that of none.
    """
    count = is_new.shape[1]
    leads = torch.cat([-totals[:, None], leads, totals[:, None]], 1)
    last_change = (is_new * torch.arange(1, count + 1, device=leads.device)).cummax(1).values
    reached = leads.gather(1, torch.where(_is_complete(is_new), count, last_change))
    gains = torch.cat([leads[:, :1], reached], 1).diff() * is_new / 2
    return torch.nn.functional.pad(gains, (0, 1))
