"""`LogicSHAP`: Shapley values that obey the domain's rules."""

import warnings
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property
from numbers import Number
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.core.explainer import Explainer, following
from xai_torch.core.game import Game
from xai_torch.core.players import PlayersLike
from xai_torch.data.infinities import finite_only
from xai_torch.data.layouts import Encoded, Table
from xai_torch.devices import to_device
from xai_torch.distributions.base import Distribution
from xai_torch.distributions.baseline import chosen_distribution
from xai_torch.distributions.draws import stream
from xai_torch.distributions.joint import is_joint, learned
from xai_torch.errors import (
    InputError,
    printable_lines,
    require_choice,
    require_count,
    require_number,
)
from xai_torch.host_jobs import host_twin, moved
from xai_torch.models.bags import OneRow, entries_baseline
from xai_torch.models.box import encode, encode_data
from xai_torch.models.cuts import require_no_bypass
from xai_torch.models.probes import spread_rows
from xai_torch.models.wrapping import box_for_target
from xai_torch.rules.language import Rules, RulesLike, split_rules
from xai_torch.rules.values import ValueRules, box_under_rules
from xai_torch.shapley.coalitions import EMPTY, FULL, default_budget
from xai_torch.shapley.interactions import Interactions
from xai_torch.shapley.membership import clauses_by_rule, infeasible_share, named_players
from xai_torch.shapley.result import Attribution, Comparison, agreement, close_gap, residual_of
from xai_torch.shapley.solver import DRAWS, Setup, Solver
from xai_torch.shapley.value_functions import MEAN_ROWS, Batch
from xai_torch.wording import counted

_VALUES = ("marginal", "knn", "kernel", "gaussian", "copula", "joint", "abductive")
_DESIGNS = ("auto", "flips", "gibbs")
_CHEAP_BUDGET = 256
_JOINT_DRAWS = 256
_TRIES = 8
_TYPICAL_COALITIONS = 1024
_OUTSIDE = (
    "The ordinary values step outside the rules, so the model was also asked about impossible rows."
)


