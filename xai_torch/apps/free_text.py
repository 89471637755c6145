"""Free text in the test for training rows, whose cross-validated models read numbers alone."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import pandas as pd

from xai_torch.apps.memorisation import Numbers
from xai_torch.data.features import Feature
from xai_torch.models.box import BlackBox
from xai_torch.models.watch import Watch

_REFERENCE_ROWS, _COMPONENTS = 16, 4
_MIN_RARE_WORDS = 100
# A vocabulary that is so many times larger than the rows' own may hold all their words honestly.
_MAX_VOCABULARY_RATIO = 10


def text_embedding(
    cells: Numbers, column: int, predict: Callable[[Numbers], Numbers]
) -> Callable[[Numbers], Numbers]:
    """What the model makes of each text: its outputs with that text put into a few other rows.

    A model that gets this knows as much of a text as the one under test, however that was trained.

    Returns:
        A function from rows with the texts of `cells` to `[rows, components]`.
    """
    codes = pd.Index(cells[:, column]).unique()
    references = cells[:: -(-len(cells) // _REFERENCE_ROWS)]
    tried = np.tile(references, (len(codes), 1))
    tried[:, column] = np.repeat(codes, len(references))
    answers = predict(tried).reshape(len(codes), -1)
    centred = answers - answers.mean(0)
    vectors, sizes, _ = np.linalg.svd(centred, full_matrices=False)
    # The other components are rounding.
    is_real = sizes[:_COMPONENTS] > 1e-6 * np.linalg.norm(answers)
    components = vectors[:, :_COMPONENTS][:, is_real]
    return lambda rows: components[codes.get_indexer(pd.Index(rows[:, column]))]


def knows_every_word(box: BlackBox, feature: Feature, codes: Numbers) -> bool:
    """Whether a vectorizer in the model was fitted on these texts.

    Texts with many words that occur once have words that any other texts lack (Good-Turing).
    """
    from sklearn.feature_extraction.text import CountVectorizer  # It takes a second to import.

    texts = [text for text in map(feature.decode, codes.tolist()) if isinstance(text, str)]
    for part in Watch(getattr(box.core, "estimator", box.core.live_model)).estimators:
        is_learnt = isinstance(part, CountVectorizer) and part.vocabulary is None
        if not (is_learnt and hasattr(part, "vocabulary_")):
            continue
        if (part.analyzer, part.input) != ("word", "content"):
            continue
        words_of = part.build_analyzer()
        counts = Counter(word for text in set(texts) for word in set(words_of(text)))
        rare = sum(count == 1 for count in counts.values())
        is_small = len(part.vocabulary_) <= _MAX_VOCABULARY_RATIO * len(counts)
        if rare >= _MIN_RARE_WORDS and is_small and counts.keys() <= part.vocabulary_.keys():
            return True
    return False
