"""Numbers and names as they are written in results, plots and the report."""

import math
import re
import textwrap
from collections.abc import Sequence

from xai_torch.errors import printable


def number(value: float, digits: int = 3, *, signed: bool = False) -> str:
    """At least `digits` significant digits; an exponent only where the number is huge or tiny."""
    sign = "+" if signed and value != 0 else ""
    if 10 ** (digits - 1) <= abs(value) < 1e15:
        return f"{value:{sign},.0f}"
    return f"{value + 0.0:{sign}.{digits}g}"


def aligned(value: float, beside: float, *, signed: bool = False) -> str:
    """`value` with the decimals that suit `beside`, so a column of them reads alike."""
    if not 1e-4 <= abs(beside) < 1e15:
        return number(value, signed=signed)
    decimals = max(0, 2 - math.floor(math.log10(abs(beside))))
    # Probabilities read best with three decimals throughout.
    decimals = 3 if decimals == 4 else decimals
    rounded = round(value, decimals) + 0.0
    return f"{rounded:{'+' if signed and rounded else ''},.{decimals}f}"


def plus_minus(error: str) -> str:
    """`± 0.2` of an error as it is written. One too small to show in those digits is left out."""
    return f"± {error}" if error.strip("0.%") else ""


def percent_at_least(share: float) -> str:
    """Rounded down, so that "at least" stays true."""
    return f"{math.floor(share * 1000 + 1e-9) / 10:g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def term_name(term: tuple[str, ...]) -> str:
    return " × ".join(term)


def ranked(
    names: Sequence[str], values: Sequence[float], errors: Sequence[float], most: int
) -> list[tuple[str, float, float]]:
    """The `most` largest (name, value, error), and a last line that sums the others."""
    lines = sorted(zip(names, values, errors, strict=True), key=lambda line: -abs(line[1]))
    if len(lines) <= most + 1:
        return lines
    return [
        *lines[:most],
        (f"{len(lines) - most:,} others", sum(line[1] for line in lines[most:]), 0.0),
    ]


def table(lines: Sequence[tuple[str, str, str]]) -> str:
    """Indented lines of a name, a number and a remark, in columns."""
    lines = [(printable(name), value, printable(rest)) for name, value, rest in lines]
    name_width, number_width = (max((len(line[i]) for line in lines), default=0) for i in (0, 1))
    return "\n".join(
        f"  {name:<{name_width}}   {value:>{number_width}} {rest}".rstrip()
        for name, value, rest in lines
    )


def board_tag(group: str, rank: int, name: str) -> str:
    """A TensorBoard tag. The rank keeps two names apart that `board_name` makes alike."""
    return f"{group}/{rank:02d}_{board_name(name)}"


def board_name(name: str) -> str:
    """A slash would start a new group."""
    return re.sub(r"[^\w.×-]+", "_", name)[:80].strip("_")


def board_text(lines: Sequence[str]) -> str:
    """As a code block, the user's words are neither Markdown nor HTML."""
    return textwrap.indent("\n".join(lines), "    ")
