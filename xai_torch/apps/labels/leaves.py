"""Whether a booster's leaves were fitted to some rows.

Boosting sets each leaf in proportion to the summed residuals of its training rows. On those rows the relation is exact.
On any others, however good the model, it is off by at least the noise in their labels.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from xai_torch.apps.labels.students import Numbers
from xai_torch.models.box import BlackBox
from xai_torch.models.trees import TreeEnsemble

_MAX_CELLS = 10**8
_MIN_LEAVES = 100
# Subsampling leaves some misfit on training rows too. Trees that resemble each other can halve it on others.
_MAX_SHARE = 0.25


def fits_leaves(box: BlackBox, rows: Numbers, truth: Numbers) -> bool:
    """Whether the encoded rows are a booster's training rows, by their `[rows, outputs]` labels."""
    share = _unexplained_share(box, rows, truth)
    return share is not None and share < _MAX_SHARE


def _unexplained_share(box: BlackBox, rows: Numbers, truth: Numbers) -> float | None:
    """The misfit of the leaves' residuals as a share of their noise: near 0 on training rows, and about 1 on others.

    None for any model but a booster of the log loss or the squared error, and where there is too little to go by.
    """
    core = box.core
    if (
        not isinstance(core, TreeEnsemble)
        or core.divisor != 1
        or core.value.shape[1] > 1
        or not core.depth
    ):
        return None
    if core.link_name != "identity" or box.outputs.is_probability or box.outputs.label is not None:
        return None
    cells, values = torch.from_numpy(rows).to(box.device), core.value[:, 0].cpu().numpy()
    sums, count = (
        np.tile(core.base.cpu().numpy(), (len(rows), 1)),
        max(1, _MAX_CELLS // len(rows) // core.depth),
    )
    lines: list[Numbers] = []
    for tree, output in enumerate(core.first_output[:count].tolist()):
        # The trees of one round share their residuals.
        if output == 0 or not lines:
            residuals, curvatures = _derivatives(box, sums, truth)
        reached = (
            core.walk(cells, int(core.depths[tree]), core.roots[tree].expand(len(rows), 1))[:, 0]
            .cpu()
            .numpy()
        )
        lines.append(_by_leaf(reached, values, residuals[:, output], curvatures[:, output]))
        sums[:, output] += values[reached]
    # The first trees find what is there in any rows.
    table = np.concatenate(lines[len(lines) // 2 :])
    if len(table) < _MIN_LEAVES:
        return None
    totals, predictors, noise = table[:, 0], table[:, 1:3], table[:, 3]
    misfit = totals - predictors @ np.linalg.lstsq(predictors, totals)[0]
    return float(np.square(misfit).sum() / noise.sum()) if noise.any() else None


def _derivatives(box: BlackBox, sums: Numbers, truth: Numbers) -> tuple[Numbers, Numbers]:
    """`[rows, outputs]` the negative gradient of the loss, and its second derivative."""
    if box.classes is None:
        return truth - sums, np.ones_like(sums)
    outputs = sums.shape[1]
    probabilities = box.outputs.probabilities(torch.from_numpy(sums)).numpy()[:, -outputs:]
    return truth[:, -outputs:] - probabilities, probabilities * (1 - probabilities)


def _by_leaf(
    reached: NDArray[np.int64], values: Numbers, residuals: Numbers, curvatures: Numbers
) -> Numbers:
    """For each leaf of two rows or more: its summed residuals, two numbers that predict them, and their variance."""
    leaves, places, counts = np.unique(reached, return_inverse=True, return_counts=True)
    totals = np.bincount(places, residuals)
    variances = (
        np.bincount(places, np.square(residuals - (totals / counts)[places]))
        * counts
        / (counts - 1).clip(1)
    )
    # The second predictor stands for an L2 penalty on the leaves.
    columns = totals, values[leaves] * np.bincount(places, curvatures), values[leaves], variances
    return np.column_stack(columns)[counts > 1]
