"""Venn-Abers calibration as lookup tables, built without a loop over the points.

A calibrator is fitted on several *versions* of the calibration rows' outputs, each
`[copies, rows, outputs]`. It answers for all at once, as `[n, versions, 3]`: low, point and high.
A version that is None is the same as the first.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from xai_torch.blocks import CACHED_CELLS, block_size, blocks_of, joined_each
from xai_torch.devices import is_host
from xai_torch.models.box import BlackBox
from xai_torch.models.outputs import Outputs
from xai_torch.models.targets import pick

_SATURATED = 0.999
_FEW_SCORES = 100
_FLOAT32 = torch.finfo(torch.float32)


def rounding(outputs: Outputs) -> float:
    """How far outputs may differ between batches, as a share of the numbers in the model.

    That must not carry a score across a tie.
    """
    return 8 * min(outputs.epsilon, _FLOAT32.eps)


def rounding_limits(box: BlackBox, before: Tensor, spread: Tensor) -> Tensor:
    """How far each of the outputs `before` may move by rounding alone.

    Args:
        spread: Of all outputs, since one near 0 is rounded as coarsely as the terms that cancel.
    """
    if box.output == "probability":
        size = before.abs() * (1 + (1 - before).abs() * _logit_size(before))
    else:
        size = before.abs() / 4 + spread
    return (rounding(box.outputs) * size).clamp(min=2 * box.core.noise)


def without_rounding(raw: Tensor, before: Tensor, limits: Tensor) -> Tensor:
    """`raw`, with what differs from `before` within the `rounding_limits` put back."""
    return torch.where((raw - before).abs_() <= limits, before, raw)


def _logit_size(probabilities: Tensor) -> Tensor:
    """`[..., 1]` a bound on the logits. `p (1 - p)` times their rounding is that of `p`."""
    return 8 - 2 * probabilities.amin(-1, keepdim=True).clamp(min=_FLOAT32.tiny).log()


class Steps(NamedTuple):
    """`p0` and `p1` as step functions. A score has passed a low edge that it equals, not a high."""

    low_edges: Tensor
    low_values: Tensor
    high_edges: Tensor
    high_values: Tensor


class StepTables(nn.Module):
    """Several binary calibrators side by side."""

    low_edges: Tensor
    low_values: Tensor
    high_edges: Tensor
    high_values: Tensor

    def __init__(self, columns: Iterable[Steps]) -> None:
        super().__init__()
        for name, table in zip(Steps._fields, zip(*columns, strict=True), strict=True):
            self.register_buffer(name, _side_by_side(table))

    def forward(self, scores: Tensor, slack: Tensor | float = 0.0) -> Tensor:
        """`[n, columns, 3]` from `[n, columns]` or `[n, 1]`. Scores within `slack` are tied."""
        is_shared = scores.shape[1] < len(self.low_edges)
        if is_shared and len(scores) > _FEW_SCORES and is_host(scores.device):
            # In order, a CPU foresees the branches of each table's search.
            order = _sorting_order(scores[:, 0])
            slack = slack[order] if isinstance(slack, Tensor) else slack
            triples = self._looked_up(scores[order], slack)
            return torch.empty_like(triples).index_copy_(0, order, triples)
        return self._looked_up(scores, slack)

    def _looked_up(self, scores: Tensor, slack: Tensor | float) -> Tensor:
        shape = len(self.low_edges), len(scores)
        upper = (scores + slack).T.expand(shape).contiguous()
        lower = (scores - slack).T.expand(shape).contiguous()
        p0 = self.low_values.gather(1, torch.searchsorted(self.low_edges, upper, right=True)).T
        p1 = self.high_values.gather(1, torch.searchsorted(self.high_edges, lower)).T
        low, high = p0.minimum(p1), p0.maximum(p1)
        return torch.stack([low, high / (1 - low + high), high], -1)


def each_fitted(
    fit: Callable[[Tensor], Steps], versions: Iterable[Tensor | None]
) -> Iterator[Steps]:
    first = None
    for version in versions:
        steps = first if version is None else fit(version)
        assert steps is not None
        first = first or steps
        yield steps


def fitted_steps(scores: Tensor, labels: Tensor, weight: int) -> Steps:
    """The new point counts for `weight` calibration points."""
    order = _sorting_order(scores)
    ordered = scores[order]
    is_last = torch.cat([ordered[1:] != ordered[:-1], labels.new_ones(1, dtype=torch.bool)])
    ends = is_last.nonzero()[:, 0]
    zero = ends.new_zeros(1)
    counts = torch.cat([zero, ends + 1])
    ones = torch.cat([zero, labels[order].long().cumsum(0)[ends]])
    hull = _lower_hull(counts, ones)
    rise, run = _tangents(counts, ones, hull, weight)
    p1 = (rise.double() / run).cummax(0).values
    # p0 is p1 seen in a mirror: the order reversed and the labels swapped.
    zeros = counts - ones
    mirrored = counts[-1] - counts.flip(0), zeros[-1] - zeros.flip(0), len(ends) - hull.flip(0)
    rise, run = _tangents(*mirrored, weight)
    p0 = ((run - rise).double() / run).cummin(0).values.flip(0)
    return Steps(*_steps(ordered[ends], p0), *_steps(ordered[ends], p1))


def _sorting_order(scores: Tensor) -> Tensor:
    if is_host(scores.device):
        # NumPy's sort is vectorised. The order of ties does not matter, as they are pooled.
        return torch.from_numpy(scores.detach().numpy().argsort())
    return scores.argsort()


def _tangents(counts: Tensor, ones: Tensor, hull: Tensor, weight: int) -> tuple[Tensor, Tensor]:
    """For each border, the least slope (rise, run) to a later hull vertex, with a new positive.

    It is given as 0 for a border too far above the hull to exceed that of the vertex before it.
    """
    x, y, hull_x, hull_y = counts - weight, ones - weight, counts[hull], ones[hull]
    # Each border's edge ends at the first vertex that is not before it.
    sizes = hull.diff(prepend=hull[:1] - 1)
    edges = [hull_x, hull_y, hull_x.diff(prepend=hull_x[:1] - 1), hull_y.diff(prepend=hull_y[:1])]
    end_x, end_y, run, rise = torch.stack(edges).repeat_interleave(sizes, 1, output_size=len(x))
    near = ((end_y - y) * run > rise * (end_x - x)).nonzero()[:, 0]
    x, y = x[near], y[near]
    low = torch.searchsorted(hull, near)
    high = torch.full_like(low, len(hull) - 1)
    for _ in range(len(hull).bit_length()):
        middle = (low + high) // 2
        later = (middle + 1).clamp(max=len(hull) - 1)
        rise, run = hull_y[middle] - y, hull_x[middle] - x
        falls = (hull_y[later] - y) * run < rise * (hull_x[later] - x)
        low = torch.where(falls, middle + 1, low)
        high = torch.where(falls, high, middle)
    rise = torch.zeros_like(counts).index_copy(0, near, hull_y[low] - y)
    return rise, torch.ones_like(counts).index_copy(0, near, hull_x[low] - x)


def _lower_hull(x: Tensor, y: Tensor) -> Tensor:
    hull = torch.arange(len(x), device=x.device)
    while len(hull) > 2:
        run, rise = x[hull].diff(), y[hull].diff()
        convex = rise[:-1] * run[1:] < rise[1:] * run[:-1]
        if convex.all():
            break
        hull = torch.cat([hull[:1], hull[1:-1][convex], hull[-1:]])
    return hull


def _steps(edges: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Only the edges at which the value changes, so that a table is far smaller than its data."""
    changes = values[1:] != values[:-1]
    return edges[changes], torch.cat([values[:1], values[1:][changes]])


