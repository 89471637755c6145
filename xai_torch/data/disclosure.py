"""Which of a column's values may be listed in a message or a schema without identifying anyone."""

import re
from collections.abc import Mapping
from typing import Any

from xai_torch.errors import listing

# The usual smallest cell that a statistics office publishes.
MIN_ROWS = 5
MAX_LISTED_LEVELS = 50
_FEW_LEVELS = 10
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|ssn|iban|passport|e-?mail|phone|address|(sur|user|nick|first|last|full)?name)s?$)"
    r"|[a-z](I[dD]|Name|Email)$|^(?i:id)[\W_]"
)
_EMAIL = re.compile(r"\S@\S+\.\w")


def is_identifier_name(name: str) -> bool:
    """Whether a column is called as identifiers are, such as `customer_id` or `surname`."""
    return _IDENTIFIER_NAME.search(name) is not None


def common_levels(name: str, counts: Mapping[Any, int]) -> tuple[Any, ...]:
    """The levels that may be listed, from each level's number of rows.

    A customer may have many rows, so a column of identifiers lists nothing, however often they repeat.
    """
    if len(counts) > MAX_LISTED_LEVELS or is_identifier_name(name):
        return ()
    common = [level for level, count in counts.items() if count >= MIN_ROWS]
    rare = [level for level, count in counts.items() if 0 < count < MIN_ROWS]
    # A few rows cannot show that a level is rare, nor can any number of them where only the model knows it.
    is_small_sample = len(counts) < MIN_ROWS and sum(counts.values()) < MIN_ROWS**2
    if is_small_sample or (len(counts) <= _FEW_LEVELS and not rare):
        common = list(counts)
    elif len(rare) > 2 * len(common):
        return ()
    return tuple(level for level in common if not (isinstance(level, str) and _EMAIL.search(level)))


def level_listing(listed: list[str], total: int) -> str:
    """The levels that may be listed, in words, and a count of the others."""
    if len(listed) == total:
        return listing(listed)
    if not listed:
        return f"{total:,}, not listed as they could identify someone"
    return f"{listing(listed, MAX_LISTED_LEVELS)}, and {total - len(listed):,} more that could identify someone"
