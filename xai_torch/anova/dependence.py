"""Which players move together in the data, along a line or a curve."""

import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import betainccinv
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.data.features import Feature
from xai_torch.devices import to_device
from xai_torch.errors import listing
from xai_torch.models.probes import spread_rows

DEPENDENCE_WARNING = "These (columns|players) move together"
_STRONG_CORRELATION, _FALSE_ALARMS = 0.8, 0.01
_COMPARED_ROWS, _COMPARED_FEATURES, _LEVEL_COLUMNS, _ROWS_A_LEVEL = 1000, 2000, 4000, 10
_MAX_BINS = 20
# Two columns that vary in fewer rows than this can share those by chance, however long the table.
_MIN_VARYING = 5

Floats = NDArray[np.float64]


def dependence_notes(game: Game, rows: Tensor) -> list[str]:
    """A caution on players that move together, whose masked inputs the data does not hold."""
    names = game.players.names
    # What the model ignores may be combined with anything.
    pairs = dependent_players(game, rows, _STRONG_CORRELATION, game.box.core.used_features)
    if not pairs:
        return []
    noun = "columns" if game.players.is_identity else "players"
    return [
        f"These {noun} move together (correlation beyond {_STRONG_CORRELATION}, along a line or a "
        f"curve): {listing((f'{names[i]} with {names[j]}' for i, j in pairs), 6)}. Terms are "
        "measured with each drawn on its own, so they also cover combinations that the data "
        "lacks. Make them one player with `players=` to keep them together."
    ]


def dependent_players(
    game: Game, rows: Tensor, least: float, features: frozenset[int] | None = None
) -> list[tuple[int, int]]:
    """The pairs whose correlation is beyond `least` and beyond chance, strongest first.

    Args:
        features: The positions of those to compare, if not all.
    """
    chosen = np.arange(rows.shape[1]) if features is None else np.array(sorted(features))
    if len(rows) < 3 or len(chosen) < 2:
        return []
    # Of a large image, evenly spaced elements are compared.
    chosen = chosen[:: math.ceil(len(chosen) / _COMPARED_FEATURES)]
    cells = spread_rows(rows, _COMPARED_ROWS)[:, to_device(chosen, rows)].cpu().numpy()
    ids = game.players.ids[chosen]
    is_compared = (ids[:, None] < ids) & (ids < len(game.players))
    chance = _FALSE_ALARMS / max(is_compared.sum(), 1)
    strength = _correlation(tuple(game.box.schema.features[j] for j in chosen), cells, chance)
    strong = np.argwhere(is_compared & (strength > least))
    ranked = ids[strong[np.argsort(-strength[tuple(strong.T)], kind="stable")]]
    return list(dict.fromkeys((i, j) for i, j in ranked.tolist()))


def _correlation(features: tuple[Feature, ...], rows: Floats, chance: float) -> Floats:
    """`[d, d]` the root of the largest share of one feature's variance that the other accounts for.

    That is the rank correlation, or the correlation ratio over a category's levels or a number's
    quantile bins. It is 0 where independent columns reach as much with more than this `chance`.
    """
    categories = sum(feature.levels is not None for feature in features)
    most = max(1, min(len(rows) // _ROWS_A_LEVEL, _LEVEL_COLUMNS // max(categories, 1)))
    bins = min(len(rows) // _ROWS_A_LEVEL, _LEVEL_COLUMNS // len(features), _MAX_BINS)
    ranks = pd.DataFrame(rows).rank()
    centred = (ranks - ranks.mean()).fillna(0.0).to_numpy()
    plain = [
        centred[:, j, None] if feature.levels is None else _level_flags(rows[:, j], most)
        for j, feature in enumerate(features)
    ]
    share = _explained(plain, plain, chance / 2)
    if bins > 2:
        places = np.floor(((ranks - 0.5) / ranks.count()).to_numpy() * bins)
        binned, folded = list(plain), list(plain)
        for j in (j for j, feature in enumerate(features) if feature.levels is None):
            binned[j] = _level_flags(places[:, j], bins)
            # On a circle, one coordinate says only how far the other is from its middle.
            distances, is_known = abs(plain[j]), ~np.isnan(rows[:, j, None])
            folded[j] = is_known * (distances - distances.sum() / max(is_known.sum(), 1))
        for responses in (plain, folded):
            share = np.maximum(share, _explained(binned, responses, chance / 8))
    return np.asarray(np.sqrt(np.maximum(share, share.T)))


def _explained(predictors: list[Floats], responses: list[Floats], chance: float) -> Floats:
    """`[d, d]` the share of each response's variance that each predictor accounts for."""
    widths = np.array([part.shape[1] for part in predictors])
    starts = np.cumsum(widths) - widths
    response_starts = np.cumsum([0, *(part.shape[1] for part in responses[:-1])])
    columns, centred = np.hstack(predictors), np.hstack(responses)
    centred -= centred.mean(0)
    with np.errstate(invalid="ignore"):
        # A feature's own columns are orthogonal, so their squared projections add up.
        explained = np.nan_to_num((columns / np.linalg.norm(columns, axis=0)).T @ centred) ** 2
        by_feature = np.add.reduceat(np.add.reduceat(explained, starts, 0), response_starts, 1)
        share = np.nan_to_num(by_feature / np.add.reduceat((centred**2).sum(0), response_starts))
    # Between independent columns the share has a beta distribution.
    freedom = np.maximum(widths - 1, 1)
    by_chance = betainccinv(freedom / 2, (len(columns) - 1 - freedom) / 2, chance)
    is_varying = np.maximum.reduceat((centred != np.median(centred, 0)).sum(0), response_starts)
    return np.asarray(share * (share > by_chance[:, None]) * (is_varying >= _MIN_VARYING))


def _level_flags(cells: Floats, levels: int) -> Floats:
    """A column for each of a category's commonest `levels`, and one for the rest."""
    codes = pd.factorize(cells, use_na_sentinel=False)[0]
    rank = np.argsort(np.argsort(-np.bincount(codes), kind="stable")).clip(max=levels)
    return np.asarray(np.eye(rank.max() + 1)[rank[codes]])
