"""The saved format of a NIM, in a Lightning checkpoint and in a bundle.

Every key that is written or read stands here, and none follows from a Python name. The rest of the
format is the `state_dict`. It is all plain types, so `weights_only=True` loads it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xai_torch.data.partition import Partition
from xai_torch.data.records import schema_from, schema_record, value_from, value_record
from xai_torch.data.schema import Schema
from xai_torch.data.terms import NamedTerm
from xai_torch.errors import InputError
from xai_torch.models.outputs import Outputs, class_array
from xai_torch.models.targets import Target

# Format 2 adds players, and format 3 solved tables. A NIM is written in the first that holds it.
_PLAIN_FORMAT, _PLAYERS_FORMAT, _TABLES_FORMAT = 1, 2, 3
# Lightning passes `hyper_parameters` to `NIM`, so these keys are its keywords too.
_ARCHITECTURE = ("loss", "hidden", "waves", "knots")
_OPTIONS = (*_ARCHITECTURE, "learning_rate", "weight_decay", "random_state")


@dataclass(frozen=True)
class State:
    """What a NIM knows beside its arguments and its weights.

    Attributes:
        explained_share: Its variance over the model's.
        is_linked: Whether its terms add up to logits, while the model gives probabilities.
        probe: The first few outputs that it learns from, by which the model is known again.
    """

    target: Target
    fidelity: float | None
    shuffled_fidelity: float | None
    explained_share: float
    is_linked: bool
    probe: list[float] | None


def arguments_record(
    schema: Schema,
    players: Partition,
    terms: Sequence[NamedTerm],
    outputs: int,
    options: Mapping[str, Any],
    has_tables: bool,
) -> dict[str, Any]:
    """A checkpoint's `hyper_parameters`."""
    inputs = {"format": _PLAIN_FORMAT, **schema_record(schema)}
    if players != schema.partition:
        inputs["format"] = _PLAYERS_FORMAT
        inputs["players"] = {"names": players.names, "ids": players.ids.tolist()}
    if has_tables:
        inputs["format"] = _TABLES_FORMAT
    record = {"schema": inputs, "terms": list(map(list, terms)), "outputs": outputs}
    return record | {name: options[name] for name in _OPTIONS}


def inputs_from(record: Any) -> tuple[Schema, Partition]:
    """The format stands with the schema, since Lightning builds the NIM from that first."""
    if not isinstance(record, Mapping) or "format" not in record:
        raise InputError(
            f"A NIM takes a Schema, not a {type(record).__name__}. Make one with `xt.Schema.infer`."
        )
    if record["format"] not in (_PLAIN_FORMAT, _PLAYERS_FORMAT, _TABLES_FORMAT):
        raise InputError(
            f"This checkpoint has format {record['format']}, of a later version of xai_torch. "
            "Upgrade it."
        )
    schema = schema_from(record)
    if "players" not in record:
        return schema, schema.partition
    players = record["players"]
    return schema, Partition(players["names"], np.array(players["ids"], np.int64))


def state_record(state: State) -> dict[str, Any]:
    """A checkpoint's `xai_torch`."""
    outputs = state.target.outputs
    return {
        "fidelity": state.fidelity,
        "shuffled_fidelity": state.shuffled_fidelity,
        "copied_share": state.explained_share,
        "is_linked": state.is_linked,
        "probe": state.probe,
        "response": {
            "kind": outputs.kind,
            "width": outputs.width,
            "classes": None if outputs.classes is None else value_record(tuple(outputs.classes)),
            "subject": outputs.subject,
            "label": outputs.label and list(outputs.label),
            "cutoff": outputs.cutoff,
            "cutoff_class": outputs.cutoff_class,
            "is_margin": outputs.is_margin,
            **({"is_indicator": True} if outputs.is_indicator else {}),
            **({"role": outputs.role} if outputs.role else {}),
            "target": value_record(state.target.argument),
            **({"steps": outputs.steps, "step": outputs.step} if outputs.steps else {}),
            "scale": state.target.scale,
        },
    }


def state_from(
    checkpoint: Mapping[str, Any], arguments: Mapping[str, Any], probe: list[float] | None
) -> State:
    """Read a checkpoint, if it is of the NIM that has these `arguments` and this `probe`."""
    saved = checkpoint.get("xai_torch")
    if saved is None:
        raise InputError("This checkpoint is not a NIM's.")
    _require_same_arguments(checkpoint["hyper_parameters"], arguments)
    if not _agree(saved.get("probe"), probe):
        raise InputError(
            "This checkpoint was fitted to another model, or with other data or another "
            "`random_state`."
        )
    response = saved["response"]
    classes = value_from(response["classes"])
    outputs = Outputs(
        kind=response["kind"],
        width=response["width"],
        classes=None if classes is None else class_array(classes, len(classes)),
        subject=response["subject"],
        label=tuple(response["label"]) if response.get("label") else None,
        is_margin=response.get("is_margin", False),
        is_indicator=response.get("is_indicator", False),
        role=response.get("role", ""),
        steps=response.get("steps", 0),
        step=response.get("step"),
    ).with_own_cutoff(response.get("cutoff"), response.get("cutoff_class", 1))
    return State(
        target=Target(outputs, value_from(response["target"]), response["scale"], joint=True),
        fidelity=saved["fidelity"],
        shuffled_fidelity=saved["shuffled_fidelity"],
        explained_share=saved["copied_share"],
        is_linked=saved["is_linked"],
        probe=saved.get("probe"),
    )


def _require_same_arguments(saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Weights of the same shape would load without a word."""
    saved_schema, saved_players = inputs_from(saved["schema"])
    schema, players = inputs_from(given["schema"])
    if saved_schema.names != schema.names:
        raise InputError("This checkpoint is of a NIM with other features.")
    if saved_players != players or list(map(list, saved["terms"])) != given["terms"]:
        what = "terms" if saved_players == players else "players"
        raise InputError(
            f"This checkpoint is of a NIM with other {what}. "
            "Open it with `NIM.load_from_checkpoint`."
        )
    for name in _ARCHITECTURE:
        if saved[name] != given[name]:
            raise InputError(
                f"This checkpoint is of a NIM with {name}={saved[name]!r}. "
                "Pass the same to resume it."
            )


def _agree(saved: list[float] | None, found: list[float] | None) -> bool:
    if saved is None or found is None:
        return True
    # The slack is for another device, or half precision.
    slack = 0.02 * np.ptp(found) + 1e-9
    return len(saved) == len(found) and np.allclose(saved, found, rtol=0, atol=slack)
