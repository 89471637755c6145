"""A `BlackBox` in a bundle. A model of plain tensors is inside, and any other is passed again."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from xai_torch.data.containers import RECORDS, container_of
from xai_torch.data.conversion import as_table
from xai_torch.data.frames import FrameLayout, is_named
from xai_torch.data.inference import Hints
from xai_torch.data.layouts import TensorLayout
from xai_torch.data.records import value_from, value_record
from xai_torch.data.schema import Schema
from xai_torch.devices import float64_device
from xai_torch.errors import InputError, ModelError
from xai_torch.io.bundles import format as names
from xai_torch.io.bundles.converted import CONVERTED, converted_from, converted_record
from xai_torch.io.bundles.format import Contents, Tensors
from xai_torch.io.bundles.layers import cut_again, layer_record
from xai_torch.models.adapters import adapted, answering_method
from xai_torch.models.blends import Blend
from xai_torch.models.box import BlackBox, Core, Select, Source, encode
from xai_torch.models.callables import Call, FunctionCall, ModuleCall, undistributed
from xai_torch.models.concepts import ConceptBottleneck, ConceptCut
from xai_torch.models.cuts import LayerSchema
from xai_torch.models.dense import Dense, TableNet
from xai_torch.models.layers import LayerCut
from xai_torch.models.outputs import Outputs, class_array
from xai_torch.models.placement import converted_device, on_device
from xai_torch.models.trees import TreeEnsemble
from xai_torch.models.watch import Watch
from xai_torch.models.wrapping import box_for
from xai_torch.rules.model_core import Logic, RuleCore
from xai_torch.verification.answers import Answers, outputs_on

Record = Mapping[str, Any]
_ANOTHER_MODEL = "This is not the model that the bundle was saved with"


def box_record(box: BlackBox) -> tuple[Record, Tensors]:
    """For the manifest, and for the tensor file of a model that is inside."""
    cut = box.schema.cut if isinstance(box.schema, LayerSchema) else None
    core_record, tensors = (
        layer_record(cut) if isinstance(cut, LayerCut) else _core_record(box.full_core)
    )
    record = {
        "name": box.name,
        **core_record,
        "outputs": _outputs_record(box.outputs),
        "refuses_gaps": box.core.refuses_missing,
        "batch_size": box.core.batch_size and int(box.core.batch_size),
        "verified": box.verified,
        "notes": box.notes,
    }
    return record, tensors


def box_from(
    contents: Contents,
    schema: Schema,
    answers: Answers,
    model: Any,
    select: Select | None,
    device: torch.device,
) -> BlackBox:
    record = contents.manifest["model"]
    is_inside = record["kind"] in (*CONVERTED, "teacher", "rules")
    if is_inside:
        device = converted_device(device, record["name"])
        core = _inner_core(record, contents.tensors.get("model", {}), schema).to(device)
    elif model is None:
        raise InputError(
            f"The model, {record['name']}, is not inside this bundle. Pass it as `model=`, or "
            "with --model."
        )
    else:
        tensors = contents.tensors.get("model", {})
        model = undistributed(model)
        core, schema = _outer_core(record, tensors, schema, answers.rows, model, select, device)
    core.refuses_missing = tuple(record["refuses_gaps"])
    core.batch_size = record.get("batch_size")
    if isinstance(model, BlackBox) and model.core.batch_size is not None:
        # This machine may have less memory than the one that saved the bundle.
        core.batch_size = model.core.batch_size
    outputs = _outputs_from(record["outputs"])
    verified, notes = tuple(record["verified"]), tuple(record["notes"])
    box = BlackBox(schema, core, outputs, record["name"], float64_device(device), verified, notes)
    require_same_model(box, answers, schema)
    hints = Hints(batch_size=core.batch_size)
    if record["kind"] == "estimator":
        table = as_table(schema, answers.rows)
        if not (is_named(table) or container_of(table) in RECORDS):
            hints = replace(hints, feature_names=_array_names(schema))
        if record.get("has_bag_trees"):
            vars(core)["bag_trees"] = vars(box_for(core.estimator, table).core).get("bag_trees")
        box.source = Source(Watch(core.estimator), answers.rows, hints)
    elif isinstance(schema, LayerSchema):
        hints = replace(hints, feature_names=record.get("units"))
        box.source = Source(Watch(schema.cut.model), answers.rows, hints, select)
    if is_inside and model is not None:
        _require_same_cutoff(require_same_model(model, answers, schema, select).outputs, outputs)
    elif isinstance(model, BlackBox) and model.outputs.is_cutoff_given:
        _require_same_cutoff(model.outputs, outputs)
    return box


def _require_same_cutoff(given: Outputs, saved: Outputs) -> None:
    """The model may come without the cutoff that it was wrapped with, but not with another."""
    if saved.is_cutoff_given and not given.is_cutoff_given:
        return
    if (given.cutoff, given.cutoff_class) != (saved.cutoff, saved.cutoff_class):
        raise InputError(
            f"{_ANOTHER_MODEL}: its cutoff is {given.stated_cutoff}, and the bundle's is "
            f"{saved.stated_cutoff}. To change a cutoff, build the explainer again and save that."
        )


def _array_names(schema: Schema) -> Sequence[str] | None:
    """What `wrap` needs to name an array's columns alike, once the model is fitted again."""
    if schema.is_bag:
        return schema.layout.matrix.labels  # type: ignore[union-attr]
    columns = [column.name for column in schema.columns]
    for position, _ in schema.unread:
        columns.insert(position, f"x{position}")
    return columns


