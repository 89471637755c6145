"""Columns of text as numbers, times, booleans or categories, whether inferred or known."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xai_torch.data.features import LARGE, Feature
from xai_torch.data.level_hashes import level_hash
from xai_torch.data.levels import caseless_key, common_levels
from xai_torch.errors import InputError, listing
from xai_torch.io.tables import spellings
from xai_torch.io.tables.reader import Chunk, ParquetFile, TextFile, totals_error
from xai_torch.io.tables.spellings import MISSING, Notation, TextColumn
from xai_torch.wording import counted

_CODE = re.compile(r"[A-Z]{2}")
_MOSTLY = 0.9
_FEW_VALUES = 10
_SAMPLED_CELLS = 200
_SAMPLED_VALUES = 300
_MOST_UNIFIED = 255


class TypedTable:
    """A file's whole table. What is amiss in a column only matters once that is known to be used.

    Args:
        categorical: Columns whose text need not be numbers or times.
        has_model: The columns are for a model that exists. Then levels that are nearly the same
            stay apart, and a text file's dates stay text, as `read_csv` most likely gave them.

    Attributes:
        frame: A column that could not be typed is text.
    """

    def __init__(
        self,
        file: TextFile | ParquetFile,
        cells: Chunk,
        categorical: Collection[str] = (),
        has_model: bool = False,
    ) -> None:
        self._file = file
        self._categorical = categorical
        self._has_model = has_model
        self._errors: dict[str, InputError] = {}
        texts = {name: one for name, one in cells.columns.items() if isinstance(one, np.ndarray)}
        columns = [self._column(name, one, cells.lines) for name, one in texts.items()]
        numbers, times = self._figures(columns)
        consistent = [column for column in numbers.values() if column.is_read.all(1).any()]
        self._notation = Notation(consistent, times.values(), file.reading, file.delimiter)
        typed = dict(cells.columns)
        for column in columns:
            try:
                found = None
                if column.name in numbers:
                    found = self._numbers(numbers.pop(column.name))
                elif column.name in times:
                    found = self._times(times.pop(column.name))
                typed[column.name] = self._levels(column) if found is None else found
            except InputError as error:
                typed[column.name] = column.spread(column.values.tolist())
                self._errors[column.name] = error
        self.frame = frame = pd.DataFrame(typed, copy=False)
        if file.reading.footer is None and len(frame) > 3:
            numeric = [name for name, one in frame.items() if one.dtype.kind in "fi"]
            filled = [name for name in numeric if np.isfinite(frame[name].to_numpy(float)[-1])]
            sums = [name for name in filled if _ends_in_its_sum(frame[name].to_numpy(float))]
            if sums and 2 * len(sums) >= len(filled):
                raise totals_error(file.path, cells.lines[-1], f"it sums {listing(sums, 5)}")

    def require_typed(self, columns: Iterable[str]) -> None:
        for name in filter(self._errors.__contains__, columns):
            raise self._errors[name]

    def notes_on(self, columns: Iterable[str]) -> list[str]:
        """Those on the file as a whole, and those on these columns."""
        return self._file.notes + [note for name in columns for note in self._notation.notes[name]]

    def _column(self, name: str, cells: NDArray[Any], lines: Sequence[int]) -> TextColumn:
        column = TextColumn.of(
            name, cells, lines, (MISSING - {"NA"}) | {*self._file.reading.missing}
        )
        # Among regions or countries, NA is North America or Namibia.
        keeps_na = _are_codes(column) and not self._has_model
        return column if keeps_na else column.without(column.values == "NA")

    def _figures(
        self, columns: list[TextColumn]
    ) -> tuple[dict[str, TextColumn], dict[str, TextColumn]]:
        """Those that are mostly numbers, and mostly times, without their placeholders."""
        numbers, times = {}, {}
        keeps_dates = self._has_model and self._file.delimiter
        for column in columns:
            is_missing = column.placeholders()
            texts = column.values
            # Beside a few numbers, a word is rather one more level.
            if len(texts) <= _FEW_VALUES:
                is_missing &= ~(np.strings.isalpha(texts) & (np.strings.str_len(texts) > 3))
            figures = column.without(is_missing)
            present = figures.codes[figures.codes >= 0]
            sample = figures.values[present[:: 1 + len(present) // _SAMPLED_CELLS]].tolist()
            may_be_times = sample and not (keeps_dates or column.name in self._categorical)
            if _are_mostly_numbers(sample):
                numbers[column.name] = figures
            elif may_be_times and spellings.share_of_times(sample) >= _MOSTLY:
                times[column.name] = figures
        return numbers, times

    def _numbers(self, column: TextColumn) -> "pd.Series[Any] | None":
        """None for a column that is text after all."""
        is_categorical = column.name in self._categorical
        units = column.parsed[1]
        if not column.is_read.all(1).any() or len(units) > 1:
            if not is_categorical:
                self._refuse_spoilt_numbers(column)
            return None
        if is_categorical and any(re.match(r"0\d", text) for text in column.values.tolist()):
            return None
        decimal = self._notation.decimal(column)
        values = column.numbers(decimal)
        if np.isnan(values).any():
            raise spellings.ambiguous_decimal(column, np.isnan(values))
        if (np.abs(values) >= LARGE).any():
            ids = _long_integers(column, decimal) if self._has_model else None
            # Long codes stay text if some would become the same float.
            is_lossy = len(np.unique(values)) < len(values)
            if ids is not None or (is_lossy and np.strings.isdigit(column.values).all()):
                return ids
        elif (values % 1 == 0).all():
            values = values.astype(np.int64)
        if units == {"%"}:
            self._notation.note(column, "is read as fractions: 12% is 0.12")
        return column.spread(values)

    def _refuse_spoilt_numbers(self, column: TextColumn) -> None:
        """Unless they are more likely a category or an identifier, which gets a note."""
        distinct, rows = len(column.values), len(column.codes)
        is_text = ~column.is_read[(column.is_read @ column.counts).argmax()]
        outcome = "so it is read as a category, although most of it is numbers"
        if np.average(column.is_read.any(0), weights=column.counts) < _MOSTLY:
            if not _FEW_VALUES < distinct <= rows / 2:
                return
        elif not is_text.any():
            units = listing(sorted(column.parsed[1]))
            raise _mend(column, f"Column {column.name!r} mixes the units {units}")
        elif distinct > _FEW_VALUES:
            if distinct < rows or not spellings.is_serial(column.numbers(".")[~is_text]):
                raise _mend(column, f"{column.cell(is_text)}, but looks like numbers otherwise")
            outcome = "but otherwise numbers the rows, so it is read as an identifier"
        self._notation.note(column, f"has text in line {column.line(is_text)}, {outcome}")

    def _times(self, column: TextColumn) -> "pd.Series[Any]":
        texts = column.values.tolist()
        years, has_zones = spellings.years_and_zones(texts)
        times = spellings.parse_times(texts, self._notation.day_first(column), years, has_zones)
        if times.hasnans:
            raise _mend(column, f"{column.cell(times.isna())}, which is no date like its others")
        if years:
            span = f"from {times.min().year} to {times.max().year}"
            self._notation.note(column, f"has two-digit years, and is read as running {span}")
        if has_zones:
            self._notation.note(column, "has times in several zones, and is read in UTC")
        return column.spread(times)

    def _levels(self, column: TextColumn) -> "pd.Series[Any]":
        texts = column.values.tolist()
        if not texts:
            return column.spread(np.zeros(0))
        if "NA" in texts:
            text = "is read with NA as a code like the others. If it is not, pass --missing NA"
            self._notation.note(column, text)
        if len(texts) <= _FEW_VALUES and set(map(str.lower, texts)) <= {"true", "false"}:
            return column.spread([text.lower() == "true" for text in texts])
        if self._has_model or column.name in self._categorical or len(texts) > _MOST_UNIFIED:
            return column.spread(texts)
        # Each takes the commonest spelling that differs only in case, spacing or a last point.
        keys = list(map(_level_key, texts))
        commonest = {keys[code]: texts[code] for code in column.counts.argsort(kind="stable")}
        unified = [commonest[key] for key in keys]
        levels = column.spread(unified)
        changes = {text: level for text, level in zip(texts, unified, strict=True) if text != level}
        if changes:
            common = common_levels(column.name, levels.value_counts().to_dict())
            shown = [f"{text!r} as {level!r}" for text, level in changes.items() if level in common]
            if len(shown) < len(changes):
                shown.append(f"{counted(len(changes) - len(shown), 'spelling')} as a commoner one")
            self._notation.note(column, f"is read with {listing(shown, 3)}")
        return levels


class KnownTypes:
    """Types the chunks of a file as known features. A bad cell spoils only its own row.

    Args:
        head, lines: The first cells of each feature, which settle the notation, and their lines.
        middles: For each feature of times, the middle of the bundle's own. A two-digit year is
            the one nearest to it, whatever the other rows are.
    """

    def __init__(
        self,
        file: TextFile | ParquetFile,
        features: Sequence[Feature],
        head: Mapping[str, Any],
        lines: Sequence[int],
        middles: Mapping[str, float] | None = None,
    ) -> None:
        self._flagged = set(file.reading.missing)
        self._missing = MISSING | self._flagged
        self._levels = {one.name: _levels_by_text(one, bool(file.delimiter)) for one in features}
        numbers: list[TextColumn] = []
        times: list[TextColumn] = []
        for feature in features:
            if feature.levels is None or feature.level_numbers:
                cells = head[feature.name]
                column = self._figures(feature, [] if _is_typed(feature, cells) else cells, lines)
                column = column.without(np.arange(len(column.values)) >= _SAMPLED_VALUES)
                (times if feature.datetime else numbers).append(column)
        notation = Notation(numbers, times, file.reading, file.delimiter)
        whole = {feature.name for feature in features if feature.whole}
        self._decimal = {one.name: notation.decimal(one, one.name in whole) for one in numbers}
        self._day_first = {one.name: notation.day_first(one) for one in times}
        self._years: dict[str, dict[str, int]] = {}
        encoders = {feature.name: feature.datetime for feature in features}
        for column in times:
            encoder, middle = encoders[column.name], (middles or {}).get(column.name)
            if encoder is None or encoder.is_duration or middle is None:
                continue
            centre = encoder.value(middle).year
            years = range(centre - 49, centre + 51)
            self._years[column.name] = {f"{year % 100:02}": year for year in years}
            short = spellings.years_and_zones(column.values.tolist())[0]
            found = sorted(year for text, year in self._years[column.name].items() if text in short)
            if found:
                ends = dict.fromkeys([found[0], found[-1]])
                examples = " and ".join(f"{year % 100:02} is {year}" for year in ends)
                rule = f"Each is read as the one nearest to the bundle's own dates, so {examples}"
                notation.note(column, f"has two-digit years. {rule}")
        self.notes = [note for notes in notation.notes.values() for note in notes]

    def typed(self, feature: Feature, cells: Any) -> tuple[Any, dict[int, str]]:
        """Numbers, or levels with None for a missing one; and what each other row has instead."""
        if feature.levels is not None:
            codes, distinct = pd.factorize(_objects(cells))
            levels = [self._level(feature, value) for value in distinct.tolist()]
            return np.fromiter([*levels, None], object)[codes], {}
        if _is_typed(feature, cells):
            if feature.datetime:
                return feature.datetime.numbers(pd.Series(_objects(cells))), {}
            return cells.to_numpy(np.float64, na_value=np.nan), {}
        column = self._figures(feature, cells, ())
        if feature.datetime is None:
            values = column.numbers(self._decimal[feature.name])
            has_comma = self._decimal[feature.name] == ","
            wanted = "a number with a decimal comma" if has_comma else "a number"
        else:
            values = self._times(feature, column.values)
            wanted = "a time with a clear day, month and year"
            wanted = "a duration such as 1:30:00" if feature.datetime.is_duration else wanted
        numbers = np.append(values, np.nan)[column.codes]
        # Whether an infinity is taken is for the model to say.
        rows = np.flatnonzero((column.codes >= 0) & np.isnan(numbers)).tolist()
        texts = {row: column.values[column.codes[row]][:60] for row in rows}
        return numbers, {row: f"{text!r}, not {wanted}" for row, text in texts.items()}

    def _figures(self, feature: Feature, cells: Any, lines: Sequence[int]) -> TextColumn:
        objects = _objects(cells)
        texts = [str(cell).strip() for cell in np.where(pd.isna(objects), "", objects)]
        column = TextColumn.of(feature.name, texts, lines, self._missing)
        return column.without(column.placeholders())

    def _level(self, feature: Feature, value: Any) -> Any:
        text = str(value).strip()
        if text in self._flagged:
            return None
        for spelling in (str(value), text):
            if spelling in self._levels[feature.name]:
                return self._levels[feature.name][spelling]
        if feature.hashes and not feature.level_numbers and level_hash(text) in feature.hashes:
            return text
        # pandas reads "None" as missing, so a model that does not know the word met it so.
        if text in self._missing or text == "None":
            return None
        if not feature.level_numbers:
            # `Feature.code` reads any other spelling.
            return text
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        decimal = self._decimal[feature.name] if isinstance(value, str) else "."
        number = float(spellings.parse_numbers([text])[0][spellings.DECIMALS.index(decimal), 0])
        if not np.isfinite(number):
            return None if spellings.PLACEHOLDER.fullmatch(text) else text
        if not number.is_integer():
            return number
        # A level that is a float was rounded, and one that is an integer has all its digits.
        whole = spellings.whole_number(text, decimal)
        return int(number) if whole is None or isinstance(feature.all_levels[0], float) else whole

    def _times(self, feature: Feature, texts: NDArray[Any]) -> NDArray[np.float64]:
        """No cell's value may depend on the others in its chunk."""
        assert feature.datetime is not None
        numbers = np.full(len(texts), np.nan)
        zones = np.array(list(map(spellings.zone_of, texts)))
        for zone in set(zones):
            if (zone == "duration") == feature.datetime.is_duration:
                alike = texts[zones == zone].tolist()
                years = self._years.get(feature.name, {})
                times = spellings.parse_times(alike, self._day_first[feature.name], years)
                numbers[zones == zone] = feature.datetime.numbers(times)
        return numbers


