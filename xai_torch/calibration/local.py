"""`CalibratedExplainer`: weights and alternatives from setting one player at a time."""

import warnings
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.blocks import blocks_of
from xai_torch.calibration.bounds import BoundsLike
from xai_torch.calibration.conformal import Context
from xai_torch.calibration.perturbations import Perturbations
from xai_torch.calibration.reliability import Reliability, cross_validated, on_held_out
from xai_torch.calibration.results import (
    Alternatives,
    CalibratedExplanation,
    Predicted,
    weight_fields,
)
from xai_torch.calibration.task import Calibration, OfRows, Task
from xai_torch.calibration.venn_abers import rounding_limits, without_rounding
from xai_torch.core.explainer import Explainer
from xai_torch.core.game import Game
from xai_torch.core.players import PlayersLike
from xai_torch.data.layouts import Encoded, Table
from xai_torch.distributions.base import Distribution
from xai_torch.errors import InputError, require_choice
from xai_torch.models.bags import OneRow
from xai_torch.models.box import encode
from xai_torch.rules.conditions import describe_player
from xai_torch.rules.language import RulesLike

_BLOCK_SETTINGS = 2**18
_SET_TO = {
    "local": "the values that it takes in the calibration rows, by frequency",
    "factual": "values on the other side of the condition, or to the other levels by frequency",
}
_UNDER_RULES = (
    "Settings that break a rule do not count, and a feature that the rules leave no setting gets 0."
)
_WHAT_IF = (
    "An alternative is the mean calibrated prediction with that one feature spread over its new "
    "range, or at its new level. It says what the model would answer, not what a change would "
    "cause."
)


