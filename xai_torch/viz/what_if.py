"""A surrogate's tables, or a converted model, as the plain values that a page computes with."""

import json
import math
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from xai_torch.abductive.contrast import Contrast
from xai_torch.abductive.result import near
from xai_torch.core.game import Game
from xai_torch.data.feature_box import differs
from xai_torch.data.infinities import is_infinite
from xai_torch.errors import printable
from xai_torch.models.box import BlackBox
from xai_torch.models.dense import Dense, Numbers
from xai_torch.models.outputs import Outputs
from xai_torch.models.targets import Target
from xai_torch.models.trees import TreeEnsemble
from xai_torch.viz.aggregates import Domain, WhatIf
from xai_torch.viz.findings import WithheldContrast, is_withheld
from xai_torch.viz.places import around, nearest, resampled, ticks

if TYPE_CHECKING:
    from xai_torch.nim.surrogate import Surrogate
    from xai_torch.nim.tables import Tables

# Those that templates/what_if.js has.
_LINKS = ("identity", "exp", "sigmoid", "softplus", "log_softmax")
_MOST_NUMBERS, _MOST_CELLS = 1_500_000, 600_000
# Up to so many cells, a knot that may not be shown gives way to two places, and not to one.
_MOST_REFINED_CELLS = 300_000
_STEPS = 50_000
# With its knots moved, not even a perfect surrogate is exact.
_BEST_FIDELITY = 0.9995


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
    game: Game,
    surrogate: "Surrogate | None",
    embeds_model: bool,
    domains: list[Domain],
    rows: Tensor,
    raw: Tensor,
    targets: Tensor,
    contrast: Contrast | None,
) -> WhatIf | None:
    """For explained `rows` with these `raw` outputs and `targets`; None if nothing can answer."""
    box = game.box
    reading = _reading(box.outputs, game.target)
    engine = None
    if embeds_model and isinstance(box.core, TreeEnsemble):
        engine = _trees(box.core)
    elif embeds_model and isinstance(box.core, Dense):
        engine = _dense(box.core)
    elif surrogate is not None and box.schema.is_table and not box.schema.is_hidden:
        engine = _tables(surrogate, box.outputs, domains, rows.cpu().numpy())
        if box.classes is not None and len(box.classes) > 2:
            # One class's score does not say which class wins.
            reading["decides"] = surrogate._target.index is None
    if engine is None:
        return None
    source = "model" if embeds_model else "surrogate"
    recourses = _recourses(game, contrast, len(rows))
    return WhatIf(source, engine, reading, raw.tolist(), targets.tolist(), recourses)


def _recourses(game: Game, contrast: Contrast | None, count: int) -> list[dict[str, Any] | None]:
    """The changed rows on which the model's own answer is known."""
    known: list[dict[str, Any] | None] = [None] * count
    if contrast is None:
        return known
    found = contrast.found.nonzero()[:, 0].tolist()
    if isinstance(contrast, WithheldContrast):
        found = [i for i in found if not is_withheld(contrast[i])]
    if not found:
        return known
    witnesses = contrast.witnesses[found]
    are_changed = differs(witnesses, contrast.rows[found]).tolist()
    outputs = game.using().predictions(witnesses)[0].tolist()
    for i, codes, is_changed, raw in zip(
        found, witnesses.tolist(), are_changed, outputs, strict=True
    ):
        line = {"changes": list(compress(enumerate(codes), is_changed)), "raw": raw}
        new = contrast.counterfactual_class[i]
        if contrast.is_regression:
            line["shown"] = f"{near(float(new), float(new - contrast.predicted_class[i])):,f}"
        else:
            line["decision"] = printable(game.box.outputs.class_slot.format(new))
        known[i] = line
    return known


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


