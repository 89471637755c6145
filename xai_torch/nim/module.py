"""The neural interaction model: a sum of terms, each a solved table or a small network, or both."""

import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor

from xai_torch.blocks import joined
from xai_torch.core.players import PlayersLike, shared_players
from xai_torch.data.layouts import Table
from xai_torch.data.schema import Schema
from xai_torch.data.terms import NamedTerm, Term, closure, named, positions_of, subsets
from xai_torch.devices import converted_table, float64_device, is_host
from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError, require_choice, require_count, require_number
from xai_torch.models.lightning_base import LightningModule
from xai_torch.models.outputs import Outputs
from xai_torch.models.targets import Target
from xai_torch.models.training import Batches, is_attached, one_cycle_adam, one_thread, train
from xai_torch.models.watch import fingerprint
from xai_torch.nim import checkpoints, distillation
from xai_torch.nim.distillation import SOLVED_ROWS, DistillationData, Schedule
from xai_torch.nim.network import Encoder, Grid, Subnets, require_few_features
from xai_torch.nim.purification import Purified, PurifiedWithTables, lasso_terms
from xai_torch.nim.result import TermContributions, contributions, write_importance, write_shapes
from xai_torch.nim.tables import Tables
from xai_torch.verification.answers import Answers
from xai_torch.wording import counted, table, term_name

if TYPE_CHECKING:
    from xai_torch.nim.solution import Solution

# Up to this many rows times networks, a second thread doubles the CPU time and saves a tenth.
_SMALL_STEP = 2**14
_ADAPT_BATCHES, _CURVE_STEPS, _LASSO_ROWS, _PROBE_ROWS = 200, 50, 5000, 16
# The solver holds about ten numbers for each combination of levels and each output.
_MOST_SOLVED_CELLS = 2**23
_LEAST_MISSED = 1e-6

Batch = Sequence[Tensor]


