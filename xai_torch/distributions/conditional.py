"""Distributions that depend on what is present: Gaussian, Gaussian copula, a user's sampler."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xai_torch.blocks import blocks_of
from xai_torch.data.infinities import finite_only
from xai_torch.data.schema import Schema
from xai_torch.devices import to_device
from xai_torch.distributions.base import Background, Distribution, require_valid
from xai_torch.distributions.draws import stream_from
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, gist

# It keeps the correlations invertible where columns repeat each other, and moves a conditional
# mean by about as little.
_RIDGE = 1e-9
# Each coalition factorises a matrix of this many lines.
_MOST_NUMBERS = 2000


class Sampler(Distribution):
    """A user's function `f(rows, known, noise)`, with its answers checked."""

    description = "draws from the given sampler"

    def __init__(self, schema: Schema, function: Callable[[Tensor, Tensor, Tensor], Any]) -> None:
        self._schema, self._function = schema, function

    def sample(self, x: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
        samples, present = x.flatten(1).double().clone(), mask.flatten(1)
        noise = to_device(stream_from(generator).standard_normal(samples.shape), x)
        # All rows of one call share its noise.
        for row in blocks_of(len(x), 1):
            samples[row] = self._drawn(noise[row], samples[row], present[row]).flatten(0, 1)
        return samples.reshape(x.shape)

    def background(
        self, schema: Schema, count: int, random: np.random.Generator, device: torch.device
    ) -> Background:
        noise = torch.from_numpy(random.standard_normal((count, len(schema.features))))
        return partial(self._drawn, noise.to(device))

    def _drawn(self, noise: Tensor, rows: Tensor, present: Tensor) -> Tensor:
        shape = [len(rows), *noise.shape]
        if not len(rows):
            return rows.new_zeros(shape)
        known = rows.masked_fill(~present, torch.nan)
        try:
            drawn = self._function(known, present.clone(), noise.clone())
        except TypeError as error:
            raise InputError(
                f"The sampler in `value` is called with (rows, present, noise). {gist(error)}"
            ) from error
        if not isinstance(drawn, Tensor | np.ndarray) or list(drawn.shape) != shape:
            found = list(drawn.shape) if hasattr(drawn, "shape") else f"a {type(drawn).__name__}"
            raise InputError(
                f"The sampler in `value` must return [rows, draws, features] = {shape}, "
                f"not {found}."
            )
        samples = torch.as_tensor(drawn, device=rows.device).double()
        require_valid("The sampler in `value`", self._schema, samples, present[:, None])
        return samples


class ConditionalNormal(Distribution):
    """Absent numbers from a normal distribution that is fitted to `data`, given the present ones.

    Draws come in mirrored pairs, whose mean is exactly the conditional mean.

    Args:
        rows: These give the draws, in turn, what has no normal distribution: categories, ids and
            missing values.
        is_copula: Whether the distribution is that of the numbers' normal scores.
    """

    def __init__(self, schema: Schema, data: Tensor, rows: Tensor, is_copula: bool) -> None:
        # A normal distribution has no infinities, so they are treated as missing values are.
        data = data if is_copula else finite_only(data)
        marginals = Marginals(schema, data)
        varies = marginals.least < marginals.greatest
        columns = ((marginals.level_counts == 0) & ~marginals.seen_only & varies).nonzero()[:, 0]
        if not len(columns):
            raise InputError(
                "The Gaussian and copula games need a number that varies in `data`. "
                'Use value="knn".'
            )
        if len(columns) > _MOST_NUMBERS:
            raise InputError(
                f"The Gaussian and copula games fit up to {_MOST_NUMBERS:,} numbers, not "
                f"{len(columns):,}. Use the default game, or a `baseline`."
            )
        self._rows, self._is_copula = rows, is_copula
        self._columns = columns
        self._ordered, self._present = marginals.ordered[columns], marginals.present[columns]
        self._whole = marginals.whole[columns]
        self._range = marginals.least[columns], marginals.greatest[columns]
        scores = self._scores(data[:, columns])
        self._mean = scores.nanmean(0)
        self._scale = (scores - self._mean).square().nanmean(0).sqrt()
        self._identity = torch.eye(len(columns), dtype=data.dtype, device=data.device)
        self._correlation = _correlation(scores - self._mean) + _RIDGE * self._identity

    @property
    def description(self) -> str:
        law = "a Gaussian copula" if self._is_copula else "a normal distribution"
        return (
            f"their numbers from {law} fitted to the data, given the known numbers, and "
            "categories and missing values from background rows"
        )

    def sample(self, x: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
        random = stream_from(generator)
        free = self._correlated(random.standard_normal((len(x), 1, len(self._columns))))
        others = self._rows[to_device(random.integers(len(self._rows), size=(len(x), 1)), x)]
        rows, present = x.flatten(1).double(), mask.flatten(1)
        return self._conditioned(free, others, rows, present).reshape(x.shape)

    def background(
        self, schema: Schema, count: int, random: np.random.Generator, device: torch.device
    ) -> Background:
        numbers = len(self._columns)
        noise = random.standard_normal((-(-count // 2), 1, numbers)) * [[1], [-1]]
        free = self._correlated(noise.reshape(-1, numbers)[:count])
        others = self._rows[torch.arange(count, device=device) % len(self._rows)]
        return partial(self._conditioned, free, others)

    def _correlated(self, noise: np.ndarray) -> Tensor:
        factor: Tensor = torch.linalg.cholesky(self._correlation)
        return to_device(noise, factor) @ factor.T

    def _conditioned(self, free: Tensor, others: Tensor, rows: Tensor, present: Tensor) -> Tensor:
        given = (self._scores(rows[:, self._columns]) - self._mean) / self._scale
        is_given = present[:, self._columns] & ~given.isnan()
        # Matheron's rule: a free draw, moved by the regression on how far it misses what is given.
        both_given = is_given[:, None] & is_given[..., None]
        factor = torch.linalg.cholesky(torch.where(both_given, self._correlation, self._identity))
        miss = torch.where(is_given[:, None], given[:, None] - free, 0.0)
        moved = free + torch.cholesky_solve(miss.mT, factor).mT @ self._correlation
        numbers = self._numbers(self._mean + self._scale * moved)
        drawn = others[..., self._columns]
        has_no_score = drawn.isnan() if self._is_copula else finite_only(drawn).isnan()
        numbers = torch.where(has_no_score, drawn, numbers)
        return others.expand(len(rows), -1, -1).index_copy(2, self._columns, numbers)

    def _scores(self, numbers: Tensor) -> Tensor:
        if not self._is_copula:
            return finite_only(numbers)
        cells = numbers.T.contiguous()
        ranks = torch.searchsorted(self._ordered, cells)
        ranks += torch.searchsorted(self._ordered, cells, right=True)
        # Equal values share their middle rank, and one beyond the data counts as the outermost.
        shares = ranks.T.clamp(min=1).minimum(2 * self._present - 1).double() / (2 * self._present)
        scores: Tensor = torch.special.ndtri(shares).masked_fill(numbers.isnan(), torch.nan)
        return scores

    def _numbers(self, scores: Tensor) -> Tensor:
        if not self._is_copula:
            return torch.where(self._whole, scores.round().clamp(*self._range), scores)
        # Ties shrink the scores' spread, and the quantiles expect a standard normal.
        shares = torch.special.ndtr((scores - self._mean) / self._scale)
        ranks = (shares * self._present).long().minimum(self._present - 1)
        return self._ordered.T.gather(0, ranks.flatten(0, 1)).reshape(scores.shape)


def _correlation(centred: Tensor) -> Tensor:
    """Of each pair, over the rows that have both."""
    filled, is_missing = centred.nan_to_num(0.0), centred.isnan()
    squares = filled.square().T @ (~is_missing).double()
    pairwise = (filled.T @ filled / (squares.sqrt() * squares.T.sqrt())).nan_to_num(0.0)
    if not is_missing.any():
        return pairwise
    # Pairs from different rows can conflict. A variance is raised as far as it fell below 0.
    variances, axes = np.linalg.eigh(pairwise.cpu().numpy())
    mended = (axes * np.maximum(variances, -variances.min())) @ axes.T
    return to_device(mended / np.sqrt(np.outer(mended.diagonal(), mended.diagonal())), centred)
