"""A module or a function as a `BlackBox`: its schema, the way to call it, and its outputs."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from xai_torch.blocks import BLOCK_CELLS
from xai_torch.data.conversion import bounded, with_unread
from xai_torch.data.frames import FrameLayout, as_frame, is_named, labels_of, with_columns
from xai_torch.data.inference import Hints, without_hints_on
from xai_torch.data.layouts import Table, TensorLayout, is_input_list, stacked, tensor_parts
from xai_torch.data.matrices import is_sparse
from xai_torch.data.schema import Schema, infer_schema, opened
from xai_torch.devices import float64_device
from xai_torch.errors import InputError, ModelError, listing
from xai_torch.models import probes
from xai_torch.models.blame import blaming
from xai_torch.models.box import BlackBox, Select, Source
from xai_torch.models.callables import (
    Call,
    FunctionCall,
    ModuleCall,
    answers_each_step,
    declared_classes,
    declared_output,
    has_embedding,
    in_batches,
    likely_calls,
    needs_several_arguments,
)
from xai_torch.models.cost import flops_of
from xai_torch.models.foreign import Foreign
from xai_torch.models.placement import converted_device, on_device
from xai_torch.models.probes import require_same_data
from xai_torch.models.steps import outputs_along, outputs_of, time_axis_by_layers
from xai_torch.models.tokens import with_tokens
from xai_torch.models.trials import (
    identifying_columns,
    levels_by_trial,
    takes_other_names,
    tells_zero_from_absent,
    text_columns,
    unread_by_trial,
    unread_note,
)
from xai_torch.models.watch import Watch, device_of


def callable_box(
    model: Any,
    data: Table,
    output: str | None,
    classes: Sequence[Any] | None,
    hints: Hints,
    select: Select | None,
    device: torch.device | None,
) -> BlackBox:
    if is_input_list(data):
        build = partial(
            callable_box, output=output, classes=classes, hints=hints, select=select, device=device
        )
        return _box_of_list(partial(build, model), data, needs_several_arguments(model))
    given = data = bounded(data)
    watch = None
    notes: tuple[str, ...] = ()
    if isinstance(model, nn.Module):
        schema = _module_schema(model, data, hints)
        live = model if device is None else on_device(model, device)
        watch = None if live is model else Watch(model)
        device = device or device_of(model)
    else:
        live = model
        data, hints = _cut_to_columns(model, data, hints)
        data, schema = _function_schema(model, data, hints, select)
        notes = unread_note(len(schema.unread))
    everything = schema.encode(data)
    device = device or (tensor_parts(data) or [everything])[0].device
    everything = everything.to(float64_device(device))
    rows = probes.spread_rows(everything)
    # It is a pass over the whole table, which a module of float tensors may not need.
    telling = cache(partial(probes.telling_positions, schema, everything))
    with blaming(given, rows, probes.spread_positions(everything)):
        core, raw, verified = _first_working(
            live, schema, data, everything, telling, select, hints.batch_size, device
        )
    if not (len(hints.categorical) or hints.one_hot) and hints.feature_names is None:
        core.schema = schema = with_tokens(core, everything)
    core.flops = flops_of(core, schema, rows)
    role = ""
    if isinstance(model, Foreign) and select is None:
        stated = model.output_of(raw)
        if output in (None, stated):
            output, role = stated, model.role
            classes = model.classes if classes is None and stated != "value" else classes
    is_unknown = output is None and raw.shape[1] > 1
    declared = declared_output(core, rows, raw.double()) if is_unknown else None
    known = output, classes, probes.epsilon(raw), declared
    if answers_each_step(core, rows, raw.shape[1]):
        outputs = outputs_along(raw.double(), *known)
    else:
        outputs = outputs_of(raw.double(), core.steps, *known)
    if classes is None:
        outputs = outputs.with_own_names(declared_classes(core, outputs.width))
    outputs = replace(outputs, role=role)
    name = getattr(model, "__name__", type(model).__name__)
    if core.on_host:
        converted_device(device, name)
        cause = (
            "has no tensor form" if isinstance(model, Foreign) else "is a function of host tables"
        )
        notes += (f"{name} {cause}, so it runs on the host.",)
    source = None if watch is None else source_of(watch, everything[telling()], hints, select)
    return BlackBox(schema, core, outputs, name, rows.device, (verified,), notes, source)


def _cut_to_columns(model: Any, data: Table, hints: Hints) -> tuple[Table, Hints]:
    """Without the columns that a model is known not to read."""
    is_frame = is_named(data) and not isinstance(data, pd.Series)
    if not (isinstance(model, Foreign) and model.columns and is_frame):
        return data, hints
    labels = labels_of(data)
    if absent := [repr(name) for name in model.columns if name not in map(str, labels)]:
        raise InputError(
            f"The model was fitted on columns that the table lacks: {listing(absent)}."
        )
    unread = [j for j, label in enumerate(labels) if str(label) not in model.columns]
    hints = without_hints_on(hints, labels, unread)
    hints = replace(hints, categorical=[*hints.categorical, *model.categorical])
    return with_columns(data, [label for label in labels if str(label) in model.columns]), hints


def _box_of_list(build: Callable[[Table], BlackBox], data: list[Any], is_several: bool) -> BlackBox:
    """A list holds the model's several tensors if it takes them so, and else single inputs."""
    if tensor_parts(data) is not None:
        try:
            return build(tuple(data))
        except (InputError, ModelError):
            if is_several:
                raise
    return build(stacked(data))


