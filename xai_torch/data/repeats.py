"""Spares a model the inputs that it has already answered."""

from collections import defaultdict
from collections.abc import Callable
from itertools import count

import numpy as np
import torch
from torch import Tensor

_KEPT_CELLS, _KEPT_ROWS = 2**22, 2**17
# After so many rows the saving is judged. If it is too small, the search rests for many more,
# and longer each time in a row.
_TRIAL_ROWS, _RESTING_ROWS, _LONGEST_REST = 2**12, 2**17, 2**20


class Memo:
    """A model's answers on the latest inputs, which are on the host.

    Masked inputs repeat wherever a row and a background sample agree, as categories often do.

    Args:
        least_saving: The share of repeats below which looking for them costs more than it saves.
    """

    _places: dict[bytes, int]
    _answers: Tensor | None

    def __init__(self, least_saving: float) -> None:
        self._least_saving = least_saving
        self._seen = self._saved = self._resting = self._last_rest = 0
        self._forget()

    def answers(self, rows: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """`compute(rows)`, which is asked only for rows that it has not had."""
        if self._resting > 0 or not len(rows):
            self._resting -= len(rows)
            return compute(rows)
        cells = rows.detach().contiguous().view(torch.uint8).numpy()
        keys = cells.view(f"V{cells.shape[1]}")[:, 0].tolist()
        known = len(self._places)
        places = np.fromiter(map(self._places.__getitem__, keys), np.int64, len(keys))
        # New rows are numbered as they come, so the first of each sets a new record.
        records = np.maximum.accumulate(np.concatenate([[known - 1], places]))
        new = torch.from_numpy(np.flatnonzero(np.diff(records)))
        try:
            if len(new):
                self._keep(known, compute(rows if len(new) == len(rows) else rows[new]))
        except BaseException:
            self._forget()
            raise
        assert self._answers is not None
        found = self._answers[torch.from_numpy(places)]
        self._judge(len(rows), len(rows) - len(new), rows.shape[1] + found[0].numel())
        return found

    def _keep(self, known: int, answers: Tensor) -> None:
        before, total = self._answers, known + len(answers)
        if before is None or total > len(before):
            self._answers = answers.new_empty(2 * total, *answers.shape[1:])
            if before is not None:
                self._answers[:known] = before[:known]
        assert self._answers is not None
        self._answers[known:total] = answers

    def _judge(self, seen: int, saved: int, width: int) -> None:
        self._seen, self._saved = self._seen + seen, self._saved + saved
        if self._seen >= _TRIAL_ROWS:
            if self._saved < self._least_saving * self._seen:
                self._resting = min(max(_RESTING_ROWS, 4 * self._last_rest), _LONGEST_REST)
            self._last_rest = max(self._resting, 0)
            self._seen = self._saved = 0
        if len(self._places) > min(_KEPT_ROWS, _KEPT_CELLS // width):
            self._forget()

    def _forget(self) -> None:
        self._places = defaultdict(count().__next__)
        self._answers = None
