"""One column determines another: by a table of its values, by bands, or along a monotone curve."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from scipy.ndimage import median_filter
from torch import Tensor

from xai_torch.data.features import Feature
from xai_torch.data.levels import MIN_ROWS, is_identifier_name
from xai_torch.devices import to_device
from xai_torch.rules.tie import (
    MAX_CANDIDATES,
    MAX_EXCEPTIONS,
    Column,
    Flags,
    Floats,
    Indices,
    Tie,
    best_pairs,
    is_beyond_luck,
    screened_rows,
    surprise_needed,
)

# With more values than this, an amount or a customer's id that repeats is no key.
_MAX_KEYS = 100
_MAX_BANDS = 50
_MIN_BAND_ROWS = 3
_CODE_NAME = re.compile(r"zip|post(al|code)|code$", re.IGNORECASE)
_DATE_PARTS = {
    "month": ("month", "M"),
    "weekday": ("day_of_week", "D"),
    "day": ("day", "D"),
    "hour": ("hour", "h"),
}
_MAX_DATES, _MAX_PERIODS = 10, 200_000


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Lookup(Tie):
    """Where the first feature is from `lows[k]` to `highs[k]`, the second is `values[k]`.

    Attributes:
        shape: What holds between two ranges. In a `"table"` anything, between `"bands"` the value
            of either, and on a `"curve"` anything from one to the other.
        usual: For a key that is a category, the most common one with each distinct value.
        code_limit: The first code of the second feature that is an unseen level.
        whole: Whether each feature takes whole numbers only.
    """

    lows: Floats
    highs: Floats
    values: Floats
    shape: str
    usual: Floats | None
    code_limit: float
    whole: tuple[bool, bool]

    def holds(self, rows: Tensor) -> Tensor:
        key, value = (rows[..., j].double() for j in self.features)
        before, after = self._neighbours(key)
        left, right = self._values_beside(before, after)
        is_open = key.isnan() | value.isnan() | (value >= self.code_limit)
        is_open = is_open | (key < float(self.lows[0])) | (key > float(self.highs[-1]))
        if self.shape == "table":
            return is_open | (before != after) | (value == left)
        if self.shape == "bands":
            return is_open | (value == left) | (value == right)
        return is_open | ((value >= left.minimum(right)) & (value <= left.maximum(right)))

    def _neighbours(self, key: Tensor) -> tuple[Tensor, Tensor]:
        """The ranges before and after each key, which are the same if it lies in one."""
        key = key.contiguous()
        before = torch.searchsorted(to_device(self.lows, key), key, right=True) - 1
        after = torch.searchsorted(to_device(self.highs, key), key)
        return before.clamp(0, len(self.lows) - 1), after.clamp(0, len(self.lows) - 1)

    def _values_beside(self, before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        values = to_device(self.values, before)
        left, right = values[before], values[after]
        if self.shape != "bands":
            return left, right
        # A band of one value, such as an amount of 0, does not reach into the gap beside it.
        is_point = to_device(self.lows == self.highs, before)
        left = torch.where(is_point[before] & ~is_point[after], right, left)
        return left, torch.where(is_point[after] & ~is_point[before], left, right)

    def _proposed(self, rows: Tensor, j: int) -> Tensor:
        key, value = (rows[..., feature] for feature in self.features)
        is_key = j == self.features[0]
        proposed = self._key_for(key, value) if is_key else self._value_for(key)
        if self.whole[0 if is_key else 1]:
            proposed = proposed.round()
        return torch.where(self.holds(rows), rows[..., j], proposed)

    def _value_for(self, key: Tensor) -> Tensor:
        before, after = self._neighbours(key)
        left, right = self._values_beside(before, after)
        start, stop = to_device(self.highs, key)[before], to_device(self.lows, key)[after]
        way = torch.where(before == after, 0.0, (key - start) / (stop - start))
        if self.shape == "curve":
            return left.lerp(right, way)
        return torch.where(way > 0.5, right, left)

    def _key_for(self, key: Tensor, value: Tensor) -> Tensor:
        distinct, ranks = np.unique(self.values, return_inverse=True)
        known, count = to_device(distinct, key), len(ranks)
        rank = torch.searchsorted(known, value.contiguous()).clamp(max=len(distinct) - 1)
        if self.usual is not None:
            return to_device(self.usual, key)[rank]

        # Sorted by value and then by place, the nearest ranges with a value are neighbours.
        tags = to_device(np.sort(ranks * count + np.arange(count)), key)
        place = torch.searchsorted(tags, rank * count + self._neighbours(key)[1])
        found = tags[torch.stack([place - 1, place]).clamp(0, count - 1)]
        lows, highs = to_device(self.lows, key), to_device(self.highs, key)
        keys = key.maximum(lows[found % count]).minimum(highs[found % count])
        distances = torch.where(found // count == rank, (keys - key).abs(), math.inf)
        nearest = torch.where(distances[0] <= distances[1], keys[0], keys[1])
        if self.shape != "curve":
            return nearest

        below = (rank - 1).clamp(min=0)
        if self.values[0] < self.values[-1]:
            start, stop = highs[below], lows[rank]
        else:
            start, stop = lows[count - 1 - below], highs[count - 1 - rank]
        way = (value - known[below]) / (known[rank] - known[below])
        is_between = (value > known[below]) & (value < known[rank])
        return torch.where(is_between, start.lerp(stop, way), nearest)


def find_lookups(columns: list[Column]) -> Iterator[Lookup]:
    columns = [column for column in columns if len(column.distinct) > 1]
    if len(columns) < 2:
        return
    surprise = surprise_needed(len(columns) ** 2)
    by_calendar = list(_date_parts(columns, surprise))
    yield from by_calendar
    done = {tie.features for tie in by_calendar}
    for key, value in best_pairs(_screen(columns)):
        if (columns[key].position, columns[value].position) in done:
            continue
        tie = _fit(columns[key], columns[value], surprise)
        if tie is not None:
            yield tie


def _date_parts(columns: list[Column], surprise: float) -> Iterator[Lookup]:
    """Columns that follow from a date's month, weekday, day or hour, with a band for each one."""
    few = [column for column in columns if len(column.distinct) <= 31][:MAX_CANDIDATES]
    dates = [column for column in columns if column.feature.datetime]
    for date in dates[:_MAX_DATES]:
        for name, part, edges in _periods(date):
            places = np.searchsorted(edges, date.cells, "right").clip(1, len(part)) - 1
            cells = np.where(date.is_present, part[places], np.nan)
            parts = Column(date.position, Feature(name), cells)
            # Among few dates, a date's part says no more than the date does.
            if len(date.distinct) < 2 * len(parts.distinct):
                continue
            for value in few:
                table = None if value is date else _fit(parts, value, surprise, is_table=True)
                if table is None:
                    continue
                is_seen = np.isin(part, table.lows)
                yield replace(
                    table,
                    text=f"the {name} of {date.name} determines {value.name}",
                    determined=(value.position,),
                    lows=edges[:-1][is_seen],
                    highs=edges[1:][is_seen] - (1 if date.feature.whole else 1e-6),
                    values=table.values[np.searchsorted(table.lows, part[is_seen])],
                    shape="bands",
                    whole=(date.feature.whole, value.feature.whole),
                )


