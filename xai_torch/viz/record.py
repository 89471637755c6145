"""Results and the report as plain values and JSON, for programs."""

import json
import math
from dataclasses import asdict, fields
from typing import Any

import numpy as np
from scipy.ndimage import find_objects
from torch import Tensor

from xai_torch.abductive.contrast import Contrast, contrast_wording
from xai_torch.abductive.result import Reasons, wording
from xai_torch.core.explanation import Explanation
from xai_torch.data.features import Feature
from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.models.words import Words
from xai_torch.shapley.interactions import Interactions
from xai_torch.shapley.result import Comparison
from xai_torch.version import VERSION
from xai_torch.viz.aggregates import Cohorts
from xai_torch.viz.findings import (
    LOCAL_PARTS,
    Findings,
    RowFindings,
    leading_pairs,
    withheld_players,
)
from xai_torch.viz.highlights import ResponseFindings

_LISTED_PAIRS = 50
_WITHHELD = "(withheld)"
_INFINITIES = {math.inf: "Infinity", -math.inf: "-Infinity"}
# These stand once for all rows, or are codes that mean nothing without the schema.
_LEFT_OUT = {"schema", "players", "rows", "notes"}
_LEFT_OUT |= {"low", "high", "missing", "levels", "unbounded", "witnesses"}


def shown_fields(result: Explanation) -> dict[str, Any]:
    names = [field.name for field in fields(result) if field.name not in _LEFT_OUT]
    names = [name for name in names if name != "step" or result.step is not None]
    return {name: getattr(result, name) for name in names if not name.startswith("_")}


def has_regions(schema: Schema, players: Partition) -> bool:
    """Whether the elements of an image or a sequence are joined, and so too many to list."""
    return len(schema.shape) > 1 and not players.is_identity


def row_records(result: Explanation) -> list[dict[str, Any]]:
    """Each row as plain values, keyed like the result's fields. Lists follow the players."""
    batch = result._as_batch()
    each = batch._per_row()
    columns = {
        name: plain(value) if name in each else [plain(value)] * len(batch)
        for name, value in shown_fields(batch).items()
        if not isinstance(value, Explanation)
    }
    if "quantity" in columns:
        pairs = zip(columns["quantity"], columns["target"], strict=True)
        columns["quantity"] = [quantity.format(target) for quantity, target in pairs]
    if isinstance(batch, Reasons):
        columns["conditions"] = [wording(row)[0] for row in batch]
        are_regions = has_regions(batch.schema, batch.players)
        columns["ranges"] = (
            [{} for _ in batch] if are_regions else list(map(_ranges, batch.ranges()))
        )
    columns["caution"] = [text or None for text in batch.caution]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _ranges(ranges: dict[str, dict[str, Any]]) -> Any:
    """An open end is null, so a range that holds only an infinity spells it out."""
    for one in ranges.values():
        if one.get("low") == math.inf or one.get("high") == -math.inf:
            one["low"] = one["high"] = _INFINITIES[one["low"]]
    return plain(ranges)


def plain(value: Any) -> Any:
    """JSON has no infinity or NaN, so those become null."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray | np.generic):
        is_plain = value.dtype.kind in "biuU" or (
            value.dtype.kind == "f" and np.isfinite(value).all()
        )
        return value.tolist() if is_plain else plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)


def to_json(findings: Findings) -> str:
    local = dict.fromkeys(LOCAL_PARTS) | {
        part: [_local(row, part) for row in findings.rows] for part in findings.local_parts
    }
    record = {
        "version": VERSION,
        **_inputs(findings.schema, findings.players),
        "n_rows": findings.n_rows,
        "model": findings.model,
        "rules": findings.rules,
        "ties": _ties(findings),
        "rows": [_row(findings, row) for row in findings.rows],
        "screening": _screening(findings),
        "surrogate": _surrogate(findings),
        "reliability": _reliability(findings),
        **local,
        **({} if findings.words is None else {"text": _text(findings, findings.words)}),
        "quality": findings.quality and asdict(findings.quality),
        "effects": _effects(findings),
        "cohorts": list(map(_cohorts, findings.cohorts)),
        "provenance": asdict(findings.provenance),
        "checks": [{"passed": one.passed, "finding": one.finding} for one in findings.checks],
        "assumptions": findings.assumptions,
        "skipped": findings.skipped,
    }
    return json.dumps(plain(record), indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def _inputs(schema: Schema, players: Partition) -> dict[str, Any]:
    """The features, and each player's name and the positions of its own, if they differ."""
    record: dict[str, Any] = {"shape": list(schema.shape)} if len(schema.shape) > 1 else {}
    if schema.is_hidden and len(schema.shape) > 1:
        named = [{"name": name} for name in players.names]
        return {"shape": list(schema.input_shape), "features": [], "players": named}
    if has_regions(schema, players):
        is_shared = not players.varies
        return record | {"features": [], "players": _regions(schema, players) if is_shared else []}
    record["features"] = [{"name": one.name, "kind": one.kind} for one in schema.features]
    if players != schema.partition:
        members = zip(players.names, players.features, strict=True)
        record["players"] = [{"name": name, "features": features} for name, features in members]
    return record


