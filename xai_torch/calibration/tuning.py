"""How the fast method agrees with `"factual"`, and the grid search for the noise with which it agrees best."""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.calibration.changes import Changes
from xai_torch.calibration.conformal import dealt
from xai_torch.calibration.fitted import Fitted, Kinds
from xai_torch.calibration.noise import Noise, looked_up
from xai_torch.calibration.shifts import shifts_of
from xai_torch.calibration.task import Task
from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError
from xai_torch.progress import progress_bar
from xai_torch.ranks import rank_correlation

Weights = NDArray[np.float64]
_SEEDS, _LEAST_ROWS, _MOST_ROWS = 3, 40, 2000
# Scores this near the best are as good, so fewer copies win.
_AS_GOOD = 0.02


def _fast_weights(noise: Noise, task: Task, rows: Tensor) -> Weights:
    points = looked_up(noise.fitted(task, False), rows, False)[2][..., 1]
    return (points[:, :1] - points[:, 1:]).cpu().numpy()


def weights_by(method: str, task: Task, rows: Tensor, progress: bool | None = False) -> Weights:
    """Those of `"local"` or `"factual"`."""
    return (
        -shifts_of(Fitted(task, Kinds()), Changes(task, method), rows, False, progress)
        .means[..., 1]
        .cpu()
        .numpy()
    )


def agreement(one: Weights, other: Weights) -> dict[str, float]:
    """Spearman's correlation of each row's weights on average, and that of the features' mean sizes.

    Weights that are all alike order nothing, so they count as 0.
    """
    sizes = [np.abs(own).mean(0, keepdims=True) for own in (one, other)]
    correlations = {"per_row": rank_correlation(one, other), "overall": rank_correlation(*sizes)}
    return {name: float(np.nan_to_num(own).mean()) for name, own in correlations.items()}


def searched(
    task: Task,
    copies: Sequence[int],
    types: Sequence[str],
    severities: Sequence[float],
    progress: bool | None,
) -> pd.DataFrame:
    """A line for each noise, the best first. It is fitted on three quarters of the rows and judged on the rest."""
    grid = [
        [Noise(*own, task.seed + seed) for seed in range(_SEEDS)]
        for own in product(copies, types, severities)
    ]
    if not grid or len(task.y) < _LEAST_ROWS:
        raise InputError(
            f"Tuning needs a value of each option, and {_LEAST_ROWS} calibration rows. There are {len(task.y)}."
        )
    task = task.thinned(_MOST_ROWS)
    is_out = dealt(task.strata, 4, stream(task.seed, "tuning")) == 3
    task, rows = task.part(~is_out), task.rows[is_out]
    factual, lines = weights_by("factual", task, rows), []
    # Plain regression gets these, whatever the noise.
    local = weights_by("local", task, rows) if task.is_plain_regression else None
    with progress_bar("Tuning", len(grid), progress, "settings") as bar:
        for noises in grid:
            runs = [
                _fast_weights(noise, task, rows) if local is None else local for noise in noises
            ]
            stability = np.mean([agreement(*pair)["per_row"] for pair in combinations(runs, 2)])
            agreed = pd.DataFrame([agreement(run, factual) for run in runs]).mean()
            options = {
                name: getattr(noises[0], name)
                for name in ("perturbation_factor", "noise_type", "severity")
            }
            lines.append(
                {
                    **options,
                    "stability": stability,
                    **agreed,
                    "score": (stability + agreed.mean()) / 2,
                }
            )
            bar.update()
    frame = pd.DataFrame(lines).sort_values("score", ascending=False, kind="stable")
    cost = frame["perturbation_factor"].where(frame["score"] >= frame["score"].max() - _AS_GOOD)
    return frame.loc[cost.sort_values(kind="stable").index].reset_index(drop=True)