def require_same_model(
    model: Any,
    answers: Answers,
    schema: Schema,
    select: Select | None = None,
    read: Outputs | None = None,
) -> BlackBox:
    """The model's box, if it gives the stored answers.

    Args:
        read: Where the answers are for one label or one step of the model, which one.
    """
    try:
        if isinstance(model, BlackBox) and model.schema is schema:
            box, rows = model, answers.rows.to(model.device)
        else:
            table = as_table(schema, answers.rows)
            if isinstance(model, nn.Module) and isinstance(schema.layout, FrameLayout):
                table = _with_listed_levels(schema, answers.rows)
            box = box_for(model, table, select=select)
            rows = encode(box, table)
        label = None if read is None else read.label
        outputs = outputs_on(box.for_step(read and read.step), rows)
        if label is not None and outputs.shape[1] == label[1]:
            outputs = outputs[:, label[0], None]
        # Whether a model states its decisions depends on whether it was converted.
        is_alike = box is model or abs(outputs.shape[1] - answers.outputs.shape[1]) != 1
        width = None if is_alike else box.outputs.width
        stored = answers._replace(outputs=answers.outputs[:, :width])
        cause = stored.difference(outputs[:, :width], box.device)
    except (InputError, ModelError) as error:
        cause = f"it fails on the stored rows. {error}".rstrip(".")
    if cause:
        raise InputError(f"{_ANOTHER_MODEL}: {cause}.")
    return box


def _with_listed_levels(schema: Schema, rows: Tensor) -> pd.DataFrame:
    """Decoded rows whose dtypes fix each text level's code to the saved one, as a module needs."""
    frame = schema.decode(rows)
    dtypes = {
        label: pd.CategoricalDtype(list(column.all_levels))
        for label, column in zip(frame.columns, schema.columns, strict=True)
        if column.levels and column.level_numbers is None
    }
    return frame.astype(dtypes)


def _outputs_record(outputs: Outputs) -> Record:
    record = names.OUTPUTS.write(outputs)
    record["classes"] = value_record(record["classes"])
    record["all_labels"] = record["all_labels"] and _outputs_record(record["all_labels"])
    return record


def _outputs_from(record: Record) -> Outputs:
    values = dict(record)
    classes = value_from(record["classes"])
    values["classes"] = classes and class_array(classes, len(classes))
    values["all_labels"] = record.get("all_labels") and _outputs_from(record["all_labels"])
    return Outputs(**names.OUTPUTS.read(values))


def _core_record(core: Core) -> tuple[Record, Tensors]:
    if isinstance(core, TreeEnsemble | Dense | Blend):
        return converted_record(core)
    if isinstance(core, RuleCore):
        return {"kind": "rules", **core.logic.record()}, {}
    if isinstance(core, ModuleCall) and isinstance(core.module, TableNet):
        return {"kind": "teacher"}, names.TABLE_NET.write(core.module)
    if isinstance(core, ModuleCall | FunctionCall):
        kind = "module" if isinstance(core, ModuleCall) else "function"
        selects = core.call.select is not None
        return {"kind": kind, **names.CALL.write(core.call), "selects": selects}, {}
    from xai_torch.models.host import EstimatorCall  # scikit-learn takes a second to import

    assert isinstance(core, EstimatorCall)
    # The estimator itself will say what the columns that it never reads are called.
    unread = {position for position, _ in core.schema.unread}
    columns = core.columns and [None if j in unread else one for j, one in enumerate(core.columns)]
    known = {"columns": value_record(columns), "labels": value_record(core.labels)}
    if hasattr(core, "bag_trees"):
        known["has_bag_trees"] = True
    return {"kind": "estimator", **known, **names.ESTIMATOR_CALL.write(core)}, {}


