"""The test functions F1 to F10 of Tsang, Cheng and Liu (ICLR 2018). Features count from 1."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from torch import Tensor, acos, asin, atan, cos, exp, log, pi, sin, sinh, sqrt, tanh

NAMES = [f"x{i}" for i in range(1, 11)]
Features = dict[int, Tensor]


def _f1(x: Features) -> Tensor:
    power = pi ** (x[1] * x[2]) * sqrt(2 * x[3])
    return power - asin(x[4]) + log(x[3] + x[5]) - x[9] / x[10] * sqrt(x[7] / x[8]) - x[2] * x[7]


def _f2(x: Features) -> Tensor:
    power = pi ** (x[1] * x[2]) * sqrt(2 * abs(x[3]))
    ratio = x[9] / (1 + abs(x[10])) * sqrt(abs(x[7]) / (1 + abs(x[8])))
    return power - asin(x[4] / 2) + log(abs(x[3] + x[5]) + 1) + ratio - x[2] * x[7]


def _f3(x: Features) -> Tensor:
    pairs = exp(abs(x[1] - x[2])) + abs(x[2] * x[3]) - (x[3] ** 2) ** abs(x[4])
    return pairs + log(x[4] ** 2 + x[5] ** 2 + x[7] ** 2 + x[8] ** 2) + x[9] + 1 / (1 + x[10] ** 2)


def _f4(x: Features) -> Tensor:
    return _f3(x) + (x[1] * x[4]) ** 2


def _f5(x: Features) -> Tensor:
    bump = 1 / (1 + x[1] ** 2 + x[2] ** 2 + x[3] ** 2)
    return bump + sqrt(exp(x[4] + x[5])) + abs(x[6] + x[7]) + x[8] * x[9] * x[10]


def _f6(x: Features) -> Tensor:
    pairs = exp(abs(x[1] * x[2]) + 1) - exp(abs(x[3] + x[4]) + 1)
    return pairs + cos(x[5] + x[6] - x[8]) + sqrt(x[8] ** 2 + x[9] ** 2 + x[10] ** 2)


def _f7(x: Features) -> Tensor:
    small = (
        (atan(x[1]) + atan(x[2])) ** 2
        + (x[3] * x[4] + x[6]).relu()
        + (abs(x[7]) / (1 + abs(x[9]))) ** 5
    )
    return small - 1 / (1 + (x[4] * x[5] * x[6] * x[7] * x[8]) ** 2) + sum(x.values())


def _f8(x: Features) -> Tensor:
    powers = torch.exp2(x[3] + x[5] + x[6]) + torch.exp2(x[3] + x[4] + x[5] + x[7])
    return x[1] * x[2] + powers + sin(x[7] * sin(x[8] + x[9])) + acos(0.9 * x[10])


def _f9(x: Features) -> Tensor:
    large = tanh(x[1] * x[2] + x[3] * x[4]) * sqrt(abs(x[5])) + log((x[6] * x[7] * x[8]) ** 2 + 1)
    return large + exp(x[5] + x[6]) + x[9] * x[10] + 1 / (1 + abs(x[10]))


def _f10(x: Features) -> Tensor:
    return (
        sinh(x[1] + x[2]) + acos(tanh(x[3] + x[5] + x[7])) + cos(x[4] + x[5]) + 1 / cos(x[7] * x[9])
    )


@dataclass(frozen=True)
class Function:
    """A formula, and the features that interact in it. Each ranges from its `lows` to 1."""

    formula: Callable[[Features], Tensor]
    groups: list[tuple[int, ...]]
    lows: tuple[float, ...] = (-1,) * 10

    def __call__(self, rows: Tensor) -> Tensor:
        return self.formula({j + 1: rows[:, j] for j in range(len(NAMES))})

    @property
    def pairs(self) -> set[tuple[str, str]]:
        return {(f"x{i}", f"x{j}") for group in self.groups for i, j in combinations(group, 2)}

    def table(self, count: int, seed: int) -> pd.DataFrame:
        """Independent uniform features, and the function's value as `y`."""
        rows = np.random.default_rng(seed).uniform(self.lows, 1, (count, len(NAMES)))
        return pd.DataFrame(rows, columns=NAMES).assign(y=self(torch.from_numpy(rows)).numpy())


_F1_GROUPS = [(1, 2, 3), (3, 5), (7, 8, 9, 10), (2, 7)]
_F3_GROUPS = [(1, 2), (2, 3), (3, 4), (4, 5, 7, 8)]
FUNCTIONS = {
    "F1": Function(_f1, _F1_GROUPS, (0, 0, 0, 0.6, 0.6, 0, 0, 0.6, 0, 0.6)),
    "F2": Function(_f2, _F1_GROUPS),
    "F3": Function(_f3, _F3_GROUPS),
    "F4": Function(_f4, [*_F3_GROUPS, (1, 4)]),
    "F5": Function(_f5, [(1, 2, 3), (4, 5), (6, 7), (8, 9, 10)]),
    "F6": Function(_f6, [(1, 2), (3, 4), (5, 6, 8), (8, 9, 10)]),
    "F7": Function(_f7, [(1, 2), (3, 4, 6), (4, 5, 6, 7, 8), (7, 9)]),
    "F8": Function(_f8, [(1, 2), (3, 5, 6), (3, 4, 5, 7), (7, 8, 9)]),
    "F9": Function(_f9, [(1, 2, 3, 4, 5), (5, 6), (6, 7, 8), (9, 10)]),
    "F10": Function(_f10, [(1, 2), (3, 5, 7), (4, 5), (7, 9)]),
}
