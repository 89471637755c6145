"""Whether true labels show that a model's several outputs are the logits of classes that exclude each other."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from xai_torch.data.layouts import Table
from xai_torch.errors import InputError, ModelError
from xai_torch.models.box import BlackBox, call_core, encode
from xai_torch.models.probes import spread_rows

_MOST_ROWS = 2000
_STANDARD_ERRORS = 2.5
# The log loss of a label's own logit is at most this share of the base rate's.
_USEFUL_LOSS = 0.9


def labels_show_classes(box: BlackBox, rows: Table, labels: Any) -> bool:
    """Labels of two values may as well be one label of a multi-label model."""
    given = np.asarray(labels.detach().cpu() if isinstance(labels, Tensor) else labels)
    if (classes := box.outputs.classes) is None or given.shape[1:] not in ((), (1,)):
        return False
    codes, values = pd.factorize(given.ravel(), sort=True)
    # A file may number the classes otherwise, such as from 1.
    if (
        given.dtype.kind in "fiub"
        and len(values) != len(classes)
        and not np.isin(given, classes).all()
    ):
        return False
    if len(classes) > 2:
        return len(values) > 2
    return len(values) != 2 or not _follows_one_output(box, rows, torch.from_numpy(codes))


@torch.no_grad()
def _follows_one_output(box: BlackBox, rows: Table, codes: Tensor) -> bool:
    """Whether one of two outputs is a good logit of the labels, and ranks them better than the softmax does."""
    try:
        encoded = encode(box, rows)
        if len(encoded) != len(codes):
            return False
        raw = call_core(box.core, spread_rows(encoded, _MOST_ROWS)).double().cpu()
    except (InputError, ModelError):
        # The caller reports such rows, or leaves them out by its rules.
        return False
    codes = spread_rows(codes, _MOST_ROWS)
    is_usable = raw.isfinite().all(1) & (codes >= 0)
    raw, codes = raw[is_usable], codes[is_usable]
    if codes.bincount(minlength=2).min() < 2:
        return False
    is_second = codes == 1
    truth = is_second.double()
    base = binary_cross_entropy_with_logits(truth.mean().logit().expand_as(truth), truth)
    # Swapped classes are another fault, with its own message.
    margin = raw[:, 1] - raw[:, 0]
    softmax = max(
        _wins(margin, is_second), _wins(-margin, is_second), key=lambda wins: float(wins.mean())
    )
    for logits in raw.T:
        gains = _wins(logits, is_second) - softmax
        # DeLong's standard error of a difference of two areas under the ROC curve.
        error = (gains.mean(0).var() / gains.shape[1] + gains.mean(1).var() / gains.shape[0]).sqrt()
        is_useful = binary_cross_entropy_with_logits(logits, truth) < _USEFUL_LOSS * base
        if is_useful and gains.mean() > _STANDARD_ERRORS * error:
            return True
    return False


def _wins(scores: Tensor, is_second: Tensor) -> Tensor:
    """For each pair of rows of different labels: 1 if the scores order it rightly, 0 if wrongly, and 0.5 for a tie."""
    return ((scores[is_second, None] - scores[~is_second]).sign() + 1) / 2
