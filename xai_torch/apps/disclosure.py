"""Keeps the values of rows that a report does not explain out of its reasons and its recourse.

A range ends at a quantile or a tree's threshold, and a counterfactual starts from real rows. So
either may hold a value that only one person has.
"""

import math
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.abductive.contrast import Contrast
from xai_torch.abductive.explainer import PAXp
from xai_torch.abductive.result import Reasons
from xai_torch.apps.checks import row_hashes
from xai_torch.data.feature_box import differs
from xai_torch.data.features import Feature
from xai_torch.data.infinities import is_infinite
from xai_torch.data.levels import MAX_LISTED_LEVELS, MIN_ROWS, common_levels
from xai_torch.data.schema import Schema
from xai_torch.devices import to_device
from xai_torch.rules.conditions import RARE_VALUE
from xai_torch.verification.decision import decision_of
from xai_torch.viz.findings import WithheldContrast

Numbers = NDArray[np.float64]
Flags = NDArray[np.bool_]
_CHANGE_DIGITS, _MOST_DIGITS = 2, 16
# A number that shares five digits with a row's value, or is it in float32, shows that value.
_SAME, _FLOAT32 = 1e-5, 2e-7
# An end that lies within this share of the way to the next value only rounds its own.
_HUGS = 0.1


class _Column:
    """One feature's values in all rows that the report has seen, and in those that it explains."""

    def __init__(self, feature: Feature, codes: Numbers, explained: Numbers) -> None:
        self.feature = feature
        self._explained = explained
        self.ordered = np.sort(codes[_is_number(codes)])

    def rare_levels(self) -> list[int]:
        """The codes of those that may not be named."""
        name, levels = self.feature.name, self.feature.levels or ()
        counts = np.bincount(self.ordered.astype(int), minlength=len(levels))[: len(levels)]
        commonest = np.argsort(-counts, kind="stable")[:MAX_LISTED_LEVELS].tolist()
        listed = set(common_levels(name, {levels[code]: counts[code] for code in commonest}))
        # A yes or a no names nobody, and a column of many towns has more common ones than a list.
        has_more = bool(listed) and counts[commonest[-1]] >= MIN_ROWS
        if has_more or len(levels) <= 2:
            for code in np.flatnonzero(counts >= MIN_ROWS).tolist():
                listed.update(common_levels("", {levels[code]: counts[code]}))
        listed = set() if self.feature.is_free else listed
        own = set(self._explained.tolist())
        return [
            code
            for code, level in enumerate(levels)
            if not (code in own or level in listed or isinstance(level, bool))
        ]

    def is_telling(self, values: Numbers) -> Flags:
        """Whether each number is that of a few other rows, or lies among the few most extreme."""
        sizes = np.abs(np.where(_is_number(values), values, 0))
        extent = np.ptp(self.ordered) if len(self.ordered) else 0.0
        near = np.maximum(_SAME * sizes.clip(max=extent), _FLOAT32 * sizes)
        below = self.ordered.searchsorted(values - near)
        up_to = self.ordered.searchsorted(values + near, "right")
        is_rare = (below < up_to) & (up_to - below < MIN_ROWS)
        is_extreme = np.minimum(up_to, len(self.ordered) - below) < MIN_ROWS
        is_others = _is_number(values) & ~np.isin(values, self._explained)
        return np.asarray((is_rare | is_extreme) & is_others)

    def rounded(self, values: Numbers, starts: Numbers, is_further: bool = True) -> Numbers:
        """To two digits of the change, further from their `starts` or else nearer to them."""
        changes = np.where(_is_number(starts), values - starts, values)
        steps = 10 ** (np.floor(np.log10(np.abs(changes).clip(1e-300))) + 1 - _CHANGE_DIGITS)
        steps = np.sign(changes) * (steps.clip(1) if self.feature.whole else steps)
        nearest, moved = (
            self.stored(steps * way(values / np.where(steps, steps, 1)))
            for way in (np.round, np.ceil if is_further else np.floor)
        )
        return np.where(nearest == values, values, moved)

    def stored(self, values: Numbers) -> Numbers:
        """Products of a power of ten, without their noise, as the column holds them."""
        short = np.array([float(f"{value:.15g}") for value in values.tolist()])
        return short.astype(np.float32).astype(float) if self.feature.float32 else short


