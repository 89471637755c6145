"""A widened reason taken at its word: on real rows, beside its contrast, and typed in again."""

import json
import pickle
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

import xai_torch as xt
from tests.samples import loans, on_raw_frame


def printed_rule(reason, table):
    """Which rows meet a reason on numbers, by its text alone."""
    text = reason.to_frame().reason[0].replace(", ", " and ").replace(" = ", " == ")
    return table.eval(text, engine="python").to_numpy() if text else np.ones(len(table), bool)


def tied_table(count, seed):
    """`a`, `b` and `c` are high together far more often than independent draws are."""
    random = np.random.default_rng(seed)
    shared = random.normal(size=count)
    columns = {name: (shared + 0.3 * random.normal(size=count)).round(2) for name in "abc"}
    return pd.DataFrame({**columns, "noise": random.normal(size=count)})


def all_high(table):
    return (table[["a", "b", "c"]] > 0.7).all(axis=1)


TIED = tied_table(1500, 0)
MODELS = {
    "tree": DecisionTreeClassifier(random_state=0).fit(TIED, all_high(TIED)),
    "booster": XGBClassifier(n_estimators=10, max_depth=3, n_jobs=1).fit(TIED, all_high(TIED)),
    "linear": LogisticRegression().fit(TIED, TIED.a + TIED.b + TIED.c > 3.3),
}


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("distribution", ["marginals", "uniform"])
def test_a_widened_reason_holds_on_the_data_and_on_new_rows(family, distribution):
    model, new = MODELS[family], tied_table(20_000, 1)
    paxp = xt.PAXp(model, TIED, distribution=distribution)
    reasons = paxp.explain(TIED[:8])
    widened, decisions, new_decisions = paxp.widen(reasons), model.predict(TIED), model.predict(new)
    for before, reason in zip(reasons, widened, strict=True):
        same = decisions[printed_rule(reason, TIED)] == reason.predicted_class
        assert float(reason.data_precision) == pytest.approx(same.mean()) and same.mean() >= 0.95
        assert f"holds for {np.floor(same.mean() * 1000 + 1e-9) / 10:g}% of " in str(reason)
        assert int(reason.data_rows) == len(same)
        assert np.mean(new_decisions[printed_rule(reason, new)] == reason.predicted_class) >= 0.95
        assert (reason.mask >= before.mask).all()
        assert reason.minimality == "none" or (reason.mask == before.mask).all()
    assert not paxp.summary(widened).refuted.any()
    assert widened.coverage.median() > 0.3


def test_only_the_missing_feature_is_added_back():
    paxp = xt.PAXp(MODELS["tree"], TIED, costs={"a": 9, "b": 9})
    reason = paxp.explain(TIED[(TIED < 0).all(axis=1)][:1])
    assert not reason.mask.any()
    assert list(paxp.widen(reason).ranges()[0]) == ["c"]


