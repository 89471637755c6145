"""Which known level a text means, where it is spelt in another case, spacing or Unicode form."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

# White space, and what is as invisible: the soft hyphen, zero-width characters and the byte-order mark.
_SPACING = re.compile(r"[\s\u00ad\u200b-\u200f\u2060\ufeff]+")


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
