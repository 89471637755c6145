"""One game and one set of players, solved for any rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xai_torch.blocks import blocks_of, joined_each
from xai_torch.errors import InputError
from xai_torch.progress import progress_bar
from xai_torch.rules.language import Rules
from xai_torch.rules.values import ValueRules
from xai_torch.sampling.draws import stream
from xai_torch.sampling.evaluator import Evaluator
from xai_torch.shapley import shuffled
from xai_torch.shapley.design import EMPTY, FULL
from xai_torch.shapley.games.base import GROUPS
from xai_torch.shapley.games.choice import Setup
from xai_torch.shapley.games.neighbours import NeighbourGame
from xai_torch.shapley.plan import plan, plan_notes
from xai_torch.shapley.players import Players
from xai_torch.shapley.result import Attribution
from xai_torch.shapley.trees import TreeValues, is_sum_of_trees
from xai_torch.wording import number

_BLOCK_CELLS = 2**22
_MOST_BLOCK_ROWS = 1024
# Less of the gap than this is rounding, not a residual.
_ROUNDING = 1e-12


class _Solved(NamedTuple):
    raw: Tensor
    values: Tensor
    stderr: Tensor
    base: Tensor
    prediction: Tensor


class Solver:
    """With `wanted`, a sampled design spends its budget on those features alone."""

    def __init__(
        self,
        setup: Setup,
        on_values: Rules,
        on_membership: Rules,
        budget: int,
        design: str,
        wanted: Sequence[int] | None = None,
    ) -> None:
        box, self.setup = setup.box, setup
        self.rules = ValueRules(on_values, box.schema)
        self.game = setup.game(self.rules)
        self.players = players = Players.of(on_membership, box.schema.names, self.game.features)
        self._trees, self.plan, notes = None, None, ["The values are exact for this background, read from the trees."]
        if setup.value == "marginal" and not (on_values or on_membership) and is_sum_of_trees(box, setup.readout):
            self._trees = TreeValues(box, setup.background, len(setup.pool))
        else:
            # Least squares would smear credit over features that are in no reason.
            design = "flips" if (setup.value, design) == ("abductive", "auto") else design
            chosen = None if wanted is None else sorted({*players.player_of[list(wanted)].tolist()} - {-1})
            self.plan = plan(players, budget, design, setup.seed, setup.pool, chosen)
            notes = plan_notes(self.plan, bool(on_membership))
        self._shuffled = None if on_values or on_membership else self._shuffled_design()
        notes += ["Each background row has them with the features in another order."] * (self._shuffled is not None)
        may_have_gap = bool(on_membership) or (self.plan is not None and self.plan.kind == "flips")
        self.closes_gap = may_have_gap and set(players.status) <= {"ok", "tied"}
        self._is_whole = wanted is None or self.plan is None or self.plan.kind == "enumeration"
        self.notes = [*self.game.notes, f"{' '.join(notes)} ± is one standard error."]
        if on_membership:
            self.notes.append(
                "Rules with known(...) choose the coalitions. They do not keep impossible rows from the model."
            )

    def attribution(
        self, rows: Tensor, progress: bool | None, notes: Sequence[str] = (), traces: bool = False
    ) -> Attribution:
        box, readout, d = self.setup.box, self.setup.readout, rows.shape[1]
        coalitions = 0 if self.plan is None else len(self.plan.design.coalitions)
        size = max(1, min(_MOST_BLOCK_ROWS, _BLOCK_CELLS // max(self._cells_a_row(coalitions, d), 1)))
        calls = len(rows) * coalitions * self.game.calls
        shown, label = (progress, False) if calls else (False, progress), "Shapley values"
        with (
            Evaluator(box, label, shown[0], len(rows) + calls, traces) as evaluator,
            progress_bar(label, len(rows), shown[1]) as bar,
        ):
            outputs, decisions = evaluator.predictions(rows)
            targets = readout.targets(decisions)
            predictions = readout.read(outputs, targets)

            def parts() -> Iterator[_Solved]:
                for block in blocks_of(len(rows), size):
                    yield self._solve(evaluator, rows[block], targets[block], predictions[block])
                    bar.update(len(rows[block]))

            solved = _Solved(*joined_each(parts(), len(rows)))
        is_abductive = self.setup.value == "abductive"
        return Attribution(
            schema=box.schema,
            rows=rows.detach(),
            target=box.outputs.labels(decisions if is_abductive and box.classes is not None else targets),
            predicted_class=readout.decided(outputs.detach(), decisions),
            notes=(*self.notes, *self._on_pinning(rows, targets, predictions), *notes),
            values=solved.values,
            raw_values=solved.raw,
            stderr=solved.stderr.detach(),
            base_values=solved.base,
            predictions=solved.prediction,
            residual=residual_of(solved.values, solved.base, solved.prediction),
            status=self.players.status,
            exact=self.plan is None or self.plan.kind == "enumeration",
            design="trees" if self.plan is None else self.plan.kind,
            convergence=None if self.plan is None else self.plan.convergence,
            background_rows=self.game.size,
            scale="sufficiency" if is_abductive else readout.scale,
            quantity="the sufficiency for the prediction" if is_abductive else readout.quantity,
        )

    def ends(self, rows: Tensor, targets: Tensor) -> Tensor:
        """`[rows, 2, 1 + groups]` the worth of the empty and the full coalition, before any pinning."""
        if self.setup.value == "abductive":
            raise InputError("The abductive game's ends are 0 and 1 by definition, so there is nothing to check.")
        both = (torch.arange(2, device=rows.device) == FULL)[:, None].expand(-1, rows.shape[1])
        if isinstance(self.game, NeighbourGame):
            return self.game.unpinned(rows, targets, both)
        return self.game.worth(Evaluator(self.setup.box), rows, targets, both)

    def _shuffled_design(self) -> shuffled.Shuffled | None:
        setup, plan = self.setup, self.plan
        if plan is None or plan.kind != "paired" or setup.value != "marginal" or self.game.size == 1:
            return None
        if plan.design.coalitions.numel() > shuffled.MOST_CELLS:
            return None
        return shuffled.Shuffled(
            plan.design, ~self.players.idle, setup.background, len(setup.pool), stream(setup.seed, "orders")
        )

    def _cells_a_row(self, coalitions: int, d: int) -> int:
        return coalitions * max(d, GROUPS) if self._shuffled is None else self._shuffled.cells

    def _solve(self, evaluator: Evaluator, rows: Tensor, targets: Tensor, predictions: Tensor) -> _Solved:
        if self._trees is not None:
            found, outputs = (
                self._trees(rows, targets),
                self.setup.readout.columns(evaluator.outputs(self.setup.background)),
            )
            base = outputs[0] + (outputs - outputs[0]).mean(0)
            return _Solved(found[:, 0], found[:, 0], found[:, 1:].norm(dim=1), base[targets], predictions)
        if self._shuffled is not None:
            estimate = self._shuffled(evaluator, self.setup.readout, rows, targets)
            return _Solved(estimate.values, *estimate)
        assert self.plan is not None
        design = self.plan.design
        worth = self.game.worth(evaluator, rows, targets, design.coalitions)
        gains = (worth - worth[:, EMPTY, None]).transpose(1, 2)
        solved, totals = gains @ design.weights, gains[..., FULL]
        raw, total, deviations, total_deviations = solved[:, :1], totals[:, :1], solved[:, 1:], totals[:, 1:]
        closes_gap = self.closes_gap and self._is_whole
        if design.variance is not None and not closes_gap:
            deviations = torch.cat([deviations, design.variance(gains[:, 0].detach()).sqrt()[:, None]], 1)
        elif design.deviations is not None:
            sampling = design.deviations(gains[:, 0])
            deviations = torch.cat([deviations, sampling], 1)
            total_deviations = torch.cat([total_deviations, torch.zeros_like(sampling[..., 0])], 1)
        values = raw
        if closes_gap:
            values = close_gap(raw, total)
            deviations = close_gap(raw + deviations, total + total_deviations) - values
        return _Solved(raw[:, 0], values[:, 0], deviations.norm(dim=1), worth[:, EMPTY, 0], worth[:, FULL, 0])

    def _on_pinning(self, rows: Tensor, targets: Tensor, predictions: Tensor) -> list[str]:
        if not isinstance(self.game, NeighbourGame) or not len(rows):
            return []
        gap = number(float((self.ends(rows, targets)[:, FULL, 0] - predictions).abs().max()))
        return [
            f"With every feature known the game is pinned to the prediction. Its neighbours missed that by up to {gap}."
        ]


def close_gap(raw: Tensor, total: Tensor) -> Tensor:
    """Share out what `raw [..., features]` lacks of `total [...]`, in proportion to each value's size."""
    size = raw.abs()
    factor = (total - raw.sum(-1)) / size.sum(-1).where(size.sum(-1) > 0, 1.0)
    # Beyond ±1 a value would change its sign. What remains is the residual.
    return raw + factor.clamp(-1, 1)[..., None] * size


def residual_of(values: Tensor, base: Tensor, prediction: Tensor) -> Tensor:
    residual = prediction - base - values.sum(1)
    return torch.where(
        residual.abs() > _ROUNDING * (prediction.abs() + base.abs() + values.abs().sum(1)), residual, 0.0
    )
