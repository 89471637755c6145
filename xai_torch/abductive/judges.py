"""What the searches need of each way to compute a precision."""

from typing import NamedTuple, Protocol

from torch import Tensor

from xai_torch.abductive.ranges import Ranges

# Sums of masses are rounded, so that a precision of exactly delta counts as delta.
DECIMALS = 13


def rounded_weights(weights: Tensor) -> Tensor:
    """`[..., d]` relative to the largest, so coarse that float noise cannot reorder features that matter equally."""
    return (weights / weights.abs().amax(-1, keepdim=True)).nan_to_num(0.0).round(decimals=4)


class Test(NamedTuple):
    """Candidate reasons for some of a judge's rows.

    Attributes:
        rows: `[tests]` positions, which may repeat.
        ranges: What the masked features may be, if more than the row's own values.
        risk, steps: For a judge that samples, how often each bound may be wrong, and what keys the draws.
    """

    rows: Tensor
    masks: Tensor
    ranges: Ranges | None = None
    risk: float = 0.0
    steps: tuple[int, ...] = ()


class Judge(Protocol):
    """Bounds each candidate's precision, as closely as it takes to compare that with `delta`."""

    def __call__(self, test: Test, /) -> tuple[Tensor, Tensor]: ...


class Found(NamedTuple):
    """Masks, a lower bound on each one's precision, and how much of `MINIMALITY` was proved for it."""

    mask: Tensor
    precision: Tensor
    proved: Tensor


MINIMALITY = ("none", "local", "subset", "minimum")
NOTHING, LOCAL, SUBSET, MINIMUM = range(4)


def bar(delta: float) -> float:
    """The least precision that counts as `delta`."""
    return delta if delta == 1 else delta - 10.0**-DECIMALS / 2
