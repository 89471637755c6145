"""`load`: an explainer made again from its bundle, and checked against what was saved."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import pandas as pd
import torch
from safetensors import SafetensorError

import xai_torch as xt
from xai_torch.core.explainer import table_arguments
from xai_torch.data.records import schema_from, value_from
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, listing
from xai_torch.io.bundles import folder as files
from xai_torch.io.bundles.boxes import box_from, home_of, require_same_model
from xai_torch.io.bundles.kinds import KINDS, corpus_sample
from xai_torch.io.bundles.revisions import gives_stored_answer
from xai_torch.io.bundles.upgrades import upgraded
from xai_torch.models.wrapping import Device, on_device, usable_device
from xai_torch.rules.language import rules_from
from xai_torch.verification.answers import Answers


@dataclass(frozen=True)
class Bundle:
    explainer: Any
    contents: files.Contents


def load(
    folder: str | PathLike[str],
    model: Any = None,
    device: Device = None,
    **functions: Callable[..., Any],
) -> Any:
    """The explainer or NIM that `save` wrote. No code in the bundle is run.

    Args:
        model: The one that was explained, unless it is inside the bundle. Any other is refused.
        device: By default where `model` is, or else the CPU.
        functions: Those that the explainer was made with, by the same keywords: `select`, `value`, `difficulty` or
            `groups`; and for `WordANOVA` the `tokenizer`.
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
        return Bundle(_explainer(contents, model, device, dict(functions), progress), contents)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, SafetensorError) as error:
        # The checksums held, so the bundle was not written by `save`.
        raise files.damaged(
            folder, f"its parts do not fit together ({type(error).__name__}: {error})"
        ) from error


@torch.inference_mode(False)
def _explainer(
    contents: files.Contents,
    model: Any,
    device: Device,
    functions: dict[str, Any],
    progress: bool | None,
) -> Any:
    contents = upgraded(contents)
    manifest, checks = contents.manifest, contents.tensors["checks"]
    kind, saved = KINDS[KINDS.index(manifest["explainer"])], manifest["options"]
    needed = [name for name, own in saved.items() if own == ["function"]] + ["tokenizer"] * (
        kind == "WordANOVA"
    )
    if absent := [name for name in needed if name not in functions]:
        raise InputError(
            f"No bundle can hold a function, so pass this one's again to `xt.load`: {listing(absent)}."
        )
    if unknown := functions.keys() - {*needed, "select"}:
        raise InputError(f"This bundle's explainer was not made with a function {min(unknown)!r}.")
    place = usable_device(home_of(model) if device is None else device)
    if kind == "NIM":
        explainer = _nim(contents, model, functions.get("select")).to(place)
    else:
        options = {
            name: functions[name] if name in needed else value_from(own)
            for name, own in saved.items()
        }
        options["progress"] = progress
        if kind == "WordANOVA":
            return _word_anova(
                contents,
                model if device is None else on_device(model, place),
                functions["tokenizer"],
                options,
            )
        schema = _with_levels_met(schema_from(manifest["schema"]), manifest)
        parts = manifest["model"], contents.tensors.get("model", {}), schema, _answers(contents)
        box = box_from(*parts, model, functions.get("select"), place)
        tables = table_arguments(contents.tensors["data"], box)
        options |= {"rules": rules_from(manifest["rules"])} if manifest["rules"] else {}
        explainer = getattr(xt, kind)(box, **tables, **options)
        if "tuning" in manifest:
            explainer.tuning = pd.DataFrame(value_from(manifest["tuning"]))
    if not gives_stored_answer(
        explainer, checks["row"].to(place), checks["answer"], manifest["revision"]
    ):
        libraries = listing(f"{name} {version}" for name, version in manifest["libraries"].items())
        warnings.warn(
            f"This explainer answers its stored row differently than when it was saved, with {libraries}. "
            "Another version of xai_torch or a library, the device or a function passed again has changed its answers.",
            stacklevel=5,
        )
    return explainer


def _nim(contents: files.Contents, model: Any, select: Any) -> Any:
    manifest = contents.manifest
    arguments = {"schema": manifest["schema"], **manifest["options"]}
    nim = xt.NIM(**arguments)
    nim.load_state_dict(contents.tensors["model"])
    nim.on_load_checkpoint({"hyper_parameters": arguments, "xai_torch": manifest["nim"]})
    _with_levels_met(nim.schema, manifest)
    nim._model_answers = _answers(contents) if "model" in manifest else None
    if model is not None and nim._model_answers is not None:
        require_same_model(model, nim._model_answers, nim.schema, select, nim._target.outputs.label)
    return nim.eval()


def _word_anova(
    contents: files.Contents, model: Any, tokenizer: Any, options: Mapping[str, Any]
) -> Any:
    anova, saved = (
        xt.WordANOVA(model, tokenizer, contents.manifest["sentences"], **options),
        contents.tensors["checks"],
    )
    logits = corpus_sample(anova)
    if cause := Answers(saved["outputs"], saved["outputs"], anova._model.epsilon, "").difference(
        logits, logits.device
    ):
        raise InputError(
            f"This is not the model and tokenizer that the bundle was saved with: {cause}."
        )
    return anova


def _answers(contents: files.Contents) -> Answers:
    checks, model = contents.tensors["checks"], contents.manifest["model"]
    return Answers(
        checks["rows"], checks["outputs"], model["outputs"]["epsilon"], model["checked_on"]
    )


def _with_levels_met(schema: Schema, manifest: Mapping[str, Any]) -> Schema:
    """The saved rows may hold levels that the schema does not list."""
    for feature, levels in zip(schema.features, manifest["schema"]["unseen"], strict=True):
        for level in value_from(levels):
            feature.admit(level)
    return schema
