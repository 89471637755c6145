"""Leaves out the columns that no tree tests.

On a wide table those are most, and drawing and masking them would take far longer than the trees.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.data.partition import Partition
from xai_torch.data.schema import coded
from xai_torch.devices import to_device
from xai_torch.distributions.marginals import Marginals
from xai_torch.models.box import BlackBox
from xai_torch.models.trees import TreeEnsemble

# Fewer cost less to mask than to leave out.
_MANY_UNUSED = 64


def narrowed(game: Game) -> tuple[Game, Tensor | slice]:
    """The same game on fewer columns, and those. Where that gains nothing, the game and all.

    It has the same players and progress bar, but counts its own calls. Its distribution is None
    unless the game's is the data's marginals.
    """
    box, trees = game.box, game.box.core
    if not isinstance(trees, TreeEnsemble) or game.rules:
        return game, slice(None)
    tested = sorted(trees.used_features)
    if not 0 < len(tested) <= len(box.schema.features) - _MANY_UNUSED:
        return game, slice(None)
    columns = to_device(np.array(tested), trees.feature)
    schema = coded(replace(box.schema, features=tuple(box.schema.features[j] for j in tested)))
    marginals = game.distribution
    narrow = game.using(
        box=BlackBox(schema, _on_columns(trees, columns), box.outputs, box.name, box.device),
        players=Partition(game.players.names, game.players.ids[tested]),
        distribution=marginals.among(schema, columns) if type(marginals) is Marginals else None,
    )
    narrow._bar = game._bar
    return narrow, columns


def _on_columns(trees: TreeEnsemble, columns: Tensor) -> TreeEnsemble:
    # A leaf names a feature too, and any will do.
    places = torch.searchsorted(columns, trees.feature).clamp(max=len(columns) - 1)
    buffers = dict(trees.named_buffers())
    buffers |= {"feature": places, "level_counts": trees.level_counts[columns]}
    narrow = TreeEnsemble.from_buffers(buffers, trees.divisor, trees.link_name)
    narrow.batch_size = trees.batch_size
    return narrow
