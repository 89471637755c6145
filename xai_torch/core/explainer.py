"""What all explainers share: a game, their constructor's arguments, and following their model."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from xai_torch.blocks import grouped
from xai_torch.core.by_input import one_by_one
from xai_torch.core.explanation import Explanation, concatenated
from xai_torch.core.game import Game
from xai_torch.core.players import require_few_players
from xai_torch.data.conversion import as_table
from xai_torch.data.layouts import Encoded, Table
from xai_torch.distributions.base import snapshot
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.cuts import KeptInputs
from xai_torch.models.targets import row_targets
from xai_torch.models.watch import Watch
from xai_torch.models.wrapping import current_box

# The one table that holds no rows.
LABELS = "y_cal"
_REBUILDING = threading.RLock()
Method = TypeVar("Method", bound=Callable[..., Any])


class Explainer:
    """The same box, tables and options give the same explainer, so a bundle holds nothing else.

    Before each public method of a subclass, it is built again from them if the model has changed.

    Args:
        tables: The subclass's arguments that are tables, encoded, by their names.
        possible: Rows of the first table that obey the rules.
        keeps_outputs: Whether it holds anything that was computed from the model's outputs. If
            not, a training step of a module needs no rebuild.
    """

    _class: type[Any]
    _options: dict[str, Any]
    _progress: bool | None
    _limits_players, _by_entries = True, False
    _inputs: KeptInputs

    def __init__(
        self, game: Game, tables: dict[str, Tensor], possible: Tensor, keeps_outputs: bool = True
    ) -> None:
        require_few_players(len(game.players) if self._limits_players else 0)
        self._game = game
        self._box = box = game.box
        self._tables = tables
        self._possible = possible
        self._unseen = [tuple(feature.unseen or ()) for feature in box.schema.features]
        self._siblings: dict[Any, Self] = {}
        if box.source is not None:
            self._watch = box.source.watch
        else:
            self._watch = Watch(box.core.live_model if keeps_outputs else None)

    def __init_subclass__(cls) -> None:
        # A user's subclass of an explainer inherits the methods as they are.
        if Explainer in cls.__bases__:
            for name, method in list(vars(cls).items()):
                if inspect.isfunction(method) and not name.startswith("_"):
                    setattr(cls, name, following(method))
            cls.__init__ = _recording(cls)  # type: ignore[method-assign]

    @property
    def _serves_any_weights(self) -> bool:
        """Whether a loss holds nothing of the weights, so that no training step needs a rebuild."""
        return False

    def _encode(self, table: Table, traced: bool = False) -> Tensor:
        rows = encode(self._box, table, traced)
        self._game.rules.require(rows)
        return rows

    def _follow(self) -> None:
        """Build the explainer again, in place, if its model has changed."""
        if not self._watch.has_changed():
            return
        with _REBUILDING:
            # Another thread may have done it meanwhile.
            if self._watch.has_changed():
                fresh = self._rebuilt(current_box(self._box))
                # What the user or a subclass has set stays. What the old model gave goes.
                kept = {
                    name: value
                    for name, value in vars(self).items()
                    if not isinstance(getattr(type(self), name, None), functools.cached_property)
                }
                self.__dict__ = kept | vars(fresh)

    # What is made in inference mode could never take part in a gradient.
    @torch.inference_mode(False)
    def _rebuilt(self, box: BlackBox, **changes: Any) -> Any:
        old = self._box
        tables = table_arguments(self._tables, old)
        for name in tables.keys() - {LABELS}:
            if old.schema.is_hidden:
                tables[name] = self._inputs.behind(name, tables[name])
            elif box.schema is not old.schema:
                # A refitted encoder may know other levels, which moves their codes.
                tables[name] = Encoded(encode(box, as_table(old.schema, tables[name].rows)))
        return self._class(box, **tables, **self._options | changes, progress=self._progress)

    def _sibling(self, target: Any) -> Self:
        """The explainer that is this one but for its `target`."""
        if target not in self._siblings:
            box = self._box.with_outputs(self._box.outputs.all_labels or self._box.outputs)
            self._siblings[target] = self._rebuilt(box, target=target)
        return self._siblings[target]

    def _explain_by_target(
        self, rows: Table, target: Any, method: str = "explain", **options: Any
    ) -> Any:
        """Explain each row with the sibling for its target."""
        encoded = encode(self._box, rows, options.get("differentiable", False))
        positions, back = grouped(row_targets(target, len(encoded), self._box.outputs))
        self._game.rules.require(encoded)
        parts = []
        for label, chosen in (positions or {self._options["target"]: []}).items():
            explain = getattr(self._sibling(label), method)
            parts.append(explain(Encoded(encoded[chosen]), **options))
        return concatenated(parts)[back]


def table_arguments(tables: Mapping[str, Tensor], box: BlackBox) -> dict[str, Any]:
    """An explainer's tables as its constructor takes them."""
    arguments: dict[str, Any] = {
        name: Encoded(table.to(box.device)) for name, table in tables.items()
    }
    if LABELS in tables:
        arguments[LABELS] = box.outputs.true_labels(tables[LABELS])
    return arguments


def following(method: Method) -> Method:
    """A function of an explainer, run as its public methods are."""

    @functools.wraps(method)
    def followed(self: Explainer, *arguments: Any, **options: Any) -> Any:
        if not (options.get("differentiable") and self._serves_any_weights):
            self._follow()
        if self._game.players.varies or self._by_entries:
            result = one_by_one(method, self, *arguments, **options)
        else:
            result = method(self, *arguments, **options)
        return result._stating(self._box.outputs) if isinstance(result, Explanation) else result

    return cast(Method, followed)


def _recording(cls: type[Explainer]) -> Callable[..., None]:
    """The constructor, which also notes its arguments."""
    construct = cls.__init__
    signature = inspect.signature(construct)
    optional = [name for name, one in signature.parameters.items() if one.default is not one.empty]

    @functools.wraps(construct)
    def recording(self: Explainer, *arguments: Any, **options: Any) -> None:
        bound = signature.bind(self, *arguments, **options)
        bound.apply_defaults()
        given = bound.arguments
        self._class, self._progress = cls, given["progress"]
        construct(self, *arguments, **options)
        # The box holds `output`, and `progress` is no part of an answer.
        skipped = {"output", "progress", *self._tables}
        self._options = {name: snapshot(given[name]) for name in optional if name not in skipped}
        tables = {name: given[name] for name in self._tables if name != LABELS}
        self._inputs = KeptInputs(self._box.schema, tables)
        # What a mere call changes, such as a log of the calls, is no part of the model.
        if self._box.source is None:
            self._watch.settle(lambda: self._game.using().evaluate(self._possible[:2]))

    return recording
