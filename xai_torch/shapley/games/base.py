"""What the designs need of a game."""

from collections.abc import Collection
from typing import Protocol

from torch import Tensor

from xai_torch.core.game import Game

IMPLIED_CREDIT = "A feature that the model ignores can get credit for what it implies about others."


class ValueFunction(Protocol):
    @property
    def size(self) -> int:
        """How many rows `v(∅)` averages."""

    @property
    def calls(self) -> int:
        """Model rows for each coalition."""

    @property
    def notes(self) -> list[str]: ...

    @property
    def features(self) -> Collection[int]:
        """Those that can change a coalition's worth."""

    def worth(self, evaluator: Game, rows: Tensor, targets: Tensor, coalitions: Tensor) -> Tensor:
        """`[rows, coalitions, 1 + groups]`: `v(S)`, then deviations whose squares sum to its variance."""
