"""Another spelling of a level is that level, and a doubtful row says so, wherever rows come in."""

import json
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from lightgbm import LGBMClassifier
from sklearn import compose, ensemble, impute, linear_model, neighbors, pipeline, preprocessing

import xai_torch as xt
from tests.commands import run
from tests.shipping.test_service import explain, served

PLAN = "Month-to-month café"
SPELLINGS = [
    PLAN,
    PLAN.lower(),
    PLAN.upper(),
    " Month-to-month\xa0 café ",
    "Month - to - month cafe\u0301",
]
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "plan": RANDOM.choice([PLAN, "One year", "Two years"], 300),
        "age": RANDOM.uniform(18, 80, 300),
    }
)
Y = np.where(RANDOM.random(300) < np.where(X["plan"] == PLAN, 0.9, 0.1), "Leaves", "Stays")
# Every spelling, then an empty row and an unknown level.
ROWS = pd.DataFrame({"plan": [*SPELLINGS, None, "Weekly"], "age": [30.0] * 5 + [np.nan, 30.0]})


def encoded(encoder, head):
    steps = compose.make_column_transformer((encoder, ["plan"]), remainder=impute.SimpleImputer())
    return pipeline.make_pipeline(steps, head).fit(X, Y)


def one_hot(head):
    return encoded(preprocessing.OneHotEncoder(handle_unknown="ignore"), head)


MODELS = {
    "linear": lambda: one_hot(linear_model.LogisticRegression()),
    "host": lambda: one_hot(neighbors.KNeighborsClassifier(15)),
    "ordinal": lambda: encoded(
        preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=9),
        ensemble.RandomForestClassifier(5, max_depth=2, random_state=0),
    ),
    "lightgbm": lambda: LGBMClassifier(
        n_estimators=10, n_jobs=1, verbose=-1, min_data_per_group=5
    ).fit(X.astype({"plan": "category"}), Y),
}


def assert_right(model, predictions, cautions):
    expected = model.predict_proba(ROWS[:1].astype({"plan": "category"}))[0, 1]
    np.testing.assert_allclose(predictions[:5], expected, atol=1e-6)
    assert not any(cautions[:5])
    assert "Every value of this row is missing" in cautions[5]
    assert "'plan' has the value 'Weekly', which is unknown" in cautions[6]


