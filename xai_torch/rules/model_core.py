"""A rule model bound to a schema: how its rules combine, and the core that computes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, require_choice
from xai_torch.models.box import Core
from xai_torch.models.callables import refuse_gradients
from xai_torch.rules.language import Rule, Rules, rules_from, rules_record
from xai_torch.rules.model_trees import Cells
from xai_torch.rules.values import CONNECTIVES, Formula, bind

MAX_TREE_LEAVES = 2**17
MAX_RULE_LEAVES = 2**12
_ZERO = Formula("constant", value=0.0)


@dataclass(frozen=True)
class Logic:
    """What a rule model is, whatever the table.

    Attributes:
        outcomes: Of each rule, and last the default: numbers, or the positions of classes.
        classes: How many there are; 0 for numbers.
        overlap: What several matches give: the `"first"` one's outcome, the `"vote"`, the `"mean"`,
            or the `"sum"` with the default.
    """

    rules: tuple[Rule, ...]
    outcomes: tuple[float, ...]
    classes: int
    overlap: str

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        require_choice("overlap", record["overlap"], ["first", "vote", "mean", "sum"])
        rules, outcomes = tuple(rules_from(record["rules"])), tuple(map(float, record["outcomes"]))
        if len(outcomes) != len(rules) + 1:
            raise ValueError("the outcomes do not fit the rules")
        return cls(rules, outcomes, int(record["classes"]), record["overlap"])

    def record(self) -> dict[str, Any]:
        return {
            "rules": rules_record(Rules(self.rules)),
            "outcomes": list(self.outcomes),
            "classes": self.classes,
            "overlap": self.overlap,
        }

    @cached_property
    def table(self) -> np.ndarray:
        """`[rules + 1, outputs]` each outcome as the model's outputs: one-hot for a class."""
        outcomes = np.array(self.outcomes)[:, None]
        return (outcomes == np.arange(self.classes)).astype(float) if self.classes else outcomes

    def outputs(self, matches: Tensor, table: Tensor) -> Tensor:
        """`[n, outputs]` from `[n, rules]` 1 where a rule matches, and `table` on their device."""
        if self.overlap == "sum":
            return table[-1] + (matches * table[:-1, 0]).sum(1, keepdim=True)
        matches = torch.cat([matches, 1 - matches.amax(1, keepdim=True)], 1)
        if self.overlap == "vote":
            winners = (matches @ table).argmax(1, keepdim=True)
            return table.new_zeros(len(matches), self.classes).scatter(1, winners, 1.0)
        first = table[matches.argmax(1)]
        if self.overlap == "first":
            return first
        # Taken from the first, the mean of equal numbers is exactly that number.
        return first + (matches * (table.T - first)).sum(1, True) / matches.sum(1, True)

    def settled(self, waiting: list[Any], matched: tuple[int, ...]) -> Any:
        """As `Cells.joint_tree` needs it."""
        outcomes = self.outcomes
        # The default's outcome is the last.
        first = min(matched, default=len(self.rules))
        if self.overlap == "first":
            while waiting and (
                waiting[-1][0] > first or outcomes[waiting[-1][0]] == outcomes[first]
            ):
                waiting.pop()
            return waiting, matched and (first,)
        rules = (*matched, *(rule for rule, _ in waiting))
        is_unanimous = all(outcomes[rule] == outcomes[first] for rule in rules)
        return [] if is_unanimous and self.overlap != "sum" else waiting, matched


