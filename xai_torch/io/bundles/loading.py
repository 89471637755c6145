"""`load`: an explainer made again from its bundle, and checked against what was saved."""

import copy
import warnings
from collections.abc import Mapping
from os import PathLike
from typing import Any, NamedTuple

import pandas as pd
import torch
from safetensors import SafetensorError
from torch import nn

import xai_torch as xt
from xai_torch.core.explainer import table_arguments
from xai_torch.data.conversion import as_table
from xai_torch.data.frames import is_named
from xai_torch.data.layouts import Encoded
from xai_torch.data.levels import common_levels
from xai_torch.data.partition import Partition
from xai_torch.data.records import schema_from, value_from, value_record
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, listing
from xai_torch.io.bundles import folder as files
from xai_torch.io.bundles.boxes import box_from, require_same_model
from xai_torch.io.bundles.checks import corpus_sample, gives_stored_answer
from xai_torch.io.bundles.folder import Contents
from xai_torch.io.bundles.format import CODE, EXPLAINERS, OPTIONS, TABLES, TENSOR
from xai_torch.models.box import BlackBox
from xai_torch.models.watch import state_of
from xai_torch.models.wrapping import Device, on_device, usable_device
from xai_torch.rules.language import rules_from
from xai_torch.verification.answers import Answers


class Bundle(NamedTuple):
    explainer: Any
    contents: Contents


def load(
    folder: str | PathLike[str], model: Any = None, device: Device = None, **functions: Any
) -> Any:
    """Open the explainer or NIM that `save` wrote. No code in the bundle is run.

    Args:
        folder: The bundle.
        model: The one that was explained, unless it is inside the bundle. Any other is refused.
        device: By default where `model` is, or else the CPU.
        functions: The code that the explainer was made with, by the same keywords: `select`,
            `value`, `difficulty`, `groups`, a `distribution` of your own, or the `tokenizer` of a
            `WordANOVA`.

    Returns:
        An explainer of the same class, which gives the same answers.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     explainer = xt.load(xt.save(xt.LogicSHAP(model, X), folder), model)
        >>> explainer.explain(X[:2]).values.shape
        torch.Size([2, 4])
    """
    return open_bundle(folder, model, device, functions).explainer


def open_bundle(
    folder: str | PathLike[str],
    model: Any,
    device: Device,
    functions: Mapping[str, Any],
    progress: bool | None = None,
) -> Bundle:
    try:
        contents = files.read(folder)
        return Bundle(_explainer(_upgraded(contents), model, device, functions, progress), contents)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, SafetensorError) as error:
        # The checksums held, so the bundle was not written by `save`.
        cause = f"its parts do not fit together ({type(error).__name__}: {error})"
        raise files.damaged(folder, cause) from error


@torch.inference_mode(False)
def _explainer(
    contents: Contents,
    model: Any,
    device: Device,
    functions: Mapping[str, Any],
    progress: bool | None,
) -> Any:
    manifest, tensors = contents
    kind = manifest["explainer"]
    build = getattr(xt, EXPLAINERS.python(kind))
    _require_functions(manifest, functions)
    select = functions.get("select")
    place = usable_device(_home_of(model) if device is None else device)
    if kind == "WordANOVA":
        model = model if device is None else on_device(model, place)
        options = _options(contents, functions, None)
        anova = build(
            model, functions["tokenizer"], manifest["sentences"], **options, progress=progress
        )
        _require_same_text_model(anova, tensors["checks"]["outputs"])
        return anova
    if kind == "NIM":
        explainer = _nim(contents, model, select).to(place)
    else:
        schema = schema_from(manifest["schema"])
        _admit_unseen(schema, manifest)
        box = box_from(contents, schema, _answers(contents), model, select, place)
        tables = table_arguments(TABLES.read(tensors["data"]), box)
        explainer = build(box, **tables, **_options(contents, functions, box), progress=progress)
        if "tuning" in manifest:
            explainer.tuning = pd.DataFrame(value_from(manifest["tuning"]))
    row, answer = tensors["checks"]["row"].to(place), tensors["checks"]["answer"]
    if not gives_stored_answer(explainer, row, answer, manifest["revision"]):
        libraries = listing(f"{name} {version}" for name, version in manifest["libraries"].items())
        warnings.warn(
            "This explainer answers its stored row differently than when it was saved, with "
            f"{libraries}. Another version of xai_torch or a library, the device or a function "
            "passed again has changed its answers.",
            stacklevel=5,
        )
    return explainer


