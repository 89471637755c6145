"""Whether calibration harms a model of 3 to 100 classes, from 200 calibration rows on."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn import datasets, ensemble, pipeline, preprocessing
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

import xai_torch as xt
from scripts.reproduction.teachers import Lines
from xai_torch.apps.checks import check_reliability

Array = NDArray[Any]
# Each file, its label, and the columns that are no features.
_FILES = {
    "Abalone's sex": ("abalone.csv", "sex", []),
    "California's coast": ("california_housing.csv", "ocean_proximity", []),
    "Adult's occupation": ("adult.csv", "occupation", ["split", "native_country"]),
    "Bike's hour": ("bike_sharing_hourly.csv", "hr", ["instant", "dteday"]),
    "Letter": ("letter_recognition.csv", "letter", []),
}
_MOST_ROWS, _SIZES, _LEAST_TEST_ROWS = 10_000, (200, 2000), 500


def several_classes(folder: Path, splits: int = 10) -> Lines:
    """Each line has the means over splits of the rows that the model has not seen."""
    yield ["Table", "Classes", "Model", "Rows", "Error", "Brier score", "Accuracy", "Failed checks"]
    for name, X, y in _tables(folder):
        half = len(y) // 2
        models = {
            "Logistic": pipeline.make_pipeline(
                preprocessing.StandardScaler(), LogisticRegression(max_iter=300)
            ),
            "Forest": ensemble.RandomForestClassifier(50, min_samples_leaf=2, random_state=0),
            "Naive Bayes": GaussianNB(),
        }
        for kind, model in models.items():
            model.fit(X[:half], y[:half])
            is_known = np.isin(y[half:], model.classes_)
            stated = model.predict_proba(X[half:][is_known])
            labels = np.searchsorted(model.classes_, y[half:][is_known])
            for size in (size for size in _SIZES if size + _LEAST_TEST_ROWS <= len(labels)):
                runs = np.array([_run(stated, labels, size, seed) for seed in range(splits)])
                changes = [
                    f"{before:.3f} → {after:.3f}"
                    for before, after in runs[:, :-1].mean(0).reshape(-1, 2)
                ]
                yield [
                    name,
                    len(model.classes_),
                    kind,
                    f"{size:,}",
                    *changes,
                    int(runs[:, -1].sum()),
                ]


def _run(stated: Array, labels: Array, size: int, seed: int) -> list[float]:
    """The error, Brier score and accuracy, before and after, and whether the check fails."""
    calibration, test = np.split(np.random.default_rng(seed).permutation(len(labels)), [size])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No calibration row is of the class")
        explainer = xt.CalibratedExplainer(
            lambda x: x, stated[calibration], labels[calibration], output="probability"
        )
        calibrated = xt.VennAbers(stated[calibration], labels[calibration])(
            stated[test]
        ).point.numpy()
    result, truth = (
        explainer.reliability(stated[test], labels[test]),
        np.eye(stated.shape[1])[labels[test]],
    )
    assert result.error_before is not None and result.error_after is not None
    brier = [np.square(shares - truth).sum(1).mean() for shares in (stated[test], calibrated)]
    accuracy = [np.mean(shares.argmax(1) == labels[test]) for shares in (stated[test], calibrated)]
    return [
        result.error_before,
        result.error_after,
        *brier,
        *accuracy,
        not check_reliability(result).passed,
    ]


def _tables(folder: Path) -> Iterator[tuple[str, Array, Array]]:
    """Shuffled, with numbers for features."""
    for name, (file, label, dropped) in _FILES.items():
        table = (
            pd.read_csv(folder / file)
            .drop(columns=dropped)
            .dropna()
            .sample(frac=1, random_state=0)[:_MOST_ROWS]
        )
        yield (
            name,
            pd.get_dummies(table.drop(columns=label)).to_numpy(float),
            table[label].to_numpy(),
        )
    random, (images, digits) = np.random.default_rng(0), datasets.load_digits(return_X_y=True)
    order = random.permutation(len(digits))
    yield "Digits", images[order], digits[order]
    # No image is in both halves.
    pairs = np.concatenate(
        [random.choice(part, (_MOST_ROWS // 2, 2)) for part in np.array_split(order, 2)]
    )
    yield "Two digits", images[pairs].reshape(len(pairs), -1), digits[pairs] @ [10, 1]
    points, blobs = datasets.make_blobs(_MOST_ROWS, 10, centers=100, random_state=0)[:2]
    yield "Separate blobs", points, blobs
