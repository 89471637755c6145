"""The marginal game: what the model says when only a coalition of features is known."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xai_torch.models.outputs import Readout
from xai_torch.rules.values import ValueRules
from xai_torch.sampling.evaluator import Evaluator, hybrids

_GROUPS = 32


@dataclass(frozen=True)
class MarginalGame:
    """`v(S)` is the mean output over the background rows, with `S` set to the explained row's values.

    Attributes:
        population: The number of rows that the background was sampled from.
    """

    readout: Readout
    rules: ValueRules
    background: Tensor
    population: int

    @property
    def groups(self) -> int:
        """Into how many groups the background is cut, to see how much its choice matters."""
        return min(len(self.background), _GROUPS) if 1 < len(self.background) < self.population else 0

    def worth(self, evaluator: Evaluator, rows: Tensor, targets: Tensor, coalitions: Tensor) -> Tensor:
        """`[rows, coalitions, 1 + groups]`: `v(S)`, then deviations whose squares sum to its variance."""
        size, groups = len(self.background), self.groups
        numbers = torch.arange(size, device=rows.device)
        membership = (numbers[:, None] % max(groups, 1) == numbers[:groups]).double()
        if groups:
            membership = membership * (groups / (groups - 1) * (1 - size / self.population)) ** 0.5

        def step(units: Tensor) -> Tensor:
            row = units // len(coalitions)
            mixed, possible = self._possible(
                hybrids(coalitions[units % len(coalitions)], rows[row], self.background), rows[row]
            )
            scores = self.readout.read(evaluator.outputs(mixed, possible), targets[row])
            counted = torch.ones_like(scores) if possible is None else possible.double()
            weights = counted / counted.sum(1, keepdim=True)
            # Measured from one of the scores, a constant model's mean has no rounding error.
            origin = scores.gather(1, counted.argmax(1, keepdim=True))
            worth = origin + (weights * (scores - origin)).sum(1, keepdim=True)
            return torch.cat([worth, (weights * (scores - worth)) @ membership], 1)

        worth = evaluator.map(step, len(rows) * len(coalitions), size)
        return worth.reshape(len(rows), len(coalitions), 1 + groups)

    def _possible(self, mixed: Tensor, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """The hybrids that obey the rules. Where a coalition has none, all of its hybrids are repaired."""
        if not self.rules:
            return mixed, None
        possible = self.rules.obeyed(mixed)
        stuck = ~possible.any(1, keepdim=True)
        return torch.where(stuck[..., None], self.rules.repair(mixed, rows[:, None]), mixed), possible | stuck
