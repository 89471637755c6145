"""A text as its words or sentences, and the tokens that belong to each."""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

from xai_torch.errors import InputError

Span = tuple[int, int]
UNITS = ("word", "sentence")
_MOST_CHARACTERS = 1_000_000
# Unicode's word boundaries keep "isn't", "3.5" and an emoji whole, and part Chinese characters.
_BOUNDARY = regex.compile(r"\b", regex.WORD | regex.V1)
# Unicode's own rule for sentences needs a capital after a full stop, and many corpora have none.
_SENTENCE_END = regex.compile(
    r"""
    (?: (?<! \b(?: \p{Lu} | \p{L}\.\p{L} | (?i:mrs?|ms|dr|prof|st|jr|sr|vs|fig|approx) )
           | (?:^|\n)[ ]*\d{1,2} ) \.
      | [!?…] ) ["'\p{Pe}\p{Pf}]* (?=\s)
    | [\p{Sentence_Terminal}--\p{ASCII}]+ [\p{Pe}\p{Pf}]*
    | \n
    """,
    regex.VERBOSE | regex.V1,
)


@dataclass(frozen=True, eq=False)
class Words:
    """The words or sentences that the model reads of `text`.

    Attributes:
        spans: Where each one stands in the text.
        tokens: `[2, tokens]` their ids, special ones included, and their segment numbers.
        word_of: `[tokens]` each token's word; -1 for special tokens and white space.
        unread: How many words were cut off, wholly or in part.
        cut: The stretches of the text that were cut off wholly.
        pair_start: Where the second text of a pair starts. A line break stands before it.
    """

    text: str
    spans: list[Span]
    tokens: NDArray[np.int64]
    word_of: NDArray[np.int64]
    unread: int
    cut: tuple[Span, ...] = ()
    unit: str = "word"
    pair_start: int | None = None

    @property
    def spellings(self) -> list[str]:
        return [" ".join(self.text[start:stop].split()) for start, stop in self.spans]

    @cached_property
    def folded(self) -> list[str]:
        """As a corpus compares them."""
        return [word.lower() for word in self.spellings]

    @property
    def names(self) -> list[str]:
        """A repeated word is numbered, as in `the (2)`."""
        counts, seen = Counter(self.spellings), Counter[str]()
        names = []
        for word in self.spellings:
            seen[word] += 1
            names.append(f"{word} ({seen[word]})" if counts[word] > 1 else word)
        return names

    def variant(self, present: NDArray[np.bool_], mask_token: int | None) -> NDArray[np.int64]:
        """`tokens` with all pieces of each absent word masked, or deleted without a mask token."""
        kept = np.append(present, True)[self.word_of]
        if mask_token is None:
            return self.tokens[:, kept]
        return np.stack([np.where(kept, self.tokens[0], mask_token), self.tokens[1]])

    def text_of(self, present: NDArray[np.bool_]) -> str:
        """The text with each absent word deleted. Words that were apart stay apart."""
        if present.all():
            return self.text
        pieces, last = [], -1
        for word in np.flatnonzero(present).tolist():
            start, stop = self.spans[word]
            if last >= 0:
                gap = self.text[self.spans[word - 1][1] : start]
                pieces.append(gap if last == word - 1 else gap or " ")
            pieces.append(self.text[start:stop])
            last = word
        return "".join(pieces)


Variant = tuple[Words, NDArray[np.bool_]]
"""A text, and which of its words are present."""


def words_of(
    text: Any, tokenizer: Any, limit: int | None, unit: str = "word", pair: Any = None
) -> Words:
    """The text, or the pair, is tokenised and cut to `limit` tokens as the tokenizer does it."""
    texts = [text] if pair is None else [text, pair]
    for one in texts:
        require_text(one)
    return _words([(one, _segments(one, unit)) for one in texts], tokenizer, limit, unit)


def plain_words(text: Any, unit: str) -> Words:
    """For a model that takes the text as a string. Each word counts as one token."""
    require_text(text)
    spans = _segments(text, unit)
    numbers = np.arange(len(spans))
    return Words(text, spans, np.stack([numbers, 0 * numbers]), numbers, 0, unit=unit)


def prompt_words(
    text: str, regions: list[Span] | None, tokenizer: Any, limit: int | None, unit: str
) -> Words:
    """The players of a prompt. Special tokens that it spells are none, and so always stay.

    Args:
        regions: The messages, if a chat template wrote the text. The rest of it stays too.
    """
    added = getattr(tokenizer, "added_tokens_decoder", {}).values()
    special = {*tokenizer.all_special_tokens, *(one.content for one in added if one.special)}
    ends = [0]
    if special:
        for found in regex.finditer(r"\L<special>", text, special=special):
            ends += found.span()
    ends.append(len(text))
    segments = []
    for first, last in [(0, len(text))] if regions is None else regions:
        for start, stop in zip(ends[::2], ends[1::2], strict=True):
            start, stop = max(start, first), min(stop, last)
            segments += [(start + a, start + b) for a, b in _segments(text[start:stop], unit)]
    # A template writes the start token itself, and a second one would derail the model.
    has_start = regions is not None or text.startswith(tokenizer.bos_token or ())
    return _words(
        [(text, segments)], tokenizer, limit, unit, adds_special=not has_start, owns_spaces=True
    )


def require_text(text: Any, name: str = "A sentence") -> None:
    if not isinstance(text, str):
        found = repr(text) if np.isscalar(text) else type(text).__name__
        raise InputError(f"{name} is one string, not {found}.")
    if len(text) > _MOST_CHARACTERS:
        raise InputError(
            f"The text has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}."
        )
    if broken := regex.search(r"\p{Cs}", text):
        raise InputError(
            f"The text has half a character at place {broken.start()}. Was it decoded rightly?"
        )


