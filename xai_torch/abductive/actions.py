"""What a counterfactual may change, what that costs, and which columns then move with it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from xai_torch.abductive.engine import Engine
from xai_torch.abductive.scales import Scale, level_positions
from xai_torch.data.feature_box import FeatureBox, differs
from xai_torch.data.partition import Partition
from xai_torch.rules.tie import Tie, with_value
from xai_torch.verification.prover import Case

_PASSES_A_TIE = 4


@dataclass(frozen=True)
class Limits:
    """What the user allows.

    Attributes:
        fixed: The players that may not change.
        rising, falling: The features that may only rise, or only fall.
        costs: Of changing each player.
        is_plausible: Whether ties are kept, and no value is made missing for its own sake.
    """

    fixed: Collection[int]
    rising: Collection[int]
    falling: Collection[int]
    costs: list[float]
    is_plausible: bool


class Actions:
    """Some columns are changed by choice, and those that are tied to them follow.

    All methods take `[u, d]` changed points, and the `[u, d]` rows that they come from.
    """

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self.engine = engine
        self.limits = limits
        self.players = engine.game.players
        self.costs = engine.data.new_tensor(limits.costs)
        self.ties = engine.ties if limits.is_plausible else []
        self._tied = {j for tie in self.ties for j in tie.features}
        self.results = {tie.features[-1] for tie in self.ties}
        self._is_formula = self.costs.new_tensor([tie.is_formula for tie in self.ties]).bool()
        flags = [player not in limits.fixed for player in range(len(self.players))]
        self.movable = self.costs.new_tensor(flags, dtype=torch.bool)
        self._directions = dict.fromkeys(limits.rising, 1) | dict.fromkeys(limits.falling, -1)
        self._scales: dict[int, Scale] = {}
        if engine.has_columns:
            self._least = engine.data_marginals.least
            self._greatest = engine.data_marginals.greatest
        else:
            self._least, self._greatest = engine.examples.amin(0), engine.examples.amax(0)

    @cached_property
    def is_useful(self) -> Tensor:
        """`[p]` False where a player can change neither the model's answer nor another column."""
        game = self.engine.game
        linked = self.players.owning(self._tied | game.rules.features)
        return game.used | self.movable.new_tensor([i in linked for i in range(len(self.players))])

    @cached_property
    def parts(self) -> Partition:
        """What changes as one: a player, or each column of a group that ties hold together.

        Other groups, such as a category's flags, stay plausible only by taking a real row's values.
        """
        keys: list[tuple[int, int]] = [(player, -1) for player in self.players.ids.tolist()]
        for player in self.players.owning(self._tied):
            members = set(self.players.features[player])
            inner = [tie.features for tie in self.ties if members >= set(tie.features)]
            if members == set().union(*inner) and not all(self.scale(j).is_listed for j in members):
                for j in members:
                    keys[j] = player, j
        numbers = {key: number for number, key in enumerate(sorted(set(keys)))}
        return Partition(list(map(str, numbers)), np.array([numbers[key] for key in keys]))

    def is_ordered(self, j: int) -> bool:
        schema = self.engine.game.box.schema
        return schema.features[j].levels is None or level_positions(schema, j) is not None

    def scale(self, j: int) -> Scale:
        if j not in self._scales:
            engine = self.engine
            # A tied column also moves the answer through the thresholds of others.
            thresholds = () if j in self._tied or not self._thresholds else self._thresholds[j]
            distinct = engine.data_marginals.distinct(j)
            schema = engine.game.box.schema
            self._scales[j] = Scale(schema, j, distinct, len(engine.data), thresholds)
        return self._scales[j]

    def prices(self, points: Tensor, rows: Tensor) -> Tensor:
        """`[u]` the sum of the changed players' costs."""
        return (self.players.any(differs(points, rows)) * self.costs).sum(-1)

    def distances(self, points: Tensor, rows: Tensor) -> Tensor:
        """`[u, d]` from 0 to 1 for a number, 1 for a level, and 2 to or from a missing value."""
        apart = ((points - rows).abs() / (self._greatest - self._least)).clamp(max=1)
        apart = torch.where(self.engine.is_category, apart.ceil(), apart.round(decimals=9))
        return apart.nan_to_num(2.0) * differs(points, rows)

    def may_choose(self, points: Tensor, rows: Tensor, movable: Tensor) -> Tensor:
        """`[u, d]` False for each change that is not allowed. `movable` is `[u, p]`."""
        allowed = self.players.expand(movable)
        if self.limits.is_plausible:
            allowed = allowed & ~points.isnan()
        if self.engine.radius is not None:
            allowed = allowed & self.engine.radius.holds(points, rows)
        allowed = allowed | ~differs(points, rows)
        for j in self._directions:
            allowed[:, j] &= self._keeps_direction(points[:, j], rows[:, j], j)
        return allowed

    def near(self, points: Tensor, rows: Tensor) -> Tensor:
        """The points, moved to within the explainer's radius if it has one."""
        return points if self.engine.radius is None else self.engine.radius.clamped(points, rows)

    def followed(self, points: Tensor, rows: Tensor, movable: Tensor) -> tuple[Tensor, Tensor]:
        """The points with their tied columns moved along, and `[u]` whether all ties then hold.

        A tie counts only where one of its columns has changed, since a real row may break it.
        """
        if not self.ties:
            return points, movable.new_ones(len(points))
        points, is_new = points.clone(), differs(points, rows)
        may_follow = self.players.expand(movable) & ~is_new
        is_broken = movable.new_zeros(len(points), len(self.ties))
        was_seen, is_due = torch.zeros_like(is_broken), torch.zeros_like(is_broken)
        units = torch.arange(len(points), device=points.device)
        # Formulas that share a result could move it back and forth for ever.
        for _ in range(_PASSES_A_TIE * len(self.ties)):
            if not len(units):
                break
            is_touched = is_new[units].float() @ self._members > 0
            for k in is_touched.any(0).nonzero()[:, 0].tolist():
                touched = units[is_touched[:, k]]
                is_broken[touched, k] = ~self.ties[k].holds(points.index_select(0, touched))
            # Within its tolerance, a formula would hold with a column left behind.
            is_first = is_touched & ~was_seen[units] & self._is_formula
            due = is_due[units] | is_first | (is_touched & is_broken[units])
            was_seen[units] |= is_touched
            waiting = due.any(1).nonzero()[:, 0]
            units, due = units[waiting], due[waiting]
            if not len(units):
                break
            # The ties that leave the least choice go first, so that a total waits for its parts.
            is_free = may_follow[units] & ~differs(points[units], rows[units])
            choices = is_free.float() @ self._members
            choices = (choices + self._is_formula / 2).masked_fill(~due, torch.inf)
            is_next = due & (choices == choices.amin(1, keepdim=True))
            is_due[units], is_new = due & ~is_next, torch.zeros_like(is_new)
            for k in is_next.any(0).nonzero()[:, 0].tolist():
                # A tie whose columns have just moved is looked at again first.
                mine = units[is_next[:, k]]
                is_stale = is_new[mine][:, list(self.ties[k].features)].any(1)
                self._mend(self.ties[k], mine[~is_stale], points, rows, is_new, may_follow)
            units = units[is_new[units].any(1) | is_due[units].any(1)]
        is_broken[units] = True
        return points, ~is_broken.any(1)

    def may_lead(self, points: Tensor, choices: Tensor, j: int) -> Tensor:
        """`[u]` whether another choice for `j` may move other columns, and cost no more."""
        has_followers = differs(points, choices).any(1)
        may_be_free = not self.players.is_identity or min(self.limits.costs) == 0
        return (has_followers | may_be_free) & (j in self._tied)

    def choices_in(self, points: Tensor, rows: Tensor, movable: Tensor) -> Tensor:
        """The points less the changes that follow from others. Numbers stay, as they can shrink."""
        whole = self.followed(points, rows, movable)[0]
        points = whole
        for j in sorted(self._tied, key=lambda j: (self.is_ordered(j), j not in self.results, j)):
            fewer = points.clone()
            fewer[:, j] = rows[:, j]
            is_same = ~differs(self.followed(fewer, rows, movable)[0], whole).any(1)
            points = torch.where(is_same[:, None], fewer, points)
        return points

    def limited(self, case: Case) -> Case:
        """A case whose domain holds every allowed row, whether or not it keeps the ties."""
        domain = list(case.domain)
        for j, (box, code) in enumerate(zip(case.domain, case.row, strict=True)):
            is_missing = case.at_row[j].missing
            if j in self._directions:
                domain[j] = case.at_row[j] if is_missing else self._onward(box, code, j)
            elif self.limits.is_plausible and j not in self._tied:
                domain[j] = box._replace(missing=is_missing)
        return replace(case, domain=tuple(domain))

    @cached_property
    def _members(self) -> Tensor:
        """`[d, ties]` 1 where a column is in a tie."""
        flags = [[j in tie.features for tie in self.ties] for j in range(len(self._least))]
        return self.costs.new_tensor(flags, dtype=torch.float32)

    @cached_property
    def _thresholds(self) -> list[list[float]]:
        leaves = self.engine.leaves
        return [] if leaves is None else leaves.thresholds(len(self._least))

    def _onward(self, box: FeatureBox, code: float, j: int) -> FeatureBox:
        if not box.levels:
            ends = (code, torch.inf) if self._directions[j] > 0 else (-torch.inf, code)
            return box.between(*ends)
        codes = self.costs.new_tensor(box.codes)
        onward = codes[self._keeps_direction(codes, torch.full_like(codes, code), j)]
        return FeatureBox.of_codes(onward.long().tolist())

    def _keeps_direction(self, values: Tensor, starts: Tensor, j: int) -> Tensor:
        position = self.scale(j).position
        moves = (position(values) - position(starts)) * self._directions[j]
        return (moves > 0) | ~differs(values, starts)

    def _on_scale(self, tie: Tie, points: Tensor, starts: Tensor, j: int) -> Tensor:
        """A value that the column takes: the nearer neighbour, unless only the other one holds."""
        values = points[:, j]
        if self.engine.game.box.schema.features[j].levels is not None:
            return values
        nearer, further = self.scale(j).neighbours(values)
        rounded = nearer.where(tie.holds(with_value(points, j, nearer)), further)
        return rounded.where(differs(values, starts) & ~values.isnan(), values)

    def _mend(
        self,
        tie: Tie,
        units: Tensor,
        points: Tensor,
        rows: Tensor,
        is_new: Tensor,
        may_follow: Tensor,
    ) -> None:
        """Move one free column of a tie in each unit, in place, and note it in `is_new`."""
        for j in reversed(tie.features):
            can_move = may_follow[units, j]
            # Only a formula's result moves twice, as another of its parts may move later.
            if not (tie.is_formula and j == tie.features[-1]):
                can_move = can_move & ~differs(points[units, j], rows[units, j])
            chosen = units[can_move]
            if not len(chosen):
                continue
            tried, starts = points[chosen], rows[chosen, j]
            tried[:, j] = tie.mended(tried, j, rows[chosen])
            tried[:, j] = values = self._on_scale(tie, tried, starts, j)
            is_outside = (values < self._least[j]) | (values > self._greatest[j])
            fits = tie.holds(tried) & ~(is_outside & differs(values, starts))
            if self.engine.radius is not None:
                fits &= self.engine.radius.holds(tried, rows[chosen])[:, j]
            if j in self._directions:
                fits &= self._keeps_direction(values, starts, j)
            moves = fits & differs(values, points[chosen, j])
            points[chosen[moves], j], is_new[chosen[moves], j] = values[moves], True
            units = torch.cat([units[~can_move], chosen[~fits]])
