"""One game and one set of players, solved for any rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from xai_torch.blocks import blocks_of, joined_each
from xai_torch.core.game import Game
from xai_torch.distributions.draws import stream, to_device
from xai_torch.errors import InputError
from xai_torch.progress import progress_bar
from xai_torch.rules.language import Rules
from xai_torch.rules.values import ValueRules
from xai_torch.shapley import shuffled
from xai_torch.shapley.backgrounds import GROUPS
from xai_torch.shapley.design import FULL, Estimate, Estimator
from xai_torch.shapley.games.base import ValueFunction
from xai_torch.shapley.games.choice import Setup
from xai_torch.shapley.games.marginal import MarginalGames
from xai_torch.shapley.games.neighbours import NeighbourGame
from xai_torch.shapley.leaf_masks import LeafMasks
from xai_torch.shapley.permutations import Permutations
from xai_torch.shapley.players import Players
from xai_torch.shapley.result import Attribution
from xai_torch.shapley.routes import Route, sampled_route, tree_route
from xai_torch.shapley.shared import SharedDesign, residual_of
from xai_torch.shapley.trees import TreeValues, is_sum_of_trees
from xai_torch.wording import number

_BLOCK_CELLS = 2**22
_MOST_BLOCK_ROWS = 2048


class Solver:
    """Joins a game to an estimator.

    Args:
        wanted: A sampled design spends its budget on these features alone.
        beside: Another solver of the same setup, whose background rows this one takes.
        reads_trees: If not, trees are treated like any other model.
    """

    route: Route

    def __init__(
        self,
        setup: Setup,
        on_values: Rules,
        on_membership: Rules,
        budget: int | None,
        design: str,
        wanted: Sequence[int] | None = None,
        beside: "Solver | None" = None,
        reads_trees: bool = True,
    ) -> None:
        box, self.setup = setup.box, setup
        self.rules = ValueRules(on_values, box.schema)
        self._has_rules = has_rules = bool(on_values or on_membership)
        self._estimators: dict[int | None, Estimator] = {}
        self._game = None if setup.value == "marginal" else setup.game(self.rules)
        features = (
            {*setup.used, *self.rules.features} if self._game is None else self._game.features
        )
        self.players = players = Players.of(on_membership, box.schema.names, features)

        # A background that is settled already needs no route of its own to choose one.
        settled = (
            setup
            if beside is None or self._game is not None
            else replace(setup, count=beside.route.size)
        )
        if (
            reads_trees
            and self._game is None
            and not has_rules
            and is_sum_of_trees(box, setup.readout)
        ):
            self.route = tree_route(settled, settled.count is None and self._counts_all_rows())
        else:
            # Least squares would smear credit over features that are in no reason.
            design = "flips" if (setup.value, design) == ("abductive", "auto") else design
            chosen = (
                None
                if wanted is None
                else sorted({*players.player_of[list(wanted)].tolist()} - {-1})
            )
            self.route = sampled_route(settled, players, has_rules, budget, design, chosen)
        self._marginal: MarginalGames | None = None
        if beside is not None:
            self.route = replace(self.route, is_stratified=beside.route.is_stratified)
            self._marginal = beside._marginal
        elif self._game is None:
            route = self.route
            self._marginal = MarginalGames(
                setup, self.rules, features, route.size, route.is_stratified, route.groups
            )

        may_have_gap = bool(on_membership) or self.route.kind == "flips"
        self.closes_gap = may_have_gap and set(players.status) <= {"ok", "tied"}
        self._is_whole = wanted is None or self.route.kind == "enumeration"
        self.notes = self._notes(bool(on_membership))

    def attribution(
        self, rows: Tensor, progress: bool | None, notes: Sequence[str] = (), traces: bool = False
    ) -> Attribution:
        box, readout, route = self.setup.box, self.setup.readout, self.route
        cells, calls = self._costs_of_a_row()
        size = max(1, min(_MOST_BLOCK_ROWS, _BLOCK_CELLS // max(cells, 1)))
        shown, label = (progress, False) if calls else (False, progress), "Shapley values"
        with (
            Game(box).job(label, shown[0], len(rows) * (1 + calls), traces) as evaluator,
            progress_bar(label, len(rows), shown[1]) as bar,
        ):
            outputs, decisions = evaluator.predictions(rows)
            targets = readout.targets(decisions)
            predictions = readout.read(outputs, targets)

            def parts(target: int | None, *columns: Tensor) -> Iterator[Estimate]:
                for block in blocks_of(len(columns[0]), size):
                    yield (
                        found := self._estimator(target)(
                            evaluator, *(column[block] for column in columns)
                        )
                    )
                    bar.update(len(found.values))

            def solve(target: int | None, *columns: Tensor) -> list[Tensor]:
                return joined_each(parts(target, *columns), len(columns[0]))

            solved = Estimate(*self._by_target(solve, rows, targets, predictions))
        is_abductive = self.setup.value == "abductive"
        # A loss does not pay for a look at the whole table in every step.
        stderr = solved.stderr.detach() if traces else self._widened(solved.stderr, targets)
        return Attribution(
            schema=box.schema,
            rows=rows.detach(),
            target=box.outputs.labels(
                decisions if is_abductive and box.classes is not None else targets
            ),
            predicted_class=readout.decided(outputs.detach(), decisions),
            notes=(*self.notes, *self._on_pinning(rows, targets, predictions), *notes),
            values=solved.values,
            raw_values=solved.raw,
            stderr=stderr,
            base_values=solved.base,
            predictions=solved.prediction,
            residual=residual_of(solved.values, solved.base, solved.prediction),
            status=self.players.status,
            exact=route.kind in ("trees", "enumeration"),
            design=route.kind,
            convergence=None if route.plan is None else route.plan.convergence,
            background_rows=len(self.setup.pool) if route.is_stratified else self.size,
            scale="sufficiency" if is_abductive else readout.scale,
            quantity="the sufficiency for the prediction" if is_abductive else readout.quantity,
        )

    @property
    def size(self) -> int:
        """How many rows or draws a coalition's worth averages."""
        return self.game(None).size if self._marginal is None else self._marginal.size

    def game(self, target: int | None) -> ValueFunction:
        """A stratified background is drawn for one target. Any other game is the same for all."""
        if self._marginal is not None:
            return self._marginal.game(target, self.rules)
        assert self._game is not None
        return self._game

    def ends(self, rows: Tensor, targets: Tensor) -> Tensor:
        """`[rows, 2, 1 + groups]` the worth of the empty and the full coalition, before any pinning."""
        if self.setup.value == "abductive":
            raise InputError(
                "The abductive game's ends are 0 and 1 by definition, so there is nothing to check."
            )
        both = (torch.arange(2, device=rows.device) == FULL)[:, None].expand(-1, rows.shape[1])
        if isinstance(self._game, NeighbourGame):
            return self._game.unpinned(rows, targets, both)
        return self._by_target(partial(self._worth, both), rows, targets)[0]

    def _worth(
        self, coalitions: Tensor, target: int | None, rows: Tensor, targets: Tensor
    ) -> list[Tensor]:
        return [self.game(target).worth(Game(self.setup.box), rows, targets, coalitions)]

    def _by_target(
        self, work: Callable[..., list[Tensor]], rows: Tensor, targets: Tensor, *more: Tensor
    ) -> list[Tensor]:
        """`work(target, rows, targets, *more)`, apart for each target that has a background of its own."""
        if not self.route.is_stratified:
            return work(None, rows, targets, *more)
        if (index := self.setup.readout.index) is not None or not len(rows):
            return work(index or 0, rows, targets, *more)
        on_host = targets.cpu().numpy()
        places = [np.flatnonzero(on_host == target) for target in np.unique(on_host)]
        parts = [
            work(
                int(on_host[chosen[0]]),
                *(column[to_device(chosen, rows)] for column in (rows, targets, *more)),
            )
            for chosen in places
        ]
        back = to_device(np.concatenate(places).argsort(), rows)
        return [torch.cat(pieces)[back] for pieces in zip(*parts, strict=True)]

    # What is made in inference mode could never take part in a gradient.
    @torch.inference_mode(False)
    def _estimator(self, target: int | None) -> Estimator:
        if target not in self._estimators:
            self._estimators[target] = self._new_estimator(target)
        return self._estimators[target]

    def _new_estimator(self, target: int | None) -> Estimator:
        setup, plan = self.setup, self.route.plan
        if plan is not None and not self._shuffles:
            return SharedDesign(self.game(target), plan.design, self.closes_gap and self._is_whole)
        assert self._marginal is not None
        background, random = self._marginal.background(target), stream(setup.seed, "orders")
        if plan is not None:
            return shuffled.Shuffled(
                plan.design, ~self.players.idle, background, setup.readout, random
            )
        if self.route.kind == "trees":
            return TreeValues(setup.box, setup.readout, background)
        return Permutations(
            np.flatnonzero(~self.players.idle), background, setup.readout, random, self._masks
        )

    def _counts_all_rows(self) -> bool:
        whole = TreeValues(
            self.setup.box, self.setup.readout, self.setup.background(len(self.setup.pool))
        )
        if whole.patterns is not None:
            self._estimators[None] = whole
        return whole.patterns is not None

    @cached_property
    def _masks(self) -> LeafMasks | None:
        return LeafMasks.of(self.setup.box)

    @property
    def _shuffles(self) -> bool:
        plan = self.route.plan
        if plan is None or plan.kind != "paired" or self._has_rules or self._marginal is None:
            return False
        return self.size > 1 and plan.design.coalitions.numel() <= shuffled.MOST_CELLS

    def _costs_of_a_row(self) -> tuple[int, int]:
        """The numbers that are kept of a row until its block is done, and its calls of the model."""
        d, plan = len(self.players.player_of), self.route.plan
        if self.route.kind == "permutations":
            return self.size * d, 0 if self._masks else 2 * (self.players.count - 1) * self.size
        if plan is None:
            return d * (1 + self.route.groups), 0
        coalitions = len(plan.design.coalitions)
        calls = coalitions * (self.size if self._game is None else self._game.calls)
        return 2 * self.size * (d + 1) if self._shuffles else coalitions * max(d, GROUPS), calls

    def _widened(self, stderr: Tensor, targets: Tensor) -> Tensor:
        if (
            self._marginal is None
            or not len(stderr)
            or (missed := self._marginal.missed_variance()) is None
        ):
            return stderr
        plays = to_device(np.isin(self.players.status, ["ok", "tied"]), stderr)
        return (stderr.square() + missed[targets] * plays).sqrt()

    def _notes(self, has_membership: bool) -> list[str]:
        on_design = self.route.notes(has_membership)
        if self._shuffles:
            on_design.append("Each background row has them with the features in another order.")
        on_game = (
            self.game(None).notes if self._marginal is None else self._marginal.notes(self.rules)
        )
        notes = [*on_game, f"{' '.join(on_design)} ± is one standard error."]
        if has_membership:
            notes.append(
                "Rules with known(...) choose the coalitions. They do not keep impossible rows from the model."
            )
        return notes

    def _on_pinning(self, rows: Tensor, targets: Tensor, predictions: Tensor) -> list[str]:
        if not isinstance(self._game, NeighbourGame) or not len(rows):
            return []
        gap = number(float((self.ends(rows, targets)[:, FULL, 0] - predictions).abs().max()))
        return [
            f"With every feature known the game is pinned to the prediction. Its neighbours missed that by up to {gap}."
        ]
