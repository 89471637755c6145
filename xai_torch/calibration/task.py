"""The calibration rows, what is predicted from them, and a calibrator that is fitted to them."""

from collections.abc import Callable, Iterable
from copy import copy
from functools import cached_property
from itertools import chain
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from xai_torch.calibration import validation
from xai_torch.calibration.bounds import (
    UNBOUNDED,
    Anchor,
    BoundsLike,
    bounds_notes,
    given_bounds,
    natural_bounds,
)
from xai_torch.calibration.conformal import (
    Context,
    Residuals,
    ThresholdCalibrator,
    ValueCalibrator,
    halves,
    stratified_folds,
)
from xai_torch.calibration.difficulty import (
    MAX_LEARNING_ROWS,
    Difficulty,
    error_forest,
    learned_difficulty,
    min_rows,
)
from xai_torch.calibration.venn_abers import ClassCalibrator, rounding
from xai_torch.core.game import Game
from xai_torch.core.players import PlayersLike
from xai_torch.data.conversion import as_table
from xai_torch.data.layouts import Encoded, Table, label_array
from xai_torch.devices import to_device
from xai_torch.distributions.base import Distribution
from xai_torch.distributions.baseline import chosen_distribution
from xai_torch.distributions.draws import stream
from xai_torch.distributions.joint import learned
from xai_torch.errors import InputError, listing, require_choice, require_count, require_number
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.probes import spread_rows
from xai_torch.models.targets import Target, row_targets
from xai_torch.models.wrapping import box_for, box_for_target
from xai_torch.rules.language import RulesLike, value_rules_only
from xai_torch.rules.values import ValueRules, box_under_rules

OfRows: TypeAlias = str | Callable[[Any], Any] | None
_TOP_LABEL = (
    "What is calibrated is whether the predicted class is right, over all classes together. The "
    "other classes share the rest in the model's proportions."
)