def _home_of(model: Any) -> torch.device:
    tensors = state_of(model) if isinstance(model, nn.Module) else ()
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _require_functions(manifest: Mapping[str, Any], functions: Mapping[str, Any]) -> None:
    kind = manifest["explainer"]
    needed = {OPTIONS[kind].python(key) for key, one in manifest["options"].items() if one == CODE}
    if kind == "WordANOVA":
        needed.add("tokenizer")
    absent = needed - functions.keys()
    if absent:
        raise InputError(
            "No bundle can hold code, such as a function or your own distribution. Pass this "
            f"one's again to `xt.load`: {listing(sorted(absent))}."
        )
    unknown = functions.keys() - needed - {"select"}
    if unknown:
        raise InputError(f"This bundle's explainer was not made with a function {min(unknown)!r}.")


def _options(
    contents: Contents, functions: Mapping[str, Any], box: BlackBox | None
) -> dict[str, Any]:
    manifest, tensors = contents
    options = {}
    for key, record in manifest["options"].items():
        name = OPTIONS[manifest["explainer"]].python(key)
        if record == CODE:
            options[name] = functions[name]
        elif key == "players" and record is not None:
            options[name] = Partition(value_from(record), tensors["options"][key].numpy())
        elif record == TENSOR and box is not None:
            rows = tensors["options"][key].to(box.device)
            # A frame's levels stay right if a refitted model moves their codes.
            table = as_table(box.schema, rows)
            options[name] = table if is_named(table) else Encoded(rows)
        else:
            options[name] = value_from(record)
    if manifest.get("rules"):
        options["rules"] = rules_from(manifest["rules"])
    return options


def _nim(contents: Contents, model: Any, select: Any) -> Any:
    """In the steps by which Lightning opens a checkpoint."""
    manifest = contents.manifest
    checkpoint = {
        "hyper_parameters": {"schema": manifest["schema"], **manifest["options"]},
        "state_dict": dict(contents.tensors["model"]),
        "xai_torch": manifest["nim"],
    }
    nim = xt.NIM(**checkpoint["hyper_parameters"])
    nim.on_load_checkpoint(checkpoint)
    nim.load_state_dict(checkpoint["state_dict"])
    _admit_unseen(nim.schema, manifest)
    if "model" in manifest:
        answers = nim._model_answers = _answers(contents)
        if model is not None:
            require_same_model(model, answers, nim.schema, select, nim._target.outputs.label)
    return nim.eval()


def _require_same_text_model(anova: Any, stored: torch.Tensor) -> None:
    logits = corpus_sample(anova)
    cause = Answers(stored, stored, anova._model.epsilon, "").difference(logits, logits.device)
    if cause:
        raise InputError(
            f"This is not the model and tokenizer that the bundle was saved with: {cause}."
        )


def _answers(contents: Contents) -> Answers:
    checks, model = contents.tensors["checks"], contents.manifest["model"]
    epsilon = model["outputs"]["epsilon"]
    return Answers(checks["rows"], checks["outputs"], epsilon, model["checked_on"])


def _admit_unseen(schema: Schema, manifest: Mapping[str, Any]) -> None:
    """The saved rows may hold levels that the schema does not list."""
    for feature, levels in zip(schema.features, manifest["schema"]["unseen"], strict=True):
        for level in value_from(levels):
            feature.admit(level)


def _upgraded(contents: Contents) -> Contents:
    """Format 1 states neither the revision of its answers nor which levels may be listed."""
    if contents.manifest["format_version"] > 1:
        return contents
    manifest = {**copy.deepcopy(contents.manifest), "revision": 1}
    tables = contents.tensors.get("data", {})
    rows = tables.get("data", tables.get("X_cal"))
    for j, feature in enumerate(manifest["schema"]["features"] if "schema" in manifest else ()):
        if feature["levels"] is None:
            continue
        levels = list(map(value_from, feature["levels"]))
        if rows is None:
            # A NIM keeps no rows.
            counts = contents.tensors["reference"][f"counts.{j}"]
        else:
            counts = torch.bincount(rows[~rows[:, j].isnan(), j].long(), minlength=len(levels))
        listed = common_levels(feature["name"], dict(zip(levels, counts.tolist(), strict=False)))
        feature["common_levels"] = value_record(listed)
    return Contents(manifest, contents.tensors)
