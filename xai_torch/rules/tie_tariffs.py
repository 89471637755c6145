"""A number is the sum of an amount for each level of some columns, as a bill is of its options."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xai_torch.devices import to_device
from xai_torch.rules.sparse_fits import sparse_fits
from xai_torch.rules.tie import MAX_EXCEPTIONS, Column, Floats
from xai_torch.rules.tie_formulas import (
    Equation,
    Factor,
    Term,
    fitted_tolerance,
    is_summable,
    tolerance_text,
)

_FEW_NUMBERS, _MAX_LEVELS, _MAX_INDICATORS, _MAX_TARGETS = 12, 30, 200, 20
_SEARCH_ROWS, _FIT_ROWS, _ROWS_A_WEIGHT = 2000, 10_000, 5
# As shares of the spread of the result. The search takes only some of the levels, so it has more.
_NOISE, _NOISE_OF_SEARCH = 0.06, 0.2


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Tariff(Equation):
    """An equation whose first features add an amount for their level, beside its terms.

    Attributes:
        edges, amounts: A line for each of them. Level k lies above `edges[2k]` and at
            `edges[2k + 1]`, and adds `amounts[2k + 1]`. The amounts between levels are unknown.
    """

    edges: Floats
    amounts: Floats

    @property
    def constants(self) -> int:
        return len(self.terms) + int(np.isfinite(self.amounts).sum())

    def value(self, rows: Any) -> Any:
        return super().value(rows) + self._priced(rows).sum(0)

    def _priced(self, rows: Tensor) -> Tensor:
        """`[levelled features, ...]` what each adds."""
        cells = rows.reshape(-1, rows.shape[-1]).T[list(self.features[: len(self.edges)])]
        places = torch.searchsorted(to_device(self.edges, rows), cells.contiguous())
        return to_device(self.amounts, rows).gather(1, places).reshape(len(cells), *rows.shape[:-1])

    def mended(self, rows: Tensor, j: int, origins: Tensor | None = None) -> Tensor:
        k = self.features.index(j)
        if k >= len(self.edges):
            return super().mended(rows, j, origins)
        rows = rows.double()
        priced, total = self._priced(rows), rows[..., self.features[-1]]
        value = super().value(rows) + priced.sum(0)
        is_level = np.isfinite(self.amounts[k, 1::2])
        levels, amounts = (
            to_device(one[k, 1::2][is_level], rows) for one in (self.edges, self.amounts)
        )
        others = value - priced[k]
        nearest = (amounts - (total - others)[..., None]).abs().argmin(-1)
        is_mended = ~self._admits(total, value) & self._admits(total, others + amounts[nearest])
        return torch.where(is_mended, levels[nearest], rows[..., j])

    def _part(self, rows: Tensor, j: int, total: Tensor) -> Tensor:
        return super()._part(rows, j, total - self._priced(rows).sum(0))


def find_tariffs(columns: list[Column]) -> Iterator[Tariff]:
    numbers = [one for one in columns if one.is_number and len(one.distinct) > _FEW_NUMBERS]
    numbers = [one for one in numbers if is_summable(one) and not one.feature.datetime]
    few = [one for one in columns if 1 < len(one.distinct) <= _limit(one)]
    few.sort(key=lambda one: len(one.distinct))
    levels = [(one, code) for one in few for code in range(len(one.distinct))][:_MAX_INDICATORS]
    if not (numbers and levels) or len(numbers) > _MAX_TARGETS:
        return
    owners = numbers + [one for one, _ in levels]
    cells = [one.cells[:_SEARCH_ROWS] for one in numbers] + [
        np.where(one.is_present[:_SEARCH_ROWS], one.codes[:_SEARCH_ROWS] == code, np.nan)
        for one, code in levels
    ]
    each_alone = np.arange(len(owners))[:, None]
    for fit in sparse_fits(np.stack(cells, 1), each_alone, _NOISE_OF_SEARCH, len(numbers)):
        parts = sorted({owners[k] for k in fit.parts}, key=lambda one: one.position)
        priced = [one for one in parts if one not in numbers]
        tie = _fit(numbers[fit.target], priced, [one for one in parts if one in numbers])
        if tie is not None:
            yield tie


def _limit(column: Column) -> int:
    return _FEW_NUMBERS if column.is_number else _MAX_LEVELS


def _fit(target: Column, priced: list[Column], numbers: list[Column]) -> Tariff | None:
    """Least squares on all levels of these columns, without the rows that fit worst."""
    columns = [*priced, *numbers, target]
    rows = np.flatnonzero(np.all([one.is_present for one in columns], 0))[:_FIT_ROWS]
    codes = [np.unique(one.codes[rows]) for one in priced]
    blocks = [one.codes[rows, None] == seen for one, seen in zip(priced, codes, strict=True)]
    blocks += [one.cells[rows, None] for one in numbers]
    if not priced or len(rows) < _ROWS_A_WEIGHT * sum(block.shape[1] for block in blocks):
        return None
    design, total = np.hstack(blocks).astype(float), target.cells[rows]
    is_kept = np.ones(len(rows), bool)
    for _ in range(3):
        weights = np.linalg.lstsq(design[is_kept], total[is_kept], rcond=1e-10)[0]
        errors = abs(total - design @ weights)
        usual = np.quantile(errors, 1 - 2 * MAX_EXCEPTIONS)
        is_kept = errors <= 2 * usual + 1e-9 * total.std()
    noise = np.sqrt(np.mean(errors[is_kept] ** 2)) / total[is_kept].std()
    fitted = fitted_tolerance(total, design @ weights, columns, (1e-6 * abs(total).max(), 0.0))
    # One column that gives the number exactly is a lookup.
    if not noise <= _NOISE or fitted is None or (fitted[2] and len(columns) == 2):
        return None

    absolute, relative, is_exact = fitted
    each = np.split(weights, np.cumsum([len(seen) for seen in codes]))
    edges = np.full((len(priced), 2 * max(map(len, codes))), np.inf)
    amounts = np.full((len(priced), edges.shape[1] + 1), np.nan)
    for k, seen in enumerate(codes):
        levels = priced[k].distinct[seen]
        edges[k, : 2 * len(seen)] = np.stack([np.nextafter(levels, -np.inf), levels], 1).ravel()
        amounts[k, 1 : 2 * len(seen) : 2] = each[k]
    text = f"{target.name} {'=' if is_exact else '≈'} "
    text += "the sum of an amount for each of " if len(priced) > 1 else "an amount for each "
    text += ", ".join(one.name for one in priced)
    terms = []
    for one, weight in zip(numbers, each[-1].tolist(), strict=True):
        terms.append(Term(weight, (Factor(one.position),)))
        text += f" {'-' if weight < 0 else '+'} {abs(weight):.3g} × {one.name}"
    return Tariff(
        features=tuple(one.position for one in columns),
        kind="sum",
        text=text + ("" if is_exact else tolerance_text(absolute, relative, total)),
        determined=tuple(one.position for one in (*numbers, target)),
        terms=tuple(terms),
        edges=edges,
        amounts=amounts,
        absolute=absolute,
        relative=relative,
        is_exact=is_exact,
        decimals=tuple(one.decimals for one in columns),
        flags=(),
    )
