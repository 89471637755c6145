"""The recipe that trains a NIM to copy a model."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from xai_torch.anova.losses import probabilities
from xai_torch.distributions.draws import sample_rows, stream, to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import require_count, require_number
from xai_torch.models.training import one_thread, train

if TYPE_CHECKING:
    from xai_torch.anova.nim import NIM

MIN_ROWS_FOR_FIDELITY = 10
_HELD_OUT_ROWS = 5000
_POOL_ROWS = 100_000
_POOL_CELLS = 2**23
# Up to this many rows times networks, a second thread mostly waits: it doubles the CPU time and saves a tenth.
_SMALL_STEP = 2**14


@dataclass(frozen=True)
class Recipe:
    steps: int = 3000
    batch_size: int = 128
    shuffled_share: float | None = None
    seed: int = 0
    progress: bool | None = None

    def __post_init__(self) -> None:
        require_count("steps", self.steps, 1)
        require_count("batch_size", self.batch_size, 1)
        require_number("shuffled_share", self.shuffled_share or 0, "[0, 1]")


@dataclass(frozen=True)
class Labelled:
    rows: Tensor
    labels: Tensor

    def to(self, device: torch.device) -> "Labelled":
        return Labelled(self.rows.to(device), self.labels.to(device))


@dataclass(frozen=True)
class Lessons:
    """Rows with the model's outputs.

    Attributes:
        pool: To train on: `real` rows of the data, then rows with shuffled columns.
        data: The real ones, and any that were set aside.
    """

    pool: Labelled
    real: int
    data: Tensor
    held_out: Labelled
    shuffled_out: Labelled
    recipe: Recipe


def lessons_from(
    label: Callable[[Tensor], Tensor],
    marginals: Marginals,
    rows: Tensor,
    held_out: Tensor | None,
    recipe: Recipe,
) -> Lessons:
    random = stream(recipe.seed, "distillation")
    held = (
        min(len(rows) // 5, _HELD_OUT_ROWS)
        if held_out is None and len(rows) >= MIN_ROWS_FOR_FIDELITY
        else 0
    )
    most = min(
        _POOL_ROWS, _POOL_CELLS // rows.shape[1], max(recipe.steps * recipe.batch_size, 2000)
    )
    data = rows[to_device(random.permutation(len(rows))[: held + most], rows)]
    held_out = data[:held] if held_out is None else sample_rows(held_out, _HELD_OUT_ROWS, random)
    # Shuffled rows stop a feature from taking credit for one that it merely resembles.
    pool = torch.cat([data[held:], marginals.draw(most, random)])
    parts = [
        Labelled(own, label(own))
        for own in (pool, held_out, marginals.draw(min(_HELD_OUT_ROWS, most), random))
    ]
    return Lessons(parts[0], len(data) - held, data, parts[1], parts[2], recipe)


def distil(
    nim: "NIM",
    lessons: Lessons,
    recipe: Recipe,
    trainer: pl.Trainer | None = None,
    ckpt_path: str | PathLike[str] | None = None,
) -> None:
    pool = lessons.pool
    needs_probabilities = nim._options.loss == "cross_entropy" and not nim._is_linked
    targets = probabilities(pool.labels) if needs_probabilities else pool.labels
    share = (
        min(max(1 - lessons.real / 8000, 0.25), 0.75)
        if recipe.shuffled_share is None
        else recipe.shuffled_share
    )
    shuffled = round(recipe.batch_size * share)
    ranges = np.repeat(
        [[0, lessons.real], [lessons.real, len(targets)]],
        [recipe.batch_size - shuffled, shuffled],
        1,
    )

    def batch(*place: int) -> tuple[Tensor, Tensor]:
        chosen = to_device(stream(recipe.seed, "batch", *place).integers(*ranges), targets)
        return pool.rows[chosen], targets[chosen]

    nim.to(targets.device)._adapt(lessons.data, targets)
    nim._lessons = lessons
    if nim.terms and nim.spread > 0:
        with (
            one_thread() if len(nim._maximal) * recipe.batch_size <= _SMALL_STEP else nullcontext()
        ):
            train(
                nim,
                batch,
                recipe.steps,
                "Training the glass-box copy",
                recipe.progress,
                trainer,
                ckpt_path,
            )
        if not nim._has_stepped:
            advice = "To train for longer, pass a Trainer with more epochs."
            warnings.warn(
                f"No step was left to run, so the NIM is as it was. {advice}", stacklevel=4
            )
    measure(nim, lessons)


def measure(nim: "NIM", lessons: Lessons) -> None:
    """Compare a NIM with the model on the rows that were held out."""
    held_out, shuffled = (
        part.to(nim.centre.device) for part in (lessons.held_out, lessons.shuffled_out)
    )
    if len(held_out.rows) > 1:
        nim.fidelity = r_squared(nim._predict(held_out.rows), held_out.labels)
    copied = nim._predict(shuffled.rows)
    nim.shuffled_fidelity = r_squared(copied, shuffled.labels)
    # On the same rows, the two variances share their sampling error.
    own, models = _variance(copied), _variance(shuffled.labels)
    nim._copied_share = own / models if own < models and not nim._is_linked else 1.0


def r_squared(predicted: Tensor, actual: Tensor) -> float:
    error, spread = float((predicted - actual).square().sum(1).mean()), _variance(actual)
    return 1 - error / spread if spread else float(error == 0)


def _variance(values: Tensor) -> float:
    return float((values - values[0]).var(0, correction=0).sum())
