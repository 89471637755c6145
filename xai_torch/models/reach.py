"""Which of a table's columns get through all of a pipeline's steps."""

import warnings
from typing import Any, NamedTuple

from sklearn import preprocessing
from sklearn.feature_selection import SelectorMixin

from xai_torch.models.host import members_of, parts_of
from xai_torch.models.lowering.steps import Lane, Tracer

_COLUMN_BY_COLUMN = (
    preprocessing.PowerTransformer,
    preprocessing.QuantileTransformer,
    preprocessing.Binarizer,
)


class Reach(NamedTuple):
    """Positions of columns. Those in neither set are dropped by some step.

    Attributes:
        read: They reach an estimator that is fitted on them.
        unknown: They enter code that cannot be followed, so only a trial can tell.
    """

    read: set[int]
    unknown: set[int]


def reach_of(estimator: Any, sample: Any) -> Reach:
    """`sample` is a few rows as the estimator takes them."""
    follower, width = _Follower(), sample.shape[1]
    try:
        with warnings.catch_warnings(action="ignore"):
            follower.run(estimator, [Lane(j) for j in range(width)], sample)
    except Exception:
        # Other people's code runs here.
        return Reach(set(), set(range(width)))
    return Reach(follower.read - {-1}, follower.unknown - follower.read - {-1})


def hands_table_on(estimator: Any) -> list[Any]:
    """scikit-learn's ensembles hand the table to their members, and only a stack with `passthrough` reads it too."""
    is_plain = type(estimator).__module__.startswith("sklearn.") and not getattr(
        estimator, "passthrough", False
    )
    return members_of(estimator) if is_plain else []


class _Follower(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] = set()
        self.unknown: set[int] = set()

    def run(self, estimator: Any, lanes: list[Lane], sample: Any) -> None:
        steps, last = parts_of(estimator)
        lanes, sample = self.follow(steps, lanes, sample)
        # A gradient booster's members are arrays of trees.
        members = [member for member in hands_table_on(last) if hasattr(member, "predict")]
        for member in members:
            self.run(member, lanes, sample)
        if not members:
            is_library = type(last).__module__.startswith(
                ("sklearn.", "xgboost", "lightgbm", "xai_torch.")
            )
            (self.read if is_library else self.unknown).update(lane.column for lane in lanes)

    def _through(self, step: Any, lanes: list[Lane], sample: Any) -> list[Lane]:
        if isinstance(step, _COLUMN_BY_COLUMN):
            return lanes
        if isinstance(step, SelectorMixin):
            # It chooses anew in each fit, as a tree does.
            self.read.update(lane.column for lane in lanes)
        count = len(self.obstacles)
        after = super()._through(step, lanes, sample)
        if len(self.obstacles) > count and not hasattr(step, "transformer_weights"):
            self.unknown.update(lane.column for lane in lanes)
        return after
