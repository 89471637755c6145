"""`wrap`: any model as a `BlackBox`."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from xai_torch.data.conversion import as_table
from xai_torch.data.frames import is_named, labels_of
from xai_torch.data.inference import FeatureNames, Hints
from xai_torch.data.layouts import Table
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, ModelError, require_count
from xai_torch.models import probes
from xai_torch.models.adapters import adapted, answering_method
from xai_torch.models.blame import blaming
from xai_torch.models.box import BlackBox, Select, call_core, encode_data
from xai_torch.models.callable_boxes import callable_box, source_of
from xai_torch.models.callables import uncompiled
from xai_torch.models.concepts import ConceptBottleneck, ConceptCut, concept_box
from xai_torch.models.cuts import LayerSchema
from xai_torch.models.hooks import Layer, named_layer
from xai_torch.models.layers import layer_box
from xai_torch.models.modes import PinnedStatistics, is_training
from xai_torch.models.one_label import cut_to_label
from xai_torch.models.outputs import Outputs, class_array
from xai_torch.models.placement import (
    converted_device,
    copied_to,
    model_device,
    usable_device,
)
from xai_torch.models.probes import labels_show_classes
from xai_torch.models.roles import estimator_type
from xai_torch.models.steps import outputs_along, outputs_of
from xai_torch.models.watch import Watch, device_of

Device = str | torch.device | None
_READS_INDEX = "The model reads the table's index, so that is a feature too."


class FollowingBox(BlackBox):
    """The box that users hold. Explainers take the present fit's plain box, and check it once."""

    def __init__(self, box: BlackBox) -> None:
        nn.Module.__init__(self)
        self._take(box)

    def plain(self) -> BlackBox:
        """The box of the model as it is now."""
        current = current_box(self._plain())
        if current is not self._plain():
            self._take(current)
        return current

    @property
    def schema(self) -> Schema:  # type: ignore[override]
        return self.plain().schema

    @property
    def outputs(self) -> Outputs:  # type: ignore[override]
        return self.plain().outputs

    @property
    def on_host(self) -> bool:
        return self.plain().on_host

    def forward(self, rows: Tensor) -> Tensor:
        return self.plain().forward(rows)

    def predict(self, table: Table) -> NDArray[Any]:
        return self.plain().predict(table)

    def predict_proba(self, table: Table) -> NDArray[np.float64]:
        return self.plain().predict_proba(table)

    def _get_name(self) -> str:
        return BlackBox.__name__

    def _plain(self) -> BlackBox:
        box: BlackBox = vars(self)["_box"]
        return box

    def _take(self, box: BlackBox) -> None:
        # With its core and buffers shared, `to` and `state_dict` act on the plain box.
        names = "_modules", "_buffers", "_non_persistent_buffers_set"
        shared = {name: getattr(box, name) for name in names}
        # Explainers call the plain box, and a hook on this one must see that.
        hooks = [name for name in vars(self) if name.startswith("_forward_")]
        vars(box).update({name: vars(self)[name] for name in hooks})
        vars(self).update(shared, _box=box, name=box.name, source=box.source)
        vars(self).update(verified=box.verified, notes=box.notes)