def _regions(schema: Schema, players: Partition) -> list[dict[str, Any]]:
    """Each one's number of elements, and its first and last index along each axis."""
    boxes = find_objects(players.ids.reshape(schema.shape) + 1)
    return [
        {"name": name, "size": size, "bounds": [[side.start, side.stop - 1] for side in box]}
        for name, size, box in zip(players.names, np.bincount(players.ids), boxes, strict=True)
    ]


def _effects(findings: Findings) -> dict[str, Any] | None:
    effects = findings.effects
    if effects is None:
        return None
    return {"quantity": effects.quantity, "rows": effects.rows, "mean_absolute": effects.sizes}


def _cohorts(cohorts: Cohorts) -> dict[str, Any]:
    return vars(cohorts) | {"groups": cohorts.groups.to_dict("records")}


def _key(row: RowFindings) -> Any:
    return row.name if row.number is None else row.number


def _ties(findings: Findings) -> dict[str, Any]:
    found = findings.ties
    return {
        "found": found.records(findings.schema),
        "broken": {part: shares[-1] for part, shares in found.broken.items()},
        "players": found.players,
    }


def _text(findings: Findings, words: Words) -> dict[str, Any]:
    record = {"text": words.text, "spans": words.spans, "unread_words": words.unread}
    record |= {"unit": words.unit, "pair_start": words.pair_start}
    if isinstance(findings, ResponseFindings):
        each = findings.by_token
        record["response"] = findings.response
        record["by_token"] = {"tokens": each.tokens, "values": each.values, "stderr": each.stderr}
    return record


def _row(findings: Findings, row: RowFindings) -> dict[str, Any]:
    described = {
        name: getattr(row, name) for name in ("decision", "quantity", "prediction", "remark")
    }
    schema, players = findings.schema, findings.players
    if players.varies:
        described["players"] = _regions(schema, players.of(row.row))
    return {
        "row": _key(row),
        **({} if row.number is None else {"id": row.name}),
        "values": None if has_regions(schema, players) else _values(schema, row.row),
        **described,
        "caution": row.caution or None,
    }


def _values(schema: Schema, row: Tensor) -> list[Any]:
    """An infinity is spelt out, as null stands for a missing value."""
    values = map(Feature.decode, schema.features, row.tolist())
    return [_INFINITIES.get(one, one) if isinstance(one, float) else one for one in values]


def _new_values(row: Contrast) -> list[Any]:
    flags = row.players.expand(withheld_players(row)).tolist()
    values = zip(_values(row.schema, row.witnesses), flags, strict=False)
    return [_WITHHELD if is_withheld else value for value, is_withheld in values]


def _local(row: RowFindings, part: str) -> dict[str, Any]:
    result: Explanation = getattr(row, part)
    if isinstance(result, Interactions):
        # The whole matrix would be most of the file.
        pairs = [pair._asdict() for pair in leading_pairs(result, _LISTED_PAIRS)]
        return {"row": _key(row), "exact": result.exact, "pairs": pairs}
    (record,) = row_records(result)
    if isinstance(result, Contrast):
        are_regions = has_regions(result.schema, result.players)
        record["changes"] = contrast_wording(result)[0]
        record["values"] = None if are_regions else _new_values(result)
    if isinstance(result, Comparison):
        record |= {
            "ordinary": result.ordinary.values,
            "ruled": result.ruled.values,
            "change": result.change,
        }
    return {"row": _key(row), **record}


def _screening(findings: Findings) -> dict[str, Any] | None:
    screening = findings.screening
    if screening is None:
        return None
    settings = {
        name: getattr(screening, name)
        for name in ("quantity", "samples", "threshold", "evaluations", "terms")
    }
    return {**settings, "candidates": screening.to_frame().to_dict("records")}


def _surrogate(findings: Findings) -> dict[str, Any] | None:
    nim = findings.surrogate
    if nim is None:
        return None
    importance = [{"term": term, "share": share} for term, share in nim.importance().items()]
    return {
        "fidelity": nim.fidelity,
        "shuffled_fidelity": nim.shuffled_fidelity,
        "importance": importance,
    }


def _reliability(findings: Findings) -> dict[str, Any] | None:
    result = findings.reliability
    if result is None:
        return None
    figures = {
        field.name: getattr(result, field.name)
        for field in fields(result)
        if field.name != "_points"
    }
    if result.by_range is not None:
        figures["by_range"] = result.by_range.to_dict("records")
    return {**figures, "points": result.to_frame().to_dict("records")}
