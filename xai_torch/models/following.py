"""Explainers that follow their model: when it has changed, they are built again from their recipe."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from xai_torch.data.conversion import as_table
from xai_torch.data.layouts import Encoded
from xai_torch.errors import InputError
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.concepts import ConceptSchema, holds_images
from xai_torch.models.recipe import LABELS, Recipe, table_arguments
from xai_torch.models.watch import Watch
from xai_torch.models.wrapping import current_box

Explainer = TypeVar("Explainer")
_REBUILDING = threading.RLock()


def follows_model(cls: type[Explainer]) -> type[Explainer]:
    """Make each public method of an explainer answer as a new explainer of the present model would.

    The constructor must set `self._recipe`, and take the model, the recipe's tables and options, and `progress`.
    """
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(cls, name, _following(method))
    setattr(cls, "__init__", _recording(cls))  # noqa: B010
    return cls


def follow(explainer: Any) -> None:
    """Build the explainer again, in place, if its model has changed."""
    if not explainer._recipe.is_stale():
        return
    with _REBUILDING:
        # Another thread may have done it meanwhile.
        if explainer._recipe.is_stale():
            fresh = _rebuilt(explainer._recipe)
            # What the user or a subclass has set stays, and what was computed from the old model goes.
            kept = {
                name: value
                for name, value in vars(explainer).items()
                if not isinstance(getattr(type(explainer), name, None), functools.cached_property)
            }
            explainer.__dict__ = kept | vars(fresh)


def _following(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def following(self: Any, *arguments: Any, **options: Any) -> Any:
        follow(self)
        return method(self, *arguments, **options)

    return following


def _recording(cls: type[Any]) -> Callable[..., None]:
    """The constructor, which also notes in the recipe what only a rebuild needs."""
    construct = cls.__init__
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def recording(self: Any, *arguments: Any, **options: Any) -> None:
        construct(self, *arguments, **options)
        given = signature.bind(self, *arguments, **options).arguments
        recipe = self._recipe
        recipe.settle()
        recipe.explainer, recipe.progress = cls, given.get("progress")
        if isinstance(schema := recipe.box.schema, ConceptSchema):
            recipe.encoder = Watch(schema.model.encoder)
            tables = {name: given[name] for name in recipe.tables if name != LABELS}
            recipe.images = {
                name: table for name, table in tables.items() if holds_images(schema.model, table)
            }

    return recording


# What is made in inference mode could never take part in a gradient.
@torch.inference_mode(False)
def _rebuilt(recipe: Recipe) -> Any:
    box = current_box(recipe.box)
    tables = table_arguments(recipe.tables, recipe.box)
    for name in tables.keys() - {LABELS}:
        if name in recipe.images:
            tables[name] = recipe.images[name]
        else:
            _require_same_encoder(recipe)
            tables[name] = _recoded(tables[name], recipe.box, box)
    return recipe.explainer(box, **tables, **recipe.options, progress=recipe.progress)


def _recoded(table: Encoded, old: BlackBox, new: BlackBox) -> Encoded:
    """A refitted encoder may know other levels, which moves their codes."""
    return table if new is old else Encoded(encode(new, as_table(old.schema, table.rows)))


def _require_same_encoder(recipe: Recipe) -> None:
    schema, watch = recipe.box.schema, recipe.encoder
    if (
        watch
        and isinstance(schema, ConceptSchema)
        and (watch.model is not schema.model.encoder or watch.has_changed())
    ):
        raise InputError(
            "The encoder has changed, and this explainer holds only a table of its old concepts. "
            "Build a new explainer. One that is given the images follows the encoder by itself."
        )
