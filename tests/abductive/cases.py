"""Random small models of every family that has proofs, on a table of few possible points."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn import (
    compose,
    ensemble,
    impute,
    linear_model,
    naive_bayes,
    pipeline,
    preprocessing,
    tree,
)
from xgboost import XGBClassifier

import xai_torch as xt
from tests.oracles.reasons import Domain, Subsets

RULES = {
    "no rules": (None, lambda f: np.ones(len(f), bool)),
    "constants": (
        ["a >= 2 -> e != 5", "not (c == 0 and b is missing)", "d < 1 -> c in (0, 1)"],
        lambda f: ~((f.a >= 2) & (f.e == 5) | (f.c == 0) & f.b.isna() | (f.d < 1) & (f.c == 2)),
    ),
    "relations": (
        ["a + c <= 3", "d >= b - 1 or e == 2"],
        lambda f: (f.a + f.c <= 3) & ~((f.d < f.b - 1) & f.e.isin([7, 5])),
    ),
}


def _encoded(head):
    steps = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(sparse_output=False), ["e"]),
        remainder=impute.SimpleImputer(add_indicator=True),
    )
    return pipeline.make_pipeline(steps, head)


# A family's model, and its number of classes; 0 for regression.
FAMILIES = {
    "tree": (lambda seed: tree.DecisionTreeClassifier(max_leaf_nodes=25, random_state=seed), 3),
    "regression tree": (
        lambda seed: _encoded(tree.DecisionTreeRegressor(max_leaf_nodes=25, random_state=seed)),
        0,
    ),
    "category tree": (
        lambda _: ensemble.HistGradientBoostingClassifier(
            max_iter=1, learning_rate=1, min_samples_leaf=4
        ),
        2,
    ),
    "tying forest": (
        lambda seed: ensemble.RandomForestClassifier(4, max_samples=30, random_state=seed),
        3,
    ),
    "forest": (
        lambda seed: _encoded(ensemble.ExtraTreesClassifier(6, max_depth=4, random_state=seed)),
        2,
    ),
    "regression forest": (
        lambda seed: ensemble.RandomForestRegressor(5, max_depth=4, random_state=seed),
        0,
    ),
    "booster": (
        lambda _: ensemble.HistGradientBoostingClassifier(
            max_iter=6, learning_rate=0.5, max_depth=3
        ),
        3,
    ),
    "xgboost": (
        lambda _: XGBClassifier(n_estimators=8, max_depth=3, enable_categorical=True, n_jobs=1),
        2,
    ),
    "lightgbm": (
        lambda _: LGBMRegressor(
            n_estimators=8, learning_rate=0.4, max_depth=3, verbose=-1, n_jobs=1
        ),
        0,
    ),
    "bernoulli bayes": (lambda _: _encoded(naive_bayes.BernoulliNB(binarize=0.5)), 2),
    "gaussian bayes": (lambda _: _encoded(naive_bayes.GaussianNB(var_smoothing=0.1)), 2),
    "categorical bayes": (
        lambda _: pipeline.make_pipeline(
            impute.SimpleImputer(strategy="most_frequent"),
            preprocessing.OrdinalEncoder(),
            naive_bayes.CategoricalNB(),
        ),
        2,
    ),
    "multinomial bayes": (lambda _: _encoded(naive_bayes.MultinomialNB()), 2),
    "bayes of 3 classes": (lambda _: _encoded(naive_bayes.GaussianNB(var_smoothing=0.1)), 3),
    "logistic": (lambda _: _encoded(linear_model.LogisticRegression()), 2),
    "logistic of 3 classes": (lambda _: _encoded(linear_model.LogisticRegression()), 3),
    "ridge": (lambda _: _encoded(linear_model.Ridge()), 0),
}
TREES = ["tree", "regression tree", "category tree"]


@dataclass(frozen=True)
class Case:
    frame: pd.DataFrame
    box: xt.BlackBox
    tolerance: float | None
    rules: list[str] | None
    rows: pd.DataFrame
    truths: list[Subsets]

    def paxp(self, **options):
        return xt.PAXp(self.box, self.frame, tolerance=self.tolerance, rules=self.rules, **options)


@cache
def random_case(family, rules="no rules", seed=0, uniform=False):
    """Skewed whole numbers and a category, with missing values, also in the rows to explain."""
    random = np.random.default_rng([seed, list(FAMILIES).index(family), list(RULES).index(rules)])
    frame = pd.DataFrame(
        {name: random.binomial(2, random.uniform(0.3, 0.7), 200) * 1.0 for name in "abcd"}
    )
    frame.loc[random.random(200) < 0.15, "b"] = np.nan
    frame["e"] = pd.Categorical(random.choice([7, 2, 5], 200, p=[0.6, 0.3, 0.1]))
    frame.loc[random.random(200) < 0.1, "e"] = np.nan
    effects = np.c_[
        frame.a, frame.b.fillna(3) * (frame.e == 7), frame.c == 1, frame.d, frame.e == 2
    ]
    score = (effects / effects.std(0)) @ random.normal(size=5) + random.normal(size=200)
    build, classes = FAMILIES[family]
    model = build(seed).fit(
        frame, pd.qcut(score, classes, labels=False) if classes else score / score.std()
    )
    (text, obeys), tolerance = RULES[rules], None if classes else 0.55
    possible = frame[obeys(frame)]
    rows = pd.concat(
        [possible[:4], possible[possible.b.isna()][:1], possible[possible.e.isna()][:1]]
    )
    domain = Domain(frame, model.predict, uniform)
    truths = [
        Subsets(domain, row, tolerance, np.asarray(obeys(domain.points)))
        for _, row in rows.iterrows()
    ]
    return Case(frame, xt.wrap(model, frame), tolerance, text, rows, truths)
