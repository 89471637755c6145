"""Which of a column's values may be listed in a message or a schema without identifying anyone."""

import re
from collections.abc import Mapping
from typing import Any

from xai_torch.errors import listing

# The usual smallest cell that a statistics office publishes.
MIN_ROWS = 5
MAX_LISTED_LEVELS = 50
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|ssn|iban|passport|e-?mail|phone|address|(sur|user|nick|first|last|full)?name)s?$)"
    r"|[a-z](I[dD]|Name|Email)$|^(?i:id)[\W_]"
)
_EMAIL = re.compile(r"\S@\S+\.\w")


def common_levels(name: str, counts: Mapping[Any, int]) -> tuple[Any, ...]:
    """The levels that may be listed, from each level's number of rows.

    A customer may have many rows, so a column of identifiers lists nothing, however often they repeat.
    """
    present = [level for level, count in counts.items() if count]
    rows = sum(counts.values())
    # In a table of a few rows, a level that has a fifth of them is an ordinary one, unless all rows differ.
    least = min(MIN_ROWS, rows / MIN_ROWS) if rows > len(present) else MIN_ROWS
    common = [level for level in present if counts[level] >= least]
    is_mostly_rare = len(present) > MIN_ROWS and 3 * len(common) < len(present)
    if len(present) > MAX_LISTED_LEVELS or is_mostly_rare or _IDENTIFIER_NAME.search(name):
        return ()
    return tuple(level for level in common if not (isinstance(level, str) and _EMAIL.search(level)))


def level_listing(listed: list[str], total: int) -> str:
    """The levels that may be listed, in words, and a count of the others."""
    if len(listed) == total:
        return listing(listed)
    if not listed:
        return f"{total:,}, not listed as they could identify someone"
    return f"{listing(listed, MAX_LISTED_LEVELS)}, and {total - len(listed):,} more that could identify someone"
