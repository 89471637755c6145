"""`CalibratedExplainer`: weights from setting each feature to its typical values."""

from typing import Any

import torch
from torch import Tensor

from xai_torch.calibration.result import CalibratedExplanation
from xai_torch.calibration.task import Task
from xai_torch.errors import require_choice
from xai_torch.models.box import encode
from xai_torch.models.cache import Cached
from xai_torch.rules.language import RulesLike
from xai_torch.sampling.evaluator import Evaluator
from xai_torch.sampling.marginals import Marginals
from xai_torch.tables.layouts import Table

_MEANING = (
    "A weight is the calibrated prediction minus its mean with that one feature set to its quartiles, "
    "or to each level by frequency. Weights need not add up."
)
_UNDER_RULES = "Settings that break a rule do not count, and a feature that the rules leave no setting gets 0."


class CalibratedExplainer:
    """Calibrates a model on rows that it was not trained on, and weighs each feature with an interval.

    Args:
        task: `"classification"` or `"regression"`; needed only for a module or function with one output.
        threshold: Explain a regressor's `P(y <= threshold)` instead of its value.
        confidence: The coverage of a regressor's interval.
        rules: Rules on values. The model never sees a row that breaks one.
    """

    def __init__(
        self,
        model: Any,
        X_cal: Table,
        y_cal: Any,
        task: str | None = None,
        *,
        threshold: float | None = None,
        confidence: float = 0.9,
        method: str = "local",
        rules: RulesLike = None,
        output: str | None = None,
        target: Any = None,
        scale: str = "raw",
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        require_choice("method", method, ["local"])
        self._task = job = Task(
            model, X_cal, y_cal, task, threshold, confidence, output, target, scale, random_state, rules
        )
        self._progress = progress
        self._notes = (_MEANING, _UNDER_RULES) if job.rules else (_MEANING,)
        self._features, self._values, self._shares = _settings(Marginals(job.box.schema, job.rows))
        self._calibrator = Cached(job.box, lambda: job.calibrator([Evaluator(job.box).outputs(job.rows)[None]], 1))

    def explain(self, rows: Table) -> CalibratedExplanation:
        task, calibrator = self._task, self._calibrator.get()
        encoded = encode(task.box, rows)
        task.rules.require(encoded)
        n, d = encoded.shape
        settings = len(self._features)
        changes = self._features[:, None] == torch.arange(d, device=encoded.device)

        def calibrate(raw: Tensor, targets: Tensor) -> Tensor:
            """`[n, 4]` low, point, high and the uncalibrated prediction."""
            return torch.cat([calibrator(raw, targets)[:, 0], task.readout.read(raw, targets)[:, None]], 1)

        def shifts(units: Tensor) -> Tensor:
            """`[units, d, 4]` the mean change in each of the four when a feature is set anew."""
            mixed = torch.where(changes, self._values[:, None], encoded[units, None])
            possible = task.rules.obeyed(mixed) if task.rules else None
            raw = evaluator.outputs(mixed, possible).flatten(0, 1)
            changed = calibrate(raw, targets[units].repeat_interleave(settings)).reshape(len(units), settings, 4)
            shares = self._shares.expand(len(units), -1) if possible is None else self._shares * possible
            # An infinite end of an interval stays where it is.
            shift = (changed - own[units, None]).nan_to_num(0.0) * shares[..., None]
            return (changes.T.double() @ shift / (shares @ changes.double())[..., None]).nan_to_num(0.0)

        with Evaluator(task.box, "Calibrated weights", self._progress, n * (settings + 1)) as evaluator:
            raw, decisions = evaluator.predictions(encoded)
            targets = task.readout.targets(decisions)
            own = calibrate(raw, targets)
            shift = evaluator.map(shifts, n, settings)
        without = own[:, None, :3] + shift[..., :3]
        return task.result(encoded, raw, decisions, own[:, :3], without, 0.0 - shift[..., 3], "local", self._notes)


def _settings(marginals: Marginals) -> tuple[Tensor, Tensor, Tensor]:
    """Each typical setting's feature, value and share: a number's quartiles, a category's levels and gap."""
    levels = marginals.level_shares()
    is_category = marginals.level_counts[:, None] > 0
    quartiles = marginals.quantiles([0.25, 0.5, 0.75]).T
    codes = torch.arange(levels.shape[1], device=levels.device).expand_as(levels).double()
    values = torch.cat([quartiles, codes, torch.full_like(codes[:, :1], torch.nan)], 1)
    shares = torch.cat([(~is_category).expand(-1, 3).double(), levels, is_category * marginals.gap_share[:, None]], 1)
    return (shares > 0).nonzero()[:, 0], values[shares > 0], shares[shares > 0]
