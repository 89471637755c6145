"""scikit-learn's calibrated classifiers, soft votes and transformed targets."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn import preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import VotingClassifier, VotingRegressor
from sklearn.pipeline import Pipeline
from torch import Tensor

from xai_torch.models.blends import averaged, followed_by
from xai_torch.models.box import Core
from xai_torch.models.curves import Curve, Step, step
from xai_torch.models.dense import Dense
from xai_torch.models.host import parts_of
from xai_torch.models.lowering.heads import NoTensorForm

Array = NDArray[Any]
_WRAPPERS = (CalibratedClassifierCV, TransformedTargetRegressor, VotingClassifier, VotingRegressor)
# Temperature scaling adds it to a probability before it takes the logarithm.
_LEAST_PROBABILITY = 1e-12
# A float32 probability near 1 keeps few digits of its logit.
_STEEPNESS_OF_LOGITS = 1e3
# A target's inverse is looked for among these, each followed by any affine map.
_INVERSES: list[list[Step]] = [
    [],
    [step("exp")],
    *([step("affine", np.log(base), 0), step("exp")] for base in (2, 10)),
    *([step("power", power)] for power in (2, 3, -1)),
    [step("sinh")],
    [step("sigmoid")],
]
_TRIED_POINTS, _ROUNDING = 64, 1e-10


class Scores(NamedTuple):
    """A converted model, and its kind of output. Two classes' probabilities are the second's.

    Attributes:
        steepness: How much a calibration may magnify the rounding of its members.
    """

    core: Core
    kind: str
    steepness: float = 1.0


def is_wrapper(estimator: Any) -> bool:
    # A subclass may predict in another way.
    return type(estimator) in _WRAPPERS and getattr(estimator, "voting", "soft") == "soft"


def combined(wrapper: Any, members: Sequence[Scores], rows: Tensor) -> Scores:
    """The wrapper, from its members in the order of `members_of`. `rows` are from the data."""
    steepness = max(member.steepness for member in members)
    if isinstance(wrapper, TransformedTargetRegressor):
        core = members[0].core
        steps = _inverse(wrapper.transformer_, core(rows).numpy())
        return Scores(followed_by(core, *steps), "value", steepness)
    if isinstance(wrapper, CalibratedClassifierCV):
        pairs = zip(wrapper.calibrated_classifiers_, members, strict=True)
        cores = [_calibrated(fitted, member, rows) for fitted, member in pairs]
        steepness *= max(map(_steepness, wrapper.calibrated_classifiers_))
        return Scores(averaged(cores, [1.0] * len(cores)), "probability", steepness)
    weights = wrapper.weights if wrapper.weights is not None else [1.0] * len(wrapper.estimators)
    kept = zip(wrapper.estimators, weights, strict=True)
    weights = [float(weight) for (_, member), weight in kept if not isinstance(member, str)]
    if isinstance(wrapper, VotingRegressor):
        return Scores(averaged([member.core for member in members], weights), "value", steepness)
    cores = [_probabilities(member, rows) for member in members]
    return Scores(averaged(cores, weights), "probability", steepness)


def _probabilities(scores: Scores, rows: Tensor) -> Core:
    width, steps = scores.core(rows[:1]).shape[1], []
    if scores.kind == "logit":
        steps.append(step("sigmoid" if width == 1 else "softmax"))
    if width == 2:
        steps.append(step("last"))
    return followed_by(scores.core, *steps)


def _margins(estimator: Any, scores: Scores) -> Core:
    """What `decision_function` gives: the sums before any link."""
    core = scores.core
    if isinstance(core, Dense):
        core.link = "identity"
    # This loss predicts half the log-odds.
    is_halved = getattr(parts_of(estimator)[1], "loss", None) == "exponential"
    return followed_by(core, step("affine", 0.5, 0)) if is_halved else core


def _calibrated(fitted: Any, scores: Scores, rows: Tensor) -> Core:
    """One member of a `CalibratedClassifierCV`, with its calibrators."""
    estimator, calibrators, count = fitted.estimator, fitted.calibrators, len(fitted.classes)
    if len(estimator.classes_) != count:
        raise NoTensorForm("one of its folds lacks a class")
    has_margins = hasattr(estimator, "decision_function")
    core = _margins(estimator, scores) if has_margins else _probabilities(scores, rows)
    if fitted.method == "temperature":
        return followed_by(core, *_tempered(float(calibrators[0].beta_), count, has_margins))
    if fitted.method == "sigmoid":
        line = [-one.a_ for one in calibrators], [-one.b_ for one in calibrators]
        steps = [step("affine", *line), step("sigmoid")]
    else:
        steps = [_through([(one.X_thresholds_, one.y_thresholds_) for one in calibrators])]
    if count > 2:
        steps.append(step("shares"))
    return followed_by(core, *steps)


def _tempered(beta: float, classes: int, has_margins: bool) -> list[Step]:
    if classes == 2 and has_margins:
        return [step("affine", 2 * beta, 0), step("sigmoid")]
    if classes == 2:
        return [step("logit", _LEAST_PROBABILITY), step("affine", beta, 0), step("sigmoid")]
    logits = [] if has_margins else [step("affine", 1, _LEAST_PROBABILITY), step("log")]
    return [*logits, step("affine", beta, 0), step("softmax")]


def _through(knots: Sequence[tuple[Array, Array]]) -> Step:
    """Interpolation through each output's own points. The last one fills the shorter lists."""
    size = max(2, *(len(xs) for xs, _ in knots))
    padded = [np.pad(np.array(pair), ((0, 0), (0, size - len(pair[0]))), "edge") for pair in knots]
    return step("interpolate", *np.stack(padded, -1))


