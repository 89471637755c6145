"""Values with and without the rules, side by side."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.core.explanation import Explanation
from xai_torch.distributions.draws import stream
from xai_torch.errors import printable
from xai_torch.rules.language import Clauses
from xai_torch.shapley.coalitions import Mask
from xai_torch.shapley.result import RESIDUAL, Attribution
from xai_torch.wording import aligned, table

_PRINTED_PLAYERS, _NAMED_RULES = 6, 2
_COALITIONS = 1024
NO_CHANGE = "The rules change no value by a visible amount."


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Explanation):
    """The same game, background and budget, without the rules and with them.

    Attributes:
        ordinary, ruled: The Shapley values of the two sides.
        rules: Their texts.
        rule_features: For each rule, the players that it names.
        broken: `[n, rules]` the share of the ordinary game's masked inputs, or of its coalitions,
            that break each rule.
        impossible: `[n]` the share of its masked inputs that break any rule on values.
    """

    _weights = "change"

    ordinary: Attribution
    ruled: Attribution
    rules: list[str]
    rule_features: list[list[str]]
    broken: Tensor
    impossible: Tensor

    @property
    def change(self) -> Tensor:
        """`[n, p]` the values with the rules, less the ordinary ones."""
        return self.ruled.values - self.ordinary.values

    def _describe(self) -> str:
        labels = self.player_labels()
        before, after = self.ordinary.values.tolist(), self.ruled.values.tolist()
        largest = max(map(abs, [*before, *after]))

        def signed(value: float) -> str:
            return aligned(value, largest, signed=True)

        cells = [
            (labels[j], signed(before[j]), f"to {signed(after[j])}   {cause(self, j)}")
            for j in largest_changes(self, _PRINTED_PLAYERS)
        ]
        if self.ruled.residual:
            cells.append((RESIDUAL, signed(0), f"to {signed(float(self.ruled.residual))}"))
        quantity = printable(self.ruled.quantity.format(self.target))
        heading = f"Contributions to {quantity}, without the rules and with them:"
        body = [heading, table(cells)] if cells else [NO_CHANGE]
        return "\n".join(filter(None, [*body, impossible_wording(self)]))

    def _frame(self) -> pd.DataFrame:
        frame = self._long_frame(
            ordinary=self.ordinary.values, ruled=self.ruled.values, change=self.change
        )
        players = range(len(self.players))
        rules = ["; ".join(rules_behind(row, j)) for row in self for j in players]
        return frame.assign(rules=rules)


def largest_changes(row: Comparison, most: int) -> list[int]:
    """Players whose value moves by enough to show in print."""
    sizes, least = row.change.abs().tolist(), float(row.ordinary.values.abs().max()) / 500
    visible = [j for j, size in enumerate(sizes) if size > least]
    return sorted(visible, key=lambda j: -sizes[j])[:most]


def rules_behind(row: Comparison, player: int | None) -> tuple[str, ...]:
    """The rules that ordinary SHAP breaks, most often first; with a player, those that name it."""
    shares = row.broken.tolist()
    named = [
        i
        for i, names in enumerate(row.rule_features)
        if shares[i] and (player is None or row.feature_names[player] in names)
    ]
    return tuple(row.rules[i] for i in sorted(named, key=lambda i: -shares[i]))


def cause(row: Comparison, player: int) -> str:
    direct = rules_behind(row, player)
    if direct:
        rest = f" and {len(direct) - _NAMED_RULES} more" if len(direct) > _NAMED_RULES else ""
        return f"by {'; '.join(direct[:_NAMED_RULES])}{rest}"
    causes = []
    if rules_behind(row, None):
        causes.append("rules on other features")
    # Both sides have the same background rows, so only sampled coalitions add noise to a change.
    noise = 2 * torch.hypot(row.ordinary.stderr, row.ruled.stderr)[player]
    if not (row.ordinary.exact and row.ruled.exact) and row.change[player].abs() <= noise:
        causes.append("sampling")
    return f"by {' or '.join(causes)}" if causes else ""


def impossible_wording(row: Comparison) -> str:
    share = float(row.impossible)
    if not share:
        return ""
    amount = f"About {share:.0%}" if share >= 0.01 else "Under 1%"
    return f"{amount} of the rows that ordinary SHAP asks the model about are impossible."


def typical_coalitions(players: int, seed: int) -> Mask:
    """`[coalitions, players]` with sizes spread evenly, as Shapley's weights spread them."""
    chances = (np.arange(_COALITIONS)[:, None] + 0.5) / _COALITIONS
    return stream(seed, "comparison").random((_COALITIONS, players)) < chances


def infeasible_share(clauses: Clauses, coalitions: Mask) -> float:
    is_feasible = np.ones(len(coalitions), bool)
    for clause in clauses:
        literals = np.array(list(clause), np.int64)
        is_feasible &= (coalitions[:, abs(literals) - 1] == (literals > 0)).any(1)
    return float(1 - is_feasible.mean())
