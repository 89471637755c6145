"""What differs between the explainers that a bundle can hold."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from xai_torch.core.explanation import Explanation
from xai_torch.core.game import Game
from xai_torch.data.layouts import Encoded
from xai_torch.errors import InputError, listing
from xai_torch.models.targets import Target
from xai_torch.wording import term_name

# Each local explainer, and the field of its result that weighs the features.
WEIGHTS = {
    "PAXp": "mask",
    "LogicSHAP": "values",
    "CalibratedExplainer": "feature_weights",
    "FastCalibratedExplainer": "feature_weights",
    "NIM": "values",
}
KINDS = (*WEIGHTS, "MetaANOVA", "WordANOVA")
_SAMPLE = 8


def kind_of(explainer: Any) -> str:
    """By name, so that no class is imported for nothing."""
    ours = (
        own.__name__ for own in type(explainer).__mro__ if own.__module__.startswith("xai_torch.")
    )
    if (kind := next((name for name in ours if name in KINDS), None)) is None:
        raise InputError(
            f"A bundle holds one of {listing(KINDS)}, not a {type(explainer).__name__}."
        )
    return kind


def weight_names(result: Explanation) -> list[str]:
    return list(map(term_name, result.terms)) if hasattr(result, "terms") else result.feature_names


def sample_answer(explainer: Any, row: Tensor) -> Tensor:
    """Some numbers that any change in the explainer's answers is likely to move."""
    if (kind := kind_of(explainer)) == "MetaANOVA":
        scores: Tensor = explainer.score(explainer._game.players.names[:_SAMPLE])
        return scores
    result = explainer.explain(Encoded(row))
    names = [
        WEIGHTS[kind],
        *(
            name
            for name in ("precision", "base_values", "prediction_interval")
            if hasattr(result, name)
        ),
    ]
    return torch.cat([getattr(result, name).flatten().double() for name in names]).nan_to_num(
        0.0, 0.0, 0.0
    )


def corpus_sample(anova: Any) -> Tensor:
    """A text model's logits on the corpus's shortest sentences."""
    logits: Tensor = anova._model.logits(
        [(own, np.ones(len(own.spans), bool)) for own in anova._texts[:_SAMPLE]]
    )
    return logits


def scores_of(explainer: Any, rows: Tensor) -> Tensor:
    """`[rows]` a regressor's first output, the probability of the second of two classes, or the largest of more."""
    if kind_of(explainer) == "NIM":
        outputs: Tensor = explainer._predict(rows)
        return (
            outputs.amax(1)
            if outputs.shape[1] > 2 and explainer._target.outputs.classes is not None
            else outputs[:, -1]
        )
    box = explainer._box
    readout = Target(box.outputs.settled(), None, "raw" if box.classes is None else "probability")
    columns = readout.columns(Game(box).evaluate(rows))
    return columns.amax(1) if readout.index is None else columns[:, readout.index]
