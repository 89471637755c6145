"""Random draws that depend on a seed and a named step alone."""

import zlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def stream(seed: int, purpose: str, *steps: int) -> np.random.Generator:
    """A private generator on the host: every device draws alike, and no global state moves."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), *steps])


def stream_from(generator: torch.Generator) -> np.random.Generator:
    """A generator on the host with its seed from one of torch's."""
    seed = torch.randint(2**62, (), generator=generator, device=generator.device)
    return np.random.default_rng(int(seed))


def to_device(array: NDArray[np.generic], like: Tensor) -> Tensor:
    """A host array on the device of `like`."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(like.device)


def sample_positions(total: int, count: int, random: np.random.Generator) -> NDArray[np.int64]:
    """`count` different positions, or all `total` in order if there are no more."""
    return np.arange(total) if count >= total else random.choice(total, count, replace=False)


def sample_rows(rows: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """`count` different rows, or all of them if there are no more."""
    if count >= len(rows):
        return rows
    return rows[to_device(sample_positions(len(rows), count, random), rows)]


def all_subsets(count: int) -> NDArray[np.bool_]:
    """`[2^count, count]`, where line `i` holds the bits of `i`."""
    return (np.arange(1 << count)[:, None] >> np.arange(count) & 1).astype(bool)