def wrap(
    model: Any,
    data: Table,
    *,
    layer: Layer | None = None,
    output: str | None = None,
    classes: Sequence[Any] | None = None,
    cutoff: float | None = None,
    feature_names: FeatureNames = None,
    categorical: Sequence[str | int] = (),
    one_hot: Mapping[str, Sequence[str | int]] | None = None,
    select: Select | None = None,
    batch_size: int | None = None,
    device: Device = None,
) -> BlackBox:
    """Make a `BlackBox` of a torch module, an estimator or Pipeline, a booster or a function.

    Args:
        model: Is never changed or moved, and is followed when it is trained or refitted.
            A function is called with the same kind of table as `data`. TorchScript, an
            `ExportedProgram`, an ONNX Runtime session, statsmodels' results and any object with
            a `predict` are taken too.
        data: Rows like those that the model was trained on. They give the features' names and
            levels.
        layer: A submodule or its name, or `(layer, i)` for its call `i`. Its units or channels are
            then the features, which `feature_names` may name, and the rest of the model is
            explained. Explainers still take the model's own inputs.
        output: `"value"`, `"logit"` or `"probability"`; `"multilabel"` or `"multilabel_logit"`
            where each output is the probability or the logit of its own label. Known for
            estimators, and read from a module or function where it shows. Otherwise a call that
            needs it asks for it.
        classes: A classifier's labels, in the order of its outputs. By default those of a Hugging
            Face `config.id2label`, for which their numbers may stand too.
        cutoff: The probability from which a model of two classes decides for the second, in place
            of its own rule. Exact algorithms still apply.
        feature_names: Names for the columns of a tensor or an array. For several tensors, a tuple
            or dict with a list for each.
        categorical: Number columns to treat as categories.
        one_hot: Groups of 0/1 columns that are one feature each, as in
            `{"colour": ["red", "green"]}`.
        select: Picks the tensor out of a record that has several and no `logits`.
        batch_size: The most inputs in one call of the model. By default it suits the device.
        device: Where the model runs, as a copy if it is elsewhere; by default, where it is.
            Explanations run there too, or for `mps`, which has no float64, on the host.

    Returns:
        A module from encoded rows to raw outputs, which any explainer takes as its model.

    Example:
        >>> net = torch.nn.Linear(2, 1)
        >>> box = xt.wrap(net, torch.rand(9, 2), feature_names=["dose", "age"], batch_size=4)
        >>> box.schema.names
        ['dose', 'age']
    """
    if batch_size is not None:
        require_count("batch_size", batch_size, 1)
    hints = Hints(categorical, one_hot, feature_names=feature_names, batch_size=batch_size)
    box = with_cutoff(box_for(model, data, output, classes, hints, select, device, layer), cutoff)
    return box if box.source is None else FollowingBox(box)


def with_cutoff(box: BlackBox, cutoff: float | None) -> BlackBox:
    """The same model, deciding by the user's cutoff if there is one."""
    if cutoff is None:
        return box
    outputs = box.outputs.with_cutoff(cutoff)
    if box.outputs.is_indicator:
        raise InputError(
            f"`cutoff` needs probabilities, and {box.name} gives labels alone. Leave it out, or "
            "use a model with `predict_proba`."
        )
    return box.with_outputs(outputs)


def plain_box(model: Any, data: Table | None) -> BlackBox:
    """The box that methods call, from a wrapped model or from any model with its data."""
    if isinstance(model, BlackBox):
        return model.plain() if isinstance(model, FollowingBox) else model
    if data is None:
        raise InputError("Pass `data`, or a model that `xt.wrap` has wrapped.")
    return box_for(model, data)


def current_box(box: BlackBox) -> BlackBox:
    """The box itself, or a new one if the model behind its conversion or copy has changed."""
    source = box.source
    if source is None or not source.watch.has_changed():
        return box
    model, outputs = source.watch.model, box.outputs
    if source.original is not None:
        original = _with_batch_size(source.original, source.hints.batch_size)
        return copied_to(original, model_device(box)).with_outputs(outputs)
    sample = as_table(box.schema, source.sample)
    layer = None
    if isinstance(box.schema, LayerSchema):
        sample, layer = box.schema.cut.examples(box.schema, source.sample), box.schema.cut.layer
    try:
        if isinstance(model, nn.Module):
            # Training changes a module's weights, not what its outputs mean.
            where = model_device(box), layer
            fresh = box_for(model, sample, "value", None, source.hints, source.select, *where)
            return fresh.with_outputs(outputs)
        known = source.output, source.classes, source.hints, None, box.device
        fresh = box_for(model, sample, *known)
        if box.schema.unread and not set(fresh.schema.names) <= set(box.schema.names):
            raise InputError("It now reads a column that was not kept.")
        fresh.schema = replace(fresh.schema, ignored=box.schema.ignored)
        return with_cutoff(fresh, outputs.cutoff if outputs.is_cutoff_given else None)
    except (InputError, ModelError) as error:
        raise type(error)(
            f"{box.name} has changed, and no longer fits the data that it was wrapped with. "
            f"{error} Wrap it again, or build a new explainer."
        ) from error