def _are_mostly_numbers(cells: list[str]) -> bool:
    """An infinity is one among numbers, and a word among words, so it has no say."""
    others = [cell for cell in cells if not spellings.INFINITE.fullmatch(cell)]
    if not others:
        return bool(cells)
    return bool(2 * np.isfinite(spellings.parse_numbers(others)[0]).any(0).sum() > len(others))


def _are_codes(column: TextColumn) -> bool:
    return len(column.values) > 2 and all(map(_CODE.fullmatch, column.values))


def _level_key(text: str) -> str:
    key = caseless_key(text).rstrip(".")
    # In a short code such as Ms or MS, the case is the meaning.
    return key if len(key) > 2 or key == "no" else text


def _long_integers(column: TextColumn, decimal: str) -> "pd.Series[Any] | None":
    """Whole numbers with all their digits; None for any other column."""
    texts = column.values.tolist()
    numbers = [spellings.whole_number(text, decimal) for text in texts]
    # With an exponent, it is a measurement.
    if None in numbers or any("e" in text.lower() for text in texts):
        return None
    integers = pd.Series(numbers)
    # Among NumPy's integers, a missing value would make floats of all.
    return column.spread(integers.convert_dtypes() if (column.codes < 0).any() else integers)


def _ends_in_its_sum(values: NDArray[np.float64]) -> bool:
    if np.isinf(values).any():
        return False
    above = np.nan_to_num(values[:-1])
    is_sum = np.isclose(values[-1], above.sum(), 1e-4, 0)
    return bool(is_sum and 2 * np.abs(above).max() < abs(values[-1]))


