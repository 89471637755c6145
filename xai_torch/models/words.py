"""A text as its words, and the tokens that each word consists of."""

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

from xai_torch.errors import InputError

Span = tuple[int, int]
_MOST_CHARACTERS = 1_000_000
# Unicode's word boundaries, which keep "isn't", "3.5" and an emoji whole, and part Chinese characters.
_BOUNDARY = regex.compile(r"\b", regex.WORD | regex.V1)


@dataclass(frozen=True, eq=False)
class Words:
    """The words that the model reads of `text`.

    Attributes:
        spans: Where each one stands in the text.
        tokens: `[2, tokens]` their ids, special ones included, and their segment numbers.
        word_of: `[tokens]` each token's word; -1 for special tokens and white space.
        unread: How many words were cut off, wholly or in part.
    """

    text: str
    spans: list[Span]
    tokens: NDArray[np.int64]
    word_of: NDArray[np.int64]
    unread: int

    @property
    def spellings(self) -> list[str]:
        return [" ".join(self.text[start:stop].split()) for start, stop in self.spans]

    @property
    def names(self) -> list[str]:
        """A repeated word is numbered, as in `the (2)`."""
        counts, seen, names = Counter(self.spellings), Counter[str](), []
        for word in self.spellings:
            seen[word] += 1
            names.append(f"{word} ({seen[word]})" if counts[word] > 1 else word)
        return names

    def variant(self, present: NDArray[np.bool_], mask_token: int | None) -> NDArray[np.int64]:
        """`tokens` with every piece of each absent word masked, or without a `mask_token` deleted."""
        kept = np.append(present, True)[self.word_of]
        if mask_token is None:
            return self.tokens[:, kept]
        return np.stack([np.where(kept, self.tokens[0], mask_token), self.tokens[1]])


def words_of(text: Any, tokenizer: Any, limit: int | None) -> Words:
    """The text is tokenised and cut to `limit` tokens exactly as the tokenizer itself would do it."""
    if not isinstance(text, str):
        raise InputError(
            f"A sentence is one string, not {f'{text!r}' if np.isscalar(text) else type(text).__name__}."
        )
    if len(text) > _MOST_CHARACTERS:
        raise InputError(
            f"The text has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}."
        )
    if broken := regex.search(r"\p{Cs}", text):
        raise InputError(
            f"The text has half a character at place {broken.start()}. Was it decoded rightly?"
        )
    segments = _segments(text)
    offsets = _offsets(text, segments, tokenizer)
    encoded = tokenizer(
        text, truncation=limit is not None, max_length=limit, return_special_tokens_mask=True
    )
    is_content = np.array(encoded["special_tokens_mask"], np.int64) == 0
    spans, word_of = _grouped(segments, offsets)
    cut = len(offsets) - int(is_content.sum())
    read, lost = (
        (word_of[cut:], word_of[:cut])
        if tokenizer.truncation_side == "left"
        else np.split(word_of, [len(offsets) - cut])
    )
    kept = np.unique(read[read >= 0])
    owners = np.full(len(is_content), -1)
    owners[is_content] = np.where(read >= 0, np.searchsorted(kept, read), -1)
    tokens = np.array(
        [encoded["input_ids"], encoded.get("token_type_ids", [0] * len(owners))], np.int64
    )
    return Words(
        text, [spans[word] for word in kept], tokens, owners, len(np.unique(lost[lost >= 0]))
    )


def _segments(text: str) -> list[Span]:
    """Words and punctuation. A run of one sign, such as `...`, is one segment."""
    ends = sorted({0, len(text), *(found.start() for found in _BOUNDARY.finditer(text))})
    ends = [
        end
        for end in ends
        if not (0 < end < len(text) and text[end - 1] == text[end] and not text[end].isalnum())
    ]
    return [(start, stop) for start, stop in pairwise(ends) if not text[start:stop].isspace()]


def _offsets(text: str, segments: list[Span], tokenizer: Any) -> list[Span]:
    """The characters behind each token of the uncut text."""
    plain = {"add_special_tokens": False, "verbose": False}
    if tokenizer.is_fast:
        return list(tokenizer(text, return_offsets_mapping=True, **plain)["offset_mapping"])
    # A tokenizer written in Python gives no offsets, but the text up to a word's end begins with the same tokens.
    ids, offsets, start = tokenizer(text, **plain)["input_ids"], list[Span](), None
    for first, stop in segments:
        start = first if start is None else start
        if (head := tokenizer(text[:stop], **plain)["input_ids"]) == ids[: len(head)]:
            spaces = tokenizer(text[:start], **plain)["input_ids"]
            offsets += (
                [(start, start)] * (len(spaces) - len(offsets)) * (spaces == ids[: len(spaces)])
            )
            offsets, start = offsets + [(start, stop)] * (len(head) - len(offsets)), None
    return offsets + [(len(text) if start is None else start, len(text))] * (
        len(ids) - len(offsets)
    )


def _grouped(segments: list[Span], offsets: list[Span]) -> tuple[list[Span], NDArray[np.int64]]:
    """The words, and each token's word. Segments that share a token are one word."""
    starts, stops = [start for start, _ in segments], [stop for _, stop in segments]
    spans, word_of = list[Span](), []
    for start, stop in offsets:
        first, last = bisect_right(stops, start), bisect_left(starts, stop) - 1
        if start == stop or last < first:
            word_of.append(-1)
            continue
        begin = spans.pop()[0] if spans and starts[first] < spans[-1][1] else starts[first]
        spans.append((begin, stops[last]))
        word_of.append(len(spans) - 1)
    return spans, np.array(word_of, np.int64)