def _steepness(fitted: Any) -> float:
    if fitted.method != "isotonic":
        return _STEEPNESS_OF_LOGITS if fitted.method == "temperature" else 1.0
    slopes = [np.diff(one.y_thresholds_) / np.diff(one.X_thresholds_) for one in fitted.calibrators]
    return float(np.concatenate(slopes).max(initial=1.0))


def _inverse(transformer: Any, predictions: Array) -> list[Step]:
    """The steps of `inverse_transform`, around these `[rows, outputs]` of the regressor."""
    if isinstance(transformer, Pipeline):
        steps: list[Step] = []
        for _, part in reversed(transformer.steps):
            if not (part is None or isinstance(part, str)):
                steps += _inverse(part, Curve(steps)(torch.from_numpy(predictions)).numpy())
        return steps
    if isinstance(transformer, preprocessing.QuantileTransformer):
        steps = [_through([(transformer.references_, ys) for ys in transformer.quantiles_.T])]
        is_normal = transformer.output_distribution == "normal"
        return [step("normal_cdf"), *steps] if is_normal else steps
    if isinstance(transformer, preprocessing.PowerTransformer):
        steps = _inverse(transformer._scaler, predictions) if transformer.standardize else []
        return [*steps, step(transformer.method.replace("-", "_"), *transformer.lambdas_)]
    return _recognised(transformer.inverse_transform, predictions)


def _recognised(function: Callable[[Array], Any], predictions: Array) -> list[Step]:
    """Steps that do what a function does, also well beyond the predictions."""
    low, high = predictions.min(0), predictions.max(0)
    span = np.where(high > low, high - low, 1.0)
    x = np.linspace(low - 2 * span, high + 2 * span, _TRIED_POINTS)
    y = np.asarray(function(x.copy()), np.float64).reshape(x.shape)
    for steps in _INVERSES:
        curved = Curve(steps)(torch.from_numpy(x)).numpy()
        scale = (y[-1] - y[0]) / (curved[-1] - curved[0])
        # Rounding does the least harm where the numbers are smallest.
        shift = np.take_along_axis(y - scale * curved, np.abs(curved).argmin(0)[None], 0)[0]
        allowed = _ROUNDING * (np.abs(y) + np.abs(scale * curved))
        if (np.abs(scale * curved + shift - y) <= allowed).all():
            return [*steps, step("affine", scale, shift)]
    raise NoTensorForm("the inverse of its target's transformation has no tensor form")
