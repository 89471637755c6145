"""The mixed difference, on which every interaction score rests."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.terms import Term


def mixed_difference(values: Tensor, dim: int = -1) -> Tensor:
    """Return the discrete mixed derivative of a set function over k players.

    Args:
        values: Along `dim`, its value on each of the `2**k` subsets, in the order of `corners`.
    """
    values = values.movedim(dim, 0)
    # Nested differences are exactly 0 for a player that the model ignores.
    while values.shape[0] > 1:
        values = values[1::2] - values[::2]
    return values[0]


def corners(term: Term) -> list[Term]:
    """The subsets of a term in binary order, with its last player as the lowest bit."""
    found: list[Term] = [()]
    for player in reversed(term):
        found += [(player, *subset) for subset in found]
    return found


def membership(sets: Sequence[Term], players: int) -> NDArray[np.bool_]:
    """`[sets, players]` flags of each set's members."""
    flags = np.zeros((len(sets), players), bool)
    for number, members in enumerate(sets):
        flags[number, list(members)] = True
    return flags
