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
from scipy import sparse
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
from xai_torch.data.layouts import Table, TensorLayout, map_tensors, row_count
from xai_torch.data.schema import Schema
from xai_torch.devices import float64_device
from xai_torch.errors import InputError, ModelError, listing
from xai_torch.models.box import CallingCore, Select
from xai_torch.models.foreign import Foreign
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
        # SciPy's DOK format is a dict too.
        if self.spreads and isinstance(inputs, tuple | dict) and not sparse.issparse(inputs):
            answer = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
        else:
            answer = model(inputs)
        return answer if self.select is None else self.select(answer)


class ScriptedFunction(nn.Module):
    """A TorchScript function or method takes tensors only, as a module does."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function, self.__name__ = function, function.name

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.function(*inputs, **named)


class _Callable(CallingCore):
    schema: Schema

    def answer(self, rows: Tensor, change: Callable[[Any], Any] | None = None) -> Any:
        inputs = self.table(rows)
        return self.answer_as_given(inputs if change is None else change(inputs))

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
        self.least_batch, self.batch_size = _batch_limits(module)
        self.takes_tables = isinstance(schema.layout, TensorLayout) and not schema.layout.is_array
        layers = [part for part in module.modules() if isinstance(part, nn.Linear)]
        if layers and len(schema.shape) == 1:
            self.row_bytes = torch.float32.itemsize * max(layer.out_features for layer in layers)

    def forward(self, rows: Tensor) -> Tensor:
        raw = self.flat(as_tensor(self.answer(rows))).to(rows.device)
        return raw[: len(rows)] if len(rows) < self.least_batch else raw

    def table(self, rows: Tensor) -> Table:
        if len(rows) < self.least_batch:
            rows = torch.cat([rows, rows[-1:].expand(self.least_batch - len(rows), -1)])
        device = device_of(self.module) or rows.device
        dtype = float_dtype(self.module) if self.call.casts else None
        return as_tensors(self.schema, rows, torch.int64 if self.call.as_ids else dtype, device)

    def answer_as_given(self, table: Table) -> Any:
        with eval_mode(self.module):
            return self.call.answer(self.module, table)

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
        is_host_table = not isinstance(schema.layout, TensorLayout) or schema.layout.is_array
        self.on_host = is_host_table or isinstance(function, Foreign)
        if not self.on_host and float64_device(device) != device:
            self.home = device

    def forward(self, rows: Tensor) -> Tensor:
        if self.on_host:
            refuse_gradients(rows, "runs on the host")
        return self.flat(as_tensor(self.answer(rows))).to(rows.device)

    def table(self, rows: Tensor) -> Table:
        inputs = as_table(self.schema, rows)
        return inputs if self.home is None else map_tensors(lambda one: one.to(self.home), inputs)

    def answer_as_given(self, table: Table) -> Any:
        return self.call.answer(self.function, table)

    def direct(self, table: Table) -> Tensor:
        """The outputs on a table of the user's own."""
        if self.home is not None:
            table = map_tensors(lambda part: part.to(self.home), table)
        return self.flat(self.call(self.function, with_unread(self.schema.unread, table)))

    @property
    def gets_own_tensors(self) -> bool:
        return self.schema.is_float_tensor

    @property
    def may_round_by_batch(self) -> bool:
        return not self.on_host or getattr(self.function, "is_net", False)

    @property
    def live_model(self) -> Callable[..., Any]:
        return self.function


def _batch_limits(module: nn.Module) -> tuple[int, int | None]:
    """The fewest and the most inputs that a module takes, if it was exported with such limits."""
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    examples = (node.meta.get("val") for node in nodes if node.op == "placeholder")
    size = next((one.shape[0] for one in examples if isinstance(one, Tensor) and one.ndim), None)
    if isinstance(size, int):
        return size, size
    limits = getattr(module, "range_constraints", {}).get(size is not None and size.node.expr)
    if limits is None:
        return 0, None
    return int(limits.lower), int(limits.upper) if limits.upper.is_Integer else None


def in_batches(model: Callable[[Table], Tensor], size: int | None, table: Table) -> Tensor:
    """The model's outputs on a table of the user's own, asked for at most `size` rows at once."""
    positions = list(range(row_count(table)))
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
    calls = _calls_for_table(model, schema, rows, select)
    if not _hides_weights(model):
        return calls
    # The table's own floats lose no digits, if it takes them.
    return list(dict.fromkeys([*(replace(call, casts=False) for call in calls), *calls]))


def _calls_for_table(
    model: Callable[..., Any], schema: Schema, rows: Tensor, select: Select | None
) -> list[Call]:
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
    return torch.float32 if dtype is None and _hides_weights(module) else dtype


def _hides_weights(model: Any) -> bool:
    """Frozen TorchScript and a traced function hold theirs as constants."""
    is_scripted = isinstance(model, torch.jit.ScriptModule | ScriptedFunction)
    return is_scripted and not any(tensor.is_floating_point() for tensor in state_of(model))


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
    return any(map(_looks_up_ids, parts))


def _looks_up_ids(part: nn.Module) -> bool:
    """A scripted or an exported model has its layers as operations of a graph."""
    if isinstance(part, torch.fx.GraphModule):
        return any(str(node.target).startswith("aten.embedding") for node in part.graph.nodes)
    if isinstance(part, torch.jit.ScriptModule | ScriptedFunction):
        code = part.function if isinstance(part, ScriptedFunction) else part
        return "aten::embedding" in str(getattr(code, "inlined_graph", ""))
    return isinstance(part, nn.Embedding | nn.EmbeddingBag)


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
