"""One column as the user would name it, and its values as float64 codes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from threading import Lock
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pandas.api import types
from torch import Tensor

from xai_torch.data.cells import column_of_cells, frozen, holds_collections
from xai_torch.data.datetimes import DatetimeEncoder
from xai_torch.data.infinities import decoded_number
from xai_torch.data.level_hashes import level_hash
from xai_torch.data.levels import MAX_LISTED_LEVELS, Spellings, common_levels, level_listing
from xai_torch.data.number_objects import SHORTEST, as_floats, cell_type_of, format_of
from xai_torch.errors import InputError, cell_error, listing

MAX_FEATURES = 2000
MAX_LEVELS = 10_000
# Texts of so many words on average are prose, and no names of levels.
_PROSE_WORDS = 3
_NUMBER_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}
_ADMITTING = Lock()
# From here on, two whole numbers may be the same float64.
LARGE = 2**53


@dataclass(frozen=True)
class Vocabulary:
    """The levels that a model's encoder knows of a column, and whether it refuses all others.

    They are `partial` if they were read from a tree's splits, which need not name every level.
    """

    levels: tuple[Any, ...] = ()
    closed: bool = False
    partial: bool = False


@dataclass(frozen=True)
class Feature:
    """A number, or a category whose code is the position of its level.

    Attributes:
        seen_only: The column may feed an Embedding, so no value may be made up for it.
        datetime: Makes numbers of a column of times.
        is_date_part: A table may lack it, as it follows from the column that its name holds.
        unseen: The codes of the further levels met so far, which follow those of `levels`. None if
            the model takes no others.
        unknown_levels: Those of `levels` that the data has, but that the model never met.
        common_levels: Those of `levels` that identify nobody. None where the levels are not from
            the data's cells.
        hashes: Those of the further levels that the model knows, though not by name (CatBoost).
            The first codes after those of `levels` are kept for them.
        cell_type: How the table holds a number, if as an object or as text (`number_objects`).
        is_free: Its levels are free text, collections, or the rows of a bag. So there may be any
            number of them, each is taken as it is spelt, and a new one is nothing unusual.
    """

    name: str
    levels: tuple[Any, ...] | None = None
    whole: bool = False
    float32: bool = False
    seen_only: bool = False
    datetime: DatetimeEncoder | None = None
    is_date_part: bool = False
    unseen: dict[Any, int] | None = field(default=None, compare=False)
    unknown_levels: tuple[Any, ...] = field(default=(), compare=False)
    common_levels: tuple[Any, ...] | None = field(default=None, compare=False)
    hashes: tuple[int, ...] = field(default=(), compare=False)
    cell_type: str | None = None
    is_free: bool = False

    @property
    def kind(self) -> str:
        return "numeric" if self.levels is None else "categorical"

    @property
    def is_discrete(self) -> bool:
        """Whether it is a category or an id, so that a number between two values means nothing."""
        return self.levels is not None or self.seen_only

    @property
    def all_levels(self) -> tuple[Any, ...]:
        """The level of each code, unseen ones included."""
        levels = self.levels or ()
        if not self.hashes:
            return (*levels, *list(self.unseen or ()))
        met = {code: level for level, code in list((self.unseen or {}).items())}
        codes = range(len(levels), 1 + max([len(levels) + len(self.hashes) - 1, *met]))
        # A code that no row has had yet gets a made-up level of the same type.
        is_text = any(isinstance(level, str) for level in levels)
        made_up = (f"(unnamed level {code})" if is_text else -(2**40) - code for code in codes)
        return (*levels, *map(met.get, codes, made_up))

    @property
    def level_numbers(self) -> list[float] | None:
        """`all_levels` of a category of numbers or booleans; None for text, and for a number."""
        if self.levels is None or not all(isinstance(level, Real) for level in self.all_levels):
            return None
        return [float(level) for level in self.all_levels]

    @property
    def listed_levels(self) -> list[Any]:
        """The levels that a message or a service may name."""
        levels = self.levels or ()
        if self.common_levels is None:
            return list(levels)
        return [level for level in levels if isinstance(level, bool) or level in self.common_levels]

    def level_listing(self, spell: Callable[[Any], str] = str) -> str:
        """`listed_levels` for a message, with a count of the others."""
        return level_listing(list(map(spell, self.listed_levels)), len(self.levels or ()))

    def encode(self, column: "pd.Series[Any]") -> NDArray[np.float64]:
        if self.levels is None:
            return self._numbers(column)
        if self.is_free and column.dtype.kind == "O":
            column = column_of_cells(map(frozen, column))
        positions, seen = pd.factorize(column)
        return np.array([*map(self.code, seen.tolist()), np.nan])[positions]

    def code(self, level: Any) -> int:
        """A level's code, also in another spelling."""
        known = self.known_code(level)
        return self.admit(level) if known is None else known

    def known_code(self, value: Any) -> int | None:
        """The code of the level that a value is, in any case, spacing or Unicode form; or None."""
        if value in self._codes:
            return self._codes[value]
        matches = [] if self.is_free else self._spellings.matches(value)
        if len(matches) > 1:
            raise _ambiguity(self.name, value, matches)
        return self._codes[matches[0]] if matches else None

    def is_unknown(self, codes: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Which codes stand for a level that the model never met."""
        if self.levels is None or self.is_free:
            return np.zeros(codes.shape, bool)
        return (codes >= len(self.levels) + len(self.hashes)) | np.isin(codes, self._unknown_codes)

    def decode(self, code: float) -> Any:
        """One value as the user wrote it; None if it is missing."""
        if np.isnan(code):
            return None
        if self.levels is not None:
            return (self.levels if code < len(self.levels) else self.all_levels)[int(code)]
        if self.datetime is not None:
            return self.datetime.value(code)
        code = decoded_number(code)
        return int(code) if self.whole and code.is_integer() else code

    def refusal(self, value: Any) -> InputError:
        return cell_error(
            f"Column {self.name!r} has the value {value!r}, which the model is not known to take. "
            f"Known values: {self.level_listing()}. If it does take it, give `data` a row or a "
            "category for it.",
            column=self.name,
        )

    def admit(self, value: Any) -> int:
        """The code of a level that `levels` lacks."""
        levels = self.levels or ()
        # The text "3" in a column of numbers is a mistake, not a new level.
        is_foreign = levels and isinstance(value, str) not in self._are_texts
        if self.unseen is None or is_foreign:
            raise self.refusal(value)
        if self.hashes and (hashed := level_hash(value)) in self.hashes:
            return self.unseen.setdefault(value, len(levels) + self.hashes.index(hashed))
        with _ADMITTING:
            return self.unseen.setdefault(value, len(levels) + len(self.hashes) + len(self.unseen))

    @cached_property
    def _codes(self) -> dict[Any, int]:
        return {level: code for code, level in enumerate(self.levels or ())}

    @cached_property
    def _are_texts(self) -> set[bool]:
        return {isinstance(level, str) for level in self.levels or ()}

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.levels or ())

    @cached_property
    def _unknown_codes(self) -> NDArray[np.float64]:
        known = [level for level in self.unknown_levels if level in self._codes]
        return np.array([self._codes[level] for level in known], np.float64)

    def _numbers(self, column: "pd.Series[Any]") -> NDArray[np.float64]:
        if not self.datetime and column.dtype.kind in "fiub":
            # Arrow keeps a NaN apart from a null, and both are missing values here.
            is_plain = isinstance(column.dtype, np.dtype)
            return column.to_numpy(np.float64) if is_plain else as_floats(column)
        if column.dtype.kind in ("fiub" if self.datetime else "mM"):
            numbers = np.full(len(column), np.nan)
        elif self.datetime:
            numbers = self.datetime.numbers(column)
        else:
            numbers = as_floats(column)
        unusable = np.isnan(numbers) & column.notna().to_numpy()
        if unusable.any():
            row = int(unusable.argmax())
            kind, remedy = ("times", "a time") if self.datetime else ("numbers", "a finite number")
            raise InputError(
                f"Column {self.name!r} holds {kind}, but row {row} has "
                f"{column.iloc[row : row + 1].tolist()[0]!r}. Use {remedy}, or NaN for a missing "
                "value."
            )
        return numbers


class Word(Feature):
    """A word of a text, with the levels False and True for absent and present."""


def infer_feature(
    name: str,
    column: "pd.Series[Any]",
    known: Sequence[Vocabulary] = (),
    reads_as: Literal["text", "number"] | None = None,
) -> Feature:
    """Text, bool and categorical columns are categories, and so is any with `known` levels.

    Args:
        reads_as: What the model is known to make of a column of text.
    """
    if isinstance(column.dtype, pd.SparseDtype):
        column = pd.Series(np.asarray(column))
    contents = types.infer_dtype(column, skipna=True)
    if contents == "complex":
        raise InputError(f"Column {name!r} holds complex numbers. Turn them into real ones first.")
    if contents.startswith(("mixed", "unknown")) and not known and holds_collections(column):
        cells = tuple(column_of_cells(map(frozen, column)).dropna().unique())
        return Feature(name, cells, common_levels=(), is_free=True)
    cell_type = cell_type_of(column)
    if contents in ("string", "bytes") and not known:
        texts = pd.Series(column.dropna().unique(), dtype=object)
        is_text = contents == "string" and len(texts) and reads_as != "text"
        cell_type = _format_of_numbers(texts, reads_as == "number") if is_text else None
        if cell_type is None and (reads_as == "text" or _is_prose(texts, column.count())):
            return Feature(name, tuple(sorted(texts)), common_levels=(), is_free=True)
    is_time = contents.startswith(("date", "timedelta", "period"))
    if known or not (is_time or cell_type or contents in _NUMBER_KINDS):
        return _category(name, column, known)
    encoder = DatetimeEncoder.of(column, contents.startswith("timedelta")) if is_time else None
    numbers = Feature(name, datetime=encoder).encode(column)
    whole = not (np.floor(numbers) < numbers).any()
    is_float32 = str(column.dtype).lower() in ("float32", "float[pyarrow]")
    return Feature(name, whole=whole, float32=is_float32, datetime=encoder, cell_type=cell_type)


def _format_of_numbers(texts: "pd.Series[Any]", are_read_so: bool) -> str | None:
    """That of distinct texts that are numbers. Digits alone may as well be codes."""
    found = format_of(texts)
    if found is None:
        return None
    text_format, is_exact = found
    has_fractions = text_format == SHORTEST or "." in texts.iloc[0]
    are_many = len(texts) > (MAX_LISTED_LEVELS if has_fractions else MAX_LEVELS)
    return text_format if are_read_so or (is_exact and are_many) else None


def _is_prose(texts: "pd.Series[Any]", cells: int) -> bool:
    """Names of towns or of jobs have several words too, but they repeat."""
    if len(texts) <= min(cells / 2, MAX_LEVELS):
        return False
    words = sum(len(text.split()) for text in texts[:MAX_LEVELS])
    return len(texts) > MAX_LISTED_LEVELS and words >= _PROSE_WORDS * len(texts[:MAX_LEVELS])


def _category(name: str, column: "pd.Series[Any]", known: Sequence[Vocabulary]) -> Feature:
    is_listed = isinstance(column.dtype, pd.CategoricalDtype)
    try:
        positions, seen = pd.factorize(column)
    except TypeError as error:
        raise InputError(
            f"Column {name!r} holds values that are neither numbers nor text: {error}."
        ) from error
    distinct = column.cat.categories if is_listed else seen
    _require_few(name, len(distinct))
    is_flag = types.is_bool_dtype(column.dtype) and not is_listed
    values = [False, True] if is_flag else distinct.tolist()

    # Only an encoder that lists all its levels can say that a value is not among them.
    encoded = dict.fromkeys(
        level for vocabulary in known if not vocabulary.partial for level in vocabulary.levels
    )
    spellings, level_of = Spellings(encoded), {}
    for value in values:
        matches = spellings.matches(value)
        if len(matches) > 1:
            raise _ambiguity(name, value, matches)
        level_of[value] = matches[0] if matches else value
    levels = _levels(name, list(level_of.values()), known, is_listed)

    counts = Counter[Any]()
    sizes = np.bincount(positions[positions >= 0]).tolist()
    for value, count in zip(seen.tolist(), sizes, strict=True):
        counts[level_of[value]] += count
    unknown = tuple(level for level in levels if level not in encoded) if encoded else ()
    common = common_levels(name, {level: counts[level] for level in levels})
    return Feature(name, levels, unknown_levels=unknown, common_levels=common)


def _levels(
    name: str, values: list[Any], known: Sequence[Vocabulary], is_listed: bool
) -> tuple[Any, ...]:
    encoded = [level for vocabulary in known for level in vocabulary.levels]
    levels = list(dict.fromkeys([*values, *encoded]))
    for allowed in (set(vocabulary.levels) for vocabulary in known if vocabulary.closed):
        levels = [level for level in levels if level in allowed]
    _require_few(name, len(levels))
    if is_listed:
        return tuple(levels)
    # pandas sorts them, unless their types cannot be compared.
    order = pd.Categorical(pd.Series(levels, dtype=object)).codes.argsort()
    return tuple(levels[position] for position in order)


def _ambiguity(name: str, value: Any, matches: Sequence[str]) -> InputError:
    return cell_error(
        f"Column {name!r} has the value {value!r}, which could be any of the known values "
        f"{listing(map(repr, matches))}. Spell it exactly as one of them.",
        column=name,
    )


def _require_few(name: str, count: int) -> None:
    if count > MAX_LEVELS:
        raise InputError(
            f"Column {name!r} has {count:,} different values, and a category may have "
            f"{MAX_LEVELS:,}. Leave out identifiers and free text, or group the rare values."
        )


def has_large_integers(column: "pd.Series[Any]") -> bool:
    if types.infer_dtype(column, skipna=True) not in ("integer", "integer-na"):
        return False
    known = column.dropna()
    return len(known) > 0 and max(int(known.max()), -int(known.min())) >= LARGE


def holds_large_ids(feature: Feature) -> bool:
    if feature.levels is None:
        return False
    levels = feature.all_levels
    are_integers = all(type(level) is int for level in levels)
    return are_integers and max(map(abs, levels), default=0) >= LARGE


def exact_ids(feature: Feature, codes: Tensor, dtype: torch.dtype) -> Tensor:
    """The levels behind a category's codes, without a detour through floats."""
    return torch.tensor(feature.all_levels, dtype=dtype, device=codes.device)[codes.long()]
