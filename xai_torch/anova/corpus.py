"""`WordANOVA`: the words and word pairs that a text classifier uses across a corpus."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, compress
from typing import Any

import numpy as np
import pandas as pd
import regex
import torch
from numpy.typing import NDArray
from torch import Tensor

from xai_torch.anova.ranking import Flags, Floats, Integers, Ranking
from xai_torch.anova.scores import MaskedOutputs
from xai_torch.anova.screening import terms_frame
from xai_torch.anova.word_surrogate import WordSurrogate
from xai_torch.core.explainer import Explainer
from xai_torch.core.game import Game
from xai_torch.data.features import Feature
from xai_torch.data.terms import NamedTerm
from xai_torch.devices import to_device
from xai_torch.distributions.draws import stream
from xai_torch.errors import InputError, require_count, require_number
from xai_torch.models.box import BlackBox
from xai_torch.models.targets import Target
from xai_torch.models.text import TextCore, TextModel, Variant, Words
from xai_torch.wording import counted, number, table, term_name

_PRINTED_TERMS = 10
_PUNCTUATION = regex.compile(r"\p{P}+")
_NO_WORD = -1
_ORDER_NOTE = (
    "These are means with their sign. The order is that of the mean squares, the `score` of "
    "`to_frame()`, so a term whose effect varies can stand above one with a larger mean."
)


@dataclass(frozen=True, eq=False, repr=False)
class CorpusScreening:
    """The words that were scored, then the pairs, each strongest first.

    Attributes:
        scores: `[candidates]` the mean squared difference that hiding a word makes, or a pair
            beyond its two words.
        stderr: `[candidates]` of `scores`, against all the corpus's sentences that hold the term.
        mean_differences: `[candidates]` the same differences with their sign, toward `quantity`.
        support: `[candidates]` the sentences of the corpus that hold the term.
        sentences: `[candidates]` how many of those it was scored on.
        settled: Whether the order of the leading words, and of the leading pairs, is beyond doubt.
        kept: `[candidates]` the words that pairs were sought among, and those pairs.
        evaluations: Texts sent to the model.
    """

    candidates: list[NamedTerm]
    scores: Tensor
    stderr: Tensor
    mean_differences: Tensor
    support: Tensor
    sentences: Tensor
    settled: bool
    kept: Tensor
    evaluations: int
    quantity: str
    notes: tuple[str, ...]

    @property
    def terms(self) -> list[NamedTerm]:
        """The candidates that were kept."""
        return list(compress(self.candidates, self.kept.tolist()))

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the candidates.

        Returns:
            The columns `term`, `order`, `score`, `stderr`, `mean_difference`, `support`,
            `sentences` and `kept`.
        """
        return terms_frame(
            self.candidates,
            score=self.scores,
            stderr=self.stderr,
            mean_difference=self.mean_differences,
            support=self.support,
            sentences=self.sentences,
            kept=self.kept,
        )

    def __repr__(self) -> str:
        headings = [
            f"Strongest words, and what they add to {self.quantity}:",
            f"Strongest pairs, and what they add to {self.quantity} beyond the two alone:",
        ]
        lines = []
        for order, heading in enumerate(headings, 1):
            cells = [
                (name, number(mean, signed=True), f"in {counted(support, 'sentence')}")
                for name, mean, support in leaders(self, order, _PRINTED_TERMS)
            ]
            lines += [heading, table(cells) or "  none"]
        notes = [_ORDER_NOTE, *self.notes]
        return "\n".join([*lines, *(f"Note: {note}" for note in notes)])


def leaders(screening: CorpusScreening, order: int, most: int) -> list[tuple[str, float, int]]:
    """(name, mean difference, support) of the strongest kept terms of one order."""
    lines = screening.to_frame().query(f"kept and order == {order}").head(most)
    names = map(term_name, lines["term"])
    return list(zip(names, lines["mean_difference"], lines["support"], strict=True))


