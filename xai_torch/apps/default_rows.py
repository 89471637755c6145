"""The rows that a report explains unless it is given some."""

from collections import Counter

import torch
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.errors import InputError

VARIED_ROWS, MOST_ROWS = 5, 20_000


def every_row(game: Game, rows: Tensor) -> list[int]:
    """The positions of all possible rows."""
    if len(rows) > MOST_ROWS:
        raise InputError(
            f"A report holds up to {MOST_ROWS:,} rows, and the table has {len(rows):,}. Give it a "
            "part of the table, or explain them all with `xai-torch batch`."
        )
    game.rules.possible_rows(rows, "data")
    positions: list[int] = game.rules.obeyed(rows).nonzero()[:, 0].tolist()
    return positions


def varied_rows(game: Game, rows: Tensor) -> list[int]:
    """The positions of a few possible rows, spread over the model's scores and rarest classes."""
    possible, _ = game.rules.possible_rows(rows, "data")
    # Every row is scored, as any sample can miss a class that is rare enough.
    raw, decisions = game.table_outputs(possible)
    target = game.target
    scores = target.read(raw, target.targets(decisions))
    order = (scores + 2 * decisions if target.index is None else scores).argsort(stable=True)
    shares = torch.linspace(0.03, 0.97, VARIED_ROWS, device="cpu").tolist()
    ranks = [int(share * len(order)) for share in shares]
    if game.box.classes is not None:
        ranks = _with_rare_classes(ranks, decisions[order].tolist(), target.index)
    candidates = game.rules.obeyed(rows).nonzero()[:, 0]
    return candidates[order[sorted(set(ranks))]].tolist()


def _with_rare_classes(ranks: list[int], classes: list[int], target: int | None) -> list[int]:
    """`ranks` in the rows, which are sorted as `classes` is, with a place for each class."""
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
