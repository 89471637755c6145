"""What is explained: columns, groups of columns, or regions of an input."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xai_torch.data.partition import Partition
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, listing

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

    names: Sequence[str] | Mapping[int, str] | None = None

    def assign(self, shape: torch.Size) -> Tensor:
        """Give each element of an input the id of its player.

        Args:
            shape: Of one input, without the batch axis. That of a table is `[columns]`.

        Returns:
            Integers that broadcast to `shape`. Each distinct value is one player.
        """
        raise InputError(f"{type(self).__name__} needs a method `assign(self, shape)`.")

    @staticmethod
    def mask(ids: Any, names: Sequence[str] | Mapping[int, str] | None = None) -> "Players":
        """Make a player of each value of an integer tensor, like Captum's `feature_mask`.

        Args:
            ids: Integers that broadcast to one input.
            names: One for each distinct id, in ascending order, or a dict from ids to names.

        Returns:
            Players in the order of their ids, by default named `region 0`, `region 1` and so on.
        """
        return _Mask(_integers(ids), names)


PlayersLike: TypeAlias = Players | Partition | Mapping[str, Sequence[str | int]] | None


class _Mask(Players):
    def __init__(self, ids: Tensor, names: Sequence[str] | Mapping[int, str] | None) -> None:
        self._ids = ids
        self.names = names

    def assign(self, shape: torch.Size) -> Tensor:
        return self._ids


def partition_of(players: PlayersLike, schema: Schema) -> Partition:
    """Bind the user's `players=` to the features of a schema."""
    if players is None:
        return schema.partition
    if isinstance(players, Partition):
        return players
    if isinstance(players, Players):
        partition = _assigned(players, schema)
    elif isinstance(players, Mapping):
        partition = _grouped(players, schema)
    else:
        raise InputError(
            '`players` is a dict of groups, as in {"income": ["wage", "bonus"]}, or an '
            f"xt.Players such as xt.Players.mask(ids), not a {type(players).__name__}."
        )
    if len(set(partition.names)) < len(partition):
        repeated = next(name for name in partition.names if partition.names.count(name) > 1)
        raise InputError(f"Two players are named {repeated!r}. Rename one.")
    return partition


def _integers(ids: Any) -> Tensor:
    cells = np.array(ids.detach().cpu() if isinstance(ids, Tensor) else ids, copy=None)
    if cells.dtype.kind not in "iub":
        raise InputError(f"The ids of players must be integers, not {cells.dtype}.")
    return torch.from_numpy(cells.astype(np.int64))


def _assigned(players: Players, schema: Schema) -> Partition:
    given = _integers(players.assign(schema.input_shape))
    try:
        # A leading axis of 1 is the batch's.
        cells = given.broadcast_to(1, *schema.input_shape).flatten().numpy()
    except RuntimeError:
        raise InputError(
            f"The ids of players have the shape {list(given.shape)}, which does not broadcast to "
            f"that of one input, {list(schema.input_shape)}."
        ) from None
    names = {} if players.names is None else players.names
    if not isinstance(names, Mapping):
        every = np.unique(cells).tolist()
        if isinstance(names, str) or len(names) != len(every):
            raise InputError(f"There are {len(every):,} players, so `names` must list as many.")
        names = dict(zip(every, names, strict=True))
    distinct, ids = np.unique(schema.ids_of_features(cells), return_inverse=True)
    return Partition([str(names.get(one, f"region {one}")) for one in distinct.tolist()], ids)


def _grouped(groups: Mapping[str, Sequence[str | int]], schema: Schema) -> Partition:
    """Each group stands where its first column does."""
    group_of: dict[int, str] = {}
    for group, columns in groups.items():
        if isinstance(columns, str | int) or not len(columns):
            raise InputError(f"The group {group!r} needs a list of columns, not {columns!r}.")
        for j in schema.features_named(f"The group {group!r}", columns):
            if group_of.setdefault(j, group) != group:
                both = listing(map(repr, (group_of[j], group)))
                raise InputError(f"{schema.features[j].name!r} is in two groups: {both}.")
    keys = [(j in group_of, group_of.get(j, name)) for j, name in enumerate(schema.names)]
    player_of = {key: player for player, key in enumerate(dict.fromkeys(keys))}
    ids = np.array([player_of[key] for key in keys])
    return Partition([str(name) for _, name in player_of], ids)


def require_few_players(count: int) -> None:
    if count > MAX_PLAYERS:
        raise InputError(
            f"An input has {count:,} players, and the limit is {MAX_PLAYERS:,}. Join its elements "
            "into fewer with `players=`, such as xt.Players.mask(ids)."
        )


def require_few_elements(players: PlayersLike, data: Any) -> None:
    """Refuse a large image without `players=` before a costly model is tried on it."""
    if players is None and isinstance(data, Tensor) and data.ndim > 2:
        require_few_players(data.shape[1:].numel())
