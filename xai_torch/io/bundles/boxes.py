"""A `BlackBox` in a bundle. Its model is inside if that is plain tensors, and else is passed again and checked."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from xai_torch.data.conversion import as_table
from xai_torch.data.frames import FrameLayout
from xai_torch.data.inference import Hints
from xai_torch.data.layouts import TensorLayout
from xai_torch.data.records import value_from, value_record
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, ModelError
from xai_torch.io.bundles.folder import Tensors
from xai_torch.models.box import BlackBox, Core, encode
from xai_torch.models.callables import (
    Call,
    FunctionCall,
    ModuleCall,
    Select,
    state_of,
    undistributed,
)
from xai_torch.models.concepts import ConceptBottleneck, ConceptSchema
from xai_torch.models.dense import Affine, Dense, Levels, Numbers
from xai_torch.models.outputs import Outputs, class_array
from xai_torch.models.table_net import TableNet
from xai_torch.models.trees import TreeEnsemble
from xai_torch.models.watch import Watch
from xai_torch.models.wrapping import Source, box_for, on_device
from xai_torch.verification.answers import Answers, outputs_on

Record = Mapping[str, Any]
_INSIDE = ("trees", "dense", "teacher")


def box_record(box: BlackBox) -> tuple[Record, Tensors]:
    classes = None if box.classes is None else value_record(box.classes)
    outputs = {**vars(box.outputs), "classes": classes}
    del outputs["all_labels"]
    # Most models need neither, and their bundles are then the same as before these fields.
    outputs = {
        name: value
        for name, value in outputs.items()
        if value or name not in ("is_unsettled", "label")
    }
    record = {"name": box.name, **_core_record(box.core), "outputs": outputs}
    record |= {
        "refuses_gaps": box.core.refuses_missing,
        "verified": box.verified,
        "notes": box.notes,
    }
    inside = box.core.module if isinstance(box.core, ModuleCall) else box.core
    return record, dict(inside.state_dict()) if record["kind"] in _INSIDE else {}


def box_from(
    record: Record,
    tensors: Tensors,
    schema: Schema,
    answers: Answers,
    model: Any,
    select: Select | None,
    device: torch.device,
) -> BlackBox:
    if record["kind"] in _INSIDE:
        core = _inner_core(record, tensors, schema).to(device)
    elif model is None:
        raise InputError(
            f"The model, {record['name']}, is not inside this bundle. Pass it as `model=`, or with --model."
        )
    else:
        core, schema = _outer_core(record, schema, undistributed(model), select, device)
    core.refuses_missing = tuple(record["refuses_gaps"])
    classes = value_from(record["outputs"]["classes"])
    outputs = Outputs(
        **{**record["outputs"], "classes": classes and class_array(classes, len(classes))}
    )
    box = BlackBox(
        schema,
        core,
        outputs,
        record["name"],
        device,
        tuple(record["verified"]),
        tuple(record["notes"]),
    )
    require_same_model(box, answers, schema)
    if record["kind"] == "estimator":
        box.source = Source(Watch(core.estimator), answers.rows, Hints())
    elif isinstance(schema, ConceptSchema):
        box.source = Source(Watch(schema.model), answers.rows, Hints(), select)
    if record["kind"] in _INSIDE and model is not None:
        require_same_model(model, answers, schema, select)
    return box


def require_same_model(
    model: Any,
    answers: Answers,
    schema: Schema,
    select: Select | None = None,
    label: Sequence[int] | None = None,
) -> None:
    """`label` is as in `Outputs`, where the answers are those for one label of a multi-label model."""
    try:
        if isinstance(model, BlackBox) and model.schema is schema:
            box, rows = model, answers.rows.to(model.device)
        else:
            table = as_table(schema, answers.rows)
            if isinstance(model, nn.Module) and isinstance(schema.layout, FrameLayout):
                table = _with_listed_levels(schema, answers.rows)
            box = box_for(model, table, select=select)
            rows = encode(box, table)
        outputs = outputs_on(box, rows)
        if label is not None and outputs.shape[1] == label[1]:
            outputs = outputs[:, label[0], None]
        # Whether a model states its decisions depends on whether it was lowered.
        is_alike = box is model or abs(outputs.shape[1] - answers.outputs.shape[1]) != 1
        width = None if is_alike else box.outputs.width
        cause = answers._replace(outputs=answers.outputs[:, :width]).difference(
            outputs[:, :width], box.device
        )
    except (InputError, ModelError) as error:
        cause = f"it fails on the stored rows. {error}".rstrip(".")
    if cause:
        raise InputError(f"This is not the model that the bundle was saved with: {cause}.")


def _with_listed_levels(schema: Schema, rows: Tensor) -> pd.DataFrame:
    """Decoded rows whose dtypes fix each text level's code to the saved one, as a module needs."""
    frame = schema.decode(rows)
    columns = zip(frame.columns, schema.columns, strict=True)
    texts = {
        label: column for label, column in columns if column.levels and column.level_numbers is None
    }
    return frame.astype(
        {label: pd.CategoricalDtype(list(column.all_levels)) for label, column in texts.items()}
    )


