"""From a model's raw outputs to calibrated predictions, for each kind of task.

Each calibrator is fitted on several *versions* of the calibration rows' outputs, `[copies, rows, outputs]` each, of
which it keeps only lookup tables. It answers for all versions at once as `[n, versions, 3]`: low, point and high.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from xai_torch.calibration.conformal import Context, Residuals
from xai_torch.calibration.rounding import is_coarse, logit_size, rounding
from xai_torch.calibration.venn_abers import Steps, StepTables, fitted_steps
from xai_torch.models.outputs import Outputs
from xai_torch.models.targets import pick

_SATURATED = 0.999


class ClassCalibrator(nn.Module):
    """Venn-Abers for one event a row: the second of two classes, or of more the top class (top-label calibration).

    The other classes share what is left, in the model's proportions. Calibrating each against the rest would not do:
    Venn-Abers never says 0, so the classes' small floors add up and drain the top one.
    """

    def __init__(self, versions: Iterable[Tensor], labels: Tensor, outputs: Outputs) -> None:
        super().__init__()
        self.outputs = outputs
        self.is_binary = outputs.width <= 2

        def fitted(version: Tensor) -> Steps:
            raw, copies = version.flatten(0, 1), len(version)
            return fitted_steps(
                self._scores(raw)[:, 0], labels.repeat(copies) == self._event_class(raw), copies
            )

        self.tables = StepTables(map(fitted, versions))

    def forward(self, raw: Tensor, targets: Tensor, context: Context) -> Tensor:
        event = self._calibrated_event(raw, 0.0)
        rest = 1 - event.flip(-1)
        if not self.is_binary:
            rest = rest * pick(self._shares_of_rest(raw), targets)[:, None, None]
        return torch.where((targets == self._event_class(raw))[:, None, None], event, rest)

    def every_class(self, raw: Tensor, tie: float = 0.0) -> Tensor:
        """`[n, 3, classes]` for one version. Scores within the model's rounding, or the share `tie`, are tied."""
        events = self._calibrated_event(raw, tie)
        # A state that was saved with a table for each class is read at the top class's.
        event = events[:, 0] if events.shape[1] == 1 else events[_is_top(raw)]
        rest = 1 - event.flip(-1)
        if self.is_binary:
            return torch.stack([rest, event], -1)
        shares = self._shares_of_rest(raw)[:, None]
        return torch.where(_is_top(raw)[:, None], event[..., None], rest[..., None] * shares)

    def _event_class(self, raw: Tensor) -> Tensor | int:
        return 1 if self.is_binary else raw.argmax(1)

    def _calibrated_event(self, raw: Tensor, tie: float) -> Tensor:
        """`[n, versions, 3]`."""
        scores = self._scores(raw)
        slack = rounding(self.outputs) * self._sizes(raw, scores)
        slack = slack + tie * scores.abs() if tie else slack
        versions = len(self.tables.low_edges)
        triples: Tensor = self.tables(scores.expand(-1, versions), slack.expand(-1, versions))
        return triples

    def _shares_of_rest(self, raw: Tensor) -> Tensor:
        """`[n, classes]` each class's probability, given that the top class is wrong."""
        is_top = _is_top(raw)
        if self.outputs.kind == "logit":
            return raw.masked_fill(is_top, -torch.inf).softmax(1)
        others = raw.clamp(min=0).masked_fill(is_top, 0.0)
        # A model that is certain prefers none of the others.
        others = torch.where(others.sum(1, keepdim=True) > 0, others, (~is_top).to(raw.dtype))
        return others / others.sum(1, keepdim=True)

    def _sizes(self, raw: Tensor, scores: Tensor) -> Tensor:
        """What each score's rounding is a share of."""
        if self.outputs.kind == "logit":
            return scores.abs() + raw.abs().amax(1, keepdim=True) + 1
        own = scores.abs().masked_fill(self._is_saturated(scores), 0.0)
        return own + (scores * (1 - scores)).abs() * logit_size(raw) * is_coarse(self.outputs)

    def _is_saturated(self, probabilities: Tensor) -> Tensor:
        """Near 1, float32 has few values left, but the other classes' probabilities still have all their digits."""
        has_others = (
            self.outputs.kind == "probability"
            and self.outputs.width > 1
            and is_coarse(self.outputs)
        )
        return (probabilities > _SATURATED) & has_others

    def _scores(self, raw: Tensor) -> Tensor:
        """`[n, 1]` a score that orders the event's probability: from logits its log-odds, which never saturate."""
        if self.outputs.width == 1:
            return raw
        if self.outputs.kind == "probability":
            is_saturated = self._is_saturated(raw)
            scores = torch.where(
                is_saturated, 1 - raw.masked_fill(is_saturated, 0.0).sum(1, keepdim=True), raw
            )
            return (
                scores[:, 1:] if self.is_binary else scores.gather(1, raw.argmax(1, keepdim=True))
            )
        if self.is_binary:
            return raw[:, 1:] - raw[:, :1]
        return raw.amax(1, keepdim=True) - raw.masked_fill(_is_top(raw), -torch.inf).logsumexp(
            1, keepdim=True
        )


