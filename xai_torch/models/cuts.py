"""A model cut at a hidden layer: users pass its inputs, and methods see the layer's activations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xai_torch.data.binding import by_groups
from xai_torch.data.features import Feature
from xai_torch.data.layouts import Encoded, Table, TensorLayout
from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError
from xai_torch.models.hooks import Layer
from xai_torch.models.watch import Watch


class Cut(ABC):
    """The part of a model up to a layer.

    Attributes:
        before: A change of it makes activations stale.
        layer: As `wrap` takes it, or None if the model itself says where it is cut.
        batch_size: The user's limit on the inputs in one call.
        stale: The message for an explainer that cannot follow a change of `before`.
    """

    model: nn.Module
    before: nn.Module
    layer: Layer | None = None
    batch_size: int | None = None
    stale: str

    @abstractmethod
    def holds_inputs(self, table: Table) -> bool:
        """Whether a table is input for the model, and not activations."""

    @abstractmethod
    def read(self, table: Table) -> Table:
        """The activations of inputs, with gradients where those are enabled."""

    @abstractmethod
    def examples(self, schema: Schema, rows: Tensor) -> Table:
        """What a changed model is wrapped with again. `rows` are some encoded ones."""

    def as_batch(self, table: Table) -> Table:
        """A list of the model's single inputs stacked, if the cut reads such lists."""
        return table

    def sample_of(self, data: Table) -> list[int] | None:
        """The positions that stand for `data`, if reading all would cost too much."""
        return None


@dataclass(frozen=True, repr=False)
class LayerSchema(Schema):
    """Takes a model's inputs, and encodes them as a layer's activations.

    Where some of an input bypasses the layer, the input itself follows them in each row. Those
    features belong to no player, so they are never masked.

    Attributes:
        units: The schema of the activations alone.
        players: Their default players.
        notes: What every result must say.
    """

    cut: Cut = field(kw_only=True, compare=False)
    units: Schema = field(kw_only=True, compare=False)
    players: Partition = field(kw_only=True, compare=False)
    notes: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    is_hidden = True

    @property
    def bypass(self) -> int:
        """How many features follow the activations."""
        return len(self.features) - len(self.units.features)

    @property
    def axes(self) -> None:
        """Activations are drawn and named by their players, as a table's groups are."""

    @property
    def input_shape(self) -> torch.Size:
        return self.units.input_shape

    def as_input(self, values: Tensor) -> Table:
        return self.units.as_input(values[..., : len(self.units.features)])

    def as_batch(self, table: Table) -> Table:
        return self.cut.as_batch(table)

    def bound(self, players: Any, bind: Callable[[Any, Schema], Partition]) -> Partition:
        """The user's `players=`, which `bind` reads for a plain schema."""
        if players is None:
            found = self.players
        elif isinstance(players, Mapping):
            # Groups name whole channels.
            features = tuple(map(Feature, self.players.names))
            layout = TensorLayout(((len(features),),), (torch.float64,), None, True)
            groups = by_groups(players, Schema(features, layout))
            found = Partition(groups.names, groups.ids[self.players.ids])
        else:
            found = bind(players, self.units)
        if found.varies:
            raise InputError("A layer has no superpixels. Use xt.Players.patches or .axis.")
        if not self.bypass:
            return found
        return Partition(found.names, np.append(found.ids, np.full(self.bypass, len(found))))

    def with_batch_size(self, batch_size: int) -> "LayerSchema":
        cut = copy(self.cut)
        cut.batch_size = batch_size
        return replace(self, cut=cut)

    def _encode(self, table: Table, traced: bool) -> Tensor:
        if not isinstance(table, Encoded) and self.cut.holds_inputs(table):
            with torch.set_grad_enabled(traced):
                table = self.cut.read(table)
        return super()._encode(table, traced)


def layer_notes(schema: Schema) -> tuple[str, ...]:
    return schema.notes if isinstance(schema, LayerSchema) else ()


def require_no_bypass(schema: Schema, what: str) -> None:
    """For games that would take what bypasses a layer from other inputs."""
    if isinstance(schema, LayerSchema) and schema.bypass:
        raise InputError(
            f"Part of the input bypasses this layer, and {what} cannot keep that at the explained "
            "input's own values. Use the default, a `baseline`, or a layer that nothing bypasses."
        )


class KeptInputs:
    """Those of an explainer's tables that were given as inputs of a model with a cut."""

    def __init__(self, schema: Schema, tables: Mapping[str, Table]) -> None:
        self._cut = cut = schema.cut if isinstance(schema, LayerSchema) else None
        if cut is not None:
            # A call may write to plain attributes, which is no cause to refuse a table.
            self._watch = Watch(cut.before, plain_attributes=False)
            self._inputs = {
                name: table
                for name, table in tables.items()
                if not isinstance(table, Encoded) and cut.holds_inputs(table)
            }

    def behind(self, name: str, rows: Encoded) -> Table:
        """A table for the model as it is now, from its stored `rows`."""
        assert self._cut is not None
        if name in self._inputs:
            return self._inputs[name]
        if self._watch.model is not self._cut.before or self._watch.has_changed():
            raise InputError(self._cut.stale)
        return rows
