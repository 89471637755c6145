"""Reads operations that move or mix elements: layers, pooling, embeddings and indexing."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from xai_torch.verification.nets.calls import Call, Operand, names, operands_in
from xai_torch.verification.nets.elementwise import elementwise, greater, is_elementwise
from xai_torch.verification.nets.maps import Convolution, Matrix
from xai_torch.verification.nets.symbols import MIXED, Array, Opaque, Rounding, Symbols, joined

# The arguments whose elements an operation only moves.
_MOVED = ("self", "input", "tensors", "values", "source", "src")
_MOVERS = names(
    "cat stack index index_select gather flip roll repeat constant_pad_nd _unsafe_view index_put "
    "index_copy pixel_shuffle pixel_unshuffle channel_shuffle reflection_pad1d reflection_pad2d "
    "replication_pad1d replication_pad2d upsample_nearest1d upsample_nearest2d"
)
_BATCH_NORMS = names(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_batch_norm_no_update cudnn_batch_norm miopen_batch_norm"
)
_SOFTMAX_CHANGES = {"log": ("_softmax", "_log_softmax"), "exp": ("_log_softmax", "_softmax")}


def read(call: Call) -> Symbols:
    """The elements of a call's result."""
    call = _as_masked_fill(call)
    if converted := _other_softmax(call):
        return converted
    if call.name in _READERS:
        return _READERS[call.name](call) or call.unknown()
    return elementwise(call) if is_elementwise(call) else call.unknown()


def _as_masked_fill(call: Call) -> Call:
    """`x[mask] = number` is elementwise."""
    if call.name != "index_put" or call["accumulate"] or len(call["indices"]) > 1:
        return call
    mask, value = call["indices"][0], call["values"]
    if mask.value.dtype != torch.bool or mask.value.shape != call.result.shape:
        return call
    if value.traced or value.value.ndim:
        return call
    arguments = {"self": call["self"], "mask": mask, "value": value.value.item()}
    return replace(call, function=torch.ops.aten.masked_fill.Scalar, arguments=arguments)