def _is_top(raw: Tensor) -> Tensor:
    """`[n, classes]` flags one class a row, the first of any that tie."""
    return torch.arange(raw.shape[1], device=raw.device) == raw.argmax(1, keepdim=True)


class ValueCalibrator(nn.Module):
    """The median and the interval of a conformal predictive system. It has one version."""

    offsets: Tensor

    def __init__(self, residuals: Residuals, confidence: float) -> None:
        super().__init__()
        self.register_buffer("offsets", residuals.offsets(confidence)[:, None])

    def forward(self, raw: Tensor, targets: Tensor, context: Context) -> Tensor:
        return (
            pick(raw, targets)[:, None, None]
            + context.difficulty[:, None, None] * self.offsets[context.group]
        )


class ThresholdCalibrator(nn.Module):
    """`P(y <= threshold)`: the rows in `first` give a conformal score, and the others calibrate it.

    Versions are `[copies, rows]` predictions. With several groups there can be only one.
    """

    def __init__(
        self,
        versions: Iterable[Tensor],
        y: Tensor,
        threshold: float,
        first: Tensor,
        context: Context,
        groups: int,
        slack: float,
    ) -> None:
        super().__init__()
        self.threshold, self.slack = threshold, slack
        self.residuals: Residuals | None = None
        second = context.at(~first)

        def fitted(predictions: Tensor) -> Steps:
            copies, residuals = (
                len(predictions),
                Residuals((y - predictions)[:, first], context.at(first), groups),
            )
            bounds = self._bounds(predictions[:, ~first], second).flatten()
            scores = residuals(bounds, second.group.repeat(copies))
            steps = fitted_steps(scores, (y[~first] <= threshold).repeat(copies), copies)
            if groups == 1:
                return _on_bounds(steps, residuals)
            self.residuals = residuals
            return steps

        self.tables = StepTables(map(fitted, versions))

    def forward(self, raw: Tensor, targets: Tensor, context: Context) -> Tensor:
        bounds = self._bounds(pick(raw, targets), context)
        scores = bounds if self.residuals is None else self.residuals(bounds, context.group)
        triples: Tensor = self.tables(scores[:, None].expand(-1, len(self.tables.low_edges)))
        return triples

    def _bounds(self, predictions: Tensor, context: Context) -> Tensor:
        """The largest residual that stays under the threshold."""
        return (self.threshold - predictions + self.slack * predictions.abs()) / context.difficulty


def _on_bounds(steps: Steps, residuals: Residuals) -> Steps:
    """The same steps over the bound instead of its score, so that the residuals need not be kept."""
    ordered, copies = residuals.ordered, residuals.copies
    by_count = torch.cat(
        [ordered.new_full((1,), -torch.inf), ordered, ordered.new_full((1,), torch.inf)]
    )
    low, high = ((edges * (len(ordered) + copies)).round().long() - copies for edges in steps[::2])
    just_below = by_count[high + 1].nextafter(by_count[:1])
    return steps._replace(low_edges=by_count[low], high_edges=just_below)
