"""Which path a device takes, and arrays on their way to it or from it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from xai_torch.errors import InputError

HOST = torch.device("cpu")
_INTEGERS = {torch.float64: torch.int64, torch.float32: torch.int32}
_MANY_CELLS = 2**14


def tensor_of(name: str, numbers: Any, device: torch.device) -> torch.Tensor:
    """An argument of the user's as a tensor on the device."""
    try:
        return torch.as_tensor(numbers, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"`{name}` must be a tensor, an array or nested lists of numbers."
        ) from error


def is_host(device: torch.device) -> bool:
    """A CPU has compiled kernels, and values that are free to read. Others take tensors alone."""
    return device.type == "cpu"


def arrays(*tensors: torch.Tensor) -> list[NDArray[Any]]:
    """For a kernel. They are contiguous, as each other layout would be compiled anew."""
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def select(mask: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """`torch.where`, which on a CPU branches for each element. Bit operations run in vector lanes.

    They are five times as quick where a large mask picks from a few rows, and half again as quick
    where one mask serves many samples.
    """
    integers = _INTEGERS.get(first.dtype)
    has_gradients = first.requires_grad or second.requires_grad
    if integers is None or has_gradients or not is_host(mask.device):
        return torch.where(mask, first, second)
    shape = np.broadcast_shapes(mask.shape, first.shape, second.shape)
    cells, one, other = math.prod(shape), first.view(integers), second.view(integers)
    if cells < max(_MANY_CELLS, 4 * first.numel()):
        return torch.where(mask, first, second)
    if 4 * mask.numel() <= cells and shape == np.broadcast_shapes(mask.shape, second.shape):
        bits = mask.to(integers).neg_()
        return (other & ~bits).bitwise_or_(one & bits).view(first.dtype)
    if mask.shape != shape or cells < 4 * second.numel():
        return torch.where(mask, first, second)
    bits = mask.view(torch.int8).neg().to(integers)
    return bits.bitwise_and_(one ^ other).bitwise_xor_(other).view(first.dtype)


def to_device(array: NDArray[np.generic], like: torch.Tensor) -> torch.Tensor:
    """A host array on the device of `like`."""
    return sent(torch.from_numpy(np.ascontiguousarray(array)), like.device)


def sent(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`, where an upload does not wait for the work that is queued there."""
    # CUDA has taken its copy of the host's memory when the call returns, and `mps` may not have.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def float64_device(device: torch.device) -> torch.device:
    """Where float64 work is done for a model on `device`: there, or for `mps` on the host."""
    if device.type in ("cpu", "cuda"):
        return device
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return HOST
    return device


def converted_table(
    convert: Callable[[torch.Tensor], torch.Tensor], table: torch.Tensor
) -> torch.Tensor:
    """A buffer after its module's `to` or `half`: in its own dtype, and where float64 can be."""
    device = convert(table.new_empty(0, dtype=torch.bool)).device
    if float64_device(device) != device:
        return table.to(HOST)
    converted = convert(table)
    return converted if converted.dtype == table.dtype else table.to(device)


def free_bytes(device: torch.device) -> int:
    """What torch has reserved but does not use is free too. Off CUDA it is a guess."""
    if device.type != "cuda":
        return 2**31
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + unused)
