"""Reasons for any model, certified by sequential Clopper-Pearson tests on fresh draws."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor

from xai_torch.models.outputs import pick
from xai_torch.rules.values import ValueRules
from xai_torch.sampling.draws import onto, stream
from xai_torch.sampling.evaluator import Evaluator, hybrids
from xai_torch.sampling.marginals import Marginals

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
    return onto(low, hits), onto(high, hits)


@dataclass(frozen=True)
class Trials:
    """Asks whether hybrids of `rows` get the row's own outcome: its class, or its value within `tolerance`."""

    evaluator: Evaluator
    distribution: Marginals
    rules: ValueRules
    seed: int
    rows: Tensor
    outcomes: Tensor
    output: int
    tolerance: float | None

    def count(self, chosen: Tensor, masks: Tensor, draws: int, purpose: str, *steps: int) -> Tensor:
        """`[chosen, 2]` the hits and the possible hybrids among `draws`, which the steps alone determine."""
        counts = self.rows.new_zeros(len(chosen), 2)
        random = stream(self.seed, purpose, *steps)
        for start in range(0, draws, _DRAWS_AT_ONCE):
            donors = self.distribution.draw(min(_DRAWS_AT_ONCE, draws - start), random)
            counts = counts + self._count_among(chosen, masks, donors)
        return counts

    def support(self) -> Tensor:
        """`[rows, features]` how much fixing each feature pulls toward the outcome. It only orders the search."""
        n, d = self.rows.shape
        random = stream(self.seed, "ordering")
        donors = self.distribution.draw(_ORDERING_DRAWS, random)
        contexts = onto(random.random((_ORDERING_DRAWS, d)) < random.random((_ORDERING_DRAWS, 1)), donors)
        features = torch.arange(d, device=donors.device)

        def closeness(units: Tensor) -> Tensor:
            # Unit d of each row flips nothing.
            row, flipped = units // (d + 1), units % (d + 1)
            mixed = torch.where(contexts ^ (flipped[:, None, None] == features), self.rows[row, None], donors)
            possible = self._possible(mixed)
            raw = self.evaluator.outputs(mixed, possible)
            if self.tolerance is None:
                score = pick(self.evaluator.box.outputs.probabilities(raw), self.outcomes[row])
            else:
                score = -(raw[..., self.output] - self.outcomes[row, None]).abs()
            return score if possible is None else score.masked_fill(~possible, torch.nan)

        def of_rows(rows: Tensor) -> Tensor:
            first = rows[:1] * (d + 1)
            scores = self.evaluator.map(lambda units: closeness(units + first), len(rows) * (d + 1), len(donors))
            scores = scores.reshape(len(rows), d + 1, len(donors))
            gains = (scores[:, :d] - scores[:, d:]) * (1 - 2 * contexts.T.double())
            return gains.nanmean(-1).nan_to_num(0.0)

        return self.evaluator.map(of_rows, n, (d + 1) * len(donors))

    def _count_among(self, chosen: Tensor, masks: Tensor, donors: Tensor) -> Tensor:
        def step(units: Tensor) -> Tensor:
            mixed = hybrids(masks[units], self.rows[chosen[units]], donors)
            possible, wanted = self._possible(mixed), self.outcomes[chosen[units], None]
            if self.tolerance is None:
                hits = self.evaluator.decisions(mixed, possible) == wanted
            else:
                hits = (self.evaluator.outputs(mixed, possible)[..., self.output] - wanted).abs() <= self.tolerance
            counted = torch.ones_like(hits) if possible is None else possible
            return torch.stack([(hits & counted).sum(1), counted.sum(1)], 1).double()

        return self.evaluator.map(step, len(chosen), len(donors))

    def _possible(self, mixed: Tensor) -> Tensor | None:
        return self.rules.obeyed(mixed) if self.rules else None


def search(trials: Trials, delta: float, confidence: float) -> tuple[Tensor, Tensor, Tensor]:
    """Delete features while a test certifies the rest, and pass over them again until none goes.

    Returns:
        The masks, a lower bound on each one's precision, and whether every single deletion was refuted.
    """
    n, d = trials.rows.shape
    support = trials.support()
    # Rounded, so that float noise cannot reorder features that matter equally.
    scale = support.abs().amax(1, keepdim=True)
    order = (support / scale).nan_to_num(0.0).round(decimals=4).argsort(dim=1, stable=True)
    features = torch.arange(d, device=order.device)
    mask = torch.ones_like(trials.rows, dtype=torch.bool)
    precision, refuted = trials.rows.new_ones(n), mask.new_ones(n)
    searching, sweep = mask.new_ones(n), 0
    while searching.any():
        sweep += 1
        # The shares 1 / (s (s + 1)) sum to 1 over all sweeps; each look has two bounds.
        risk = (1 - confidence) / (sweep * (sweep + 1) * d * len(_LOOKS_AT_95) * 2)
        before, refuted = mask, refuted | searching
        for position in range(d):
            doomed = mask & (features == order[:, position, None])
            chosen = (searching & doomed.any(1)).nonzero()[:, 0]
            if not len(chosen):
                continue
            low, high = _test(trials, chosen, (mask & ~doomed)[chosen], delta, risk, sweep, position)
            passed = chosen[low >= delta]
            mask = mask.index_copy(0, passed, (mask & ~doomed)[passed])
            precision = precision.index_copy(0, passed, low[low >= delta])
            refuted = refuted.index_copy(0, chosen, refuted[chosen] & (high < delta))
        searching = (mask != before).any(1)
    return mask, precision, refuted


def _test(
    trials: Trials, chosen: Tensor, masks: Tensor, delta: float, risk: float, *steps: int
) -> tuple[Tensor, Tensor]:
    """Bounds on each mask's precision, from as few draws as put delta outside them."""
    counts = trials.rows.new_zeros(len(chosen), 2)
    undecided, drawn = torch.arange(len(chosen), device=chosen.device), 0
    for look, draws in enumerate(looks(delta)):
        more = trials.count(chosen[undecided], masks[undecided], draws - drawn, "test", *steps, look)
        counts, drawn = counts.index_add(0, undecided, more), draws
        low, high = bounds(counts[:, 0], counts[:, 1], risk)
        undecided = ((low < delta) & (high >= delta)).nonzero()[:, 0]
        if not len(undecided):
            break
    return low, high
