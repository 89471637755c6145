import json
import zlib
from itertools import combinations, permutations, product

import numpy as np
import pytest
import torch
import transformers as hf

import xai_torch as xt
from tests.test_devices import no_default_device
from tests.text.models import FILLERS, ID, Planted, byte_pairs, tiny, word_pieces
from xai_torch.viz import highlights, summary

LONG = " ".join([*FILLERS[:8], "not", *FILLERS[8:], "bad"])


def pairs_of(report):
    return (
        report.screening.to_frame()
        .query("order == 2")
        .sort_values("score", ascending=False)
        .set_index("term")
    )


@torch.no_grad()
def logits_of(model, tokenizer, text):
    return (
        model.eval()(**tokenizer(text, truncation=True, return_tensors="pt"))
        .logits[0]
        .double()
        .numpy()
    )


def test_all_three_results_are_those_of_brute_force_on_rewritten_texts():
    model, tokenizer, words = tiny(), word_pieces(), ["not", "unbelievably", "bad", "film"]
    report = xt.explain_text(model, tokenizer, " ".join(words), delta=0.8)
    assert model.training
    odds = np.zeros((2,) * 4)
    for present in product((0, 1), repeat=4):
        text = " ".join(
            w if p else "[MASK]" * len(tokenizer.tokenize(w))
            for w, p in zip(words, present, strict=True)
        )
        odds[present] = np.diff(logits_of(model, tokenizer, text))[0]

    def value(known):
        return odds[tuple(int(j in known) for j in range(4))]

    orders = list(permutations(range(4)))
    gains = [
        [value(order[: order.index(j) + 1]) - value(order[: order.index(j)]) for j in range(4)]
        for order in orders
    ]
    np.testing.assert_allclose(report.shapley.values[0], np.mean(gains, 0), atol=1e-5)
    for i, j in combinations(range(4), 2):
        mixed, line = (
            np.diff(np.diff(odds, axis=i), axis=j),
            pairs_of(report).loc[[(words[i], words[j])]].iloc[0],
        )
        expected = [
            (mixed**2).mean() / 16 / odds.var(),
            mixed.var() / 16 / odds.var(),
            mixed.mean(),
        ]
        np.testing.assert_allclose(
            line[["score", "higher_order_score", "mean_difference"]].tolist(), expected, atol=1e-4
        )
    same = (odds > 0) == (odds[1, 1, 1, 1] > 0)
    precisions = {
        mask: same[tuple(1 if m else slice(None) for m in mask)].mean()
        for mask in product((0, 1), repeat=4)
    }
    found = tuple(report.reasons.mask[0].long().tolist())
    assert report.reasons.precision == precisions[found] >= 0.8
    assert sum(found) == min(sum(mask) for mask, share in precisions.items() if share >= 0.8)


def test_a_long_text_is_sampled_and_no_variant_is_run_twice():
    model = Planted()
    with no_default_device():
        report = xt.explain_text(model, word_pieces(), LONG)
    values = dict(zip(report.shapley.feature_names, report.shapley.values[0].tolist(), strict=True))
    assert values == pytest.approx({**dict.fromkeys(FILLERS, 0), "not": 2, "bad": 0}, abs=1e-6)
    pair = pairs_of(report).iloc[0]
    assert (pair.name, pair["mean_difference"]) == (("not", "bad"), 6)
    assert abs(pair["score"] - 2.25 / 3.25) < 3 * pair["stderr"] < 0.2
    assert [word for word, kept in zip(values, report.reasons.mask[0], strict=True) if kept] == [
        "not",
        "bad",
    ]
    assert not report.shapley.exact and 0.95 <= report.reasons.precision < 1
    assert len(model.seen) - 1 == len(set(model.seen)) < 8000


@pytest.mark.parametrize(("fillers", "seed"), [(15, 1), (15, 2), (45, 0), (45, 1)])
def test_a_needed_word_with_a_shapley_value_of_zero_is_found_at_the_end_of_a_long_text(
    fillers, seed
):
    text = " ".join(["not", *(FILLERS * 3)[:fillers], "bad"])
    report = xt.explain_text(Planted(), word_pieces(64), text, random_state=seed)
    assert report.reasons.mask[0].nonzero()[:, 0].tolist() == [0, fillers + 1]
    assert pairs_of(report).index[0] == ("not", "bad")


