"""What a model's output columns mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pandas.api.types import is_hashable
from torch import Tensor

from xai_torch.errors import (
    InputError,
    listing,
    require_choice,
    require_count,
    require_list,
    require_number,
)
from xai_torch.models.roles import ROLES, Template, class_name

# Each multi-label kind, and the kind of one of its labels.
_LABEL_KINDS = {"multilabel": "probability", "multilabel_logit": "logit"}
KINDS = ("value", "logit", "probability", *_LABEL_KINDS)
# The rounding that a logit is allowed at a cutoff: of a long sum in float64, and of float32.
_LEAST_ROUNDING, _MOST_ROUNDING = 1e-13, float(np.finfo(np.float32).eps)
_SLACK = 1e-4


@dataclass(frozen=True, eq=False)
class Outputs:
    """`width` columns of one `kind`. A single one belongs to the second of two classes."""

    kind: str
    width: int
    classes: NDArray[Any] | None = None
    guessed: bool = False
    # One logit picks the second class above this. Libraries disagree on exactly 0.
    border: float = 0.0
    # The label's name, where the classes say nothing without it.
    subject: str = ""
    # The relative rounding error of the model's own arithmetic.
    epsilon: float = float(np.finfo(np.float64).eps)
    # Nothing says whether several columns are classes, labels or targets. `kind` is a guess.
    is_unsettled: bool = False
    # For one label of a multi-label model: its column, and the number of the model's columns.
    label: tuple[int, int] | None = None
    # And how all of them are read, unless this comes from a file.
    all_labels: "Outputs | None" = None
    # Of two classes, `cutoff_class` is picked from this probability on. It replaces `border`.
    cutoff: float | None = None
    cutoff_class: int = 1
    # Whether the user set it. Otherwise it is the model's own, which a refit may move.
    is_cutoff_given: bool = False
    # For a converted model, the `epsilon` of the original.
    original_epsilon: float = 0.0
    # The "logits" are margins, such as an SVM's, and the model states no probability. Its own
    # threshold is kept in `cutoff` as the sigmoid of the margin.
    is_margin: bool = False
    # The model gives labels alone. Its "probabilities" are 1 for the predicted class, and else 0.
    is_indicator: bool = False
    # The model answers for each of so many steps or tokens, and these outputs are those of `step`.
    # Where that is None, they are a regressor's, one for each step.
    steps: int = 0
    step: int | None = None
    # The classes have the model's own names, and an integer stands for the class at that position.
    takes_positions: bool = False
    # One of `ROLES`, for a model that is no plain classifier or regressor.
    role: str = ""

    @property
    def is_multilabel(self) -> bool:
        return self.kind in _LABEL_KINDS

    @property
    def is_probability(self) -> bool:
        """Whether the raw outputs are probabilities."""
        return self.kind in ("probability", "multilabel")

    @property
    def lacks_probabilities(self) -> bool:
        """Whether only calibration can make a probability of a classifier's outputs."""
        return self.is_margin or self.is_indicator

    @property
    def model_width(self) -> int:
        width = self.width if self.label is None else self.label[1]
        return width if self.step is None else width * self.steps

    @property
    def depends_on_target(self) -> bool:
        """Whether another target is another label or step, which has `Outputs` of its own."""
        return self.is_multilabel or self.label is not None or self.step is not None

    @property
    def at_step(self) -> str:
        """Words to follow the name of an output."""
        return "" if self.step is None else f" at step {self.step}"

    @property
    def class_slot(self) -> str:
        """A template that names a class."""
        subject = self.subject.replace("{", "{{").replace("}", "}}")
        return self.naming((f"{subject} = {{}}" if subject else "{}") + self.at_step)

    @property
    def naming_role(self) -> str:
        """The role by which classes are put in words, unless the user has numbered them anew."""
        if self.classes is None or (self.role == "outliers" and self.classes.tolist() != [-1, 1]):
            return ""
        return self.role

    def naming(self, words: str) -> str:
        """A template whose `format` puts a class in words, such as "outlier" for -1."""
        if not self.naming_role:
            return words
        template = Template(words)
        template.role = self.naming_role
        return template

    @property
    def usual_scale(self) -> str:
        """That of a report: probabilities, if the model states any."""
        return "raw" if self.classes is None or self.is_margin else "probability"

    @property
    def description(self) -> str:
        """What kind of model this is, as in "a regressor"."""
        if ROLES[self.role].noun:
            return ROLES[self.role].noun
        if self.classes is None:
            return "a regressor"
        if self.is_multilabel or self.label is not None:
            count = self.width if self.label is None else self.label[1]
            return f"a classifier of {count} labels a row"
        return f"a classifier of {len(self.classes)} classes"

    def converted(self, kind: str, width: int, border: float) -> "Outputs":
        """Those of the model's conversion, which may be on another scale."""
        if self.is_multilabel:
            kind = "multilabel_logit" if kind == "logit" else "multilabel"
        outputs = Outputs(
            kind,
            width,
            self.classes,
            border=border,
            original_epsilon=self.epsilon,
            is_margin=self.is_margin,
            is_indicator=self.is_indicator,
            role=self.role,
        )
        return outputs.with_own_cutoff(self.cutoff, self.cutoff_class)

    def own_columns(self, raw: Tensor) -> Tensor:
        """`[n, width]` from all that the model gives, `[n, model_width]`."""
        if self.step is not None:
            raw = raw.reshape(len(raw), self.steps, -1)[:, self.step]
        # A converted model may have been cut to its one label already.
        return raw if self.label is None or raw.shape[1] == 1 else raw[:, self.label[0], None]

    def split(self, target: Any) -> tuple[int | None, Any]:
        """The step that a target names, by default this one, and its class or output, if any."""
        if self.step is None:
            return None, target
        if isinstance(target, tuple) and len(target) == 2:
            step, rest = target
        elif isinstance(_plain(target), Integral):
            step, rest = target, None
        else:
            return self.step, target
        require_count("The target's step", _plain(step), -self.steps, self.steps - 1)
        return int(step) % self.steps, _plain(rest)

    def for_step(self, target: Any) -> "Outputs":
        """Those of the step that a target names."""
        step = self.split(target)[0]
        if step == self.step:
            return self
        return replace(
            self, step=step, all_labels=self.all_labels and self.all_labels.for_step(step)
        )

    def within_step(self, target: Any) -> Any:
        """A target without its step, which must be this one."""
        step, rest = self.split(target)
        if step != self.step:
            raise InputError(
                f"This is about step {self.step}, and target={target!r} names another. Give that "
                f"target to the constructor. For a class of this step, pass ({self.step}, class)."
            )
        return rest

    def steps_of(self, targets: NDArray[Any]) -> NDArray[Any] | None:
        """The step that each of a result's `targets` belongs to."""
        if not self.steps:
            return None
        return targets if self.step is None else np.full(np.shape(targets), self.step)

    def has_each_step(self, shape: Sequence[int]) -> bool:
        """Whether true labels of this shape are for every step, and not for this one alone."""
        if self.step is None or len(shape) not in (2, 3):
            return False
        has_one = self.width == 1 or (self.classes is not None and not self.is_multilabel)
        return self.steps in shape[1:] and (len(shape) == 3 or (has_one and self.label is None))

    def probabilities(self, raw: Tensor) -> Tensor:
        """`[..., classes]` from `[..., width]`."""
        if self.is_probability:
            return self.per_class(raw)
        return (
            self.per_class(raw).sigmoid()
            if self.width == 1 or self.is_multilabel
            else raw.softmax(-1)
        )

    def per_class(self, raw: Tensor) -> Tensor:
        """Raw outputs with a column for each class, also where the model gives one for two."""
        if self.classes is None or self.width > 1:
            return raw
        return torch.cat([-raw if self.kind == "logit" else 1 - raw, raw], -1)

    def top_class(self, raw: Tensor) -> Tensor:
        """`[...]` the index of the class that `[..., width]` decides for."""
        if self.cutoff is not None:
            direction, border = self.cutoff_boundary()
            scores = direction[-1] * raw[..., -1]
            if self.width == 2:
                scores = scores + direction[0] * raw[..., 0]
            return (scores > border).long()
        if self.width > 1:
            return raw.argmax(-1)
        return (raw[..., 0] > (self.border if self.kind == "logit" else 0.5)).long()

    def cutoff_boundary(self) -> tuple[tuple[float, ...], float]:
        """The cutoff as a half-space: the second class is picked if `direction @ raw > border`."""
        assert self.cutoff is not None
        is_second = self.cutoff_class == 1
        if self.kind == "logit":
            least = _least_logit(self.cutoff, max(self.epsilon, self.original_epsilon))
            return (1.0,) if self.width == 1 else (-1.0, 1.0), least if is_second else -least
        # A float32 model that says 0.7 is at the cutoff 0.7, though it is below the float64 one.
        least = min(self.cutoff, _rounded(self.cutoff, self.epsilon))
        if is_second:
            return (1.0,) if self.width == 1 else (0.0, 1.0), math.nextafter(least, -math.inf)
        return ((1.0,), 1 - least) if self.width == 1 else ((-1.0, 0.0), -least)

    def with_cutoff(self, cutoff: float) -> "Outputs":
        """The same outputs, which pick the second of two classes from that probability on."""
        require_number("cutoff", cutoff, "(0, 1)")
        self.require_known_kind()
        self.require_settled()
        need = "`cutoff` is the probability from which a model picks the second of two classes"
        if self.classes is None:
            raise InputError(
                f"{need}, but this is a regressor. For the chance that its target stays under a "
                "limit, use CalibratedExplainer's `threshold`."
            )
        if self.is_multilabel:
            raise InputError(
                f"{need}, but this model has {self.width} labels a row. Wrap a function that "
                "scores one of them."
            )
        if len(self.classes) > 2:
            raise InputError(
                f"{need}, but this one has {len(self.classes)} classes. Leave it out, or wrap a "
                "function that gives the probability of one class against the rest."
            )
        if self.is_margin:
            raise InputError(
                f"{need}, but this model gives margins and no probabilities. To decide from a "
                "margin on, wrap FixedThresholdClassifier(model, threshold=...). To get "
                "probabilities, fit CalibratedClassifierCV(model) and wrap that."
            )
        return replace(
            self, cutoff=float(cutoff), cutoff_class=1, is_cutoff_given=True, guessed=False
        )

    def with_own_cutoff(self, cutoff: float | None, position: int) -> "Outputs":
        """With a model's own cutoff for one of two classes, if this scale can state it."""
        # A tuned cutoff may be 0 or 1, which leaves can reach and logits cannot.
        if cutoff is None or not (0 <= cutoff <= 1 if self.is_probability else 0 < cutoff < 1):
            return self
        return replace(self, cutoff=cutoff, cutoff_class=position)

    @property
    def stated_cutoff(self) -> float | None:
        """The cutoff as the user gave it: a probability, or a margin."""
        if self.cutoff is None or not self.is_margin:
            return self.cutoff
        return round(math.log(self.cutoff / (1 - self.cutoff)), 9)

    @property
    def cutoff_notes(self) -> tuple[str, ...]:
        """A sentence that states the cutoff, if there is one."""
        if self.cutoff is None or self.classes is None:
            return ()
        name = self.class_slot.format(self.classes[self.cutoff_class])
        score = "margin for it" if self.is_margin else f"P({name})"
        return (
            f'The decision is "{name}" where the model\'s own {score} is at least the cutoff, '
            f"{self.stated_cutoff:.6g}.",
        )

    def labels(self, indices: Tensor) -> NDArray[Any]:
        """Class labels; for a regressor, the output numbers themselves."""
        positions = indices.cpu().numpy()
        return positions if self.classes is None else self.classes[positions]

    def true_labels(self, kept: Tensor) -> NDArray[Any]:
        """Those that a calibrator keeps, as its `y_cal` again. A class is kept as its index."""
        cells = kept.cpu().numpy()
        if self.classes is None or (cells.ndim > 1 and not self.names_steps(cells.shape)):
            return cells
        return (
            self.labels(kept) if cells.ndim == 1 else np.array([*self.classes, None], object)[cells]
        )

    def names_steps(self, shape: Sequence[int]) -> bool:
        """Whether true labels of this shape name a class for every step."""
        return len(shape) == 2 and self.classes is not None and self.has_each_step(shape)

    def index_of(self, target: Any) -> int:
        if self.steps and self.step is None:
            require_count("target, a step,", target, -self.steps, self.steps - 1)
            return int(target) % self.steps
        if isinstance(target, tuple | list) or np.ndim(target):
            raise InputError(
                "`target` is one class or output here. One for each row goes to an explainer's "
                "`explain(rows, target=)`, and a tuple `(step, class)` needs a model that gives "
                "[rows, steps, classes]."
            )
        if self.classes is None:
            require_count("target, an output's index,", target, 0, self.width - 1)
            return int(target)
        if (position := self._position_of(_plain(target))) is not None:
            return position
        labels = self.classes.tolist()
        # The command line can only spell a label as text.
        texts = [str(label) for label in labels]
        names = [class_name(self.naming_role, label) for label in labels]
        folded = [text.strip().casefold() for text in texts]
        spellings = (target, labels), (str(target), texts), (str(target).strip().casefold(), folded)
        for wanted, known in (*spellings, (str(target), names)):
            if known.count(wanted) == 1:
                return int(known.index(wanted))
        raise InputError(
            f"target={target!r} is not a class of the model. Classes: {listing(labels)}."
        )

    def _position_of(self, target: Any) -> int | None:
        """The index of the class that an integer stands for, where classes go by position too."""
        if not isinstance(target, Integral):
            return None
        if self.takes_positions and self.label is not None:
            return 1 if target == self.label[0] else None
        return int(target) if self.takes_positions and 0 <= int(target) < self.width else None

    def with_own_names(self, names: Sequence[str] | None) -> "Outputs":
        """With the names that the model has for its classes, if it has any."""
        if names is None or self.classes is None or self.width == 1:
            return self
        return replace(self, classes=class_array(names, self.width), takes_positions=True)

    def named(self, labels: NDArray[Any]) -> NDArray[Any]:
        """True labels with each position as its class, where classes go by position too."""
        if not self.takes_positions or self.is_multilabel or self.label is not None:
            return labels
        assert self.classes is not None
        names = dict(enumerate(self.classes))
        found = [names.get(label, label) for label in labels.ravel().tolist()]
        return np.array(found, object).reshape(labels.shape)

    def of_label(self, target: Any) -> "Outputs":
        """One label of several, by default the first, as two classes: "not <label>" and it."""
        target = self.within_step(target)
        column = 0 if target is None else self.index_of(target)
        name = self.labels(torch.tensor([column], device="cpu")).tolist()[0]
        classes = class_array([f"not {name}", name], 2)
        return Outputs(
            _LABEL_KINDS[self.kind],
            1,
            classes,
            epsilon=self.epsilon,
            label=(column, self.width),
            all_labels=self,
            steps=self.steps,
            step=self.step,
            takes_positions=self.takes_positions,
            is_margin=self.is_margin,
            is_indicator=self.is_indicator,
            role=self.role,
        )

    def as_classes(self, labels: NDArray[Any]) -> NDArray[Any]:
        """The true labels of this step. For one label of several, 0s and 1s as its two classes."""
        if self.step is not None and self.has_each_step(labels.shape):
            labels = labels.take(self.step, 1 if labels.shape[1] == self.steps else 2)
        if self.label is None or self.classes is None:
            return self.named(labels)
        if labels.shape[1:] == (self.label[1],):
            labels = labels[:, self.label[0]]
        if set(labels.ravel().tolist()) <= {0, 1}:
            return self.classes[labels.astype(np.int64)]
        if self.classes[0] not in labels.ravel().tolist():
            raise InputError(
                f"The labels of a multi-label model are 0s and 1s, [rows, {self.label[1]}] or "
                "those of the target."
            )
        return labels

    def settled(self) -> "Outputs":
        """With the guess taken to be right."""
        return replace(self, is_unsettled=False)

    def require_settled(self) -> None:
        if self.is_unsettled:
            raise InputError(
                f"The model gives {self.width} numbers a row, and nothing says what they are. Pass "
                "output='logit' for the logits of classes that exclude each other, "
                "output='multilabel' or output='multilabel_logit' for a probability or a logit of "
                "each label, or output='value' for a regressor's targets."
            )

    def require_known_kind(self) -> None:
        if self.guessed and self.width == 1:
            raise InputError(
                "The model gives one number a row, which could be a regressor's value or a "
                "classifier's score. Say which with output='value', output='logit' or "
                "output='probability'."
            )
        if self.classes is None:
            self.require_settled()


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _least_logit(probability: float, epsilon: float) -> float:
    """Just under its log-odds, so that no rounding takes a row that is on a cutoff below it."""
    logit = math.log(probability) - math.log1p(-probability)
    epsilon = min(max(epsilon, _LEAST_ROUNDING), _MOST_ROUNDING)
    # The first part is the rounding of the model's sum, the second that of its probability.
    return logit - epsilon * 8 * (1 + abs(logit)) - math.log1p(epsilon / (1 - probability))


