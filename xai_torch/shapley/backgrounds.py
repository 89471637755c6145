"""The rows that stand in for absent players, their weights, and the error of a mean over them.

A stratified sample is small but stands for all of the data, by the usual means of a survey.
Rows that move the output, or that have a rare value, are drawn more often and weigh less. The rows
are sorted by the output and cut into strata, with two draws from each. The weights are then raked,
so that the sample has the data's own mean of the output and of each leading player's effect.

A pilot first traces how the model varies over the data, which tells what the sample must hold.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.data.schema import Schema
from xai_torch.devices import to_device
from xai_torch.distributions.draws import sample_positions, stream
from xai_torch.models.probes import spread_rows

GROUPS = 32
Array = NDArray[np.float64]
_CURVES, _WIDE, _RARITY_WEIGHT = 32, 100, 3
_MOST_SCORED_ROWS = 2**17
_BODY_BINS = 8
# Each bin of a tail holds this many times fewer rows than the one before it, down to a single row.
_TAIL_RATIO = 3
_MOST_NUMBERS, _MOST_LEVELS = 32, 256
# A larger player, such as a region of an image, has no few bins that would describe it.
_MOST_FEATURES = 64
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


@dataclass(frozen=True)
class Sample:
    """A background table, or a weighted sample of one.

    Attributes:
        rows: `[size, d]`.
        positions: `[size]` in the table.
        weights: `[size]`, which sum to 1.
        groups: `[size, groups]` turns a mean's terms, less their share of it, into deviations whose
            squares sum to its variance. There are no groups if the rows are the whole table.
        share: Of the table, if the rows were drawn without replacement, and else 0.
    """

    rows: Tensor
    positions: NDArray[np.int64]
    weights: Tensor
    groups: Tensor
    share: float = 0.0

    @classmethod
    def simple(
        cls, table: Tensor, size: int, random: np.random.Generator, most_groups: int = GROUPS
    ) -> "Sample":
        """A simple random sample, or the whole table if that has no more rows."""
        positions = sample_positions(len(table), size, random)
        rows = table if size >= len(table) else table[to_device(positions, table)]
        weights = rows.new_full((len(rows),), 1 / len(rows))
        groups = grouping(len(rows), len(table), rows, most_groups)
        return cls(rows, positions, weights, groups, len(rows) / len(table))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def mean_and_deviations(self) -> Tensor:
        """`[size, 1 + groups]` the weights of the mean, and then those of its deviations."""
        deviations = self.weights[:, None] * (self.groups - self.weights @ self.groups)
        return torch.cat([self.weights[:, None], deviations], 1)

    def mean(self, values: Tensor) -> Tensor:
        """`[..., 1 + groups]` the mean of `[..., size]`, and then its deviations."""
        # Measured from one of the values, a constant's mean has no rounding error.
        origin = values[..., :1]
        means = (values - origin) @ self.mean_and_deviations
        return torch.cat([origin + means[..., :1], means[..., 1:]], -1)


def grouping(
    size: int, population: float, like: Tensor, most: int = GROUPS, together: int = 1
) -> Tensor:
    """`Sample.groups` of a simple random sample, in which runs of `together` draws are linked."""
    groups = min(size // together, most) if together < size < population else 0
    flags = np.arange(size)[:, None] // together % max(groups, 1) == np.arange(groups)
    factor = 1.0
    if groups:
        unbiased = groups / (groups - 1) * (1 - size / population)
        factor = student_factor(groups - 1) * unbiased**0.5
    return to_device(flags * factor, like)


def weighted_mean(scores: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """`[units, 1 + groups]` from `[units, draws]`."""
    weights = weights / weights.sum(1, keepdim=True)
    # Measured from one of the scores, a constant model's mean has no rounding error.
    origin = scores.gather(1, weights.argmax(1, keepdim=True))
    mean = origin + (weights * (scores - origin)).sum(1, keepdim=True)
    return torch.cat([mean, (weights * (scores - mean)) @ groups], 1)


def student_factor(freedom: int) -> float:
    """Widens an error from few samples. Two plain standard errors from five cover only 88%."""
    return float(stdtrit(freedom, ndtr(2)) / 2)


def systematic_draws(
    order: NDArray[np.int64], chances: NDArray[np.float64], places: NDArray[np.float64]
) -> NDArray[np.int64]:
    """The rows at these `places` in [0, 1), when each takes up its chance, laid out in `order`."""
    found = np.searchsorted(chances[order].cumsum(), places)
    return np.asarray(order[found.clip(max=len(order) - 1)])


def unit_of(values: Array) -> float:
    """A power of two near the largest size. Dividing by it is exact, and keeps squares finite."""
    return float(np.ldexp(1.0, np.frexp(np.abs(values).max())[1] - 1))


class Pilot:
    """Each player's bins, with individual conditional expectation (ICE) curves over them.

    A curve is the output as one player of a row goes through its bins, less its mean over the data.

    Args:
        used: `[p]` whether each player can change a coalition's value.

    Attributes:
        players: Those that have curves.
        bins: Of each of them.
        effects: For each of them, `[bins, targets]` the mean of the curves: the partial dependence,
            in a unit of its own.
        squares: Likewise the mean of their squares, which also shows a player that only interacts.
    """

    def __init__(self, game: Game, table: Tensor, used: NDArray[np.bool_], seed: int) -> None:
        self._game, self.table, self.seed = game, table, seed
        members = game.players.features
        self.players = [
            player
            for player in np.flatnonzero(used).tolist()
            if len(members[player]) <= _MOST_FEATURES
        ]
        cells, features = table.cpu().numpy(), game.box.schema.features
        self.bins = [
            Bins.joint([Bins.of(cells[:, j], features[j].is_discrete) for j in members[player]])
            for player in self.players
        ]
        self.effects: list[Array] = []
        self.squares: list[Array] = []
        # For each player, its curves' rows and `[curves, targets]` their interactions' variance.
        self._interactions: list[tuple[NDArray[np.int64], Array]] = []
        with game.job() as job:
            self._trace(job)

    @property
    def has_outputs(self) -> bool:
        """Whether `scores` are the model's own."""
        return len(self.table) <= _MOST_SCORED_ROWS

    def scores(self, target: int) -> Array:
        """`[rows]` the explained output. In a very large table the sum of the effects stands in."""
        if not self.has_outputs:
            return self.by_row(self.effects, target)
        raw, _ = self._game.table_outputs(self.table)
        return self._game.target.columns(raw)[:, target].cpu().numpy()

    def by_row(self, tables: list[Array], target: int) -> Array:
        """`[rows]` the sum over the players of `effects` or `squares`, at each row's bins."""
        total = np.zeros(len(self.table))
        for bins, table in zip(self.bins, tables, strict=True):
            total += table[bins.of_row, target]
        return total

    def missed_variance(self, sample: Sample) -> Tensor:
        """`[targets, p]` the variance of a random sample's values that its spread cannot show.

        A sample that lacks a tail or a rare level spreads too little. The curves tell by how much.
        """
        missed = np.zeros((self._targets, len(self._game.players)))
        # The share of its spread that the sample's own error bar states, with Student's factor.
        stated = float(sample.groups.square().sum()) / len(sample) / (1 - sample.share)
        for player, bins, effects, squares in zip(
            self.players, self.bins, self.effects, self.squares, strict=True
        ):
            drawn = bins.of_row[sample.positions]
            seen = stated * (squares[drawn].mean(0) - np.square(effects[drawn].mean(0)))
            missed[:, player] = (bins.shares @ squares - seen).clip(min=0)
        # Twice, as the explained row may be one for which the interaction is stronger than usual.
        missed[:, self.players] += 2 * self._missed_interactions(sample)
        variance = missed * self._unit * self._unit * (1 - sample.share) / len(sample)
        return to_device(variance, self.table)

    @cached_property
    def rarity(self) -> Array:
        return rarity(self.bins, len(self.table))

    def _missed_interactions(self, sample: Sample) -> Array:
        """`[targets, players]` the variance of interactions with a level that the sample lacks."""
        missed = np.zeros((self._targets, len(self.players)))
        has_absent_level = np.zeros(len(self.table), bool)
        for j, bins in enumerate(self.bins):
            if bins.numbers is None:
                counts = np.bincount(bins.of_row[sample.positions], minlength=len(bins.shares))
                is_absent = counts == 0
                has_absent_level |= is_absent[bins.of_row]
                spread = (self.squares[j] - np.square(self.effects[j])).clip(min=0)
                missed[:, j] = (bins.shares * is_absent) @ spread
        # The level's partner misses as much.
        for j, (starts, variances) in enumerate(self._interactions):
            missed[:, j] += has_absent_level[starts] @ variances
        return missed

    def _trace(self, game: Game) -> None:
        some = game.target.columns(game.evaluate(spread_rows(self.table, _CURVES)))
        self._unit, self._targets = unit_of(some.cpu().numpy()), some.shape[1]
        # A player may matter only beside another's rare value, so curves favour rare rows.
        chances = (1 + _RARITY_WEIGHT * self.rarity) / ((1 + _RARITY_WEIGHT) * len(self.table))
        order = np.argsort(chances, kind="stable")
        count = _CURVES if len(self.players) <= _WIDE else _CURVES // 2
        offsets = [stream(self.seed, "curves", player).random(count) for player in self.players]
        places = (np.arange(count) + np.reshape(offsets, (-1, count))) / count
        all_starts = systematic_draws(order, chances, places)
        for player, bins, starts in zip(self.players, self.bins, all_starts, strict=True):
            curves = self._curves(game, starts, player, bins).cpu().numpy() / self._unit
            weights = 1 / chances[starts] / (1 / chances[starts]).sum()
            effect = np.average(curves, 0, weights)
            self.effects.append(effect)
            self.squares.append(np.average(np.square(curves), 0, weights))
            variances = weights[:, None] * (bins.shares @ np.square(curves - effect))
            self._interactions.append((starts, variances))

    def _curves(self, game: Game, starts: NDArray[np.int64], player: int, bins: "Bins") -> Tensor:
        """`[starts, bins, targets]`. Where a rule forbids a bin, it has the row's own output."""
        rows = self.table[to_device(starts, self.table)]
        examples = self.table[to_device(bins.examples, rows)]
        others = torch.arange(len(game.players), device=rows.device) != player

        def step(units: Tensor) -> Tensor:
            moved = game.masked(rows[units], others.expand(len(units), -1), examples)
            possible = game.possible(moved)
            if possible is not None:
                masks = others | ~possible[..., None]
                moved = game.masked(rows[units], masks, examples)
            return game.target.columns(game.evaluate(moved))

        scores = game.map(step, len(rows), len(examples))
        # Measured from the first bin, the curve of an ignored player is exactly 0.
        scores = scores - scores[:, :1]
        return scores - (to_device(bins.shares, rows)[:, None] * scores).sum(1, keepdim=True)


