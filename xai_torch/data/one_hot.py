"""Groups of 0/1 columns, each as one feature whose levels are the columns' names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xai_torch.data.features import Feature
from xai_torch.errors import ROW, InputError, cell_error, listing

NO_COLUMN = "none of these"


@dataclass(frozen=True)
class OneHot:
    """Links a table's `columns` to its features. A group stands where its first column does.

    Attributes:
        feature_of: For each column, the position of its feature.
        code_of: For each column, the code that sets it to 1; -1 for a column outside any group.
    """

    columns: tuple[Feature, ...]
    feature_of: tuple[int, ...]
    code_of: tuple[int, ...]

    def spread(self, rows: Tensor) -> Tensor:
        """`[rows, columns]` from `[rows, features]`."""
        cells, codes = rows[:, list(self.feature_of)], rows.new_tensor(self.code_of)
        return torch.where((codes < 0) | cells.isnan(), cells, (cells == codes).double())

    def gather(self, cells: Tensor, features: Sequence[Feature]) -> Tensor:
        """`[rows, features]` from `[rows, columns]`."""
        members: list[list[int]] = [[] for _ in features]
        for column in sorted(range(len(self.columns)), key=self.code_of.__getitem__):
            members[self.feature_of[column]].append(column)
        parts = [
            cells[:, group[0]] if self.code_of[group[0]] < 0 else _codes(feature, cells[:, group])
            for feature, group in zip(features, members, strict=True)
        ]
        return torch.stack(parts, 1)


def grouped(
    columns: Sequence[Feature], groups: Mapping[Any, Sequence[int]], cells: Mapping[int, Tensor]
) -> tuple[tuple[Feature, ...], OneHot]:
    """The features and their link to `columns`, given the `cells` of each group's members."""
    group_of = {column: name for name, members in groups.items() for column in members}
    if len(group_of) < sum(map(len, groups.values())) or not all(groups.values()):
        raise InputError(
            "Each group in one_hot needs columns, and a column can stand in it only once."
        )
    features: dict[tuple[bool, Any], Feature] = {}
    keys = [(True, group_of[j]) if j in group_of else (False, j) for j in range(len(columns))]
    for is_group, key in dict.fromkeys(keys):
        if not is_group:
            features[is_group, key] = columns[key]
            continue
        # A dropped first level, or a missing value, leaves all columns at 0.
        has_blanks = bool((torch.stack([cells[j] for j in groups[key]]).sum(0) == 0).any())
        levels = tuple(columns[j].name for j in groups[key])
        features[is_group, key] = Feature(str(key), (*levels, NO_COLUMN) if has_blanks else levels)
    position = {key: number for number, key in enumerate(features)}
    codes = tuple(
        list(groups[group_of[j]]).index(j) if j in group_of else -1 for j in range(len(columns))
    )
    feature_of = tuple(position[key] for key in keys)
    return tuple(features.values()), OneHot(tuple(columns), feature_of, codes)


def _codes(feature: Feature, cells: Tensor) -> Tensor:
    levels, width = feature.levels or (), cells.shape[1]
    is_missing, ones = cells.isnan().all(1), (cells == 1).sum(1)
    is_valid = ((cells == 0) | (cells == 1)).all(1) & (ones <= 1) & (ones >= (len(levels) == width))
    if not (is_valid | is_missing).all():
        row = int((~(is_valid | is_missing)).nonzero()[0])
        found = listing(
            f"{name}={value:g}" for name, value in zip(levels, cells[row].tolist(), strict=False)
        )
        message = (
            f"The one-hot group {feature.name!r} needs one 1 among 0s, but row {ROW} has {found}."
        )
        raise cell_error(message, row, feature.name)
    return torch.where(
        is_missing, torch.nan, torch.where(ones > 0, cells.argmax(1), width).double()
    )
