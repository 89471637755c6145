"""The mixed difference, on which every interaction score rests."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.terms import Term


def mixed_difference(values: Sequence[Tensor]) -> Tensor:
    """Return the discrete mixed derivative of a set function over k players.

    Args:
        values: Its value on each of the `2**k` subsets, in the order of `corners`.
    """
    # Nested differences are exactly 0 for a player that the model ignores.
    while len(values) > 1:
        values = [high - low for low, high in zip(values[::2], values[1::2], strict=True)]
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
