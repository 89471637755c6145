"""The calibration rows, their labels, and what is to be predicted from them."""

from collections.abc import Iterable
from copy import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from xai_torch.calibration import checks
from xai_torch.calibration.calibrators import ClassCalibrator, ThresholdCalibrator, ValueCalibrator
from xai_torch.calibration.conformal import Context, Residuals, dealt, halves
from xai_torch.calibration.labels import encoded_labels
from xai_torch.calibration.rounding import rounding
from xai_torch.core.game import Game
from xai_torch.data.layouts import Table
from xai_torch.distributions.draws import stream, to_device
from xai_torch.errors import InputError, require_choice, require_count, require_number
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.probes import spread_rows
from xai_torch.models.targets import Target
from xai_torch.models.wrapping import box_for, box_for_target
from xai_torch.rules.boxing import box_under_rules
from xai_torch.rules.language import RulesLike, value_rules_only
from xai_torch.rules.values import ValueRules


class Task:
    """What the local and the fast method share."""

    def __init__(
        self,
        model: Any,
        X_cal: Table,
        y_cal: Any,
        task: str | None,
        threshold: float | None,
        confidence: float,
        output: str | None,
        target: Any,
        scale: str,
        seed: int,
        rules: RulesLike = None,
    ) -> None:
        require_number("confidence", confidence, "(0, 1)")
        require_count("random_state", seed, 0)
        box = box_for_target(box_under_rules(model, X_cal, rules, output), target, X_cal, y_cal)
        self.box = box = _box_for_task(box, X_cal, task, threshold)
        self.threshold, self.confidence, self.seed = threshold, confidence, seed
        self.is_classifier = box.classes is not None
        self.is_plain_regression = not self.is_classifier and threshold is None
        require_choice("scale", scale, ("raw", "probability"))
        # Calibration turns any classifier's scores into probabilities, whatever the scale.
        self.readout = Target(box.outputs, target, "probability" if self.is_classifier else "raw")
        self.rules = ValueRules(value_rules_only(rules, "CalibratedExplainer"), box.schema)
        self._given = self._encoded(X_cal, y_cal, "y_cal")
        self.game = Game(box, target=self.readout, rules=self.rules)
        self.tables = dict(zip(("X_cal", "y_cal"), self._given, strict=True))
        self.rows, self.y, self.dropped = self._possible(*self._given, "calibration set")
        if not self.is_plain_regression:
            checks.require_both_outcomes("y_cal", self.y, threshold)

    @property
    def output(self) -> int:
        """The column of a regressor."""
        return self.readout.index or 0

    @property
    def quantity(self) -> str:
        if self.threshold is None:
            return self.readout.quantity
        return f"P(y <= {self.threshold:,.12g})"

    @property
    def outcomes(self) -> Tensor:
        """What is predicted for each row: its class, its value, or whether that is within the threshold."""
        return self.y if self.threshold is None else (self.y <= self.threshold).long()

    @property
    def strata(self) -> Tensor:
        """What a split of the rows must spread evenly."""
        return torch.zeros_like(self.y) if self.is_plain_regression else self.outcomes

    def labelled(
        self, X: Table, y: Any, name: str, role: str
    ) -> tuple[Tensor, Tensor, tuple[str, ...]]:
        """The possible rows, their labels, and a note on any others."""
        return self._possible(*self._encoded(X, y, name), role)

    def part(self, chosen: Tensor) -> Self:
        other = copy(self)
        other.rows, other.y = self.rows[chosen], self.y[chosen]
        return other

    def thinned(self, most: int) -> Self:
        """About `most` of the rows or fewer, with each outcome in proportion."""
        return self.part(
            dealt(self.strata, -(-len(self.y) // most), stream(self.seed, "thinning")) == 0
        )

    def calibrator(
        self, versions: Iterable[Tensor], context: Context, groups: int = 1
    ) -> nn.Module:
        """Fitted on versions `[copies, rows, outputs]` of the model's outputs on the calibration rows."""
        if self.is_classifier:
            return ClassCalibrator(versions, self.y, self.box.outputs)
        predictions = (version[..., self.output] for version in versions)
        if self.threshold is None:
            (plain,) = predictions
            return ValueCalibrator(Residuals(self.y - plain, context, groups), self.confidence)
        first, slack = halves(context.group, self.seed), rounding(self.box.outputs)
        return ThresholdCalibrator(
            predictions, self.y, self.threshold, first, context, groups, slack
        )

    def _encoded(self, X: Table, y: Any, name: str) -> tuple[Tensor, Tensor]:
        rows = encode(self.box, X)
        return rows, to_device(
            encoded_labels(y, len(rows), self.box.outputs, self.output, name), rows
        )

    def _possible(
        self, rows: Tensor, labels: Tensor, role: str
    ) -> tuple[Tensor, Tensor, tuple[str, ...]]:
        possible, dropped = self.rules.possible_rows(rows, role)
        return possible, labels[self.rules.obeyed(rows)], dropped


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
