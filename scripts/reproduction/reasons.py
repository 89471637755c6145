"""How short, how true and how well proved sufficient reasons are."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import binom
from sklearn import datasets, ensemble, tree

import xai_torch as xt
from scripts.reproduction.teachers import Lines
from xai_torch.abductive.result import Reasons

_ROWS = 200
_WIDENED_ROWS = 60
# Each file, its label, and the columns that are no features.
_TABLES = {
    "Adult": ("adult.csv", "income", ["split"]),
    "German credit": ("german_credit.csv", "credit_risk", []),
    "Titanic": ("titanic.csv", "Survived", ["PassengerId", "Name", "Ticket", "Cabin"]),
    "California": ("california_housing.csv", "median_house_value", []),
}


def minimum() -> Lines:
    yield ["Depth", "Rows", "Default search is a minimum", "Mean size", "Least possible"]
    for depth in (4, 6, 8, 12):
        sizes = []
        for seed in range(5):
            X, y = datasets.make_classification(3000, 12, n_informative=8, random_state=seed)
            model = tree.DecisionTreeClassifier(max_depth=depth, random_state=0).fit(
                X[_ROWS:], y[_ROWS:]
            )
            found = (
                xt.PAXp(model, X, search=search).explain(X[:_ROWS])
                for search in ("local", "minimum")
            )
            sizes.append([reasons.mask.sum(1).numpy() for reasons in found])
        local, least = np.concatenate(sizes, 1)
        yield [
            depth,
            f"{len(local):,}",
            f"{np.mean(local == least):.1%}",
            f"{local.mean():.2f}",
            f"{least.mean():.2f}",
        ]


def sampling() -> Lines:
    yield ["Data", "Rows", "Claims broken", "Mean size", "With the exact search"]
    jobs = {
        "Breast cancer": (
            datasets.load_breast_cancer,
            tree.DecisionTreeClassifier,
            "predict_proba",
            "probability",
        ),
        "Digits": (
            datasets.load_digits,
            tree.DecisionTreeClassifier,
            "predict_proba",
            "probability",
        ),
        "Diabetes": (datasets.load_diabetes, tree.DecisionTreeRegressor, "predict", "value"),
    }
    for name, (load, kind, method, output) in jobs.items():
        X, y = load(return_X_y=True)
        model, rows = kind(max_depth=8, random_state=0).fit(X, y), X[:_ROWS]
        exact, sampled = (
            xt.PAXp(model, X),
            xt.PAXp(getattr(model, method), X, output=output).explain(rows),
        )
        broken = int((exact.precision(rows, sampled.mask) < sampled.precision).sum())
        yield [
            name,
            len(rows),
            broken,
            *(f"{r.mask.sum() / len(rows):.2f}" for r in (sampled, exact.explain(rows))),
        ]


def proofs() -> Lines:
    yield ["Data", "Model", "Rows", "Proved minimal", "Mean size", "Features"]
    models = {
        "50 boosted trees of depth 4": ensemble.GradientBoostingClassifier(
            n_estimators=50, max_depth=4
        ),
        "A forest of 100 trees of depth 6": ensemble.RandomForestClassifier(max_depth=6),
    }
    tables = {
        "Breast cancer": datasets.load_breast_cancer,
        "Wine": datasets.load_wine,
        "Digits": datasets.load_digits,
    }
    for name, load in tables.items():
        X, y = load(return_X_y=True)
        rows = X[:: len(X) // (20 if name == "Digits" else 100)]
        for kind, model in models.items():
            reasons = xt.PAXp(model.set_params(random_state=0).fit(X, y), X, delta=1).explain(rows)
            proved = np.mean(reasons.minimality == "subset")
            yield [
                name,
                kind,
                len(rows),
                f"{proved:.0%}",
                f"{reasons.mask.sum() / len(rows):.1f}",
                X.shape[1],
            ]


def printed(folder: Path) -> Lines:
    """Widened reasons for a booster, tested on the 40% of each table that is held out."""
    yield [
        "Table",
        "Met by unseen rows",
        "Under 95% on them",
        "Beyond chance",
        "Mean precision",
        "Median coverage",
    ]
    for name, (file, label, dropped) in _TABLES.items():
        table = pd.read_csv(folder / file).drop(columns=dropped).sample(frac=1, random_state=0)
        y, X = (
            table.pop(label),
            table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category")),
        )
        is_regression, split = name == "California", int(0.6 * len(X))
        kind = (
            ensemble.HistGradientBoostingRegressor
            if is_regression
            else ensemble.HistGradientBoostingClassifier
        )
        model, unseen = (
            kind(max_iter=50, random_state=0).fit(X[:split], y[:split]),
            X[split + _WIDENED_ROWS :],
        )
        report = xt.explain(
            model, X[:split], rows=X[split : split + _WIDENED_ROWS], methods=["reasons"]
        )
        reasons, outcomes = report.widened, model.predict(unseen)
        assert reasons is not None and reasons.coverage is not None
        counts = []
        for reason in reasons:
            met = outcomes[_meets(unseen, reason)]
            same = (
                abs(met - reason.predicted_class) <= reason.tolerance
                if is_regression
                else met == reason.predicted_class
            )
            counts.append([same.sum(), len(met)])
        hits, met = np.array([pair for pair in counts if pair[1]]).T
        short, refuted = (hits < 0.95 * met).sum(), (binom.cdf(hits, met, 0.95) < 0.05).sum()
        yield [
            name,
            len(met),
            short,
            refuted,
            f"{np.mean(hits / met):.1%}",
            f"{reasons.coverage.median():.1%}",
        ]


def _meets(table: pd.DataFrame, reason: Reasons) -> NDArray[np.bool_]:
    meets = np.ones(len(table), bool)
    for name, allowed in reason.ranges()[0].items():
        column = table[name]
        inside = (
            column.isin(allowed["levels"])
            if "levels" in allowed
            else column.between(allowed["low"], allowed["high"])
        )
        meets &= (inside | (column.isna() & allowed["missing"])).to_numpy()
    return meets
