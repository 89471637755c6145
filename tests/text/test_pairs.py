"""Pairs, lists and sentences for a classifier, and a budget of a few hundred calls."""

from itertools import product

import numpy as np
import pytest
import torch
import transformers as hf

import xai_torch as xt
from tests.text.models import FILLERS, Planted, byte_pairs, shapley_of, tiny, word_pieces
from xai_torch.models.words import words_of

TYPES = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}


@torch.no_grad()
def score_of(model, tokenizer, *texts, **options):
    return model.eval()(**tokenizer(*texts, return_tensors="pt", **options)).logits.item()


@pytest.mark.parametrize("absent", ["[MASK]", " "])
def test_a_pair_has_players_in_both_texts_and_the_values_of_brute_force(absent):
    model, tokenizer = tiny(num_labels=1), word_pieces(**TYPES)
    options = {} if absent == " " else {"delete": False}
    report = xt.explain_text(model, tokenizer, "bad film", pair="not bad", **options)
    assert report.shapley.feature_names == ["bad (1)", "film", "not", "bad (2)"]

    def value(present):
        words = np.where(present, ["bad", "film", "not", "bad"], absent)
        return score_of(model, tokenizer, " ".join(words[:2]), " ".join(words[2:]))

    np.testing.assert_allclose(report.shapley.values[0], shapley_of(value, 4), atol=1e-5)
    assert abs(value([1] * 4) - score_of(model, tokenizer, "bad film [SEP] not bad")) > 0.01
    assert "Caution" not in str(report)


def test_a_text_that_spells_a_pair_is_never_explained_in_silence():
    with pytest.raises(xt.InputError, match="`pair=`"):
        xt.explain_text(tiny(), word_pieces(**TYPES), "bad [SEP] film")
    with pytest.warns(UserWarning, match="`pair=`"):
        tokenizer = word_pieces()
        tokenizer.sep_token = "/"
        xt.explain_text(Planted(), tokenizer, "bad [SEP] film")


@pytest.mark.parametrize("make", [word_pieces, byte_pairs, hf.ByT5Tokenizer])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_pair_is_cut_as_the_tokenizer_cuts_it(make, side):
    tokenizer, texts = make(), ("the film is very good here", "it was not so bad and quite a plot")
    tokenizer.truncation_side = side
    for limit in range(8, 14):
        words = words_of(texts[0], tokenizer, limit, pair=texts[1])
        expected = tokenizer(*texts, truncation=True, max_length=limit)["input_ids"]
        assert words.tokens[0].tolist() == expected and words.unread
        for number, word in enumerate(words.spellings):
            assert tokenizer.decode(words.tokens[0, words.word_of == number]).strip() in word


def test_lists_give_the_reports_of_single_calls():
    explain = lambda *texts, **more: xt.explain_text(model, tokenizer, *texts, **more)  # noqa: E731
    model, tokenizer = tiny(), word_pieces(**TYPES)
    alone = [explain("bad", pair=second).shapley.values for second in ("a film", "so")]
    for reports in (
        explain("bad", pair=np.array(["a film", "so"])),
        explain([("bad", "a film"), ("bad", "so")]),
    ):
        for report, values in zip(reports, alone, strict=True):
            assert torch.equal(report.shapley.values, values)
    assert explain([]) == []
    with pytest.raises(xt.InputError, match="`sentence` has 1, `pair` has 2"):
        explain(["bad"], pair=["a", "so"])


def test_a_bad_text_is_named_before_any_is_run():
    model = Planted()
    with pytest.raises(xt.InputError, match=r"Text 1: .* no words"):
        xt.explain_text(model, word_pieces(), ["bad", " "])
    assert not model.seen


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. J. Watt paid $3.50, e.g. in the U.S. capital.", 'He said "no!"', "Why?"],
        ["a good film .", "so is the plot ...", "not bad"],
        ["1. First\n", "2. Second\n\n", "不好。", "好！"],  # noqa: RUF001
    ],
)
def test_sentences_end_where_a_reader_would_end_them(sentences):
    words = words_of(" ".join(sentences), byte_pairs(), None, "sentence")
    assert words.names == [sentence.strip() for sentence in sentences]


def test_sentences_are_players(tmp_path):
    text = "it is not so. a film! very bad."
    report = xt.explain_text(Planted(), word_pieces(), text, unit="sentence")
    assert report.shapley.values[0].tolist() == pytest.approx([-1 + 3, 0, -3 + 3])
    assert str(report).startswith("[it is not so.] a film! [very bad.]")
    assert "word" not in str(report) + report._repr_html_()


@pytest.mark.parametrize("seed", range(3))
def test_a_small_budget_finds_a_planted_pair_and_its_reason(seed):
    words = ["not", *FILLERS, "the", "a", "bad"]
    model = Planted()
    report = xt.explain_text(model, word_pieces(), " ".join(words), budget=100, random_state=seed)
    top = report.screening.to_frame().query("order == 2").nlargest(1, "score").iloc[0]
    assert (top["term"], top["mean_difference"]) == (("not", "bad"), 6)
    assert abs(top["score"] - 2.25 / 3.25) < 3 * top["stderr"] < 0.6
    assert report.reasons.mask[0].nonzero()[:, 0].tolist() == [0, 18]
    # The last 32 calls check the reason.
    assert 0.95 <= report.reasons.precision < 0.96 and len(model.seen) < 320 + 32


def test_a_small_budget_s_reasons_hold_on_all_variants():
    model, tokenizer = tiny().eval(), word_pieces()
    sampled = 0
    for seed in range(8):
        words = np.random.default_rng(seed).choice(FILLERS, 11, replace=False)
        reasons = xt.explain_text(model, tokenizer, " ".join(words), budget=64, delta=0.8).reasons
        ids = tokenizer(" ".join(words), return_tensors="pt")["input_ids"].repeat(2**11, 1)
        hidden = torch.tensor(list(product((False, True), repeat=11))) & ~reasons.mask
        ids[:, 1:-1][hidden] = tokenizer.mask_token_id
        with torch.no_grad():
            decisions = model(ids).logits.argmax(1)
        share = (decisions == decisions[0]).double().mean()
        assert share >= reasons.precision >= 0.8
        assert share == reasons.precision or not reasons.exact
        sampled += not reasons.exact
    assert sampled >= 3


def test_the_default_budget_follows_the_model_s_operations():
    class Costly(Planted):
        """As many operations as DistilBERT, which take no time on the device `meta`."""

        def forward(self, input_ids, attention_mask):
            shape = input_ids.numel(), 6500
            torch.empty(shape, device="meta") @ torch.empty(6500, 6500, device="meta")
            self.largest = max(getattr(self, "largest", 0), len(input_ids))
            return super().forward(input_ids, attention_mask)

    model = Costly()
    xt.explain_text(model, word_pieces(), " ".join(["not", *FILLERS, "a a bad"]), batch_size=7)
    assert 250 < len(model.seen) < 350 and model.largest == 7
    assert xt.explain_text(Costly(), word_pieces(), " ".join(FILLERS[:9])).shapley.exact
    model = Costly()
    with pytest.warns(UserWarning, match='unit="sentence"'):
        report = xt.explain_text(model, word_pieces(512), " ".join(["not", *FILLERS * 20, "bad"]))
    assert len(model.seen) < 6 * 302 and report.reasons.mask.sum() == 2
