"""Why a row's result may not be trusted."""

import numpy as np
from torch import Tensor

from xai_torch.data.schema import Schema

_SHOWN_CHARACTERS = 60
_EMPTY_ROW = "Every value of this row is missing, so its result says nothing about it."


def cautions_of(schema: Schema, rows: Tensor) -> list[str]:
    """For each of the encoded `[n, d]` rows, why its result may not be trusted. Empty for an ordinary row."""
    cells = rows.detach().cpu().numpy()
    sentences: list[list[str]] = [[] for _ in cells]
    is_blank = np.isnan(cells)
    for j, feature in enumerate(schema.features):
        if feature.levels is None:
            continue
        for i in np.flatnonzero(feature.is_unknown(cells[:, j])):
            level = feature.decode(cells[i, j])
            is_blank[i, j] = isinstance(level, str) and not level.strip()
            shown = repr(level[:_SHOWN_CHARACTERS] if isinstance(level, str) else level)
            sentences[i].append(
                f"Column {feature.name!r} has the value {shown}, which is unknown to the model."
            )
    return [
        _EMPTY_ROW if is_empty else " ".join(row)
        for row, is_empty in zip(sentences, is_blank.all(1), strict=True)
    ]
