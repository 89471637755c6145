"""`LogicSHAP`: Shapley values that obey the domain's rules."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.core.explainer import Explainer
from xai_torch.core.game import Game
from xai_torch.data.layouts import Table
from xai_torch.distributions.draws import stream, to_device
from xai_torch.errors import (
    InputError,
    printable_lines,
    require_choice,
    require_count,
    require_number,
)
from xai_torch.models.box import encode
from xai_torch.models.probes import spread_rows
from xai_torch.models.targets import Target
from xai_torch.models.wrapping import box_for_target
from xai_torch.rules.boxing import box_under_rules
from xai_torch.rules.language import Rules, RulesLike, split_rules
from xai_torch.rules.membership import clauses_of, features_of
from xai_torch.rules.values import ValueRules
from xai_torch.shapley import measures
from xai_torch.shapley.comparison import (
    Comparison,
    broken_shares,
    infeasible_share,
    typical_coalitions,
)
from xai_torch.shapley.design import EMPTY, FULL
from xai_torch.shapley.games.choice import DRAWS, GAMES, Setup
from xai_torch.shapley.plan import DESIGNS, default_budget, plan_warnings
from xai_torch.shapley.result import Attribution
from xai_torch.shapley.solver import Solver
from xai_torch.shapley.stages import merged

_CHEAP_BUDGET = 256
_MEAN_ROWS = 2**17
_OUTSIDE = (
    "The ordinary values step outside the rules, so the model was also asked about impossible rows."
)


class LogicSHAP(Explainer):
    """Splits the gap between a row's prediction and the average among the row's features.

    Args:
        rules: Rules on values keep impossible rows from the model. Rules on membership say which
            features may be known together.
        value: The game: `"marginal"`, `"knn"`, `"kernel"`, `"gaussian"`, `"copula"`, `"abductive"`, or a sampler
            `f(rows, known, noise)` that gives `[rows, draws, features]`.
        background: By default absent features come from all of `data`: exactly for a booster's raw output, and else
            by a stratified sample. A number takes a simple random sample of it, and a table takes its place. It is
            also the number of draws in the games that draw, 100 by default.
        budget: Coalitions for each row of a background that you chose, `max(2048, 16 d)` by default. If all feasible
            ones fit, none is sampled. With the default background, a row costs at most 100 times as many calls.
        design: `"flips"` samples as under membership rules also without any, and `"gibbs"` forces that fallback.
        neighbours, bandwidth: Of `"knn"`, and of `"kernel"` in standard deviations.
    """

    # What is made in inference mode could never take part in a gradient.
    @torch.inference_mode(False)
    def __init__(
        self,
        model: Any,
        data: Table,
        *,
        rules: RulesLike = None,
        value: str | Callable[[Tensor, Tensor, Tensor], Any] = "marginal",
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
        require_choice("value", "marginal" if callable(value) else value, GAMES)
        require_choice("design", design, DESIGNS)
        require_count("budget", 1 if budget is None else budget, 1)
        require_count("neighbours", neighbours, 1)
        require_number("bandwidth", bandwidth, "[1e-6, 1e6]")
        require_count("random_state", random_state, 0)
        box = box_under_rules(model, data, rules, output)
        if target is not None or value == "abductive":
            box = box_for_target(box, target)
        self._box, self._budget, self._design, self._progress = box, budget, design, progress
        self._rules = split_rules(rules)
        value_rules, is_table = (
            ValueRules(self._rules[0], box.schema),
            not isinstance(background, Number | None),
        )
        everything = encode(box, data)
        possible, dropped = value_rules.possible_rows(everything, "data")
        tables = {"data": everything}
        count: Any = background
        if is_table:
            tables["background"] = encode(box, background)
            require_count("background's number of rows", len(tables["background"]), 1)
            pool, dropped = value_rules.possible_rows(tables["background"], "background")
            count = len(pool)
        else:
            require_count("background", 1 if background is None else background, 1)
            pool = possible
            # So few rows are their own best sample.
            count = DRAWS if background is None and len(pool) <= DRAWS else background
        keeps_outputs = value in ("knn", "kernel") or (value == "marginal" and count is None)
        readout = Target(box.outputs, target, scale)
        game = Game(box, target=readout, rules=value_rules)
        super().__init__(game, tables, possible, keeps_outputs)
        # As for reasons, the domain is that of all the data.
        fitted = everything if value == "abductive" else possible
        self._setup = Setup(
            box, readout, value, fitted, pool, count, neighbours, bandwidth, random_state
        )
        self._solver = solver = Solver(self._setup, *self._rules, budget, design)
        plan = solver.route.plan
        cautions = [] if plan is None else plan_warnings(plan, solver.players, box.schema.names)
        if value == "knn" and neighbours >= len(pool):
            cautions.append(
                f"neighbours={neighbours} takes in all {len(pool)} rows, so all features get one value. Use fewer."
            )
        for message in cautions:
            warnings.warn(printable_lines(message), stacklevel=4)
        self._notes = (*dropped, *cautions)

    def explain(self, rows: Table, *, differentiable: bool = False) -> Attribution:
        """If `differentiable`, the values have gradients to the model's parameters and to tensors in `rows`."""
        if differentiable and (cause := self._box.core.why_no_gradients):
            raise InputError(
                f"differentiable=True needs gradients, but {self._box.name} {cause}. "
                "Pass a torch module, or a function with tensors as `data`."
            )
        if differentiable and self._setup.value in ("knn", "kernel", "abductive"):
            raise InputError(
                f"differentiable=True needs a game that runs the model on the row's own values, unlike "
                f'value={self._setup.value!r}. Use "marginal", "gaussian" or "copula".'
            )
        traces = differentiable and torch.is_grad_enabled()
        return self._solver.attribution(
            self._encode(rows, traces), self._progress, self._notes, traces
        )

    def compare(self, rows: Table) -> Comparison:
        """The values without the rules beside those with them, and the rules behind each change."""
        return comparison_with(self, self.explain(rows))

    def two_stage(self, rows: Table, *, top_rows: int = 10, top_features: int = 10) -> Attribution:
        """Cheap ordinary values for all rows, then rule-aware ones where they matter. `refined` says where.

        Args:
            top_rows: The rows whose ordinary values are largest on the features that rules name.
            top_features: The features that are largest on those rows; those that rules name come first.
        """
        require_count("top_rows", top_rows, 1)
        require_count("top_features", top_features, 1)
        encoded, names = self._encode(rows), self._box.schema.names
        budget = min(self._budget or default_budget(len(names)), max(_CHEAP_BUDGET, 4 * len(names)))
        first = Solver(self._setup, Rules(), Rules(), budget, "auto").attribution(
            encoded, self._progress
        )
        is_named = to_device(
            np.isin(np.arange(len(names)), [j for own in self._rule_features for j in own]), encoded
        )
        sizes = first.values.abs()
        chosen = (
            (sizes * (is_named | ~is_named.any()))
            .sum(1)
            .argsort(descending=True, stable=True)[:top_rows]
        )
        order = sizes[chosen].sum(0).argsort(descending=True, stable=True)
        wanted = order[is_named[order].long().argsort(descending=True, stable=True)][
            :top_features
        ].tolist()
        solver = Solver(self._setup, *self._rules, self._budget, self._design, wanted)
        second = solver.attribution(
            encoded[chosen], self._progress, [*self._notes, *[_OUTSIDE] * bool(solver.rules)]
        )
        return merged(first, second, chosen, wanted, solver)

    def check_ends(self, rows: Table) -> pd.DataFrame:
        """For each row, the empty coalition beside the data's mean, and the full one beside the prediction."""
        return ends_of(self, self._encode(rows))

    def robustness(self, rows: Table, *, noise: float = 0.02, repeats: int = 5) -> pd.DataFrame:
        """How each row's values agree, on average, with those after `noise` standard deviations on its numbers."""
        require_number("noise", noise, "(0, inf)")
        require_count("repeats", repeats, 1)
        encoded, setup, frames = self._encode(rows), self._setup, []
        own = self._explained(encoded)
        for repeat in range(repeats):
            random = stream(setup.seed, "robustness", repeat)
            near = self._explained(
                measures.nudged(encoded, setup.data, self._solver.rules, noise, random)
            )
            moved = (near.predictions - own.predictions).abs().cpu().numpy()
            frame = measures.agreement(near.values, own.values).assign(prediction_change=moved)
            # Values for another class are not the same numbers moved.
            frames.append(frame.mask(pd.Series(near.target != own.target), axis=0))
        return (
            pd.concat(frames)
            .groupby(level=0)
            .mean()
            .rename(columns={"relative_error": "relative_change"})
        )

    @cached_property
    def _ordinary(self) -> Solver:
        """The same game and background rows without the rules, so that a change is the rules' doing."""
        ruled, d = self._solver, len(self._box.schema.names)
        if not any(self._rules):
            return ruled
        budget = self._budget or default_budget(d)
        if ruled.route.is_stratified:
            budget = min(budget, DRAWS * budget // ruled.route.size)
        return Solver(self._setup, Rules(), Rules(), max(budget, 4 * d), "auto", beside=ruled)

    @property
    def _rule_features(self) -> list[set[int]]:
        on_values = [formula.features for formula in self._solver.rules.formulas]
        return on_values + [features_of(rule, self._box.schema.names) for rule in self._rules[1]]

    def _explained(self, rows: Tensor) -> Attribution:
        return self._solver.attribution(rows, self._progress, self._notes)


def comparison_with(shap: LogicSHAP, ruled: Attribution) -> Comparison:
    rows, names, rules = ruled.rows, ruled.feature_names, shap._solver.rules
    # A stratified sample stands for the data whichever target it was drawn for.
    game = shap._ordinary.game(
        shap._setup.readout.index or 0 if shap._solver.route.is_stratified else None
    )
    coalitions = typical_coalitions(rows, shap._setup.seed)
    on_values = broken_shares(Game(shap._box), game, rules, rows, coalitions)
    known = coalitions.cpu().numpy()
    on_membership = [infeasible_share(clauses_of(rule, names), known) for rule in shap._rules[1]]
    return Comparison(
        schema=ruled.schema,
        rows=rows,
        target=ruled.target,
        predicted_class=ruled.predicted_class,
        notes=(
            "Both sides have the same game and background.",
            *[_OUTSIDE] * bool(rules and game.calls),
        ),
        ordinary=shap._ordinary.attribution(rows, shap._progress),
        ruled=ruled,
        rules=[rule.statement for kind in shap._rules for rule in kind],
        rule_features=[[names[j] for j in sorted(own)] for own in shap._rule_features],
        broken=torch.cat(
            [
                on_values[:, :-1],
                to_device(np.array(on_membership, float), rows).expand(len(rows), -1),
            ],
            1,
        ),
        impossible=on_values[:, -1],
    )


def second_estimate(shap: LogicSHAP, rows: Tensor) -> Attribution:
    """The same game from another seed, and with no exact algorithm for trees."""
    setup = replace(shap._setup, seed=shap._setup.seed + 1)
    return Solver(setup, *shap._rules, shap._budget, shap._design, reads_trees=False).attribution(
        rows, False
    )


def ends_of(shap: LogicSHAP, rows: Tensor) -> pd.DataFrame:
    evaluator, readout = Game(shap._box), shap._setup.readout
    outputs, decisions = evaluator.predictions(rows)
    targets = readout.targets(decisions)
    ends = shap._solver.ends(rows, targets)
    scores = readout.columns(evaluator.evaluate(spread_rows(shap._setup.data, _MEAN_ROWS)))
    columns = {
        "empty": ends[:, EMPTY, 0],
        "data_mean": scores.mean(0)[targets],
        "sampling_error": scores.std(0, correction=0)[targets]
        / min(shap._solver.size, _MEAN_ROWS) ** 0.5,
        "full": ends[:, FULL, 0],
        "prediction": readout.read(outputs, targets),
    }
    return pd.DataFrame({name: column.cpu().numpy() for name, column in columns.items()})