@pytest.mark.parametrize("seed", range(4))
def test_sampled_results_agree_with_exact_ones(seed):
    model, tokenizer = tiny(), word_pieces()
    text = " ".join(np.random.default_rng(seed).choice(FILLERS, 10, replace=False))
    exact, rough = (
        xt.explain_text(model, tokenizer, text, budget=budget, delta=0.8) for budget in (1024, 1000)
    )
    both = exact.screening.to_frame().merge(rough.screening.to_frame(), on="term")
    assert ((both["score_x"] - both["score_y"]).abs() < 3 * both["stderr_y"]).mean() > 0.8
    words, kept = text.split(), rough.reasons.mask[0].tolist()
    texts = [
        " ".join(variant)
        for variant in product(
            *([word] if k else [word, "[MASK]"] for word, k in zip(words, kept, strict=True))
        )
    ]
    decisions = model.eval()(**tokenizer(texts, return_tensors="pt")).logits.argmax(1)
    assert (decisions == decisions[0]).double().mean() >= rough.reasons.precision >= 0.8


def test_without_a_mask_token_words_are_deleted():
    tokenizer = byte_pairs()
    model = tiny("GPT2", len(tokenizer), bos_token_id=None, eos_token_id=None)
    report = xt.explain_text(model, tokenizer, "not bad")
    both, first, second, none = (
        np.diff(logits_of(model, tokenizer, text))[0]
        for text in ("not bad", "not", " bad", "<end>")
    )
    assert pairs_of(report)["mean_difference"].item() == pytest.approx(
        both - first - second + none, abs=1e-5
    )
    assert "deleted" in report.shapley.notes[0]


@pytest.mark.parametrize(
    ("options", "target", "expected"),
    [
        ({}, "LABEL_0", lambda logits: logits[0] - logits[1]),
        ({"num_labels": 3}, None, lambda logits: logits.max() - logits.mean()),
        ({"num_labels": 3}, "LABEL_1", lambda logits: logits[1] - logits.mean()),
        ({"num_labels": 1}, None, lambda logits: logits[0]),
        (
            {"num_labels": 3, "problem_type": "multi_label_classification"},
            None,
            lambda logits: logits.max(),
        ),
        (
            {"num_labels": 2, "problem_type": "multi_label_classification"},
            "LABEL_0",
            lambda logits: logits[0],
        ),
    ],
)
def test_each_kind_of_head_is_explained_on_its_own_scale(options, target, expected):
    model, tokenizer = tiny(**options), word_pieces()
    for text in ("not bad", LONG):
        report = xt.explain_text(model, tokenizer, text, target=target, budget=64)
        total = report.shapley.base_values + report.shapley.values.sum()
        assert total.item() == pytest.approx(expected(logits_of(model, tokenizer, text)), abs=1e-5)
        assert "Caution" not in str(report) and not report.truncated


@pytest.mark.parametrize(
    ("family", "limit", "read"), [("Bert", 12, 10), ("Bert", None, 30), ("Roberta", None, 28)]
)
def test_truncation_is_reported_everywhere(tmp_path, family, limit, read):
    with pytest.warns(
        UserWarning, match=f"truncated to {read + 2} tokens. Its last {40 - read} words"
    ):
        report = xt.explain_text(
            tiny(family), word_pieces(limit or 10**30), "very bad " * 20, budget=64
        )
    assert report.truncated and "truncated" in str(report) and "struck out" in report._repr_html_()
    assert report.shapley.feature_names[-2:] == [f"very ({read // 2})", f"bad ({read // 2})"]
    assert "truncated" in report.save(tmp_path).read_text()
    assert json.loads((tmp_path / "results.json").read_text())["text"]["unread_words"] == 40 - read


