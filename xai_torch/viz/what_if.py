"""A surrogate's tables, or a converted model, as the plain values that a page computes with."""

import json
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from xai_torch.errors import printable
from xai_torch.models.box import BlackBox
from xai_torch.models.dense import Dense, Numbers
from xai_torch.models.outputs import Outputs
from xai_torch.models.targets import Target
from xai_torch.models.trees import TreeEnsemble
from xai_torch.viz.aggregates import WhatIf

if TYPE_CHECKING:
    from xai_torch.nim.surrogate import Surrogate

# Those that templates/what_if.js has.
_LINKS = ("identity", "exp", "sigmoid", "softplus", "log_softmax")
_MOST_NUMBERS, _MOST_CELLS = 1_500_000, 600_000
# A knot is some row's value, so it is moved by up to this share of the way to the next.
_BLUR = 0.05
_STEPS = 50_000


def why_not_embedded(box: BlackBox) -> str | None:
    """Why a page cannot hold this model, if it cannot."""
    core = box.core
    if not (isinstance(core, TreeEnsemble | Dense) and box.schema.is_table):
        return "A page can only run trees, a linear model or scikit-learn's MLP, on a table."
    if isinstance(core, TreeEnsemble):
        link, width = core.link_name, len(core.base)
    else:
        link, width = core.link, len([core, *core.layers][-1].get_buffer("bias"))
    if link not in _LINKS or width != box.outputs.width:
        return "A page cannot repeat this model's last step."
    size = sum(buffer.numel() for buffer in core.buffers())
    if size > _MOST_NUMBERS:
        return f"It consists of {size:,} numbers, and a page takes {_MOST_NUMBERS:,}."
    return None


def what_if_of(
    box: BlackBox,
    target: Target,
    surrogate: "Surrogate | None",
    embeds_model: bool,
    raw: Tensor,
    targets: Tensor,
) -> WhatIf | None:
    """For explained rows with these `raw` outputs and `targets`; None if nothing can answer."""
    reading = _reading(box.outputs, target)
    engine = None
    if embeds_model and isinstance(box.core, TreeEnsemble):
        engine = _trees(box.core)
    elif embeds_model and isinstance(box.core, Dense):
        engine = _dense(box.core)
    elif surrogate is not None and box.schema.is_table and not box.schema.is_hidden:
        engine = _tables(surrogate, box.outputs)
        if box.classes is not None and len(box.classes) > 2:
            # One class's score does not say which class wins.
            reading["decides"] = surrogate._target.index is None
    if engine is None:
        return None
    source = "model" if embeds_model else "surrogate"
    return WhatIf(source, engine, reading, raw.tolist(), targets.tolist())


def _reading(outputs: Outputs, target: Target) -> dict[str, Any]:
    """How raw outputs become the number that is shown, and a decision."""
    reading: dict[str, Any] = {"kind": outputs.kind, "scale": target.scale}
    reading["decides"] = outputs.classes is not None
    if outputs.classes is None:
        return reading
    reading["classes"] = [printable(outputs.class_slot.format(one)) for one in outputs.classes]
    if outputs.cutoff is not None:
        reading["direction"], reading["border"] = outputs.cutoff_boundary()
    elif outputs.width == 1:
        reading["direction"] = [1.0]
        reading["border"] = outputs.border if outputs.kind == "logit" else 0.5
    return reading


def _arrays(module: nn.Module) -> dict[str, Any]:
    return {name: buffer.tolist() for name, buffer in module.named_buffers(recurse=False)}


def _dense(core: Dense) -> dict[str, Any]:
    shares = list(map(_arrays, core.shares))
    for arrays, share in zip(shares, core.shares, strict=True):
        if isinstance(share, Numbers):
            # As text, since JSON has no infinity.
            constants = [list(map(json.dumps, line)) for line in arrays["constants"]]
            arrays |= {"kinds": list(share.kinds), "constants": constants}
    layers = list(map(_arrays, core.layers))
    parts = {"shares": shares, "layers": layers, "activation": core.activation, "link": core.link}
    return _arrays(core) | parts


def _trees(core: TreeEnsemble) -> dict[str, Any]:
    arrays = _arrays(core)
    for name in ("missing_right", "level_right"):
        arrays[name] = list(map(int, arrays[name]))
    arrays["threshold"] = [None if one == math.inf else one for one in arrays["threshold"]]
    return arrays | {"divisor": core.divisor, "link": core.link_name}


def _tables(surrogate: "Surrogate", outputs: Outputs) -> dict[str, Any] | None:
    tables, fitted = surrogate.tables, surrogate._target
    if tables is None or not surrogate.subnets.is_zero or tables.cells.numel() > _MOST_CELLS:
        return None
    # What a change in each of the surrogate's outputs does to the model's raw outputs.
    to_raw = np.eye(outputs.width)
    if fitted.index is not None and outputs.width == 1:
        to_raw = -to_raw if outputs.classes is not None and fitted.index == 0 else to_raw
    elif fitted.index is not None:
        to_raw = to_raw[[fitted.index]]
        if outputs.classes is not None and outputs.width == 2 and outputs.is_probability:
            to_raw = 2 * to_raw - 1
    axes = []
    knots, is_category = tables.knots.cpu().numpy(), tables.is_category.tolist()
    for axis, (feature, count) in enumerate(zip(tables.features, tables.counts, strict=True)):
        places = knots[axis, : int(count)]
        places = places if is_category[axis] else blurred(places)
        axes.append({"feature": int(feature), "knots": places, "is_category": is_category[axis]})
    cells = tables.cells.cpu().numpy()
    # Whole numbers take the least room.
    unit = float(np.abs(cells).max(initial=0)) / _STEPS or 1.0
    return {
        "axes": axes,
        "terms": [{"axes": members, "start": at} for members, _, at in tables._layout.values()],
        "cells": (cells / unit).round().astype(np.int64).ravel(),
        "unit": unit,
        "to_raw": to_raw,
    }


def blurred(knots: NDArray[np.float64]) -> NDArray[np.float64]:
    """Rising numbers, each with as few digits as keep it in its place among the others."""
    if len(knots) < 2:
        return knots
    gaps = np.diff(knots)
    room = 2 * _BLUR * np.minimum(np.r_[gaps, np.inf], np.r_[np.inf, gaps])
    digits = -np.floor(np.log10(room)).astype(int)
    return np.array(list(map(round, knots.tolist(), digits.tolist())))
