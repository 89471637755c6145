"""How many rows go to the model at once, and which of them need not."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch import devices
from xai_torch.models.box import BlackBox

_FEWEST, _CACHED_ROWS, _HOST_ROWS, _DEVICE_ROWS = 256, 2**13, 2**15, 2**21
# Copies of a row on its way to the model, and a guess at the model's own needs. If that is low, the chunk is halved.
_BYTES_A_FEATURE, _BYTES_A_ROW = 64, 2**13
_UNKNOWN_FREE_BYTES = 2**31
_WORTH_SAVING = 0.1
_BLOCK_BYTES = 2**30
_KEPT_BYTES = 24 * 2**20


def chunk_rows(box: BlackBox) -> int:
    """Few enough to stay in a CPU's cache, more where each call has a high fixed cost, and on a GPU all that fit."""
    width = len(box.schema.features)
    if box.on_host:
        return max(_FEWEST, min(_HOST_ROWS, 2**23 // width))
    if box.device.type == "cpu":
        return max(_FEWEST, min(_CACHED_ROWS, 2**20 // width))
    return max(
        _FEWEST,
        min(_DEVICE_ROWS, free_bytes(box.device) // 2 // (_BYTES_A_FEATURE * width + _BYTES_A_ROW)),
    )


def with_room(work: Callable[[int], Tensor], device: torch.device) -> Tensor:
    """`work(factor)` takes blocks that many times a CPU's. If they do not fit, it is redone with half."""
    factor = 1 if devices.is_host(device) else free_bytes(device) // _BLOCK_BYTES
    while factor > 1:
        try:
            return work(factor)
        except torch.OutOfMemoryError:
            factor //= 2
    return work(1)


@cache
def keep_freed_memory() -> None:
    """glibc holds on to freed blocks up to the largest that it has seen freed, so show it one, whose pages stay unused.

    Otherwise a net's activations go back to the system after each chunk, and their page faults can double its time.
    """
    np.empty(_KEPT_BYTES, np.uint8)


def free_bytes(device: torch.device) -> int:
    """What torch has reserved but does not use is free too."""
    if device.type != "cuda":
        return _UNKNOWN_FREE_BYTES
    return int(
        torch.cuda.mem_get_info(device)[0]
        + torch.cuda.memory_reserved(device)
        - torch.cuda.memory_allocated(device)
    )


def without_repeats(rows: Tensor) -> tuple[Tensor, Tensor] | None:
    """The different rows, and each row's place among them; None if that saves little.

    Hybrids repeat wherever a row and its donor agree, as categories often do.
    """
    bits = rows.detach().cpu().contiguous().numpy().view(np.uint64)
    odd = np.arange(1, bits.shape[1] + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    # A small whole number has all its bits at the top, where a product would lose them.
    places, keys = pd.factorize(
        (bits ^ (bits >> np.uint64(32))) @ (odd ^ (odd >> np.uint64(29)) | np.uint64(1))
    )
    if len(keys) >= (1 - _WORTH_SAVING) * len(rows):
        return None
    first = np.empty(len(keys), np.int64)
    first[places[::-1]] = np.arange(len(rows))[::-1]
    if not np.array_equal(bits[first[places]], bits):
        return None
    return rows[torch.from_numpy(first).to(rows.device)], torch.from_numpy(places).to(rows.device)
