"""The processes of one job: those that `torchrun` started, or this one alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from torch import distributed

from xai_torch.errors import InputError, ModelError

T = TypeVar("T")
# One chunk of a slow explainer may take hours.
_PATIENCE = timedelta(days=7)


class Team:
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def device(self, name: str) -> str:
        """Each process of a machine takes its own GPU, unless one is named."""
        return (
            f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" and self.size > 1 else name
        )

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every process's answer. A mistake in any one ends all, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        own: tuple[Any, str | None]
        try:
            own = work(), None
        except (InputError, ModelError) as error:
            own = None, f"Process {self.rank}: " * bool(self.rank) + str(error)
        answers: list[Any] = [None] * self.size
        distributed.all_gather_object(answers, own)
        if mistakes := [mistake for _, mistake in answers if mistake is not None]:
            # The first process says why. torchrun would end it early if another one failed.
            raise SystemExit(0) if self.rank else InputError(mistakes[0])
        return [answer for answer, _ in answers]

    def first(self, work: Callable[[], T]) -> T:
        """What the first process gets, for all."""
        answers: list[Any] = self.each(lambda: None if self.rank else work())
        answer: T = answers[0]
        return answer

    def collected(self, own: T) -> list[T]:
        """Everyone's in the first process, and nothing in the others."""
        if self.size == 1:
            return [own]
        parts: Any = None if self.rank else [None] * self.size
        distributed.gather_object(own, parts)
        return parts or []


@contextmanager
def joined() -> Iterator[Team]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        yield Team(0, 1)
        return
    # Results are host data on their way to a file, so gloo serves GPUs too.
    distributed.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield Team(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