@pytest.fixture(params=MODELS)
def model(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    joblib.dump(fitted := MODELS[request.param](), "model.joblib")
    return fitted


def test_in_python_batch_and_the_service(model, capsys):
    explainer = xt.LogicSHAP(model, X, scale="probability")
    result = explainer.explain(ROWS)
    assert_right(model, result.predictions, result.caution)
    assert result.caution[6] in str(result[6]) and "Caution" not in str(result[0])

    xt.save(explainer, "bundle")
    ROWS.to_csv("rows.csv", index=False)
    assert run("batch bundle rows.csv --out out.csv --model model.joblib --trust") == 0
    lines = pd.read_csv("out.csv")
    assert_right(model, lines["predictions"], lines["caution"].fillna("").tolist())
    assert "2 rows had a level that the model does not know, or no value" in capsys.readouterr().out

    with served("bundle", model) as client:
        # The second answer comes from the cache.
        for _ in range(2):
            results = explain(client, ROWS).json()["results"]
            assert_right(
                model, *([result[key] for result in results] for key in ("predictions", "caution"))
            )


@pytest.mark.parametrize("model", ["linear", "lightgbm"], indirect=True)
def test_in_explain_with_the_user_s_model(model, capsys):
    pd.concat([ROWS.assign(y="LEAVES"), X.assign(y=Y)]).rename(columns=str.upper).to_csv(
        "t.csv", index=False
    )
    flags = "--label y --model model.joblib --trust --methods reasons --rows 0 1 2 3 4 5 6"
    assert run(f"explain t.csv {flags}") == 0
    rows = json.loads(Path("xai-report/results.json").read_text())["rows"]
    assert_right(model, *([row[key] for row in rows] for key in ("prediction", "caution")))
    printed, page = capsys.readouterr().out, Path("xai-report/report.html").read_text()
    assert (
        printed.count("which is unknown to the model")
        == page.count("which is unknown to the model")
        == 1
    )


def test_every_local_method_flags_the_row():
    model = MODELS["linear"]()
    explainers = [
        xt.PAXp(model, X),
        xt.CalibratedExplainer(model, X, Y),
        xt.FastCalibratedExplainer(model, X, Y),
    ]
    for explainer in explainers:
        result = explainer.explain(ROWS)
        assert [bool(caution) for caution in result.caution] == [False] * 5 + [True] * 2
        frame = result.to_frame()
        assert set(frame["row"][frame["caution"] != ""]) == {5, 6}


def test_levels_that_the_model_tells_apart_by_case_stay_apart():
    frame = X.assign(plan=X["plan"].map({PLAN: "MS", "One year": "Ms", "Two years": "Dr"}))
    explainer = xt.LogicSHAP(lambda table: 1.0 * (table["plan"] == "MS"), frame)
    assert explainer.explain(frame[:3].assign(plan=["MS", "Ms", " MS"])).predictions.tolist() == [
        1,
        0,
        1,
    ]
    with pytest.raises(
        xt.InputError, match="'ms', which could be any of the known values 'MS', 'Ms'"
    ):
        explainer.explain(frame[:1].assign(plan="ms"))


@pytest.mark.parametrize("source", ["in.csv", "in.parquet"])
def test_long_ids_reach_the_model_whole_from_a_file_and_a_request(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shops = [2**60 + 1, 2**60 + 2, 2**60 + 3]
    frame = pd.DataFrame({"shop": shops * 10, "age": np.arange(30.0)})
    steps = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(), ["shop"]), remainder="passthrough"
    )
    model = pipeline.make_pipeline(steps, linear_model.LinearRegression()).fit(
        frame, frame["shop"] % 8
    )
    joblib.dump(model, "model.joblib")
    table = frame.assign(y=frame["shop"] % 8 + frame["age"] / 99)
    if source.endswith("csv"):
        spellings = ["{}", "{:,}", "{}.0", "{:,}.00", "+{}"] * 6
        table.assign(shop=list(map(str.format, spellings, table["shop"]))).to_csv(
            source, index=False
        )
    else:
        table.to_parquet(source)
    flags = "--label y --model model.joblib --trust --methods reasons --rows 0 --bundles bundles"
    assert run(f"explain {source} {flags}") == 0
    xt.save(xt.LogicSHAP(model, frame), "bundle")
    for bundle, field in (("bundle", "predictions"), ("bundles/reasons", "predicted_class")):
        assert run(f"batch {bundle} {source} --out out.csv") == 0
        np.testing.assert_allclose(pd.read_csv("out.csv")[field][:3], [1, 2, 3], atol=1e-6)
    with served("bundle") as client:
        results = explain(client, [{"shop": shop, "age": 1} for shop in shops]).json()["results"]
    np.testing.assert_allclose([result["predictions"] for result in results], [1, 2, 3], atol=1e-6)


def code_net():
    """It answers with the code of the first column."""
    net = torch.nn.Linear(2, 1, bias=False)
    net.weight.data = torch.tensor([[1.0, 0.0]])
    return net


def test_a_parquet_file_s_categories_fix_a_module_s_codes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plans = pd.Categorical(X["plan"], ["Two years", "absent", PLAN, "One year"])
    X.assign(plan=plans, y=plans.codes + X["age"] / 99).to_parquet("t.parquet")
    assert (
        run(
            "explain t.parquet --label y --model tests.shipping.test_levels:code_net "
            "--methods reasons"
        )
        == 0
    )
    rows = json.loads(Path("xai-report/results.json").read_text())["rows"]
    assert [row["prediction"] for row in rows] == [plans.codes[row["row"]] for row in rows]
