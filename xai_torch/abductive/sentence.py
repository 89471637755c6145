"""The words that suffice for a decision, with few calls of a model that is slow."""

import math

import numpy as np
import torch
from torch import Tensor

from xai_torch.abductive import sampled
from xai_torch.abductive.deletion import delete
from xai_torch.abductive.judges import MINIMALITY, MINIMUM, NOTHING, Found, Test, bar
from xai_torch.abductive.result import Reasons
from xai_torch.core.game import Game
from xai_torch.distributions.draws import all_subsets, to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.rules.language import Rules
from xai_torch.rules.values import ValueRules
from xai_torch.verification.goal import Goal

_CONFIDENCE = 0.95
_MOST_DELETED, _PATIENT_BUDGET, _FRESH_DRAWS = 12, 4096, 128


class WordSearch:
    """Each word outside a reason is absent with chance 1/2."""

    def __init__(self, goal: Goal, delta: float, budget: int, seed: int) -> None:
        box, evaluator = goal.box, Game(goal.box)
        ends = torch.arange(2.0, dtype=torch.float64, device=box.device)[:, None].expand(
            -1, len(box.schema.names)
        )
        halves, rules, whole = (
            Marginals(box.schema, ends),
            ValueRules(Rules(), box.schema),
            ends[1:].clone(),
        )
        looks = 3 + (budget >= _PATIENT_BUDGET)
        self._trials = sampled.Trials(
            evaluator,
            halves,
            rules,
            goal,
            delta,
            seed,
            whole,
            goal.outcomes(evaluator, whole),
            looks,
        )
        self._is_exact = 2 ** whole.shape[1] <= budget

    def reasons(self, order: Tensor) -> Reasons:
        """`order` has the words that speak most for the decision first."""
        trials, goal = self._trials, self._trials.goal
        found = self._smallest() if self._is_exact else self._grown(order)
        predicted = goal.labels(trials.outcomes)
        return Reasons(
            schema=goal.box.schema,
            rows=trials.rows,
            target=predicted if goal.tolerance is None else np.full(1, goal.output),
            predicted_class=predicted,
            notes=("Each word outside the reason is hidden with chance 1/2.",),
            mask=found.mask,
            precision=found.precision,
            exact=found.mask.all(1) | self._is_exact,
            minimality=np.array([MINIMALITY[int(found.proved)]], object),
            out_of_budget=found.proved == NOTHING,
            delta=trials.delta,
            confidence=1.0 if self._is_exact else _CONFIDENCE,
            distribution="words",
            tolerance=goal.tolerance,
            _origin="",
        )

    def recheck(self, reasons: Reasons) -> tuple[Tensor, Tensor, int]:
        """The precision on draws that the search has not seen, whether they refute the reason, and their number."""
        counts = self._trials.count(
            Test(reasons.mask.new_zeros(1, dtype=torch.long), reasons.mask), _FRESH_DRAWS, "recheck"
        )
        return *sampled.verdicts(counts, reasons.precision), _FRESH_DRAWS

    def _smallest(self) -> Found:
        trials, d = self._trials, self._trials.rows.shape[1]
        masks = to_device(all_subsets(d), trials.rows)
        precision = trials.goal.agree(
            trials.goal.outcomes(trials.evaluator, masks.double()), trials.outcomes
        ).double()
        for word in range(d):
            # From "this word is absent" to "this word is free".
            both = precision.reshape(-1, 2, 1 << word)
            precision = torch.stack([both.mean(1), both[:, 1]], 1).flatten()
        sizes = (masks.sum(1) - precision / 2).masked_fill(precision < bar(trials.delta), torch.inf)
        best = sizes.argmin()[None]
        return Found(masks[best], precision[best], torch.full_like(best, MINIMUM))

    def _grown(self, order: Tensor) -> Found:
        """The shortest start of `order` that doubling and bisection certify, less the words that can then go."""
        trials, d, ranks = self._trials, len(order), order.argsort()[None]
        risk = (1 - _CONFIDENCE) / 2
        failed, enough, precision, step = -1, d, trials.rows.new_ones(1), 0
        while enough - failed > 1:
            size = min(max(2 * failed, failed + 1), (failed + enough) // 2)
            low, _ = trials(
                Test(
                    order.new_zeros(1), ranks < size, None, risk / (2 * math.log2(d) + 4), (1, step)
                )
            )
            if low >= bar(trials.delta):
                enough, precision = size, low
            else:
                failed = size
            step += 1
        mask = ranks < enough
        if enough > _MOST_DELETED:
            return Found(mask, precision, order.new_full((1,), NOTHING))
        found = delete(trials, mask, order.flip(0)[None], trials.delta, risk)
        return found._replace(precision=precision) if torch.equal(found.mask, mask) else found
