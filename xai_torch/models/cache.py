"""Values computed from a model's outputs, which training must not leave stale."""

from collections.abc import Callable
from typing import Generic, TypeVar

from xai_torch.models.box import BlackBox

T = TypeVar("T")


class Cached(Generic[T]):
    """`compute()`, done now and again whenever the model's weights have changed."""

    def __init__(self, box: BlackBox, compute: Callable[[], T]) -> None:
        self._box, self._compute = box, compute
        self._fingerprint, self._value = box.core.fingerprint(), compute()

    def get(self) -> T:
        if (fingerprint := self._box.core.fingerprint()) != self._fingerprint:
            self._fingerprint, self._value = fingerprint, self._compute()
        return self._value
