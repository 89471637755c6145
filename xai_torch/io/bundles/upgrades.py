"""A bundle of an earlier format, with what the present one holds besides."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from xai_torch.data.disclosure import common_levels
from xai_torch.data.records import value_from, value_record
from xai_torch.io.bundles.folder import Contents


def upgraded(contents: Contents) -> Contents:
    """Format 1 states neither the revision of its answers nor which levels may be listed."""
    if contents.manifest["format_version"] > 1:
        return contents
    manifest = {**copy.deepcopy(contents.manifest), "revision": 1}
    for j, feature in enumerate(manifest["schema"]["features"] if "schema" in manifest else ()):
        if feature["levels"] is not None:
            levels = list(map(value_from, feature["levels"]))
            counts = dict(
                zip(levels, _level_counts(contents, j, len(levels)).tolist(), strict=False)
            )
            feature["common_levels"] = value_record(common_levels(feature["name"], counts))
    return replace(contents, manifest=manifest)


def _level_counts(contents: Contents, feature: int, levels: int) -> Tensor:
    """In the explainer's rows; for a NIM, which keeps none, in its reference rows."""
    tables = contents.tensors.get("data", {})
    if (rows := tables.get("data", tables.get("X_cal"))) is None:
        return contents.tensors["reference"][f"counts.{feature}"]
    codes = rows[:, feature]
    return torch.bincount(codes[~codes.isnan()].long(), minlength=levels)
