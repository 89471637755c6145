"""The design that lists every feasible coalition."""

import numpy as np
from scipy.special import betaln, softmax
from torch import Tensor

from xai_torch.distributions.draws import all_subsets, to_device
from xai_torch.shapley.design import Design
from xai_torch.shapley.sat import Mask


def enumerated_design(patterns: Mask, free: int, like: Tensor) -> Design:
    """Each of the bound players' `patterns` with each set of the `free` ones.

    A player's weights sum to 1 over the pairs `S`, `S + i` that are both feasible.
    """
    keys = [int.from_bytes(key.tobytes(), "little") for key in np.packbits(patterns, 1, "little")]
    feasible, bound = set(keys), patterns.shape[1]
    can_flip = np.array(
        [[key ^ (1 << player) in feasible for player in range(bound)] for key in keys], bool
    )
    subsets = all_subsets(free)
    known = np.hstack([patterns.repeat(len(subsets), 0), np.tile(subsets, (len(patterns), 1))])
    paired = np.hstack([can_flip.repeat(len(subsets), 0), np.ones((len(known), free), bool)])
    others = known.sum(1, keepdims=True) - known
    # In logarithms, since s! (m - s - 1)! / m! underflows for many players.
    log_weight = betaln(others + 1, bound + free - others)
    weight = (
        softmax(np.where(paired, log_weight, -1e300), axis=0) * paired if known.size else log_weight
    )
    return Design(to_device(known, like), to_device(2 * weight * (2 * known - 1), like))