def _mend(column: TextColumn, cause: str) -> InputError:
    return InputError(
        f"{cause}. Mend it, name it as a missing value with --missing, or pass {column.name!r} to "
        "--categorical or --drop."
    )


def _is_typed(feature: Feature, cells: Any) -> bool:
    """Whether a Parquet file stores the column as the numbers or times that it should be."""
    kinds = "mM" if feature.datetime else "fiub"
    return isinstance(cells, pd.Series) and cells.dtype.kind in kinds


def _objects(cells: Any) -> NDArray[Any]:
    if not isinstance(cells, pd.Series):
        return np.asarray(cells, object)
    values = cells.array.__arrow_array__().to_pylist()  # type: ignore[attr-defined]
    hashable = (str(one) if isinstance(one, list | dict) else one for one in values)
    return np.fromiter(hashable, object)


def _levels_by_text(feature: Feature, is_text_file: bool) -> dict[str, Any]:
    """Each level by its own text, and by that without padding if it fits no other level."""
    exact = {str(level): level for level in feature.levels or ()}
    if is_text_file and len({text.lstrip(" ") for text in exact}) < len(exact):
        raise InputError(
            f"Some levels of {feature.name!r} differ only in leading spaces, which a text file "
            "loses. Use Parquet."
        )
    counts = Counter(map(str.strip, exact))
    unpadded = {text.strip(): level for text, level in exact.items() if counts[text.strip()] == 1}
    return unpadded | exact
