"""A text as its words, and a Hugging Face classifier as a function of which are present."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
import pandas as pd
import regex
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor, nn

from xai_torch.blocks import Batcher
from xai_torch.data.features import Feature, Word
from xai_torch.data.frames import FrameLayout
from xai_torch.data.layouts import float64_device
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, ModelError, require_count
from xai_torch.models.box import BlackBox, Core
from xai_torch.models.callables import eval_mode, undistributed
from xai_torch.models.outputs import Outputs, class_array
from xai_torch.models.targets import Target
from xai_torch.models.watch import state_of

Span = tuple[int, int]
_MOST_CHARACTERS = 1_000_000
# Unicode's word boundaries keep "isn't", "3.5" and an emoji whole, and part Chinese characters.
_BOUNDARY = regex.compile(r"\b", regex.WORD | regex.V1)
_CPU_TOKENS, _GPU_TOKENS = 2**11, 2**15
# A tokenizer that knows no limit states a huge one.
_NO_LIMIT = 10**6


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


Variant = tuple[Words, NDArray[np.bool_]]
"""A text, and which of its words are present."""


class TextModel:
    """A sequence classifier with its tokenizer.

    Attributes:
        outputs: What `raw` gives: the log-odds of the second of two classes, the centred logits of
            more, or else the model's logits as they are.
        limit: The most tokens that it reads.
        passes: The variants that were run. `advance` is told of each batch of them.
    """

    def __init__(self, model: Any, tokenizer: Any, max_length: int | None) -> None:
        self.module, self.tokenizer = undistributed(model), tokenizer
        if not (isinstance(self.module, nn.Module) and hasattr(self.module, "config")):
            raise InputError(
                "The model must be a Hugging Face sequence classifier, not a "
                f"{type(model).__name__}. Of a pipeline, pass its `.model` and `.tokenizer`."
            )
        if not hasattr(tokenizer, "model_max_length"):
            raise InputError(
                f"The tokenizer must be one from Hugging Face, not a {type(tokenizer).__name__}."
            )
        self.name = type(self.module).__name__
        self.config = cast(Any, self.module).config
        self.labels = [str(self.config.id2label[i]) for i in range(self.config.num_labels)]
        self.outputs = _outputs_of(self.config.problem_type, self.labels)
        self.limit = self._longest_input()
        if max_length is not None:
            least = tokenizer.num_special_tokens_to_add() + 1
            require_count("max_length", max_length, least, self.limit)
            self.limit = max_length
        self.epsilon = torch.finfo(torch.float32).eps
        self.passes = 0
        self.advance: Callable[[int], Any] | None = None

    @property
    def device(self) -> torch.device:
        return float64_device(self._home)

    @property
    def hiding(self) -> str:
        """What happens to an absent word."""
        return "deleted" if self.tokenizer.mask_token_id is None else "masked"

    def words(self, text: Any) -> Words:
        return words_of(text, self.tokenizer, self.limit)

    def corpus(self, sentences: Iterable[str]) -> list[Words]:
        is_other = isinstance(sentences, str | bytes | pd.DataFrame | dict)
        if is_other or not isinstance(sentences, Iterable):
            raise InputError(
                "Pass the sentences as a list or a column of strings, not as a "
                f"{type(sentences).__name__}."
            )
        texts = []
        for row, sentence in enumerate(sentences):
            try:
                texts.append(self.words(sentence))
            except InputError as error:
                raise InputError(f"Sentence {row}: {error}") from error
        return texts

    def target(self, label: Any) -> Target:
        """One label of a multi-label model becomes a model of two classes."""
        if self.outputs.is_multilabel:
            return Target(self.outputs.of_label(label))
        return Target(self.outputs, label)

    def raw(self, logits: Tensor) -> Tensor:
        """`[..., outputs.width]`."""
        if self.outputs.kind != "logit":
            return logits
        return logits.diff() if self.outputs.width == 1 else logits - logits.mean(-1, keepdim=True)

    def logits(self, variants: Sequence[Variant]) -> Tensor:
        """`[variants, labels]`. Equal lengths go together, so that nothing is padded."""
        mask_token, end = self.tokenizer.mask_token_id, self.tokenizer.eos_token_id
        by_length = defaultdict[tuple[int, int], dict[int, NDArray[np.int64]]](dict)
        for number, (words, present) in enumerate(variants):
            tokens = words.variant(present, mask_token)
            tokens = tokens if tokens.size else self._empty_text()
            # BART and T5 refuse a batch whose texts differ in their number of end tokens.
            by_length[tokens.shape[1], int(np.count_nonzero(tokens[0] == end))][number] = tokens
        shape = len(variants), len(self.labels)
        logits = torch.zeros(shape, dtype=torch.float64, device=self.device)
        batcher = Batcher(self._tokens_a_call())
        for (length, _), alike in by_length.items():
            work = partial(self._counted_call, list(alike.values()))
            logits[list(alike)] = batcher.run(work, len(alike), length)
        is_finite = logits.isfinite().all(1)
        if not is_finite.all():
            text = variants[int((~is_finite).nonzero()[0])][0].text
            raise ModelError(f"The model gave no finite logits for a variant of {text[:80]!r}.")
        return logits

    @torch.no_grad()
    def plain_logits(self, text: str) -> Tensor:
        """`[1, labels]` as a user would get them."""
        encoded = self.tokenizer([text], truncation=self.limit is not None, max_length=self.limit)
        ids = encoded["input_ids"]
        return self._call(np.stack([ids, encoded.get("token_type_ids", np.zeros_like(ids))], 1))

    @property
    def _home(self) -> torch.device:
        return next(state_of(self.module)).device

    def _tokens_a_call(self) -> int:
        # Without a padding token, a decoder's classifier refuses a batch.
        if getattr(self.config.get_text_config(), "pad_token_id", None) is None:
            return 1
        return _CPU_TOKENS if self._home.type == "cpu" else _GPU_TOKENS

    def _counted_call(self, texts: list[NDArray[np.int64]], start: int, stop: int) -> Tensor:
        logits = self._call(np.stack(texts[start:stop]))
        self.passes += stop - start
        if self.advance is not None:
            self.advance(stop - start)
        return logits

    def _call(self, tokens: NDArray[np.int64]) -> Tensor:
        ids, segments = torch.from_numpy(tokens).to(self._home).transpose(0, 1).contiguous()
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if tokens[:, 1].any():
            inputs["token_type_ids"] = segments
        try:
            with eval_mode(self.module):
                answer = self.module(**inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise ModelError(
                f"The model failed on {ids.shape[1]} tokens. Is the tokenizer its own? {cause}"
            ) from error
        logits = answer[0] if isinstance(answer, tuple) else getattr(answer, "logits", answer)
        if not isinstance(logits, Tensor) or logits.shape != (len(ids), len(self.labels)):
            raise ModelError(
                f"{self.name} gave no logit for each text and label. Load it with "
                "AutoModelForSequenceClassification."
            )
        self.epsilon = max(self.epsilon, torch.finfo(logits.dtype).eps)
        return logits.to(self.device).double()

    def _empty_text(self) -> NDArray[np.int64]:
        """No model takes no token."""
        tokenizer = self.tokenizer
        ids = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, 0
        return np.array([[next(token for token in ids if token is not None)], [0]])

    def _longest_input(self) -> int | None:
        limits = [self.tokenizer.model_max_length]
        limits.append(getattr(self.config, "max_position_embeddings", None))
        for name, part in self.module.named_modules():
            # RoBERTa's positions start after its padding index.
            is_table = name.endswith("position_embeddings") and isinstance(part, nn.Embedding)
            if is_table and part.padding_idx is not None:
                limits.append(part.num_embeddings - part.padding_idx - 1)
        known = [int(limit) for limit in limits if limit is not None and 0 < limit < _NO_LIMIT]
        return min(known, default=None)


def _outputs_of(problem_type: str | None, labels: list[str]) -> Outputs:
    names = class_array(labels if len(set(labels)) == len(labels) else None, len(labels))
    if problem_type == "multi_label_classification":
        return Outputs("multilabel_logit", len(labels), names)
    if problem_type == "regression" or len(labels) == 1:
        return Outputs("value", len(labels))
    return Outputs("logit", 1 if len(labels) == 2 else len(labels), names)


class TextCore(Core):
    """Each row stands for a variant of a text. No variant is run twice, whichever method asks."""

    def __init__(self, model: TextModel) -> None:
        super().__init__()
        self.model = model
        self._known: dict[bytes, list[float]] = {}

    def keys(self, rows: NDArray[np.float64]) -> NDArray[Any]:
        """A line for each row, which is the same for rows of the same variant."""
        raise NotImplementedError

    def variant(self, row: NDArray[np.float64]) -> Variant:
        raise NotImplementedError

    def forward(self, rows: Tensor) -> Tensor:
        cells = rows.cpu().numpy()
        keys = [line.tobytes() for line in self.keys(cells)]
        new = {key: number for number, key in enumerate(keys) if key not in self._known}
        if new:
            logits = self.model.logits([self.variant(cells[number]) for number in new.values()])
            self._known.update(zip(new, self.model.raw(logits).tolist(), strict=True))
        return torch.from_numpy(np.array([self._known[key] for key in keys])).to(rows.device)

    def box(self, features: Sequence[Feature], dtype: DTypeLike, outputs: Outputs) -> BlackBox:
        names = tuple(feature.name for feature in features)
        layout = FrameLayout(names, (np.dtype(dtype),) * len(names), (np.nan,) * len(names))
        schema = Schema(tuple(features), layout)
        return BlackBox(schema, self, outputs, self.model.name, self.model.device)


class _SentenceCore(TextCore):
    def __init__(self, model: TextModel, words: Words) -> None:
        super().__init__(model)
        self._words = words

    def keys(self, rows: NDArray[np.float64]) -> NDArray[np.uint8]:
        return np.packbits(rows > 0, 1)

    def variant(self, row: NDArray[np.float64]) -> Variant:
        return self._words, row > 0


def text_box(model: TextModel, words: Words, outputs: Outputs) -> BlackBox:
    """A model whose players are the words of one text, with 1 for present and 0 for absent."""
    features = [Word(name, (False, True)) for name in words.names]
    return _SentenceCore(model, words).box(features, bool, outputs)


def words_of(text: Any, tokenizer: Any, limit: int | None) -> Words:
    """The text is tokenised and cut to `limit` tokens exactly as the tokenizer would do it."""
    if not isinstance(text, str):
        found = repr(text) if np.isscalar(text) else type(text).__name__
        raise InputError(f"A sentence is one string, not {found}.")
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
    if tokenizer.truncation_side == "left":
        lost, read = np.split(word_of, [len(offsets) - is_content.sum()])
    else:
        read, lost = np.split(word_of, [is_content.sum()])
    kept = np.unique(read[read >= 0])
    owners = np.full(len(is_content), -1)
    owners[is_content] = np.where(read >= 0, np.searchsorted(kept, read), -1)
    token_types = encoded.get("token_type_ids", [0] * len(owners))
    tokens = np.array([encoded["input_ids"], token_types], np.int64)
    unread = len(np.unique(lost[lost >= 0]))
    return Words(text, [spans[word] for word in kept], tokens, owners, unread)


def _segments(text: str) -> list[Span]:
    """Words and punctuation. A run of one sign, such as `...`, is one segment."""

    def is_in_run(end: int) -> bool:
        return 0 < end < len(text) and text[end - 1] == text[end] and not text[end].isalnum()

    boundaries = {0, len(text), *(found.start() for found in _BOUNDARY.finditer(text))}
    ends = [end for end in sorted(boundaries) if not is_in_run(end)]
    return [(start, stop) for start, stop in pairwise(ends) if not text[start:stop].isspace()]


def _offsets(text: str, segments: list[Span], tokenizer: Any) -> list[Span]:
    """The characters behind each token of the uncut text."""
    plain = {"add_special_tokens": False, "verbose": False}
    if tokenizer.is_fast:
        return list(tokenizer(text, return_offsets_mapping=True, **plain)["offset_mapping"])
    # A tokenizer in Python gives no offsets, but the text up to a word's end has the same tokens.
    ids = tokenizer(text, **plain)["input_ids"]
    offsets: list[Span] = []
    start = None
    for first, stop in segments:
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