def _first_working(
    model: Any,
    schema: Schema,
    data: Table,
    rows: Tensor,
    telling: Callable[[], list[int]],
    select: Select | None,
    batch_size: int | None,
    device: torch.device,
) -> tuple[ModuleCall | FunctionCall, Tensor, str]:
    """The first way to call a model that passes the probes, or else the first way's error."""
    errors: list[Exception] = []
    for call in likely_calls(model, schema, rows, select):
        core: ModuleCall | FunctionCall
        if isinstance(model, nn.Module):
            core = ModuleCall(model, schema, call)
        else:
            core = FunctionCall(model, schema, call, device)
        if schema.is_bag and isinstance(core, ModuleCall):
            # A module takes dense rows.
            batch_size = batch_size or max(1, BLOCK_CELLS // schema.input_shape[0])
        core.batch_size = min(filter(None, (core.batch_size, batch_size)), default=None)
        try:
            raw, verified = probes.probe(core, schema, probes.spread_rows(rows))
            # A module takes no frame or array as it is.
            takes_data = isinstance(core, FunctionCall) or isinstance(schema.layout, TensorLayout)
            if takes_data and not core.gets_own_tensors:
                require_same_data(core, core.direct, schema, data, rows, telling())
        except (InputError, ModelError) as error:
            errors.append(error)
        else:
            return core, raw, verified
    raise errors[0]


def _function_schema(
    function: Any, data: Table, hints: Hints, select: Select | None
) -> tuple[Table, Schema]:
    """Also the table without the columns that the function is found never to read."""
    unread: list[tuple[int, Any]] = []
    answer = partial(in_batches, partial(Call(select), function), hints.batch_size)
    known = {}
    hints = replace(hints, absent_is_missing=tells_zero_from_absent(answer, data))
    if is_named(data) and not (isinstance(data, pd.Series) or is_sparse(data)) and len(data):
        frame = as_frame(data)
        labels = list(frame.columns)
        doubtful, dropped = set(identifying_columns(frame)), []
        estimators = [one for one in Watch(function).estimators if hasattr(one, "get_params")]
        if estimators:
            # scikit-learn takes a second to import
            from xai_torch.models.columns import doubtful_columns, dropped_columns

            doubtful.update(doubtful_columns(estimators, frame))
            if hasattr(getattr(function, "__self__", None), "get_params"):
                dropped = dropped_columns(function, labels)
        if estimators or hints.is_for_report:
            doubtful.update(text_columns(frame))
        doubtful.difference_update(dropped)
        suspects = [
            label
            for j, label in enumerate(labels)
            if label in doubtful and not hints.needs(j, label)
        ]
        tried = unread_by_trial(answer, data, suspects)
        found = [label for label in labels if label in dropped or label in tried]
        if 0 < len(found) < len(labels):
            unread = [(labels.index(label), label) for label in found]
            whole, data = (
                data,
                with_columns(data, [label for label in labels if label not in found]),
            )
            if takes_other_names(answer, whole, data, [j for j, _ in unread]):
                unread = [(j, None) for j, _ in unread]
            hints = without_hints_on(hints, labels, [j for j, _ in unread])
        known = levels_by_trial(lambda rows: answer(with_unread(unread, rows)), data)
    return data, opened(infer_schema(data, hints, known, takes_integers=True, unread=unread))


def _module_schema(module: nn.Module, data: Table, hints: Hints) -> Schema:
    hints = replace(hints, time_axis=time_axis_by_layers(module, data))
    # Of a frame, only a module with an Embedding may get integers.
    schema = infer_schema(
        data, hints, takes_integers=tensor_parts(data) is not None or has_embedding(module)
    )
    layout = schema.layout
    if schema.is_float_tensor and not has_embedding(module):
        return schema
    if schema.is_bag:
        return opened(schema)
    coded = [j for j, column in enumerate(schema.columns) if column.level_numbers is None]
    if isinstance(layout, FrameLayout):
        texts = [j for j in coded if schema.columns[j].levels]
        loose = [repr(schema.columns[j].name) for j in texts if not layout.lists_levels(j)]
        if loose:
            raise InputError(
                "A module gets a text level as its code, and nothing fixes the codes of "
                f"{listing(loose)}: they would shift wherever a table lacks a level. Give each "
                "such column a categorical dtype with all the levels in the order of training "
                "(pd.CategoricalDtype, or Polars' Enum), or pass the codes themselves."
            )
    if has_embedding(module):
        # Any whole number may be an id, also in a float tensor, which the module casts itself.
        features = (
            replace(feature, seen_only=True) if feature.whole or feature.levels else feature
            for feature in schema.features
        )
        schema = replace(schema, features=tuple(features))
    # A module knows a text level by its code alone, so it cannot take one that `data` lacks.
    return opened(schema, coded)


def source_of(watch: Watch, sample: Tensor, hints: Hints, select: Select | None = None) -> Source:
    """`watch` is from before the probes, so it learns here what mere calls change."""
    watch.settle()
    kept = Hints(
        copy.copy(hints.categorical),
        copy.deepcopy(hints.one_hot),
        feature_names=copy.deepcopy(hints.feature_names),
        batch_size=hints.batch_size,
    )
    return Source(watch, sample, kept, select)
