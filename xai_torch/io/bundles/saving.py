"""`save`: an explainer's recipe, with what it takes to know its model and its answers again."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from xai_torch.apps import drift
from xai_torch.data.layouts import Table
from xai_torch.data.records import schema_record, value_record
from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError
from xai_torch.io.bundles import folder as files
from xai_torch.io.bundles.boxes import box_record
from xai_torch.io.bundles.kinds import corpus_sample, kind_of, sample_answer, scores_of
from xai_torch.io.bundles.revisions import REVISIONS
from xai_torch.models.box import encode
from xai_torch.models.probes import spread_rows
from xai_torch.rules.language import rules_record, split_rules
from xai_torch.rules.values import ValueRules
from xai_torch.verification.answers import Answers

_REFERENCE_ROWS, _DRAWN_ROWS = 20_000, 1000

Parts = tuple[dict[str, Any], dict[str, files.Tensors], Tensor]
"""For the manifest, for the tensor files, and the reference rows."""


def save(
    explainer: Any,
    folder: str | PathLike[str],
    *,
    reference: Table | None = None,
    overwrite: bool = False,
) -> Path:
    """Write an explainer or a NIM as a bundle, which `load` opens. An earlier bundle there is replaced at once.

    A bundle holds rows of the data, and the model where that is plain tensors. Guard it as you guard them.

    Args:
        explainer: Any of the package's explainers, or a NIM.
        folder: Is made if need be. Other files in it stay.
        reference: Rows that the model was not trained on, to measure drift against. By default the explainer's data.
        overwrite: Replace a `manifest.json` that is no bundle's, instead of refusing.

    Returns:
        The folder.
    """
    folder, kind = Path(folder).expanduser(), kind_of(explainer)
    files.require_bundle_folder(folder, overwrite)
    if kind == "WordANOVA":
        sentences = [own.text for own in explainer._texts]
        record = {"options": _options_record(explainer._options), "sentences": sentences}
        files.write(
            folder,
            {"explainer": kind, **record},
            {"checks": {"outputs": corpus_sample(explainer)}},
            overwrite,
        )
        return folder
    record, tensors, rows = (
        _nim_parts(explainer, reference) if kind == "NIM" else _recipe_parts(explainer, reference)
    )
    checks = tensors.setdefault("checks", {})
    checks["row"] = rows[:1]
    checks["answer"] = sample_answer(explainer, rows[:1])
    if kind != "MetaANOVA":
        schema = explainer.schema if kind == "NIM" else explainer._box.schema
        is_unseen = reference is not None or "Calibrated" in kind
        tensors["reference"] = drift.reference_of(
            schema, rows, scores_of(explainer, rows), is_unseen
        )
    files.write(
        folder, {"explainer": kind, "revision": REVISIONS[kind], **record}, tensors, overwrite
    )
    return folder


def _recipe_parts(explainer: Any, reference: Table | None) -> Parts:
    explainer._follow()
    box, options = explainer._box, dict(explainer._options)
    rules = options.pop("rules", None)
    on_values = ValueRules(split_rules(rules)[0], box.schema)
    rows = (
        explainer._possible
        if reference is None
        else _reference_rows(encode(box, reference), on_values)
    )
    answers = Answers.of(box, explainer._possible, on_values.obeyed)
    model, weights = box_record(box)
    unseen = (
        explainer._unseen
        if reference is None
        else [list(feature.unseen or ()) for feature in box.schema.features]
    )
    record = {
        "schema": {**schema_record(box.schema), "unseen": list(map(value_record, unseen))},
        "model": {**model, "checked_on": answers.device},
        "options": _options_record(options),
        "rules": rules_record(rules),
    }
    if (tuning := getattr(explainer, "tuning", None)) is not None:
        record["tuning"] = value_record(tuning.to_dict("list"))
    tensors = {
        "data": explainer._tables,
        "checks": {"rows": answers.rows, "outputs": answers.outputs},
    }
    return (
        record,
        tensors | ({"model": weights} if weights else {}),
        spread_rows(rows, _REFERENCE_ROWS),
    )


def _nim_parts(nim: Any, reference: Table | None) -> Parts:
    nim._require_trained()
    nim.on_save_checkpoint(checkpoint := dict[str, Any]())
    if reference is not None:
        rows = _reference_rows(nim._encode(reference), None)
    else:
        rows = (
            nim.grid.draw(_DRAWN_ROWS, stream(0, "reference"))
            if nim._distillation is None
            else nim._distillation.data
        )
    options = checkpoint["hyper_parameters"]
    schema = {
        **options.pop("schema"),
        "unseen": [value_record(list(own.unseen or ())) for own in nim.schema.features],
    }
    record, tensors = (
        {"schema": schema, "options": options, "nim": checkpoint["xai_torch"]},
        {"model": nim.state_dict()},
    )
    if (copied := nim._model_answers) is not None:
        record["model"] = {"checked_on": copied.device, "outputs": {"epsilon": copied.epsilon}}
        tensors["checks"] = {"rows": copied.rows, "outputs": copied.outputs}
    return record, tensors, spread_rows(rows.to(nim.centre.device), _REFERENCE_ROWS)


def _reference_rows(rows: Tensor, rules: ValueRules | None) -> Tensor:
    if not len(rows):
        raise InputError("`reference` has no rows.")
    return rows if rules is None else rules.possible_rows(rows, "reference")[0]


def _options_record(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: ["function"] if callable(value) else value_record(value)
        for name, value in options.items()
    }
