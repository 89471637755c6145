"""Models that decide through named concepts: the cut is where the encoder meets the head."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from xai_torch.blocks import block_size, in_blocks
from xai_torch.data.frames import as_frame, is_named
from xai_torch.data.layouts import Encoded, Table, require_distinct
from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.errors import (
    InputError,
    ModelError,
    listing,
    require_count,
)
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.callables import as_tensor, float_dtype, uncompiled
from xai_torch.models.cuts import Cut, LayerSchema
from xai_torch.models.hooks import intercepting
from xai_torch.models.modes import PinnedStatistics, eval_mode
from xai_torch.models.watch import state_of

_NOTE = (
    "The features are the encoder's concepts. Only the head is explained, not how well the "
    "encoder finds them."
)


class ConceptBottleneck(nn.Module):
    """`head(encoder(images))`. Explainers take it with images, and explain it in its concepts.

    Args:
        encoder: Gives `[rows, concepts]` for a tensor of images, or of any other inputs. With
            `[rows, concepts, width]` each concept is an embedding, and still one player.
        head: Gives the prediction from those numbers, as they are.
        concepts: A name for each of the encoder's outputs.
    """

    def __init__(self, encoder: nn.Module, head: nn.Module, concepts: Sequence[str]) -> None:
        super().__init__()
        for role, part in {"encoder": encoder, "head": head}.items():
            if not isinstance(part, nn.Module):
                raise InputError(f"The {role} must be a torch module, not a {type(part).__name__}.")
        is_list = isinstance(concepts, Iterable) and not isinstance(concepts, str)
        names = list(map(str, concepts)) if is_list else []
        if not names:
            raise InputError(
                "`concepts` is a list with a name for each output of the encoder, not "
                f"{concepts!r}."
            )
        require_distinct(names)
        self.encoder, self.head, self.concepts = encoder, head, names

    def forward(self, images: Tensor) -> Any:
        """Predict through the concepts.

        Args:
            images: What the encoder takes.

        Returns:
            What the head gives.
        """
        return self.head(self._checked(self.encoder(images), len(images)))

    def concept_table(self, images: Any) -> pd.DataFrame:
        """Run the encoder in eval mode.

        Args:
            images: A tensor or array, or a DataLoader. Of a batch with labels, the first part is
                read.

        Returns:
            A frame of the concepts, which explainers take in place of the images. An embedding
            has the columns `name[0]`, `name[1]` and so on.
        """
        return ConceptCut(self).table(images)

    def _checked(self, answer: Any, rows: int) -> Tensor:
        values = as_tensor(answer)
        if values.shape[:2] != (rows, len(self.concepts)) or values.ndim > 3:
            raise ModelError(
                f"The encoder gave the shape {list(values.shape)} for {rows} rows, but "
                f"{len(self.concepts)} concepts are named. It must give [rows, concepts], or "
                "[rows, concepts, width] for embeddings."
            )
        return values


class ConceptEmbedding(nn.Module):
    """The last layer of a concept embedding model's encoder (Zarlenga et al., arXiv 2209.09056).

    Each concept has an embedding for being absent and one for being present, both read from the
    input. They are mixed by the concept's probability, and a correction picks one of them.

    Args:
        features: The numbers that it reads of each input.
        concepts: How many there are.
        width: Of each embedding.

    Example:
        >>> xt.ConceptEmbedding(32, 3, 8)(torch.rand(5, 32)).shape
        torch.Size([5, 3, 8])
    """

    def __init__(self, features: int, concepts: int, width: int = 16) -> None:
        super().__init__()
        for name, value in {"features": features, "concepts": concepts, "width": width}.items():
            require_count(name, value, 1)
        # As in torch's own layers, by which `wrap(layer=)` finds the axis of its players.
        self.num_channels = concepts
        self.embeddings = nn.Sequential(
            nn.Linear(features, concepts * 2 * width),
            nn.LeakyReLU(),
            nn.Unflatten(1, (concepts, 2, width)),
        )
        self.logits = nn.Sequential(nn.Flatten(2), nn.Linear(2 * width, 1), nn.Flatten(1))

    def forward(self, features: Tensor, known: Tensor | None = None) -> Tensor:
        """Mix each concept's two embeddings.

        Args:
            features: `[rows, features]`.
            known: `[rows, concepts]` 0 or 1 in place of the probability, and NaN to keep that.
                Correcting some at random in training teaches the head to follow corrections.

        Returns:
            `[rows, concepts, width]`.
        """
        both = self.embeddings(features)
        present = self.logits(both).sigmoid()
        if known is not None:
            present = torch.where(known.isnan(), present, known.to(present))
        return torch.lerp(both[:, :, 0], both[:, :, 1], present[..., None].to(both.dtype))

    def concept_logits(self, features: Tensor) -> Tensor:
        """Score the concepts, as for their loss.

        Args:
            features: `[rows, features]`.

        Returns:
            `[rows, concepts]` the logit of each being present.
        """
        logits: Tensor = self.logits(self.embeddings(features))
        return logits


class ConceptCut(Cut):
    """Both parts are modules of their own, so it needs no hook and no example of an input."""

    model: ConceptBottleneck
    stale = (
        "The encoder has changed, and this explainer holds only a table of its old concepts. Build "
        "a new explainer. One that is given the images follows the encoder by itself."
    )

    def __init__(self, model: ConceptBottleneck, batch_size: int | None = None) -> None:
        self.model, self.before, self.batch_size = model, model.encoder, batch_size

    def holds_inputs(self, table: Table) -> bool:
        shape: Sequence[int] = getattr(table, "shape", ())
        if is_named(table):
            return False
        if len(shape) not in (2, 3) or shape[1] != len(self.model.concepts):
            return True
        # It has the shape of the encoder's output, and may be an input all the same.
        with suppress(ModelError), torch.no_grad():
            self.read(table[:2])
            return True
        return False

    def read(self, table: Table) -> Tensor:
        if not isinstance(table, Tensor | np.ndarray) or not table.ndim:
            raise InputError(
                "A concept bottleneck takes a tensor or array of images, or a frame from its "
                f"`concept_table`, not a {type(table).__name__}."
            )
        if isinstance(table, np.ndarray) and table.dtype.kind not in "fiub":
            raise InputError(f"Images hold numbers, and these have the dtype {table.dtype}.")
        images = table if isinstance(table, Tensor) else torch.from_numpy(np.array(table))
        if not len(images):
            return self.read(images.new_zeros(1, *images.shape[1:]))[:0]
        encoder = self.model.encoder
        like = next((tensor for tensor in state_of(encoder) if tensor.is_floating_point()), images)
        dtype = like.dtype if images.is_floating_point() else images.dtype
        # The encoder's memory grows with its input, so a batch is counted in pixels.
        size = self.batch_size or block_size(images[0].numel())
        with eval_mode(encoder), PinnedStatistics(encoder if torch.is_grad_enabled() else None):
            # Copies, since an encoder may write into its input.
            values = in_blocks(
                lambda at: self._encoded(images[at].to(dtype, copy=True).to(like.device)),
                len(images),
                size,
            )
        if not values.isfinite().all():
            row, column = (~values.isfinite()).nonzero()[0, :2].tolist()
            name = self.model.concepts[column]
            raise ModelError(f"The encoder gave no finite number for {name!r} in row {row}.")
        return values

    def examples(self, schema: Schema, rows: Tensor) -> Table:
        frame = schema.decode(rows)
        return frame.astype(np.float32) if all(one.float32 for one in schema.features) else frame

    def table(self, images: Any) -> pd.DataFrame:
        """As `concept_table`."""
        # One growing buffer, for the reason in `joined`: a loader may not know its length.
        cells, dtype = array("d"), torch.float32
        shape: Sequence[int] = (len(self.model.concepts),)
        with torch.no_grad():
            for values in map(self.read, batches_of(images)):
                cells.frombytes(values.cpu().double().numpy().tobytes())
                dtype, shape = torch.promote_types(dtype, values.dtype), values.shape[1:]
        return self._frame(torch.from_numpy(np.array(cells)).reshape(-1, *shape).to(dtype))

    def concepts(self, table: Table) -> Table:
        """A frame of the concepts of any table."""
        if table is None or is_named(table) or isinstance(table, Encoded):
            return table
        if self.holds_inputs(table):
            return self.table(table)
        return self._frame(torch.as_tensor(table).detach().cpu().double())

    @torch.no_grad()
    def states(self, images: Table) -> tuple[Tensor, Tensor] | None:
        """`[n, concepts, 2, width]` embeddings and `[n, concepts]` logits, of a `ConceptEmbedding`.

        None unless the encoder ends with one, and the table holds its inputs.
        """
        layers = [one for one in self.before.modules() if isinstance(one, ConceptEmbedding)]
        if len(layers) != 1 or isinstance(images, Encoded) or not self.holds_inputs(images):
            return None
        layer = layers[0]
        both, logits, mixed = list[Tensor](), list[Tensor](), list[Tensor]()
        with (
            intercepting(layer.embeddings, both.append),
            intercepting(layer.logits, logits.append),
            intercepting(layer, lambda output: mixed.append(output.clone())),
        ):
            values = torch.cat([self.read(batch) for batch in batches_of(images)])
        is_last = bool(mixed) and values.equal(torch.cat(mixed))
        return (torch.cat(both), torch.cat(logits)) if is_last else None

    def schema_of(self, units: Schema) -> LayerSchema:
        """From that of the head's input."""
        names = self.model.concepts
        players = units.partition
        if len(units.shape) > 1:
            players = Partition(names, np.arange(len(names)).repeat(units.shape[1]))
        return LayerSchema(
            units.features, units.layout, units.one_hot, cut=self, units=units, players=players
        )

    def columns(self, width: int) -> list[str]:
        """Of a table of concepts. Plain numbers have the width 0."""
        names = self.model.concepts
        return [f"{name}[{j}]" for name in names for j in range(width)] or names

    def _frame(self, values: Tensor) -> pd.DataFrame:
        width = values.shape[2] if values.ndim > 2 else 0
        return pd.DataFrame(values.flatten(1).numpy(), columns=self.columns(width))

    def _encoded(self, batch: Tensor) -> Tensor:
        try:
            answer = self.model.encoder(batch)
        except (RuntimeError, ValueError, IndexError) as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise ModelError(
                f"The encoder failed on inputs of the shape {list(batch.shape)}. {cause}"
            ) from error
        return self.model._checked(answer, len(batch))


