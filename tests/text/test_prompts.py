"""What in a prompt drives a response."""

import json
from itertools import compress, product

import numpy as np
import pytest
import torch
import transformers as hf

import xai_torch as xt
from tests.test_devices import no_default_device
from tests.text.models import FILLERS, byte_pairs, shapley_of, word_pieces
from xai_torch.viz import summary

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.5, "bos_token_id": None, "eos_token_id": None}
GROUPED = {**SIZES, "intermediate_size": 16, "num_key_value_heads": 1}
CAUSAL = {
    "learned positions": lambda size: hf.GPT2Config(vocab_size=size, n_positions=40, **SIZES),
    "rotary": lambda size: hf.LlamaConfig(vocab_size=size, **GROUPED),
    "a sliding window": lambda size: hf.MistralConfig(vocab_size=size, sliding_window=3, **GROUPED),
    "no positions": lambda size: hf.BloomConfig(vocab_size=size, **SIZES),
}
WORDS, RESPONSE = ["the", " film", " is", " unbelievably"], " not bad"


@pytest.fixture(scope="module")
def tokenizer():
    return byte_pairs()


def causal(tokenizer, kind="learned positions"):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(CAUSAL[kind](len(tokenizer)))


def encoder_decoder(tokenizer):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


@torch.no_grad()
def log_probabilities(model, tokenizer, prompt, response):
    """One plain call: no cache, no padding and no batch."""
    ids = tokenizer(prompt or "<end>", return_tensors="pt")["input_ids"]
    targets = tokenizer(response, return_tensors="pt")["input_ids"]
    if model.config.is_encoder_decoder:
        logits = model.eval()(ids, labels=targets).logits
    else:
        logits = model.eval()(torch.cat([ids, targets], 1)).logits[:, ids.shape[1] - 1 : -1]
    return logits.log_softmax(2).gather(2, targets[..., None]).flatten().double().numpy()


def calls_of(model):
    calls = []
    model.register_forward_hook(
        lambda _, __, inputs, answer: calls.append((inputs, answer.logits.shape)), with_kwargs=True
    )
    return calls


@pytest.mark.parametrize("kind", [*CAUSAL, "an encoder"])
def test_values_by_token_are_those_of_brute_force_on_rewritten_prompts(tokenizer, kind):
    model = causal(tokenizer, kind) if kind in CAUSAL else encoder_decoder(tokenizer)
    tokenizer.padding_side = "left"
    with no_default_device():
        report = xt.explain_text(model, tokenizer, "".join(WORDS), response=RESPONSE)
    assert model.training and "Caution" not in str(report)

    def value(present):
        return log_probabilities(model, tokenizer, "".join(compress(WORDS, present)), RESPONSE)

    expected = shapley_of(value, 4).T
    np.testing.assert_allclose(report.by_token.values, expected, atol=1e-4)
    np.testing.assert_allclose(report.shapley.values[0], expected.sum(0), atol=1e-4)
    assert report.by_token.tokens == [" not", " bad"]
    sums = np.array([value(present).sum() for present in product((0, 1), repeat=4)])
    mixed = np.diff(np.diff(sums.reshape(2, 2, 4), axis=0), axis=1).mean()
    scores = report.screening.to_frame().set_index("term")["mean_difference"]
    assert scores["the", "film"] == pytest.approx(mixed, abs=1e-4)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_shared_beginnings_are_run_once_and_only_the_response_gets_logits(tokenizer, batch_size):
    model = causal(tokenizer, "rotary")
    calls = calls_of(model)
    sentences = [f" {word} film is very good here." for word in FILLERS[:6]]
    prompt = "".join(sentences)
    report = xt.explain_text(
        model, tokenizer, prompt, response=RESPONSE, unit="sentence", batch_size=batch_size
    )
    run = sum(inputs["input_ids"].numel() for inputs, _ in calls)
    assert run < 0.55 * 2**5 * len(tokenizer(prompt)["input_ids"])
    assert sum(shape[0] * shape[1] for _, shape in calls) <= 2 * (2**6 + 6)
    assert max(shape[0] * shape[1] for _, shape in calls) <= 2 * (batch_size or 64)

    def value(present):
        text = "".join(compress(sentences, present))
        return log_probabilities(model, tokenizer, text, RESPONSE).sum()

    np.testing.assert_allclose(report.shapley.values[0], shapley_of(value, 6), atol=1e-4)


