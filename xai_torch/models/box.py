"""The one interface that every method sees a model through."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from xai_torch import devices
from xai_torch.blocks import in_blocks
from xai_torch.data.conversion import bounded_positions, take_rows
from xai_torch.data.features import Feature
from xai_torch.data.inference import Hints
from xai_torch.data.layouts import Encoded, Table, batch_shape
from xai_torch.data.schema import Schema
from xai_torch.errors import ROW, InputError, ModelError, cell_error, gist, listing, printable
from xai_torch.models.cuts import LayerSchema
from xai_torch.models.outputs import Outputs
from xai_torch.models.watch import OutputCache, Watch

Select = Callable[[Any], Any]
# What is kept of a box's raw outputs on some rows.
Reading = Callable[["BlackBox", Tensor, Tensor], Tensor]
_PREDICT_ROWS = 8192
# CUDA's attention kernels fail on a larger batch.
_MOST_INPUTS = 65_535
# Larger activations leave a core's cache, and glibc takes their pages back after every call.
_ACTIVATION_BYTES, _FEWEST_INPUTS = 2**20, 512


class Core(nn.Module):
    """A model of one family, from `[rows, features]` in float64 to `[rows, outputs]`."""

    on_host = False
    # The user's limit on the inputs in one call.
    batch_size: int | None = None
    # The floating-point operations for one input, where they are enough to limit a budget.
    flops = 0.0
    # What one row takes in the widest layer of a net of a table.
    row_bytes = 0
    # The most that an output was seen to move with its batch, if more than float32 explains.
    noise = 0.0
    # Whether the model has answered rows of the data, so that a failure is about other rows.
    is_probed = False
    # Of a model that gives `[rows, steps, outputs]`, which `forward` flattens: how many steps.
    steps = 0
    # The features in which the model is known to take no missing value.
    refuses_missing: tuple[int, ...] = ()
    # The only features that can change an output, where those are known.
    used_features: frozenset[int] | None = None

    @property
    def why_no_gradients(self) -> str | None:
        return "runs on the host" if self.on_host else None

    @property
    def may_round_by_batch(self) -> bool:
        """Whether a small change with the batch is rounding, and no statistic of other rows."""
        return not self.on_host

    @property
    def live_model(self) -> Any:
        """The user's module or function, if this core calls it and so sees it change."""
        return None

    @property
    def picks_classes(self) -> bool:
        """Whether the model has its own way to pick a class, which is then `decisions`."""
        return False

    def decisions(self, rows: Tensor) -> Tensor:
        """`[rows]` class indices, or `[rows, labels]` 0s and 1s."""
        raise NotImplementedError

    def predictions(self, rows: Tensor) -> NDArray[Any]:
        """What `decisions` rests on, in the model's own labels."""
        raise NotImplementedError


class CallingCore(Core):
    """One that calls the user's own model."""

    # Whether the model takes the user's kind of table. A module takes no frame.
    takes_tables = True

    def table(self, rows: Tensor) -> Any:
        """Encoded rows as the model gets them."""
        raise NotImplementedError

    def answer_as_given(self, table: Table) -> Any:
        """What the model returns for a table that nothing here has touched."""
        raise NotImplementedError


class Failure(ModelError):
    """A model raised an error, or gave no finite number, when `core` called it."""

    core: Core


@dataclass(frozen=True)
class Source:
    """What it takes to wrap a model again, for a box that holds a conversion or a copy of it.

    Attributes:
        sample: A few encoded rows, from which the same schema follows as from all the data.
        classes, output: The user's, as in `wrap`.
        original: A box that calls the model itself. If there is one, it is only copied again.
    """

    watch: Watch
    sample: Tensor
    hints: Hints
    select: Select | None = None
    classes: Sequence[Any] | None = None
    output: str | None = None
    original: "BlackBox | None" = None


