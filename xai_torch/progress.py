"""Progress bars that appear on long work, where a person is watching."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(
    label: str, total: int | None, progress: bool | None, unit: str = "rows", delay: float = 0.5
) -> "tqdm[Any]":
    """`progress=None` shows the bar in a terminal or notebook, once the work has taken `delay` seconds."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(
        desc=label,
        total=total,
        unit=f" {unit}",
        unit_scale=True,
        leave=False,
        delay=0 if progress else delay,
        disable=not (watched if progress is None else progress),
    )
