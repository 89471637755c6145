"""A Hugging Face model as a function of which words of a text are present."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor, nn

from xai_torch.blocks import Batcher
from xai_torch.data.features import Feature, Word
from xai_torch.data.frames import FrameLayout
from xai_torch.data.schema import Schema
from xai_torch.devices import float64_device
from xai_torch.errors import InputError, ModelError, require_count
from xai_torch.models.box import BlackBox, Core
from xai_torch.models.callables import undistributed
from xai_torch.models.modes import eval_mode
from xai_torch.models.outputs import Outputs, class_array
from xai_torch.models.targets import Target
from xai_torch.models.watch import device_of
from xai_torch.models.words import Variant as Variant
from xai_torch.models.words import Words as Words
from xai_torch.models.words import words_of

Tokens = NDArray[np.int64]
_CPU_TOKENS, _GPU_TOKENS = 2**11, 2**15
# A tokenizer that knows no limit states a huge one.
_NO_LIMIT = 10**6


class Scorer:
    """Any model that scores the variants of a text.

    Attributes:
        passes: The variants that were run. `advance` is told of each batch of them.
    """

    name: str

    def __init__(self) -> None:
        self.epsilon = torch.finfo(torch.float32).eps
        self.passes = 0
        self.advance: Callable[[int], Any] | None = None

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    @property
    def hiding(self) -> str:
        """What happens to an absent word."""
        return "deleted"

    def scores(self, variants: Sequence[Variant]) -> Tensor:
        """`[variants, outputs]` in float64."""
        raise NotImplementedError

    def count(self, variants: int) -> None:
        self.passes += variants
        if self.advance is not None:
            self.advance(variants)

    def require_finite(self, scores: Tensor, variants: Sequence[Variant]) -> Tensor:
        is_finite = scores.isfinite().all(1)
        if not is_finite.all():
            text = variants[int((~is_finite).nonzero()[0])][0].text
            raise ModelError(f"The model gave no finite logits for a variant of {text[:80]!r}.")
        return scores


class Classifier(Scorer):
    """A model that gives a text classes or values, as its `outputs` describe its scores."""

    outputs: Outputs

    def plain_scores(self, words: Words) -> Tensor:
        """`[1, outputs]` on the whole text, from a call such as a user would make."""
        raise NotImplementedError

    def target(self, label: Any) -> Target:
        """One label of a multi-label model becomes a model of two classes."""
        if self.outputs.is_multilabel:
            return Target(self.outputs.of_label(label))
        return Target(self.outputs, label)


class Reader(Scorer):
    """A Hugging Face model with its tokenizer: what classifiers and generative models share.

    Attributes:
        limit: The most tokens that it reads.
        batch_size: The user's limit on the variants in one call.
    """

    def __init__(
        self, model: Any, tokenizer: Any, max_length: int | None, batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.module, self.tokenizer = undistributed(model), tokenizer
        if not (isinstance(self.module, nn.Module) and hasattr(self.module, "config")):
            raise InputError(
                "The model must be a Hugging Face sequence classifier or language model, not a "
                f"{type(model).__name__}. Of a pipeline, pass its `.model` and `.tokenizer`. "
                "A model of raw text, such as scikit-learn's, takes no tokenizer."
            )
        if not hasattr(tokenizer, "model_max_length"):
            raise InputError(
                f"The tokenizer must be one from Hugging Face, not a {type(tokenizer).__name__}."
            )
        self.name = type(self.module).__name__
        self.config = cast(Any, self.module).config
        self.limit = self._longest_input()
        if max_length is not None:
            least = tokenizer.num_special_tokens_to_add() + 1
            require_count("max_length", max_length, least, self.limit)
            self.limit = max_length
        self.batch_size = batch_size

    @property
    def device(self) -> torch.device:
        return float64_device(self.home)

    @property
    def home(self) -> torch.device:
        """Where the model's inputs go."""
        return device_of(self.module) or torch.device("cpu")

    def in_batches(
        self,
        call: Callable[[list[Tokens]], Tensor],
        texts: Sequence[Tokens],
        kinds: Sequence[tuple[int, ...]],
        most: int | None = None,
    ) -> Tensor:
        """The `call`'s lines for all texts. A batch has up to `most` of them, all of one kind.

        Args:
            kinds: Each starts with the number of tokens that the text takes in a batch.
        """
        by_kind = defaultdict[tuple[int, ...], list[int]](list)
        for number, kind in enumerate(kinds):
            by_kind[kind].append(number)

        def work(numbers: list[int], start: int, stop: int) -> Tensor:
            lines = call([texts[number] for number in numbers[start:stop]])
            self.count(stop - start)
            return lines

        room = _CPU_TOKENS if self.home.type == "cpu" else _GPU_TOKENS
        parts = []
        for (length, *_), numbers in by_kind.items():
            size = self.batch_size or max(1, room // length)
            batcher = Batcher(min(size, most or size))
            parts.append(batcher.run(partial(work, numbers), len(numbers), 1))
        order = np.argsort(np.concatenate(list(by_kind.values())))
        return torch.cat(parts)[order.tolist()]

    def takes(self, argument: str) -> bool:
        """Whether the model's `forward` names it."""
        # An adapter or a compiled model passes its arguments on to the model inside.
        inner = next(
            (part for part in self.module.modules() if "generation_config" in vars(part)),
            self.module,
        )
        return argument in inspect.signature(inner.forward).parameters

    def run(self, call: Callable[..., Any], input_ids: Tensor, **inputs: Any) -> Any:
        """The module, or a method of it, in eval mode. What it raises becomes a `ModelError`."""
        try:
            with eval_mode(self.module), torch.no_grad():
                return call(input_ids=input_ids, **inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise ModelError(
                f"The model failed on {input_ids.shape[1]} tokens. Is the tokenizer its own? "
                f"{cause}"
            ) from error

    def tokens_of(self, variant: Variant, mask_token: int | None) -> Tokens:
        """`[2, tokens]`. No model takes no token, so an empty text gets the start token."""
        words, present = variant
        tokens, tokenizer = words.variant(present, mask_token), self.tokenizer
        if tokens.size:
            return tokens
        ids = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, 0
        return np.array([[next(token for token in ids if token is not None)], [0]])

    def _longest_input(self) -> int | None:
        limits = [self.tokenizer.model_max_length]
        limits.append(getattr(self.config.get_text_config(), "max_position_embeddings", None))
        for name, part in self.module.named_modules():
            # RoBERTa's positions start after its padding index.
            is_table = name.endswith("position_embeddings") and isinstance(part, nn.Embedding)
            if is_table and part.padding_idx is not None:
                limits.append(part.num_embeddings - part.padding_idx - 1)
        known = [int(limit) for limit in limits if limit is not None and 0 < limit < _NO_LIMIT]
        return min(known, default=None)


class TextModel(Reader, Classifier):
    """A sequence classifier.

    Attributes:
        outputs: What `raw` gives: the log-odds of the second of two classes, the centred logits of
            more, or else the model's logits as they are.
        mask_token: What an absent word's tokens become; None if they are deleted.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_length: int | None,
        batch_size: int | None = None,
        delete: bool = False,
    ) -> None:
        super().__init__(model, tokenizer, max_length, batch_size)
        self.mask_token: int | None = None if delete else tokenizer.mask_token_id
        self.labels = [str(self.config.id2label[i]) for i in range(self.config.num_labels)]
        self.outputs = _outputs_of(self.config.problem_type, self.labels)

    @property
    def hiding(self) -> str:
        """What happens to an absent word."""
        return "deleted" if self.mask_token is None else "masked"

    def words(self, text: Any, unit: str = "word", pair: Any = None) -> Words:
        return words_of(text, self.tokenizer, self.limit, unit, pair)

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

    def raw(self, logits: Tensor) -> Tensor:
        """`[..., outputs.width]`."""
        if self.outputs.kind != "logit":
            return logits
        return logits.diff() if self.outputs.width == 1 else logits - logits.mean(-1, keepdim=True)

    def scores(self, variants: Sequence[Variant]) -> Tensor:
        return self.raw(self.logits(variants))

    def logits(self, variants: Sequence[Variant]) -> Tensor:
        """`[variants, labels]`. Equal lengths go together, so that nothing is padded."""
        if not variants:
            return torch.zeros(0, len(self.labels), dtype=torch.float64, device=self.device)
        end = self.tokenizer.eos_token_id
        texts = [self.tokens_of(variant, self.mask_token) for variant in variants]
        # BART and T5 refuse a batch whose texts differ in their number of end tokens.
        kinds = [(tokens.shape[1], int(np.count_nonzero(tokens[0] == end))) for tokens in texts]
        # Without a padding token, a decoder's classifier refuses a batch.
        pads = getattr(self.config.get_text_config(), "pad_token_id", None) is not None
        logits = self.in_batches(self._call, texts, kinds, None if pads else 1)
        return self.require_finite(logits, variants)

    def plain_scores(self, words: Words) -> Tensor:
        text, start = words.text, words.pair_start
        texts = [text] if start is None else [text[: start - 1], text[start:]]
        return self.raw(self.plain_logits(*texts))

    def plain_logits(self, text: str, pair: str | None = None) -> Tensor:
        """`[1, labels]` as a user would get them."""
        return self._call([self.plain_tokens(text, pair)])

    def plain_tokens(self, text: str, pair: str | None = None) -> Tokens:
        """`[2, tokens]` ids and token types, straight from the tokenizer."""
        cut = {"truncation": self.limit is not None, "max_length": self.limit}
        encoded = self.tokenizer(text, pair, **cut)
        ids = encoded["input_ids"]
        return np.array([ids, encoded.get("token_type_ids", [0] * len(ids))], np.int64)

    def _call(self, texts: list[Tokens]) -> Tensor:
        tokens = np.stack(texts)
        ids, segments = torch.from_numpy(tokens).to(self.home).transpose(0, 1).contiguous()
        inputs = {"attention_mask": torch.ones_like(ids)}
        if tokens[:, 1].any():
            inputs["token_type_ids"] = segments
        answer = self.run(self.module, ids, **inputs)
        logits = answer[0] if isinstance(answer, tuple) else getattr(answer, "logits", answer)
        if not isinstance(logits, Tensor) or logits.shape != (len(ids), len(self.labels)):
            raise ModelError(
                f"{self.name} gave no logit for each text and label. Load it with "
                "AutoModelForSequenceClassification, AutoModelForCausalLM or "
                "AutoModelForSeq2SeqLM."
            )
        self.epsilon = max(self.epsilon, torch.finfo(logits.dtype).eps)
        return logits.to(self.device).double()


def _outputs_of(problem_type: str | None, labels: list[str]) -> Outputs:
    names = class_array(labels if len(set(labels)) == len(labels) else None, len(labels))
    if problem_type == "multi_label_classification":
        return Outputs("multilabel_logit", len(labels), names)
    if problem_type == "regression" or len(labels) == 1:
        return Outputs("value", len(labels))
    return Outputs("logit", 1 if len(labels) == 2 else len(labels), names)


class TextCore(Core):
    """Each row stands for a variant of a text. No variant is run twice, whichever method asks."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._known: dict[bytes, NDArray[np.float64]] = {}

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
            scores = self.model.scores([self.variant(cells[number]) for number in new.values()])
            self._known.update(zip(new, scores.cpu().numpy(), strict=True))
        return torch.from_numpy(np.array([self._known[key] for key in keys])).to(rows.device)

    def box(self, features: Sequence[Feature], dtype: DTypeLike, outputs: Outputs) -> BlackBox:
        names = tuple(feature.name for feature in features)
        layout = FrameLayout(names, (np.dtype(dtype),) * len(names), (np.nan,) * len(names))
        schema = Schema(tuple(features), layout)
        return BlackBox(schema, self, outputs, self.model.name, self.model.device)


class OneText(TextCore):
    """The model on the variants of one text. A row has 1 for each word that is present, else 0."""

    def __init__(self, model: Scorer, words: Words) -> None:
        super().__init__(model)
        self.words = words

    def keys(self, rows: NDArray[np.float64]) -> NDArray[np.uint8]:
        return np.packbits(rows > 0, 1)

    def variant(self, row: NDArray[np.float64]) -> Variant:
        return self.words, row > 0

    def known_rows(self) -> Tensor:
        """`[variants, words]` those that were run, and so cost nothing to ask about again."""
        packed = np.array([np.frombuffer(key, np.uint8) for key in self._known])
        rows = np.unpackbits(packed, 1, len(self.words.spans))
        return torch.from_numpy(rows).to(self.model.device).double()

    def view(self, outputs: Outputs, read: Callable[[Tensor], Tensor] = torch.clone) -> BlackBox:
        """A model whose outputs are `read` from the scores. All views share the model's calls."""
        features = [Word(name, (False, True)) for name in self.words.names]
        schema = self.box(features, bool, outputs).schema
        return BlackBox(schema, _View(self, read), outputs, self.model.name, self.model.device)


class _View(Core):
    def __init__(self, text: OneText, read: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._text, self._read = text, read

    def forward(self, rows: Tensor) -> Tensor:
        return self._read(self._text(rows))
