"""`LogicSHAP`: Shapley values that obey the domain's rules."""

import warnings
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from xai_torch.errors import InputError, listing, require_choice, require_count
from xai_torch.models.box import encode
from xai_torch.models.outputs import Readout
from xai_torch.models.wrapping import box_for
from xai_torch.rules.language import Rules, RulesLike, split_rules
from xai_torch.rules.membership import feasible_patterns
from xai_torch.rules.values import ValueRules
from xai_torch.sampling.draws import sample_rows, stream
from xai_torch.sampling.evaluator import Evaluator
from xai_torch.shapley.design import EMPTY, FULL, Design
from xai_torch.shapley.game import MarginalGame
from xai_torch.shapley.paired import paired_design
from xai_torch.shapley.players import Players, close_gap
from xai_torch.shapley.result import Attribution
from xai_torch.tables.layouts import Table
from xai_torch.wording import counted

MAX_PATTERNS = 20_000
MAX_DESIGN_CELLS = 2**27
_BLOCK_CELLS = 2**22
# Less of the gap than this is rounding, not a residual.
_ROUNDING = 1e-12


class LogicSHAP:
    """Splits the gap between a row's prediction and the average among the row's features.

    Args:
        rules: Rules on values keep impossible rows from the model. Rules on membership say which
            features may be known together.
        value: The game; `"marginal"` fills unknown features from the background rows.
        background: How many rows to sample from `data`, or a table of them.
        budget: Coalitions a row, `max(2048, 16 d)` by default. If all feasible ones fit, the result is exact.
    """

    def __init__(
        self,
        model: Any,
        data: Table,
        *,
        rules: RulesLike = None,
        value: str = "marginal",
        background: int | Table = 100,
        budget: int | None = None,
        output: str | None = None,
        target: Any = None,
        scale: str = "raw",
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        require_choice("value", value, ["marginal"])
        require_count("random_state", random_state, 0)
        is_count = isinstance(background, Number)
        self._box = box = box_for(model, data, output)
        self._progress = progress
        on_values, on_membership = split_rules(rules)
        value_rules = ValueRules(on_values, box.schema)

        pool = encode(box, data if is_count else background)
        require_count("background", background if is_count else len(pool), 1)
        pool, dropped = value_rules.possible_rows(pool, "data" if is_count else "background")
        rows = sample_rows(pool, background, stream(random_state, "background")) if is_count else pool
        self._game = MarginalGame(Readout(box.outputs, target, scale), value_rules, rows, len(pool))
        self._players, self._design = self._plan(on_membership, budget, random_state)
        self._notes = (*self._method_notes(on_membership), *dropped, *self._warnings())

    def explain(self, rows: Table) -> Attribution:
        encoded = encode(self._box, rows)
        game, (coalitions, d) = self._game, self._design.coalitions.shape
        game.rules.require(encoded)
        block = max(1, _BLOCK_CELLS // (coalitions * max(d, 1 + game.groups)))
        total = len(encoded) * (1 + coalitions * len(game.background))
        with Evaluator(self._box, "Shapley values", self._progress, total) as evaluator:
            raw, decisions = evaluator.predictions(encoded)
            targets = game.readout.targets(decisions)
            blocks = [slice(start, start + block) for start in range(0, len(encoded) or 1, block)]
            parts = [
                self._solve(game.worth(evaluator, encoded[b], targets[b], self._design.coalitions)) for b in blocks
            ]
        raw_values, values, stderr, base, prediction = (torch.cat(part) for part in zip(*parts, strict=True))
        residual = prediction - base - values.sum(1)
        rounding = _ROUNDING * (prediction.abs() + base.abs() + values.abs().sum(1))
        return Attribution(
            schema=self._box.schema,
            rows=encoded,
            target=self._box.outputs.labels(targets),
            predicted_class=game.readout.decided(raw, decisions),
            notes=self._notes,
            values=values,
            raw_values=raw_values,
            stderr=stderr,
            base_values=base,
            predictions=prediction,
            residual=torch.where(residual.abs() > rounding, residual, 0.0),
            status=self._players.status,
            exact=self._design.deviations is None,
            background_rows=len(game.background),
            scale=game.readout.scale,
            quantity=game.readout.quantity,
        )

    def _solve(self, worth: Tensor) -> tuple[Tensor, ...]:
        """Raw values, values, standard errors, base values and predictions from `MarginalGame.worth`."""
        gains = (worth - worth[:, EMPTY, None]).transpose(1, 2)
        solved, totals = gains @ self._design.weights, gains[..., FULL]
        raw, total, deviations, total_deviations = solved[:, :1], totals[:, :1], solved[:, 1:], totals[:, 1:]
        if self._design.deviations is not None:
            sampling = self._design.deviations(gains[:, 0])
            deviations = torch.cat([deviations, sampling], 1)
            total_deviations = torch.cat([total_deviations, torch.zeros_like(sampling[..., 0])], 1)
        values = raw
        if self._players.patterns.size and set(self._players.status) <= {"ok", "tied"}:
            values = close_gap(raw, total)
            deviations = close_gap(raw + deviations, total + total_deviations) - values
        return (raw[:, 0], values[:, 0], deviations.square().sum(1).sqrt(), worth[:, EMPTY, 0], worth[:, FULL, 0])

    def _plan(self, rules: Rules, budget: int | None, seed: int) -> tuple[Players, Design]:
        names, like = self._box.schema.names, self._game.background
        d = len(names)
        budget = max(2048, 16 * d) if budget is None else budget
        require_count("budget", budget, 1)
        players = Players.of(d, *feasible_patterns(rules, names, max(budget, MAX_PATTERNS)))
        if min(budget, players.coalitions) * d > MAX_DESIGN_CELLS:
            raise InputError(
                f"budget={budget:,} is too large. With {d} features the limit is {MAX_DESIGN_CELLS // d:,}."
            )
        if players.coalitions <= budget:
            return players, players.enumerated(like)
        if budget < 4 * d:
            raise InputError(f"budget={budget} is too small to sample {d} features. Use at least {4 * d:,}.")
        random = stream(seed, "coalitions")
        if players.free == d:
            return players, paired_design(d, budget, random, like)
        return players, players.sampled(budget, random, like)

    def _method_notes(self, on_membership: Rules) -> list[str]:
        game, coalitions = self._game, len(self._design.coalitions)
        used = f"{coalitions:,} sampled coalitions"
        if self._design.deviations is None:
            used = f"all {self._players.coalitions:,} {'feasible ' if on_membership else ''}coalitions"
        rows = counted(len(game.background), "background row")
        notes = [f"Unknown features are filled in from {rows}, over {used}. ± is one standard error."]
        if len(game.background) < game.population:
            notes.append(
                "The average is that of these rows, a sample, so it differs somewhat from that of all the data."
            )
        if len(game.background) == 1 < game.population:
            notes.append("One background row cannot show how much its choice matters, so ± leaves that out.")
        if game.rules:
            notes.append("Under rules on values, a feature that the model ignores can get credit for what it implies.")
        if on_membership:
            notes.append(
                "Rules with known(...) choose the coalitions. They do not keep impossible rows from the model."
            )
        return notes

    def _warnings(self) -> list[str]:
        players, messages = self._players, []
        if unpaired := [
            n for n, status in zip(self._box.schema.names, players.status, strict=True) if status == "no_pair"
        ]:
            messages.append(
                f"The rules let none of these join a coalition on its own, so each gets 0: {listing(unpaired)}."
            )
        elif 2 < players.count >= players.coalitions - 1:
            messages.append(f"The rules leave only {players.coalitions} coalitions for {players.count} players.")
        for message in messages:
            warnings.warn(message, stacklevel=3)
        return messages