@dataclass(frozen=True)
class Bins:
    """A player's values in a few bins, so that a rare level, a missing value or a tail has its own.

    Attributes:
        of_row: `[rows]` each row's bin.
        shares: `[bins]` of the rows.
        examples: `[bins]` the position of a typical row of each.
        numbers: `[rows]` the column itself, if a bin holds several of its numbers.
    """

    of_row: NDArray[np.uint16]
    shares: Array
    examples: NDArray[np.int64]
    numbers: Array | None = None

    @classmethod
    def of(cls, column: Array, is_category: bool) -> "Bins":
        distinct, places, counts = np.unique(column, return_inverse=True, return_counts=True)
        # Any row with the value will do, and asking `unique` for the first takes a slower sort.
        examples = np.empty(len(distinct), np.int64)
        examples[places] = np.arange(len(column))
        if len(distinct) <= (_MOST_LEVELS if is_category else _MOST_NUMBERS):
            return cls(places.astype(np.uint16), counts / len(column), examples)
        labels = _by_frequency(counts) if is_category else _by_rank(distinct, counts)
        labels[np.isnan(distinct)] = -1
        bin_of = np.unique(labels, return_inverse=True)[1]
        sizes = np.bincount(bin_of, counts)
        means = np.bincount(bin_of, counts * np.nan_to_num(distinct)) / sizes
        nearest_first = np.lexsort((np.abs(distinct - means[bin_of]), bin_of))
        typical = nearest_first[np.searchsorted(bin_of[nearest_first], np.arange(len(sizes)))]
        numbers = None if is_category else column
        of_row = bin_of[places].astype(np.uint16)
        return cls(of_row, sizes / len(column), examples[typical], numbers)

    @classmethod
    def joint(cls, columns: Sequence["Bins"]) -> "Bins":
        """Of a group of columns. Each row goes by the rarest of its bins."""
        if len(columns) == 1:
            return columns[0]
        labels = np.zeros(len(columns[0].of_row))
        least = np.full(len(labels), np.inf)
        for number, bins in enumerate(columns):
            shares = bins.shares[bins.of_row]
            labels = np.where(shares < least, number + len(columns) * (1.0 * bins.of_row), labels)
            least = np.minimum(least, shares)
        return cls.of(labels, is_category=True)

    def interpolated(self, curve: Array) -> Array:
        """`[rows]` from a curve over the `[bins]`, which is straight between two numbers."""
        if self.numbers is None:
            return curve[self.of_row]
        knots = self.numbers[self.examples]
        is_number = ~np.isnan(knots)
        between = np.interp(self.numbers, knots[is_number], curve[is_number])
        return np.where(np.isnan(self.numbers), curve[self.of_row], between)


