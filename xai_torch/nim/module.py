"""The neural interaction model as a Lightning module: its training and its checkpoints."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from os import PathLike
from typing import TYPE_CHECKING, Any, cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor

from xai_torch.data.layouts import Table
from xai_torch.data.terms import named
from xai_torch.devices import float64_device
from xai_torch.distributions.draws import stream
from xai_torch.errors import require_count, require_number
from xai_torch.models.lightning_base import LightningModule
from xai_torch.models.training import Batches, is_attached, one_cycle_adam, one_thread, train
from xai_torch.nim import checkpoints, distillation
from xai_torch.nim.distillation import SOLVED_ROWS, DistillationData, Schedule
from xai_torch.nim.purification import lasso_terms
from xai_torch.nim.result import write_importance, write_shapes
from xai_torch.nim.surrogate import Surrogate

if TYPE_CHECKING:
    pass

# Up to this many rows times networks, a second thread doubles the CPU time and saves a tenth.
_SMALL_STEP = 2**14
_ADAPT_BATCHES, _CURVE_STEPS, _LASSO_ROWS, _PROBE_ROWS = 200, 50, 5000, 16

Batch = Sequence[Tensor]


class NIM(Surrogate, LightningModule):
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
            label = None
            if source is None or data is not None:
                source, label = self._self_labelled(data, schedule), self._predict
            rows = source.spread_rows(_LASSO_ROWS).to(self.centre.device)
            covariance = self._purify().covariance(rows).cpu().numpy()
            kept = lasso_terms(covariance, self._terms, tolerance, max_terms)
            names = [named(term, self.players.names) for term in kept]
            outputs = len(self.centre)
            pruned = NIM(self.schema, names, outputs, players=self.players, **self._options)
            pruned._target, pruned._is_linked = self._target, self._is_linked
            pruned._model_answers = self._model_answers
            solution = pruned._solve(source, schedule, self._weights_device, label)
            source = solution.source if solution else source
            if pruned._needs_training(schedule.steps is not None or trainer is not None):
                pruned._train(source, schedule, trainer)
            pruned._finish(source)
        return pruned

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

    def _scale_networks(self, rows: Tensor, targets: Tensor) -> None:
        """Give the networks more room if these targets are farther off than the earlier ones."""
        residuals = distillation.finite(targets) - self._sums(rows)
        self._make_room(float(residuals.square().sum(1).mean().sqrt() / self.spread))

    def _train(
        self,
        source: DistillationData,
        schedule: Schedule,
        trainer: pl.Trainer | None = None,
        ckpt_path: str | PathLike[str] | None = None,
    ) -> None:
        """Fit the networks to what the tables leave."""
        self._distillation = source
        is_small = len(self.subnets.terms) * schedule.batch_size <= _SMALL_STEP
        batch, label = source.batches(self._targets_of(source), schedule), "Training the surrogate"
        with one_thread() if is_small else nullcontext():
            train(self, batch, schedule.network_steps, label, schedule.progress, trainer, ckpt_path)
        if not self._has_stepped:
            warnings.warn(
                "No step was left to run, so the NIM is as it was. To train for longer, pass a "
                "Trainer with more epochs.",
                stacklevel=5,
            )

    def _self_labelled(self, data: Table | None, schedule: Schedule) -> DistillationData:
        if data is None:
            rows = self.grid.draw(4 * _LASSO_ROWS, stream(schedule.seed, "nodes"))
        else:
            rows = self._encode(data)
        solved_rows = SOLVED_ROWS if self._is_solvable else None
        return distillation.distillation_data(
            self._predict, self.schema, self.players, rows, None, schedule, solved_rows
        )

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


def as_nim(surrogate: Surrogate) -> NIM:
    """The same object, made a Lightning module, so that whatever holds it follows its training."""
    if not isinstance(surrogate, NIM):
        state = dict(vars(surrogate))
        surrogate.__class__ = NIM
        LightningModule.__init__(cast(NIM, surrogate))
        vars(surrogate).update(state)
        # Lightning keeps its own note of the device.
        surrogate.to(surrogate._weights_device)
    return cast(NIM, surrogate)
