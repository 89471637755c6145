"""Files on disk. A place is checked before the work, and a file appears whole or not at all.

Only a file that is recognised as this product's is replaced or deleted, unless the user says to
overwrite. One that the user has edited is theirs, which a digest that stays with it shows.
"""

import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from xai_torch.errors import InputError

Recogniser = Callable[[Path], bool]
"""Whether this product wrote a regular file. It may fail on one that it cannot read."""

_PREFIX = "xai-torch-sha256:"
BLANK_DIGEST = _PREFIX + "0" * 64
_DIGEST = re.compile(_PREFIX.encode() + rb"[0-9a-f]{64}")
_ATTRIBUTE = "user.xai_torch.sha256"


@contextmanager
def reading_of(path: Path, role: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read the {role} {path}: {error.strerror or error}.") from error
    except UnicodeError as error:
        encoding = str(getattr(error, "encoding", "valid")).upper()
        raise InputError(
            f"The {role} {path} is not {encoding} text. Save it as UTF-8{remedy}."
        ) from error


def read_text(path: Path, role: str) -> str:
    with reading_of(path, role):
        return path.read_text(encoding="utf-8-sig")


@contextmanager
def writing(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {what}: {error.strerror or error}.") from error


def is_ours(path: Path, recognise: Recogniser) -> bool:
    """Never for a link, a pipe or a device, as the product makes none."""
    try:
        return stat.S_ISREG(path.lstat().st_mode) and recognise(path)
    except (OSError, ValueError, RecursionError):
        return False


def require_replaceable(path: Path, recognise: Recogniser, what: str, overwrite: bool) -> None:
    """Refuse a place that holds anything but an earlier `what`; with `overwrite`, a folder."""
    if not os.path.lexists(path):
        return
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder.")
    if not (overwrite or is_ours(path, recognise)):
        raise in_the_way(path, what)


def in_the_way(path: Path, what: str) -> InputError:
    cause = f"is no {what} that xai-torch wrote, or was edited since"
    if path.is_symlink():
        cause = "is a link, which xai-torch did not make"
    return InputError(
        f"{path} exists and {cause}. Move it, choose another place, or replace it with "
        "--overwrite true (`overwrite=True` in Python)."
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
    status = earlier.stat()
    mode = stat.S_IMODE(status.st_mode)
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
    """Where `write_whole` writes first. The name says whose it is, so a leftover there may go."""
    return path.with_name(f".{path.name}.xai-torch-writing")


@contextmanager
def write_whole(path: Path, replaces: Path | None = None) -> Iterator[BinaryIO]:
    """A file that becomes `path` when the block ends, with its permissions or `replaces`'s."""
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


def with_digest(text: str) -> bytes:
    """A text that holds `BLANK_DIGEST`, with its own digest in that place."""
    content = text.encode()
    return content.replace(BLANK_DIGEST.encode(), _inline_digest(content))


def was_edited(content: bytes) -> bool:
    """A text without a digest was not, as far as is known: version 0.1.0 wrote none."""
    found: list[bytes] = _DIGEST.findall(content)
    if not found:
        return False
    return found[-1] != _inline_digest(content.replace(found[-1], BLANK_DIGEST.encode()))


def attach_digest(written: Path, path: Path) -> None:
    """For a table, which has no room for a digest. `written` is about to become `path`.

    The digest is an extended attribute, or where the system has none a hidden file beside it.
    """
    digest = file_digest(written)
    if hasattr(os, "setxattr"):
        with suppress(OSError):
            os.setxattr(written, _ATTRIBUTE, digest)
            return
    with write_whole(_beside(path), written) as file:
        file.write(digest)


def has_attached_digest(path: Path) -> bool:
    """Whether a file is just as `attach_digest` saw it."""
    digests = []
    if hasattr(os, "getxattr"):
        with suppress(OSError):
            digests.append(os.getxattr(path, _ATTRIBUTE))
    if _beside(path).is_file():
        digests.append(_beside(path).read_bytes())
    return bool(digests) and file_digest(path) in digests


def _inline_digest(content: bytes) -> bytes:
    return (_PREFIX + hashlib.sha256(content).hexdigest()).encode()


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.xai-torch-digest")