def _periods(date: Column) -> Iterator[tuple[str, Floats, Floats]]:
    """Each part's name, its value in each period of the column's span, and the periods' edges."""
    encoder = date.feature.datetime
    if encoder is None or encoder.is_duration:
        return
    first, last = encoder.times(date.distinct[[0, -1]]).dt.tz_localize(None)
    for name, (attribute, frequency) in _DATE_PARTS.items():
        start, stop = pd.Period(first, frequency), pd.Period(last, frequency) + 1
        if stop.ordinal - start.ordinal > _MAX_PERIODS or (encoder.in_days and name == "hour"):
            continue
        local = pd.period_range(start, stop).to_timestamp()
        edges = encoder.numbers(pd.Series(local))
        # A change of the clocks skips an hour or repeats it.
        is_real = ~np.isnan(edges)
        if is_real.sum() > 2:
            yield name, getattr(local, attribute).to_numpy(float)[is_real][:-1], edges[is_real]


def _screen(columns: list[Column]) -> Floats:
    """`[keys, values]` positive where, in the order of a key, a column seldom changes or turns."""
    count = screened_rows(len(columns), 5000)
    codes = np.stack([column.codes[:count] for column in columns], 1).astype(np.float32)
    codes[codes < 0] = np.nan
    differs = np.array([1 - ((one.counts / one.counts.sum()) ** 2).sum() for one in columns])
    are_numbers = np.array([column.is_number for column in columns])
    scores = np.zeros((len(columns), len(columns)))
    for j, key in enumerate(columns):
        order = np.argsort(codes[:, j], kind="stable")[: key.is_present[:count].sum()]
        steps = np.diff(codes[order], axis=0)
        if not key.is_number:
            steps = steps[steps[:, j] == 0]
        rises, falls = (steps > 0).sum(0), (steps < 0).sum(0)
        expected = (rises + falls + (steps == 0).sum(0)) * differs
        scores[j] = 0.25 - (rises + falls + 1) / (expected + 1)
        if key.is_number:
            turns = (np.minimum(rises, falls) + 1) / (rises + falls + 1)
            scores[j] = np.maximum(scores[j], are_numbers * (0.15 - turns))
        if key.is_number and _is_key(key):
            steps = abs(steps[steps[:, j] == 0])
            changes = ((steps > 0).sum(0) + 1) / ((steps >= 0).sum(0) * differs + 1)
            scores[j] = np.maximum(scores[j], 0.25 - changes)
    np.fill_diagonal(scores, 0)
    return scores


def _is_key(column: Column) -> bool:
    """Whether its values repeat as those of a category do, and unlike those of an id."""
    is_code = column.feature.whole and _CODE_NAME.search(column.feature.name)
    is_amount = column.is_number and not (column.feature.datetime or is_code)
    if len(column.distinct) > _MAX_KEYS and (is_amount or is_identifier_name(column.feature.name)):
        return False
    return bool(column.counts[column.counts >= MIN_ROWS].sum() >= 0.6 * column.counts.sum())


