"""Models that are named on the command line."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

from xai_torch.errors import InputError, ModelError

_PICKLES = (".joblib", ".pkl", ".pickle")


def load_model(source: str, trust: bool) -> Any:
    """A joblib or pickle file, or what `package.module:factory` returns."""
    path = Path(source)
    is_factory = re.fullmatch(r"[\w.]+:\w+", source) is not None
    if not is_factory:
        if not path.is_file():
            raise InputError(f"There is no model file {source}.")
        if path.suffix.lower() not in _PICKLES:
            raise InputError(f"--model takes a {', '.join(_PICKLES)} file or package.module:factory, not {source}.")
        if not trust:
            raise InputError(f"Loading {source} can run any code that it holds. If you trust its source, add --trust.")
    # As under `python -m`, the user's own modules are found in the working folder.
    sys.path.append(str(Path.cwd()))
    try:
        if is_factory:
            module, factory = source.split(":")
            return getattr(importlib.import_module(module), factory)()
        return importlib.import_module("joblib").load(path)
    except Exception as error:
        raise ModelError(f"Cannot load the model {source}. {type(error).__name__}: {error}") from error
