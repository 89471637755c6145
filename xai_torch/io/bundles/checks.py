"""What a bundle keeps to notice a change: an explainer's answer, and histograms for drift."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.data.layouts import Encoded
from xai_torch.data.matrices import entries_of
from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, listing
from xai_torch.io.bundles.format import EXPLAINERS, REVISIONS
from xai_torch.models.dense import is_additive
from xai_torch.models.targets import Target
from xai_torch.rules.language import split_rules

# Each local explainer, and the field of its result that weighs the players or terms.
WEIGHTS = {
    "PAXp": "mask",
    "LogicSHAP": "values",
    "IntegratedGradients": "values",
    "CalibratedExplainer": "feature_weights",
    "FastCalibratedExplainer": "feature_weights",
    "NIM": "values",
}
_SAMPLE = 8
_ROUNDING = 1e-3
_QUANTILES = 101


def kind_of(explainer: Any) -> str:
    """The saved name of an explainer's class. It goes by name, so that no class is imported."""
    for base in type(explainer).__mro__:
        if base.__module__.startswith("xai_torch.") and base.__name__ in EXPLAINERS:
            return EXPLAINERS.saved(base.__name__)
    raise InputError(
        f"A bundle holds one of {listing(EXPLAINERS)}, not a {type(explainer).__name__}."
    )


def sample_answer(explainer: Any, row: Tensor) -> Tensor:
    """Some numbers that any change in the explainer's answers is likely to move."""
    kind = kind_of(explainer)
    if kind == "MetaANOVA":
        scores: Tensor = explainer.score(explainer._game.players.names[:_SAMPLE])
        return scores
    result = explainer.explain(Encoded(row))
    fields = (WEIGHTS[kind], "precision", "base_values", "prediction_interval")
    parts = [getattr(result, name).flatten().double() for name in fields if hasattr(result, name)]
    return torch.cat(parts).nan_to_num(0.0, 0.0, 0.0)


def corpus_sample(anova: Any) -> Tensor:
    """A text model's logits on the corpus's shortest sentences."""
    variants = [(text, np.ones(len(text.spans), bool)) for text in anova._texts[:_SAMPLE]]
    logits: Tensor = anova._model.logits(variants)
    return logits


def gives_stored_answer(explainer: Any, row: Tensor, stored: Tensor, revision: int) -> bool:
    """Compare the `sample_answer` for a row with the one that a bundle of that revision holds."""
    answer = sample_answer(explainer, row).cpu()
    if answer.shape != stored.shape:
        return False
    differences = (answer - stored).abs()
    if revision != REVISIONS[kind_of(explainer)]:
        differences = differences[_uncorrected(explainer, row.shape[1], revision)]
    return bool((differences <= _ROUNDING * stored.abs().max()).all())


def _uncorrected(explainer: Any, features: int, revision: int) -> slice:
    """The part of a `sample_answer` that is as it was at an earlier revision."""
    kind = kind_of(explainer)
    if kind == "LogicSHAP":
        # A bundle states its background. Revision 3 changed the fit to paired coalitions, but not
        # the base value, and revision 2 the Gibbs chains, which rules on membership may need.
        options = explainer._options
        if explainer._solver.estimator.kind == "paired":
            return slice(-1, None)
        # It also gave large trees other samples of the default background.
        estimator = explainer._solver.estimator
        if estimator.kind == "trees" and explainer._setup.count is None and not estimator.patterns:
            return slice(0)
        if revision > 1 or (options["design"] != "gibbs" and not split_rules(options["rules"])[1]):
            return slice(None)
    elif kind == "PAXp" and not is_additive(explainer._box.core):
        # Revision 3 changed additive models' bounds and tests, and 2 the search among many players.
        if revision > 1 or len(explainer._game.players) <= 32:
            return slice(None)
    elif kind in ("CalibratedExplainer", "FastCalibratedExplainer"):
        # The weights, which come first, were corrected, and so was the interval of several classes.
        classes = explainer._box.classes
        if classes is None or len(classes) == 2:
            return slice(features, None)
    return slice(0)


