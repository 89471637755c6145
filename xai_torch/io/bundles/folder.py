"""A bundle's files: a manifest, and the tensor files whose checksums it lists."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from xai_torch import __version__
from xai_torch.apps.destination import (
    is_ours,
    require_folder,
    require_replaceable,
    sole_writer,
    write_whole,
)
from xai_torch.errors import InputError

FORMAT = 2
MANIFEST = "manifest.json"
_TENSOR_FILE = re.compile(r"([a-z]+)-[0-9a-f]{12}\.safetensors")
_LIBRARIES = ("torch", "numpy", "pandas", "scipy", "scikit-learn")

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Contents:
    """`tensors` has those of each file, by the first word of its name."""

    manifest: dict[str, Any]
    tensors: dict[str, Tensors]

    @property
    def version(self) -> str:
        """It changes whenever anything in the bundle does."""
        return str(self.manifest["checksum"][:12])


def require_bundle_folder(folder: Path, overwrite: bool) -> None:
    """Refuse a folder in which a bundle cannot be written, or whose manifest is no bundle's."""
    require_folder(folder, f"the bundle to {folder}")
    require_replaceable(folder / MANIFEST, _is_manifest, "bundle's manifest", overwrite)


def write(
    folder: Path, record: Mapping[str, Any], tensors: Mapping[str, Tensors], overwrite: bool = False
) -> None:
    """A tensor file is named for its contents and the manifest comes last, so a reader never meets half a bundle."""
    files = {}
    for role, own in tensors.items():
        content = safetensors.torch.save(
            {name: part.detach().cpu().contiguous().clone() for name, part in own.items()}
        )
        files[f"{role}-{_digest(content)[:12]}.safetensors"] = content
    libraries = {"xai-torch": __version__, "python": sys.version.split()[0]}
    libraries |= {name: metadata.version(name) for name in _LIBRARIES}
    manifest = {"format_version": FORMAT, **record, "libraries": libraries}
    manifest |= {"files": {name: _digest(content) for name, content in files.items()}}
    text = (
        json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1, allow_nan=False) + "\n"
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with sole_writer(folder / MANIFEST):
            require_bundle_folder(folder, overwrite)
            _replace(folder, files, text.encode(), overwrite)
    except OSError as error:
        raise InputError(
            f"Cannot write the bundle to {folder}: {error.strerror or error}."
        ) from error


def read(folder: str | PathLike[str]) -> Contents:
    folder = Path(folder).expanduser()
    if not (folder / MANIFEST).is_file():
        inner = sorted(
            str(path.parent)
            for depth in ("*", "*/*")
            for path in folder.glob(f"{depth}/{MANIFEST}")
        )
        hint = f" These are: {', '.join(inner[:6])}." if inner else ""
        raise InputError(f"{folder} is no bundle, which is a folder with a {MANIFEST}.{hint}")
    try:
        manifest = json.loads(_bytes_of(folder, MANIFEST))
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST} is not JSON") from error
    if not isinstance(manifest, dict) or type(version := manifest.get("format_version")) is not int:
        raise damaged(folder, f"{MANIFEST} states no format_version")
    if version > FORMAT:
        raise InputError(
            f"The bundle {folder} has format version {version}, which is newer than this xai_torch {__version__} "
            f"reads ({FORMAT}). Upgrade xai_torch."
        )
    if manifest.get("checksum") != _checksum(
        {key: own for key, own in manifest.items() if key != "checksum"}
    ):
        raise damaged(folder, f"{MANIFEST} does not match its checksum")
    tensors = {}
    for name, digest in manifest["files"].items():
        if not (named := _TENSOR_FILE.fullmatch(name)):
            raise damaged(folder, f"{MANIFEST} lists {name!r}")
        if _digest(content := _bytes_of(folder, name)) != digest:
            raise damaged(folder, f"{name} does not match its checksum")
        tensors[named[1]] = safetensors.torch.load(content)
    return Contents(manifest, tensors)


def damaged(folder: object, cause: str) -> InputError:
    return InputError(f"The bundle {folder} is damaged: {cause}. Copy it again, or save it again.")


def _replace(folder: Path, files: Mapping[str, bytes], manifest: bytes, overwrite: bool) -> None:
    """Of the files that were there, only those that the earlier manifest lists are replaced or deleted."""
    earlier = _listed_files(folder)
    for name, content in files.items():
        if name not in earlier:
            # A save that was killed may have left this very file.
            require_replaceable(
                folder / name, partial(_has_digest, _digest(content)), "bundle's file", overwrite
            )
    added = [name for name in files if not os.path.lexists(folder / name)]
    by_role = {name.partition("-")[0]: folder / name for name in earlier}
    try:
        for name, content in {**files, MANIFEST: manifest}.items():
            # A file of a kind that the earlier bundle lacked is as private as that bundle was.
            with write_whole(
                folder / name, by_role.get(name.partition("-")[0], folder / MANIFEST)
            ) as file:
                file.write(content)
    except OSError:
        for name in added:
            (folder / name).unlink(missing_ok=True)
        raise
    for name in earlier.keys() - files.keys():
        if is_ours(folder / name, partial(_has_digest, earlier[name])):
            (folder / name).unlink()


def _listed_files(folder: Path) -> dict[str, str]:
    """The checksum of each tensor file of the bundle that the folder holds, if it holds one."""
    if not is_ours(folder / MANIFEST, _is_manifest):
        return {}
    listed = json.loads((folder / MANIFEST).read_bytes())["files"]
    return {
        name: digest
        for name, digest in listed.items()
        if _TENSOR_FILE.fullmatch(name) and is_ours(folder / name, Path.is_file)
    }


def _is_manifest(path: Path) -> bool:
    manifest = json.loads(path.read_bytes())
    if not isinstance(manifest, dict) or not all(
        isinstance(manifest.get(key), dict) for key in ("files", "libraries")
    ):
        return False
    return {
        "format_version",
        "explainer",
        "checksum",
    } <= manifest.keys() and "xai-torch" in manifest["libraries"]


def _has_digest(digest: str, path: Path) -> bool:
    return _digest(path.read_bytes()) == digest


def _bytes_of(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except FileNotFoundError as error:
        raise damaged(folder, f"{name} is missing") from error
    except OSError as error:
        raise InputError(f"Cannot read {folder / name}: {error.strerror}.") from error


def _checksum(manifest: Mapping[str, Any]) -> str:
    """Of the contents, so that other line ends or indents are no damage."""
    return _digest(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
