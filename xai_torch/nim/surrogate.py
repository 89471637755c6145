"""A NIM's terms, and how they are solved for and read. None of that needs Lightning."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from xai_torch.blocks import joined
from xai_torch.core.players import PlayersLike, shared_players
from xai_torch.data.layouts import Table
from xai_torch.data.schema import Schema
from xai_torch.data.terms import NamedTerm, Term, closure, named, positions_of, subsets
from xai_torch.devices import converted_table, is_host
from xai_torch.distributions.draws import stream
from xai_torch.errors import (
    InputError,
    require_choice,
    require_count,
    require_list,
    require_number,
    require_type,
)
from xai_torch.models.outputs import Outputs
from xai_torch.models.targets import Target
from xai_torch.models.watch import fingerprint
from xai_torch.nim import checkpoints, distillation
from xai_torch.nim.distillation import DistillationData, Label, Schedule
from xai_torch.nim.network import Encoder, Grid, Subnets, require_few_features
from xai_torch.nim.purification import Purified, PurifiedWithTables
from xai_torch.nim.result import TermContributions, contributions
from xai_torch.nim.tables import Tables
from xai_torch.verification.answers import Answers
from xai_torch.wording import counted, table, term_name

if TYPE_CHECKING:
    from xai_torch.nim.solution import Solution

# The solver holds about ten numbers for each combination of levels and each output.
_MOST_SOLVED_CELLS = 2**23
_LEAST_MISSED = 1e-6


class Surrogate(nn.Module):
    """A `NIM` but for its training, whose import takes a report longer than all four methods.

    Users only ever get one through `as_nim`.
    """

    centre: Tensor
    spread: Tensor
    fidelity: float | None
    shuffled_fidelity: float | None

    def __init__(
        self,
        schema: Schema | Mapping[str, Any],
        terms: Sequence[Sequence[str]],
        outputs: int = 1,
        *,
        players: PlayersLike = None,
        loss: str = "squared_error",
        hidden: Sequence[int] = (32, 16),
        waves: int = 8,
        knots: int = 128,
        learning_rate: float = 1e-2,
        weight_decay: float = 0.0,
        random_state: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(schema, Schema):
            schema, players = checkpoints.inputs_from(schema)
        require_choice("loss", loss, distillation.LOSSES)
        require_list("hidden", hidden, "widths")
        for count in (outputs, *hidden):
            require_count("Each of outputs and hidden", count, 1)
        require_count("waves", waves, 0)
        require_count("knots", knots, 32, 2048)
        require_number("learning_rate", learning_rate, "(0, inf)")
        require_number("weight_decay", weight_decay, "[0, inf)")
        require_count("random_state", random_state, 0)
        self._options: dict[str, Any] = {
            "loss": loss,
            "hidden": [*map(int, hidden)],
            "waves": int(waves),
            "knots": int(knots),
            "learning_rate": float(learning_rate),
            "weight_decay": float(weight_decay),
            "random_state": int(random_state),
        }
        self.schema = schema
        self.players = players = shared_players(players, schema)
        self._terms = closure(positions_of(terms, players.names))
        self.terms: list[NamedTerm] = [named(term, players.names) for term in self._terms]
        inner = {part for term in self._terms for part in subsets(term)[:-1]}
        maximal = [term for term in self._terms if term not in inner]
        require_few_features(players)
        self.grid = Grid(schema, players, maximal, knots)

        are_logits = loss == "cross_entropy"
        classes = np.arange(max(outputs, 2)) if are_logits else None
        meaning = Outputs("logit" if are_logits else "value", outputs, classes)
        self._target = Target(meaning, joint=True)
        # Whether the terms add up to logits, while the model gives probabilities.
        self._is_linked = False
        self._forget_fidelity()
        self._distillation: DistillationData | None = None
        self._model_answers: Answers | None = None
        self._curve: list[tuple[int, Tensor]] = []
        self._has_stepped = False
        self._purified: tuple[Hashable, Purified] | None = None

        random = stream(random_state, "weights")
        self.encoder = Encoder(schema, players, waves, random)
        widths = [self.encoder.width, *hidden, outputs]
        self.subnets = Subnets(maximal, widths, len(players), are_logits, random)
        self.register_buffer("centre", torch.zeros(outputs, dtype=torch.float64, device="cpu"))
        self.register_buffer("spread", torch.ones(1, dtype=torch.float64, device="cpu"))
        self.tables: Tables | None = None
        self.register_load_state_dict_pre_hook(_take_saved_tables)  # type: ignore[no-untyped-call]

    def forward(self, rows: Tensor) -> Tensor:
        """Add up the constant and all terms.

        Args:
            rows: `[n, features]`, as from `schema.encode`.

        Returns:
            `[n, outputs]`, with gradients. Under cross-entropy they are logits.
        """
        self._require_encoded(rows)
        rows = rows.to(self.centre.device).double()
        sums = self.centre
        if self.tables is not None:
            solved: Tensor = self.tables(rows)
            sums = sums + solved.sum(0)
            # Off a CPU, asking would cost more than the networks do.
            may_skip = is_host(self._weights_device) and not torch.is_grad_enabled()
            if may_skip and self.subnets.is_zero:
                return sums
        encodings = self.encoder(self.grid.locate(rows), self.grid.counts)
        values: Tensor = self.subnets(encodings)
        return sums + self._network_spread * values.sum(0).to(self.centre.device)

    def predict(self, table: Table) -> Tensor:
        """Predict on the scale of the model that the NIM was fitted to.

        Args:
            table: Rows with the schema's columns.

        Returns:
            `[n, outputs]`.
        """
        return self._predict(self._encode(table))

    def importance(self, table: Table | None = None) -> dict[NamedTerm, float]:
        """Measure each term's share of the variance.

        Args:
            table: Without it players vary independently, and a surrogate's shares are of the
                model's variance. On these rows a share is `Cov(term, prediction) /
                Var(prediction)`: those add up to 1, and can be negative.

        Returns:
            The terms with their shares, largest first.
        """
        if table is None:
            variances = self._purify().variances
            sizes = [float(variances[term].sum()) for term in self._terms]
        else:
            rows = self._encode(table)
            if len(rows) < 2:
                raise InputError(f"A variance needs at least 2 rows, not {len(rows)}.")
            sizes = self._purify().covariance(rows).sum(1).tolist()
        whole = self._explained_share if table is None else 1.0
        total = sum(sizes)
        shares = [whole * size / total if total > 0 else 0.0 for size in sizes]
        return dict(sorted(zip(self.terms, shares, strict=True), key=lambda item: -item[1]))

    def explain(self, table: Table, target: Any = None) -> TermContributions:
        """Split each row's prediction into its terms.

        Args:
            table: Rows with the schema's columns.
            target: A class or an output's index: one, or one for each row. By default the second
                of two classes, the predicted one of more, or a regressor's first output.

        Returns:
            `TermContributions`, whose `values` `[n, terms]` add up with `base_values` to
            `predictions`.

        Example:
            >>> anova = xt.MetaANOVA(model, X, players={"money": ["income", "debt"]})
            >>> anova.fit([("age", "money")], steps=20).explain(X[:3]).terms
            [('age',), ('money',), ('age', 'money')]
        """
        rows = self._encode(table)
        notes = self.grid.notes(rows)
        if self.fidelity is not None:
            fidelity = f"The surrogate's R² to the model on held-out rows is {self.fidelity:.3f}."
            notes = [fidelity, *notes]
        return contributions(self._purify(), rows, self._sums(rows), self._target, target, notes)

    def __str__(self) -> str:
        heading = f"NIM with {counted(len(self.terms), 'term')}"
        if not self.grid.is_fitted:
            return f"{heading}, not trained"
        if self.fidelity is not None:
            heading += f", R² {self.fidelity:.3f} to the model on held-out rows"
        shares = islice(self.importance().items(), 10)
        cells = [(term_name(term), f"{share:.1%}", "") for term, share in shares]
        return f"{heading}. Share of the variance:\n{table(cells)}" if cells else f"{heading}."

    # torch has no public way to exempt a buffer from `to`.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        tables = [*self.grid.buffers(), self.centre, self.spread]
        if self.tables is not None:
            tables += self.tables.buffers()

        def converted(tensor: Tensor) -> Tensor:
            is_table = any(tensor is table for table in tables)
            return converted_table(fn, tensor) if is_table else fn(tensor)

        super()._apply(converted, recurse)  # type: ignore[no-untyped-call]
        return self

    @property
    def _weights_device(self) -> torch.device:
        return self.encoder.embedding.device

    @property
    def _network_spread(self) -> Tensor:
        return self.spread if self.tables is None else self.spread * self.tables.network_scale

    @property
    def _is_solvable(self) -> bool:
        """Whether the fit is least squares on tables. A group has no axis to lay one along."""
        features = [self.schema.features[j] for j in self.grid.first_feature]

        def least_cells(term: Term) -> int:
            return math.prod(len(features[player].levels or range(4)) for player in term)

        return (
            self._options["loss"] == "squared_error"
            and all(self.grid.groups.keys().isdisjoint(term) for term in self._terms)
            and sum(map(least_cells, self._terms)) * len(self.centre) <= _MOST_SOLVED_CELLS
        )

    # Solving.

    def _adapt(self, rows: Tensor, targets: Tensor) -> None:
        """Place the knots, and scale the networks to `[n, outputs]` targets."""
        self._require_encoded(rows)
        rows, targets = rows.to(self.centre.device), targets.to(self.centre.device)
        self.centre, self.spread = distillation.centre_and_spread(targets, self._options["loss"])
        self.grid.fit(rows)

    def _make_room(self, missed: float) -> None:
        """Size the networks to residuals of `missed` spreads, so that no step undoes the tables."""
        assert self.tables is not None
        # All networks take the same first steps, which add up.
        scale = max(missed, _LEAST_MISSED) / len(self.subnets.terms) ** 0.5
        earlier = float(self.tables.network_scale)
        if scale > 2 * earlier:
            self.subnets.rescale(earlier / scale)
            self.tables.network_scale = torch.full_like(self.tables.network_scale, scale)

    def _set_target(self, target: Target) -> None:
        by_cross_entropy = self._options["loss"] == "cross_entropy"
        self._target = distillation.logit_target(target) if by_cross_entropy else target
        self._is_linked = by_cross_entropy and target.is_probability

    def _solve(
        self,
        source: DistillationData,
        schedule: Schedule,
        device: torch.device,
        label: Label | None,
    ) -> "Solution | None":
        """Place the knots, and solve for the tables if that can be done."""
        self.to(device)._adapt(source.data, self._targets_of(source))
        if not (self.terms and self.spread > 0 and self._is_solvable):
            return None
        from xai_torch.nim.solution import Solution  # numba is slow to import

        grid = self.grid
        if len(self._terms[-1]) > 2:
            # That one is thinned, so that the networks of larger terms can be purified.
            grid = Grid(self.schema, self.players, [], self._options["knots"])
            grid.to(self.centre.device).fit(source.data.to(self.centre.device))
        solution = Solution(grid, self._terms, source, schedule, label)
        self.tables = solution.tables().to(self.centre.device)
        self.centre = solution.constant().to(self.centre.device)
        self._make_room(solution.missed)
        return solution

    def _targets_of(self, source: DistillationData) -> Tensor:
        if self._options["loss"] == "cross_entropy" and not self._is_linked:
            return distillation.probabilities(source.pool.labels)
        return source.pool.labels

    def _needs_training(self, is_asked: bool) -> bool:
        """After `_solve`, whether there are networks to train."""
        return bool(self.terms and self.spread > 0 and (is_asked or self.tables is None))

    def _finish(self, source: DistillationData) -> None:
        self._distillation = source
        self.eval()._measure_fidelity(source)

    def _measure_fidelity(self, source: DistillationData) -> None:
        measured = source.fidelities(self._predict, self.centre.device)
        self.fidelity, self.shuffled_fidelity, explained_share = measured
        self._explained_share = 1.0 if self._is_linked else explained_share

    def _forget_fidelity(self) -> None:
        self.fidelity = self.shuffled_fidelity = None
        self._explained_share = 1.0

    # Reading the terms.

    def _encode(self, table: Table) -> Tensor:
        self._require_trained()
        return self.schema.encode(table).to(self.centre.device)

    def _require_encoded(self, rows: Tensor) -> None:
        require_type("rows", rows, Tensor, "a tensor from `schema.encode`")
        if rows.ndim != 2 or rows.shape[1] != len(self.schema.features):
            raise InputError(
                f"This NIM takes [rows, {len(self.schema.features)}], not {list(rows.shape)}. "
                "Make the rows with `schema.encode`."
            )

    def _require_trained(self) -> None:
        if not self.grid.is_fitted:
            raise InputError(
                "This NIM is not trained. Fit it with a Trainer, or get one from `MetaANOVA.fit`."
            )

    @torch.no_grad()
    def _sums(self, rows: Tensor) -> Tensor:
        return joined((self(rows[block]) for block in self.subnets.blocks(rows)), len(rows))

    def _predict(self, rows: Tensor) -> Tensor:
        sums = self._sums(rows)
        return distillation.probabilities(sums) if self._is_linked else sums

    @torch.no_grad()
    def _purify(self) -> Purified:
        """Purified terms follow from the weights, so they are redone when those change or move."""
        self._require_trained()
        state = fingerprint(self), self._weights_device
        if self._purified is None or self._purified[0] != state:
            self._purified = state, self._purified_anew()
        return self._purified[1]

    def _purified_anew(self) -> Purified:
        grid, subnets, tables = self.grid, self.subnets, self.tables
        if tables is not None and subnets.is_zero:
            return PurifiedWithTables(grid, subnets, tables, self.centre, None)
        networks = Purified(grid, self.encoder, subnets, self.centre, self._network_spread)
        if tables is None:
            return networks
        return PurifiedWithTables(grid, subnets, tables, self.centre, networks)


def _take_saved_tables(nim: Surrogate, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """The tables' shapes follow from the fit, so they are made anew before a state is loaded."""
    start = f"{prefix}tables."
    saved = {key.removeprefix(start): state[key] for key in state if key.startswith(start)}
    if saved:
        nim.tables = Tables(nim.schema, nim._terms, saved).to(nim.centre.device)
    elif f"{prefix}centre" in state:
        nim.tables = None
