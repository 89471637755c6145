"""A concept model's accuracy as more and more of its concepts are corrected."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.evaluation.concepts import Concepts
from xai_torch.wording import counted, plus_minus, table

POLICIES = {
    "random": "at random",
    "uncertainty": "least certain first",
    "shapley": "largest Shapley value first",
}
_PRINTED_POINTS = 11


@dataclass(frozen=True, eq=False, repr=False)
class InterventionCurve:
    """What `intervention_curve` returns. `np.asarray` of it is its `accuracy`.

    Attributes:
        accuracy: `[concepts + 1]` with none of each image's concepts corrected, with one, and so
            on up to all.
        stderr: `[concepts + 1]` of `accuracy`, over the images.
        order: `[n, concepts]` the positions of each image's concepts in the order of their
            correction. For the random policy it is the first of the orders.
        concepts: Their names.
    """

    policy: str
    accuracy: Tensor
    stderr: Tensor
    order: Tensor
    concepts: list[str]
    notes: tuple[str, ...]

    @property
    def area(self) -> float:
        """The mean height of the curve, by which policies are compared."""
        return float(torch.trapezoid(self.accuracy)) / len(self.concepts)

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the curve.

        Returns:
            The columns `policy`, `corrected`, `accuracy` and `stderr`.
        """
        columns = {"accuracy": self.accuracy.cpu().numpy(), "stderr": self.stderr.cpu().numpy()}
        return pd.DataFrame({"policy": self.policy, "corrected": range(len(self)), **columns})

    def __len__(self) -> int:
        return len(self.accuracy)

    def __getitem__(self, index: Any) -> Tensor:
        return self.accuracy[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(self.accuracy.cpu().numpy(), dtype)

    def __repr__(self) -> str:
        images = counted(len(self.order), "image")
        heading = f"Accuracy on {images} as concepts are corrected, {POLICIES[self.policy]}:"
        cells = [
            (
                f"{count} corrected",
                f"{self.accuracy[count]:.3f}",
                plus_minus(f"{self.stderr[count]:.3f}"),
            )
            for count in printed_counts(len(self.concepts))
        ]
        return "\n".join([heading, table(cells), *(f"Note: {note}" for note in self.notes)])


def printed_counts(concepts: int) -> list[int]:
    return sorted(set(np.linspace(0, concepts, _PRINTED_POINTS).round().astype(int).tolist()))


def curve_of(
    game: Game, concepts: Concepts, labels: Tensor, policy: str, urgency: Tensor
) -> InterventionCurve:
    """Correct each image's concepts from the most urgent on.

    Args:
        labels: `[n]` class indices.
        urgency: `[n, orders, concepts]`. The accuracy is the mean over the orders.
    """
    n, repeats, count = urgency.shape
    order = urgency.argsort(dim=2, descending=True, stable=True)
    ranks = order.argsort(2).flatten(0, 1)

    def step(units: Tensor) -> Tensor:
        path, corrected = units // (count + 1), units % (count + 1)
        row = path // repeats
        kept = ranks[path] >= corrected[:, None]
        inputs = game.masked(concepts.rows[row], kept, concepts.corrected[row, None])
        return game.decisions(inputs)[:, 0] == labels[row]

    is_right = game.map(step, n * repeats * (count + 1)).reshape(n, repeats, -1).double().mean(1)
    stderr = is_right.std(0, correction=0) / max(1, n - 1) ** 0.5
    names, notes = concepts.players.names, concepts.notes
    return InterventionCurve(policy, is_right.mean(0), stderr, order[:, 0], names, notes)