def home_of(model: Any) -> torch.device:
    """Where a bundle is loaded unless a device is named."""
    tensors = state_of(model) if isinstance(model, nn.Module) else ()
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _core_record(core: Core) -> Record:
    if isinstance(core, TreeEnsemble):
        return {"kind": "trees", "divisor": float(core.divisor), "link": core.link_name}
    if isinstance(core, Dense):
        steps = [list(share.kinds) if isinstance(share, Numbers) else None for share in core.shares]
        return {
            "kind": "dense",
            "steps": steps,
            "layers": len(core.layers),
            "activation": core.activation,
            "link": core.link,
        }
    if isinstance(core, ModuleCall) and isinstance(core.module, TableNet):
        return {"kind": "teacher"}
    if isinstance(core, ModuleCall | FunctionCall):
        call = {
            "spreads": core.call.spreads,
            "as_ids": core.call.as_ids,
            "selects": core.call.select is not None,
        }
        call["casts"] = core.call.casts
        return {"kind": "module" if isinstance(core, ModuleCall) else "function", **call}
    from xai_torch.models.host import EstimatorCall  # scikit-learn takes a second to import

    assert isinstance(core, EstimatorCall)
    # The estimator itself will say what the columns that it never reads are called.
    unread = {position for position, _ in core.schema.unread}
    columns = core.columns and [
        None if j in unread else name for j, name in enumerate(core.columns)
    ]
    return {
        "kind": "estimator",
        "columns": value_record(columns),
        "labels": value_record(core.labels),
        "method": core.method,
        "options": core.options,
    }


def _inner_core(record: Record, tensors: Tensors, schema: Schema) -> Core:
    def parts(prefix: str, *names: str) -> list[Tensor]:
        return [tensors[f"{prefix}.{name}"] for name in names]

    if record["kind"] == "trees":
        if len(tensors["level_counts"]) != len(schema.features):
            raise ValueError("the trees are of other features")
        return TreeEnsemble.from_buffers(tensors, record["divisor"], record["link"])
    if record["kind"] == "dense":
        shares = [
            Levels(*parts(f"shares.{i}", "features", "counts", "table"))
            if steps is None
            else Numbers(
                tensors[f"shares.{i}.features"],
                tuple(steps),
                *parts(f"shares.{i}", "constants", "weight"),
            )
            for i, steps in enumerate(record["steps"])
        ]
        layers = [Affine(*parts(f"layers.{i}", "weight", "bias")) for i in range(record["layers"])]
        return Dense(shares, tensors["bias"], layers, record["activation"], record["link"])
    with torch.random.fork_rng(devices=[]):
        net = TableNet(tensors["level_counts"].tolist(), record["outputs"]["width"])
    net.load_state_dict(tensors)
    codes = tuple(replace(feature, levels=None) for feature in schema.features)
    return ModuleCall(
        net, Schema(codes, TensorLayout(((len(codes),),), (torch.float64,), None, True)), Call(None)
    )


def _outer_core(
    record: Record, schema: Schema, model: Any, select: Select | None, device: torch.device
) -> tuple[Core, Schema]:
    if isinstance(model, BlackBox):
        core, concepts = model.core, getattr(model.schema, "model", None)
        select = select or getattr(getattr(core, "call", None), "select", None)
        parts = (getattr(core, name, None) for name in ("module", "function", "estimator"))
        model = concepts or next((part for part in parts if part is not None), None)
    if isinstance(model, ConceptBottleneck):
        if model.concepts != [column.name for column in schema.columns]:
            raise InputError(
                "This is not the model that the bundle was saved with: it has other concepts."
            )
        model, schema = (
            model.head,
            ConceptSchema(schema.features, schema.layout, schema.one_hot, model=model),
        )
    kind = (
        "module"
        if isinstance(model, nn.Module)
        else "estimator"
        if hasattr(model, "predict")
        else "function"
    )
    if kind != record["kind"] or not (kind == "estimator" or callable(model)):
        raise InputError(
            f"This is not the model that the bundle was saved with, which is the {record['kind']} {record['name']}."
        )
    if kind == "estimator":
        from xai_torch.models.columns import stored_names  # scikit-learn takes a second to import
        from xai_torch.models.estimators import estimator_of
        from xai_torch.models.host import EstimatorCall

        estimator, columns = estimator_of(model), value_from(record["columns"])
        names = dict(enumerate(stored_names(estimator)))
        columns = columns and [
            names.get(j) if name is None else name for j, name in enumerate(columns)
        ]
        own = EstimatorCall(estimator, schema, columns, record["method"], record["options"])
        if json.dumps(value_record(own.labels)) != json.dumps(record["labels"]):
            raise InputError(
                "This is not the model that the bundle was saved with: it has other classes."
            )
        return own, schema
    if record["selects"] and select is None:
        raise InputError(
            "The model was wrapped with `select`, a function that no bundle can hold. Pass it to `load`."
        )
    call = Call(select, record["spreads"], record["as_ids"], record.get("casts", True))
    core = (
        ModuleCall(on_device(model, device), schema, call)
        if kind == "module"
        else FunctionCall(model, schema, call)
    )
    return core, schema
