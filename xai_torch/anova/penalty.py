"""`interaction_strength`: the secant score of a term as a loss."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from xai_torch.anova.terms import MAX_ORDER, Term, closure, subsets
from xai_torch.data.layouts import (
    Table,
    TensorLayout,
    require_equal_rows,
    require_two_axes,
    tensor_parts,
)
from xai_torch.errors import InputError, ModelError, require_choice, require_count
from xai_torch.models.callables import (
    PinnedStatistics,
    Select,
    eval_mode,
    tensor_calls,
    uncompiled,
    undistributed,
)
from xai_torch.models.concepts import ConceptBottleneck
from xai_torch.models.outputs import KINDS


def interaction_strength(
    model: Any,
    batch: Table,
    terms: Sequence[Sequence[int]],
    *,
    output: str | None = None,
    target: int | None = None,
    select: Select | None = None,
) -> Tensor:
    """`[terms]` the variance of the model's output in all interactions that contain each term. It has gradients.

    Each row's donor is the row before it. A module runs in eval mode, or dropout would count as an interaction.

    Args:
        model: A torch module, or a function of tensors.
        batch: What the model takes: a tensor, or a tuple or dict of them whose columns count through.
        terms: Tuples of column indices, such as `[(0, 1), (2,)]`. A concept bottleneck's columns are its concepts.
        output: `"value"` and the multi-label kinds keep several outputs as they are. Otherwise they are class
            scores, and are centred.
        target: The index of one output; by default their variances are summed.
        select: As for `wrap`.
    """
    require_choice("output", "logit" if output is None else output, KINDS)
    if isinstance(plain := uncompiled(model), ConceptBottleneck):
        model, batch = plain.head, plain._read(batch)
    if (parts := tensor_parts(batch)) is None:
        raise InputError(
            f"`batch` is the tensor, or the tensors, that the model takes, not a {type(batch).__name__}."
        )
    if not callable(model):
        raise InputError(
            f"A {type(model).__name__} has no gradients. Pass a torch module or a function of tensors."
        )
    if isinstance(batch, Tensor) and batch.ndim < 2:
        require_two_axes(batch.shape)
    require_equal_rows(parts)
    require_count("The batch's number of rows", len(parts[0]), 1)
    layout, model = TensorLayout.of(batch, parts), undistributed(model)
    wanted = _checked(terms, layout.width)
    sets = [(), *closure(wanted)]
    with (
        eval_mode(model) if isinstance(model, nn.Module) else nullcontext(),
        PinnedStatistics(model),
    ):
        raw = tensor_calls(model, layout, select)[0](model, _hybrids(batch, parts, sets))
    if raw.ndim not in (1, 2) or len(raw) != len(sets) * len(parts[0]):
        raise ModelError(
            f"The model gave the shape {list(raw.shape)}. It must give [rows] or [rows, outputs]."
        )
    # Differences of half-precision numbers would be rounded again.
    raw = raw.to(torch.promote_types(raw.dtype, torch.float32)).reshape(
        len(sets), len(parts[0]), -1
    )
    if raw.shape[2] > 1 and output in (None, "logit", "probability"):
        raw = raw - raw.mean(2, keepdim=True)
    if target is not None:
        require_count("target, an output's index,", target, 0, raw.shape[2] - 1)
        raw = raw[..., target, None]
    outputs = {features: raw[number] for number, features in enumerate(sets)}
    mixed = (
        torch.stack([(-1) ** len(part) * outputs[part] for part in subsets(term)]).sum(0)
        for term in wanted
    )
    return torch.stack(
        [
            own.square().sum(1).mean() / 2 ** len(term)
            for term, own in zip(wanted, mixed, strict=True)
        ]
    )


def _hybrids(batch: Table, parts: list[Tensor], sets: list[Term]) -> Table:
    """One batch after another, each with a set's columns taken from the donors."""
    joined, start = [], 0
    for part in parts:
        cells = part.reshape(len(part), -1)
        mixed, donors = cells.repeat(len(sets), 1, 1), cells.roll(1, 0)
        for number, features in enumerate(sets):
            for column in (j - start for j in features if 0 <= j - start < cells.shape[1]):
                mixed[number, :, column] = donors[:, column]
        joined.append(mixed.reshape(-1, *part.shape[1:]))
        start += cells.shape[1]
    if isinstance(batch, Mapping):
        return dict(zip(batch, joined, strict=True))
    return joined[0] if isinstance(batch, Tensor) else tuple(joined)


def _checked(terms: Any, width: int) -> list[Term]:
    if (
        not isinstance(terms, Sequence)
        or not terms
        or not all(isinstance(term, tuple | list) for term in terms)
    ):
        raise InputError(
            f"`terms` is a list of tuples of column indices, such as [(0, 1)], not {terms!r}."
        )
    for term in terms:
        if not all(isinstance(j, Integral) and 0 <= int(j) < width for j in term):
            raise InputError(f"The term {term!r} must hold column indices from 0 to {width - 1}.")
        if not 1 <= len(set(term)) == len(term) <= MAX_ORDER:
            raise InputError(f"A term has 1 to {MAX_ORDER} different features, unlike {term!r}.")
    return [tuple(sorted(map(int, term))) for term in terms]
