"""What is explained: columns, groups of columns, or regions of an input."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias

import torch
from torch import Tensor

from xai_torch.data import regions
from xai_torch.data.binding import (
    Names,
    by_axis,
    by_groups,
    by_ids,
    by_patches,
    by_superpixels,
    integer_ids,
)
from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, require_count
from xai_torch.models.cuts import LayerSchema

MAX_PLAYERS = 2000


class Players:
    """The parts of an input that are present or absent as a whole, and that results are about.

    Pass one as `players=` to any explainer. For a new kind, subclass it and define `assign`.

    Attributes:
        names: A name for each player, in the order of their ids, or a dict from ids to names.

    Example:
        >>> class Channels(xt.Players):
        ...     def assign(self, shape):
        ...         return torch.arange(shape[0]).view(-1, 1, 1)
        >>> images = torch.rand(20, 3, 4, 4)
        >>> shap = xt.LogicSHAP(lambda x: x.sum((1, 2, 3)), images, players=Channels())
        >>> shap.explain(images[:2]).values.shape
        torch.Size([2, 3])
    """

    names: Names = None

    def assign(self, shape: torch.Size) -> Tensor:
        """Give each element of an input the id of its player.

        Args:
            shape: Of one input, without the batch axis. That of a table is `[columns]`.

        Returns:
            Integers that broadcast to `shape`. Each distinct value is one player.
        """
        raise InputError(f"{type(self).__name__} needs a method `assign(self, shape)`.")

    @staticmethod
    def mask(ids: Any, names: Names = None) -> "Players":
        """Make a player of each value of an integer tensor, like Captum's `feature_mask`.

        Args:
            ids: Integers that broadcast to one input.
            names: One for each distinct id, in ascending order, or a dict from ids to names.

        Returns:
            Players in the order of their ids, by default named `region 0`, `region 1` and so on.
        """
        return _Kind(partial(by_ids, integer_ids(ids), names))

    @staticmethod
    def patches(size: int) -> "Players":
        """Make a player of each square of an image, across all its channels.

        Args:
            size: A square's side in pixels. Those at the right and the lower edge may be smaller.

        Returns:
            Players row by row, named `patch (0, 0)`, `patch (0, 1)` and so on.
        """
        require_count("size", size, 1)
        return _Kind(partial(by_patches, size))

    @staticmethod
    def superpixels(count: int) -> "Players":
        """Make players that follow each image's own edges, by scikit-image's SLIC.

        Args:
            count: The segments of each image.

        Returns:
            Players named `segment 0`, `segment 1` and so on, which differ from image to image.
        """
        require_count("count", count, 1, MAX_PLAYERS)
        return _Kind(partial(by_superpixels, count))

    @staticmethod
    def axis(dim: int, names: Sequence[Any] | None = None, size: int = 1) -> "Players":
        """Make a player of each time step, channel or window.

        Args:
            dim: The axis of a batch: of `[n, time, channels]`, 1 for steps and 2 for channels.
            names: One for each player, or for each index along the axis, such as dates.
            size: The indices in a window. The last may have fewer.

        Returns:
            Players in the axis's order, by default named as in `step 3` or `steps 0-23`.
        """
        require_count("size", size, 1)
        if not isinstance(dim, Integral):
            raise InputError(f"`dim` is the number of an axis, not {dim!r}.")
        return _Kind(partial(by_axis, dim, size, names))

    def _bound(self, schema: Schema) -> Partition:
        return by_ids(self.assign(schema.input_shape), self.names, schema)


PlayersLike: TypeAlias = Players | Partition | Mapping[str, Sequence[str | int]] | None


class _Kind(Players):
    def __init__(self, bind: Callable[[Schema], Partition]) -> None:
        self._bind = bind

    def _bound(self, schema: Schema) -> Partition:
        return self._bind(schema)


def partition_of(players: PlayersLike, schema: Schema) -> Partition:
    """Bind the user's `players=` to the features of a schema."""
    if isinstance(schema, LayerSchema) and not isinstance(players, Partition):
        return schema.bound(players, partition_of)
    if players is None and len(schema.shape) > 1 and len(schema.features) > MAX_PLAYERS:
        return by_ids(*regions.default_regions(schema.shape, schema.axes), schema)
    if players is None:
        return schema.partition
    if isinstance(players, Partition):
        return players
    if isinstance(players, Players):
        partition = players._bound(schema)
    elif isinstance(players, Mapping):
        partition = by_groups(players, schema)
    else:
        raise InputError(
            '`players` is a dict of groups, as in {"income": ["wage", "bonus"]}, or an '
            f"xt.Players such as xt.Players.mask(ids), not a {type(players).__name__}."
        )
    if len(set(partition.names)) < len(partition):
        repeated = next(name for name in partition.names if partition.names.count(name) > 1)
        raise InputError(f"Two players are named {repeated!r}. Rename one.")
    return partition


def shared_players(players: PlayersLike, schema: Schema) -> Partition:
    """For results about all inputs together."""
    schema.require_no_bag("A term for all rows together")
    partition = partition_of(players, schema)
    if partition.varies:
        raise InputError(
            "Superpixels differ from image to image, so no term holds for all images. Use "
            "xt.Players.patches(size), or LogicSHAP.interactions for each image's own."
        )
    return partition


def require_few_players(count: int) -> None:
    if count > MAX_PLAYERS:
        raise InputError(
            f"An input has {count:,} players, and the limit is {MAX_PLAYERS:,}. Join its elements "
            "into fewer with `players=`, such as xt.Players.patches(size) or .axis(dim, size=)."
        )
