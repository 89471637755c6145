"""How short, how true and how well proved sufficient reasons are. The data ships with scikit-learn, or is made here."""

import numpy as np
from sklearn import datasets, ensemble, tree

import xai_torch as xt
from scripts.reproduction.teachers import Lines

_ROWS = 200


def minimum() -> Lines:
    yield ["Depth", "Rows", "Default search is a minimum", "Mean size", "Least possible"]
    for depth in (4, 6, 8, 12):
        sizes = []
        for seed in range(5):
            X, y = datasets.make_classification(3000, 12, n_informative=8, random_state=seed)
            model = tree.DecisionTreeClassifier(max_depth=depth, random_state=0).fit(X[_ROWS:], y[_ROWS:])
            found = (xt.PAXp(model, X, search=search).explain(X[:_ROWS]) for search in ("local", "minimum"))
            sizes.append([reasons.mask.sum(1).numpy() for reasons in found])
        local, least = np.concatenate(sizes, 1)
        yield [depth, f"{len(local):,}", f"{np.mean(local == least):.1%}", f"{local.mean():.2f}", f"{least.mean():.2f}"]


def sampling() -> Lines:
    yield ["Data", "Rows", "Claims broken", "Mean size", "With the exact search"]
    jobs = {
        "Breast cancer": (datasets.load_breast_cancer, tree.DecisionTreeClassifier, "predict_proba", "probability"),
        "Digits": (datasets.load_digits, tree.DecisionTreeClassifier, "predict_proba", "probability"),
        "Diabetes": (datasets.load_diabetes, tree.DecisionTreeRegressor, "predict", "value"),
    }
    for name, (load, kind, method, output) in jobs.items():
        X, y = load(return_X_y=True)
        model, rows = kind(max_depth=8, random_state=0).fit(X, y), X[:_ROWS]
        exact, sampled = xt.PAXp(model, X), xt.PAXp(getattr(model, method), X, output=output).explain(rows)
        broken = int((exact.precision(rows, sampled.mask) < sampled.precision).sum())
        yield [name, len(rows), broken, *(f"{r.mask.sum() / len(rows):.2f}" for r in (sampled, exact.explain(rows)))]


def proofs() -> Lines:
    yield ["Data", "Model", "Rows", "Proved minimal", "Mean size", "Features"]
    models = {
        "50 boosted trees of depth 4": ensemble.GradientBoostingClassifier(n_estimators=50, max_depth=4),
        "A forest of 100 trees of depth 6": ensemble.RandomForestClassifier(max_depth=6),
    }
    tables = {"Breast cancer": datasets.load_breast_cancer, "Wine": datasets.load_wine, "Digits": datasets.load_digits}
    for name, load in tables.items():
        X, y = load(return_X_y=True)
        rows = X[:: len(X) // (20 if name == "Digits" else 100)]
        for kind, model in models.items():
            reasons = xt.PAXp(model.set_params(random_state=0).fit(X, y), X, delta=1).explain(rows)
            proved = np.mean(reasons.minimality == "subset")
            yield [name, kind, len(rows), f"{proved:.0%}", f"{reasons.mask.sum() / len(rows):.1f}", X.shape[1]]
