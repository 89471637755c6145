"""Games that fill in a row's unknown features, and average the model over the results."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.data.schema import Schema
from xai_torch.distributions.draws import to_device
from xai_torch.errors import InputError
from xai_torch.models.targets import Target
from xai_torch.rules.values import ValueRules
from xai_torch.shapley.backgrounds import weighted_mean

_FEW_SURVIVORS = 12

Fill = Callable[[Tensor, Tensor], Tensor]
"""From `[units, d]` rows and which of their cells are known, `[units, draws, d]` values for the others."""


@dataclass(frozen=True)
class DrawnGame:
    """A mean over weighted draws.

    Attributes:
        weights, groups: As a `Background`'s.
        width: The rows' worth of memory that filling one unit takes.
        unbalanced_groups: For a stratified sample, groups that take no credit for its balance.
    """

    readout: Target
    rules: ValueRules
    fill: Fill
    weights: Tensor
    groups: Tensor
    features: Collection[int]
    notes: list[str]
    width: int = 0
    unbalanced_groups: Tensor | None = None

    @property
    def size(self) -> int:
        return len(self.groups)

    @property
    def calls(self) -> int:
        return self.size

    def worth(self, evaluator: Game, rows: Tensor, targets: Tensor, coalitions: Tensor) -> Tensor:
        def step(units: Tensor) -> Tensor:
            row = units // len(coalitions)
            own, target = rows.index_select(0, row), targets.index_select(0, row)
            mixed = self.hybrids(own, coalitions.index_select(0, units - row * len(coalitions)))
            if self.rules:
                return self._under_rules(evaluator, mixed, own, target)
            scores = self.readout.read(evaluator.evaluate(mixed), target)
            return (
                scores
                if self.size == 1
                else weighted_mean(scores, self.weights.expand_as(scores), self.groups)
            )

        worth = evaluator.map(step, len(rows) * len(coalitions), max(self.size, self.width))
        return worth.reshape(len(rows), len(coalitions), 1 + self.groups.shape[1])

    def hybrids(self, rows: Tensor, known: Tensor) -> Tensor:
        return torch.where(known[:, None], rows[:, None], self.fill(rows, known))

    def _under_rules(self, evaluator: Game, mixed: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        """The mean of the hybrids that obey the rules. Where a coalition has none, that of all of them repaired."""
        possible = self.rules.obeyed(mixed)
        count = possible.sum(1, keepdim=True)
        # A few survivors of a sample cannot show their own spread, so that of the repaired ones stands in.
        is_sparse = count < (min(_FEW_SURVIVORS, self.size / 2) if self.groups.shape[1] else 1)
        repaired = torch.where(is_sparse[..., None], self.rules.repair(mixed, rows[:, None]), mixed)
        scores = self.readout.read(evaluator.evaluate(repaired, possible | is_sparse), targets)
        weights = (possible | (count == 0)) * self.weights
        worth = weighted_mean(scores, weights, self.groups)
        # The survivors are not balanced as the whole sample is.
        groups = self.groups if self.unbalanced_groups is None else self.unbalanced_groups
        shares = self.weights / self.weights.sum()
        spread = (shares.sqrt() * (scores - (shares * scores).sum(1, keepdim=True))) @ groups
        factor = torch.where(
            count == 0, 1.0, weights.norm(dim=1, keepdim=True) / weights.sum(1, keepdim=True)
        )
        return torch.cat([worth[:, :1], torch.where(is_sparse, spread * factor, worth[:, 1:])], 1)


@dataclass(frozen=True)
class Donors:
    """The marginal game's `Fill`."""

    background: Tensor

    def __call__(self, rows: Tensor, known: Tensor) -> Tensor:
        return self.background


@dataclass(frozen=True)
class Sampler:
    """A user's function as a `Fill`, with its answers checked."""

    function: Callable[[Tensor, Tensor, Tensor], Any]
    schema: Schema
    noise: Tensor

    def __call__(self, rows: Tensor, known: Tensor) -> Tensor:
        shape = [len(rows), *self.noise.shape]
        if not len(rows):
            return rows.new_zeros(shape)
        drawn = self.function(
            rows.masked_fill(~known, torch.nan), known.clone(), self.noise.clone()
        )
        if not isinstance(drawn, Tensor | np.ndarray) or list(drawn.shape) != shape:
            found = list(drawn.shape) if hasattr(drawn, "shape") else f"a {type(drawn).__name__}"
            raise InputError(
                f"The sampler in `value` must return [rows, draws, features] = {shape}, not {found}."
            )
        drawn = torch.where(
            known[:, None], rows[:, None], torch.as_tensor(drawn, device=rows.device).double()
        )
        levels = to_device(
            np.array([len(feature.all_levels) for feature in self.schema.features]), rows
        )
        is_code = drawn.isnan() | ((drawn % 1 == 0) & (drawn >= 0) & (drawn < levels))
        if (wrong := drawn.isinf() | ((levels > 0) & ~is_code)).any():
            name = self.schema.names[int(wrong.nonzero()[0, 2])]
            raise InputError(
                f"The sampler in `value` drew {float(drawn[wrong][0]):g} for {name!r}. A number must be finite, and a "
                "category the code of a level, as `schema.encode` gives it."
            )
        return drawn
