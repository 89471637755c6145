"""The trees of XGBoost and LightGBM."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import treelite

from xai_torch.models import boosters
from xai_torch.models.arithmetic import SINGLE, Chain
from xai_torch.models.lowering.heads import Head, NoTensorForm
from xai_torch.models.lowering.treelite_forests import listed_levels, meaning, read_forest

_LIGHTGBM_ZERO = float(np.float32(1e-35))
# Bits 2 and 3 of a LightGBM decision type say what counts as missing.
_MISSING_BITS, _ZERO_IS_MISSING, _NAN_IS_MISSING = 12, 4, 8
_UBJ_LENGTH_4 = b"L" + (4).to_bytes(8, "big")
_RAW_LOGIT = (
    "XGBoost gives margins for binary:logitraw. Each P(...) is a logistic function of them."
)


def read_xgboost(estimator: Any, is_sparse: bool) -> Head:
    booster = boosters.booster_of(estimator)
    learner = json.loads(booster.save_config())["learner"]
    if learner["gradient_booster"]["name"] == "gblinear":
        raise NoTensorForm("XGBoost's linear booster has no tensor form")
    saved = booster[: boosters.xgboost_rounds(estimator)].save_raw("ubj")
    # treelite refuses a model that stores its categories' names, but passes over a key that it does not know.
    saved = saved.replace(_UBJ_LENGTH_4 + b"cats{", _UBJ_LENGTH_4 + b"skip{")
    model = treelite.frontend.from_xgboost_ubjson(saved, allow_unknown_field=True)
    forest = read_forest(model, is_strict=True)

    missing = float(np.float32(getattr(estimator, "missing", np.nan)))
    # A cell that a sparse matrix leaves out is missing, not 0.
    chain = (*[("blank", 0.0)] * is_sparse, SINGLE, *[("blank", missing)] * (not np.isnan(missing)))
    kind, link = meaning(model, hasattr(estimator, "classes_"))
    is_raw = kind == "logit" and learner["objective"]["name"] == "binary:logitraw"
    # The wrapper takes these margins for probabilities when it picks a class.
    border = 0.5 if is_raw and not isinstance(estimator, boosters.BareBooster) else 0.0
    categories = listed_levels(forest, boosters.category_positions(booster))
    inputs = [(j, chain) for j in range(model.num_feature)]
    return Head(forest, inputs, kind, link, border, True, categories, (_RAW_LOGIT,) * is_raw)


def read_lightgbm(estimator: Any) -> Head:
    booster = boosters.booster_of(estimator)
    text = booster.model_to_string()
    if "\nis_linear=1" in text:
        raise NoTensorForm("LightGBM's linear leaves have no tensor form")
    rewritten = re.sub(r"\ndecision_type=(.*)", _with_nan_as_missing, text)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.txt")
        path.write_text(rewritten, encoding="utf-8")
        model = treelite.frontend.load_lightgbm_model(path)
    forest = read_forest(
        model, scale=float(model.get_header_accessor().get_field("sigmoid_alpha")[0])
    )

    categories = listed_levels(forest, boosters.category_positions(booster))
    number: Chain = (("snap", _LIGHTGBM_ZERO), *[("blank", 0.0)] * (rewritten != text))
    inputs = [(j, () if j in categories else number) for j in range(model.num_feature)]
    return Head(
        forest, inputs, *meaning(model, hasattr(estimator, "classes_")), 0.0, True, categories
    )


def _with_nan_as_missing(line: re.Match[str]) -> str:
    """treelite misreads `zero_as_missing`, so zeros are blanked before the trees instead."""
    types = line[1].split()
    zeros = [kind for kind in set(types) if int(kind) & _MISSING_BITS == _ZERO_IS_MISSING]
    if not zeros:
        return line[0]
    changed = {kind: str(int(kind) - _ZERO_IS_MISSING + _NAN_IS_MISSING) for kind in zeros}
    return "\ndecision_type=" + " ".join(changed.get(kind, kind) for kind in types)
