"""What a NIM minimises."""

from torch import Tensor
from torch.nn import functional

from xai_torch.errors import InputError

LOSSES = ("squared_error", "cross_entropy")
_LEAST_PROBABILITY = 1e-4
# Hard labels have huge logits, which would start the networks far too steep.
_MOST_LOGIT_SPREAD = 4.0


def target_columns(targets: Tensor, outputs: int, loss: str) -> Tensor:
    """`[n, outputs]`. Class indices become flags."""
    columns = targets.reshape(len(targets), -1).double()
    if loss == "cross_entropy" and columns.shape[1] == 1 < outputs:
        return (columns == columns.new_tensor(range(outputs))).double()
    if columns.shape[1] != outputs:
        hint = ' For class indices, pass loss="cross_entropy".' * (columns.shape[1] == 1)
        raise InputError(
            f"This NIM has outputs={outputs}, but a batch's targets are {list(targets.shape)}.{hint}"
        )
    return columns


def loss_of(sums: Tensor, targets: Tensor, spread: Tensor, loss: str) -> Tensor:
    if loss == "squared_error":
        return ((sums - targets) / spread.masked_fill(spread == 0, 1.0)).square().sum(1).mean()
    if sums.shape[1] == 1:
        return functional.binary_cross_entropy_with_logits(sums, targets)
    return functional.cross_entropy(sums, targets)


def probabilities(logits: Tensor) -> Tensor:
    return logits.sigmoid() if logits.shape[-1] == 1 else logits.softmax(-1)


def centre_and_spread(targets: Tensor, loss: str) -> tuple[Tensor, Tensor]:
    """The best constant for `[n, outputs]` targets, and the size of what the networks must add to it."""
    if not targets.isfinite().all():
        raise InputError("A NIM's targets must be finite. Leave out the rows without a label.")
    if loss == "squared_error":
        return _mean(targets), _spread(targets)
    # The slack is for models in half precision.
    if (targets - 0.5).abs().max() > 0.52 or (
        targets.shape[1] > 1 and (targets.sum(1) - 1).abs().max() > 0.02
    ):
        raise InputError(
            f"Cross-entropy needs probabilities, or class indices from 0 to {max(targets.shape[1], 2) - 1}. "
            "For more classes, set `outputs` to their number."
        )
    return _logits(_mean(targets)), _spread(_logits(targets)).clamp(max=_MOST_LOGIT_SPREAD)


def _mean(values: Tensor) -> Tensor:
    # Measured from one of them, the mean of equal values has no rounding error.
    return values[0] + (values - values[0]).mean(0)


def _spread(values: Tensor) -> Tensor:
    return (values - _mean(values)).square().sum(1).mean().sqrt().reshape(1)


def _logits(shares: Tensor) -> Tensor:
    if shares.shape[-1] == 1:
        return shares.logit(_LEAST_PROBABILITY)
    logs = shares.clamp(min=_LEAST_PROBABILITY).log()
    return logs - logs.mean(-1, keepdim=True)