def scores_of(explainer: Any, rows: Tensor) -> Tensor:
    """`[n]` a regressor's first output, the second of two probabilities, or the largest of more."""
    if kind_of(explainer) == "NIM":
        outputs: Tensor = explainer._predict(rows)
        has_many_classes = outputs.shape[1] > 2 and explainer._target.outputs.classes is not None
        return outputs.amax(1) if has_many_classes else outputs[:, -1]
    box = explainer._box
    target = Target(box.outputs.settled(), None, "raw" if box.classes is None else "probability")
    columns = target.columns(Game(box).evaluate(rows))
    return columns.amax(1) if target.index is None else columns[:, target.index]


class DriftColumns:
    """What is tested for drift: each feature, or the mean of each region of an image or sequence.

    Of a wide sparse table it is the number of a row's entries.

    Attributes:
        levels: Each column's number of levels; None for a number.
    """

    def __init__(self, schema: Schema, players: Partition) -> None:
        self._regions = players if schema.is_float_tensor and not players.is_identity else None
        self.levels: list[int | None]
        self._bag = schema if schema.is_bag else None
        if self._bag is not None:
            self.names, self.levels = schema.names, [None]
        elif self._regions is None:
            self.names = schema.names
            self.levels = [
                None if feature.levels is None else len(feature.levels)
                for feature in schema.features
            ]
        else:
            self.names = players.names
            self.levels = [None] * len(players)

    def of(self, rows: Tensor) -> Tensor:
        """`[n, columns]` from encoded rows."""
        if self._bag is not None:
            cells = self._bag.features[0].all_levels
            counts = [len(entries_of(cells[code])) for code in rows[:, 0].long().tolist()]
            return rows.new_tensor(counts)[:, None]
        if self._regions is None:
            return rows
        return self._regions.sum(rows) / self._regions.sum(torch.ones_like(rows[:1]))


def drift_reference(
    columns: DriftColumns, rows: Tensor, scores: Tensor, is_unseen: bool
) -> dict[str, Tensor]:
    """For each column and then the score, the `edges` of bins and the `counts` of rows in them."""
    cells = torch.column_stack([columns.of(rows), scores]).cpu().numpy()
    repeats = np.unique([row.tobytes() for row in cells[:, :-1]], return_counts=True)[1]
    arrays = {
        "distinct": np.array(len(repeats)),
        "most_repeats": np.array(repeats.max()),
        "is_unseen": np.array(is_unseen),
    }
    for j, levels in enumerate([*columns.levels, None]):
        edges = _edges(cells[:, j]) if levels is None else np.arange(levels, dtype=np.float64)
        arrays[f"edges.{j}"] = edges
        arrays[f"counts.{j}"] = histogram(cells[:, j], edges)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def histogram(column: NDArray[Any], edges: NDArray[Any], weights: Any = None) -> NDArray[Any]:
    """The counts up to each edge, beyond the last, and of missing values."""
    bins = np.where(np.isnan(column), len(edges) + 1, np.searchsorted(edges, column))
    return np.bincount(bins, weights, minlength=len(edges) + 2)


def _edges(column: NDArray[np.float64]) -> NDArray[np.float64]:
    present = column[~np.isnan(column)]
    if not len(present):
        return present
    quantiles = np.unique(np.quantile(present, np.linspace(0, 1, _QUANTILES), method="nearest"))
    # Many rows may share one value, and float32 or another batch must not carry them over an edge.
    slack = np.minimum(1e-6 * np.abs(quantiles), np.diff(quantiles, append=np.inf) / 4)
    lowest = quantiles[:1] - slack[:1].clip(min=np.finfo(float).tiny)
    return np.concatenate([lowest, quantiles + slack])
