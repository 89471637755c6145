"""`explain_text`: three methods on the words or sentences of a text, a pair or a prompt."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like
from torch import nn

from xai_torch.abductive.explainer import MAX_SAMPLED_DELTA
from xai_torch.apps.report import Report
from xai_torch.apps.text_job import Settings, TextJob
from xai_torch.core.players import MAX_PLAYERS
from xai_torch.errors import InputError, require_choice, require_count, require_number
from xai_torch.models.box import BlackBox
from xai_torch.models.generation import ResponseModel, is_chat, is_generative
from xai_torch.models.raw_text import RawTextModel
from xai_torch.models.text import Reader, TextModel
from xai_torch.models.words import UNITS, Words
from xai_torch.progress import progress_bar
from xai_torch.shapley.tokens import TokenAttribution
from xai_torch.viz import highlights
from xai_torch.viz.findings import LOCAL_PARTS, Findings
from xai_torch.viz.highlights import ResponseFindings
from xai_torch.wording import counted

MAX_BUDGET = 2**16
_USUAL_SEPARATOR = "[SEP]"


@dataclass(frozen=True, eq=False, repr=False)
class TextReport(Report):
    """A `Report` of one row, whose players are words or sentences. A notebook highlights them."""

    @property
    def truncated(self) -> bool:
        """Whether the text was longer than the model reads."""
        return self._findings.words is not None and self._findings.words.unread > 0

    @property
    def response(self) -> str | None:
        """The response that was explained; None for a classifier."""
        return self._findings.response if isinstance(self._findings, ResponseFindings) else None

    @property
    def by_token(self) -> TokenAttribution | None:
        """The Shapley values of each token of the response; None for a classifier."""
        return self._findings.by_token if isinstance(self._findings, ResponseFindings) else None

    def __repr__(self) -> str:
        return highlights.summary(self._findings)

    def _repr_html_(self) -> str:
        from xai_torch.viz.page import render_highlights

        return render_highlights(self._findings)


def explain_text(
    model: Any,
    tokenizer: Any = None,
    sentence: Any = None,
    *,
    pair: str | Iterable[str | None] | None = None,
    response: str | Iterable[str | None] | None = None,
    unit: str = "word",
    delete: bool | None = None,
    target: Any = None,
    delta: float = 0.95,
    budget: int | None = None,
    max_length: int | None = None,
    max_new_tokens: int = 20,
    batch_size: int | None = None,
    random_state: int = 0,
    progress: bool | None = None,
) -> Any:
    """Explain a classifier's decision or a language model's response by the words of its input.

    Args:
        model, tokenizer: From Hugging Face: a sequence classifier, a causal model or an
            encoder-decoder. A classifier's absent word is masked, or deleted if there is no mask
            token. A prompt's is deleted. Or, with no tokenizer, a model that takes raw text: a
            Pipeline, a function of a list of texts, or what `wrap` makes of either. The text may
            then stand second.
        sentence: The text or the prompt, which may be a chat's list of messages. Or a list of
            texts, of prompts or of (text, pair) tuples. For a Pipeline that reads other columns
            beside its text, a pandas frame, whose rows each give a report.
        pair: A classifier's second text, such as the passage for a query. Both have players.
        response: The text whose log-probability is explained, exactly as it follows the prompt:
            mind the leading space. By default the model's own greedy answer.
        unit: What a player is: `"word"` or `"sentence"`.
        delete: Whether a classifier's absent words are deleted, even if there is a mask token. By
            default those of a pair are, as a model can take masks in both texts for a match.
        target: The label to explain; by default the second of two, or the predicted one of more.
        delta: How often the sufficient words must keep the decision.
        budget: Model calls for the Shapley values. The interactions and the reason take about as
            many each. By default it follows from what a call costs, up to 2,048. If all variants
            fit, every result is exact.
        max_length: Cut the text to so many tokens. A classifier's is cut at its limit anyway.
        max_new_tokens: The most tokens in the model's own answer.
        batch_size: The most variants of the text in one call of the model.
        random_state: The seed of all draws.
        progress: Whether to show a progress bar; by default in a terminal or a notebook.

    Returns:
        A `Report` of one row, with `shapley`, `screening`, `reasons`, `reason_table` and
        `truncated`, and for a language model `response` and `by_token`. If `sentence`, `pair` or
        `response` is a list, a list of reports. Those three and `target` are each one for all, or
        one for each report.

    Example:
        >>> report = xt.explain_text(classifier, tokenizer, "not bad")
        >>> report.screening.terms
        [('not',), ('bad',), ('not', 'bad')]
        >>> len(xt.explain_text(classifier, tokenizer, ["not bad", "good"]))
        2
    """
    require_choice("unit", unit, UNITS)
    require_number("delta", delta, f"(0, {MAX_SAMPLED_DELTA}]")
    require_count("budget", 64 if budget is None else budget, 64, MAX_BUDGET)
    require_count("max_new_tokens", max_new_tokens, 1)
    require_count("batch_size", 1 if batch_size is None else batch_size, 1)
    require_count("random_state", random_state, 0)
    is_raw = not isinstance(model, nn.Module) or isinstance(model, BlackBox)
    if sentence is None and (is_raw or isinstance(tokenizer, str)):
        tokenizer, sentence = None, tokenizer
    is_raw = is_raw and tokenizer is None and not hasattr(model, "tokenizer")
    reading = model, tokenizer, max_length, batch_size
    generates = not is_raw and is_generative(model)
    if is_raw:
        _require_no_tokens(pair=pair, response=response, max_length=max_length, delete=delete)
        if isinstance(sentence, pd.DataFrame):
            sentence = [sentence.iloc[[row]] for row in range(len(sentence))]
    else:
        _require_suitable(Reader(*reading), generates, pair, response, target)
    cases, is_list = _cases(
        not (generates or is_raw), sentence=sentence, pair=pair, response=response, target=target
    )

    def job_of(case: dict[str, Any], name: str) -> TextJob:
        reader: RawTextModel | ResponseModel | TextModel
        cautions = []
        if is_raw:
            reader = RawTextModel(model, case["sentence"], unit, batch_size)
            words = reader.words
        elif generates:
            reader = ResponseModel(
                *reading,
                prompt=case["sentence"],
                unit=unit,
                response=case["response"],
                max_new_tokens=max_new_tokens,
            )
            words = reader.words
        else:
            reader = TextModel(*reading, case["pair"] is not None if delete is None else delete)
            words = reader.words(case["sentence"], unit, case["pair"])
            cautions = _separator(reader, words)
        _require_players(words)
        if isinstance(reader, Reader):
            cautions += _truncation(reader, words)
        for caution in cautions:
            warnings.warn(name + caution, stacklevel=3)
        return TextJob(reader, words, Settings(float(delta), budget, random_state), cautions)

    # Every text is checked before the first one takes any time.
    jobs = []
    for number, case in enumerate(cases):
        name = f"Text {number}: " if is_list else ""
        try:
            jobs.append(job_of(case, name))
        except InputError as error:
            if not is_list:
                raise
            raise InputError(f"{name}{error}") from error

    reports = []
    with progress_bar("Explaining the text", None, progress, "model calls") as bar:
        for case in cases:
            # A job that is done lets go of its cache.
            job = jobs.pop(0)
            job.reader.advance = bar.update
            findings = job.of_response() if generates else job.of_classifier(case["target"])
            reports.append(_report(findings, job.reason_table(findings)))
    return reports if is_list else reports[0]


def _report(findings: Findings, table: pd.DataFrame) -> TextReport:
    shapley, reasons = highlights.parts_of(findings)
    local: dict[str, Any] = dict.fromkeys(LOCAL_PARTS)
    local |= {"reasons": reasons._as_batch(), "shapley": shapley._as_batch()}
    return TextReport(
        findings.screening, **local, reliability=None, reason_table=table, _findings=findings
    )


def _require_no_tokens(delete: bool | None, **arguments: Any) -> None:
    given = [name for name, value in arguments.items() if value is not None]
    if given or delete is False:
        raise InputError(
            f"`{given[0] if given else 'delete=False'}` needs a Hugging Face model and its "
            "tokenizer. A model of raw text gets one whole text, with its absent words deleted."
        )


def _require_suitable(
    reader: Reader, generates: bool, pair: Any, response: Any, target: Any
) -> None:
    if generates and (pair is not None or target is not None):
        raise InputError(
            f"`pair` and `target` are for classifiers, and {reader.name} generates text. Put all "
            "of its input in the prompt, and what is to be explained in `response`."
        )
    if response is not None and not generates:
        raise InputError(
            f"`response` is for a model that generates text, and {reader.name} does not. Load one "
            "with AutoModelForCausalLM or AutoModelForSeq2SeqLM, or pass a second text as `pair`."
        )


def _cases(takes_pairs: bool, **arguments: Any) -> tuple[list[dict[str, Any]], bool]:
    """The arguments of each report, and whether the user asked for a list of reports."""
    lists = {}
    for name, value in arguments.items():
        if isinstance(value, pd.DataFrame | Mapping | set | frozenset):
            raise InputError(
                f"`{name}` is one value, or a list or a column of them, not a "
                f"{type(value).__name__}."
            )
        if is_list_like(value) and not is_chat(value):
            lists[name] = value.tolist() if hasattr(value, "tolist") else list(value)
    lengths = {len(values) for values in lists.values()}
    if len(lengths) > 1:
        found = ", ".join(f"`{name}` has {len(values):,}" for name, values in lists.items())
        raise InputError(f"The lists must be equally long, but {found}.")
    cases = [
        arguments | {name: values[number] for name, values in lists.items()}
        for number in range(max(lengths, default=1))
    ]
    for case in cases:
        text = case["sentence"]
        is_pair = isinstance(text, list | tuple) and len(text) == 2 and not is_chat(text)
        if is_pair and takes_pairs and arguments["pair"] is None:
            case["sentence"], case["pair"] = text
    return cases, bool(lists)


def _require_players(words: Words) -> None:
    unit, starts = words.unit, [start for start, _ in words.spans]
    if not starts:
        raise InputError("The text has no words to explain.")
    if words.pair_start is not None and not starts[0] < words.pair_start <= starts[-1]:
        raise InputError("One text of the pair has no words that the model reads.")
    if len(starts) > MAX_PLAYERS:
        way = ' or unit="sentence"' if unit == "word" else ""
        raise InputError(
            f"The text has {len(starts):,} {unit}s, and the limit is {MAX_PLAYERS:,}. "
            f"Pass `max_length`{way}."
        )


def _separator(reader: TextModel, words: Words) -> list[str]:
    """Refuse a text that spells a pair, unless the model gets just what it gets for the pair."""
    if words.pair_start is not None:
        return []
    separator = reader.tokenizer.sep_token
    way = "For a pair of texts, pass the second as `pair=`."
    if separator and separator in words.text:
        # Some models have two separators between the texts.
        first, *_, second = words.text.split(separator)
        is_pair = bool(first.strip() and second.strip())
        if is_pair and np.array_equal(words.tokens, reader.plain_tokens(first, second)):
            return []
        raise InputError(
            f"The text spells the separator {separator}, but the model would not read it as it "
            f"reads a pair, and would give another score. {way} Otherwise take it out."
        )
    if _USUAL_SEPARATOR in words.text:
        return [f"This model reads {_USUAL_SEPARATOR} as plain text, not as a separator. {way}"]
    return []


def _truncation(reader: Reader, words: Words) -> list[str]:
    if not words.unread:
        return []
    side = "first" if reader.tokenizer.truncation_side == "left" else "last"
    lost = counted(words.unread, words.unit)
    which = f"Its {side} {lost}" if words.pair_start is None else f"Of the pair, {lost}"
    return [
        f"The text was truncated to {reader.limit} tokens. {which} went wholly or partly unread "
        "by the model."
    ]
