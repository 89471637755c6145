"""Explains inputs one by one, where each has players of its own, as with superpixels."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch

from xai_torch.core.explanation import Explanation, concatenated
from xai_torch.data.layouts import Encoded
from xai_torch.models import bags
from xai_torch.models.box import encode
from xai_torch.models.targets import row_targets


def one_by_one(method: Callable[..., Any], explainer: Any, *arguments: Any, **options: Any) -> Any:
    """Join a method's results on each input, from the explainer for that input's own players."""
    bound = inspect.signature(method).bind(explainer, *arguments, **options).arguments
    given = dict(list(bound.items())[1:])
    if explainer._by_entries and not bags.takes_entries(explainer, method.__name__, given):
        return method(explainer, **given)
    name, first = next(iter(given.items()), ("", None))
    rows: Any = first._as_batch().rows if isinstance(first, Explanation) else ()
    if name == "rows":
        rows = encode(explainer._box, first, given.get("differentiable", False))
    if isinstance(first, Explanation):
        explainer._box.schema.require_no_bag(f"`{method.__name__}`")
    if not len(rows):
        return method(explainer, **given)
    cuts = [{key: _of_row(key, given[key], rows, i) for key in given} for i in range(len(rows))]
    if explainer._box.schema.is_bag or explainer._by_entries:
        return bags.by_entries(method, explainer, rows, cuts)
    players, box = explainer._game.players, explainer._box.with_outputs(explainer._box.outputs)
    box.output_cache = explainer._game._cache
    parts = []
    for row, cut in zip(rows, cuts, strict=True):
        parts.append(method(explainer._rebuilt(box, players=players.of(row)), **cut))
    if isinstance(parts[0], Explanation):
        return concatenated([part._as_batch()._with_players(players) for part in parts])
    if isinstance(parts[0], pd.DataFrame):
        return pd.concat(parts, ignore_index=True)
    return torch.cat(parts)


def _of_row(name: str, value: Any, rows: Any, i: int) -> Any:
    if isinstance(value, Explanation):
        return value[i]._as_batch()
    if name == "rows":
        return Encoded(rows[i : i + 1])
    if name == "target" and value is not None:
        return row_targets(value, len(rows))[i]
    return value[i] if name == "mask" and np.ndim(value) == 2 else value
