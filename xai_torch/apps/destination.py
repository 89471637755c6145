"""Where output goes. A place is checked before the work, and a file appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from xai_torch.errors import InputError


def require_destination(folder: str | PathLike[str]) -> Path:
    """A folder for a report."""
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


@contextmanager
def write_whole(path: Path) -> Iterator[BinaryIO]:
    aside = path.with_name(f".{path.name}.writing")
    try:
        with aside.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """The system frees the lock if its process is killed."""
    from filelock import FileLock, Timeout  # It loads asyncio, which `--help` does not need

    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another process is writing {path}.") from error
    try:
        yield
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
