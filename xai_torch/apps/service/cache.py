"""Recent answers, within a number of bytes."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# What Python's own objects add to each entry, measured generously.
_OVERHEAD = 500


class Answer(NamedTuple):
    """One row's result as JSON, and its line for the drift window."""

    text: bytes
    line: NDArray[np.float64]

    @property
    def size(self) -> int:
        return len(self.text) + self.line.nbytes + _OVERHEAD


class Cache:
    """The least recently used answer goes first."""

    def __init__(self, most_bytes: int) -> None:
        self._answers: OrderedDict[bytes, Answer] = OrderedDict()
        self._most, self.size = most_bytes, 0

    def get(self, key: bytes) -> Answer | None:
        if (answer := self._answers.get(key)) is not None:
            self._answers.move_to_end(key)
        return answer

    def put(self, key: bytes, answer: Answer) -> None:
        if self._answers.setdefault(key, answer) is answer:
            self.size += answer.size
        while self.size > self._most:
            self.size -= self._answers.popitem(last=False)[1].size
