"""`WordANOVA`: the words and word pairs that a text classifier uses across a corpus."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import regex
import torch
from torch import Tensor

from xai_torch.anova.terms import NamedTerm
from xai_torch.anova.word_surrogate import WordSurrogate, folded, texts_of
from xai_torch.errors import InputError, require_count, require_number
from xai_torch.models.callables import fingerprint
from xai_torch.models.targets import Target
from xai_torch.models.text import Scale, TextModel
from xai_torch.progress import progress_bar
from xai_torch.wording import counted, number, table, term_name

_PRINTED_TERMS = 10
_BLOCK = 4096
_PUNCTUATION = regex.compile(r"\p{P}+")


@dataclass(frozen=True, eq=False, repr=False)
class CorpusScreening:
    """The words that were scored, then the pairs, each strongest first.

    Attributes:
        scores: `[candidates]` the mean squared difference that hiding a word makes, or a pair beyond its two words.
        stderr: `[candidates]` of `scores`, over the few sentences behind each.
        mean_differences: `[candidates]` the same differences with their sign, toward `quantity`.
        support: `[candidates]` the sentences of the corpus that hold the term.
        kept: `[candidates]` the words that pairs were sought among, and those pairs.
        evaluations: Texts sent to the model.
    """

    candidates: list[NamedTerm]
    scores: Tensor
    stderr: Tensor
    mean_differences: Tensor
    support: Tensor
    kept: Tensor
    evaluations: int
    quantity: str
    notes: tuple[str, ...]

    @property
    def terms(self) -> list[NamedTerm]:
        return [
            term for term, kept in zip(self.candidates, self.kept.tolist(), strict=True) if kept
        ]

    def to_frame(self) -> pd.DataFrame:
        numbers = {
            "score": self.scores,
            "stderr": self.stderr,
            "mean_difference": self.mean_differences,
        }
        columns = {
            name: own.cpu().numpy()
            for name, own in {**numbers, "support": self.support, "kept": self.kept}.items()
        }
        return pd.DataFrame(
            {"term": self.candidates, "order": [len(term) for term in self.candidates], **columns}
        )

    def __repr__(self) -> str:
        lines = []
        for order, kind in enumerate(("words", "pairs"), 1):
            cells = [
                (name, number(mean, signed=True), f"in {support}")
                for name, mean, support in leaders(self, order, _PRINTED_TERMS)
            ]
            lines += [
                f"Strongest {kind}, and what they add to {self.quantity}{' beyond the two alone' * (order > 1)}:",
                table(cells) or "  none",
            ]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])


def leaders(screening: CorpusScreening, order: int, most: int) -> list[tuple[str, float, str]]:
    """(name, mean difference, support in words) of the strongest kept terms of one order."""
    lines = screening.to_frame().query(f"kept and order == {order}").head(most)
    columns = (
        map(term_name, lines["term"]),
        lines["mean_difference"],
        (counted(n, "sentence") for n in lines["support"]),
    )
    return list(zip(*columns, strict=True))


class WordANOVA:
    """Scores a corpus's words and word pairs by hiding them in the shortest sentences that hold them.

    Words are compared in lower case, and a word is hidden wherever it stands in a sentence.

    Args:
        model, tokenizer, max_length: As for `explain_text`.
        min_count, word_sentences: A word must be in so many sentences, and is scored on so many.
        top_words: Pairs are sought among this many words, those of the highest frequency × score.
        min_meetings, pair_sentences: The same two counts for a pair.
        target: One class. By default the second of two, and all of more together.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        sentences: Iterable[str],
        *,
        min_count: int = 10,
        word_sentences: int = 5,
        top_words: int = 100,
        min_meetings: int = 5,
        pair_sentences: int = 3,
        target: Any = None,
        max_length: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self._counts = {
            "min_count": min_count,
            "word_sentences": word_sentences,
            "top_words": top_words,
        }
        self._counts |= {"min_meetings": min_meetings, "pair_sentences": pair_sentences}
        for name, count in self._counts.items():
            require_count(name, count, 1)
        self._options = {**self._counts, "target": target, "max_length": max_length}
        self._model, self._progress = TextModel(model, tokenizer, max_length), progress
        # Shortest first, and a sentence that is repeated is no further evidence.
        distinct = {own.text: own for own in texts_of(self._model, sentences)}.values()
        self._texts = sorted(distinct, key=lambda own: (len(own.word_of), own.text))
        self._words = [np.array(folded(own), object) for own in self._texts]
        if target is None and self._model.config.problem_type == "multi_label_classification":
            raise InputError(
                f"This model's labels are independent. Name one as `target`: {self._model.labels}."
            )
        self._scale = Scale(self._model, target, lambda: torch.empty(0))
        self._readout = Target(self._scale.outputs, self._scale.target)
        self._holders = _holders([(word,) for word in set(own)] for own in self._words)
        if not any(len(own) >= min_count for own in self._holders.values()):
            raise InputError(
                f"No word is in min_count={min_count} of the {counted(len(self._texts), 'different sentence')}. "
                "Pass more sentences, or a lower min_count."
            )
        for note in self._truncation:
            warnings.warn(note, stacklevel=2)
        self._state: Hashable = None
        self._known: dict[tuple[int, NamedTerm], list[float]] = {}
        self._screening: CorpusScreening | None = None

    def screen(self) -> CorpusScreening:
        """The result is kept until the model's weights change."""
        if (state := fingerprint(self._model.module)) != self._state:
            self._state, self._known, self._screening = state, {}, None
        if self._screening is None:
            self._screening = self._screen()
        return self._screening

    def fit(
        self,
        *,
        words: int = 500,
        pairs: int = 20,
        ridge: float = 1.0,
        held_out: Iterable[str] | None = None,
    ) -> WordSurrogate:
        """A logistic model of which words and pairs are present, fitted to the model's probabilities.

        Args:
            words, pairs: How many of each it takes: words by frequency × score, and pairs by score.
            ridge: The penalty on the squared weights, beside the summed loss. A small corpus wants less.
            held_out: The sentences that `fidelity` is measured on; by default a fifth of the corpus is set aside.
        """
        require_count("words", words, 1)
        require_count("pairs", pairs, 0)
        require_number("ridge", ridge, "(0, inf)")
        if self._scale.outputs.classes is None:
            raise InputError(
                "The surrogate is logistic, so it needs a classifier, and this model gives values."
            )
        unseen = None if held_out is None else texts_of(self._model, held_out)
        frame = self.screen().to_frame()
        singles = (
            frame.assign(weight=frame["score"] * frame["support"])
            .query("order == 1")
            .nlargest(words, "weight")
        )
        terms = [*singles["term"], *frame[frame["order"] == 2]["term"].head(pairs)]
        texts, raw = (
            self._texts,
            self._outputs([(i, ()) for i in range(len(self._texts))], "Labelling sentences"),
        )
        is_held = np.arange(len(texts)) % 5 == 4
        if unseen is not None:
            raw = torch.cat(
                [
                    raw,
                    self._scale(
                        self._model.logits([(own, np.ones(len(own.spans), bool)) for own in unseen])
                    ),
                ]
            )
            texts, is_held = texts + unseen, np.arange(len(raw)) >= len(texts)
        return WordSurrogate(self._model, self._scale.outputs, terms, texts, raw, is_held, ridge)

    @cached_property
    def _truncation(self) -> list[str]:
        cut = sum(own.unread > 0 for own in self._texts)
        note = (
            f"{cut:,} of {counted(len(self._texts), 'sentence')} had to be truncated to {self._model.limit} tokens. "
            "The words that the model did not read do not count."
        )
        return [note] * bool(cut)

    def _screen(self) -> CorpusScreening:
        counts, before = self._counts, self._model.passes
        words = {
            term: own
            for term, own in sorted(self._holders.items())
            if len(own) >= counts["min_count"]
        }
        singles = self._measured(words, counts["word_sentences"], "Scoring words")
        # Punctuation meets every word, so its pairs would cost most and say least.
        ranked = sorted(
            (t for t in words if not _PUNCTUATION.fullmatch(t[0])),
            key=lambda t: -singles[t][0] * len(words[t]),
        )
        top = {word for (word,) in ranked[: counts["top_words"]]}
        meetings = _holders(
            combinations([word for word in dict.fromkeys(sorted(own)) if word in top], 2)
            for own in self._words
        )
        pairs = {
            self._as_read(term, own): own
            for term, own in sorted(meetings.items())
            if len(own) >= counts["min_meetings"]
        }
        measured = singles | self._measured(pairs, counts["pair_sentences"], "Scoring pairs")
        terms = sorted(measured, key=lambda term: (len(term), -measured[term][0]))
        numbers = torch.tensor(
            [measured[term] for term in terms], dtype=torch.float64, device=self._model.device
        )
        note = (
            f"A word is scored on its {counts['word_sentences']} shortest sentences and a pair on its "
            f"{counts['pair_sentences']}, by having it {self._model.hiding} while the other words stay."
        )
        return CorpusScreening(
            candidates=terms,
            scores=numbers[:, 0],
            stderr=numbers[:, 1],
            mean_differences=numbers[:, 2],
            support=numbers[:, 3].long(),
            kept=numbers.new_tensor([top.issuperset(term) for term in terms], dtype=torch.bool),
            evaluations=self._model.passes - before,
            quantity=self._readout.quantity.format(
                "the class that each moves most"
                if self._readout.index is None
                else self._readout.target
            ),
            notes=(note, *self._truncation),
        )

    def _as_read(self, pair: NamedTerm, holders: list[int]) -> NamedTerm:
        """The two words in the order that most of their sentences have."""
        ahead = sum(
            (self._words[i] == pair[0]).argmax() < (self._words[i] == pair[1]).argmax()
            for i in holders
        )
        return pair if 2 * ahead >= len(holders) else pair[::-1]

    def _measured(
        self, holders: Mapping[NamedTerm, list[int]], most: int, label: str
    ) -> dict[NamedTerm, list[float]]:
        """Each term's score, its error, its mean difference and its support."""
        tests = [(i, term) for term, own in holders.items() for i in own[:most]]
        if not tests:
            return {}
        hidden = [
            part
            for size in range(len(tests[0][1]) + 1)
            for part in combinations(range(len(tests[0][1])), size)
        ]
        raw = self._outputs(
            [(i, tuple(term[j] for j in part)) for i, term in tests for part in hidden], label
        )
        columns = self._readout.columns(raw).reshape(len(tests), len(hidden), -1).cpu().numpy()
        differences = np.einsum("h,thk->tk", [(-1.0) ** len(part) for part in hidden], columns)
        differences = (
            differences if self._readout.index is None else differences[:, [self._readout.index]]
        )
        ends = np.cumsum([len(own[:most]) for own in holders.values()])
        measured = {}
        for term, own in zip(holders, np.split(differences, ends[:-1]), strict=True):
            squares, means = (own**2).sum(1), own.mean(0)
            error = squares.std(ddof=1) / len(own) ** 0.5 if len(own) > 1 else np.nan
            measured[term] = [
                squares.mean(),
                error,
                means[np.abs(means).argmax()],
                len(holders[term]),
            ]
        return measured

    def _outputs(self, variants: Sequence[tuple[int, NamedTerm]], label: str) -> Tensor:
        """`[variants, outputs]` for sentences, each with some words hidden."""
        new = sorted({own for own in variants if own not in self._known})
        with progress_bar(label, len(new), self._progress, "model calls") as bar:
            self._model.advance = bar.update
            for block in (new[start : start + _BLOCK] for start in range(0, len(new), _BLOCK)):
                logits = self._model.logits(
                    [(self._texts[i], ~np.isin(self._words[i], hidden)) for i, hidden in block]
                )
                self._known.update(zip(block, self._scale(logits).tolist(), strict=True))
        return torch.tensor(
            [self._known[own] for own in variants], dtype=torch.float64, device=self._model.device
        )


def _holders(terms_by_sentence: Iterable[Iterable[NamedTerm]]) -> dict[NamedTerm, list[int]]:
    holders = defaultdict(list)
    for sentence, terms in enumerate(terms_by_sentence):
        for term in terms:
            holders[term].append(sentence)
    return holders
