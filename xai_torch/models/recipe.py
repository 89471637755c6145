"""What an explainer was made from. The same recipe gives the same explainer, so a bundle need hold nothing else."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from xai_torch.models.box import BlackBox

# The box holds the first, and the others are no part of an answer or are tables.
_NOT_OPTIONS = ("output", "progress", "background")


@dataclass
class Recipe:
    """`tables` are the encoded arguments by name, and `possible` the rows of the first that obey the rules."""

    box: BlackBox
    options: dict[str, Any]
    tables: dict[str, Tensor]
    possible: Tensor
    unseen: list[list[Any]] = field(init=False)

    def __post_init__(self) -> None:
        self.unseen = [list(feature.unseen or ()) for feature in self.box.schema.features]


def options_of(explainer: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A constructor's `locals()` that have a default, safe from what the caller does to them later."""
    names = [name for name, own in inspect.signature(explainer).parameters.items() if own.default is not own.empty]
    given = {name: arguments[name] for name in names if name not in _NOT_OPTIONS}
    return {name: value if callable(value) else deepcopy(value) for name, value in given.items()}
