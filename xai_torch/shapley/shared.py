"""Shapley values from coalitions that all background rows or draws share, which suits every game and every rule."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.shapley.design import EMPTY, FULL, Design, Estimate
from xai_torch.shapley.games.base import ValueFunction

# Less of the gap than this is rounding, not a residual.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class SharedDesign:
    """If it `closes_gap`, the raw values are scaled to add up."""

    game: ValueFunction
    design: Design
    closes_gap: bool

    def __call__(
        self, evaluator: Game, rows: Tensor, targets: Tensor, predictions: Tensor
    ) -> Estimate:
        design = self.design
        worth = self.game.worth(evaluator, rows, targets, design.coalitions)
        gains = (worth - worth[:, EMPTY, None]).transpose(1, 2)
        solved, totals = gains @ design.weights, gains[..., FULL]
        raw, total, deviations, total_deviations = (
            solved[:, :1],
            totals[:, :1],
            solved[:, 1:],
            totals[:, 1:],
        )
        if design.variance is not None and not self.closes_gap:
            deviations = torch.cat(
                [deviations, design.variance(gains[:, 0].detach()).sqrt()[:, None]], 1
            )
        elif design.deviations is not None:
            sampling = design.deviations(gains[:, 0])
            deviations = torch.cat([deviations, sampling], 1)
            total_deviations = torch.cat([total_deviations, torch.zeros_like(sampling[..., 0])], 1)
        values = raw
        if self.closes_gap:
            values = close_gap(raw, total)
            deviations = close_gap(raw + deviations, total + total_deviations) - values
        return Estimate(
            raw[:, 0], values[:, 0], deviations.norm(dim=1), worth[:, EMPTY, 0], worth[:, FULL, 0]
        )


def close_gap(raw: Tensor, total: Tensor) -> Tensor:
    """Share out what `raw [..., features]` lacks of `total [...]`, in proportion to each value's size."""
    size = raw.abs()
    factor = (total - raw.sum(-1)) / size.sum(-1).where(size.sum(-1) > 0, 1.0)
    # Beyond ±1 a value would change its sign. What remains is the residual.
    return raw + factor.clamp(-1, 1)[..., None] * size


def residual_of(values: Tensor, base: Tensor, prediction: Tensor) -> Tensor:
    residual = prediction - base - values.sum(1)
    return torch.where(
        residual.abs() > _ROUNDING * (prediction.abs() + base.abs() + values.abs().sum(1)),
        residual,
        0.0,
    )
