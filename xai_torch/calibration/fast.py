"""`FastCalibratedExplainer`: one calibrator for each feature, so that a row costs one model call."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from xai_torch.calibration.result import CalibratedExplanation
from xai_torch.calibration.task import Task
from xai_torch.errors import listing, require_choice, require_count, require_number
from xai_torch.models.box import encode
from xai_torch.models.cache import Cached
from xai_torch.sampling.draws import onto, stream
from xai_torch.sampling.evaluator import Evaluator
from xai_torch.tables.layouts import Table

MAX_COPIES = 100
_LIMIT = (
    "Fast weights depend on a row only through the model's score. They rank features over many rows; "
    'to explain one row, use CalibratedExplainer ("local").'
)
_SAME_FOR_ALL = (
    "For plain regression the fast method gives every row the same weights. "
    'Pass threshold=, or use CalibratedExplainer ("local").'
)


class FastCalibratedExplainer:
    """Weighs a feature by how calibration changes when that feature is noise in the calibration rows.

    Args:
        perturbation_factor: How many noisy copies of the calibration rows to make.
        noise_type: `"uniform"`, within `severity` times a number's range, or `"gaussian"`, with `severity`
            times its standard deviation. Categories are permuted instead.

    The other arguments are those of `CalibratedExplainer`.
    """

    def __init__(
        self,
        model: Any,
        X_cal: Table,
        y_cal: Any,
        task: str | None = None,
        *,
        threshold: float | None = None,
        confidence: float = 0.9,
        perturbation_factor: int = 5,
        noise_type: str = "uniform",
        severity: float = 0.5,
        output: str | None = None,
        target: Any = None,
        scale: str = "raw",
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        require_count("perturbation_factor", perturbation_factor, 1, MAX_COPIES)
        require_choice("noise_type", noise_type, ("uniform", "gaussian"))
        require_number("severity", severity, "[0, inf)")
        self._task = Task(model, X_cal, y_cal, task, threshold, confidence, output, target, scale, random_state)
        self._copies, self._noise_type, self._severity = perturbation_factor, noise_type, severity
        self._progress = progress
        if self._task.is_plain_regression:
            warnings.warn(_SAME_FOR_ALL, stacklevel=2)
        self._calibrator = Cached(self._task.box, self._fit)
        self._constant_notes = _constant_notes(self._task)

    def explain(self, rows: Table) -> CalibratedExplanation:
        task, calibrator = self._task, self._calibrator.get()
        encoded = encode(task.box, rows)
        with Evaluator(task.box, "Calibrated weights", self._progress, len(encoded)) as evaluator:
            raw, decisions = evaluator.predictions(encoded)
            targets = task.readout.targets(decisions)
            lookups = (1 + encoded.shape[1]) * raw.shape[1] // 8
            triples = evaluator.map(lambda units: calibrator(raw[units], targets[units]), len(raw), lookups)
        notes = (_SAME_FOR_ALL if task.is_plain_regression else _LIMIT, *self._constant_notes)
        return task.result(encoded, raw, decisions, triples[:, 0], triples[:, 1:], None, "fast", notes)

    def _fit(self) -> nn.Module:
        task, (n, d) = self._task, self._task.rows.shape
        with Evaluator(task.box, "Calibrating each feature", self._progress, n * (1 + d * self._copies)) as evaluator:
            return task.calibrator(self._versions(evaluator), self._copies)

    def _versions(self, evaluator: Evaluator) -> Iterator[Tensor]:
        """`[copies, rows, outputs]` on the calibration rows as they are, then with each feature perturbed."""
        rows = self._task.rows
        yield evaluator.outputs(rows).expand(self._copies, -1, -1)
        for feature in range(rows.shape[1]):
            yield self._outputs_with_noise(evaluator, feature).reshape(self._copies, len(rows), -1)

    def _outputs_with_noise(self, evaluator: Evaluator, feature: int) -> Tensor:
        rows, values = self._task.rows, self._perturbed(feature)
        column = torch.arange(rows.shape[1], device=rows.device) == feature
        return evaluator.map(
            lambda units: evaluator.outputs(torch.where(column, values[units, None], rows[units % len(rows)])),
            len(values),
        )

    def _perturbed(self, position: int) -> Tensor:
        feature = self._task.box.schema.features[position]
        column = self._task.rows[:, position]
        present, values = column[~column.isnan()], column.repeat(self._copies)
        random = stream(self._task.seed, "noise", position)
        if feature.levels is not None or feature.seen_only or not len(present):
            return values[onto(random.permutation(len(values)), values)]
        if len(present) < len(column):
            # Noise cannot move a gap, so the gaps change rows, as a category's levels do.
            filled = torch.where(
                values.isnan(), present[onto(random.integers(len(present), size=len(values)), values)], values
            )
            values = filled.masked_fill(values.isnan()[onto(random.permutation(len(values)), values)], torch.nan)
        if self._noise_type == "gaussian":
            noise = onto(random.normal(size=len(values)), values) * present.std(correction=0)
        else:
            noise = onto(random.uniform(-1, 1, len(values)), values) * (present.max() - present.min())
        return values + ((self._severity * noise).round() if feature.whole else self._severity * noise)


def _constant_notes(task: Task) -> list[str]:
    is_constant = (task.rows == task.rows[:1]).all(0) | task.rows.isnan().all(0)
    names = [name for name, constant in zip(task.box.schema.names, is_constant.tolist(), strict=True) if constant]
    return [f"These never vary in the calibration rows, so they weigh 0 for any value: {listing(names)}."] * bool(names)