def _rounded(value: float, epsilon: float) -> float:
    """The nearest float of the type that has this machine epsilon."""
    mantissa, exponent = math.frexp(value)
    return math.ldexp(mantissa - math.remainder(mantissa, epsilon / 2), exponent)


def infer_outputs(
    raw: Tensor,
    output: str | None,
    classes: Sequence[Any] | None,
    epsilon: float,
    declared: str | None = None,
) -> Outputs:
    """Read what a module's or function's outputs mean from the arguments, or else from them.

    Args:
        declared: The kind that the model's own make-up points to.
    """
    width = raw.shape[1]
    slack = max(_SLACK, 4 * epsilon)
    in_range = bool(((raw >= -slack) & (raw <= 1 + slack)).all())
    sums_to_one = in_range and bool(((raw.sum(1) - 1).abs() <= slack).all())
    is_unsettled = False
    if output is not None:
        require_choice("output", output, KINDS)
        kind = _LABEL_KINDS.get(output, output) if width == 1 else output
    elif width == 1:
        kind = "value"
    elif sums_to_one:
        kind = "probability"
    elif (raw.logsumexp(1).abs() <= slack).all():
        kind = "logit"
    elif declared is not None:
        kind = declared
    elif in_range:
        # Logits rarely stay between 0 and 1, so these are never taken for logits.
        kind, is_unsettled = "value", True
    else:
        kind, is_unsettled = "logit", classes is None
    if kind == "probability" and width > 1 and in_range and not sums_to_one:
        raise InputError(
            "output='probability' does not fit: a row's outputs must sum to 1. If each is the "
            "probability of its own label, pass output='multilabel'. Or are they logits?"
        )
    if kind in ("probability", "multilabel") and not in_range:
        raise InputError(
            f"output={output!r} does not fit: the outputs run from {float(raw.min()):g} to "
            f"{float(raw.max()):g}. Are they logits?"
        )
    outputs = Outputs(
        kind, width, guessed=output is None, epsilon=epsilon, is_unsettled=is_unsettled
    )
    if kind != "value":
        return replace(outputs, classes=class_array(classes, max(width, 2)))
    if classes is not None:
        outputs.require_settled()
        raise InputError(
            "`classes` needs a classifier: pass output='logit' or output='probability'."
        )
    return outputs


def may_be_probabilities(raw: Tensor) -> bool:
    """Whether outputs `[n, k]` lie between 0 and 1, up to rounding."""
    return bool(((raw >= -_SLACK) & (raw <= 1 + _SLACK)).all())


def are_shares(raw: Tensor) -> bool:
    """Whether they are also each row's shares of 1."""
    return may_be_probabilities(raw) and bool(((raw.sum(1) - 1).abs() <= _SLACK).all())


def class_array(classes: Sequence[Any] | None, count: int) -> NDArray[Any]:
    if classes is None:
        return np.arange(count)
    require_list("classes", classes, "labels")
    labels = classes.tolist() if isinstance(classes, Tensor | np.ndarray) else list(classes)
    if not all(map(is_hashable, labels)):
        raise InputError("`classes` must be a flat list, with one label for each class.")
    if len(labels) != count or len(set(labels)) != count:
        raise InputError(
            f"The model has {count} classes, so `classes` needs {count} different labels: {labels}."
        )
    mixed = len({type(label) for label in labels}) > 1
    return np.array(labels, dtype=object if mixed or isinstance(labels[0], str) else None)
