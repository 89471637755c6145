"""What scalers and imputers do to a number, as a chain of operations that each have one constant."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
    # Only naive Bayes uses these. Trees rely on all the others but `blank` to keep numbers in order.
    "above": lambda x, value: torch.where(x.isnan(), x, (x > value).double()),
    "equals": lambda x, value: torch.where(x.isnan(), x, (x.trunc() == value).double()),
    "square": lambda x, _: x * x,
}


def apply(kinds: Sequence[str], constants: Tensor, x: Tensor) -> Tensor:
    """Run `x [..., chains]` through chains of the same `kinds`, whose `constants` are `[kinds, chains]`."""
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
        yield (
            kinds,
            torch.tensor(constants, dtype=torch.float64, device="cpu").T.contiguous(),
            positions,
        )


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
    """`[chains]` the greatest number that steps which keep the order turn into one below `bound`."""
    ordered = [step for step, kind in enumerate(kinds) if kind != "blank"]
    own_kinds, own = [kinds[step] for step in ordered], constants[ordered]
    return last_true(lambda x: compare(apply(own_kinds, own, x), bound), bound)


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
