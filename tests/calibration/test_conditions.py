"""Factual weights and alternatives, against a naive loop over what their conditions say."""

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import xai_torch as xt
from tests.samples import Recorder, loan_risk, loans
from xai_torch.calibration.perturbations import bin_means, is_irregular
from xai_torch.data.features import Feature

DATA, LABELS = loans(300)
DATA.loc[::10, "housing"] = None
VALUES = loan_risk(DATA) + np.random.default_rng(1).normal(size=300)
ROWS = pd.concat(
    [loans(3, seed=1)[0], DATA[DATA["income"].isna()][:1], DATA[:1]], ignore_index=True
)
NUMBERS = ["age", "income", "debt"]


def three(frame):
    return np.outer(loan_risk(frame), [-1, 0, 1])


TASKS = {
    "two classes": (loan_risk, 1 * (LABELS == "bad"), {"task": "classification"}),
    "three classes": (three, np.digitize(VALUES, [-1, 1]), {"target": 2}),
    "regression": (loan_risk, VALUES, {"task": "regression"}),
    "threshold": (loan_risk, VALUES, {"threshold": 0.5}),
    "groups": (loan_risk, VALUES, {"task": "regression", "groups": "married"}),
}


def cuts(name, task, depth):
    y = VALUES <= 0.5 if task == "threshold" else TASKS[task][1]
    tree = (
        DecisionTreeRegressor() if y.dtype == float else DecisionTreeClassifier(criterion="entropy")
    )
    present = DATA[name].notna()
    tree.set_params(max_depth=depth).fit(DATA.loc[present, [name]], y[present])
    return np.sort(tree.tree_.threshold[tree.tree_.feature == 0])


def quartiles(name, condition):
    """With their shares. The bins of an irregular range have tests of their own."""
    values = DATA.query(condition)[name].dropna()
    if is_irregular(values.to_numpy()):
        return bin_means(Feature(name, whole=name == "age"), values.to_numpy(float))
    return values.quantile(
        [0.25, 0.5, 0.75], "nearest" if name == "age" else "linear"
    ).tolist(), None


def mean_triple(explainer, row, name, settings):
    values, masses = settings
    result = explainer.explain(pd.concat([row] * len(values)).assign(**{name: values}))
    triples = np.c_[
        result.prediction_interval[:, 0], result.prediction, result.prediction_interval[:, 1]
    ]
    return np.average(triples, 0, masses)


def other_levels(row, name):
    """With their counts."""
    column, level = DATA[name], row[name].iloc[0]
    counts = column[column.notna() if pd.isna(level) else column != level].value_counts(
        dropna=False
    )
    return counts.index.tolist(), counts.tolist()


@pytest.mark.parametrize("task", list(TASKS)[:4])
def test_factual_weights_compare_with_the_other_side_of_their_condition(task):
    model, y, options = TASKS[task]
    explainer = xt.CalibratedExplainer(model, DATA, y, method="factual", **options)
    for line in explainer.explain(ROWS).to_frame().itertuples():
        row, name = ROWS[line.row : line.row + 1], line.feature
        if name not in NUMBERS:
            assert line.condition == (
                f"{name} is missing"
                if pd.isna(line.feature_value)
                else f"{name} = {line.feature_value}"
            )
            without = mean_triple(explainer, row, name, other_levels(row, name))
        elif pd.isna(line.feature_value):
            assert line.condition == f"{name} is missing"
            sides = [f"{name} {sign} {cuts(name, task, 1)[0]}" for sign in ("<=", ">")]
            triples = [mean_triple(explainer, row, name, quartiles(name, side)) for side in sides]
            without = np.average(triples, 0, [len(DATA.query(side)) for side in sides])
        else:
            assert row.eval(line.condition).all()
            assert (
                len(DATA.query(f"{name} <= {line.condition.split()[2]}"))
                == (DATA[name] <= cuts(name, task, 1)[0]).sum()
            )
            without = mean_triple(explainer, row, name, quartiles(name, f"not {line.condition}"))
        np.testing.assert_allclose(
            [line.weight_high, line.weight, line.weight_low], line.prediction - without, atol=1e-12
        )


