import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import xai_torch as xt
from tests.test_devices import no_default_device
from tests.text.models import ID, Planted, sentences, tiny, truth, word_pieces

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
    # The constructor sends one sentence, to see what a mere call changes in the model.
    assert screening.evaluations == len(model.seen) - 1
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


class Fading(Planted):
    """A word counts less in a longer sentence, but for "good", which counts more."""

    def forward(self, input_ids, attention_mask):
        length = input_ids.shape[1]
        weights = {"bad": 30 / length, "good": length / 2, "not": 20 / length, "very": 1.0}
        odds = sum(weight * (input_ids == ID[word]).any(1) for word, weight in weights.items())
        return torch.stack([0 * odds, odds], 1)


def test_leading_words_get_more_sentences_until_their_order_is_that_of_the_whole_corpus():
    random = np.random.default_rng(0)
    words = ["bad", "good", "not", "very", "the", "a", "film", "plot"]
    corpus = {" ".join(random.choice(words, random.integers(2, 14))) for _ in range(400)}

    def screened(**options):
        anova = xt.WordANOVA(Fading(), word_pieces(), corpus, top_words=1, leaders=3, **options)
        return anova.screen()

    def exact(word, weight):
        lengths = [len(text.split()) + 2 for text in corpus if word in text.split()]
        return np.mean(weight(np.array(lengths)) ** 2)

    expected = [
        exact("good", lambda length: length / 2),
        exact("bad", lambda length: 30 / length),
        exact("not", lambda length: 20 / length),
    ]
    shortest, starved, settled = screened(budget=0), screened(budget=70), screened()
    assert shortest.candidates[:3] == [("bad",), ("not",), ("good",)]
    assert settled.candidates[:3] == [("good",), ("bad",), ("not",)]
    assert settled.settled and "not settled" not in str(settled)
    assert (settled.sentences[:3] < settled.support[:3]).all()
    assert ((settled.scores[:3] - torch.tensor(expected)).abs() < 3 * settled.stderr[:3]).all()
    assert (settled.stderr[:3] < 0.25 * settled.scores[:3]).all()
    assert not starved.settled and "budget=70 ran out" in str(starved)
    assert shortest.evaluations < starved.evaluations <= shortest.evaluations + 70


def test_a_term_that_was_scored_on_all_its_sentences_has_no_error():
    corpus = ["bad", "good", "good bad", "not bad", "not bad and very good"]
    anova = xt.WordANOVA(Planted(), word_pieces(), corpus, min_count=3, word_sentences=1)
    columns = ["term", "score", "stderr", "mean_difference", "sentences"]
    assert anova.screen().to_frame()[columns].to_numpy().tolist() == [
        [("bad",), 9, 0, 0, 4],
        [("good",), 4, 0, 2, 3],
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
