"""The outputs that Meta-ANOVA decomposes."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.errors import InputError, listing
from xai_torch.models.outputs import Outputs
from xai_torch.models.targets import Target

_DWARFED = 0.01


class Response:
    """One target's output, or else all outputs, whose variances are then summed."""

    def __init__(self, outputs: Outputs, target: Any, scale: str) -> None:
        self._readout = Target(outputs, target, scale)
        self.outputs, self.target, self.scale = (
            outputs,
            None if target is None else self._readout.target,
            scale,
        )
        self.is_probability = outputs.is_probability or scale == "probability"
        self.index = self._readout.index if target is not None or outputs.width == 1 else None
        # Adding one number to all logits changes no probability, so that direction is no effect.
        self._is_centred = self.index is None and outputs.kind == "logit" and scale == "raw"
        labels = list(range(outputs.width)) if outputs.classes is None else outputs.classes.tolist()
        self.labels = labels if self.index is None else [labels[self.index]]
        self.is_classifier = outputs.classes is not None
        self.quantity = (
            f"the centred logit of {outputs.class_slot}"
            if self._is_centred
            else self._readout.quantity
        )

    def __call__(self, raw: Tensor) -> Tensor:
        """`[..., len(labels)]` from raw outputs."""
        columns = self._readout.columns(raw)
        if self.index is not None:
            return columns[..., self.index, None]
        return columns - columns.mean(-1, keepdim=True) if self._is_centred else columns

    @property
    def name(self) -> str:
        if len(self.labels) == 1:
            return self.quantity.format(self.labels[0])
        each = "each label" if self.outputs.is_multilabel else "each class"
        return (
            self.quantity.replace(self.outputs.class_slot, each)
            if self.is_classifier
            else "all outputs"
        )

    def scale_notes(self, values: Tensor) -> list[str]:
        """A warning if some of a regressor's `[n, outputs]` hardly count in the sum of their variances."""
        variances = [] if self.is_classifier else (values - values[0]).var(0).tolist()
        small = [
            str(self.labels[i])
            for i, own in enumerate(variances)
            if 0 < own < _DWARFED * max(variances)
        ]
        note = (
            f"The outputs' variances are summed, and these have under {_DWARFED:.0%} of the largest, so their terms "
            f"may be missed: {listing(small)}. Explain each alone with `target`."
        )
        return [note] * bool(small)

    def as_logits(self) -> "Response":
        """What a copy's terms add up to when it is fitted by cross-entropy."""
        if self.outputs.is_multilabel:
            raise InputError(
                'loss="cross_entropy" needs one label of a multi-label model. Name it with `target`.'
            )
        if not self.is_classifier:
            raise InputError(
                'loss="cross_entropy" needs a classifier. If the model is one, say so with `output=`.'
            )
        if self.is_probability:
            is_binary = len(self.labels) == 1 and self.outputs.width == 2
            return Response(
                replace(self.outputs, kind="logit", width=1 if is_binary else self.outputs.width),
                self.target,
                "raw",
            )
        if len(self.labels) < self.outputs.width:
            raise InputError(
                'One of several logits gives no probability. Drop `target`, or pass scale="probability".'
            )
        return self

    def decided(self, values: Tensor) -> NDArray[Any]:
        """The class that `[n, len(labels)]` values point to; for a regressor, the first value."""
        outputs = self.outputs
        if outputs.classes is None:
            return values[:, 0].cpu().numpy()
        if outputs.is_multilabel:
            # Labels do not exclude each other, so none wins.
            return np.full(len(values), None)
        if self.index is None:
            return outputs.labels(values.argmax(1))
        if len(outputs.classes) > 2 or not (self.is_probability or outputs.width == 1):
            # One class's score does not say which class wins.
            return np.full(len(values), None)
        wins = values[:, 0] > (0.5 if self.is_probability else 0.0)
        return outputs.labels((wins == bool(self.index)).long())
