"""The neural interaction model: a sum of small networks, one for each term."""

import math
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor

from xai_torch.anova import board, checkpoints, losses
from xai_torch.anova.distillation import Lessons, Recipe, distil, lessons_from, measure
from xai_torch.anova.grid import Grid
from xai_torch.anova.network import Encoder, Subnets
from xai_torch.anova.pruning import lasso_terms
from xai_torch.anova.purification import Purified
from xai_torch.anova.response import Response
from xai_torch.anova.result import TermContributions
from xai_torch.anova.terms import NamedTerm, closure, maximal, named, positions_of
from xai_torch.blocks import blocks_of, joined
from xai_torch.data.layouts import Table
from xai_torch.data.schema import Schema
from xai_torch.distributions.draws import stream
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, listing, require_choice, require_count, require_number
from xai_torch.models.callables import fingerprint
from xai_torch.models.outputs import Outputs
from xai_torch.models.probes import spread_rows
from xai_torch.models.targets import pick
from xai_torch.models.training import Batches, one_cycle_adam
from xai_torch.verification.answers import Answers
from xai_torch.wording import counted, table, term_name

MAX_GRID_CELLS = 2**22
# Knots for terms of each order, as a share of those for pairs.
_KNOT_SHARES = {1: 1, 2: 1, 3: 1 / 2, 4: 1 / 8}
_PREDICT_CELLS = 2**15
_ADAPT_BATCHES = 200
_CURVE_STEPS = 50
_LASSO_ROWS = 5000

Batch = Sequence[Tensor]


@dataclass(frozen=True)
class _Options:
    loss: str
    hidden: list[int]
    waves: int
    knots: int
    learning_rate: float
    weight_decay: float
    random_state: int


