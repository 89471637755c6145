"""`FastCalibratedExplainer`: one calibrator for each player, so a row costs one model call."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations, product
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pandas.api.types import is_list_like
from torch import Tensor

from xai_torch.calibration.bounds import BoundsLike
from xai_torch.calibration.local import shifts_of, weighed
from xai_torch.calibration.perturbations import Perturbations, is_irregular
from xai_torch.calibration.results import CalibratedExplanation, Predicted, weight_fields
from xai_torch.calibration.task import Calibration, OfRows, Task
from xai_torch.calibration.venn_abers import rounding_limits, without_rounding
from xai_torch.core.explainer import Explainer
from xai_torch.core.game import Game
from xai_torch.core.players import PlayersLike
from xai_torch.data.layouts import Encoded, Table
from xai_torch.devices import to_device
from xai_torch.distributions.base import Distribution, completed
from xai_torch.distributions.draws import stream
from xai_torch.errors import (
    InputError,
    ModelError,
    listing,
    require_choice,
    require_count,
    require_number,
)
from xai_torch.narrowing import narrowed
from xai_torch.progress import progress_bar
from xai_torch.ranks import rank_correlation

Weights = NDArray[np.float64]
_MAX_COPIES = 100
_NOISE_TYPES = ("uniform", "gaussian")
_TUNING_SEEDS, _MIN_TUNING_ROWS, _MAX_TUNING_ROWS = 3, 40, 2000
# Scores this near the best are as good, so fewer copies win.
_AS_GOOD = 0.02
_LIMIT = (
    "Fast weights depend on a row only through the model's score. They rank features over many "
    'rows; to explain one row, use CalibratedExplainer ("local").'
)


class FastCalibratedExplainer(Explainer):
    """Weighs a player by how calibration changes when it is noise in the calibration rows.

    After Löfström et al., "Fast Calibrated Explanations" (arXiv 2410.21129). That needs a
    probability. A regressor without a `threshold` gets the `"local"` weights of
    `CalibratedExplainer`, on which the noise has no effect.

    Args:
        model, X_cal, y_cal, task, threshold, confidence: As for `CalibratedExplainer`.
        difficulty, bounds: Likewise, for a regressor without a `threshold`.
        perturbation_factor: How many noisy copies of the calibration rows to make.
        noise_type: `"uniform"`, within `severity` times a number's range, or `"gaussian"`, with
            `severity` times its standard deviation. Categories and groups are permuted instead,
            and so are numbers with a very frequent value or a heavy tail.
        severity: The size of the noise.
        baseline, distribution: What a player becomes in those copies, in place of noise.
            `distribution="joint"` gives it values that are likely given the rest of the row.
        players, output, target, scale, random_state, progress: As for `CalibratedExplainer`.

    Attributes:
        tuning: From `tune`, a line for each setting that was tried, the chosen one first.

    Example:
        >>> xt.FastCalibratedExplainer(model, X, y).explain(X).feature_weights.shape
        torch.Size([200, 4])
    """

    tuning: pd.DataFrame | None = None

    def __init__(
        self,
        model: Any,
        X_cal: Table,
        y_cal: Any,
        task: str | None = None,
        *,
        threshold: float | None = None,
        confidence: float = 0.9,
        difficulty: OfRows = "auto",
        bounds: BoundsLike = "auto",
        perturbation_factor: int = 5,
        noise_type: str = "uniform",
        severity: float = 0.5,
        players: PlayersLike = None,
        baseline: Any = None,
        distribution: str | Distribution | None = None,
        output: str | None = None,
        target: Any = None,
        scale: str = "raw",
        random_state: int = 0,
        progress: bool | None = None,
    ) -> None:
        noise = _Noise(perturbation_factor, noise_type, severity)
        self._task = Task(
            model,
            X_cal,
            y_cal,
            task,
            threshold=threshold,
            confidence=confidence,
            difficulty=difficulty,
            bounds=bounds,
            players=players,
            baseline=baseline,
            distribution=distribution,
            output=output,
            target=target,
            scale=scale,
            random_state=random_state,
        )
        super().__init__(self._task.game, self._task.tables, self._task.rows)
        self._notes = _fast_notes(self._task)
        self._perturbations = None
        if self._task.is_plain_regression:
            # Noise only widens the residuals, alike for every row, so it tells no rows apart.
            self._perturbations = Perturbations(self._task, "local")
            self._calibration = Calibration(self._task)
        else:
            self._calibration = noise.calibration(self._task, random_state, progress)
        for caution in self._calibration.cautions:
            warnings.warn(caution, stacklevel=3)

    @classmethod
    def tune(
        cls,
        model: Any,
        X_cal: Table,
        y_cal: Any,
        task: str | None = None,
        *,
        perturbation_factor: int | Sequence[int] = (1, 3, 5, 10),
        noise_type: str | Sequence[str] = _NOISE_TYPES,
        severity: float | Sequence[float] = (0.25, 0.5, 1.0),
        progress: bool | None = None,
        **options: Any,
    ) -> Self:
        """Find the noise that is most stable over seeds and agrees best with `"factual"` weights.

        Args:
            model, X_cal, y_cal, task, progress, options: Those of the constructor.
            perturbation_factor, noise_type, severity: The values to try, in all combinations.

        Returns:
            The explainer with the best noise. Its `tuning` has the scores of all.
        """
        problem = Task(model, X_cal, y_cal, task, **options)
        choices: list[Any] = [perturbation_factor, noise_type, severity]
        choices = [values if is_list_like(values) else [values] for values in choices]
        scores = _tuning_scores(problem, [_Noise(*one) for one in product(*choices)], progress)
        best: Any = scores[["perturbation_factor", "noise_type", "severity"]].to_dict("records")[0]
        options = {**options, **best, "output": None, "progress": progress}
        explainer = cls(problem.box, X_cal, y_cal, task, **options)
        explainer.tuning = scores
        return explainer

    def explain(self, rows: Table, target: Any = None) -> CalibratedExplanation:
        """Calibrate each row's prediction, and weigh its players.

        Args:
            rows: The rows to explain, with the same columns as `X_cal`.
            target: A class or output for this call: one, or one for each row.

        Returns:
            A `CalibratedExplanation`, whose `method` is `"fast"`, or `"local"` for a plain value.
        """
        calibration, encoded = self._calibration, self._encode(rows)
        if self._task.needs_other_labels(target, len(encoded)):
            result: CalibratedExplanation = self._explain_by_target(Encoded(encoded), target)
            return result
        if self._perturbations is not None:
            return weighed(calibration, self._perturbations, encoded, target, self._progress)
        predicted, triples = _looked_up(calibration, encoded, target, self._progress)
        return CalibratedExplanation(
            **predicted.fields(self._task, triples[:, 0]),
            **weight_fields(triples[:, 0], triples[:, 1:]),
            notes=(*self._notes, *calibration.notes),
            players=self._game.players,
            uncalibrated_weights=None,
            method="fast",
        )

    def agreement(self, rows: Table) -> dict[str, float]:
        """Compare with `"factual"` weights, or under a baseline or distribution with `"local"`.

        Args:
            rows: The rows to compare them on.

        Returns:
            Spearman's correlation: `per_row` on average, and `overall` of the mean sizes.
        """
        encoded = self._encode(rows)
        if not len(encoded):
            raise InputError("`agreement` needs at least one row.")
        weights = self.explain(Encoded(encoded)).feature_weights.cpu().numpy()
        return agreement(weights, _weights_by("factual", self._task, encoded, self._progress))


def _fast_notes(task: Task) -> list[str]:
    players, distribution = task.game.players, task.game.distribution
    if distribution is not None:
        return [_LIMIT, f"In place of noise, a player takes {distribution.description}."]
    is_constant = (task.rows == task.rows[:1]).all(0) | task.rows.isnan().all(0)
    varies = players.any(~is_constant).tolist()
    names = [name for name, is_varied in zip(players.names, varies, strict=True) if not is_varied]
    if not names:
        return [_LIMIT]
    cause = "These never vary in the calibration rows, so they weigh 0 for any value"
    return [_LIMIT, f"{cause}: {listing(names)}."]


@dataclass(frozen=True)
class _Noise:
    perturbation_factor: int
    noise_type: str
    severity: float

    def __post_init__(self) -> None:
        require_count("perturbation_factor", self.perturbation_factor, 1, _MAX_COPIES)
        require_choice("noise_type", self.noise_type, _NOISE_TYPES)
        require_number("severity", self.severity, "[0, inf)")

    def calibration(self, task: Task, seed: int, progress: bool | None) -> Calibration:
        """Version 0 is of the rows as they are, and version `1 + j` has noise in player `j`."""
        if task.difficulty is not None:
            raise InputError(
                "The fast method takes no `difficulty` together with a `threshold`. Use "
                "CalibratedExplainer."
            )
        used = task.game.used.tolist()
        calls = len(task.rows) * sum(used) * self.perturbation_factor

        def versions(plain: Tensor) -> Iterator[Tensor | None]:
            limits = rounding_limits(task.box, plain, plain.std(0, correction=0))
            narrow, rows = game, task.rows
            if game.distribution is None and game.players.is_identity:
                narrow, columns = narrowed(game)
                rows = rows[:, columns]
            for player, is_used in enumerate(used):
                if is_used:
                    noisy = self._outputs(narrow, rows, player, stream(seed, "noise", player))
                    yield without_rounding(noisy, plain, limits)
                else:
                    yield None

        with task.game.job("Calibrating each feature", progress, calls) as game:
            return Calibration(task, self.perturbation_factor, versions)

    def _outputs(
        self, game: Game, rows: Tensor, player: int, random: np.random.Generator
    ) -> Tensor:
        """`[copies, rows, outputs]`."""
        n, count = len(rows), len(rows) * self.perturbation_factor
        mask = torch.arange(len(game.players), device=rows.device)[None] != player
        features = game.players.features[player]
        # `samples[sources[unit]]` is a unit's background: one value, or a whole row.
        sources = torch.arange(count, device=rows.device)
        if game.distribution is not None:
            present = game.players.expand(mask).expand_as(rows)
            seeds = random.integers(2**63, size=self.perturbation_factor).tolist()
            copies = [
                completed(game.distribution, game.box.schema, rows, present, s) for s in seeds
            ]
            samples = torch.cat(copies)
        elif len(features) > 1:
            samples, sources = rows, to_device(random.permutation(count) % n, rows)
        else:
            samples = self._noisy_column(game, rows, features[0], random)[:, None]

        def step(units: Tensor) -> Tensor:
            inputs = game.masked(rows[units % n], mask, samples[sources[units], None])
            return game.evaluate(inputs[:, 0])

        try:
            return game.map(step, count).reshape(self.perturbation_factor, n, -1)
        except ModelError as error:
            if game.distribution is not None or len(features) > 1:
                raise
            raise ModelError(
                f"{error}\nThe fast method had put noise into {game.players.names[player]!r}, "
                "which can leave its range. Lower `severity`, or use CalibratedExplainer."
            ) from error

    def _noisy_column(
        self, game: Game, rows: Tensor, position: int, random: np.random.Generator
    ) -> Tensor:
        feature, column = game.box.schema.features[position], rows[:, position]
        present = column[~column.isnan()]
        values = column.repeat(self.perturbation_factor)
        count = len(values)
        # Noise sized by the range or deviation would swamp an irregular column, or not move a flag.
        is_discrete = feature.is_discrete or not len(present)
        if is_discrete or is_irregular(present.cpu().numpy()):
            return values[to_device(random.permutation(count), rows)]
        if len(present) < len(column):
            # Noise cannot move a missing value, so those change rows, as a category's levels do.
            is_missing = values.isnan()
            others = present[to_device(random.integers(len(present), size=count), rows)]
            values = torch.where(is_missing, others, values)
            values[is_missing[to_device(random.permutation(count), rows)]] = torch.nan
        if self.noise_type == "gaussian":
            noise = to_device(random.normal(size=count), rows) * present.std(correction=0)
        else:
            noise = to_device(random.uniform(-1, 1, count), rows) * (present.max() - present.min())
        noise = self.severity * noise
        return values + (noise.round() if feature.whole else noise)


def _looked_up(
    calibration: Calibration, rows: Tensor, target: Any, progress: bool | None
) -> tuple[Predicted, Tensor]:
    """The model's answers, and `[n, 1 + p, 3]` every calibrator's answer to them."""
    task = calibration.task
    with task.game.job("Calibrated weights", progress, len(rows)) as game:
        raw, decisions = game.predictions(rows)
        targets, context = task.target.targets(decisions, target), calibration.context(rows, raw)

        def step(units: Tensor) -> Tensor:
            triples: Tensor = calibration.calibrator(raw[units], targets[units], context.at(units))
            return triples

        # Eight lookups take about the memory of one model input.
        triples = game.map(step, len(raw), (1 + len(game.players) + raw.shape[1]) // 8)
    return Predicted(rows, raw, decisions, targets), triples


def _weights_by(method: str, task: Task, rows: Tensor, progress: bool | None = False) -> Weights:
    shifts = shifts_of(Calibration(task), Perturbations(task, method), rows, None, progress)
    return -shifts.means[..., 1].cpu().numpy()


def agreement(one: Weights, other: Weights) -> dict[str, float]:
    """Spearman's correlation of each row's weights on average, and that of the mean sizes.

    Weights that are all alike order nothing, so they count as 0.
    """
    sizes = [np.abs(weights).mean(0, keepdims=True) for weights in (one, other)]
    correlations = {
        "per_row": rank_correlation(_with_ties(one), _with_ties(other)),
        "overall": rank_correlation(*map(_with_ties, sizes)),
    }
    return {name: float(np.nan_to_num(values).mean()) for name, values in correlations.items()}


def _with_ties(weights: Weights) -> Weights:
    """A calibrator's steps make many weights equal, and the order of a sum must not rank those."""
    largest = np.where(np.isfinite(weights), np.abs(weights), 0).max(1, keepdims=True)
    tied: Weights = (weights / np.where(largest > 0, largest, 1)).round(9)
    return tied


