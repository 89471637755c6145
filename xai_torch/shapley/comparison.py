"""Values with and without the rules, side by side."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.blocks import in_blocks
from xai_torch.core.explanation import Explanation
from xai_torch.core.game import Game
from xai_torch.distributions.draws import stream, to_device
from xai_torch.errors import printable
from xai_torch.rules.conditions import describe_row
from xai_torch.rules.membership import Clauses
from xai_torch.rules.values import ValueRules
from xai_torch.shapley.games.drawn import DrawnGame
from xai_torch.shapley.result import RESIDUAL, Attribution
from xai_torch.shapley.sat import Mask
from xai_torch.wording import aligned, table

_PRINTED_FEATURES, _NAMED_RULES = 6, 2
_COALITIONS = 1024
NO_CHANGE = "The rules change no value by a visible amount."


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Explanation):
    """The same game, background and budget, without the rules and with them.

    Attributes:
        rules: Their texts.
        rule_features: For each rule, the features that it names.
        broken: `[n, rules]` the share of the ordinary game's rows, or coalitions, that break each rule.
        impossible: `[n]` the share of its rows that break any rule on values.
    """

    ordinary: Attribution
    ruled: Attribution
    rules: list[str]
    rule_features: list[list[str]]
    broken: Tensor
    impossible: Tensor

    @property
    def change(self) -> Tensor:
        return self.ruled.values - self.ordinary.values

    def _describe(self) -> str:
        order = largest_changes(self, _PRINTED_FEATURES)
        conditions = describe_row(self.schema, self.rows)
        before, after = self.ordinary.values.tolist(), self.ruled.values.tolist()
        largest = max(map(abs, [*before, *after]))
        cells = [
            (
                conditions[j],
                aligned(before[j], largest, signed=True),
                f"to {aligned(after[j], largest, signed=True)}   {cause(self, j)}",
            )
            for j in order
        ]
        if residual := float(self.ruled.residual):
            cells.append(
                (RESIDUAL, aligned(0, largest), f"to {aligned(residual, largest, signed=True)}")
            )
        heading = f"Contributions to {self.ruled.quantity.format(self.target)}, without the rules and with them"
        body = [f"{printable(heading)}:", table(cells)] if cells else [NO_CHANGE]
        return "\n".join([*body, *filter(None, [impossible_wording(self)])])

    def _frame(self) -> pd.DataFrame:
        frame = self._long_frame(
            ordinary=self.ordinary.values, ruled=self.ruled.values, change=self.change
        )
        return frame.assign(
            rules=[
                "; ".join(rules_behind(row, j))
                for row in self
                for j in range(len(self.feature_names))
            ]
        )


def largest_changes(row: Comparison, most: int) -> list[int]:
    """Features whose value moves by enough to show in print."""
    sizes, least = row.change.abs().tolist(), float(row.ordinary.values.abs().max()) / 500
    return sorted((j for j, size in enumerate(sizes) if size > least), key=lambda j: -sizes[j])[
        :most
    ]


def rules_behind(row: Comparison, feature: int | None) -> tuple[str, ...]:
    """The rules that name a feature, or all rules, if ordinary SHAP breaks them; the most often broken first."""
    shares, name = row.broken.tolist(), None if feature is None else row.feature_names[feature]
    named = (
        i
        for i, names in enumerate(row.rule_features)
        if shares[i] and (name is None or name in names)
    )
    return tuple(row.rules[i] for i in sorted(named, key=lambda i: -shares[i]))


def cause(row: Comparison, feature: int) -> str:
    if direct := rules_behind(row, feature):
        rest = f" and {len(direct) - _NAMED_RULES} more" * (len(direct) > _NAMED_RULES)
        return f"by {'; '.join(direct[:_NAMED_RULES])}{rest}"
    noise = 2 * torch.hypot(row.ordinary.stderr, row.ruled.stderr)[feature]
    # Both sides have the same background rows, so only sampled coalitions add noise to their difference.
    may_be_noise = (
        not (row.ordinary.exact and row.ruled.exact) and row.change[feature].abs() <= noise
    )
    causes = ["rules on other features"] * bool(rules_behind(row, None)) + ["sampling"] * bool(
        may_be_noise
    )
    return f"by {' or '.join(causes)}" if causes else ""


def impossible_wording(row: Comparison) -> str:
    share = float(row.impossible)
    amount = f"About {share:.0%}" if share >= 0.01 else "Under 1%"
    return (
        f"{amount} of the rows that ordinary SHAP asks the model about are impossible."
        if share
        else ""
    )


def typical_coalitions(like: Tensor, seed: int) -> Tensor:
    """`[coalitions, d]` with sizes spread evenly, as Shapley's weights spread them."""
    random = stream(seed, "comparison")
    chances = (torch.arange(_COALITIONS, device=like.device)[:, None] + 0.5) / _COALITIONS
    return to_device(random.random((_COALITIONS, like.shape[1])), like) < chances


def infeasible_share(clauses: Clauses, coalitions: Mask) -> float:
    is_feasible = np.ones(len(coalitions), bool)
    for literals in (np.array(list(clause), np.int64) for clause in clauses):
        is_feasible &= (coalitions[:, abs(literals) - 1] == (literals > 0)).any(1)
    return float(1 - is_feasible.mean())


def broken_shares(
    evaluator: Game, game: object, rules: ValueRules, rows: Tensor, coalitions: Tensor
) -> Tensor:
    """`[rows, rules + 1]` the share of hybrids that break each rule, and any. Only a `DrawnGame` makes hybrids."""
    if not (rules and len(rows) and isinstance(game, DrawnGame)):
        return rows.new_zeros(len(rows), len(rules.rules) + 1)

    def of_row(row: Tensor) -> Tensor:
        def step(units: Tensor) -> Tensor:
            broken = rules.broken(game.hybrids(row.expand(len(units), -1), coalitions[units]))
            return (
                game.weights
                @ torch.cat([broken, broken.any(-1, keepdim=True)], -1).double()
                / game.weights.sum()
            )

        return evaluator.map(step, len(coalitions), max(game.size, game.width)).mean(
            0, keepdim=True
        )

    return in_blocks(lambda block: of_row(rows[block]), len(rows), 1)
