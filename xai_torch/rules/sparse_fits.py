"""Columns that are nearly a weighted sum of a few others, by stepwise trimmed least squares."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xai_torch.rules.tie import MAX_EXCEPTIONS, Flags, Floats, Indices

_MAX_TARGETS, _MAX_CANDIDATES, _MAX_PARTS = 100, 40, 16
_MAX_ROWS, _MIN_ROWS = 2000, 10
# Normal equations cannot tell less noise than this from none.
_EXACT = 1e-7
# It keeps columns that are copies of each other from making a system singular.
_RIDGE = 1e-13
# Without any one of its parts, a fit must have this many times the noise.
_MIN_GAIN = 1.5
# The share of the remaining variance that a further part must explain.
_MIN_SHARE = 0.04


class SparseFit(NamedTuple):
    """`noise` is the spread of the errors over that of the target, on the `rows` that fit."""

    target: int
    parts: list[int]
    weights: Floats
    noise: float
    rows: Indices


def sparse_fits(
    cells: Floats, owners: Indices, most_noise: float, targets: int | None = None
) -> Iterator[SparseFit]:
    """Fit each column, or the first `targets`, from others.

    Args:
        cells: `[rows, columns]`, with NaN for a missing value.
        owners: `[columns, any]` the features behind each column. A fit has each feature once.
        most_noise: Fits with more are left out.
    """
    standard, scales = _standardised(cells)
    for target, candidates in _screen(standard, targets or cells.shape[1]):
        chosen = np.append(target, candidates[~np.isin(owners[candidates], owners[target]).any(1)])
        fit = _stepwise(standard[:_MAX_ROWS, chosen], owners[chosen], most_noise)
        if fit is not None:
            parts = chosen[fit.parts]
            order = np.argsort(parts)
            weights = fit.weights * scales[target] / scales[parts]
            yield SparseFit(target, parts[order].tolist(), weights[order], fit.noise, fit.rows)


def _standardised(cells: Floats) -> tuple[Floats, Floats]:
    """Values far outside the others, such as 999999, become missing: one would decide a fit."""
    ordered, counts = np.sort(cells, axis=0), (~np.isnan(cells)).sum(0)
    edge = (counts * MAX_EXCEPTIONS).astype(int)
    columns = np.arange(cells.shape[1])
    low, high = ordered[edge, columns], ordered[counts - 1 - edge, columns]
    reach = np.where(high > low, high - low, np.inf)
    is_kept = (cells >= low - reach) & (cells <= high + reach)
    counts = np.maximum(is_kept.sum(0), 1)
    centred = np.where(is_kept, cells - np.where(is_kept, cells, 0).sum(0) / counts, 0)
    scales = np.sqrt((centred**2).sum(0) / counts)
    return np.where(is_kept & (high > low), centred / scales, np.nan), scales


def _screen(standard: Floats, targets: int) -> Iterator[tuple[int, Indices]]:
    """The columns that the others predict best, each with those that help most."""
    count, width = standard.shape
    if width <= _MAX_CANDIDATES:
        yield from ((target, np.arange(width)) for target in range(targets))
        return
    filled = np.nan_to_num(standard).astype(np.float32)
    correlations = (filled.T @ filled).astype(np.float64) / count
    # With few rows any column is a sum of the others, and a large ridge leaves plain correlation.
    ridge = 1e-3 if count > 1.5 * width else 1.0
    precision = np.linalg.inv(correlations + ridge * np.eye(width))
    roots = np.sqrt(precision.diagonal())
    partial = abs(precision / roots / roots[:, None])
    np.fill_diagonal(partial, 0)
    merits = np.sort(partial[:targets], axis=1)[:, -1]
    for target in np.argsort(-merits, kind="stable")[:_MAX_TARGETS].tolist():
        links = np.maximum(partial[target], abs(correlations[target]) / 2)
        yield target, np.argsort(-links, kind="stable")[:_MAX_CANDIDATES]


def _stepwise(cells: Floats, owners: Indices, most_noise: float) -> SparseFit | None:
    """Fit the first column: add parts while they help, then drop those that are not needed."""
    is_known = ~np.isnan(cells)
    fit = _trimmed_fit(cells, is_known, [], np.arange(len(cells)))
    while fit is not None and fit.noise > _EXACT and len(fit.parts) < _MAX_PARTS:
        gains = _gains(cells[fit.rows], is_known[fit.rows], fit.parts)
        gains[np.isin(owners, owners[[0, *fit.parts]]).any(1)] = 0
        best = int(gains.argmax())
        if gains[best] < _MIN_SHARE:
            break
        wider = _trimmed_fit(cells, is_known, [*fit.parts, best], fit.rows)
        if wider is None:
            break
        fit = wider
    if fit is None or fit.noise > most_noise:
        return None

    while len(fit.parts) > 1:
        design = cells[fit.rows][:, fit.parts]
        covariance = np.cov(design.T, bias=True) + _RIDGE * np.eye(len(fit.parts))
        losses = fit.weights**2 / np.linalg.inv(covariance).diagonal() / cells[fit.rows, 0].var()
        if losses.min() > (_MIN_GAIN**2 - 1) * max(fit.noise, _EXACT) ** 2:
            break
        fewer = np.delete(fit.parts, losses.argmin()).tolist()
        fit = _trimmed_fit(cells, is_known, fewer, fit.rows)
        if fit is None or fit.noise > most_noise:
            return None
    return fit


def _trimmed_fit(
    cells: Floats, is_known: Flags, parts: list[int], trusted: Indices
) -> SparseFit | None:
    """Least squares without the rows that fit worst, starting from the `trusted` ones."""
    rows = np.flatnonzero(is_known[:, [0, *parts]].all(1))
    if len(rows) < _MIN_ROWS + 2 * len(parts):
        return None
    target = cells[rows, 0]
    design = np.column_stack([cells[:, parts][rows], np.ones(len(rows))])
    count = len(rows) - int(2 * MAX_EXCEPTIONS * len(rows))
    kept = np.flatnonzero(np.isin(rows, trusted))
    for _ in range(3):
        gram = design[kept].T @ design[kept] + _RIDGE * len(rows) * np.eye(len(parts) + 1)
        weights = np.linalg.solve(gram, design[kept].T @ target[kept])
        errors = target - design @ weights
        if not parts:
            break
        kept = np.argpartition(abs(errors), count - 1)[:count]
    spread = target[kept].std()
    if spread < _EXACT:
        return None
    return SparseFit(0, parts, weights[:-1], float(errors[kept].std() / spread), rows[kept])


def _gains(cells: Floats, is_known: Flags, parts: list[int]) -> Floats:
    """The share of the remaining variance that each column explains, on the rows that have it."""
    base = np.column_stack([np.ones(len(cells)), cells[:, [*parts, 0]]])
    gains, weights = _partial_fits(base, np.where(is_known, cells, 0), is_known)
    if not parts:
        return gains
    # What is new in a column that is close to the parts would be lost among its few errors.
    novelties = np.where(is_known, abs(cells - base[:, :-1] @ weights.T), 0)
    is_usual = is_known & (novelties**2 <= 16 * (novelties**2).sum(0) / is_known.sum(0))
    return np.maximum(gains, _partial_fits(base, np.where(is_usual, cells, 0), is_usual)[0])


def _partial_fits(base: Floats, filled: Floats, is_known: Flags) -> tuple[Floats, Floats]:
    """Each column's squared partial correlation with the last of `base`, given the others.

    Returns:
        Those `[columns]`, and the weights `[columns, others]` that predict each column.
    """
    size = base.shape[1]
    grams = np.tile(base.T @ base, (filled.shape[1], 1, 1))
    for j in np.flatnonzero(~is_known.all(0)):
        lacking = base[~is_known[:, j]]
        grams[j] -= lacking.T @ lacking
    crosses = filled.T @ base
    sides = np.stack([grams[:, :-1, -1], crosses[:, :-1]], -1)
    solved = np.linalg.solve(grams[:, :-1, :-1] + _RIDGE * len(base) * np.eye(size - 1), sides)
    explained = sides.transpose(0, 2, 1) @ solved
    left = grams[:, -1, -1] - explained[:, 0, 0]
    novel = (filled**2).sum(0) - explained[:, 1, 1]
    shared = crosses[:, -1] - explained[:, 0, 1]
    counts = is_known.sum(0)
    is_usable = (novel > 1e-11 * counts) & (left > 0) & (counts >= _MIN_ROWS + 2 * size)
    # Less what a column gains by luck, which is more if few rows have it.
    gains = shared**2 / (left * novel) - 4 / np.maximum(counts, 1)
    return np.where(is_usable, gains, 0), np.asarray(solved[:, :, 1], float)
