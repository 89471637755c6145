"""The target "same decision": a row's class, or its prediction within a tolerance."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.core.game import Game
from xai_torch.data.feature_box import Region
from xai_torch.errors import InputError, require_number, require_type
from xai_torch.models.arithmetic import last_true
from xai_torch.models.box import BlackBox
from xai_torch.models.targets import Target, pick

Link = Callable[[Tensor], Tensor]


class OutputConstraint(NamedTuple):
    """One way to change an outcome: `direction @ sums > limit`, or `>=` if it takes `ties`."""

    direction: tuple[float, ...]
    limit: float
    ties: bool


class Verdict(NamedTuple):
    """A verifier's answer for one output constraint in one region.

    Attributes:
        region: A part with one outcome that may meet the constraint. None if none is known.
        is_sure: Whether that part certainly does, or without one, that nothing does.
        is_guess: Whether other points may meet it even if that part does not.
    """

    region: Region | None
    is_sure: bool
    nodes: int = 1
    is_guess: bool = False


class Verifier(Protocol):
    """What a family of models must answer to have proofs. It knows nothing of rules or players.

    Attributes:
        features: Those that the model may read.
        is_worst: Whether a verdict's region is one point, the nearest to the constraint that is
            known. Otherwise it is a part in which the model does not change.
    """

    features: list[int]
    is_worst: bool

    @property
    def link(self) -> Link:
        """From the sums that constraints speak of to the model's outputs."""
        ...

    def verify(self, region: Region, constraint: OutputConstraint, budget: int) -> Verdict:
        """Can a point of the region meet the constraint? It may take `budget` search nodes."""
        ...


