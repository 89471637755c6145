"""`RuleList` and `RuleSet`: models that are written in the rule language."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from xai_torch.blocks import block_size, in_blocks
from xai_torch.data.elements import own_name
from xai_torch.data.features import Vocabulary
from xai_torch.data.frames import as_frame, is_named, labels_of, with_columns
from xai_torch.data.inference import Hints, without_hints_on
from xai_torch.data.layouts import Table, tensor_parts
from xai_torch.data.schema import Schema, infer_schema, opened
from xai_torch.devices import float64_device
from xai_torch.errors import InputError, listing, printable, require_list, require_type
from xai_torch.models.box import BlackBox
from xai_torch.models.outputs import Outputs, class_array
from xai_torch.models.trials import identifying_columns, text_columns, unread_note
from xai_torch.rules.language import Node, Rule, parse_line, require_few, unquoted, value_literal
from xai_torch.rules.model_core import MAX_TREE_LEAVES, Logic, RuleCore
from xai_torch.rules.values import CONNECTIVES, bind, literal_of

RulePairs: TypeAlias = Iterable[tuple[str, Any]] | Mapping[str, Any]


class _RuleModel:
    """It cannot be edited, so no box has to follow it."""

    def __init__(
        self, rules: RulePairs, default: Any, classes: Sequence[Any] | None, overlap: str
    ) -> None:
        pairs = _pairs(rules)
        conditions = tuple(_parsed(text, line) for line, (text, _) in enumerate(pairs, 1))
        self._outcomes = [*(_outcome(outcome) for _, outcome in pairs), _outcome(default)]
        are_numbers = not any(isinstance(one, str | bool) for one in self._outcomes)
        has_float = any(isinstance(one, float) for one in self._outcomes)
        if overlap == "sum" and not (are_numbers and classes is None):
            raise InputError("`additive=True` adds numbers up, so it takes no classes.")
        self._classes = None
        if classes is None and are_numbers and (has_float or overlap == "sum"):
            overlap = "mean" if overlap == "vote" else overlap
            self._logic = Logic(conditions, tuple(map(float, self._outcomes)), 0, overlap)
        else:
            labels = _labels(self._outcomes, classes)
            positions = tuple(float(labels.index(one)) for one in self._outcomes)
            self._classes = class_array(labels, len(labels))
            self._logic = Logic(conditions, positions, len(labels), overlap)

    @property
    def classes(self) -> NDArray[Any] | None:
        """The labels, in the order of the outputs. None if the model gives numbers."""
        return None if self._classes is None else self._classes.copy()

    def predict(self, table: Table) -> NDArray[Any]:
        """Apply the rules.

        Args:
            table: Rows with the columns that the rules name. Those of an array are `x0`, `x1`, ...

        Returns:
            `[n]` labels or numbers.
        """
        require_type("table", table, Sized, "a table of rows")
        if isinstance(table, pd.Series):
            table = pd.DataFrame([table.to_dict()])
        if not len(table):
            return np.zeros(0) if self._classes is None else self._classes[:0]
        if is_named(table):
            labels = labels_of(table)
            unnamed = self._unnamed(labels)
            if len(unnamed) < len(labels):
                table = with_columns(table, [label for label in labels if label not in unnamed])
        schema = self._schema(table, Hints())[0]
        rows = schema.encode(table).cpu()
        formulas = [bind(rule, schema) for rule in self._logic.rules]

        def of_block(block: slice) -> torch.Tensor:
            matches = torch.stack([formula(rows[block]) == 1 for formula in formulas], 1)
            return self._logic.outputs(matches.double(), torch.from_numpy(self._logic.table))

        outputs = in_blocks(of_block, len(rows), block_size(4 * len(formulas))).numpy()
        return outputs[:, 0] if self._classes is None else self._classes[outputs.argmax(1)]

    def __str__(self) -> str:
        lines: list[str] = []
        for rule, outcome in zip(self._logic.rules, self._outcomes, strict=False):
            word = "else if" if lines and self._logic.overlap == "first" else "if"
            lines.append(f"{word} {rule.statement}: {value_literal(outcome)}")
        last = {"first": "else", "sum": "plus"}.get(self._logic.overlap, "if none matches")
        lines.append(f"{last}: {value_literal(self._outcomes[-1])}")
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(rules={len(self._logic.rules)})"

    def _as_box(self, data: Table, hints: Hints) -> BlackBox:
        """For `wrap`: a box on the device of the data."""
        name, count = type(self).__name__, 0
        if is_named(data) and not isinstance(data, pd.Series):
            frame, labels = as_frame(data), labels_of(data)
            doubtful = identifying_columns(frame) + (
                text_columns(frame) if hints.is_for_report else []
            )
            unnamed = self._unnamed(labels)
            unread = [
                j
                for j, label in enumerate(labels)
                if label in unnamed and label in doubtful and not hints.needs(j, label)
            ]
            if 0 < len(unread) < len(labels):
                data = with_columns(data, [one for j, one in enumerate(labels) if j not in unread])
                hints, count = without_hints_on(hints, labels, unread), len(unread)
        schema, absent = self._schema(data, hints)
        notes = list(unread_note(count))
        if absent:
            notes.append(f"The rules of the {name} name levels that no row has: {listing(absent)}.")
            warnings.warn(notes[-1], stacklevel=4)
        rules = RuleCore(self._logic, schema)
        schema = opened(schema)
        features = list(schema.features)
        for j in rules.closed:
            features[j] = replace(features[j], unseen=None)
        schema = replace(schema, features=tuple(features))
        # A comparison reads the unseen levels of the very features that it was bound to.
        rules = RuleCore(self._logic, schema) if rules.comparisons else rules
        core = rules.simplest()
        if core is rules:
            cause = f"would have over {MAX_TREE_LEAVES:,} leaves"
            if rules.comparisons:
                cause = "cannot compare columns or do arithmetic"
            notes.append(f"One tree {cause}, so this {name}'s reasons are sampled below delta=1.")
        outputs = Outputs("value", 1)
        if self._classes is not None:
            classes = self._classes.copy()
            outputs = Outputs("probability", len(classes), classes, is_indicator=True)
        core.batch_size = hints.batch_size
        device = float64_device((tensor_parts(data) or [rules.outcomes])[0].device)
        return BlackBox(schema, core.to(device), outputs, name, device, notes=tuple(notes))

    def _unnamed(self, labels: Sequence[Any]) -> list[Any]:
        """The columns that no rule names."""
        names = list(map(str, labels))
        columns = (node for rule in self._logic.rules for node in rule.tree.find_data("column"))
        named = {_column_name(node, names) for node in columns}
        return [label for label in labels if str(label) not in named]

    def _schema(self, data: Table, hints: Hints) -> tuple[Schema, list[str]]:
        """With the levels that the rules name, and in words those of them that the data lacks."""
        schema = infer_schema(data, hints)
        if not schema.is_table:
            raise InputError(f"A {type(self).__name__} takes a table, not images or sequences.")
        rows, columns = schema.encode(data), [column.name for column in schema.columns]
        known, absent = {}, []
        for name, values in _compared_values(self._logic.rules, schema.names).items():
            if name not in columns or name not in schema.names:
                continue
            j = schema.names.index(name)
            feature, cells = schema.features[j], rows[:, j][~rows[:, j].isnan()]
            if feature.levels is not None or not (len(cells) or feature.datetime):
                is_text = all(isinstance(level, str) for level in feature.levels or ())
                levels = [
                    int(value) if isinstance(value, float) and value.is_integer() else value
                    for value in values
                    if value is not None
                    and isinstance(value, str) == is_text
                    and feature.known_code(value) is None
                ]
                absent += [f"{name} == {value_literal(level)}" for level in levels]
            else:
                # As a category, a flag takes one split. As a number, `== 1` would take two.
                is_flag = set(values) <= {0, 1} and set(cells.unique().tolist()) == {0, 1}
                levels = [0, 1] if is_flag and feature.datetime is None else []
            if levels:
                known[columns.index(name)] = [Vocabulary(tuple(levels), partial=True)]
        return infer_schema(data, hints, known) if known else schema, absent


class RuleList(_RuleModel):
    """A decision list: the first rule whose condition is true gives the outcome.

    Every explainer takes it as its model. A condition that is unknown, as a value is missing, does
    not match.

    Args:
        rules: Pairs of a condition in the rule language and its outcome, in order; or a dict.
            Text, booleans and integers are classes. With a float among them, they are numbers.
        default: The outcome where no rule matches.
        classes: All labels, in the order of the outputs. By default the outcomes, sorted.

    Example:
        >>> policy = xt.RuleList([("age < 25", "refer"), ("debt > income", "deny")], "approve")
        >>> policy.classes.tolist()
        ['approve', 'deny', 'refer']
    """

    def __init__(
        self, rules: RulePairs, default: Any, *, classes: Sequence[Any] | None = None
    ) -> None:
        super().__init__(rules, default, classes, "first")


class RuleSet(_RuleModel):
    """A decision set: all rules whose conditions are true count, in any order.

    The class with the most of them wins, and of equals the first in `classes`. Numbers are
    averaged.

    Args:
        rules, default, classes: As for `RuleList`.
        additive: Whether the outcomes are points that are added to `default`, as on a scorecard.

    Example:
        >>> card = xt.RuleSet({"age < 25": -20, "housing == 'own'": 35}, 600, additive=True)
        >>> print(card)
        if age < 25: -20
        if housing == 'own': 35
        plus: 600
    """

    def __init__(
        self,
        rules: RulePairs,
        default: Any,
        *,
        classes: Sequence[Any] | None = None,
        additive: bool = False,
    ) -> None:
        super().__init__(rules, default, classes, "sum" if additive else "vote")


def _pairs(rules: Any) -> list[Any]:
    example = '[("age < 25", "deny"), ...]'
    if isinstance(rules, str) or not isinstance(rules, Iterable):
        raise InputError(f"`rules` takes pairs of a condition and an outcome, as in {example}.")
    pairs = list(rules.items() if isinstance(rules, Mapping) else rules)
    require_few(len(pairs))
    if not pairs:
        raise InputError(f"A rule model needs at least one rule, as in {example}.")
    for line, pair in enumerate(pairs, 1):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise InputError(
                f"Rule {line} is {pair!r}. Give a condition and an outcome, as in {example}."
            )
    return pairs


def _parsed(text: str, line: int) -> Rule:
    rule = parse_line(text, line)
    if rule.on_membership:
        raise InputError(f"The rule {rule} has known(...), but a model's rules are on values.")
    return rule


def _outcome(value: Any) -> str | bool | int | float:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | bool):
        return value
    if isinstance(value, Real) and math.isfinite(value):
        return int(value) if isinstance(value, Integral) else float(value)
    raise InputError(f"An outcome is text, a boolean or a finite number, not {value!r}.")


def _labels(outcomes: list[Any], classes: Sequence[Any] | None) -> list[Any]:
    if classes is not None:
        require_list("classes", classes, "labels")
        labels = list(map(_outcome, classes))
    elif len({isinstance(outcome, str) for outcome in outcomes}) > 1:
        raise InputError(
            f"The outcomes mix text and numbers: {listing(map(repr, dict.fromkeys(outcomes)))}. "
            "Use one kind, or list them in `classes`."
        )
    else:
        labels = sorted(set(outcomes))
    if strays := [repr(one) for one in dict.fromkeys(outcomes) if one not in labels]:
        raise InputError(f"`classes` lacks the outcome {listing(strays)}.")
    if len(labels) < 2:
        raise InputError(
            f"Every rule and the default give {labels[0]!r}, so the model decides nothing."
        )
    return labels


def _column_name(node: Node, names: Sequence[str]) -> str:
    return own_name(unquoted(str(node.children[0])), names)


def _compared_values(rules: Sequence[Rule], names: Sequence[str]) -> dict[str, list[Any]]:
    """The literals that each column is tested to equal. None stands for any other use of it."""
    values = defaultdict[str, dict[Any, None]](dict)
    for rule in rules:
        for column, value in _uses(rule.tree):
            values[_column_name(column, names)][value] = None
    return {name: list(found) for name, found in values.items()}


def _uses(node: Node) -> Iterator[tuple[Node, Any]]:
    parts: list[Any] = node.children
    if node.data in CONNECTIVES:
        for part in parts:
            yield from _uses(part)
    elif node.data == "column":
        yield node, 0.0
    elif node.data in ("member", "not_member") and parts[0].data == "column":
        yield from ((parts[0], literal_of(option)) for option in parts[1].children)
    elif node.data == "compare" and parts[1] in ("==", "!="):
        for one, other in (parts[::2], parts[::-2]):
            literal = literal_of(other) if one.data == "column" else None
            yield from ((column, literal) for column in one.find_data("column"))
    elif node.data not in ("missing", "present"):
        yield from ((column, None) for column in node.find_data("column"))
