"""What-if for a text, an image or a sequence: the model's own answers with some players hidden.

Shapley values do not add up to those answers, so a page offers only the ones that were computed.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.devices import to_device
from xai_torch.distributions.base import Background
from xai_torch.distributions.baseline import Baseline, mean_row
from xai_torch.distributions.draws import stream
from xai_torch.shapley.explainer import LogicSHAP
from xai_torch.shapley.result import Attribution
from xai_torch.viz.aggregates import Switches
from xai_torch.viz.findings import PLAIN_ROWS

_FEWEST, _MOST, _MOST_REGIONS = 4, 8, 6
# The switches take about one call for so many of the Shapley values.
CALLS_A_CALL = 8


def switches_of(
    game: Game,
    row: Tensor,
    background: Background,
    order: Sequence[int],
    calls: int,
    hiding: str,
    has_singles: bool = False,
) -> Switches:
    """Every combination of the first players in `order`, as many as about `calls` allow.

    Args:
        row: `[d]`, whose hidden players come from the one draw of `background`.
        has_singles: Whether each other player is also hidden alone.
    """
    count = min(max(int(math.log2(max(calls, 1))), _FEWEST), _MOST)
    leaders, others = sorted(order[:count]), sorted(order[count:]) if has_singles else []
    hidden = [
        [player for place, player in enumerate(leaders) if number >> place & 1]
        for number in range(2 ** len(leaders))
    ]
    hidden += [[player] for player in others]
    masks = np.ones((len(hidden), len(game.players)), bool)
    for mask, players in zip(masks, hidden, strict=True):
        mask[players] = False
    present = to_device(masks, row)

    def step(units: Tensor) -> Tensor:
        inputs = game.masked(row.expand(len(units), -1), present[units], background)
        raw, decisions = game.predictions(inputs[:, 0])
        return torch.cat([raw, decisions[:, None]], 1)

    answers = game.map(step, len(hidden))
    raw, decisions = answers[:, :-1], answers[:, -1].long()
    # The first hides nothing, and so says which class is shown.
    scores = game.target.read(raw, game.target.targets(decisions[:1]).expand(len(raw)))
    labels = None if game.box.classes is None else game.box.outputs.labels(decisions).tolist()
    names = {player: game.players.names[player] for player in [*leaders, *others]}
    return Switches(hiding, names, len(leaders), hidden, scores.tolist(), labels)


def region_switches(
    game: Game, shap: LogicSHAP, shapley: Attribution, data: Tensor
) -> list[Switches]:
    """For the images or sequences that get pictures."""
    schema, baseline = game.box.schema, shap._game.distribution
    if schema.axes is None or schema.is_hidden or game.rules or shap._membership:
        return []
    if not isinstance(baseline, Baseline):
        # One fixed input gives an exact answer, where real ones would give an average of a few.
        baseline = Baseline(mean_row(schema, data), f"the values of the mean {schema.axes.noun}")
    background = baseline.background(schema, 1, stream(0, "switches"), game.box.device)
    calls = min(shap._solver.estimator.calls // CALLS_A_CALL, 2**_MOST_REGIONS)
    found = []
    for row in shapley[:PLAIN_ROWS]:
        order = row.values.abs().argsort(descending=True, stable=True).tolist()
        hiding, own = (
            f"its elements then take {baseline.description}",
            game.using(players=row.players),
        )
        found.append(switches_of(own, row.rows, background, order, calls, hiding))
    return found
