"""The model gets the user's own data, and nothing keeps a column that it never reads."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn import calibration, ensemble, impute, linear_model, preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from torch import nn

import xai_torch as xt

RANDOM = np.random.default_rng(0)
# Neighbours, which are all the same float64.
IDS = 2**60 + RANDOM.integers(1, 5, 80)
A = RANDOM.normal(size=80)
TRUTH = A + IDS % 7


def remainders(ids):
    return np.array([0 if pd.isna(value) else int(value) % 7 for value in ids])


def of_frame(table):
    frame = pl.from_arrow(table) if isinstance(table, pa.Table) else table
    return np.asarray(frame["a"]) + remainders(frame["id"].to_list())


class Hashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.arange(7.0)[:, None])

    def forward(self, ids):
        return self.table(ids.long() % 7).sum((1, 2))


WITH_NULL = [*IDS[:-1].tolist(), None]
ID_CASES = {
    "pandas": (of_frame, pd.DataFrame({"a": A, "id": IDS}), TRUTH),
    "unsigned": (
        of_frame,
        pd.DataFrame({"a": A, "id": IDS.astype(np.uint64) + np.uint64(7 * 2**60)}),
        TRUTH,
    ),
    "nullable": (of_frame, pd.DataFrame({"a": A, "id": pd.array(WITH_NULL, "Int64")}), TRUTH),
    "polars": (of_frame, pl.DataFrame({"a": A, "id": WITH_NULL}), TRUTH),
    "arrow": (of_frame, pa.table({"a": A, "id": WITH_NULL}), TRUTH),
    "array": (lambda x: x[:, 0] % 7 + x[:, 1], np.column_stack([IDS, IDS % 2]), IDS % 7 + IDS % 2),
    "objects": (
        lambda x: remainders(x[:, 1]),
        np.array([*zip(A.tolist(), IDS.tolist(), strict=True)], object),
        IDS % 7,
    ),
    "tensors": (lambda a, ids: a + ids % 7, (torch.from_numpy(A), torch.from_numpy(IDS)), TRUTH),
    "module": (Hashed(), torch.from_numpy(IDS)[:, None], IDS % 7),
    "module on a frame": (Hashed(), pd.DataFrame({"id": IDS}), IDS % 7),
    "above float32": (Hashed(), pd.DataFrame({"id": IDS - 2**60 + 7 * 2**28}), (IDS - 2**60) % 7),
    "in a float tensor": (
        Hashed(),
        torch.from_numpy(IDS - 2**60 + 7 * 2**28).double()[:, None],
        (IDS - 2**60) % 7,
    ),
}


@pytest.mark.parametrize(("model", "data", "truth"), ID_CASES.values(), ids=ID_CASES)
def test_large_ids_reach_the_model_whole_also_from_a_bundle(model, data, truth, tmp_path):
    explainer = xt.LogicSHAP(model, data, output="value")
    for loaded in (explainer, xt.load(xt.save(explainer, tmp_path), model)):
        np.testing.assert_allclose(loaded.explain(data).predictions[:-1], truth[:-1])


@pytest.mark.parametrize(
    "head", [linear_model.LinearRegression(), svm.SVR()], ids=["converted", "host"]
)
def test_an_encoder_tells_large_ids_apart(head):
    frame = pd.DataFrame({"a": A, "id": IDS})
    steps = make_column_transformer(
        (preprocessing.OneHotEncoder(), ["id"]), remainder="passthrough"
    )
    model = make_pipeline(steps, head).fit(frame, TRUTH)
    result = xt.LogicSHAP(model, frame).explain(frame[:9])
    np.testing.assert_allclose(result.predictions, model.predict(frame[:9]))
    assert result.to_frame()["feature_value"][1::2].tolist() == IDS[:9].tolist()


def test_a_large_id_that_data_did_not_announce_is_refused():
    explainer = xt.LogicSHAP(of_frame, pd.DataFrame({"a": A, "id": IDS % 100}))
    with pytest.raises(xt.InputError, match=r"'id' would be rounded"):
        explainer.explain(pd.DataFrame({"a": A, "id": IDS}))


@pytest.mark.parametrize(
    ("function", "columns", "cause"),
    [
        (lambda t: t["a"] * t.attrs.get("rate", 1), {"a": A}, "more than a row's cells"),
        (lambda t: t["id"] % 7, {"id": 2**60 + np.arange(10_050)}, r"rounded in 'id'"),
        (
            lambda t: t["at"].dt.nanosecond,
            {"at": pd.to_datetime(10**18 + np.arange(80))},
            "change in 'at'",
        ),
    ],
)
def test_a_model_that_answers_otherwise_on_decoded_rows_is_refused_with_the_cause(
    function, columns, cause
):
    frame = pd.DataFrame(columns)
    frame.attrs["rate"] = 2
    with pytest.raises(xt.InputError, match=cause):
        xt.wrap(function, frame)


def test_a_model_that_reads_other_rows_is_refused():
    with pytest.raises(xt.ModelError, match="index or the rows before"):
        xt.wrap(lambda table: table["a"].cumsum() + table.index, pd.DataFrame({"a": A}))


def test_large_ids_beside_fractions_are_refused_for_a_module_on_a_frame():
    with pytest.raises(xt.InputError, match=r"round the ids above 2\^53 in 'id'"):
        xt.wrap(Hashed(), pd.DataFrame({"a": A, "id": IDS}))


def test_a_module_needs_the_codes_of_text_levels_fixed():
    module, levels = nn.Linear(1, 1), ["small", "medium", "large"]
    sizes = ["large", "small"] * 5
    for loose in (
        pd.DataFrame({"size": sizes}),
        pl.DataFrame({"size": sizes}, {"size": pl.Categorical}),
    ):
        with pytest.raises(xt.InputError, match=r"'size'.*categorical dtype"):
            xt.wrap(module, loose)
    expected = module(torch.tensor([[2.0], [0.0]] * 5))[:, 0].detach()
    for fixed in (
        pd.DataFrame({"size": pd.Categorical(sizes, levels)}),
        pl.DataFrame({"size": sizes}, {"size": pl.Enum(levels)}),
    ):
        np.testing.assert_allclose(xt.wrap(module, fixed).predict(fixed), expected)


PEOPLE = pd.DataFrame(
    {"patient": [f"Person {i}" for i in range(80)], "a": A, "ssn": 987_000_000 + np.arange(80)}
)
PEOPLE["b"] = RANDOM.normal(size=80)
IS_ILL = A + PEOPLE["b"] > 0


def dropping(head, columns=("a", "b")):
    return make_pipeline(
        make_column_transformer((preprocessing.StandardScaler(), list(columns))), head
    )


def two_columns(table):
    return table[["a", "b"]]


LINEAR = linear_model.LogisticRegression
UNREAD_CASES = {
    "converted": (dropping(LINEAR()), PEOPLE),
    "host": (dropping(svm.SVC()), PEOPLE),
    "polars": (dropping(svm.SVC()), pl.from_pandas(PEOPLE)),
    "array": (dropping(LINEAR(), [1, 3]), PEOPLE.to_numpy()),
    "array on the host": (dropping(svm.SVC(), [1, 3]), PEOPLE.to_numpy()),
    "calibrated": (calibration.CalibratedClassifierCV(dropping(LINEAR()), cv=2), PEOPLE),
    "voting": (
        ensemble.VotingClassifier([(c, dropping(LINEAR(), c)) for c in "ab"], voting="soft"),
        PEOPLE,
    ),
    "own step": (make_pipeline(preprocessing.FunctionTransformer(two_columns), LINEAR()), PEOPLE),
}


@pytest.mark.parametrize(("model", "data"), UNREAD_CASES.values(), ids=UNREAD_CASES)
def test_an_unread_column_is_in_no_result_and_no_bundle(model, data, tmp_path):
    explainer = xt.LogicSHAP(model.fit(data, IS_ILL), data)
    result = explainer.explain(data[:9])
    assert result.feature_names == (["x1", "x3"] if isinstance(data, np.ndarray) else ["a", "b"])
    assert result.predicted_class.tolist() == model.predict(data[:9]).tolist()
    assert b"Person" not in pickle.dumps(explainer)
    written = b"".join(file.read_bytes() for file in xt.save(explainer, tmp_path).iterdir())
    assert not any(
        word in written
        for word in (b"Person", b"patient", b"ssn", np.float64(987_000_001).tobytes())
    )
    # Rows need not have the column, and an array may.
    loaded, is_array = xt.load(tmp_path, model), isinstance(data, np.ndarray)
    for rows in (data[:9, [1, 3]],) if is_array else (two_columns(data[:9]), data[:9].to_numpy()):
        torch.testing.assert_close(loaded.explain(rows).values, result.values)


def test_a_function_around_a_pipeline_keeps_no_unread_column():
    table = PEOPLE.assign(member_id=np.arange(80), ward=A > 0)
    model = dropping(LINEAR()).fit(table, IS_ILL)
    assert xt.wrap(model.predict_proba, table).schema.names == ["a", "b"]
    box = xt.wrap(lambda rows: model.predict_proba(rows), table)
    assert box.schema.names == ["a", "b"]
    np.testing.assert_allclose(box.predict_proba(table), model.predict_proba(table))


@pytest.mark.parametrize("library", [pd, pl])
def test_a_function_s_unread_names_are_dropped_however_many_there_are(library, tmp_path):
    frame = library.DataFrame(
        {"patient": [f"Person {i}" for i in range(10_050)], "a": np.linspace(0, 1, 10_050)}
    )
    box = xt.wrap(lambda table: 2 * table["a"].to_numpy(), frame)
    assert box.schema.names == ["a"]
    np.testing.assert_allclose(box.predict(frame[-3:]), 2 * frame["a"][-3:].to_numpy())
    written = b"".join(
        file.read_bytes() for file in xt.save(xt.LogicSHAP(box, frame), tmp_path).iterdir()
    )
    assert b"Person" not in written
    assert b"patient" not in written


@pytest.mark.parametrize(
    "read",
    [
        lambda names: names == "Nobody here",
        lambda names: names.isin(["Nobody here"]),
        lambda names: names.map({"Nobody here": 1}).fillna(0),
        lambda names: names.str.startswith("Nobody", na=False),
        lambda names: names.str.contains("Nob+ody", na=False),
        lambda names: names.isna(),
    ],
)
def test_a_column_that_a_function_reads_stays_even_if_no_row_shows_it(read):
    assert (
        "patient"
        in xt.wrap(lambda table: table["a"] + 1.0 * read(table["patient"]), PEOPLE).schema.names
    )


PLANS = ["Month-to-month", "One year", "Two year"]
CLIENTS = pd.DataFrame(
    {"plan": RANDOM.choice(PLANS, 80), "a": A, "salary": RANDOM.integers(20, 90, 80)}
)
CLIENTS["diagnosis"] = RANDOM.choice(["flu", "none"], 80)
LEAVES = CLIENTS["plan"] == PLANS[0]


def passing(step, columns):
    steps = make_column_transformer(
        (step, columns), remainder="passthrough", verbose_feature_names_out=False
    )
    return steps.set_output(transform="pandas")


def behind(first):
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    second = make_column_transformer((encoder, ["plan"]), ("passthrough", ["a"]))
    return make_pipeline(first, second, LINEAR()).fit(CLIENTS, LEAVES)


def own_step(function):
    return preprocessing.FunctionTransformer(function)


FIRST_STEPS = {
    "passthrough": passing(impute.SimpleImputer(), ["a"]),
    "transformed, then dropped": passing(preprocessing.PowerTransformer(), ["salary"]),
    "imputed, then dropped": impute.SimpleImputer(strategy="most_frequent").set_output(
        transform="pandas"
    ),
    "own step": own_step(lambda table: table.assign(a=table["a"] ** 2)),
    "renames a level": own_step(
        lambda table: table.assign(plan=table["plan"].replace("Two year", "Long"))
    ),
    "tidies": own_step(lambda table: table.assign(plan=table["plan"].str.upper())),
}


@pytest.mark.parametrize("first", FIRST_STEPS.values(), ids=FIRST_STEPS)
def test_later_steps_say_which_columns_are_read_and_which_levels_are_known(first):
    model = behind(first)
    data = CLIENTS.assign(plan=CLIENTS["plan"].replace(PLANS[0], PLANS[0].lower()))
    data.loc[0, "plan"] = "garbage"
    result = xt.LogicSHAP(model, data, scale="probability", background=2).explain(data)
    assert result.feature_names == ["plan", "a"]
    np.testing.assert_allclose(result.predictions[1:], model.predict_proba(CLIENTS)[1:, 1])
    assert [bool(caution) for caution in result.caution] == [True] + [False] * 79


def test_a_wide_table_loses_just_the_columns_that_the_user_s_step_ignores():
    wide = pd.DataFrame(np.random.default_rng(1).normal(size=(80, 20))).add_prefix("c")
    model = make_pipeline(own_step(lambda table: table[wide.columns[5:]]), LINEAR()).fit(
        wide, IS_ILL
    )
    assert xt.wrap(model, wide).schema.names == list(wide.columns[5:])


def test_a_report_keeps_text_that_a_function_ignores_only_if_a_rule_names_it():
    def function(table):
        return table["a"] + table["plan"].isna()

    def features(rules):
        return xt.explain(
            function, CLIENTS, methods=["shapley"], output="value", rules=rules
        ).shapley.feature_names

    assert xt.wrap(function, CLIENTS).schema.names == list(CLIENTS)
    assert features(None) == ["plan", "a", "salary"]
    for rules in ("known(diagnosis) -> known(a)", xt.Rules.from_cnf([[-4, 2]])):
        assert "diagnosis" in features(rules)


@pytest.mark.parametrize(
    "library", [pd.DataFrame, pl.from_pandas, lambda table: table.astype({"plan": "category"})]
)
def test_a_function_gets_the_one_spelling_that_it_knows(library):
    def function(table):
        plan = np.asarray(table["plan"])
        return (plan == PLANS[0]) + 2.0 * (plan == "One year") + 3.0 * (plan == "ONE YEAR")

    data = library(
        pd.DataFrame({"plan": [PLANS[0], "month-to-month", "One year", "ONE YEAR", "Two year"]})
    )
    assert xt.wrap(function, data).predict(data).tolist() == [1, 1, 2, 3, 0]