def _fit(key: Column, value: Column, surprise: float, is_table: bool = False) -> Lookup | None:
    is_known = key.is_present & value.is_present
    count = int(is_known.sum())
    if count < 2:
        return None
    keys, modes, sizes = _modes(key.codes[is_known], value.codes[is_known], len(value.distinct))
    expected = count - np.bincount(value.codes[is_known]).max()

    def is_sound(is_kept: Flags, rows: float, choices: int) -> bool:
        """`choices` counts the places that were picked to fit, each of which is a further try."""
        broken = count - sizes[is_kept].sum()
        needed = surprise + choices * math.log(count)
        is_rare = is_beyond_luck(broken, expected * rows / count, needed)
        return bool(is_rare and broken <= MAX_EXCEPTIONS * rows)

    if key.is_number and not (is_table or is_identifier_name(key.feature.name)):
        is_kept = _in_bands(modes, sizes)
        bands = len(_run_starts(modes[is_kept]))
        if 1 < bands <= min(_MAX_BANDS, len(keys) / 2) and is_sound(is_kept, count, bands - 1):
            return _lookup(key, value, keys[is_kept], modes[is_kept], "bands")
        if value.is_number and len(keys) > _MAX_BANDS:
            is_kept = max(_on_curve(modes), _on_curve(-modes), key=np.count_nonzero)
            if is_sound(is_kept, count, 1):
                return _lookup(key, value, keys[is_kept], modes[is_kept], "curve")
    # The first row with each key agrees with itself, so it shows nothing.
    if _is_key(key) and is_sound(np.ones(len(keys), bool), count - len(keys), 0):
        return _lookup(key, value, keys, modes, "table")
    return None


def _modes(keys: Indices, values: Indices, width: int) -> tuple[Indices, Indices, Indices]:
    """Each key in order, its most common value, and the number of rows that have both."""
    pairs, sizes = np.unique(keys * width + values, return_counts=True)
    order = np.lexsort((-sizes, pairs // width))
    best = order[_run_starts(pairs[order] // width)]
    return pairs[best] // width, pairs[best] % width, sizes[best]


def _run_starts(codes: Indices) -> Indices:
    return np.flatnonzero(np.diff(codes, prepend=-1))


def _in_bands(modes: Indices, sizes: Indices) -> Flags:
    """False for a key in a run of so few rows that they are exceptions."""
    starts = _run_starts(modes)
    is_long = np.add.reduceat(sizes, starts) >= _MIN_BAND_ROWS
    is_only_run = np.bincount(modes[starts])[modes[starts]] == 1
    return np.repeat(is_long | is_only_run, np.diff(starts, append=len(modes)))


def _on_curve(modes: Indices) -> Flags:
    """Which points to keep, so that they never fall."""
    # One stray high value would otherwise rule out all that follow it.
    smooth = np.pad(median_filter(modes, 7, mode="mirror"), 4, mode="edge")
    is_near = (modes >= smooth[:-8]) & (modes <= smooth[8:])
    is_near[:4] = modes[:4] <= smooth[8:12]
    is_near[-4:] = modes[-4:] >= smooth[-12:-8]
    highest = np.maximum.accumulate(np.where(is_near, modes, modes.min()))
    is_kept: Flags = is_near & (modes >= highest)
    return is_kept


def _lookup(key: Column, value: Column, keys: Indices, modes: Indices, shape: str) -> Lookup:
    starts = np.arange(len(keys)) if shape == "table" else _run_starts(modes)
    ends = np.append(starts[1:], len(keys)) - 1
    lows, highs = key.distinct[keys[starts]], key.distinct[keys[ends]]
    is_one_each = len(np.unique(modes)) == len(starts)
    if shape == "bands" and is_one_each and len(starts) <= 12 and not key.feature.datetime:
        # As in "65 and over", the outer bands have no end.
        lows[0] = -math.inf if lows[0] < highs[0] else lows[0]
        highs[-1] = math.inf if lows[-1] < highs[-1] else highs[-1]
    usual = None
    if not key.is_number:
        order = np.lexsort((-key.counts[keys], modes))
        usual = key.distinct[keys[order[_run_starts(modes[order])]]]

    is_mutual = is_one_each and len(starts) >= 0.9 * len(keys) and shape != "bands"
    is_mutual = is_mutual and (shape == "curve" or len(starts) == len(keys))
    if shape == "bands":
        text = f"{value.name} is a band of {key.name}"
    elif shape == "curve":
        text = f"{value.name} {'rises' if modes[0] < modes[-1] else 'falls'} with {key.name}"
        text += ", and follows from it"
    elif is_mutual:
        text = f"{key.name} and {value.name} determine each other"
    else:
        text = f"{key.name} determines {value.name}"
    return Lookup(
        features=(key.position, value.position),
        kind="determines",
        text=text,
        determined=(key.position, value.position) if is_mutual else (value.position,),
        lows=lows,
        highs=highs,
        values=value.distinct[modes[starts]],
        shape=shape,
        usual=usual,
        code_limit=value.code_limit,
        whole=(key.feature.whole, value.feature.whole),
    )
