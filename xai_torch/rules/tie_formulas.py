"""One column is a sum, a product or a ratio of others, exactly or within a learned tolerance."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xai_torch.rules.sparse_fits import SparseFit, sparse_fits
from xai_torch.rules.tie import MAX_EXCEPTIONS, Column, Floats, Tie, with_value

_SEARCH_ROWS, _FIT_ROWS = 2000, 5000
# The most noise, as a share of the spread of the result. Whole powers and equal weights seldom
# come from mere correlation, so they may have more.
_NOISE_OF_PLAIN, _NOISE_OF_PAIR, _NOISE_OF_WEIGHTED = 0.15, 0.15, 0.02
_NOISE_OF_PRODUCT, _POWER_ERROR = 0.25, 0.05
_MAX_POWER, _MAX_REARRANGED = 3, 5
# Sums of products are sought among at most so many numbers.
_MAX_MULTIPLIED = 20
# Beyond this, the squares of products overflow.
_MAX_SIZE = 1e50


class Factor(NamedTuple):
    """`(shift + scale * x) ** power`. The shift is 1 for a rate, as in `1 - discount`."""

    feature: int
    power: int = 1
    shift: float = 0.0
    scale: float = 1.0

    def of(self, rows: Any) -> Any:
        return (self.shift + self.scale * rows[..., self.feature]) ** self.power


class Term(NamedTuple):
    weight: float
    factors: tuple[Factor, ...]

    def of(self, rows: Any) -> Any:
        return self.weight * math.prod(factor.of(rows) for factor in self.factors)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Equation(Tie):
    """The last feature is the sum of `terms`, within `absolute + relative * |that sum|`.

    Attributes:
        is_exact: Whether the tolerance is only rounding.
        decimals: Those that each feature is written with, or None.
        flags: The features that are true or false.
    """

    terms: tuple[Term, ...]
    absolute: float
    relative: float
    is_exact: bool
    decimals: tuple[int | None, ...]
    flags: tuple[int, ...]

    @property
    def constants(self) -> int:
        """How many were fitted to the rows."""
        return len(self.terms)

    def value(self, rows: Any) -> Any:
        return sum(term.of(rows) for term in self.terms)

    def holds(self, rows: Tensor) -> Tensor:
        rows = rows.double()
        return self._admits(rows[..., self.features[-1]], self.value(rows))

    def _admits(self, total: Tensor, value: Tensor) -> Tensor:
        is_within = ~((total - value).abs() > self.absolute + self.relative * value.abs())
        return is_within | value.isinf()

    def mended(self, rows: Tensor, j: int, origins: Tensor | None = None) -> Tensor:
        rows = rows.double()
        present, decimals = rows[..., j], self.decimals[self.features.index(j)]
        mended = present
        # Each attempt overrules the earlier ones where the tie holds with it.
        for basis in (None,) if origins is None or self.is_exact else (None, origins.double()):
            solved = self._proposed(rows, j, basis)
            # A part may need more decimals than the table writes, unless it is a whole number.
            attempts = [] if decimals == 0 else [solved]
            if decimals is not None:
                attempts.append((solved * 10**decimals).round() / 10**decimals)
            for attempt in attempts:
                is_usable = solved.isfinite() & self.holds(with_value(rows, j, attempt))
                if j in self.flags:
                    is_usable &= (attempt == 0) | (attempt == 1)
                mended = torch.where(is_usable, attempt, mended)
        return torch.where(present.isnan(), present, mended)

    def _proposed(self, rows: Tensor, j: int, origins: Tensor | None = None) -> Tensor:
        """The value of `j` that makes both sides equal, but for the residual of the origin."""
        target = self.features[-1]
        ratio: Tensor | float = 1.0
        difference: Tensor | float = 0.0
        if origins is not None:
            value, total = self.value(origins), origins[..., target]
            total = torch.where(self.holds(origins), total, torch.nan)
            is_relative = self.relative * value.abs() > self.absolute
            ratio = torch.where(is_relative, total / value, 1.0)
            difference = torch.where(is_relative, 0.0, total - value)
        if j == target:
            solved: Tensor = self.value(rows) * ratio + difference
            return solved
        return self._part(rows, j, (rows[..., target] - difference) / ratio)

    def _part(self, rows: Tensor, j: int, total: Tensor) -> Tensor:
        term, factor = next(
            (term, factor) for term in self.terms for factor in term.factors if factor.feature == j
        )
        others = sum(other.of(rows) for other in self.terms if other is not term)
        rest = Term(term.weight, tuple(other for other in term.factors if other is not factor))
        powered: Tensor = (total - others) / rest.of(rows)
        if factor.power % 2:
            base = (powered.abs() ** (1 / factor.power)).copysign(powered)
        else:
            base = (powered ** (1 / factor.power)).copysign(rows[..., j])
        return (base - factor.shift) / factor.scale


def find_equations(columns: list[Column], rows: Floats) -> Iterator[Equation]:
    numbers = {
        column.position: column
        for column in columns
        if (column.is_number or _is_flag(column)) and is_summable(column)
    }
    if len(numbers) < 2:
        return
    sample = rows[: max(_SEARCH_ROWS, 3 * len(numbers))]
    forms = [*_sums(numbers, sample), *_products(numbers, sample)]
    forms += _sums_of_products(numbers, sample)
    seen = set()
    for form in forms:
        # The noise or the rounding is in one column, and the tolerance is tightest around that.
        for target, terms in _rearranged(*form):
            shape = target, frozenset(frozenset(term.factors) for term in terms)
            tie = None if shape in seen else _equation(target, terms, numbers, rows[:_FIT_ROWS])
            seen.add(shape)
            if tie is not None:
                yield tie


def is_summable(column: Column) -> bool:
    return len(column.distinct) > 1 and 1 / _MAX_SIZE < abs(column.distinct).max() < _MAX_SIZE


def _is_flag(column: Column) -> bool:
    """Whether its codes are False and True, which count as 0 and 1."""
    levels = column.feature.levels
    return levels == (False, True) and isinstance(levels[0], bool)


_Form = tuple[int, tuple[Term, ...]]


def _rearranged(target: int, terms: tuple[Term, ...]) -> Iterator[_Form]:
    """A form, and the same one solved for each of its parts."""
    yield target, terms
    if len(terms) == 1:
        factors = (*terms[0].factors, Factor(target, -1))
        for solved in terms[0].factors:
            if abs(solved.power) == 1 and not solved.shift:
                rest = [
                    one._replace(power=-one.power * solved.power)
                    for one in factors
                    if one != solved
                ]
                yield solved.feature, _product(rest)
        return
    if any(len(term.factors) > 1 for term in terms):
        return
    weights = {term.factors[0].feature: term.weight for term in terms[:-1]} | {target: -1.0}
    if len(weights) <= _MAX_REARRANGED:
        for j in list(weights)[:-1]:
            yield j, _sum({k: -weight / weights[j] for k, weight in weights.items() if k != j})


def _sum(weights: dict[int, float]) -> tuple[Term, ...]:
    order = sorted(weights, key=lambda j: (weights[j] < 0, j))
    return (*(Term(weights[j], (Factor(j),)) for j in order), Term(0.0, ()))


def _product(factors: list[Factor]) -> tuple[Term, ...]:
    return (Term(1.0, tuple(sorted(factors, key=lambda one: (one.power < 0, one.shift, one)))),)


def _sums(numbers: dict[int, Column], rows: Floats) -> Iterator[_Form]:
    positions = list(numbers)
    for fit in sparse_fits(rows[:, positions], np.array(positions)[:, None], _NOISE_OF_PLAIN):
        target, parts = positions[fit.target], [positions[k] for k in fit.parts]
        weights = _sum_weights(fit, rows[:, target], rows[:, parts], numbers[target])
        if weights is not None:
            yield target, _sum(dict(zip(parts, weights.tolist(), strict=True)))


def _sums_of_products(numbers: dict[int, Column], rows: Floats) -> Iterator[_Form]:
    """Such as `quantity × price + shipping`."""
    amounts = [j for j, column in numbers.items() if not column.feature.datetime]
    if not 4 <= len(amounts) <= _MAX_MULTIPLIED:
        return
    members = [*((j,) for j in amounts), *combinations(amounts, 2)]
    cells = np.stack([rows[:, list(one)].prod(1) for one in members], 1)
    owners = np.array([(one[0], one[-1]) for one in members])
    for fit in sparse_fits(cells, owners, _NOISE_OF_WEIGHTED, targets=len(amounts)):
        if len(fit.parts) < 2 or max(fit.parts) < len(amounts):
            continue
        target = amounts[fit.target]
        weights = _sum_weights(fit, rows[:, target], cells[:, fit.parts], numbers[target])
        if weights is not None:
            pairs = zip(weights.tolist(), fit.parts, strict=True)
            terms = [Term(weight, tuple(map(Factor, members[k]))) for weight, k in pairs]
            terms.sort(key=lambda term: (term.weight < 0, -len(term.factors)))
            yield target, (*terms, Term(0.0, ()))


def _sum_weights(fit: SparseFit, total: Floats, parts: Floats, column: Column) -> Floats | None:
    """Equal weights if they do about as well as the fitted ones; None if the fit is too loose."""
    total, parts = total[fit.rows], parts[fit.rows]
    fitted = (total - parts @ fit.weights).std()
    signs = np.sign(fit.weights)
    signed = parts @ signs - (parts @ signs).mean()
    common = signed @ (total - total.mean()) / (signed @ signed)
    if len(signs) > 1:
        for weights in (signs, signs * common):
            if (total - parts @ weights).std() <= 1.1 * fitted + 1e-7 * total.std():
                return np.asarray(weights)
    if column.decimals is not None and fitted <= 0.3 * 10.0**-column.decimals:
        return fit.weights
    # Two dates are close because the table spans years. That is an order, at most.
    is_pair = len(signs) == 1 and not column.feature.datetime
    limit = _NOISE_OF_PAIR if is_pair else _NOISE_OF_WEIGHTED * (not column.feature.datetime)
    return fit.weights if fit.noise <= limit + 1e-7 else None


def _products(numbers: dict[int, Column], rows: Floats) -> Iterator[_Form]:
    """A product is a sum of logarithms with whole weights."""
    amounts = [column for column in numbers.values() if not column.feature.datetime]
    factors = [Factor(column.position) for column in amounts]
    plain = len(factors)
    if plain < 2:
        return
    if plain <= 50:
        factors += [factor for column in amounts for factor in _rates(column)]
    sizes = abs(np.stack([factor.of(rows) for factor in factors], 1))
    logs = np.log(np.where(sizes > 0, sizes, np.nan))
    owners = np.array([[factor.feature] for factor in factors])
    for fit in sparse_fits(logs, owners, _NOISE_OF_PRODUCT, targets=plain):
        powers = fit.weights.round().astype(int)
        if not powers.all() or abs(powers).max() > _MAX_POWER:
            continue
        total, parts = logs[fit.rows, fit.target], logs[fit.rows][:, fit.parts]
        noise = (total - parts @ powers).std() / total.std()
        # Among many correlated columns, some long product comes close by chance.
        limit = _NOISE_OF_PAIR if len(powers) == 1 else _NOISE_OF_PLAIN / (len(powers) - 1)
        if len(powers) == 2 and abs(fit.weights - powers).max() <= _POWER_ERROR:
            limit = _NOISE_OF_PRODUCT
        if noise <= min(limit, 1.25 * fit.noise + 1e-7):
            chosen = zip(fit.parts, powers.tolist(), strict=True)
            found = [factors[k]._replace(power=power) for k, power in chosen]
            yield factors[fit.target].feature, _product(found)


def _rates(column: Column) -> Iterator[Factor]:
    """`1 - x` and `1 + x`, for a column that may be a share or a percentage."""
    least, most = np.quantile(column.cells[column.is_present], [0.01, 0.99])
    if least >= 0 and most <= 100:
        scale = 1.0 if most <= 1 else 0.01
        yield Factor(column.position, 1, 1.0, -scale)
        yield Factor(column.position, 1, 1.0, scale)


def _equation(
    target: int, terms: tuple[Term, ...], numbers: dict[int, Column], rows: Floats
) -> Equation | None:
    """The form with its constants and its tolerance, if nearly all rows keep it."""
    features = (*(factor.feature for term in terms for factor in term.factors), target)
    columns = [numbers[j] for j in features]
    values = np.stack(
        [np.broadcast_to(Term(1.0, one.factors).of(rows), len(rows)) for one in terms]
    )
    is_known = np.isfinite(values).all(0) & ~np.isnan(rows[:, target])
    values, total = values[:, is_known], rows[is_known, target]
    if not values.any():
        return None

    is_product = len(terms) == 1
    weights = np.array([term.weight for term in terms])
    # Arithmetic is as precise as its largest number allows.
    precision = 5e-7 if any(column.feature.float32 for column in columns) else 1e-12
    size = np.quantile(abs(weights) @ abs(values), 0.98)
    floor = (0.0, precision) if is_product else (4 * precision * size, 0.0)
    weights = _short(_refitted(weights, values, total), values, total, precision * size)
    tolerance = fitted_tolerance(total, weights @ values, columns, floor)
    if tolerance is None:
        return None

    absolute, relative, is_exact = tolerance
    weighted = (Term(w, term.factors) for w, term in zip(weights.tolist(), terms, strict=True))
    tie = Equation(
        features=features,
        kind="product" if sum(1 for weight in weights if weight) == 1 else "sum",
        text="",
        determined=features,
        terms=tuple(term for term in weighted if term.weight),
        absolute=absolute,
        relative=relative,
        is_exact=is_exact,
        decimals=tuple(column.decimals for column in columns),
        flags=tuple(column.position for column in columns if _is_flag(column)),
    )
    if {factor.feature for term in tie.terms for factor in term.factors} != set(features[:-1]):
        return None
    right = terms_text(tie.terms, lambda j: numbers[j].name, "×", "{:.6g}".format)
    text = f"{columns[-1].name} {'=' if is_exact else '≈'} {right}"
    return replace(tie, text=text + ("" if is_exact else tolerance_text(absolute, relative, total)))


def tolerance_text(absolute: float, relative: float, total: Floats) -> str:
    """Both the share and the amount, unless one is nothing beside the other."""
    typical = relative * np.median(abs(total))
    parts = [f"{rounded_up(relative) * 100:g}%"] if 100 * typical > absolute else []
    parts += [f"{rounded_up(absolute):,.15g}"] if 100 * absolute > typical else []
    return f", within {' plus '.join(parts)}"


def rounded_up(number: float) -> float:
    return float(Context(2, ROUND_CEILING).create_decimal(f"{number:.4g}"))


def _refitted(weights: Floats, values: Floats, total: Floats) -> Floats:
    """With a product's factor or a sum's constant, which comes last."""
    if len(weights) > 1:
        errors = total - weights @ values
        low, high = np.quantile(errors, [0.02, 0.98])
        return np.append(weights[:-1], errors[(errors >= low) & (errors <= high)].mean())
    # Rounding matters least in the largest values.
    is_large = abs(values[0]) >= np.median(abs(values[0][values[0] != 0]))
    return np.array([np.median(total[is_large] / values[0][is_large])])


def _short(weights: Floats, values: Floats, total: Floats, floor: float) -> Floats:
    """The weights with as few digits as leave the errors about as small."""

    def error(tried: Floats) -> float:
        return float(np.quantile(abs(total - tried @ values), 0.9))

    allowed = (1.05 + 2 / math.sqrt(len(total))) * error(weights) + floor
    for k in range(len(weights)):
        weight = float(weights[k])
        # A factor that parts have in common stays common.
        shares = np.where(abs(weights) == abs(weight), np.sign(weights) * np.sign(weight), 0)
        options = [0.0]
        for digits in range(1, 10):
            options += [float(f"{weight:.{digits}g}")]
            if digits <= 4 and 0 < abs(weight) < 1:
                options += [1 / float(f"{1 / weight:.{digits}g}")]
        for option in options:
            tried = np.where(shares != 0, shares * option, weights)
            if k < len(weights) - 1:
                # The constant makes up for what the weight loses on average.
                tried[-1] += (weight - option) * np.median(shares @ values)
            if error(tried) <= allowed:
                weights = tried
                break
    return weights


def fitted_tolerance(
    total: Floats, value: Floats, columns: list[Column], floor: tuple[float, float]
) -> tuple[float, float, bool] | None:
    """The narrowest absolute and relative tolerance that all but a few gross errors keep.

    Returns:
        Those, and whether they are only the rounding of the last column.
    """
    step = 0.0 if columns[-1].decimals is None else 10.0 ** -columns[-1].decimals
    errors, sizes = abs(total - value), abs(value)
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    beyond_floor = np.maximum(errors - floor[0] - floor[1] * sizes, 0)
    found = []
    # Noise of one size, noise in proportion beside rounding, and some of each.
    for rounding, absolute, relative in ((0, 1, 0), (step / 2, 0, 1), (0, typical / 4, 1)):
        widths = absolute + relative * sizes
        excess = np.maximum(beyond_floor - rounding, 0)
        scaled = np.where(excess > 0, excess / widths, 0)
        usual = np.quantile(scaled, 1 - 2 * MAX_EXCEPTIONS, method="higher")
        inliers = scaled[scaled <= 3 * usual]
        if not np.isfinite(usual) or len(inliers) < (1 - MAX_EXCEPTIONS) * len(scaled):
            continue
        # Further rows will reach a little beyond these, and the more so the fewer these are.
        slack = 1.02 + 5 / len(inliers)
        scale = slack * min(inliers.max(), 1.15 * np.quantile(inliers, 0.995))
        found.append((floor[0] + rounding + scale * absolute, floor[1] + scale * relative))
    if not found:
        return None
    absolute, relative = min(found, key=lambda pair: pair[0] + pair[1] * typical)
    # The formula's own value must pass once it is rounded as the column is.
    absolute = max(absolute, step / 2 * (1 + 1e-6) + floor[0])
    is_exact = relative <= max(2 * floor[1], 2e-12)
    is_exact &= absolute <= step * len(columns) / 2 + 2 * floor[0]
    return float(absolute), float(relative), bool(is_exact)


def terms_text(
    terms: tuple[Term, ...], name: Callable[[int], str], times: str, number: Callable[[float], str]
) -> str:
    """`2 × a / b - c`, in the notation of the caller."""
    text = ""
    for term in sorted(terms, key=lambda term: term.weight < 0) if terms[0].weight < 0 else terms:
        above: list[str] = []
        below: list[str] = []
        for factor in term.factors:
            base = name(factor.feature)
            if factor.shift:
                base += "" if abs(factor.scale) == 1 else " / 100"
                base = f"(1 {'-' if factor.scale < 0 else '+'} {base})"
            (above if factor.power > 0 else below).extend([base] * abs(factor.power))
        size = abs(term.weight)
        if above and len(f"{1 / size:.9g}") + 2 < len(f"{size:.9g}"):
            below.append(number(1 / size))
        elif size != 1 or not above:
            above.insert(0, number(size))
        text += " - " if term.weight < 0 else " + "
        text += " / ".join([f" {times} ".join(above), *below])
    return text[3:] if text.startswith(" + ") else f"-{text[3:]}"
