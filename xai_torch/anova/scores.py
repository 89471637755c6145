"""The two scores of a term, from the mixed differences or derivatives of any estimator."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xai_torch.anova.derivatives import Derivatives
from xai_torch.anova.secants import Secants
from xai_torch.anova.terms import Term

_BLOCK_CELLS = 2**20


class Scores:
    """Each score is divided by the model's variance, and comes as `[terms, 2]` with its standard error."""

    def __init__(self, secants: Secants, derivatives: Derivatives | None) -> None:
        self.secants, self._differences = secants, derivatives or secants
        self.blind = set() if derivatives is None else derivatives.blind

    def total(self, terms: Sequence[Term]) -> Tensor:
        """`E[(D f)²]`: 0 exactly when no term of the model contains this one."""
        return self._mean_square(lambda block: self._differences(block, 0), terms)

    def higher_order(self, terms: Sequence[Term]) -> Tensor:
        """`E Var(D f | the term's features)`: 0 exactly when no term strictly contains this one."""
        return self._mean_square(
            lambda block: (self._differences(block, 0) - self._differences(block, 1)) / 2**0.5,
            terms,
        )

    def _mean_square(
        self, values_of: Callable[[Sequence[Term]], Tensor], terms: Sequence[Term]
    ) -> Tensor:
        secants, samples = self.secants, len(self.secants.spread)
        size = max(1, _BLOCK_CELLS // (samples * len(secants.response.labels)))
        scores = secants.spread.new_empty(len(terms), 2)
        for start in range(0, len(terms), size):
            squares = values_of(terms[start : start + size]).square().sum(-1)
            score = secants.share(squares.mean(1))
            # The delta method, as the variance below the line is an estimate too.
            error = secants.share((squares - score[:, None] * secants.spread).std(1)) / samples**0.5
            scores[start : start + size] = torch.stack([score, error], 1)
        return scores
