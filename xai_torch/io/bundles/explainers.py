"""`save` and `load`. A bundle holds an explainer's arguments, and checks to know it again by."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

import xai_torch as xt
from xai_torch.core.explainer import table_arguments
from xai_torch.data.conversion import as_table
from xai_torch.data.frames import is_named
from xai_torch.data.layouts import Encoded, Table
from xai_torch.data.levels import common_levels
from xai_torch.data.partition import Partition
from xai_torch.data.records import schema_from, schema_record, value_from, value_record
from xai_torch.data.schema import Schema
from xai_torch.devices import float64_device
from xai_torch.distributions.base import Distribution
from xai_torch.distributions.baseline import Baseline, chosen_distribution
from xai_torch.distributions.draws import stream
from xai_torch.distributions.joint import JOINT, SavedJoint, is_joint
from xai_torch.errors import InputError, listing, require_type
from xai_torch.io.bundles import bags, checks
from xai_torch.io.bundles.boxes import box_from, box_record, require_same_model
from xai_torch.io.bundles.format import (
    CODE,
    EARLIER_OPTIONS,
    EXPLAINERS,
    LEARNED,
    OPTIONS,
    REVISIONS,
    TABLES,
    TENSOR,
    Contents,
    damaged,
    read_contents,
    require_bundle_folder,
    write_contents,
)
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.placement import on_device, usable_device
from xai_torch.models.probes import spread_rows
from xai_torch.models.watch import state_of
from xai_torch.models.wrapping import Device
from xai_torch.rules.language import rules_from, rules_record, split_rules
from xai_torch.rules.values import ValueRules
from xai_torch.verification.answers import Answers

_REFERENCE_ROWS = 20_000
_DRAWN_ROWS = 1000


def save(
    explainer: Any,
    folder: str | PathLike[str],
    *,
    reference: Table | None = None,
    overwrite: bool = False,
) -> Path:
    """Write an explainer or a NIM as a bundle, which `load` opens.

    An earlier bundle there is replaced in one step. A bundle holds rows of the data, and the model
    where that is plain tensors. Guard it as you guard them.

    Args:
        explainer: Any of the package's explainers, or a NIM.
        folder: Is made if need be. Other files in it stay.
        reference: Rows that the model was not trained on, to measure drift against. By default the
            explainer's data.
        overwrite: Replace a `manifest.json` that is no bundle's, instead of refusing.

    Returns:
        The folder.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     bundle = xt.save(xt.LogicSHAP(model, X), folder)
        ...     (bundle / "manifest.json").is_file()
        True
    """
    require_type("folder", folder, str | PathLike, "a path")
    folder = Path(folder).expanduser()
    kind = checks.kind_of(explainer)
    require_bundle_folder(folder, overwrite)
    contents = Contents({"explainer": kind}, {})
    if kind == "WordANOVA":
        _add_options(contents, explainer, explainer._options)
        contents.manifest["sentences"] = [text.text for text in explainer._texts]
        contents.tensors["checks"] = {"outputs": checks.corpus_sample(explainer)}
    else:
        contents.manifest["revision"] = REVISIONS[kind]
        rows = (_add_nim if kind == "NIM" else _add_explainer)(contents, explainer, reference)
        _add_checks(contents, explainer, rows, reference is not None or "Calibrated" in kind)
    write_contents(folder, contents, overwrite)
    return folder


def _add_explainer(contents: Contents, explainer: Any, reference: Table | None) -> Tensor:
    """Also gives the reference rows."""
    explainer._follow()
    box = explainer._box
    options = dict(explainer._options)
    rules = options.pop("rules", None)
    value_rules = ValueRules(split_rules(rules)[0], box.schema)
    rows: Tensor = explainer._possible
    unseen = explainer._unseen
    if reference is not None:
        rows = value_rules.possible_rows(_not_empty(encode(box, reference)), "reference")[0]
        unseen = [list(feature.unseen or ()) for feature in box.schema.features]
    answers = Answers.of(box, explainer._possible, value_rules.obeyed)
    model, weights = box_record(box)

    manifest, tensors = contents
    schema = box.schema
    entries: dict[str, Tensor] = {}
    if schema.is_bag:
        (schema, entries), unseen = bags.without_rows(schema, unseen[0]), [()]
    manifest["schema"] = _in_runs(schema_record(schema), unseen)
    manifest["model"] = {**model, "checked_on": answers.device}
    _add_options(contents, explainer, options)
    manifest["rules"] = rules_record(rules)
    if getattr(explainer, "tuning", None) is not None:
        manifest["tuning"] = value_record(explainer.tuning.to_dict("list"))
    tensors["data"] = {TABLES.saved(name): table for name, table in explainer._tables.items()}
    tensors["checks"] = {"rows": answers.rows, "outputs": answers.outputs, **entries}
    if weights:
        tensors["model"] = weights
    return rows


def _add_options(contents: Contents, explainer: Any, options: Mapping[str, Any]) -> None:
    names = OPTIONS[contents.manifest["explainer"]]
    record = contents.manifest["options"] = {}
    tensors = {}
    for name, value in options.items():
        key = names.saved(name)
        if callable(value) or isinstance(value, Distribution):
            record[key] = CODE
        elif key in ("value", "distribution") and is_joint(value):
            record[key] = LEARNED
            tensors[key] = explainer._game.distribution.fitted
        elif key == "players" and value is not None:
            # Whatever kind they were, and whatever code assigned them.
            players = explainer._game.players
            if players.varies:
                raise InputError(
                    "A bundle holds players that all inputs share, and superpixels differ from "
                    "image to image. Use xt.Players.patches(size)."
                )
            record[key] = value_record(players.names)
            tensors[key] = torch.from_numpy(players.ids)
        elif key == "baseline" and not isinstance(value, str | Real | None):
            baseline = chosen_distribution(None, value, explainer._box, None)
            assert isinstance(baseline, Baseline)
            record[key] = TENSOR
            tensors[key] = baseline.row[None]
        else:
            record[key] = value_record(value)
    if tensors:
        contents.tensors["options"] = tensors


def _add_nim(contents: Contents, nim: Any, reference: Table | None) -> Tensor:
    """Also gives the reference rows."""
    nim._require_trained()
    checkpoint: dict[str, Any] = {"state_dict": nim.state_dict()}
    nim.on_save_checkpoint(checkpoint)
    if reference is not None:
        rows = _not_empty(nim._encode(reference))
    elif nim._distillation is not None:
        rows = nim._distillation.data
    else:
        rows = nim.grid.draw(_DRAWN_ROWS, stream(0, "reference"))

    manifest, tensors = contents
    options = checkpoint["hyper_parameters"]
    unseen = [list(feature.unseen or ()) for feature in nim.schema.features]
    manifest["schema"] = _in_runs(options.pop("schema"), unseen)
    manifest["options"] = options
    manifest["nim"] = checkpoint["xai_torch"]
    tensors["model"] = checkpoint["state_dict"]
    answers = nim._model_answers
    if answers is not None:
        manifest["model"] = {"checked_on": answers.device, "outputs": {"epsilon": answers.epsilon}}
        tensors["checks"] = {"rows": answers.rows, "outputs": answers.outputs}
    return rows.to(nim.centre.device)


def _add_checks(contents: Contents, explainer: Any, rows: Tensor, are_unseen: bool) -> None:
    rows = spread_rows(rows, _REFERENCE_ROWS)
    stored = contents.tensors.setdefault("checks", {})
    stored["row"] = rows[:1]
    stored["answer"] = checks.sample_answer(explainer, rows[:1])
    if contents.manifest["explainer"] in checks.WEIGHTS:
        result = explainer.explain(Encoded(rows[:0]))
        columns = checks.DriftColumns(result.schema, result.players)
        scores = checks.scores_of(explainer, rows)
        contents.tensors["reference"] = checks.drift_reference(columns, rows, scores, are_unseen)


def _in_runs(schema: Mapping[str, Any], unseen: Sequence[Any]) -> dict[str, Any]:
    """A schema's record in which unnamed numbers that are alike, as in an image, are one entry."""
    features: list[dict[str, Any]] = []
    levels = []
    for j, feature in enumerate(schema["features"]):
        follower = schema["features"][j - 1] | {"name": f"x{j}"}
        if j and feature["levels"] is None and feature == follower:
            features[-1]["count"] = features[-1].get("count", 1) + 1
        else:
            features.append(dict(feature))
            levels.append(value_record(unseen[j]))
    return {**schema, "features": features, "unseen": levels}


