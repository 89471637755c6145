"""How near each game comes to the conditional mean: on public tables, and where it is known."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from xai_torch.shapley.value_functions import Batch

Array = NDArray[Any]
# `[rows, masks]` values of rows and masks.
Values = Callable[[Array, Array], Array]

_GAMES = ("marginal", "gaussian", "copula", "knn", "joint")
_IMPUTERS = ("Marginal", "Gaussian", "GaussianCopula", "GenerativeConditional")
_ROWS, _MASKS, _DRAWS, _DATA_ROWS = 200, 40, 100, 20_000
# That imputer fits a booster for each column to 128 copies of its rows.
_GENERATIVE_ROWS = 500
_NOISE, _GRID = 0.4, np.linspace(-5, 5, 401)
_TABLES = {
    "Adult": ("adult.csv", "income", ["split"]),
    "California": ("california_housing.csv", "median_house_value", []),
    "Bike": ("bike_sharing_hourly.csv", "cnt", ["instant", "dteday", "casual", "registered"]),
    "Abalone": ("abalone.csv", "rings", []),
    "German credit": ("german_credit.csv", "credit_risk", []),
}


def _masks(players: int, random: np.random.Generator) -> Array:
    """Every size but the two ends is as likely, as in Shapley's weights."""
    sizes = 1 + np.arange(_MASKS) * (players - 1) // _MASKS
    return np.asarray(random.permuted(np.arange(players) < sizes[:, None], axis=1))


def _ours(box: Any, data: Array, game: str) -> Values:
    shap = xt.LogicSHAP(box, data, value=game, background=_DRAWS)

    def values(rows: Array, masks: Array) -> Array:
        encoded = shap._encode(rows)
        batch = Batch(encoded, torch.zeros(len(rows), dtype=torch.long), box(encoded)[:, 0])
        return shap._solver.value(shap._game.using(), batch, torch.tensor(masks))[..., 0].numpy()

    return values


def _shapiq(model: Any, data: Array, name: str) -> Values:
    from shapiq import imputer

    data = data[:_GENERATIVE_ROWS] if name == "GenerativeConditional" else data
    game = getattr(imputer, f"{name}Imputer")(
        model.predict, data, sample_size=_DRAWS, random_state=0
    )
    return lambda rows, masks: np.stack([game.fit(row).value_function(masks) for row in rows])


def msev(folder: Path) -> Iterator[list[Any]]:
    """The mean of `(f(x) - v(S))²` on held-out rows, which the conditional mean minimises."""
    yield ["Table", "Game", "MSEv", "Less the joint's", "Seconds to fit", "µs a value"]
    for name, (file, label, dropped) in _TABLES.items():
        # shapiq's imputers take numbers, and its Gaussian ones no missing value.
        frame = pd.read_csv(folder / file).drop(columns=dropped).dropna()
        frame = frame.sample(frac=1, random_state=0)[: _ROWS + _DATA_ROWS]
        texts = [column for column in frame.columns if frame[column].dtype.kind not in "if"]
        frame[texts] = frame[texts].apply(lambda column: pd.factorize(column, sort=True)[0])
        y = frame.pop(label).to_numpy(float)
        rows, data = np.split(frame.to_numpy(float), [_ROWS])
        model = HistGradientBoostingRegressor(max_iter=30, learning_rate=0.2, random_state=0)
        predictions = model.fit(data, y[_ROWS:]).predict(rows)
        categories = [f"x{j}" for j, column in enumerate(frame) if column in texts]
        box = xt.wrap(model, data, categorical=categories)
        masks = _masks(data.shape[1], np.random.default_rng(0))

        builders = {game: partial(_ours, box, data, game) for game in _GAMES[::-1]}
        if find_spec("shapiq"):
            builders |= {f"shapiq {one}": partial(_shapiq, model, data, one) for one in _IMPUTERS}
        errors = {}
        for game, build in builders.items():
            start = time.process_time()
            try:
                values = build()
            except ValueError as refusal:
                yield [name, game, type(refusal).__name__, "", "", ""]
                continue
            fitting = time.process_time() - start
            values(rows[:1], masks)
            start = time.process_time()
            found = values(rows, masks)
            each = (time.process_time() - start) / found.size
            errors[game] = np.square(found - predictions[:, None]).mean(1) / predictions.var()
            excess = errors[game] - errors["joint"]
            difference = f"{excess.mean():+.3f} ± {excess.std() / _ROWS**0.5:.3f}"
            yield [name, game, errors[game].mean(), difference, f"{fitting:.1f}", round(each * 1e6)]


