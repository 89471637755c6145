"""Trees over a model's own inputs, restated over the table's features.

A threshold is never moved through a scaler by algebra, whose rounding would send rows to wrong
leaves. It is found by bisection: the last float that the steps themselves send left.
"""

import operator
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.models.arithmetic import alike, apply, last_input
from xai_torch.models.lowering.heads import Forest, Inputs
from xai_torch.models.trees import Nodes, TreeEnsemble

# Splits, and for each a range (low, high] that goes to a certain child against its threshold.
_Band = tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.float64], NDArray[np.int64]]


def tree_ensemble(forest: Forest, inputs: Inputs, link: str) -> TreeEnsemble:
    feature = inputs.feature[forest.input]
    is_split = forest.children[:, 0] != forest.children[:, 1]
    is_category = inputs.counts[feature] > 0
    table, tables = _level_tables(forest, inputs, np.flatnonzero(is_split & is_category))
    threshold, missing_right = np.full(len(feature), np.inf), forest.missing_right.copy()
    bands: list[_Band] = []
    for kinds, constants, members in alike(inputs.chains):
        nodes = np.flatnonzero(is_split & ~is_category & np.isin(forest.input, members))
        chosen = constants[:, torch.from_numpy(np.searchsorted(members, forest.input[nodes]))]
        threshold[nodes], missing_right[nodes], found = _number_splits(forest, nodes, kinds, chosen)
        bands += found
    restated = Nodes(feature, threshold, missing_right, forest.children, table, forest.value)
    for band in bands:
        restated = _with_band(restated, *band)
    parts = forest.roots, forest.first_output, forest.base, forest.divisor
    return TreeEnsemble(restated, tables, inputs.counts, *parts, link)


def _number_splits(
    forest: Forest, nodes: NDArray[np.int64], kinds: Sequence[str], constants: Tensor
) -> tuple[NDArray[np.float64], NDArray[np.bool_], list[_Band]]:
    """For nodes whose inputs have these steps: thresholds, ways of NaN, and the exceptions."""
    cut = torch.from_numpy(forest.threshold[nodes])
    missing_right = torch.from_numpy(forest.missing_right[nodes])
    inputs, width = forest.input[nodes], forest.input.max() + 1
    is_left = operator.lt if forest.is_strict else operator.le

    def goes_right(x: Tensor) -> Tensor:
        value = apply(kinds, constants, x)
        return torch.where(value.isnan(), missing_right, ~is_left(value, cut))

    def last_below(
        bound: Tensor, compare: Callable[[Tensor, Tensor], Tensor], steps: int
    ) -> Tensor:
        # A booster has few different cuts in each input, and uses each many times.
        cuts = pd.factorize(bound.numpy(), use_na_sentinel=False)[0]
        places, distinct = pd.factorize(cuts * width + inputs)
        chosen = np.empty(len(distinct), np.int64)
        chosen[places] = np.arange(len(places))
        return last_input(kinds[:steps], constants[:, chosen], compare, bound[chosen])[places]

    threshold = last_below(cut, is_left, len(kinds))
    bands = []
    # A value that counts as missing, such as 0 or -999, goes its own way whatever the threshold.
    for step in (step for step, kind in enumerate(kinds) if kind == "blank"):
        low = last_below(constants[step], operator.lt, step)
        high = last_below(constants[step], operator.le, step)
        right = goes_right(high)
        odd = (low < high) & torch.where(right, threshold > low, threshold < high)
        splits = nodes[odd.numpy()]
        children = forest.children[splits, right[odd].long().numpy()]
        bands.append((splits, low[odd].numpy(), high[odd].numpy(), children))
    return threshold.numpy(), goes_right(torch.full_like(cut, torch.nan)).numpy(), bands


def _with_band(
    tree: Nodes,
    nodes: NDArray[np.int64],
    low: NDArray[np.float64],
    high: NDArray[np.float64],
    child: NDArray[np.int64],
) -> Nodes:
    """Put two tests for `low < x <= high` before each split of `nodes`, which then moves."""
    moved = len(tree.feature) + np.arange(len(nodes))
    second = moved + len(nodes)
    tree = tree.take(np.concatenate([np.arange(len(tree.feature)), nodes, nodes]))
    tree.threshold[nodes], tree.children[nodes] = low, np.stack([moved, second], 1)
    tree.threshold[second], tree.children[second] = high, np.stack([child, moved], 1)
    tree.missing_right[nodes] = False
    return tree


def _level_tables(
    forest: Forest, inputs: Inputs, nodes: NDArray[np.int64]
) -> tuple[NDArray[np.int64], list[NDArray[np.bool_]]]:
    """For each node the number of its table, or -1, and the tables: which slots go right."""
    table = np.full(len(forest.input), -1) if forest.table is None else forest.table.copy()
    numbers: dict[bytes, int] = {}
    nodes = nodes[table[nodes] < 0]
    nodes = nodes[np.argsort(forest.input[nodes], kind="stable")]
    starts = np.flatnonzero(np.diff(forest.input[nodes])) + 1
    for splits in np.split(nodes, starts) if len(nodes) else ():
        values = inputs.slot_values([forest.input[splits[0]]])[:, 0].numpy()
        is_missing = np.isnan(values)
        codes, code_of_slot = np.unique(np.trunc(values), return_inverse=True)
        place_of = {code: place for place, code in enumerate(codes.tolist())}
        for node in splits.tolist():
            if node in forest.sets:
                members, members_go_right = forest.sets[node]
                goes_right = np.full(len(codes), not members_go_right)
                places = [place_of[member] for member in members if member in place_of]
                goes_right[places] = members_go_right
                right = goes_right[code_of_slot]
            elif forest.is_strict:
                right = values >= forest.threshold[node]
            else:
                right = values > forest.threshold[node]
            right[is_missing] = forest.missing_right[node]
            table[node] = len(forest.tables) + numbers.setdefault(right.tobytes(), len(numbers))
    return table, [*forest.tables, *(np.frombuffer(right, bool) for right in numbers)]
