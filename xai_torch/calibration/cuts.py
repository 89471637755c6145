"""Where a small tree, fitted to the labels on one number alone, cuts that number."""

import math

import numpy as np
from numpy.typing import NDArray
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from xai_torch.data.features import Feature
from xai_torch.rules.conditions import value_text

Numbers = NDArray[np.float64]
_LEEWAY = 0.01


def cuts_of(
    feature: Feature, values: Numbers, outcomes: NDArray[np.generic], depth: int
) -> list[float]:
    """The root's cut first. There must be two different values; where the labels ask for no cut, it is the middle."""
    # Ranks, since scikit-learn works in float32. Standardised labels, since it has an absolute tolerance.
    distinct, ranks = np.unique(values, return_inverse=True)
    if outcomes.dtype.kind == "f":
        numbers = outcomes.astype(np.float64)
        tree = DecisionTreeRegressor(max_depth=depth, random_state=0)
        tree.fit(ranks[:, None], (numbers - numbers.mean()) / (numbers.std() or 1))
    else:
        tree = DecisionTreeClassifier(criterion="entropy", max_depth=depth, random_state=0).fit(
            ranks[:, None], outcomes
        )
    places = tree.tree_.threshold[tree.tree_.feature >= 0].astype(int).tolist() or [
        (len(distinct) - 1) // 2
    ]
    return [
        _between(feature, float(distinct[place]), float(distinct[place + 1])) for place in places
    ]


def cut_text(feature: Feature, cut: float) -> str:
    return (
        value_text(feature, cut) if feature.clock or feature.whole else repr(cut).removesuffix(".0")
    )


def _between(feature: Feature, low: float, high: float) -> float:
    """The midpoint, to as few digits as leave it there. A condition then holds as it is printed."""
    middle = low / 2 + high / 2
    if feature.whole or feature.clock:
        return float(math.floor(middle)) if math.floor(middle) >= low else low
    rounded = (float(f"{middle:.{digits}e}") for digits in range(17))
    return next(
        (cut for cut in rounded if abs(cut - middle) <= _LEEWAY * (high - low) and cut < high), low
    )
