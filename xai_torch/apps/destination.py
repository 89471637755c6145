"""Where a report may be written. It is checked before the work, so that none is wasted."""

import os
from os import PathLike
from pathlib import Path

from xai_torch.errors import InputError


def require_destination(folder: str | PathLike[str]) -> Path:
    folder = Path(folder).expanduser()
    runs = (folder / "tensorboard").absolute()
    nearest = next(path for path in (runs, *runs.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"Cannot write the report to {folder}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write the report to {folder}: {nearest} is not writable.")
    for name in ("report.html", "results.json"):
        if (folder / name).is_dir():
            raise InputError(f"Cannot write the report to {folder}: {name} is a folder there.")
    return folder
