"""`interaction_strength`: the secant score of a term as a loss."""

import math
import pickle
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from xai_torch.core.differences import corners, membership, mixed_difference
from xai_torch.core.game import Game
from xai_torch.core.players import Players, PlayersLike, shared_players
from xai_torch.data.features import Feature
from xai_torch.data.inference import FeatureNames, Hints
from xai_torch.data.layouts import (
    Table,
    TensorLayout,
    join_tensors,
    private_copy,
    require_equal_rows,
    require_two_axes,
    tensor_parts,
)
from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema, infer_schema
from xai_torch.data.terms import MAX_ORDER, Term, closure, positions_of
from xai_torch.devices import float64_device, to_device
from xai_torch.errors import InputError, require_choice, require_count, require_list
from xai_torch.models.box import BlackBox, Core, Select, call_core
from xai_torch.models.callables import tensor_calls, uncompiled, undistributed
from xai_torch.models.concepts import ConceptBottleneck, ConceptCut
from xai_torch.models.modes import eval_mode
from xai_torch.models.outputs import KINDS, Outputs


def interaction_strength(
    model: Any,
    batch: Table,
    terms: Sequence[Sequence[int | str]],
    *,
    players: PlayersLike = None,
    feature_names: FeatureNames = None,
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
        terms: Tuples of the players' names or positions, such as `[("age", "debt"), (2,)]`. A
            concept bottleneck's columns are its concepts.
        players: Groups of columns or an `xt.Players`. By default each column or element is one.
        feature_names: As for `wrap`.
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
        model, batch = plain.head, ConceptCut(plain).read(batch)
        if batch.ndim > 2:
            players = Players.axis(1, plain.concepts) if players is None else players
        elif feature_names is None:
            feature_names = plain.concepts
    core = _BatchCall(undistributed(model), batch, select)
    rows = core.rows()
    box = _UnprobedBox(core)
    partition = box.schema.partition
    require_list("terms", terms, "tuples of players")
    if players is not None or _has_names(terms):
        partition = shared_players(players, _named_schema(core.layout, pickle.dumps(feature_names)))
    absent, corners_by_term = _sets_of(_checked(terms, partition), len(partition))
    with Game(box, partition).job(traces=torch.is_grad_enabled()) as game:
        # The background is masked with the rows, since a mask that is mostly False is faster.
        raw = game.traced(game.masked(rows.roll(1, 0), to_device(absent, rows), rows[:, None]))
    # Differences of half-precision numbers would be rounded again.
    raw = raw.to(core.parts[0].device, torch.promote_types(raw.dtype, torch.float32))
    if raw.shape[2] > 1 and output in (None, "logit", "probability"):
        raw = raw - raw.mean(2, keepdim=True)
    if target is not None:
        require_count("target, an output's index,", target, 0, raw.shape[2] - 1)
        raw = raw[..., target, None]
    outputs = raw.split(1, 1)
    strengths = []
    for numbers in corners_by_term:
        difference = mixed_difference([outputs[number] for number in numbers])
        # A product's backward pass is quicker than a square's.
        strengths.append((difference * difference).sum() / (raw.shape[0] * len(numbers)))
    return torch.stack(strengths)


@lru_cache(4)
def _sets_of(terms: tuple[Term, ...], width: int) -> tuple[NDArray[np.bool_], list[list[int]]]:
    """`[1, sets, width]` all subsets of the terms, and the numbers of each term's corners."""
    sets = [(), *closure(terms)]
    number_of = {players: number for number, players in enumerate(sets)}
    numbers = [[number_of[players] for players in corners(term)] for term in terms]
    return membership(sets, width)[None], numbers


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
        self.model, self.parts = model, parts
        self.layout = TensorLayout.of(batch, parts)
        self._call = tensor_calls(model, self.layout, select)[0]

    @property
    def live_model(self) -> Any:
        return self.model

    def rows(self) -> Tensor:
        """`[n, d]` the batch, encoded."""
        cells = [part.reshape(len(part), -1) for part in self.parts]
        if _is_plain(self.layout):
            return cells[0]
        numbers = torch.arange(len(cells[0]), device=cells[0].device)[:, None]
        codes = [part if part.is_floating_point() else numbers.expand_as(part) for part in cells]
        return join_tensors(codes, traced=True)

    def forward(self, rows: Tensor) -> Tensor:
        with eval_mode(self.model) if isinstance(self.model, nn.Module) else nullcontext():
            return self._call(self.model, self._decoded(rows)).to(rows.device)

    def _decoded(self, rows: Tensor) -> Table:
        layout = self.layout
        if _is_plain(layout):
            return rows.contiguous().view(-1, *layout.shapes[0])
        decoded = []
        columns = rows.split([math.prod(shape) for shape in layout.shapes], 1)
        for part, cells in zip(self.parts, columns, strict=True):
            dtype = part.dtype if part.is_floating_point() else torch.int64
            codes = private_copy(cells, dtype).to(part.device).view(len(rows), *part.shape[1:])
            decoded.append(codes if part.is_floating_point() else part.gather(0, codes))
        return layout.holding(decoded)


class _UnprobedBox(BlackBox):
    """A training step has no time for the probes of `wrap`, so the outputs come as they are."""

    def __init__(self, core: _BatchCall) -> None:
        device = float64_device(core.parts[0].device)
        super().__init__(_schema_of(core.layout), core, Outputs("value", 1), "The model", device)

    def forward(self, rows: Tensor) -> Tensor:
        return call_core(self.core, rows)


@lru_cache(4)
def _schema_of(layout: TensorLayout) -> Schema:
    features = tuple(Feature(name) for name, _ in layout.columns())
    if _is_plain(layout):
        # With a second axis it is masked as an image is, in its own dtype.
        layout = replace(layout, shapes=((1, layout.width),))
    return Schema(features, layout)


def _is_plain(layout: TensorLayout) -> bool:
    """One tensor of floats needs no encoding."""
    return layout.single and layout.dtypes[0].is_floating_point


def _has_names(terms: Any) -> bool:
    members = (j for term in terms if isinstance(term, tuple | list) for j in term)
    return isinstance(terms, Sequence) and any(isinstance(j, str) for j in members)


@lru_cache(4)
def _named_schema(layout: TensorLayout, pickled_names: bytes) -> Schema:
    """With an explainer's names, which follow from the shapes. Lists would be no key of a cache."""
    parts = [torch.zeros(1, *shape, device="cpu") for shape in layout.shapes]
    hints = Hints(feature_names=pickle.loads(pickled_names))
    return infer_schema(layout.holding(parts), hints)


def _checked(terms: Any, players: Partition) -> tuple[Term, ...]:
    is_list = isinstance(terms, Sequence) and len(terms) > 0
    if not is_list or not all(isinstance(term, tuple | list) for term in terms):
        raise InputError(
            "`terms` is a list of tuples of names or column indices, such as [(0, 1)], not "
            f"{terms!r}."
        )
    width = len(players)
    terms = [
        [positions_of(j, players.names)[0][0] if isinstance(j, str) else j for j in term]
        for term in terms
    ]
    for term in terms:
        if not all(isinstance(j, Integral) and 0 <= int(j) < width for j in term):
            raise InputError(f"The term {term!r} must hold column indices from 0 to {width - 1}.")
        if not 1 <= len(set(term)) == len(term) <= MAX_ORDER:
            raise InputError(f"A term has 1 to {MAX_ORDER} different features, unlike {term!r}.")
    return tuple(tuple(sorted(map(int, term))) for term in terms)