def _tables(
    surrogate: "Surrogate", outputs: Outputs, domains: list[Domain], rows: NDArray[np.float64]
) -> dict[str, Any] | None:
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
    reaches = [_reach(domain, column) for domain, column in zip(domains, rows.T, strict=True)]
    axes, moves = _axes(tables, domains, rows, reaches)
    values, terms, start = [], [], 0
    for members, shape, at in tables._layout.values():
        table = tables.cells[at : at + math.prod(shape)].cpu().numpy().reshape(*shape, -1)
        for k, axis in enumerate(members):
            table = resampled(table, k, *moves[axis]) if axis in moves else table
        values.append(table.ravel())
        terms.append({"axes": members, "start": start})
        start += math.prod(table.shape[:-1])
    cells = np.concatenate([np.zeros(0), *values])
    # Whole numbers take the least room.
    unit = float(np.abs(cells).max(initial=0)) / _STEPS or 1.0
    return {
        "axes": axes,
        "reaches": reaches,
        "terms": terms,
        "cells": (cells / unit).round().astype(np.int64),
        "unit": unit,
        "to_raw": to_raw,
        "errors": _errors(surrogate, tables),
    }


def _reach(domain: Domain, explained: NDArray[np.float64]) -> list[float]:
    """The first and the last place within the data's range. Beyond those a table is only flat."""
    if domain.ends is None:
        return []
    places = np.r_[domain.places, explained]
    inside = places[(domain.ends[0] <= places) & (places <= domain.ends[1])]
    return [float(inside.min()), float(inside.max())] if len(inside) else [*domain.places[:1]] * 2


def _axes(
    tables: "Tables", domains: list[Domain], rows: NDArray[np.float64], reaches: list[list[float]]
) -> tuple[list[dict[str, Any]], dict[int, tuple[NDArray[np.float64], NDArray[np.float64]]]]:
    """The axes as a page holds them; and for a number's, its knots and where to read its tables."""
    padded, counts, features = (
        tables.knots.cpu().numpy(),
        tables.counts.tolist(),
        tables.features.tolist(),
    )
    knots = [line[:count] for line, count in zip(padded, counts, strict=True)]
    are_categories, places, shown = tables.is_category.tolist(), {}, list(knots)
    for axis, j in enumerate(features):
        if not are_categories[axis] and counts[axis]:
            # The explained rows are in the page anyway, and an infinity is nobody's secret.
            public = np.r_[rows[~np.isnan(rows[:, j]), j], knots[axis][is_infinite(knots[axis])]]
            places[axis] = np.union1d(domains[j].places, public)
            shown[axis] = np.union1d(around(knots[axis], places[axis]), reaches[j])

    def fits(lines: list[NDArray[np.float64]]) -> bool:
        size = sum(math.prod(len(lines[k]) + 1 for k in one[0]) for one in tables._layout.values())
        return size * tables.cells.shape[1] <= _MOST_REFINED_CELLS

    finer = list(shown)
    for axis in places:
        span = domains[features[axis]].span
        if span is not None and not np.isin(knots[axis], places[axis]).all():
            finer[axis] = np.union1d(shown[axis], ticks(*span))
    shown = finer if fits(finer) else shown
    moves = {axis: (knots[axis], shown[axis]) for axis in places}
    if not fits(shown):
        for axis in places:
            shown[axis], kept = np.unique(nearest(knots[axis], places[axis]), return_index=True)
            moves[axis] = knots[axis], knots[axis][kept]
    axes = zip(features, shown, are_categories, strict=True)
    return [{"feature": j, "knots": at, "is_category": kind} for j, at, kind in axes], moves


def _errors(surrogate: "Surrogate", tables: "Tables") -> list[float]:
    """For each output, twice the usual miss, from the worse R² of real and of shuffled rows."""
    scores = [one for one in (surrogate.fidelity, surrogate.shuffled_fidelity) if one is not None]
    fidelity = float(np.clip(np.nan_to_num(min(scores, default=0)), 0.01, _BEST_FIDELITY))
    return (2 * (tables.variances.sum(0) * (1 - fidelity) / fidelity).sqrt()).tolist()
