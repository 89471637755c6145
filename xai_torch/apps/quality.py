"""A validator's facts: how good the model is on labelled rows, and what exactly was explained."""

import hashlib
import platform
import sys
from collections.abc import Callable, Mapping
from datetime import date
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import spearmanr
from sklearn.metrics import r2_score, roc_auc_score
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from xai_torch.calibration.validation import encoded_labels
from xai_torch.core.game import Game
from xai_torch.data.layouts import Table
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.roles import ORDERING_ROLES
from xai_torch.version import VERSION
from xai_torch.viz.aggregates import Provenance, Quality

_LIBRARIES = ("torch", "numpy", "pandas", "sklearn", "xgboost", "lightgbm", "catboost")
_LIBRARIES_OF_MODELS = ("onnxruntime", "transformers")
# Of a larger tensor, a fingerprint takes so many evenly spread numbers, and the sum of all.
_HASHED_NUMBERS = 2**20
_LEAST_PROBABILITY = 1e-15


class Scored(NamedTuple):
    """The model's answers on the labelled rows that obey the rules.

    Attributes:
        positions: Those rows' places in the table that was given.
        truth, decisions: `[n]` class indices; a regressor's `truth` is its labels.
        scores: `[n, classes]` probabilities or margins, or `[n]` a regressor's predictions.
    """

    positions: NDArray[np.int64]
    rows: Tensor
    truth: NDArray[Any]
    decisions: NDArray[np.int64]
    scores: NDArray[np.float64]


def scored(game: Game, table: Table, labels: Any) -> Scored:
    outputs, column = game.box.outputs, game.target.index or 0
    rows = encode(game.box, table)
    truth = encoded_labels(labels, len(rows), outputs, column, "y")
    positions = np.arange(len(rows))
    if game.rules:
        is_possible = game.rules.obeyed(rows)
        rows, positions = rows[is_possible], positions[is_possible.cpu().numpy()]
    raw, decisions = game.table_outputs(rows)
    scores = game.target.columns(raw).cpu().numpy()
    scores = scores[:, column] if outputs.classes is None else scores
    return Scored(positions, rows, truth[positions], decisions.cpu().numpy(), scores)


def quality_of(box: BlackBox, answers: Scored, chosen: Any = slice(None)) -> Quality:
    """On the `chosen` rows. A measure that they leave undefined is left out."""
    truth, scores = answers.truth[chosen], answers.scores[chosen]
    if box.classes is None:
        return _regression_quality(truth, scores, box.outputs.role in ORDERING_ROLES)
    count = len(box.classes)
    cells = np.bincount(truth * count + answers.decisions[chosen], minlength=count**2)
    confusion = cells.reshape(count, count)
    measures = {"accuracy": float(confusion.trace() / len(truth))}
    present = np.unique(truth)
    if len(present) > 1 and not box.outputs.is_indicator:
        ranked = present[1:] if count == 2 else present
        measures["auc"] = float(np.mean([roc_auc_score(truth == k, scores[:, k]) for k in ranked]))
    if not box.outputs.lacks_probabilities:
        measures["log_loss"] = float(log_losses(scores, truth).mean())
    return Quality(len(truth), measures, float(confusion.sum(1).max() / len(truth)), confusion)


def log_losses(probabilities: NDArray[np.float64], truth: NDArray[Any]) -> NDArray[np.float64]:
    """`[n]` from `[n, classes]` and the true classes' indices."""
    stated = probabilities[np.arange(len(truth)), truth].clip(_LEAST_PROBABILITY)
    return np.asarray(-np.log(stated))


def _regression_quality(truth: NDArray[Any], values: NDArray[Any], only_orders: bool) -> Quality:
    measures = {}
    if only_orders:
        if np.ptp(truth) > 0 and np.ptp(values) > 0:
            # A higher risk goes with a shorter time.
            measures["spearman"] = abs(float(spearmanr(truth, values).statistic))
        return Quality(len(truth), measures)
    errors = values - truth
    if np.ptp(truth) > 0:
        measures["r2"] = float(r2_score(truth, values))
    measures["rmse"] = float(np.sqrt(np.square(errors).mean()))
    measures["mae"] = float(np.abs(errors).mean())
    measures["bias"] = float(errors.mean())
    return Quality(len(truth), measures, float(np.abs(truth - np.median(truth)).mean()))


def provenance_of(
    model: object, data: Tensor | str, answers: Callable[[], Tensor], files: Mapping[str, str]
) -> Provenance:
    """`answers` are the model's on the `data`, and stand for it if it shows no weights.

    Args:
        model: A box, or for a text the user's own model.
    """
    versions = {"xai_torch": VERSION, "Python": platform.python_version()}
    for name in (*_LIBRARIES, *_LIBRARIES_OF_MODELS):
        if version := getattr(sys.modules.get(name), "__version__", None):
            versions[name] = str(version)
    weights = _weights_of(model)
    name = "model weights" if weights else "model answers"
    fingerprints = {name: _digest(weights or [answers()])}
    if isinstance(data, str):
        fingerprints["data"] = hashlib.sha256(data.encode(errors="replace")).hexdigest()
    else:
        assert isinstance(model, BlackBox)
        features = model.schema.features if model.schema.is_table else ()
        header = repr([(feature.name, feature.levels) for feature in features])
        digest = hashlib.sha256(header.encode(errors="replace"))
        digest.update(np.ascontiguousarray(data.cpu().numpy()).data)
        fingerprints["data"] = digest.hexdigest()
    return Provenance(date.today().isoformat(), versions, fingerprints | dict(files))


def _weights_of(model: object) -> list[Tensor]:
    """A converted model's arrays, or those of the user's module."""
    if isinstance(model, BlackBox):
        if model.on_host:
            return []
        model = model.core if model.core.live_model is None else model.core.live_model
    if not isinstance(model, nn.Module):
        return []
    tensors = [*model.parameters(), *model.buffers()]
    return [
        tensor
        for tensor in tensors
        if not (is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.is_complex())
        and tensor.layout == torch.strided
    ]


def _digest(tensors: list[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        numbers = tensor.detach().flatten()
        if len(numbers) > _HASHED_NUMBERS:
            digest.update(f"{float(numbers.sum(dtype=torch.float64)):.9g}".encode())
            numbers = numbers[:: len(numbers) // _HASHED_NUMBERS + 1]
        digest.update(numbers.cpu().double().numpy().tobytes())
    return digest.hexdigest()
