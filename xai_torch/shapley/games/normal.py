"""Unknown numbers from their conditional normal distribution, directly or on normal scores."""

import numpy as np
import torch
from torch import Tensor

from xai_torch.data.schema import Schema
from xai_torch.distributions.draws import to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError

# It keeps the correlations invertible where columns repeat each other, and moves a conditional mean by about as little.
_RIDGE = 1e-9


class ConditionalNormal:
    """A `Fill`. Categories, ids and gaps have no normal distribution, so they come from the `donors`.

    Draws come in mirrored pairs, whose mean is exactly the conditional mean.
    """

    def __init__(
        self,
        schema: Schema,
        data: Tensor,
        donors: Tensor,
        on_scores: bool,
        random: np.random.Generator,
    ) -> None:
        marginals, self._donors, self._on_scores = Marginals(schema, data), donors, on_scores
        is_number = (
            (marginals.level_counts == 0)
            & ~marginals.seen_only
            & (marginals.least < marginals.greatest)
        )
        if not len(columns := is_number.nonzero()[:, 0]):
            raise InputError(
                'The Gaussian and copula games need a number that varies in `data`. Use value="knn".'
            )
        self._columns, self._ordered, self._present = (
            columns,
            marginals.ordered[columns],
            marginals.present[columns],
        )
        self._whole, self._range = (
            marginals.whole[columns],
            (marginals.least[columns], marginals.greatest[columns]),
        )
        scores = self._scores(data[:, columns])
        self._mean = scores.nanmean(0)
        self._scale = (scores - self._mean).square().nanmean(0).sqrt()
        self._identity = torch.eye(len(columns), dtype=data.dtype, device=data.device)
        self._correlation = _correlation(scores - self._mean) + _RIDGE * self._identity
        noise = random.standard_normal((len(donors) // 2, 1, len(columns))) * [[1], [-1]]
        self._draws = (
            to_device(noise.reshape(len(donors), -1), data)
            @ torch.linalg.cholesky(self._correlation).T
        )

    def __call__(self, rows: Tensor, known: Tensor) -> Tensor:
        given = (self._scores(rows[:, self._columns]) - self._mean) / self._scale
        is_given = known[:, self._columns] & ~given.isnan()
        # Matheron's rule: a free draw, moved by the regression on how far it misses the given values.
        factor = torch.linalg.cholesky(
            torch.where(is_given[:, None] & is_given[..., None], self._correlation, self._identity)
        )
        miss = torch.where(is_given[:, None], given[:, None] - self._draws, 0.0)
        scores = self._mean + self._scale * (
            self._draws + torch.cholesky_solve(miss.mT, factor).mT @ self._correlation
        )
        numbers = self._numbers(scores).masked_fill(
            self._donors[:, self._columns].isnan(), torch.nan
        )
        return self._donors.expand(len(rows), -1, -1).index_copy(2, self._columns, numbers)

    def _scores(self, numbers: Tensor) -> Tensor:
        if not self._on_scores:
            return numbers
        cells = numbers.T.contiguous()
        ranks = torch.searchsorted(self._ordered, cells) + torch.searchsorted(
            self._ordered, cells, right=True
        )
        # Equal values share their middle rank, and one beyond the data counts as the outermost.
        shares = ranks.T.clamp(min=1).minimum(2 * self._present - 1).double() / (2 * self._present)
        scores: Tensor = torch.special.ndtri(shares).masked_fill(numbers.isnan(), torch.nan)
        return scores

    def _numbers(self, scores: Tensor) -> Tensor:
        if not self._on_scores:
            return torch.where(self._whole, scores.round().clamp(*self._range), scores)
        # Ties shrink the scores' spread, and the quantiles expect a standard normal.
        shares = torch.special.ndtr((scores - self._mean) / self._scale)
        ranks = (shares * self._present).long().minimum(self._present - 1)
        return self._ordered.T.gather(0, ranks.flatten(0, 1)).reshape(scores.shape)


def _correlation(centred: Tensor) -> Tensor:
    """Of each pair, over the rows that have both."""
    filled, is_gap = centred.nan_to_num(0.0), centred.isnan()
    squares = filled.square().T @ (~is_gap).double()
    pairwise = (filled.T @ filled / (squares.sqrt() * squares.T.sqrt())).nan_to_num(0.0)
    if not is_gap.any():
        return pairwise
    # Pairs from different rows can contradict each other. A variance is raised as far as it fell below 0.
    variances, axes = np.linalg.eigh(pairwise.cpu().numpy())
    mended = (axes * np.maximum(variances, -variances.min())) @ axes.T
    return to_device(mended / np.sqrt(np.outer(mended.diagonal(), mended.diagonal())), centred)
