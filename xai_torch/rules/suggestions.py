"""`suggest_rules`: a table's ties as lines of a rules file, for a person to accept."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from pandas.api.types import infer_dtype
from torch import Tensor

from xai_torch.blocks import in_blocks
from xai_torch.data.features import MAX_LEVELS
from xai_torch.data.layouts import Table
from xai_torch.data.schema import Schema
from xai_torch.errors import printable, require_count
from xai_torch.rules.language import MAX_RULES, Rules
from xai_torch.rules.tie_rules import rule_texts
from xai_torch.rules.ties import Tie, find_ties, mixed_rows, one_line_each
from xai_torch.rules.values import Formula, ValueRules
from xai_torch.wording import counted

_MIXED_ROWS = _BLOCK_ROWS = 20_000
# A rule that was loosened to let every row through must still exclude this share of what it did.
_MIN_KEPT = 0.7
_TEXT_KINDS = ("string", "mixed", "mixed-integer", "categorical")


class _Suggestion(NamedTuple):
    """A `rule` that rows break, or that the language cannot say, is a comment."""

    rule: str
    support: int
    excludes: float
    exceptions: int
    is_loosened: bool = False

    def __str__(self) -> str:
        remark = f", but broken by {counted(self.exceptions, 'row')}" if self.exceptions else ""
        remark += ", loosened to let every row through" if self.is_loosened else ""
        return f"{self.rule}  # support {self.support:,}, excludes {self.excludes:.2%}{remark}"


class Suggestions(Rules):
    """Rules whose text, with each one's support as a comment, can be edited and read again."""

    def __init__(self, found: Sequence[_Suggestion]) -> None:
        super().__init__(list(Rules.parse("\n".join(one.rule for one in found))))
        self._found = found

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the lines.

        Returns:
            A line for each `rule`. `support` counts the rows that it speaks of, `excludes` is the
            share of rows mixed column by column that break it, and `exceptions` counts the rows of
            the table that do. A rule with exceptions begins with `#`, and is not in force.
        """
        return pd.DataFrame(self._found, columns=list(_Suggestion._fields)).iloc[:, :-1]

    def __str__(self) -> str:
        return "\n".join(map(printable, self._found)) or "# No rule holds by more than luck."

    def __repr__(self) -> str:
        return str(self)


def suggest_rules(
    data: Table, *, most: int = 20, categorical: Sequence[str | int] = ()
) -> Suggestions:
    """Find the ties between a table's columns, and write each as one rule on values.

    They describe this table, not the world, so read them before you pass any as `rules=`. Every
    row obeys them: a tie that a few rows break is written as a comment.

    Args:
        data: The table.
        most: The most lines to return.
        categorical: Columns of numbers that are categories.

    Returns:
        `Rules` with `to_frame()`. Those that exclude the most come first.

    Example:
        >>> xt.suggest_rules(X.assign(years=X["age"]))
        age == years  # support 200, excludes ...
    """
    require_count("most", most, 1, MAX_RULES)
    if isinstance(data, pd.DataFrame):
        # An id or free text is in no tie, and has more values than a category may.
        is_text = [
            infer_dtype(cells) in _TEXT_KINDS and cells.nunique() > MAX_LEVELS
            for _, cells in data.items()
        ]
        if any(is_text) and not all(is_text):
            names = [data.columns[one] if isinstance(one, int) else one for one in categorical]
            data = data.loc[:, np.logical_not(is_text)]
            categorical = [str(name) for name in names if name in data]
    schema = Schema.infer(data, categorical=categorical)
    rows = schema.encode(data).cpu()
    ties = one_line_each(find_ties(schema, rows), rows)[:most]
    if not ties:
        return Suggestions([])
    mixed, _ = mixed_rows(rows, _MIXED_ROWS)
    with np.errstate(all="ignore"):
        found = [_suggestion(tie, schema, rows, mixed) for tie in ties]
    return Suggestions(sorted(found, key=lambda one: -one.excludes))


def _suggestion(tie: Tie, schema: Schema, rows: Tensor, mixed: Tensor) -> _Suggestion:
    """The first wording that every row obeys; or else the closest one, as a comment."""
    strength = float((~tie.holds(mixed)).double().mean())
    tried: list[_Suggestion] = []
    for text in rule_texts(tie, schema, rows, mixed):
        try:
            (formula,) = ValueRules(Rules.parse(text), schema).formulas
        except ValueError:
            # It is too long, or has a level that the language cannot write, such as a tuple.
            continue
        verdicts = in_blocks(partial(_verdicts, formula, rows), len(rows), _BLOCK_ROWS)
        support, exceptions = verdicts.sum(0).tolist()
        excludes = float((formula(mixed) == 0).double().mean())
        if not exceptions and (not tried or excludes >= _MIN_KEPT * strength):
            return _Suggestion(text, support, excludes, 0, bool(tried))
        tried.append(_Suggestion(f"# {text}", support, excludes, exceptions))
    if tried:
        return tried[0]
    known = int((~rows[:, list(tie.features)].isnan().any(1)).sum())
    comment = f"# {tie.text}, which cannot be written as one rule"
    return _Suggestion(comment, known, strength, int((~tie.holds(rows)).sum()))


def _verdicts(formula: Formula, table: Tensor, block: slice) -> Tensor:
    """`[rows, 2]` whether a rule speaks of each row of a block, and whether the row breaks it."""
    rows = table[block]
    truth = formula(rows)
    clauses = formula.parts if formula.kind == "all" else (formula,)
    is_subject = truth != 0.5
    if all(clause.kind == "implies" for clause in clauses):
        are_met = [(clause.parts[0](rows) == 1) & (clause(rows) != 0.5) for clause in clauses]
        is_subject = torch.stack(are_met).any(0)
    return torch.stack([is_subject, truth == 0], 1)
