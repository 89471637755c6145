import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeRegressor

import xai_torch as xt
from tests.rules.tables import ADD_ONS, list_price, subscribers

METHODS = ["screening", "reasons", "shapley", "calibration"]


def table(count=600):
    """`code` is `<b>` recoded, and each of their four levels has a quarter of the rows."""
    random = np.random.default_rng(0)
    level = random.permutation(count) % 4
    columns = {
        "<b>": level,
        "code": np.array([7, 2, 9, 4])[level],
        "free": random.normal(size=count),
    }
    return pd.DataFrame(columns)


def score(frame):
    return frame["<b>"] + 0.1 * frame["code"] + frame["free"]


@pytest.fixture(scope="module")
def report():
    frame = table()
    labels = score(frame) + np.random.default_rng(1).normal(size=len(frame))
    return xt.explain(
        score, frame, rows=frame[:2], calibration=(frame, labels), methods=METHODS, output="value"
    )


def test_the_shares_of_broken_inputs_match_their_closed_forms(report):
    (tie,) = report.ties.to_dict("records")
    assert (tie["kind"], set(tie["columns"]), tie["exceptions"]) == (
        "determines",
        {"<b>", "code"},
        0,
    )
    # Two independent levels differ with a chance of 3/4.
    assert tie["screening"] == pytest.approx(3 / 4, abs=0.03)
    is_drawn = ~report.reasons.mask[:, :2].all(1)
    assert tie["reasons"] == pytest.approx(3 / 4 * is_drawn.numpy().mean(), abs=0.03)
    # Of the coalitions of one or two players, two in three part the pair.
    assert tie["shapley"] == pytest.approx(2 / 3 * 3 / 4, abs=0.03)
    assert 0.4 < tie["calibrated"] <= 2 / 3 + 1e-9


@pytest.mark.usefixtures("every_input")
def test_the_share_is_that_of_the_inputs_which_the_model_gets():
    frame, seen = table(), []
    box = xt.wrap(lambda rows: (seen.append(rows), score(rows))[1], frame, output="value")
    share = xt.explain(box, frame, methods=["screening"]).ties["screening"][0]
    seen.clear()
    with pytest.warns(UserWarning, match="move together"):
        xt.MetaANOVA(box, frame).screen()
    inputs = pd.concat(seen)
    is_broken = np.array([7, 2, 9, 4])[inputs["<b>"].astype(int)] != inputs["code"]
    assert share == pytest.approx(is_broken.mean(), abs=0.08)


def test_the_proposed_players_or_the_suggested_rules_keep_the_tie(report):
    frame = table()
    assert report.proposed_players == {"<b> + code": ["<b>", "code"]}
    tree = DecisionTreeRegressor(max_depth=4, random_state=0).fit(frame, score(frame))
    assert xt.explain(tree, frame, methods=["shapley"]).ties["shapley"][0] > 0.4
    grouped = xt.explain(tree, frame, players=report.proposed_players, methods=METHODS[:3])
    assert not grouped.ties[["screening", "reasons", "shapley"]].any(axis=None)
    assert grouped.proposed_players == {}
    ruled = xt.explain(tree, frame, rules=xt.suggest_rules(frame), methods=METHODS[1:3])
    assert not ruled.ties[["reasons", "shapley"]].any(axis=None)


def test_the_text_the_page_and_the_record_have_them(report, tmp_path):
    text = report.ties["tie"][0]
    assert text in str(report) and "players={'<b> + code': ['<b>', 'code']}" in str(report)
    page = report.save(tmp_path).read_text()
    assert text.replace("<b>", "&lt;b&gt;") in page and "&lt;b&gt; + code" in page
    # What to type in Python is for the terminal. The page's readers do not run anything.
    assert "players=" in str(report)
    for section in ("summary", "ties"):
        part = re.search(rf'(?s)id="{section}">.*?</(header|section)>', page)[0]
        assert not re.search(r"xt\.\w|players=|--\w", part)
    record = json.loads((tmp_path / "results.json").read_text())["ties"]
    assert record["found"] == report.ties.to_dict("records")
    assert record["broken"]["shapley"] == report.ties["shapley"][0]
    assert record["players"] == report.proposed_players


def test_near_copies_are_grouped_and_independent_columns_are_not():
    x, noise, free = np.random.default_rng(0).normal(size=(3, 400))
    frame = pd.DataFrame({"x": x, "noise": noise, "free": free})
    plain = xt.explain(lambda f: f["x"], frame, output="value", methods=["shapley"])
    assert plain.ties.empty and not plain.proposed_players and "tie" not in str(plain).lower()
    frame["noise"] = x + 0.2 * noise
    near = xt.explain(lambda f: f["x"], frame, output="value", methods=["shapley"])
    assert near.ties.empty and near.proposed_players == {"x + noise": ["x", "noise"]}


def test_columns_that_share_a_state_are_one_tie_and_one_group():
    frame = subscribers(600)
    report = xt.explain(list_price, frame, output="value", methods=["shapley"])
    (shared,) = report.ties[report.ties["tie"].str.contains("'No internet'")]["columns"]
    assert shared == ["internet", *ADD_ONS] and shared in report.proposed_players.values()
