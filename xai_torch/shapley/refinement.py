"""What each row's own game adds to the shared regression, with no further call of the model.

Complementary pairs cancel all interactions of an even order, so the largest error comes from those
of three players (Fumagalli et al., OddSHAP, arXiv 2602.01399). In trees a few of them are strong.
They are found greedily, fitted, and taken out; their own Shapley values are known.

Among many players most values are small, yet each has the same noise. So they are then shrunk under
a prior that is fitted to the row (empirical Bayes).
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xai_torch import devices
from xai_torch.blocks import block_size, blocks_of, joined_each
from xai_torch.devices import to_device
from xai_torch.shapley.regression import EMPTY, FULL, PairedRegression

# With fewer players the covariance holds all triples, and a prior has too few values to learn from.
LEAST_PLAYERS = 20
# A triple is one of the likeliest pairs among the leading players, and any third of those.
_LEADERS, _PAIRS = 96, 192
_ROUNDS, _TRIPLES_A_ROUND = 3, 24
# Triples are sought only where the fit has this many pairs to spare for each.
_SPARE_PAIRS_A_TRIPLE = 4
# A triple of usual players counts from this squared z-score on. Likelier ones need less.
_THRESHOLD, _LEAST_THRESHOLD = 8.0, 1.0
# A player with no value of its own may still interact.
_LEAST_IMPORTANCE = 0.3
# By how much the first round's mean squared z-score must pass that of chance, and to be sure.
_LEAST_LEAD, _SURE_LEAD = 2.0, 4.0
# Stein's count of the degrees of freedom misses the search among many triples, which adds as many.
_SEARCH_FACTOR = 2
_MOST_LEVERAGE = 0.5
_SIZE_POWERS = 4
# The prior's variances, in powers of 4 times the noise.
_LEAST_POWER, _MOST_POWER = -2, 12
_EM_STEPS, _LEAST_COUNT = 16, 0.3
_TINY = torch.finfo(torch.float64).tiny


class _Candidates(NamedTuple):
    """For each of `n` rows, the triples that may be chosen: each pair with each leader.

    Attributes:
        leaders: `[n, leaders]` players.
        members: `[n, pairs, 2]` places among them.
        signs, pair_signs: `[n, leaders, m]` ±1 in each coalition, and `[n, pairs, m]` products.
        thresholds: `[n, pairs * leaders]`, infinite for what is no triple or is listed twice.
    """

    leaders: Tensor
    members: Tensor
    signs: Tensor
    pair_signs: Tensor
    thresholds: Tensor


class Refinement:
    """Shapley values that are no longer linear in `v`. Rows do not affect each other.

    Args:
        seeks_triples: If not, the values are only shrunk.
    """

    def __init__(self, fit: PairedRegression, seeks_triples: bool) -> None:
        m, p = fit.masks.shape
        self._fit, self._spare = fit, m - p
        has_room = self._spare >= _SPARE_PAIRS_A_TRIPLE * _ROUNDS * _TRIPLES_A_ROUND
        self._seeks_triples = seeks_triples and has_room
        if not self._seeks_triples:
            return
        self._signs = (2 * fit.masks.double() - 1).T.contiguous()
        self._means = self._signs.mean(0)
        powers = 2 * torch.arange(_SIZE_POWERS, device=fit.masks.device)
        self._size_curves = torch.linalg.qr(self._means[:, None] ** powers).Q
        leaders = min(p, _LEADERS)
        self._all_pairs = to_device(np.column_stack(np.triu_indices(leaders, 1)), fit.masks)
        # All triples are alike under the design, so a few tell how much of one the fit leaves.
        signs = self._signs[:leaders]
        some = signs[:-2] * signs[1:-1] * signs[2:] - self._means
        self._information = (fit.residuals(some) * some).sum(1).mean()

    def __call__(self, v: Tensor) -> tuple[Tensor, Tensor]:
        """`[rows, p]` the values and their sampling variance, from `[rows, 2 + 2 m]`."""
        # In a unit of the row's own, no square overflows.
        unit = v.abs().amax(1, keepdim=True).clamp(min=_TINY)
        v = v / unit
        values = v @ self._fit.weights
        residuals = self._fit.residuals(self._fit.remainder(v))
        if self._seeks_triples:
            blocks = blocks_of(len(v), block_size(4 * _PAIRS * len(self._means)))
            parts = (self._with_triples(v[at], values[at], residuals[at]) for at in blocks)
            values, residuals = joined_each(parts, len(v))
        values, variance = shrunk(values, self._fit.variance_of(residuals))
        gap = v[:, FULL, None] - v[:, EMPTY, None] - values.sum(1, keepdim=True)
        shares = variance + _TINY
        values = values + gap * (shares / shares.sum(1, keepdim=True))
        return values * unit, variance * unit.square()

    def _with_triples(self, v: Tensor, values: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """The values and residuals after the triples, for rows that show some."""
        candidates = self._candidates(v, values)
        scores, noise = self._scores(candidates, residuals, candidates.thresholds)
        best = scores.topk(_TRIPLES_A_ROUND).values.mean(1, keepdim=True)
        # Where interactions are dense, the best of many triples are so by chance.
        count = candidates.thresholds.isfinite().sum(1, keepdim=True).double()
        lead = best - 2 * (1 + count / _TRIPLES_A_ROUND).log()
        trust = ((lead - _LEAST_LEAD) / (_SURE_LEAD - _LEAST_LEAD)).clamp(0, 1)
        if not devices.is_host(v.device):
            changes, residuals = self._fitted(candidates, residuals, scores, noise, trust)
            return values + changes, residuals
        rows = trust[:, 0].nonzero()[:, 0]
        if not len(rows):
            return values, residuals
        if len(rows) < len(v):
            candidates = _Candidates(*(part[rows] for part in candidates))
        changes, left = self._fitted(
            candidates, residuals[rows], scores[rows], noise[rows], trust[rows]
        )
        return values.index_add(0, rows, changes), residuals.index_copy(0, rows, left)

    def _candidates(self, v: Tensor, values: Tensor) -> _Candidates:
        """Pairs are likely by their players' values, and by the game's even part."""
        m = len(self._means)
        importance = _relative(values.square()) + _LEAST_IMPORTANCE
        importance, leaders = importance.topk(min(values.shape[1], _LEADERS))
        signs = _lines(self._signs[None], leaders)

        even = v[:, 2 : 2 + m] + v[:, 2 + m :]
        even = even - even @ self._size_curves @ self._size_curves.T
        centred = signs - self._means
        # Small coalitions say most about a pair, for their noise.
        weighted = even / (1 - self._means.square()) ** 1.5
        is_same = torch.eye(leaders.shape[1], dtype=torch.bool, device=v.device)
        strengths = ((centred * weighted[:, None]) @ centred.mT).square().masked_fill(is_same, 0.0)
        odds = importance[:, None] * importance[..., None] * (1 + _relative(strengths))
        # Rounding must not tell a pair from its mirror image.
        log_odds = _relative(odds + odds.mT).log().masked_fill(is_same, torch.inf)

        first, second = self._all_pairs.T
        of_pair, chosen = log_odds[:, first, second].topk(min(_PAIRS, len(first)))
        members = self._all_pairs[chosen]
        with_first, with_second = (_lines(log_odds, member) for member in members.unbind(2))
        of_pair = of_pair[..., None]
        thresholds = (_THRESHOLD - (of_pair + with_first + with_second) / 2).clamp(_LEAST_THRESHOLD)
        # A triple is listed under its likeliest pair.
        is_listed = of_pair > with_first.maximum(with_second)
        thresholds = torch.where(is_listed, thresholds, torch.inf).flatten(1)
        pair_signs = _lines(signs, members[..., 0]).mul_(_lines(signs, members[..., 1]))
        return _Candidates(leaders, members, signs, pair_signs, thresholds)

    def _scores(
        self, candidates: _Candidates, residuals: Tensor, thresholds: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each open triple's squared z-score on the residuals, and `[n, 1]` its unit."""
        products = candidates.pair_signs @ (candidates.signs * residuals[:, None]).mT
        is_open = thresholds.isfinite()
        squares = (products.flatten(1) - (residuals @ self._means)[:, None]).square() * is_open
        # Nearly all triples are noise.
        noise = squares.sum(1, keepdim=True) / is_open.sum(1, keepdim=True).clamp(min=1) + _TINY
        return squares / noise, noise

    def _fitted(
        self, candidates: _Candidates, start: Tensor, scores: Tensor, noise: Tensor, trust: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The change of the values, and the residuals as a fit without each pair would leave them.

        Each round adds the best triples, and refits all by ridge regression. A triple's prior
        variance is its score's excess over its threshold, so it enters gradually.
        """
        n, leaders = candidates.leaders.shape
        most, m = _ROUNDS * _TRIPLES_A_ROUND, len(self._means)
        terms, leftovers = start.new_empty(2, n, most, m)
        chosen = candidates.leaders.new_empty(n, 0)
        slopes, residuals, thresholds = start.new_zeros(n, 0), start, candidates.thresholds
        for count in range(_TRIPLES_A_ROUND, most + 1, _TRIPLES_A_ROUND):
            if count > _TRIPLES_A_ROUND:
                scores, noise = self._scores(candidates, residuals, thresholds)
            new = (scores / thresholds).topk(_TRIPLES_A_ROUND).indices
            chosen, thresholds = torch.cat([chosen, new], 1), thresholds.scatter(1, new, torch.inf)
            term = _lines(candidates.pair_signs, new // leaders)
            term = term.mul_(_lines(candidates.signs, new % leaders)).sub_(self._means)
            terms[:, count - _TRIPLES_A_ROUND : count] = term
            leftovers[:, count - _TRIPLES_A_ROUND : count] = self._fit.residuals(term)
            held, left = terms[:, :count], leftovers[:, :count]

            gram = held @ left.mT
            information = gram.diagonal(dim1=1, dim2=2).clamp(min=self._information / m)
            slopes = torch.nn.functional.pad(slopes, (0, _TRIPLES_A_ROUND))
            # Each triple's score if it alone were put back into the residuals.
            alone = slopes * information + (held @ residuals[..., None])[..., 0]
            alone = alone.square() / noise * (self._information / information)
            passed = candidates.thresholds.gather(1, chosen) / (alone + _TINY)
            excess = trust * alone * (1 - passed).clamp(min=0)
            variances = excess / (2 * information)
            system = variances[..., None] * gram + torch.eye(count, device=gram.device)
            right = variances * (held @ start[..., None])[..., 0]
            slopes = torch.linalg.solve_ex(system, right).result
            residuals = start - (slopes[:, None] @ left)[:, 0]

        # A term's Shapley values are 2/3 for each of its players, less equal shares of 2.
        changes = -(slopes[:, None] @ terms)[:, 0] @ self._fit.solver
        changes = changes - 2 * slopes.sum(1, keepdim=True) / changes.shape[1]
        places = torch.cat([_lines(candidates.members, chosen // leaders), chosen[..., None]], 2)
        players = candidates.leaders.gather(1, places.flatten(1) % leaders)
        changes = changes.scatter_add(1, players, 2 / 3 * slopes.repeat_interleave(3, 1))
        # Chosen on these same pairs, a triple takes more than one degree of freedom: by Stein's
        # lemma, the derivative of its thresholded slope.
        freedom = (excess / (1 + excess) * (1 + passed.clamp(max=1))).sum(1, keepdim=True)
        # Most is taken from the few pairs on which the values of the triples' own players rest.
        covariance = torch.linalg.solve_ex(system, variances.diag_embed()).result
        leverage = ((covariance @ leftovers) * leftovers).sum(1).clamp(min=0) / self._fit.precision
        leverage = (_relative(leverage) * freedom / self._spare).clamp(max=_MOST_LEVERAGE)
        return changes, residuals * (1 + _SEARCH_FACTOR * leverage / (1 - leverage))


def shrunk(values: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Posterior means `[rows, p]` under a mixture of normals around 0, fitted to each row by EM.

    The prior may be wrong about a player, so no variance becomes smaller, and no standard error is
    less than what was taken from its value.
    """
    noise = variance.mean(1, keepdim=True)
    signal = 4.0 ** torch.arange(_LEAST_POWER, _MOST_POWER + 1, device=values.device).double()
    squares = (values.square() / (noise + _TINY)).clamp(max=1 / _TINY)
    likelihood = (-(squares[..., None] / (1 + signal) + (1 + signal).log()) / 2).softmax(2)
    counts = torch.ones_like(likelihood[:, :1])
    for _ in range(_EM_STEPS):
        chances = likelihood * counts
        chances = chances / chances.sum(2, keepdim=True)
        counts = chances.sum(1, keepdim=True) + _LEAST_COUNT
    # A value from the widest normal is left as it is.
    removed = torch.where(signal < signal[-1], 1 / (1 + signal), 0.0)
    share = chances @ removed
    doubt = values.square() * (chances * (removed - share[..., None]).square()).sum(2)
    variance = variance.maximum((1 - share) * noise + doubt).maximum((values * share).square())
    return values * (1 - share), variance


def _lines(tables: Tensor, index: Tensor) -> Tensor:
    """`[n, k, width]` the lines `[n, k]` of each of `[n or 1, lines, width]`."""
    starts = tables.shape[1] * torch.arange(len(tables), device=index.device)
    lines = tables.flatten(0, 1).index_select(0, (index + starts[:, None]).flatten())
    return lines.view(*index.shape, tables.shape[2])


def _relative(values: Tensor) -> Tensor:
    """With a mean of 1 in each row, unless all are 0."""
    return values / (values.mean(tuple(range(1, values.ndim)), keepdim=True) + _TINY)
