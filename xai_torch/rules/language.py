"""The rule language: its grammar, and rules on membership as clauses. Nothing is `eval`ed."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from math import prod
from numbers import Integral
from typing import Any, TypeAlias

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from xai_torch.data.elements import own_name
from xai_torch.errors import InputError, listing, printable, require_list, require_type

MAX_RULES = 2000
MAX_LENGTH = 10_000
MAX_DEPTH = 100

# Conditions and numbers share a grammar, since a parenthesis may open either. Binding parts them.
_GRAMMAR = r"""
?start: iff
?iff: implies ("<->" implies)?
?implies: any ("->" implies)?
?any: all (("or" | "|") all)*
?all: negation (("and" | "&") negation)*
?negation: ("not" | "~") negation -> negate
    | test
?test: sum COMPARE sum -> compare
    | sum "in" options -> member
    | sum "not" "in" options -> not_member
    | sum "is" "missing" -> missing
    | sum "is" "not" "missing" -> present
    | sum
options: "(" sum ("," sum)* ","? ")" | "[" sum ("," sum)* ","? "]"
?sum: sum "+" product -> add | sum "-" product -> subtract | product
?product: product "*" signed -> multiply | product "/" signed -> divide | signed
?signed: "-" signed -> minus | atom
?atom: column
    | NUMBER -> number
    | TEXT -> text
    | ("true" | "True") -> true
    | ("false" | "False") -> false
    | "known" "(" column ")" -> known
    | "at_most_one" "(" iff ("," iff)* ")" -> at_most_one
    | "exactly_one" "(" iff ("," iff)* ")" -> exactly_one
    | "(" iff ")"
column: NAME | QUOTED_NAME

COMPARE: /==|!=|<=|>=|<(?!->)|>/
NAME: /[^\W\d][\w.]*/
QUOTED_NAME: /`([^`]|``)+`/
TEXT: /'([^']|'')*'|"([^"]|"")*"/
%import common.NUMBER
%ignore /\s+/
%ignore /#.*/
"""

Node: TypeAlias = Tree[Any]
MAX_CLAUSES = 20_000

Clauses = list[frozenset[int]]
"""Feature `i` is the literal `i + 1`."""


@dataclass(frozen=True)
class Rule:
    """One line. A `known` node holds a `column` node, or a feature's position."""

    text: str
    line: int
    tree: Node

    @property
    def on_membership(self) -> bool:
        return any(node.data == "known" for node in self.tree.iter_subtrees())

    @property
    def statement(self) -> str:
        """The text without its comment."""
        return re.sub(r"""(`[^`]*`|'[^']*'|"[^"]*")|#.*""", r"\1", self.text).strip()

    def __str__(self) -> str:
        return f"`{printable(self.statement)}` (line {self.line})"

    def error(self, node: Node, cause: str) -> InputError:
        return _error(self.text, self.line, getattr(node.meta, "column", 1), cause)


class Rules:
    """Rules on values (`age >= 18`) and on membership (`known(a) -> known(b)`), one a line.

    Wherever `rules=` is taken, so is their text, or a list of lines.

    Example:
        >>> rules = xt.Rules.parse("age >= 18")
        >>> xt.PAXp(model, X, rules=rules).explain(X[:1]).mask.shape
        torch.Size([1, 4])
    """

    def __init__(self, rules: Sequence[Rule] = ()) -> None:
        require_list("rules", rules, "rules")
        self._rules = tuple(rules)
        if not all(isinstance(rule, Rule) for rule in self._rules):
            raise InputError("To make rules from text, call `xt.Rules.parse(text)`.")

    @classmethod
    def parse(cls, text: str) -> "Rules":
        """Read rules. A mistake is an `InputError` that names its line and column.

        Args:
            text: One rule a line. `#` starts a comment.

        Returns:
            The rules. Their names are checked when an explainer takes them.
        """
        require_type("text", text, str, "text with one rule a line")
        numbered = enumerate(text.splitlines(), 1)
        lines = [(n, line) for n, line in numbered if line.strip()[:1] not in ("", "#")]
        require_few(len(lines))
        return cls([parse_line(line, n) for n, line in lines])

    @classmethod
    def from_cnf(cls, clauses: Sequence[Sequence[int]]) -> "Rules":
        """Make rules on membership from a formula in conjunctive normal form.

        Args:
            clauses: Lists of literals: `i + 1` if player `i` is known, and `-(i + 1)` if it is not.

        Returns:
            A rule for each clause.
        """
        require_list("clauses", clauses, "lists of literals")
        for clause in clauses:
            require_list("clauses[i]", clause, "literals")
        require_few(len(clauses))
        return cls([_clause_rule(clause, n) for n, clause in enumerate(clauses, 1)])

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules)

    def __len__(self) -> int:
        return len(self._rules)

    def __str__(self) -> str:
        return "\n".join(printable(rule.text.strip().replace("\t", " ")) for rule in self)

    def __repr__(self) -> str:
        return f"Rules({str(self)!r})"


