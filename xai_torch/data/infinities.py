"""Infinite cells. Methods average, bisect and sort values, so an infinity has a finite code."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A float32 that no table is likely to hold, unlike the greatest one, which `nan_to_num` writes.
INFINITY = float.fromhex("0x1.fedcbap126")

_Cells = TypeVar("_Cells", Tensor, NDArray[np.float64])


def infinity_coded(cells: _Cells) -> _Cells:
    if isinstance(cells, Tensor):
        return cells.nan_to_num(torch.nan, INFINITY, -INFINITY)
    return np.nan_to_num(cells, nan=np.nan, posinf=INFINITY, neginf=-INFINITY)


def infinity_decoded(codes: _Cells) -> _Cells:
    if isinstance(codes, Tensor):
        return torch.where(is_infinite(codes), codes.detach() * torch.inf, codes)
    return np.where(is_infinite(codes), np.copysign(np.inf, codes), codes)


def decoded_number(code: float) -> float:
    return code * np.inf if abs(code) == INFINITY else code


def is_infinite(codes: Tensor | NDArray[Any]) -> Any:
    """Flags for the codes of both infinities."""
    return abs(codes) == INFINITY


def finite_only(codes: Tensor) -> Tensor:
    """With NaN for an infinity, which would swamp a mean or a spread."""
    return codes.masked_fill(is_infinite(codes), torch.nan)


def clamped_to_finite(codes: Tensor, data: Tensor) -> Tensor:
    """`[..., d]` with each infinity at the nearest finite value of its column in `data`."""
    finite = finite_only(data)
    ends = finite.nan_to_num(INFINITY).amin(0), finite.nan_to_num(-INFINITY).amax(0)
    return torch.where(is_infinite(codes), torch.where(codes < 0, *ends), codes)


def infinity_apart(thresholds: Tensor) -> Tensor:
    """A tree's, with those that part an infinity from the finite values moved next to its code."""
    is_beyond = (thresholds.abs() > INFINITY) & (thresholds < torch.finfo(thresholds.dtype).max)
    last_finite = float(np.nextafter(INFINITY, 0))
    return torch.where(is_beyond, thresholds.clamp(-INFINITY, last_finite), thresholds)
