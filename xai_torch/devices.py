"""Which path a device takes."""

from typing import Any

import torch
from numpy.typing import NDArray


def is_host(device: torch.device) -> bool:
    """A CPU has compiled kernels, and its values are free to read. Any other device takes tensor operations alone."""
    return device.type == "cpu"


def arrays(*tensors: torch.Tensor) -> list[NDArray[Any]]:
    """For a kernel. They are contiguous, as each other layout would be compiled anew."""
    return [tensor.detach().contiguous().numpy() for tensor in tensors]