def test_the_page_calls_only_the_model_s_own_response_its_own(tokenizer):
    model, prompt = causal(tokenizer), "".join(WORDS[:2])
    own = xt.explain_text(model, tokenizer, prompt, max_new_tokens=2)
    given = xt.explain_text(model, tokenizer, prompt, response=RESPONSE)
    assert own.response != RESPONSE and "its own response" in summary.purpose(own._findings)
    assert "was supplied, and is not its own" in summary.purpose(given._findings)


def test_a_model_that_misreads_a_packed_call_gets_plain_ones(tokenizer):
    model = causal(tokenizer)
    expected = xt.explain_text(model, tokenizer, "".join(WORDS), response=RESPONSE).shapley.values
    model.register_forward_pre_hook(
        lambda _, args, inputs: (args, inputs | {"position_ids": None}), with_kwargs=True
    )
    found = xt.explain_text(model, tokenizer, "".join(WORDS), response=RESPONSE).shapley.values
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("build", [causal, encoder_decoder])
def test_the_default_response_is_greedy_and_the_reason_keeps_it(tokenizer, build):
    model = build(tokenizer).eval()
    model.generation_config.do_sample = True
    report = xt.explain_text(model, tokenizer, "".join(WORDS), max_new_tokens=2, delta=0.7)

    def answer(present):
        ids = tokenizer("".join(compress(WORDS, present)) or "<end>", return_tensors="pt")
        found = model.generate(**ids, do_sample=False, max_new_tokens=2, pad_token_id=0)
        return found[0, -2:].tolist()

    whole = answer([1] * 4)
    assert report.by_token.tokens == [tokenizer.decode([token]) for token in whole]
    choices = [(1,) if kept else (0, 1) for kept in report.reasons.mask[0]]
    share = np.mean([answer(present) == whole for present in product(*choices)])
    assert report.reasons.precision == share >= 0.7
    assert report.reasons.predicted_class[0] == report.response


def test_an_end_token_that_is_forced_at_the_limit_is_no_part_of_the_answer(tokenizer):
    model = encoder_decoder(tokenizer)
    expected = xt.explain_text(model, tokenizer, "film", max_new_tokens=2).by_token.tokens
    model.generation_config.forced_eos_token_id = 1
    assert xt.explain_text(model, tokenizer, "film", max_new_tokens=2).by_token.tokens == expected


def test_sampled_values_by_token_cost_no_call_and_add_up(tokenizer):
    model = causal(tokenizer, "rotary")
    calls = calls_of(model)
    report = xt.explain_text(model, tokenizer, " ".join(FILLERS), response=RESPONSE, budget=100)
    assert sum(shape[0] * shape[1] for _, shape in calls) < 2 * 330
    torch.testing.assert_close(report.by_token.values.sum(0), report.shapley.values[0])
    assert report.by_token.stderr.min() > 0


