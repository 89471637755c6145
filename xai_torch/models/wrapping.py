"""`wrap`: any model as a `BlackBox`."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from xai_torch.errors import InputError, listing
from xai_torch.models import probes
from xai_torch.models.box import BlackBox, Core, call_core, encode
from xai_torch.models.callables import (
    FunctionCall,
    ModuleCall,
    Select,
    has_embedding,
    likely_calls,
    state_of,
    uncompiled,
    undistributed,
)
from xai_torch.models.concepts import ConceptBottleneck, ConceptSchema, in_concepts
from xai_torch.models.outputs import class_array, infer_outputs
from xai_torch.tables.frames import as_frame
from xai_torch.tables.inference import Hints, infer_schema, opened
from xai_torch.tables.layouts import Table, float64_device
from xai_torch.tables.schema import Schema

Device = str | torch.device | None


def wrap(
    model: Any,
    data: Table,
    *,
    output: str | None = None,
    classes: Sequence[Any] | None = None,
    categorical: Sequence[str | int] = (),
    one_hot: Mapping[str, Sequence[str | int]] | None = None,
    select: Select | None = None,
    device: Device = None,
) -> BlackBox:
    """Make a `BlackBox` of a torch module, an estimator or Pipeline, an XGBoost or LightGBM model, or a function.

    Args:
        model: Is never changed or moved. A function is called with the same kind of table as `data`.
        data: Rows like those that the model was trained on. They give the features' names and levels.
        output: `"value"`, `"logit"` or `"probability"`. Known for estimators. Otherwise one column is a
            value, and several are probabilities if they sum to 1, else logits.
        classes: A classifier's labels, in the order of its outputs.
        categorical: Number columns to treat as categories.
        one_hot: Groups of 0/1 columns that are one feature each, as in `{"colour": ["red", "green"]}`.
        select: Picks the tensor out of a record that has several and no `logits`.
        device: Where explanations run; by default, where the model is.
    """
    return box_for(model, data, output, classes, Hints(categorical, one_hot), select, device)


def box_for(
    model: Any,
    data: Table,
    output: str | None = None,
    classes: Sequence[Any] | None = None,
    hints: Hints | None = None,
    select: Select | None = None,
    device: Device = None,
) -> BlackBox:
    hints, target = hints or Hints(), None if device is None else usable_device(device)
    if not (select is None or callable(select)):
        raise InputError(f"`select` is a function of the model's output, such as `lambda out: out[{select!r}]`.")
    if isinstance(plain := uncompiled(model := undistributed(model)), ConceptBottleneck):
        return _concept_box(plain, data, output, classes, hints, select, target)
    if isinstance(model, BlackBox):
        if len(hints.categorical) or hints.one_hot or select:
            raise InputError(
                "This model is wrapped already. Pass `categorical`, `one_hot` and `select` to that `wrap`."
            )
        box = model if target in (None, model.device) else copy.deepcopy(model).to(target)
        return _relabelled(box, data, output, classes)
    if not isinstance(model, nn.Module) and hasattr(model, "predict"):
        from xai_torch.models.estimators import Estimator  # scikit-learn takes a second to import

        if select:
            raise InputError("`select` is for modules and functions. An estimator's outputs are known.")
        estimator = Estimator(model, data, hints)
        rows = probes.spread_rows((schema := estimator.schema()).encode(estimator.data))
        box = estimator.box(schema, rows.cpu()).to(target or rows.device)
        return _relabelled(box, estimator.data, output, classes)
    if not callable(model):
        raise InputError(f"A model is a torch module, an estimator or a function, not a {type(model).__name__}.")

    cores: list[Core]
    if isinstance(model, nn.Module):
        schema = _module_schema(model, data, hints)
        module = model if target is None else on_device(model, target)
        cores = [ModuleCall(module, schema, call) for call in likely_calls(model, schema, select)]
        target = target or next((tensor.device for tensor in state_of(model)), None)
    else:
        schema = opened(infer_schema(data, hints))
        cores = [FunctionCall(model, schema, call) for call in likely_calls(model, schema, select)]
    rows = probes.spread_rows(schema.encode(data))
    rows = rows.to(float64_device(target or rows.device))
    core, raw, verified = probes.first_working(cores, schema, rows)
    outputs = infer_outputs(raw.double(), output, classes, probes.epsilon(raw))
    name = getattr(model, "__name__", type(model).__name__)
    notes = (f"{name} is a function of host tables, so it runs on the host.",) * core.on_host
    return BlackBox(schema, core, outputs, name, rows.device, (verified,), notes)


def _concept_box(
    model: ConceptBottleneck,
    data: Table,
    output: str | None,
    classes: Sequence[Any] | None,
    hints: Hints,
    select: Select | None,
    device: Device,
) -> BlackBox:
    frame = as_frame(in_concepts(model, data)).rename(columns=str)
    if absent := [repr(name) for name in model.concepts if name not in frame]:
        raise InputError(f"The table lacks these concepts: {listing(absent)}. Pass images, or their `concept_table`.")
    device = device or next((tensor.device for tensor in state_of(model)), None)
    box = box_for(model.head, frame[model.concepts], output, classes, hints, select, device)
    schema = ConceptSchema(box.schema.features, box.schema.layout, box.schema.one_hot, model=model)
    note = "The features are the encoder's concepts. Only the head is explained, not how well the encoder finds them."
    return BlackBox(schema, box.core, box.outputs, type(model).__name__, box.device, box.verified, (note,))


def _module_schema(module: nn.Module, data: Table, hints: Hints) -> Schema:
    schema = infer_schema(data, hints)
    if has_embedding(module):
        # Any whole number may be an id, also in a float tensor, which the module casts itself.
        features = (
            replace(feature, seen_only=True) if feature.whole or feature.levels else feature
            for feature in schema.features
        )
        schema = replace(schema, features=tuple(features))
    # A module knows a text level by its code alone, so it cannot take one that `data` lacks.
    return opened(schema, [j for j, column in enumerate(schema.columns) if column.level_numbers is None])


def on_device(module: nn.Module, device: torch.device) -> nn.Module:
    """The module itself if it is there, and else a copy."""
    home = next((tensor.device for tensor in state_of(module)), device)
    return module if device in (home, float64_device(home)) else copy.deepcopy(module).to(device)


def usable_device(device: str | torch.device) -> torch.device:
    try:
        return float64_device(torch.zeros(1, device=device).device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device={device!r} cannot be used here: {str(error).splitlines()[0]}") from error


@torch.no_grad()
def _relabelled(box: BlackBox, data: Table, output: str | None, classes: Sequence[Any] | None) -> BlackBox:
    """The same model, with what `output` and `classes` add to what the box knows."""
    outputs = box.outputs
    if output is not None and outputs.guessed:
        raw = call_core(box.core, probes.spread_rows(encode(box, data))).double()
        known = None if outputs.classes is None or output == "value" else outputs.classes.tolist()
        outputs = infer_outputs(raw, output, known, outputs.epsilon)
    elif output not in (None, outputs.kind):
        raise InputError(f"output={output!r} does not fit: {box.name} is known to give output={outputs.kind!r}.")
    if classes is not None:
        if outputs.classes is None:
            raise InputError(f"`classes` needs a classifier, and {box.name} gives values.")
        outputs = replace(outputs, classes=class_array(classes, len(outputs.classes)))
    if outputs is box.outputs:
        return box
    return BlackBox(box.schema, box.core, outputs, box.name, box.device, box.verified, box.notes)
