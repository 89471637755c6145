"""Progress bars that appear on long work, where a person is watching."""

import sys
from typing import Any

from tqdm import tqdm

# Even a disabled bar takes a tenth of a one-row explanation to make.
_SILENT: "tqdm[Any]" = tqdm(disable=True)


def progress_bar(
    label: str, total: int | None, progress: bool | None, unit: str = "rows", initial: int = 0
) -> "tqdm[Any]":
    """`progress=None` shows the bar in a terminal or notebook, after half a second."""
    if not _is_shown(progress):
        return _SILENT
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        unit=f" {unit}",
        unit_scale=total is None or total >= 10_000,
        leave=False,
        delay=0 if progress else 0.5,
    )


def status(label: str, progress: bool | None) -> "tqdm[Any]":
    """A line for work whose progress cannot be counted."""
    return tqdm(desc=label, bar_format="{desc}...", leave=False, disable=not _is_shown(progress))


def _is_shown(progress: bool | None) -> bool:
    if progress is not None:
        return progress
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
