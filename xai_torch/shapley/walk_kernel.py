"""The walks of `TreeValues`, compiled for a CPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.kernels import compiled
from xai_torch.models.tree_walk import child_of

Array = NDArray[Any]
u8 = np.uint8
_FREE, _ROW, _BACKGROUND = 2, 0, 1


@compiled
def by_walks(
    values: Array,
    rows: Array,
    background: Array,
    roots: Array,
    worth: Array,
    shares: Array,
    links: Array,
    threshold: Array,
    level_right: Array,
    counts: Array,
) -> None:
    """Add to `values [rows, background, features]`. The last four arguments are a `Walk`'s."""
    source = np.full(rows.shape[1], _FREE, u8)
    # For each fork on the way: its feature and other child, and what the row's branch owes each kind of feature.
    forks, owed = np.empty((len(shares), 2), np.uint32), np.empty((len(shares), 2))
    for root in roots:
        for r in range(len(rows)):
            for b in range(len(background)):
                node, depth, taken, goes_on = np.uint32(root), 0, 0, True
                while goes_on:
                    while links[node, 0] != node:
                        j = np.uint32(links[node, 2] >> 1)
                        own = child_of(node, rows[r, j], links, threshold, level_right, counts)
                        theirs = child_of(
                            node, background[b, j], links, threshold, level_right, counts
                        )
                        if own != theirs and source[j] == _FREE:
                            source[j], forks[depth, 0], forks[depth, 1] = _ROW, j, theirs
                            depth, taken = depth + 1, taken + 1
                        node = theirs if source[j] == _BACKGROUND else own
                    gain, loss = (
                        worth[node] * shares[taken, depth - taken, 0],
                        worth[node] * shares[taken, depth - taken, 1],
                    )
                    while depth and source[forks[depth - 1, 0]] == _BACKGROUND:
                        depth -= 1
                        source[forks[depth, 0]] = _FREE
                        values[r, b, forks[depth, 0]] += owed[depth, 0] - loss
                        gain, loss = gain + owed[depth, 0], loss + owed[depth, 1]
                    goes_on = depth > 0
                    if goes_on:
                        owed[depth - 1, 0], owed[depth - 1, 1] = gain, loss
                        source[forks[depth - 1, 0]], node, taken = (
                            _BACKGROUND,
                            forks[depth - 1, 1],
                            taken - 1,
                        )
