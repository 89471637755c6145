"""The calibrators as public modules. They take scores, not models."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from pandas.api.types import is_list_like
from torch import Tensor, nn

from xai_torch.calibration import validation
from xai_torch.calibration.conformal import Context, Residuals, ThresholdCalibrator, halves
from xai_torch.calibration.validation import Groups
from xai_torch.calibration.venn_abers import ClassCalibrator
from xai_torch.devices import converted_table, to_device
from xai_torch.errors import InputError, require_count, require_number
from xai_torch.models.outputs import Outputs, class_array

_CACHED_THRESHOLDS = 64
_ROUNDING = 8 * float(np.finfo(np.float64).eps)


class Estimate(NamedTuple):
    """Calibrated values between the ends of their intervals."""

    low: Tensor
    point: Tensor
    high: Tensor


class _TableModule(nn.Module):
    """Its buffers are lookup tables. They keep their dtype in a cast, and take a state's size."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_resize_tables)  # type: ignore[no-untyped-call]

    # torch has no public way to exempt a buffer from `.half()` on a model around it.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(partial(converted_table, fn), recurse)  # type: ignore[no-untyped-call]
        return self


def _resize_tables(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    # First, since it may refuse the state.
    if f"{prefix}_extra_state" in state:
        module.set_extra_state(state[f"{prefix}_extra_state"])
    for name, table in module.named_buffers():
        if prefix + name in state:
            table.data = table.new_empty(state[prefix + name].shape)


class VennAbers(_TableModule):
    """Turns a classifier's scores into probability intervals (Vovk et al., arXiv 1511.00213).

    Of more than two classes the top one is calibrated, and the others share the rest in the
    model's proportions.

    Args:
        scores: `[n]` for the second of two classes, or `[n, classes]` probabilities or logits.
        labels: `[n]` the true classes.
        classes: Their names, by default 0, 1 and so on.
        logits: Whether several columns are logits. By default they are, unless all lie in [0, 1].

    Example:
        >>> calibrator = xt.VennAbers(model.predict_proba(X), y)
        >>> low, point, high = calibrator(model.predict_proba(X[:3]))
        >>> point.shape
        torch.Size([3, 2])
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
        raw = _score_columns(validation.finite("scores", scores).detach())
        width = raw.shape[1]
        are_logits = width > 1 and bool(((raw < 0) | (raw > 1)).any() if logits is None else logits)
        names = class_array(classes, max(width, 2))
        outputs = Outputs("logit" if are_logits else "probability", width, names, epsilon=0.0)
        y = to_device(validation.encoded_labels(labels, len(raw), outputs, 0, "`labels`"), raw)
        validation.require_both_outcomes("`labels`", y, None)
        _warn(validation.probability_cautions(y, names.tolist()))
        self.calibrator = ClassCalibrator([raw[None]], y, outputs)
        self._epsilon = _epsilon(scores)
        self._are_shares = width > 1 and logits is None and not are_logits

    def forward(self, scores: Any) -> Estimate:
        """Calibrate new rows.

        Args:
            scores: Of the same kind as those of the calibration rows.

        Returns:
            `(low, point, high)` in float64, each in the shape of `scores`.
        """
        given = validation.finite("scores", scores).to(self.calibrator.tables.low_edges.device)
        raw, width = _score_columns(given), self.calibrator.outputs.width
        if raw.shape[1] != width:
            raise InputError(
                f"`scores` has {raw.shape[1]} columns, but those of the calibration rows had "
                f"{width}."
            )
        if self._are_shares and ((raw < 0) | (raw > 1)).any():
            raise InputError(
                "`scores` leaves [0, 1], but the calibration rows had probabilities. "
                "Are these logits?"
            )
        # The float32 0.7 is not the float64 one.
        epsilons = {self._epsilon, _epsilon(scores)}
        tie = max(epsilons) / 2 if len(epsilons) > 1 else 0.0
        triples = self.calibrator.every_class(raw, tie)[..., -width:]
        return Estimate(*(triples[:, part].reshape(given.shape) for part in range(3)))

    def get_extra_state(self) -> dict[str, Any]:
        outputs = self.calibrator.outputs
        scores = f"{outputs.kind} columns: {outputs.width}"
        return {"scores": scores, "epsilon": self._epsilon, "top_label": True}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        scores = self.get_extra_state()["scores"]
        if state["scores"] != scores:
            raise InputError(
                f"This state is for other scores ({state['scores']}) than the module ({scores})."
            )
        if not (self.calibrator.is_binary or state.get("top_label")):
            warnings.warn(
                "This state calibrates each class on its own few rows, which pulls good "
                "probabilities down. Build the VennAbers again from its calibration scores and "
                "labels.",
                stacklevel=2,
            )
        self._epsilon = state["epsilon"]


class ConformalPredictiveSystem(_TableModule):
    """Turns a regressor's predictions into medians with intervals (Vovk et al., arXiv 1911.00941).

    Args:
        residuals: `[n]` labels minus predictions, on rows that the model was not trained on.
        difficulty: `[n]` positive numbers, larger where errors are. New rows then need theirs.
        groups: `[n]` labels of Mondrian groups, each calibrated alone. New rows then need theirs.
        predictions: `[n]` those that the residuals belong to. Only `probability` needs them.
        random_state: The seed by which `probability` halves the rows.

    Example:
        >>> system = xt.ConformalPredictiveSystem(np.linspace(-1, 1, 99))
        >>> low, median, high = system([10.0], confidence=0.9)
        >>> round(float(high), 2)
        10.92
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
        errors = validation.column("residuals", residuals).detach()
        if not len(errors):
            raise InputError(
                "`residuals` is empty. Calibration needs rows that the model was not trained on."
            )
        # A label is made again from its residual, which is no finer than it came.
        self._slack = max(_ROUNDING, 4 * _epsilon(residuals))
        self._groups = None if groups is None else Groups(groups, len(errors))
        self._is_normalised = difficulty is not None
        self._seed = random_state
        self._by_threshold: dict[tuple[float, torch.device], ThresholdCalibrator] = {}
        context = self._context(errors, difficulty, groups)
        if predictions is not None:
            predictions = validation.column("predictions", predictions, len(errors)).to(errors)
        buffers = {"errors": errors, "predictions": predictions, **context._asdict()}
        for name, tensor in buffers.items():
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
        """Calibrate new rows.

        Args:
            predictions: `[n]` the model's.
            confidence: The share of true values that the intervals hold.
            difficulty, groups: `[n]` of these rows, if the calibration rows had them.

        Returns:
            `(low, median, high)`, each `[n]` in float64.
        """
        require_number("confidence", confidence, "(0, 1)")
        points, context = self._new_rows(predictions, difficulty, groups)
        sizes = self.residuals.starts.diff().tolist()
        _warn(validation.interval_cautions(sizes, self._groups, confidence))
        offsets = self.residuals.offsets(confidence)[context.group]
        return Estimate(*(points + context.difficulty * offsets[:, part] for part in range(3)))

    def cdf(
        self, predictions: Any, threshold: Any, *, difficulty: Any = None, groups: Any = None
    ) -> Tensor:
        """Read the system's own distribution function.

        Args:
            predictions, difficulty, groups: As for a call of the module.
            threshold: One number, or one for each row.

        Returns:
            `[n]` `P(y <= threshold)`.
        """
        points, context = self._new_rows(predictions, difficulty, groups)
        each = threshold if is_list_like(threshold) else [_plain(threshold)] * len(points)
        limits = validation.column("threshold", each, len(points)).to(points)
        bounds = limits - points + _ROUNDING * (points.abs() + limits.abs())
        shares: Tensor = self.residuals(bounds / context.difficulty, context.group)
        return shares

    def probability(
        self, predictions: Any, threshold: float, *, difficulty: Any = None, groups: Any = None
    ) -> Estimate:
        """Read that function from half of the rows, and calibrate it by Venn-Abers on the rest.

        Args:
            predictions, difficulty, groups: As for a call of the module.
            threshold: One number. The tables of the last 64 are kept.

        Returns:
            `(low, point, high)` of `P(y <= threshold)`, each `[n]`.
        """
        require_number("threshold", _plain(threshold), "(-inf, inf)")
        points, context = self._new_rows(predictions, difficulty, groups)
        key = float(threshold), points.device
        if key not in self._by_threshold:
            self._by_threshold[key] = self._thresholded(float(threshold))
            if len(self._by_threshold) > _CACHED_THRESHOLDS:
                del self._by_threshold[next(iter(self._by_threshold))]
        triples = self._by_threshold[key](points[:, None], torch.zeros_like(context.group), context)
        return Estimate(*(triples[:, 0, part] for part in range(3)))

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "groups": None if self._groups is None else self._groups.names,
            "normalised": self._is_normalised,
            "seed": self._seed,
            "slack": self._slack,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        names = state["groups"]
        self._groups = None if names is None else Groups(names, len(names))
        self._is_normalised = state["normalised"]
        self._seed = state["seed"]
        self._slack = state["slack"]
        self._by_threshold.clear()

    @property
    def _count(self) -> int:
        return 1 if self._groups is None else len(self._groups.names)

    def _thresholded(self, threshold: float) -> ThresholdCalibrator:
        if self.predictions is None:
            raise InputError(
                "`probability` needs the calibration rows' own predictions. Pass predictions= at "
                "the start."
            )
        y = self.predictions + self.errors
        slack = self._slack * (self.predictions.abs() + abs(threshold))
        y = y.masked_fill((y - threshold).abs() <= slack, threshold)
        validation.require_both_outcomes("the labels", y, threshold)
        _warn(validation.probability_cautions(y))
        first = halves(self.group, self._seed)
        context = Context(self.difficulty, self.group)
        versions = [self.predictions[None]]
        return ThresholdCalibrator(versions, y, threshold, first, context, self._count, _ROUNDING)

    def _new_rows(self, predictions: Any, difficulty: Any, groups: Any) -> tuple[Tensor, Context]:
        points = validation.column("predictions", predictions).to(self.errors.device)
        return points, self._context(points, difficulty, groups)

    def _context(self, like: Tensor, difficulty: Any, groups: Any) -> Context:
        both = "must be given for both the calibration rows and new rows, or for neither"
        if (difficulty is not None) != self._is_normalised:
            raise InputError(f"`difficulty` {both}.")
        if (groups is None) != (self._groups is None):
            raise InputError(f"`groups` {both}.")
        scales, group = Context.plain(like)
        if difficulty is not None:
            scales = validation.positive("difficulty", difficulty, len(like)).to(like)
        if self._groups is not None:
            group = to_device(self._groups.indices(groups, len(like)), like)
        return Context(scales, group)


def _epsilon(values: Any) -> float:
    """That of the floats in which they were given."""
    if isinstance(values, Tensor):
        return torch.finfo(values.dtype if values.is_floating_point() else torch.float64).eps
    dtype = np.asarray(values).dtype
    is_narrow = dtype.kind == "f" and dtype.itemsize < 8
    return float(np.finfo(dtype if is_narrow else np.float64).eps)


def _plain(threshold: Any) -> Any:
    return threshold.item() if isinstance(threshold, Tensor) and threshold.ndim == 0 else threshold


def _score_columns(scores: Tensor) -> Tensor:
    if scores.ndim > 2 or 0 in scores.shape[1:]:
        raise InputError(f"`scores` must be [rows] or [rows, classes], not {list(scores.shape)}.")
    return scores[:, None] if scores.ndim == 1 else scores


def _warn(cautions: list[str]) -> None:
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)
