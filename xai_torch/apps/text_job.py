"""The three methods on one text, within one budget of model calls."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.abductive.oracles import rounded_weights
from xai_torch.abductive.result import Reasons
from xai_torch.abductive.words import WordSearch
from xai_torch.anova.words import WordScreening, half_hidden, screen_words
from xai_torch.apps.checks import check_draws, check_sampling_error, check_shapley, on_part
from xai_torch.apps.phrases import Phrases
from xai_torch.apps.quality import provenance_of
from xai_torch.apps.reason_table import reason_table
from xai_torch.apps.switches import CALLS_A_CALL, switches_of
from xai_torch.core.game import Game
from xai_torch.data.layouts import Encoded
from xai_torch.devices import to_device
from xai_torch.distributions.draws import stream
from xai_torch.models.box import BlackBox
from xai_torch.models.cost import with_flops
from xai_torch.models.generation import ResponseModel
from xai_torch.models.outputs import Outputs, class_array
from xai_torch.models.targets import Target
from xai_torch.models.text import Classifier, OneText, Reader, Scorer, TextModel
from xai_torch.models.words import Words
from xai_torch.shapley.explainer import LogicSHAP
from xai_torch.shapley.result import Attribution
from xai_torch.shapley.tokens import TokenAttribution
from xai_torch.verification.decision import SameDecision
from xai_torch.viz.aggregates import Switches
from xai_torch.viz.findings import LOCAL_PARTS, PART_NAMES, Check, Findings, RowFindings
from xai_torch.viz.highlights import ResponseFindings, ResponseRow, text_recourse
from xai_torch.wording import counted

# Floating-point operations for one text by default: what one core does in about seven seconds.
_WORK = 5.4e11
# All three methods together make about so many calls for each of the budget.
_CALLS_A_BUDGET = 3
_TOKEN_BUDGET, _LONG_TEXT_BUDGET, _USUAL_BUDGET, _LEAST_BUDGET = 2**16, 512, 2048, 96
# From this budget on, pairs and reasons are searched for. Below it, the calls that were made for
# the Shapley values propose them, and fresh ones only test the proposals.
_SEARCHING_BUDGET = 1024
_TOLERANCE_DRAWS = 128
_RESPONSE = "the log-probability of the response"
_MISREAD = "The model did not read the text quite as it was written."
_SKIPPED = {
    "surrogate": "One text has too few terms to need one. WordANOVA fits one to a corpus.",
    "calibrated": "It needs labelled rows with the same features, and texts differ in their words.",
}


@dataclass(frozen=True)
class Settings:
    """The arguments of `explain_text` that hold for every text."""

    delta: float
    budget: int | None
    seed: int


class TextJob:
    """One text, pair or prompt.

    Args:
        cautions: What the user was warned of. The report repeats it.
    """

    def __init__(
        self, reader: Scorer, words: Words, settings: Settings, cautions: list[str]
    ) -> None:
        self.reader, self.words, self.settings, self.cautions = reader, words, settings, cautions
        self.text = OneText(reader, words)
        self.whole = torch.ones(1, len(words.spans), dtype=torch.float64, device=reader.device)

    def of_classifier(self, target: Any) -> Findings:
        reader = self.reader
        assert isinstance(reader, Classifier)
        plain, flops = with_flops(lambda: reader.plain_scores(self.words))
        if reader.outputs.is_multilabel and target is None:
            target = reader.outputs.labels(plain.argmax(1))[0]
        chosen = reader.target(target)
        if chosen.outputs.label is not None:
            plain = plain[:, chosen.outputs.label[0], None]
        box, budget = self.text.view(chosen.outputs), self._budget(flops)
        raw, decisions = Game(box).predictions(self.whole)
        label = box.outputs.labels(chosen.targets(decisions))[0]
        shapley, screening, reasons, checks, switches = self._explained(box, label, plain, budget)

        is_classifier = box.classes is not None
        shown = Target(box.outputs, label, box.outputs.usual_scale)
        row = RowFindings(
            0,
            self.whole[0],
            chosen.decided(raw, decisions)[0] if is_classifier else None,
            box.outputs.class_slot,
            shown.name,
            float(shown.vector(raw)),
            "",
            **_local_parts(shapley, reasons),
        )
        has_tokens = isinstance(reader, TextModel)
        how = ", with all its pieces" if has_tokens else " before the model gets the text"
        setting = [f"A hidden {self.words.unit} is {reader.hiding}{how}."]
        if has_tokens and is_classifier and box.outputs.width > 1:
            setting.append("A class's logit is measured from the mean logit of all classes.")
        return Findings(**self._findings(box, row, screening, checks, setting), switches=[switches])

    def of_response(self) -> ResponseFindings:
        reader, unit = self.reader, self.words.unit
        assert isinstance(reader, ResponseModel)
        response, count = reader.response, len(reader.targets)
        scores, flops = with_flops(reader.plain_scores)
        plain = scores[:, :-1].sum(1, keepdim=True)
        spaced = reader.spaced_score()
        if spaced is not None and spaced > float(plain):
            self.cautions.append(
                "The response is joined to the prompt as it stands, without a space. The model "
                "finds it likelier with one: start `response` with a space for that."
            )
            warnings.warn(self.cautions[-1], stacklevel=3)
        # On average a variant has half of the prompt.
        tokens = len(self.words.word_of)
        budget = self._budget(flops * (tokens / 2 + count) / (tokens + count))
        box = self.text.view(Outputs("value", 1), lambda raw: raw[:, :-1].sum(1, keepdim=True))
        answers = Outputs("logit", 1, class_array([f"not {response}", response], 2))
        same_answer = self.text.view(answers, lambda raw: raw[:, -1:])
        is_greedy = bool(Game(same_answer).decisions(self.whole))
        shapley, screening, reasons, checks, switches = self._explained(
            box, 0, plain, budget, same_answer if is_greedy else None
        )
        texts, sizes = reader.pieces

        def by_piece(raw: Tensor) -> Tensor:
            return torch.stack([part.sum(1) for part in raw[:, :-1].split(sizes, 1)], 1)

        each = self.text.view(Outputs("value", len(texts)), by_piece)
        by_token = _shapley_values(
            _explainer(each, budget, self.settings.seed), list(range(len(texts)))
        )
        named: dict[str, Any] = {
            "target": np.array(texts, object),
            "quantity": 'the log-probability of "{}"',
            "notes": shapley.notes,
        }

        local = _local_parts(replace(shapley, quantity=_RESPONSE), reasons)
        total = float(shapley.predictions)
        row = ResponseRow(
            0, self.whole[0], None, "{}", _RESPONSE, total, "", **local, response=response
        )
        kept = "greedy decoding still gives the response"
        if not is_greedy:
            kept = "the log-probability stays near its value, as greedy decoding answers otherwise"
        setting = [
            f"A hidden {unit} is deleted. Special tokens and a chat template's own text stay.",
            "Each token of the response is scored after the earlier ones, which are never hidden.",
            f"The sufficient {unit}s are those with which {kept}.",
        ]
        return ResponseFindings(
            **self._findings(box, row, replace(screening, quantity=_RESPONSE), checks, setting),
            switches=[switches],
            response=response,
            by_token=TokenAttribution(**vars(by_token) | named),
            is_own=is_greedy or reader._given is None,
        )

    def reason_table(self, findings: Findings) -> pd.DataFrame:
        """The one line of the findings that this job has given."""
        (row,) = findings.rows
        assert row.shapley is not None
        batch = row.shapley._as_batch()
        table = reason_table(batch, self._shap, findings.outputs, None, Phrases({}))
        table.insert(0, "id", row.name)
        if isinstance(findings, ResponseFindings):
            table["decision"] = pd.array([findings.response], "string")
        if recourse := text_recourse(findings):
            words, outcome = recourse
            table.loc[0, "recourse"] = f"{outcome}: {', '.join(words)}" if words else outcome
        if self.cautions:
            table.loc[0, "caution"] = " ".join([*self.cautions, *table["caution"].dropna()])
        return table

    def _budget(self, flops: float) -> int:
        """The user's, or the default if a call costs `flops`."""
        players, given = len(self.words.spans), self.settings.budget
        if given is not None:
            return given
        most = min(max(_TOKEN_BUDGET // len(self.words.word_of), _LONG_TEXT_BUDGET), _USUAL_BUDGET)
        affordable = int(_WORK / max(flops, 1) / _CALLS_A_BUDGET)
        budget = max(min(affordable, most), _LEAST_BUDGET)
        # With all variants at hand, the other two methods need no call of their own.
        if budget < 2**players <= min(_CALLS_A_BUDGET * budget, most):
            return int(2**players)
        if self.words.unit == "word" and 4 * players > max(30 * affordable, 2 * _LEAST_BUDGET):
            warnings.warn(
                f"{players:,} words take over {5 * players:,} calls of this model, which is "
                'minutes on a CPU. With unit="sentence" it takes far fewer.',
                stacklevel=4,
            )
        return budget

    def _explained(
        self, box: BlackBox, label: Any, plain: Tensor, budget: int, decider: BlackBox | None = None
    ) -> tuple[Attribution, WordScreening, Reasons, list[Check], Switches]:
        """The three results, the checks of them, and the answers for the page's what-if.

        Args:
            plain: The outputs on the whole text, from a call of their own.
            decider: The model whose decision the reason keeps, if it is not `box`.
        """
        whole, seed, unit = self.whole, self.settings.seed, self.words.unit
        game, players = Game(box, target=label), whole.shape[1]
        self._shap = shap = _explainer(box, budget, seed)
        shapley = _shapley_values(shap, [label])
        start = f"The values start from the text with every {unit} {self.reader.hiding}."
        if self.words.pair_start is not None and self.reader.hiding == "masked":
            start += " A model may take masks in both texts for a match."
        shapley = replace(shapley, notes=(start, *shapley.notes[1:]))
        # A word that turns another round can have a Shapley value of 0, but the text misses it.
        others = ~torch.eye(players, dtype=torch.bool, device=box.device)
        without = game.evaluate(game.masked(whole, others[None], torch.zeros_like(whole)))[0]
        raw, decisions = game.predictions(whole)
        losses = game.target.columns(raw) - game.target.columns(without)
        column = int(game.target.targets(decisions))
        support = shapley.values[0].abs()
        order = strongest = _weightiest(support, losses[:, column].abs())

        is_frugal = not shapley.exact and budget < _SEARCHING_BUDGET
        known = self.text.known_rows() if is_frugal else None
        calls = budget * 2 // 3 if is_frugal else budget
        screening = screen_words(game, order, calls, seed, unit, known)

        if decider is not None:
            support = shapley.values[0]
            order = _weightiest(support, losses[:, column])
            decision = SameDecision(decider)
        elif box.classes is not None:
            if box.outputs.width == 1:
                support = shapley.values[0] * (1 if int(decisions) == column else -1)
            else:
                # The same variants again, so this costs no call of the model.
                decided = box.outputs.labels(decisions).tolist()
                support = _shapley_values(shap, decided).values[0]
            order = _weightiest(support, losses[:, int(decisions)])
            decision = SameDecision(box)
        else:
            if known is None:
                draws = stream(seed, "tolerance").random((_TOLERANCE_DRAWS, players)) < 0.5
                halves = to_device(draws, raw).double()
            else:
                halves = half_hidden(known, seed)
            decision = SameDecision(box, column, float(game.values(halves).std(correction=0)) / 4)
        known = self.text.known_rows() if is_frugal else None
        deciding = box if decider is None else decider
        search = WordSearch(deciding, decision, self.settings.delta, budget, seed, known)
        reasons = search.reasons(order, support, unit)

        checks = [Check(False, caution, _MISREAD) for caution in self.cautions]
        checks += on_part("reasons", [check_draws(*search.recheck(reasons))])
        predictions = game.target.vector(plain)[:, 0]
        adds_up = check_shapley(shapley, predictions, self.reader.epsilon, "The start")
        checks += on_part("shapley", [adds_up])
        if not shapley.exact:
            rough = check_sampling_error(shapley, shap._solver.estimator.calls, unit)
            checks += on_part("shapley", [rough])
        # Exact values have run every variant, and each word was hidden alone above.
        switches = switches_of(
            Game(box, target=label, scale=box.outputs.usual_scale),
            whole[0],
            torch.zeros_like(whole),
            strongest.tolist(),
            2**players if shapley.exact else budget // CALLS_A_CALL,
            f"it is then {self.reader.hiding}",
            has_singles=True,
        )
        return shapley, screening, reasons, checks, switches

    def _findings(
        self,
        box: BlackBox,
        row: RowFindings,
        screening: WordScreening,
        checks: list[Check],
        setting: list[str],
    ) -> dict[str, Any]:
        """The fields of `Findings`."""
        assert row.reasons is not None and row.shapley is not None
        size = counted(len(self.words.spans), self.words.unit)
        cost = counted(self.reader.passes, "model call")
        module = self.reader.module if isinstance(self.reader, Reader) else None
        answers = partial(Game(box).evaluate, self.whole)
        return {
            "title": f"Explanation of {box.name}",
            "facts": {"Model": box.name, "Text": f"{size}, explained with {cost}"},
            "model": {
                "name": box.name,
                "classes": box.classes,
                "device": str(box.device),
                "random_state": self.settings.seed,
            },
            "schema": box.schema,
            "players": box.schema.partition,
            "n_rows": 1,
            "rules": [],
            "screening": screening,
            "surrogate": None,
            "reliability": None,
            "rows": [row],
            "local_parts": ["reasons", "shapley"],
            "checks": checks,
            "assumptions": {
                "Model and text": setting,
                PART_NAMES["screening"]: list(screening.notes),
                PART_NAMES["reasons"]: list(row.reasons.notes),
                PART_NAMES["shapley"]: list(row.shapley.notes),
            },
            "skipped": _SKIPPED,
            "words": self.words,
            "outputs": box.outputs,
            "provenance": provenance_of(module, self.words.text, answers, {}),
        }


def _local_parts(shapley: Attribution, reasons: Reasons) -> dict[str, Any]:
    return dict.fromkeys(LOCAL_PARTS) | {"reasons": reasons[0], "shapley": shapley[0]}


def _explainer(box: BlackBox, budget: int, seed: int) -> LogicSHAP:
    """From the text with no word to the whole text."""
    words = len(box.schema.features)
    # The estimator needs so many. In a long text, the pairs and the reason need not follow it.
    budget = max(budget, 4 * words)
    ends = torch.arange(2.0, dtype=torch.float64, device=box.device)[:, None].repeat(1, words)
    return LogicSHAP(
        box,
        Encoded(ends),
        background=Encoded(ends[:1]),
        budget=budget,
        random_state=seed,
        progress=False,
    )


def _shapley_values(shap: LogicSHAP, labels: list[Any]) -> Attribution:
    """The whole text's, with a row for each of the `labels`."""
    shape = len(labels), len(shap._box.schema.features)
    rows = torch.ones(shape, dtype=torch.float64, device=shap._box.device)
    return shap.explain(Encoded(rows), target=labels)


def _weightiest(shares: Tensor, losses: Tensor) -> Tensor:
    """The words by the greater of the two."""
    return rounded_weights(shares.maximum(losses)).argsort(descending=True, stable=True)
