"""Torch modules and functions, called as their authors wrote them."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xai_torch.blocks import in_blocks
from xai_torch.data.conversion import (
    as_numbers,
    as_table,
    as_tensors,
    take_rows_as_they_are,
    with_unread,
)
from xai_torch.data.features import holds_large_ids
from xai_torch.data.layouts import Table, TensorLayout, map_tensors, tensor_parts
from xai_torch.data.schema import Schema
from xai_torch.devices import float64_device
from xai_torch.errors import InputError, ModelError, listing
from xai_torch.models.box import Core, Select
from xai_torch.models.modes import eval_mode
from xai_torch.models.steps import shortened, steps_first, time_axis
from xai_torch.models.watch import device_of, state_of

# Hugging Face's words for the kinds of output.
_PROBLEM_TYPES = {
    "regression": "value",
    "single_label_classification": "logit",
    "multi_label_classification": "multilabel_logit",
}
_SUM_SLACK = 1e-4


@dataclass(frozen=True)
class Call:
    """How a model is called.

    Attributes:
        spreads: Several tensors go in as several arguments, not as one tuple or dict.
        as_ids: A frame or array goes in as integers.
        casts: Floats go to a module in the dtype of its weights, not in their own.
    """

    select: Select | None
    spreads: bool = True
    as_ids: bool = False
    casts: bool = True

    def __call__(self, model: Callable[..., Any], inputs: Any) -> Tensor:
        return as_tensor(self.answer(model, inputs))

    def answer(self, model: Callable[..., Any], inputs: Any) -> Any:
        """What the model returns, or the part of it that the user selects."""
        if self.spreads and isinstance(inputs, tuple | dict):
            answer = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
        else:
            answer = model(inputs)
        return answer if self.select is None else self.select(answer)


class _Callable(Core):
    schema: Schema

    def flat(self, raw: Tensor) -> Tensor:
        """Outputs for each step become one line, step by step."""
        if raw.ndim != 3:
            return raw
        raw = steps_first(raw, self.schema)
        self.steps = raw.shape[1]
        return raw.flatten(1)


class ModuleCall(_Callable):
    """The user's module in eval mode, fed in its own dtype and on its own device."""

    def __init__(self, module: nn.Module, schema: Schema, call: Call) -> None:
        super().__init__()
        self.module, self.schema, self.call = module, schema, call
        self.fixed_batch = _fixed_batch(module)
        layers = [part for part in module.modules() if isinstance(part, nn.Linear)]
        if layers and len(schema.shape) == 1:
            self.row_bytes = torch.float32.itemsize * max(layer.out_features for layer in layers)

    def forward(self, rows: Tensor) -> Tensor:
        count = len(rows)
        if self.fixed_batch is not None and count < self.fixed_batch:
            rows = torch.cat([rows, rows[-1:].expand(self.fixed_batch - count, -1)])
        raw = self.flat(as_tensor(self.answer(rows))).to(rows.device)
        return raw if len(rows) == count else raw[:count]

    def answer(self, rows: Tensor, change: Callable[[Any], Any] | None = None) -> Any:
        device = device_of(self.module) or rows.device
        dtype = float_dtype(self.module) if self.call.casts else None
        inputs = as_tensors(self.schema, rows, torch.int64 if self.call.as_ids else dtype, device)
        inputs = inputs if change is None else change(inputs)
        with eval_mode(self.module):
            return self.call.answer(self.module, inputs)

    def direct(self, table: Table) -> Tensor:
        """The outputs on the user's own tensors, which are only moved."""
        device = device_of(self.module)
        inputs = map_tensors(lambda part: part.to(device), table)
        with eval_mode(self.module):
            return self.flat(self.call(self.module, inputs))

    @property
    def gets_own_tensors(self) -> bool:
        """Whether the model gets an image or a sequence bit for bit as the user gave it."""
        is_cast = self.call.casts and float_dtype(self.module) not in (None, self.schema.dtype)
        return self.schema.is_float_tensor and (self.schema.is_bytes or not is_cast)

    @property
    def live_model(self) -> nn.Module:
        return self.module


class FunctionCall(_Callable):
    """A function, fed the kind of table that the user passed as `data`."""

    # Where it takes its tensors, if the rows cannot be there.
    home: torch.device | None = None

    def __init__(
        self, function: Callable[..., Any], schema: Schema, call: Call, device: torch.device
    ) -> None:
        super().__init__()
        self.function, self.schema, self.call = function, schema, call
        self.on_host = not isinstance(schema.layout, TensorLayout) or schema.layout.is_array
        if not self.on_host and float64_device(device) != device:
            self.home = device

    def forward(self, rows: Tensor) -> Tensor:
        if self.on_host:
            refuse_gradients(rows, "runs on the host")
        return self.flat(as_tensor(self.answer(rows))).to(rows.device)

    def answer(self, rows: Tensor, change: Callable[[Any], Any] | None = None) -> Any:
        inputs = as_table(self.schema, rows)
        if self.home is not None:
            inputs = map_tensors(lambda part: part.to(self.home), inputs)
        return self.call.answer(self.function, inputs if change is None else change(inputs))

    def direct(self, table: Table) -> Tensor:
        """The outputs on a table of the user's own."""
        if self.home is not None:
            table = map_tensors(lambda part: part.to(self.home), table)
        return self.flat(self.call(self.function, with_unread(self.schema.unread, table)))

    @property
    def gets_own_tensors(self) -> bool:
        return self.schema.is_float_tensor

    @property
    def live_model(self) -> Callable[..., Any]:
        return self.function


