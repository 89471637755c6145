"""Models that decide through named concepts."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from xai_torch.blocks import block_size, in_blocks
from xai_torch.data.frames import is_named
from xai_torch.data.layouts import Encoded, Table, require_distinct
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, ModelError
from xai_torch.models.callables import PinnedStatistics, as_tensor, eval_mode, uncompiled
from xai_torch.models.watch import Watch, state_of


class ConceptBottleneck(nn.Module):
    """`head(encoder(images))`. Explainers take it with images, and explain it in its concepts.

    Args:
        encoder: Gives `[rows, concepts]` for a tensor of images, or of any other inputs.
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
            A frame of the concepts, which explainers take in place of the images.
        """
        if isinstance(images, Tensor | np.ndarray):
            batches: Iterable[Any] = [images]
        elif isinstance(images, torch.utils.data.DataLoader):
            batches = (batch[0] if isinstance(batch, tuple | list) else batch for batch in images)
        else:
            raise InputError(
                "Pass images as one tensor, one array or a DataLoader, not as a "
                f"{type(images).__name__}."
            )
        # One growing buffer, for the reason in `joined`: a loader may not know its length.
        cells, dtype = array("d"), torch.float32
        with torch.no_grad():
            for values in map(self._read, batches):
                cells.frombytes(values.cpu().double().numpy().tobytes())
                dtype = torch.promote_types(dtype, values.dtype)
        table = torch.from_numpy(np.array(cells)).reshape(-1, len(self.concepts))
        return pd.DataFrame(table.to(dtype).numpy(), columns=self.concepts)

    def _read(self, images: Tensor | np.ndarray[Any, Any]) -> Tensor:
        if not isinstance(images, Tensor | np.ndarray) or not images.ndim:
            raise InputError(
                "A concept bottleneck takes a tensor or array of images, or a frame from its "
                f"`concept_table`, not a {type(images).__name__}."
            )
        images = images if isinstance(images, Tensor) else torch.from_numpy(np.array(images))
        if not len(images):
            return images.new_zeros(0, len(self.concepts), dtype=torch.float32)
        floats = (tensor for tensor in state_of(self.encoder) if tensor.is_floating_point())
        like = next(floats, images)
        dtype = like.dtype if images.is_floating_point() else images.dtype
        # The encoder's memory grows with its input, so a batch is counted in pixels.
        size = block_size(images[0].numel())
        with (
            eval_mode(self.encoder),
            PinnedStatistics(self.encoder if torch.is_grad_enabled() else None),
        ):
            # Copies, since an encoder may write into its input.
            values = in_blocks(
                lambda at: self._encoded(images[at].to(like.device, dtype, copy=True)),
                len(images),
                size,
            )
        if not values.isfinite().all():
            row, column = (~values.isfinite()).nonzero()[0].tolist()
            raise ModelError(
                f"The encoder gave no finite number for {self.concepts[column]!r} in row {row}."
            )
        return values

    def _encoded(self, batch: Tensor) -> Tensor:
        try:
            answer = self.encoder(batch)
        except (RuntimeError, ValueError, IndexError) as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise ModelError(
                f"The encoder failed on inputs of the shape {list(batch.shape)}. {cause}"
            ) from error
        return self._checked(answer, len(batch))

    def _checked(self, answer: Any, rows: int) -> Tensor:
        values = as_tensor(answer)
        if values.shape != (rows, len(self.concepts)):
            raise ModelError(
                f"The encoder gave the shape {list(values.shape)} for {rows} rows, but "
                f"{len(self.concepts)} concepts are named. It must give [rows, concepts]."
            )
        return values


def in_concepts(model: Any, table: Table) -> Table:
    """What is explained of a table: for a concept bottleneck, a frame of its concepts."""
    model = uncompiled(model)
    if not isinstance(model, ConceptBottleneck) or table is None or is_named(table):
        return table
    if not _holds_concepts(model, table):
        return model.concept_table(table)
    cells = torch.as_tensor(table).detach().cpu().double().numpy()
    return pd.DataFrame(cells, columns=model.concepts)


@dataclass(frozen=True, repr=False)
class ConceptSchema(Schema):
    """Also takes images, and encodes them as their concepts."""

    model: ConceptBottleneck = field(kw_only=True, compare=False)

    def _encode(self, table: Table, traced: bool) -> Tensor:
        if holds_images(self.model, table):
            with torch.set_grad_enabled(traced):
                table = self.model._read(table)
        return super()._encode(table, traced)


class EncodedImages:
    """Those of an explainer's tables that were given as images, and the encoder that read them."""

    def __init__(self, schema: Schema, tables: Mapping[str, Table]) -> None:
        self._model = schema.model if isinstance(schema, ConceptSchema) else None
        if self._model is not None:
            self._watch = Watch(self._model.encoder)
            self._images = {
                name: table for name, table in tables.items() if holds_images(self._model, table)
            }

    def behind(self, name: str) -> Table | None:
        """The images to encode anew for a table, or None if its stored rows still hold."""
        if self._model is None:
            return None
        if name in self._images:
            return self._images[name]
        if self._watch.model is not self._model.encoder or self._watch.has_changed():
            raise InputError(
                "The encoder has changed, and this explainer holds only a table of its old "
                "concepts. Build a new explainer. One that is given the images follows the "
                "encoder by itself."
            )
        return None


def holds_images(model: ConceptBottleneck, table: Table) -> bool:
    """Whether a table is input for the encoder."""
    return not (isinstance(table, Encoded) or is_named(table) or _holds_concepts(model, table))


@torch.no_grad()
def _holds_concepts(model: ConceptBottleneck, table: Table) -> bool:
    """Whether a table without names has the shape of the encoder's output, and is no input."""
    if getattr(table, "shape", ())[1:] != (len(model.concepts),):
        return False
    with suppress(ModelError):
        model._read(table[:2])
        return False
    return True