def box_for_target(
    box: BlackBox, target: Any, rows: Table | None = None, labels: Any = None
) -> BlackBox:
    """The box for a method that needs one decision or one probability a row.

    A multi-label model becomes the two-class model of the label `target`, by default its first.
    One with outputs for each step becomes the model of the step that `target` names.

    Args:
        labels: The true labels of `rows`. They may show that several outputs are the scores of
            classes.
    """
    box = box.for_step(target)
    outputs = box.outputs
    if outputs.is_multilabel:
        return cut_to_label(box.with_outputs(outputs.of_label(target)))
    if outputs.is_unsettled and labels is not None and labels_show_classes(box, rows, labels):
        return box.with_outputs(outputs.settled())
    return box


def box_for(
    model: Any,
    data: Table,
    output: str | None = None,
    classes: Sequence[Any] | None = None,
    hints: Hints | None = None,
    select: Select | None = None,
    device: Device = None,
    layer: Layer | None = None,
) -> BlackBox:
    build = partial(
        _box_for, model, data, output, classes, select=select, device=device, layer=layer
    )
    hints = hints or Hints()
    try:
        return build(hints)
    except (InputError, ModelError):
        # Rebuilt rows lack the index. A model that reads it fails on them, or answers otherwise.
        if isinstance(data, pd.DataFrame) and not isinstance(model, nn.Module):
            with suppress(InputError, ModelError), warnings.catch_warnings(action="ignore"):
                box = build(replace(hints, reads_index=True))
                box.notes += (_READS_INDEX,)
                return box
        raise


def _box_for(
    model: Any,
    data: Table,
    output: str | None,
    classes: Sequence[Any] | None,
    hints: Hints,
    select: Select | None,
    device: Device,
    layer: Layer | None,
) -> BlackBox:
    target = None if device is None else usable_device(device)
    if not (select is None or callable(select)):
        raise InputError(
            f"`select` is a function of the model's output, such as `lambda out: out[{select!r}]`."
        )
    model = adapted(model, data, select is not None)
    if layer is not None or isinstance(uncompiled(model), ConceptBottleneck):
        return _cut_box(uncompiled(model), data, output, classes, hints, select, target, layer)
    if isinstance(model, BlackBox):
        if len(hints.categorical) or hints.one_hot or select or hints.feature_names is not None:
            raise InputError(
                "This model is wrapped already. Pass `categorical`, `one_hot`, "
                "`feature_names` and `select` to that `wrap`."
            )
        box = model.plain() if isinstance(model, FollowingBox) else current_box(model)
        if target is not None and target not in (box.device, model_device(box)):
            box = copied_to(box, target)
        if hints.batch_size is not None:
            box = _with_batch_size(box, hints.batch_size)
        return cut_to_label(_relabelled(box, data, output, classes))
    if answering_method(model):
        if select:
            raise InputError(
                "`select` is for modules and functions. An estimator's outputs are known."
            )
        if not hasattr(type(model), "_as_box"):
            return _estimator_box(model, data, output, classes, hints, target)
        # A rule list or a rule set lies above this layer, and makes its own box.
        box = model._as_box(data, hints)
        box = box.to(converted_device(target, box.name)) if target else box
        return _relabelled(_noting_ignored(box, data), data, output, classes)
    # A function runs its modules as they are. In train mode a probe would move their statistics.
    inside = [] if isinstance(model, nn.Module) else Watch(model).modules
    training = [one for one in inside if any(map(is_training, one.modules()))]
    with PinnedStatistics(nn.ModuleList(training)):
        box = callable_box(model, data, output, classes, hints, select, target)
    return _noting_ignored(box, data)


def _estimator_box(
    model: Any,
    data: Table,
    output: str | None,
    classes: Sequence[Any] | None,
    hints: Hints,
    device: torch.device | None,
) -> BlackBox:
    from xai_torch.models.estimators import Estimator  # scikit-learn takes a second to import

    watch = Watch(model)
    estimator = Estimator(model, data, hints)
    schema = estimator.schema()
    rows = schema.encode(estimator.data)
    device = device and converted_device(device, type(model).__name__)
    tried = probes.spread_rows(rows).cpu()
    with blaming(data, tried, probes.spread_positions(rows)):
        box = estimator.box(schema, tried).to(device or rows.device)
    box.core.batch_size = hints.batch_size
    on_host = rows.cpu()
    telling = probes.telling_positions(schema, on_host)
    estimator.require_same_data(schema, on_host, telling)
    box.source = source_of(watch, rows[telling], estimator.hints)
    if output not in (None, box.output) and box.classes is None and not estimator_type(model):
        # Only the user knows what a bare booster's own loss makes of its sums.
        box = box.with_outputs(replace(box.outputs, guessed=True))
    return _relabelled(_noting_ignored(box, data), estimator.data, output, classes)


