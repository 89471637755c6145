"""Which path a device takes, and arrays on their way to it or from it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def is_host(device: torch.device) -> bool:
    """A CPU has compiled kernels, and values that are free to read. Others take tensors alone."""
    return device.type == "cpu"


def arrays(*tensors: torch.Tensor) -> list[NDArray[Any]]:
    """For a kernel. They are contiguous, as each other layout would be compiled anew."""
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def to_device(array: NDArray[np.generic], like: torch.Tensor) -> torch.Tensor:
    """A host array on the device of `like`."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(like.device)


def free_bytes(device: torch.device) -> int:
    """What torch has reserved but does not use is free too. Off CUDA it is a guess."""
    if device.type != "cuda":
        return 2**31
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + unused)
