"""Explainers to save. As a script, it opens those in a folder and prints their answers."""

import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
import torch
from sklearn import ensemble, linear_model, neighbors, neural_network

import xai_torch as xt
from tests.samples import loan_risk, loans, net, on_raw_frame
from xai_torch.viz.record import row_records

FRAME, Y = loans(300)
ROWS = FRAME[:3]
NUMBERS = FRAME[["age", "debt"]].assign(age=FRAME["age"] / 50)
RULES = "age < 19 -> not married\nknown(debt) -> known(housing)"


def forest(seed=0):
    return on_raw_frame(
        ensemble.RandomForestClassifier(8, max_depth=4, random_state=seed), FRAME, Y
    )


def nearest(k=7):
    return on_raw_frame(neighbors.KNeighborsClassifier(k), FRAME, Y)


def of_polars(frame):
    return (
        frame["debt"] * (frame["housing"] == "rent") + frame.get_column("age").cast(pl.Float64) / 50
    ).to_numpy()


def two_labels(frame):
    return np.column_stack([frame["debt"] - 0.5, loan_risk(frame)])


def by_age(frame):
    return frame["age"] > 40


def bottleneck():
    return xt.ConceptBottleneck(net(2, 3), net(3, 2, seed=1), ["wing", "beak", "tail"])


def logistic():
    return on_raw_frame(linear_model.LogisticRegression(), FRAME, Y)


def perceptron():
    return on_raw_frame(
        neural_network.MLPRegressor(
            hidden_layer_sizes=[6], solver="lbfgs", tol=0.1, random_state=0
        ),
        FRAME,
        loan_risk(FRAME),
    )


def weighted(model):
    weights = {"housing": {"own": 3, "rent": 1}, "income": {np.nan: 1, 20_000.0: 4}}
    return xt.PAXp(
        model,
        FRAME,
        delta=np.float64(0.9),
        distribution=weights,
        costs=np.arange(1, 6),
        rules=RULES.splitlines()[0],
    )


POLARS = pl.from_pandas(FRAME).with_columns(
    pl.col("housing").cast(pl.Enum(["own", "rent", "free"]))
)
IMAGES = torch.tensor(NUMBERS.to_numpy()).float()
INSIDE, OUTSIDE = None, {}
# The model, the explainer of it, what `load` needs, and rows.
CASES = {
    "reasons": (forest, lambda m: xt.PAXp(m, FRAME, delta=1), INSIDE, ROWS),
    "weighted reasons": (logistic, weighted, INSIDE, ROWS),
    "shapley": (
        forest,
        lambda m: xt.LogicSHAP(m, FRAME, rules=RULES, background=9, target="bad", random_state=3),
        INSIDE,
        ROWS,
    ),
    "clauses": (
        perceptron,
        lambda m: xt.LogicSHAP(m, FRAME, rules=xt.Rules.from_cnf([[1, -2]]), background=FRAME[5:9]),
        INSIDE,
        ROWS,
    ),
    "calibrated": (
        nearest,
        lambda m: xt.CalibratedExplainer(m, FRAME, Y, method="factual"),
        OUTSIDE,
        ROWS,
    ),
    "groups": (
        lambda: loan_risk,
        lambda m: xt.CalibratedExplainer(
            m, FRAME, loan_risk(FRAME) + FRAME["debt"], "regression", groups=by_age
        ),
        {"groups": by_age},
        ROWS,
    ),
    "fast": (
        forest,
        lambda m: xt.FastCalibratedExplainer.tune(m, FRAME, Y, perturbation_factor=2, severity=0.3),
        INSIDE,
        ROWS,
    ),
    "module": (
        lambda: net(2, 3),
        lambda m: xt.LogicSHAP(m, NUMBERS, value="gaussian"),
        OUTSIDE,
        NUMBERS[:3],
    ),
    "polars": (
        lambda: of_polars,
        lambda m: xt.LogicSHAP(m, POLARS, background=5),
        OUTSIDE,
        POLARS[:3],
    ),
    "concepts": (bottleneck, lambda m: xt.LogicSHAP(m, IMAGES), OUTSIDE, IMAGES[:3]),
    "anova": (
        forest,
        lambda m: xt.MetaANOVA(m, FRAME, samples=200, max_terms=[4, 2], max_order=3),
        INSIDE,
        None,
    ),
    "nim": (forest, lambda m: xt.MetaANOVA(m, FRAME, samples=100).fit(steps=20), INSIDE, ROWS),
}


def answers(name, explainer):
    if (rows := CASES[name][3]) is None:
        found = explainer.screen()
        return [str(found), found.scores.tolist()]
    found = explainer.explain(rows)
    return [str(found), row_records(found)]


def reopened(name, folder):
    model, _, needs, _ = CASES[name]
    return xt.load(folder) if needs is INSIDE else xt.load(folder, model(), **needs)


if __name__ == "__main__":
    print(
        json.dumps(
            {
                path.name: answers(path.name, reopened(path.name, path))
                for path in Path(sys.argv[1]).iterdir()
            }
        )
    )
