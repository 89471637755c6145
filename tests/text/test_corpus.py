import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import xai_torch as xt
from tests.test_devices import no_default_device
from tests.text.models import Planted, sentences, tiny, truth, word_pieces

CORPUS = sentences(600)


def test_the_planted_pair_leads_with_its_size_sign_and_support():
    model = Planted()
    with no_default_device():
        screening = xt.WordANOVA(model, word_pieces(), pd.Series(CORPUS)).screen()
    frame = screening.to_frame()
    pairs = frame[frame["order"] == 2]
    support = sum("not bad" in text for text in set(CORPUS))
    assert pairs.iloc[0][["term", "score", "mean_difference", "support"]].tolist() == [
        ("not", "bad"),
        36,
        6,
        support,
    ]
    assert pairs["score"].iloc[1] == 0
    assert {word for (word,) in frame.query("order == 1 and score > 0")["term"]} == {
        "not",
        "bad",
        "good",
    }
    assert screening.evaluations == len(model.seen)
    assert f"not × bad      +6 in {support} sentences".split() in [
        line.split() for line in str(screening).splitlines()
    ]
    assert len(xt.plot(screening).subfigs) == 2


def test_a_word_is_scored_on_its_shortest_sentences_in_any_case_and_place():
    corpus = ["Bad film bad", "a BAD", "not bad and very good", "good good good"]
    frame = (
        xt.WordANOVA(Planted(), word_pieces(), corpus, min_count=3, word_sentences=2)
        .screen()
        .to_frame()
    )
    assert frame[["term", "score", "mean_difference", "support"]].to_numpy().tolist() == [
        [("bad",), 9, -3, 3]
    ]


def test_the_surrogate_recovers_the_planted_weights():
    anova, unseen = xt.WordANOVA(Planted(), word_pieces(), sentences(3000)), sentences(200, seed=1)
    surrogate = anova.fit(pairs=1, held_out=unseen)
    weights = dict(surrogate.to_frame()[["term", "weight"]].to_numpy()[:4])
    assert weights == pytest.approx(
        {("not", "bad"): 6, ("bad",): -3, ("good",): 2, ("not",): -1}, rel=0.2
    )
    np.testing.assert_allclose(
        surrogate.predict_proba(unseen)[:, 1], expit(truth(unseen)), atol=0.05
    )
    assert surrogate.predict(["NOT bad", "bad", ""]).tolist() == ["yes", "no", "yes"]
    assert anova.fit(pairs=0).fidelity < surrogate.fidelity == 1
    assert "not × bad" in str(surrogate) and xt.plot(surrogate).axes


def test_three_classes_and_truncation():
    with pytest.warns(UserWarning, match="truncated to 6 tokens"):
        anova = xt.WordANOVA(tiny(num_labels=3), word_pieces(), CORPUS[:100], max_length=6)
    assert "truncated" in str(anova.screen())
    assert anova.fit().predict_proba(CORPUS[:2]).shape == (2, 3)


def test_training_the_model_redoes_the_screening():
    anova = xt.WordANOVA(model := Planted(), word_pieces(), CORPUS)
    first = anova.screen()
    assert anova.screen() is first
    model.scale.data *= 2
    np.testing.assert_allclose(anova.screen().scores, 4 * first.scores)


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ("one text", "list or a column"),
        (["a", np.nan], "Sentence 1: .* not nan"),
        ([], "min_count"),
        (["a"] * 50, "1 different"),
    ],
)
def test_a_bad_corpus_is_refused(corpus, message):
    with pytest.raises(xt.InputError, match=message):
        xt.WordANOVA(Planted(), word_pieces(), corpus)
