"""Shapley values over the data, reduced so far that no single row can be read from them."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.data.features import Feature
from xai_torch.data.infinities import is_infinite
from xai_torch.data.levels import MAX_LISTED_LEVELS, MIN_ROWS, common_levels
from xai_torch.data.schema import Schema
from xai_torch.models.trees import TreeEnsemble
from xai_torch.rules.conditions import value_text
from xai_torch.shapley.explainer import LogicSHAP
from xai_torch.shapley.result import Attribution
from xai_torch.viz.aggregates import MISSING, OTHER, Domain, Effects
from xai_torch.viz.dots import value_ranks
from xai_torch.viz.places import places_of

_MOST_ROWS, _ROWS_FOR_LARGE_TREES, _FEWEST_ROWS = 400, 150, 40
# Model calls for the whole sample, and the background that a row gets where they are short.
_CALLS, _LIGHT_BACKGROUND, _LEAST_BACKGROUND, _CALLS_A_PLAYER = 500_000, 24, 6, 4
# The same where every row of a table is explained.
_CALLS_FOR_ALL, _BACKGROUND_FOR_ALL = 100_000_000, 50
_MANY_TREES = 300
_MOST_DOTS, _DOTS_A_STRIP = 120, 3
# So small a share of the largest effect is none.
_ROUNDING = 1e-6
_SHOWN_LEVELS, _FEW_VALUES = 12, 12


def for_all_rows(shap: LogicSHAP, build: Callable[..., LogicSHAP], count: int) -> LogicSHAP:
    """`shap`, or one with a smaller budget if so many rows would take it too long."""
    calls = _CALLS_FOR_ALL // max(count, 1)
    if shap._by_entries or shap._solver.estimator.calls <= calls or shap._solver.is_costly:
        return shap
    return _lighter(shap, build, _BACKGROUND_FOR_ALL, calls)


def for_a_sample(shap: LogicSHAP, build: Callable[..., LogicSHAP]) -> tuple[LogicSHAP, int]:
    """An explainer for a sample of the data, and the rows that it can afford, which may be 0."""
    schema = shap._box.schema
    if shap._by_entries or shap._solver.is_costly or not schema.is_table or schema.is_hidden:
        return shap, 0
    estimator = shap._solver.estimator
    if estimator.kind == "trees":
        return shap, _ROWS_FOR_LARGE_TREES if shap._solver.value.is_stratified else _MOST_ROWS
    # A booster's own walks count no calls, but take as much longer as it has more trees.
    core = shap._box.core
    has_many_trees = isinstance(core, TreeEnsemble) and len(core.roots) > _MANY_TREES
    if has_many_trees or estimator.calls * _MOST_ROWS > 2 * _CALLS:
        # A wide table gives up background rows before it gives up its charts.
        affordable = _CALLS // (_FEWEST_ROWS * _CALLS_A_PLAYER * len(shap._game.players))
        background = min(max(affordable, _LEAST_BACKGROUND), _LIGHT_BACKGROUND)
        shap = _lighter(shap, build, background, _CALLS // _MOST_ROWS)
    count = min(_MOST_ROWS, _CALLS // max(1, shap._solver.estimator.calls))
    return shap, count if count >= _FEWEST_ROWS else 0


def _lighter(
    shap: LogicSHAP, build: Callable[..., LogicSHAP], background: int, calls: int
) -> LogicSHAP:
    budget = max(_CALLS_A_PLAYER * len(shap._game.players), calls // background)
    with warnings.catch_warnings():
        # The first explainer has given them.
        warnings.simplefilter("ignore")
        return build(background=background, budget=budget)


def domains_of(schema: Schema, data: Tensor) -> list[Domain]:
    """One for each feature of a table."""
    if not schema.is_table:
        return []
    return list(map(_domain, schema.features, data.cpu().numpy().T))


def _domain(feature: Feature, codes: NDArray[np.float64]) -> Domain:
    has_missing = bool(np.isnan(codes).any())
    present = codes[~np.isnan(codes) & ~is_infinite(codes)]
    if feature.is_free or not len(present):
        return Domain([], None, has_missing)
    if feature.levels is not None:
        counts = pd.Series(present.astype(np.int64)).value_counts().head(MAX_LISTED_LEVELS)
        by_level = dict(zip(map(feature.decode, counts.index), counts, strict=True))
        listed = common_levels(feature.name, by_level)
        levels = [int(code) for code in counts.index if feature.decode(code) in listed]
        return Domain(levels, None, has_missing)
    ordered = np.sort(present)
    # The tails of a column that is mostly 0 are those of its other values.
    others = len(ordered) - np.unique(ordered, return_counts=True)[1].max()
    inward = min(max(MIN_ROWS - 1, others // 200), (len(ordered) - 1) // 2)
    low, high = float(ordered[inward]), float(ordered[-1 - inward])
    step = 10.0 ** math.floor(math.log10((high - low) / 10 or abs(high) / 10 or 1))
    step = max(step, 1.0) if feature.whole else step
    ends = math.floor(low / step) * step, math.ceil(high / step) * step
    span = float(f"{ends[0]:.12g}"), float(f"{ends[1]:.12g}")
    places = np.union1d(places_of(present, feature.whole), span)
    return Domain([], span, has_missing, places, (float(ordered[0]), float(ordered[-1])))


def effects_of(
    result: Attribution, domains: list[Domain], is_sample: bool, are_explained: bool
) -> Effects:
    """Unless the rows `are_explained`, and so in the report anyway, a dot stands for several."""
    values = result.values.cpu().numpy()
    targets = set(result.target.tolist())
    quantity = result.quantity.format(
        next(iter(targets)) if len(targets) == 1 else "the predicted class"
    )
    size = max(1 if are_explained else MIN_ROWS, math.ceil(len(values) / _MOST_DOTS))
    sizes = np.abs(values).mean(0)
    sizes[sizes < _ROUNDING * sizes.max()] = 0
    effects = Effects(quantity, len(values), sizes, is_sample, size)
    if domains and is_sample:
        codes = result.rows.cpu().numpy()
        for player in effects.order:
            first, *others = result.players.features[player]
            feature = None if others else result.schema.features[first]
            dots = _dots(feature, domains[first], codes[:, first], values[:, player], size)
            effects.dots[player] = dots
    return effects


def _dots(
    feature: Feature | None,
    domain: Domain,
    codes: NDArray[np.float64],
    values: NDArray[np.float64],
    size: int,
) -> pd.DataFrame:
    """Means of at least `size` rows that are alike in the feature and in its Shapley value."""
    everyone, is_missing = np.arange(len(codes)), np.isnan(codes)
    ranks = value_ranks(codes)
    strata: list[tuple[str | None, NDArray[np.int64]]]
    if feature is None or feature.is_free:
        strata = [(OTHER, everyone)]
    elif feature.levels is not None:
        shown = [code for code in domain.levels[:_SHOWN_LEVELS] if (codes == code).sum() >= size]
        strata = [(value_text(feature, code), everyone[codes == code]) for code in sorted(shown)]
        strata.append((OTHER, everyone[~np.isin(codes, shown) & ~is_missing]))
        strata.append((MISSING, everyone[is_missing]))
    else:
        present = everyone[~is_missing & ~is_infinite(codes)]
        strata = [(None, strip) for strip in _strips(present, codes, size)]
        strata.append((MISSING, everyone[is_missing]))
    # An outlier would show in the mean of its dot.
    places = codes if size == 1 or domain.span is None else codes.clip(*domain.span)
    lines = []
    for level, members in strata:
        for group in _parts(members[values[members].argsort(kind="stable")], size):
            line: dict[str, Any] = {"shapley": values[group].mean(), "level": level}
            if level is None:
                line |= {"value": places[group].mean(), "rank": ranks[group].mean()}
            lines.append(line)
    return pd.DataFrame(lines, columns=["shapley", "value", "rank", "level"])


def _strips(rows: NDArray[np.int64], codes: NDArray[np.float64], size: int) -> list[Any]:
    """Rows with near values. Means within a strip keep the spread that interactions cause."""
    ordered = rows[codes[rows].argsort(kind="stable")]
    _, starts, counts = np.unique(codes[ordered], return_index=True, return_counts=True)
    # A value that many rows have, such as 0, is not mixed with its neighbours.
    is_alone = counts >= (size if len(counts) <= _FEW_VALUES else len(rows) / _FEW_VALUES)
    strips = []
    for run in np.split(ordered, np.union1d(starts[is_alone], (starts + counts)[is_alone])):
        if len(np.unique(codes[run])) == 1:
            strips.append(run)
        else:
            # Where the rows are few, their values matter more than their spread.
            is_few = size == 1 or len(run) < size * _DOTS_A_STRIP**2
            strips += _parts(run, size if is_few else size * _DOTS_A_STRIP)
    return strips


def _parts(rows: NDArray[np.int64], least: int) -> list[NDArray[np.int64]]:
    return np.array_split(rows, len(rows) // least) if len(rows) >= least else []