class BlackBox(nn.Module):
    """Any model as a module from encoded rows `[n, d]` to raw outputs `[n, k]`, both in float64.

    Get one from `wrap`. Its public members are a call of it, `schema`, `output`, `classes`,
    `cutoff`, `device`, `on_host`, `predict` and `predict_proba`.

    Attributes:
        schema: Turns tables into encoded rows and back.
    """

    _anchor: Tensor
    # Set where several explainers score the same table.
    output_cache: "OutputCache[tuple[Tensor, Tensor]] | None" = None

    def __init__(
        self,
        schema: Schema,
        core: Core,
        outputs: Outputs,
        name: str,
        device: torch.device,
        verified: tuple[str, ...] = (),
        notes: tuple[str, ...] = (),
        source: Source | None = None,
    ) -> None:
        super().__init__()
        self.schema, self.core, self.outputs, self.name = schema, core, outputs, name
        self.verified, self.notes, self.source = verified, notes, source
        self.register_buffer("_anchor", torch.zeros(1, device=device), persistent=False)

    @property
    def full_core(self) -> Core:
        """The core of all the model's outputs, of which `core` may give one label alone."""
        core: Core = getattr(self, "core_of_all_labels", self.core)
        return core

    @property
    def device(self) -> torch.device:
        """Where the methods run."""
        return self._anchor.device

    @property
    def on_host(self) -> bool:
        """True where the model could not become tensor operations."""
        return self.core.on_host

    @property
    def output(self) -> str:
        """The raw scale, such as `"value"`, `"logit"` or `"probability"`, as `wrap` names it."""
        return self.outputs.kind

    @property
    def classes(self) -> NDArray[Any] | None:
        """A classifier's labels."""
        return self.outputs.classes

    @property
    def cutoff(self) -> float | None:
        """The probability from which the second of two classes is picked, if one was set."""
        outputs = self.outputs
        if outputs.cutoff is None or outputs.is_margin:
            return None
        return outputs.cutoff if outputs.cutoff_class == 1 else 1 - outputs.cutoff

    def forward(self, rows: Tensor) -> Tensor:
        """Run the model.

        Args:
            rows: `[n, d]` from `schema.encode`.

        Returns:
            `[n, k]` outputs on the raw scale.
        """
        width = len(self.schema.features)
        if not isinstance(rows, Tensor) or rows.ndim != 2 or rows.shape[1] != width:
            raise InputError(
                f"A BlackBox takes a [rows, {width}] tensor. Make one with `box.schema.encode`."
            )
        # An image that was masked in its own dtype stays in it.
        rows = rows.to(
            self.device, rows.dtype if rows.dtype == self.schema.dtype else torch.float64
        )
        if not len(rows):
            return rows.new_zeros(0, self.outputs.width, dtype=torch.float64)
        try:
            raw = call_core(self.core, rows)
        except Failure as failure:
            cause = _failing_part(self.core, self.schema, rows)
            raise ModelError(f"{str(failure).rstrip('.')}. {cause}".strip()) from failure.__cause__
        is_cut = self.outputs.label is not None and raw.shape[1] == 1
        if raw.shape[1] != self.outputs.model_width and not is_cut:
            raise ModelError(
                f"The model gave {self.outputs.model_width} outputs a row at first, then "
                f"{raw.shape[1]}."
            )
        return self.outputs.own_columns(raw).double()

    def predict(self, table: Table) -> NDArray[Any]:
        """Predict as the original model does, or by the `cutoff` that it was wrapped with.

        Args:
            table: Rows with the columns of `data`.

        Returns:
            A classifier's labels `[n]`, 0s and 1s `[n, k]` for several labels, or else the values.
        """
        rows = encode(self, table)
        raw = self._checked_outputs(rows)
        if self.outputs.is_multilabel:
            if self.core.picks_classes and len(rows):
                return self.core.predictions(rows)
            return (self.outputs.probabilities(raw) > 0.5).long().cpu().numpy()
        if self.classes is not None:
            return self.outputs.labels(decide(self, rows, raw))
        return (raw[:, 0] if self.outputs.width == 1 else raw).cpu().numpy()

    def predict_proba(self, table: Table) -> NDArray[np.float64]:
        """Give a classifier's probabilities.

        Args:
            table: Rows with the columns of `data`.

        Returns:
            `[n, classes]`. Those of a multi-label model need not sum to 1. A model of labels alone
            gives 0s and 1s, and one of margins alone is refused.
        """
        self.outputs.require_settled()
        if self.classes is None:
            raise InputError(
                "The model gives values. If it is a classifier, say so with `output=`."
            )
        if self.outputs.is_margin:
            raise InputError(
                f"{self.name} gives margins and no probabilities. `box(box.schema.encode(table))` "
                "has the margins, and `xt.CalibratedExplainer` makes probabilities of them."
            )
        return self.outputs.probabilities(self._checked_outputs(encode(self, table))).cpu().numpy()

    def rounding(self, outputs: Tensor) -> Tensor:
        """The usual error of each of some outputs. Eight times as much is no longer rounding."""
        epsilon, kind = self.outputs.epsilon, self.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            epsilon = max(epsilon, torch.finfo(torch.get_autocast_dtype(kind)).eps)
        return (epsilon * outputs.abs()).clamp(min=self.core.noise / 4)

    def relative_rounding(self, outputs: Tensor) -> float:
        """The same, as a share of the largest of them."""
        size = outputs.detach().abs().max()
        return float(self.rounding(size) / size) if size else self.outputs.epsilon

    def with_outputs(self, outputs: Outputs) -> "BlackBox":
        """The same model, whose outputs are read in another way."""
        known = self.verified, self.notes, self.source
        box = BlackBox(self.schema, self.full_core, outputs, self.name, self.device, *known)
        if self.core is not self.full_core and outputs.label == self.outputs.label:
            box.core, box.core_of_all_labels = self.core, self.full_core
        return box

    def for_step(self, target: Any) -> "BlackBox":
        """The same model, read at the step that a target names."""
        outputs = self.outputs.for_step(target)
        return self if outputs is self.outputs else self.with_outputs(outputs)

    def extra_repr(self) -> str:
        return (
            f"{printable(self.name)}, features={len(self.schema.features)}, output={self.output!r}"
        )

    @torch.no_grad()
    def _checked_outputs(self, rows: Tensor) -> Tensor:
        raw = in_blocks(lambda block: self(rows[block]), len(rows), _PREDICT_ROWS)
        require_finite(raw, rows, self.schema)
        return raw