def _hidden_cause(kind: str, columns: int, causes: Array) -> Array:
    """`[..., columns]` each column's mean, given the one hidden cause that it depends on."""
    if kind == "linear":
        return np.repeat(causes[..., None], columns, -1)
    shapes = [causes, causes**2 - 1, 1.5 * np.sin(2 * causes), 2 * np.abs(causes) - 1.5]
    return np.stack([shapes[j % len(shapes)] for j in range(columns)], -1)


def _made_up(kind: str, causes: int, columns: int, random: np.random.Generator) -> list[Array]:
    """Rows to explain, and 5,000 others."""
    table = _hidden_cause(kind, columns, random.normal(size=(_ROWS + 5000, causes)))
    table = table.reshape(len(table), -1)
    return np.split(table + _NOISE * random.normal(size=table.shape), [_ROWS])


def conditionals() -> Iterator[list[Any]]:
    """The error of `v(S)` for the sum of the columns. Integrating over a cause gives the truth."""
    yield ["Dependence", "Causes", "Columns", *_GAMES]
    for kind, causes, columns in [
        ("curved", 1, 4),
        ("curved", 3, 4),
        ("curved", 10, 4),
        ("linear", 1, 4),
        ("linear", 3, 4),
        ("linear", 10, 4),
        ("linear", 12, 1),
    ]:
        random = np.random.default_rng(0)
        rows, data = _made_up(kind, causes, columns, random)
        masks = _masks(data.shape[1], random)

        means, known = _hidden_cause(kind, columns, _GRID), masks.reshape(-1, causes, columns)
        misses = np.square(rows.reshape(-1, causes, 1, columns) - means) / (2 * _NOISE**2)
        weights = np.exp(-np.einsum("rcgj,mcj->rmcg", misses, known) - _GRID**2 / 2)
        expected = (weights @ means / weights.sum(-1, keepdims=True)).reshape(_ROWS, _MASKS, -1)
        truth = np.where(masks, rows[:, None], expected).sum(-1)

        box = xt.wrap(lambda x: x.sum(1), data, output="value")
        errors = [_ours(box, data, game)(rows, masks) - truth for game in _GAMES]
        shares = [np.sqrt(np.square(error).mean()) / rows.sum(1).std() for error in errors]
        yield [kind, causes, data.shape[1], *(f"{share:.0%}" for share in shares)]


def precisions(count: int = 100, draws: int = 4000) -> Iterator[list[Any]]:
    """What reasons on a tree are worth under the true distribution, with `delta=0.95`."""
    yield ["Causes", "Distribution", "Size", "Stated", "True", "Truly under 0.9"]
    for causes in (1, 2):
        random = np.random.default_rng(0)
        rows, data = _made_up("curved", causes, 4, random)
        rows, means = rows[:count], _hidden_cause("curved", 4, _GRID)
        tree = DecisionTreeClassifier(max_depth=6, random_state=0).fit(data, data.sum(1) > 0)
        misses = np.square(rows.reshape(count, causes, 1, 4) - means) / (2 * _NOISE**2)
        for name in ("marginals", "rows", "joint"):
            reasons = xt.PAXp(tree, data, distribution=name).explain(rows)
            masks = reasons.mask.numpy()
            scores = -(misses * masks.reshape(count, causes, 1, 4)).sum(-1) - _GRID**2 / 2
            running = torch.tensor(scores).softmax(-1).cumsum(-1)
            places = torch.searchsorted(
                running, torch.tensor(random.random((count, causes, draws)))
            )
            drawn = means[places.numpy()].swapaxes(1, 2).reshape(count, draws, -1)
            drawn += _NOISE * random.normal(size=drawn.shape)
            inputs = np.where(masks[:, None], rows[:, None], drawn).reshape(count * draws, -1)
            true = (tree.predict(inputs).reshape(count, -1) == tree.predict(rows)[:, None]).mean(1)
            size, stated = f"{masks.sum(1).mean():.1f}", float(reasons.precision.mean())
            yield [causes, name, size, stated, float(true.mean()), f"{(true < 0.9).mean():.0%}"]