class Task:
    """What the local and the fast method share. The arguments are those of the explainers.

    Attributes:
        rows, y: The calibration rows that obey the rules, and their labels.
        tables: All that were given, with a label for every output if there were such.
        difficulty: `"auto"` only where it applies.
        bounds: None if they are to be found from the labels.
    """

    def __init__(
        self,
        model: Any,
        X_cal: Table,
        y_cal: Any,
        task: str | None,
        *,
        threshold: float | None = None,
        confidence: float = 0.9,
        rules: RulesLike = None,
        difficulty: OfRows = "auto",
        bounds: BoundsLike = "auto",
        groups: OfRows = None,
        players: PlayersLike = None,
        baseline: Any = None,
        distribution: str | Distribution | None = None,
        output: str | None = None,
        target: Any = None,
        scale: str = "raw",
        random_state: int = 0,
    ) -> None:
        require_number("confidence", confidence, "(0, 1)")
        require_count("random_state", random_state, 0)
        require_choice("scale", scale, ("raw", "probability"))
        box = box_for_target(box_under_rules(model, X_cal, rules, output), target, X_cal, y_cal)
        self.box = box = _box_for_task(box, X_cal, task, threshold)
        self.threshold = threshold
        self.confidence = confidence
        self.seed = random_state
        self.is_classifier = box.classes is not None
        self.is_plain_regression = not self.is_classifier and threshold is None
        # Calibration turns any classifier's scores into probabilities, whatever the scale.
        self.target = Target(box.outputs, target, "probability" if self.is_classifier else "raw")
        self.rules = ValueRules(value_rules_only(rules, "CalibratedExplainer"), box.schema)
        self.difficulty = self._checked(
            "difficulty", difficulty, list(MAX_LEARNING_ROWS), '"auto", "forest" or None'
        )
        names = box.schema.names
        wanted = "a feature's name" if groups is None else f"a feature's name ({listing(names)})"
        self.groups = self._checked("groups", groups, names, wanted)

        rows = encode(box, X_cal)
        self.rows, self.y, self.dropped = self.labelled(rows, y_cal, "y_cal", "calibration set")
        if not self.is_plain_regression:
            validation.require_both_outcomes("y_cal", self.y, threshold)
        # Setting rows aside could leave a group without enough.
        may_adapt = self.is_plain_regression and groups is None
        if self.difficulty == "auto" and not (may_adapt and len(self.y) >= min_rows(confidence)):
            self.difficulty = None
        self.bounds = given_bounds(bounds, self.y)
        if self.bounds not in (None, UNBOUNDED) and not self.is_plain_regression:
            raise InputError("`bounds` are for a regressor's value. A probability has its own.")
        self.tables = {"X_cal": rows, "y_cal": self._labels_to_keep(rows, y_cal)}
        possible = Encoded(self.rows)
        distribution = learned(distribution, box.schema, self.rows)
        chosen = chosen_distribution(distribution, baseline, box, possible, "calibration rows")
        if chosen is None and distribution is not None:
            raise InputError(
                f'`distribution` takes an xt.Distribution or "joint", not {distribution!r}.'
            )
        self.game = Game(box, players, chosen, self.target, self.rules)
        self._predictions: tuple[Tensor, Tensor] | None = None

    @property
    def output(self) -> int:
        """The column of a regressor."""
        return self.target.index or 0

    @property
    def quantity(self) -> str:
        outputs = self.box.outputs
        if self.threshold is None and outputs.lacks_probabilities:
            return outputs.naming(f"P({outputs.class_slot})")
        if self.threshold is None:
            return self.target.quantity
        return f"P(y{self.box.outputs.at_step} <= {self.threshold:,.12g})"

    @property
    def outcomes(self) -> Tensor:
        """Each row's class, its value, or whether that is within the threshold."""
        return self.y if self.threshold is None else (self.y <= self.threshold).long()

    def folds(self, count: int, purpose: str) -> Tensor:
        """`[rows]` a fold for each, with every outcome in proportion."""
        strata = torch.zeros_like(self.y) if self.is_plain_regression else self.outcomes
        return stratified_folds(strata, count, stream(self.seed, purpose))

    def predictions(self) -> tuple[Tensor, Tensor]:
        """The model's raw outputs and decisions on the rows, which a subset inherits."""
        return self._predictions or self.game.table_outputs(self.rows)

    def subset(self, chosen: Tensor) -> Self:
        other = copy(self)
        raw, decisions = self.predictions()
        other._predictions = raw[chosen], decisions[chosen]
        other.rows, other.y = self.rows[chosen], self.y[chosen]
        return other

    def for_scoring(self) -> Self:
        """Without the rows' cells, if only the model's outputs matter. Images are slow to copy."""
        other = copy(self)
        if self.groups is None and self.difficulty is None:
            other._predictions, other.rows = self.predictions(), self.rows[:, :0]
        return other

    def thinned(self, most: int) -> Self:
        """About `most` of the rows, or fewer."""
        return self.subset(self.folds(-(-len(self.y) // most), "thinning") == 0)

    def labelled(
        self, rows: Tensor, y: Any, name: str, role: str
    ) -> tuple[Tensor, Tensor, tuple[str, ...]]:
        """The rows that obey the rules, their labels, and a note on any others."""
        labels = self._encoded_labels(rows, y, name)
        possible, dropped = self.rules.possible_rows(rows, role)
        return possible, labels[self.rules.obeyed(rows)], dropped

    def needs_other_labels(self, target: Any, count: int) -> bool:
        """Whether a call's `target` is another output or label, with a calibrator of its own."""
        outputs = self.box.outputs
        if target is None:
            return False
        labels = row_targets(target, count, outputs)
        if outputs.has_each_step(self.tables["y_cal"].shape):
            return True
        if outputs.step is not None:
            if any(step != outputs.step for step, _ in labels):
                raise InputError(
                    f"`y_cal` has the labels of step {outputs.step} alone, so no other can be "
                    "calibrated. Give it the shape [rows, steps], or [rows, steps, outputs]."
                )
            labels = [label for _, label in labels if label is not None]
        if not labels or (self.is_classifier and outputs.label is None):
            return False
        whole = outputs.all_labels or outputs
        wanted = set(map(whole.index_of, labels))
        present = outputs.label[0] if outputs.all_labels and outputs.label else self.output
        if wanted - {present} and self.tables["y_cal"].ndim == 1:
            raise InputError(
                "`y_cal` has the labels of one target alone, so no other can be calibrated. Give "
                "it a column for each of the model's outputs."
            )
        return whole.width > 1 or whole.label is not None

    def _encoded_labels(self, rows: Tensor, y: Any, name: str) -> Tensor:
        labels = validation.encoded_labels(y, len(rows), self.box.outputs, self.output, name)
        return to_device(labels, rows)

    def _labels_to_keep(self, rows: Tensor, y: Any) -> Tensor:
        labels = label_array(y)
        outputs = self.box.outputs
        if outputs.classes is not None and outputs.names_steps(labels.shape):
            # Other steps may be padding, whose label is no class and gets -1.
            given = pd.Index(outputs.named(labels).ravel())
            indices = pd.Index(outputs.classes, dtype=object).get_indexer(given)
            return to_device(indices.reshape(labels.shape), rows)
        if outputs.has_each_step(labels.shape) or (labels.ndim == 2 and labels.shape[1] > 1):
            return to_device(validation.as_numbers(labels), rows)
        return self._encoded_labels(rows, y, "y_cal")

    def _checked(self, name: str, value: OfRows, words: list[str], wanted: str) -> OfRows:
        is_default = value is None or (isinstance(value, str) and value == "auto")
        if self.is_classifier and not is_default:
            raise InputError(
                "`difficulty` and `groups` are for regression, with or without a threshold."
            )
        if value is None or callable(value) or (isinstance(value, str) and value in words):
            return value
        found = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
        raise InputError(
            f"`{name}` is needed for new rows too, so it takes a function of a table, or {wanted}, "
            f"not {found}."
        )


def _box_for_task(
    box: BlackBox, data: Table, task: str | None, threshold: float | None
) -> BlackBox:
    if threshold is not None:
        require_number("threshold", threshold, "(-inf, inf)")
        if task == "classification":
            raise InputError("`threshold` is for regression, not for task='classification'.")
        task = "regression"
    if task is None:
        if box.outputs.guessed and box.outputs.width == 1:
            raise InputError(
                "The model gives one number a row. Pass task='classification' or task='regression'."
            )
        box.outputs.require_known_kind()
        return box
    require_choice("task", task, ("classification", "regression"))
    if (task == "classification") == (box.classes is not None):
        return box
    if not box.outputs.guessed:
        asked = f"The task is {task}" if threshold is None else "`threshold` is for regression"
        raise InputError(f"{asked}, but {box.name} gives output={box.output!r}.")
    if task == "regression":
        return box_for(box, data, "value")
    box.outputs.require_settled()
    raw = Game(box).evaluate(spread_rows(encode(box, data), 10_000))
    return box_for(box, data, "probability" if ((raw >= 0) & (raw <= 1)).all() else "logit")


class Calibration:
    """A calibrator for a task, with what it needs to know of a new row.

    Args:
        copies: How many times each calibration row stands in a version.
        perturbed: Makes further versions from the model's outputs on the rows, with None for one
            that is no different.
    """

    def __init__(
        self,
        task: Task,
        copies: int = 1,
        perturbed: Callable[[Tensor], Iterable[Tensor | None]] | None = None,
    ) -> None:
        raw = task.predictions()[0]
        self.spread = raw.std(0, correction=0)
        predictions = raw[:, 0 if task.is_classifier else task.output]
        bounds = task.bounds or UNBOUNDED
        if task.bounds is None and task.is_plain_regression:
            bounds = natural_bounds(task.y, predictions)
        self.anchor = Anchor.fitted(bounds, task.y, predictions)
        anchors = self.anchor(predictions)
        self._difficulty, learns = _learned(task, anchors)
        self._set_aside = 0
        self._median = None
        if self._difficulty is not None:
            if task.difficulty == "auto":
                # Otherwise a feature that the model ignores could move the prediction.
                self._median = float(np.median((task.y - anchors).cpu().numpy()))
            # Rows that set the difficulty cannot also give residuals, or coverage would be lost.
            self._set_aside = int(learns.sum())
            task, raw = task.subset(~learns), raw[~learns]
        self.task = task
        self._raw = raw
        self._groups = None
        if task.groups is not None:
            self._groups = validation.Groups(self._group_labels(task.rows), len(raw))
        self.group_count = 1 if self._groups is None else len(self._groups.names)
        self._context = self.context(task.rows, raw)
        versions = chain([raw.expand(copies, -1, -1)], perturbed(raw) if perturbed else ())
        self.calibrator = self._fitted(versions)

    @cached_property
    def cautions(self) -> list[str]:
        task = self.task
        if not task.is_plain_regression:
            classes = [] if task.box.classes is None else task.box.classes.tolist()
            return validation.probability_cautions(task.y, classes)
        sizes = np.bincount(self._context.group.cpu().numpy()).tolist()
        return validation.interval_cautions(sizes, self._groups, task.confidence)

    @cached_property
    def notes(self) -> list[str]:
        task, count = self.task, len(self.task.y)
        if task.is_plain_regression:
            within = "over rows" if self._groups is None else "within each group"
            notes = [
                f"The interval holds the true value for {task.confidence * 100:g}% of new rows, if "
                f"they are like the {count:,} calibration rows. That is an average {within}, not a "
                "promise for each kind of row."
            ]
            if self._set_aside:
                notes.append(
                    "It is wider for rows like those on which the model errs more. That was "
                    f"learned from {self._set_aside:,} further rows."
                )
            notes += bounds_notes(self.anchor.bounds, task.bounds is not None)
        else:
            notes = [
                f"The interval shows how much of the {count:,} calibration rows' evidence stands "
                "behind the probability. It is not a confidence interval for the true probability."
            ]
        if task.box.classes is not None and len(task.box.classes) > 2:
            notes.append(_TOP_LABEL)
        return [*notes, *self.cautions, *task.dropped]

    def at_confidence(self, confidence: float) -> ValueCalibrator:
        """Plain regression's calibrator for any coverage."""
        centre = 0.0 if self._difficulty is None else self._difficulty.centre
        errors = self.task.y - self.anchor(self._raw[:, self.task.output]) - centre
        residuals = Residuals(errors[None], self._context, self.group_count)
        return ValueCalibrator(residuals, confidence, centre, self._median, self.anchor)

    def context(self, rows: Tensor, raw: Tensor, strict: bool = True) -> Context:
        """Of rows with the model's outputs on them. Unless `strict`, an unseen group is -1."""
        difficulty = Context.plain(rows).difficulty
        if len(rows) and self._difficulty is not None:
            difficulty = self._difficulty(rows, self.anchor(raw[:, self.task.output]))
        elif len(rows) and callable(self.task.difficulty):
            given = self._called(self.task.difficulty, rows)
            difficulty = validation.positive("difficulty", given, len(rows)).to(rows.device)
        return Context(difficulty, self.group_of(rows, strict))

    def group_of(self, rows: Tensor, strict: bool = True) -> Tensor:
        if self._groups is None or not len(rows):
            return Context.plain(rows).group
        return to_device(self._groups.indices(self._group_labels(rows), len(rows), strict), rows)

    def _fitted(self, versions: Iterable[Tensor | None]) -> nn.Module:
        task, context = self.task, self._context
        if task.is_classifier:
            return ClassCalibrator(versions, task.y, task.box.outputs)
        if task.threshold is None:
            return self.at_confidence(task.confidence)
        predictions = (None if one is None else one[..., task.output] for one in versions)
        first, slack = halves(context.group, task.seed), rounding(task.box.outputs)
        return ThresholdCalibrator(
            predictions, task.y, task.threshold, first, context, self.group_count, slack
        )

    def _group_labels(self, rows: Tensor) -> Any:
        schema, groups = self.task.box.schema, self.task.groups
        if callable(groups):
            return self._called(groups, rows)
        position = schema.names.index(str(groups))
        codes, places = np.unique(rows[:, position].cpu().numpy(), return_inverse=True)
        labels = [schema.features[position].decode(code) for code in codes.tolist()]
        return np.array(labels, object)[places]

    @torch.no_grad()
    def _called(self, function: Callable[[Any], Any], rows: Tensor) -> Any:
        return function(as_table(self.task.box.schema, rows))


def _learned(task: Task, anchors: Tensor) -> tuple[Difficulty | None, Tensor]:
    """The task's difficulty, if it is to be learned, and `[rows]` flags for those that teach it."""
    if not isinstance(task.difficulty, str):
        return None, torch.zeros_like(task.y, dtype=torch.bool)
    order = stream(task.seed, "difficulty").permutation(len(anchors))
    learns = to_device(order < min(len(order) // 2, MAX_LEARNING_ROWS[task.difficulty]), anchors)
    rows, predictions = task.rows[learns], anchors[learns]
    residuals = task.y[learns] - predictions
    if task.difficulty == "forest":
        return error_forest(rows, residuals), learns
    is_table = len(task.box.schema.shape) == 1 and not task.box.schema.is_bag
    noise = rounding(task.box.outputs) * float(predictions.abs().max())
    return learned_difficulty(rows if is_table else None, predictions, residuals, noise), learns
