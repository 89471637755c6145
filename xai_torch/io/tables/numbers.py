"""Numbers as people and spreadsheets spell them."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

_UNIT = r"[$€£¥₹₩%]|USD|EUR|GBP|CHF|JPY|R\$|US\$"
_SPELLING = re.compile(
    rf"(?P<sign>[-+(]?) ?(?P<before>{_UNIT})? ?(?P<inner>[-+(]?)(?P<digits>[.,]?\d[\d.,' ]*?)(?P<power>[eE][-+]?\d+)?"
    rf" ?(?P<after>{_UNIT})? ?(?P<end>[-)]?)"
)
# The whole part, in groups of three or as in India, and the fraction, under each decimal mark.
_DIGITS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}})(?:\{mark}(\d*))?"
    )
    for mark, group in ((".", ","), (",", r"\."))
}
_LOOKALIKES = str.maketrans({"−": "-", "\u2013": "-", "\u2019": "'"})
_THREE_DECIMALS = re.compile(r"[-+]?([1-9]\d{0,2}\.\d{3}|\d+)")


@dataclass(frozen=True)
class Readings:
    """Some cells' values under each decimal mark; NaN where a cell is no number under it.

    Attributes:
        units: The currencies or percent signs among them.
    """

    values: dict[str, NDArray[np.float64]]
    units: set[str]

    @property
    def marks(self) -> list[str]:
        """The decimal marks under which every cell is a number."""
        return [mark for mark, values in self.values.items() if not np.isnan(values).any()]

    @property
    def doubtful(self) -> NDArray[np.bool_]:
        """The cells, such as 1,234, that are another number under each mark."""
        return np.abs(self.values["."] - self.values[","]) > 0


def read_numbers(cells: Sequence[str]) -> Readings:
    try:
        plain = np.array(cells, np.float64)
    except ValueError:
        pass
    else:
        # Most columns end here. Python alone reads 1_000, and 1.234 alone needs a second look.
        text = "".join(cells)
        if "_" not in text and "." not in text:
            return Readings({".": plain, ",": plain}, set())
        if "_" not in text and not all(map(_THREE_DECIMALS.fullmatch, cells)):
            return Readings({".": plain, ",": np.full_like(plain, np.nan)}, set())
    spelled = [_spelled(cell) for cell in cells]
    values = np.array([own for own, _ in spelled]).reshape(-1, 2)
    return Readings({".": values[:, 0], ",": values[:, 1]}, {unit for _, unit in spelled if unit})


def numbers_under(mark: str, cells: Sequence[str]) -> NDArray[np.float64]:
    """Each cell's value, whatever the other cells hold; NaN where it is no number."""
    if mark == ",":
        return np.array([_spelled(cell)[0][1] for cell in cells], np.float64)
    return read_numbers(cells).values[mark]


def is_serial(distinct: NDArray[np.float64]) -> bool:
    """Whether numbers that never repeat are whole, and lie so densely that measurements would repeat."""
    count = len(distinct)
    return bool((distinct % 1 == 0).all() and np.ptp(distinct) < min(3, max(1, count / 30)) * count)


def whole_number(mark: str, cell: str) -> int | None:
    """A cell's value with all its digits, which a float would round from 2^53 on; None if it is no whole number."""
    text = _plain_texts(cell)[0][mark]
    if float(text) == 0:
        return 0
    if not math.isfinite(float(text)):
        return None
    number = Decimal(text)
    return int(number) if number == number.to_integral_value() else None


def _spelled(cell: str) -> tuple[list[float], str]:
    texts, unit = _plain_texts(cell)
    return [float(text) for text in texts.values()], unit


def _plain_texts(cell: str) -> tuple[dict[str, str], str]:
    """The cell under each decimal mark as Python spells a number, or "nan"; and its unit."""
    texts = dict.fromkeys(_DIGITS, "nan")
    # Spreadsheets mark a number as text with a leading apostrophe, or as ="1".
    text = unicodedata.normalize("NFKC", cell).translate(_LOOKALIKES).lstrip("'=").strip('"')
    if not (match := _SPELLING.fullmatch(text)):
        return texts, ""
    signs, unit = (
        match["sign"] + match["inner"] + match["end"],
        (match["before"] or "") + (match["after"] or ""),
    )
    if signs not in ("", "+", "-", "()"):
        return texts, ""
    power = int((match["power"] or "e0")[1:]) - 2 * (unit == "%")
    sign = "-" if signs in ("-", "()") else ""
    for mark, pattern in _DIGITS.items():
        if parts := pattern.fullmatch(match["digits"]):
            texts[mark] = f"{sign}{re.sub(r'[^0-9]', '', parts[1])}.{parts[2] or 0}e{power}"
    return texts, unit
