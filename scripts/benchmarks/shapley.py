"""Shapley values."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import shap
from scipy.special import comb
from sklearn.neighbors import KNeighborsRegressor

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, first_to_reach, named, relative_error
from scripts.benchmarks.samples import Array, OnArrays, mlp, table
from xai_torch.wording import counted

_TRUE_BUDGET = 100_000


def sampled_values(setting: Setting) -> Iterator[Race]:
    """The peer takes its usual number of coalitions, and we the fewest with no larger an error."""
    for d, size, count, floor, goal in ((12, 1, 100, 40, 200), (50, 32, 10, 4, 10)):
        yield _against_kernel(d, size, count, floor, goal, setting)


def _against_kernel(d: int, size: int, count: int, floor: int, goal: int, setting: Setting) -> Race:
    x, y = table(5000, d)
    net, rows, background = mlp(x, y).to(setting.device), x[:count], x[-size:]
    kernel = shap.KernelExplainer(OnArrays(net), background)

    def explainer(budget: int, seed: int = 0) -> xt.LogicSHAP:
        return xt.LogicSHAP(net, x, background=background, budget=budget, random_state=seed)

    def theirs() -> Any:
        np.random.seed(0)  # noqa: NPY002
        return kernel.shap_values(rows, l1_reg=False, silent=True)

    truth = explainer(_TRUE_BUDGET, 99).explain(rows).values.cpu().numpy()
    allowed, ladder = (
        relative_error(theirs(), truth),
        [round(256 * 2 ** (k / 4)) for k in range(20)],
    )
    budget = first_to_reach(
        -allowed,
        lambda budget: -relative_error(explainer(budget).explain(rows).values.cpu().numpy(), truth),
        ladder,
    )

    def agreement(ours: Any, values: Any) -> str:
        errors = relative_error(ours.values.cpu().numpy(), truth), relative_error(values, truth)
        return agreed(
            errors[0] <= errors[1] < 0.1,
            f"Error {errors[0]:.2%} from {budget:,} coalitions; the peer's {errors[1]:.2%}",
        )

    background_rows = counted(size, "background row")
    job = f"Shapley, MLP, {d} features, {background_rows}, {count} rows, at equal error"
    return Race(
        job,
        named("shap", "Kernel"),
        partial(explainer(budget).explain, rows),
        theirs,
        agreement,
        floor,
        goal,
        net,
    )


def neighbour_values(setting: Setting) -> Iterator[Race]:
    x, y = table(2100, 8)
    net, data = mlp(x, y).to(setting.device), x[100:].astype(float)
    ours = xt.LogicSHAP(net, data, value="knn")

    def agreement(ours: Any, values: Any) -> str:
        error = relative_error(values, ours.values.cpu().numpy())
        return agreed(error < 1e-4, f"Apart by {error:.0e} of their size")

    for rows in (x[:1].astype(float), x[:100].astype(float)):
        job = f"The kNN game, 8 features, 2,000 data rows, {len(rows)} row{'s' * (len(rows) > 1)}"
        sides = partial(ours.explain, rows), partial(_by_fits, OnArrays(net), data, rows)
        yield Race(job, named("scikit-learn", "a fit a coalition"), *sides, agreement, 50, 200, net)


def _by_fits(model: OnArrays, data: Array, rows: Array) -> Array:
    d, outputs, scale, values = (
        data.shape[1],
        model(data).astype(float),
        data.std(0),
        np.zeros(rows.shape),
    )
    for known in map(np.array, product([False, True], repeat=d)):
        if known.any() and not known.all():
            v = (
                KNeighborsRegressor(50)
                .fit((data / scale)[:, known], outputs)
                .predict((rows / scale)[:, known])
            )
        else:
            v = model(rows) if known.all() else np.full(len(rows), outputs.mean())
        values += v[:, None] * np.where(known, 1, -1) / (d * comb(d - 1, known.sum() - known))
    return values
