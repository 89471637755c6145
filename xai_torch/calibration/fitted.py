"""A calibrator fitted to a task's rows, with what it needs to know of a new row."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xai_torch.calibration import checks
from xai_torch.calibration.calibrators import ValueCalibrator
from xai_torch.calibration.conformal import Context, Residuals
from xai_torch.calibration.labels import Groups
from xai_torch.calibration.task import Task
from xai_torch.core.game import Game
from xai_torch.data.conversion import as_table
from xai_torch.distributions.draws import stream, to_device
from xai_torch.errors import InputError, listing
from xai_torch.models.wrapping import box_for

OfRows: TypeAlias = str | Callable[[Any], Any] | None
_TREES, _LEAF_ROWS, _MOST_REFERENCES, _FLOOR = 40, 25, 10_000, 0.05
_TOP_LABEL = (
    "What is calibrated is whether the predicted class is right, over all classes together. The other classes share "
    "the rest in the model's proportions."
)


@dataclass(frozen=True)
class Kinds:
    """The user's `difficulty` and `groups`."""

    difficulty: OfRows = None
    groups: OfRows = None

    def require_fit(self, task: Task) -> None:
        if task.is_classifier and not (self.difficulty is None and self.groups is None):
            raise InputError(
                "`difficulty` and `groups` are for regression, with or without a threshold."
            )
        names = task.box.schema.names
        for name, value, words, wanted in (
            ("difficulty", self.difficulty, ["forest"], '"forest"'),
            ("groups", self.groups, names, f"a feature's name ({listing(names)})"),
        ):
            if not (
                value is None or callable(value) or (isinstance(value, str) and value in words)
            ):
                found = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
                raise InputError(
                    f"`{name}` is needed for new rows too, so it takes a function of a table, or {wanted}, not {found}."
                )


class Fitted:
    """`perturbed` makes further versions from the plain outputs, and each then stands `copies` times."""

    def __init__(
        self,
        task: Task,
        kinds: Kinds,
        copies: int = 1,
        perturbed: Callable[[Tensor], Iterable[Tensor]] | None = None,
    ) -> None:
        raw = Game(task.box).evaluate(task.rows)
        self.spread, self._kinds = raw.std(0, correction=0), kinds
        self._learnt: _LearntErrors | None = None
        if kinds.difficulty == "forest":
            # Rows that set the difficulty cannot also give residuals, or the coverage would be lost.
            count = min(len(raw) // 2, _MOST_REFERENCES)
            is_reference = to_device(
                stream(task.seed, "difficulty").permutation(len(raw)) < count, raw
            )
            self._learnt = _LearntErrors(task.part(is_reference), raw[is_reference])
            task, raw = task.part(~is_reference), raw[~is_reference]
        self.task = task
        self._groups = (
            None if kinds.groups is None else Groups(self._group_labels(task.rows), len(raw))
        )
        self._context, self._raw = self.context(task.rows), raw
        self.group_count = 1 if self._groups is None else len(self._groups.names)
        versions = chain([raw.expand(copies, -1, -1)], perturbed(raw) if perturbed else ())
        self.calibrator = task.calibrator(versions, self._context, self.group_count)

    @cached_property
    def cautions(self) -> list[str]:
        task = self.task
        if not task.is_plain_regression:
            return checks.on_probabilities(
                task.y, [] if task.box.classes is None else task.box.classes.tolist()
            )
        sizes = np.bincount(self._context.group.cpu().numpy()).tolist()
        return checks.on_intervals(
            sizes, None if self._groups is None else self._groups.names, task.confidence
        )

    @cached_property
    def notes(self) -> list[str]:
        task, count = self.task, len(self.task.y)
        promise = (
            f"The interval shows how much of the {count:,} calibration rows' evidence stands behind the "
            "probability. It is not a confidence interval for the true probability."
        )
        if task.is_plain_regression:
            within = "over rows" if self._groups is None else "within each group"
            promise = (
                f"The interval holds the true value for {task.confidence * 100:g}% of new rows, if they are like the "
                f"{count:,} calibration rows. That is an average {within}, not a promise for each kind of row."
            )
        notes = [promise]
        if task.box.classes is not None and len(task.box.classes) > 2:
            notes.append(_TOP_LABEL)
        return [*notes, *self.cautions, *task.dropped]

    def at_confidence(self, confidence: float) -> ValueCalibrator:
        """Plain regression's calibrator for another coverage."""
        errors = self.task.y - self._raw[:, self.task.output]
        return ValueCalibrator(Residuals(errors[None], self._context, self.group_count), confidence)

    def context(self, rows: Tensor, strict: bool = True) -> Context:
        """Unless `strict`, an unseen group is -1."""
        (difficulty, group), own = Context.plain(rows), self._kinds.difficulty
        if not len(rows):
            return Context(difficulty, group)
        if self._learnt is not None:
            difficulty = self._learnt(rows)
        elif callable(own):
            difficulty = checks.positive("difficulty", self._called(own, rows), len(rows)).to(
                rows.device
            )
        if self._groups is not None:
            group = to_device(
                self._groups.numbers(self._group_labels(rows), len(rows), strict), rows
            )
        return Context(difficulty, group)

    def _group_labels(self, rows: Tensor) -> Any:
        schema, groups = self.task.box.schema, self._kinds.groups
        if callable(groups):
            return self._called(groups, rows)
        position = schema.names.index(str(groups))
        codes, places = np.unique(rows[:, position].cpu().numpy(), return_inverse=True)
        return np.array(
            [schema.features[position].decode(code) for code in codes.tolist()], object
        )[places]

    @torch.no_grad()
    def _called(self, function: Callable[[Any], Any], rows: Tensor) -> Any:
        return function(as_table(self.task.box.schema, rows))


class _LearntErrors:
    """A row's difficulty is a forest's guess of its error, plus a little so that it is never 0."""

    def __init__(self, task: Task, raw: Tensor) -> None:
        from sklearn.ensemble import RandomForestRegressor  # It takes a second to import

        if not len(raw):
            raise InputError(
                'difficulty="forest" sets half of the calibration rows aside, and there is only one.'
            )
        errors, rows = (task.y - raw[:, task.output]).abs(), task.rows.cpu().numpy()
        forest = RandomForestRegressor(_TREES, min_samples_leaf=_LEAF_ROWS, random_state=0)
        forest.fit(rows, (errors / errors.mean()).nan_to_num(1.0).cpu().numpy())
        self._box = box_for(forest, rows, device=raw.device)

    def __call__(self, rows: Tensor) -> Tensor:
        return Game(self._box).evaluate(rows)[:, 0] + _FLOOR
