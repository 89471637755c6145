"""`interaction_strength`: the secant score of a term as a loss."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from xai_torch.core.differences import corners, membership, mixed_difference
from xai_torch.core.game import Game
from xai_torch.data.features import Feature
from xai_torch.data.layouts import (
    Table,
    TensorLayout,
    float64_device,
    join_tensors,
    require_equal_rows,
    require_two_axes,
    tensor_parts,
)
from xai_torch.data.schema import Schema
from xai_torch.data.terms import MAX_ORDER, Term, closure
from xai_torch.distributions.draws import to_device
from xai_torch.errors import InputError, require_choice, require_count
from xai_torch.models.box import BlackBox, Core, Select, call_core
from xai_torch.models.callables import eval_mode, tensor_calls, uncompiled, undistributed
from xai_torch.models.concepts import ConceptBottleneck
from xai_torch.models.outputs import KINDS, Outputs


def interaction_strength(
    model: Any,
    batch: Table,
    terms: Sequence[Sequence[int]],
    *,
    output: str | None = None,
    target: int | None = None,
    select: Select | None = None,
) -> Tensor:
    """Measure the variance of a model's output in all interactions that contain each term.

    This is the secant score of `MetaANOVA` as a loss. Each row's background sample is the row
    before it. A module runs in eval mode, or dropout would count as an interaction.

    Args:
        model: A torch module, or a function of tensors.
        batch: What the model takes: a tensor, or a tuple or dict of tensors, whose columns count
            through.
        terms: Tuples of column indices, such as `[(0, 1), (2,)]`. A concept bottleneck's columns
            are its concepts.
        output: `"value"` and the multi-label kinds keep several outputs as they are. Otherwise
            they are class scores, and are centred.
        target: The index of one output; by default their variances are summed.
        select: As for `wrap`.

    Returns:
        `[terms]` in the output's squared units, with gradients.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
        >>> xt.interaction_strength(net, torch.randn(64, 3), [(0, 1)]).sum().backward()
    """
    require_choice("output", "logit" if output is None else output, KINDS)
    plain = uncompiled(model)
    if isinstance(plain, ConceptBottleneck):
        model, batch = plain.head, plain._read(batch)
    core = _BatchCall(undistributed(model), batch, select)
    wanted = _checked(terms, core.layout.width)
    sets = [(), *closure(wanted)]
    rows = core.rows()
    core.batch_size = len(sets) * len(rows)
    with Game(_UnprobedBox(core)).job(traces=torch.is_grad_enabled()) as game:
        masks = to_device(~membership(sets, rows.shape[1]), rows)
        raw = game.evaluate(game.masked(rows, masks[None], rows.roll(1, 0)[:, None]))
    # Differences of half-precision numbers would be rounded again.
    raw = raw.to(core.device, torch.promote_types(raw.dtype, torch.float32))
    if raw.shape[2] > 1 and output in (None, "logit", "probability"):
        raw = raw - raw.mean(2, keepdim=True)
    if target is not None:
        require_count("target, an output's index,", target, 0, raw.shape[2] - 1)
        raw = raw[..., target, None]
    position = {absent: number for number, absent in enumerate(sets)}
    strengths = []
    for term in wanted:
        difference = mixed_difference(raw[:, [position[absent] for absent in corners(term)]], 1)
        strengths.append(difference.square().sum() / (len(rows) * 2 ** len(term)))
    return torch.stack(strengths)


class _BatchCall(Core):
    """The model on mixtures of one batch's rows, in the batch's own dtypes and on its device.

    An integer is encoded as the number of its row, since float64 would round a large id.
    """

    def __init__(self, model: Any, batch: Table, select: Select | None) -> None:
        super().__init__()
        parts = tensor_parts(batch)
        if parts is None:
            raise InputError(
                "`batch` is the tensor, or the tensors, that the model takes, not a "
                f"{type(batch).__name__}."
            )
        if not callable(model):
            raise InputError(
                f"A {type(model).__name__} has no gradients. Pass a torch module or a function of "
                "tensors."
            )
        if isinstance(batch, Tensor) and batch.ndim < 2:
            require_two_axes(batch.shape)
        require_equal_rows(parts)
        require_count("The batch's number of rows", len(parts[0]), 1)
        self.model, self._parts, self.device = model, parts, parts[0].device
        self.layout = TensorLayout.of(batch, parts)
        self._call = tensor_calls(model, self.layout, select)[0]

    def rows(self) -> Tensor:
        """`[n, d]` the batch, encoded."""
        numbers = torch.arange(len(self._parts[0]), device=self.device)[:, None]
        cells = [part.reshape(len(part), -1) for part in self._parts]
        codes = [part if part.is_floating_point() else numbers.expand_as(part) for part in cells]
        return join_tensors(codes, traced=True)

    def forward(self, rows: Tensor) -> Tensor:
        dtypes = [part.dtype if part.is_floating_point() else torch.int64 for part in self._parts]
        inputs = replace(self.layout, dtypes=tuple(dtypes)).build(rows, None, self.device)
        decoded = [
            codes if part.is_floating_point() else part.gather(0, codes)
            for part, codes in zip(self._parts, tensor_parts(inputs) or (), strict=True)
        ]
        if self.layout.keys is not None:
            inputs = dict(zip(self.layout.keys, decoded, strict=True))
        else:
            inputs = decoded[0] if self.layout.single else tuple(decoded)
        with eval_mode(self.model) if isinstance(self.model, nn.Module) else nullcontext():
            return self._call(self.model, inputs).to(rows.device)


class _UnprobedBox(BlackBox):
    """A training step has no time for the probes of `wrap`, so the outputs come as they are."""

    def __init__(self, core: _BatchCall) -> None:
        device = float64_device(core.device)
        super().__init__(_schema_of(core.layout), core, Outputs("value", 1), "The model", device)

    def forward(self, rows: Tensor) -> Tensor:
        return call_core(self.core, rows)


@lru_cache(4)
def _schema_of(layout: TensorLayout) -> Schema:
    return Schema(tuple(Feature(name) for name, _ in layout.columns()), layout)


def _checked(terms: Any, width: int) -> list[Term]:
    is_list = isinstance(terms, Sequence) and len(terms) > 0
    if not is_list or not all(isinstance(term, tuple | list) for term in terms):
        raise InputError(
            f"`terms` is a list of tuples of column indices, such as [(0, 1)], not {terms!r}."
        )
    for term in terms:
        if not all(isinstance(j, Integral) and 0 <= int(j) < width for j in term):
            raise InputError(f"The term {term!r} must hold column indices from 0 to {width - 1}.")
        if not 1 <= len(set(term)) == len(term) <= MAX_ORDER:
            raise InputError(f"A term has 1 to {MAX_ORDER} different features, unlike {term!r}.")
    return [tuple(sorted(map(int, term))) for term in terms]
