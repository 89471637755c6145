"""What a model is tried on before anything is built on its answers."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from xai_torch.data.containers import container_of
from xai_torch.data.conversion import take_rows, take_rows_as_they_are
from xai_torch.data.frames import FrameLayout
from xai_torch.data.inference import MAX_FEATURES
from xai_torch.data.infinities import is_infinite
from xai_torch.data.layouts import Table, label_array, tensor_parts
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, ModelError
from xai_torch.models.blame import OUR_FAULT, what_differs
from xai_torch.models.box import (
    BlackBox,
    CallingCore,
    Core,
    Failure,
    call_core,
    encode,
    require_finite,
)
from xai_torch.models.callables import in_batches

_PROBE_ROWS, _FEWEST_PROBE_ROWS, _PROBE_CELLS = 256, 8, 2**20
_COMPARED_ROWS, _SMALL_BATCHES = 512, 8
# Of the outputs' range. Eight bits in each layer stay below it.
_ROUNDED_SHARE = 0.05
_LABELLED_ROWS = 2000
_STANDARD_ERRORS = 2.5
# The log loss of a label's own logit is at most this share of the base rate's.
_USEFUL_LOSS = 0.9


def spread_rows(rows: Tensor, count: int | None = None) -> Tensor:
    """At most `count` rows, evenly spread over the table. By default as many as a probe takes."""
    if count is None:
        fitting = _PROBE_CELLS // max(1, math.prod(rows.shape[1:]))
        count = min(_PROBE_ROWS, max(_FEWEST_PROBE_ROWS, fitting))
    count = min(count, len(rows))
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]


def spread_positions(rows: Tensor) -> list[int]:
    """Those of the rows that a probe takes."""
    count = len(spread_rows(rows))
    return [i * len(rows) // count for i in range(count)]


def telling_positions(schema: Schema, rows: Tensor) -> list[int]:
    """Rows that show all that a schema rests on: each level, a missing value, a fraction."""
    positions = set(spread_positions(rows))
    if len(positions) == len(rows) or len(schema.features) > MAX_FEATURES:
        return sorted(positions)
    for feature, cells in zip(schema.features, rows.cpu().numpy().T, strict=True):
        if feature.levels is not None:
            positions.update(np.flatnonzero(~pd.Index(cells).duplicated()).tolist())
        else:
            kinds = np.isnan(cells), np.floor(cells) < cells, is_infinite(cells)
            positions.update(int(is_odd.argmax()) for is_odd in kinds)
    return sorted(positions)


@torch.no_grad()
def probe(core: Core, schema: Schema, rows: Tensor) -> tuple[Tensor, str]:
    """The model's outputs on `rows`, once they prove finite and repeatable, and that claim.

    It also measures the core's `noise`.
    """
    with torch.random.fork_rng(devices=[]):
        first = call_core(core, rows)
        try:
            require_finite(first, rows, schema)
        except ModelError as error:
            failure = Failure(*error.args)
            failure.core = core
            raise failure from None
        # Fewer rows in another order also expose a model whose rows affect each other.
        half = min(len(rows), max(2, len(rows) // 2))
        again = call_core(core, rows[:half].flip(0)).flip(0)
        require_finite(again, rows[:half], schema)
        distance = _noise(core, rows, first, again)
        is_rounding = not distance or _is_rounding(core, rows, first, distance)
        if not is_rounding:
            raise ModelError(
                f"The model answered the same rows differently, by up to {distance:.3g}. "
                + _why_different(core, rows, first)
            )
    core.noise, core.is_probed = distance, True
    claim = f"The model's answers on {len(rows):,} rows of the data are finite, and repeat"
    if distance > _tolerance(first, first):
        return first, f"{claim} up to {distance:.2g}, by which its rounding depends on the batch."
    return first, f"{claim} when asked again."


def _why_different(core: Core, rows: Tensor, first: Tensor) -> str:
    """Whether the answers change by chance, with a row's place, or with the other rows."""
    if disagreement(first, call_core(core, rows)):
        return (
            "It does so in the very same call, so the likely cause is dropout in train mode, or a "
            "random draw. Call `.eval()`, pass the module itself, or fix the seed."
        )
    with suppress(ModelError):
        copies = call_core(core, rows[:1].repeat(len(rows), 1))
        if disagreement(copies, copies[:1].expand_as(copies), first):
            return (
                "Its answer depends on a row's place, so it seems to read the table's index or "
                "the rows before. Make what it needs a column. A recurrent layer needs "
                "`batch_first=True`."
            )
    return (
        "Its answer depends on the other rows in the call, as with BatchNorm in train mode or a "
        "statistic of the table. Call `.eval()`, pass the module itself, or make what it needs a "
        "column. A recurrent or attention layer needs `batch_first=True`."
    )


