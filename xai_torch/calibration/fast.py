"""`FastCalibratedExplainer`: one calibrator for each feature, so that a row costs one model call."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import pandas as pd
from pandas.api.types import is_list_like

from xai_torch.calibration import tuning
from xai_torch.calibration.changes import Changes
from xai_torch.calibration.fitted import Fitted, Kinds
from xai_torch.calibration.local import weighed_rows
from xai_torch.calibration.noise import NOISE_TYPES, Noise, looked_up
from xai_torch.calibration.result import CalibratedExplanation, shared_fields, weight_fields
from xai_torch.calibration.task import Task
from xai_torch.core.explainer import Explainer
from xai_torch.data.layouts import Encoded, Table
from xai_torch.errors import InputError, listing
from xai_torch.models.box import encode

_LIMIT = (
    "Fast weights depend on a row only through the model's score. They rank features over many rows; "
    'to explain one row, use CalibratedExplainer ("local").'
)


class FastCalibratedExplainer(Explainer):
    """Weighs a feature by how calibration changes when that feature is noise in the calibration rows.

    That needs a probability. A regressor without a `threshold` gets the `"local"` weights of `CalibratedExplainer`,
    on which the noise has no effect.

    Args:
        perturbation_factor: How many noisy copies of the calibration rows to make.
        noise_type: `"uniform"`, within `severity` times a number's range, or `"gaussian"`, with `severity`
            times its standard deviation. Categories are permuted instead, and so are numbers with a very frequent
            value or a heavy tail.

    The other arguments are those of `CalibratedExplainer`.
    """

    tuning: pd.DataFrame | None = None
    """From `tune`, a line for each setting that was tried, the chosen one first."""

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
        noise = Noise(perturbation_factor, noise_type, severity, random_state)
        self._task = job = Task(
            model, X_cal, y_cal, task, threshold, confidence, output, target, scale, random_state
        )
        super().__init__(job.game, job.tables, job.rows)
        self._progress, self._notes = progress, (_LIMIT, *_constant_notes(job))
        # Noise only widens a regressor's residuals, alike for every row, so its calibrators could tell no rows apart.
        self._changes = Changes(job, "local") if job.is_plain_regression else None
        self._fitted = (
            Fitted(job, Kinds()) if job.is_plain_regression else noise.fitted(job, progress)
        )
        for caution in self._fitted.cautions:
            warnings.warn(caution, stacklevel=3)

    @classmethod
    def tune(
        cls,
        model: Any,
        X_cal: Table,
        y_cal: Any,
        task: str | None = None,
        *,
        threshold: float | None = None,
        confidence: float = 0.9,
        perturbation_factor: int | Sequence[int] = (1, 3, 5, 10),
        noise_type: str | Sequence[str] = NOISE_TYPES,
        severity: float | Sequence[float] = (0.25, 0.5, 1.0),
        output: str | None = None,
        target: Any = None,
        scale: str = "raw",
        random_state: int = 0,
        progress: bool | None = None,
    ) -> Self:
        """The explainer whose noise, of those given, is most stable over seeds and agrees best with `"factual"`."""
        job = Task(
            model, X_cal, y_cal, task, threshold, confidence, output, target, scale, random_state
        )
        grid: Any = {
            "perturbation_factor": perturbation_factor,
            "noise_type": noise_type,
            "severity": severity,
        }
        copies, types, severities = (
            list(own) if is_list_like(own) else [own] for own in grid.values()
        )
        table = tuning.searched(job, copies, types, severities, progress)
        best: Any = table[list(grid)].to_dict("records")[0]
        shared: Any = {"target": target, "random_state": random_state, "progress": progress}
        explainer = cls(
            job.box,
            X_cal,
            y_cal,
            task,
            threshold=threshold,
            confidence=confidence,
            **best,
            **shared,
        )
        explainer.tuning = table
        return explainer

    def explain(self, rows: Table) -> CalibratedExplanation:
        """Calibrate each row's prediction, and weigh its features.

        Args:
            rows: The rows to explain, with the same columns as `X_cal`.

        Returns:
            A `CalibratedExplanation`, whose `method` is `"fast"`, or for plain regression `"local"`.
        """
        fitted, encoded = self._fitted, encode(self._task.box, rows)
        if self._changes is not None:
            return weighed_rows(fitted, self._changes, encoded, self._progress)
        raw, decisions, triples = looked_up(fitted, encoded, self._progress)
        return CalibratedExplanation(
            **shared_fields(self._task, encoded, raw, decisions, triples[:, 0]),
            **weight_fields(triples[:, 0], triples[:, 1:]),
            notes=(*self._notes, *fitted.notes),
            uncalibrated_weights=None,
            method="fast",
        )

    def agreement(self, rows: Table) -> dict[str, float]:
        """Spearman's correlation with `"factual"` weights: `per_row` on average, and `overall` of their mean sizes."""
        if not len(encoded := encode(self._task.box, rows)):
            raise InputError("`agreement` needs at least one row.")
        weights = self.explain(Encoded(encoded)).feature_weights.cpu().numpy()
        return tuning.agreement(
            weights, tuning.weights_by("factual", self._task, encoded, self._progress)
        )


def _constant_notes(task: Task) -> list[str]:
    is_constant = (task.rows == task.rows[:1]).all(0) | task.rows.isnan().all(0)
    names = [
        name
        for name, constant in zip(task.box.schema.names, is_constant.tolist(), strict=True)
        if constant
    ]
    return [
        f"These never vary in the calibration rows, so they weigh 0 for any value: {listing(names)}."
    ] * bool(names)