class NIM(pl.LightningModule):
    """A glass box: its prediction is a constant plus one function of each term's features.

    `MetaANOVA.fit` returns one that copies a model. To train your own, give a Trainer batches of
    `(schema.encode(X), y)`. `NIM.load_from_checkpoint` needs nothing but the file.

    Args:
        loss: `"squared_error"`, or `"cross_entropy"` with class indices or probabilities. The outputs are then
            logits, and a single one is that of the second of two classes.
        hidden: The widths of each network's layers.
        waves: Learned frequencies of each number's rank, with a sine and a cosine each.
        knots: The most quantiles of a number; half as many with triples, and an eighth at order 4.

    Attributes:
        terms: Those asked for with all their parts, as tuples of names in column order.
        fidelity: R² to the model on held-out rows; None unless `MetaANOVA.fit` measured it.
        shuffled_fidelity: The same on rows whose features are drawn independently.
    """

    centre: Tensor
    spread: Tensor

    def __init__(
        self,
        schema: Schema | Mapping[str, Any],
        terms: Sequence[Sequence[str]],
        outputs: int = 1,
        *,
        loss: str = "squared_error",
        hidden: Sequence[int] = (32, 16),
        waves: int = 8,
        knots: int = 128,
        learning_rate: float = 1e-2,
        weight_decay: float = 0.0,
        random_state: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(schema, Schema | Mapping):
            raise InputError(
                f"A NIM takes a Schema, not a {type(schema).__name__}. Make one with `xt.Schema.infer`."
            )
        require_choice("loss", loss, losses.LOSSES)
        for count in (outputs, *hidden):
            require_count("Each of outputs and hidden", count, 1)
        require_count("waves", waves, 0)
        require_count("knots", knots, 32, 2048)
        require_number("learning_rate", learning_rate, "(0, inf)")
        require_number("weight_decay", weight_decay, "[0, inf)")
        require_count("random_state", random_state, 0)
        self.schema = schema = (
            schema if isinstance(schema, Schema) else checkpoints.saved_schema(schema)
        )
        self._options = _Options(
            loss,
            [*map(int, hidden)],
            int(waves),
            int(knots),
            float(learning_rate),
            float(weight_decay),
            int(random_state),
        )
        self._terms = closure(positions_of(terms, schema.names))
        self._maximal = maximal(self._terms)
        self.terms: list[NamedTerm] = [named(term, schema.names) for term in self._terms]
        for term in self._maximal:
            if not _fits_grid(schema, named(term, schema.names), knots):
                raise InputError(
                    f"The term {term_name(named(term, schema.names))} has too many levels or knots to purify."
                )
        are_logits = loss == "cross_entropy"
        meaning = (
            Outputs("logit", outputs, np.arange(max(outputs, 2)))
            if are_logits
            else Outputs("value", outputs)
        )
        self._response = Response(meaning, None, "raw")
        # Whether the terms add up to logits, while the model that was copied gives probabilities.
        self._is_linked = False
        self._forget_measurements()
        self._lessons: Lessons | None = None
        self._copied: Answers | None = None
        self._curve: list[tuple[int, Tensor]] = []
        self._has_stepped = False
        self._purified: tuple[Hashable, Purified] | None = None
        random = stream(random_state, "weights")
        self.grid = Grid(schema, int(knots * _KNOT_SHARES[max(map(len, self._terms), default=1)]))
        self.encoder = Encoder(schema, waves, random)
        self.subnets = Subnets(
            self._maximal,
            [1 + 2 * waves, *hidden, outputs],
            len(schema.features),
            are_logits,
            random,
        )
        self.register_buffer("centre", torch.zeros(outputs, dtype=torch.float64, device="cpu"))
        self.register_buffer("spread", torch.ones(1, dtype=torch.float64, device="cpu"))

    def forward(self, rows: Tensor) -> Tensor:
        """`[n, outputs]` the constant plus all terms, from encoded rows."""
        self._require_encoded(rows)
        return self.centre + self.spread * self._subnet_values(self.grid.locate(rows.double())).sum(
            0
        )

    def predict(self, table: Table) -> Tensor:
        """`[n, outputs]` on the scale that was copied."""
        return self._predict(self._encode(table))

    def importance(self, table: Table | None = None) -> dict[NamedTerm, float]:
        """Each term's share of the variance, largest first.

        By default features vary independently, and a copy's shares are of the model's variance. On the rows of `table`
        a share is `Cov(term, prediction) / Var(prediction)`: those add up to 1, and can be negative.
        """
        if table is None:
            variances, whole = self._purify().variances, self._copied_share
            sizes = [float(variances[term].sum()) for term in self._terms]
        elif len(rows := self._encode(table)) < 2:
            raise InputError(f"A variance needs at least 2 rows, not {len(rows)}.")
        else:
            sizes, whole = self._covariance(rows).sum(1).tolist(), 1.0
        total = sum(sizes)
        shares = [whole * size / total if total > 0 else 0.0 for size in sizes]
        return dict(sorted(zip(self.terms, shares, strict=True), key=lambda item: -item[1]))

    def explain(self, table: Table) -> TermContributions:
        """Each term's value on each row. Of several classes the predicted one is shown, of two the second."""
        rows, response = self._encode(table), self._response
        sums = self._sums(rows)
        columns = sums.argmax(1)
        if not response.is_classifier or len(response.labels) <= 2:
            columns = torch.full_like(
                columns, len(response.labels) - 1 if response.is_classifier else 0
            )
        return TermContributions(
            schema=self.schema,
            rows=rows,
            target=np.array(response.labels, object)[columns.cpu().numpy()],
            predicted_class=response.decided(sums),
            notes=self._notes(rows),
            terms=self.terms,
            values=joined(
                (pick(values, columns[block]) for block, values in self._term_values(rows)),
                len(rows),
            ),
            base_values=self._purify().mean[columns],
            predictions=pick(sums, columns),
            quantity=response.quantity,
        )

    def prune(
        self,
        data: Table | None = None,
        *,
        tolerance: float = 0.01,
        max_terms: int | None = None,
        steps: int | None = None,
        trainer: pl.Trainer | None = None,
    ) -> "NIM":
        """A new NIM on the few terms that a lasso picks from this one's, fitted afresh.

        One from `MetaANOVA.fit` is refitted to the model. Any other is copied itself, on `data` if that is given.

        Args:
            tolerance: The share of this NIM's variance that may be lost.
            max_terms: A cap that overrides `tolerance`.
        """
        require_number("tolerance", tolerance, "[0, 1)")
        require_count("max_terms", 1 if max_terms is None else max_terms, 1)
        self._require_trained()
        recipe = (
            Recipe(seed=self._options.random_state)
            if self._lessons is None
            else self._lessons.recipe
        )
        recipe = recipe if steps is None else replace(recipe, steps=steps)
        with torch.inference_mode(False):
            lessons = (
                self._lessons if data is None and self._lessons else self._own_lessons(data, recipe)
            )
            pool = lessons.pool.rows.to(self.centre.device)
            rows = torch.cat(
                [
                    spread_rows(part, _LASSO_ROWS)
                    for part in (pool[: lessons.real], pool[lessons.real :])
                ]
            )
            kept = lasso_terms(
                self._covariance(rows).cpu().numpy(), self._terms, tolerance, max_terms
            )
            names = [named(term, self.schema.names) for term in kept]
            pruned = NIM(self.schema, names, len(self.centre), **asdict(self._options))
            pruned._response, pruned._is_linked, pruned._copied = (
                self._response,
                self._is_linked,
                self._copied,
            )
            distil(pruned, lessons, recipe, trainer)
        return pruned.to(self.centre.device)

    def __str__(self) -> str:
        heading = f"NIM with {counted(len(self.terms), 'term')}"
        if not self.grid.is_fitted:
            return f"{heading}, not trained"
        fidelity = (
            ""
            if self.fidelity is None
            else f", R² {self.fidelity:.3f} to the model on held-out rows"
        )
        cells = [
            (term_name(term), f"{share:.1%}", "")
            for term, share in islice(self.importance().items(), 10)
        ]
        return (
            f"{heading}{fidelity}. Share of the variance:\n{table(cells)}"
            if cells
            else f"{heading}{fidelity}."
        )

    def on_train_start(self) -> None:
        if not isinstance(loader := self.trainer.train_dataloader, Batches):
            self._lessons = None
        if not self.grid.is_fitted:
            batches = list(islice(loader or (), _ADAPT_BATCHES))
            rows, targets = (torch.cat([batch[i] for batch in batches]).cpu() for i in (0, 1))
            # Under DDP every process must place its knots alike.
            rows, targets = (
                self.trainer.strategy.broadcast(t).to(self.device).double() for t in (rows, targets)
            )
            self._adapt(rows, losses.target_columns(targets, len(self.centre), self._options.loss))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self._loss(batch, "nim/loss")
        if self.global_step % _CURVE_STEPS == 0:
            self._curve.append((self.global_step, loss.detach()))
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        # Lightning's sanity check comes before the knots are placed.
        if self.grid.is_fitted:
            self._loss(batch, "nim/val_loss")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._require_trained()
        self._loss(batch, "nim/test_loss")

    def predict_step(self, batch: Batch | Tensor) -> Tensor:
        self._require_trained()
        return self._predict(batch if isinstance(batch, Tensor) else batch[0])

    def on_train_epoch_end(self) -> None:
        if self._lessons is not None and not self.trainer.barebones:
            measure(self, self._lessons)
            measured = {
                "nim/fidelity": self.fidelity,
                "nim/shuffled_fidelity": self.shuffled_fidelity,
            }
            shown = {name: value for name, value in measured.items() if value is not None}
            self.log_dict(shown, logger=self.logger is not None, sync_dist=True)

    def on_train_end(self) -> None:
        for logger in self.loggers:
            if isinstance(logger, TensorBoardLogger) and self.trainer.is_global_zero:
                board.write_importance(self, logger.experiment, self.global_step)
                board.write_shapes(self, logger.experiment, self.global_step)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self._has_stepped = True
        self._forget_measurements()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._lessons is not None and self.shuffled_fidelity is None:
            measure(self, self._lessons)
        checkpoints.add_to(checkpoint, self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.restore(self, checkpoint)

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return one_cycle_adam(self, self._options.learning_rate, self._options.weight_decay)

    def _loss(self, batch: Batch, name: str) -> Tensor:
        targets = losses.target_columns(batch[1], len(self.centre), self._options.loss)
        loss = losses.loss_of(self(batch[0]), targets, self.spread, self._options.loss)
        if self._trainer is not None and not self.trainer.barebones:
            self.log(
                name,
                loss,
                logger=self.logger is not None,
                batch_size=len(targets),
                sync_dist=not self.training,
            )
        return loss

    def _forget_measurements(self) -> None:
        """What was measured on earlier weights no longer holds."""
        self.fidelity: float | None = None
        self.shuffled_fidelity: float | None = None
        self._copied_share = 1.0

    def _stand_for(self, response: Response) -> None:
        by_cross_entropy = self._options.loss == "cross_entropy"
        self._response = response.as_logits() if by_cross_entropy else response
        self._is_linked = by_cross_entropy and response.is_probability

    def _adapt(self, rows: Tensor, targets: Tensor) -> None:
        """Place the knots, and scale the networks to `[n, outputs]` targets."""
        self._require_encoded(rows)
        self.centre, self.spread = losses.centre_and_spread(targets, self._options.loss)
        self.grid.fit(rows)

    def _own_lessons(self, data: Table | None, recipe: Recipe) -> Lessons:
        rows = (
            self.grid.draw(4 * _LASSO_ROWS, stream(recipe.seed, "nodes"))
            if data is None
            else self._encode(data)
        )
        return lessons_from(self._predict, Marginals(self.schema, rows), rows, None, recipe)

    def _notes(self, rows: Tensor) -> tuple[str, ...]:
        def names(flags: Tensor) -> str:
            return listing(
                name
                for name, flag in zip(self.schema.names, flags.any(0).tolist(), strict=True)
                if flag
            )

        grid = self.grid
        notes = (
            []
            if self.fidelity is None
            else [f"The copy's R² to the model on held-out rows is {self.fidelity:.3f}."]
        )
        is_outside = (rows < grid.knots[:, 0]) | (
            rows > grid.knots.gather(1, grid.counts[:, None] - 1)[:, 0]
        )
        if unseen := names(is_outside & grid.is_category):
            notes.append(
                f"The copy has learnt nothing of the unseen levels in {unseen}, and reads them as gaps."
            )
        if beyond := names(is_outside & ~grid.is_category):
            notes.append(f"The copy is flat beyond the data's range, which is left in {beyond}.")
        return tuple(notes)

    def _encode(self, table: Table) -> Tensor:
        self._require_trained()
        return self.schema.encode(table).to(self.centre.device)

    def _require_encoded(self, rows: Tensor) -> None:
        if rows.ndim != 2 or rows.shape[1] != len(self.schema.features):
            shape = f"[rows, {len(self.schema.features)}]"
            raise InputError(
                f"This NIM takes {shape}, not {list(rows.shape)}. Make the rows with `schema.encode`."
            )

    def _require_trained(self) -> None:
        if not self.grid.is_fitted:
            raise InputError(
                "This NIM is not trained. Fit it with a Trainer, or get one from `MetaANOVA.fit`."
            )

    def _subnet_values(self, positions: Tensor) -> Tensor:
        values: Tensor = self.subnets(self.encoder(positions, self.grid.counts))
        return values

    def _blocks(self, count: int, factor: int = 1) -> list[slice]:
        size = max(
            64, factor * _PREDICT_CELLS // max(len(self._maximal), len(self.schema.features))
        )
        return list(blocks_of(count, size))

    @torch.no_grad()
    def _sums(self, rows: Tensor) -> Tensor:
        return joined((self(rows[block]) for block in self._blocks(len(rows))), len(rows))

    def _predict(self, rows: Tensor) -> Tensor:
        return losses.probabilities(self._sums(rows)) if self._is_linked else self._sums(rows)

    @torch.no_grad()
    def _term_values(self, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """`[rows, terms, outputs]`, a block of rows at a time."""
        purified = self._purify()
        for block in self._blocks(len(rows), 8):
            positions = self.grid.locate(rows[block])
            values = purified.values(positions, self.spread * self._subnet_values(positions))
            nothing = positions.new_zeros(len(positions), 0, len(self.centre))
            yield block, torch.cat([nothing, *(values[term][:, None] for term in self._terms)], 1)

    def _covariance(self, rows: Tensor) -> Tensor:
        """`[terms, terms]` on the rows, summed over the outputs."""
        products, sums = rows.new_zeros(()), rows.new_zeros(())
        for _, values in self._term_values(rows):
            products, sums = (
                products + torch.einsum("rak,rbk->ab", values, values),
                sums + values.sum(0),
            )
        return (products - sums @ sums.T / len(rows)) / len(rows)

    @torch.no_grad()
    def _purify(self) -> Purified:
        """Purified terms follow from the weights, so they are redone whenever those have changed or moved."""
        self._require_trained()
        state = fingerprint(self), self.centre.device
        if self._purified is None or self._purified[0] != state:
            sizes = (self.grid.counts + 1).tolist()
            nodes = torch.arange(max(sizes), device=self.centre.device).double()
            encodings = self.encoder(nodes[:, None].expand(-1, len(sizes)), self.grid.counts)
            mass = [self.grid.mass[j, :size] for j, size in enumerate(sizes)]
            self._purified = (
                state,
                Purified(self._maximal, _OnGrid(self, encodings, sizes), mass, self.centre),
            )
        return self._purified[1]


class _OnGrid:
    """A subnet's values on its features' nodes. A class, not a closure, so that a NIM can be pickled."""

    def __init__(self, nim: NIM, encodings: Tensor, sizes: list[int]) -> None:
        self._subnets, self._terms, self._spread = nim.subnets, nim._maximal, nim.spread
        self._encodings = [encodings[j, :, :size] for j, size in enumerate(sizes)]

    @torch.no_grad()
    def __call__(self, subnet: int) -> Tensor:
        return self._spread * self._subnets.on_grid(
            subnet, [self._encodings[j] for j in self._terms[subnet]]
        )


def copyable(schema: Schema, terms: Sequence[NamedTerm]) -> list[NamedTerm]:
    """The screened terms that a NIM can hold, with a warning about the others."""
    if too_large := [term_name(term) for term in terms if not _fits_grid(schema, term)]:
        warnings.warn(
            f"The copy leaves out terms that have too many levels: {listing(too_large)}.",
            stacklevel=4,
        )
    return [term for term in terms if _fits_grid(schema, term)]


def _fits_grid(schema: Schema, term: NamedTerm, knots: int = 128) -> bool:
    """Whether a term has few enough combinations of levels to be purified."""
    features = [schema.features[schema.names.index(name)] for name in term]
    return (
        math.prod(len(f.levels or ()) or knots * _KNOT_SHARES[len(term)] for f in features)
        <= MAX_GRID_CELLS
    )
