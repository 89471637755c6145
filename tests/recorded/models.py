"""One model of each family, built from fixed numbers, so that no library's fitting can move it."""

import json
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
import xgboost
from sklearn import compose, ensemble, impute, linear_model, pipeline, preprocessing, tree
from torch import nn
from transformers import BertConfig

from tests.samples import loan_risk
from tests.text.models import ID

TREES = Path(__file__).with_name("trees.json")


def fixed(seed, *shape):
    """Normal numbers from NumPy's legacy generator, whose stream is frozen."""
    return np.random.RandomState(seed).standard_normal(shape)


_noise = fixed(0, 8, 160)
LOANS = pd.DataFrame(
    {
        "age": (45 + 12 * _noise[0]).round(),
        "income": np.where(_noise[1] > 1.2, np.nan, (3 + _noise[2]).round(2)),
        "housing": np.array(["own", "rent", "free"])[np.digitize(_noise[3], [0, 1.1])],
        "debt": (0.5 + _noise[4] / 4).round(3),
    }
)
RISK = loan_risk(LOANS) + _noise[5] / 2
LABELS = np.where(RISK > 0, "bad", "good")

NUMBERS = pd.DataFrame(fixed(1, 160, 5).round(2), columns=list("abcde"))
VALUES = (NUMBERS.a * NUMBERS.b + NUMBERS.c - NUMBERS.d / 2 + _noise[6] / 3).to_numpy()
SIGNS = (VALUES > 0).astype(int)
THIRDS = np.digitize(VALUES, [-0.6, 0.6])


def _fitted_trees():
    return {
        "tree": tree.DecisionTreeClassifier(max_depth=4, random_state=0).fit(NUMBERS, SIGNS),
        "forest": ensemble.RandomForestClassifier(3, max_depth=3, random_state=0).fit(
            NUMBERS, THIRDS
        ),
        "regressor": tree.DecisionTreeRegressor(max_depth=4, random_state=0).fit(NUMBERS, VALUES),
    }


def _members(model):
    return [member.tree_ for member in getattr(model, "estimators_", [model])]


def record_trees():
    record = {}
    for name, model in _fitted_trees().items():
        states = [member.__getstate__() for member in _members(model)]
        record[name] = [
            {
                "nodes": {key: state["nodes"][key].tolist() for key in state["nodes"].dtype.names},
                "values": state["values"].tolist(),
                "max_depth": state["max_depth"],
            }
            for state in states
        ]
    booster = xgboost.XGBClassifier(n_estimators=4, max_depth=3, n_jobs=1).fit(NUMBERS, SIGNS)
    record["booster"] = json.loads(booster.get_booster().save_raw("json"))
    TREES.write_text(json.dumps(record, separators=(",", ":")) + "\n")


@cache
def stored_trees(name):
    """A fitted estimator whose nodes are replaced by the recorded ones."""
    model = _fitted_trees()[name]
    for member, stored in zip(_members(model), json.loads(TREES.read_text())[name], strict=True):
        values = np.array(stored["values"])
        nodes = np.zeros(len(values), member.__getstate__()["nodes"].dtype)
        for key, column in stored["nodes"].items():
            nodes[key] = column
        sizes = {"max_depth": stored["max_depth"], "node_count": len(nodes)}
        member.__setstate__({**sizes, "nodes": nodes, "values": values})
    return model


def booster():
    model = xgboost.XGBClassifier(n_jobs=1)
    model.load_model(bytearray(json.dumps(json.loads(TREES.read_text())["booster"]).encode()))
    return model


def linear_pipeline():
    numbers = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler())
    columns = compose.make_column_transformer(
        (numbers, ["age", "income", "debt"]), (preprocessing.OneHotEncoder(), ["housing"])
    )
    model = pipeline.make_pipeline(columns, linear_model.LogisticRegression()).fit(LOANS, LABELS)
    model[-1].coef_ = np.array([[1.3, 0.2, -0.7, 0.9, 1.1, -2.0]])
    model[-1].intercept_ = np.array([-0.3])
    return model


def _with_fixed_weights(module, scale):
    with torch.no_grad():
        for seed, weights in enumerate(module.parameters(), 10):
            weights.copy_(torch.tensor(fixed(seed, *weights.shape)) * scale)
    return module


def net():
    return _with_fixed_weights(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2)), 0.6)


class BagOfWords(nn.Module):
    """A text classifier with the interface of Hugging Face's."""

    def __init__(self):
        super().__init__()
        self.config = BertConfig(id2label={0: "no", 1: "yes"})
        self.embedding = nn.Embedding(len(ID), 6)
        self.head = nn.Linear(6, 2)
        _with_fixed_weights(self, 0.7)

    def forward(self, input_ids, attention_mask):
        total = (self.embedding(input_ids) * attention_mask[..., None]).sum(1)
        return SimpleNamespace(logits=self.head(torch.tanh(total / 3)))


# The model, its table and its labels.
FAMILIES = {
    "tree": (lambda: stored_trees("tree"), NUMBERS, SIGNS),
    "forest": (lambda: stored_trees("forest"), NUMBERS, THIRDS),
    "booster": (booster, NUMBERS, SIGNS),
    "linear": (linear_pipeline, LOANS, LABELS),
    "net": (net, NUMBERS, SIGNS),
    "function": (lambda: loan_risk, LOANS, RISK),
    "regressor": (lambda: stored_trees("regressor"), NUMBERS, VALUES),
}