def batches_of(images: Any) -> Iterable[Any]:
    if isinstance(images, Tensor | np.ndarray):
        return [images]
    if not isinstance(images, torch.utils.data.DataLoader):
        raise InputError(
            "Pass images as one tensor, one array or a DataLoader, not as a "
            f"{type(images).__name__}."
        )
    return (batch[0] if isinstance(batch, tuple | list) else batch for batch in images)


def concept_box(
    cut: ConceptCut, data: Table, wrap_head: Callable[[Table], BlackBox]
) -> tuple[BlackBox, Tensor]:
    """The box and `data` encoded."""
    frame, names = as_frame(cut.concepts(data)).rename(columns=str), cut.model.concepts
    width = 0
    while names[0] not in frame and f"{names[0]}[{width}]" in frame:
        width += 1
    columns = cut.columns(width)
    absent = [repr(name) for name in columns if name not in frame]
    if absent:
        raise InputError(
            f"The table lacks these concepts: {listing(absent)}. Pass images, or their "
            "`concept_table`."
        )
    table = frame[columns]
    # A head without weights has no dtype of its own, and a frame would reach it as float64.
    is_bare = float_dtype(cut.model.head) is None and (table.dtypes == np.float32).all()
    if width or is_bare:
        cells = torch.tensor(table.to_numpy())
        head = wrap_head(cells.unflatten(1, (len(names), width)) if width else cells)
        named = zip(head.schema.features, columns, strict=True)
        units = replace(head.schema, features=tuple(replace(one, name=name) for one, name in named))
    else:
        head = wrap_head(table)
        units = head.schema
    schema, name = cut.schema_of(units), type(cut.model).__name__
    box = BlackBox(schema, head.core, head.outputs, name, head.device, head.verified, (_NOTE,))
    return box, schema.encode(frame)


def has_cut(model: Any) -> bool:
    return is_bottleneck(model) or (isinstance(model, BlackBox) and model.schema.is_hidden)


def is_bottleneck(model: Any) -> bool:
    """Also one that is wrapped."""
    if isinstance(model, BlackBox) and isinstance(model.schema, LayerSchema):
        return isinstance(model.schema.cut, ConceptCut)
    return isinstance(uncompiled(model), ConceptBottleneck)


def read_once(model: Any, table: Table) -> Table:
    """A table's activations if the model has a cut, so that not every method reads them again."""
    model = uncompiled(model)
    if isinstance(model, ConceptBottleneck):
        return ConceptCut(model).concepts(table)
    if not (isinstance(model, BlackBox) and isinstance(model.schema, LayerSchema)):
        return table
    if isinstance(model.schema.cut, ConceptCut):
        return model.schema.cut.concepts(table)
    return table if table is None or is_named(table) else Encoded(encode(model, table))
