"""The folder of `--bundles`: a bundle for each method, and a notice of what they hold."""

import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from xai_torch.apps.destination import require_replaceable, write_whole
from xai_torch.apps.options import BUNDLES_HOLD, METHODS
from xai_torch.data.layouts import Table
from xai_torch.errors import InputError
from xai_torch.io.bundles.folder import MANIFEST, require_bundle_folder
from xai_torch.io.bundles.saving import save

NOTICE = "ABOUT-THESE-BUNDLES.txt"
_HEADING = "These folders are bundles, written by xai-torch for `xai-torch serve`, `xai-torch batch` and `xt.load`."
_TEXT = f"""{_HEADING}

{BUNDLES_HOLD}

data-*.safetensors       rows of the table; for calibration also their labels
checks-*.safetensors     further real rows, among them each level and extreme, with the model's outputs
reference-*.safetensors  quantiles and counts of each column
model-*.safetensors      the model's trees or weights, or those of its surrogate
manifest.json            the columns' names, all their levels, the rules and the options

Nothing is encrypted. A report can be passed on without this folder.
"""


def require_collection_folder(folder: Path, methods: Iterable[str], overwrite: bool) -> None:
    """Refuse a folder in which the methods' bundles cannot be written, or would replace a file of the user's."""
    for method in methods:
        require_bundle_folder(folder / method, overwrite)
    require_replaceable(folder / NOTICE, _is_notice, "notice", overwrite)


def save_collection(
    folder: Path, explainers: Mapping[str, Any], reference: Table, overwrite: bool
) -> None:
    require_collection_folder(folder, explainers, overwrite)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with write_whole(folder / NOTICE) as file:
            file.write(_TEXT.encode())
    except OSError as error:
        raise InputError(
            f"Cannot write the bundles to {folder}: {error.strerror or error}."
        ) from error
    for method in METHODS:
        if method in explainers:
            save(explainers[method], folder / method, reference=reference, overwrite=overwrite)
        elif (folder / method / MANIFEST).exists():
            warnings.warn(
                f"{folder / method} is from an earlier run, so it may be of another model.",
                stacklevel=1,
            )


def _is_notice(path: Path) -> bool:
    return path.read_bytes().startswith(_HEADING.encode())
