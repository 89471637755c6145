"""How many inputs go to the model at once, and which of them need not."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch import devices
from xai_torch.models.box import BlackBox

_MIN_BATCH, _CPU_BATCH, _HOST_BATCH, _DEVICE_BATCH = 256, 2**13, 2**15, 2**21
# Copies of an input on its way to the model, and a guess at the model's own needs.
_BYTES_A_FEATURE, _BYTES_AN_INPUT = 64, 2**13
_BLOCK_BYTES = 2**30
_WORTH_SAVING = 0.1


def batch_size_of(box: BlackBox) -> int:
    """The user's, or what stays in a CPU's cache, more on the host, and on a GPU all that fit."""
    if box.core.batch_size is not None:
        return box.core.batch_size
    width = len(box.schema.features)
    if box.on_host:
        size = min(_HOST_BATCH, 2**23 // width)
    elif box.device.type == "cpu":
        size = min(_CPU_BATCH, 2**20 // width)
    else:
        needed = _BYTES_A_FEATURE * width + _BYTES_AN_INPUT
        size = min(_DEVICE_BATCH, devices.free_bytes(box.device) // 2 // needed)
    return max(min(_MIN_BATCH, 2**23 // width), size)


def retry_on_oom(work: Callable[[int], Tensor], device: torch.device) -> Tensor:
    """For work that calls no model. `work(factor)` takes blocks that many times a CPU's."""
    factor = 1 if devices.is_host(device) else devices.free_bytes(device) // _BLOCK_BYTES
    while factor > 1:
        try:
            return work(factor)
        except torch.OutOfMemoryError:
            factor //= 2
    return work(1)


def without_repeats(rows: Tensor) -> tuple[Tensor, Tensor] | None:
    """The different float64 rows, and each row's place among them; None if that saves little.

    Masked inputs repeat wherever a row and a background sample agree, as categories often do.
    """
    if len(rows) <= _MIN_BATCH:
        return None
    bits = rows.detach().cpu().contiguous().numpy().view(np.uint64)
    factors = np.arange(1, bits.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    factors = factors ^ (factors >> np.uint64(29)) | np.uint64(1)
    # A small whole number has all its bits at the top, where a product would lose them.
    places, hashes = pd.factorize((bits ^ (bits >> np.uint64(32))) @ factors)
    if len(hashes) >= (1 - _WORTH_SAVING) * len(rows):
        return None
    first = np.empty(len(hashes), np.int64)
    first[places[::-1]] = np.arange(len(rows))[::-1]
    if not np.array_equal(bits[first[places]], bits):
        return None
    return rows[torch.from_numpy(first).to(rows.device)], torch.from_numpy(places).to(rows.device)