class NIM(LightningModule):
    """A neural interaction model (Choi et al., arXiv 2408.00973): a sum of one function a term.

    `MetaANOVA.fit` returns one that is a surrogate of a model, with a table for each term that it
    solved for. To train that further, or to train your own, give a Trainer batches of
    `(schema.encode(X), y)`: it fits a small network for each term to what the tables leave.
    `NIM.load_from_checkpoint` needs nothing but the file.
    On `mps` the networks run there, and rows, outputs and all else in float64 stay on the host.

    Args:
        schema: Of the rows, as from `Schema.infer`.
        terms: Tuples of the players' names, or a bare name for one player.
        outputs: The number of values or logits for each row.
        players: Groups of columns or an `xt.Players`. By default each column is a player.
        loss: `"squared_error"`, or `"cross_entropy"` with class indices or probabilities. The
            outputs are then logits, and a single one is that of the second of two classes.
        hidden: The widths of each network's layers.
        waves: Fourier features: learned frequencies of a number's rank, each with sine and cosine.
        knots: The most quantiles of a number. Plots, and the means that purify the networks, have
            half as many with triples, and an eighth at order 4.
        learning_rate, weight_decay: For AdamW. The rate is the peak of one cycle.
        random_state: The seed of the first weights.

    Attributes:
        terms: Those asked for with all their parts, as tuples of names in the players' order.
        fidelity: R² to the model on held-out rows; None unless `MetaANOVA.fit` measured it.
        shuffled_fidelity: The same on rows whose players are drawn independently.

    Example:
        >>> xt.NIM(xt.Schema.infer(X), [("debt", "housing"), "age"]).terms
        [('age',), ('debt',), ('housing',), ('debt', 'housing')]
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

    def prune(
        self,
        data: Table | None = None,
        *,
        tolerance: float = 0.01,
        max_terms: int | None = None,
        steps: int | None = None,
        trainer: pl.Trainer | None = None,
    ) -> "NIM":
        """Fit a new NIM on the few terms that a lasso picks from this one's.

        One from `MetaANOVA.fit` is refitted to the model. Any other is itself distilled.

        Args:
            data: Rows to distil this NIM on; by default draws from its grid.
            tolerance: The share of this NIM's variance that may be lost.
            max_terms: A cap that overrides `tolerance`.
            steps, trainer: As for `MetaANOVA.fit`.

        Returns:
            The new NIM. This one is unchanged.
        """
        require_number("tolerance", tolerance, "[0, 1)")
        require_count("max_terms", 1 if max_terms is None else max_terms, 1)
        self._require_trained()
        source = self._distillation
        schedule = source.schedule if source else Schedule(seed=self._options["random_state"])
        if steps is not None:
            schedule = replace(schedule, steps=steps)
        with torch.inference_mode(False):
            if source is None or data is not None:
                source = self._self_labelled(data, schedule)
            rows = source.spread_rows(_LASSO_ROWS).to(self.centre.device)
            covariance = self._purify().covariance(rows).cpu().numpy()
            kept = lasso_terms(covariance, self._terms, tolerance, max_terms)
            names = [named(term, self.players.names) for term in kept]
            outputs = len(self.centre)
            pruned = NIM(self.schema, names, outputs, players=self.players, **self._options)
            pruned._target, pruned._is_linked = self._target, self._is_linked
            pruned._model_answers = self._model_answers
            pruned._solve(source, schedule, self._weights_device)
            pruned._distil(source, schedule, trainer)
        return pruned

    def __str__(self) -> str:
        heading = f"NIM with {counted(len(self.terms), 'term')}"
        if not self.grid.is_fitted:
            return f"{heading}, not trained"
        if self.fidelity is not None:
            heading += f", R² {self.fidelity:.3f} to the model on held-out rows"
        shares = islice(self.importance().items(), 10)
        cells = [(term_name(term), f"{share:.1%}", "") for term, share in shares]
        return f"{heading}. Share of the variance:\n{table(cells)}" if cells else f"{heading}."

    # Lightning's hooks.

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Put a batch beside the grid, as its rows are float64."""
        return super().transfer_batch_to_device(batch, float64_device(device), dataloader_idx)

    def on_train_start(self) -> None:
        """On the first batches, place the knots, or size the networks to what the tables miss."""
        loader = self.trainer.train_dataloader
        if isinstance(loader, Batches):
            return
        self._distillation = None
        if self.grid.is_fitted and self.tables is None:
            return
        batches = list(islice(loader or (), _ADAPT_BATCHES))
        rows = torch.cat([batch[0] for batch in batches]).cpu()
        targets = torch.cat([batch[1] for batch in batches]).cpu()
        # Under DDP every process must adapt alike.
        rows, targets = self.trainer.strategy.broadcast((rows, targets))
        adapt = self._scale_networks if self.grid.is_fitted else self._adapt
        adapt(rows.double(), self._columns(targets))

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Forget the fidelity of the earlier weights."""
        self._has_stepped = True
        self._forget_fidelity()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the loss on `(rows, targets)`, and log it as `nim/loss`."""
        loss = self._loss(batch, "nim/loss")
        if self.global_step % _CURVE_STEPS == 0:
            self._curve.append((self.global_step, loss.detach()))
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Log `nim/val_loss`, but not in the sanity check, which comes before the knots."""
        if self.grid.is_fitted:
            self._loss(batch, "nim/val_loss")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """Log `nim/test_loss`."""
        self._require_trained()
        self._loss(batch, "nim/test_loss")

    def predict_step(self, batch: Batch | Tensor) -> Tensor:
        """Return `predict` of encoded rows."""
        self._require_trained()
        return self._predict(batch if isinstance(batch, Tensor) else batch[0])

    def on_train_epoch_end(self) -> None:
        """Log a surrogate's fidelity."""
        if self._distillation is not None and not self.trainer.barebones:
            self._measure_fidelity(self._distillation)
            values = {"fidelity": self.fidelity, "shuffled_fidelity": self.shuffled_fidelity}
            shown = {f"nim/{name}": value for name, value in values.items() if value is not None}
            self.log_dict(shown, logger=self.logger is not None, sync_dist=True)

    def on_train_end(self) -> None:
        """Write the leading terms' shares and shapes to TensorBoard."""
        loggers: Sequence[Any] = self.loggers
        for logger in loggers:
            # The loggers of the two Lightning packages share no class.
            is_board = any(kind.__name__ == "TensorBoardLogger" for kind in type(logger).__mro__)
            if is_board and self.trainer.is_global_zero:
                shares, writer = self.importance(), logger.experiment
                write_importance(shares, writer, self.global_step)
                write_shapes(self._purify(), self._target, shares, writer, self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add all that `load_from_checkpoint` needs."""
        if self._distillation is not None and self.shuffled_fidelity is None:
            self._measure_fidelity(self._distillation)
        state = checkpoints.State(
            target=self._target,
            fidelity=self.fidelity,
            shuffled_fidelity=self.shuffled_fidelity,
            explained_share=self._explained_share,
            is_linked=self._is_linked,
            probe=self._probe(),
        )
        checkpoint["hyper_parameters"] = self._arguments()
        checkpoint["xai_torch"] = checkpoints.state_record(state)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refuse the checkpoint of another NIM, or of a surrogate of another model."""
        state = checkpoints.state_from(checkpoint, self._arguments(), self._probe())
        self._target, self._is_linked = state.target, state.is_linked
        self.fidelity, self.shuffled_fidelity = state.fidelity, state.shuffled_fidelity
        self._explained_share = state.explained_share

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        """Return AdamW with one cycle of the learning rate."""
        return one_cycle_adam(self, self._options["learning_rate"], self._options["weight_decay"])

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

    # Training.

    def _columns(self, targets: Tensor) -> Tensor:
        targets = targets.to(self.centre.device)
        return distillation.target_columns(targets, len(self.centre), self._options["loss"])

    def _loss(self, batch: Batch, name: str) -> Tensor:
        targets = self._columns(batch[1])
        loss = distillation.loss_of(self(batch[0]), targets, self.spread, self._options["loss"])
        if is_attached(self) and not self.trainer.barebones:
            is_logged = self.logger is not None
            self.log(
                name, loss, logger=is_logged, batch_size=len(targets), sync_dist=not self.training
            )
        return loss

    def _adapt(self, rows: Tensor, targets: Tensor) -> None:
        """Place the knots, and scale the networks to `[n, outputs]` targets."""
        self._require_encoded(rows)
        rows, targets = rows.to(self.centre.device), targets.to(self.centre.device)
        self.centre, self.spread = distillation.centre_and_spread(targets, self._options["loss"])
        self.grid.fit(rows)

    def _scale_networks(self, rows: Tensor, targets: Tensor) -> None:
        """Give the networks more room if these targets are farther off than the earlier ones."""
        residuals = distillation.finite(targets) - self._sums(rows)
        self._make_room(float(residuals.square().sum(1).mean().sqrt() / self.spread))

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
        self, source: DistillationData, schedule: Schedule, device: torch.device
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
        solution = Solution(grid, self._terms, source, schedule)
        self.tables = solution.tables().to(self.centre.device)
        self.centre = solution.constant().to(self.centre.device)
        self._make_room(solution.missed)
        return solution

    def _targets_of(self, source: DistillationData) -> Tensor:
        if self._options["loss"] == "cross_entropy" and not self._is_linked:
            return distillation.probabilities(source.pool.labels)
        return source.pool.labels

    def _distil(
        self,
        source: DistillationData,
        schedule: Schedule,
        trainer: pl.Trainer | None = None,
        ckpt_path: str | PathLike[str] | None = None,
    ) -> None:
        """After `_solve`, train the networks if that is needed or asked for."""
        self._distillation = source
        is_asked = any(one is not None for one in (schedule.steps, trainer, ckpt_path))
        if self.terms and self.spread > 0 and (is_asked or self.tables is None):
            targets, steps = self._targets_of(source), schedule.network_steps
            is_small = len(self.subnets.terms) * schedule.batch_size <= _SMALL_STEP
            batch, label = source.batches(targets, schedule), "Training the surrogate"
            with one_thread() if is_small else nullcontext():
                train(self, batch, steps, label, schedule.progress, trainer, ckpt_path)
            if not self._has_stepped:
                warnings.warn(
                    "No step was left to run, so the NIM is as it was. To train for longer, pass "
                    "a Trainer with more epochs.",
                    stacklevel=4,
                )
        self.eval()._measure_fidelity(source)

    def _self_labelled(self, data: Table | None, schedule: Schedule) -> DistillationData:
        if data is None:
            rows = self.grid.draw(4 * _LASSO_ROWS, stream(schedule.seed, "nodes"))
        else:
            rows = self._encode(data)
        solved_rows = SOLVED_ROWS if self._is_solvable else None
        return distillation.distillation_data(
            self._predict, self.schema, self.players, rows, None, schedule, solved_rows
        )

    def _measure_fidelity(self, source: DistillationData) -> None:
        measured = source.fidelities(self._predict, self.centre.device)
        self.fidelity, self.shuffled_fidelity, explained_share = measured
        self._explained_share = 1.0 if self._is_linked else explained_share

    def _forget_fidelity(self) -> None:
        self.fidelity = self.shuffled_fidelity = None
        self._explained_share = 1.0

    def _arguments(self) -> dict[str, Any]:
        has_tables = self.tables is not None
        return checkpoints.arguments_record(
            self.schema, self.players, self.terms, len(self.centre), self._options, has_tables
        )

    def _probe(self) -> list[float] | None:
        source = self._distillation
        if source is None:
            return None
        return source.pool.labels[: min(_PROBE_ROWS, source.real)].flatten().tolist()

    # Reading the terms.

    def _encode(self, table: Table) -> Tensor:
        self._require_trained()
        return self.schema.encode(table).to(self.centre.device)

    def _require_encoded(self, rows: Tensor) -> None:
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


def _take_saved_tables(nim: NIM, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """The tables' shapes follow from the fit, so they are made anew before a state is loaded."""
    start = f"{prefix}tables."
    saved = {key.removeprefix(start): state[key] for key in state if key.startswith(start)}
    if saved:
        nim.tables = Tables(nim.schema, nim._terms, saved).to(nim.centre.device)
    elif f"{prefix}centre" in state:
        nim.tables = None