class CalibratedExplainer(Explainer):
    """Calibrates a model on rows that it was not trained on, and weighs each player.

    After Löfström et al., "Calibrated Explanations" (arXiv 2305.02305 and 2308.16245).

    Args:
        model: Any that `wrap` takes, or what it returns.
        X_cal, y_cal: The calibration rows and their labels.
        task: `"classification"` or `"regression"`; only a model with one output may need it.
        threshold: Explain a regressor's `P(y <= threshold)` instead of its value.
        confidence: The coverage of a regressor's interval.
        method: `"local"` compares a value with typical ones, `"factual"` with those beyond a cut.
        rules: Rules on values. The model never sees a row that breaks one.
        difficulty: What a regressor's intervals scale with. `"auto"` learns it from some of the
            rows, if there are 200 and their errors differ in size. Or `"forest"`, a function from
            a table to positive numbers, or None for one width.
        bounds: The least and the greatest possible label of a regressor, which no interval leaves.
            `"auto"` finds those of a count, an amount or a share, and None sets none.
        groups: For regression, a feature's name or a function from a table to labels. Each such
            Mondrian group is calibrated alone.
        players: Groups of columns, or an `xt.Players`. By default each feature is a player.
        baseline, distribution: What an absent player becomes, in place of its values in `X_cal`.
            `distribution="joint"` gives it values that are likely given the rest of the row.
        output, target, scale: As for `wrap` and `LogicSHAP`. Classifiers give probabilities.
        random_state: The seed of all draws.
        progress: Whether to show a bar. By default, in a terminal or notebook.

    Example:
        >>> explainer = xt.CalibratedExplainer(model, X, y)
        >>> explainer.explain(X[:2]).feature_intervals.shape
        torch.Size([2, 4, 2])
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
        progress: bool | None = None,
    ) -> None:
        if method == "fast":
            raise InputError("The fast method has a class of its own, FastCalibratedExplainer.")
        require_choice("method", method, list(_SET_TO))
        if method == "factual" and not (baseline is None and distribution is None):
            raise InputError(
                'method="factual" sets a feature to values beyond a cut, so it takes no `baseline` '
                'or `distribution`. Use method="local".'
            )
        self._task = Task(
            model,
            X_cal,
            y_cal,
            task,
            threshold=threshold,
            confidence=confidence,
            rules=rules,
            difficulty=difficulty,
            bounds=bounds,
            groups=groups,
            players=players,
            baseline=baseline,
            distribution=distribution,
            output=output,
            target=target,
            scale=scale,
            random_state=random_state,
        )
        super().__init__(self._task.game, self._task.tables, self._task.rows)
        self._perturbations = Perturbations(self._task, method)
        self._calibration = Calibration(self._task)
        for caution in self._calibration.cautions:
            warnings.warn(caution, stacklevel=3)

    def explain(self, rows: Table, target: Any = None) -> CalibratedExplanation:
        """Calibrate each row's prediction, and weigh its players.

        Args:
            rows: The rows to explain, with the same columns as `X_cal`.
            target: A class or output for this call: one, or one for each row.

        Returns:
            A `CalibratedExplanation`, whose `feature_weights` are `[n, players]`.
        """
        encoded = self._encode(rows)
        if self._task.needs_other_labels(target, len(encoded)):
            result: CalibratedExplanation = self._explain_by_target(Encoded(encoded), target)
            return result
        return weighed(self._calibration, self._perturbations, encoded, target, self._progress)

    def alternatives(self, rows: Table) -> Alternatives:
        """Ask what each row's prediction would be with one column changed, also one of a group.

        Args:
            rows: The rows to explain.

        Returns:
            `Alternatives`: for each number a range below the row's and one above, and each other
            level, with its calibrated prediction.
        """
        task, what_ifs = self._task, self._what_ifs
        found = shifts_of(self._calibration, what_ifs, self._encode(rows), None, self._progress)
        estimates = found.means[..., :3].masked_fill(~found.is_set[..., None], torch.nan)
        notes = [_WHAT_IF]
        if not self._game.players.is_identity:
            notes.append("A column of a group changes alone here, while the others stay.")
        if task.rules:
            notes.append("Changes that break a rule do not count.")
        names = task.box.schema.names
        return Alternatives(
            **found.predicted.fields(task, found.estimates),
            notes=(*notes, *self._calibration.notes),
            players=what_ifs.game.players,
            conditions=[one.text for one in what_ifs.all],
            features=[names[one.player] for one in what_ifs.all],
            applies=found.is_set,
            alternative_predictions=estimates[..., 1],
            alternative_intervals=estimates[..., ::2],
        )

    def reliability(self, X: Table | None = None, y: Any = None) -> Reliability:
        """Measure the expected calibration error, or a regressor's coverage.

        Args:
            X, y: Other labelled rows. Without them, the calibration rows are cross-validated.

        Returns:
            A `Reliability`, with the figures before and after calibration.
        """
        if (X is None) != (y is None):
            raise InputError("`reliability` takes rows together with their labels, or neither.")
        task = self._task
        if X is None:
            return cross_validated(task)
        rows, labels, _ = task.labelled(encode(task.box, X), y, "y", "held-out set")
        if rows.shape == task.rows.shape and rows.allclose(task.rows, 0, 0, equal_nan=True):
            raise InputError(
                "These are the calibration rows. Pass others, or none to cross-validate them."
            )
        return on_held_out(self._calibration, rows, labels)

    def _on_entries(self, one: OneRow) -> Self:
        """For one row of a bag. The calibration, which needs only scores, stays that of all."""
        other, task = copy(self), copy(self._task)
        task.box = other._box = one.box
        task.game = other._game = Game(one.box, target=task.target, baseline=Encoded(one.empty))
        other._perturbations, other._progress = Perturbations(task, "local"), False
        return other

    @cached_property
    def _what_ifs(self) -> Perturbations:
        if len(self._box.schema.shape) > 1 and not self._game.players.is_identity:
            raise InputError(
                "`alternatives` gives ranges of columns, and the regions of an image or a sequence "
                "have none. Use `explain`."
            )
        return Perturbations(self._task, "alternatives")


class Shifts(NamedTuple):
    """What the settings do to some rows: by player, or for alternatives by perturbation.

    Attributes:
        estimates: `[n, 4]` each row's low, point, high and uncalibrated prediction.
        means: `[n, owners, 4]` the mean change in each, or an alternative's new mean.
        is_set: `[n, owners]` whether any setting was possible. Where not, `means` is 0.
    """

    predicted: Predicted
    estimates: Tensor
    means: Tensor
    is_set: Tensor


def shifts_of(
    calibration: Calibration,
    perturbations: Perturbations,
    rows: Tensor,
    target: Any,
    progress: bool | None,
) -> Shifts:
    """A row keeps its difficulty and group while it is weighed. An alternative has its own."""
    task, draws, n = calibration.task, perturbations.draws, len(rows)
    players = torch.arange(len(perturbations.game.players), device=rows.device)
    is_what_if = perturbations.kind == "alternatives"
    owner = perturbations.parent if is_what_if else perturbations.player
    owners = len(perturbations.all) if is_what_if else len(players)
    is_needed = perturbations.game.used[perturbations.player] | is_what_if

    def calibrated(outputs: Tensor, targets: Tensor, context: Context) -> Tensor:
        triples = calibration.calibrator(outputs, targets, context)[:, 0]
        return torch.cat([triples, task.target.read(outputs, targets)[:, None]], 1)

    def shifted(row: Tensor, setting: Tensor) -> Tensor:
        """`[pairs, 5]` the four shifts times the setting's mass, and that mass."""
        masks = _at(perturbations.player, setting)[:, None] != players
        inputs = game.masked(_at(rows, row), masks, perturbations.background(setting)).flatten(0, 1)
        if draws > 1:
            row = row[:, None].expand(-1, draws).flatten()
        counts = task.rules.obeyed(inputs)
        if task.rules:
            inputs = torch.where(counts[:, None], inputs, rows[row])
        outputs = game.evaluate(inputs)
        outputs = without_rounding(outputs, _at(raw, row), _at(limits, row))
        around = context.at(row)
        if is_what_if:
            around = calibration.context(inputs, outputs, strict=False)
        found = calibrated(outputs, _at(targets, row), around)
        if not is_what_if:
            # An infinite end of an interval stays where it is.
            found = (found - _at(estimates, row)).nan_to_num(0.0)
        terms = torch.cat([found, torch.ones_like(found[:, :1])], 1)
        if task.rules or is_what_if:
            terms = torch.where((counts & (around.group >= 0))[:, None], terms, 0.0)
        if draws > 1:
            terms = terms.reshape(-1, draws, 5).sum(1)
        return terms * _at(perturbations.mass, setting)[:, None]

    def needed(block: slice) -> Tensor:
        return perturbations.apply_to(rows[block])[:, perturbations.parent] & is_needed

    def averaged(block: slice) -> tuple[Tensor, Tensor]:
        pairs, count = needed(block).nonzero(), len(rows[block])
        row, setting = pairs.T.contiguous()

        def step(units: Tensor) -> Tensor:
            return shifted(block.start + _at(row, units), _at(setting, units))

        terms = game.map(step, len(pairs), draws)
        sums = terms.new_zeros(count * owners, 5).index_add(0, row * owners + owner[setting], terms)
        sums = sums.reshape(count, owners, 5)
        return torch.where(sums[..., 4:] > 0, sums[..., :4] / sums[..., 4:], 0.0), sums[..., 4] > 0

    calls = n * (1 + draws * int(needed(slice(1)).sum()))
    with perturbations.game.job("Calibrated explanations", progress, calls) as game:
        raw, decisions = game.predictions(rows)
        targets = task.target.targets(decisions, target)
        context = calibration.context(rows, raw)
        limits = rounding_limits(task.box, raw, calibration.spread)
        estimates = calibrated(raw, targets, context)
        means = estimates.new_empty(n, owners, 4)
        is_set = estimates.new_empty(n, owners, dtype=torch.bool)
        for block in blocks_of(n, max(1, _BLOCK_SETTINGS // len(owner))):
            means[block], is_set[block] = averaged(block)
    return Shifts(Predicted(rows, raw, decisions, targets), estimates, means, is_set)


def _at(values: Tensor, positions: Tensor) -> Tensor:
    """`values[positions]`, which takes several times as long."""
    return values.index_select(0, positions)


def weighed(
    calibration: Calibration,
    perturbations: Perturbations,
    rows: Tensor,
    target: Any,
    progress: bool | None,
) -> CalibratedExplanation:
    """The `"local"` or `"factual"` explanation of encoded rows."""
    task, method = calibration.task, perturbations.kind
    found = shifts_of(calibration, perturbations, rows, target, progress)
    return CalibratedExplanation(
        **found.predicted.fields(task, found.estimates),
        **weight_fields(found.estimates, found.estimates[:, None, :3] + found.means[..., :3]),
        notes=(*_weight_notes(perturbations), *calibration.notes),
        players=task.game.players,
        uncalibrated_weights=0.0 - found.means[..., 3],
        method=method,
        conditions=_conditions(perturbations, rows) if method == "factual" else None,
    )


def _weight_notes(perturbations: Perturbations) -> list[str]:
    game = perturbations.game
    set_to = _SET_TO[perturbations.kind]
    if game.distribution is not None:
        set_to = game.distribution.description
    noun = "feature" if game.players.is_identity else "player"
    notes = [
        f"A weight is the calibrated prediction minus its mean with that one {noun} set to "
        f"{set_to}. Weights need not add up."
    ]
    if perturbations.draws > 1:
        notes.append(f"That mean is estimated from {perturbations.draws} draws.")
    if perturbations.has_groups:
        notes.append(
            "A player of several features takes them together from one calibration row. Where they "
            f"have over {perturbations.samples} combinations, a stratified sample of so many "
            "stands for them."
        )
    if game.rules:
        notes.append(_UNDER_RULES)
    return notes


def _conditions(perturbations: Perturbations, rows: Tensor) -> NDArray[Any]:
    """`[n, p]` the row's side of a number's cut, and else what the player is in the row."""
    schema, players = perturbations.game.box.schema, perturbations.game.players
    cells, applies = rows.cpu().numpy(), perturbations.apply_to(rows).cpu().numpy()
    texts = np.empty((len(cells), len(players)), object)
    is_open = np.ones(texts.shape, bool)
    for index, one in enumerate(perturbations.all):
        if one.opposite:
            is_cut = applies[:, index] & ~np.isnan(cells[:, players.features[one.player][0]])
            texts[is_cut, one.player] = one.opposite
            is_open[is_cut, one.player] = False
    for j in np.flatnonzero(is_open.any(0)).tolist():
        values = cells[:, players.features[j]][is_open[:, j]]
        distinct, places = np.unique(values, axis=0, return_inverse=True)
        words = [describe_player(schema, players, j, codes) for codes in distinct.tolist()]
        texts[is_open[:, j], j] = np.array(words, object)[places]
    return texts
