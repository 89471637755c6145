"""The trees of CatBoost, which are a `Forest` once the levels are known."""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xai_torch.data.features import MAX_LEVELS
from xai_torch.data.schema import Schema
from xai_torch.models import boosters
from xai_torch.models.arithmetic import SINGLE
from xai_torch.models.lowering.cbm import Saved, read_cbm
from xai_torch.models.lowering.ctrs import Counts, Element
from xai_torch.models.lowering.diagrams import TOO_MANY_LEVELS, Diagrams, Splits, Variable
from xai_torch.models.lowering.heads import Forest, Head, Inputs, NoTensorForm

Array = NDArray[Any]
_REGRESSION_LINKS = {"Poisson": "exp", "Tweedie": "exp", "RMSEWithUncertainty": "mean_and_variance"}


def read_catboost(estimator: Any, unchanged: Collection[int]) -> Head:
    """`unchanged` are the inputs that still hold the user's own values."""
    model = boosters.booster_of(estimator)
    if model.get_text_feature_indices() or model.get_embedding_feature_indices():
        raise NoTensorForm("CatBoost's text and embedding features have no tensor form")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.cbm")
        model.save_model(str(path))
        saved = read_cbm(path.read_bytes())
    scale, bias = model.get_scale_and_bias()
    width = len(model.feature_names_)
    inputs = [(j, () if j in saved.categories else (SINGLE,)) for j in range(width)]
    loss, kind, link = boosters.catboost_loss(model), "value", "identity"
    if loss == "MultiClassOneVsAll" and hasattr(estimator, "predict_proba"):
        kind, link = "probability", "sigmoid"
    elif len(model.classes_):
        kind = "logit"
    elif isinstance(model, sys.modules["catboost"].CatBoostRegressor):
        link = _REGRESSION_LINKS.get(loss, link)
    threshold = model.get_metadata().get("binclass_probability_threshold")
    trees = CatBoostTrees(saved, scale, bias, unchanged)
    return Head(trees, inputs, kind, link, 0.0, True, cutoff=threshold and float(threshold))


class CatBoostTrees:
    """A model's trees. The input of a category is its level's hash."""

    def __init__(self, saved: Saved, scale: float, bias: Any, unchanged: Collection[int]) -> None:
        self._saved, self._scale, self._bias, self._unchanged = saved, scale, bias, unchanged
        self._counts = list(dict.fromkeys(ctr.counts for ctr in saved.ctrs))

    def listed_hashes(self, j: int) -> set[int]:
        """Those of an input's levels that the model keeps outside of its combinations."""
        tests = [test for test in self._saved.tests if test.input == j]
        hashes = {test.equals for test in tests if test.equals is not None}
        for counts in self._counts:
            if counts.elements == (Element(j),):
                hashes.update(counts.further_levels({j: np.zeros(0, np.int64)})[j].tolist())
        return hashes

    def known_levels(self, inputs: Inputs) -> Iterator[tuple[int, set[int], set[int] | None]]:
        """For each category that reaches the model as it is, what the model knows of it.

        Yields:
            The feature, the hashes of known levels that have no slot, and the slots whose level it
            never met, if that can be told.
        """
        slots = {j: self._slot_hashes(inputs, j)[:-2] for j in self._saved.categories}
        levels = {j: np.array([*{*slots[j], *self.listed_hashes(j)}], np.int64) for j in slots}
        met = {}
        # A combination adds one category to a split above it, so one at a time has new levels.
        for counts in sorted(self._counts, key=_count_of_levels):
            found = counts.further_levels(levels)
            levels |= {j: np.union1d(levels[j], hashes) for j, hashes in found.items()}
            if found and counts.further_levels(levels):
                raise NoTensorForm("it combines levels that `data` lacks")
            if len(counts.elements) == 1:
                j = counts.elements[0].input
                met[j] = counts.places([slots[j]]) >= 0
        for j in slots.keys() & self._unchanged:
            unmet = set(np.flatnonzero(~met[j]).tolist()) if j in met else None
            yield int(inputs.feature[j]), set(np.setdiff1d(levels[j], slots[j]).tolist()), unmet

    def forest(self, inputs: Inputs) -> Forest:
        values = self._scale * self._saved.values
        if not len(values):
            raise NoTensorForm("it has no trees")
        splits = self._of_any_shape(inputs) if len(self._saved.steps) else self._oblivious(inputs)
        return _forest(splits, values, np.zeros(values.shape[1]) + (self._bias or 0.0))

    def _slot_hashes(self, inputs: Inputs, j: int) -> Array:
        if not inputs.counts[inputs.feature[j]]:
            raise NoTensorForm("one of its categories is a number in `data`")
        hashes = inputs.slot_values([j])[:, 0].nan_to_num().long().numpy()
        unnamed = inputs.hashes.get(int(inputs.feature[j]), ())
        if unnamed and j in self._unchanged:
            hashes[-2 - len(unnamed) : -2] = unnamed
        return hashes

    def _splits(self, inputs: Inputs) -> Iterator[Variable | tuple[list[Variable], Array]]:
        """In the order of their numbers: a test, or variables and `[splits, *outcomes]` tables."""
        hashes = {j: self._slot_hashes(inputs, j) for j in self._saved.categories}

        def variable(element: Element) -> Variable:
            j, feature = element.input, int(inputs.feature[element.input])
            test = Variable(int(inputs.counts[feature]), feature, 2, j)
            if element.above is not None:
                # Such a missing value is read as infinity, which a border may be too.
                missing_right = j in self._saved.missing_right and element.above < np.inf
                return test._replace(threshold=element.above, missing_right=missing_right)
            if element.equals is not None:
                return test._replace(right=(hashes[j] == element.equals).tobytes())
            return test._replace(outcomes=len(hashes[j]))

        yield from map(variable, self._saved.tests)
        # Where a tree reads a level anyway, a separate test of it would only add dead ends.
        combinations = [one.elements for one in self._counts if len(one.elements) > 1]
        combined = {element for elements in combinations for element in elements}
        for ctr in self._saved.ctrs:
            variables = list(map(variable, ctr.counts.elements))
            order = sorted(range(len(variables)), key=variables.__getitem__)
            places = ctr.counts.places(ctr.counts.values(hashes)).transpose(order)
            right = ctr.goes_right()[:, places]
            if ctr.counts.elements[0] in combined:
                yield sorted(variables), right
            else:
                yield from (variables[0]._replace(outcomes=2, right=r.tobytes()) for r in right)

    def _oblivious(self, inputs: Inputs) -> Splits:
        saved, diagrams, roots = self._saved, Diagrams(), []
        for split in self._splits(inputs):
            if isinstance(split, Variable):
                roots.append(diagrams.add_test(split))
            else:
                roots += diagrams.add_tables(*split)
        depths = np.diff(saved.starts, append=len(saved.splits))
        lines = np.zeros((len(depths), max(1, depths.max())), np.int64)
        lines[np.arange(lines.shape[1]) < depths[:, None]] = np.array(roots)[saved.splits]
        return diagrams.product(lines, (2**depths).cumsum() - 2**depths, len(saved.values))

    def _of_any_shape(self, inputs: Inputs) -> Splits:
        """The trees of the other grow policies, which combine no features."""
        if any(len(counts.elements) > 1 for counts in self._counts):
            raise NoTensorForm("it combines categories in trees that are not symmetric")
        saved = self._saved
        tests = [split for split in self._splits(inputs) if isinstance(split, Variable)]
        is_split = saved.steps.any(1)
        node_of = np.where(is_split, len(saved.values) + is_split.cumsum() - 1, saved.leaf_of)
        below = node_of[np.arange(len(node_of))[:, None] + saved.steps]
        children = np.where(saved.steps > 0, below, saved.leaf_of[:, None])[is_split]
        no_tables = np.full(len(children), -1)
        return Splits(tests, saved.splits[is_split], children, no_tables, [], node_of[saved.starts])


