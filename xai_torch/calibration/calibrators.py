"""From a model's raw outputs to calibrated predictions, for each kind of task.

Each calibrator is fitted on several *versions* of the calibration rows' outputs, `[copies, rows, outputs]`
each, and answers for all versions at once as `[n, versions, 3]`: low, point and high.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from xai_torch.calibration.conformal import ConformalIntervals, ConformalProbability
from xai_torch.calibration.venn_abers import VennAbers
from xai_torch.models.outputs import Outputs, pick


class ClassCalibrator(nn.Module):
    """Venn-Abers for the second of two classes, or for each class against the rest."""

    def __init__(self, versions: Iterable[Tensor], labels: Tensor, copies: int, outputs: Outputs) -> None:
        super().__init__()
        self.outputs = outputs
        self.is_binary = outputs.width <= 2
        classes = [1] if self.is_binary else range(outputs.width)
        scored = (self._scores(version.flatten(0, 1)) for version in versions)
        columns = ((scores[:, i], labels.repeat(copies) == c) for scores in scored for i, c in enumerate(classes))
        self.tables = VennAbers(columns, copies)

    def forward(self, raw: Tensor, targets: Tensor) -> Tensor:
        scores = self._scores(raw)
        # A net's last digits vary with the batch, which must not carry a score across a tie.
        size = scores.abs() + (raw.abs().amax(1, keepdim=True) + 1 if self.outputs.kind == "logit" else 0)
        slack = 8 * min(self.outputs.epsilon, torch.finfo(torch.float32).eps) * size
        versions = len(self.tables.low_edges) // scores.shape[1]
        triples: Tensor = self.tables(scores.repeat(1, versions), slack.repeat(1, versions))
        if self.is_binary:
            return torch.where(targets[:, None, None] == 1, triples, 1 - triples.flip(-1))
        triples = triples.reshape(len(raw), versions, scores.shape[1], 3)
        return (pick(triples.transpose(2, 3), targets) / triples[..., 1].sum(2, keepdim=True)).clamp(0, 1)

    def _scores(self, raw: Tensor) -> Tensor:
        """A score that orders each class's probability: its log-odds where there are logits, which never saturate."""
        if self.outputs.kind == "probability" or self.outputs.width == 1:
            return raw[:, -1:] if self.is_binary else raw
        if self.is_binary:
            return raw[:, 1:] - raw[:, :1]
        nothing = torch.full_like(raw[:, :1], -torch.inf)
        before = torch.cat([nothing, raw[:, :-1].logcumsumexp(1)], 1)
        after = torch.cat([raw[:, 1:].flip(1).logcumsumexp(1).flip(1), nothing], 1)
        return raw - torch.logaddexp(before, after)


class ValueCalibrator(nn.Module):
    """The median and the interval of a conformal predictive system."""

    def __init__(self, versions: Iterable[Tensor], y: Tensor, copies: int, output: int, confidence: float) -> None:
        super().__init__()
        self.intervals = ConformalIntervals(((y - v[..., output]).flatten() for v in versions), confidence, copies)

    def forward(self, raw: Tensor, targets: Tensor) -> Tensor:
        triples: Tensor = self.intervals(pick(raw, targets))
        return triples


class ThresholdCalibrator(nn.Module):
    """`P(y <= threshold)`: the rows in `first` give a conformal score, and the others calibrate it."""

    def __init__(
        self, versions: Iterable[Tensor], y: Tensor, copies: int, output: int, threshold: float, first: Tensor
    ) -> None:
        super().__init__()
        predictions = torch.stack([version[..., output] for version in versions])
        residuals = (y - predictions)[..., first].flatten(1)
        self.probability = ConformalProbability((residuals[v] for v in range(len(residuals))), threshold, copies)
        scores = self.probability(predictions[..., ~first].flatten(1).T)
        labels = (y[~first] <= threshold).repeat(copies)
        self.tables = VennAbers(((scores[:, v], labels) for v in range(len(residuals))), copies)

    def forward(self, raw: Tensor, targets: Tensor) -> Tensor:
        predictions = pick(raw, targets)[:, None].expand(-1, len(self.probability.residuals))
        triples: Tensor = self.tables(self.probability(predictions))
        return triples
