"""A rule bound to a schema, and its value on rows. Truth is 1, 0, or 1/2 for unknown, as with SQL's NULL."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}


@dataclass(frozen=True)
class Formula:
    """A truth, or a number that is NaN where it is missing.

    Attributes:
        kind: A connective, a comparison, an arithmetic operation, or `missing`, `minus`, `constant`, `code`, `lookup`.
        value: A constant's number or a code's feature. A lookup has a function that lists the number of each code. It
            is asked each time, since a category may meet unseen levels after the rules are bound.
    """

    kind: str
    parts: tuple["Formula", ...] = ()
    value: Any = None

    def __call__(self, rows: Tensor) -> Tensor:
        """`[...]` from rows `[..., features]`."""
        kind, parts = self.kind, [part(rows) for part in self.parts]
        if kind in CONNECTIVES:
            return CONNECTIVES[kind](torch.stack(parts))
        if kind in COMPARISONS:
            return torch.where(
                parts[0].isnan() | parts[1].isnan(), 0.5, COMPARISONS[kind](*parts).float()
            )
        if kind in ARITHMETIC:
            # A division by zero is unknown.
            return torch.nan_to_num(ARITHMETIC[kind](*parts), torch.nan, torch.nan, torch.nan)
        if kind == "constant":
            return rows.new_full(rows.shape[:-1], self.value)
        if kind == "code":
            return rows[..., self.value]
        if kind == "lookup":
            return rows.new_tensor([*self.value(), torch.nan])[parts[0].nan_to_num(-1).long()]
        return -parts[0] if kind == "minus" else parts[0].isnan().float()

    @property
    def features(self) -> set[int]:
        return (
            {self.value}
            if self.kind == "code"
            else {j for part in self.parts for j in part.features}
        )

    def tests(self) -> Iterator["Formula"]:
        """The comparisons and tests for a gap that a truth is made of."""
        if self.kind not in CONNECTIVES:
            yield self
            return
        for part in self.parts:
            yield from part.tests()

    @property
    def is_plain(self) -> bool:
        """Whether a test holds no arithmetic, and at most one feature."""
        return (
            all(part.kind in ("code", "lookup", "constant") for part in self.parts)
            and len(self.features) <= 1
        )

    @property
    def constants(self) -> list[float]:
        return [part.value for part in self.parts if part.kind == "constant"]


def _at_most_one(truths: Tensor) -> Tensor:
    return (((truths == 1).sum(0) <= 1).float() + ((truths > 0).sum(0) <= 1).float()) / 2


CONNECTIVES: dict[str, Callable[[Tensor], Tensor]] = {
    "negate": lambda truths: 1 - truths[0],
    "all": lambda truths: truths.amin(0),
    "any": lambda truths: truths.amax(0),
    "implies": lambda truths: torch.maximum(1 - truths[0], truths[1]),
    "iff": lambda truths: torch.maximum(truths.amin(0), 1 - truths.amax(0)),
    "at_most_one": _at_most_one,
    "exactly_one": lambda truths: torch.minimum(_at_most_one(truths), truths.amax(0)),
}