def _noise(core: Core, rows: Tensor, first: Tensor, again: Tensor) -> float:
    """How far outputs move in a smaller batch or alone, or 0 if float32 explains that."""
    least = 16 * torch.finfo(torch.float32).eps * _size(first)
    distance = _distance(first[: len(again)], again)
    # A kernel for one row often differs from that for many, and two show a batch's statistics.
    for start in range(min(len(rows), _SMALL_BATCHES)):
        some = slice(start, start + 1 + start % 2)
        # A model that takes no single row is refused when it gets one.
        with suppress(ModelError):
            distance = max(distance, _distance(first[some], call_core(core, rows[some])))
        if distance <= least:
            return 0.0
    return distance


def _is_rounding(core: Core, rows: Tensor, first: Tensor, distance: float) -> bool:
    """TF32 and int8 move an output a little with its batch. Dropout moves it in the same batch."""
    if distance <= _tolerance(first, first):
        return True
    is_small = distance <= _ROUNDED_SHARE * float((first.amax(0) - first.amin(0)).max())
    return is_small and core.may_round_by_batch and not disagreement(first, call_core(core, rows))


def disagreement(
    first: Tensor, second: Tensor, scale: Tensor | None = None, noise: float = 0.0
) -> float:
    """The largest difference of two sets of outputs, or 0 if it is rounding at `scale`."""
    distance, scale = _distance(first, second), first if scale is None else scale
    allowed = max(_tolerance(first, scale), _tolerance(second, scale), 2 * noise)
    return distance if distance > allowed else 0.0


def _distance(first: Tensor, second: Tensor) -> float:
    if first.shape != second.shape or (first.isnan() != second.isnan()).any():
        return math.inf
    return float((first.double() - second.double()).abs().nan_to_num(0.0).max())


def _size(outputs: Tensor) -> float:
    return float(outputs.double().abs().nan_to_num(0.0, 0.0).max())


def _tolerance(outputs: Tensor, scale: Tensor) -> float:
    return max(1e-4, 8 * epsilon(outputs)) * _size(scale)


def epsilon(raw: Tensor) -> float:
    return torch.finfo(raw.dtype if raw.is_floating_point() else torch.float64).eps