class SameDecision(Target):
    """1 where a masked input gets its row's decision, else 0. A game's value is then a precision.

    It has no public methods: pass it as a `Game`'s `target`.

    Args:
        box: What `wrap` returns.
        target: A regressor's output. A classifier keeps each row's predicted class.
        tolerance: How far a regressor's prediction may move.

    Example:
        >>> box = xt.wrap(model, X)
        >>> game = xt.Game(box, target=xt.SameDecision(box), data=X)
        >>> game(X[:1], [[True, True, True, True], [False, False, False, False]]).tolist()
        [[1.0, 0...]]
    """

    def __init__(self, box: BlackBox, target: Any = None, tolerance: float | None = None) -> None:
        require_type("box", box, BlackBox, "a model from `xt.wrap`")
        if box.outputs.is_multilabel:
            raise InputError(
                "A multi-label model makes a decision for each label. For one of them, use "
                "`PAXp(model, data, target=label).precision`."
            )
        if box.classes is None:
            require_number("tolerance", tolerance, "[0, inf)")
        elif tolerance is not None:
            box.outputs.require_settled()
            raise InputError(
                "`tolerance` is for regressors. A classifier's reason keeps its class."
            )
        super().__init__(box.outputs, target)
        self.tolerance = tolerance
        self.reads_decisions = tolerance is None
        # The sum that decides, where there is one.
        self.column = 0 if tolerance is None else self.index or 0

    def references(self, raw: Tensor, decisions: Tensor, target: Any = None) -> Tensor:
        """`[rows, 2]` each row's outcome, and the column that `read` compares with it."""
        columns = self.targets(decisions, target)
        if self.tolerance is None:
            return torch.stack([decisions, torch.zeros_like(decisions)], 1)
        return torch.stack([pick(raw, columns), columns], 1)

    def read(self, raw: Tensor, targets: Tensor) -> Tensor:
        """`[rows, draws]` from decisions or outputs, and the rows' `references`. NaN stays."""
        outcomes = pick(raw, targets[:, 1].long())
        return self.agree(outcomes, targets[:, :1]).double().where(~outcomes.isnan(), torch.nan)

    def outcomes(self, game: Game, inputs: Tensor, where: Tensor | None = None) -> Tensor:
        """`[...]` the *outcome* of encoded inputs: a class index, or a regressor's prediction."""
        if self.tolerance is None:
            return game.decisions(inputs, where)
        return game.evaluate(inputs, where)[..., self.column]

    def outcomes_of(self, raw: Tensor) -> Tensor:
        """`[...]` the same from raw outputs."""
        return self.outputs.top_class(raw) if self.tolerance is None else raw[..., self.column]

    def agree(self, outcomes: Tensor, others: Tensor) -> Tensor:
        """Whether outcomes count as the same decision."""
        if self.tolerance is None:
            return outcomes == others
        return (outcomes - others).abs() <= self.tolerance

    def closeness(self, raw: Tensor, outcomes: Tensor) -> Tensor:
        """`[rows, draws]` how firmly raw outputs keep each row's outcome. It guides searches."""
        if self.tolerance is None:
            return pick(self.outputs.probabilities(raw), outcomes)
        return -(raw[..., self.column] - outcomes[:, None]).abs()

    def decoded(self, outcomes: Tensor) -> NDArray[Any]:
        """Outcomes as the user knows them."""
        return self.outputs.labels(outcomes) if self.tolerance is None else outcomes.cpu().numpy()

    @property
    def has_one_sum(self) -> bool:
        """Whether one of the model's sums decides, and not the greatest of several."""
        return self.tolerance is not None or self.outputs.width == 1

    def window(self, outcomes: Tensor, link: Link) -> tuple[Tensor, Tensor]:
        """With one sum and a link that keeps its order, outcomes hold if `floor < sum <= top`."""
        outcomes = outcomes.cpu().double()
        tolerance = self.tolerance or 0.0

        def excess(sums: Tensor) -> Tensor:
            return self.outcomes_of(link(sums[:, None].expand(-1, self.outputs.width))) - outcomes

        floor = last_true(lambda sums: excess(sums) < -tolerance, outcomes)
        top = last_true(lambda sums: excess(sums) <= tolerance, outcomes)
        return floor, top.masked_fill(top == torch.finfo(top.dtype).max, torch.inf)

    def constraints(self, outcomes: Tensor, link: Link) -> list[list[OutputConstraint]]:
        """For each outcome, all ways to change it."""
        axes = np.eye(self.outputs.width)
        if not self.has_one_sum and self.outputs.cutoff is not None:
            crossings = self._cutoff_crossings(link)
            return [[crossings[outcome]] for outcome in outcomes.tolist()]
        if not self.has_one_sum:
            # Of equal scores, the first class wins.
            ways = {
                winner: [
                    OutputConstraint(tuple(axes[rival] - axes[winner]), 0.0, rival < winner)
                    for rival in range(len(axes))
                    if rival != winner
                ]
                for winner in set(outcomes.tolist())
            }
            return [ways[winner] for winner in outcomes.tolist()]
        up, down = tuple(axes[self.column]), tuple(-axes[self.column])
        found = []
        for floor, top in torch.stack(self.window(outcomes, link), 1).tolist():
            both = OutputConstraint(down, -floor, True), OutputConstraint(up, top, False)
            found.append([constraint for constraint in both if constraint.limit < np.inf])
        return found

    def _cutoff_crossings(self, link: Link) -> tuple[OutputConstraint, OutputConstraint]:
        """With a sum for each of two classes, how to leave the first class, and the second."""
        direction = torch.tensor(self.outputs.cutoff_boundary()[0], device="cpu").double()
        # Sums that lie one unit along the direction.
        unit = direction / direction.square().sum()

        def is_first(scores: Tensor) -> Tensor:
            return self.outputs.top_class(link(scores[:, None] * unit)) == 0

        limit = float(last_true(is_first, unit[:1]))
        up = OutputConstraint(tuple(direction.tolist()), limit, False)
        return up, OutputConstraint(tuple((-direction).tolist()), -limit, True)


def decision_of(game: Game) -> SameDecision:
    """The target of a game of reasons."""
    assert isinstance(game.target, SameDecision)
    return game.target
