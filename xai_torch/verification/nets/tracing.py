"""Runs the user's own model on one row, and follows the row through each of torch's operations.

The model's Python code runs as it is, with its hooks. Wherever that code could see a value that
depends on the row, the trace ends, since another row might then take another branch. Values
are followed by their memory, whichever tensor shows it, and none may enter it unseen.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from xai_torch.models.callables import eagerly
from xai_torch.verification.nets import operations
from xai_torch.verification.nets.calls import Call, Operand, names, operands_in
from xai_torch.verification.nets.symbols import CONSTANT, Array, Builder, Symbols, Unreadable

MAX_ELEMENTS = 2**22
# They read a tensor's memory, and may do so without an operation.
_ITEMS = names("item __bool__ __complex__ __float__ __index__ __int__ __format__")
_READS = _ITEMS + names(
    "tolist numpy __array__ __dlpack__ data_ptr untyped_storage storage __deepcopy__ "
    "__reduce_ex__ __repr__ apply_ map_ map2_"
)
# Their results depend on a tensor's shape alone.
_OF_SHAPE = names(
    "empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones "
    "new_full _assert_tensor_metadata is_same_size"
)


@dataclass
class _Memory:
    """What a tensor and its aliases share.

    Attributes:
        storage: It is kept, so that no other gets its id.
        symbols, dtype: Of all its elements. None while it holds constants alone.
        last_use: The number of the last operation that took it.
    """

    storage: Any
    symbols: Symbols | None = None
    dtype: torch.dtype | None = None
    last_use: int = 0


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation would import the compiler, which takes seconds."""
        return False


