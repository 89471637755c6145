"""Shapley values."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import shap
import shapiq
import xgboost
from scipy.special import comb
from sklearn.ensemble import RandomForestRegressor
from sklearn.neighbors import KNeighborsRegressor
from torch import nn

import xai_torch as xt
from scripts.benchmarks.race import Race, Setting, agreed, first_to_reach, named, relative_error
from scripts.benchmarks.samples import Array, OnArrays, mlp, table
from xai_torch import InputError
from xai_torch.wording import counted

_TRUE_BUDGET, _CALLS = 100_000, 2048
_LADDER = [round(128 * 2 ** (k / 4)) for k in range(24)]


def sampled_values(setting: Setting) -> Iterator[Race]:
    yield _at_equal_error(12, 1, 100, (40, 200), setting)
    yield _at_equal_error(50, 32, 10, (4, 10), setting)
    yield _by_default(setting)


def _at_equal_error(
    d: int, size: int, count: int, targets: tuple[int, int], setting: Setting
) -> Race:
    """The peer takes its usual number of coalitions, and we the fewest with no larger an error."""
    x, y = table(5000, d)
    net, rows, background = mlp(x, y).to(setting.device), x[:count], x[-size:]

    def ours(budget: int, seed: int = 0) -> Array:
        explainer = xt.LogicSHAP(net, x, background=background, budget=budget, random_state=seed)
        return explainer.explain(rows).values.cpu().numpy()

    theirs = partial(_by_kernel, net, background, rows)
    # The errors of the background rows cancel, so more of them need fewer coalitions.
    truth = ours(round(_TRUE_BUDGET / size**0.5), seed=99)
    allowed = relative_error(theirs(), truth)
    budget = first_to_reach(
        -allowed,
        lambda budget: -relative_error(ours(budget), truth),
        [budget for budget in _LADDER if budget >= 4 * d],
    )

    def agreement(values: Array, peers: Array) -> str:
        errors = relative_error(values, truth), relative_error(peers, truth)
        return agreed(
            errors[0] <= errors[1] < 0.1,
            f"Error {errors[0]:.2%} from {budget:,} coalitions; the peer's {errors[1]:.2%}",
        )

    sizes = f"{d} features, {counted(size, 'background row')}, {count} rows"
    job = f"Shapley, MLP, {sizes}, at equal error, with set-up"
    return Race(
        job, named("shap", "Kernel"), partial(ours, budget), theirs, agreement, *targets, net
    )


def _by_default(setting: Setting) -> Race:
    """Both sides get all of the data. shap advises a sample of 100 rows."""
    x, y = table(5000, 50)
    net, count, peer_count = mlp(x, y).to(setting.device), 20, 3
    whole = xt.LogicSHAP(net, x, background=x, budget=200)
    truth = whole.explain(x[:peer_count]).values.cpu().numpy()

    def agreement(ours: Any, values: Array) -> str:
        error = relative_error(ours.values[:peer_count].cpu().numpy(), truth)
        peers = relative_error(values, truth)
        return agreed(
            error <= peers < 0.3,
            f"Error {error:.1%} against all of the data; the peer's {peers:.1%}",
        )

    return Race(
        f"Shapley, MLP, 50 features, {count} rows, by default, with set-up",
        named("shap", "Kernel"),
        lambda: xt.LogicSHAP(net, x).explain(x[:count]),
        lambda: _by_kernel(net, shap.sample(x, 100), x[:peer_count]),
        agreement,
        0,
        0,
        net,
        peer_count / count,
    )


def _by_kernel(net: nn.Module, background: Array, rows: Array) -> Any:
    np.random.seed(0)  # noqa: NPY002
    explainer = shap.KernelExplainer(OnArrays(net), background)
    return explainer.shap_values(rows, l1_reg=False, silent=True)


def many_players(setting: Setting) -> Iterator[Race]:
    """Whether a digit is odd, from the pixels that vary most. Absent ones take their mean."""
    path = setting.data / "mnist_5k.npz"
    if not path.exists():
        raise InputError(f"{path} is not there. Name its folder with --data.")
    digits, order = np.load(path), np.random.default_rng(0).permutation(5000)
    pixels = (digits["images"].reshape(5000, -1)[order] / 255).astype(np.float32)
    y = digits["labels"][order] % 2
    for p in (60, 150):
        x = pixels[:, np.argsort(-pixels.var(0), kind="stable")[:p]]
        booster = xgboost.XGBRegressor(n_jobs=setting.threads)
        forest = RandomForestRegressor(30, max_depth=10, max_features=0.2, random_state=0)
        for name, trees in (("XGBoost", booster), ("a forest", forest)):
            trees.fit(x[1000:], y[1000:])
            exact = xt.LogicSHAP(trees, x, baseline="mean")
            yield _against_shapiq(f"{name} as a function", partial(_called, trees), x, exact)
        net = mlp(x[1000:], y[1000:]).to(setting.device)
        nearly = xt.LogicSHAP(net, x, baseline="mean", budget=_TRUE_BUDGET, random_state=99)
        yield _against_shapiq("MLP", net, x, nearly)


def _called(model: Any, x: Array) -> Any:
    """Behind a function, trees cannot be read."""
    return model.predict(x)


def _against_shapiq(name: str, model: Any, x: Array, reference: xt.LogicSHAP) -> Race:
    p, count, peer_count, mean = x.shape[1], 20, 8, x.mean(0)
    truth = reference.explain(x[:peer_count]).values.cpu().numpy()
    net = model if isinstance(model, nn.Module) else None
    function = model if net is None else OnArrays(net)

    def of_row(row: Array) -> list[float]:
        estimator = shapiq.approximator.OddSHAP(p, random_state=0)
        found = estimator.approximate(_CALLS, lambda known: function(np.where(known, row, mean)))
        return [found[(player,)] for player in range(p)]

    def agreement(ours: Any, values: Array) -> str:
        found, stderr = (part[:peer_count].cpu().numpy() for part in (ours.values, ours.stderr))
        error, peers = relative_error(found, truth), relative_error(values, truth)
        covered = (np.abs(found - truth) <= 2 * stderr).mean()
        return agreed(
            error <= peers < 0.6,
            f"Error {error:.1%}, and {covered:.0%} within two standard errors; "
            f"the peer's {peers:.1%}",
        )

    return Race(
        f"Shapley, {name}, {p} pixels, {_CALLS:,} calls, {count} rows, with set-up",
        named("shapiq", "OddSHAP"),
        lambda: xt.LogicSHAP(model, x, baseline="mean", budget=_CALLS).explain(x[:count]),
        lambda: np.array([of_row(row) for row in x[:peer_count]]),
        agreement,
        5,
        0,
        net,
        peer_count / count,
    )


def neighbour_values(setting: Setting) -> Iterator[Race]:
    x, y = table(2100, 8)
    net, data = mlp(x, y).to(setting.device), x[100:].astype(float)

    def ours(rows: Array) -> Any:
        return xt.LogicSHAP(net, data, value="knn").explain(rows)

    def agreement(ours: Any, values: Any) -> str:
        error = relative_error(values, ours.values.cpu().numpy())
        return agreed(error < 1e-4, f"Apart by {error:.0e} of their size")

    for count, targets in ((1, (0, 0)), (100, (20, 100))):
        rows = x[:count].astype(float)
        job = f"The kNN game, 8 features, 2,000 data rows, {counted(count, 'row')}, with set-up"
        sides = partial(ours, rows), partial(_by_fits, OnArrays(net), data, rows)
        yield Race(job, named("scikit-learn", "a fit a coalition"), *sides, agreement, *targets)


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
