"""The sufficient words of one text."""

import math

import numpy as np
import torch
from torch import Tensor

from xai_torch.abductive.oracles import Candidates, MonteCarlo, clopper_pearson, threshold, verdicts
from xai_torch.abductive.result import Origin, Reasons
from xai_torch.abductive.search import MINIMALITY, MINIMUM, NOTHING, Found, delete
from xai_torch.core.game import Game
from xai_torch.devices import to_device
from xai_torch.distributions.draws import all_subsets, stream
from xai_torch.distributions.marginals import Marginals
from xai_torch.models.box import BlackBox
from xai_torch.verification.decision import SameDecision

_CONFIDENCE = 0.95
_MOST_DELETED = 12
_PATIENT_BUDGET = 4096
_FRESH_DRAWS, _LEAST_FRESH_DRAWS = 128, 32
_CANDIDATES, _DRAWS_AT_ONCE = 8, 4


class WordSearch:
    """The words of one text that suffice for a decision, with few calls of a model that is slow.

    Each word outside a reason is absent with chance 1/2.

    Args:
        known: The variants that were run, if the budget allows one test and not a search.
    """

    def __init__(
        self,
        box: BlackBox,
        decision: SameDecision,
        delta: float,
        budget: int,
        seed: int,
        known: Tensor | None = None,
    ) -> None:
        words = len(box.schema.features)
        ends = torch.arange(2.0, dtype=torch.float64, device=box.device)[:, None].repeat(1, words)
        game = Game(box, distribution=Marginals(box.schema, ends), target=decision)
        outcomes = decision.outcomes(game, ends[1:])
        looks = 4 if budget >= _PATIENT_BUDGET else 3
        self._sampler = MonteCarlo(game, delta, seed, ends[1:], outcomes, looks)
        self._decision = decision
        self._budget, self._known = budget, known
        self._is_exact = 2**words <= budget

    def reasons(self, order: Tensor, support: Tensor, unit: str) -> Reasons:
        """`order` has the words that speak most for the decision first, and `support` how much."""
        sampler, decision = self._sampler, self._decision
        is_exact = self._is_exact
        if is_exact:
            found = self._smallest()
        elif self._known is None:
            found = self._grown(order)
        else:
            found, is_exact = self._first_certified(order, support, self._known)
        predicted = decision.decoded(sampler.outcomes)
        return Reasons(
            schema=sampler.game.box.schema,
            players=sampler.game.players,
            rows=sampler.rows,
            target=predicted if decision.tolerance is None else np.full(1, decision.column),
            predicted_class=predicted,
            notes=(f"Each {unit} outside the reason is hidden with chance 1/2.",),
            mask=found.mask,
            precision=found.precision,
            exact=found.mask.all(1) | is_exact,
            minimality=np.array([MINIMALITY[int(found.proved)]], object),
            out_of_budget=found.proved == NOTHING,
            delta=sampler.delta,
            confidence=1.0 if self._is_exact else _CONFIDENCE,
            distribution=f"{unit}s",
            tolerance=decision.tolerance,
            _origin=np.array([Origin(None, "")]),
        )

    def recheck(self, reasons: Reasons) -> tuple[Tensor, Tensor, int]:
        """The precision on fresh draws, whether they refute the reason, and their number."""
        draws = _FRESH_DRAWS
        if self._known is not None:
            draws = min(draws, max(_LEAST_FRESH_DRAWS, self._budget // 8))
        counts = self._sampler.count(self._sampler.each_row(reasons.mask), draws, "recheck")
        return *verdicts(counts, reasons.precision), draws

    def _smallest(self) -> Found:
        sampler, decision = self._sampler, self._decision
        words = sampler.rows.shape[1]
        masks = to_device(all_subsets(words), sampler.rows)
        outcomes = decision.outcomes(sampler.game, masks.double())
        precision = decision.agree(outcomes, sampler.outcomes).double()
        for word in range(words):
            # From "this word is absent" to "this word is free".
            both = precision.reshape(-1, 2, 1 << word)
            precision = torch.stack([both.mean(1), both[:, 1]], 1).flatten()
        sizes = masks.sum(1) - precision / 2
        best = sizes.masked_fill(precision < threshold(sampler.delta), torch.inf).argmin()[None]
        return Found(masks[best], precision[best], torch.full_like(best, MINIMUM))

    def _grown(self, order: Tensor) -> Found:
        """The shortest start of `order` that doubling and bisection certify, less what can go."""
        sampler = self._sampler
        ranks = order.argsort()[None]
        risk = (1 - _CONFIDENCE) / 2
        share = risk / (2 * math.log2(len(order)) + 4)
        failed, enough = -1, len(order)
        precision = sampler.rows.new_ones(1)
        step = 0
        while enough - failed > 1:
            size = min(max(2 * failed, failed + 1), (failed + enough) // 2)
            low, _ = sampler(Candidates(order.new_zeros(1), ranks < size, None, share, (1, step)))
            if low >= threshold(sampler.delta):
                enough, precision = size, low
            else:
                failed = size
            step += 1
        mask = ranks < enough
        if enough > _MOST_DELETED:
            return Found(mask, precision, order.new_full((1,), NOTHING))
        found = delete(sampler, mask, order.flip(0)[None], sampler.delta, risk)
        return found._replace(precision=precision) if torch.equal(found.mask, mask) else found

    def _first_certified(self, order: Tensor, support: Tensor, known: Tensor) -> tuple[Found, bool]:
        """The first of a few ever longer starts of `order` that passes; and whether it is exact.

        The candidates are fixed before any draw is made, so each takes an equal share of the risk,
        and all can have the same draws. The draws that are likeliest to change the decision go
        first. So a candidate that fails costs a few calls, and the search about one test.
        """
        sampler, words = self._sampler, len(order)
        risk = (1 - _CONFIDENCE) / _CANDIDATES
        count = max(math.ceil(math.log(risk) / math.log(sampler.delta)), self._budget * 3 // 4)
        draws = to_device(stream(sampler.seed, "test").random((count, words)) < 0.5, order)
        hits = torch.arange(count + 1, device=order.device).double()
        bounds, _ = clopper_pearson(torch.stack([hits, torch.full_like(hits, count)], 1), risk)

        ranks = order.argsort()
        for size in self._sizes(ranks, known):
            mask = ranks < size
            is_exact = 2 ** (words - size) <= count
            if is_exact:
                variants = mask.repeat(2 ** (words - size), 1)
                variants[:, ~mask] = to_device(all_subsets(words - size), mask)
                precisions = hits[: len(variants) + 1] / len(variants)
            else:
                variants, precisions = draws | mask, bounds
            allowed = int((precisions >= threshold(sampler.delta)).sum()) - 1
            variants = variants.double()
            misses = self._misses(variants[(variants @ support).argsort(stable=True)], allowed)
            if misses <= allowed:
                break
        proved = order.new_full((1,), NOTHING if size else MINIMUM)
        return Found(mask[None], precisions[len(variants) - misses, None], proved), is_exact

    def _sizes(self, ranks: Tensor, known: Tensor) -> list[int]:
        """From the shortest start that the `known` variants do not speak against, to the whole."""
        words = len(ranks)
        # The longest start of the order that each variant has.
        lengths = torch.where(known > 0, words, ranks).amin(1)
        holds = lengths[:, None] >= torch.arange(words + 1, device=ranks.device)
        kept = (holds & self._agree(known)[:, None]).sum(0) / holds.sum(0)
        least = int((kept >= 2 * self._sampler.delta - 1).long().argmax())
        sizes = [least]
        for left in range(_CANDIDATES, 0, -1):
            # Steps of one word at first, and in a long text ever larger ones.
            tried = sizes[-1] - least + 1
            growth = ((words - least + 1) / tried) ** (1 / left)
            sizes.append(min(words, max(sizes[-1] + 1, least + round(tried * growth) - 1)))
        return sorted(set(sizes))

    def _misses(self, variants: Tensor, allowed: int) -> int:
        """How many change the decision. The count stops once it has passed `allowed`."""
        misses = done = 0
        while done < len(variants) and misses <= allowed:
            size = max(_DRAWS_AT_ONCE, done // 2)
            misses += int((~self._agree(variants[done : done + size])).sum())
            done += size
        return misses

    def _agree(self, variants: Tensor) -> Tensor:
        sampler, decision = self._sampler, self._decision
        return decision.agree(decision.outcomes(sampler.game, variants), sampler.outcomes)
