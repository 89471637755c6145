"""Rows near an explained one that get another outcome, sought among the data's own values."""

import math
from dataclasses import dataclass
from decimal import ROUND_DOWN, ROUND_UP, Context

import numpy as np
import torch
from torch import Tensor

from xai_torch.abductive.ranges import differs
from xai_torch.core.game import Game
from xai_torch.distributions.draws import stream, to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.rules.values import ValueRules
from xai_torch.verification.goal import Goal

DONORS = 256
_NEAREST_DONORS = 6
_SHARES = [0.0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1.0]
_LEVELS = 32
_GREEDY_STEPS = 8
_DIGITS, _FINAL_DIGITS = (2, 3, 4, 6, 9, 12), (7, 9, 12)


@dataclass(frozen=True)
class Witnesses:
    """Searches for all `rows` at once. Only `movable` features change."""

    evaluator: Game
    data: Marginals
    rules: ValueRules
    goal: Goal
    rows: Tensor
    outcomes: Tensor
    movable: Tensor

    def search(self, examples: Tensor, seed: int) -> Tensor:
        """`[rows, features]` with as few changes as were found to do; the row itself where none were.

        It starts from greedy changes, and from the nearest `examples` and draws with another outcome.
        """
        donors = torch.cat([examples, self.data.draw(DONORS, stream(seed, "contrast"))])
        everyone = torch.arange(len(self.rows), device=self.rows.device)
        nearest = self.evaluator.map(
            lambda own: self._nearest(own, donors), len(everyone), len(donors)
        )
        starts = torch.cat([self._greedy()[:, None], nearest], 1)
        owners = everyone.repeat_interleave(starts.shape[1])
        points = self._reverted(owners, starts.flatten(0, 1)).reshape(starts.shape)
        sizes = differs(points, self.rows[:, None]).sum(-1)
        scores = sizes + self._distances(points, self.rows[:, None]).mean(-1) / 3
        return points[everyone, scores.masked_fill(sizes == 0, torch.inf).argmin(1)]

    def tidied(self, points: Tensor) -> Tensor:
        """Each changed number becomes a value of the data or a short decimal, as near the row's as bisection finds."""
        for j in differs(points, self.rows).any(0).nonzero()[:, 0].tolist():
            if self.data.schema.features[j].levels is None:
                own = (
                    differs(points, self.rows)[:, j] & (points + self.rows)[:, j].isfinite()
                ).nonzero()[:, 0]
                nearer = self._bisected(own, self._rounded(own, points[own], j, True), j)
                is_whole = self.data.schema.features[j].whole
                points = points.index_copy(
                    0, own, nearer if is_whole else self._rounded(own, nearer, j, False)
                )
        return points

    def overturns(self, owners: Tensor, points: Tensor) -> Tensor:
        """`[owners, ...]` whether points `[owners, ..., features]` are possible and have another outcome."""
        possible = self.rules.obeyed(points)
        outcomes = self.goal.outcomes(self.evaluator, points, possible if self.rules else None)
        return possible & ~self.goal.agree(
            outcomes, self.outcomes[owners].reshape(-1, *[1] * (points.ndim - 2))
        )

    def _distances(self, points: Tensor, rows: Tensor) -> Tensor:
        """For each feature, from 0 to 1 for a number, 1 for another level, and 2 to or from a gap."""
        apart = (
            ((points - rows).abs() / (self.data.greatest - self.data.least))
            .clamp(max=1)
            .round(decimals=9)
        )
        apart = torch.where(self.data.level_counts > 0, apart.ceil(), apart).nan_to_num(2.0)
        return apart * differs(points, rows)

    def _nearest(self, owners: Tensor, donors: Tensor) -> Tensor:
        rows = self.rows[owners, None]
        mixed = torch.where(self.movable, donors, rows)
        distances = (
            self._distances(mixed, rows)
            .sum(-1)
            .masked_fill(~self.overturns(owners, mixed), torch.inf)
        )
        distances, best = (part[:, :_NEAREST_DONORS] for part in distances.sort(dim=1, stable=True))
        return torch.where(
            distances.isfinite()[..., None], mixed.take_along_dim(best[..., None], 1), rows
        )

    def _greedy(self) -> Tensor:
        """Make the one change that helps most, until the outcome is another."""
        changes, values = self._changes()
        points, found = self.rows, self.rows
        active = torch.arange(len(points) * bool(len(values)), device=points.device)

        def step(units: Tensor) -> Tensor:
            owners = active[units]
            mixed = torch.where(changes, values[:, None], points[owners, None])
            possible, own = self.rules.obeyed(mixed), self.outcomes[owners]
            raw = self.evaluator.evaluate(mixed, possible if self.rules else None)
            is_done = possible & ~self.goal.agree(self.goal.outcomes_of(raw), own[:, None])
            scores = (
                self.goal.closeness(raw, own).float().double().masked_fill(~possible, torch.inf)
            )
            distances = (
                self._distances(mixed, self.rows[owners, None])
                .sum(-1)
                .masked_fill(~is_done, torch.inf)
            )
            best = torch.where(is_done.any(1, keepdim=True), distances, scores).argmin(1)
            return mixed.take_along_dim(best[:, None, None], 1)[:, 0]

        for _ in range(_GREEDY_STEPS):
            if not len(active):
                break
            points = points.index_copy(
                0, active, self.evaluator.map(step, len(active), len(values))
            )
            is_done = self.overturns(active, points[active])
            found, active = (
                found.index_copy(0, active[is_done], points[active[is_done]]),
                active[~is_done],
            )
        return found

    def _changes(self) -> tuple[Tensor, Tensor]:
        """`[changes, features]` one-hot, and `[changes]` the new values."""
        data, pairs = self.data, []
        ranks = (data.ordered.new_tensor(_SHARES) * (data.present[:, None] - 1).clamp(min=0)).long()
        numbers, shares = data.ordered.gather(1, ranks).tolist(), data.level_shares().cpu().numpy()
        for j in self.movable.nonzero()[:, 0].tolist():
            count = len(data.schema.features[j].levels or ())
            values = (
                np.argsort(-shares[j, :count], kind="stable")[:_LEVELS].tolist()
                if count
                else set(numbers[j])
            )
            pairs += [(j, value) for value in sorted(values) if math.isfinite(value)]
        features, values = np.array(pairs, float).reshape(-1, 2).T
        return to_device(features[:, None] == np.arange(len(numbers)), self.rows), to_device(
            values, self.rows
        )

    def _reverted(self, owners: Tensor, points: Tensor) -> Tensor:
        """Undo each change that is not needed, the smallest first, until all are."""
        rows, features = self.rows[owners], torch.arange(points.shape[1], device=points.device)
        active = differs(points, rows).any(1)
        while active.any():
            start, order = points, self._distances(points, rows).argsort(dim=1, stable=True)
            for position in range(len(features)):
                undone = differs(points, rows) & (features == order[:, position, None])
                if len(chosen := (active & undone.any(1)).nonzero()[:, 0]):
                    tried = torch.where(undone[chosen], rows[chosen], points[chosen])
                    points = self._kept_if(owners, points, chosen, tried)
            active = differs(points, start).any(1)
        return points

    def _kept_if(self, owners: Tensor, points: Tensor, chosen: Tensor, tried: Tensor) -> Tensor:
        holds = self.overturns(owners[chosen], tried)
        return points.index_copy(0, chosen[holds], tried[holds])

    def _rounded(self, owners: Tensor, points: Tensor, j: int, prefers_data: bool) -> Tensor:
        """A proof's witness sits right on a threshold. The next value of the data, or fewer digits, may do as well."""
        values, now = self.data.distinct(j), points[:, j].contiguous()
        written = np.float32 if self.data.schema.features[j].float32 else float
        is_up = now > self.rows[owners, j]
        places = torch.where(
            is_up, torch.searchsorted(values, now), torch.searchsorted(values, now, right=True) - 1
        )
        options = [values[places.clamp(0, len(values) - 1)]] * prefers_data
        for digits in _DIGITS if prefers_data else _FINAL_DIGITS:
            ways = (
                ROUND_UP if up == (x > 0) else ROUND_DOWN
                for x, up in zip(now.tolist(), is_up.tolist(), strict=True)
            )
            short = [
                float(Context(digits, way).create_decimal(str(written(x))))
                for x, way in zip(now.tolist(), ways, strict=True)
            ]
            options.append(
                now.new_tensor(short).clamp(values[0].minimum(now), values[-1].maximum(now))
            )
        tried = points[:, None].repeat(1, len(options) + 1, 1)
        tried[..., j] = torch.stack([*options, now], 1)
        if self.data.schema.features[j].float32:
            tried[:, :-1, j] = tried[:, :-1, j].float().double()
        return tried.take_along_dim(
            self.overturns(owners, tried).long().argmax(1)[:, None, None], 1
        )[:, 0]

    def _bisected(self, owners: Tensor, points: Tensor, j: int) -> Tensor:
        values, own, now = self.data.distinct(j), self.rows[owners, j], points[:, j].contiguous()
        ends = [
            torch.searchsorted(values, end, right=right)
            for end in (own, now)
            for right in (False, True)
        ]
        # The values strictly between these two places are still to be tried.
        near, far = (
            torch.where(now > own, ends[1] - 1, ends[0]),
            torch.where(now > own, ends[2], ends[3] - 1),
        )
        while len(chosen := ((far - near).abs() > 1).nonzero()[:, 0]):
            middle, tried = (near + far)[chosen] // 2, points[chosen]
            tried[:, j] = values[middle]
            holds = self.overturns(owners[chosen], tried)
            points = points.index_copy(0, chosen[holds], tried[holds])
            near, far = (
                near.index_copy(0, chosen[~holds], middle[~holds]),
                far.index_copy(0, chosen[holds], middle[holds]),
            )
        return points
