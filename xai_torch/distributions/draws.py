"""Random draws that depend on a seed and a named step alone."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.devices import to_device


def stream(seed: int, purpose: str, *steps: int) -> np.random.Generator:
    """A private generator on the host: every device draws alike, and no global state moves."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *steps])


def stream_from(generator: torch.Generator) -> np.random.Generator:
    """A generator on the host with its seed from one of torch's."""
    seed = torch.randint(2**62, (), generator=generator, device=generator.device)
    return np.random.default_rng(int(seed))


def sample_positions(total: int, count: int, random: np.random.Generator) -> NDArray[np.int64]:
    """`count` different positions, or all `total` in order if there are no more."""
    return np.arange(total) if count >= total else random.choice(total, count, replace=False)


def sample_rows(rows: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """`count` different rows, or all of them if there are no more."""
    if count >= len(rows):
        return rows
    return rows[to_device(sample_positions(len(rows), count, random), rows)]


def stratified_positions(
    points: NDArray[Any],
    order: NDArray[np.intp],
    spread: Callable[[NDArray[Any], int], NDArray[Any]],
    count: int,
    random: np.random.Generator,
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """One point of each of up to `count` strata, and the strata's sizes.

    Each stratum is halved along its column of greatest `spread`. Equal points keep their `order`.
    """
    strata = [order]
    while 2 * len(strata) <= count:
        halves = []
        for members in strata:
            widest = spread(points[members], 0).argmax()
            halves += np.array_split(members[points[members, widest].argsort(kind="stable")], 2)
        strata = halves
    chosen = [random.choice(members) for members in strata]
    return np.array(chosen), np.array([len(members) for members in strata])


def all_subsets(count: int) -> NDArray[np.bool_]:
    """`[2^count, count]`, where line `i` holds the bits of `i`."""
    return (np.arange(1 << count)[:, None] >> np.arange(count) & 1).astype(bool)
