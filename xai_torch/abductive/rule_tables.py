"""Rules that compare features with constants, as a table for each connected group of them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from xai_torch.abductive.ranges import before
from xai_torch.blocks import in_blocks
from xai_torch.rules.values import ValueRules

MAX_CELLS = 2**18
_BLOCK_CELLS = 2**22


@dataclass(frozen=True)
class RuleTable:
    """Each feature is cut into cells that no rule tells apart, and then a gap.

    Attributes:
        cells: For each feature, as `cell_weights` takes them.
        possible: With an axis for each feature, 1 where the rules hold.
    """

    features: list[int]
    cells: list[Tensor]
    possible: Tensor

    def weigh(self, weights: list[Tensor]) -> Tensor:
        """`[n]` the weight of the possible combinations, from each feature's `[n, cells + 1]`."""

        def of_block(block: slice) -> Tensor:
            total = weights[0][block] @ self.possible.reshape(len(self.possible), -1)
            for own in weights[1:]:
                total = (total.unflatten(1, (own.shape[1], -1)) * own[block, :, None]).sum(1)
            return total[:, 0]

        return in_blocks(of_block, len(weights[0]), max(1, _BLOCK_CELLS // self.possible.numel()))


def rule_tables(rules: ValueRules, like: Tensor) -> list[RuleTable] | None:
    """None if a rule relates features or does arithmetic, or if a group has too many combinations."""
    if not all(test.is_plain for formula in rules.formulas for test in formula.tests()):
        return None
    tables = []
    for group in sorted({tuple(sorted(group)) for group in rules.groups if group}):
        cells, examples = zip(*(_cells(rules, j, like) for j in group), strict=True)
        if math.prod(map(len, examples)) > MAX_CELLS:
            return None
        columns = dict(zip(group, torch.meshgrid(*examples, indexing="ij"), strict=True))
        rows = torch.stack([columns.get(j, columns[group[0]]) for j in range(max(group) + 1)], -1)
        truths = [formula(rows) > 0 for formula in rules.formulas if formula.features & set(group)]
        tables.append(RuleTable(list(group), list(cells), torch.stack(truths).all(0).double()))
    return tables


def _cells(rules: ValueRules, feature: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Also a value in each of them, and then a gap."""
    if (own := rules.schema.features[feature]).levels is None:
        constants = like.new_tensor(rules.constants(feature))
        ends = torch.cat(
            [
                torch.stack([before(constants), constants], 1).flatten(),
                like.new_full((1,), torch.inf),
            ]
        )
        values, is_level = ends.nan_to_num(), False
    else:
        values, is_level = torch.arange(len(own.all_levels), device=like.device).double(), True
    rows = values[:, None].expand(-1, feature + 1)
    tests = (
        test for formula in rules.formulas for test in formula.tests() if test.features == {feature}
    )
    marks = list(map(tuple, torch.stack([test(rows) for test in tests], 1).tolist()))
    if is_level:
        firsts = {mark: marks.index(mark) for mark in dict.fromkeys(marks)}
        cells, kept = (
            like.new_tensor([list(firsts).index(mark) for mark in marks]),
            list(firsts.values()),
        )
    else:
        kept = [i for i, mark in enumerate(marks) if marks[i + 1 : i + 2] != [mark]]
        cells = ends[kept]
    return cells, torch.cat([values[kept], like.new_full((1,), torch.nan)])
