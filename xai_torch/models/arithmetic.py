"""A converted model's arithmetic: chains of what scalers and imputers do, and output links."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

Op: TypeAlias = tuple[str, float]
Chain: TypeAlias = tuple[Op, ...]

_LARGEST = torch.finfo(torch.float64).max
_MAGNITUDE = 2**63 - 1
SINGLE: Op = ("single", 0.0)

_OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "multiply": torch.mul,
    "divide": torch.div,
    "at_least": torch.maximum,
    "at_most": torch.minimum,
    # Float64 arithmetic that is then rounded gives exactly what float32 arithmetic does.
    "single": lambda x, _: x.float().double(),
    "snap": lambda x, radius: torch.where(x.abs() <= radius, 0.0, x),
    "blank": lambda x, value: torch.where(x == value, torch.nan, x),
    "fill": lambda x, value: torch.where(x.isnan(), value, x),
    "flag": lambda x, _: x.isnan().double(),
    # Only naive Bayes uses these. All others but `blank` keep numbers in order, as trees need.
    "above": lambda x, value: torch.where(x.isnan(), x, (x > value).double()),
    "equals": lambda x, value: torch.where(x.isnan(), x, (x.trunc() == value).double()),
    "square": lambda x, _: x * x,
}


def apply(kinds: Sequence[str], constants: Tensor, x: Tensor) -> Tensor:
    """Run `x [..., chains]` through chains of the same `kinds`, with `[kinds, chains]` values."""
    for step, kind in enumerate(kinds):
        x = _OPS[kind](x, constants[step])
    return x


def alike(chains: Sequence[Chain]) -> Iterator[tuple[tuple[str, ...], Tensor, list[int]]]:
    """The kinds, constants and positions of each group of chains that `apply` can run together."""
    groups = defaultdict(list)
    for position, chain in enumerate(chains):
        groups[tuple(kind for kind, _ in chain)].append(position)
    for kinds, positions in groups.items():
        constants = [[constant for _, constant in chains[position]] for position in positions]
        table = torch.tensor(constants, dtype=torch.float64, device="cpu")
        yield kinds, table.T.contiguous(), positions


def apply_each(chains: Sequence[Chain], x: Tensor) -> Tensor:
    """`[rows, chains]` on the CPU, each column through its own chain."""
    result = torch.empty_like(x)
    for kinds, constants, positions in alike(chains):
        result[:, positions] = apply(kinds, constants, x[:, positions])
    return result


def last_input(
    kinds: Sequence[str],
    constants: Tensor,
    compare: Callable[[Tensor, Tensor], Tensor],
    bound: Tensor,
) -> Tensor:
    """`[chains]` the greatest number that the order-keeping steps leave below `bound`."""
    ordered = [step for step, kind in enumerate(kinds) if kind != "blank"]
    steps = partial(apply, [kinds[step] for step in ordered], constants[ordered])
    return last_true(lambda x: compare(steps(x), bound), bound)


def last_true(holds: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """For each entry, the greatest float up to which `holds`; -inf if it never does."""
    bottom = torch.full_like(like, -_LARGEST)
    low, high = _ordered(bottom.view(torch.int64)), _ordered((-bottom).view(torch.int64)) + 1
    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_true = holds(_ordered(middle).view(torch.float64))
        low, high = torch.where(is_true, middle, low), torch.where(is_true, high, middle)
    return torch.where(holds(bottom), _ordered(low).view(torch.float64), -torch.inf)


def _ordered(bits: Tensor) -> Tensor:
    """Makes the bits of floats integers of the same order, and undoes that."""
    return bits ^ ((bits >> 63) & _MAGNITUDE)


def shares(scores: Tensor) -> Tensor:
    """Each class's own probability, scaled so that they sum to 1."""
    if scores.shape[-1] == 1:
        return scores
    scores = torch.where(scores.sum(-1, keepdim=True) > 0, scores, 1.0)
    return scores / scores.sum(-1, keepdim=True)


# From the sums `[..., outputs]` that a converted model computes to what it answers.
LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda sums: sums,
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "step": lambda sums: (sums > 0).double(),
    "softplus": lambda sums: torch.logaddexp(sums, sums.new_zeros(())),
    "signed_square": lambda sums: sums * sums.abs(),
    # CatBoost's second sum is the logarithm of a standard deviation.
    "mean_and_variance": lambda sums: torch.stack([sums[..., 0], (2 * sums[..., 1]).exp()], -1),
    "log_softmax": lambda sums: sums.log_softmax(-1),
    "sigmoid_shares": lambda sums: shares(sums.sigmoid()),
    "huber_shares": lambda sums: shares((sums.clamp(-1, 1) + 1) / 2),
}
