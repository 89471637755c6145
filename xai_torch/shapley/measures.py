"""How far values are from others: those of nearby rows, or known true ones."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.distributions.draws import to_device
from xai_torch.ranks import rank_correlation
from xai_torch.rules.values import ValueRules

_LEADERS = 3
_TRIES = 8


def agreement(values: Tensor, reference: Tensor) -> pd.DataFrame:
    """A line for each row of two `[n, d]`."""
    own, theirs = values.cpu().numpy(), reference.cpu().numpy()
    leaders = [np.argsort(-np.abs(part), kind="stable")[:, :_LEADERS] for part in (own, theirs)]
    with np.errstate(invalid="ignore", divide="ignore"):
        distance = np.linalg.norm(own - theirs, axis=1)
        return pd.DataFrame(
            {
                "relative_error": np.where(
                    distance > 0, distance / np.linalg.norm(theirs, axis=1), 0.0
                ),
                "rank_correlation": rank_correlation(own, theirs),
                "same_sign": (np.abs(theirs) * (own * theirs > 0)).sum(1) / np.abs(theirs).sum(1),
                "same_top_3": (leaders[0][..., None] == leaders[1][:, None]).any(2).mean(1),
            }
        )


def nudged(
    rows: Tensor, data: Tensor, rules: ValueRules, noise: float, random: np.random.Generator
) -> Tensor:
    """Each row with noise on its numbers, within the data's range and the rules; itself if that keeps failing."""
    features = rules.schema.features
    scale = noise * (data - data.nanmean(0)).square().nanmean(0).sqrt().nan_to_num(0.0)
    scale = scale * to_device(
        np.array([f.levels is None and not f.seen_only for f in features]), rows
    )
    moved = rows[:, None] + scale * to_device(random.standard_normal((_TRIES, len(features))), rows)
    moved = torch.where(
        to_device(np.array([f.whole for f in features]), rows) & (scale > 0), moved.round(), moved
    )
    least, greatest = (
        data.nan_to_num(torch.inf).amin(0).minimum(rows),
        data.nan_to_num(-torch.inf).amax(0).maximum(rows),
    )
    tried = torch.cat([moved.clamp(least[:, None], greatest[:, None]), rows[:, None]], 1)
    return tried.take_along_dim(rules.obeyed(tried).long().argmax(1)[:, None, None], 1)[:, 0]
