"""On a wide table, converted models take shortcuts. The same model as a function takes none."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import xai_torch as xt
from tests.stand_in import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def wide_table(rows=400, width=90):
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(rows, width))).add_prefix("x")
    X["shop"] = pd.Categorical(random.choice(list("abc"), rows))
    y = X["x70"] * (X["x7"] > 0) + X["x41"] + (X["shop"] == "b") > 0.3
    X.loc[::9, "x41"] = np.nan
    return X, y.to_numpy().astype(int)


X, Y = wide_table()


def converted(last):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    steps = make_column_transformer((OneHotEncoder(), ["shop"]), remainder=numbers)
    return xt.wrap(make_pipeline(steps, last).fit(X, Y), X)


@pytest.fixture(scope="module")
def trees():
    model = HistGradientBoostingClassifier(max_iter=8, max_depth=3, learning_rate=0.5, max_bins=16)
    box = xt.wrap(model.fit(X, Y), X)
    assert len(box.core.used_features) < 25
    return box


def as_function(box):
    """Of encoded rows, so that it is as quick."""
    rows = box.schema.encode(X)
    return xt.wrap(lambda x: box(x), rows, output="logit", feature_names=list(X)), rows


def assert_same_screening(box, **options):
    options = {"samples": 60, "threshold": 0.004, "pair_search": "groups", **options}
    found = xt.MetaANOVA(box, X, **options).screen()
    expected = xt.MetaANOVA(*as_function(box), **options).screen()
    assert (found.candidates, found.terms) == (expected.candidates, expected.terms)
    torch.testing.assert_close(found.scores, expected.scores)
    torch.testing.assert_close(found.higher_order_scores, expected.higher_order_scores)
    return found


@pytest.mark.parametrize("players", [None, {"both": ["x2", "x7"]}])
def test_trees_are_screened_as_if_every_column_were_masked(trees, players):
    found = assert_same_screening(trees, players=players)
    assert found.order > 1
    assert 60 * len(found.terms) < found.evaluations


def test_a_linear_model_and_an_mlp_are_screened_as_if_every_input_were_built():
    assert assert_same_screening(converted(LogisticRegression(C=0.05))).order == 1
    net = MLPClassifier([4], max_iter=60, learning_rate_init=0.03, alpha=1, random_state=0)
    found = assert_same_screening(converted(net), players={"both": ["x2", "shop"]})
    assert found.order > 1


def test_only_columns_that_the_model_reads_are_said_to_move_together(trees):
    unused = next(name for j, name in enumerate(X) if j not in trees.core.used_features)
    assert not xt.MetaANOVA(trees, X.assign(**{unused: X["x70"]}), samples=20).screen().notes
    with pytest.warns(UserWarning, match="x7 with x70"):
        xt.MetaANOVA(trees, X.assign(x7=X["x70"]), samples=20).screen()


def test_reasons_of_trees_keep_their_precision_on_whole_rows(trees):
    paxp = xt.PAXp(trees, X, delta=0.9)
    reasons, rows = paxp.explain(X[:12]), trees.schema.encode(X)
    picks = torch.from_numpy(np.random.default_rng(1).integers(len(X), size=(4000, X.shape[1])))
    drawn = rows.gather(0, picks)
    for row, mask, claimed in zip(rows, reasons.mask, reasons.precision, strict=False):
        is_same = (trees(torch.where(mask, row, drawn)) > 0) == (trees(row[None]) > 0)
        assert is_same.double().mean() + 0.01 > claimed >= 0.9
    assert reasons.mask.sum(1).max() <= 5
    assert paxp.explain(X[5:6]).mask.equal(reasons.mask[5:6])


def test_a_short_reason_among_many_players_takes_few_tests():
    sent = []

    def model(x):
        sent.append(len(x))
        return x[:, [3, 150, 299]].amin(1) + 0 * x.sum(1)

    data = torch.from_numpy(np.random.default_rng(0).normal(size=(200, 300)))
    paxp = xt.PAXp(model, data, output="logit")
    sent.clear()
    reason = paxp.explain(torch.ones(1, 300, dtype=torch.float64))
    assert reason.mask[0].nonzero()[:, 0].tolist() == [3, 150, 299]
    assert 0.95 <= reason.precision < 1
    # The order takes 64 calls for each player, and a test that passes at least 192.
    assert sum(sent) < 100 * 300


def test_fast_weights_of_trees_are_those_of_whole_rows(trees):
    function, rows = as_function(trees)
    found = xt.FastCalibratedExplainer(trees, X, Y, perturbation_factor=2).explain(X[:9])
    explainer = xt.FastCalibratedExplainer(function, rows, Y, perturbation_factor=2)
    # To the function, the category is a number, which gets other noise.
    expected = explainer.explain(rows[:9]).feature_intervals[:, :-1]
    torch.testing.assert_close(found.feature_intervals[:, :-1], expected)
    assert found.feature_weights[:, 70].abs().max() > 0.01


def test_a_device_gets_the_same_answers_from_the_tested_columns(trees, stand_in, monkeypatch):
    monkeypatch.setattr("xai_torch.host_jobs.MOST_ROWS", -1)

    def answers(box):
        screening = xt.MetaANOVA(box, X, samples=20, max_order=1).screen()
        fast = xt.FastCalibratedExplainer(box, X[:60], Y[:60], perturbation_factor=1)
        return screening.scores, xt.PAXp(box, X).explain(X[:1]).mask, fast.explain(X).prediction

    on_device = answers(xt.wrap(trees, X, device=DEVICE))
    torch.testing.assert_close([part.cpu() for part in on_device], list(answers(trees)))
