"""`suggest_rules`: rules for a person to accept."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from xai_torch.data.layouts import Table
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, printable, require_count
from xai_torch.rules.language import MAX_RULES, Rules
from xai_torch.rules.patterns import patterns
from xai_torch.rules.values import ValueRules

MAX_FEATURES, MAX_WORK = 300, 2 * 10**9
_LUCK = 0.01
_MIXED_ROWS = 20_000


class _Suggestion(NamedTuple):
    rule: str
    support: int
    excludes: float


class Suggestions(Rules):
    """Rules whose text, with each one's support as a comment, can be saved, edited and read again."""

    def __init__(self, found: Sequence[_Suggestion]) -> None:
        super().__init__(list(Rules.parse("\n".join(own.rule for own in found))))
        self._found = found

    def to_frame(self) -> pd.DataFrame:
        """`support` counts the rows that a rule speaks of. `excludes` is its share of rows mixed column by column."""
        return pd.DataFrame(self._found, columns=list(_Suggestion._fields))

    def __str__(self) -> str:
        lines = (
            f"{own.rule}  # support {own.support:,}, excludes {own.excludes:.2%}"
            for own in self._found
        )
        return "\n".join(map(printable, lines)) or "# No rule holds by more than luck."

    def __repr__(self) -> str:
        return str(self)


def suggest_rules(
    data: Table, *, most: int = 20, categorical: Sequence[str | int] = ()
) -> Suggestions:
    """Rules on values that every row of `data` obeys, and not by luck. Those that exclude the most come first.

    They describe this table, not the world, so read them before you pass any as `rules=`.
    """
    require_count("most", most, 1, MAX_RULES)
    schema = Schema.infer(data, categorical=categorical)
    rows = schema.encode(data).cpu()
    n, d = rows.shape
    if d > MAX_FEATURES or n * d * d > MAX_WORK:
        raise InputError(
            f"suggest_rules takes up to {MAX_FEATURES} features, and {MAX_WORK:,} for rows times features squared. "
            f"This table has {n:,} rows and {d:,} features. Pass fewer columns, or a sample."
        )
    mixed = rows.gather(
        0, torch.from_numpy(np.random.default_rng(0).integers(n, size=(_MIXED_ROWS, d)))
    )
    found: list[_Suggestion] = []
    excluded: list[tuple[set[int], torch.Tensor]] = []
    for pattern in sorted(
        patterns(schema.features, rows.numpy(), _LUCK), key=lambda p: -p.support * (1 - p.chance)
    ):
        try:
            rule = ValueRules(Rules.parse(pattern.text), schema)
        except InputError:
            # The language has no way to write some levels, such as tuples.
            continue
        broken = is_new = ~rule.obeyed(mixed)
        # A rule read backwards, or a part of an earlier one, adds nothing.
        for features, earlier in excluded:
            is_new = is_new & ~earlier if features >= rule.features else is_new
        if is_new.any() and rule.obeyed(rows).all():
            excluded.append((rule.features, broken))
            found.append(_Suggestion(pattern.text, pattern.support, float(broken.double().mean())))
        if len(found) == most:
            break
    return Suggestions(sorted(found, key=lambda own: -own.excludes))
