"""The search for cheap and near counterfactuals, for many rows at once."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xai_torch.abductive.actions import Actions
from xai_torch.blocks import block_size
from xai_torch.core.game import Game
from xai_torch.data.feature_box import differs
from xai_torch.data.infinities import INFINITY, clamped_to_finite, finite_only, is_infinite
from xai_torch.devices import to_device
from xai_torch.distributions.base import PlayerMarginals
from xai_torch.distributions.draws import stream
from xai_torch.models.probes import spread_rows
from xai_torch.verification.decision import decision_of
from xai_torch.verification.row_searches import RowSearches
from xai_torch.verification.tree_verifier import TreeVerifier

_SAMPLES, _NEAREST_SAMPLES, _RESTARTS = 256, 6, 3
_CELLS = 2**23
_SHARES = [0.0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1.0]
_LEVELS = 32
_GREEDY_STEPS = 8
_FRACTIONS = 8
_SCANNED, _FEW_SCANNED, _LINE_NODES = 512, 12, 16
_ROUNDS = 4
# The share of its outputs' size by which a net may answer otherwise in another batch.
_BATCH_ROUNDING = 1e-5
# Prices that differ by less are equal sums, added in another order.
SLACK = 1 + 1e-9


def example_count(features: int) -> int:
    """How many real rows, and how many draws, a search starts from."""
    return min(_SAMPLES, max(16, _CELLS // features))


class Trials(NamedTuple):
    """What came of some choices, with their tied columns moved along.

    Attributes:
        price: Infinite where the point is not allowed.
        distance: Its changes' number, and under 1 for their size. It settles equal prices.
        closeness: How firmly it keeps the row's outcome.
        is_firm: Whether it would overturn that in a batch that a net rounds otherwise, too.
    """

    price: Tensor
    distance: Tensor
    closeness: Tensor
    overturns: Tensor
    is_firm: Tensor

    @property
    def cost(self) -> Tensor:
        """The price where the outcome is another, and else infinite."""
        return self.price.masked_fill(~self.overturns, torch.inf)

    def shaped(self, *shape: int) -> "Trials":
        return Trials(*(part.reshape(shape) for part in self))

    def best(self) -> Tensor:
        """`[n]` from `[n, k]`: the nearest of the cheapest."""
        is_dearer = self.cost > self.cost.amin(1, keepdim=True) * SLACK
        return self.distance.masked_fill(is_dearer, torch.inf).argmin(1)


class CounterfactualSearch:
    """It works on *choices*: rows with the changes that are chosen, and none that follow a tie.

    A part of several columns takes its values from one real row, unless a proof finds cheaper ones.

    Args:
        rows, outcomes: `[n, d]` and `[n]`. *Owners* are positions among them.
        movable: `[n, p]` the players that each row may change.
    """

    def __init__(
        self, actions: Actions, game: Game, rows: Tensor, outcomes: Tensor, movable: Tensor
    ) -> None:
        self._actions = actions
        self._engine = engine = actions.engine
        self._game = game
        self._parts = actions.parts
        self._masked = game.using(players=self._parts).masked
        self._firsts = [features[0] for features in self._parts.features]
        self._rows, self._outcomes, self._movable = rows, outcomes, movable
        sizes = self._parts.sum(torch.ones_like(engine.is_category, dtype=torch.long))
        self._is_column = (sizes == 1) & engine.has_columns
        # No counterfactual costs less than its cheapest player.
        costs = actions.costs.masked_fill(~actions.is_useful, torch.inf)
        self.least_prices = torch.where(movable, costs, torch.inf).amin(1) * SLACK

    def run(self) -> Tensor:
        """`[n, d]` the best choices that are found; the row itself where there is none."""
        everyone = self._count(len(self._rows))
        greedy = self.reverted(everyone, self._greedy(everyone, self._rows))
        owners = (self.tried(everyone, greedy).cost > self.least_prices).nonzero()[:, 0]
        nearest = self._nearest(owners)
        each = owners.repeat_interleave(nearest.shape[1])
        nearest = self.reverted(each, nearest.flatten(0, 1)).reshape(nearest.shape)
        # Two finalists, as the sizes of their changes are not known until they have shrunk.
        other = greedy.index_copy(0, owners, self.best_of(owners, nearest))
        finalists = torch.stack([greedy, other], 1)
        costs = self._tried_each(everyone, finalists).cost
        is_kept = costs.isfinite() & (costs <= costs.amin(1, keepdim=True) * SLACK)
        is_kept[:, 1] &= differs(greedy, other).any(1)
        kept = is_kept.flatten().nonzero()[:, 0]
        choices = self._rows.repeat_interleave(2, 0)
        choices = choices.index_copy(0, kept, self.shrunk(kept // 2, finalists.flatten(0, 1)[kept]))
        return self.best_of(everyone, choices.reshape(finalists.shape))

    def witnesses(self, choices: Tensor) -> Tensor:
        """Each row's choices with what follows from them."""
        return self._actions.followed(choices, self._rows, self._movable)[0]

    def confirmed(self, choices: Tensor) -> Tensor:
        """The witnesses as the user will get them, run on the model; the row where one fails."""
        points = self.witnesses(choices)
        if self._engine.has_columns:
            schema = self._game.box.schema
            points = schema.encode(schema.decode(points)).to(points.device)
        decision, possible = decision_of(self._game), self._game.possible(points)
        fails = decision.agree(decision.outcomes(self._game, points, possible), self._outcomes)
        fails = fails if possible is None else fails | ~possible
        return torch.where(fails[:, None], self._rows, points)

    def tried(self, owners: Tensor, choices: Tensor) -> Trials:
        return self._trials(len(owners), lambda units: (owners[units], choices[units]))

    def best_of(self, owners: Tensor, choices: Tensor) -> Tensor:
        """`[u, d]` from `[u, k, d]`; the row itself where none has another outcome."""
        trials = self._tried_each(owners, choices)
        best = choices.take_along_dim(trials.best()[:, None, None], 1)[:, 0]
        return torch.where(trials.overturns.any(1, keepdim=True), best, self._rows[owners])

    def shrunk(self, owners: Tensor, choices: Tensor, in_groups: bool = False) -> Tensor:
        """Working choices, with each change made as small as it can be while the others stay."""
        if not self._engine.has_columns:
            return choices
        rows = self._rows[owners]
        is_loose = self._parts.expand(self._is_column | in_groups)
        choices = self._actions.choices_in(choices, rows, self._movable[owners])
        if self._game.box.schema.infinite_columns:
            choices = self._finite_or_infinite(owners, choices)
        active = self._count(len(owners))
        for round_ in range(_ROUNDS):
            mine, before = owners[active], choices[active]
            points = self._scaled(mine, before, is_loose) if round_ == 0 else before
            may_shrink = differs(points, rows[active]) & is_loose
            may_shrink &= (finite_only(points) + finite_only(rows[active])).isfinite()
            for j in filter(self._actions.is_ordered, may_shrink.any(0).nonzero()[:, 0].tolist()):
                chosen = may_shrink[:, j].nonzero()[:, 0]
                points = points.index_copy(0, chosen, self._nearer(mine[chosen], points[chosen], j))
            # One smaller change may let another shrink or go.
            has_several = differs(points, rows[active]).sum(1) > 1
            again = (has_several & differs(points, before).any(1)).nonzero()[:, 0]
            points = points.index_copy(0, again, self.reverted(mine[again], points[again]))
            choices, active = choices.index_copy(0, active, points), active[again]
            if not len(active):
                break
        return choices

    def _finite_or_infinite(self, owners: Tensor, choices: Tensor) -> Tensor:
        """A change past the data's finite values moves to their end, or else to the infinity."""
        rows, data = self._rows[owners], self._engine.data
        limits = self.tried(owners, choices).cost * SLACK
        for j in is_infinite(data).any(0).nonzero()[:, 0].tolist():
            values, column = choices[:, j], data[:, j : j + 1]
            low, high = clamped_to_finite(column.new_tensor([[-INFINITY], [INFINITY]]), column)
            is_past = ((values < low) | (values > high)) & (values != rows[:, j])
            infinity = torch.full_like(values, INFINITY).where(values > high, -INFINITY)
            for other in (infinity, values.clamp(low, high)):
                tried = choices.clone()
                tried[:, j] = other
                holds = is_past & (self.tried(owners, tried).cost <= limits)
                choices = torch.where(holds[:, None], tried, choices)
        return choices

    def _of_parts(self, values: Tensor) -> Tensor:
        """Each part's value, from its player's."""
        return self._actions.players.expand(values)[self._firsts]

    def _count(self, count: int) -> Tensor:
        return torch.arange(count, device=self._rows.device)

    def _trials(self, count: int, make: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Trials:
        """`make` gives the owners and the choices of some of `count` units."""
        game, actions, decision = self._game, self._actions, decision_of(self._game)

        def step(units: Tensor) -> Tensor:
            owners, choices = make(units)
            rows, movable = self._rows[owners], self._movable[owners]
            points, allowed = actions.followed(choices, rows, movable)
            allowed &= actions.may_choose(choices, rows, movable).all(1)
            if game.rules:
                allowed &= game.rules.obeyed(points)
            sent = allowed.nonzero()[:, 0]
            points, rows, before = points[sent], rows[sent], self._outcomes[owners[sent]]
            raw, decisions = game.predictions(points, may_repeat=True)
            outcomes = decisions if decision.reads_decisions else decision.outcomes_of(raw)
            changed = actions.players.any(differs(points, rows))
            closeness = decision.closeness(raw[:, None], before)[:, 0]
            if decision.reads_decisions:
                # Near 1, a probability hides how much a change gains.
                closeness = closeness.logit(1e-15)
            columns = [
                (changed * actions.costs).sum(1),
                changed.sum(1) + actions.distances(points, rows).mean(1) / 3,
                closeness.float().double(),
                (~decision.agree(outcomes, before) & changed.any(1)).double(),
                self._is_firm(raw, before).double(),
            ]
            refused = rows.new_tensor([torch.inf, torch.inf, torch.inf, 0, 0]).repeat(len(units), 1)
            return refused.index_copy(0, sent, torch.stack(columns, 1))

        table = game.map(step, count)
        return Trials(table[:, 0], table[:, 1], table[:, 2], table[:, 3] > 0, table[:, 4] > 0)

    def _is_firm(self, raw: Tensor, before: Tensor) -> Tensor:
        """Many changes that have each shrunk to the edge would leave less than the rounding."""
        box, decision = self._game.box, decision_of(self._game)
        if not isinstance(box.core.live_model, torch.nn.Module):
            return torch.ones_like(before, dtype=torch.bool)
        size = raw.abs().amax(1, keepdim=True).clamp(min=float(decision.reads_decisions))
        doubt = (2 * box.rounding(size)).maximum(_BATCH_ROUNDING * size)
        if not decision.reads_decisions:
            back = (before[:, None] - raw).sign()
        elif raw.shape[1] == 1:
            back = 2 * before[:, None] - 1
        else:
            back = self._count(raw.shape[1]) == before[:, None]
        return ~decision.agree(decision.outcomes_of(raw + doubt * back), before)

    def _tried_each(self, owners: Tensor, choices: Tensor) -> Trials:
        """`[u, k]` from `[u, k, d]`."""
        each = owners.repeat_interleave(choices.shape[1])
        return self.tried(each, choices.flatten(0, 1)).shaped(*choices.shape[:2])

    def _nearest(self, owners: Tensor) -> Tensor:
        """`[u, k, d]` the nearest real rows and draws with another outcome, as far as allowed.

        Where none has one, greedy changes go on from those that come closest.
        """
        engine, actions = self._engine, self._actions
        drawn = PlayerMarginals(engine.data, self._parts).draw
        if self._parts.is_identity:
            drawn = engine.data_marginals.draw
        draws = drawn(example_count(self._rows.shape[1]), stream(engine.seed, "contrast"))
        samples = torch.cat([engine.examples, draws])
        width = len(samples)

        def make(units: Tensor) -> tuple[Tensor, Tensor]:
            mine, values = owners[units // width], samples[units % width]
            rows = self._rows[mine]
            values = actions.near(values, rows)
            stays = self._parts.any(~actions.may_choose(values, rows, self._movable[mine]))
            return mine, self._masked(rows, stays, values[:, None])[:, 0].double()

        def distance(units: Tensor) -> Tensor:
            mine, choices = make(units)
            apart = actions.players.sum(actions.distances(choices, self._rows[mine]))
            return (apart * actions.costs).sum(1)

        count = len(owners) * width
        trials = self._trials(count, make).shaped(-1, width)
        distances = self._game.map(distance, count).reshape(-1, width)
        is_found = trials.overturns.any(1, keepdim=True)
        ranks = distances.masked_fill(~trials.overturns, torch.inf).where(
            is_found, trials.closeness
        )
        order = ranks.argsort(dim=1, stable=True)[:, :_NEAREST_SAMPLES]
        units = self._count(len(owners))[:, None] * width + order
        best = make(units.flatten())[1].reshape(*units.shape, samples.shape[1])
        stuck = (~is_found[:, 0]).nonzero()[:, 0]
        starts = best[stuck, :_RESTARTS]
        each = owners[stuck].repeat_interleave(starts.shape[1])
        best[stuck, :_RESTARTS] = self._greedy(each, starts.flatten(0, 1)).reshape(starts.shape)
        return best

    def _greedy(self, owners: Tensor, points: Tensor) -> Tensor:
        """Make the change that gains most for its price, while that is below the best found."""
        masks, values = self._changes
        width = len(values)
        found, active = self._rows[owners], self._count(len(owners))
        paid, _, closeness, *_ = self.tried(owners, points)
        best_costs = torch.full_like(paid, torch.inf)
        # A change that costs nothing more must still gain enough to be worth a step.
        least = min(filter(None, self._actions.limits.costs), default=1.0) / 2

        def make(units: Tensor) -> tuple[Tensor, Tensor]:
            mine, change = active[units // width], units % width
            inputs = self._masked(points[mine], masks[change], values[change, None])
            return owners[mine], self._actions.near(inputs[:, 0].double(), self._rows[owners[mine]])

        for _ in range(_GREEDY_STEPS):
            if not (len(active) and width):
                break
            trials = self._trials(len(active) * width, make).shaped(-1, width)
            firsts = self._count(len(active)) * width
            best = firsts + trials.best()
            costs = trials.cost.flatten()[best]
            is_better = costs * SLACK < best_costs[active]
            found = found.index_copy(0, active[is_better], make(best[is_better])[1])
            best_costs = best_costs.index_copy(0, active, costs.minimum(best_costs[active]))
            gains = closeness[:, None] - trials.closeness
            has_room = trials.price * SLACK < best_costs[active, None]
            has_room &= (best_costs > self.least_prices[owners])[active, None]
            rates = gains / (trials.price - paid[:, None]).clamp(min=least)
            rates = rates.masked_fill(~(has_room & (gains > 0)), -torch.inf)
            goes_on = rates.amax(1) > -torch.inf
            steps = (firsts + rates.argmax(1))[goes_on]
            points = points.index_copy(0, active[goes_on], make(steps)[1])
            closeness, paid = trials.closeness.flatten()[steps], trials.price.flatten()[steps]
            active = active[goes_on]
        return found

    @cached_property
    def _changes(self) -> tuple[Tensor, Tensor]:
        """`[changes, p]` masks that each lack one part, and `[changes, d]` their values."""
        rows, d = self._rows, self._rows.shape[1]
        movable = self._of_parts(self._actions.movable & self._actions.is_useful)
        pairs = []
        if columns := (movable & self._is_column).nonzero()[:, 0].tolist():
            data = self._engine.data_marginals
            last = (data.present[:, None] - 1).clamp(min=0)
            quantiles = data.ordered.gather(1, (rows.new_tensor(_SHARES) * last).long()).tolist()
            shares = data.level_shares().cpu().numpy()
            for part in columns:
                (j,) = self._parts.features[part]
                count = len(data.schema.features[j].levels or ())
                commonest = np.argsort(-shares[j, :count], kind="stable")[:_LEVELS].tolist()
                options = set(commonest or quantiles[j])
                # The quantiles of a column that is mostly 0 say little of its other values.
                if not count and len(options) < len(_SHARES):
                    options.update(spread_rows(data.distinct(j), len(_SHARES)).tolist())
                pairs += [(part, value) for value in sorted(filter(math.isfinite, options))]
        table = to_device(np.array(pairs, float).reshape(-1, 2), rows)
        changed, values = table[:, 0].long(), table[:, 1:].expand(-1, d)
        groups = (movable & ~self._is_column).nonzero()[:, 0]
        if len(groups):
            count = min(_LEVELS, block_size(len(groups) * d, _CELLS))
            sources = spread_rows(self._engine.examples, count)
            changed = torch.cat([changed, groups.repeat_interleave(len(sources))])
            values = torch.cat([values, sources.repeat(len(groups), 1)])
        return changed[:, None] != self._count(len(self._parts)), values

    def reverted(self, owners: Tensor, choices: Tensor) -> Tensor:
        """Undo needless changes: the dearest first, then ties' results, then the smallest."""
        rows, parts, actions = self._rows[owners], self._parts, self._actions
        is_result = rows.new_tensor([j in actions.results for j in self._firsts]).bool()
        costs = self.tried(owners, choices).cost
        active = costs.isfinite()
        while active.any():
            start = choices
            changed = parts.any(differs(choices, rows)) & active[:, None]
            sizes = parts.sum(actions.distances(choices, rows)).masked_fill(is_result, 0)
            order = sizes.argsort(dim=1, stable=True)
            ranks = torch.where(changed, -self._of_parts(actions.costs), torch.inf).gather(1, order)
            order = order.gather(1, ranks.argsort(dim=1, stable=True))
            for position in range(int(changed.sum(1).max())):
                undone = changed & (self._count(len(parts)) == order[:, position, None])
                chosen = undone.any(1).nonzero()[:, 0]
                fewer = self._masked(rows[chosen], undone[chosen], choices[chosen, None])
                fewer = fewer[:, 0].double()
                new_costs = self.tried(owners[chosen], fewer).cost
                holds = new_costs <= costs[chosen] * SLACK
                choices = choices.index_copy(0, chosen[holds], fewer[holds])
                costs = costs.index_copy(0, chosen[holds], new_costs[holds])
            active = differs(choices, start).any(1)
        return choices

    def _scaled(self, owners: Tensor, choices: Tensor, is_loose: Tensor) -> Tensor:
        """Several numbers shrink together first, or one would stay at the end of its range."""
        rows = self._rows[owners]
        is_number = differs(choices, rows) & is_loose & ~self._engine.is_category
        is_number &= (finite_only(choices) + finite_only(rows)).isfinite()
        chosen = (is_number.sum(1) > 1).nonzero()[:, 0]
        fractions = (self._count(_FRACTIONS - 1).double() + 1) / _FRACTIONS
        steps = choices[chosen, None].repeat(1, _FRACTIONS, 1)
        for j in is_number[chosen].any(0).nonzero()[:, 0].tolist():
            starts, ends = rows[chosen, j, None], choices[chosen, j, None]
            values = self._actions.scale(j).rounded(starts + fractions * (ends - starts), starts)
            values = values.clamp(starts.minimum(ends), starts.maximum(ends))
            steps[:, :-1, j] = torch.where(is_number[chosen, j, None], values, ends)
        return choices.index_copy(0, chosen, self.best_of(owners[chosen], steps))

    def _nearer(self, owners: Tensor, choices: Tensor, j: int) -> Tensor:
        """Bisection finds one edge. As a model need not be monotone, a scan seeks a nearer one."""
        scale = self._actions.scale(j)
        limits = self.tried(owners, choices).cost * SLACK
        if not scale.is_listed:
            choices = self._bisected(owners, choices, limits, j)
        scanned = self._scanned(owners, choices, limits, j)
        is_open = scanned[:, j] != choices[:, j]
        if scale.is_listed:
            # A proof's value may lie between the data's, where none of those will do.
            is_open = ~(scanned[:, j, None] == scale.grid).any(1) & ~self._engine.is_category[j]
        chosen = is_open.nonzero()[:, 0]
        edges = self._bisected(owners[chosen], scanned[chosen], limits[chosen], j)
        return scanned.index_copy(0, chosen, edges)

    def _scanned(self, owners: Tensor, choices: Tensor, limits: Tensor, j: int) -> Tensor:
        """The nearest value of the grid that will do, on either side of the row's."""
        scale = self._actions.scale(j)
        if not len(scale.grid):
            return choices
        grid = scale.position(scale.grid)
        starts, ends = scale.position(self._rows[owners, j]), scale.position(choices[:, j])
        radii = (ends - starts).abs().nan_to_num(0.0)
        low = torch.searchsorted(grid, starts - radii, right=True)
        high = torch.searchsorted(grid, starts + radii)
        if scale.is_listed:
            # The next listed value beyond a proof's is better than that value itself.
            is_between = ~(ends[:, None] == grid).any(1) & (radii > 0)
            low = (low - (is_between & (ends < starts)).long()).clamp(min=0)
            high = (high + (is_between & (ends > starts)).long()).clamp(max=len(grid))
        sizes = (high - low).clamp(min=0)
        if self._line_searches is not None and not scale.is_listed:
            long = (sizes > _FEW_SCANNED).nonzero()[:, 0]
            line = grid[low[long]], grid[high[long] - 1]
            sizes[long] *= self._may_overturn(owners[long], choices[long], j, *line)
        turns = self._count(max(1, min(_SCANNED, int(sizes.max()))))
        places = low[:, None] + turns * sizes.clamp(min=_SCANNED)[:, None] // _SCANNED
        units = (turns < sizes[:, None]).flatten().nonzero()[:, 0]
        places = places.clamp(max=len(grid) - 1)

        def make(chosen: Tensor) -> tuple[Tensor, Tensor]:
            mine = units[chosen] // len(turns)
            points = choices[mine]
            points[:, j] = scale.grid[places.flatten()[units[chosen]]]
            return owners[mine], points

        costs = torch.full_like(places.flatten(), torch.inf, dtype=torch.float64)
        costs = costs.index_copy(0, units, self._trials(len(units), make).cost)
        holds = costs.reshape(places.shape) <= limits[:, None]
        apart = (grid[places] - starts[:, None]).abs().masked_fill(~holds, torch.inf)
        nearest = scale.grid[places.gather(1, apart.argmin(1, keepdim=True))[:, 0]]
        choices = choices.clone()
        choices[:, j] = torch.where(holds.any(1), nearest, choices[:, j])
        return choices

    @cached_property
    def _line_searches(self) -> tuple[TreeVerifier, RowSearches] | None:
        """On trees, one proof costs as much as a few points of a scan, and spares most scans."""
        prover = self._engine.complete_prover
        if prover is None or not isinstance(prover.verifier, TreeVerifier):
            return None
        constraints = decision_of(self._game).constraints(self._outcomes, prover.verifier.link)
        return prover.verifier, RowSearches(prover.verifier, constraints)

    def _may_overturn(
        self, owners: Tensor, choices: Tensor, j: int, low: Tensor, high: Tensor
    ) -> Tensor:
        """False where it is proved that no value of `j` from `low` to `high` will do."""
        from xai_torch.verification.branching import NONE

        assert self._line_searches is not None
        verifier, searches = self._line_searches
        points = self._actions.followed(choices, self._rows[owners], self._movable[owners])[0]
        regions = verifier.lines(points.cpu().numpy(), j, low.cpu().numpy(), high.cpu().numpy())
        found = searches.run(owners.cpu().numpy(), regions, np.full(len(owners), _LINE_NODES))
        is_open = to_device(found.verdicts != NONE, points)
        return is_open | self._actions.may_lead(points, choices, j)

    def _bisected(self, owners: Tensor, choices: Tensor, limits: Tensor, j: int) -> Tensor:
        scale, data = self._actions.scale(j), self._engine.data_marginals
        starts, ends = self._rows[owners, j], choices[:, j]
        top, bottom = scale.step(ends - starts)
        signs = (ends - starts).sign()
        # In steps from 0, counted in the change's direction. Those between are still to be tried.
        close = (signs * starts * bottom / top).floor()
        far = (signs * ends * bottom / top - 1e-6).ceil()
        least, greatest = data.least[j].minimum(starts), data.greatest[j].maximum(starts)

        def moved(chosen: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
            values = scale.multiple(signs[chosen] * steps, (top[chosen], bottom[chosen]))
            points = choices[chosen]
            points[:, j] = values.clamp(least[chosen], greatest[chosen])
            trials = self.tried(owners[chosen], points)
            holds = (trials.cost <= limits[chosen]) & trials.is_firm
            return choices.index_copy(0, chosen[holds], points[holds]), holds

        choices = moved(self._count(len(owners)), far)[0]
        middle = ((close + far) / 2).floor()
        while len(chosen := ((close < middle) & (middle < far)).nonzero()[:, 0]):
            choices, holds = moved(chosen, middle[chosen])
            far = far.index_copy(0, chosen[holds], middle[chosen[holds]])
            close = close.index_copy(0, chosen[~holds], middle[chosen[~holds]])
            middle = ((close + far) / 2).floor()
        return choices
