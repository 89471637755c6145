"""The types of `/explain` in OpenAPI. The route reads its own body, so FastAPI cannot tell them."""

from typing import Any

from pydantic import TypeAdapter

from xai_torch.apps.service.requests import Problem, Requests
from xai_torch.core.explanation import Explanation
from xai_torch.viz.rows import row_records

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", dict: "object"}
_REFUSALS = {
    408: "The body did not arrive in time.",
    413: "Too many rows or bytes.",
    422: "The body, a row or a value cannot be used.",
    503: "Too many requests are waiting.",
}


def explain_route(requests: Requests, sample: Explanation) -> dict[str, Any]:
    types = {name: _type_of(value) for name, value in row_records(sample)[0].items()}
    result = _object(types | {"caution": {"type": ["string", "null"]}})
    answer = _object(
        {"bundle_version": {"type": "string"}, "results": {"type": "array", "items": result}}
    )
    refusal = _object({"detail": TypeAdapter(list[Problem]).json_schema()})
    detail = refusal["properties"]["detail"]
    detail["items"] = detail.pop("$defs")["Problem"]
    responses = {
        status: {"description": text, **_json(refusal)} for status, text in _REFUSALS.items()
    }
    body = {"requestBody": {"required": True, **_json(requests.json_schema)}}
    return {"openapi_extra": body, "responses": {200: _json(answer), **responses}}


def require_bearer(document: dict[str, Any]) -> None:
    document.setdefault("components", {})["securitySchemes"] = {
        "bearer": {"type": "http", "scheme": "bearer"}
    }
    document["security"] = [{"bearer": []}]
    document["paths"]["/health"]["get"]["security"] = []


def _type_of(value: Any) -> dict[str, Any]:
    """A number that is not finite is null."""
    if isinstance(value, list):
        return {"type": "array", "items": _type_of(value[0]) if value else {}}
    return (
        {}
        if value is None
        else {
            "type": [_TYPES[type(value)], "null"] if type(value) is float else _TYPES[type(value)]
        }
    )


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