RulesLike: TypeAlias = Rules | str | Sequence[str] | None


def split_rules(rules: RulesLike) -> tuple[Rules, Rules]:
    """The rules on values, and those on membership."""
    if isinstance(rules, list | tuple) and all(isinstance(line, str) for line in rules):
        rules = "\n".join(line.rstrip("\r\n") for line in rules)
    if rules is None or isinstance(rules, str):
        rules = Rules.parse(rules or "")
    if not isinstance(rules, Rules):
        raise InputError(f"`rules` takes text, a list of lines or `Rules`, not {rules!r}.")
    on_values = Rules([rule for rule in rules if not rule.on_membership])
    return on_values, Rules([rule for rule in rules if rule.on_membership])


def value_rules_only(rules: RulesLike, method: str) -> Rules:
    values, membership = split_rules(rules)
    if membership:
        raise InputError(
            f"{method} cannot honour {listing(membership)}: rules with known(...) bind Shapley "
            "coalitions only."
        )
    return values


def rules_record(rules: RulesLike) -> list[dict[str, Any]]:
    on_values, on_membership = split_rules(rules)
    every = sorted([*on_values, *on_membership], key=lambda rule: rule.line)
    return [{"line": rule.line, "text": rule.text} for rule in every]


def rules_from(record: Sequence[dict[str, Any]]) -> Rules:
    rules = []
    for entry in record:
        text, n = entry["text"], entry["line"]
        # Only a clause from `from_cnf` begins with `[`.
        rules.append(_clause_rule(json.loads(text), n) if text[0] == "[" else parse_line(text, n))
    return Rules(rules)


def unquoted(token: str) -> str:
    """A name or text without its quotes. A quote inside is written twice."""
    quote = token[0]
    return token[1:-1].replace(2 * quote, quote) if quote in "`'\"" else str(token)


def name_text(name: str) -> str:
    """A feature's name as a rule has to write it."""
    is_plain = re.fullmatch(r"[^\W\d][\w.]*", name) and f'"{name}"' not in _GRAMMAR
    return name if is_plain else f"`{name.replace('`', '``')}`"


def value_literal(value: object) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return str(value).lower() if isinstance(value, bool) else str(value)


def feature_position(rule: Rule, column: Node, names: Sequence[str]) -> int:
    name = own_name(unquoted(str(column.children[0])), names)
    if name not in names:
        hint = "Put text in 'quotes', and a name with spaces in `backticks`"
        raise rule.error(
            column, f"there is no feature {name!r}. {hint}. Features: {listing(names)}"
        )
    return names.index(name)


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", propagate_positions=True)


def parse_line(text: str, line: int) -> Rule:
    if len(text) > MAX_LENGTH:
        raise InputError(
            f"The rule on line {line} has {len(text):,} characters, and the limit is "
            f"{MAX_LENGTH:,}."
        )
    try:
        tree = _parser().parse(text)
    except UnexpectedCharacters as error:
        hint = {"=": ". Compare with ==", **dict.fromkeys("'\"`", ". Its closing quote is missing")}
        cause = f"unexpected {error.char!r}{hint.get(error.char, '')}"
        raise _error(text, line, error.column, cause) from None
    except UnexpectedToken as error:
        if error.token.type == "$END":
            column = error.token.end_column or 1
            raise _error(text, line, column, "the rule ends too early") from None
        raise _error(text, line, error.column, f"unexpected {str(error.token)!r}") from None
    rule = Rule(text, line, tree)
    level = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in node.children if isinstance(child, Tree)]
    if level:
        raise rule.error(level[0], f"the rule is nested more than {MAX_DEPTH} deep")
    return rule