def _fixed_batch(module: nn.Module) -> int | None:
    """The one batch size that a module takes, if it was exported without a dynamic one."""
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    example = next((node.meta.get("val") for node in nodes if node.op == "placeholder"), None)
    size = example.shape[0] if isinstance(example, Tensor) and example.ndim else None
    return size if isinstance(size, int) else None


def in_batches(model: Callable[[Table], Tensor], size: int | None, table: Table) -> Tensor:
    """The model's outputs on a table of the user's own, asked for at most `size` rows at once."""
    positions = list(range(len((tensor_parts(table) or [table])[0])))
    if size is None or len(positions) <= size:
        return model(table)

    def outputs(block: slice) -> Tensor:
        chosen = positions[block]
        return model(take_rows_as_they_are(table, chosen)).reshape(len(chosen), -1)

    return in_blocks(outputs, len(positions), size)


def likely_calls(
    model: Callable[..., Any], schema: Schema, rows: Tensor, select: Select | None
) -> list[Call]:
    """The ways to call a model that its author may have meant, the likeliest first."""
    layout = schema.layout
    if isinstance(layout, TensorLayout):
        calls = tensor_calls(model, layout, select)
        return calls + [
            replace(call, casts=False) for call in calls if isinstance(model, nn.Module)
        ]
    if not (isinstance(model, nn.Module) and has_embedding(model)):
        return [Call(select)]
    is_id = [column.is_discrete for column in schema.columns]
    as_integers = [Call(select, as_ids=True)] if all(is_id) else []
    large = [repr(column.name) for column in schema.columns if holds_large_ids(column)]
    if large:
        if not as_integers:
            raise InputError(
                "A module gets a frame as one tensor of floats, which would round the ids above "
                f"2^53 in {listing(large)}. Pass a tuple or dict of tensors, with the ids in an "
                "integer one."
            )
        return as_integers
    ids = as_numbers(schema, rows)[:, is_id].nan_to_num(0.0)
    if ids.equal(ids.to(float_dtype(model) or ids.dtype).double()):
        return [Call(select), *as_integers]
    # The weights' dtype would turn one id into another.
    return [*as_integers, Call(select, casts=False), Call(select)]


def float_dtype(module: nn.Module) -> torch.dtype | None:
    dtype = next((tensor.dtype for tensor in state_of(module) if tensor.is_floating_point()), None)
    if dtype is None and any(".quantized." in type(part).__module__ for part in module.modules()):
        # Its packed weights are no tensors, and take nothing else.
        return torch.float32
    return dtype


def tensor_calls(
    model: Callable[..., Any], layout: TensorLayout, select: Select | None
) -> list[Call]:
    if layout.single:
        return [Call(select)]
    spreads = True
    # A compiled or scripted model may not show its signature. Both ways are then tried.
    with suppress(ValueError):
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        try:
            if layout.keys is None:
                signature.bind(*layout.shapes)
            else:
                signature.bind(**dict.fromkeys(layout.keys))
        except TypeError:
            spreads = False
    return [Call(select, spreads), Call(select, not spreads)]


def needs_several_arguments(model: Callable[..., Any]) -> bool:
    try:
        inspect.signature(model.forward if isinstance(model, nn.Module) else model).bind(None)
    except TypeError:
        return True
    except ValueError:
        # It does not show its signature.
        return False
    return False


@torch.no_grad()
def answers_each_step(core: ModuleCall | FunctionCall, rows: Tensor, width: int) -> bool:
    """Whether `width` outputs are one for each step, and not as many classes by chance."""
    axis = time_axis(core.schema)
    if axis is None or core.steps or width < 3 or width != core.schema.shape[axis]:
        return False
    some = rows[:2][: core.batch_size]
    try:
        with torch.random.fork_rng(devices=[]), eagerly():
            raw = as_tensor(core.answer(some, partial(shortened, axis)))
    except Exception:
        # The model takes one length only.
        return False
    return raw.shape == (len(some), width - 1)


