"""Which number a method explains."""

from typing import Any

import torch
from numpy.typing import NDArray
from pandas.api.types import is_list_like
from torch import Tensor

from xai_torch.errors import InputError, require_choice
from xai_torch.models.outputs import Outputs
from xai_torch.models.roles import ROLES


class Target:
    """The number that a method explains for each row: a class or an output, on a scale.

    Args:
        joint: Without a `target`, several outputs are explained together, as one `vector`.
    """

    # Whether a game gives `read` the model's decisions `[..., 1]` in place of its raw outputs.
    reads_decisions = False

    def __init__(
        self, outputs: Outputs, target: Any = None, scale: str = "raw", *, joint: bool = False
    ) -> None:
        require_choice("scale", scale, ("raw", "probability"))
        if scale == "probability":
            outputs.require_settled()
        if scale == "probability" and outputs.classes is None:
            raise InputError(
                "scale='probability' needs a classifier. If the model is one, say so with "
                "`output=`."
            )
        self.outputs = outputs
        self.scale = scale
        self.is_probability = outputs.is_probability or scale == "probability"
        # Adding one number to all logits changes no probability, so that direction is no effect.
        self._is_centred = False
        self.index: int | None = None
        target = outputs.within_step(target)
        if target is not None:
            self.index = outputs.index_of(target)
        elif joint and outputs.width > 1:
            self._is_centred = outputs.kind == "logit" and scale == "raw"
        elif outputs.steps and outputs.step is None:
            self.index = outputs.steps - 1
        elif outputs.classes is None or (len(outputs.classes) == 2 and not outputs.is_multilabel):
            self.index = int(outputs.classes is not None)

    @property
    def target(self) -> Any:
        """The label or output index that all rows share, if they share one."""
        classes = self.outputs.classes
        return self.index if classes is None or self.index is None else classes[self.index]

    @property
    def argument(self) -> Any:
        """The `target` that gives this one again."""
        return self.target if self.outputs.step is None else (self.outputs.step, self.target)

    @property
    def quantity(self) -> str:
        """The number's name, with `{}` for the target."""
        return self.outputs.naming(self._words)

    @property
    def _words(self) -> str:
        outputs, score = self.outputs, ROLES[self.outputs.role].score
        if outputs.classes is None:
            if outputs.steps and outputs.step is None:
                return "the prediction at step {}"
            if outputs.width == 1:
                return (score or "the prediction") + outputs.at_step
            return (f"{score} of output {{}}" if score else "output {}") + outputs.at_step
        if outputs.is_indicator:
            return f"the indicator of {outputs.class_slot}"
        if self.is_probability and outputs.is_margin:
            # It lies between 0 and 1, but nothing makes it a probability.
            link = "sigmoid" if outputs.width == 1 or outputs.is_multilabel else "softmax"
            return f"the {link} of the margin of {outputs.class_slot}"
        if self.is_probability:
            return f"P({outputs.class_slot})"
        if outputs.is_margin and score:
            return score.format(outputs.class_slot)
        noun = "margin" if outputs.is_margin else "logit"
        if self._is_centred:
            return f"the centred {noun} of {outputs.class_slot}"
        if outputs.is_unsettled:
            return "output {}" + outputs.at_step
        if noun == "logit" and (outputs.width == 1 or outputs.is_multilabel):
            noun = "log-odds"
        return f"the {noun} of {outputs.class_slot}"

    @property
    def labels(self) -> list[Any]:
        """The class or the output index of each column of `vector`."""
        classes = self.outputs.classes
        labels = list(range(self.outputs.width)) if classes is None else classes.tolist()
        return labels if self.index is None else [labels[self.index]]

    @property
    def name(self) -> str:
        """What `vector` holds, in words."""
        if self.index is not None:
            return self.quantity.format(self.labels[0])
        if self.outputs.classes is None:
            return "all outputs" + self.outputs.at_step
        each = "each label" if self.outputs.is_multilabel else "each class"
        return self.quantity.replace(self.outputs.class_slot, each + self.outputs.at_step)

    def targets(self, decisions: Tensor, target: Any = None) -> Tensor:
        """`[rows]` columns to explain, given the class that the model gave to each row.

        Args:
            target: The user's for this call: one class or output, or one for each row.
        """
        usual = decisions if self.index is None else torch.full_like(decisions, self.index)
        if target is None:
            return usual
        labels = list(map(self.outputs.within_step, row_targets(target, len(usual), self.outputs)))
        if None in labels:
            # A step alone.
            given = zip(labels, self.outputs.labels(usual).tolist(), strict=True)
            labels = [default if label is None else label for label, default in given]
        index_of = {label: self.outputs.index_of(label) for label in dict.fromkeys(labels)}
        return decisions.new_tensor([index_of[label] for label in labels])

    def references(self, raw: Tensor, decisions: Tensor, target: Any = None) -> Tensor:
        """What `read` needs of each explained row, from the model's predictions on those rows."""
        return self.targets(decisions, target)

    def decided(
        self, raw: Tensor, decisions: Tensor, targets: Tensor | None = None
    ) -> NDArray[Any]:
        """Each row's predicted label; for a regressor, its prediction of the target."""
        if self.outputs.classes is not None:
            return self.outputs.labels(decisions)
        return (raw[:, self.index] if targets is None else pick(raw, targets)).cpu().numpy()

    def columns(self, raw: Tensor) -> Tensor:
        """`[..., classes or outputs]` on the target's scale."""
        if self.scale == "probability":
            return self.outputs.probabilities(raw)
        return self.outputs.per_class(raw)

    def vector(self, raw: Tensor) -> Tensor:
        """`[..., len(labels)]` the one target's column, or else all columns."""
        columns = self.columns(raw)
        if self.index is not None:
            return columns[..., self.index, None]
        return columns - columns.mean(-1, keepdim=True) if self._is_centred else columns

    def read(self, raw: Tensor, targets: Tensor) -> Tensor:
        """`[rows, ...]` from raw outputs `[rows, ..., width]` and one target a row."""
        if self.outputs.width > 1:
            return pick(self.columns(raw), targets)
        scores = raw[..., 0]
        if self.outputs.classes is None:
            return scores
        # The one output is the second class's. This spares a column for the first.
        is_first = 1 - targets.reshape(-1, *[1] * (scores.ndim - 1)).to(scores.dtype)
        if self.outputs.is_probability:
            return torch.addcmul(is_first, scores, 1 - 2 * is_first)
        logits = scores * (1 - 2 * is_first)
        return logits.sigmoid() if self.scale == "probability" else logits


