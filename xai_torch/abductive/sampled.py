"""The precision of any model, by sequential Clopper-Pearson tests on fresh draws."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from xai_torch.abductive.judges import Test, rounded_weights
from xai_torch.abductive.ranges import Ranges
from xai_torch.core.game import Game
from xai_torch.distributions.draws import stream, to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.models.box import is_used
from xai_torch.rules.values import ValueRules
from xai_torch.verification.goal import Goal

_LOOKS_AT_95 = (32, 192, 512, 2048)
_DRAWS_AT_ONCE = 2048
_ORDERING_DRAWS = 64


def looks(delta: float) -> list[int]:
    """The draws after which a test may stop. The closer delta is to 1, the more it takes to see a miss."""
    return [math.ceil(draws * max(1.0, round(0.05 / (1 - delta), 9))) for draws in _LOOKS_AT_95]


def bounds(hits: Tensor, draws: Tensor, risk: float) -> tuple[Tensor, Tensor]:
    """Clopper-Pearson bounds on a probability. Each is wrong with probability at most `risk`."""
    k, n = hits.cpu().numpy(), draws.cpu().numpy()
    low = np.where(k > 0, betaincinv(np.maximum(k, 1), n - k + 1, risk), 0.0)
    high = np.where(k < n, 1 - betaincinv(np.maximum(n - k, 1), k + 1, risk), 1.0)
    return to_device(low, hits), to_device(high, hits)


def verdicts(counts: Tensor, claimed: Tensor) -> tuple[Tensor, Tensor]:
    """From `Trials.count`: the observed precisions, and whether they refute those that are `claimed`."""
    hits, possible = counts[:, 0], counts[:, 1]
    return hits / possible, bounds(hits, possible, 0.001 / max(len(counts), 1))[1] < claimed


@dataclass(frozen=True)
class Trials:
    """Asks whether hybrids of `rows` keep their `outcomes`. It is a `Judge`."""

    evaluator: Game
    distribution: Marginals
    rules: ValueRules
    goal: Goal
    delta: float
    seed: int
    rows: Tensor
    outcomes: Tensor
    most_looks: int = len(_LOOKS_AT_95)

    def __call__(self, test: Test) -> tuple[Tensor, Tensor]:
        """From as few draws as put delta outside the bounds."""
        counts = self.rows.new_zeros(len(test.rows), 2)
        undecided, drawn = torch.arange(len(counts), device=counts.device), 0
        for look, draws in enumerate(looks(self.delta)[: self.most_looks]):
            ranges = test.ranges and test.ranges.of(undecided)
            own = Test(
                test.rows[undecided], test.masks[undecided], ranges, steps=(*test.steps, look)
            )
            counts, drawn = (
                counts.index_add(0, undecided, self.count(own, draws - drawn, "test")),
                draws,
            )
            low, high = bounds(counts[:, 0], counts[:, 1], test.risk / len(_LOOKS_AT_95))
            undecided = ((low < self.delta) & (high >= self.delta)).nonzero()[:, 0]
            if not len(undecided):
                break
        return low, high

    def count(self, test: Test, draws: int, purpose: str) -> Tensor:
        """`[tests, 2]` the hits and the possible hybrids among `draws`, which the steps alone determine."""
        counts = self.rows.new_zeros(len(test.rows), 2)
        random = stream(self.seed, purpose, *test.steps)
        for start in range(0, draws, _DRAWS_AT_ONCE):
            donors = self.distribution.draw(min(_DRAWS_AT_ONCE, draws - start), random)
            unit = None if test.ranges is None else to_device(random.random(donors.shape), donors)
            counts = counts + self._count_among(test, donors, unit)
        return counts

    @property
    def may_matter(self) -> Tensor:
        """`[features]` False where neither the model nor a rule looks."""
        flags = is_used(self.goal.box)
        return flags.index_fill(
            0, flags.new_tensor(sorted(self.rules.features), dtype=torch.long), True
        )

    def support(self) -> Tensor:
        """`[rows, features]` how much fixing each feature pulls toward the outcome. It only orders the search."""
        (n, width), used = self.rows.shape, self.may_matter.nonzero()[:, 0]
        random = stream(self.seed, "ordering")
        donors = self.distribution.draw(_ORDERING_DRAWS, random)
        contexts = to_device(
            random.random((_ORDERING_DRAWS, width)) < random.random((_ORDERING_DRAWS, 1)), donors
        )
        features, d = torch.arange(width, device=donors.device), len(used)
        flips = torch.cat([used, used.new_full((1,), width)])

        def closeness(units: Tensor) -> Tensor:
            # Unit d of each row flips nothing.
            row, flipped = units // (d + 1), flips[units % (d + 1)]
            mixed = torch.where(
                contexts ^ (flipped[:, None, None] == features), self.rows[row, None], donors
            )
            possible = self._possible(mixed)
            score = self.goal.closeness(
                self.evaluator.evaluate(mixed, possible), self.outcomes[row]
            )
            return score if possible is None else score.masked_fill(~possible, torch.nan)

        def of_rows(rows: Tensor) -> Tensor:
            first = rows[:1] * (d + 1)
            scores = self.evaluator.map(
                lambda units: closeness(units + first), len(rows) * (d + 1), len(donors)
            )
            scores = scores.reshape(len(rows), d + 1, len(donors))
            gains = (scores[:, :d] - scores[:, d:]) * (1 - 2 * contexts.T[used].double())
            return gains.nanmean(-1).nan_to_num(0.0)

        support = self.rows.new_zeros(n, width).index_copy(
            1, used, self.evaluator.map(of_rows, n, (d + 1) * len(donors))
        )
        return rounded_weights(support)

    def _count_among(self, test: Test, donors: Tensor, unit: Tensor | None) -> Tensor:
        def step(units: Tensor) -> Tensor:
            masks, rows = test.masks[units], self.rows[test.rows[units]]
            mixed = self.evaluator.masked(rows, masks, donors)
            if test.ranges is not None and unit is not None:
                self._spread(mixed, masks, rows, test.ranges.of(units), unit)
            possible = self._possible(mixed)
            outcomes = self.goal.outcomes(self.evaluator, mixed, possible)
            hits = self.goal.agree(outcomes, self.outcomes[test.rows[units], None])
            counted = torch.ones_like(hits) if possible is None else possible
            return torch.stack([(hits & counted).sum(1), counted.sum(1)], 1).double()

        return self.evaluator.map(step, len(test.rows), len(donors))

    def _spread(
        self, mixed: Tensor, masks: Tensor, rows: Tensor, ranges: Ranges, unit: Tensor
    ) -> None:
        """Draw the masked features of hybrids within their ranges."""
        for j in masks.any(0).nonzero()[:, 0].tolist():
            inside = ranges.draw(j, self.distribution, unit[:, j], rows[:, j])
            mixed[..., j] = torch.where(masks[:, j, None], inside, mixed[..., j])

    def _possible(self, mixed: Tensor) -> Tensor | None:
        return self.rules.obeyed(mixed) if self.rules else None