class Disclosure:
    """What may be written of the results on the `explained` rows, given all `seen` rows."""

    def __init__(self, schema: Schema, seen: list[Tensor], explained: Tensor) -> None:
        self._schema = schema
        self._columns: list[_Column] = []
        if schema.is_table:
            codes = _without_repeats(seen).T
            own = explained.cpu().numpy().T
            self._columns = list(map(_Column, schema.features, codes, own))

    def with_round_ends(self, reasons: Reasons, paxp: PAXp, contrast: Contrast) -> Reasons:
        """Telling ends moved between two values of the data, so every share stays as it is."""
        assert not (reasons.low is None or reasons.high is None or reasons._innermost is None)
        ends = torch.stack([reasons.low, reasons.high], -1).cpu().numpy()
        innermost = reasons._innermost.cpu().numpy().copy()
        # The counterfactuals stay outside, too.
        data = torch.cat([paxp._engine.data, contrast.witnesses]).cpu().numpy()
        is_span = ends[..., 0] < ends[..., 1]
        for j, column in enumerate(self._columns):
            if column.feature.levels is not None or not is_span[:, j].any():
                continue
            values = data[:, j]
            for side, sign in enumerate((-1, 1)):
                end, inside = ends[:, j, side], innermost[:, j, side]
                # A date may be written as the last value inside.
                is_telling = column.is_telling(end)
                if column.feature.datetime is not None:
                    is_telling |= column.is_telling(inside) & (end != np.floor(end))
                is_telling &= is_span[:, j] & _is_number(end) & _is_number(inside)
                for i in np.flatnonzero(is_telling):
                    beyond = np.min(sign * values[sign * values > sign * end[i]], initial=math.inf)
                    found = _round_end(column, sign * inside[i], sign * end[i], beyond)
                    if found is not None:
                        end[i] = inside[i] = sign * found
        low, high = to_device(ends, reasons.low).unbind(-1)
        return replace(reasons, low=low, high=high, _innermost=to_device(innermost, reasons.low))

    def written(self, local: dict[str, Any]) -> dict[str, Any]:
        """The results by their part, without what is still telling. The user's own stay whole."""
        local = dict(local)
        if "widened" in local:
            features = tuple(map(_without_rare_levels, self._columns))
            schema = replace(self._schema, features=features)
            local["widened"] = replace(local["widened"], schema=schema)
        if "contrast" in local:
            local["contrast"] = self._withheld(local["contrast"])
        return local

    def _withheld(self, contrast: Contrast) -> Contrast:
        # A changed region is copied from another input.
        is_withheld, players = contrast.mask, contrast.players
        if self._columns:
            is_withheld = players.any(to_device(self._is_telling(contrast), is_withheld))
        if not is_withheld.any():
            return contrast
        witnesses = contrast.rows
        if self._columns:
            witnesses = torch.where(players.expand(is_withheld), witnesses, contrast.witnesses)
        parts = {field.name: getattr(contrast, field.name) for field in fields(contrast)}
        parts |= {"witnesses": witnesses, "_witnesses": witnesses[:, None]}
        return WithheldContrast(**parts)

    def _is_telling(self, contrast: Contrast) -> Flags:
        """`[n, features]` of a table's changed values."""
        rows, points = contrast.rows.cpu().numpy(), contrast.witnesses.cpu().numpy()
        flags: Flags = differs(contrast.witnesses, contrast.rows).cpu().numpy()
        for j in np.flatnonzero(flags.any(0)):
            column, values = self._columns[j], points[:, j]
            if column.feature.levels is not None:
                flags[:, j] &= np.isin(values, column.rare_levels())
                continue
            flags[:, j] &= column.is_telling(values)
            if not column.feature.seen_only:
                chosen = np.flatnonzero(flags[:, j])
                flags[chosen, j] = column.rounded(values[chosen], rows[chosen, j]) != values[chosen]
        return flags


