"""The neural interaction model: a sum of small networks, one for each term."""

import math
import warnings
from collections.abc import Hashable, Sequence
from itertools import islice

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor

from xai_torch.anova.grid import Grid
from xai_torch.anova.network import Encoder, Subnets
from xai_torch.anova.purification import Purified
from xai_torch.anova.response import Response
from xai_torch.anova.result import Shape, TermContributions
from xai_torch.anova.terms import NamedTerm, closure, maximal, named, positions_of
from xai_torch.errors import InputError, listing, require_count, require_number
from xai_torch.models.callables import fingerprint
from xai_torch.models.outputs import Outputs, pick
from xai_torch.models.training import one_cycle_adam
from xai_torch.sampling.draws import stream
from xai_torch.tables.layouts import Table
from xai_torch.tables.schema import Schema
from xai_torch.wording import counted, table, term_name

MAX_GRID_CELLS = 2**22
_KNOTS_BY_ORDER = {1: 128, 2: 128, 3: 64, 4: 16}
_PREDICT_CELLS = 2**15
_ADAPT_BATCHES = 200


class NIM(pl.LightningModule):
    """A glass box: its prediction is a constant plus one function of each term's features.

    `MetaANOVA.fit` returns one that copies a model. To train your own, give a Trainer batches of
    `(schema.encode(X), y)`; the loss is the squared error.

    Attributes:
        terms: Those asked for with all their parts, as tuples of names in column order.
        fidelity: R² to the model on held-out rows; None unless `MetaANOVA.fit` measured it.
        shuffled_fidelity: The same on rows whose features are drawn independently.
    """

    centre: Tensor
    spread: Tensor

    def __init__(
        self,
        schema: Schema,
        terms: Sequence[Sequence[str]],
        outputs: int = 1,
        *,
        hidden: Sequence[int] = (32, 16),
        learning_rate: float = 1e-2,
        weight_decay: float = 0.0,
        random_state: int = 0,
    ) -> None:
        super().__init__()
        for count in (outputs, *hidden):
            require_count("Each of outputs and hidden", count, 1)
        require_number("learning_rate", learning_rate, "(0, inf)")
        require_number("weight_decay", weight_decay, "[0, inf)")
        self.schema, self._learning_rate, self._weight_decay = schema, learning_rate, weight_decay
        self._terms = closure(positions_of(terms, schema.names))
        self._maximal = maximal(self._terms)
        self.terms: list[NamedTerm] = [named(term, schema.names) for term in self._terms]
        self.fidelity: float | None = None
        self.shuffled_fidelity: float | None = None
        self._response = Response(Outputs("value", outputs), None, "raw")
        self._held_out: tuple[Tensor, Tensor] | None = None
        self._purified: tuple[Hashable, Purified] | None = None

        knots = _KNOTS_BY_ORDER[max(map(len, self._terms), default=1)]
        for term in self._maximal:
            if not _fits_grid(schema, named(term, schema.names)):
                raise InputError(f"The term {term_name(named(term, schema.names))} has too many levels to purify.")
        random = stream(random_state, "weights")
        self.grid = Grid(schema, knots)
        self.encoder = Encoder(schema, random)
        self.subnets = Subnets(self._maximal, hidden, outputs, len(schema.features), random)
        self.register_buffer("centre", torch.zeros(outputs, dtype=torch.float64, device="cpu"))
        self.register_buffer("spread", torch.ones(1, dtype=torch.float64, device="cpu"))

    def forward(self, rows: Tensor) -> Tensor:
        """`[n, outputs]` from encoded rows."""
        return self.centre + self.spread * self._subnet_values(self.grid.locate(rows.double())).sum(0)

    def predict(self, table: Table) -> Tensor:
        """`[n, outputs]` on the scale that was copied."""
        return self._predict(self._encode(table))

    def importance(self) -> dict[NamedTerm, float]:
        """Each term's share of the NIM's variance when the features vary independently, largest first."""
        variances = self._purify().variances
        sizes = {name: float(variances[term].sum()) for name, term in zip(self.terms, self._terms, strict=True)}
        total = sum(sizes.values())
        return {name: sizes[name] / total if total else 0.0 for name in sorted(sizes, key=lambda name: -sizes[name])}

    @torch.no_grad()
    def explain(self, table: Table) -> TermContributions:
        """Each term's value on each row. Of several classes the predicted one is shown, of two the second."""
        rows, purified, response = self._encode(table), self._purify(), self._response
        predictions = self._predict(rows)
        columns = predictions.argmax(1)
        if not response.is_classifier or len(response.labels) <= 2:
            columns = torch.full_like(columns, len(response.labels) - 1 if response.is_classifier else 0)
        parts = []
        for block in self._blocks(len(rows), 16):
            positions = self.grid.locate(rows[block])
            values = purified.values(positions, self.spread * self._subnet_values(positions))
            stacked = torch.stack([predictions[block], *(values[term] for term in self._terms)], 1)
            parts.append(pick(stacked, columns[block]))
        joined = torch.cat(parts)
        return TermContributions(
            schema=self.schema,
            rows=rows,
            target=np.array(response.labels, object)[columns.cpu().numpy()],
            predicted_class=response.decided(predictions),
            notes=self._notes(rows),
            terms=self.terms,
            values=joined[:, 1:],
            base_values=purified.mean[columns],
            predictions=joined[:, 0],
            quantity=response.quantity,
        )

    def __str__(self) -> str:
        heading = f"NIM with {counted(len(self.terms), 'term')}"
        if not self.grid.is_fitted:
            return f"{heading}, not trained"
        fidelity = "" if self.fidelity is None else f", R² {self.fidelity:.3f} to the model on held-out rows"
        cells = [(term_name(term), f"{share:.1%}", "") for term, share in islice(self.importance().items(), 10)]
        return f"{heading}{fidelity}. Share of its variance:\n{table(cells)}" if cells else f"{heading}{fidelity}."

    def on_train_start(self) -> None:
        # What was measured on the earlier weights no longer holds.
        self.fidelity = self.shuffled_fidelity = self._held_out = None
        if not self.grid.is_fitted:
            batches = list(islice(self.trainer.train_dataloader or (), _ADAPT_BATCHES))
            rows, targets = (torch.cat([batch[i] for batch in batches]).cpu() for i in (0, 1))
            # Under DDP every process must place its knots alike.
            rows, targets = (self.trainer.strategy.broadcast(t).to(self.device).double() for t in (rows, targets))
            self.grid.fit(rows)
            self._scale_to(targets.reshape(len(rows), -1))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        rows, targets = batch
        loss: Tensor = ((self(rows) - targets.reshape(len(rows), -1)) / self.spread).square().sum(1).mean()
        if self.logger is not None:
            self.log("nim/loss", loss)
        return loss

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return one_cycle_adam(self, self._learning_rate, self._weight_decay)

    def _notes(self, rows: Tensor) -> tuple[str, ...]:
        notes = (
            [] if self.fidelity is None else [f"The copy's R² to the model on held-out rows is {self.fidelity:.3f}."]
        )
        is_unseen = ((rows >= self.grid.counts).any(0) & self.grid.is_category).tolist()
        if names := [name for name, unseen in zip(self.schema.names, is_unseen, strict=True) if unseen]:
            notes.append(
                f"The copy has learnt nothing of the unseen levels in {listing(names)}, and reads them as gaps."
            )
        greatest = self.grid.knots.gather(1, self.grid.counts[:, None] - 1)[:, 0]
        is_outside = (((rows < self.grid.knots[:, 0]) | (rows > greatest)).any(0) & ~self.grid.is_category).tolist()
        if names := [name for name, outside in zip(self.schema.names, is_outside, strict=True) if outside]:
            notes.append(f"The copy is flat beyond the data's range, which is left in {listing(names)}.")
        return tuple(notes)

    def _scale_to(self, targets: Tensor) -> None:
        """The subnets learn `[n, outputs]` targets with their mean removed and a summed variance of 1."""
        self.centre = targets[0] + (targets - targets[0]).mean(0)
        self.spread = (targets - self.centre).square().sum(1).mean().sqrt().reshape(1)

    def _encode(self, table: Table) -> Tensor:
        self._require_trained()
        return self.schema.encode(table).to(self.centre.device)

    def _require_trained(self) -> None:
        if not self.grid.is_fitted:
            raise InputError("This NIM is not trained. Fit it with a Trainer, or get one from `MetaANOVA.fit`.")

    def _subnet_values(self, positions: Tensor) -> Tensor:
        values: Tensor = self.subnets(self.encoder(positions, self.grid.counts))
        return values

    def _blocks(self, count: int, factor: int = 1) -> list[slice]:
        size = max(64, factor * _PREDICT_CELLS // max(len(self._maximal), len(self.schema.features)))
        return [slice(start, start + size) for start in range(0, count or 1, size)]

    @torch.no_grad()
    def _predict(self, rows: Tensor) -> Tensor:
        return torch.cat([self(rows[block]) for block in self._blocks(len(rows))])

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
            self._purified = (state, Purified(self._maximal, _OnGrid(self, encodings, sizes), mass, self.centre))
        return self._purified[1]


class _OnGrid:
    """A subnet's values on its features' nodes. A class, not a closure, so that a NIM can be pickled."""

    def __init__(self, nim: NIM, encodings: Tensor, sizes: list[int]) -> None:
        self._subnets, self._terms, self._spread = nim.subnets, nim._maximal, nim.spread
        self._encodings = [encodings[j, :size] for j, size in enumerate(sizes)]

    @torch.no_grad()
    def __call__(self, subnet: int) -> Tensor:
        return self._spread * self._subnets.on_grid(subnet, [self._encodings[j] for j in self._terms[subnet]])


def copyable(schema: Schema, terms: Sequence[NamedTerm]) -> list[NamedTerm]:
    """The screened terms that a NIM can hold, with a warning about the others."""
    if too_large := [term_name(term) for term in terms if not _fits_grid(schema, term)]:
        warnings.warn(f"The copy leaves out terms that have too many levels: {listing(too_large)}.", stacklevel=3)
    return [term for term in terms if _fits_grid(schema, term)]


def _fits_grid(schema: Schema, term: NamedTerm) -> bool:
    """Whether a term has few enough combinations of levels to be purified."""
    features = [schema.features[schema.names.index(name)] for name in term]
    return math.prod(len(f.levels or range(_KNOTS_BY_ORDER[len(term)])) for f in features) <= MAX_GRID_CELLS


def held_out_outputs(nim: NIM) -> tuple[Tensor, Tensor] | None:
    """The NIM's and the model's `[rows, outputs]` that `fidelity` compares."""
    return nim._held_out


def quantity_of(nim: NIM) -> str:
    return nim._response.name


def shape_of(nim: NIM, name: NamedTerm) -> Shape:
    term, purified = nim._terms[nim.terms.index(name)], nim._purify()
    counts = nim.grid.counts.tolist()
    return Shape(
        features=[nim.schema.features[j] for j in term],
        knots=[nim.grid.knots[j, : counts[j]].cpu().numpy() for j in term],
        mass=[nim.grid.mass[j, : counts[j] + 1].cpu().numpy() for j in term],
        values=purified.table(term).cpu().numpy(),
        variances=purified.variances[term].cpu().numpy(),
        labels=nim._response.labels,
        mirrored=nim._response.is_classifier and len(nim._response.labels) == 2,
        quantity=nim._response.quantity,
    )
