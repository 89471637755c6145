"""What an explainer was made from. The same recipe gives the same explainer, so a bundle need hold nothing else."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from xai_torch.data.layouts import Encoded, Table
from xai_torch.models.box import BlackBox
from xai_torch.models.watch import Watch

# The box holds the first, and the others are no part of an answer or are tables.
_NOT_OPTIONS = ("output", "progress", "background")
# The one table that holds no rows.
LABELS = "y_cal"


@dataclass
class Recipe:
    """The arguments of an explainer's constructor.

    Attributes:
        tables: The encoded arguments by name.
        possible: The rows of the first table that obey the rules.
        keeps_outputs: Whether the explainer holds anything that was computed from the model's outputs. If not, a
            training step of a module needs no rebuild.
        images, encoder: Of a concept model, the tables that were given as images, and the encoder that read them.
    """

    box: BlackBox
    options: dict[str, Any]
    tables: dict[str, Tensor]
    possible: Tensor
    keeps_outputs: bool = True
    unseen: list[list[Any]] = field(init=False)
    explainer: type[Any] = field(init=False)
    progress: bool | None = field(init=False)
    images: dict[str, Table] = field(init=False, default_factory=dict)
    encoder: Watch | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.unseen = [list(feature.unseen or ()) for feature in self.box.schema.features]
        if self.box.source is not None:
            self._watch = self.box.source.watch
            return
        self._watch = Watch(self.box.core.live_model if self.keeps_outputs else None)

    def settle(self) -> None:
        """Ignore what a mere call changes, such as a log of the calls. It is no part of the model."""
        if self.box.source is not None or not self._watch.has_members:
            return
        # The constructor's own calls may have shown that already.
        if not self._watch.has_changed():
            with torch.no_grad():
                self.box(self.possible[:2])
        self._watch.settle()

    def is_stale(self) -> bool:
        """Whether the model has changed in a way that the explainer does not see by calling it."""
        return self._watch.has_changed()


def table_arguments(tables: Mapping[str, Tensor], box: BlackBox) -> dict[str, Any]:
    """A recipe's tables as a constructor takes them."""
    arguments: dict[str, Any] = {
        name: Encoded(table.to(box.device)) for name, table in tables.items()
    }
    if LABELS in tables:
        labels = tables[LABELS].cpu().numpy()
        arguments[LABELS] = labels if box.classes is None else box.classes[labels]
    return arguments


def options_of(explainer: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's `locals()` that have a default, safe from what the caller does to them later."""
    names = [
        name
        for name, own in inspect.signature(explainer).parameters.items()
        if own.default is not own.empty
    ]
    given = {name: arguments[name] for name in names if name not in _NOT_OPTIONS}
    return {name: value if callable(value) else deepcopy(value) for name, value in given.items()}
