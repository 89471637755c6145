"""`save`: an explainer's arguments, with what it takes to know its model and its answers again."""

from collections.abc import Mapping
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xai_torch.data.layouts import Encoded, Table
from xai_torch.data.records import schema_record, value_record
from xai_torch.distributions.base import Distribution
from xai_torch.distributions.baseline import Baseline, chosen_distribution
from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError
from xai_torch.io.bundles import checks
from xai_torch.io.bundles import folder as files
from xai_torch.io.bundles.boxes import box_record
from xai_torch.io.bundles.folder import Contents
from xai_torch.io.bundles.format import CODE, OPTIONS, REVISIONS, TABLES, TENSOR
from xai_torch.models.box import encode
from xai_torch.models.probes import spread_rows
from xai_torch.rules.language import rules_record, split_rules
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
    folder = Path(folder).expanduser()
    kind = checks.kind_of(explainer)
    files.require_bundle_folder(folder, overwrite)
    contents = Contents({"explainer": kind}, {})
    if kind == "WordANOVA":
        _add_options(contents, explainer, explainer._options)
        contents.manifest["sentences"] = [text.text for text in explainer._texts]
        contents.tensors["checks"] = {"outputs": checks.corpus_sample(explainer)}
    else:
        contents.manifest["revision"] = REVISIONS[kind]
        rows = (_add_nim if kind == "NIM" else _add_explainer)(contents, explainer, reference)
        _add_checks(contents, explainer, rows, reference is not None or "Calibrated" in kind)
    files.write(folder, contents, overwrite)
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
    manifest["schema"] = {**schema_record(box.schema), "unseen": list(map(value_record, unseen))}
    manifest["model"] = {**model, "checked_on": answers.device}
    _add_options(contents, explainer, options)
    manifest["rules"] = rules_record(rules)
    if getattr(explainer, "tuning", None) is not None:
        manifest["tuning"] = value_record(explainer.tuning.to_dict("list"))
    tensors["data"] = {TABLES.saved(name): table for name, table in explainer._tables.items()}
    tensors["checks"] = {"rows": answers.rows, "outputs": answers.outputs}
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
        elif key == "players" and value is not None:
            # Whatever kind they were, and whatever code assigned them.
            players = explainer._game.players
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
    unseen = [value_record(list(feature.unseen or ())) for feature in nim.schema.features]
    manifest["schema"] = {**options.pop("schema"), "unseen": unseen}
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


def _not_empty(reference: Tensor) -> Tensor:
    if not len(reference):
        raise InputError("`reference` has no rows.")
    return reference
