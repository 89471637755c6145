"""What `LogicSHAP.explain` and `compare` return."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.core.explanation import Explanation
from xai_torch.errors import InputError, printable
from xai_torch.ranks import rank_correlation
from xai_torch.rules.conditions import player_values, value_text
from xai_torch.wording import aligned, plus_minus, ranked, table

RESIDUAL, _INTEGRAL_ERROR = "left unassigned by the rules", "error of the integral"
_LEADERS = 3
# Less of the gap than this is rounding, not a residual.
_ROUNDING = 1e-12
_PRINTED_PLAYERS, _NAMED_RULES = 6, 2
NO_CHANGE = "The rules change no value by a visible amount."


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Explanation):
    """Shapley values, or integrated gradients.

    `base_values + values.sum(1) + residual == predictions`.

    Attributes:
        values: `[n, p]`, for `n` rows and `p` players.
        raw_values: `[n, p]` before the gap that membership rules open is shared out.
        stderr: `[n, p]` from the sampling of coalitions and of the background.
        base_values, predictions, residual: `[n]`.
        status: For each player `"ok"`, `"tied"`, `"no_pair"`, `"always_in"` or `"always_out"`.
        exact: Whether every feasible coalition was evaluated.
        design: The estimator: `"trees"`, `"permutations"`, `"enumeration"`, `"paired"`, `"flips"`
            or `"gibbs"`; for integrated gradients, `"gradients"`.
        convergence: The R-hat of Gibbs chains, which is near 1 if they agree; otherwise None.
        background_rows: How many rows or draws `base_values` is the average of.
        scale: `"raw"`, `"probability"` or `"sufficiency"`.
        quantity: What the values add up to, with `{}` for the target.
        refined: `[n, p]` from `two_stage`, which values are rule-aware.

    Example:
        >>> result = xt.LogicSHAP(model, X, background=10).explain(X[:3])
        >>> torch.allclose(result.base_values + result.values.sum(1), result.predictions)
        True
    """

    _weights = "values"

    values: Tensor
    raw_values: Tensor
    stderr: Tensor
    base_values: Tensor
    predictions: Tensor
    residual: Tensor
    status: list[str]
    exact: bool
    design: str
    convergence: float | None
    background_rows: int
    scale: str
    quantity: str
    refined: Tensor | None = None
    # What `base_values` is called in words.
    _start: str = "average"

    @property
    def _noun(self) -> str:
        """What one value is called."""
        return "integrated gradient" if self.design == "gradients" else "Shapley value"

    @property
    def _is_sure(self) -> Tensor:
        """`[n, p]` whether sampling leaves no doubt of a value's sign."""
        return self.values.abs() >= 2 * self.stderr

    @property
    def _error_share(self) -> Tensor:
        """`[n]` the standard errors' size over that of the values, which is near 1 for noise."""
        return torch.nan_to_num(self.stderr.norm(dim=-1) / self.values.norm(dim=-1), 0.0, 1.0)

    @property
    def _is_noise(self) -> Tensor:
        """`[n]` whether more of the values' sum of squares is error than not."""
        return self._error_share.square() > 0.5

    @property
    def _residual_name(self) -> str:
        return _INTEGRAL_ERROR if self.design == "gradients" else RESIDUAL

    def to_shap(self) -> Any:
        """Convert the values for shap's own plots. It needs the extra `shap`.

        Returns:
            A `shap.Explanation` with a column for each player. A group's `data` is NaN. Those
            plots add the values up, so any residual is one more column.
        """
        try:
            import shap
        except ImportError as error:
            raise ImportError(
                "to_shap() needs the package shap. Install it with `pip install shap`."
            ) from error

        batch, features = self._detached()._as_batch(), self.schema.features
        values, errors = batch.values.cpu().numpy(), batch.stderr.cpu().numpy()
        data = player_cells(batch)
        texts = player_values(self.schema, self.players, batch.rows)
        for player, (first, *others) in enumerate(self.players.features):
            if not others:
                codes = data[:, player].tolist()
                texts[:, player] = [value_text(features[first], code) for code in codes]
        texts[pd.isna(texts)] = ""
        names = self.feature_names
        if batch.residual.any():
            names = [*names, self._residual_name]
            values = np.c_[values, batch.residual.cpu().numpy()]
            data = np.c_[data, np.full(len(data), np.nan)]
            errors = np.c_[errors, np.zeros(len(data))]
            texts = np.c_[texts, np.full(len(data), "", object)]
        base = batch.base_values.cpu().numpy()
        explanation = shap.Explanation(
            values, base, data, texts, feature_names=names, error_std=errors
        )
        return explanation if self.rows.ndim == 2 else explanation[0]

    def recovery(self, truth: Any) -> pd.DataFrame:
        """Measure how the values agree with known true contributions.

        Args:
            truth: Numbers in the shape of `values`.

        Returns:
            A line for each row, with `relative_error`, `rank_correlation`, `same_sign` (the share
            of the truth's size that has it) and `same_top_3`.
        """
        try:
            known = truth if isinstance(truth, Tensor) else torch.tensor(np.array(truth, float))
        except (TypeError, ValueError) as error:
            raise InputError(f"truth must be numbers, one for each value: {error}.") from error
        if known.shape != self.values.shape:
            raise InputError(
                f"truth must have the values' shape {list(self.values.shape)}, "
                f"not {list(known.shape)}."
            )
        return agreement(torch.atleast_2d(self.values.detach()), torch.atleast_2d(known.detach()))

    def _describe(self) -> str:
        return self._listing("Contributions to", contributions(self, 6))

    def _listing(self, heading: str, lines: list[tuple[str, float, float]]) -> str:
        """One row's (label, value, standard error) lines, under what they add up to."""
        base, prediction = float(self.base_values), float(self.predictions)
        largest = max(abs(value) for _, value, _ in lines)
        cells = []
        for name, value, error in lines:
            remark = plus_minus(aligned(error, largest))
            cells.append((name, aligned(value, largest, signed=True), remark))
        start, end = (
            aligned(base, largest or prediction),
            aligned(prediction, largest or prediction),
        )
        quantity = self.quantity.format(self.target)
        heading = f"{heading} {quantity}, from the {self._start} {start} to {end}:"
        return f"{printable(heading)}\n{table(cells)}"

    def _frame(self) -> pd.DataFrame:
        frame = self._long_frame(value=self.values, raw_value=self.raw_values, stderr=self.stderr)
        frame = frame.assign(status=self.status * len(self))
        if self.refined is None:
            return frame
        return frame.assign(refined=self.refined.flatten().cpu().numpy())


