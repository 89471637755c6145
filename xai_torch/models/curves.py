"""What a wrapper does to a converted model's outputs, such as calibrating them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from xai_torch.models.arithmetic import LINKS, shares

Step = tuple[str, Tensor]
"""A name in `LINKS` or `STEPS`, and its constants, which have a last axis for the outputs."""


def _interpolated(x: Tensor, knots: Tensor) -> Tensor:
    """Piecewise linear through `[2, knots, outputs]`, and level beyond them."""
    xs, ys = knots
    x = x.clamp(xs[0], xs[-1])
    flat = x.reshape(-1, x.shape[-1])
    upper = torch.searchsorted(xs.T.contiguous(), flat.T.contiguous()).T.clamp(1, len(xs) - 1)
    x0, x1, y0, y1 = (part.gather(0, upper - back) for part in (xs, ys) for back in (1, 0))
    share = (flat - x0) / (x1 - x0).where(x1 > x0, 1.0)
    # Rounding must not lift a point above the next knot, or the order would break.
    return torch.minimum(y0 + share * (y1 - y0), y1).reshape(x.shape)


def _log_odds(x: Tensor, least: Tensor) -> Tensor:
    x = x.clamp(0, 1)
    return (x + least).log() - (1 - x + least).log()


def _box_cox_inverse(x: Tensor, power: Tensor) -> Tensor:
    return torch.where(power == 0, x, (power * x).log1p() / power.where(power != 0, 1.0)).exp()


def _yeo_johnson_inverse(x: Tensor, power: Tensor) -> Tensor:
    above = _box_cox_inverse(x.clamp(min=0), power)
    return above - _box_cox_inverse(-x.where(x < 0, 0.0), 2 - power)


STEPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "affine": lambda x, line: line[0] * x + line[1],
    "power": torch.pow,
    "interpolate": _interpolated,
    "box_cox": _box_cox_inverse,
    "yeo_johnson": _yeo_johnson_inverse,
    "log": lambda x, _: x.log(),
    "logit": _log_odds,
    "sinh": lambda x, _: x.sinh(),
    "normal_cdf": lambda x, _: torch.special.ndtr(x),
    "softmax": lambda x, _: x.softmax(-1),
    "shares": lambda x, _: shares(x),
    "last": lambda x, _: x[..., -1:],
}


def step(name: str, *constants: object) -> Step:
    return name, torch.from_numpy(np.array(constants, np.float64))


def keeps_order(one: Step) -> bool:
    """Whether a step keeps the order of one output's values, or else which output is greatest."""
    name, constants = one
    if name == "affine":
        return bool((constants[0] > 0).all())
    if name == "power":
        return bool((constants % 2 == 1).all())
    if name == "yeo_johnson":
        return bool(((constants >= 0) & (constants <= 2)).all())
    return not (name.endswith("shares") or name in ("box_cox", "last"))


class Curve(nn.Module):
    """A link of several steps, from `[..., outputs]`."""

    def __init__(self, steps: Sequence[Step]) -> None:
        super().__init__()
        self.names = [name for name, _ in steps]
        for i, (_, constants) in enumerate(steps):
            self.register_buffer(f"constants_{i}", constants.clone())

    @property
    def steps(self) -> list[Step]:
        return list(zip(self.names, self._buffers.values(), strict=True))  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        for name, constants in self.steps:
            x = LINKS[name](x) if name in LINKS else STEPS[name](x, constants)
        return x


def link_function(link: str | Curve) -> Callable[[Tensor], Tensor]:
    """A converted model's link is a name in `LINKS`, or a curve that keeps the order."""
    return LINKS[link] if isinstance(link, str) else link
