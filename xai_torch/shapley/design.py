"""A design says which coalitions to evaluate, and how their worths combine into values."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

EMPTY, FULL = 0, 1


@dataclass(frozen=True)
class Design:
    """Raw values are `worth @ weights`, with the same weights for every row.

    Attributes:
        coalitions: `[coalitions, features]`, beginning with the `EMPTY` and the `FULL` one.
        weights: `[coalitions, features]`.
        deviations: Turns `[rows, coalitions]` worths into `[rows, any, features]` deviations of the raw
            values, whose squares sum to their sampling variance. None if nothing was sampled.
    """

    coalitions: Tensor
    weights: Tensor
    deviations: Callable[[Tensor], Tensor] | None = None
