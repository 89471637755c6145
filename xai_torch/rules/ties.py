"""`find_ties`: the relations between columns that a table keeps, each fact once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from xai_torch.data.infinities import is_infinite
from xai_torch.data.levels import is_identifier_name
from xai_torch.data.schema import Schema
from xai_torch.rules.tie import (
    MAX_EXCEPTIONS,
    Column,
    Floats,
    is_beyond_luck,
    surprise_needed,
    with_value,
)
from xai_torch.rules.tie import Tie as Tie
from xai_torch.rules.tie_formulas import Equation, find_equations
from xai_torch.rules.tie_limits import Limits, find_limits
from xai_torch.rules.tie_lookups import Lookup, find_lookups
from xai_torch.rules.tie_orders import find_orders
from xai_torch.rules.tie_tariffs import Tariff, find_tariffs
from xai_torch.rules.tie_triples import Triple, find_triples

MAX_TIES = 200
_MAX_ROWS, _MAX_CELLS, _MIN_ROWS = 50_000, 5_000_000, 10
_MIXED_ROWS, _TRIED_ROWS = 4000, 200
# A formula with noise must break this share of mixed rows, or it is a mere correlation.
_MIN_NOISY_STRENGTH = 0.55
# A looser formula of two columns may be a shadow of a longer one.
_TIGHT_PAIR = 0.85
# A tie adds nothing if others rule out this share of what it does.
_IMPLIED = 0.95
# A column that is missing this often does not carry a fact from one tie to another.
_OFTEN_MISSING = 0.2
_LONG_TABLE = 200


def find_ties(schema: Schema, rows: Tensor) -> list[Tie]:
    """Find the ties of a table, strongest first.

    Args:
        schema: Its schema. An image or a sequence has no ties.
        rows: `[n, d]` encoded rows. Of a long table, a fixed sample is read.
    """
    if not schema.is_table or len(rows) < _MIN_ROWS or rows.shape[1] < 2:
        return []
    # Logarithms of 0 and the like become NaN, which stands for unknown.
    with np.errstate(all="ignore"), torch.no_grad():
        cells = _sample(schema, rows)
        columns = [Column(j, one, cells[:, j].copy()) for j, one in enumerate(schema.features)]
        columns = [column for column in columns if not _is_row_id(column)]
        # A part of a date is tied to its date, and to anything else only through that.
        plain = [column for column in columns if not column.feature.is_date_part]
        found = [
            *find_equations(plain, cells),
            *find_tariffs(plain),
            *find_lookups(columns),
            *find_triples(plain),
            *find_orders(plain),
            *find_limits(plain),
        ]
        kept = _distinct_facts(found, torch.from_numpy(cells))
    formulas = tuple(tie for tie in reversed(kept) if tie.is_formula)
    kept = [replace(tie, formulas=formulas) if isinstance(tie, Limits) else tie for tie in kept]
    return sorted(kept, key=lambda tie: -tie.strength)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class SharedState(Tie):
    """Columns that are all in one state together, such as "no internet"."""

    parts: tuple[Limits, ...]

    def holds(self, rows: Tensor) -> Tensor:
        return torch.stack([part.holds(rows) for part in self.parts]).all(0)

    def _proposed(self, rows: Tensor, j: int) -> Tensor:
        return next(part for part in self.parts if j in part.features).mended(rows, j)


def one_line_each(ties: list[Tie], rows: Tensor) -> list[Tie]:
    """The ties for a reader, with those that share one state as one.

    `find_ties` keeps them apart, so that a change to any one column can mend each.
    """
    groups: dict[str, list[Limits]] = {}
    for tie in ties:
        if isinstance(tie, Limits) and tie.shared:
            groups.setdefault(tie.shared[0], []).append(tie)
    for premise, parts in groups.items():
        if len(parts) == 1:
            continue
        parts.sort(key=lambda part: part.features)
        features = (parts[0].features[0], *(part.features[1] for part in parts))
        each = ", and when ".join(part.shared[1] for part in parts if part.shared)
        whole = SharedState(
            features=features,
            kind="implies",
            text=f"{premise} exactly when {each}",
            parts=tuple(parts),
        )
        exceptions = float((~whole.holds(rows)).double().mean())
        strength = float((~whole.holds(mixed_rows(rows.cpu(), _MIXED_ROWS)[0])).double().mean())
        ties = [tie for tie in ties if tie not in parts]
        ties.append(replace(whole, strength=strength, exceptions=exceptions))
    return sorted(ties, key=lambda tie: -tie.strength)


def _sample(schema: Schema, rows: Tensor) -> Floats:
    """Rows in a random order, so that the first few are a sample too."""
    count = min(len(rows), _MAX_ROWS, max(_MAX_CELLS // rows.shape[1], 1000))
    random = np.random.default_rng(0)
    chosen = torch.from_numpy(random.choice(len(rows), count, replace=False))
    cells: Floats = rows.detach()[chosen.to(rows.device)].cpu().double().numpy()
    # A tie among a column's finite values would be broken by each of its infinities.
    cells[:, (np.isinf(cells) | is_infinite(cells)).any(0)] = np.nan
    for j, feature in enumerate(schema.features):
        if feature.levels is not None:
            # Free text is no key to look other columns up by, and no tie should quote it.
            cells[(cells[:, j] >= len(feature.levels)) | feature.is_free, j] = np.nan

    # Copies of a row, as oversampling makes, are no further evidence. But where no column is
    # fine enough to tell rows apart, equal rows are different cases.
    bits = cells.view(np.uint64)
    hashes = (bits ^ (bits >> 32)) @ random.integers(2**63, size=cells.shape[1], dtype=np.uint64)
    firsts = np.sort(np.unique(hashes, return_index=True)[1])
    if count / 20 <= len(firsts) < 0.9 * count:
        finest = max(len(np.unique(column)) for column in cells[firsts].T)
        if cells.shape[1] > 2 and finest >= max(len(firsts) / 2, 30):
            return cells[firsts]
    return cells


def _is_row_id(column: Column) -> bool:
    count = int(column.counts.sum())
    if column.feature.datetime or len(column.distinct) < max(0.9 * count, 1):
        return False
    if not column.is_number or is_identifier_name(column.feature.name):
        return True
    return column.feature.whole and column.distinct[-1] - column.distinct[0] == count - 1


def mixed_rows(rows: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Rows whose cells each come from a random row, and the positions of those rows."""
    shape = min(most, max(_MAX_CELLS // rows.shape[1], 100)), rows.shape[1]
    donors = torch.from_numpy(np.random.default_rng(0).integers(len(rows), size=shape))
    return rows.gather(0, donors), donors


def _distinct_facts(found: list[Tie], rows: Tensor) -> list[Tie]:
    """Measure the candidates, and keep those that do not follow from better ones."""
    count, width = rows.shape
    mixed, donors = mixed_rows(rows, _MIXED_ROWS)
    measured = []
    for tie in found:
        broken = int((~tie.holds(rows)).sum())
        strength = float((~tie.holds(mixed)).double().mean())
        tie = replace(tie, strength=strength, exceptions=broken / count)
        if isinstance(tie, Equation):
            known = int((~rows[:, list(tie.features)].isnan().any(1)).sum())
            testable = float((~mixed[:, list(tie.features)].isnan().any(1)).double().mean())
            share = strength / max(testable, 1 / len(mixed))
            surprise = surprise_needed(float(width) ** len(tie.features))
            # Its constants were fitted to the rows, and the chance of a fit is far below e^-1.
            evidence = (known - tie.constants) * -np.log(max(1 - share, 1e-3))
            is_sound = is_beyond_luck(broken, evidence, surprise)
            is_sound &= broken <= 1.5 * MAX_EXCEPTIONS * known
            if not is_sound or not (tie.is_exact or share >= _MIN_NOISY_STRENGTH):
                continue
        measured.append(tie)

    kept: list[Tie] = []
    implied: list[Tie] = []
    for tie in sorted(_best_forms(measured), key=_precedence):
        if len(kept) == MAX_TIES:
            break
        # A limit that follows is still a step towards others, in a longer chain.
        if not _follows(tie, kept + implied, rows, mixed, donors):
            kept.append(tie)
        elif isinstance(tie, Limits):
            implied.append(tie)
    return kept


def _best_forms(ties: list[Tie]) -> list[Tie]:
    """Of the formulas among the same columns, the tightest; or if it is close, the plainest."""

    def looseness(tie: Equation) -> tuple[float, int]:
        inverses = sum(term.weight < 0 for term in tie.terms if term.factors)
        inverses += sum(factor.power < 0 for term in tie.terms for factor in term.factors)
        slack = (1.02 - tie.strength) * (1.5 if inverses else 1) * (1 if tie.is_exact else 2)
        return round(float(np.log(slack)) * 5), -tie.features[-1]

    best: dict[frozenset[int], Tie] = {}
    for tie in sorted((tie for tie in ties if type(tie) is Equation), key=looseness):
        best.setdefault(frozenset(tie.features), tie)
    limits = {frozenset(tie.features): tie.strength for tie in ties if isinstance(tie, Limits)}
    tariffs = [tie.features for tie in ties if isinstance(tie, Tariff) and len(tie.features) > 2]

    def is_side_effect(tie: Tie) -> bool:
        # A price may betray one of the options that it adds up.
        if isinstance(tie, Lookup) and tie.shape == "bands":
            return any(tie.features[0] == one[-1] and tie.features[1] in one for one in tariffs)
        # An order that is a small part of what two columns keep comes from how they are coded.
        return tie.kind == "order" and limits.get(frozenset(tie.features), 0) >= 2 * tie.strength

    others = (tie for tie in ties if type(tie) is not Equation and not is_side_effect(tie))
    return [*best.values(), *others]


def _precedence(tie: Tie) -> tuple[float, ...]:
    """Exact and simple facts come first, so that it is the others that follow from them."""
    if isinstance(tie, Tariff):
        return 2.1, not tie.is_exact, -tie.strength
    if isinstance(tie, Triple):
        return 2.2, -tie.alone
    if isinstance(tie, Equation):
        if not _is_close(tie) and tie.strength < _TIGHT_PAIR:
            return 2.3, -tie.strength
        return 0 if tie.is_exact else 2, len(tie.features), -tie.strength
    if isinstance(tie, Lookup):
        # Of city, region and country, it is the longest step that follows from the others.
        step = len(tie.values) / len(np.unique(tie.values))
        return 1, -len(tie.determined), step, *tie.features
    if tie.kind == "order":
        return 3, -tie.strength
    # Columns that share one state, such as "no internet", are all tied to the first of them.
    return 4, not (isinstance(tie, Limits) and tie.shared), *sorted(tie.features)


def _follows(tie: Tie, kept: list[Tie], rows: Tensor, mixed: Tensor, donors: Tensor) -> bool:
    features = set(tie.features)
    equations = [other for other in kept if type(other) is Equation]
    if isinstance(tie, Tariff | Triple):
        is_restated = any(set(other.features) == features for other in kept)
        return is_restated or tie.features[-1] in _closure(set(tie.features[:-1]), kept)
    if isinstance(tie, Equation):
        are_known = [j in _closure(features - {j}, kept) for j in features]
        if all(are_known) or (any(are_known) and not tie.is_exact):
            return True
        # A formula with noise may be an exact one without its smallest part.
        known = _closure(features - {tie.features[-1]}, kept)
        return not tie.is_exact and any(
            tie.features[-1] in other.features and known & set(other.features)
            for other in equations
        )
    # What a formula's columns determine is tied to them too, but not what a loose one suggests.
    links = [*filter(_is_close, equations), *(one for one in kept if isinstance(one, Lookup))]
    # A formula says nothing of what is missing.
    for equation in [] if isinstance(tie, Limits) and tie.is_about_missing else equations:
        if _is_close(equation) and features <= _closure(set(equation.features), links):
            return True

    places = (~tie.holds(mixed)).nonzero()[:_TRIED_ROWS, 0]
    breaking = mixed[places]
    is_left = torch.ones(len(places), dtype=torch.bool, device="cpu")
    pairs = [other for other in kept if len(other.features) == 2 and features & {*other.features}]
    # Nobody would read a fact out of two long tables.
    pairs = [other for other in pairs if not _is_long(other) or {*other.features} == features]
    by_features = {frozenset(other.features): other for other in pairs}
    for other in kept:
        if set(other.features) == features:
            is_left &= other.holds(breaking)
        elif isinstance(other, Triple) and features < set(other.features):
            side = next(k for k, j in enumerate(other.features) if j not in features)
            options = [
                with_value(breaking, other.features[side], value)
                for value in torch.from_numpy(other.states[side].values)
            ]
            is_left &= other.holds(torch.stack(options)).any(0)
    first, second = tie.features
    for third in sorted({j for other in pairs for j in other.features} - features):
        one, two = (by_features.get(frozenset((j, third))) for j in (first, second))
        if one is not None and two is not None:
            # A row is ruled out already if no value of a third column suits both of its own.
            values = [rows[donors[places, j], third] for j in (first, second)]
            tried = torch.stack([with_value(breaking, third, value) for value in values])
            suits = one.holds(tried) & two.holds(tried)
            if rows[:, third].isnan().double().mean() < _OFTEN_MISSING:
                suits &= ~tried[..., third].isnan()
            is_left &= suits.any(0)
    return len(places) > 0 and float(is_left.double().mean()) <= 1 - _IMPLIED


def _is_close(equation: Equation) -> bool:
    return equation.is_exact or len(equation.features) > 2


def _is_long(tie: Tie) -> bool:
    return isinstance(tie, Lookup) and tie.shape == "table" and len(tie.values) > _LONG_TABLE


def _closure(known: set[int], ties: Sequence[Tie]) -> set[int]:
    """The features that follow from the known ones."""
    while True:
        further = {j for tie in ties for j in tie.determined if set(tie.features) - known == {j}}
        if not further:
            return known
        known = known | further