def encode(box: BlackBox, table: Table, traced: bool = False) -> Tensor:
    """A table as rows on the box's device, if the model can take them."""
    rows = box.schema._encode(table, traced).to(box.device)
    refusing = list(box.core.refuses_missing)
    if refusing and rows[:, refusing].isnan().any():
        row, column = rows[:, refusing].isnan().nonzero()[0].tolist()
        name = box.schema.names[refusing[column]]
        message = (
            f"Column {name!r} is missing in row {ROW}, and {box.name} takes no missing value there."
        )
        raise cell_error(message, row, name)
    if not box.schema.is_float_tensor and any(one.unseen for one in box.schema.features):
        _require_levels_taken(box, rows)
    return rows


def data_positions(box: BlackBox, data: Table) -> list[int] | None:
    """Which rows stand for `data` if they are many and large; None for all."""
    data = box.schema.as_batch(data)
    if isinstance(box.schema, LayerSchema):
        return None if isinstance(data, Encoded) else box.schema.cut.sample_of(data)
    return bounded_positions(data) if box.schema.shape == batch_shape(data)[1:] else None


def encode_data(box: BlackBox, data: Table) -> Tensor:
    """`data` as rows, or that sample of it."""
    data = box.schema.as_batch(data)
    positions = data_positions(box, data)
    rows = encode(box, data if positions is None else take_rows(data, positions))
    if not len(rows):
        raise InputError("`data` has no rows. Pass some like those that the model was trained on.")
    return rows


def is_used(box: BlackBox) -> Tensor:
    """`[features]` False where a feature is known never to change an output."""
    used, d = box.core.used_features, len(box.schema.features)
    if used is None:
        return torch.ones(d, dtype=torch.bool, device=box.device)
    return torch.tensor([j in used for j in range(d)], device=box.device)


