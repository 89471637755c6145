"""The one place where methods call the model."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import TracebackType
from typing import Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from xai_torch import devices
from xai_torch.blocks import joined
from xai_torch.core.chunks import chunk_rows, keep_freed_memory, without_repeats
from xai_torch.models.box import BlackBox, decide, require_finite
from xai_torch.models.callables import PinnedStatistics
from xai_torch.progress import progress_bar

_FEW_ROWS = 256


class Evaluator:
    """Runs one job's rows through the model in chunks.

    It owns the chunk size, the retry when memory runs out, the progress bar, the count of evaluations
    and the check that outputs are finite. A method says what to do with a range of its own units,
    such as (row, coalition) pairs, and `map` chooses the ranges. If it `traces`, results have gradients.
    """

    def __init__(
        self,
        box: BlackBox,
        label: str = "",
        progress: bool | None = False,
        total: int | None = None,
        traces: bool = False,
    ):
        keep_freed_memory()
        self.box, self.traces = box, traces
        self.evaluations = 0
        self._chunk = chunk_rows(box)
        self._bar = progress_bar(label, total, progress, "model calls")
        self._statistics, self._depth = PinnedStatistics(box) if traces else nullcontext(), 0
        # Off the host: the first row with an output that is not finite, and its outputs. It is read once, at the end.
        self._culprit: Tensor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._bar.close()

    def map(self, step: Callable[[Tensor], Tensor], count: int, width: int = 1) -> Tensor:
        """Join `step(units)` over the units `0 .. count - 1`, each of which takes `width` model rows."""
        return self._in_chunks(
            lambda start, stop: step(torch.arange(start, stop, device=self.box.device)),
            count,
            width,
        )

    def outputs(self, rows: Tensor, where: Tensor | None = None) -> Tensor:
        """`[..., outputs]` for rows `[..., features]`. Rows outside `where` never reach the model, and get 0."""
        return self._evaluate(lambda chunk, raw: raw, rows, where)

    def traced(self, rows: Tensor) -> Tensor:
        """`outputs` in one call that autograd can follow. The caller keeps it small."""
        raw = self._call(rows.flatten(0, -2))
        self._require_no_culprit()
        return raw.reshape(*rows.shape[:-1], self.box.outputs.width)

    def decisions(self, rows: Tensor, where: Tensor | None = None) -> Tensor:
        """`[...]` class indices, likewise."""
        return self._evaluate(lambda chunk, raw: decide(self.box, chunk, raw), rows, where)

    def predictions(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs `[n, outputs]` and class indices `[n]`, which are 0 for a regressor."""
        if self.box.classes is None:
            return self.outputs(rows), rows.new_zeros(len(rows), dtype=torch.long)
        both = self._evaluate(
            lambda chunk, raw: torch.cat([raw, decide(self.box, chunk, raw)[:, None]], 1),
            rows,
            None,
        )
        return both[:, :-1], both[:, -1].detach().long()

    def _evaluate(
        self, read: Callable[[Tensor, Tensor], Tensor], rows: Tensor, where: Tensor | None
    ) -> Tensor:
        flat = rows.flatten(0, -2)
        chosen = None if where is None else where.flatten().nonzero()[:, 0]
        sent = flat if chosen is None else flat[chosen]

        def call(start: int, stop: int) -> Tensor:
            chunk = sent[start:stop]
            if not (
                self.box.on_host and len(chunk) > _FEW_ROWS and (distinct := without_repeats(chunk))
            ):
                return read(chunk, self._call(chunk))
            self._bar.update(len(chunk) - len(distinct[0]))
            return read(distinct[0], self._call(distinct[0]))[distinct[1]]

        answers = self._in_chunks(call, len(sent), 1)
        if chosen is not None:
            self._bar.update(len(flat) - len(sent))
            answers = answers.new_zeros(len(flat), *answers.shape[1:]).index_copy(
                0, chosen, answers
            )
        return answers.reshape(*rows.shape[:-1], *answers.shape[1:])

    def _call(self, rows: Tensor) -> Tensor:
        with self._statistics:
            raw: Tensor = self.box(rows)
        self.evaluations += len(rows)
        self._bar.update(len(rows))
        if devices.is_host(raw.device) or not len(rows):
            require_finite(raw, rows, self.box.schema)
            return raw
        first = (~raw.isfinite()).any(1).long().argmax()[None]
        found, before = (
            torch.cat([own.detach().index_select(0, first) for own in (rows, raw)], 1),
            self._culprit,
        )
        self._culprit = (
            found
            if before is None
            else torch.where(before[:, rows.shape[1] :].isfinite().all(), found, before)
        )
        return raw.nan_to_num(0.0, 0.0, 0.0)

    def _require_no_culprit(self) -> None:
        if self._depth == 0 and (culprit := self._culprit) is not None:
            self._culprit, d = None, len(self.box.schema.features)
            require_finite(culprit[:, d:], culprit[:, :d], self.box.schema)

    def _in_chunks(self, work: Callable[[int, int], Tensor], count: int, width: int) -> Tensor:
        self._depth += 1
        try:
            whole = joined(self._parts(work, count, width), count)
        finally:
            self._depth -= 1
        self._require_no_culprit()
        return whole

    def _parts(
        self, work: Callable[[int, int], Tensor], count: int, width: int
    ) -> Iterator[Tensor]:
        start, is_done = 0, False
        # One empty range when there is no work, so that the result still has its shape.
        while not is_done:
            stop = min(count, start + max(1, self._chunk // max(width, 1)))
            try:
                with torch.set_grad_enabled(self.traces):
                    if self.traces and stop - start < count:
                        # The backward pass redoes each chunk, so that memory stays bounded.
                        part = checkpoint(
                            work, start, stop, use_reentrant=False, preserve_rng_state=False
                        )
                    else:
                        part = work(start, stop)
            except torch.OutOfMemoryError:
                if stop - start <= 1:
                    raise
                self._chunk = max(1, (stop - start) * width // 2)
            else:
                yield part
                start, is_done = stop, stop == count


def hybrids(masks: Tensor, rows: Tensor, donors: Tensor) -> Tensor:
    """`[units, donors, features]`: each unit's row where its mask is set, and a donor elsewhere."""
    return torch.where(masks[:, None], rows[:, None], donors)