def test_the_text_stays_text_in_the_page_and_the_plot(tmp_path):
    report = xt.explain_text(Planted(), word_pieces(), "<script>$not$ bad</script>")
    assert "<script" not in report.save(tmp_path).read_text() + report._repr_html_()
    assert str(report).startswith("<script>$[not]$ [bad]</script>")
    for part in (report, report[0], report.screening, report.reasons):
        xt.plot(part).savefig(tmp_path / "plot.png")
    assert report.skipped.keys() == {"surrogate", "calibrated"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sentence": " "}, "no words"),
        ({"sentence": ["a", 3]}, "Text 1: A sentence is one string"),
        ({"response": "a"}, "AutoModelForCausalLM"),
        ({"pair": " "}, "pair has no words"),
        ({"sentence": "a \ud83d"}, "half a character"),
        ({"model": "bert-base"}, "sequence classifier"),
        ({"tokenizer": None}, "tokenizer"),
        ({"target": "maybe"}, "no, yes"),
        ({"max_length": 33}, "from 3 to 32"),
        ({"delta": 1}, "delta"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(xt.InputError, match=message):
        xt.explain_text(
            **{"model": Planted(), "tokenizer": word_pieces(), "sentence": "bad", **change}
        )


def test_a_model_without_a_head_or_with_another_vocabulary_is_named():
    with pytest.raises(xt.ModelError, match="AutoModelForSequenceClassification"):
        xt.explain_text(tiny().bert, word_pieces(), "bad")
    with pytest.raises(xt.ModelError, match="tokenizer its own"):
        xt.explain_text(tiny(vocabulary=ID["bad"]), word_pieces(), "bad")


def test_distilbert_reads_negations_as_pairs(distilbert):
    cases = {
        "the movie is not bad": (("not", "bad"), 1),
        "the film is never boring": (("never", "boring"), 1),
        "there is no fun here": (("no", "fun"), -1),
    }
    for sentence, (pair, sign) in cases.items():
        pairs = pairs_of(xt.explain_text(*distilbert, sentence))
        assert (pairs.index[0], np.sign(pairs["mean_difference"].iloc[0])) == (pair, sign)
        assert pairs["score"].iloc[0] > 10 * pairs["score"].iloc[1]


def test_an_end_token_in_the_text_can_be_hidden():
    sizes = {
        "d_model": 8,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_attention_heads": 1,
        "decoder_attention_heads": 1,
    }
    model = hf.BartForSequenceClassification(
        hf.BartConfig(vocab_size=len(ID), eos_token_id=3, pad_token_id=0, **sizes)
    )
    assert (
        xt.explain_text(
            model, word_pieces(eos_token="[SEP]"), "bad [SEP] film"
        ).shapley.feature_names[1]
        == "[SEP]"
    )


@pytest.mark.parametrize(("noise", "passes"), [(0.01, True), (1.0, False)])
def test_rough_values_fail_a_check_and_chance_ones_are_not_shown_as_drivers(noise, passes):
    def model(texts):
        seeds = [zlib.crc32(text.encode()) for text in texts]
        chance = [np.random.default_rng(seed).normal(0, noise) for seed in seeds]
        return np.array([2.0 * ("bad" in text.split()) for text in texts]) + chance

    report = xt.explain_text(xt.wrap(model, [LONG, "bad"], output="value"), LONG, budget=96)
    findings = report._findings
    (check,) = (one for one in findings.checks if "standard errors" in one.finding)
    assert check.passed == passes
    assert passes or "In this text, you can rely on the direction of" in check.finding
    is_sure = report.shapley.values[0].abs() > 2 * report.shapley.stderr[0]
    assert is_sure[-1] and not is_sure.all()
    heats = [piece.heat for piece in highlights.pieces(findings) if piece.value is not None]
    assert [heat != 0 for heat in heats] == is_sure.tolist()
    assert all(is_sure[driver.player] for driver in summary.drivers(findings)[1])


def test_a_text_model_s_fingerprint_is_that_of_its_weights():
    def fingerprint(text):
        report = xt.explain_text(model, word_pieces(), text)
        return report._findings.provenance.fingerprints["model weights"]

    model = tiny()
    before = fingerprint("not bad")
    assert fingerprint("bad film") == before
    next(model.parameters()).data[-1] += 1
    assert fingerprint("not bad") != before
