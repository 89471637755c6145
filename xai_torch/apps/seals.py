"""A digest that stays with an output, and so tells it from one that the user has edited."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from xai_torch.apps.destination import write_whole

_PREFIX = "xai-torch-sha256:"
BLANK_SEAL = _PREFIX + "0" * 64
_SEAL = re.compile(_PREFIX.encode() + rb"[0-9a-f]{64}")
_ATTRIBUTE = "user.xai_torch.sha256"


def sealed(text: str) -> bytes:
    """A text that holds `BLANK_SEAL`, with its own digest in that place."""
    content = text.encode()
    return content.replace(BLANK_SEAL.encode(), _seal_of(content))


def has_broken_seal(content: bytes) -> bool:
    """A text without a seal has no broken one: version 0.1.0 wrote none."""
    seals = _SEAL.findall(content)
    return bool(seals) and seals[-1] != _seal_of(content.replace(seals[-1], BLANK_SEAL.encode()))


def seal_file(written: Path, path: Path) -> None:
    """For a table, which has no room for a digest. `written` is about to become `path`.

    The digest is an extended attribute, or where the system has none a hidden file beside it.
    """
    digest = _digest_of(written)
    if hasattr(os, "setxattr"):
        with suppress(OSError):
            os.setxattr(written, _ATTRIBUTE, digest)
            return
    with write_whole(_beside(path), written) as file:
        file.write(digest)


def is_sealed_file(path: Path) -> bool:
    """Whether a file is just as `seal_file` saw it."""
    digests = []
    if hasattr(os, "getxattr"):
        with suppress(OSError):
            digests.append(os.getxattr(path, _ATTRIBUTE))
    if _beside(path).is_file():
        digests.append(_beside(path).read_bytes())
    return bool(digests) and _digest_of(path) in digests


def _seal_of(content: bytes) -> bytes:
    return (_PREFIX + hashlib.sha256(content).hexdigest()).encode()


def _digest_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.xai-torch-digest")
