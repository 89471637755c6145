"""A model that takes raw text, such as a Pipeline with a vectorizer, as a function of the words."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xai_torch.data.inference import Hints
from xai_torch.data.layouts import Table
from xai_torch.errors import InputError, ModelError, listing
from xai_torch.models.bags import with_schema
from xai_torch.models.box import BlackBox, encode
from xai_torch.models.text import Classifier
from xai_torch.models.words import Variant, Words, plain_words
from xai_torch.models.wrapping import box_for

_PROBED_VARIANTS = 16


class RawTextModel(Classifier):
    """An estimator or a function on one text. An absent word is deleted from the string.

    Args:
        given: The text, or a frame of one row with a column of text.

    Attributes:
        words: Those of the text.
    """

    def __init__(self, model: Any, given: Any, unit: str, batch_size: int | None) -> None:
        super().__init__()
        hints = Hints(batch_size=batch_size)
        if isinstance(given, pd.DataFrame):
            self._box = box_for(model, given.iloc[[0, 0]], hints=hints)
            self._column = _text_column(self._box)
            self._row = encode(self._box, given)
            text = self._box.schema.features[self._column].decode(float(self._row[0, self._column]))
            self.words = plain_words(text, unit)
        else:
            self.words = plain_words(given, unit)
            self._box = _box_of_texts(model, _some_variants(self.words), hints)
            self._column, self._row = _text_column(self._box), encode(self._box, [given])
        self.name, self.outputs = self._box.name, self._box.outputs
        self.epsilon = self.outputs.epsilon
        if self.outputs.is_unsettled:
            raise InputError(
                f"{self.name} gives several numbers a text, which may or may not be scores of "
                "classes. Say which with `xt.wrap(model, texts, output=...)`, and explain that."
            )

    @property
    def device(self) -> torch.device:
        return self._box.device

    def scores(self, variants: Sequence[Variant]) -> Tensor:
        texts = tuple(words.text_of(present) for words, present in variants)
        # The variants are the levels of a schema that lasts for this call alone.
        schema, j = self._box.schema, self._column
        features = list(schema.features)
        features[j] = replace(features[j], levels=texts, unseen=None)
        box = with_schema(self._box, replace(schema, features=tuple(features)))
        rows = self._row.repeat(len(texts), 1)
        rows[:, j] = torch.arange(len(texts), device=rows.device)
        scores = box(rows)
        self.count(len(texts))
        return self.require_finite(scores, variants)

    def plain_scores(self, words: Words) -> Tensor:
        scores: Tensor = self._box(self._row)
        return scores


def _some_variants(words: Words) -> list[str]:
    present = np.random.default_rng(0).random((_PROBED_VARIANTS, len(words.spans))) < 0.5
    return [words.text, *map(words.text_of, present)]


def _box_of_texts(model: Any, texts: list[str], hints: Hints) -> BlackBox:
    """With the first kind of column that the model takes."""
    kinds: list[Callable[[list[str]], Table]] = [list, pd.Series, np.array]
    errors = []
    for kind in kinds:
        try:
            box = box_for(model, kind(texts), hints=hints)
        except ModelError as error:
            errors.append(error)
        except InputError as error:
            raise InputError(
                f"The model does not take a list of texts. {error} If it reads other columns too, "
                "pass a pandas frame of the rows to explain."
            ) from error
        else:
            return box
    raise errors[0]


def _text_column(box: BlackBox) -> int:
    """The position of the feature whose words are explained."""
    schema = box.schema
    firsts = [next(iter(feature.all_levels), None) for feature in schema.features]
    texts = [j for j, level in enumerate(firsts) if isinstance(level, str)]
    # Of a function, only the cells show which column holds words.
    has_words = [j for j in texts if len(texts) == 1 or len(str(firsts[j]).split()) > 1]
    texts = [j for j in texts if schema.features[j].is_free] or (has_words if box.on_host else [])
    if len(texts) == 1:
        return texts[0]
    found = listing(repr(schema.names[j]) for j in texts) or "none"
    raise InputError(
        f"`explain_text` needs one column that {box.name} reads as free text, and found {found}. "
        "Pass a function of a list of texts that holds the other columns fixed."
    )