@torch.no_grad()
def declared_output(core: ModuleCall | FunctionCall, rows: Tensor, raw: Tensor) -> str | None:
    """The kind of output that a model of several shows by its config or its last operation.

    Args:
        raw: Its outputs on `rows`.
    """
    config = getattr(uncompiled(core.live_model), "config", None)
    if hasattr(config, "problem_type") and core.call.select is None:
        # Without one, Hugging Face's own pipelines take a softmax.
        return _PROBLEM_TYPES.get(config.problem_type, "logit")  # type: ignore[union-attr]
    if raw.min() < 0 or raw.max() > 1 or (raw.sum(1) - 1).abs().max() < _SUM_SLACK:
        return None
    sigmoids = _Sigmoids()
    with eagerly(), sigmoids:
        outputs = as_tensor(core.answer(rows[: core.batch_size]))
    last = sigmoids.last
    is_last = last is not None and last.to(outputs).flatten().equal(outputs.flatten())
    return "multilabel" if is_last else None


def declared_classes(core: ModuleCall | FunctionCall, count: int) -> list[str] | None:
    """The names in a Hugging Face `config.id2label`. One that repeats gets its number."""
    config = getattr(uncompiled(core.live_model), "config", None)
    given = getattr(config, "id2label", None)
    if not isinstance(given, Mapping) or core.call.select is not None:
        return None
    labels = {str(number): str(label) for number, label in given.items()}
    if labels.keys() != set(map(str, range(count))):
        return None
    names = [labels[str(j)] for j in range(count)]
    if all(name in (f"LABEL_{j}", str(j)) for j, name in enumerate(names)):
        return None
    uses = Counter(names)
    names = [name if uses[name] == 1 else f"{name} ({j})" for j, name in enumerate(names)]
    return names if len(set(names)) == count else None


def eagerly() -> AbstractContextManager[Any]:
    """A compiled model would be compiled again under a mode."""
    # There is none if the compiler was never imported.
    may_be_compiled = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext()


class _Sigmoids(TorchFunctionMode):
    """Keeps the result of the last sigmoid that runs inside it."""

    last: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "").startswith(("sigmoid", "special_expit")):
            self.last = result
        return result


def undistributed(model: Any) -> Any:
    """The module inside Fabric's wrapper and DDP, whose forward would wait for other processes."""
    if type(model).__name__ == "_FabricModule":
        sharded = (part for part in model.modules() if is_fsdp_wrapper(part))
        return next((part for part in sharded if part.module is model.module), model.module)
    inner = getattr(model, "_orig_mod", model)
    return inner.module if isinstance(inner, nn.parallel.DistributedDataParallel) else model


def is_fsdp_wrapper(model: Any) -> bool:
    # By name, as its package is slow to import and some builds lack it.
    return type(model).__name__ == "FullyShardedDataParallel"


def uncompiled(model: Any) -> Any:
    inner = undistributed(model)
    return getattr(inner, "_orig_mod", inner)


def has_embedding(model: Any) -> bool:
    parts = model.modules() if isinstance(model, nn.Module) else ()
    return any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in parts)


def refuse_gradients(rows: Tensor, why: str) -> None:
    if rows.requires_grad and torch.is_grad_enabled():
        raise InputError(f"This model {why}, so it has no gradients. Detach the rows.")


def as_tensor(answer: Any) -> Tensor:
    """A model's answer as numbers. Of a record, that is its `logits` or its only tensor."""
    if isinstance(answer, Tensor):
        # A CUDA graph writes its next answer into the same memory.
        return answer.clone()
    fields = _fields(answer)
    if fields is not None:
        tensors = {
            name: value for name, value in fields.items() if isinstance(value, Tensor | np.ndarray)
        }
        if len(tensors) == 1 or "logits" in tensors:
            return as_tensor(tensors.get("logits", next(iter(tensors.values()))))
        picking = _picking(answer, tensors or fields)
        raise ModelError(
            f"The model returned a {type(answer).__name__} with the fields "
            f"{listing(map(repr, fields))}. Pick the one to explain with `wrap(..., select=)`, a "
            f"function of that record such as `lambda out: out{picking}`."
        )
    array = np.array(answer)
    if array.dtype.kind not in "fiub":
        raise ModelError(
            f"The model returned a {type(answer).__name__} that is not an array of numbers. "
            "Return scores, not labels, or pick them out with `wrap(..., select=)`."
        )
    return torch.from_numpy(array)


def _picking(answer: Any, names: Iterable[Any]) -> str:
    first = next(iter(names), 0)
    return f"[{first!r}]" if isinstance(answer, Mapping) or isinstance(first, int) else f".{first}"


def _fields(answer: Any) -> Mapping[Any, Any] | None:
    if isinstance(answer, Mapping):
        return answer
    holds_batches = isinstance(answer, list) and answer and getattr(answer[0], "ndim", 0) > 1
    if isinstance(answer, tuple) or holds_batches:
        return dict(zip(getattr(answer, "_fields", range(len(answer))), answer, strict=True))
    is_record = isinstance(answer, SimpleNamespace) or hasattr(answer, "__dataclass_fields__")
    return vars(answer) if is_record else None