def _inner_core(record: Record, tensors: Tensors, schema: Schema) -> Core:
    if record["kind"] in CONVERTED:
        return converted_from(record, tensors, len(schema.features))
    if record["kind"] == "rules":
        return RuleCore(Logic.from_record(record), schema)
    if len(tensors["level_counts"]) != len(schema.features):
        raise ValueError("the model is of other features")
    with torch.random.fork_rng(devices=[]):
        net = TableNet(tensors["level_counts"].tolist(), record["outputs"]["width"])
    net.load_state_dict(names.TABLE_NET.read(tensors))
    codes = tuple(replace(feature, levels=None) for feature in schema.features)
    layout = TensorLayout(((len(codes),),), (torch.float64,), None, True)
    return ModuleCall(net, Schema(codes, layout), Call(None))


def _outer_core(
    record: Record,
    tensors: Tensors,
    schema: Schema,
    rows: Tensor,
    model: Any,
    select: Select | None,
    device: torch.device,
) -> tuple[Core, Schema]:
    if isinstance(model, BlackBox):
        caller = getattr(model.core, "whole", model.core)
        select = select or getattr(getattr(caller, "call", None), "select", None)
        model = _unwrapped(model)
    if record.get("selects") and select is None and callable(model):
        raise InputError(
            "The model was wrapped with `select`, a function that no bundle can hold. Pass it to "
            "`load`."
        )
    if record["kind"] == "layer":
        try:
            box = cut_again(record, tensors, model, select, device)
        except (InputError, ModelError) as error:
            raise InputError(f"{_ANOTHER_MODEL}: {str(error).rstrip('.')}.") from error
        if len(box.schema.features) != len(schema.features):
            raise InputError(f"{_ANOTHER_MODEL}: its layer has another size.")
        return box.core, box.schema
    if isinstance(model, ConceptBottleneck):
        cut, width = ConceptCut(model), sum(schema.shape[1:])
        if cut.columns(width) != [column.name for column in schema.columns]:
            raise InputError(f"{_ANOTHER_MODEL}: it has other concepts.")
        schema = cut.schema_of(schema)
        model = model.head
    if _kind_of(model) != record["kind"]:
        with suppress(InputError):
            model = adapted(model, as_table(schema, rows[:2]), select is not None)
    kind = _kind_of(model)
    if kind != record["kind"]:
        raise InputError(f"{_ANOTHER_MODEL}, which is the {record['kind']} {record['name']}.")
    if kind == "estimator":
        return _estimator_core(record, schema, model), schema
    call = Call(select, **names.CALL.read(record))
    if kind == "module":
        return ModuleCall(on_device(model, device), schema, call), schema
    return FunctionCall(model, schema, call, device), schema


def _kind_of(model: Any) -> str:
    if isinstance(model, nn.Module):
        return "module"
    return "estimator" if answering_method(model) else "function" if callable(model) else ""


def _unwrapped(box: BlackBox) -> Any:
    if isinstance(box.schema, LayerSchema):
        return box.schema.cut.model
    parts = [getattr(box.core, name, None) for name in ("module", "function", "estimator")]
    return next((part for part in parts if part is not None), None)


def _estimator_core(record: Record, schema: Schema, model: Any) -> Core:
    from xai_torch.models.columns import stored_names  # scikit-learn takes a second to import
    from xai_torch.models.estimators import estimator_of
    from xai_torch.models.host import EstimatorCall

    estimator = estimator_of(model)
    known = dict(enumerate(stored_names(estimator)))
    columns = value_from(record["columns"])
    columns = columns and [known.get(j) if one is None else one for j, one in enumerate(columns)]
    call = names.ESTIMATOR_CALL.read(record)
    core = EstimatorCall(estimator, schema, columns, **call, labels=value_from(record["labels"]))
    if json.dumps(value_record(core.labels)) != json.dumps(record["labels"]):
        raise InputError(f"{_ANOTHER_MODEL}: it has other classes.")
    return core
