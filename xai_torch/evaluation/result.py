"""What `faithfulness` returns."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from xai_torch.core.explanation import Explanation
from xai_torch.errors import printable
from xai_torch.wording import aligned, plus_minus, table


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness(Explanation):
    """Deletion and insertion curves. A faithful ranking has a low first area and a high second.

    `to_frame()` has a line for each row and point of the curves.

    Attributes:
        deletion: `[n, points]` the output as players go absent, the highest value first. It starts
            at the prediction.
        insertion: `[n, points]` the output as they come back in that order. It ends there.
        deletion_area, insertion_area: `[n]` under the curves by the trapezoid rule, over `shares`.
        deletion_stderr, insertion_stderr: `[n]` of the areas, from the background's sample.
        shares: `[points]` the share of the players that have gone or come, from 0 to 1.
        quantity: What the curves show, with `{}` for the target.

    Example:
        >>> values = xt.LogicSHAP(model, X, baseline="mean").explain(X[:3])
        >>> xt.faithfulness(model, X, X[:3], values, baseline="mean").deletion.shape
        torch.Size([3, 5])
    """

    deletion: Tensor
    insertion: Tensor
    deletion_area: Tensor
    insertion_area: Tensor
    deletion_stderr: Tensor
    insertion_stderr: Tensor
    shares: tuple[float, ...]
    quantity: str

    def _describe(self) -> str:
        start, end = float(self.insertion[0]), float(self.deletion[0])
        size = max(abs(start), abs(end))
        lines = [
            ("deletion", self.deletion_area, self.deletion_stderr, "lower"),
            ("insertion", self.insertion_area, self.insertion_stderr, "higher"),
        ]
        cells = []
        for name, area, error, better in lines:
            margin = f"{plus_minus(aligned(float(error), size))} ".lstrip()
            cells.append((name, aligned(float(area), size), f"{margin}({better} is better)"))
        heading = (
            f"Areas under {self.quantity.format(self.target)}, which is {aligned(end, size)} with "
            f"every {self.players.noun} and {aligned(start, size)} with none:"
        )
        return f"{printable(heading)}\n{table(cells)}"

    def _frame(self) -> pd.DataFrame:
        n, points = self.deletion.shape
        columns = {
            "row": np.repeat(np.arange(n), points),
            "target": np.repeat(self.target, points),
            "share": np.tile(self.shares, n),
            "deletion": self.deletion.flatten().cpu().numpy(),
            "insertion": self.insertion.flatten().cpu().numpy(),
        }
        return pd.DataFrame(columns)
