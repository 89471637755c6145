"""Images with their attributes: a folder and a table, or the digits task."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageOps
from scipy.special import expit
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import Dataset

import xai_torch as xt
from trainers.run import read_csv, require_columns

_DIGIT_ROWS = 40_000


@dataclass(frozen=True)
class Images(Dataset[tuple[Tensor, Tensor, Tensor]]):
    """Gives a `[3, height, width]` image from 0 to 1, its concepts as ±1, and its class index.

    Attributes:
        pictures: Files, which are resized to `size`, or grey pixels.
    """

    pictures: Any
    names: "pd.Index[Any]"
    size: tuple[int, int]
    concepts: list[str]
    attributes: Tensor
    classes: list[Any]
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        picture = self.pictures[index]
        pixels = (
            picture.expand(3, -1, -1) if isinstance(picture, Tensor) else _read(picture, self.size)
        )
        return pixels, self.attributes[index], self.labels[index]


def digits(seed: int) -> Images:
    """Three digits side by side, with labels drawn from the logit `-3·even0·even1 + 2·big2`."""
    source, random = load_digits(), np.random.default_rng(seed)
    chosen = random.integers(len(source.target), size=(_DIGIT_ROWS, 3))
    even = np.where(source.target[chosen] % 2 == 0, 1.0, -1.0)
    big = np.where(source.target[chosen] >= 5, 1.0, -1.0)
    labels = random.random(_DIGIT_ROWS) < expit(-3 * even[:, 0] * even[:, 1] + 2 * big[:, 2])
    pixels = torch.tensor(np.concatenate(source.images[chosen.T], 2) / 16).float()
    names = [f"{kind}{place}" for kind in ("even", "big") for place in range(3)]
    return Images(
        pixels,
        pd.RangeIndex(_DIGIT_ROWS),
        (8, 24),
        names,
        torch.tensor(np.c_[even, big]).float(),
        ["no", "yes"],
        torch.tensor(labels).long(),
    )


def folder(
    images: str, data: str, label: str, drop: Sequence[str], size: tuple[int, int]
) -> Images:
    """The table's first column names each file in `images`. Rows without a file are left out."""
    table = read_csv(data, converters={0: str})
    require_columns(table.iloc[:, 1:], f"Beside its file names, {data}", [label, *drop])
    files = np.array([Path(images, name) for name in table.iloc[:, 0]])
    is_there = np.array([file.is_file() for file in files], bool)
    if not is_there.any():
        tried = f", such as {files[0]}" if len(files) else ""
        raise xt.InputError(
            f"There is none of the files in the first column of {data}{tried}. "
            "Check it and --images."
        )
    is_kept = is_there & table[label].notna().to_numpy()
    if not is_kept.all():
        print(
            f"{(~is_kept).sum():,} of {len(files):,} rows have no file or no label, "
            f"such as {files[~is_kept][0]}."
        )
    names, labels = table.iloc[:, 0][is_kept], table[label][is_kept].astype("category")
    table = table[is_kept].iloc[:, 1:].drop(columns=[label, *drop])
    if len(labels.cat.categories) < 2 or not len(table.columns) or not names.is_unique:
        raise xt.InputError(
            f"{data} needs one row a file, two or more classes of {label!r}, and a concept "
            "beside it."
        )
    signs = np.column_stack([_signs(column) for _, column in table.items()])
    attributes = torch.tensor(signs).float()
    classes = labels.cat.categories.tolist()
    codes = torch.tensor(labels.cat.codes.to_numpy()).long()
    classes = [f"not {label}", label] if classes in ([0, 1], [-1, 1]) else classes
    return Images(
        files[is_kept], pd.Index(names), size, table.columns.tolist(), attributes, classes, codes
    )


def _signs(column: "pd.Series[Any]") -> Any:
    """A missing value is 0, and takes no part in the loss."""
    column = column.map(lambda cell: {"yes": 1, "no": 0}.get(str(cell).lower(), cell))
    values = set(column.dropna())
    if not (values <= {0, 1} or values <= {-1, 1}):
        raise xt.InputError(
            f"The concept {column.name!r} must be 0/1, -1/1, yes/no or true/false. "
            "Leave it out with --drop."
        )
    return np.where(column.isna(), 0, np.where(column == 1, 1, -1))


def _read(file: Path, size: tuple[int, int]) -> Tensor:
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
    except OSError as error:
        raise xt.InputError(f"Cannot read the image {file}: {error}") from error
    if image.mode in ("I", "F"):
        raise xt.InputError(
            f"{file} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits."
        )
    if image.mode.startswith("I;16"):
        deep = Image.fromarray(np.array(image, np.float32) / 65_535).resize(size[::-1])
        return torch.from_numpy(np.array(deep)).clamp(0, 1).expand(3, -1, -1)
    if image.has_transparency_data:
        # On grey, both dark and light drawings show.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "grey"), image.convert("RGBA"))
    pixels = np.array(image.convert("RGB").resize(size[::-1]))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255
