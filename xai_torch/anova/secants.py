"""The secant scores: mixed differences of the model between two sampled rows."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from xai_torch.anova.response import Response
from xai_torch.anova.terms import Term, subsets
from xai_torch.sampling.draws import onto
from xai_torch.sampling.evaluator import Evaluator


class _Hybrids:
    """Outputs on `rows` with a set of features taken from `donors`, each set evaluated once."""

    def __init__(self, evaluator: Evaluator, response: Response, rows: Tensor, donors: Tensor) -> None:
        self._evaluator, self._response, self._rows, self._donors = evaluator, response, rows, donors
        self.cache: dict[Term, Tensor] = {}
        self._evaluate([()])

    def differences(self, terms: Sequence[Term]) -> Tensor:
        """`[terms, samples, outputs]` alternating sums over each term's hybrids, divided by 2^(order / 2)."""
        self._evaluate(list(dict.fromkeys(s for term in terms for s in subsets(term) if s not in self.cache)))
        return torch.stack([self._difference(term, ()) / 2 ** (len(term) / 2) for term in terms])

    def _difference(self, term: Term, swapped: Term) -> Tensor:
        # Nested differences are exactly 0 for a feature that the model ignores.
        if not term:
            return self.cache[swapped]
        return self._difference(term[1:], (*swapped, term[0])) - self._difference(term[1:], swapped)

    def _evaluate(self, sets: list[Term]) -> None:
        samples, d = self._rows.shape
        swaps = np.zeros((len(sets), d), bool)
        for number, features in enumerate(sets):
            swaps[number, list(features)] = True
        masks = onto(swaps, self._rows)

        def step(units: Tensor) -> Tensor:
            mixed = torch.where(masks[units, None], self._donors, self._rows)
            return self._response(self._evaluator.outputs(mixed))

        outputs = self._evaluator.map(step, len(sets), samples)
        self.cache |= {features: outputs[number].clone() for number, features in enumerate(sets)}


class Secants:
    """Scores as shares of the model's variance, from two independent draws `x` and `z` of `[samples, d]`."""

    def __init__(self, evaluator: Evaluator, response: Response, x: Tensor, z: Tensor) -> None:
        self._forward, self._backward = (_Hybrids(evaluator, response, x, z), _Hybrids(evaluator, response, z, x))
        outputs = torch.stack([self._forward.cache[()], self._backward.cache[()]])
        # Measured from one output, a constant model has a variance of exactly 0.
        outputs = outputs - outputs[0, 0]
        count = 2 * len(x)
        self._spread = (outputs - outputs.mean((0, 1))).square().sum(-1).mean(0) * count / (count - 1)

    def score(self, terms: Sequence[Term]) -> tuple[Tensor, Tensor]:
        """The variance in all terms that contain each term, and its standard error."""
        squares = self._forward.differences(terms).square().sum(-1)
        score = self._share(squares.mean(1))
        # The delta method, as the variance below the line is an estimate too.
        return score, self._share((squares - score[:, None] * self._spread).std(1)) / len(self._spread) ** 0.5

    def higher_order_score(self, terms: Sequence[Term]) -> Tensor:
        """The variance in all terms that strictly contain each term."""
        # From z toward x, a difference is the same one in a second context, up to its sign.
        signs = self._spread.new_tensor([(-1) ** len(term) for term in terms])[:, None, None]
        change = self._forward.differences(terms) - signs * self._backward.differences(terms)
        return self._share(change.square().sum(-1).mean(1) / 2)

    def forget(self, terms: Iterable[Term]) -> None:
        """Free the hybrids of terms that no later term will contain."""
        for term in terms:
            self._forward.cache.pop(term, None)
            self._backward.cache.pop(term, None)

    def _share(self, variance: Tensor) -> Tensor:
        total = self._spread.mean()
        return torch.where(total > 0, variance / total, 0.0)
