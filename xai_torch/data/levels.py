"""A category's levels: which one a text means, and which may be listed without naming anyone."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from xai_torch.errors import listing

# White space, and what is as invisible: soft hyphens, zero-width characters, byte-order marks.
_SPACING = re.compile(r"[\s\u00ad\u200b-\u200f\u2060\ufeff]+")
# The usual smallest cell that a statistics office publishes.
MIN_ROWS = 5
MAX_LISTED_LEVELS = 50
_FEW_LEVELS, _LARGE_SHARE = 10, 0.25
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|ssn|iban|passport|e-?mail|phone|address"
    r"|(sur|user|nick|first|last|full)?name)s?$)"
    r"|[a-z](I[dD]|Name|Email)$|^(?i:id)[\W_]"
)
_EMAIL = re.compile(r"\S@\S+\.\w")


class Spellings:
    """An index of levels by their spelling. Only text has spellings."""

    def __init__(self, levels: Iterable[Any]) -> None:
        self._by_key: dict[str, list[str]] = {}
        for level in levels:
            if isinstance(level, str):
                self._by_key.setdefault(_loose_key(level), []).append(level)

    def groups(self) -> list[list[str]]:
        """Each set of two or more levels that differ only in spelling."""
        return [alike for alike in self._by_key.values() if len(alike) > 1]

    def matches(self, value: Any) -> list[str]:
        """The levels that are spelt most like the value. Several mean that it is ambiguous."""
        if not isinstance(value, str):
            return []
        alike = self._by_key.get(_loose_key(value), [])
        if value in alike:
            return [value]
        for key in (_tidy_key, caseless_key):
            if closer := [level for level in alike if key(level) == key(value)]:
                return closer
        return alike


def _tidy_key(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def caseless_key(text: str) -> str:
    # Folding the case can undo the normal form.
    return _tidy_key(unicodedata.normalize("NFKC", text).casefold())


def _loose_key(text: str) -> str:
    return _SPACING.sub("", caseless_key(text))


def is_identifier_name(name: str) -> bool:
    """Whether a column is called as identifiers are, such as `customer_id` or `surname`."""
    return _IDENTIFIER_NAME.search(name) is not None


def common_levels(name: str, counts: Mapping[Any, int]) -> tuple[Any, ...]:
    """The levels that may be listed, from each level's number of rows.

    A customer may have many rows, so a column of identifiers lists nothing, however often they
    repeat.
    """
    if len(counts) > MAX_LISTED_LEVELS or is_identifier_name(name):
        return ()
    common = [level for level, count in counts.items() if count >= MIN_ROWS]
    rare = [level for level, count in counts.items() if 0 < count < MIN_ROWS]
    # Few rows cannot show that a level is rare, nor can any number if only the model knows it.
    is_small_sample = len(counts) < MIN_ROWS and sum(counts.values()) < MIN_ROWS**2
    if is_small_sample or (len(counts) <= _FEW_LEVELS and not rare):
        common = list(counts)
    elif len(rare) > 2 * len(common):
        # These may be names, of which some repeat. But none of those fills much of a table.
        least = max(MIN_ROWS**2, _LARGE_SHARE * sum(counts.values()))
        common = [level for level in common if counts[level] >= least]
    return tuple(level for level in common if not (isinstance(level, str) and _EMAIL.search(level)))


def level_listing(listed: list[str], total: int) -> str:
    """The levels that may be listed, in words, and a count of the others."""
    if len(listed) == total:
        return listing(listed)
    if not listed:
        return f"{total:,}, not listed as they could identify someone"
    rest = f"{total - len(listed):,} more that could identify someone"
    return f"{listing(listed, MAX_LISTED_LEVELS)}, and {rest}"
