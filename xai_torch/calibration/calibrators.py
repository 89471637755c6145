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
from xai_torch.models.outputs import Outputs, pick

_SATURATED = 0.999


class ClassCalibrator(nn.Module):
    """Venn-Abers for the second of two classes, or for each class against the rest."""

    def __init__(self, versions: Iterable[Tensor], labels: Tensor, outputs: Outputs) -> None:
        super().__init__()
        self.outputs = outputs
        self.is_binary = outputs.width <= 2
        classes = [1] if self.is_binary else range(outputs.width)
        scored = ((self._scores(version.flatten(0, 1)), len(version)) for version in versions)
        self.tables = StepTables(
            fitted_steps(scores[:, i], labels.repeat(copies) == c, copies)
            for scores, copies in scored
            for i, c in enumerate(classes)
        )

    def forward(self, raw: Tensor, targets: Tensor, context: Context) -> Tensor:
        if not self.is_binary:
            return pick(self.every_class(raw), targets)
        second = self._each_against_rest(raw, 0.0)
        return torch.where(targets[:, None, None] == 1, second, 1 - second.flip(-1))

    def every_class(self, raw: Tensor, tie: float = 0.0) -> Tensor:
        """`[n, versions, 3, classes]`. Scores within the model's rounding, or within the share `tie`, are tied."""
        triples, classes = self._each_against_rest(raw, tie), self.outputs.width
        if self.is_binary:
            return torch.stack([1 - triples.flip(-1), triples], -1)
        triples = triples.reshape(len(raw), triples.shape[1] // classes, classes, 3).transpose(2, 3)
        return (triples / triples[:, :, 1:2].sum(-1, keepdim=True)).clamp(0, 1)

    def _each_against_rest(self, raw: Tensor, tie: float) -> Tensor:
        """`[n, versions × classes, 3]`; of two classes only the second."""
        scores = self._scores(raw)
        slack = rounding(self.outputs) * self._sizes(raw, scores)
        slack = slack + tie * scores.abs() if tie else slack
        shape = len(raw), len(self.tables.low_edges) // scores.shape[1], scores.shape[1]
        triples: Tensor = self.tables(*(own[:, None].expand(shape).flatten(1) for own in (scores, slack)))
        return triples

    def _sizes(self, raw: Tensor, scores: Tensor) -> Tensor:
        """What each score's rounding is a share of."""
        if self.outputs.kind == "logit":
            return scores.abs() + raw.abs().amax(1, keepdim=True) + 1
        own = scores.abs().masked_fill(self._is_saturated(scores), 0.0)
        return own + (scores * (1 - scores)).abs() * logit_size(raw) * is_coarse(self.outputs)

    def _is_saturated(self, probabilities: Tensor) -> Tensor:
        """Near 1, float32 has few values left, but the other classes' probabilities still have all their digits."""
        has_others = self.outputs.kind == "probability" and self.outputs.width > 1 and is_coarse(self.outputs)
        return (probabilities > _SATURATED) & has_others

    def _scores(self, raw: Tensor) -> Tensor:
        """A score that orders each class's probability: its log-odds where there are logits, which never saturate."""
        if self.outputs.width == 1:
            return raw
        if self.outputs.kind == "probability":
            is_saturated = self._is_saturated(raw)
            scores = torch.where(is_saturated, 1 - raw.masked_fill(is_saturated, 0.0).sum(1, keepdim=True), raw)
            return scores[:, -1:] if self.is_binary else scores
        if self.is_binary:
            return raw[:, 1:] - raw[:, :1]
        nothing = torch.full_like(raw[:, :1], -torch.inf)
        before = torch.cat([nothing, raw[:, :-1].logcumsumexp(1)], 1)
        after = torch.cat([raw[:, 1:].flip(1).logcumsumexp(1).flip(1), nothing], 1)
        return raw - torch.logaddexp(before, after)


class ValueCalibrator(nn.Module):
    """The median and the interval of a conformal predictive system, from each version's residuals."""

    offsets: Tensor

    def __init__(self, versions: Iterable[Residuals], confidence: float) -> None:
        super().__init__()
        self.register_buffer("offsets", torch.stack([version.offsets(confidence) for version in versions], 1))

    def forward(self, raw: Tensor, targets: Tensor, context: Context) -> Tensor:
        return pick(raw, targets)[:, None, None] + context.difficulty[:, None, None] * self.offsets[context.group]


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
            copies, residuals = len(predictions), Residuals((y - predictions)[:, first], context.at(first), groups)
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
    by_count = torch.cat([ordered.new_full((1,), -torch.inf), ordered, ordered.new_full((1,), torch.inf)])
    low, high = ((edges * (len(ordered) + copies)).round().long() - copies for edges in steps[::2])
    just_below = by_count[high + 1].nextafter(by_count[:1])
    return steps._replace(low_edges=by_count[low], high_edges=just_below)