def test_a_chat_s_players_are_its_messages_and_its_template_stays():
    tokenizer = byte_pairs()
    tokenizer.chat_template = (
        "{% for m in messages %}<end>{{ m.role }}:\n{{ m.content | trim }}\n{% endfor %}it:"
    )
    model = causal(tokenizer, "rotary")
    chat = [{"role": "system", "content": " user "}, {"role": "user", "content": "a film"}]
    report = xt.explain_text(model, tokenizer, chat, response=RESPONSE)
    assert report.shapley.feature_names == ["user", "a", "film"]
    for text, found in (
        ("<end>system:\n\n<end>user:\n\nit:", report.shapley.base_values),
        ("<end>system:\nuser\n<end>user:\na film\nit:", report.shapley.predictions),
    ):
        expected = log_probabilities(model, tokenizer, text, RESPONSE).sum()
        assert found.item() == pytest.approx(expected, abs=1e-4)
    spelled = xt.explain_text(model, tokenizer, "<end>a film<end>", response=RESPONSE)
    assert spelled.shapley.feature_names == ["a", "film"]


def test_a_response_that_lacks_its_space_is_pointed_out(tokenizer):
    with pytest.warns(UserWarning, match="without a space"):
        report = xt.explain_text(causal(tokenizer), tokenizer, "the film.", response="quite")
    assert report.response == "quite" and "Caution" in str(report)


def test_a_prompt_is_cut_only_on_request(tokenizer):
    model, prompt = causal(tokenizer), " film" * 41
    with pytest.raises(xt.InputError, match=r"41 tokens, and the limit is 40.*max_length"):
        xt.explain_text(model, tokenizer, prompt)
    with pytest.raises(xt.InputError, match="room for a response of 1"):
        xt.explain_text(model, tokenizer, prompt[5:], response=RESPONSE)
    with pytest.warns(UserWarning, match="last 38 words"):
        assert xt.explain_text(model, tokenizer, prompt, max_length=3).truncated


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pair": "a"}, "for classifiers"),
        ({"response": ""}, "response is empty"),
        ({"response": 3}, "`response` is one string"),
        ({"unit": "token"}, "sentence"),
        ({"sentence": [{"role": "user", "content": "a"}]}, "no chat template"),
    ],
)
def test_bad_input_is_refused(change, message):
    tokenizer = word_pieces()
    with pytest.raises(xt.InputError, match=message):
        xt.explain_text(causal(tokenizer), tokenizer, **{"sentence": "bad", **change})


def test_the_response_stays_text_in_the_page_and_is_in_the_record(tokenizer, tmp_path):
    response = " <script>$a{}$"
    report = xt.explain_text(causal(tokenizer), tokenizer, "a film", response=response)
    assert "<script" not in report.save(tmp_path).read_text() + report._repr_html_()
    assert response in str(report) and 'log-probability of "<"' in str(report.by_token)
    record = json.loads((tmp_path / "results.json").read_text())["text"]
    assert record["by_token"]["values"] == report.by_token.values.tolist()
    cells = xt.plot(report.by_token).axes[0].collections[0].get_array()
    np.testing.assert_allclose(cells, report.by_token.values.T)


@pytest.mark.long
@pytest.mark.usefixtures("distilbert")
def test_flan_t5_s_answer_rests_on_the_sentence_that_holds_it():
    name = "google/flan-t5-small"
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    sentences = ["Tom bakes bread.", "Anna lives in Oslo.", "Where does Anna live?"]
    report = xt.explain_text(model, tokenizer, " ".join(sentences), unit="sentence")
    assert (report.response, report.reasons.mask[0].tolist()) == ("Oslo", [False, True, True])

    def value(present):
        text = " ".join(compress(sentences, present)) or " "
        return log_probabilities(model, tokenizer, text, "Oslo")

    np.testing.assert_allclose(report.by_token.values, shapley_of(value, 3).T, atol=1e-3)


def test_the_tokens_of_one_character_share_a_row(tokenizer):
    model, response = causal(tokenizer), " not 猫é"
    report = xt.explain_text(model, tokenizer, "the film", response=response)
    assert report.by_token.tokens[-2:] == ["猫", "é"]
    assert "".join(report.by_token.tokens) == response
    each = log_probabilities(model, tokenizer, "the film", response)
    assert report.by_token.predictions[-2] == pytest.approx(each[-5:-2].sum(), abs=1e-4)
