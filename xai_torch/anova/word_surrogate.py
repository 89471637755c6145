"""A glass-box copy of a text classifier: logistic regression on which words and pairs are present."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from xai_torch.anova.terms import NamedTerm
from xai_torch.errors import InputError
from xai_torch.models.outputs import Outputs
from xai_torch.models.text import TextModel
from xai_torch.models.words import Words
from xai_torch.wording import counted, number, table, term_name

_PRINTED_TERMS = 10


class WordSurrogate:
    """What `WordANOVA.fit` returns.

    Attributes:
        terms: Its words and pairs.
        weights, bias: `[terms, k]` and `[k]` on the logit scale; `k` is 1 for two classes, and stands for the second.
        classes: The labels.
        fidelity: How often it gives the model's class on held-out sentences; None if there are none.
    """

    def __init__(
        self,
        model: TextModel,
        outputs: Outputs,
        terms: list[NamedTerm],
        texts: Sequence[Words],
        raw: Tensor,
        is_held: NDArray[np.bool_],
        ridge: float,
    ) -> None:
        from sklearn.linear_model import LogisticRegression  # It takes a second to import

        assert outputs.classes is not None
        self._model, self._outputs, self.terms, self.classes = (
            model,
            outputs,
            terms,
            outputs.classes,
        )
        present, targets = self._present(texts), outputs.probabilities(raw).cpu().numpy()[~is_held]
        # Each sentence once for each class, weighted by its probability, is the cross-entropy to those probabilities.
        copies = sparse.vstack([present[~is_held]] * len(self.classes))
        labels = np.repeat(np.arange(len(self.classes)), len(targets))
        fitted = LogisticRegression(C=1 / ridge, max_iter=1000).fit(
            copies, labels, sample_weight=targets.T.ravel()
        )
        self.weights, self.bias = raw.new_tensor(fitted.coef_.T), raw.new_tensor(fitted.intercept_)
        self._support = present.sum(0).astype(np.int64)
        agrees = (outputs.top_class(self._logits(present)) == outputs.top_class(raw)).cpu().numpy()
        self.fidelity = float(agrees[is_held].mean()) if is_held.any() else None

    def predict(self, sentences: Iterable[str]) -> NDArray[Any]:
        return np.asarray(self.classes[self.predict_proba(sentences).argmax(1)])

    def predict_proba(self, sentences: Iterable[str]) -> NDArray[np.float64]:
        logits = self._logits(self._present(texts_of(self._model, sentences)))
        return self._outputs.probabilities(logits).cpu().numpy()

    def to_frame(self) -> pd.DataFrame:
        """A line for each term and class, the largest weights first."""
        k = self.weights.shape[1]
        columns = {
            "term": [term for term in self.terms for _ in range(k)],
            "target": np.tile(self.classes[-k:], len(self.terms)),
        }
        frame = pd.DataFrame(columns).assign(
            weight=self.weights.cpu().numpy().ravel(), support=self._support.repeat(k)
        )
        return frame.sort_values(
            "weight", key=lambda own: -own.abs(), kind="stable", ignore_index=True
        )

    def __repr__(self) -> str:
        fidelity = (
            ""
            if self.fidelity is None
            else f" It gives the model's class on {self.fidelity:.1%} of held-out sentences."
        )
        lines = self.to_frame().head(_PRINTED_TERMS).to_numpy()
        cells = [
            (term_name(term), number(weight, signed=True), f"for {target}")
            for term, target, weight, _ in lines
        ]
        return f"A logistic copy with {counted(len(self.terms), 'term')}.{fidelity} Its largest weights:\n{table(cells)}"

    def _logits(self, present: Any) -> Tensor:
        return self.bias + self.bias.new_tensor(present @ self.weights.cpu().numpy())

    def _present(self, texts: Sequence[Words]) -> Any:
        """`[texts, terms]`, sparse."""
        place = {
            word: j
            for j, word in enumerate(dict.fromkeys(word for term in self.terms for word in term))
        }
        cells = np.array(
            [
                (i, place[word])
                for i, own in enumerate(texts)
                for word in {*folded(own)} & place.keys()
            ],
            int,
        )
        words = sparse.csc_array(
            (np.ones(len(cells)), cells.reshape(-1, 2).T), (len(texts), len(place))
        )
        first, last = ([place[term[side]] for term in self.terms] for side in (0, -1))
        return (words[:, first] * words[:, last]).tocsr()


def folded(words: Words) -> list[str]:
    return [word.lower() for word in words.spellings]


def texts_of(model: TextModel, sentences: Iterable[str]) -> list[Words]:
    if isinstance(sentences, str | bytes | pd.DataFrame | dict) or not isinstance(
        sentences, Iterable
    ):
        raise InputError(
            f"Pass the sentences as a list or a column of strings, not as a {type(sentences).__name__}."
        )
    texts = []
    for row, sentence in enumerate(sentences):
        try:
            texts.append(model.words(sentence))
        except InputError as error:
            raise InputError(f"Sentence {row}: {error}") from error
    return texts
