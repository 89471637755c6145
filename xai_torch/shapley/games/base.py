"""What the designs need of a game, and the means that most games are."""

from collections.abc import Collection
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from xai_torch.sampling.draws import onto
from xai_torch.sampling.evaluator import Evaluator
from xai_torch.shapley.design import student_factor

GROUPS = 32
IMPLIED_CREDIT = "A feature that the model ignores can get credit for what it implies about others."


class Game(Protocol):
    @property
    def size(self) -> int:
        """How many rows `v(∅)` averages."""

    @property
    def calls(self) -> int:
        """Model rows for each coalition."""

    @property
    def notes(self) -> list[str]: ...

    @property
    def features(self) -> Collection[int]:
        """Those that can change a coalition's worth."""

    def worth(self, evaluator: Evaluator, rows: Tensor, targets: Tensor, coalitions: Tensor) -> Tensor:
        """`[rows, coalitions, 1 + groups]`: `v(S)`, then deviations whose squares sum to its variance."""


def grouping(size: int, population: float, like: Tensor, most: int = GROUPS, together: int = 1) -> Tensor:
    """`[size, groups]` turns the terms of a sample's mean, less their share of it, into that mean's deviations.

    There are no groups if the sample is the whole population. Runs of `together` draws depend on each other.
    """
    groups = min(size // together, most) if together < size < population else 0
    flags = np.arange(size)[:, None] // together % max(groups, 1) == np.arange(groups)
    factor = student_factor(groups - 1) * (groups / (groups - 1) * (1 - size / population)) ** 0.5 if groups else 1.0
    return onto(flags * factor, like)


def weighted_mean(scores: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """`[units, 1 + groups]` from `[units, draws]`."""
    weights = weights / weights.sum(1, keepdim=True)
    # Measured from one of the scores, a constant model's mean has no rounding error.
    origin = scores.gather(1, weights.argmax(1, keepdim=True))
    mean = origin + (weights * (scores - origin)).sum(1, keepdim=True)
    return torch.cat([mean, (weights * (scores - mean)) @ groups], 1)