def _noting_ignored(box: BlackBox, data: Table) -> BlackBox:
    if is_named(data) and not (isinstance(data, pd.Series) or box.schema.is_bag):
        read = {column.name for column in box.schema.columns}
        ignored = tuple(str(label) for label in labels_of(data) if str(label) not in read)
        box.schema = replace(box.schema, ignored=ignored) if ignored else box.schema
    return box


def _with_batch_size(box: BlackBox, batch_size: int | None) -> BlackBox:
    """The same model in another box, so that the user's first one keeps its limit."""
    core = copy.copy(box.core)
    core.batch_size = batch_size
    box = box.with_outputs(box.outputs)
    box.core = core
    if isinstance(box.schema, LayerSchema) and batch_size is not None:
        box.schema = box.schema.with_batch_size(batch_size)
    if box.source is not None:
        box.source = replace(box.source, hints=replace(box.source.hints, batch_size=batch_size))
    return box


def _cut_box(
    model: Any,
    data: Table,
    output: str | None,
    classes: Sequence[Any] | None,
    hints: Hints,
    select: Select | None,
    device: torch.device | None,
    layer: Layer | None,
) -> BlackBox:
    """The model from a layer on. A concept bottleneck's is its encoder, unless another is named."""
    if isinstance(model, BlackBox) or not isinstance(model, nn.Module):
        raise InputError(f"`layer` needs the torch module itself, not a {type(model).__name__}.")
    watch = Watch(model)
    name, call = ("encoder", None) if layer is None else named_layer(model, layer)
    if isinstance(model, ConceptBottleneck) and name == "encoder":
        home = device or device_of(model)
        box, rows = concept_box(
            ConceptCut(model, hints.batch_size),
            data,
            lambda table: box_for(model.head, table, output, classes, hints, select, home),
        )
    else:
        unnamed = replace(hints, feature_names=None)
        whole = callable_box(model, data, output, classes, unnamed, select, device)
        inputs = encode_data(whole, data)
        examples = inputs[probes.telling_positions(whole.schema, inputs)]
        box, rows = layer_box(whole, examples, name, call, hints.feature_names)
    sample = rows[probes.telling_positions(box.schema, rows)]
    box.source = source_of(watch, sample, hints, select)
    return box


@torch.no_grad()
def _relabelled(
    box: BlackBox, data: Table, output: str | None, classes: Sequence[Any] | None
) -> BlackBox:
    """The same model, with what `output` and `classes` add to what the box knows."""
    outputs = box.outputs
    if output is not None and outputs.guessed:
        raw = call_core(box.core, probes.spread_rows(encode_data(box, data))).double()
        known = None if outputs.classes is None or output == "value" else outputs.classes.tolist()
        if outputs.steps and outputs.step is None:
            outputs = outputs_along(raw, output, known, outputs.epsilon)
        else:
            fresh = outputs_of(raw, outputs.steps, output, known, outputs.epsilon)
            outputs = fresh.for_step(outputs.step)
        if box.outputs.takes_positions:
            outputs = outputs.with_own_names(known)
    elif output not in (None, outputs.kind):
        known = "margins, which need no `output`" if outputs.is_margin else f"output={box.output!r}"
        raise InputError(f"output={output!r} does not fit: {box.name} is known to give {known}.")
    if classes is not None:
        if outputs.classes is None:
            outputs.require_settled()
            raise InputError(f"`classes` needs a classifier, and {box.name} gives values.")
        named = class_array(classes, len(outputs.classes))
        outputs = replace(outputs.settled(), classes=named, takes_positions=False)
    if outputs is box.outputs:
        return box
    box = box.with_outputs(outputs)
    if box.source is not None:
        classes = box.source.classes if classes is None else copy.copy(classes)
        box.source = replace(box.source, classes=classes, output=output or box.source.output)
    return box
