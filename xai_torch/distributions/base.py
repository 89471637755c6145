"""What an absent player becomes, and the distributions that are made of real rows."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.devices import to_device
from xai_torch.distributions.draws import stream_from
from xai_torch.errors import InputError
from xai_torch.wording import counted

Background: TypeAlias = Tensor | Callable[[Tensor, Tensor], Tensor]
"""Values for absent features: `[draws, d]` or `[u, draws, d]`, or a function that gives the
latter from `[u, d]` rows and which of their features are present."""


class Distribution:
    """What an absent player becomes. Subclass it, define `sample`, and pass it as `distribution=`.

    Each row and mask gets a call of its own, in which `x` is that row, once for each draw. The
    generator starts alike in all of them, so a row's answer depends on no other row.

    Attributes:
        is_conditional: Set it to False if `sample` reads neither the values of `x` nor `mask`.
            One call then serves all rows and masks, which is much faster.

    Example:
        >>> class Noise(xt.Distribution):
        ...     def sample(self, x, mask, generator):
        ...         return torch.randn(x.shape, generator=generator, device=x.device)
        >>> data = torch.randn(50, 3)
        >>> shap = xt.LogicSHAP(lambda x: x.prod(1), data, distribution=Noise())
        >>> shap.explain(data[:2]).values.shape
        torch.Size([2, 3])
    """

    is_conditional = True
    # One draw is all of it.
    is_constant = False

    @property
    def description(self) -> str:
        """What completes "Absent players take ..." in a result's notes."""
        return f"draws from {type(self).__name__}"

    def sample(self, x: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
        """Draw values for the absent elements of each input.

        Args:
            x: `[n, ...]` inputs in their own shape. A table is encoded, as by `Schema.encode`:
                float64, with a category as the code of its level and NaN for a missing value.
            mask: In the same shape, True where an element is present.
            generator: The only source of randomness to use, on the device of `x`.

        Returns:
            One draw for each input, in the shape of `x`. Present elements are ignored.
        """
        raise InputError(
            f"{type(self).__name__} needs a method `sample(self, x, mask, generator)`."
        )

    def background(
        self, schema: Schema, count: int, random: np.random.Generator, device: torch.device
    ) -> Background:
        """Fix the random numbers of `count` draws. Override it to draw for many masks at once.

        Args:
            schema: Of the model's inputs, which are `d` encoded features here.
            count: The number of draws.
            random: The seeded source of those numbers.
            device: The model's.

        Returns:
            `[count, d]` draws, or a function that gives `[u, count, d]` from `[u, d]` rows and
            which of their features are present.
        """
        seed = int(random.integers(2**63))
        if self.is_conditional:
            return partial(self._each_in_turn, schema, count, seed)
        rows = torch.zeros(count, len(schema.features), dtype=torch.float64, device=device)
        return completed(self, schema, rows, rows.bool(), seed)

    def _each_in_turn(
        self, schema: Schema, count: int, seed: int, rows: Tensor, present: Tensor
    ) -> Tensor:
        # In one call for all, a draw would depend on its place in the batch.
        samples = rows.new_empty(len(rows), count, rows.shape[1], dtype=schema.dtype)
        inputs = rows.to(schema.dtype).reshape(len(rows), 1, *schema.shape)
        masks = present.reshape(inputs.shape)
        shape = (count, *schema.shape)
        for unit in range(len(rows)):
            x, mask = inputs[unit].expand(shape), masks[unit].expand(shape)
            samples[unit] = _sampled(self, x, mask, seed)
        require_valid(type(self).__name__, schema, samples, present[:, None])
        return samples


def completed(
    distribution: Distribution, schema: Schema, rows: Tensor, present: Tensor, seed: int
) -> Tensor:
    """`[n, d]` one independent draw for each row, from one call of `sample`."""
    x = rows.to(schema.dtype).reshape(len(rows), *schema.shape)
    samples = _sampled(distribution, x, present.reshape(x.shape), seed).double()
    require_valid(type(distribution).__name__, schema, samples, present)
    return samples


def _sampled(distribution: Distribution, x: Tensor, mask: Tensor, seed: int) -> Tensor:
    generator = torch.Generator(x.device if x.is_cuda else "cpu").manual_seed(seed)
    # The user's code may write into its arguments.
    layout = torch.contiguous_format
    samples = distribution.sample(
        x.clone(memory_format=layout), mask.clone(memory_format=layout), generator
    )
    if not isinstance(samples, Tensor | np.ndarray) or samples.shape != x.shape:
        found = list(samples.shape) if hasattr(samples, "shape") else type(samples).__name__
        raise InputError(
            f"{type(distribution).__name__}.sample must return a tensor in the shape of `x`, "
            f"{list(x.shape)}, not {found}."
        )
    return torch.as_tensor(samples, device=x.device).flatten(1)


def require_valid(source: str, schema: Schema, samples: Tensor, present: Tensor) -> None:
    """Refuse an absent feature's value that no input can have."""
    is_wrong = samples.isinf()
    if schema.dtype == torch.float64:
        levels = to_device(np.array([len(one.all_levels) for one in schema.features]), samples)
        is_code = (samples % 1 == 0) & (samples >= 0) & (samples < levels)
        is_wrong |= (levels > 0) & ~is_code & ~samples.isnan()
        if schema.one_hot is None:
            is_wrong |= schema.cannot_hold(samples)
    elif schema.is_bytes:
        is_wrong |= schema.cannot_hold(samples.round())
    is_wrong &= ~present
    if is_wrong.any():
        name = schema.features[int(is_wrong.nonzero()[0, -1])].name
        raise InputError(
            f"{source} gave {float(samples.expand_as(is_wrong)[is_wrong][0]):g} for {name!r}. A "
            "number must be finite, that of an integer tensor fit its dtype, and a category the "
            "code of a level, as `schema.encode` gives it."
        )


class Unconditional(Distribution):
    """A distribution whose draws depend on neither the row nor the mask."""

    is_conditional = False

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        """`[count, d]` independent draws."""
        raise NotImplementedError

    def sample(self, x: Tensor, mask: Tensor, generator: torch.Generator) -> Tensor:
        return self.draw(len(x), stream_from(generator)).reshape(x.shape)

    def background(
        self, schema: Schema, count: int, random: np.random.Generator, device: torch.device
    ) -> Tensor:
        return self.draw(count, random)


class Rows(Unconditional):
    """All absent players come together from one real row."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    @property
    def description(self) -> str:
        return f"their values together from one of {counted(len(self.rows), 'real input')}"

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        return self.rows[to_device(self.positions(count, random), self.rows)]

    def positions(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Those of the rows that `draw` gives."""
        return random.integers(len(self.rows), size=count)


class PlayerMarginals(Unconditional):
    """Each player comes from a real row of its own: the product of the players' marginals."""

    description = "values from the data, each from a row of its own"

    def __init__(self, rows: Tensor, players: Partition) -> None:
        self.rows = rows
        self.players = players

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        players = self.players
        # What bypasses a hidden layer is drawn like one more player.
        if players.has_bypass:
            players = Partition([*players.names, "bypass"], players.ids)
        chosen = random.integers(len(self.rows), size=(count, len(players)))
        return self.rows.gather(0, players.expand(to_device(chosen, self.rows)))


def snapshot(option: Any) -> Any:
    """An explainer's option, safe from what the caller does to it later, unless it is code."""
    if callable(option) or isinstance(option, Distribution):
        return option
    return deepcopy(option.detach() if isinstance(option, Tensor) else option)
