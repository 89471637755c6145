"""Where output goes. A place is checked before the work, and a file appears whole or not at all.

Only a file that is recognised as this product's is replaced or deleted, unless the user says to overwrite.
One that the user has edited is theirs.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from xai_torch.errors import InputError

Recogniser = Callable[[Path], bool]
"""Whether this product wrote a regular file. It may fail on one that it cannot read."""


def is_ours(path: Path, recognise: Recogniser) -> bool:
    """Never for a link, a pipe or a device, as the product makes none."""
    try:
        return stat.S_ISREG(path.lstat().st_mode) and recognise(path)
    except (OSError, ValueError, RecursionError):
        return False


def require_replaceable(path: Path, recognise: Recogniser, what: str, overwrite: bool) -> None:
    """Refuse a place that holds anything but an earlier `what`. With `overwrite`, only a folder is refused."""
    if not os.path.lexists(path):
        return
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder.")
    if not (overwrite or is_ours(path, recognise)):
        raise in_the_way(path, what)


def in_the_way(path: Path, what: str) -> InputError:
    cause = (
        "is a link, which xai-torch did not make"
        if path.is_symlink()
        else f"is no {what} that xai-torch wrote, or was edited since"
    )
    return InputError(
        f"{path} exists and {cause}. Move it, choose another place, or replace it with --overwrite true "
        "(`overwrite=True` in Python)."
    )


def require_folder(folder: Path, what: str) -> None:
    """Refuse a folder that can neither be made nor written in."""
    absolute = folder.absolute()
    nearest = next(path for path in (absolute, *absolute.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"Cannot write {what}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write {what}: {nearest} is not writable.")


def keep_permissions(earlier: Path, new: Path) -> None:
    """Give a new file the mode, group and owner of the one that it replaces, if there is one."""
    if not earlier.is_file():
        return
    status, mode = earlier.stat(), stat.S_IMODE(earlier.stat().st_mode)
    if hasattr(os, "chown"):
        try:
            os.chown(new, -1, status.st_gid)
        except OSError:
            # The rights of one group must not pass to another.
            mode &= ~stat.S_IRWXG
        # Only root may give a file away.
        with suppress(OSError):
            os.chown(new, status.st_uid, -1)
    new.chmod(mode)


def aside_of(path: Path) -> Path:
    """Where `write_whole` writes first. The name says whose it is, so what a killed run left there may go."""
    return path.with_name(f".{path.name}.xai-torch-writing")


@contextmanager
def write_whole(path: Path, replaces: Path | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends, with its permissions or those of `replaces`."""
    aside = aside_of(path)
    aside.unlink(missing_ok=True)
    try:
        with aside.open("xb") as file:
            # Before any content, which may be private.
            keep_permissions(replaces or path, aside)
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

    lock_file = path.with_name(f".{path.name}.xai-torch-lock")
    # Locking would empty the file, or the one that a link names.
    with suppress(FileNotFoundError):
        if lock_file.lstat().st_size:
            raise InputError(
                f"{lock_file} is in the way of a lock. Move it, or choose another place."
            )
    lock = FileLock(lock_file, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another process is writing {path}.") from error
    try:
        yield
    finally:
        lock.release()
        lock_file.unlink(missing_ok=True)
