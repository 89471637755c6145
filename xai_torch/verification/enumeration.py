"""Proofs for any model on a small discrete domain, by running it on every point."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.data.feature_box import FeatureBox, Region
from xai_torch.devices import to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, ModelError, listing
from xai_torch.models.box import call_core
from xai_torch.models.cost import affordable_calls
from xai_torch.verification.decision import decision_of
from xai_torch.verification.prover import Answer, Case, Point, Prover, domain_of, extended

MAX_POINTS = 2**20
# Reading so many known outcomes takes as long as a node of a search.
_POINTS_A_NODE = 1024
# Ids that a model may refuse are tried one by one, up to so many in a column.
_MOST_TRIED = 4096
_Floats = NDArray[np.float64]
# Some values of each feature. It stands for all their combinations.
Grid = Sequence[_Floats]


class _Axis(NamedTuple):
    """One feature's values in a region.

    Attributes:
        known, places: Those of the data's domain, and their positions in it.
        added: The others.
        is_complete: False if there are too many to list.
    """

    known: _Floats
    places: list[int]
    added: _Floats
    is_complete: bool


def value_count(box: FeatureBox) -> float:
    """Infinite for a range of real numbers."""
    numbers = 0.0
    if box.has_numbers:
        numbers = box.high - box.low + 1 if box.whole or box.low == box.high else math.inf
    return numbers + box.levels.bit_count() + box.missing


def point_count(grid: Grid) -> int:
    return math.prod(map(len, grid))


class Enumerator(Prover):
    """A prover that looks its answers up. The data's domain is run once, at the first question.

    It needs no verifier and splits no region, as each point obeys the rules or not.

    Args:
        examples: Some possible rows, in which the ids that the data lacks are tried. Without them,
            only the data's ids and the row's count.

    Attributes:
        limit: The most points that one question may have run.
    """

    verifier: Any = None

    def __init__(self, game: Game, data: Marginals, examples: Tensor | None) -> None:
        self.game = game
        features, used = game.box.schema.features, game.box.core.used_features
        read = range(len(features)) if used is None else used
        self.features = sorted({*read, *game.rules.features})
        self.players = game.players.owning(self.features)
        self.limit = min(MAX_POINTS, affordable_calls(game.box))
        self._domain = domain_of(data)
        self._examples = [] if examples is None else [examples[0], examples[-1]]
        seen = {
            j: data.distinct(j).cpu().numpy()
            for j in self.features
            if features[j].seen_only and features[j].levels is None
        }
        # The fractions of a sparse row's entries, which are there or absent.
        self._listed = {
            j: values for j, values in seen.items() if not (features[j].whole and self._examples)
        }
        # Of each column of ids, those that were tried, and those of them that the model refuses.
        self._ids = {j: (ids, np.zeros(0)) for j, ids in seen.items() if j not in self._listed}
        self._axis = lru_cache(2**12)(self._axis_of)

    @cached_property
    def obstacle(self) -> str | None:
        """Why the data's domain cannot be enumerated, if it cannot."""
        points = 1.0
        for j in self.features:
            box = self._domain[j]
            count = len(self._listed[j]) + box.missing if j in self._listed else value_count(box)
            if count == math.inf:
                return (
                    f"{self.game.box.schema.names[j]!r} is continuous (if it takes only a few "
                    "values, name it in `categorical` of `xt.wrap`)"
                )
            points *= count
        way_out = " (to take only the data's ids, name their columns in `categorical` of `xt.wrap`)"
        if points > self.limit:
            size = f"{points:,.0f}" if points < 1e12 else "over a trillion"
            has_gaps = any((np.diff(ids) > 1).any() for ids, _ in self._ids.values())
            hint = way_out if has_gaps else ""
            return f"the data's domain has {size} points, and the limit is {self.limit:,}{hint}"
        for j in self._ids:
            if not self._values(j, self._domain[j])[1]:
                name = self.game.box.schema.names[j]
                return f"the model fails on some of the many ids that {name!r} skips{way_out}"
        return None

    @cached_property
    def grid(self) -> Grid:
        """The data's domain, in order and with NaN last. An unread feature has one value."""
        read = set(self.features)
        return [
            self._values(j, box)[0] if j in read else np.array([box.nearest(0.0)])
            for j, box in enumerate(self._domain)
        ]

    @property
    def thresholds(self) -> list[list[float]]:
        """For each number, the `t` of every split `x <= t` that parts its values."""
        return [values[~np.isnan(values)][:-1].tolist() for values in self.grid]

    @property
    def left_out(self) -> list[str]:
        """Sentences on the numbers within the data's range that the domain lacks."""
        names, notes = self.game.box.schema.names, []
        if refusing := [names[j] for j, (_, refused) in self._ids.items() if len(refused)]:
            notes.append(f"The ids of {listing(refusing)} that the model fails on do not count.")
        if self._listed:
            listed = listing(names[j] for j in self._listed)
            notes.append(f"Of {listed}, only the data's values and the row's count.")
        return notes

    def cases(self, rows: Tensor, outcomes: Tensor, budget: int) -> list[Case]:
        cases: list[Case] = []
        for row, outcome in zip(rows.tolist(), outcomes.tolist(), strict=True):
            domain = extended(self._domain, row, self.game.box.schema)
            cases.append(
                _EnumeratedCase(self, row, domain, self.region_at(row), outcome, [], budget)
            )
        return cases

    def outcomes(self, region: Region, row: Point) -> Iterator[tuple[Grid, _Floats] | None]:
        """The parts of a region, each with its points' outcomes, and None if it has further ones.

        The first part lies in the data's domain. The others have values that the row has added.
        """
        axes = {
            j: self._axis(j, region[j], row[j] if j in self._listed else None)
            for j in self.features
        }
        known = [axes[j].known if j in axes else values for j, values in enumerate(self.grid)]
        if point_count(known):
            places = [axis.places for j, axis in axes.items() if len(self.grid[j]) > 1]
            yield known, _part(self._table, places).ravel()
        is_complete = all(axis.is_complete for axis in axes.values())
        for j, axis in axes.items():
            if len(axis.added):
                part = [*known[:j], axis.added, *known[j + 1 :]]
                if point_count(part) > self.limit:
                    is_complete = False
                elif point_count(part):
                    yield part, self._run(part)
                known = [*known[:j], np.append(axis.known, axis.added), *known[j + 1 :]]
        if not is_complete:
            yield None

    @cached_property
    def _table(self) -> _Floats:
        """The outcomes on the data's domain, with an axis for each feature that varies."""
        return self._run(self.grid).reshape([len(one) for one in self.grid if len(one) > 1])

    def _run(self, grid: Grid) -> _Floats:
        """`[points]` the outcomes, with the last feature varying fastest. NaN if impossible."""
        game, decision = self.game.using(), decision_of(self.game)
        like = torch.zeros(1, device=game.box.device)
        counts = np.array([len(values) for values in grid])
        parts = np.concatenate(grid), counts, counts.cumsum() - counts
        values, sizes, starts = (to_device(part, like) for part in parts)
        strides = to_device(point_count(grid) // counts.cumprod(), like)

        def step(units: Tensor) -> Tensor:
            points = values[starts + units[:, None] // strides % sizes]
            possible = game.possible(points)
            outcomes = decision.outcomes(game, points, possible).double()
            return outcomes if possible is None else outcomes.masked_fill(~possible, torch.nan)

        return game.map(step, point_count(grid)).cpu().numpy()

    def _values(self, j: int, box: FeatureBox) -> tuple[_Floats, bool]:
        """All values of a box and True. Where those are too many, some of them and False."""
        numbers, is_complete = np.zeros(0), True
        if j in self._listed:
            numbers = _between(self._listed[j], box)
        elif box.has_numbers and value_count(box) <= self.limit:
            numbers = box.low + np.arange(box.high - box.low + 1)
            if j in self._ids:
                numbers, is_complete = self._taken(j, numbers)
        elif box.has_numbers:
            numbers = np.unique([box.low, *_between(self.grid[j], box), box.high])
            is_complete = False
        return np.concatenate([numbers, box.codes, [np.nan] if box.missing else []]), is_complete

    def _taken(self, j: int, ids: _Floats) -> tuple[_Floats, bool]:
        """The ids that the model takes, and whether that is known of all."""
        tried, refused = self._ids[j]
        new = np.setdiff1d(ids, tried)
        if len(new) and not self._answers(j, new, self._examples[0]):
            if len(new) > _MOST_TRIED:
                return np.setdiff1d(ids, np.append(new, refused)), False
            is_taken = [
                any(self._answers(j, one, row) for row in self._examples) for one in new[:, None]
            ]
            refused = np.append(refused, new[~np.array(is_taken)])
        self._ids[j] = np.append(tried, new), refused
        return np.setdiff1d(ids, refused), True

    @torch.no_grad()
    def _answers(self, j: int, ids: _Floats, row: Tensor) -> bool:
        game = self.game.using()

        def step(units: Tensor) -> Tensor:
            points = row.repeat(len(units), 1)
            points[:, j] = to_device(ids, row)[units]
            return call_core(game.box.core, points).isfinite().all(1)

        try:
            return bool(game.map(step, len(ids)).all())
        except (InputError, ModelError):
            return False

    def _axis_of(self, j: int, box: FeatureBox, own_id: float | None) -> _Axis:
        values, is_complete = self._values(j, box)
        if own_id is not None and box.holds(own_id):
            values = np.unique(np.append(values, own_id))
        places = np.searchsorted(self.grid[j], values).clip(max=len(self.grid[j]) - 1)
        is_known = _same(self.grid[j][places], values)
        return _Axis(values[is_known], places[is_known].tolist(), values[~is_known], is_complete)


def changed_features(grid: Grid, row: Point, features: Sequence[int]) -> NDArray[np.int64]:
    """`[points]` with bit `i` set where a point differs from the row in `features[i]`."""
    bits = np.zeros(1, np.int64)
    for i, j in reversed(list(enumerate(features))):
        bits = np.add.outer(~_same(grid[j], row[j]) * (1 << i), bits).ravel()
    return bits


class _EnumeratedCase(Case):
    prover: Enumerator

    def ask(self, region: Region, most: int | None = None) -> Answer:
        tolerance = decision_of(self.prover.game).tolerance or 0.0
        for part in self.prover.outcomes(region, self.row):
            if part is None:
                return Answer(None, False)
            grid, outcomes = part
            self.left -= 1 + len(outcomes) // _POINTS_A_NODE
            # An impossible point has NaN, which is near nothing and far from nothing.
            is_other = np.abs(outcomes - self.outcome) > tolerance
            if is_other.any() and (witness := self._nearest(grid, is_other)) is not None:
                return Answer(witness, True)
        return Answer(None, True)

    def _nearest(self, grid: Grid, is_other: NDArray[np.bool_]) -> Point | None:
        """The point with another outcome that has the fewest changes, and then the smallest."""
        row, features = self.row, self.prover.features
        distances = np.zeros(1)
        for j in reversed(features):
            values = grid[j]
            apart = np.abs(values - row[j])
            size = np.nan_to_num(apart / (1 + apart), nan=1.0)
            steps = ~_same(values, row[j]) * (len(features) + size)
            distances = np.add.outer(steps, distances).ravel()
        # The row itself differs only where the model rounds differently in another batch.
        distances = np.where(is_other & (distances > 0), distances, np.inf)
        place = int(distances.argmin())
        if distances[place] == np.inf:
            return None
        witness = list(row)
        for j in reversed(features):
            place, position = divmod(place, len(grid[j]))
            witness[j] = float(grid[j][position])
        return witness


def _part(table: _Floats, places: Sequence[list[int]]) -> _Floats:
    """The table at some sorted places of each axis. Runs are taken as views, before any copy."""
    part = table[tuple(slice(chosen[0], chosen[-1] + 1) for chosen in places)]
    for axis, chosen in enumerate(places):
        if len(chosen) < part.shape[axis]:
            part = part.take(np.subtract(chosen, chosen[0]), axis)
    return np.asarray(part)


def _between(values: _Floats, box: FeatureBox) -> _Floats:
    return values[(box.low <= values) & (values <= box.high)]


def _same(values: _Floats, others: _Floats | float) -> NDArray[np.bool_]:
    return np.asarray((values == others) | (np.isnan(values) & np.isnan(others)))