def level_slots(codes: Tensor, counts: Tensor) -> Tensor:
    """A converted model has a slot for each level, then for any other, then for none."""
    return torch.where(codes >= 0, codes.minimum(counts), counts + 1).long()


def decide(box: BlackBox, rows: Tensor, raw: Tensor) -> Tensor:
    """`[n]` indices of the classes that the model gives to `rows`, whose outputs are `raw`."""
    outputs = box.outputs
    has_own_rule = box.core.picks_classes and not (outputs.is_cutoff_given or outputs.is_multilabel)
    if not (has_own_rule and len(rows)):
        return outputs.top_class(raw)
    size = box.core.batch_size or len(rows)
    decisions = in_blocks(lambda block: box.core.decisions(rows[block]), len(rows), size)
    return decisions if outputs.label is None else decisions[:, outputs.label[0]]


def with_decision(box: BlackBox, rows: Tensor, raw: Tensor) -> Tensor:
    """`raw`, with each row's class index as a last column, which is 0 for a regressor."""
    if box.classes is None:
        return torch.cat([raw, raw.new_zeros(len(raw), 1)], 1)
    return torch.cat([raw, decide(box, rows, raw)[:, None]], 1)


def call_core(core: Core, rows: Tensor) -> Tensor:
    """`[rows, outputs]` in the model's own dtype. What it raises becomes a `ModelError`."""
    most = core.batch_size or (len(rows) if core.live_model is None else _MOST_INPUTS)
    if core.row_bytes and core.batch_size is None and devices.is_host(rows.device):
        for_a_thread = max(_FEWEST_INPUTS, _ACTIVATION_BYTES // core.row_bytes)
        most = min(most, for_a_thread * torch.get_num_threads())
    if len(rows) > most:
        return in_blocks(lambda block: call_core(core, rows[block]), len(rows), most)
    with calling_model(core, rows):
        raw: Tensor = core(rows)
    return one_line_each(raw, len(rows))


@contextmanager
def calling_model(core: Core, rows: Tensor) -> Iterator[None]:
    """What the model raises inside becomes a `Failure`."""
    try:
        yield
    except (InputError, ModelError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        failure = Failure(
            f"The model failed on {len(rows):,} rows of {rows.shape[1]} features. {gist(error)}"
        )
        failure.core = core
        raise failure from error


def one_line_each(raw: Tensor, count: int) -> Tensor:
    """`[count, outputs]`, from a model's answer to so many rows."""
    # `squeeze()` drops the axis of a single row.
    raw = raw[None] if count == 1 and raw.ndim < 2 else raw
    if raw.ndim not in (1, 2) or len(raw) != count or not raw.numel():
        raise ModelError(
            f"The model gave the shape {list(raw.shape)} for {count} rows. It must give "
            "[rows], [rows, outputs] or [rows, steps, outputs]."
        )
    return raw.reshape(count, -1)


def _failing_part(core: Core, schema: Schema, rows: Tensor) -> str:
    """What it is about some rows that a model of a table fails on, found by halving them."""
    if not schema.is_table or schema.is_hidden or not core.is_probed:
        return ""

    def fails(some: Tensor) -> bool:
        try:
            call_core(core, some)
        except (InputError, ModelError):
            return True
        return False

    while len(rows) > 1:
        half = next((half for half in rows.tensor_split(2) if fails(half)), None)
        if half is None:
            return f"It answers each half of them. Try `wrap(..., batch_size={len(rows) // 2})`."
        rows = half
    if core.batch_size != 1 and not fails(rows.repeat(2, 1)):
        return "It takes no single row, as after `squeeze()`. Make it keep the first axis."
    return (
        f"It answered rows of `data`, but fails on {_shown_row(schema, rows[0])}. If you did not "
        "pass that row, xai_torch made it, by mixing or moving the values of others. Exclude such "
        "rows with `rules`, or name a column of codes in `categorical`."
    )


def _shown_row(schema: Schema, row: Tensor) -> str:
    return f"this row: {listing(map(_shown_cell, schema.features, row.tolist()), 40)}"


@torch.no_grad()
def _require_levels_taken(box: BlackBox, rows: Tensor) -> None:
    """Ask the model about each unseen level, so that a refusal can name it."""

    def answers(tried: Tensor) -> bool:
        try:
            return bool(box(tried).isfinite().all())
        except ModelError:
            return False

    features = box.schema.features
    is_unseen = rows >= rows.new_tensor(
        [torch.inf if f.levels is None else len(f.levels) for f in features]
    )
    for j in is_unseen.any(0).nonzero()[:, 0].tolist():
        known = torch.where(is_unseen[is_unseen[:, j]][:1], 0.0, rows[is_unseen[:, j]][:1])
        codes = rows[is_unseen[:, j], j].unique()
        tried = torch.where(
            torch.arange(len(features), device=rows.device) == j, codes[:, None], known
        )
        # If the row fails with a known level too, the cause is another.
        if not answers(tried) and answers(known):
            first = next((i for i in range(len(codes)) if not answers(tried[i : i + 1])), 0)
            raise features[j].refusal(features[j].decode(float(codes[first])))


def _shown_cell(feature: Feature, code: float) -> str:
    """The row may hold another's cells, so a level that could identify someone is left out."""
    value = feature.decode(code)
    is_hidden = (
        feature.levels is not None and value is not None and value not in feature.listed_levels
    )
    return f"{feature.name}={'...' if is_hidden else repr(value)}"


def _shown_input(schema: Schema, noun: str, cells: Tensor) -> str:
    """An image or a sequence on which the model failed, and the way out."""
    missing = cells.isnan().nonzero()[:, 0]
    if len(missing):
        return (
            f"one {noun}, which has NaN in {len(missing):,} of its {len(cells):,} elements, first "
            f"at {schema.names[int(missing[0])]!r}. Fill those in, as with `nan_to_num`, or leave "
            f"such {noun}s out of the data and the rows."
        )
    return (
        f"one {noun}, whose values run from {float(cells.min()):.3g} to {float(cells.max()):.3g}. "
        f"Explanations also mix the parts of different {noun}s, so the model must give a finite "
        "number for each such mixture."
    )


def require_finite(raw: Tensor, rows: Tensor, schema: Schema) -> None:
    # One pass, where `isfinite` takes several. Only a sum that overflows is a false alarm.
    if not math.isfinite(raw.detach().sum()) and not raw.isfinite().all():
        row, column = (~raw.isfinite()).nonzero()[0].tolist()
        value = "NaN" if raw[row, column].isnan() else float(raw[row, column])
        if schema.axes is not None:
            cause = _shown_input(schema, schema.axes.noun, rows[row].detach())
            raise ModelError(f"The model returned {value} for {cause}")
        raise ModelError(
            f"The model returned {value} for {_shown_row(schema, rows[row])}. Explanations also "
            "mix the values of different rows, so the model must give a finite number for each "
            "such mixture."
        )


class FiniteCheck:
    """Refuses outputs that are not finite.

    Off the host a look at them would stall the device. So the first such row is noted there, and
    read when the outermost `with` ends.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._depth = 0
        self._first: Tensor | None = None

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, error: type | None, *_: object) -> None:
        self._depth -= 1
        if self._depth or self._first is None:
            return
        first, self._first = self._first, None
        if error is None:
            d = len(self._schema.features)
            require_finite(first[:, d:], first[:, :d], self._schema)

    def checked(self, raw: Tensor, rows: Tensor) -> Tensor:
        """The outputs, with 0 for any that will be refused later."""
        if devices.is_host(raw.device) or not len(rows):
            require_finite(raw, rows, self._schema)
            return raw
        position = (~raw.isfinite()).any(1).long().argmax()[None]
        found = torch.cat([part.detach().index_select(0, position) for part in (rows, raw)], 1)
        if self._first is not None:
            was_finite = self._first[:, rows.shape[1] :].isfinite().all()
            found = torch.where(was_finite, found, self._first)
        self._first = found
        return raw.nan_to_num(0.0, 0.0, 0.0)
