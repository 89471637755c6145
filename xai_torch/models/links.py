"""From the sums `[..., outputs]` that a lowered model computes to what it answers."""

from collections.abc import Callable

import torch
from torch import Tensor


def _one_against_rest(scores: Tensor) -> Tensor:
    """Each class's own probability, scaled so that they sum to 1."""
    if scores.shape[-1] == 1:
        return scores
    scores = torch.where(scores.sum(-1, keepdim=True) > 0, scores, 1.0)
    return scores / scores.sum(-1, keepdim=True)


LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda sums: sums,
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "step": lambda sums: (sums > 0).double(),
    "softplus": lambda sums: torch.logaddexp(sums, sums.new_zeros(())),
    "signed_square": lambda sums: sums * sums.abs(),
    "log_softmax": lambda sums: sums.log_softmax(-1),
    "sigmoid_shares": lambda sums: _one_against_rest(sums.sigmoid()),
    "huber_shares": lambda sums: _one_against_rest((sums.clamp(-1, 1) + 1) / 2),
}
