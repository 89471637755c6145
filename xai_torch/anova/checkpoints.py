"""What a NIM adds to a Lightning checkpoint. It is all plain types, so `weights_only=True` loads it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from xai_torch.anova.response import Response
from xai_torch.data.records import schema_from, schema_record, value_from, value_record
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError
from xai_torch.models.outputs import Outputs, class_array

if TYPE_CHECKING:
    from xai_torch.anova.nim import NIM

FORMAT = 1
_PROBE_ROWS = 16


def add_to(checkpoint: dict[str, Any], nim: "NIM") -> None:
    outputs = nim._response.outputs
    # `load_from_checkpoint` passes these to `NIM`.
    checkpoint["hyper_parameters"] = {
        "schema": {"format": FORMAT, **schema_record(nim.schema)},
        "terms": [list(term) for term in nim.terms],
        "outputs": len(nim.centre),
        **asdict(nim._options),
    }
    checkpoint["xai_torch"] = {
        "fidelity": nim.fidelity,
        "shuffled_fidelity": nim.shuffled_fidelity,
        "copied_share": nim._copied_share,
        "is_linked": nim._is_linked,
        "probe": _probe(nim),
        "response": {
            "kind": outputs.kind,
            "width": outputs.width,
            "classes": None if outputs.classes is None else value_record(tuple(outputs.classes)),
            "subject": outputs.subject,
            "label": outputs.label and list(outputs.label),
            "target": value_record(nim._response.target),
            "scale": nim._response.scale,
        },
    }


def saved_schema(record: Mapping[str, Any]) -> Schema:
    """The format stands here, since Lightning builds the NIM from this before it reads anything else."""
    if "format" not in record:
        raise InputError(
            f"A NIM takes a Schema, not a {type(record).__name__}. Make one with `xt.Schema.infer`."
        )
    if record["format"] != FORMAT:
        raise InputError(
            f"This checkpoint has format {record['format']}, of a later version of xai_torch. Upgrade it."
        )
    return schema_from(record)


def restore(nim: "NIM", checkpoint: dict[str, Any]) -> None:
    if (saved := checkpoint.get("xai_torch")) is None:
        raise InputError("This checkpoint is not a NIM's.")
    if saved_schema(checkpoint["hyper_parameters"]["schema"]).names != nim.schema.names:
        raise InputError("This checkpoint is of a NIM with other features.")
    # Weights of the same shape would load without a word.
    if [tuple(term) for term in checkpoint["hyper_parameters"]["terms"]] != nim.terms:
        raise InputError(
            "This checkpoint is of a NIM with other terms. Open it with `NIM.load_from_checkpoint`."
        )
    for name in ("loss", "hidden", "waves", "knots"):
        if (theirs := checkpoint["hyper_parameters"][name]) != getattr(nim._options, name):
            raise InputError(
                f"This checkpoint is of a NIM with {name}={theirs!r}. Pass the same to resume it."
            )
    if not _agree(saved.get("probe"), _probe(nim)):
        raise InputError(
            "This checkpoint was fitted to another model, or with other data or another `random_state`."
        )
    response = saved["response"]
    classes = value_from(response["classes"])
    classes = None if classes is None else class_array(classes, len(classes))
    label = tuple(response["label"]) if response.get("label") else None
    outputs = Outputs(
        response["kind"], response["width"], classes, subject=response["subject"], label=label
    )
    nim._response = Response(outputs, value_from(response["target"]), response["scale"])
    nim.fidelity, nim.shuffled_fidelity = saved["fidelity"], saved["shuffled_fidelity"]
    nim._copied_share, nim._is_linked = saved["copied_share"], saved["is_linked"]


def _probe(nim: "NIM") -> list[float] | None:
    """The first few outputs that a copy learns from."""
    lessons = nim._lessons
    return (
        None
        if lessons is None
        else lessons.pool.labels[: min(_PROBE_ROWS, lessons.real)].flatten().tolist()
    )


def _agree(saved: list[float] | None, own: list[float] | None) -> bool:
    if saved is None or own is None:
        return True
    # The slack is for another device, or half precision.
    return len(saved) == len(own) and np.allclose(
        saved, own, rtol=0, atol=0.02 * np.ptp(own) + 1e-9
    )
