"""A tie in the rule language."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from xai_torch.data.features import Feature
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError
from xai_torch.rules.language import MAX_LENGTH, Rules, name_text, value_literal
from xai_torch.rules.tie import Flags, Floats, Tie
from xai_torch.rules.tie_formulas import Equation, Term, rounded_up, terms_text
from xai_torch.rules.tie_limits import MISSING, OTHER, Limits, States
from xai_torch.rules.tie_lookups import Lookup
from xai_torch.rules.tie_orders import Order
from xai_torch.rules.tie_triples import Triple
from xai_torch.rules.ties import SharedState
from xai_torch.rules.values import ValueRules

# The language has no functions, so a curve is written as so many steps.
_CURVE_STEPS = 10


def rule_texts(tie: Tie, schema: Schema, rows: Tensor, mixed: Tensor) -> Iterator[str]:
    """The tie as a rule, and then any looser rule that its exceptions among `rows` may obey."""
    features = [schema.features[j] for j in tie.features]
    if isinstance(tie, Order):
        yield _order(tie, *features)
    elif isinstance(tie, Lookup):
        # No value is written in under four characters.
        if tie.shape == "curve" or len(tie.values) <= MAX_LENGTH // 4:
            yield _joined(_lookup_clauses(tie, *features))
    elif isinstance(tie, Triple):
        yield _joined(_triple_clauses(tie, features))
    elif isinstance(tie, SharedState):
        yield _joined([next(rule_texts(part, schema, rows, mixed)) for part in tie.parts])
    # The language cannot give a level an amount, so a tariff has no rule.
    elif type(tie) is Equation:
        yield from _equations(tie, schema, rows.numpy())
    elif isinstance(tie, Limits):
        states = [tie.states[k].of(rows[:, tie.features[k]]).numpy() for k in range(2)]
        is_met = np.zeros_like(tie.forbidden)
        is_met[states[0], states[1]] = True
        for forbidden in (tie.forbidden, tie.forbidden & ~is_met):
            if forbidden.any():
                yield _limits(tie, forbidden, is_met, schema, mixed)


def _literal(feature: Feature, code: float) -> str:
    value = feature.decode(float(code))
    if feature.datetime is not None:
        return value_literal(str(value))
    return value_literal(np.float32(value) if feature.float32 else value)


def _among(feature: Feature, codes: Sequence[float] | Floats, is_in: bool = True) -> str:
    name, levels = name_text(feature.name), ", ".join(_literal(feature, code) for code in codes)
    if len(codes) == 1:
        return f"{name} {'==' if is_in else '!='} {levels}"
    return f"{name} {'in' if is_in else 'not in'} ({levels})"


def _joined(clauses: list[str]) -> str:
    return clauses[0] if len(clauses) == 1 else " and ".join(f"({one})" for one in clauses)


def _order(tie: Order, low: Feature, high: Feature) -> str:
    left, right = (
        name_text(feature.name) + ("" if unit == 1 else f" * {unit:g}")
        for feature, unit in zip((low, high), tie.units, strict=True)
    )
    if tie.margin > 1:
        return f"{left} + {tie.margin} <= {right}"
    return f"{left} {'<' if tie.margin else '<='} {right}"


def _lookup_clauses(tie: Lookup, key: Feature, value: Feature) -> list[str]:
    name = name_text(key.name)
    if tie.shape == "table":
        arrow = "<->" if len(tie.determined) == 2 else "->"
        return [
            f"{_among(key, tie.lows[tie.values == one])} {arrow} {_among(value, [one])}"
            for one in np.unique(tie.values)
        ]
    if tie.shape == "curve":
        sign = "<=" if tie.values[0] < tie.values[-1] else ">="
        steps = np.unique(np.arange(1, _CURVE_STEPS) * len(tie.values) // _CURVE_STEPS)
        return [
            f"{name} <= {_literal(key, tie.highs[k])} <-> "
            f"{name_text(value.name)} {sign} {_literal(value, tie.values[k])}"
            for k in steps
        ]
    clauses, is_point = [], tie.lows == tie.highs
    for k, (low, high) in enumerate(zip(tie.lows, tie.highs, strict=True)):
        bounds = []
        if k and is_point[k - 1]:
            bounds.append(f"{name} > {_literal(key, tie.lows[k - 1])}")
        elif np.isfinite(low):
            bounds.append(f"{name} >= {_literal(key, low)}")
        if np.isfinite(high):
            bounds.append(f"{name} <= {_literal(key, high)}")
        premise = _among(key, [low]) if is_point[k] else " and ".join(bounds)
        clauses.append(f"{premise} -> {_among(value, [tie.values[k]])}")
    return clauses


def _equations(tie: Equation, schema: Schema, rows: Floats) -> Iterator[str]:
    def name(j: int) -> str:
        return name_text(schema.names[j])

    def written(factor: float = 1.0, shift: float = 0.0) -> str:
        terms = [Term(term.weight * factor, term.factors) for term in tie.terms if term.factors]
        constant = factor * sum(term.weight for term in tie.terms if not term.factors) + shift
        terms += [Term(constant, ())] if constant else []
        return terms_text(tuple(terms), name, "*", "{:.15g}".format)

    total, value = name(tie.features[-1]), tie.value(rows)
    errors = abs(rows[:, tie.features[-1]] - value)
    is_known = np.isfinite(errors)
    # Floats are equal only by the luck of rounding, unless one is a copy of the other.
    is_whole = all(schema.features[j].whole or j in tie.flags for j in tie.features)
    is_whole &= all(term.weight.is_integer() for term in tie.terms)
    is_copy = written() == name(tie.features[0])
    if (is_whole or is_copy) and tie.is_exact and (errors[is_known] == 0).mean() > 0.9:
        yield f"{written()} == {total}"
        return

    widths = tie.absolute + tie.relative * abs(value)
    worst = float(np.nanmax(np.append((errors / widths)[is_known], 1)))
    for scale in (1.0, worst * 1.001):
        absolute, relative = scale * tie.absolute, scale * tie.relative
        if relative < 1e-9:
            absolute, relative = absolute + relative * abs(value[is_known]).max(), 0.0
        absolute, relative = rounded_up(absolute), rounded_up(relative)
        sides = [1.0] if not relative else np.unique(np.where(value[is_known] < 0, -1.0, 1.0))
        bands = [
            f"{total} >= {written(1 - side * relative, -absolute)} and "
            f"{total} <= {written(1 + side * relative, absolute)}"
            for side in sides
        ]
        yield " or ".join(bands)


def _triple_clauses(tie: Triple, features: list[Feature]) -> list[str]:
    first, second, third = features
    keys, others, results = (one.values for one in tie.states)
    clauses = []
    for k, key in enumerate(keys):
        seen, forbidden = tie.seen[k, :OTHER, :OTHER], tie.forbidden[k, :OTHER, :OTHER]
        given = _among(first, [key])
        clauses += [
            f"{given} and {_among(second, others[is_in])} -> {_among(third, [result])}"
            for result, is_in in zip(results, seen.T, strict=True)
            if is_in.any()
        ]
        if forbidden.all(1).any():
            clauses.append(f"{given} -> {_among(second, others[forbidden.all(1)], False)}")
    return clauses


def _limits(tie: Limits, forbidden: Flags, is_met: Flags, schema: Schema, mixed: Tensor) -> str:
    """The shortest wording that judges the mixed rows as the table of states does."""
    one, other = ((schema.features[tie.features[k]], tie.states[k]) for k in range(2))
    views = [(one, other, forbidden, is_met), (other, one, forbidden.T, is_met.T)]
    on_missing = []
    for first, second, table, met in views:
        if table[MISSING].any() and met[MISSING].any():
            conclusion = _conclusion(*second, table[MISSING], np.asarray(met.any(0)))
            if met[MISSING, MISSING] and not conclusion.endswith(" is missing"):
                conclusion = f"{name_text(second[0].name)} is missing or {conclusion}"
            on_missing.append(f"{name_text(first[0].name)} is missing -> {conclusion}")
    texts = []
    for first, second, table, met in views:
        whole = _implications(first, second, table, met)
        texts.append(_joined([" -> ".join(pair) for pair in whole]))
        texts += [" <-> ".join(pair) for pair in whole if len(whole) == 2]
        if on_missing:
            known = table.copy()
            known[MISSING] = known[:, MISSING] = False
            on_values = [" -> ".join(pair) for pair in _implications(first, second, known, met)]
            texts.append(_joined([*on_missing, *on_values]))

    states = [tie.states[k].of(mixed[:, tie.features[k]]).numpy() for k in range(2)]
    is_allowed = ~forbidden[states[0], states[1]]

    def is_faithful(text: str) -> bool:
        try:
            obeyed = ValueRules(Rules.parse(text), schema).obeyed(mixed)
        except InputError:
            return False
        return bool((obeyed.numpy() == is_allowed).all())

    def cost(text: str) -> int:
        # A reader takes in what is more easily than what is not.
        return len(text) + 10 * (text.count(" != ") + text.count(" not "))

    return next(filter(is_faithful, sorted(texts, key=cost)), texts[0])


def _implications(
    first: tuple[Feature, States], second: tuple[Feature, States], forbidden: Flags, is_met: Flags
) -> list[tuple[str, str]]:
    """A premise and a conclusion for each set of states that rule out the same."""
    is_used, is_reached = np.asarray(is_met.any(1)), np.asarray(is_met.any(0))
    forbidden = forbidden & is_reached
    return [
        (
            _premise(*first, (forbidden == is_out).all(1), is_used),
            _conclusion(*second, is_out, is_reached),
        )
        for is_out in np.unique(forbidden[is_used & forbidden.any(1)], axis=0)[::-1]
    ]


def _known(feature: Feature, states: States, is_in: Flags, is_met: Flags) -> str:
    """That a value which is not missing is in one of these states."""
    inside = states.values[is_in[:OTHER] & is_met[:OTHER]]
    outside = states.values[~is_in[:OTHER] & is_met[:OTHER]]
    if not is_met[OTHER]:
        lists_inside = len(inside) <= len(outside) or not len(outside)
    else:
        lists_inside = not is_in[OTHER]
    if lists_inside:
        return _among(feature, inside)
    if states.is_number and is_met[OTHER] and outside[0] == states.stand_ins.min():
        return f"{name_text(feature.name)} > {_literal(feature, outside[0])}"
    return _among(feature, outside, False)


def _premise(feature: Feature, states: States, is_in: Flags, is_met: Flags) -> str:
    name, known = name_text(feature.name), is_in[:MISSING][is_met[:MISSING]]
    tests = [f"{name} is missing"] if is_in[MISSING] and is_met[MISSING] else []
    if known.all():
        tests.append(f"{name} is not missing")
    elif known.any():
        tests.append(_known(feature, states, is_in, is_met))
    return " or ".join(tests)


def _conclusion(feature: Feature, states: States, is_out: Flags, is_met: Flags) -> str:
    name, known = name_text(feature.name), is_out[:MISSING][is_met[:MISSING]]
    if known.all():
        return f"{name} is missing"
    tests = [f"{name} is not missing"] if is_out[MISSING] else []
    if known.any():
        tests.append(_known(feature, states, ~is_out, is_met))
    return " and ".join(tests)
