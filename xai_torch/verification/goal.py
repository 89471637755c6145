"""What a reason must keep: a row's class, or its prediction within a tolerance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.models.arithmetic import last_true
from xai_torch.models.box import BlackBox
from xai_torch.models.targets import pick

Link = Callable[[Tensor], Tensor]


class Threat(NamedTuple):
    """One way to change an outcome: the model's sums, weighted by `direction`, pass `limit`, or `ties` and meet it."""

    direction: tuple[float, ...]
    limit: float
    ties: bool


@dataclass(frozen=True)
class Goal:
    """An *outcome* is a class index, or a regressor's `output` if there is a `tolerance`."""

    box: BlackBox
    output: int
    tolerance: float | None

    def outcomes(self, evaluator: Game, rows: Tensor, where: Tensor | None = None) -> Tensor:
        if self.tolerance is None:
            return evaluator.decisions(rows, where)
        return evaluator.evaluate(rows, where)[..., self.output]

    def outcomes_of(self, raw: Tensor) -> Tensor:
        return self.box.outputs.top_class(raw) if self.tolerance is None else raw[..., self.output]

    def agree(self, outcomes: Tensor, own: Tensor) -> Tensor:
        return (
            outcomes == own if self.tolerance is None else (outcomes - own).abs() <= self.tolerance
        )

    def closeness(self, raw: Tensor, own: Tensor) -> Tensor:
        """`[rows, draws]` how firmly raw outputs keep each row's outcome. It only guides a search."""
        if self.tolerance is None:
            return pick(self.box.outputs.probabilities(raw), own)
        return -(raw[..., self.output] - own[:, None]).abs()

    def labels(self, outcomes: Tensor) -> NDArray[Any]:
        return (
            self.box.outputs.labels(outcomes) if self.tolerance is None else outcomes.cpu().numpy()
        )

    @property
    def has_one_sum(self) -> bool:
        return self.tolerance is not None or self.box.outputs.width == 1

    def window(self, outcomes: Tensor, link: Link) -> tuple[Tensor, Tensor]:
        """Where one sum decides, each outcome is kept if `below < sum <= above`. Every such link keeps the order."""
        own, width = outcomes.cpu().double(), self.box.outputs.width

        def excess(sums: Tensor) -> Tensor:
            return self.outcomes_of(link(sums[:, None].expand(-1, width))) - own

        tolerance = self.tolerance or 0.0
        below, above = (
            last_true(lambda s: excess(s) < -tolerance, own),
            last_true(lambda s: excess(s) <= tolerance, own),
        )
        return below, above.masked_fill(above == torch.finfo(above.dtype).max, torch.inf)

    def threats(self, outcomes: Tensor, link: Link) -> list[list[Threat]]:
        """For each outcome, all ways to change it."""
        axes = np.eye(self.box.outputs.width)
        if not self.has_one_sum:
            # Of equal scores, the first class wins.
            ways = {
                own: [
                    Threat(tuple(axes[k] - axes[own]), 0.0, k < own)
                    for k in range(len(axes))
                    if k != own
                ]
                for own in set(outcomes.tolist())
            }
            return [ways[own] for own in outcomes.tolist()]
        axis = axes[self.output if self.tolerance is not None else 0]
        ends = zip(*(end.tolist() for end in self.window(outcomes, link)), strict=True)
        both = (
            [Threat(tuple(-axis), -below, True), Threat(tuple(axis), above, False)]
            for below, above in ends
        )
        return [[threat for threat in own if threat.limit < np.inf] for own in both]
