"""`explain_text`: three methods on the words of one text."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from xai_torch.abductive.explainer import MAX_SAMPLED_DELTA
from xai_torch.abductive.judges import rounded_weights
from xai_torch.abductive.sentence import WordSearch
from xai_torch.anova.sentence import screen_words
from xai_torch.apps.checks.reasons import check_draws
from xai_torch.apps.checks.shapley import check_shapley
from xai_torch.apps.report import Report
from xai_torch.core.game import Game
from xai_torch.data.inference import MAX_FEATURES
from xai_torch.distributions.draws import stream, to_device
from xai_torch.errors import InputError, require_count, require_number
from xai_torch.models.targets import Target
from xai_torch.models.text import Scale, TextModel, text_box
from xai_torch.models.words import Words
from xai_torch.progress import progress_bar
from xai_torch.shapley.explainer import LogicSHAP
from xai_torch.verification.goal import Goal
from xai_torch.viz import highlights
from xai_torch.viz.findings import LOCAL_PARTS, PART_NAMES, Check, Findings, RowFindings
from xai_torch.wording import counted

MAX_BUDGET = 2**16
_TOKEN_BUDGET, _LEAST_BUDGET, _USUAL_BUDGET, _TOLERANCE_DRAWS = 2**16, 512, 2048, 128
_SKIPPED = {
    "surrogate": "One text has too few terms to need a copy. WordANOVA fits one to a corpus.",
    "calibrated": "It needs labelled rows with the same features, and no two texts have the same words.",
}


@dataclass(frozen=True, eq=False, repr=False)
class TextReport(Report):
    """A `Report` of one row, whose features are the words. A notebook shows it as highlighted text."""

    @property
    def truncated(self) -> bool:
        """Whether the text was longer than the model reads."""
        return self._findings.words is not None and self._findings.words.unread > 0

    def __repr__(self) -> str:
        return highlights.summary(self._findings)

    def _repr_html_(self) -> str:
        from xai_torch.viz.page import render_highlights  # matplotlib is slow to import

        return render_highlights(self._findings)


def explain_text(
    model: Any,
    tokenizer: Any,
    sentence: str,
    *,
    target: Any = None,
    delta: float = 0.95,
    budget: int | None = None,
    max_length: int | None = None,
    random_state: int = 0,
    progress: bool | None = None,
) -> Report:
    """Explain a text classifier's decision: its words' Shapley values, their interactions, and those that suffice.

    Args:
        model, tokenizer: From Hugging Face. An absent word is masked, or deleted if there is no mask token.
        target: The label to explain; by default the second of two, or the predicted one of more.
        delta: How often the sufficient words must keep the decision.
        budget: Model calls for the Shapley values, and as many for the interactions. By default 2,048, and fewer
            for a long text. If all variants of the text fit, every result is exact.
        max_length: Read fewer tokens than the model could.
    """
    require_number("delta", delta, f"(0, {MAX_SAMPLED_DELTA}]")
    require_count("budget", 64 if budget is None else budget, 64, MAX_BUDGET)
    require_count("random_state", random_state, 0)
    reader = TextModel(model, tokenizer, max_length)
    words = _readable(reader, sentence)
    logits = reader.plain_logits(sentence)
    scale = Scale(reader, target, lambda: logits)
    box, d = text_box(reader, scale, words), len(words.spans)
    readout, evaluator = Target(box.outputs, scale.target), Game(box)
    budget = budget or min(max(_TOKEN_BUDGET // len(words.word_of), _LEAST_BUDGET), _USUAL_BUDGET)
    ends = torch.arange(2.0, dtype=torch.float64, device=box.device)[:, None].expand(-1, d)

    with progress_bar("Explaining the text", None, progress, "model calls") as bar:
        reader.advance = bar.update
        raw, decisions = evaluator.predictions(ends[1:])
        column, decided = int(readout.targets(decisions)), readout.decided(raw, decisions)

        def score(present: Tensor) -> Tensor:
            return readout.columns(evaluator.evaluate(present.double()))[..., column]

        def shapley_values(label: Any) -> Any:
            options: dict[str, Any] = {
                "budget": max(budget, 4 * d),
                "random_state": random_state,
                "progress": False,
            }
            return LogicSHAP(box, ends, background=ends[:1], target=label, **options).explain(
                ends[1:]
            )

        shapley = shapley_values(scale.target)
        start = f"The values start from the text with every word {reader.hiding}."
        shapley = replace(shapley, notes=(start, *shapley.notes[1:]))
        # A word that turns another round can have a Shapley value of 0, but the whole text misses it.
        losses = readout.columns(raw) - readout.columns(evaluator.evaluate(1 - ends[1].diag()))
        quantity = shapley.quantity.format(shapley.target[0])
        order = _weightiest(shapley.values[0].abs(), losses[:, column].abs())
        screening = screen_words(score, box.schema.names, order, budget, random_state, quantity)
        if box.classes is None:
            halves = to_device(
                stream(random_state, "tolerance").random((_TOLERANCE_DRAWS, d)) < 0.5, raw
            )
            goal = Goal(box, column, float(score(halves).std(correction=0)) / 4)
        else:
            # The same variants again, so this costs no call of the model.
            order = _weightiest(shapley_values(decided[0]).values[0], losses[:, int(decisions)])
            goal = Goal(box, 0, None)
        search = WordSearch(goal, float(delta), budget, random_state)
        reasons = search.reasons(order)
        checks = [
            *(Check(False, note) for note in _truncation(reader, words)),
            check_draws(*search.recheck(reasons)),
            check_shapley(
                shapley, readout.columns(scale(logits))[:, column], reader.epsilon, "The start"
            ),
        ]

    local: dict[str, Any] = dict.fromkeys(LOCAL_PARTS) | {"reasons": reasons, "shapley": shapley}
    shown = Target(box.outputs, scale.target, "raw" if box.classes is None else "probability")
    row = RowFindings(
        0,
        ends[1],
        None if box.classes is None else decided[0],
        box.outputs.class_slot,
        shown.quantity.format(shapley.target[0]),
        float(shown.columns(raw)[0, column]),
        "",
        **{part: result and result[0] for part, result in local.items()},
    )
    centred = ["A class's logit is measured from the mean logit of all classes."] * (
        box.outputs.width > 1 and box.classes is not None
    )
    findings = Findings(
        title=f"Explanation of {box.name}",
        facts={
            "Model": box.name,
            "Text": f"{counted(d, 'word')}, explained with {counted(reader.passes, 'model call')}",
        },
        model={
            "name": box.name,
            "classes": box.classes,
            "device": str(box.device),
            "random_state": random_state,
        },
        schema=box.schema,
        n_rows=1,
        rules=[],
        screening=screening,
        surrogate=None,
        reliability=None,
        rows=[row],
        local_parts=["reasons", "shapley"],
        checks=checks,
        assumptions={
            "Model and text": [f"A hidden word is {reader.hiding}, with all its pieces.", *centred],
            **{
                PART_NAMES[part]: list(own.notes)
                for part, own in (
                    ("screening", screening),
                    ("reasons", reasons),
                    ("shapley", shapley),
                )
            },
        },
        skipped=_SKIPPED,
        words=words,
    )
    return TextReport(screening, None, **local, reliability=None, _findings=findings)


def _readable(reader: TextModel, sentence: str) -> Words:
    words = reader.words(sentence)
    if not words.spans:
        raise InputError("The sentence has no words to explain.")
    if len(words.spans) > MAX_FEATURES:
        raise InputError(
            f"The text has {len(words.spans):,} words, and the limit is {MAX_FEATURES:,}. Pass `max_length`."
        )
    for note in _truncation(reader, words):
        warnings.warn(note, stacklevel=3)
    return words


def _truncation(reader: TextModel, words: Words) -> list[str]:
    side = "first" if reader.tokenizer.truncation_side == "left" else "last"
    note = (
        f"The text was truncated to {reader.limit} tokens. Its {side} {counted(words.unread, 'word')} went wholly "
        "or partly unread by the model."
    )
    return [note] * bool(words.unread)


def _weightiest(shares: Tensor, losses: Tensor) -> Tensor:
    """The words by the greater of the two."""
    return rounded_weights(shares.maximum(losses)).argsort(descending=True, stable=True)
