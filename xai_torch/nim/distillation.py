"""What a NIM learns from, and what it minimises."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.devices import to_device
from xai_torch.distributions.base import PlayerMarginals, Unconditional
from xai_torch.distributions.draws import sample_rows, stream
from xai_torch.distributions.marginals import Marginals
from xai_torch.errors import InputError, require_count, require_number
from xai_torch.models.probes import spread_rows
from xai_torch.models.targets import Target

if TYPE_CHECKING:
    from xai_torch.nim.tails import End, Tails

Label = Callable[[Tensor], Tensor]
"""The model's `[n, outputs]` on some rows."""

LOSSES = ("squared_error", "cross_entropy")
MIN_ROWS_FOR_FIDELITY = 10
_HELD_OUT_ROWS = 5000
POOL_ROWS = 100_000
SOLVED_ROWS = 2**15
DEFAULT_STEPS = 3000
# In the solver, a real row weighs at most as much as so many shuffled ones.
_REAL_WEIGHT = 5
# With many neighbours to share it, a real row in a tail is not followed at a greater weight.
_THOROUGH_REAL_WEIGHT = 12
# Long tails get a row for so many shuffled ones before any fit.
_FEW_TAIL_ROWS = 8
_LEAST_SHUFFLED_SHARE = 0.25
_POOL_CELLS = 2**23
_LEAST_PROBABILITY = 1e-4
# Hard labels have huge logits, which would start the networks far too steep.
_MOST_LOGIT_SPREAD = 4.0


@dataclass(frozen=True)
class Schedule:
    """How long a NIM is trained, and on which mixture of rows.

    Attributes:
        steps: Of its networks. With None they are trained only where tables cannot be solved for.
    """

    steps: int | None = None
    batch_size: int = 128
    shuffled_share: float | None = None
    seed: int = 0
    progress: bool | None = None

    def __post_init__(self) -> None:
        require_count("steps", 1 if self.steps is None else self.steps, 1)
        require_count("batch_size", self.batch_size, 1)
        if self.shuffled_share is not None:
            require_number("shuffled_share", self.shuffled_share, "[0, 1]")

    @property
    def network_steps(self) -> int:
        return self.steps or DEFAULT_STEPS


@dataclass(frozen=True)
class Labelled:
    rows: Tensor
    labels: Tensor

    def to(self, device: torch.device) -> "Labelled":
        return Labelled(self.rows.to(device), self.labels.to(device))


@dataclass(frozen=True)
class Weighted(Labelled):
    """`real` rows in or beside the data, then shuffled ones. Each part's `shares` sum to 1."""

    real: int
    shares: NDArray[np.float64]


