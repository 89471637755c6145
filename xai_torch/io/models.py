"""Models that are named on the command line."""

import importlib
import json
import re
import sys
import zipfile
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from xai_torch.errors import InputError, ModelError, listing
from xai_torch.models.boosters import catboost_loss

_RUN_CODE = (".joblib", ".pkl", ".pickle", ".sav", ".pt2")
_PACKED = (".gz", ".z", ".bz2", ".xz", ".lzma")
_TRUST = "If you trust its source, add --trust."
_KINDS = (
    "XGBoost's .json or .ubj, LightGBM's text, CatBoost's .cbm or .json, .onnx, .skops, .pt2 from "
    "torch.export, TorchScript, .joblib or .pkl, or package.module:factory"
)


def load_model(source: str, trust: bool) -> Any:
    """A model file, or what `package.module:factory` returns."""
    path = Path(source)
    is_factory = re.fullmatch(r"[\w.]+:\w+", source) is not None
    if not (is_factory or path.is_file()):
        raise InputError(f"There is no model file {source}.")
    if is_factory or trust:
        # As under `python -m`, the user's own modules are found in the working folder.
        sys.path.append(str(Path.cwd()))
    try:
        if is_factory:
            module, factory = source.split(":")
            return getattr(importlib.import_module(module), factory)()
        return _load_file(path, trust)
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise ModelError(f"Cannot load the model {source}. {cause}") from error


def _load_file(path: Path, trust: bool) -> Any:
    suffix = path.suffix.lower()
    # joblib also reads what it has compressed, such as model.joblib.gz.
    if suffix in _RUN_CODE or (suffix in _PACKED and Path(path.stem).suffix.lower() in _RUN_CODE):
        _require_trust(path, trust)
        return _exported(path) if suffix == ".pt2" else importlib.import_module("joblib").load(path)
    if suffix == ".skops":
        skops = _library("skops.io", path)
        unknown = skops.get_untrusted_types(file=path)
        if unknown and not trust:
            raise InputError(
                f"{path} holds types that skops does not vouch for, and loading them can run code: "
                f"{listing(unknown)}. {_TRUST}"
            )
        return skops.load(path, trusted=unknown)
    if suffix in (".onnx", ".ort"):
        runtime = _library("onnxruntime", path)
        return runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"PK"):
        return _torch_archive(path, trust)
    if start.startswith(b"CBM1"):
        return _catboost(path, "cbm")
    if re.match(rb'\s*{\s*"(ctr_data|features_info|model_info|oblivious_trees)"', start):
        return _catboost(path, "json")
    if start.startswith((b"tree\n", b"tree\r\n")):
        return _library("lightgbm", path).Booster(model_str=path.read_text(encoding="utf-8"))
    if b'"tree"' in start:
        raise InputError(
            f"{path} is a dump, from which LightGBM loads no model. Save it with `save_model`."
        )
    if start.lstrip().startswith(b"{"):
        return _xgboost(path)
    raise InputError(f"{path} is no model that --model takes: {_KINDS}.")


def _require_trust(path: Path, trust: bool) -> None:
    if not trust:
        raise InputError(f"Loading {path} can run any code that it holds. {_TRUST}")


def _catboost(path: Path, form: str) -> Any:
    """A file does not say which class saved it, so its loss does."""
    catboost = _library("catboost", path)
    model = catboost.CatBoost().load_model(str(path), form)
    if len(model.classes_):
        return catboost.CatBoostClassifier().load_model(str(path), form)
    # Under a loss such as Poisson, only a regressor undoes the logarithm.
    is_regressor = catboost.core.is_regression_objective(catboost_loss(model) or "RMSE")
    return catboost.CatBoostRegressor().load_model(str(path), form) if is_regressor else model


def _torch_archive(path: Path, trust: bool) -> torch.nn.Module:
    with zipfile.ZipFile(path) as archive:
        names = {name.partition("/")[2] for name in archive.namelist()}
    if not names & {"constants.pkl", "archive_format", "data.pkl"}:
        raise InputError(f"{path} is no model that --model takes: {_KINDS}.")
    if not names & {"constants.pkl", "archive_format"}:
        raise InputError(
            f"{path} is from torch.save, which stores no model's code. Save the model with "
            "torch.export.save or torch.jit.save, or name a function that builds it and loads "
            "this file, as package.module:factory."
        )
    _require_trust(path, trust)
    if "archive_format" in names:
        return _exported(path)
    module: torch.nn.Module = torch.jit.load(path, map_location="cpu")
    return module


def _xgboost(path: Path) -> Any:
    """A bare booster predicts with all its rounds, and a wrapper (it marks its file) the best."""
    xgboost = _library("xgboost", path)
    booster = xgboost.Booster(model_file=bytearray(path.read_bytes()))
    if not (booster.attr("scikit_learn") and booster.attr("best_iteration")):
        return booster
    best = json.loads(booster[: int(booster.attr("best_iteration")) + 1].save_raw("json"))
    # A slice loses the names of the categories.
    if categories := _trees_in(json.loads(booster.save_raw("json"))).get("cats"):
        _trees_in(best)["cats"] = categories
    return xgboost.Booster(model_file=bytearray(json.dumps(best), "ascii"))


def _trees_in(saved: dict[str, Any]) -> dict[str, Any]:
    ensemble = saved["learner"]["gradient_booster"]
    trees: dict[str, Any] = ensemble.get("gbtree", ensemble)["model"]
    return trees


def _exported(path: Path) -> torch.nn.Module:
    with path.open("rb") as file:
        program = torch.export.load(file)
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    if any(isinstance(tensor.shape[0], int) for tensor in inputs):
        raise InputError(
            f"{path} takes a fixed number of rows. Export it with a dynamic batch dimension: "
            "torch.export.export(model.eval(), (x,), "
            'dynamic_shapes=({0: torch.export.Dim("rows")},)).'
        )
    return program.module()


def _library(name: str, path: Path) -> ModuleType:
    package = name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"Loading {path} needs {package}. Install it with `pip install {package}`."
        ) from error
