"""A condition on one feature, in words."""

import numpy as np
from torch import Tensor

from xai_torch.tables.features import Feature
from xai_torch.tables.schema import Schema


def value_text(feature: Feature, code: float) -> str:
    value = feature.decode(code)
    if value is None:
        return "missing"
    if not isinstance(value, float):
        return str(value).removeprefix("0 days ") if feature.clock else str(value)
    # Seven digits hide the noise of float32 and of arithmetic, but no digit before the point.
    return f"{value:.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.7g}"


def describe(feature: Feature, code: float) -> str:
    """`age = 31`, or `income is missing`."""
    text = value_text(feature, code)
    # Unquoted, these would read as a comparison, as two conditions or as nothing.
    if not text or text[0] in "<>=" or ", " in text:
        text = f'"{text}"'
    return f"{feature.name} {'is' if np.isnan(code) else '='} {text}"


def describe_row(schema: Schema, row: Tensor) -> list[str]:
    return [describe(feature, code) for feature, code in zip(schema.features, row.tolist(), strict=True)]
