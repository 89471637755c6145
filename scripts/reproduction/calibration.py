"""Coverage, calibration error, and how each method's weights agree with Shapley values."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import compose, datasets, ensemble, pipeline, preprocessing
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import xai_torch as xt
from scripts.reproduction.teachers import Lines
from xai_torch.calibration import fast as fast_method

_REGRESSIONS = {
    "California housing": ("california_housing.csv", "median_house_value", "ocean_proximity"),
    "Abalone": ("abalone.csv", "rings", "sex"),
}


def parts(X: Any, y: Any, seed: int) -> list[tuple[Any, Any]]:
    """Half of the rows to train, a quarter to calibrate and a quarter to test."""
    X, X_rest, y, y_rest = train_test_split(X, y, test_size=0.5, random_state=seed)
    X_cal, X_test, y_cal, y_test = train_test_split(
        X_rest, y_rest, test_size=0.5, random_state=seed
    )
    return [(X, y), (X_cal, y_cal), (X_test, y_test)]


def coverage(folder: Path, splits: int = 10) -> Lines:
    yield ["Data", "Intervals", "Coverage at 90%", "Median width"]
    for name, (file, label, category) in _REGRESSIONS.items():
        table = pd.read_csv(folder / file, dtype={category: "category"})
        # California has five islands, too few for a group.
        table = table[table[category] != "ISLAND"]
        kinds: dict[str, Any] = {
            "Constant": {"difficulty": None},
            '`difficulty="forest"`': {"difficulty": "forest"},
        }
        kinds[f'`groups="{category}"`'] = {"groups": category}
        figures = []
        for seed in range(splits):
            train, calibration, test = parts(table.drop(columns=label), table[label], seed)
            box = xt.wrap(
                ensemble.HistGradientBoostingRegressor(random_state=0).fit(*train), train[0]
            )
            runs = [
                xt.CalibratedExplainer(box, *calibration, **keywords).reliability(*test)
                for keywords in kinds.values()
            ]
            figures.append([(run.coverage, run.width) for run in runs])
        for kind, (share, width) in zip(kinds, np.array(figures, float).mean(0), strict=True):
            yield [name, kind, share, f"{width:,.1f}"]


def overconfidence(folder: Path) -> Lines:
    yield ["Test rows", "Error before", "Error after", "Chance alone"]
    table = pd.read_csv(folder / "adult.csv").drop(columns="split")
    (X, y), calibration, test = parts(table.drop(columns="income"), table["income"], 0)
    text = (
        preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        list(X.select_dtypes(exclude="number")),
    )
    steps = compose.make_column_transformer(text, remainder=preprocessing.StandardScaler())
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        net = pipeline.make_pipeline(
            steps, MLPClassifier((64, 64), max_iter=100, random_state=0)
        ).fit(X[:3000], y[:3000])
    result = xt.CalibratedExplainer(net, *calibration).reliability(*test)
    yield [f"{result.n_rows:,}", result.error_before, result.error_after, result.chance]


def agreement() -> Lines:
    yield ["Data", "Model", "`local`", "`factual`", "Fast", "Fast, over all rows"]
    cancer, diabetes = (
        datasets.load_breast_cancer(return_X_y=True),
        datasets.load_diabetes(return_X_y=True),
    )
    for name, data, kind, model in (
        ("Breast cancer", cancer, "Forest", ensemble.RandomForestClassifier(random_state=0)),
        ("Breast cancer", cancer, "Booster", ensemble.GradientBoostingClassifier(random_state=0)),
        (
            "Breast cancer",
            cancer,
            "Logistic",
            pipeline.make_pipeline(preprocessing.StandardScaler(), LogisticRegression()),
        ),
        ("Diabetes", diabetes, "Forest", ensemble.RandomForestRegressor(random_state=0)),
        ("Diabetes", diabetes, "Booster", ensemble.GradientBoostingRegressor(random_state=0)),
    ):
        train, calibration, (rows, _) = parts(data[0], data[1], 0)
        box = xt.wrap(model.fit(*train), train[0])
        shap = xt.LogicSHAP(box, calibration[0]).explain(rows[:50]).values.numpy()
        explainers: list[Any] = [
            xt.CalibratedExplainer(box, *calibration, method=way) for way in ("local", "factual")
        ]
        explainers.append(xt.FastCalibratedExplainer(box, *calibration))
        found = [
            fast_method.agreement(explainer.explain(rows[:50]).feature_weights.numpy(), shap)
            for explainer in explainers
        ]
        yield [name, kind, *(agreement["per_row"] for agreement in found), found[-1]["overall"]]