@dataclass(frozen=True)
class DistillationData:
    """Rows with the model's outputs.

    Attributes:
        pool: To train on: `real` rows of the data, then rows with shuffled players.
        data: The real ones, and any that were set aside.
        held_out, shuffled_out: To measure the fidelity on.
        with_tails: For the solver, the pool and further rows in the tails, if those were needed.
        is_thorough: Whether those are many, since a first fit missed the tails.
    """

    pool: Labelled
    real: int
    data: Tensor
    held_out: Labelled
    shuffled_out: Labelled
    schedule: Schedule
    with_tails: Weighted | None = None
    is_thorough: bool = False

    @property
    def solved(self) -> Weighted:
        """The rows for least squares."""
        sizes = np.array([self.real, len(self.pool.rows) - self.real])
        even = Weighted(self.pool.rows, self.pool.labels, self.real, np.repeat(1 / sizes, sizes))
        return self.with_tails or even

    def batches(
        self, targets: Tensor, schedule: Schedule
    ) -> Callable[[int, int], tuple[Tensor, Tensor]]:
        """A function from a step and a process's rank to rows of the pool and their `targets`."""
        share = schedule.shuffled_share
        if share is None:
            share = min(max(1 - self.real / 8000, _LEAST_SHUFFLED_SHARE), 0.75)
        shuffled = round(schedule.batch_size * share)
        sizes = [schedule.batch_size - shuffled, shuffled]
        low, high = np.repeat([[0, self.real], [self.real, len(targets)]], sizes, 1)

        def batch(step: int, rank: int) -> tuple[Tensor, Tensor]:
            random = stream(schedule.seed, "batch", step, rank)
            chosen = to_device(random.integers(low, high, len(low)), targets)
            return self.pool.rows[chosen], targets[chosen]

        return batch

    def row_weights(self, schedule: Schedule) -> NDArray[np.float64]:
        """Of the `solved` rows. They add up to 1."""
        shuffled = len(self.pool.rows) - self.real
        share = schedule.shuffled_share
        if share is None:
            # Further shuffled rows lessen the noise, and do not change what is minimised.
            usual = min(shuffled, SOLVED_ROWS)
            weight = _THOROUGH_REAL_WEIGHT if self.is_thorough else _REAL_WEIGHT
            share = max(usual / (usual + weight * self.real), _LEAST_SHUFFLED_SHARE)
        solved = self.solved
        return solved.shares * np.where(np.arange(len(solved.rows)) < solved.real, 1 - share, share)

    def filled(
        self, tails: "Tails", ends: set["End"], label: Label, is_thorough: bool
    ) -> "DistillationData":
        """With further rows in these `ends`, in place of any earlier ones."""
        random, pool = stream(self.schedule.seed, "tails"), self.pool
        real, plain = np.split(pool.rows.cpu().numpy(), [self.real])
        count = len(plain) if is_thorough else len(plain) // _FEW_TAIL_ROWS
        beside, real_shares = tails.neighbours(ends, real, count // 4, random)
        drawn, shares = tails.shuffled(ends, plain, count, random)
        added = to_device(np.concatenate([beside, drawn]), pool.rows)

        def merged(old: Tensor, new: Tensor) -> Tensor:
            parts = old[: self.real], new[: len(beside)], old[self.real :], new[len(beside) :]
            return torch.cat(parts)

        weighted = Weighted(
            rows=merged(pool.rows, added),
            labels=merged(pool.labels, label(added)),
            real=len(real_shares),
            shares=np.concatenate([real_shares / real_shares.sum(), shares / shares.sum()]),
        )
        return replace(self, with_tails=weighted, is_thorough=is_thorough)

    def spread_rows(self, most: int) -> Tensor:
        """Up to `most` real rows, and as many shuffled ones."""
        parts = self.pool.rows[: self.real], self.pool.rows[self.real :]
        return torch.cat([spread_rows(part, most) for part in parts])

    def fidelities(
        self, predict: Callable[[Tensor], Tensor], device: torch.device
    ) -> tuple[float | None, float, float]:
        """R² on held-out rows and on shuffled ones, and the share of the variance in `predict`."""
        real, shuffled = self.held_out.to(device), self.shuffled_out.to(device)
        fidelity = _r_squared(predict(real.rows), real.labels) if len(real.rows) > 1 else None
        predicted = predict(shuffled.rows)
        # On the same rows, the two variances share their sampling error.
        part, whole = float(_variance(predicted)), float(_variance(shuffled.labels))
        share = part / whole if part < whole else 1.0
        return fidelity, _r_squared(predicted, shuffled.labels), share


def distillation_data(
    label: Label,
    schema: Schema,
    players: Partition,
    rows: Tensor,
    held_out: Tensor | None,
    schedule: Schedule,
    solved_rows: int | None,
) -> DistillationData:
    """Label real rows and shuffled ones.

    Args:
        held_out: By default a fifth of `rows` is set aside.
        solved_rows: The fewest shuffled ones for the solver; None if only networks are trained.
    """
    random = stream(schedule.seed, "distillation")
    held = 0
    if held_out is None and len(rows) >= MIN_ROWS_FOR_FIDELITY:
        held = min(len(rows) // 5, _HELD_OUT_ROWS)
    most = min(POOL_ROWS, _POOL_CELLS // rows.shape[1])
    if solved_rows is None:
        most = min(most, max(schedule.network_steps * schedule.batch_size, 2000))
    data = rows[to_device(random.permutation(len(rows))[: held + most], rows)]
    held_out = data[:held] if held_out is None else sample_rows(held_out, _HELD_OUT_ROWS, random)
    training: Unconditional
    testing: Unconditional
    if players.is_identity:
        training = testing = Marginals(schema, rows)
    else:
        # A network can learn a group's joint values by heart, so the held-out ones stay apart.
        training = PlayerMarginals(data[held:], players)
        testing = PlayerMarginals(held_out if len(held_out) > 1 else data, players)
    # Shuffled rows stop a player from taking credit for one that it merely resembles.
    shuffled = most if solved_rows is None else min(most, max(solved_rows, 2 * (len(data) - held)))
    pool = torch.cat([data[held:], training.draw(shuffled, random)])
    shuffled_out = testing.draw(min(_HELD_OUT_ROWS, most), random)
    return DistillationData(
        pool=Labelled(pool, label(pool)),
        real=len(data) - held,
        data=data,
        held_out=Labelled(held_out, label(held_out)),
        shuffled_out=Labelled(shuffled_out, label(shuffled_out)),
        schedule=schedule,
    )


def logit_target(target: Target) -> Target:
    """What a surrogate's terms add up to when it is fitted to `target` by cross-entropy."""
    outputs = target.outputs
    if outputs.is_multilabel:
        raise InputError(
            'loss="cross_entropy" needs one label of a multi-label model. Name it with `target`.'
        )
    if outputs.classes is None:
        raise InputError(
            'loss="cross_entropy" needs a classifier. If the model is one, say so with `output=`.'
        )
    if target.is_probability:
        is_binary = len(target.labels) == 1 and outputs.width == 2
        logits = replace(outputs, kind="logit", width=1 if is_binary else outputs.width)
        return Target(logits, target.argument, joint=True)
    if len(target.labels) < outputs.width:
        raise InputError(
            "One of several logits gives no probability. "
            'Drop `target`, or pass scale="probability".'
        )
    return target


def target_columns(targets: Tensor, outputs: int, loss: str) -> Tensor:
    """`[n, outputs]` from a batch's targets. Class indices become one-hot."""
    columns = targets.reshape(len(targets), -1).double()
    if loss == "cross_entropy" and columns.shape[1] == 1 < outputs:
        return (columns == columns.new_tensor(range(outputs))).double()
    if columns.shape[1] != outputs:
        hint = ' For class indices, pass loss="cross_entropy".' if columns.shape[1] == 1 else ""
        shape = list(targets.shape)
        raise InputError(
            f"This NIM has outputs={outputs}, but a batch's targets are {shape}.{hint}"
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


def finite(targets: Tensor) -> Tensor:
    if not targets.isfinite().all():
        raise InputError("A NIM's targets must be finite. Leave out the rows without a label.")
    return targets


def centre_and_spread(targets: Tensor, loss: str) -> tuple[Tensor, Tensor]:
    """The best constant for `[n, outputs]` targets, and the size of what the networks must add."""
    targets = finite(targets)
    if loss == "squared_error":
        return _mean(targets), _variance(targets).sqrt().reshape(1)
    # The slack is for models in half precision.
    is_outside = (targets - 0.5).abs().max() > 0.52
    if is_outside or (targets.shape[1] > 1 and (targets.sum(1) - 1).abs().max() > 0.02):
        raise InputError(
            "Cross-entropy needs probabilities, or class indices from 0 to "
            f"{max(targets.shape[1], 2) - 1}. For more classes, set `outputs` to their number."
        )
    spread = _variance(_logits(targets)).sqrt().reshape(1)
    return _logits(_mean(targets)), spread.clamp(max=_MOST_LOGIT_SPREAD)


def _r_squared(predicted: Tensor, actual: Tensor) -> float:
    error = float((predicted - actual).square().sum(1).mean())
    total = float(_variance(actual))
    return 1 - error / total if total else float(error == 0)


def _variance(values: Tensor) -> Tensor:
    """Of `[n, outputs]`, summed over the outputs."""
    return (values - _mean(values)).square().sum(1).mean()


def _mean(values: Tensor) -> Tensor:
    # Measured from one of them, the mean of equal values has no rounding error.
    return values[0] + (values - values[0]).mean(0)


def _logits(shares: Tensor) -> Tensor:
    if shares.shape[-1] == 1:
        return shares.logit(_LEAST_PROBABILITY)
    logs = shares.clamp(min=_LEAST_PROBABILITY).log()
    return logs - logs.mean(-1, keepdim=True)