def _not_empty(reference: Tensor) -> Tensor:
    if not len(reference):
        raise InputError("`reference` has no rows.")
    return reference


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
        contents = read_contents(folder)
        current = _written_out(_upgraded(contents))
        return Bundle(_explainer(current, model, device, functions, progress), contents)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, SafetensorError) as error:
        # The checksums held, so the bundle was not written by `save`.
        cause = f"its parts do not fit together ({type(error).__name__}: {error})"
        raise damaged(folder, cause) from error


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
        schema = bags.with_rows(schema, tensors["checks"]) if schema.is_bag else schema
        _admit_unseen(schema, manifest)
        box = box_from(contents, schema, _answers(contents), model, select, place)
        tables = table_arguments(TABLES.read(tensors["data"]), box)
        explainer = build(box, **tables, **_options(contents, functions, box), progress=progress)
        if "tuning" in manifest:
            explainer.tuning = pd.DataFrame(value_from(manifest["tuning"]))
    row, answer = tensors["checks"]["row"].to(float64_device(place)), tensors["checks"]["answer"]
    if not checks.gives_stored_answer(explainer, row, answer, manifest["revision"]):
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
    options: dict[str, Any] = dict(EARLIER_OPTIONS.get(manifest["explainer"], {}))
    for key, record in manifest["options"].items():
        name = OPTIONS[manifest["explainer"]].python(key)
        if record == CODE:
            options[name] = functions[name]
        elif record == LEARNED:
            options[name] = SavedJoint(JOINT)
            options[name].fitted = tensors["options"][key]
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
            require_same_model(model, answers, nim.schema, select, nim._target.outputs)
    return nim.eval()


