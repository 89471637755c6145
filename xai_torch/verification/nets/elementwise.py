"""Reads operations that work element by element.

On an element that depends on one feature, the operation itself is run for each slot, whatever it
is. Only what changes with a number needs one of the rules here.
"""

from collections.abc import Callable
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xai_torch.verification.nets.activations import Curve, Rectifier
from xai_torch.verification.nets.calls import Call, Operand, names
from xai_torch.verification.nets.symbols import (
    CONSTANT,
    MIXED,
    Array,
    Builder,
    Rounding,
    Symbols,
    joined,
)

Operands = dict[str, Symbols]
# None where it does not apply to these operands.
Rule = Callable[[Call, Operands], Symbols | None]
_CASTS = {"_to_copy": "self", "copy": "src", "clone": "self", "fill": "value"}
_CURVES = names(
    "tanh sigmoid gelu silu softplus elu celu mish hardswish hardsigmoid asinh log1p exp"
)
# Where a curve is tabulated, if not everywhere.
_RANGES = {"log1p": {"start": -0.5}, "exp": {"stop": 50.0}}
# A library's function is within so many roundings of `1 + |f|`, in float32 at the least.
_CURVE_ROUNDINGS = 32


def is_elementwise(call: Call) -> bool:
    return call.name in _RULES or torch.Tag.pointwise in _plain_function(call).tags


def elementwise(call: Call) -> Symbols:
    builder = call.builder
    keys = [name for name, value in call.arguments.items() if isinstance(value, Operand)]
    keys = [_CASTS[call.name]] if call.name in _CASTS else keys
    given = {name: _spread(call, call[name]) for name in keys}
    owner = reduce(_common_owner, (one.owner for one in given.values()))
    if (owner == MIXED).any() and any(builder.has_slots(one).any() for one in given.values()):
        given = {
            name: builder.copied(one) if builder.has_slots(one).any() else one
            for name, one in given.items()
        }
        owner = reduce(_common_owner, (one.owner for one in given.values()))
    # Only an element of one feature has a table.
    varies = np.any([one.varies for one in given.values()], 0) | (owner == MIXED)
    if not varies.any():
        return _rounded_tables(call, builder.tabulated(_table(call, given), owner))
    rule = _RULES.get(call.name)
    found = rule and rule(call, {name: one.bare() for name, one in given.items()})
    found = found or call.unknown(owner=owner[varies])
    if (owner == MIXED).all():
        return found
    listed = builder.tabulated(_table(call, given), owner)
    # Such as a product with 0, or a test for NaN.
    varies &= found.varies | (owner == MIXED)
    found = found._replace(owner=owner, table=listed.table)
    return _rounded_tables(call, found.where(varies, listed))


def greater(builder: Builder, first: Symbols, second: Symbols) -> Symbols:
    """`max(a, b) = b + relu(a - b)`, of bare symbols. The model does not round in this."""
    if not first.varies.any():
        first, second = second, first
    if second.varies.any():
        excess = _rectified(builder, _sum(builder, first, second.affine(-1, 0), Rounding()), 0.0)
        greatest = _sum(builder, excess, second, Rounding())
        builder.mark_greater(first, second)
        return greatest
    is_finite = np.isfinite(second.shift)
    limit = np.where(is_finite, second.shift, 0.0)
    above = _rectified(builder, first.affine(1, -limit), 0.0).affine(1, limit)
    above = above._replace(absolute=above.absolute + second.absolute)
    return above.where(is_finite, first.where(second.shift < 0, second))


def _plain_function(call: Call) -> Any:
    """The operation that does not write in place."""
    if call.function.namespace != "aten" or not call.function._schema.is_mutable:
        return call.function
    packet = getattr(torch.ops.aten, call.name, None)
    overload = call.function._overloadname
    return getattr(packet, overload, None) or getattr(packet, "Tensor_" + overload, call.function)


def _spread(call: Call, argument: Any) -> Symbols:
    """An operand or a number, broadcast to the result."""
    positions = argument.positions if isinstance(argument, Operand) else np.zeros((), np.int64)
    if positions.shape == call.result.shape:
        return call.symbols(argument)
    return call.symbols(argument).take(np.broadcast_to(positions, call.result.shape))