class _Rehearsal(_Mode):
    """Finds the memories that outlast a call, such as the weights."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memories: dict[int, _Memory] = {}

    def note(self, values: Any) -> None:
        for storage in map(_storage, _tensors(values)):
            self.memories[id(storage)] = _Memory(storage)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note([*args, *(kwargs or {}).values()])
        return func(*args, **kwargs or {})


class Tracer(_Mode):
    """Keeps the symbols of each tensor's memory, so that views and writes in place need no rules.

    Attributes:
        unit, largest: The coarsest rounding and the least range of any type that the row is in.
        digest: Of every operation on the row, with its operands.
        operations: How many it has seen.
    """

    def __init__(self, builder: Builder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.builder = builder
        self.unit, self.largest = 0.0, float("inf")
        self.digest = hashlib.sha256()
        self._memories: dict[int, _Memory] = {}
        self._elements = self.operations = 0

    def run(self, model: Callable[[Tensor], Tensor], device: torch.device) -> Symbols:
        """The elements of the model's answer to one encoded row, `[1, d]`."""
        features = self.builder.features()
        row = torch.from_numpy(features.table[:1].copy()).to(device, copy=True)
        with torch.random.fork_rng(devices=[]), eagerly():
            with _Rehearsal() as rehearsal:
                rehearsal.note([model(row.clone())])
            self._memories = rehearsal.memories
            self._write(row, features)
            with _Guard(self), self:
                answer = model(row)
        self._use([answer])
        self._add_to_digest(self._operands(answer))
        return self.symbols(answer) or self.builder.constants(_on_host(answer).double().numpy())

    def symbols(self, tensor: Tensor) -> Symbols | None:
        """None if the tensor does not depend on the row."""
        memory = self._memories.get(id(_storage(tensor)))
        if memory is None or memory.symbols is None:
            return None
        if tensor.dtype != memory.dtype:
            raise Unreadable("reads the memory of a tensor as another type")
        symbols = memory.symbols.take(_addresses(tensor))
        return symbols if (symbols.owner != CONSTANT).any() else None

    def last_use(self, tensor: Tensor) -> int:
        return self._memory(tensor).last_use

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # With this operation, torch shows a tensor that it has just made of Python's numbers.
        if func.overloadpacket.__name__ != "lift_fresh":
            self._use(_tensors([*args, *kwargs.values()]))
        result = self._follow(func, args, kwargs)
        for tensor in _tensors([result]):
            self._memory(tensor)
        return result

    def _use(self, tensors: list[Tensor]) -> None:
        self.operations += 1
        for tensor in tensors:
            if tensor.numel() and id(_storage(tensor)) not in self._memories:
                raise Unreadable(
                    "uses a tensor that none of torch's operations made in this call, as one from "
                    "another thread or from DLPack is. It might depend on the input"
                )
            self._memory(tensor).last_use = self.operations

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            # It arrives whole where all its operands were made in inference mode.
            with self:
                return func.decompose(*args, **kwargs)
        name = func.overloadpacket.__name__
        if func.is_view or name.startswith("unsafe_split") or torch.Tag.inplace_view in func.tags:
            return self._viewed(name, args[0], func(*args, **kwargs))
        tensors = _tensors([*args, *kwargs.values()])
        if name in _OF_SHAPE or all(self._memory(one).symbols is None for one in tensors):
            return func(*args, **kwargs)
        given = _bound(func, args, kwargs)
        arguments = {key: self._operands(value) for key, value in given.items()}
        self._add_to_digest([str(func), *arguments.values()])
        result = func(*args, **kwargs)
        written = [
            given[one.name] for one in func._schema.arguments if one.is_write and one.name in given
        ]
        outputs = _tensors([result])
        outputs += [one for one in _tensors(written) if not any(one is known for known in outputs)]
        if not any(operand.traced for operand in operands_in(list(arguments.values()))):
            for tensor in _tensors(written):
                self._write(tensor, self.builder.constants(_on_host(tensor).double().numpy()))
            return result
        if not outputs or _has_dependent_shape(func, arguments):
            raise _control_flow("item" if name == "_local_scalar_dense" else name)
        self._record(Call(self.builder, func, arguments, outputs[0]), outputs)
        return result

    def _record(self, call: Call, outputs: list[Tensor]) -> None:
        self._elements += sum(tensor.numel() for tensor in outputs) * self.builder.depth
        if self._elements > MAX_ELEMENTS:
            raise Unreadable(f"computes over {MAX_ELEMENTS:,} numbers for one input, the limit")
        if call.result.is_floating_point():
            facts = torch.finfo(call.result.dtype)
            self.unit, self.largest = max(self.unit, facts.eps / 2), min(self.largest, facts.max)
        with np.errstate(all="ignore"):
            is_plain = call["out"] is None and not call.result.is_complex() and call.result.numel()
            self._write(call.result, operations.read(call) if is_plain else call.unknown())
        for tensor in outputs[1:]:
            self._write(tensor, call.unknown(tensor.numel()))

    def _add_to_digest(self, value: Any) -> None:
        if isinstance(value, Operand):
            numbers = value.value.to_dense().flatten().clone(memory_format=torch.contiguous_format)
            self.digest.update(repr((value.value.shape, numbers.dtype)).encode())
            self.digest.update(numbers.view(torch.uint8).numpy().tobytes())
            for part in value.traced or ():
                self.digest.update(part.tobytes())
        elif isinstance(value, list):
            for member in value:
                self._add_to_digest(member)
        elif not isinstance(value, torch.device):
            self.digest.update(repr(value).encode())

    def _viewed(self, name: str, base: Tensor, views: Any) -> Any:
        memory = self._memory(base)
        for view in _tensors([views]):
            is_other_type = view.dtype != base.dtype or name in ("set_", "resize_")
            if is_other_type and memory.symbols is not None:
                raise Unreadable(f"uses `{name}` on the memory of a tensor")
            if self._memory(view) is not memory:
                # A view of a subclass may have a storage of its own, which must stay alive too.
                memory.storage = memory.storage, _storage(view)
                self._memories[id(_storage(view))] = memory
        return views

    def _memory(self, tensor: Tensor) -> _Memory:
        storage = _storage(tensor)
        return self._memories.setdefault(id(storage), _Memory(storage))

    def _operands(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._operands, value))
        return Operand(_on_host(value), self.symbols(value)) if isinstance(value, Tensor) else value

    def _write(self, tensor: Tensor, symbols: Symbols) -> None:
        memory, addresses = self._memory(tensor), _addresses(tensor)
        known, storage = memory.symbols, _storage(tensor)
        if not isinstance(storage, torch.UntypedStorage):
            raise Unreadable("makes a sparse tensor of its input")
        # Memory that NumPy has seen can never be resized.
        if type(tensor) is Tensor and not storage.resizable():
            raise Unreadable("writes what depends on its input to memory that NumPy can read")
        if known is None:
            values = np.zeros(storage.nbytes() // tensor.itemsize)
            if len(addresses) < len(values):
                values = _on_host(tensor.as_strided([len(values)], [1], 0)).double().numpy()
            known = Symbols(*map(np.array, self.builder.constants(values)))
            memory.dtype = tensor.dtype
        for part, new in zip(known, symbols, strict=True):
            part[..., addresses] = new
        memory.symbols = known


class _Guard(TorchFunctionMode):
    """Sees the calls that never become operations."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tracer = self._tracer
        if name in _READS and any(map(tracer.symbols, _tensors(args))):
            raise _control_flow("item" if name in _ITEMS else name)
        if name == "one_hot" and (count := [*args[1:], kwargs.get("num_classes", -1)][0]) > 0:
            # Its own check of the ids would read them.
            return (args[0][..., None] == torch.arange(count, device=args[0].device)).long()
        # Whatever takes a list of tensors and gives one of them to no operation has read it.
        lists = [one for one in (*args, *kwargs.values()) if not isinstance(one, Tensor)]
        listed, before = list(filter(tracer.symbols, _tensors(lists))), tracer.operations
        result = func(*args, **kwargs)
        unused = {id(one) for one in listed if tracer.last_use(one) <= before}
        if unused - set(map(id, _tensors([result]))):
            raise _control_flow(name)
        return result


def _control_flow(name: str) -> Unreadable:
    return Unreadable(
        f"reads a value that depends on its input, by `{name}`, as an `if` on a tensor does. "
        "Another input might then take another path"
    )


def _has_dependent_shape(func: Any, arguments: dict[str, Any]) -> bool:
    if func.overloadpacket.__name__ == "index":
        indices = operands_in(arguments["indices"])
        return any(one.traced and one.value.dtype in (torch.bool, torch.uint8) for one in indices)
    return torch.Tag.dynamic_output_shape in func.tags


def _bound(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, with the defaults."""
    declared = func._schema.arguments
    defaults = {one.name: one.default_value for one in declared if one.has_default_value()}
    return defaults | dict(zip((one.name for one in declared), args, strict=False)) | kwargs


def _addresses(tensor: Tensor) -> Array:
    """Where in its memory each element lies, in the order of a flat copy."""
    addresses = np.array([tensor.storage_offset()])
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        addresses = (addresses[:, None] + stride * np.arange(size)).ravel()
    return addresses


def _storage(tensor: Tensor) -> Any:
    """The same object for all aliases. A sparse tensor has none, and stands for itself."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, Sequence) and not isinstance(values, str | bytes | range):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