def row_targets(target: Any, count: int, outputs: Outputs | None = None) -> list[Any]:
    """The user's `target` as a label or output index for each of `count` rows.

    For `outputs` of one step among several, each is a pair of a step and that, or None.
    """
    labels = target.tolist() if hasattr(target, "tolist") else target
    if outputs is not None and outputs.step is not None:
        is_one = not is_list_like(labels) or (isinstance(labels, tuple) and len(labels) == 2)
        labels = [labels] * count if is_one else list(labels)
        if len(labels) != count:
            raise InputError(
                "`target` is a step, a tuple (step, class), or a list with one of those for each "
                f"of the {count:,} rows. This one has {len(labels):,} entries."
            )
        return [outputs.split(tuple(one) if is_list_like(one) else one) for one in labels]
    if not is_list_like(labels):
        return [labels] * count
    labels = list(labels)
    if len(labels) != count or any(label is None or is_list_like(label) for label in labels):
        raise InputError(
            f"`target` is one class or output, or a flat list with one for each of the {count:,} "
            f"rows. This one has {len(labels):,} entries, such as {labels[:3]}."
        )
    return labels


def pick(columns: Tensor, targets: Tensor) -> Tensor:
    """Each row's own column: `[rows, ..., k]` and `[rows]` give `[rows, ...]`."""
    index = targets.reshape(len(targets), *[1] * (columns.ndim - 1)).expand(*columns.shape[:-1], 1)
    return columns.gather(-1, index)[..., 0]