def _common_owner(first: Array, second: Array) -> Array:
    agrees = (first == second) | (second == CONSTANT)
    return np.where(first == CONSTANT, second, np.where(agrees, first, MIXED))


def _table(call: Call, given: Operands) -> Array:
    """The operation itself, on each operand's table in that operand's own type."""
    arguments = dict(call.arguments)
    for name, symbols in given.items():
        operand = call[name]
        # A tensor of no axes takes another part in the choice of the result's type.
        if isinstance(operand, Operand) and not (operand.value.ndim or operand.traced):
            arguments[name] = operand.value
        else:
            dtype = operand.value.dtype if isinstance(operand, Operand) else torch.float64
            arguments[name] = torch.from_numpy(np.array(symbols.table)).to(dtype)
    if call.name in _CASTS:
        table = arguments[_CASTS[call.name]]
    else:
        table = _plain_function(call)(**arguments)
    shape = call.builder.depth, call.result.numel()
    return np.asarray(table.to(call.result.dtype).double().expand(shape).numpy())


def _rounded_tables(call: Call, symbols: Symbols) -> Symbols:
    """Another device or another batch may round a table's entries otherwise."""
    has_slots = call.builder.has_slots(symbols)
    if not has_slots.any():
        return symbols
    sizes = np.abs(np.nan_to_num(symbols.table)).max(0)
    return symbols._replace(
        absolute=symbols.absolute + has_slots * call.rounding(4).relative * sizes
    )


def _argument(call: Call, given: Operands, name: str) -> Symbols:
    return given[name] if name in given else _spread(call, call[name]).bare()


def _sum(builder: Builder, first: Symbols, second: Symbols, rounding: Rounding) -> Symbols:
    if not first.varies.any():
        first, second = second, first
    if not second.varies.any():
        total = first.affine(1, second.shift, rounding)
        return total._replace(absolute=total.absolute + second.absolute * (1 + rounding.relative))
    pairs = joined([first, second]).take(np.arange(2 * first.size).reshape(2, -1).T)
    return builder.summed(pairs, np.ones((first.size, 2)), rounding)


def _add(signs: tuple[int, int], call: Call, given: Operands) -> Symbols | None:
    first, second = _argument(call, given, "self"), _argument(call, given, "other")
    if call.name == "rsub":
        first, second = second, first
    first, second = first.affine(signs[0], 0), second.affine(signs[1] * call["alpha"], 0)
    return _sum(call.builder, first, second, call.rounding(3))


def _scaled(symbols: Symbols, factor: Array, doubt: Array, rounding: Rounding) -> Symbols:
    """Times a factor that is itself wrong by up to the share `doubt`."""
    share = rounding.relative + 2 * float(np.nan_to_num(doubt).max())
    return symbols.affine(factor, 0, rounding._replace(relative=share))


def _multiply(call: Call, given: Operands) -> Symbols | None:
    first, second = given["self"], _argument(call, given, "other")
    if (first.varies & second.varies).any():
        return None
    varying, fixed = first.where(first.varies, second), second.where(first.varies, first)
    return _scaled(varying, fixed.shift, fixed.absolute / np.abs(fixed.shift), call.rounding(3))


def _divide(call: Call, given: Operands) -> Symbols | None:
    fixed = _argument(call, given, "other")
    if fixed.varies.any() or call["rounding_mode"]:
        return None
    doubt = fixed.absolute / np.abs(fixed.shift)
    return _scaled(given["self"], 1 / fixed.shift, doubt, call.rounding(4))


def _cast(call: Call, given: Operands) -> Symbols | None:
    ((name, symbols),) = given.items()
    before, after = call[name].value.dtype, call.result.dtype
    if before == after or after == torch.float64:
        return symbols
    if after.is_floating_point:
        return symbols.affine(1, 0, call.rounding())
    return None if after == torch.bool else _whole(call, {"self": symbols})


def _whole(call: Call, given: Operands) -> Symbols:
    """Rounding leaves a whole number as it is, if that is a feature itself."""
    symbols, builder = given["self"], call.builder
    is_whole = builder.is_feature(symbols) & builder.is_whole[builder.features_of(symbols)]
    builder.assumed_whole.update(symbols.neuron[is_whole].tolist())
    is_whole |= ~symbols.varies & (symbols.shift % 1 == 0) & (symbols.absolute == 0)
    if is_whole.all():
        return symbols
    if call.name == "round" and not call["decimals"]:
        return symbols._replace(absolute=symbols.absolute + 0.5 * ~is_whole)
    return symbols.where(is_whole, call.unknown())