def contributions(row: Attribution, most: int) -> list[tuple[str, float, float]]:
    """One row's largest (label, value, standard error), then the others' sum and any residual."""
    shown = row.schema.shown_features(row.rows)
    parts = np.array(row.player_labels(), object), row.values.tolist(), row.stderr.tolist()
    labels, values, errors = (np.asarray(part)[shown].tolist() for part in parts)
    lines = ranked(labels, values, errors, most)
    if row.residual:
        lines.append((row._residual_name, float(row.residual), 0.0))
    return lines


def player_cells(batch: Explanation) -> NDArray[np.float64]:
    """`[n, p]` each player's encoded value, and NaN for a player of several features."""
    members = batch.players.features
    cells = batch.rows[:, [features[0] for features in members]].cpu().numpy()
    return np.where([len(features) == 1 for features in members], cells, np.nan)


def close_gap(raw: Tensor, total: Tensor) -> Tensor:
    """Share out what `raw [..., p]` lacks of `total [...]`, in proportion to each value's size."""
    size = raw.abs()
    factor = (total - raw.sum(-1)) / size.sum(-1).where(size.sum(-1) > 0, 1.0)
    # Beyond ±1 a value would change its sign. What remains is the residual.
    return raw + factor.clamp(-1, 1)[..., None] * size


def residual_of(values: Tensor, base: Tensor, prediction: Tensor, rounding: float = 0.0) -> Tensor:
    """What the values lack of the gap, unless that is within the model's relative `rounding`."""
    residual = prediction - base - values.sum(1)
    size = prediction.abs() + base.abs() + values.abs().sum(1)
    return torch.where(residual.abs() > max(_ROUNDING, rounding) * size, residual, 0.0)


