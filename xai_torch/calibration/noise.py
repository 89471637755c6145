"""The noisy copies of the calibration rows on which the fast method fits a calibrator for each feature."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from xai_torch.calibration.fitted import Fitted, Kinds
from xai_torch.calibration.quadrature import is_irregular
from xai_torch.calibration.rounding import settled
from xai_torch.calibration.task import Task
from xai_torch.core.game import Game
from xai_torch.distributions.draws import stream, to_device
from xai_torch.errors import ModelError, require_choice, require_count, require_number
from xai_torch.models.box import is_used

MAX_COPIES = 100
NOISE_TYPES = ("uniform", "gaussian")


@dataclass(frozen=True)
class Noise:
    perturbation_factor: int
    noise_type: str
    severity: float
    seed: int

    def __post_init__(self) -> None:
        require_count("perturbation_factor", self.perturbation_factor, 1, MAX_COPIES)
        require_choice("noise_type", self.noise_type, NOISE_TYPES)
        require_number("severity", self.severity, "[0, inf)")

    def fitted(self, task: Task, progress: bool | None) -> Fitted:
        """Version 0 is of the rows as they are, and version `1 + j` of those with noise in feature `j`."""
        calls = len(task.rows) * int(is_used(task.box).sum()) * self.perturbation_factor
        with Game(task.box).job("Calibrating each feature", progress, calls) as evaluator:

            def versions(plain: Tensor) -> Iterator[Tensor]:
                spread, unmoved = (
                    plain.std(0, correction=0),
                    plain.expand(self.perturbation_factor, -1, -1),
                )
                for feature, counts in enumerate(is_used(task.box).tolist()):
                    yield (
                        settled(
                            task.box.outputs, self._outputs(task, evaluator, feature), plain, spread
                        )
                        if counts
                        else unmoved
                    )

            return Fitted(task, Kinds(), self.perturbation_factor, versions)

    def _outputs(self, task: Task, evaluator: Game, feature: int) -> Tensor:
        """`[copies, rows, outputs]`."""
        rows, values = task.rows, self._column(task, feature)
        column = torch.arange(rows.shape[1], device=rows.device) == feature
        try:
            outputs = evaluator.map(
                lambda units: evaluator.evaluate(
                    torch.where(column, values[units, None], rows[units % len(rows)])
                ),
                len(values),
            )
        except ModelError as error:
            raise ModelError(
                f"{error}\nThe fast method had put noise into {task.box.schema.names[feature]!r}, which can leave its "
                "range. Lower `severity`, or use CalibratedExplainer."
            ) from error
        return outputs.reshape(self.perturbation_factor, len(rows), -1)

    def _column(self, task: Task, position: int) -> Tensor:
        feature = task.box.schema.features[position]
        column = task.rows[:, position]
        present, values = column[~column.isnan()], column.repeat(self.perturbation_factor)
        random = stream(self.seed, "noise", position)
        # Noise that is sized by the range or the deviation would swamp an irregular column, or never move a flag.
        if (
            feature.levels is not None
            or feature.seen_only
            or not len(present)
            or is_irregular(present.cpu().numpy())
        ):
            return values[to_device(random.permutation(len(values)), values)]
        if len(present) < len(column):
            # Noise cannot move a gap, so the gaps change rows, as a category's levels do.
            filled = torch.where(
                values.isnan(),
                present[to_device(random.integers(len(present), size=len(values)), values)],
                values,
            )
            values = filled.masked_fill(
                values.isnan()[to_device(random.permutation(len(values)), values)], torch.nan
            )
        if self.noise_type == "gaussian":
            noise = to_device(random.normal(size=len(values)), values) * present.std(correction=0)
        else:
            noise = to_device(random.uniform(-1, 1, len(values)), values) * (
                present.max() - present.min()
            )
        return values + (
            (self.severity * noise).round() if feature.whole else self.severity * noise
        )


def looked_up(fitted: Fitted, rows: Tensor, progress: bool | None) -> tuple[Tensor, Tensor, Tensor]:
    """Raw outputs, decisions, and `[n, 1 + d, 3]` every calibrator's answer to them."""
    with Game(fitted.task.box).job("Calibrated weights", progress, len(rows)) as evaluator:
        raw, decisions = evaluator.predictions(rows)
        targets, context = fitted.task.readout.targets(decisions), fitted.context(rows)
        lookups = (1 + rows.shape[1] + raw.shape[1]) // 8
        triples = evaluator.map(
            lambda at: fitted.calibrator(raw[at], targets[at], context.at(at)), len(raw), lookups
        )
    return raw, decisions, triples
