"""The rows that a report explains unless it is given some."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.data.layouts import Table
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.targets import Target
from xai_torch.rules.values import ValueRules

VARIED_ROWS = 5


def varied_rows(box: BlackBox, table: Table, rules: ValueRules, target: Any) -> list[int]:
    """The positions of a few possible rows, spread over the model's scores, with its rarest classes among them."""
    rows = encode(box, table)
    rules.possible_rows(rows, "data")
    candidates = rules.obeyed(rows).nonzero()[:, 0]
    readout = Target(box.outputs, target, "raw" if box.classes is None else "probability")
    evaluator = Game(box)

    def scored(units: Tensor) -> Tensor:
        raw, decisions = evaluator.predictions(rows[candidates[units]])
        return torch.stack([readout.read(raw, readout.targets(decisions)), decisions.double()], 1)

    # Every row is scored, as any sample can miss a class that is rare enough.
    table_scores = evaluator.map(scored, len(candidates))
    scores, decisions = table_scores[:, 0], table_scores[:, 1].long()
    order = (scores + 2 * decisions if readout.index is None else scores).argsort(stable=True)
    ranks = [
        int(share * len(order))
        for share in torch.linspace(0.03, 0.97, VARIED_ROWS, device="cpu").tolist()
    ]
    if box.classes is not None:
        ranks = _with_rare_classes(ranks, decisions[order].tolist(), readout.index)
    return candidates[order[sorted(set(ranks))]].tolist()


def _with_rare_classes(ranks: list[int], classes: list[int], target: int | None) -> list[int]:
    """`ranks` in the sorted rows, whose predicted `classes` are given, with places handed to classes that lack one."""
    counts, ranks = Counter(classes), list(ranks)
    if target is not None and target not in counts:
        # A rare class may never be the likeliest. Its nearest row stands for it.
        ranks[-1] = len(classes) - 1
    elif target is not None and len(counts) == 1:
        ranks[0] = 0
    commonest, *others = [label for label, _ in counts.most_common()]
    priorities = [target, commonest, *reversed(others)]
    wanted = [label for label in dict.fromkeys(priorities) if label in counts]
    # The last place is taken if the target is never predicted.
    places = range(len(ranks) if target is None or target in counts else len(ranks) - 1)
    wanted = wanted[: len(places)]
    for label in wanted:
        shown = Counter(classes[rank] for rank in ranks)
        if label in shown:
            continue
        members = [rank for rank, other in enumerate(classes) if other == label]
        median = members[len(members) // 2]
        spare = [
            i for i in places if shown[classes[ranks[i]]] > 1 or classes[ranks[i]] not in wanted
        ]
        ranks[min((abs(ranks[i] - median), i) for i in spare)[1]] = median
    return ranks
