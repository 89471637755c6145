"""One call of a torch operation as the tracer saw it, and how much it may round."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xai_torch.verification.nets.activations import OWN_ROUNDING
from xai_torch.verification.nets.symbols import MIXED, Array, Builder, Opaque, Rounding, Symbols

_SINGLE = float(np.finfo(np.float32).eps) / 2
# Of a product whose factors keep ten bits, as in TF32, or seven, as in bfloat16.
_SHORT_PRODUCTS = {"tf32": 2.0**-9, "bf16": 2.0**-6}


@dataclass
class Operand:
    """A tensor that an operation is given.

    Attributes:
        value: On the host, from before the operation could write to it.
        traced: Its elements, if any depends on the input.
    """

    value: Tensor
    traced: Symbols | None

    @cached_property
    def numbers(self) -> Array:
        return self.value.double().numpy()

    @property
    def positions(self) -> Array:
        """Each element's place among its flat symbols, in its own shape."""
        return np.arange(self.value.numel()).reshape(self.value.shape)


@dataclass
class Call:
    """`arguments` are by name, with an `Operand` for each tensor. `result` is the first output."""

    builder: Builder
    function: Any
    arguments: dict[str, Any]
    result: Tensor

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def name(self) -> str:
        """The same for the form that writes in place."""
        name: str = self.function.overloadpacket.__name__
        return name if name.endswith("__") else name.removesuffix("_")

    def symbols(self, argument: Any) -> Symbols:
        """Of an operand or a number."""
        if not isinstance(argument, Operand):
            return self.builder.constants(np.array(argument, float))
        return argument.traced or self.builder.constants(argument.numbers)

    def are_constant(self, *keys: str) -> bool:
        return not any(isinstance(self[key], Operand) and self[key].traced for key in keys)

    def rounding(self, steps: float = 1.0, sums: int = 0) -> Rounding:
        """Of so many operations in the result's type, and of a sum of so many terms.

        A sum in any order is within `terms` roundings of its terms' sizes (Higham, 2002). Those of
        16-bit numbers are made in float32.
        """
        if not self.result.is_floating_point():
            return Rounding()
        facts = torch.finfo(self.result.dtype)
        unit = facts.eps / 2
        share = steps * unit + sums * (min(unit, _SINGLE) + 2.0**-51) + OWN_ROUNDING
        # Some devices flush the smallest numbers to zero.
        return Rounding(share / max(1 - share, OWN_ROUNDING), (steps + sums) * facts.tiny * unit)

    def product_rounding(self, terms: int, kind: str) -> Rounding:
        """Of a `"matmul"` or a `"conv"`, for which torch may be allowed to shorten the factors."""
        relative, absolute = self.rounding(4, terms)
        backends: Any = torch.backends
        backend = backends.mkldnn
        if self.result.is_cuda:
            backend = backends.cudnn if kind == "conv" else backends.cuda
        if self.result.dtype == torch.float32:
            relative += _SHORT_PRODUCTS.get(getattr(backend, kind).fp32_precision, 0.0)
        return Rounding(relative, absolute)

    def unknown(self, size: int | None = None, owner: Array | None = None) -> Symbols:
        """Elements without bounds, named for the first operation on the way that had none."""
        name, builder = self.name, self.builder
        owners = set[int]() if owner is None else set(owner[owner > MIXED].tolist())
        for operand in operands_in(list(self.arguments.values())):
            layers = np.unique(builder.places(self.symbols(operand))[0] if operand.traced else -1)
            for earlier in (builder.opaque[i] for i in layers if i in builder.opaque):
                name = earlier.operation
                owners |= earlier.owners
        opaque = Opaque(name, frozenset(j for j in owners if j >= 0))
        return builder.unknown(self.result.numel() if size is None else size, opaque)


def names(text: str) -> list[str]:
    return text.split()


def operands_in(values: Any) -> list[Operand]:
    if isinstance(values, list | tuple):
        return [operand for value in values for operand in operands_in(value)]
    return [values] if isinstance(values, Operand) else []
