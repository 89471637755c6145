"""The arguments of `PAXp` that name players or columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from xai_torch.abductive.actions import Limits
from xai_torch.abductive.scales import level_positions
from xai_torch.core.game import Game
from xai_torch.data.elements import own_name
from xai_torch.errors import InputError, listing, require_list, require_number


def players_named(argument: str, chosen: Any, game: Game) -> list[int]:
    """The players that an argument names, in order."""
    names, columns = game.players.names, game.box.schema.names
    chosen = _names(argument, chosen, game)
    for name in chosen:
        if name not in names and name in columns:
            group = names[game.players.ids[columns.index(name)]]
            raise InputError(
                f"{argument} names {name!r}, which is in the group {group!r}. Name the group, or "
                "take the column out of it."
            )
    if unknown := [repr(name) for name in chosen if name not in names]:
        noun = game.players.noun
        raise InputError(
            f"{argument} names {listing(unknown)}, which is no {noun}. {noun.capitalize()}s: "
            f"{listing(names)}."
        )
    return sorted(set(map(names.index, chosen)))


def costs_of(costs: Any, game: Game) -> list[float]:
    """A number for each player."""
    names = game.players.names
    if costs is None:
        return [1.0] * len(names)
    if isinstance(costs, Mapping | pd.Series):
        given = {own_name(str(name), names): cost for name, cost in costs.items()}
        players_named("costs", list(given), game)
        costs = [given.get(name, 1) for name in names]
    if isinstance(costs, Tensor | np.ndarray):
        costs = costs.tolist()
    if not isinstance(costs, list | tuple) or len(costs) != len(names):
        players = f"{len(names)} {game.players.noun}s"
        raise InputError(f"costs needs a number for each of the {players}, or a dict by name.")
    for name, cost in zip(names, costs, strict=True):
        require_number(f"The cost of {name!r}", cost, "[0, inf)")
    return list(map(float, costs))


def limits_of(
    game: Game,
    costs: list[float],
    fixed: Any = (),
    increase: Any = (),
    decrease: Any = (),
    plausible: bool = True,
) -> Limits:
    """The arguments of `PAXp.contrast`, checked against each other."""
    if not isinstance(plausible, bool | np.bool_):
        raise InputError(f"plausible is True or False, not {plausible!r}.")
    held = players_named("fixed", fixed, game)
    rising = _ordered_features("increase", increase, game)
    falling = _ordered_features("decrease", decrease, game)
    for j in rising + falling:
        name = game.box.schema.names[j]
        if j in rising and j in falling:
            raise InputError(
                f"{name!r} is in both `increase` and `decrease`. To let it move either way, name "
                "it in neither. To hold it, name it in `fixed`."
            )
        if game.players.ids[j] in held:
            argument = "increase" if j in rising else "decrease"
            raise InputError(
                f"{name!r} is both `fixed` and in `{argument}`, so it may and may not change. "
                "Take it out of one."
            )
    return Limits(held, rising, falling, costs, bool(plausible))


def _ordered_features(argument: str, chosen: Any, game: Game) -> list[int]:
    """The features that an argument names, by themselves or by their group."""
    schema, players = game.box.schema, game.players
    if len(schema.shape) > 1 and not players.is_identity and _names(argument, chosen, game):
        raise InputError(f"`{argument}` is for columns. A region has no one value to move.")
    features = set[int]()
    for name in _names(argument, chosen, game):
        if name in schema.names:
            features.add(schema.names.index(name))
        else:
            features.update(players.features[players_named(argument, name, game)[0]])
    for j in features:
        if schema.features[j].levels is not None and level_positions(schema, j) is None:
            raise InputError(
                f"{argument} names {schema.names[j]!r}, whose levels have no order. Give the "
                "column a `pd.CategoricalDtype(levels, ordered=True)`, or forbid levels by `rules`."
            )
    return sorted(features)


def _names(argument: str, chosen: Any, game: Game) -> list[str]:
    """Without the columns that the model never reads, as nothing changes those."""
    if isinstance(chosen, Mapping):
        raise InputError(f"`{argument}` is a list of names, not a dict.")
    if chosen is None:
        return []
    unread = set(game.box.schema.ignored) - set(game.players.names)
    chosen = [chosen] if np.isscalar(chosen) else chosen
    require_list(argument, chosen, "names")
    names = map(str, chosen)
    columns = game.box.schema.names
    return [own_name(name, columns) for name in names if name not in unread]
