"""A bundle's files, a manifest and the tensor files that it lists, and every name in them.

A name here never changes. When Python's does, map one to the other, as in
`Names("kind width", guessed="is_guessed")`. A name that is added and that an earlier release
would refuse or ignore needs a new `FORMAT`, and a new set in tests/saved.

The schema's names are in `data/records.py`, and the NIM's with its checkpoints.
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from importlib import metadata
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from xai_torch.errors import InputError
from xai_torch.io import files
from xai_torch.version import VERSION

FORMAT = 3
MANIFEST = "manifest.json"
_TENSOR_FILE = re.compile(r"([a-z]+)-[0-9a-f]{12}\.safetensors")
_LIBRARIES = ("torch", "numpy", "pandas", "scipy", "scikit-learn")

Tensors = dict[str, Tensor]


class Names:
    """A mapping between names in a file and names in Python.

    Args:
        same: Those that are the same in both, with spaces between them.
        renamed: Python's name for each of the others.
    """

    def __init__(self, same: str, **renamed: str) -> None:
        self._python = {name: name for name in same.split()} | renamed
        self._saved = {python: saved for saved, python in self._python.items()}

    def __iter__(self) -> Iterator[str]:
        """Python's names."""
        return iter(self._saved)

    def saved(self, python: str) -> str:
        if python not in self._saved:
            raise InputError(f"A bundle cannot hold {python!r}.")
        return self._saved[python]

    def python(self, saved: str) -> str:
        return self._python[saved]

    def write(self, source: object, prefix: str = "") -> dict[str, Any]:
        """An object's attributes by their saved names."""
        return {prefix + saved: attrgetter(name)(source) for saved, name in self._python.items()}

    def read(self, record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """Those of the values that a record has, by Python's names."""
        keys = {name: prefix + saved for saved, name in self._python.items()}
        return {name: record[key] for name, key in keys.items() if key in record}


EXPLAINERS = Names(
    "PAXp LogicSHAP CalibratedExplainer FastCalibratedExplainer NIM MetaANOVA WordANOVA "
    "IntegratedGradients"
)

# Raise a method's revision whenever the same model, rows, options and seed give another answer,
# and say in `checks.py` what has stayed.
REVISIONS = {
    "PAXp": 3,
    "LogicSHAP": 3,
    "IntegratedGradients": 1,
    "CalibratedExplainer": 2,
    "FastCalibratedExplainer": 2,
    "NIM": 1,
    "MetaANOVA": 2,
}

# The constructors' arguments. Tables go into a tensor file, and `rules` have a key of their own.
TABLES = Names("data background X_cal y_cal")
_SHARED = "target scale random_state players baseline distribution"
_CALIBRATED = f"{_SHARED} task threshold confidence difficulty bounds"
OPTIONS = {
    "PAXp": Names(f"{_SHARED} delta search costs confidence tolerance budget radius"),
    "LogicSHAP": Names(f"{_SHARED} value background budget design neighbours bandwidth"),
    "IntegratedGradients": Names("target scale random_state players baseline background steps"),
    "CalibratedExplainer": Names(f"{_CALIBRATED} method groups"),
    "FastCalibratedExplainer": Names(f"{_CALIBRATED} perturbation_factor noise_type severity"),
    "MetaANOVA": Names(
        f"{_SHARED} max_order estimator samples threshold max_terms selection step tau pair_search"
    ),
    "WordANOVA": Names(
        "min_count word_sentences top_words min_meetings pair_sentences target max_length "
        "leaders budget random_state"
    ),
}
# What a bundle that lacks an option was made with, where the default is now another.
_PLAIN_INTERVALS = {"difficulty": None, "bounds": None}
EARLIER_OPTIONS: dict[str, Mapping[str, Any]] = {
    "CalibratedExplainer": _PLAIN_INTERVALS,
    "FastCalibratedExplainer": _PLAIN_INTERVALS,
    "WordANOVA": {"budget": 0},
}
# What stands for an option that is code, or for one that is in the tensor file `options`.
CODE = ["function"]
TENSOR = ["tensor"]
# What stands for `"joint"`, whose parts are in that file too.
LEARNED = ["joint"]

# What a model's outputs mean, and how a module, a function or an estimator is called.
OUTPUTS = Names(
    "kind width classes guessed border subject epsilon is_unsettled label all_labels "
    "cutoff cutoff_class is_cutoff_given original_epsilon is_margin steps step takes_positions "
    "role is_indicator"
)
CALL = Names("spreads as_ids casts")
ESTIMATOR_CALL = Names("method options predicts")

# The tensors of the models that are inside a bundle.
TREES = Names(
    "feature threshold missing_right branches level_start level_right level_counts value roots "
    "depths first_output base"
)
DENSE = Names("bias")
DENSE_NUMBERS = Names("features constants weight")
DENSE_LEVELS = Names("features counts table")
DENSE_LAYER = Names("weight bias")
TABLE_NET = Names(
    "level_counts mean scale y_mean y_scale entries.weight numbers.weight numbers.bias "
    "head.1.weight head.1.bias head.3.weight head.3.bias"
)

# And their functions.
OPERATIONS = Names(
    "add multiply divide at_least at_most single snap blank fill flag above equals square"
)
ACTIVATIONS = Names("identity logistic tanh relu")
LINKS = Names(
    "identity exp sigmoid step softplus signed_square log_softmax sigmoid_shares huber_shares "
    "mean_and_variance affine power interpolate box_cox yeo_johnson log logit sinh normal_cdf "
    "softmax shares last"
)


class Contents(NamedTuple):
    """`tensors` has those of each file by its role, the first word of its name."""

    manifest: dict[str, Any]
    tensors: dict[str, Tensors]

    @property
    def version(self) -> str:
        """It changes whenever anything in the bundle does."""
        return str(self.manifest["checksum"][:12])


def require_bundle_folder(folder: Path, overwrite: bool) -> None:
    """Refuse a folder in which a bundle cannot be written, or whose manifest is no bundle's."""
    files.require_folder(folder, f"the bundle to {folder}")
    files.require_replaceable(folder / MANIFEST, _is_manifest, "bundle's manifest", overwrite)


def write_contents(folder: Path, contents: Contents, overwrite: bool = False) -> None:
    """A tensor file is named for its bytes and the manifest comes last, so a bundle stays whole."""
    tensor_files = {}
    for role, tensors in contents.tensors.items():
        copies = {name: part.detach().cpu().contiguous().clone() for name, part in tensors.items()}
        content = safetensors.torch.save(copies)
        tensor_files[f"{role}-{_digest(content)[:12]}.safetensors"] = content
    libraries = {"xai-torch": VERSION, "python": sys.version.split()[0]}
    libraries |= {name: metadata.version(name) for name in _LIBRARIES}
    manifest = {"format_version": FORMAT, **contents.manifest, "libraries": libraries}
    manifest["files"] = {name: _digest(content) for name, content in tensor_files.items()}
    manifest["checksum"] = _checksum(manifest)
    text = json.dumps(manifest, indent=1, allow_nan=False) + "\n"
    with files.writing(f"the bundle to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with files.sole_writer(folder / MANIFEST):
            require_bundle_folder(folder, overwrite)
            _replace(folder, tensor_files, text.encode(), overwrite)


def read_contents(folder: str | PathLike[str]) -> Contents:
    folder = Path(folder).expanduser()
    if not (folder / MANIFEST).is_file():
        inner = sorted([*folder.glob(f"*/{MANIFEST}"), *folder.glob(f"*/*/{MANIFEST}")])
        hint = f" These are: {', '.join(str(path.parent) for path in inner[:6])}." if inner else ""
        raise InputError(f"{folder} is no bundle, which is a folder with a {MANIFEST}.{hint}")
    try:
        manifest = json.loads(_bytes_of(folder, MANIFEST))
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST} is not JSON") from error
    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if type(version) is not int:
        raise damaged(folder, f"{MANIFEST} states no format_version")
    if version > FORMAT:
        raise InputError(
            f"The bundle {folder} has format version {version}, which is newer than this "
            f"xai_torch {VERSION} reads ({FORMAT}). Upgrade xai_torch."
        )
    if manifest.get("checksum") != _checksum(manifest):
        raise damaged(folder, f"{MANIFEST} does not match its checksum")
    tensors = {}
    for name, digest in manifest["files"].items():
        match = _TENSOR_FILE.fullmatch(name)
        if not match:
            raise damaged(folder, f"{MANIFEST} lists {name!r}")
        content = _bytes_of(folder, name)
        if _digest(content) != digest:
            raise damaged(folder, f"{name} does not match its checksum")
        tensors[match[1]] = safetensors.torch.load(content)
    return Contents(manifest, tensors)


def damaged(folder: object, cause: str) -> InputError:
    return InputError(f"The bundle {folder} is damaged: {cause}. Copy it again, or save it again.")


def _replace(folder: Path, new: Mapping[str, bytes], manifest: bytes, overwrite: bool) -> None:
    """Only the files that the earlier manifest lists are replaced or deleted."""
    earlier = _listed_files(folder)
    for name, content in new.items():
        if name not in earlier:
            # A save that was killed may have left this very file.
            is_same = partial(_has_digest, _digest(content))
            files.require_replaceable(folder / name, is_same, "bundle's file", overwrite)
    added = [name for name in new if not os.path.lexists(folder / name)]
    by_role = {name.partition("-")[0]: folder / name for name in earlier}
    try:
        for name, content in {**new, MANIFEST: manifest}.items():
            # A file of a role that the earlier bundle lacked is as private as that bundle was.
            replaced = by_role.get(name.partition("-")[0], folder / MANIFEST)
            with files.write_whole(folder / name, replaced) as file:
                file.write(content)
    except OSError:
        for name in added:
            (folder / name).unlink(missing_ok=True)
        raise
    for name in earlier.keys() - new.keys():
        if files.is_ours(folder / name, partial(_has_digest, earlier[name])):
            (folder / name).unlink()


def _listed_files(folder: Path) -> dict[str, str]:
    """The checksum of each tensor file of the bundle that the folder holds, if it holds one."""
    if not files.is_ours(folder / MANIFEST, _is_manifest):
        return {}
    listed = json.loads((folder / MANIFEST).read_bytes())["files"]
    return {
        name: digest
        for name, digest in listed.items()
        if _TENSOR_FILE.fullmatch(name) and files.is_ours(folder / name, Path.is_file)
    }


def _is_manifest(path: Path) -> bool:
    match json.loads(path.read_bytes()):
        case {"format_version": _, "explainer": _, "checksum": _, "files": {}, "libraries": found}:
            return isinstance(found, dict) and "xai-torch" in found
    return False


def _has_digest(digest: str, path: Path) -> bool:
    return _digest(path.read_bytes()) == digest


def _bytes_of(folder: Path, name: str) -> bytes:
    with files.reading_of(folder / name, "bundle's file"):
        if not (folder / name).exists():
            raise damaged(folder, f"{name} is missing")
        return (folder / name).read_bytes()


def _checksum(manifest: Mapping[str, Any]) -> str:
    """Of the other keys' contents, so that other line ends or indents are no damage."""
    others = {key: value for key, value in manifest.items() if key != "checksum"}
    return _digest(json.dumps(others, sort_keys=True, separators=(",", ":")).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
