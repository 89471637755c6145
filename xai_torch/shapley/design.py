"""A design says which coalitions to evaluate, and how their worths combine into values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit
from torch import Tensor

from xai_torch.core.game import Game

EMPTY, FULL = 0, 1


class Estimate(NamedTuple):
    """`raw`, `values` and `stderr` are `[rows, d]`, and the others `[rows]`."""

    raw: Tensor
    values: Tensor
    stderr: Tensor
    base: Tensor
    prediction: Tensor


class Estimator(Protocol):
    """One route to the Shapley values of one game."""

    def __call__(
        self, evaluator: Game, rows: Tensor, targets: Tensor, predictions: Tensor
    ) -> Estimate: ...


@dataclass(frozen=True)
class Design:
    """Raw values are `worth @ weights`, with the same weights for every row.

    Attributes:
        coalitions: `[coalitions, features]`, or players. Over features, the `EMPTY` and the `FULL` one come first.
        weights: `[coalitions, features]`.
        deviations: Turns `[rows, coalitions]` worths into `[rows, any, features]` deviations of the raw
            values, whose squares sum to their sampling variance. None if nothing was sampled.
        variance: Gives that `[rows, features]` variance directly, where there is a quicker way.
    """

    coalitions: Tensor
    weights: Tensor
    deviations: Callable[[Tensor], Tensor] | None = None
    variance: Callable[[Tensor], Tensor] | None = None


def distinct(masks: NDArray[np.bool_]) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
    """The different rows in the order of their first appearance, and each row's place among those."""
    numbers: dict[bytes, int] = {}
    places = np.array(
        [numbers.setdefault(key.tobytes(), len(numbers)) for key in np.packbits(masks, 1)]
    )
    return masks[np.unique(places, return_index=True)[1]], places


def student_factor(freedom: int) -> float:
    """Widens an error from few samples. Without it, two standard errors from five would cover only 88%."""
    return float(stdtrit(freedom, ndtr(2)) / 2)