def test_a_reason_that_no_row_meets_says_so():
    model = DecisionTreeClassifier().fit([[0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1])
    paxp = xt.PAXp(model, np.array([[0.0, 0], [1, 1]]))
    reason = paxp.widen(paxp.explain(np.array([[0.0, 1]])))[0]
    assert reason.data_precision.isnan() and "applies to no row of the data" in str(reason)


def meets(ranges, values):
    def holds(value, allowed):
        if value is None:
            return allowed["missing"]
        if "levels" in allowed:
            return value in allowed["levels"]
        low, high = (
            default if allowed[end] is None else allowed[end]
            for end, default in (("low", -1e99), ("high", 1e99))
        )
        return low <= value <= high

    return all(holds(values[name], allowed) for name, allowed in ranges.items())


@pytest.mark.parametrize("hidden", [False, True], ids=["exact", "sampled"])
@pytest.mark.parametrize("kind", ["rare tail", "rare level", "beside a strong feature"])
def test_no_contrast_in_a_report_meets_its_reason(kind, hidden, tmp_path):
    data = loans()[0]
    data = data.assign(
        housing=data.housing.astype(object).mask(np.arange(len(data)) % 97 == 50, "boat")
    )
    is_old = data.age >= data.age.max()
    label = {"rare tail": is_old, "rare level": data.housing == "boat"}.get(
        kind, is_old | data.married
    )
    model = on_raw_frame(DecisionTreeClassifier(random_state=0), data, label)
    options = {"output": "probability"} if hidden else {}
    rows = data[~label][:4]
    report = xt.explain(
        model.predict_proba if hidden else model,
        data,
        rows=rows,
        methods=["reasons"],
        fixed=["married"],
        **options,
    )
    report.save(tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert report.contrast.found.all() and "No feature is needed" not in str(report)
    for part in ("reasons", "widened"):
        for reason, row, contrast in zip(
            results[part], results["rows"], results["contrast"], strict=True
        ):
            assert meets(reason["ranges"], dict(zip(data, row["values"], strict=True)))
            assert not meets(reason["ranges"], dict(zip(data, contrast["values"], strict=True)))
            assert reason["precision"] >= 0.95


@pytest.mark.parametrize("family", MODELS)
def test_a_widened_reason_shuts_out_the_contrast_unasked(family):
    paxp = xt.PAXp(MODELS[family], TIED)
    contrast = paxp.contrast(TIED[:6])
    assert contrast.found.all()
    for i, reason in enumerate(paxp.widen(paxp.explain(TIED[:6]))):
        assert not printed_rule(reason, contrast.counterfactuals)[i]


def test_a_contrast_of_other_rows_is_refused():
    paxp = xt.PAXp(MODELS["tree"], TIED)
    with pytest.raises(xt.InputError, match="for other rows"):
        paxp.widen(paxp.explain(TIED[:2]), paxp.contrast(TIED[2:4]))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("delta", [0.95, 1])
@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(),
        XGBClassifier(n_estimators=3, n_jobs=1),
        LGBMClassifier(n_estimators=3, verbose=-1, n_jobs=1),
    ],
    ids=["tree", "xgboost", "lightgbm"],
)
def test_the_last_value_inside_a_printed_bound_gets_the_decision(model, delta, dtype):
    table = pd.DataFrame({"x": np.tile([9.1, 9.25, 9.75, 9.9], 50)}).astype(dtype)
    paxp = xt.PAXp(model.fit(table, table.x > 9.5), table, delta=delta)
    for reason in paxp.widen(paxp.explain(table[:4])):
        bounds = re.findall(r"x ([<>]?=?) ([\d.]+)", reason.to_frame().reason[0])
        assert bounds
        for sign, text in bounds:
            value = (
                dtype(text)
                if "=" in sign
                else np.nextafter(dtype(text), dtype(99 if sign == ">" else -99))
            )
            assert model.predict(pd.DataFrame({"x": [value]})) == reason.predicted_class


def test_ends_on_a_value_of_the_data_are_short_and_admit_the_same_rows():
    table = pd.DataFrame(
        np.random.default_rng(0).normal(size=(500, 2)) * [1e4, 1e-3], columns=["a", "b"]
    )
    paxp = xt.PAXp(lambda t: t.a / 1e4 + t.b * 1e3, table, output="value")
    for reason in paxp.widen(paxp.explain(table[:6])):
        bounds = re.findall(r"[\d.]+(?= <)|(?<=[<>]= )-?[\d.]+", reason.to_frame().reason[0])
        assert bounds and all(
            len(Decimal(text).normalize().as_tuple().digits) <= 7 for text in bounds
        )
        assert printed_rule(reason, table).sum() == reason.data_rows


def test_the_contrast_is_shut_out_by_the_feature_that_costs_least_coverage():
    table = pd.DataFrame(
        np.random.default_rng(0).normal(size=(3000, 2)), columns=["common", "rare"]
    )
    report = xt.explain(
        lambda t: 1.0 * ((t.common > 0) & (t.rare > 2.5)),
        table,
        rows=table[(table < -0.5).all(axis=1)][:4],
        output="probability",
        methods=["reasons"],
    )
    assert [list(ranges) for ranges in report.widened.ranges()] == [["rare"]] * 4
    assert report.widened.coverage.min() > 0.9


def test_a_printed_value_is_the_rows_own():
    table = pd.DataFrame({"x": 1e6 + np.arange(100) / 300})
    reason = xt.PAXp(LinearRegression().fit(table, table.x), table).explain(table[7:8])[0]
    assert printed_rule(reason, table).nonzero()[0].tolist() == [7]


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e6, 1e-3), (0, 1e5), (0, 1e-6)])
def test_a_regressors_printed_interval_holds_the_exact_one(offset, scale):
    paxp = xt.PAXp(LinearRegression().fit(TIED, offset + scale * TIED.a), TIED)
    for reason in paxp.explain(TIED[:10]):
        centre, width = (
            Decimal(text.replace(",", ""))
            for text in re.search(r"(\S+) ± (\S+)", str(reason)).groups()
        )
        off_centre = abs(centre - Decimal(repr(float(reason.predicted_class))))
        assert Decimal(repr(reason.tolerance)) + off_centre <= width < 1.03 * reason.tolerance


@pytest.mark.parametrize("family", MODELS)
def test_a_used_explainer_gives_the_same_reasons_after_pickling(family):
    def answers(paxp):
        return str(paxp.widen(paxp.explain(TIED[:1]), paxp.contrast(TIED[:1])))

    paxp = xt.PAXp(MODELS[family], TIED, delta=1)
    assert answers(paxp) == answers(pickle.loads(pickle.dumps(paxp)))
