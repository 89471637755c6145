"""Experiments on public tables."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import xgboost
from scipy.stats import spearmanr

from scripts.reproduction.teachers import LONG_RUN, Lines, timed_surrogate, trained
from scripts.reproduction.teachers import NAMES as TEACHERS
from trainers.experiment import Experiment, Split
from trainers.teacher import boxed, teacher_score

_TABLES = {
    "California": Experiment(data="california_housing.csv", label="median_house_value"),
    "Adult": Experiment(data="adult.csv", label="income", drop=["split"], task="classification"),
    "Bike": Experiment(
        data="bike_sharing_hourly.csv",
        label="cnt",
        drop=["instant", "dteday", "casual", "registered"],
    ),
    "Abalone": Experiment(data="abalone.csv", label="rings"),
    "German credit": Experiment(
        data="german_credit.csv", label="credit_risk", task="classification"
    ),
}
_LETTERS = Experiment(data="letter_recognition.csv", label="letter", task="classification")
_WITH_TRIPLES = ("California", "Bike")
_OVERTRAINED = ("California", "Adult")
_LEADERS = 3


def absent_files(folder: Path) -> list[str]:
    names = [
        *(table.data for table in _TABLES.values()),
        _LETTERS.data,
        "titanic.csv",
        "sst2.csv",
        "mnist_5k.npz",
    ]
    return [name for name in names if not (folder / name).is_file()]


def _split(name: str, folder: Path) -> Split:
    table = _LETTERS if name == "Letters" else _TABLES[name]
    return replace(table, data=str(folder / table.data)).split()


def surrogates(folder: Path) -> Lines:
    yield [
        "Table",
        "Teacher",
        "Order",
        "Terms",
        "R² held out",
        "R² shuffled",
        "Teacher's score",
        "NIM's",
        "CPU-seconds",
    ]
    for name in [*_TABLES, "Letters"]:
        split = _split(name, folder)
        kinds = ["mlp"] if name == "Letters" else ["xgboost", "mlp"]
        teachers = {TEACHERS[kind]: trained(kind, split) for kind in kinds}
        if name in _OVERTRAINED:
            teachers["MLP, 4 times longer"] = trained("mlp", split, LONG_RUN)
        for kind, model in teachers.items():
            box = boxed(model, split)
            orders: list[int | None] = [None]
            if kind == "XGBoost" and name in _WITH_TRIPLES:
                orders += [2, 3]
            elif kind not in TEACHERS.values():
                orders += [2]
            for order in orders:
                nim, seconds = timed_surrogate(box, split, order)
                scores = (
                    teacher_score(box, split)[1],
                    split.score(nim.predict(split.X_test).numpy())[1],
                )
                fidelities = nim.fidelity, nim.shuffled_fidelity
                yield [
                    name,
                    kind,
                    order or "Default",
                    len(nim.terms),
                    *fidelities,
                    *scores,
                    f"{seconds:.1f}",
                ]


def importance(folder: Path) -> Lines:
    yield ["Table", "The NIM's leaders", "SHAP's leaders", "Spearman over all features"]
    for name in _TABLES:
        split = _split(name, folder)
        model = trained("xgboost", split)
        shares = timed_surrogate(boxed(model, split), split, 2)[0].importance()
        ours = np.array(
            [
                sum(s / len(term) for term, s in shares.items() if column in term)
                for column in split.X
            ]
        )
        rows = xgboost.DMatrix(split.X_test[:1000], enable_categorical=True)
        shap = np.square(model.get_booster().predict(rows, pred_contribs=True)[:, :-1]).mean(0)
        leaders = [
            ", ".join(
                f"{split.X.columns[j]} {sizes[j] / sizes.sum():.0%}"
                for j in np.argsort(-sizes)[:_LEADERS]
            )
            for sizes in (ours, shap)
        ]
        yield [name, *leaders, f"{spearmanr(ours, shap).statistic:.2f}"]