def agreement(values: Tensor, reference: Tensor) -> pd.DataFrame:
    """A line for each row of two `[n, p]`."""
    ours, theirs = values.cpu().numpy(), reference.cpu().numpy()
    leaders = [np.argsort(-np.abs(part), kind="stable")[:, :_LEADERS] for part in (ours, theirs)]
    with np.errstate(invalid="ignore", divide="ignore"):
        distance = np.linalg.norm(ours - theirs, axis=1)
        return pd.DataFrame(
            {
                "relative_error": np.where(
                    distance > 0, distance / np.linalg.norm(theirs, axis=1), 0.0
                ),
                "rank_correlation": rank_correlation(ours, theirs),
                "same_sign": (np.abs(theirs) * (ours * theirs > 0)).sum(1) / np.abs(theirs).sum(1),
                "same_top_3": (leaders[0][..., None] == leaders[1][:, None]).any(2).mean(1),
            }
        )


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Explanation):
    """The same game, background and budget, without the rules and with them.

    Attributes:
        ordinary, ruled: The Shapley values of the two sides.
        rules: Their texts.
        rule_features: For each rule, the players that it names.
        broken: `[n, rules]` the share of the ordinary game's masked inputs, or of its coalitions,
            that break each rule.
        impossible: `[n]` the share of its masked inputs that break any rule on values.
    """

    _weights = "change"

    ordinary: Attribution
    ruled: Attribution
    rules: list[str]
    rule_features: list[list[str]]
    broken: Tensor
    impossible: Tensor

    @property
    def change(self) -> Tensor:
        """`[n, p]` the values with the rules, less the ordinary ones."""
        return self.ruled.values - self.ordinary.values

    def _describe(self) -> str:
        labels = self.player_labels()
        before, after = self.ordinary.values.tolist(), self.ruled.values.tolist()
        largest = max(map(abs, [*before, *after]))

        def signed(value: float) -> str:
            return aligned(value, largest, signed=True)

        cells = [
            (labels[j], signed(before[j]), f"to {signed(after[j])}   {cause(self, j)}")
            for j in largest_changes(self, _PRINTED_PLAYERS)
        ]
        if self.ruled.residual:
            cells.append((RESIDUAL, signed(0), f"to {signed(float(self.ruled.residual))}"))
        quantity = printable(self.ruled.quantity.format(self.target))
        heading = f"Contributions to {quantity}, without the rules and with them:"
        body = [heading, table(cells)] if cells else [NO_CHANGE]
        return "\n".join(filter(None, [*body, impossible_wording(self)]))

    def _frame(self) -> pd.DataFrame:
        frame = self._long_frame(
            ordinary=self.ordinary.values, ruled=self.ruled.values, change=self.change
        )
        players = range(len(self.players))
        rules = ["; ".join(rules_behind(row, j)) for row in self for j in players]
        return frame.assign(rules=rules)


def largest_changes(row: Comparison, most: int) -> list[int]:
    """Players whose value moves by enough to show in print."""
    sizes, least = row.change.abs().tolist(), float(row.ordinary.values.abs().max()) / 500
    visible = [j for j, size in enumerate(sizes) if size > least]
    return sorted(visible, key=lambda j: -sizes[j])[:most]


def rules_behind(row: Comparison, player: int | None) -> tuple[str, ...]:
    """The rules that ordinary SHAP breaks, most often first; with a player, those that name it."""
    shares = row.broken.tolist()
    named = [
        i
        for i, names in enumerate(row.rule_features)
        if shares[i] and (player is None or row.feature_names[player] in names)
    ]
    return tuple(row.rules[i] for i in sorted(named, key=lambda i: -shares[i]))


def cause(row: Comparison, player: int) -> str:
    direct = rules_behind(row, player)
    if direct:
        rest = f" and {len(direct) - _NAMED_RULES} more" if len(direct) > _NAMED_RULES else ""
        return f"by {'; '.join(direct[:_NAMED_RULES])}{rest}"
    causes = []
    if rules_behind(row, None):
        causes.append("rules on other features")
    # Both sides have the same background rows, so only sampled coalitions add noise to a change.
    noise = 2 * torch.hypot(row.ordinary.stderr, row.ruled.stderr)[player]
    if not (row.ordinary.exact and row.ruled.exact) and row.change[player].abs() <= noise:
        causes.append("sampling")
    return f"by {' or '.join(causes)}" if causes else ""


def impossible_wording(row: Comparison) -> str:
    share = float(row.impossible)
    if not share:
        return ""
    amount = f"About {share:.0%}" if share >= 0.01 else "Under 1%"
    return f"{amount} of the rows that ordinary SHAP asks the model about are impossible."
