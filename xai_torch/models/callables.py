"""Torch modules and functions, called as their authors wrote them."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from xai_torch.errors import InputError, ModelError, listing
from xai_torch.models.box import Core
from xai_torch.tables.conversion import as_table, as_tensors
from xai_torch.tables.layouts import TensorLayout
from xai_torch.tables.schema import Schema

Select = Callable[[Any], Any]


@dataclass(frozen=True)
class Call:
    """How a model is called.

    Attributes:
        spreads: Several tensors go in as several arguments, not as one tuple or dict.
        as_ids: A frame or array goes in as integers.
    """

    select: Select | None
    spreads: bool = True
    as_ids: bool = False

    def __call__(self, model: Callable[..., Any], inputs: Any) -> Tensor:
        if self.spreads and isinstance(inputs, tuple | dict):
            answer = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
        else:
            answer = model(inputs)
        return as_tensor(answer if self.select is None else self.select(answer))


class ModuleCall(Core):
    """The user's module in eval mode, fed in its own dtype and on its own device."""

    def __init__(self, module: nn.Module, schema: Schema, call: Call) -> None:
        super().__init__()
        self.module, self.schema, self.call = module, schema, call

    def forward(self, rows: Tensor) -> Tensor:
        first = next(state := state_of(self.module), rows)
        floats = (tensor for tensor in chain([first], state) if tensor is not rows and tensor.is_floating_point())
        dtype, device = next((tensor.dtype for tensor in floats), None), first.device
        inputs = as_tensors(self.schema, rows, torch.int64 if self.call.as_ids else dtype, device)
        with eval_mode(self.module):
            return self.call(self.module, inputs).to(rows.device)

    def fingerprint(self) -> Hashable:
        return fingerprint(self.module)


class FunctionCall(Core):
    """A function, fed the kind of table that the user passed as `data`."""

    def __init__(self, function: Callable[..., Any], schema: Schema, call: Call) -> None:
        super().__init__()
        self.function, self.schema, self.call = function, schema, call
        self.on_host = not isinstance(schema.layout, TensorLayout)

    def forward(self, rows: Tensor) -> Tensor:
        if self.on_host:
            refuse_gradients(rows, "runs on the host")
        return self.call(self.function, as_table(self.schema, rows)).to(rows.device)


def likely_calls(model: Callable[..., Any], schema: Schema, select: Select | None) -> list[Call]:
    """The ways to call a model that its author may have meant, the likeliest first."""
    layout = schema.layout
    if not isinstance(layout, TensorLayout):
        may_be_ids = has_embedding(model) and all(c.seen_only or c.levels is not None for c in schema.columns)
        return [Call(select), *[Call(select, as_ids=True)] * may_be_ids]
    return tensor_calls(model, layout, select)


def tensor_calls(model: Callable[..., Any], layout: TensorLayout, select: Select | None) -> list[Call]:
    if layout.single:
        return [Call(select)]
    spreads = True
    # A compiled or scripted model may not show its signature, and then both ways are simply tried.
    with suppress(ValueError):
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        try:
            signature.bind(*layout.shapes) if layout.keys is None else signature.bind(**dict.fromkeys(layout.keys))
        except TypeError:
            spreads = False
    return [Call(select, spreads), Call(select, not spreads)]


def undistributed(model: Any) -> Any:
    """The module inside DDP, whose own forward would wait for the other processes."""
    inner = getattr(model, "_orig_mod", model)
    return inner.module if isinstance(inner, nn.parallel.DistributedDataParallel) else model


def uncompiled(model: Any) -> Any:
    return getattr(inner := undistributed(model), "_orig_mod", inner)


def has_embedding(model: Any) -> bool:
    parts = model.modules() if isinstance(model, nn.Module) else ()
    return any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in parts)


def _parts_of(module: nn.Module) -> list[nn.Module]:
    """`modules()` in its order, but several times faster, as it builds no names. A shared part comes twice."""
    parts = [module]
    for child in module._modules.values():
        parts += () if child is None else _parts_of(child)
    return parts


def state_of(module: nn.Module) -> Iterator[Tensor]:
    """The parameters, then the buffers."""
    parts = _parts_of(module)
    holders: list[Mapping[str, Tensor | None]] = [part._parameters for part in parts]
    holders += [part._buffers for part in parts]
    return (tensor for holder in holders for tensor in holder.values() if tensor is not None)


def fingerprint(module: nn.Module) -> Hashable:
    """Versions catch ordinary updates, and sums those made through `.data`, which bump no version."""
    tensors = [tensor for tensor in state_of(module) if not is_lazy(tensor)]
    versions = tuple(0 if tensor.is_inference() else tensor._version for tensor in tensors)
    with torch.no_grad():
        sums = [tensor.sum(dtype=torch.float32).to(tensors[0].device) for tensor in tensors]
        return versions, tuple(torch.stack(sums).nan_to_num().tolist() if sums else ())


def refuse_gradients(rows: Tensor, why: str) -> None:
    if rows.requires_grad and torch.is_grad_enabled():
        raise InputError(f"This model {why}, so it has no gradients. Detach the rows.")


def as_tensor(answer: Any) -> Tensor:
    """A model's answer as numbers. Of a record, that is its `logits` or its only tensor."""
    if isinstance(answer, Tensor):
        return answer
    if (fields := _fields(answer)) is not None:
        tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor | np.ndarray)}
        if len(tensors) == 1 or "logits" in tensors:
            return as_tensor(tensors.get("logits", next(iter(tensors.values()))))
        raise ModelError(
            f"The model returned a {type(answer).__name__} with the fields {listing(map(repr, fields))}. "
            "Pick the one to explain with `wrap(..., select=)`, a function of that record."
        )
    if (array := np.array(answer)).dtype.kind not in "fiub":
        raise ModelError(
            f"The model returned a {type(answer).__name__} that is not an array of numbers. "
            "Return scores, not labels, or pick them out with `wrap(..., select=)`."
        )
    return torch.from_numpy(array)


def _fields(answer: Any) -> Mapping[Any, Any] | None:
    if isinstance(answer, Mapping):
        return answer
    if isinstance(answer, tuple) or (isinstance(answer, list) and answer and getattr(answer[0], "ndim", 0) > 1):
        return dict(zip(getattr(answer, "_fields", range(len(answer))), answer, strict=True))
    return vars(answer) if isinstance(answer, SimpleNamespace) or hasattr(answer, "__dataclass_fields__") else None


@contextmanager
def eval_mode(module: nn.Module) -> Iterator[None]:
    # Flags are set one by one: `.train()` would overwrite a frozen submodule's own flag.
    training = [part for part in _parts_of(module) if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


class PinnedStatistics:
    """Inside it, a module's BatchNorm layers use copies of the statistics that they had when it was made.

    The backward pass reads them again, and a training pass in between would have changed them in place.
    """

    def __init__(self, model: Any) -> None:
        parts = model.modules() if isinstance(model, nn.Module) else ()
        norms = (part for part in parts if isinstance(getattr(part, "running_var", None), Tensor))
        self._others = [
            (part._buffers, name, own.clone())
            for part in norms
            for name, own in part.named_buffers("", False)
            if not is_lazy(own)
        ]

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        before = [(buffers, name, buffers[name]) for buffers, name, _ in self._others]
        for buffers, name, other in self._others:
            buffers[name] = other
        self._others = before  # type: ignore[assignment]
