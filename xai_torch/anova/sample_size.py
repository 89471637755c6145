"""How many samples it takes to see the variance of a model that is flat but for a few rows, as with a rare class."""

import math
from collections.abc import Callable

from torch import Tensor

from xai_torch.anova.secants import Secants
from xai_torch.models.probes import spread_rows

# So many rows must carry the variance, which then has a standard error of a seventh at most.
_EFFECTIVE_ROWS, _EFFECTIVE_SHARE = 50, 1 / 20
# Fewer samples ask for a rough look, which would cost far less than scoring the data.
_ROUGH_SAMPLES = 100
# The first three are multiples of `samples`. Past the least growth, memory sets the limit.
_DATA_ROWS, _LEAST_GROWTH, _MOST_GROWTH, _MOST_CELLS = 200, 8, 500, 2**22


def sufficient_secants(
    draw: Callable[[int], Secants], data: Tensor, samples: int
) -> tuple[Secants, list[str]]:
    """Secants of at least `samples` draws, and of more until the model's variance rests on enough of them.

    Args:
        draw: Makes the secants of a number of samples.
        data: `[n, d]` real rows. They show a rare class that the first draws may miss altogether.

    Returns:
        The secants, and a note if the limit was reached first.
    """
    secants = draw(samples)
    if samples < _ROUGH_SAMPLES:
        return secants, []
    evaluator, rows = secants.evaluator, spread_rows(data, _DATA_ROWS * samples)
    on_data = _kurtosis(
        evaluator.map(lambda units: secants.response(evaluator.evaluate(rows[units])), len(rows))
    )
    wanted = min(_EFFECTIVE_ROWS, _EFFECTIVE_SHARE * samples)
    cells = data.shape[1] * len(secants.response.labels)
    most = min(_MOST_GROWTH * samples, max(_LEAST_GROWTH * samples, _MOST_CELLS // cells))
    while True:
        count, on_draws = len(secants.x), _kurtosis(secants.both_outputs)
        if on_data and not on_draws:
            needed = max(_LEAST_GROWTH * count, math.ceil(wanted * on_data / 2))
        else:
            # Each sample is two rows, and one row in `kurtosis` counts.
            needed = math.ceil(wanted * max(on_data, on_draws) / 2)
        if needed <= count:
            return secants, []
        if count == most:
            return secants, [_shortfall(count, on_draws)]
        # A little more, so that a count near the line is not drawn again and again.
        secants = draw(min(most, needed + needed // 4))


def _kurtosis(outputs: Tensor) -> float:
    """Of `[n, outputs]`: 3 for a bell curve, about `1 / p` for a class of share `p`, and 0 for a constant."""
    # Measured from one output, a constant model has a variance of exactly 0.
    shifted = outputs - outputs[0]
    squares = (shifted - shifted.mean(0)).square().sum(1)
    return float((squares / squares.mean()).square().mean().nan_to_num(0.0))


def _shortfall(samples: int, kurtosis: float) -> str:
    if not kurtosis:
        return (
            f"The model varies on the data, but on none of {2 * samples:,} rows whose features were drawn on their "
            "own. What it reacts to is too rare among those to be screened."
        )
    return (
        f"The model's variance rests on very few rows, too few even in {samples:,} samples. Scores are rough, and "
        "terms may be missing. Raise `samples`."
    )
