"""A pipeline's last estimator, read into arrays over its own inputs. The steps before it are joined later."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from xai_torch.data.features import Vocabulary
from xai_torch.models.arithmetic import Chain


class NoTensorForm(Exception):
    """The model runs on the host. The message completes "because ..."."""


@dataclass(frozen=True)
class Forest:
    """The nodes of all trees, end to end. A leaf is both of its own children.

    Attributes:
        threshold: An input goes right above it; also on it, if `is_strict`.
        sets: For each split on a set of categories, the set and whether its members go right.
        first_output: `[trees]` the first of the outputs that a tree's `value` adds to.
    """

    input: NDArray[np.int64]
    threshold: NDArray[np.float64]
    missing_right: NDArray[np.bool_]
    children: NDArray[np.int64]
    value: NDArray[np.float64]
    sets: Mapping[int, tuple[tuple[int, ...], bool]]
    is_strict: bool
    roots: NDArray[np.int64]
    first_output: NDArray[np.int64]
    base: NDArray[np.float64]
    divisor: float


@dataclass(frozen=True)
class Layers:
    """`weights[i]` is `[in, out]`, and `activation` stands between the layers."""

    weights: Sequence[NDArray[np.float64]]
    biases: Sequence[NDArray[np.float64]]
    activation: str = "identity"


@dataclass(frozen=True)
class Head:
    """An estimator.

    Attributes:
        inputs: For each input of `body`, the estimator's column behind it and what the library first does to it.
        kind, border: As in `Outputs`, after `link`.
        categories: The estimator's columns that it reads as categories without encoding them.
    """

    body: Forest | Layers
    inputs: Sequence[tuple[int, Chain]]
    kind: str
    link: str = "identity"
    border: float = 0.0
    takes_gaps: bool = False
    categories: Mapping[int, Vocabulary] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
