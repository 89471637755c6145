"""Torch modules and functions, called as their authors wrote them."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xai_torch.errors import InputError, ModelError
from xai_torch.models.box import Core
from xai_torch.tables.conversion import as_table, as_tensors
from xai_torch.tables.layouts import TensorLayout
from xai_torch.tables.schema import Schema

Select = Callable[[Any], Any]


class ModuleCall(Core):
    """The user's module in eval mode, fed in its own dtype and on its own device."""

    def __init__(self, module: nn.Module, schema: Schema, select: Select | None) -> None:
        super().__init__()
        self.module, self.schema, self.select = module, schema, select

    def forward(self, rows: Tensor) -> Tensor:
        dtype = next((t.dtype for t in state_of(self.module) if t.is_floating_point()), None)
        device = next((t.device for t in state_of(self.module)), rows.device)
        inputs = as_tensors(self.schema, rows, dtype, device)
        with _eval_mode(self.module):
            answer = _apply(self.module, self.module.forward, inputs)
        return as_tensor(answer, self.select).to(rows.device)

    def fingerprint(self) -> Hashable:
        return fingerprint(self.module)


class FunctionCall(Core):
    """A function, fed the kind of table that the user passed as `data`."""

    def __init__(self, function: Callable[..., Any], schema: Schema, select: Select | None = None) -> None:
        super().__init__()
        self.function, self.schema, self.select = function, schema, select
        self.on_host = not isinstance(schema.layout, TensorLayout)

    def forward(self, rows: Tensor) -> Tensor:
        if self.on_host:
            refuse_gradients(rows, "runs on the host")
        answer = _apply(self.function, self.function, as_table(self.schema, rows))
        return as_tensor(answer, self.select).to(rows.device)


def state_of(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(), module.buffers())


def fingerprint(module: nn.Module) -> Hashable:
    """Versions catch ordinary updates, and sums those made through `.data`, which bump no version."""
    tensors = list(state_of(module))
    versions = tuple(0 if tensor.is_inference() else tensor._version for tensor in tensors)
    sums = [tensor.detach().float().sum().nan_to_num().to(tensors[0].device) for tensor in tensors]
    return versions, tuple(torch.stack(sums).tolist() if sums else ())


def refuse_gradients(rows: Tensor, why: str) -> None:
    if rows.requires_grad and torch.is_grad_enabled():
        raise InputError(f"This model {why}, so it has no gradients. Detach the rows.")


def as_tensor(answer: Any, select: Select | None = None) -> Tensor:
    answer = answer if select is None else select(answer)
    if isinstance(answer, Tensor):
        return answer
    array = None if isinstance(answer, tuple | dict) else np.array(answer)
    if array is None or array.dtype.kind not in "fiub":
        raise ModelError(
            f"The model returned a {type(answer).__name__} that is not an array of numbers. "
            "Return scores, not labels, or pick them out with `wrap(..., select=)`."
        )
    return torch.from_numpy(array)


def _apply(model: Callable[..., Any], declared: Callable[..., Any], inputs: Any) -> Any:
    """Several tensors go in as several arguments, unless the model declares one argument for them all."""
    if not isinstance(inputs, tuple | dict):
        return model(inputs)
    code = getattr(declared, "__code__", None)
    names = code.co_varnames[hasattr(declared, "__self__") : code.co_argcount] if code else ()
    if isinstance(inputs, dict):
        return model(inputs) if names and names[0] not in inputs else model(**inputs)
    return model(inputs) if len(names) == 1 and len(inputs) > 1 else model(*inputs)


@contextmanager
def _eval_mode(module: nn.Module) -> Iterator[None]:
    # Flags are set one by one: `.train()` would overwrite a frozen submodule's own flag.
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True