class LogicSHAP(Explainer):
    """Split the gap between a row's prediction and the average among the row's players.

    Without rules these are ordinary SHAP values (Lundberg and Lee, arXiv 1705.07874). The
    abductive game is that of Letoffe, Huang and Marques-Silva (arXiv 2405.00076).

    Args:
        model: Any model that `wrap` takes, or what it returns.
        data: Rows like those that the model was trained on.
        players: Groups of columns, as in `{"income": ["wage", "bonus"]}`, or an `xt.Players`. The
            values are those of the game among the groups. By default each column is a player.
        rules: Rules on values keep impossible rows from the model. Rules on membership say which
            players may be known together.
        value: The value function: `"marginal"`, `"knn"`, `"kernel"`, `"gaussian"`, `"copula"`,
            `"joint"` (conditional on the known players, by a distribution that is learned from
            `data`), `"abductive"`, an `xt.Distribution`, or a sampler `f(rows, known, noise)` that
            gives `[rows, draws, features]`.
        distribution: `"joint"` or an `xt.Distribution`, the same as passing it as `value`.
        baseline: A fixed value for absent players: a number, one input, `"mean"` or `"blur"`.
        background: By default absent players come from all of `data`: exactly for a booster's raw
            output, and else by a stratified sample. A number takes a simple random sample of it,
            and a table takes its place. It is also the number of draws from a distribution: by
            default 100, and 256 from `"joint"`.
        budget: Coalitions for each row of a background that you chose, `max(2048, 16 p)` by
            default. If all feasible ones fit, none is sampled. With the default background, a row
            costs at most 100 times as many calls. A costly model gets fewer of both by default,
            and a `budget` is then about its calls for each row.
        design: The estimator. `"flips"` samples as under membership rules also without any, and
            `"gibbs"` forces that fallback.
        neighbours: How many rows `"knn"` averages.
        bandwidth: Of `"kernel"`, in standard deviations.
        output: What the model's outputs are, as in `wrap`.
        target: The class or output to explain. By default the second of two classes, each row's
            predicted one among more, and a regressor's first output.
        scale: `"raw"` for the model's own outputs, or `"probability"`.
        random_state: The seed of all sampling.
        progress: Whether to show a progress bar; by default only in a terminal or a notebook.

    Example:
        >>> shap = xt.LogicSHAP(model, X, players={"money": ["income", "debt"]}, background=20)
        >>> result = shap.explain(X[:2])
        >>> result.feature_names, result.values.shape
        (['age', 'money', 'housing'], torch.Size([2, 3]))
    """

    # What is made in inference mode could never take part in a gradient.
    @torch.inference_mode(False)
    def __init__(
        self,
        model: Any,
        data: Table,
        *,
        players: PlayersLike = None,
        rules: RulesLike = None,
        value: str | Distribution | Callable[[Tensor, Tensor, Tensor], Any] = "marginal",
        distribution: str | Distribution | None = None,
        baseline: Any = None,
        background: int | Table | None = None,
        budget: int | None = None,
        design: str = "auto",
        neighbours: int = 50,
        bandwidth: float = 0.25,
        output: str | None = None,
        target: Any = None,
        scale: str = "raw",
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        is_table = not isinstance(background, Number | None)
        _require_one_kind_of_absence(value, distribution, baseline, is_table)
        require_choice("design", design, _DESIGNS)
        require_count("budget", 1 if budget is None else budget, 1)
        require_count("neighbours", neighbours, 1)
        require_number("bandwidth", bandwidth, "[1e-6, 1e6]")
        require_count("random_state", random_state, 0)
        box = box_under_rules(model, data, rules, output)
        if target is not None or value == "abductive":
            box = box_for_target(box, target)
        if value in ("knn", "kernel", "gaussian", "copula", "abductive"):
            require_no_bypass(box.schema, f"value={value!r}")
        game_asked = None if value == "marginal" else value
        others = players, rules or None, game_asked, distribution, background
        if empty := entries_baseline(box, baseline, *others):
            baseline, self._by_entries = empty, True
        on_values, on_membership = split_rules(rules)
        value_rules = ValueRules(on_values, box.schema)

        tables = {"data": encode_data(box, data)}
        possible, dropped = value_rules.possible_rows(tables["data"], "data")
        pool = possible
        count: Any = background
        if is_table:
            box.schema.require_no_bag("A table as `background`")
            tables["background"] = encode(box, background)
            require_count("background's number of rows", len(tables["background"]), 1)
            pool, dropped = value_rules.possible_rows(tables["background"], "background")
            count = len(pool)
        elif background is not None:
            require_count("background", background, 1)
        elif is_joint(distribution or value):
            count = _JOINT_DRAWS
        elif len(pool) <= DRAWS or box.schema.is_bag:
            # So few rows are their own best sample, and a bag's rows need none.
            count = DRAWS

        given = learned(distribution or value, box.schema, possible)
        chosen = chosen_distribution(given, baseline, box, Encoded(possible))
        game = Game(box, players, chosen, target, value_rules, scale=scale)
        if chosen is not None:
            value = "distribution"
            count = 1 if chosen.is_constant else count
            if chosen.is_constant and not chosen.is_conditional:
                # As one background row, so that the exact algorithms for trees apply.
                value, pool = "marginal", _possible_baseline(game, random_state)
        assert not isinstance(value, Distribution)
        keeps_outputs = value in ("knn", "kernel") or (value == "marginal" and count is None)
        super().__init__(game, tables, possible, keeps_outputs)

        # As for reasons, the abductive game's domain is that of all the data.
        fitted = tables["data"] if value == "abductive" else possible
        self._setup = Setup(
            value, fitted, pool, count, neighbours, bandwidth, random_state, background is None
        )
        self._budget, self._design = budget, design
        self._membership = clauses_by_rule(on_membership, game)
        plan = None if self._by_entries else self._solver.estimator.plan
        cautions = [] if plan is None else plan.warnings(self._solver.reduced, game.players.names)
        if value == "knn" and neighbours >= len(pool):
            cautions.append(
                f"neighbours={neighbours} takes in all {len(pool)} rows, so all features get one "
                "value. Use fewer."
            )
        for message in cautions:
            warnings.warn(printable_lines(message), stacklevel=4)
        self._notes = (*dropped, *cautions)

    def explain(
        self, rows: Table, *, target: Any = None, differentiable: bool = False
    ) -> Attribution:
        """Compute each row's Shapley values.

        Args:
            rows: The rows to explain, with the same columns as `data`.
            target: The class or output for this call: one, or one for each row.
            differentiable: Whether the values have gradients to the model's parameters and to
                tensors in `rows`, as for a loss. Without a `budget` they then take about 200 calls
                for a row, and at least two for each player and background row.

        Returns:
            An `Attribution`, whose `values` are `[n, p]`.

        Example:
            >>> shap = xt.LogicSHAP(model, X, background=20)
            >>> shap.explain(X[:2], target=[0, 1]).target.tolist()
            [0, 1]
        """
        box, value = self._box, self._setup.value
        if differentiable and box.core.why_no_gradients:
            raise InputError(
                f"differentiable=True needs gradients, but {box.name} {box.core.why_no_gradients}. "
                "Pass a torch module, or a function with tensors as `data`."
            )
        if differentiable and value in ("knn", "kernel", "abductive"):
            raise InputError(
                "differentiable=True needs a game that runs the model on the row's own values, "
                f'unlike value={value!r}. Use "marginal", "gaussian", "copula" or "joint".'
            )
        if target is not None and self._has_game_for_each_target:
            result: Attribution = self._explain_by_target(
                rows, target, differentiable=differentiable
            )
            return result
        traces = bool(differentiable) and torch.is_grad_enabled()
        encoded = self._encode(rows, traces)
        if twin := host_twin(self, len(encoded)):
            return moved(twin.explain(Encoded(encoded), target=target), encoded.device)
        is_loss = differentiable and self._budget is None
        solver = self._solver.for_losses if is_loss else self._solver
        return solver.attribution(encoded, self._progress, self._notes, traces, target)

    def interactions(self, rows: Table, *, target: Any = None) -> Interactions:
        """Split each row's Shapley values into main effects and signed interactions of pairs.

        Where `explain` reads a sum of trees, they are read from the same leaves, for the same
        background. Otherwise they are exact if all coalitions fit the `budget`, and else fitted to
        that many, and to each player alone and each player left out.

        Args:
            rows: The rows to explain, with the same columns as `data`.
            target: The class or output for this call: one, or one for each row.

        Returns:
            `Interactions`, whose `values` are `[n, p, p]`. Its `attribution` is what `explain`
            returns.

        Example:
            >>> xt.LogicSHAP(model, X, background=20).interactions(X[:2]).values.shape
            torch.Size([2, 4, 4])
        """
        if self._membership:
            raise InputError(
                "Interactions compare coalitions with both players, either and neither, which "
                f"rules with known(...) can forbid: {self._membership[0][0]}. Leave those rules "
                "out, or join players that are known together with `players=`."
            )
        if target is not None and self._has_game_for_each_target:
            result: Interactions = self._explain_by_target(rows, target, "interactions")
            return result
        encoded = self._encode(rows)
        if twin := host_twin(self, len(encoded)):
            return moved(twin.interactions(Encoded(encoded), target=target), encoded.device)
        result = self._solver.interactions(encoded, self._progress, self._notes, target)
        return replace(result, attribution=result.attribution._stating(self._box.outputs))

    def compare(self, rows: Table) -> Comparison:
        """Put the values without the rules beside those with them.

        The ordinary side does ask the model about impossible rows.

        Args:
            rows: The rows to explain.

        Returns:
            A `Comparison`, whose text and frame name the rules behind each change.

        Example:
            >>> shap = xt.LogicSHAP(model, X, rules="known(debt) -> known(income)", background=20)
            >>> shap.compare(X[:2]).change.shape
            torch.Size([2, 4])
        """
        return self._comparison(self.explain(rows))

    def two_stage(self, rows: Table, *, top_rows: int = 10, top_features: int = 10) -> Attribution:
        """Compute cheap ordinary values for all rows, then rule-aware ones where they matter.

        Args:
            rows: The rows to explain.
            top_rows: So many are refined: those whose ordinary values are largest on the players
                that rules name.
            top_features: So many players get a sampled budget: the largest on those rows, with
                those that rules name first.

        Returns:
            An `Attribution`, whose `refined` says which values are rule-aware.
        """
        require_count("top_rows", top_rows, 1)
        require_count("top_features", top_features, 1)
        encoded, p = self._encode(rows), len(self._game.players)
        budget = min(self._budget or default_budget(p), max(_CHEAP_BUDGET, 4 * p))
        cheap = Solver(self._without_rules, self._setup, [], budget, "auto")
        first = cheap.attribution(encoded, self._progress)

        named = [player for players in self._rule_players for player in players]
        is_named = to_device(np.isin(np.arange(p), named), encoded)
        sizes = first.values.abs()
        weights = (sizes * (is_named | ~is_named.any())).sum(1)
        chosen = weights.argsort(descending=True, stable=True)[:top_rows]
        order = sizes[chosen].sum(0).argsort(descending=True, stable=True)
        order = order[is_named[order].long().argsort(descending=True, stable=True)]
        wanted = order[:top_features].tolist()

        solver = Solver(
            self._game, self._setup, self._membership, self._budget, self._design, wanted
        )
        notes = [*self._notes, _OUTSIDE] if self._game.rules else self._notes
        second = solver.attribution(encoded[chosen], self._progress, notes)
        return _merged(first, second, chosen, wanted, solver)

    def check_ends(self, rows: Table) -> pd.DataFrame:
        """Check the game's two ends against the data's mean output and the prediction.

        Args:
            rows: The rows whose games are checked.

        Returns:
            A line for each row: the `empty` coalition's value beside the `data_mean` and its
            `sampling_error`, and the unpinned `full` one's beside the `prediction`.
        """
        if self._by_entries and self._options["baseline"] is None:
            # Only the game on the whole table has ends that could miss.
            whole: Self = self._rebuilt(self._box, background=DRAWS)
            return whole.check_ends(rows)
        if self._game.distribution is not None and self._game.distribution.is_constant:
            raise InputError(
                "With a baseline nothing is sampled, and the game need not start from the data's "
                "mean. Its ends are `base_values` and `predictions` in what `explain` returns."
            )
        require_no_bypass(self._box.schema, "the data's mean output")
        encoded = self._encode(rows)
        with self._game.job() as game:
            outputs, decisions = game.predictions(encoded)
        targets = game.target.targets(decisions)
        batch = Batch(encoded, targets, game.target.read(outputs, targets))
        ends = self._solver.ends(batch)
        raw, _ = game.table_outputs(spread_rows(self._setup.data, MEAN_ROWS))
        scores, size = game.target.columns(raw), min(self._solver.value.size, MEAN_ROWS)
        columns = {
            "empty": ends[:, EMPTY],
            "data_mean": scores.mean(0)[targets],
            "sampling_error": scores.std(0, correction=0)[targets] / size**0.5,
            "full": ends[:, FULL],
            "prediction": batch.predictions,
        }
        return pd.DataFrame({name: column.cpu().numpy() for name, column in columns.items()})

    def robustness(self, rows: Table, *, noise: float = 0.02, repeats: int = 5) -> pd.DataFrame:
        """Measure how each row's values agree with those of nearby possible rows.

        Args:
            rows: The rows to explain.
            noise: On each number, in its standard deviations.
            repeats: How many nearby rows are averaged.

        Returns:
            A line for each row, with `relative_change`, `rank_correlation`, `same_sign`,
            `same_top_3` and `prediction_change`.
        """
        require_number("noise", noise, "(0, inf)")
        require_count("repeats", repeats, 1)
        encoded, setup = self._encode(rows), self._setup
        original = self._solver.attribution(encoded, self._progress)
        frames = []
        for repeat in range(repeats):
            random = stream(setup.seed, "robustness", repeat)
            moved = _nudged(encoded, setup.data, self._game.rules, noise, random)
            near = self._solver.attribution(moved, self._progress)
            change = (near.predictions - original.predictions).abs().cpu().numpy()
            frame = agreement(near.values, original.values).assign(prediction_change=change)
            # Values for another class are not the same numbers moved.
            frames.append(frame.mask(pd.Series(near.target != original.target), axis=0))
        means = pd.concat(frames).groupby(level=0).mean()
        return means.rename(columns={"relative_error": "relative_change"})

    @cached_property
    def _solver(self) -> Solver:
        """Planning for all columns takes long, and rows that go by their entries need none."""
        return Solver(self._game, self._setup, self._membership, self._budget, self._design)

    def _on_entries(self, one: OneRow) -> Self:
        """For one row of a bag.

        Planning the coalitions takes ten times as long as using them. So the last plan is kept, and
        serves the next row with as many entries, whose baseline is the same.
        """
        last = self._siblings.get("entries")
        is_alike = last is not None and len(last._game.players) == one.row.shape[1]
        if last is None or not is_alike or one.box.core.used_features is not None:
            fresh: Self = self._class(one.box, one.ends, **one.options(self._options))
            if one.box.core.used_features is None and not self._has_game_for_each_target:
                self._siblings["entries"] = fresh
            return fresh
        other = copy(last)
        other._box, other._siblings = one.box, {}
        other._game = last._game.using(box=one.box, players=one.box.schema.partition)
        other._solver = copy(last._solver)
        other._solver.game = other._game
        vars(other._solver).pop("_for_pairs", None)
        return other

    @property
    def _serves_any_weights(self) -> bool:
        box = self._box
        is_live = box.source is None and not box.core.why_no_gradients and self._budget is None
        return is_live and not self._solver.for_losses.value.is_stratified

    @property
    def _has_game_for_each_target(self) -> bool:
        outputs = self._box.outputs
        return outputs.depends_on_target or self._setup.value == "abductive"

    @property
    def _without_rules(self) -> Game:
        return self._game.using(rules=ValueRules(Rules(), self._box.schema))

    @cached_property
    def _ordinary(self) -> Solver:
        """The same game and background without the rules, so that a change is the rules' doing."""
        ruled, p = self._solver, len(self._game.players)
        if not (self._game.rules or self._membership):
            return ruled
        budget = self._budget or default_budget(p)
        if ruled.value.is_stratified:
            budget = min(budget, DRAWS * budget // ruled.value.size)
        budget = max(budget, 4 * p)
        return Solver(self._without_rules, self._setup, [], budget, "auto", beside=ruled)

    @property
    def _rule_players(self) -> list[list[int]]:
        game = self._game
        on_values = [game.players.owning(formula.features) for formula in game.rules.formulas]
        return on_values + [named_players(clauses) for _, clauses in self._membership]

    @following
    def _comparison(self, ruled: Attribution) -> Comparison:
        rows, names = ruled.rows, ruled.feature_names
        value = self._ordinary.value
        # Their sizes are spread evenly, as Shapley's weights spread them.
        chances = (np.arange(_TYPICAL_COALITIONS)[:, None] + 0.5) / _TYPICAL_COALITIONS
        random = stream(self._setup.seed, "comparison")
        coalitions = random.random((len(chances), len(names))) < chances
        with self._game.job() as game:
            on_values = value.broken_shares(game, rows, to_device(coalitions, rows))
        infeasible = [infeasible_share(clauses, coalitions) for _, clauses in self._membership]
        on_membership = rows.new_tensor(infeasible).expand(len(rows), -1)
        notes = ["Both sides have the same game and background."]
        if game.rules and value.calls:
            notes.append(_OUTSIDE)
        rules = [*game.rules.rules, *(rule for rule, _ in self._membership)]
        return Comparison(
            schema=ruled.schema,
            players=ruled.players,
            rows=rows,
            target=ruled.target,
            predicted_class=ruled.predicted_class,
            notes=tuple(notes),
            ordinary=self._ordinary.attribution(rows, self._progress),
            ruled=ruled,
            rules=[rule.statement for rule in rules],
            rule_features=[[names[j] for j in players] for players in self._rule_players],
            broken=torch.cat([on_values[:, :-1], on_membership], 1),
            impossible=on_values[:, -1],
        )

    @following
    def _second_estimate(self, first: Attribution) -> Attribution:
        """The same game from another seed, and with no exact algorithm for trees."""
        setup = replace(self._setup, seed=self._setup.seed + 1)
        solver = Solver(
            self._game, setup, self._membership, self._budget, self._design, reads_trees=False
        )
        return solver.attribution(first.rows, progress=False)


def _require_one_kind_of_absence(
    value: Any, distribution: Any, baseline: Any, has_table: bool
) -> None:
    if not (callable(value) or isinstance(value, Distribution)):
        require_choice("value", value, _VALUES)
    if not (isinstance(distribution, Distribution | type | None) or is_joint(distribution)):
        found = repr(distribution) if isinstance(distribution, str) else type(distribution).__name__
        raise InputError(
            f'`distribution` is an xt.Distribution or "joint", not {found}. Name another game '
            "with `value=`, and pass a table of rows as `background=`."
        )
    is_given = {
        "`value`": value != "marginal",
        "`distribution`": distribution is not None,
        "`baseline`": baseline is not None,
    }
    given = [name for name, flag in is_given.items() if flag]
    # The other value functions take their rows, or their number of draws, from that table.
    is_drawn = isinstance(value, Distribution) or is_joint(value)
    if has_table and (is_drawn or (given and value == "marginal")):
        given.append("a table as `background`")
    if len(given) > 1:
        raise InputError(
            f"{given[0]} and {given[1]} both say what an absent player becomes. Pass only one."
        )


def _possible_baseline(game: Game, seed: int) -> Tensor:
    """`[1, d]` the one draw of a constant distribution."""
    row = game.draw(1, stream(seed, "game"))
    assert isinstance(row, Tensor)
    if not game.rules.obeyed(row).all():
        rule = game.rules.rules[int(game.rules.broken(row)[0].long().argmax())]
        raise InputError(
            f"The baseline breaks the rule {rule}, so the model may not be asked about it. "
            "Pass a baseline that obeys the rules."
        )
    return row


def _merged(
    first: Attribution, second: Attribution, rows: Tensor, wanted: list[int], solver: Solver
) -> Attribution:
    """`second` is of these `rows`. If it was sampled, it has values for the `wanted` alone."""
    index = solver.reduced.index
    is_settled = np.isin(index, [-1, *index[wanted]]) | np.isin(second.status, ["no_pair"])
    is_settled |= second.exact
    is_new = to_device(is_settled, rows)
    closes_gap = solver.closes_gap(second.design)
    raw = torch.where(is_new, second.raw_values, first.values[rows])
    values = close_gap(raw, second.predictions - second.base_values) if closes_gap else raw
    new = {
        "values": values,
        "raw_values": raw,
        "stderr": torch.where(is_new, second.stderr, first.stderr[rows]),
        "base_values": second.base_values,
        "predictions": second.predictions,
        "residual": residual_of(values, second.base_values, second.predictions, solver.rounding),
    }
    note = (
        f"The rules were applied to {counted(int(is_settled.sum()), first.players.noun)} of "
        f"{counted(len(rows), 'row')}, as `refined` says, and `status` is about those. All other "
        "values are ordinary ones from a small budget."
    )
    if closes_gap and not is_settled.all():
        note += " On those rows, all values were then scaled to add up."
    refined = torch.zeros_like(first.values, dtype=torch.bool)
    return replace(
        first,
        **{name: getattr(first, name).index_copy(0, rows, part) for name, part in new.items()},
        notes=(note, *second.notes),
        status=second.status,
        exact=first.exact and second.exact,
        design=second.design,
        convergence=second.convergence,
        refined=refined.index_copy(0, rows, is_new.expand(len(rows), -1)),
    )


def _nudged(
    rows: Tensor, data: Tensor, rules: ValueRules, noise: float, random: np.random.Generator
) -> Tensor:
    """Each row with noise on its numbers, within the data's range and the rules; else itself."""
    features = rules.schema.features
    is_number = to_device(np.array([not feature.is_discrete for feature in features]), rows)
    is_whole = to_device(np.array([feature.whole for feature in features]), rows)
    finite = finite_only(data)
    deviation = (finite - finite.nanmean(0)).square().nanmean(0).sqrt().nan_to_num(0.0)
    scale = noise * deviation * is_number
    moved = rows[:, None] + scale * to_device(random.standard_normal((_TRIES, len(features))), rows)
    moved = torch.where(is_whole & (scale > 0), moved.round(), moved)
    least = data.nan_to_num(torch.inf).amin(0).minimum(rows)
    greatest = data.nan_to_num(-torch.inf).amax(0).maximum(rows)
    tried = torch.cat([moved.clamp(least[:, None], greatest[:, None]), rows[:, None]], 1)
    return tried.take_along_dim(rules.obeyed(tried).long().argmax(1)[:, None, None], 1)[:, 0]