def _side_by_side(tables: Sequence[Tensor]) -> Tensor:
    width = 1 + max(len(table) for table in tables)
    padded = [nn.functional.pad(one, (0, width - len(one)), value=torch.inf) for one in tables]
    return torch.stack(padded)


class ClassCalibrator(nn.Module):
    """Venn-Abers for one event a row: the second of two classes, or of more the top label.

    The other classes share what is left, in the model's proportions. Calibrating each against the
    rest would not do: Venn-Abers never says 0, so their small floors add up and drain the top one.
    """

    def __init__(self, versions: Iterable[Tensor | None], labels: Tensor, outputs: Outputs) -> None:
        super().__init__()
        self.outputs = outputs
        self.is_binary = outputs.width <= 2
        self._is_coarse = outputs.epsilon >= _FLOAT32.eps

        def fitted(version: Tensor) -> Steps:
            raw, copies = version.flatten(0, 1), len(version)
            repeated = labels.repeat(copies)
            # With many classes, each step over all outputs would leave the cache.
            size = block_size(raw.shape[1], CACHED_CELLS) if is_host(raw.device) else len(raw)
            parts = (
                (self._scores(raw[block])[:, 0], repeated[block] == self._event_class(raw[block]))
                for block in blocks_of(len(raw), size)
            )
            scores, events = joined_each(parts, len(raw))
            return fitted_steps(scores, events, copies)

        self.tables = StepTables(each_fitted(fitted, versions))

    def forward(self, raw: Tensor, targets: Tensor, context: object) -> Tensor:
        event = self._calibrated_event(raw, 0.0)
        rest = 1 - event.flip(-1)
        if not self.is_binary:
            rest = rest * pick(self._shares_of_rest(raw), targets)[:, None, None]
        return torch.where((targets == self._event_class(raw))[:, None, None], event, rest)

    def every_class(self, raw: Tensor, tie: float = 0.0) -> Tensor:
        """`[n, 3, classes]` for one version. Scores within the share `tie` are tied too."""
        events = self._calibrated_event(raw, tie)
        # A state that was saved with a table for each class is read at the top class's.
        event = events[:, 0] if events.shape[1] == 1 else events[_is_top(raw)]
        rest = 1 - event.flip(-1)
        if self.is_binary:
            return torch.stack([rest, event], -1)
        shares = self._shares_of_rest(raw)[:, None]
        return torch.where(_is_top(raw)[:, None], event[..., None], rest[..., None] * shares)

    def _event_class(self, raw: Tensor) -> Tensor | int:
        return 1 if self.is_binary else _top_class(raw)[:, 0]

    def _calibrated_event(self, raw: Tensor, tie: float) -> Tensor:
        """`[n, versions, 3]`."""
        scores = self._scores(raw)
        slack = rounding(self.outputs) * self._sizes(raw, scores)
        triples: Tensor = self.tables(scores, slack + tie * scores.abs() if tie else slack)
        return triples

    def _shares_of_rest(self, raw: Tensor) -> Tensor:
        """`[n, classes]` each class's probability, given that the top class is wrong."""
        is_top = _is_top(raw)
        if self.outputs.kind == "logit":
            return raw.masked_fill(is_top, -torch.inf).softmax(1)
        others = raw.clamp(min=0).masked_fill(is_top, 0.0)
        # A model that is certain prefers none of the others.
        others = torch.where(others.sum(1, keepdim=True) > 0, others, (~is_top).to(raw.dtype))
        return others / others.sum(1, keepdim=True)

    def _sizes(self, raw: Tensor, scores: Tensor) -> Tensor:
        """What each score's rounding is a share of."""
        if self.outputs.kind == "logit":
            return scores.abs() + raw.abs().amax(1, keepdim=True) + 1
        sizes = scores.abs().masked_fill(self._is_saturated(scores), 0.0)
        if not self._is_coarse:
            return sizes
        return sizes + (scores * (1 - scores)).abs() * _logit_size(raw)

    def _is_saturated(self, probabilities: Tensor) -> Tensor:
        """Near 1, float32 has few values left, but the other classes still have all digits."""
        return (probabilities > _SATURATED) & (self.outputs.width > 1 and self._is_coarse)

    def _scores(self, raw: Tensor) -> Tensor:
        """`[n, 1]` what orders the event's probability. Log-odds from logits never saturate."""
        if self.outputs.width == 1:
            return raw
        if self.outputs.kind == "probability":
            is_saturated = self._is_saturated(raw)
            complement = 1 - raw.masked_fill(is_saturated, 0.0).sum(1, keepdim=True)
            scores = torch.where(is_saturated, complement, raw)
            if self.is_binary:
                return scores[:, 1:]
            return scores.gather(1, _top_class(raw))
        if self.is_binary:
            return raw[:, 1:] - raw[:, :1]
        top = _top_class(raw)
        return raw.gather(1, top) - raw.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True)


def _is_top(raw: Tensor) -> Tensor:
    """`[n, classes]` flags one class a row, the first of any that tie."""
    return torch.arange(raw.shape[1], device=raw.device) == _top_class(raw)


def _top_class(raw: Tensor) -> Tensor:
    """`[n, 1]`. NumPy finds it several times as fast."""
    if is_host(raw.device):
        return torch.from_numpy(raw.detach().numpy().argmax(1, keepdims=True))
    return raw.argmax(1, keepdim=True)
