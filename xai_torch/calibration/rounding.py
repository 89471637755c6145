"""How far a model's outputs may differ from one batch to the next. That must not carry a score across a tie."""

import torch
from torch import Tensor

from xai_torch.models.outputs import Outputs

_SINGLE = torch.finfo(torch.float32)


def rounding(outputs: Outputs) -> float:
    """As a share of the numbers that the model computes with."""
    return 8 * min(outputs.epsilon, _SINGLE.eps)


def is_coarse(outputs: Outputs) -> bool:
    return outputs.epsilon >= _SINGLE.eps


def logit_size(probabilities: Tensor) -> Tensor:
    """`[..., 1]` generously, that of the logits behind them. `p (1 - p)` times their rounding is that of `p`."""
    return 8 - 2 * probabilities.amin(-1, keepdim=True).clamp(min=_SINGLE.tiny).log()


def settled(outputs: Outputs, raw: Tensor, before: Tensor, spread: Tensor) -> Tensor:
    """`raw`, with what differs from `before` by rounding alone put back.

    `spread` is that of all outputs, since one near 0 is rounded as coarsely as the terms that cancel in it.
    """
    if outputs.kind == "probability":
        size = before.abs() * (1 + (1 - before).abs() * logit_size(before))
    else:
        size = before.abs() / 4 + spread
    return torch.where((raw - before).abs() <= rounding(outputs) * size, before, raw)