@torch.no_grad()
def require_same_data(
    core: CallingCore,
    direct: Callable[[Table], Tensor],
    schema: Schema,
    data: Table,
    rows: Tensor,
    positions: list[int],
) -> None:
    """Refuse a model that answers otherwise on decoded rows than on the table itself.

    Args:
        direct: Calls the model on a table as it is.
        rows: All of `data`, encoded, on the model's device.
        positions: Its `telling_positions`.
    """
    if isinstance(data, list) and not container_of(data) and tensor_parts(data) is None:
        return
    positions = _spelt_as_known(schema, data, positions[:: -(-len(positions) // _COMPARED_ROWS)])
    if not positions:
        return
    with torch.random.fork_rng(devices=[]):
        try:
            with warnings.catch_warnings(action="ignore"):
                table = take_rows_as_they_are(data, positions)
                theirs = in_batches(direct, core.batch_size, table).reshape(len(positions), -1)
        except Exception:
            # The model takes this table only as it is adapted here, such as cast to its dtype.
            return
        ours = call_core(core, rows[positions])
    distance = disagreement(theirs.to(ours.device), ours, noise=core.noise)
    if distance:
        cause = what_differs(take_rows_as_they_are(data, positions), core.table(rows[positions]))
        raise InputError(
            f"The model answers otherwise, by up to {distance:.3g}, on rows that are rebuilt from "
            f"their values than on `data` itself, so no explanation would hold. {OUR_FAULT} "
            f"{cause}"
        )


def _spelt_as_known(schema: Schema, data: Table, positions: list[int]) -> list[int]:
    """Another spelling of a level is meant to reach the model as that level."""
    if not isinstance(schema.layout, FrameLayout):
        return positions
    is_kept = np.ones(len(positions), bool)
    frame = schema.layout.frame_of(take_rows(data, positions))
    for column, (_, cells) in zip(schema.columns, frame.items(), strict=True):
        if column.levels is not None:
            levels = set(column.all_levels)
            is_kept &= [not isinstance(cell, str) or cell in levels for cell in cells.tolist()]
    return [position for position, kept in zip(positions, is_kept, strict=True) if kept]


def labels_show_classes(box: BlackBox, rows: Table, labels: Any) -> bool:
    """Whether true labels show that several outputs are the logits of exclusive classes."""
    given, classes = box.outputs.as_classes(label_array(labels)), box.outputs.classes
    if classes is None or given.shape[1:] not in ((), (1,)):
        return False
    codes, values = pd.factorize(given.ravel(), sort=True)
    # A file may number the classes otherwise, such as from 1.
    is_numbered = given.dtype.kind in "fiub"
    if is_numbered and len(values) != len(classes) and not np.isin(given, classes).all():
        return False
    if len(classes) > 2:
        return len(values) > 2
    # Labels of two values may as well be one label of a multi-label model.
    return len(values) != 2 or not _follows_one_output(box, rows, torch.from_numpy(codes))


@torch.no_grad()
def _follows_one_output(box: BlackBox, rows: Table, codes: Tensor) -> bool:
    """Whether one of two outputs is a good logit of the labels, and better than the softmax."""
    try:
        encoded = encode(box, rows)
        if len(encoded) != len(codes):
            return False
        raw = box(spread_rows(encoded, _LABELLED_ROWS)).cpu()
    except (InputError, ModelError):
        # The caller reports such rows, or leaves them out by its rules.
        return False
    codes = spread_rows(codes, _LABELLED_ROWS)
    is_usable = raw.isfinite().all(1) & (codes >= 0)
    raw, codes = raw[is_usable], codes[is_usable]
    if codes.bincount(minlength=2).min() < 2:
        return False
    is_second = codes == 1
    truth = is_second.double()
    base = binary_cross_entropy_with_logits(truth.mean().logit().expand_as(truth), truth)
    # Swapped classes are another fault, with its own message.
    margin = raw[:, 1] - raw[:, 0]
    orders = _wins(margin, is_second), _wins(-margin, is_second)
    softmax = max(orders, key=lambda wins: float(wins.mean()))
    for logits in raw.T:
        gains = _wins(logits, is_second) - softmax
        # DeLong's standard error of a difference of two areas under the ROC curve.
        error = (gains.mean(0).var() / gains.shape[1] + gains.mean(1).var() / gains.shape[0]).sqrt()
        is_useful = binary_cross_entropy_with_logits(logits, truth) < _USEFUL_LOSS * base
        if is_useful and gains.mean() > _STANDARD_ERRORS * error:
            return True
    return False


def _wins(scores: Tensor, is_second: Tensor) -> Tensor:
    """For each pair of different labels: 1 if the scores order it rightly, and 0.5 for a tie."""
    return ((scores[is_second, None] - scores[~is_second]).sign() + 1) / 2