def _tuning_scores(task: Task, noises: Sequence[_Noise], progress: bool | None) -> pd.DataFrame:
    """A line for each noise, the best first. A quarter of the rows is held out to score it."""
    if not noises or len(task.y) < _MIN_TUNING_ROWS:
        raise InputError(
            f"Tuning needs a value of each option, and {_MIN_TUNING_ROWS} calibration rows. "
            f"There are {len(task.y)}."
        )
    task = task.thinned(_MAX_TUNING_ROWS)
    is_held_out = task.folds(4, "tuning") == 3
    rows, task = task.rows[is_held_out], task.subset(~is_held_out)
    factual = _weights_by("factual", task, rows)
    # Plain regression gets these, whatever the noise.
    local = _weights_by("local", task, rows) if task.is_plain_regression else None

    def fast_weights(noise: _Noise, seed: int) -> Weights:
        if local is not None:
            return local
        points = _looked_up(noise.calibration(task, seed, False), rows, None, False)[1][..., 1]
        return (points[:, :1] - points[:, 1:]).cpu().numpy()

    lines = []
    with progress_bar("Tuning", len(noises), progress, "settings") as bar:
        for noise in noises:
            runs = [fast_weights(noise, task.seed + run) for run in range(_TUNING_SEEDS)]
            stability = np.mean([agreement(*pair)["per_row"] for pair in combinations(runs, 2)])
            agreed = pd.DataFrame([agreement(run, factual) for run in runs]).mean()
            score = (stability + agreed.mean()) / 2
            lines.append({**asdict(noise), "stability": stability, **agreed, "score": score})
            bar.update()
    frame = pd.DataFrame(lines).sort_values("score", ascending=False, kind="stable")
    cost = frame["perturbation_factor"].where(frame["score"] >= frame["score"].max() - _AS_GOOD)
    return frame.loc[cost.sort_values(kind="stable").index].reset_index(drop=True)
