"""What `PAXp.contrast` returns: for each row, counterfactuals that differ, the cheapest first."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.abductive.result import listed, near
from xai_torch.core.explanation import Explanation
from xai_torch.data.feature_box import differs
from xai_torch.errors import printable, require_count
from xai_torch.models.roles import class_name
from xai_torch.rules.conditions import describe_exactly, exact_text, player_label


@dataclass(frozen=True, eq=False, repr=False)
class Contrast(Explanation):
    """For each row, a few changes that give another decision: a counterfactual, and its CXp.

    Each was run on the model, and obeys the rules. The attributes are those of a row's first
    option, which is its cheapest. `options` and `option` have the others.

    Attributes:
        mask: `[n, players]` those that change.
        found: `[n]` whether there is a counterfactual.
        impossible: `[n]` whether it was proved that no allowed change gives one.
        minimality: `[n]` as for reasons.
        among: The rows that `impossible` and `minimality` speak of, in words.
        witnesses: `[n, features]` the changed rows, encoded; the row itself where none was found.
        counterfactual_class: `[n]` the model's decision on those.
        cost: `[n]` the sum of the changed players' costs; NaN where none was found.
    """

    _weights = "mask"

    mask: Tensor
    found: Tensor
    impossible: Tensor
    minimality: NDArray[Any]
    among: str
    witnesses: Tensor
    counterfactual_class: NDArray[Any]
    cost: Tensor
    is_regression: bool
    _keeps_ties: bool
    # The witnesses, classes and costs of all options, on the second axis.
    _witnesses: Tensor
    _classes: NDArray[Any]
    _costs: Tensor
    _role: str = ""

    @property
    def counterfactuals(self) -> pd.DataFrame:
        """The changed rows in the user's columns; the row itself where none was found."""
        return self.schema.decode(self._as_batch().witnesses)

    @property
    def option_count(self) -> Tensor:
        """`[n]` how many options were found, which is at most the call's `count`."""
        return self._costs.isfinite().sum(-1)

    @property
    def options(self) -> pd.DataFrame:
        """Every option that was found, in the user's columns, indexed by `row` and `option`."""
        batch = self._as_batch()
        is_found = batch._costs.isfinite()
        places = is_found.nonzero().T.cpu().numpy()
        index = pd.MultiIndex.from_arrays(list(places), names=["row", "option"])
        return self.schema.decode(batch._witnesses[is_found]).set_axis(index)

    def option(self, number: int) -> Self:
        """Take one option of each row as a contrast of its own.

        Args:
            number: From 0, which is the cheapest, to under the call's `count`.

        Returns:
            A `Contrast` whose `found` is False for the rows with fewer options.
        """
        require_count("number", number, 0, self._costs.shape[-1] - 1)
        batch, only = self._as_batch(), slice(number, number + 1)
        witnesses, cost = batch._witnesses[:, number], batch._costs[:, number]
        chosen = replace(
            batch,
            mask=self.players.any(differs(witnesses, batch.rows)),
            found=cost.isfinite(),
            minimality=batch.minimality if number == 0 else np.full(len(batch), "none", object),
            witnesses=witnesses,
            counterfactual_class=batch._classes[:, number],
            cost=cost,
            _witnesses=batch._witnesses[:, only],
            _classes=batch._classes[:, only],
            _costs=batch._costs[:, only],
        )
        return chosen if self.rows.ndim == 2 else chosen[0]

    def _describe(self) -> str:
        lines = []
        for changes, outcome in map(contrast_wording, each_option(self)):
            lines.append(f"{outcome}: {listed(changes, self.schema)}" if changes else outcome)
        return "\n  or: ".join(lines)

    def _frame(self) -> pd.DataFrame:
        """A line for each option, and one for a row that has none."""
        frames = []
        for number in range(self._costs.shape[1]):
            option = self.option(number)
            columns = {
                "row": range(len(self)),
                "option": number,
                "predicted_class": self.predicted_class,
                "found": option.found.cpu().numpy(),
                "counterfactual_class": option.counterfactual_class,
                "changes": [", ".join(contrast_wording(row)[0]) for row in option],
                "size": option.mask.sum(1).cpu().numpy(),
                "cost": option.cost.cpu().numpy(),
                "minimality": option.minimality,
            }
            frames.append(pd.DataFrame(columns))
        frame = pd.concat(frames).sort_values(["row", "option"])
        return frame[frame["found"] | (frame["option"] == 0)].reset_index(drop=True)


def each_option(row: Contrast) -> list[Contrast]:
    """One row's options; the row itself if it has none."""
    return [row.option(number) for number in range(max(1, int(row.option_count)))]


def moves(row: Contrast) -> list[str]:
    """`age: 31 → 40` for each column that one row changes, or the names of its regions."""
    if len(row.schema.shape) > 1 and not row.players.is_identity:
        return contrast_wording(row)[0]
    before, after, texts = row.rows.tolist(), row.witnesses.tolist(), []
    for j in differs(row.witnesses, row.rows).nonzero()[:, 0].tolist():
        feature = row.schema.features[j]
        old, new = exact_text(feature, before[j]), exact_text(feature, after[j])
        texts.append(f"{printable(feature.name)}: {old} → {new}")
    return texts


def contrast_wording(row: Contrast) -> tuple[list[str], str]:
    """One row's changes, and the words before them."""
    if not row.found:
        other = "gives another decision"
        if row.is_regression:
            other = "moves the prediction beyond the tolerance"
        if row.impossible:
            return [], f"No allowed change {other} (proved)"
        ties = " and keeps the ties between the columns" if row._keeps_ties else ""
        return [], f"No change was found that {other}{ties}"
    schema, codes = row.schema, row.witnesses.tolist()
    is_changed = differs(row.witnesses, row.rows).tolist()
    changes = []
    for player in row.mask.nonzero()[:, 0].tolist():
        features = row.players.features[player]
        shown = features if len(schema.shape) == 1 or len(features) == 1 else []
        values = [describe_exactly(schema.features[j], codes[j]) for j in shown if is_changed[j]]
        label = player_label(schema, row.players, player, values)
        changes.append(label if values else f"other values in {label}")
    outcome = f'"{printable(class_name(row._role, row.counterfactual_class))}"'
    if row.is_regression:
        # With the digits that show the move, however large the prediction is.
        new = float(row.counterfactual_class)
        outcome = f"{near(new, new - float(row.predicted_class)):,f}"
    return changes, f"Would be {outcome} with"
