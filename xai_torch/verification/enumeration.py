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
from xai_torch.models.cost import affordable_calls
from xai_torch.verification.decision import decision_of
from xai_torch.verification.prover import Answer, Case, Point, Prover, domain_of, extended

MAX_POINTS = 2**20
# Reading so many known outcomes takes as long as a node of a search.
_POINTS_A_NODE = 1024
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

    Attributes:
        limit: The most points that one question may have run.
    """

    verifier: Any = None

    def __init__(self, game: Game, data: Marginals) -> None:
        self.game = game
        features, used = game.box.schema.features, game.box.core.used_features
        read = range(len(features)) if used is None else used
        self.features = sorted({*read, *game.rules.features})
        self.players = game.players.owning(self.features)
        self.limit = min(MAX_POINTS, affordable_calls(game.box))
        self._domain = domain_of(data)
        # No value may be made up for an id, so its range holds only those of the data.
        self.ids = {
            j: data.distinct(j).cpu().numpy()
            for j in self.features
            if features[j].seen_only and features[j].levels is None
        }
        self._axis = lru_cache(2**12)(self._axis_of)

    @cached_property
    def obstacle(self) -> str | None:
        """Why the data's domain cannot be enumerated, if it cannot."""
        points = 1.0
        for j in self.features:
            box = self._domain[j]
            count = len(self.ids[j]) + box.missing if j in self.ids else value_count(box)
            if count == math.inf:
                return (
                    f"{self.game.box.schema.names[j]!r} is continuous (if it takes only a few "
                    "values, name it in `categorical` of `xt.wrap`)"
                )
            points *= count
        if points <= self.limit:
            return None
        size = f"{points:,.0f}" if points < 1e12 else "over a trillion"
        return f"the data's domain has {size} points, and the limit is {self.limit:,}"

    @cached_property
    def grid(self) -> Grid:
        """The data's domain, in order and with NaN last. An unread feature has one value."""
        read = set(self.features)
        return [
            self._values(j, box) if j in read else np.array([box.nearest(0.0)])
            for j, box in enumerate(self._domain)
        ]

    @property
    def thresholds(self) -> list[list[float]]:
        """For each number, the `t` of every split `x <= t` that parts its values."""
        return [values[~np.isnan(values)][:-1].tolist() for values in self.grid]

    @property
    def has_unseen_ids(self) -> bool:
        """Whether the domain leaves out whole numbers that lie within the data's range."""
        return any((np.diff(values) > 1).any() for values in self.ids.values())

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
            j: self._axis(j, region[j], row[j] if j in self.ids else None) for j in self.features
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

    def _values(self, j: int, box: FeatureBox) -> _Floats:
        """All values of a box, or where those are too many, its ends and those of the data."""
        numbers = np.zeros(0)
        if j in self.ids:
            numbers = _between(self.ids[j], box)
        elif box.has_numbers and value_count(box) <= self.limit:
            numbers = box.low + np.arange(box.high - box.low + 1)
        elif box.has_numbers:
            numbers = np.unique([box.low, *_between(self.grid[j], box), box.high])
        return np.concatenate([numbers, box.codes, [np.nan] if box.missing else []])

    def _axis_of(self, j: int, box: FeatureBox, own_id: float | None) -> _Axis:
        values = self._values(j, box)
        is_complete = j in self.ids or len(values) == value_count(box)
        if own_id is not None and box.holds(own_id):
            values = np.unique(np.append(values, own_id))
        places = np.searchsorted(self.grid[j], values).clip(max=len(self.grid[j]) - 1)
        is_known = _same(self.grid[j][places], values)
        return _Axis(values[is_known], places[is_known].tolist(), values[~is_known], is_complete)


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
