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
from xai_torch.progress import progress_bar


def one_by_one(method: Callable[..., Any], explainer: Any, *arguments: Any, **options: Any) -> Any:
    """Join a method's results on each input, from the explainer for that input's own players."""
    bound = inspect.signature(method).bind(explainer, *arguments, **options).arguments
    given = dict(list(bound.items())[1:])
    name, first = next(iter(given.items()), ("", None))
    rows = first._as_batch().rows if isinstance(first, Explanation) else ()
    if name == "rows":
        rows = encode(explainer._box, first, given.get("differentiable", False))
    if isinstance(first, Explanation):
        explainer._box.schema.require_no_bag(f"`{method.__name__}`")
    if not len(rows):
        return method(explainer, **given)
    if explainer._box.schema.is_bag:
        return _by_entries(method, explainer, given, rows)
    players, box = explainer._game.players, explainer._box.with_outputs(explainer._box.outputs)
    box.output_cache = explainer._game._cache
    parts = []
    for i, row in enumerate(rows):
        cut = {name: _of_row(name, value, rows, i) for name, value in given.items()}
        parts.append(method(explainer._rebuilt(box, players=players.of(row)), **cut))
    if isinstance(parts[0], Explanation):
        return concatenated([part._as_batch()._with_players(players) for part in parts])
    if isinstance(parts[0], pd.DataFrame):
        return pd.concat(parts, ignore_index=True)
    return torch.cat(parts)


def _by_entries(method: Callable[..., Any], explainer: Any, given: Any, rows: Any) -> Any:
    box = explainer._box
    bags.require_usual(box.schema, explainer, method.__name__, explainer._options | given)
    codes = rows[:, 0].tolist()
    schemas: list[Any] = [None] * len(codes)
    parts: list[Any] = [None] * len(codes)
    with progress_bar("Explaining rows", len(rows), explainer._progress) as bar:
        for i in bags.by_length(box.schema, codes):
            one = bags.one_row(box, codes[i], i)
            cut = {name: _of_row(name, value, rows, i) for name, value in given.items()}
            parts[i] = method(explainer._on_entries(one), **cut | {"rows": Encoded(one.row)})
            schemas[i] = one.box.schema
            bar.update(1)
    return bags.joined(box.schema, schemas, parts)


def _of_row(name: str, value: Any, rows: Any, i: int) -> Any:
    if isinstance(value, Explanation):
        return value[i]._as_batch()
    if name == "rows":
        return Encoded(rows[i : i + 1])
    if name == "target" and value is not None:
        return row_targets(value, len(rows))[i]
    return value[i] if name == "mask" and np.ndim(value) == 2 else value
