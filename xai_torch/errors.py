"""The two errors that users see, and the argument checks that raise the first."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

# Where `cell_error` puts the row's number.
ROW = "\0"
# Control characters, line separators, and the marks that turn the direction of text.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def printable(name: object) -> str:
    """A name, level or label as one line for a terminal, with control characters escaped."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), str(name))


def printable_lines(text: str) -> str:
    """`printable` for a whole message or printed result, whose line breaks stay."""
    return "\n".join(map(printable, text.split("\n")))


class InputError(ValueError):
    """A table, rule or argument cannot be used. The message names it and the way out."""

    _template: str | None = None
    _column: str | None = None

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class PositionError(InputError, IndexError):
    """A result has no such row. Python's iteration and users' programs expect an `IndexError`."""


class ModelError(RuntimeError):
    """The model failed, or gave answers that no explanation can rest on."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


def cell_error(template: str, row: object = None, column: str | None = None) -> InputError:
    """An error in one row, which a job that reads its rows in parts can number anew."""
    error = InputError(template.replace(ROW, str(row)))
    error._template, error._column = template, column
    return error


def gist(error: BaseException) -> str:
    """Someone else's error in one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    # These begin with a heading or a traceback, and end in the cause.
    ends_in_cause = "TorchScript" in lines[0] or lines[0].startswith("predict requires")
    line = lines[0]
    if ends_in_cause:
        line = next((one for one in reversed(lines) if "Error" in one), lines[-1])
    elif line.endswith((":", "indices")):
        line = " ".join(lines[:2])
    heading = f"{type(error).__name__}: "
    return heading + line.removeprefix(heading)


def listing(items: Iterable[object], most: int = 20) -> str:
    """`a, b, c`, cut off with a count where it would flood a message."""
    words = [printable(item) for item in items]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"{name}={value!r} is not available. Choose from: {listing(map(repr, choices))}."
        )


def require_type(name: str, value: object, kind: Any, wanted: str) -> None:
    """`wanted` is `kind` in words, such as "a path"."""
    if not isinstance(value, kind):
        raise InputError(f"`{name}` must be {wanted}, not {_shown(value)}.")


def require_list(name: str, value: object, entries: str) -> None:
    """Require a list, a tuple, an array or the like, of what `entries` says in words."""
    if not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        raise InputError(f"`{name}` must be a list of {entries}, not {_shown(value)}.")


def _shown(value: object) -> str:
    is_short = value is None or isinstance(value, Real)
    return repr(value) if is_short else f"of the type {type(value).__name__}"


def require_count(name: str, value: object, least: int, most: int | None = None) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (
        whole
        and isinstance(value, Real)
        and least <= float(value) <= (float("inf") if most is None else most)
    ):
        span = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")


def require_number(name: str, value: object, interval: str) -> None:
    """Require a number in an interval written the usual way, such as `(0, 1]`."""
    low, high = map(float, interval[1:-1].split(","))
    number = float(value) if isinstance(value, Real) else float("nan")
    on_closed_end = (interval[0] == "[" and number == low) or (
        interval[-1] == "]" and number == high
    )
    if not (low < number < high or on_closed_end):
        raise InputError(f"{name} must be a number in {interval}, not {value!r}.")