def _moved(call: Call) -> Symbols | None:
    """The operation itself moves the elements' positions."""
    if not call.are_constant("index") or any(one.traced for one in operands_in(call["indices"])):
        return _looked_up(call)
    parts = [call.symbols(call["value"] or 0.0)]

    def positions(moves: bool, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [positions(moves, one) for one in value]
        if not isinstance(value, Operand):
            return value
        if not moves:
            return value.value
        start = sum(part.size for part in parts)
        parts.append(call.symbols(value))
        return torch.from_numpy(np.array(value.positions + start, float))

    arguments = {name: positions(name in _MOVED, value) for name, value in call.arguments.items()}
    if "value" in arguments:
        arguments["value"] = 0
    moved = call.function(**arguments).long().numpy()
    return None if call["accumulate"] else joined(parts).take(moved)


def _looked_up(call: Call) -> Symbols | None:
    """Lines of a constant table, chosen by levels or ids."""
    lines, indices = call["weight"] or call["self"], call["indices"] or call["index"]
    is_lookup = call.name in ("index", "index_select") or "embedding" in call.name
    if not is_lookup or lines.traced or call["dim"] or len(operands_in(indices)) > 1:
        return None
    ids = call.symbols(indices[0] if isinstance(indices, list) else indices)
    if isinstance(indices, list) and len(indices) > 1:
        return None
    width = math.prod(lines.value.shape[1:])
    owner = ids.owner.repeat(width)
    if (ids.varies | (ids.owner == MIXED)).any():
        return call.unknown(len(owner), owner)._replace(owner=owner)
    table = lines.numbers[ids.table.astype(np.int64)].reshape(call.builder.depth, -1)
    return call.builder.tabulated(table, owner)


def _embedding_bag(call: Call) -> Symbols | None:
    ids, (bags, width) = call["indices"].value.numel(), call.result.shape
    if not call.are_constant("offsets") or call["per_sample_weights"] or call["padding_idx"] >= 0:
        return None
    members = ids // bags
    is_even = np.array_equal(call["offsets"].numbers[:bags], np.arange(bags) * members)
    lines = _looked_up(call) if is_even and members * bags == ids else None
    windows = np.arange(ids * width).reshape(bags, -1, width).swapaxes(1, 2) if lines else None
    if lines is None or windows is None:
        return None
    how = ("sum", "mean", "max")[call["mode"]]
    # Some kernels add the lines up in the weights' own type.
    return _reduced(call, lines, windows.reshape(-1, members), how, members)


def _reduced(call: Call, symbols: Symbols, windows: Array, how: str, steps: int = 0) -> Symbols:
    """One number from each line of `windows`, which are positions among the symbols."""
    builder, members = call.builder, windows.shape[1]
    if how != "max":
        weights = np.full(windows.shape, 1 / members if how == "mean" else 1.0)
        return builder.summed(symbols.take(windows), weights, call.rounding(steps + 3, members))
    symbols = builder.settled(symbols).take(windows.T)
    while members > 1:
        half = (members + 1) // 2
        # With an odd number, the middle one is in both halves.
        first = np.arange(half * len(windows))
        symbols = greater(
            builder, symbols.take(first), symbols.take(first + symbols.size - len(first))
        )
        members = half
    return symbols


def _along_axes(how: str, call: Call) -> Symbols | None:
    if call["other"] is not None:
        return None
    positions, axes = call["self"].positions, call["dim"]
    axes = list(range(positions.ndim)) if axes in (None, []) else np.atleast_1d(axes).tolist()
    windows = np.moveaxis(positions, axes, range(-len(axes), 0)).reshape(call.result.numel(), -1)
    return _reduced(call, call.symbols(call["self"]), windows, how)


def _pooled(axes: int, call: Call) -> Symbols:
    source = call["self"]
    sizes, counts = source.value.shape[-axes:], call.result.shape[-axes:]
    windows = np.arange(math.prod(source.value.shape[:-axes]))[:, None]
    is_inside = np.ones_like(windows, bool)
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        places = _window_places(call, axis, size, count)
        is_valid = (places >= 0) & (places < size)
        # A place in the padding repeats one of the same window, which changes no maximum.
        places = np.where(is_valid, places, np.where(is_valid, places, 0).max(1, keepdims=True))
        shape = len(windows) * count, -1
        windows = (windows[:, None, :, None] * size + places[:, None]).reshape(shape)
        is_inside = (is_inside[:, None, :, None] & is_valid[:, None]).reshape(shape)
    if "max" in call.name:
        return _reduced(call, call.symbols(source), windows, "max")
    # On ones, the operation itself shows what it divides by.
    ones = torch.from_numpy(np.ones(source.value.shape))
    totals = call.function(**call.arguments | {"self": ones}).numpy().reshape(-1, 1)
    weights = is_inside * totals / is_inside.sum(1, keepdims=True)
    members = windows.shape[1]
    # Some kernels add in the tensor's own type.
    rounding = call.rounding(members + 3)
    return call.builder.summed(call.symbols(source).take(windows), weights, rounding)


def _window_places(call: Call, axis: int, size: int, count: int) -> Array:
    """`[count, members]` along one axis. Some may lie outside it."""
    steps = np.arange(count)[:, None]
    if call["kernel_size"] is None:
        starts, stops = steps * size // count, -(-(steps + 1) * size // count)
        places = starts + np.arange((stops - starts).max())
        return np.where(places < stops, places, -1)

    def option(name: str, default: int) -> int:
        values = np.atleast_1d(call[name] or default)
        return int(values[axis % len(values)])

    kernel = option("kernel_size", 1)
    starts = steps * option("stride", kernel) - option("padding", 0)
    return np.asarray(starts + np.arange(kernel) * option("dilation", 1))


def _product(left: str, right: str, call: Call) -> Symbols | None:
    first, second = call[left], call[right]
    is_batched = first.value.ndim > 2 and len(first.value) > 1
    if is_batched or not (call.are_constant(left) or call.are_constant(right)):
        return None
    inner = first.value.shape[-1]
    rounding = call.product_rounding(inner + 1, "matmul")
    if call.are_constant(right):
        symbols, weight = call.symbols(first), second.numbers.reshape(inner, -1)
    else:
        symbols = call.symbols(second).take(second.positions.reshape(inner, -1).T)
        weight = first.numbers.reshape(-1, inner).T
    factor = 1 if call["alpha"] is None else call["alpha"]
    matrix = Matrix(torch.from_numpy(np.ascontiguousarray(factor * weight)), symbols.size // inner)
    product = call.builder.mapped(symbols, matrix, rounding)
    if not call.are_constant(right):
        product = product.take(np.arange(product.size).reshape(matrix.repeats, -1).T)
    if left == "self":
        return product
    if not call.are_constant("self"):
        return None
    bias = call["beta"] * np.broadcast_to(call["self"].numbers, call.result.shape).ravel()
    return _with_bias(product, bias, rounding)


def _convolution(call: Call) -> Symbols | None:
    if call["transposed"] or not call.are_constant("weight", "bias"):
        return None
    weight, shape = call["weight"].value.double(), tuple(call.result.shape)
    axes = weight.ndim - 2
    stride, padding, dilation = (
        np.broadcast_to(call[name], axes).tolist() for name in ("stride", "padding", "dilation")
    )
    before = tuple(call["input"].value.shape)
    linear = Convolution(weight, before, shape, stride, padding, dilation, call["groups"])
    rounding = call.product_rounding(weight[0].numel() + 1, "conv")
    convolved = call.builder.mapped(call.symbols(call["input"]), linear, rounding)
    return _with_bias(convolved, _by_channel(call, "bias", 0.0), rounding)


def _with_bias(sums: Symbols, bias: Array, rounding: Rounding) -> Symbols:
    """It is one more term of the sums, whose rounding is allowed for but for its own part."""
    total = sums.affine(1, bias)
    return total._replace(absolute=total.absolute + rounding.relative * np.abs(bias))


def _batch_norm(call: Call) -> Symbols | None:
    if call["training"] or not call.are_constant("weight", "bias", "running_mean", "running_var"):
        return None
    epsilon = call["epsilon"] if call["eps"] is None else call["eps"]
    factor = _by_channel(call, "weight", 1.0) / np.sqrt(_by_channel(call, "running_var") + epsilon)
    symbols, rounding = call.builder.settled(call.symbols(call["input"])), call.rounding(2, 6)
    centred = symbols.affine(1, -_by_channel(call, "running_mean"), rounding)
    return centred.affine(factor, _by_channel(call, "bias", 0.0), rounding)


def _by_channel(call: Call, name: str, default: float = 0.0) -> Array:
    """A parameter's value for each element of the result."""
    values = np.array(default) if call[name] is None else call[name].numbers
    shape = call.result.shape
    return np.broadcast_to(values.reshape(-1, *[1] * (len(shape) - 2)), shape).ravel()


def _softmax(call: Call) -> Symbols:
    """It has no bounds. At a net's end it needs none, as it keeps the order of the classes."""
    positions = call["self"].positions
    lines = np.moveaxis(positions, call["dim"], -1)
    logits = call.symbols(call["self"]).take(lines), lines.shape[-1]
    found = call.builder.unknown(positions.size, Opaque(call.name, logits=logits))
    return found.take(lines.ravel().argsort())


def _other_softmax(call: Call) -> Symbols | None:
    """The logarithm of a softmax, or the exponential of a log-softmax."""
    if call.name not in _SOFTMAX_CHANGES:
        return None
    before, after = _SOFTMAX_CHANGES[call.name]
    layer, places = call.builder.only_layer(call.symbols(call["self"]))
    opaque = call.builder.opaque.get(layer)
    if opaque is None or opaque.logits is None or opaque.operation != before:
        return None
    return call.builder.unknown(opaque.logits[0].size, replace(opaque, operation=after)).take(
        places
    )


_READERS: dict[str, Callable[[Call], Symbols | None]] = {
    **dict.fromkeys(_MOVERS, _moved),
    **dict.fromkeys(_BATCH_NORMS, _batch_norm),
    "zero": lambda call: call.builder.constants(np.zeros(call.result.numel())),
    "embedding": _looked_up,
    "_embedding_bag": _embedding_bag,
    "_embedding_bag_forward_only": _embedding_bag,
    "sum": partial(_along_axes, "sum"),
    "mean": partial(_along_axes, "mean"),
    "amax": partial(_along_axes, "max"),
    "max": partial(_along_axes, "max"),
    **{
        name.format(axes): partial(_pooled, axes)
        for axes in (2, 3)
        for name in (
            "avg_pool{}d",
            "_adaptive_avg_pool{}d",
            "max_pool{}d_with_indices",
            "adaptive_max_pool{}d",
        )
    },
    "mm": partial(_product, "self", "mat2"),
    "bmm": partial(_product, "self", "mat2"),
    "mv": partial(_product, "self", "vec"),
    "dot": partial(_product, "self", "tensor"),
    "addmm": partial(_product, "mat1", "mat2"),
    "convolution": _convolution,
    "_convolution": _convolution,
    "_softmax": _softmax,
    "_log_softmax": _softmax,
}