def with_round_changes(paxp: PAXp, contrast: Contrast) -> Contrast:
    """New numbers moved on to round ones, where the model, the rules and the ties allow.

    All are, and not only the telling ones, so that a report and a batch give a row one recourse.
    """
    schema = paxp._box.schema
    if not schema.is_table or schema.is_bag or paxp._by_entries:
        return contrast
    rows, points = contrast.rows.cpu().numpy(), contrast.witnesses.cpu().numpy().copy()
    inside = points.copy()
    is_changed = differs(contrast.witnesses, contrast.rows).cpu().numpy() & _is_number(points)
    for j in np.flatnonzero(is_changed.any(0)).tolist():
        column = _Column(schema.features[j], paxp._engine.data[:, j].cpu().numpy(), rows[:, j])
        if not column.feature.is_discrete and len(column.ordered):
            chosen = is_changed[:, j]
            values = column.rounded(points[chosen, j], rows[chosen, j])
            is_inside = (column.ordered[0] <= values) & (values <= column.ordered[-1])
            nearer = column.rounded(points[chosen, j], rows[chosen, j], is_further=False)
            inside[chosen, j] = np.where(is_inside, values, nearer)
            points[chosen, j] = np.where(is_inside, values, points[chosen, j])
    # A number at the end of the data's range can only be rounded back, which may undo the change.
    return _moved_to(paxp, _moved_to(paxp, contrast, points), inside)


def _moved_to(paxp: PAXp, contrast: Contrast, points: Numbers) -> Contrast:
    """With those of the `points` that are counterfactuals too."""
    moved = to_device(points, contrast.witnesses)
    tried = differs(moved, contrast.witnesses).any(1).nonzero()[:, 0]
    if not len(tried):
        return contrast
    game = paxp._engine.game.using()
    decision, possible = decision_of(game), game.possible(moved[tried])
    after = decision.outcomes(game, moved[tried], possible)
    holds = ~decision.agree(after, decision.outcomes(game, contrast.rows[tried]))
    holds = holds if possible is None else holds & possible
    for tie in paxp._engine.ties:
        holds &= tie.holds(moved[tried]) | ~tie.holds(contrast.witnesses[tried])
    kept, classes = tried[holds], contrast.counterfactual_class.copy()
    classes[kept.cpu().numpy()] = decision.decoded(after[holds])
    witnesses = contrast.witnesses.index_copy(0, kept, moved[kept])
    return replace(
        contrast,
        witnesses=witnesses,
        counterfactual_class=classes,
        _witnesses=witnesses[:, None],
        _classes=classes[:, None],
    )


def _without_repeats(tables: list[Tensor]) -> Numbers:
    """A row that serves in two tables is one person, and must not count as two."""
    rows = torch.cat([table.cpu() for table in tables])
    hashes = row_hashes(rows).to_numpy()
    source = pd.Series(np.repeat(range(len(tables)), list(map(len, tables))))
    return np.asarray(rows.numpy()[source == source.groupby(hashes).transform("min")])


def _is_number(codes: Numbers) -> Flags:
    return np.asarray(np.isfinite(codes) & ~is_infinite(codes))


def _round_end(column: _Column, inside: float, end: float, beyond: float) -> float | None:
    """The upper end with the fewest digits between two values of the data, if there is one.

    It stays within `end`, which may be a tree's threshold, unless that leaves no room.
    """
    is_tight = end - inside < _HUGS * (beyond - inside) < math.inf
    limit = (inside + beyond) / 2 if is_tight else end - _SAME * (end - inside)
    first = math.ceil(math.log10(max(abs(inside), abs(limit)) or 1))
    for exponent in range(first, -1 if column.feature.whole else first - _MOST_DIGITS, -1):
        step = 10.0**exponent
        found = float(column.stored(np.array([math.floor(limit / step) * step]))[0])
        if inside < found <= limit:
            return found
    return None


def _without_rare_levels(column: _Column) -> Feature:
    feature = column.feature
    if feature.levels is None or not (rare := set(column.rare_levels())):
        return feature
    levels = tuple(RARE_VALUE if k in rare else one for k, one in enumerate(feature.levels))
    unknown = tuple(level for level in feature.unknown_levels if level in levels)
    return replace(feature, levels=levels, unknown_levels=unknown)