class _CorpusCore(TextCore):
    """A row is a sentence's number, and those of two words that are hidden in it."""

    # Enough for large batches of one length, and few enough to keep the progress bar moving.
    batch_size = 2048

    def __init__(self, model: TextModel, texts: Sequence[Words]) -> None:
        super().__init__(model)
        self._texts = texts
        self.numbers: dict[str, int] = {}
        self._words = [
            np.array([self.numbers.setdefault(word, len(self.numbers)) for word in text.folded])
            for text in texts
        ]

    @property
    def live_model(self) -> Any:
        return self.model.module

    def keys(self, rows: NDArray[np.float64]) -> NDArray[Any]:
        return np.column_stack([rows[:, 0], np.sort(rows[:, 1:], 1)])

    def variant(self, row: NDArray[np.float64]) -> Variant:
        words = self._words[int(row[0])]
        return self._texts[int(row[0])], (words != row[1]) & (words != row[2])


class WordANOVA(Explainer):
    """Score a corpus's words and word pairs by hiding them in its sentences.

    This is Meta-ANOVA for text (Choi et al., arXiv 2408.00973). Words are compared in lower case,
    and a word is hidden wherever it stands in a sentence. Each term is scored on its shortest
    sentences, and the leading ones on more, until their order is settled.

    Args:
        model, tokenizer, max_length: As for `explain_text`.
        sentences: The corpus, as a list or a column of strings.
        min_count, word_sentences: A word must be in so many sentences, and starts with so many.
        top_words: Pairs are sought among this many words, those of the highest frequency × score.
        min_meetings, pair_sentences: The same two counts for a pair.
        leaders: How many of the strongest words, and of the strongest pairs, are put in order.
        budget: The most model calls that are spent on that. With 0, only the shortest sentences
            count.
        random_state: The seed by which further sentences are drawn.
        target: One class. By default the second of two, and all of more together.
        progress: Whether to show a progress bar; by default in a terminal or a notebook.

    Example:
        >>> reviews = ["not bad", "a bad film", "not a film", "the film is not bad"]
        >>> anova = xt.WordANOVA(classifier, tokenizer, reviews, min_count=2, min_meetings=2)
        >>> anova.screen().to_frame().query("order == 2")["term"].iloc[0]
        ('not', 'bad')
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
        leaders: int = 10,
        budget: int = 20_000,
        random_state: int = 0,
        target: Any = None,
        max_length: int | None = None,
        progress: bool | None = None,
    ) -> None:
        require_count("min_count", min_count, 1)
        require_count("word_sentences", word_sentences, 1)
        require_count("top_words", top_words, 1)
        require_count("min_meetings", min_meetings, 1)
        require_count("pair_sentences", pair_sentences, 1)
        require_count("leaders", leaders, 1)
        require_count("budget", budget, 0)
        require_count("random_state", random_state, 0)
        self._model = TextModel(model, tokenizer, max_length)
        # Shortest first, and a sentence that is repeated is no further evidence.
        distinct = {words.text: words for words in self._model.corpus(sentences)}
        self._texts = sorted(distinct.values(), key=lambda words: (len(words.word_of), words.text))
        if target is None and self._model.outputs.is_multilabel:
            raise InputError(
                f"This model's labels are independent. Name one as `target`: {self._model.labels}."
            )
        self._core = _CorpusCore(self._model, self._texts)
        game = self._game_of(self._core, self._model.target(target))
        super().__init__(game, {}, self._whole(1))
        holders = _holders(combinations(set(words.folded), 1) for words in self._texts)
        self._frequent = _at_least(min_count, holders)
        if not self._frequent:
            raise InputError(
                f"No word is in min_count={min_count} of the "
                f"{counted(len(self._texts), 'different sentence')}. Pass more sentences, or a "
                "lower min_count."
            )
        for note in self._truncation_notes():
            warnings.warn(note, stacklevel=3)

    def screen(self) -> CorpusScreening:
        """Score the frequent words, and then the pairs of the strongest.

        Returns:
            A `CorpusScreening`, which is kept until the model changes.
        """
        return self._screening

    def fit(
        self,
        *,
        words: int = 500,
        pairs: int = 20,
        ridge: float = 1.0,
        held_out: Iterable[str] | None = None,
    ) -> WordSurrogate:
        """Fit a logistic model of which words and pairs are present to the model's probabilities.

        Args:
            words, pairs: How many of each it takes: words by frequency × score, and pairs by score.
            ridge: The penalty on the squared weights, beside the summed loss. A small corpus wants
                less.
            held_out: The sentences that `fidelity` is measured on; by default a fifth of the corpus
                is set aside.

        Returns:
            A `WordSurrogate`.
        """
        require_count("words", words, 1)
        require_count("pairs", pairs, 0)
        require_number("ridge", ridge, "(0, inf)")
        if self._box.classes is None:
            raise InputError(
                "The surrogate is logistic, so it needs a classifier, and this model gives values."
            )
        unseen = [] if held_out is None else self._model.corpus(held_out)
        frame = self.screen().to_frame()
        frame["weight"] = frame["score"] * frame["support"]
        terms = [
            *frame.query("order == 1").nlargest(words, "weight")["term"],
            *frame.query("order == 2").head(pairs)["term"],
        ]
        with self._game.job("Labelling sentences", self._progress, len(self._texts)) as game:
            raw = game.evaluate(self._whole(len(self._texts)))
        is_held = np.arange(len(raw)) % 5 == 4
        if held_out is not None:
            game = self._game_of(_CorpusCore(self._model, unseen), game.target)
            raw = torch.cat([raw, game.evaluate(self._whole(len(unseen)))])
            is_held = np.arange(len(raw)) >= len(self._texts)
        texts = self._texts + unseen
        return WordSurrogate(self._model, self._box.outputs, terms, texts, raw, is_held, ridge)

    def _rebuilt(self, box: BlackBox, **changes: Any) -> "WordANOVA":
        model, sentences = self._model, [words.text for words in self._texts]
        options = self._options | changes
        return WordANOVA(
            model.module, model.tokenizer, sentences, **options, progress=self._progress
        )

    def _game_of(self, core: _CorpusCore, target: Target) -> Game:
        features = [Feature("sentence"), Feature("first word"), Feature("second word")]
        return Game(core.box(features, np.int64, target.outputs), target=target)

    def _whole(self, count: int) -> Tensor:
        """The rows of the first sentences, with no word hidden."""
        rows = np.full((count, 3), float(_NO_WORD))
        rows[:, 0] = np.arange(count)
        return torch.from_numpy(rows).to(self._model.device)

    def _truncation_notes(self) -> list[str]:
        cut = sum(words.unread > 0 for words in self._texts)
        if not cut:
            return []
        return [
            f"{cut:,} of {counted(len(self._texts), 'sentence')} had to be truncated to "
            f"{self._model.limit} tokens. The words that the model did not read do not count."
        ]

    @cached_property
    def _screening(self) -> CorpusScreening:
        options, words, before = self._options, self._frequent, self._model.passes
        rankings = [self._ranking(words, options["word_sentences"], "Scoring words")]
        weights = dict(zip(words, rankings[0].scores * rankings[0].support, strict=True))
        # Punctuation meets every word, so its pairs would cost most and say least.
        ranked = [term for term in words if not _PUNCTUATION.fullmatch(term[0])]
        ranked.sort(key=lambda term: -weights[term])
        top = {word for (word,) in ranked[: options["top_words"]]}
        meetings = _holders(combinations(sorted(top & {*text.folded}), 2) for text in self._texts)
        pairs = {
            self._as_read(pair, holders): holders
            for pair, holders in _at_least(options["min_meetings"], meetings).items()
        }
        if pairs:
            rankings.append(self._ranking(pairs, options["pair_sentences"], "Scoring pairs"))
        terms = [*words, *pairs]
        kept = np.array([top.issuperset(term) for term in terms])
        doubts = self._settle(rankings, kept[: len(words)])
        scores = np.concatenate([ranking.scores for ranking in rankings])
        order = np.lexsort((-scores, np.array([len(term) for term in terms])))

        def column(parts: Iterable[NDArray[Any]]) -> Tensor:
            return torch.from_numpy(np.concatenate(list(parts))[order]).to(self._possible.device)

        target = self._game.target
        label = "the class that each moves most" if target.index is None else target.target
        return CorpusScreening(
            candidates=[terms[i] for i in order],
            scores=column([scores]),
            stderr=column(ranking.stderr for ranking in rankings),
            mean_differences=column(ranking.mean_differences for ranking in rankings),
            support=column(ranking.support for ranking in rankings),
            sentences=column(ranking.used for ranking in rankings),
            settled=not doubts,
            kept=column([kept]),
            evaluations=self._model.passes - before,
            quantity=target.quantity.format(label),
            notes=(self._method_note(), *doubts, *self._truncation_notes()),
        )

    def _settle(self, rankings: list[Ranking], is_kept_word: Flags) -> list[str]:
        """Spend the budget on the leading terms. Returns a note for each order left in doubt."""
        count, calls = self._options["leaders"], self._options["budget"]
        doubts = []
        for order, ranking in enumerate(rankings, 1):
            # The table is led by the strongest of all words, and the printed list by kept ones.
            groups = [np.ones(len(ranking.used), bool)]
            if order == 1:
                groups.append(is_kept_word)
            # A sentence takes up to 2**order calls. The words leave at least half to the pairs.
            tests = calls // (len(rankings) - order + 1) // 2**order
            calls -= (tests - ranking.settle(count, groups, tests)) * 2**order
            places = ranking.settled_places(count, groups)
            if places < count:
                kind = "word" if order == 1 else "pair"
                doubts.append(
                    f"The order of the leading {kind}s is not settled from place {places + 1} on, "
                    f"as budget={self._options['budget']} ran out. Raise it, or compare their "
                    "scores by `stderr`."
                )
        return doubts

    def _method_note(self) -> str:
        options = self._options
        first = (
            f"A word is scored on its {options['word_sentences']} shortest sentences and a pair on "
            f"its {options['pair_sentences']}, by having it {self._model.hiding} while the other "
            "words stay."
        )
        if not options["budget"]:
            return f"{first} Errors do not cover how longer sentences differ from those."
        return (
            f"{first} Those that contend for the first {options['leaders']} places are scored on "
            "more. Errors are against this corpus: a term that was scored on all its sentences "
            "has none, however few they are."
        )

    def _as_read(self, pair: NamedTerm, holders: list[int]) -> NamedTerm:
        """The two words in the order that most of their sentences have."""
        sentences = (self._texts[i].folded for i in holders)
        ahead = sum(words.index(pair[0]) < words.index(pair[1]) for words in sentences)
        return pair if 2 * ahead >= len(holders) else pair[::-1]

    def _ranking(self, holders: Mapping[NamedTerm, list[int]], first: int, label: str) -> Ranking:
        """Terms of one order, each scored on its `first` sentences."""
        words = np.array([[self._core.numbers[word] for word in term] for term in holders])

        def measure(terms: Integers, sentences: Integers) -> Floats:
            tests = np.column_stack([sentences, words[terms]]).astype(np.float64)
            return self._differences(tests, label).cpu().numpy()

        # All terms draw sentences in one order, so they share the calls that they have in common.
        lots = stream(self._options["random_state"], "sentences").random(len(self._texts))
        return Ranking(list(holders.values()), first, lots, measure)

    def _differences(self, tests: NDArray[np.float64], label: str) -> Tensor:
        """`[tests, outputs]` mixed differences, from the numbers of a sentence and of its words."""
        # In this order, sentences of one length reach the model together.
        order = to_device(tests[:, 0].argsort(kind="stable"), self._possible)
        hidden = self._whole(len(tests))
        hidden[:, : tests.shape[1]] = to_device(tests, hidden)
        hidden = hidden[order]
        whole = self._whole(len(self._texts))[hidden[:, 0].long()]
        words = tuple(range(1, tests.shape[1]))
        with self._game.job(label, self._progress, len(tests) << len(words)) as game:
            return MaskedOutputs(game, hidden, whole).differences([words])[0, order.argsort()]


def _holders(terms_by_sentence: Iterable[Iterable[NamedTerm]]) -> dict[NamedTerm, list[int]]:
    """The numbers of the sentences that hold each term."""
    holders = defaultdict(list)
    for sentence, terms in enumerate(terms_by_sentence):
        for term in terms:
            holders[term].append(sentence)
    return holders


def _at_least(count: int, holders: Mapping[NamedTerm, list[int]]) -> dict[NamedTerm, list[int]]:
    return {term: holders[term] for term in sorted(holders) if len(holders[term]) >= count}