class RuleCore(Core):
    """A tree for each rule says whether it matches, and the model's logic combines those.

    Attributes:
        comparisons: Those that no split can make, as they have arithmetic or two features. The
            trees read the sign of each one's left side less its right, as a further feature.
        matches: `[n, rules]` from rows with those signs.
        closed: The categories that are read as numbers, so that unseen levels are not alike.
    """

    outcomes: Tensor

    def __init__(self, logic: Logic, schema: Schema) -> None:
        super().__init__()
        self.logic, self._schema = logic, schema
        self.comparisons: list[Formula] = []
        self.closed: set[int] = set()
        formulas = [bind(rule, schema) for rule in logic.rules]
        self.used_features = frozenset(j for formula in formulas for j in formula.features)
        conditions = list(map(self._with_signs, formulas))
        counts = [len(feature.levels or ()) for feature in schema.features]
        self._cells = cells = Cells(conditions, counts + [0] * len(self.comparisons))
        self._trees = []
        for rule, condition in zip(logic.rules, conditions, strict=True):
            tree = cells.tree_of(condition, MAX_RULE_LEAVES)
            if tree is None:
                raise InputError(
                    f"The rule {rule} has more than {MAX_RULE_LEAVES:,} cases. Split it into "
                    "simpler rules, or count with `+`."
                )
            self._trees.append(tree)
        self._flags = [
            np.array([[float(bool(matched))] for matched in tree.leaves.values()])
            for tree in self._trees
        ]
        places = range(len(conditions))
        self.matches = cells.ensemble(self._trees, self._flags, places, np.zeros(len(places)))
        self.register_buffer("outcomes", torch.from_numpy(logic.table.copy()))
        self.row_bytes = 8 * len(places)

    @property
    def why_no_gradients(self) -> str:
        return "is made of rules"

    def forward(self, rows: Tensor) -> Tensor:
        refuse_gradients(rows, self.why_no_gradients)
        signs = []
        for comparison in self.comparisons:
            left, right = (part(rows) for part in comparison.parts)
            sign = (left > right).double() - (left < right).double()
            signs.append(sign.masked_fill(left.isnan() | right.isnan(), torch.nan))
        return self.logic.outputs(self.matches(torch.column_stack([rows, *signs])), self.outcomes)

    def simplest(self) -> Core:
        """The same model as one tree or a sum of trees, which have exact algorithms, or itself."""
        if self.comparisons:
            return self
        logic, cells, count = self.logic, self._cells, len(self._trees)
        tree = cells.joint_tree(self._trees, logic.settled, MAX_TREE_LEAVES)
        if tree is not None:
            distinct = {matched: i for i, matched in enumerate(set(tree.leaves.values()))}
            matches = np.zeros((len(distinct), count))
            for matched, i in distinct.items():
                matches[i, list(matched)] = 1
            values = logic.outputs(torch.from_numpy(matches), self.outcomes).numpy()
            values = values[[distinct[matched] for matched in tree.leaves.values()]]
            return cells.ensemble([tree], [values], [0], np.zeros(values.shape[1]))
        if logic.overlap == "sum":
            terms = list(map(np.multiply, self._flags, logic.outcomes))
            return cells.ensemble(self._trees, terms, [0] * count, logic.table[-1])
        return self

    def _with_signs(self, formula: Formula) -> Formula:
        """The same truth, from tests that a split can make."""
        if formula.kind in CONNECTIVES:
            return Formula(formula.kind, tuple(map(self._with_signs, formula.parts)))
        if not formula.features:
            return formula
        if formula.is_plain:
            return self._by_code(formula)
        sides = (*formula.parts, _ZERO)[:2]
        is_swapped = Formula("<", sides[::-1]) in self.comparisons
        comparison = Formula("<", sides[::-1] if is_swapped else sides)
        if comparison not in self.comparisons:
            self.comparisons.append(comparison)
        sign = Formula(
            "code", value=len(self._schema.features) + self.comparisons.index(comparison)
        )
        if formula.kind == "missing":
            return Formula("missing", (sign,))
        return Formula(formula.kind, (_ZERO, sign) if is_swapped else (sign, _ZERO))

    def _by_code(self, test: Formula) -> Formula:
        """A flag on its own is true unless it is the level 0, which also settles unseen levels."""
        if all(part.kind != "lookup" for part in test.parts):
            return test
        (j,) = test.features
        feature = self._schema.features[j]
        code = feature.known_code(0) if test.kind == "!=" and test.constants == [0] else None
        if code is None:
            self.closed.add(j)
            return test
        return Formula("!=", (Formula("code", value=j), Formula("constant", value=code)))
