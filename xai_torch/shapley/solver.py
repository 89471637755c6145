"""From `LogicSHAP`'s arguments to a value function and an estimator, and from rows to values."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xai_torch.blocks import block_size, blocks_of, grouped, joined_each
from xai_torch.core.game import Game
from xai_torch.data.feature_box import differs
from xai_torch.devices import to_device
from xai_torch.distributions.baseline import require_other_input
from xai_torch.distributions.conditional import ConditionalNormal, Sampler
from xai_torch.distributions.draws import stream
from xai_torch.distributions.joint import Joint
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError
from xai_torch.models.cost import affordable_calls
from xai_torch.progress import progress_bar
from xai_torch.rules.language import Clauses, Rule
from xai_torch.shapley import trees
from xai_torch.shapley.abductive import AbductiveValue
from xai_torch.shapley.backgrounds import GROUPS, Sample, sample_of_levels
from xai_torch.shapley.coalitions import Plan, default_budget, paired_sampling, plan, require_budget
from xai_torch.shapley.estimators import (
    Estimate,
    Estimator,
    LeafMaskPermutations,
    LeafMasks,
    Permutations,
    SharedCoalitions,
    ShuffledCoalitions,
)
from xai_torch.shapley.interactions import Interactions
from xai_torch.shapley.membership import ReducedGame
from xai_torch.shapley.pairs import PairEstimator
from xai_torch.shapley.result import Attribution, residual_of
from xai_torch.shapley.rotating import RotatingValue
from xai_torch.shapley.value_functions import (
    Batch,
    DrawnValue,
    JointValue,
    MarginalValue,
    NeighbourValue,
    ValueFunction,
    used_players,
)

# Of a distribution, by default. As many background rows with the whole budget are a row's cost.
DRAWS = 100
# So many draws leave about 3% of error on real tables.
_STRATIFIED_ROWS = 768
# Under rules, this many sampled coalitions leave less error than the background rows that the rest
# of the budget buys.
_COALITIONS, _COALITIONS_A_PLAYER = 512, 32
_MOST_BLOCK_ROWS = 2048
# Usual values that take more calls for a row give way, in a loss, to ones that take about so few.
_MOST_LOSS_CALLS, _LOSS_CALLS = 512, 192
# For a costly model: the fewest draws that show their own spread, and the fewest with which all
# coalitions are listed. Each background row that takes turns costs a call of its own.
_LEAST_DRAWS, _ROWS_OF_LISTED, _CALLS_A_ROTATING_ROW = 4, 8, 12
# With more players, as for pixels, permutations err less if so many background rows can have one.
_MANY_PLAYERS, _LEAST_ORDERS = 256, 32


@dataclass(frozen=True)
class Setup:
    """The arguments that hold with and without the rules.

    Attributes:
        value: The value function's name, or a sampler. `"distribution"` stands for the game's.
        data, pool: The possible rows of the data, and those that a background is taken from.
        count: The background's size. None asks for all of the pool, or a sample that stands for it.
        is_default: Whether the user left that size open.
    """

    value: str | Callable[..., Any]
    data: Tensor
    pool: Tensor
    count: int | None
    neighbours: int
    bandwidth: float
    seed: int
    is_default: bool

    def value_function(self, game: Game) -> ValueFunction:
        """Any but the marginal one, whose background depends on the estimator."""
        schema, pool = game.box.schema, self.pool
        random, size = stream(self.seed, "game"), self.count or DRAWS
        if self.value == "abductive":
            return AbductiveValue(game, Marginals(schema, self.data))
        if self.value in ("knn", "kernel"):
            count = self.neighbours if self.value == "knn" else None
            return NeighbourValue(game, pool, count, self.bandwidth, random)
        if isinstance(game.distribution, Joint):
            return JointValue(game, self.data, size, random)
        if callable(self.value):
            game = game.using(distribution=Sampler(schema, self.value))
        if self.value not in ("gaussian", "copula"):
            return DrawnValue(game, pool.new_ones(size), random)

        if size < 4:
            raise InputError(
                f"value={self.value!r} needs a background of at least 4, for its number of draws."
            )
        draws, of_rows = size // 2 * 2, stream(self.seed, "background")
        if self.count is None:
            rows, weights = sample_of_levels(schema, pool, draws, of_rows)
        else:
            rows, weights = Sample.simple(pool, size, of_rows).rows, pool.new_ones(draws)
        normal = ConditionalNormal(schema, self.data, rows, is_copula=self.value == "copula")
        game = game.using(distribution=normal)
        return DrawnValue(game, weights, random, together=2, width=pool.shape[1])


def _limit_on_calls(game: Game, setup: Setup, budget: int | None) -> int | None:
    """The calls for one row, if the model is so costly that the usual ones are too many."""
    p, calls = len(game.players), affordable_calls(game.box)
    size = setup.count or DRAWS
    usual = min(size, len(setup.pool)) if setup.value == "marginal" else size
    usual *= min(2**p, budget or default_budget(p))
    if setup.count is None and setup.value == "marginal" and budget is None:
        usual = min(usual, 2 * p * _STRATIFIED_ROWS)
    reads_model = setup.value not in ("knn", "kernel", "abductive")
    return calls if reads_model and game.box.core.flops and calls < usual else None


def _within(calls: int, p: int, setup: Setup, budget: int | None) -> tuple[Setup, int]:
    """The background's size and the coalitions that cost about so many calls."""
    is_open = setup.is_default and setup.count != 1
    draws = 1 if is_open and setup.value == "marginal" else _LEAST_DRAWS
    draws = draws if is_open else setup.count or DRAWS
    budget = budget or min(default_budget(p), max(4 * p, calls // draws))
    if is_open:
        count = min(setup.count or DRAWS, max(_LEAST_DRAWS, calls // min(budget, 2**p)))
        setup = replace(setup, count=count)
    return setup, budget


def _without(found: Estimate, is_idle: Tensor) -> Estimate:
    """A fit leaves noise on idle players. It goes back to the others, so that all still add up."""
    stray = (found.values * is_idle).sum(1, keepdim=True)
    share = stray / (~is_idle).sum(1, keepdim=True).clamp(min=1)
    values = (found.values + share).masked_fill(is_idle, 0.0)
    return found._replace(raw=values, values=values, stderr=found.stderr.masked_fill(is_idle, 0.0))


class Solver:
    """Joins a value function to the estimator that suits it.

    Args:
        membership: The rules on membership, from `clauses_by_rule`.
        wanted: A sampled estimator spends its budget on these players alone.
        beside: Another solver of the same setup, whose background rows this one takes.
        reads_trees: If not, trees are treated like any other model.
    """

    value: ValueFunction

    def __init__(
        self,
        game: Game,
        setup: Setup,
        membership: Sequence[tuple[Rule, Clauses]],
        budget: int | None,
        design: str,
        wanted: Sequence[int] | None = None,
        beside: "Solver | None" = None,
        reads_trees: bool = True,
    ) -> None:
        self._calls = _limit_on_calls(game, setup, budget)
        if self._calls is not None:
            setup, budget = _within(self._calls, len(game.players), setup, budget)
        self.game, self._setup = game, setup
        self._membership, self._has_membership = membership, bool(membership)
        self._has_rules = bool(game.rules or membership)
        value = None if setup.value == "marginal" else setup.value_function(game)
        used = used_players(game) if value is None else value.used
        self.reduced = ReducedGame.of(membership, used)
        self._wanted = None
        if wanted is not None:
            self._wanted = sorted({*self.reduced.index[list(wanted)].tolist()} - {-1})
        self._budget = budget
        # Least squares would smear credit over players that are in no reason.
        self._design = "flips" if (setup.value, design) == ("abductive", "auto") else design

        rotating = None if value is not None or beside is not None else self._rotating()
        if rotating is not None:
            value = rotating.value
        elif value is None and beside is not None:
            value = beside.value
        elif value is None and setup.count is not None:
            is_exact = reads_trees and not self._has_rules and trees.is_sum_of_trees(game)
            value = self._marginal(setup.count, groups=trees.GROUPS if is_exact else GROUPS)
        self.estimator = rotating or self._estimator(value, reads_trees)
        self.value = self.estimator.value

    @property
    def is_costly(self) -> bool:
        """Whether the model's cost has cut the usual number of calls."""
        return self._calls is not None

    @cached_property
    def for_losses(self) -> "Solver":
        """This solver, or one that a training step can afford.

        Its estimator gives exactly 0 to a player that the model ignores. A fit would leave noise
        from the others there, and a penalty on it would bend them.
        """
        setup, count = self._setup, self.reduced.count
        if self.estimator.calls <= _MOST_LOSS_CALLS or count < 3:
            return self
        draws = setup.count
        if setup.is_default and draws != 1:
            draws = max(2, _LOSS_CALLS // (2 * count) // 2 * 2)
            draws = min(draws, len(setup.pool)) if setup.value == "marginal" else draws
        assert draws is not None
        if setup.value == "marginal" and self._design == "auto" and not self._has_rules:
            cheap = self.with_draws(draws)
        else:
            setup = replace(setup, count=draws, is_default=False)
            budget = max(4 * len(self.game.players), _LOSS_CALLS // draws)
            design = "flips" if self._design == "auto" else self._design
            cheap = Solver(self.game, setup, self._membership, budget, design, reads_trees=False)
        return cheap if cheap.estimator.calls < self.estimator.calls else self

    def with_draws(self, draws: int) -> "Solver":
        """Of the marginal game without rules: two orders on each of so many rows, and no pilot."""
        cheap, value = copy(self), self._marginal(draws)
        cheap.value = value
        cheap.estimator = Permutations(self.game, value, stream(self._setup.seed, "orders"))
        cheap._calls = cheap.estimator.calls
        return cheap

    def attribution(
        self,
        rows: Tensor,
        progress: bool | None,
        notes: Sequence[str] = (),
        traces: bool = False,
        target: Any = None,
    ) -> Attribution:
        return self._solved(self.estimator, rows, progress, notes, traces, target)[0]

    def interactions(
        self, rows: Tensor, progress: bool | None, notes: Sequence[str], target: Any
    ) -> Interactions:
        """Pairs whose lines sum to the values of `attribution`, from the same calls if possible."""
        if isinstance(self.estimator, trees.TreeSHAP):
            read = trees.TreePairs(self.estimator)
            shapley, (indices, errors) = self._solved(read, rows, progress, notes, False, target)
            return Interactions._of(shapley, indices, errors, True, [])
        shared, estimator = self._for_pairs
        shapley, (indices, errors) = shared._solved(estimator, rows, progress, notes, False, target)
        pair_notes = estimator.notes
        if shared is not self:
            shapley = self.attribution(rows, progress, notes, target=target)
        if shared.value is not self.value:
            pair_notes.append(
                f"For the pairs, each averages {shared.value.size:,} background rows."
            )
        exact = shared.estimator.kind == "enumeration"
        if (is_idle := self._idle(rows)) is not None and not exact:
            is_void = is_idle[:, None] | is_idle[..., None]
            is_main = torch.eye(is_idle.shape[1], dtype=torch.bool, device=is_idle.device)
            pairs = indices.masked_fill(is_void | is_main, 0.0)
            indices, errors = pairs + pairs.sum(2).diag_embed(), errors.masked_fill(is_void, 0.0)
        return Interactions._of(shapley, indices, errors, exact, pair_notes)

    @cached_property
    def _for_pairs(self) -> tuple["Solver", PairEstimator]:
        """This solver, or one with listed or paired coalitions that all background rows share."""
        shared, estimator, value = self, self.estimator, self.value
        # A fit needs a coalition of two players whose complement has two as well.
        is_too_small = isinstance(value, RotatingValue) and self.reduced.count < 4
        if not isinstance(estimator, SharedCoalitions) or estimator.kind == "flips" or is_too_small:
            budget = self._budget or default_budget(len(self.game.players))
            made = plan(self.reduced, budget, "auto", self._setup.seed, self._setup.pool)
            calls = min(DRAWS * budget, affordable_calls(self.game.box))
            most = max(_LEAST_DRAWS, calls // len(made) // 2 * 2)
            is_default = isinstance(value, MarginalValue) and self._setup.count is None
            if is_too_small:
                value = self._marginal(most)
            elif is_default and value.size > most:
                value = self._marginal(min(most, _STRATIFIED_ROWS), is_stratified=True)
            shared, estimator = copy(self), SharedCoalitions(value, made, False, False)
            shared.estimator, shared.value = estimator, value
        return shared, PairEstimator(self.game, estimator, ~self.reduced.is_null)

    def _solved(
        self,
        estimator: Estimator | PairEstimator | trees.TreePairs,
        rows: Tensor,
        progress: bool | None,
        notes: Sequence[str],
        traces: bool,
        target: Any,
    ) -> tuple[Attribution, list[Tensor]]:
        """The Shapley values, and whatever else the estimator gives."""
        box, kind, made = self.game.box, self.estimator.kind, self.estimator.plan
        if self.game.distribution is None and not traces:
            require_other_input(box.schema, self._setup.pool, rows)
        size = min(_MOST_BLOCK_ROWS, block_size(estimator.cells))
        label, total = "Shapley values", len(rows) * (1 + estimator.calls)
        # An estimator that does not call the model counts rows instead.
        by_calls, by_rows = (progress, False) if estimator.calls else (False, progress)
        with (
            self.game.job(label, by_calls, total, traces) as game,
            progress_bar(label, len(rows), by_rows) as bar,
        ):
            outputs, decisions = game.predictions(rows)
            targets = game.target.targets(decisions, target)
            batch = Batch(rows, targets, game.target.read(outputs, targets))

            def parts(batch: Batch) -> Iterator[Sequence[Tensor]]:
                for block in blocks_of(len(batch.rows), size):
                    part = estimator(game, batch.at(block, batch.shared_target))
                    bar.update(len(part[0]))
                    yield part

            def solve(batch: Batch) -> list[Tensor]:
                return joined_each(parts(batch), len(batch.rows))

            results = self._by_target(solve, batch, is_default=target is None)

        found, others = (
            Estimate(*results[: len(Estimate._fields)]),
            results[len(Estimate._fields) :],
        )
        if kind == "paired" and not traces and (is_idle := self._idle(rows)) is not None:
            found = _without(found, is_idle)
        is_abductive = self._setup.value == "abductive"
        is_baseline = game.distribution is not None and game.distribution.is_constant
        attribution = Attribution(
            schema=box.schema,
            players=game.players,
            rows=rows.detach(),
            target=box.outputs.labels(
                decisions if is_abductive and box.classes is not None else targets
            ),
            predicted_class=game.target.decided(outputs.detach(), decisions, targets),
            notes=(*self._notes(batch), *notes),
            values=found.values,
            raw_values=found.raw,
            # A loss does not pay for a look at the whole table in every step.
            stderr=found.stderr.detach() if traces else self._widened(found.stderr, targets),
            base_values=found.base,
            predictions=found.prediction,
            residual=residual_of(found.values, found.base, found.prediction, self.rounding),
            status=list(self.reduced.status),
            exact=kind in ("trees", "enumeration"),
            design=kind,
            convergence=None if made is None else made.convergence,
            background_rows=self.value.averaged_rows,
            scale="sufficiency" if is_abductive else game.target.scale,
            quantity="the sufficiency for the prediction" if is_abductive else game.target.quantity,
            _start="baseline" if is_baseline else "average",
        )
        return attribution, others

    def _idle(self, rows: Tensor) -> Tensor | None:
        """`[n, p]` the players that equal the baseline, and so change nothing; None without one."""
        value, players = self.value, self.game.players
        if not isinstance(value, MarginalValue) or value.size > 1 or self._has_rules:
            return None
        return ~players.any(differs(rows.detach(), value.sample(None).rows))

    def ends(self, batch: Batch) -> Tensor:
        """`[rows, 2]` the value of the empty and the full coalition, before any pinning."""
        with self.game.job() as game:
            return self._by_target(lambda part: [self.value.ends(game, part)], batch)[0]

    @property
    def rounding(self) -> float:
        """Relative. A model may round one input otherwise in another batch, which leaves a gap."""
        epsilon = self.game.box.outputs.epsilon
        if self._has_membership or self.game.rules:
            # Half precision must not hide what the rules leave.
            epsilon = min(epsilon, torch.finfo(torch.float32).eps)
        return 4 * epsilon

    def closes_gap(self, kind: str) -> bool:
        """Whether the raw values of an estimator of this kind are scaled to add up."""
        may_have_gap = self._has_membership or kind == "flips"
        return may_have_gap and set(self.reduced.status) <= {"ok", "tied"}

    def _estimator(self, value: ValueFunction | None, reads_trees: bool) -> Estimator:
        """Without a `value`, the marginal one over all of the pool."""
        game, pool = self.game, self._setup.pool
        is_marginal = value is None or isinstance(value, MarginalValue)
        if is_marginal and reads_trees and not self._has_rules and trees.is_sum_of_trees(game):
            if isinstance(value, MarginalValue):
                return trees.TreeSHAP(game, value)
            whole = trees.TreeSHAP(game, self._marginal(len(pool)))
            if len(pool) <= whole.enough_draws or whole.patterns is not None:
                return whole
            return trees.TreeSHAP(game, self._marginal(whole.enough_draws, True, trees.GROUPS))
        return self._over_all_rows() if value is None else self._planned(value, self._plan())

    def _rotating(self) -> Estimator | None:
        """For a costly model, if too few background rows could share all coalitions."""
        setup, p, budget = self._setup, len(self.game.players), self._budget
        is_plain = self._design == "auto" and self._wanted is None and not self._has_rules
        if self._calls is None or budget is None or not (is_plain and setup.is_default):
            return None
        draws = max(1, self._calls // min(budget, 2**p))
        is_listed = 2**p <= budget and draws >= _ROWS_OF_LISTED
        if is_listed or draws >= len(setup.pool) or self.reduced.count < p:
            return None
        require_budget(self.reduced, budget, is_sampled=2**p > budget)
        orders = min(max(self._calls, budget) // (4 * p) * 2, _STRATIFIED_ROWS)
        fits = 2 * p * len(self.game.players.ids) <= Permutations.MOST_CELLS
        if p > _MANY_PLAYERS and orders >= _LEAST_ORDERS and fits:
            # A fit would spread the noise of the rows' turns over all players, also idle ones.
            return Permutations(
                self.game, self._marginal(orders, True), stream(setup.seed, "orders")
            )
        random = stream(setup.seed, "coalitions")
        linear = paired_sampling(p, budget, random, setup.pool, is_noisy=True)
        size = max(_ROWS_OF_LISTED, draws * len(linear.coalitions) // _CALLS_A_ROTATING_ROW)
        value = RotatingValue(self.game, setup.pool, setup.seed, size, draws)
        return SharedCoalitions(value, Plan(linear, "paired", 2**p), False, False)

    def _over_all_rows(self) -> Estimator:
        """A row costs no more calls than `DRAWS` background rows with the whole budget."""
        game, budget = self.game, self._budget
        p, count = len(game.players), self.reduced.count
        usual = default_budget(p)
        allowed = budget or usual
        enough = max(DRAWS, _STRATIFIED_ROWS * allowed // usual)
        # A budget that was chosen to hold every coalition asks for them all.
        is_listed = count < 3 or (budget is not None and 2**count <= budget)
        fits = 2 * count * len(game.players.ids) <= Permutations.MOST_CELLS
        if fits and self._design == "auto" and not (self._has_rules or is_listed):
            require_budget(self.reduced, allowed, is_sampled=budget is not None)
            calls = DRAWS * min(allowed, 2**count)
            value = self._marginal(min(enough, calls // (2 * count - 2)) // 2 * 2, True)
            random, masks = stream(self._setup.seed, "orders"), LeafMasks.of(game.box)
            if masks is None:
                return Permutations(game, value, random)
            return LeafMaskPermutations(game, value, random, masks)

        made = self._plan(budget or min(usual, max(_COALITIONS, _COALITIONS_A_PLAYER * p)))
        if made.kind == "enumeration" and budget is None:
            size = DRAWS
        else:
            size = min(enough, DRAWS * allowed // len(made)) // 2 * 2
        return self._planned(self._marginal(size, size < len(self._setup.pool)), made)

    def _plan(self, sample_size: int | None = None) -> Plan:
        seed, like = self._setup.seed, self._setup.pool
        budget = self._budget or default_budget(len(self.game.players))
        # A small net's interactions are dense, and looking for triples takes longer than its calls.
        core = self.game.box.core
        is_small_net = core.row_bytes > 0 and not core.flops
        options = self._wanted, sample_size, not is_small_net
        return plan(self.reduced, budget, self._design, seed, like, *options)

    def _planned(self, value: ValueFunction, made: Plan) -> Estimator:
        if isinstance(value, MarginalValue) and made.kind == "paired" and not self._has_rules:
            cells = len(made) * len(self.game.players.ids)
            if value.size > 1 and cells <= ShuffledCoalitions.MOST_CELLS:
                random = stream(self._setup.seed, "orders")
                return ShuffledCoalitions(value, made, ~self.reduced.is_null, random)
        has_all_values = self._wanted is None or made.kind == "enumeration"
        closes_gap = has_all_values and self.closes_gap(made.kind)
        return SharedCoalitions(value, made, self._has_membership, closes_gap)

    def _marginal(
        self, size: int, is_stratified: bool = False, groups: int = GROUPS
    ) -> MarginalValue:
        setup = self._setup
        return MarginalValue(self.game, setup.pool, setup.seed, size, is_stratified, groups)

    def _by_target(
        self, work: Callable[[Batch], list[Tensor]], batch: Batch, is_default: bool = True
    ) -> list[Tensor]:
        """The work's results, done apart for each target that has a background of its own."""
        if not self.value.is_stratified:
            return work(batch)
        index = self.game.target.index
        if (is_default and index is not None) or not len(batch.rows):
            return work(batch._replace(shared_target=index or 0))
        positions, back = grouped(batch.targets.tolist())
        parts = [
            work(batch.at(batch.targets.new_tensor(chosen), target))
            for target, chosen in positions.items()
        ]
        return [torch.cat(pieces)[back] for pieces in zip(*parts, strict=True)]

    def _widened(self, stderr: Tensor, targets: Tensor) -> Tensor:
        # A costly model cannot pay for the pilot behind it.
        missed = self.value.missed_variance() if len(stderr) and not self.is_costly else None
        if missed is None:
            return stderr
        plays = to_device(np.isin(self.reduced.status, ["ok", "tied"]), stderr)
        return (stderr.square() + missed[targets] * plays).sqrt()

    def _notes(self, batch: Batch) -> list[str]:
        notes = self.value.notes(self.game, batch)
        notes.append(f"{' '.join(self.estimator.notes)} ± is one standard error.")
        if self._has_membership:
            notes.append(
                "Rules with known(...) choose the coalitions. They do not keep impossible rows "
                "from the model."
            )
        return notes