def with_known_levels(schema: Schema, models: Sequence[tuple[CatBoostTrees, Inputs]]) -> Schema:
    """The schema with the levels that only the models know, and those that only the data has."""
    unnamed: dict[int, set[int]] = defaultdict(set)
    unmet: dict[int, set[int]] = {}
    for trees, inputs in models:
        for j, hashes, slots in trees.known_levels(inputs):
            unnamed[j] |= hashes
            if slots is not None:
                unmet[j] = unmet.get(j, slots) & slots
    features = list(schema.features)
    for j, hashes in unnamed.items():
        feature = features[j]
        if feature.unseen is not None:
            if len(hashes) > MAX_LEVELS:
                raise NoTensorForm(TOO_MANY_LEVELS)
            feature = replace(feature, hashes=tuple(sorted(hashes)))
        unknown = [level for i, level in enumerate(feature.levels or ()) if i in unmet.get(j, ())]
        features[j] = replace(feature, unknown_levels=feature.unknown_levels or tuple(unknown))
    return replace(schema, features=tuple(features))


def _count_of_levels(counts: Counts) -> tuple[int, int]:
    return sum(element.is_level for element in counts.elements), len(counts.elements)


def _forest(splits: Splits, values: Array, base: Array) -> Forest:
    leaves, tables = len(values), list(splits.tables)
    # The last variable is that of the leaves.
    variables = [*splits.variables, Variable(0, 0, 0, 0)]
    own_table = np.full(len(variables), -1)
    for i, test in enumerate(variables):
        if test.right:
            own_table[i] = len(tables)
            tables.append(np.frombuffer(test.right, bool))
    variable = np.append(np.full(leaves, -1), splits.variable)
    return Forest(
        np.array([one.input for one in variables])[variable],
        np.array([one.threshold for one in variables])[variable],
        np.array([one.missing_right for one in variables])[variable],
        np.concatenate([np.arange(leaves).repeat(2).reshape(-1, 2), splits.children]),
        np.pad(values, ((0, len(splits.variable)), (0, 0))),
        {},
        False,
        splits.roots,
        np.zeros_like(splits.roots),
        base,
        1,
        np.maximum(own_table[variable], np.append(np.full(leaves, -1), splits.table)),
        tables,
    )