def _clause_rule(clause: Sequence[int], line: int) -> Rule:
    if not all(isinstance(literal, Integral) and literal != 0 for literal in clause):
        raise InputError(
            f"Clause {line} is {list(clause)}, but a literal is a whole number other than 0."
        )
    if not len(clause):
        raise InputError(f"Clause {line} is empty, so no coalition satisfies it.")
    nodes: list[Node | Token] = []
    for literal in clause:
        known: Node = Tree("known", [abs(int(literal)) - 1])
        nodes.append(known if literal > 0 else Tree("negate", [known]))
    return Rule(str([int(literal) for literal in clause]), line, Tree("any", nodes))


def require_few(count: int) -> None:
    if count > MAX_RULES:
        raise InputError(f"There are {count:,} rules, and the limit is {MAX_RULES:,}.")


def _error(text: str, line: int, column: int, cause: str) -> InputError:
    start = max(0, column - 61)
    excerpt = text[start : start + 120].replace("\t", " ")
    caret = "^".rjust(column - start)
    return InputError(f"Bad rule at line {line}, column {column}: {cause}.\n  {excerpt}\n  {caret}")


def clauses_of(rule: Rule, names: Sequence[str]) -> Clauses:
    """The rule in conjunctive normal form, with no helper variables: its models are coalitions."""
    done: dict[tuple[int, bool], tuple[Node, Clauses]] = {}

    def convert(node: Node, wanted: bool) -> Clauses:
        # `<->` visits its sides twice, which nesting would make exponential.
        if (id(node), wanted) not in done:
            done[id(node), wanted] = node, expand(node, wanted)
        return done[id(node), wanted][1]

    def expand(node: Node, wanted: bool) -> Clauses:
        if node.data == "known":
            literal = _position(rule, node, names) + 1
            return [frozenset([literal if wanted else -literal])]
        if node.data == "negate":
            return convert(node.children[0], not wanted)
        if node.data not in ("all", "any"):
            return convert(_simplified(rule, node), wanted)
        parts = [convert(child, wanted) for child in node.children]
        is_conjunction = (node.data == "all") == wanted
        if (sum if is_conjunction else prod)([len(part) for part in parts]) > MAX_CLAUSES:
            raise rule.error(
                node,
                f"this expands to more than {MAX_CLAUSES:,} clauses. Split it into simpler rules",
            )
        if is_conjunction:
            return list(dict.fromkeys(clause for part in parts for clause in part))
        merged = (frozenset[int]().union(*choice) for choice in product(*parts))
        return list(dict.fromkeys(c for c in merged if not any(-literal in c for literal in c)))

    return convert(rule.tree, True)


def _position(rule: Rule, known: Node, names: Sequence[str]) -> int:
    feature = known.children[0]
    if isinstance(feature, Tree):
        return feature_position(rule, feature, names)
    if feature >= len(names):
        raise InputError(
            f"The clause {rule} has the literal {feature + 1}, but there are {len(names)} features."
        )
    return int(feature)


def _simplified(rule: Rule, node: Node) -> Node:
    """A connective in terms of not, and, or."""
    parts: list[Any] = node.children
    negated: list[Any] = [Tree("negate", [part]) for part in parts]

    def joined(kind: str, children: list[Any]) -> Node:
        return Tree(kind, children, node.meta)

    if node.data == "implies":
        return joined("any", [negated[0], parts[1]])
    if node.data == "iff":
        return joined("all", [joined("implies", parts), joined("implies", parts[::-1])])
    if node.data == "at_most_one":
        if len(parts) * (len(parts) - 1) > 2 * MAX_CLAUSES:
            raise rule.error(node, f"this expands to more than {MAX_CLAUSES:,} clauses")
        return joined("all", [joined("any", list(pair)) for pair in combinations(negated, 2)])
    if node.data == "exactly_one":
        return joined("all", [joined("at_most_one", parts), joined("any", parts)])
    raise rule.error(node, "a rule is on values or on known(...), never both")