def _require_same_text_model(anova: Any, stored: torch.Tensor) -> None:
    logits = checks.corpus_sample(anova)
    cause = Answers(stored, stored, anova._model.epsilon, "").difference(logits, logits.device)
    if cause:
        raise InputError(
            f"This is not the model and tokenizer that the bundle was saved with: {cause}."
        )


def _answers(contents: Contents) -> Answers:
    stored = contents.tensors["checks"]
    model = contents.manifest["model"]
    epsilon = model["outputs"]["epsilon"]
    return Answers(stored["rows"], stored["outputs"], epsilon, model["checked_on"])


def _admit_unseen(schema: Schema, manifest: Mapping[str, Any]) -> None:
    """The saved rows may hold levels that the schema does not list."""
    for feature, levels in zip(schema.features, manifest["schema"]["unseen"], strict=True):
        for level in value_from(levels):
            feature.admit(level)


def _written_out(contents: Contents) -> Contents:
    """With an entry for each feature of a run."""
    if "schema" not in contents.manifest:
        return contents
    schema = contents.manifest["schema"]
    width = contents.tensors["checks"]["row"].shape[1]
    features: list[dict[str, Any]] = []
    unseen = []
    for feature, levels in zip(schema["features"], schema["unseen"], strict=True):
        start, count = len(features), feature.get("count", 1)
        if start + count > width:
            raise ValueError("the schema has more features than the stored row")
        features.append(feature)
        features += [feature | {"name": f"x{j}"} for j in range(start + 1, start + count)]
        unseen += [levels] * count
    schema = schema | {"features": features, "unseen": unseen}
    return Contents(contents.manifest | {"schema": schema}, contents.tensors)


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
