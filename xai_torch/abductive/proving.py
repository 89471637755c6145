"""Judges for `delta = 1`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from xai_torch.abductive.judges import Test
from xai_torch.core.game import Game
from xai_torch.distributions.draws import to_device
from xai_torch.rules.conditions import Condition
from xai_torch.verification.cases import Case
from xai_torch.verification.goal import Goal
from xai_torch.verification.worst_case import WorstCase


def proof_judge(cases: Sequence[Case], test: Test) -> tuple[Tensor, Tensor]:
    """A `Judge` that gives 1 for a proof, 0 for a refutation, and both bounds where it is undecided."""
    answers = []
    for number, (row, mask) in enumerate(zip(test.rows.tolist(), test.masks.tolist(), strict=True)):
        case = cases[row]
        held = (
            case.own
            if test.ranges is None
            else list(map(_within, test.ranges.conditions(number), case.domain))
        )
        answers.append(
            case.ask(
                tuple(
                    own if kept else free
                    for own, kept, free in zip(held, mask, case.domain, strict=True)
                )
            )
        )
    bounds = [
        [answer.is_proof for answer in answers],
        [answer.witness is None for answer in answers],
    ]
    low, high = (test.masks.new_tensor(bound).double() for bound in bounds)
    return low, high


def _within(condition: Condition, domain: Condition) -> Condition:
    numbers = domain.between(condition.low, condition.high)
    return numbers._replace(
        gap=condition.gap and domain.gap, levels=condition.levels & domain.levels
    )


class WorstJudge:
    """Without rules, a mask is a proof if the model keeps its outcome with all other features at their worst.

    Attributes:
        losses: `[rows, features]` how far releasing a feature can move the sums toward a threat.
    """

    def __init__(
        self, solver: WorstCase, goal: Goal, cases: list[Case], rows: Tensor, outcomes: Tensor
    ) -> None:
        self._goal, self._rows, self._outcomes = goal, rows, outcomes
        count = max((len(case.threats) for case in cases), default=1)
        points, losses = (
            np.repeat(rows.cpu().numpy()[:, None], count, 1),
            np.zeros((len(rows), count, rows.shape[1])),
        )
        directions = np.zeros((len(rows), count, goal.box.outputs.width))
        for i, case in enumerate(cases):
            for k, threat in enumerate(case.threats):
                directions[i, k] = threat.direction
                for j in solver.features:
                    _, points[i, k, j], losses[i, k, j] = solver.worst(
                        j, case.domain[j], threat.direction
                    )
        self._points = to_device(points, rows)
        own = torch.zeros_like(self._points)
        for j in solver.features:
            own[..., j] = (
                to_device(directions, rows) * solver.model.term(j, rows[:, j])[:, None]
            ).sum(-1)
        self.losses = (to_device(losses, rows) - own).amax(1)

    def __call__(self, test: Test) -> tuple[Tensor, Tensor]:
        evaluator = Game(self._goal.box)

        def step(units: Tensor) -> Tensor:
            own = test.rows[units]
            outcomes = self._goal.outcomes(
                evaluator, evaluator.masked(self._rows[own], test.masks[units], self._points[own])
            )
            return self._goal.agree(outcomes, self._outcomes[own, None]).all(1).double()

        proved = evaluator.map(step, len(test.rows), self._points.shape[1])
        return proved, proved