def rarity(columns: Sequence[Bins], rows: int) -> Array:
    """`[rows]` with a mean of 1. It is large for a rare level, or a value far out in a tail."""
    total = np.ones(rows)
    for bins in columns:
        total += (1 / (len(bins.shares) * bins.shares))[bins.of_row]
    return total / (1 + len(columns))


def _by_frequency(counts: NDArray[Any]) -> NDArray[Any]:
    """The commonest levels stand alone, and the others share as many bins again."""
    rank = np.argsort(np.argsort(-counts, kind="stable"))
    alone = _MOST_LEVELS // 2
    return np.where(rank < alone, rank, alone + rank % alone)


def _by_rank(distinct: Array, counts: NDArray[Any]) -> NDArray[Any]:
    present = counts * ~np.isnan(distinct)
    total = present.sum()
    steps = np.arange(1, np.log(total) / np.log(_TAIL_RATIO))
    tail = (total / _BODY_BINS / _TAIL_RATIO**steps).clip(min=1)
    edges = np.unique([*tail, *np.arange(1, _BODY_BINS) * total / _BODY_BINS, *(total - tail)])
    # By its middle rank, so that a value which many rows share is not joined to its neighbours.
    return np.asarray(np.searchsorted(edges, present.cumsum() - present / 2))