def _words(
    parts: list[tuple[str, list[Span]]],
    tokenizer: Any,
    limit: int | None,
    unit: str,
    adds_special: bool = True,
    owns_spaces: bool = False,
) -> Words:
    """Tokenise the texts together, and find each token's segment.

    Args:
        parts: One or two texts, each with its segments.
        owns_spaces: Whether a token of spaces goes with the word after it.
    """
    texts = [text for text, _ in parts]
    encoded = tokenizer(
        *texts,
        truncation=limit is not None,
        max_length=limit,
        add_special_tokens=adds_special,
        return_special_tokens_mask=True,
        verbose=False,
    )
    is_content = np.array(encoded["special_tokens_mask"], np.int64) == 0
    offsets = [_offsets(text, tokenizer) for text in texts]
    counts = _tokens_read(tokenizer, encoded, list(map(len, offsets)), int(is_content.sum()))
    spans: list[Span] = []
    cut: list[Span] = []
    content, unread, shift = [], 0, 0
    for (text, segments), places, count in zip(parts, offsets, counts, strict=True):
        found, word_of = _grouped(segments, places)
        found = [(shift + start, shift + stop) for start, stop in found]
        if owns_spaces:
            is_space = np.array([not text[start:stop].strip(" ") for start, stop in places], bool)
            word_of = np.where(is_space & (word_of < 0), np.append(word_of[1:], -1), word_of)
        if tokenizer.truncation_side == "left":
            lost, read = np.split(word_of, [len(places) - count])
        else:
            read, lost = np.split(word_of, [count])
        kept, lost = np.unique(read[read >= 0]), np.unique(lost[lost >= 0])
        content.append(np.where(read >= 0, len(spans) + np.searchsorted(kept, read), -1))
        spans += [found[word] for word in kept]
        unread += len(lost)
        gone = np.setdiff1d(lost, kept)
        if len(gone):
            cut.append((found[gone[0]][0], found[gone[-1]][1]))
        shift += len(text) + 1
    owners = np.full(len(is_content), -1)
    owners[is_content] = np.concatenate(content)
    token_types = encoded.get("token_type_ids", [0] * len(owners))
    tokens = np.array([encoded["input_ids"], token_types], np.int64)
    pair_start = len(texts[0]) + 1 if len(texts) > 1 else None
    return Words("\n".join(texts), spans, tokens, owners, unread, tuple(cut), unit, pair_start)


def _tokens_read(tokenizer: Any, encoded: Any, lengths: list[int], total: int) -> list[int]:
    """How many of the `total` tokens that were left after cutting are from each text."""
    if len(lengths) == 1:
        return [total]
    if tokenizer.is_fast:
        first = encoded.sequence_ids().count(0)
    else:
        stand_ins = [[0] * length for length in lengths]
        excess = sum(lengths) - total
        first = len(tokenizer.truncate_sequences(*stand_ins, num_tokens_to_remove=excess)[0])
    return [first, total - first]


def _segments(text: str, unit: str) -> list[Span]:
    return _word_spans(text) if unit == "word" else _sentence_spans(text)


def _sentence_spans(text: str) -> list[Span]:
    """Without the white space around them."""
    ends = [0, *(found.end() for found in _SENTENCE_END.finditer(text)), len(text)]
    spans = []
    for start, stop in pairwise(ends):
        sentence = text[start:stop]
        if sentence.strip():
            spans.append((stop - len(sentence.lstrip()), start + len(sentence.rstrip())))
    return spans


def _word_spans(text: str) -> list[Span]:
    """Words and punctuation. A run of one sign, such as `...`, is one segment."""

    def is_in_run(end: int) -> bool:
        return 0 < end < len(text) and text[end - 1] == text[end] and not text[end].isalnum()

    boundaries = {0, len(text), *(found.start() for found in _BOUNDARY.finditer(text))}
    ends = [end for end in sorted(boundaries) if not is_in_run(end)]
    return [(start, stop) for start, stop in pairwise(ends) if not text[start:stop].isspace()]


def _offsets(text: str, tokenizer: Any) -> list[Span]:
    """The characters behind each token of the uncut text."""
    plain = {"add_special_tokens": False, "verbose": False}
    if tokenizer.is_fast:
        return list(tokenizer(text, return_offsets_mapping=True, **plain)["offset_mapping"])
    # A tokenizer in Python gives no offsets, but the text up to a word's end has the same tokens.
    ids = tokenizer(text, **plain)["input_ids"]
    offsets: list[Span] = []
    start = None
    for first, stop in _word_spans(text):
        start = first if start is None else start
        head = tokenizer(text[:stop], **plain)["input_ids"]
        if head == ids[: len(head)]:
            before = tokenizer(text[:start], **plain)["input_ids"]
            if before == ids[: len(before)]:
                offsets += [(start, start)] * (len(before) - len(offsets))
            offsets += [(start, stop)] * (len(head) - len(offsets))
            start = None
    rest = (len(text) if start is None else start, len(text))
    return offsets + [rest] * (len(ids) - len(offsets))


def _grouped(segments: list[Span], offsets: list[Span]) -> tuple[list[Span], NDArray[np.int64]]:
    """The words, and each token's word. Segments that share a token are one word."""
    starts, stops = [start for start, _ in segments], [stop for _, stop in segments]
    spans: list[Span] = []
    word_of = []
    for start, stop in offsets:
        first, last = bisect_right(stops, start), bisect_left(starts, stop) - 1
        if start == stop or last < first:
            word_of.append(-1)
            continue
        begin = spans.pop()[0] if spans and starts[first] < spans[-1][1] else starts[first]
        spans.append((begin, stops[last]))
        word_of.append(len(spans) - 1)
    return spans, np.array(word_of, np.int64)