@pytest.mark.parametrize("task", TASKS)
def test_alternatives_are_the_bins_beside_the_rows_and_the_other_levels(task):
    model, y, options = TASKS[task]
    explainer = xt.CalibratedExplainer(model, DATA, y, **options)
    frame = explainer.alternatives(ROWS).to_frame()
    assert not frame.duplicated(["row", "condition"]).any()
    for (i, name), lines in frame.groupby(["row", "feature"]):
        row = ROWS[i : i + 1]
        if name in NUMBERS and not row[name].isna().all():
            edges, cell = cuts(name, task, 3), row[name].iloc[0]
            sides = [
                *(f"{name} <= {e}" for e in edges[edges < cell][-1:]),
                *(f"{name} > {e}" for e in edges[edges >= cell][:1]),
            ]
            ranges = [text for text in lines["condition"] if "missing" not in text]
            assert sorted(len(DATA.query(text)) for text in ranges) == sorted(
                len(DATA.query(text)) for text in sides
            )
        elif name not in NUMBERS:
            assert len(lines) == len(other_levels(row, name)[0])
        for line in lines.itertuples():
            _, sign, text = line.condition.split()
            level = {"True": True, "False": False, "missing": np.nan}.get(text, text)
            values = quartiles(name, line.condition) if sign in ("<=", ">") else ([level], None)
            found = [line.prediction_low, line.prediction, line.prediction_high]
            np.testing.assert_allclose(found, mean_triple(explainer, row, name, values), atol=1e-12)


def test_rules_remove_impossible_alternatives_and_settings():
    model, rule = Recorder(loan_risk), "married -> age >= 30"
    data = DATA[~DATA["married"] | (DATA["age"] >= 30)]
    explainer = xt.CalibratedExplainer(
        model, data, VALUES[data.index], "regression", method="factual", rules=rule
    )
    rows = data[:2].assign(age=[20, 50], married=False)
    frame = explainer.alternatives(rows).to_frame()
    assert frame.loc[frame["condition"] == "married = True", "row"].tolist() == [1]
    explainer.explain(data)
    assert not any((table["married"] & (table["age"] < 30)).any() for table in model.tables)


def test_constant_empty_and_date_columns():
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(300), "D")
    data = pd.DataFrame({"fee": 1.0, "none": np.nan, "day": days})
    explainer = xt.CalibratedExplainer(
        lambda f: f["fee"] + (f["day"] >= "2024-03-01"),
        data,
        1.0 + (days >= "2024-03-01"),
        "regression",
        method="factual",
    )
    result = explainer.explain(data[-2:].assign(fee=[1.0, 3.0]))
    assert result.conditions[1].tolist() == ["fee = 3", "none is missing", "day > 2024-02-29"]
    np.testing.assert_allclose(result.feature_weights, [[0, 0, 1], [2, 0, 1]])
    assert len(explainer.alternatives(data[:0]).to_frame()) == 0


@pytest.mark.parametrize("task", TASKS)
def test_plots_show_the_prediction_the_weights_and_the_alternatives(task):
    model, y, options = TASKS[task]
    explainer = xt.CalibratedExplainer(model, DATA, y, method="factual", **options)
    row, alternatives = explainer.explain(ROWS)[0], explainer.alternatives(ROWS)
    (axes,) = xt.plot(row).axes
    assert sorted(bar.get_width() for bar in axes.patches) == sorted(row.feature_weights.tolist())
    assert {label.get_text() for label in axes.get_yticklabels()} == set(row.conditions)
    (band,), (point,) = axes.child_axes[0].patches, axes.child_axes[0].lines
    drawn = [band.get_x(), band.get_x() + band.get_width(), *point.get_xdata()]
    assert drawn == pytest.approx([*row.prediction_interval.tolist(), float(row.prediction)])
    dots = xt.plot(alternatives[0]).axes[0].collections[-1].get_offsets()[1:, 0]
    assert (
        dots.tolist()
        == sorted(alternatives[0].to_frame()["prediction"], key=lambda p: -abs(p - row.prediction))[
            :9
        ]
    )
    for result in (alternatives, alternatives[:0], explainer.reliability()):
        xt.plot(result).canvas.draw()


@pytest.mark.parametrize("classes", [0, 2, 7])
def test_cuts_are_those_of_scikit_learns_trees(classes):
    random = np.random.default_rng(classes)
    x = random.integers(60, size=(900, 1)) * 2.0
    y = np.sin(x[:, 0] / 15) + random.normal(size=len(x))
    tree = DecisionTreeRegressor(max_depth=3)
    if classes:
        y = y.argsort().argsort() * classes // len(y)
        tree = DecisionTreeClassifier(criterion="entropy", max_depth=3)
    nodes = tree.fit(x, y).tree_
    explainer = xt.CalibratedExplainer(tree, x, y, method="factual")
    cuts = {float(text.split()[-1]) for text in explainer.alternatives(x[:1]).conditions}
    assert cuts == set(nodes.threshold[nodes.feature >= 0])
    assert float(explainer.explain(x[:1]).conditions[0, 0].split()[-1]) == nodes.threshold[0]
