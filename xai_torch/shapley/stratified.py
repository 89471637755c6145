"""A small weighted sample that stands for all of the data, by the usual means of a survey.

Rows that move the output, or that have a rare value, are drawn more often and weigh less. The rows
are sorted by the output and cut into strata, with two draws from each. The weights are then raked,
so that the sample has the data's own mean of the output and of each leading player's effect.
"""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.schema import Schema
from xai_torch.distributions.draws import stream, to_device
from xai_torch.shapley.backgrounds import Sample, student_factor, systematic_draws
from xai_torch.shapley.pilot import Array, Bins, Pilot, is_category, rarity, unit_of

# The share of the draws that go by rarity alone, for a value whose effect the pilot has missed.
_BY_RARITY = 0.55
# The share that go by the output's variance. If a row that holds much of it were missed, raking
# would blame others.
_BY_VARIANCE = 0.15
# Outputs closer than a standard deviation over this are tied, so that rounding does not order them.
_SCORE_STEPS = 64
_ROWS_A_CONTROL, _MOST_CONTROLS = 10, 48
_RAKING_STEPS, _RAKED, _MOST_RAKING = 12, 1e-13, 8.0
_MOST_LEVERAGE = 0.9
# What the controls leave of a skewed column lies in a few rows, which most samples miss. So error
# bars keep this share of the spread that the controls seem to explain.
_DOUBT = 0.08


def stratified_sample(pilot: Pilot, target: int, size: int, most_groups: int) -> Sample:
    """An even number of rows, at most `size`. A row may come several times."""
    random, table = stream(pilot.seed, "strata", target), pilot.table
    strata = max(1, size // 2)
    scores = _standardised(pilot.scores(target))
    chances = _chances(pilot, target, scores)
    order = np.lexsort((random.random(len(table)), np.round(scores * _SCORE_STEPS)))
    drawn = _two_a_stratum(order, chances, strata, random)
    weights = 1 / chances[drawn]

    controls = _controls(pilot, target, scores, drawn)
    # A sample may not reach the mean of a control that few rows have. The leading ones then do.
    while (raked := _raked(weights / weights.sum(), controls)) is None:
        controls = controls[:, : controls.shape[1] // 2]
    groups = _groups(raked, controls, min(strata, most_groups))
    return Sample(
        table[to_device(drawn, table)], drawn, to_device(raked, table), to_device(groups, table)
    )


def sample_of_levels(
    schema: Schema, table: Tensor, size: int, random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """An even number of rows that hold the rare levels and missing values, and their weights."""
    bins = []
    for feature, column in zip(schema.features, table.cpu().numpy().T, strict=True):
        if is_category(feature):
            bins.append(Bins.of(column, is_category=True))
        elif np.isnan(column).any():
            bins.append(Bins.of(1.0 * np.isnan(column), is_category=True))
    chances = (1 + rarity(bins, len(table))) / (2 * len(table))
    # The two rows of a stratum weigh nearly the same, as the two halves of a mirrored draw must.
    drawn = _two_a_stratum(
        np.lexsort((random.random(len(table)), chances)), chances, size // 2, random
    )
    return table[to_device(drawn, table)], to_device(1 / chances[drawn], table)


def _two_a_stratum(
    order: NDArray[np.int64], chances: Array, strata: int, random: np.random.Generator
) -> NDArray[np.int64]:
    """Two independent draws from each stratum. Strata follow the `order`, with equal chances."""
    places = (np.arange(2 * strata) // 2 + random.random(2 * strata)) / strata
    return systematic_draws(order, chances, places)


def _standardised(values: Array) -> Array:
    centred: Array = (values - values[0]) / unit_of(values)
    centred -= centred.mean()
    return centred / (centred.std() or 1.0)


def _chances(pilot: Pilot, target: int, scores: Array) -> Array:
    """`[rows]` of each draw. Neyman's allocation: by how far a row's values lie from the mean's."""
    squares = pilot.by_row(pilot.squares, target)
    variance = np.square(scores) + squares / (squares.mean() or 1.0)
    distance = np.sqrt(1 + variance)
    chances: Array = (1 - _BY_RARITY - _BY_VARIANCE) * distance / distance.sum()
    by_variance = _BY_VARIANCE * variance / (variance.sum() or 1.0)
    chances += _BY_RARITY * pilot.rarity / len(scores) + by_variance
    return chances / float(chances.sum())


def _controls(pilot: Pilot, target: int, scores: Array, drawn: NDArray[np.int64]) -> Array:
    """`[drawn, controls]` standardised numbers with a mean of 0 in the data, the largest first."""
    effects = [table[:, target] for table in pilot.effects]
    sizes = np.array(
        [bins.shares @ np.square(effect) for bins, effect in zip(pilot.bins, effects, strict=True)]
    )
    most = min(len(drawn) // _ROWS_A_CONTROL, _MOST_CONTROLS)
    leading = np.argsort(-sizes, kind="stable")[:most]
    columns = [
        _standardised(pilot.bins[j].interpolated(effects[j]))[drawn]
        for j in leading
        if sizes[j] > 0
    ]
    return np.column_stack([scores[drawn], *columns])


def _raked(weights: Array, controls: Array) -> Array | None:
    """The nearest positive weights that give each control a mean of 0; None if they are far off."""
    raked = weights
    for _ in range(_RAKING_STEPS):
        means = raked @ controls
        if np.abs(means).max(initial=0) < _RAKED:
            return raked if np.abs(np.log(raked / weights)).max() < np.log(_MOST_RAKING) else None
        centred = controls - means
        step = (
            centred @ np.linalg.lstsq(centred.T @ (raked[:, None] * centred), means, rcond=1e-10)[0]
        )
        raked = raked * np.exp(-step.clip(-1, 1))
        raked /= raked.sum()
    return None


def _groups(weights: Array, controls: Array, count: int) -> Array:
    """`Sample.groups`: the difference within each stratum, of what the controls do not explain."""
    size = len(weights)
    basis = np.column_stack([np.ones(size), controls])
    solver = (
        np.linalg.pinv(basis.T @ (weights[:, None] * basis), rcond=1e-10)
        @ (weights[:, None] * basis).T
    )
    # A fit shrinks each residual by its leverage.
    leverage = (basis * solver.T).sum(1).clip(max=_MOST_LEVERAGE)
    signs = np.where(np.arange(size) % 2, -1.0, 1.0) * student_factor(count) / np.sqrt(1 - leverage)
    differences = signs[:, None] * (np.arange(size)[:, None] // 2 % count == np.arange(count))
    groups: Array = differences - (1 - _DOUBT) * basis @ (solver @ differences)
    return groups
