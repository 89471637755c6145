"""The calibrators as public modules. They take scores, not models."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xai_torch.calibration import checks
from xai_torch.calibration.calibrators import ClassCalibrator, ThresholdCalibrator
from xai_torch.calibration.conformal import Context, Residuals, halves
from xai_torch.calibration.labels import Groups, encoded_labels
from xai_torch.calibration.table_module import TableModule
from xai_torch.distributions.draws import to_device
from xai_torch.errors import InputError, require_count, require_number
from xai_torch.models.outputs import Outputs, class_array

_CACHED_THRESHOLDS = 64
_ROUNDING = 8 * float(np.finfo(np.float64).eps)


class Estimate(NamedTuple):
    """Calibrated values between the ends of their intervals."""

    low: Tensor
    point: Tensor
    high: Tensor


class VennAbers(TableModule):
    """Turns a classifier's scores into probabilities with intervals: `low, point, high = module(scores)`.

    Of more than two classes the top one is calibrated, and the others share the rest in the model's proportions.

    Args:
        scores: `[n]` for the second of two classes, or `[n, classes]` probabilities or logits.
        labels: `[n]` among `classes`, which are 0, 1 and so on by default.
        logits: Whether several columns are logits. By default they are, unless all lie in [0, 1].
    """

    def __init__(
        self,
        scores: Any,
        labels: Any,
        *,
        classes: Sequence[Any] | None = None,
        logits: bool | None = None,
    ) -> None:
        super().__init__()
        raw = _score_columns(checks.finite("scores", scores).detach())
        width = raw.shape[1]
        are_logits = width > 1 and bool(((raw < 0) | (raw > 1)).any() if logits is None else logits)
        names = class_array(classes, max(width, 2))
        outputs = Outputs("logit" if are_logits else "probability", width, names, epsilon=0.0)
        y = to_device(encoded_labels(labels, len(raw), outputs, 0, "`labels`"), raw)
        checks.require_both_outcomes("`labels`", y, None)
        _warn(checks.on_probabilities(y, names.tolist()))
        self.calibrator = ClassCalibrator([raw[None]], y, outputs)
        self._epsilon, self._are_shares = (
            _epsilon(scores),
            width > 1 and logits is None and not are_logits,
        )

    def forward(self, scores: Any) -> Estimate:
        """Each part has the shape of `scores`."""
        given = checks.finite("scores", scores).to(self.calibrator.tables.low_edges.device)
        raw, width = _score_columns(given), self.calibrator.outputs.width
        if raw.shape[1] != width:
            raise InputError(
                f"`scores` has {raw.shape[1]} columns, but those of the calibration rows had {width}."
            )
        if self._are_shares and ((raw < 0) | (raw > 1)).any():
            raise InputError(
                "`scores` leaves [0, 1], but the calibration rows had probabilities. Are these logits?"
            )
        # The float32 0.7 is not the float64 one.
        tie = max(self._epsilon, _epsilon(scores)) / 2 * (self._epsilon != _epsilon(scores))
        triples = self.calibrator.every_class(raw, tie)[..., -width:]
        return Estimate(*(triples[:, part].reshape(given.shape) for part in range(3)))

    def get_extra_state(self) -> dict[str, Any]:
        outputs = self.calibrator.outputs
        return {
            "scores": f"{outputs.kind} columns: {outputs.width}",
            "epsilon": self._epsilon,
            "top_label": True,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state["scores"] != (own := self.get_extra_state()["scores"]):
            raise InputError(
                f"This state is for other scores ({state['scores']}) than the module ({own})."
            )
        if not (self.calibrator.is_binary or state.get("top_label")):
            warnings.warn(
                "This state calibrates each class on its own few rows, which pulls good probabilities down. "
                "Build the VennAbers again from its calibration scores and labels.",
                stacklevel=2,
            )
        self._epsilon = state["epsilon"]


class ConformalPredictiveSystem(TableModule):
    """Turns a regressor's predictions into medians with intervals: `low, point, high = module(predictions)`.

    Args:
        residuals: `[n]` labels minus predictions, on rows that the model was not trained on.
        difficulty: `[n]` positive numbers, larger where errors are. New rows then need theirs.
        groups: `[n]` labels of Mondrian groups, each of which is calibrated alone. New rows then need theirs.
        predictions: `[n]` those that the residuals belong to. Only `probability` needs them.
    """

    errors: Tensor
    group: Tensor
    difficulty: Tensor
    predictions: Tensor | None

    def __init__(
        self,
        residuals: Any,
        *,
        difficulty: Any = None,
        groups: Any = None,
        predictions: Any = None,
        random_state: int = 0,
    ) -> None:
        super().__init__()
        require_count("random_state", random_state, 0)
        errors = checks.column("residuals", residuals).detach()
        if not len(errors):
            raise InputError(
                "`residuals` is empty. Calibration needs rows that the model was not trained on."
            )
        # A label is made again from its residual, which is no finer than it came.
        self._slack = max(_ROUNDING, 4 * _epsilon(residuals))
        self._groups = None if groups is None else Groups(groups, len(errors))
        self._is_normalised, self._seed = difficulty is not None, random_state
        self._by_threshold: dict[tuple[float, torch.device], ThresholdCalibrator] = {}
        context = self._context(errors, difficulty, groups)
        own = (
            None
            if predictions is None
            else checks.column("predictions", predictions, len(errors)).to(errors)
        )
        for name, tensor in {"errors": errors, "predictions": own, **context._asdict()}.items():
            self.register_buffer(name, None if tensor is None else tensor.detach().clone())
        self.residuals = Residuals(errors[None], Context(self.difficulty, self.group), self._count)

    def forward(
        self,
        predictions: Any,
        confidence: float = 0.9,
        *,
        difficulty: Any = None,
        groups: Any = None,
    ) -> Estimate:
        require_number("confidence", confidence, "(0, 1)")
        own, context = self._asked(predictions, difficulty, groups)
        names = None if self._groups is None else self._groups.names
        _warn(checks.on_intervals(self.residuals.starts.diff().tolist(), names, confidence))
        offsets = self.residuals.offsets(confidence)[context.group]
        return Estimate(*(own + context.difficulty * offsets[:, part] for part in range(3)))

    def cdf(
        self, predictions: Any, threshold: Any, *, difficulty: Any = None, groups: Any = None
    ) -> Tensor:
        """`[n]` the system's own `P(y <= threshold)`, for one threshold or one a row."""
        own, context = self._asked(predictions, difficulty, groups)
        each = [_plain(threshold)] * len(own) if np.ndim(threshold) == 0 else threshold
        limits = checks.column("threshold", each, len(own)).to(own)
        bounds = limits - own + _ROUNDING * (own.abs() + limits.abs())
        shares: Tensor = self.residuals(bounds / context.difficulty, context.group)
        return shares

    def probability(
        self, predictions: Any, threshold: float, *, difficulty: Any = None, groups: Any = None
    ) -> Estimate:
        """`P(y <= threshold)` from half of the rows, calibrated by Venn-Abers on the rest. Its tables are cached."""
        require_number("threshold", threshold := _plain(threshold), "(-inf, inf)")
        own, context = self._asked(predictions, difficulty, groups)
        if (key := (float(threshold), own.device)) not in self._by_threshold:
            self._by_threshold[key] = self._thresholded(float(threshold))
            if len(self._by_threshold) > _CACHED_THRESHOLDS:
                del self._by_threshold[next(iter(self._by_threshold))]
        triples = self._by_threshold[key](own[:, None], torch.zeros_like(context.group), context)
        return Estimate(*(triples[:, 0, part] for part in range(3)))

    def get_extra_state(self) -> dict[str, Any]:
        names = None if self._groups is None else self._groups.names
        return {
            "groups": names,
            "normalised": self._is_normalised,
            "seed": self._seed,
            "slack": self._slack,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._groups = (
            None if state["groups"] is None else Groups(state["groups"], len(state["groups"]))
        )
        self._is_normalised, self._seed, self._slack = (
            state["normalised"],
            state["seed"],
            state["slack"],
        )
        self._by_threshold.clear()

    @property
    def _count(self) -> int:
        return 1 if self._groups is None else len(self._groups.names)

    def _thresholded(self, threshold: float) -> ThresholdCalibrator:
        if self.predictions is None:
            raise InputError(
                "`probability` needs the calibration rows' own predictions. Pass predictions= at the start."
            )
        y = self.predictions + self.errors
        y = y.masked_fill(
            (y - threshold).abs() <= self._slack * (self.predictions.abs() + abs(threshold)),
            threshold,
        )
        checks.require_both_outcomes("the labels", y, threshold)
        _warn(checks.on_probabilities(y))
        first = halves(self.group, self._seed)
        context = Context(self.difficulty, self.group)
        return ThresholdCalibrator(
            [self.predictions[None]], y, threshold, first, context, self._count, _ROUNDING
        )

    def _asked(self, predictions: Any, difficulty: Any, groups: Any) -> tuple[Tensor, Context]:
        own = checks.column("predictions", predictions).to(self.errors.device)
        return own, self._context(own, difficulty, groups)

    def _context(self, like: Tensor, difficulty: Any, groups: Any) -> Context:
        needs = {
            "difficulty": (difficulty, self._is_normalised),
            "groups": (groups, self._groups is not None),
        }
        for name, (given, is_needed) in needs.items():
            if (given is not None) != is_needed:
                raise InputError(
                    f"`{name}` must be given for both the calibration rows and new rows, or for neither."
                )
        plain = Context.plain(like)
        return Context(
            plain.difficulty
            if difficulty is None
            else checks.positive("difficulty", difficulty, len(like)).to(like),
            plain.group
            if self._groups is None
            else to_device(self._groups.numbers(groups, len(like)), like),
        )


def _epsilon(values: Any) -> float:
    """That of the floats in which they were given."""
    dtype = (
        values.dtype
        if isinstance(values, Tensor)
        else getattr(torch, np.asarray(values).dtype.name, None)
    )
    return torch.finfo(
        dtype if isinstance(dtype, torch.dtype) and dtype.is_floating_point else torch.float64
    ).eps


def _plain(threshold: Any) -> Any:
    return threshold.item() if isinstance(threshold, Tensor) and threshold.ndim == 0 else threshold


def _score_columns(scores: Tensor) -> Tensor:
    if scores.ndim > 2:
        raise InputError(f"`scores` must be [rows] or [rows, classes], not {list(scores.shape)}.")
    return scores[:, None] if scores.ndim == 1 else scores


def _warn(cautions: list[str]) -> None:
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)
