"""A linear model or naive Bayes as a sum of one term for each feature."""

import math
import operator
from collections import defaultdict

from torch import Tensor

from xai_torch.models.arithmetic import apply, last_input
from xai_torch.models.box import Core, level_slots
from xai_torch.models.dense import Dense, Levels, Numbers
from xai_torch.models.links import LINKS

_KINKS = ("at_least", "at_most", "above", "blank")


def is_additive(core: Core) -> bool:
    if not isinstance(core, Dense) or len(core.layers):
        return False
    return not any("equals" in share.kinds for share in core.shares if isinstance(share, Numbers))


class Additive:
    """`link(bias + Σ terms)`. Between its `kinks`, a number's term is a line or a parabola.

    Attributes:
        features: Those that have a term.
    """

    def __init__(self, core: Core) -> None:
        assert isinstance(core, Dense)
        self.bias, self.link = core.bias, LINKS[core.link]
        self._chains: dict[int, list[tuple[Numbers, list[int]]]] = defaultdict(list)
        self._tables: dict[int, Tensor] = {}
        self.kinks: dict[int, set[float]] = defaultdict(set)
        for share in core.shares:
            if isinstance(share, Numbers):
                self._add_numbers(share)
            elif isinstance(share, Levels):
                places = zip(
                    share.features.tolist(),
                    share.starts.tolist(),
                    share.counts.tolist(),
                    strict=True,
                )
                self._tables |= {
                    j: share.table[start : start + count + 2] for j, start, count in places
                }
        self.features = sorted(
            [*self._chains, *(j for j, table in self._tables.items() if table.any())]
        )

    def term(self, feature: int, x: Tensor) -> Tensor:
        """`[values, outputs]` from one feature's `[values]`."""
        if (table := self._tables.get(feature)) is not None:
            return table[level_slots(x, x.new_full((), len(table) - 2))]
        total = x.new_zeros(len(x), len(self.bias))
        for share, own in self._chains.get(feature, ()):
            total = (
                total
                + apply(share.kinds, share.constants[:, own], x[:, None].expand(-1, len(own)))
                @ share.weight[own]
            )
        return total

    def _add_numbers(self, share: Numbers) -> None:
        features = share.features.tolist()
        members: dict[int, list[int]] = defaultdict(list)
        for chain, is_used in enumerate(share.weight.any(1).tolist()):
            members[features[chain]] += [chain] * is_used
        for feature, chains in members.items():
            if chains:
                self._chains[feature].append((share, chains))
        constants = share.constants.cpu()
        for step in (step for step, kind in enumerate(share.kinds) if kind in _KINKS):
            for compare in (operator.lt, operator.le):
                ends = last_input(share.kinds[:step], constants, compare, constants[step]).tolist()
                for feature, end in zip(features, ends, strict=True):
                    self.kinks[feature] |= {end, math.nextafter(end, math.inf)}
