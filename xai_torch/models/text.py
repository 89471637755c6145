"""A Hugging Face sequence classifier as a function of which words are present."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from xai_torch.data.features import Word
from xai_torch.data.frames import FrameLayout
from xai_torch.data.layouts import float64_device
from xai_torch.data.schema import Schema
from xai_torch.errors import InputError, ModelError, require_count
from xai_torch.models.box import BlackBox, Core
from xai_torch.models.callables import eval_mode, state_of, undistributed
from xai_torch.models.outputs import Outputs, class_array
from xai_torch.models.words import Words, words_of

Variant = tuple[Words, NDArray[np.bool_]]
_CPU_TOKENS, _GPU_TOKENS = 2**11, 2**15
# A tokenizer that knows no limit states a huge one.
_NO_LIMIT = 10**6


class TextModel:
    """Runs variants of texts, each with some words absent. It counts them as `passes`."""

    def __init__(self, model: Any, tokenizer: Any, max_length: int | None) -> None:
        self.module, self.tokenizer = undistributed(model), tokenizer
        if not (isinstance(self.module, nn.Module) and hasattr(self.module, "config")):
            raise InputError(
                f"The model must be a Hugging Face sequence classifier, not a {type(model).__name__}. "
                "Of a pipeline, pass its `.model` and `.tokenizer`."
            )
        if not hasattr(tokenizer, "model_max_length"):
            raise InputError(
                f"The tokenizer must be one from Hugging Face, not a {type(tokenizer).__name__}."
            )
        config: Any = self.module.config
        self.config, self.labels = (
            config,
            [str(config.id2label[i]) for i in range(config.num_labels)],
        )
        self.limit = self._own_limit()
        if max_length is not None:
            require_count(
                "max_length", max_length, tokenizer.num_special_tokens_to_add() + 1, self.limit
            )
            self.limit = max_length
        self.passes, self.epsilon = 0, torch.finfo(torch.float32).eps
        self.advance: Callable[[int], Any] = lambda count: None

    @property
    def name(self) -> str:
        return type(self.module).__name__

    @property
    def device(self) -> torch.device:
        return float64_device(self._home)

    @property
    def hiding(self) -> str:
        """What happens to an absent word."""
        return "deleted" if self.tokenizer.mask_token_id is None else "masked"

    def words(self, text: Any) -> Words:
        return words_of(text, self.tokenizer, self.limit)

    @torch.no_grad()
    def logits(self, variants: Sequence[Variant]) -> Tensor:
        """`[variants, labels]`. Equal lengths go together, so padding neither costs time nor changes an answer."""
        by_length, end = defaultdict(list), self.tokenizer.eos_token_id
        for number, (words, present) in enumerate(variants):
            tokens = words.variant(present, self.tokenizer.mask_token_id)
            tokens = tokens if tokens.size else self._empty_text()
            # BART and T5 refuse a batch whose texts differ in their number of end tokens.
            by_length[tokens.shape[1], np.count_nonzero(tokens[0] == end)].append((number, tokens))
        logits = torch.zeros(
            len(variants), len(self.labels), dtype=torch.float64, device=self.device
        )
        for (length, _), group in by_length.items():
            size = max(1, (_CPU_TOKENS if self._home.type == "cpu" else _GPU_TOKENS) // length)
            # Without a padding token, a decoder's classifier refuses a batch.
            size = (
                1 if getattr(self.config.get_text_config(), "pad_token_id", None) is None else size
            )
            for start in range(0, len(group), size):
                numbers, rows = zip(*group[start : start + size], strict=True)
                logits[list(numbers)] = self._halving(
                    torch.from_numpy(np.stack(rows)).to(self._home)
                )
                self.passes += len(numbers)
                self.advance(len(numbers))
        if not (finite := logits.isfinite().all(1)).all():
            text = variants[int((~finite).nonzero()[0])][0].text
            raise ModelError(f"The model gave no finite logits for a variant of {text[:80]!r}.")
        return logits

    @torch.no_grad()
    def plain_logits(self, text: str) -> Tensor:
        """`[1, labels]` as a user would get them."""
        encoded = self.tokenizer([text], truncation=self.limit is not None, max_length=self.limit)
        ids = encoded["input_ids"]
        tokens = np.stack([ids, encoded.get("token_type_ids", np.zeros_like(ids))], 1)
        return self._call(torch.from_numpy(tokens).to(self._home))

    @property
    def _home(self) -> torch.device:
        return next(state_of(self.module)).device

    def _halving(self, tokens: Tensor) -> Tensor:
        try:
            return self._call(tokens)
        except torch.OutOfMemoryError:
            if len(tokens) == 1:
                raise
        return torch.cat(
            [self._halving(tokens[: len(tokens) // 2]), self._halving(tokens[len(tokens) // 2 :])]
        )

    def _call(self, tokens: Tensor) -> Tensor:
        ids, segments = tokens[:, 0].contiguous(), tokens[:, 1].contiguous()
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        try:
            with eval_mode(self.module):
                answer = self.module(
                    **inputs, **({"token_type_ids": segments} if segments.any() else {})
                )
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
                f"{self.name} gave no logit for each text and label. Load it with AutoModelForSequenceClassification."
            )
        self.epsilon = max(self.epsilon, torch.finfo(logits.dtype).eps)
        return logits.to(self.device).double()

    def _empty_text(self) -> NDArray[np.int64]:
        """No model takes no token."""
        ids = (
            self.tokenizer.bos_token_id,
            self.tokenizer.eos_token_id,
            self.tokenizer.unk_token_id,
            0,
        )
        return np.array([[next(own for own in ids if own is not None)], [0]])

    def _own_limit(self) -> int | None:
        limits = [
            self.tokenizer.model_max_length,
            getattr(self.config, "max_position_embeddings", None),
        ]
        for name, part in self.module.named_modules():
            # RoBERTa's positions start after its padding index.
            if (
                name.endswith("position_embeddings")
                and isinstance(part, nn.Embedding)
                and part.padding_idx is not None
            ):
                limits.append(part.num_embeddings - part.padding_idx - 1)
        return min(
            (int(limit) for limit in limits if limit is not None and 0 < limit < _NO_LIMIT),
            default=None,
        )


class Scale:
    """What is explained of a classifier's logits: log-odds between two classes, or else centred logits.

    Args:
        logits: `[texts, labels]`. Of labels that do not exclude each other, the likeliest is the default target.
    """

    def __init__(self, model: TextModel, target: Any, logits: Callable[[], Tensor]) -> None:
        labels, problem, self._column = model.labels, model.config.problem_type, None
        names = class_array(labels if len(set(labels)) == len(labels) else None, len(labels))
        if problem == "multi_label_classification":
            named = Outputs("logit", len(labels), names)
            self._column = (
                int(logits().mean(0).argmax()) if target is None else named.index_of(target)
            )
            label, target = names[self._column], None
            self.outputs = Outputs("logit", 1, class_array([f"not {label}", str(label)], 2))
        elif problem == "regression" or len(labels) == 1:
            self.outputs = Outputs("value", len(labels))
        else:
            self.outputs = Outputs("logit", 1 if len(labels) == 2 else len(labels), names)
        self.target = target

    def __call__(self, logits: Tensor) -> Tensor:
        """`[..., outputs.width]`."""
        if self._column is not None:
            return logits[..., self._column, None]
        if self.outputs.classes is None:
            return logits
        return logits.diff() if self.outputs.width == 1 else logits - logits.mean(-1, keepdim=True)


class WordsCore(Core):
    """From rows of 1 for present and 0 for absent. No variant is run twice, whichever method asks."""

    def __init__(self, model: TextModel, scale: Scale, words: Words) -> None:
        super().__init__()
        self._model, self._scale, self._words = model, scale, words
        self._places: dict[bytes, int] = {}
        self._outputs = torch.zeros(
            0, scale.outputs.width, dtype=torch.float64, device=model.device
        )

    def forward(self, rows: Tensor) -> Tensor:
        present = rows.cpu().numpy() > 0
        keys = [key.tobytes() for key in np.packbits(present, 1)]
        new = {key: own for key, own in zip(keys, present, strict=True) if key not in self._places}
        logits = self._model.logits([(self._words, own) for own in new.values()])
        self._places |= {key: place for place, key in enumerate(new, len(self._outputs))}
        self._outputs = torch.cat([self._outputs, self._scale(logits)])
        return self._outputs[[self._places[key] for key in keys]]


def text_box(model: TextModel, scale: Scale, words: Words) -> BlackBox:
    names = tuple(words.names)
    layout = FrameLayout(names, (np.dtype(bool),) * len(names), (np.nan,) * len(names))
    schema = Schema(tuple(Word(name, (False, True)) for name in names), layout)
    return BlackBox(schema, WordsCore(model, scale, words), scale.outputs, model.name, model.device)
