"""Converted models whose outputs are averaged, or pass through a curve.

Where the result is still a sum of trees, or one sum whose order decides, it is the same kind of
model, and the exact algorithms apply. Any other is a `Blend`.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from xai_torch.models.box import Core
from xai_torch.models.curves import Curve, Step, keeps_order, step
from xai_torch.models.dense import Dense, is_additive
from xai_torch.models.trees import TreeEnsemble


class Blend(Core):
    """`curve(Σ weight * member)`, with weights that sum to 1."""

    weights: Tensor

    def __init__(self, members: Sequence[Core], weights: Tensor, curve: Curve) -> None:
        super().__init__()
        self.members, self.curve = nn.ModuleList(members), curve
        self.register_buffer("weights", weights)
        self.row_bytes = max(member.row_bytes for member in members)

    @property
    def cores(self) -> list[Core]:
        return [member for member in self.members if isinstance(member, Core)]

    @property
    def why_no_gradients(self) -> str | None:
        return next(filter(None, (member.why_no_gradients for member in self.cores)), None)

    @cached_property
    def used_features(self) -> frozenset[int] | None:  # type: ignore[override]
        used = [member.used_features for member in self.cores]
        return None if None in used else frozenset().union(*filter(None, used))

    def forward(self, rows: Tensor) -> Tensor:
        # A product of matrices would add in an order that depends on the batch.
        pairs = zip(self.weights, self.cores, strict=True)
        mixed: Tensor = self.curve(sum(weight * member(rows) for weight, member in pairs))
        return mixed


def followed_by(core: Core, *steps: Step) -> Core:
    """A model whose outputs pass through some steps. `core` is not to be used again."""
    if not steps:
        return core
    (name, constants), later = steps[0], steps[1:]
    if isinstance(core, TreeEnsemble) and core.link_name == "identity":
        if name == "affine":
            scale, shift = constants.reshape(2, -1).expand(-1, len(core.base))
            outputs = core.first_output.unique()
            # Where each tree has its own output, a node does not say which.
            if len(outputs) == 1 or (scale == scale[0]).all():
                value = core.value * scale[: core.value.shape[1]]
                base = core.base * scale + shift * core.divisor
                return followed_by(_changed(core, value=value, base=base), *later)
        elif name == "last" and core.value.shape[1] == len(core.base):
            value, base = core.value[:, -1:].contiguous(), core.base[-1:].clone()
            return followed_by(_changed(core, value=value, base=base), *later)
    if isinstance(core, Blend):
        core.curve = Curve([*core.curve.steps, *steps])
        return core
    if isinstance(core, TreeEnsemble | Dense):
        link = core.link_name if isinstance(core, TreeEnsemble) else core.link
        joined = [*([step(link)] if isinstance(link, str) else link.steps), *steps]
        if isinstance(core, TreeEnsemble) and all(map(keeps_order, joined)):
            return TreeEnsemble.from_buffers(_own(core), core.divisor, Curve(joined))
        if isinstance(core, Dense) and is_additive(core) and all(map(keeps_order, joined)):
            shares = list(core.shares)
            return Dense(shares, core.bias, [], core.activation, Curve(joined))  # type: ignore[arg-type]
    return Blend([core], torch.ones(1, dtype=torch.float64, device="cpu"), Curve(steps))


def averaged(members: Sequence[Core], weights: Sequence[float]) -> Core:
    if len(members) == 1:
        return members[0]
    sums = [one for one in members if isinstance(one, TreeEnsemble) and one.link_name == "identity"]
    if len(sums) == len(members) and len({one.value.shape[1] for one in sums}) == 1:
        return _joined_trees(sums, weights)
    shares = torch.tensor(weights, dtype=torch.float64, device="cpu") / sum(weights)
    return Blend(members, shares, Curve([]))


def ensembles_in(core: Core) -> list[TreeEnsemble]:
    return [part for part in core.modules() if isinstance(part, TreeEnsemble)]


def _joined_trees(members: Sequence[TreeEnsemble], weights: Sequence[float]) -> TreeEnsemble:
    # With a common denominator, whole votes stay whole, and a tie stays a tie.
    common = math.lcm(*(int(member.divisor) for member in members))
    parts, nodes, entries = [], 0, 0
    for member, weight in zip(members, weights, strict=True):
        factor, part = weight * common / member.divisor, _own(member)
        part["value"], part["base"] = factor * member.value, factor * member.base
        part["branches"], part["roots"] = member.branches + nodes, member.roots + nodes
        part["level_start"] = member.level_start + entries * (member.level_start > 0)
        nodes, entries = nodes + len(member.feature), entries + len(member.level_right)
        parts.append(part)
    buffers = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    buffers["level_counts"] = members[0].level_counts
    buffers["base"] = torch.stack([part["base"] for part in parts]).sum(0)
    return TreeEnsemble.from_buffers(buffers, common * sum(weights), "identity")


def _own(core: TreeEnsemble) -> dict[str, Tensor]:
    return dict(core.named_buffers(recurse=False))


def _changed(core: TreeEnsemble, **buffers: Tensor) -> TreeEnsemble:
    return TreeEnsemble.from_buffers(_own(core) | buffers, core.divisor, core.link_name)