def stratified_sample(
    pilot: Pilot,
    target: int,
    size: int,
    most_groups: int,
    folds: int = 1,
    outputs: Callable[[Tensor], Tensor] | None = None,
) -> Sample:
    """An even number of rows, at most `size`, for each fold in turn. A row may come several times.

    Args:
        folds: Independent samples of equal weight, for the parts of a model that is a sum. They
            are raked together.
        outputs: From all drawn rows to the target as each one's own part estimates it.
    """
    random, table = stream(pilot.seed, "strata", target), pilot.table
    strata = max(1, size // 2)
    scores = pilot.scores(target)
    standard = _standardised(scores)
    chances = _chances(pilot, target, standard)
    order = np.lexsort((random.random(len(table)), np.round(standard * _SCORE_STEPS)))
    drawn = np.concatenate([_two_a_stratum(order, chances, strata, random) for _ in range(folds)])
    rows = table[to_device(drawn, table)]
    weights = 1 / chances[drawn].reshape(folds, -1)
    weights = (weights / weights.sum(1, keepdims=True) / folds).ravel()

    controls = _controls(pilot, target, standard, drawn)
    if outputs is not None and folds > 1 and pilot.has_outputs:
        # So that the base value is still the data's mean output.
        excess = outputs(rows).cpu().numpy() - scores[drawn]
        controls = np.column_stack([excess / unit_of(excess), controls])
    shares = (np.eye(folds)[:, 1:] - 1 / folds).repeat(2 * strata, 0)
    # A sample may not reach the mean of a control that few rows have. The leading ones then do.
    while (raked := _raked(weights, np.hstack([shares, controls]))) is None:
        controls = controls[:, : controls.shape[1] // 2]
    groups = _groups(raked, np.hstack([shares, controls]), min(folds * strata, most_groups))
    return Sample(rows, drawn, to_device(raked, table), to_device(groups, table))


def sample_of_levels(
    schema: Schema, table: Tensor, size: int, random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """An even number of rows that hold the rare levels and missing values, and their weights."""
    bins = []
    for feature, column in zip(schema.features, table.cpu().numpy().T, strict=True):
        if feature.is_discrete:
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
