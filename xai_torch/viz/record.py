"""The report as JSON, for programs."""

import json
from dataclasses import asdict, fields
from typing import Any

from torch import Tensor

from xai_torch import __version__
from xai_torch.abductive.contrast import Contrast, contrast_wording
from xai_torch.core.explanation import Explanation
from xai_torch.data.schema import Schema
from xai_torch.models.text import Words
from xai_torch.shapley.comparison import Comparison
from xai_torch.viz.findings import LOCAL_PARTS, Findings, RowFindings
from xai_torch.viz.rows import plain, row_records


def to_json(findings: Findings) -> str:
    record = {
        "version": __version__,
        "features": [
            {"name": feature.name, "kind": feature.kind} for feature in findings.schema.features
        ],
        "n_rows": findings.n_rows,
        "model": findings.model,
        "rules": findings.rules,
        "rows": [_row(findings, row) for row in findings.rows],
        "screening": _screening(findings),
        "surrogate": _surrogate(findings),
        "reliability": _reliability(findings),
        **{
            part: [_local(row, part) for row in findings.rows]
            if part in findings.local_parts
            else None
            for part in LOCAL_PARTS
        },
        **({} if findings.words is None else {"text": _text(findings.words)}),
        "checks": [asdict(check) for check in findings.checks],
        "assumptions": findings.assumptions,
        "skipped": findings.skipped,
    }
    return json.dumps(plain(record), indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def _text(words: Words) -> dict[str, Any]:
    return {"text": words.text, "spans": words.spans, "unread_words": words.unread}


def _row(findings: Findings, row: RowFindings) -> dict[str, Any]:
    described = {
        name: getattr(row, name) for name in ("decision", "quantity", "prediction", "remark")
    }
    return {
        "row": row.name,
        "values": _values(findings.schema, row.row),
        **described,
        "caution": row.caution or None,
    }


def _values(schema: Schema, row: Tensor) -> list[Any]:
    return [
        feature.decode(code) for feature, code in zip(schema.features, row.tolist(), strict=True)
    ]


def _local(row: RowFindings, part: str) -> dict[str, Any]:
    result: Explanation = getattr(row, part)
    (record,) = row_records(result)
    if isinstance(result, Contrast):
        record |= {
            "changes": contrast_wording(result)[0],
            "values": _values(result.schema, result.witnesses),
        }
    if isinstance(result, Comparison):
        record |= {
            "ordinary": result.ordinary.values,
            "ruled": result.ruled.values,
            "change": result.change,
        }
    return {"row": row.name, **record}


def _screening(findings: Findings) -> dict[str, Any] | None:
    if (screening := findings.screening) is None:
        return None
    settings = {
        name: getattr(screening, name)
        for name in ("quantity", "samples", "threshold", "evaluations", "terms")
    }
    return {**settings, "candidates": screening.to_frame().to_dict("records")}


def _surrogate(findings: Findings) -> dict[str, Any] | None:
    if (nim := findings.surrogate) is None:
        return None
    importance = [{"term": term, "share": share} for term, share in nim.importance().items()]
    return {
        "fidelity": nim.fidelity,
        "shuffled_fidelity": nim.shuffled_fidelity,
        "importance": importance,
    }


def _reliability(findings: Findings) -> dict[str, Any] | None:
    if (result := findings.reliability) is None:
        return None
    figures = {
        field.name: getattr(result, field.name)
        for field in fields(result)
        if field.name != "_points"
    }
    return {**figures, "points": result.to_frame().to_dict("records")}