def _select(flags: str, chosen: str, other: str, call: Call, given: Operands) -> Symbols | None:
    if given[flags].varies.any():
        return None
    first, second = _argument(call, given, chosen), _argument(call, given, other)
    return first.where(given[flags].shift != 0, second).affine(1, 0, call.rounding())


def _rectified(builder: Builder, symbols: Symbols, leak: Any) -> Symbols:
    # With a leak above 1 it is concave: `f(z) = -leak * g(-z)`, where `g` leaks by `1 / leak`.
    leak = np.broadcast_to(np.array(leak, float), symbols.size)
    is_concave = leak > 1
    convex = Rectifier(torch.from_numpy(np.where(is_concave, 1 / np.maximum(leak, 1), leak)))
    activated = builder.copied(symbols.affine(np.where(is_concave, -1, 1), 0), convex)
    return activated.affine(np.where(is_concave, -leak, 1), 0)


def _leaky(name: str, call: Call, given: Operands) -> Symbols | None:
    leak = _argument(call, given, name)
    if leak.varies.any():
        return None
    return _rectified(call.builder, given["self"], leak.shift).affine(1, 0, call.rounding(3))


def _clamp(least: str, greatest: str, call: Call, given: Operands) -> Symbols | None:
    builder, symbols = call.builder, given["self"]
    for name, sign in ((least, 1), (greatest, -1)):
        if call[name] is None:
            continue
        limit = _argument(call, given, name)
        is_byte_limit = builder.is_bytes and call[name] == (0 if sign > 0 else 255)
        if is_byte_limit and builder.is_feature(symbols).all():
            continue
        if name not in given:
            # The limit is rounded to the tensor's type.
            rounded = torch.from_numpy(limit.shift).to(call.result.dtype).double().numpy()
            limit = limit._replace(absolute=np.nan_to_num(np.abs(rounded - limit.shift)))
        symbols = greater(builder, symbols.affine(sign, 0), limit.affine(sign, 0)).affine(sign, 0)
    return symbols


@lru_cache(32)
def _curve_of(name: str, options: tuple[tuple[str, Any], ...]) -> Curve:
    return Curve.of(name, partial(_curve_at, name, dict(options)), **_RANGES.get(name, {}))


def _curve_at(name: str, options: dict[str, Any], z: Tensor) -> Tensor:
    values: Tensor = getattr(torch.ops.aten, name).default(z, **options)
    return values


def _curve(call: Call, given: Operands) -> Symbols:
    options = tuple((name, value) for name, value in call.arguments.items() if name != "self")
    activated = call.builder.copied(given["self"], _curve_of(call.name, options))
    share = call.rounding(0, _CURVE_ROUNDINGS).relative
    return activated.affine(1, 0, Rounding(share + call.rounding().relative, share))


def _false(call: Call, given: Operands) -> Symbols:
    return call.builder.constants(np.zeros(call.result.numel())).bare()


_RULES: dict[str, Rule] = {
    "add": partial(_add, (1, 1)),
    "sub": partial(_add, (1, -1)),
    "rsub": partial(_add, (1, -1)),
    "neg": lambda call, given: given["self"].affine(-1, 0),
    "mul": _multiply,
    "div": _divide,
    "round": _whole,
    "nan_to_num": lambda call, given: given["self"],
    "isnan": _false,
    "isinf": _false,
    "where": partial(_select, "condition", "self", "other"),
    "masked_fill": partial(_select, "mask", "value", "self"),
    "relu": lambda call, given: _rectified(call.builder, given["self"], 0.0),
    "abs": lambda call, given: _rectified(call.builder, given["self"], -1.0),
    "leaky_relu": partial(_leaky, "negative_slope"),
    "_prelu_kernel": partial(_leaky, "weight"),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), partial(_clamp, "min", "max")),
    "hardtanh": partial(_clamp, "min_val", "max_val"),
    "maximum": partial(_clamp, "other", ""),
    "minimum": partial(_clamp, "", "other"),
    **dict.fromkeys(_CASTS, _cast),
    **dict.fromkeys(_CURVES, _curve),
}
