"""The recipe that trains a NIM to copy a model."""

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from xai_torch.anova.nim import NIM
from xai_torch.anova.response import Response
from xai_torch.models.box import BlackBox
from xai_torch.models.training import train
from xai_torch.sampling.draws import onto, sample_rows, stream
from xai_torch.sampling.evaluator import Evaluator
from xai_torch.sampling.marginals import Marginals

MIN_ROWS_FOR_FIDELITY = 10
_HELD_OUT_ROWS = 5000
_POOL_ROWS = 100_000
_POOL_CELLS = 2**24


def distil(
    nim: NIM,
    box: BlackBox,
    response: Response,
    rows: Tensor,
    held_out: Tensor | None,
    steps: int,
    batch_size: int,
    trainer: pl.Trainer | None,
    seed: int,
    progress: bool | None,
) -> None:
    """Train on real rows and on rows with shuffled columns, all labelled by the model, and measure fidelity."""
    random = stream(seed, "distillation")
    held = min(len(rows) // 5, _HELD_OUT_ROWS) if held_out is None and len(rows) >= MIN_ROWS_FOR_FIDELITY else 0
    most = min(_POOL_ROWS, _POOL_CELLS // rows.shape[1], max(steps * batch_size, 2000))
    order = onto(random.permutation(len(rows))[: held + most], rows)
    real = rows[order[held:]]
    held_out = rows[order[:held]] if held_out is None else sample_rows(held_out, _HELD_OUT_ROWS, random)
    marginals = Marginals(box.schema, rows)
    # Shuffled rows stop a feature from taking credit for one that it merely resembles.
    pool = torch.cat([real, marginals.draw(most, random)])
    shuffled_out = marginals.draw(min(_HELD_OUT_ROWS, most), random)
    with Evaluator(box, "Labelling rows", progress, len(pool) + len(held_out) + len(shuffled_out)) as evaluator:
        labels, held_labels, shuffled_labels = (response(evaluator.outputs(r)) for r in (pool, held_out, shuffled_out))

    shuffled = round(batch_size * min(max(1 - len(real) / 8000, 0.25), 0.75))
    ranges = np.repeat([[0, len(real)], [len(real), len(pool)]], [batch_size - shuffled, shuffled], axis=1)

    def batch() -> tuple[Tensor, Tensor]:
        chosen = onto(random.integers(*ranges), pool)
        return pool[chosen], labels[chosen]

    nim.to(rows.device)
    nim._response = response
    nim.grid.fit(rows)
    nim._scale_to(labels)
    if nim.terms and nim.spread > 0:
        train(nim, batch, steps, "Training the glass-box copy", progress, trainer)
    if len(held_out) > 1:
        nim._held_out = nim._predict(held_out), held_labels
        nim.fidelity = r_squared(*nim._held_out)
    nim.shuffled_fidelity = r_squared(nim._predict(shuffled_out), shuffled_labels)


def r_squared(predicted: Tensor, actual: Tensor) -> float:
    error = float((predicted - actual).square().sum())
    spread = float((actual - actual[0]).var(0, correction=0).sum()) * len(actual)
    return 1 - error / spread if spread else float(error == 0)
