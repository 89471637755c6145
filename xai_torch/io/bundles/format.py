"""Every name of a Python object that a bundle holds, as it stands in the file.

A name here never changes. When Python's does, map one to the other, as in
`Names("kind width", guessed="is_guessed")`. A name that is added and that an earlier release
would refuse or ignore needs a new `FORMAT`, and a new set in tests/saved.

The schema's names are in `data/records.py`, and the NIM's with its checkpoints.
"""

from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

from xai_torch.errors import InputError

FORMAT = 3


class Names:
    """A mapping between names in a file and names in Python.

    Args:
        same: Those that are the same in both, with spaces between them.
        renamed: Python's name for each of the others.
    """

    def __init__(self, same: str, **renamed: str) -> None:
        self._python = {name: name for name in same.split()} | renamed
        self._saved = {python: saved for saved, python in self._python.items()}

    def __iter__(self) -> Iterator[str]:
        """Python's names."""
        return iter(self._saved)

    def saved(self, python: str) -> str:
        if python not in self._saved:
            raise InputError(f"A bundle cannot hold {python!r}.")
        return self._saved[python]

    def python(self, saved: str) -> str:
        return self._python[saved]

    def write(self, source: object, prefix: str = "") -> dict[str, Any]:
        """An object's attributes by their saved names."""
        return {prefix + saved: attrgetter(name)(source) for saved, name in self._python.items()}

    def read(self, record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """Those of the values that a record has, by Python's names."""
        keys = {name: prefix + saved for saved, name in self._python.items()}
        return {name: record[key] for name, key in keys.items() if key in record}


EXPLAINERS = Names(
    "PAXp LogicSHAP CalibratedExplainer FastCalibratedExplainer NIM MetaANOVA WordANOVA"
)

# Raise a method's revision whenever the same model, rows, options and seed give another answer,
# and say in `checks.py` what has stayed.
REVISIONS = {
    "PAXp": 1,
    "LogicSHAP": 2,
    "CalibratedExplainer": 2,
    "FastCalibratedExplainer": 2,
    "NIM": 1,
    "MetaANOVA": 2,
}

# The constructors' arguments. Tables go into a tensor file, and `rules` have a key of their own.
TABLES = Names("data background X_cal y_cal")
_SHARED = "target scale random_state players baseline distribution"
_CALIBRATED = f"{_SHARED} task threshold confidence"
OPTIONS = {
    "PAXp": Names(f"{_SHARED} delta search costs confidence tolerance budget"),
    "LogicSHAP": Names(f"{_SHARED} value background budget design neighbours bandwidth"),
    "CalibratedExplainer": Names(f"{_CALIBRATED} method difficulty groups"),
    "FastCalibratedExplainer": Names(f"{_CALIBRATED} perturbation_factor noise_type severity"),
    "MetaANOVA": Names(
        f"{_SHARED} max_order estimator samples threshold max_terms selection step tau pair_search"
    ),
    "WordANOVA": Names(
        "min_count word_sentences top_words min_meetings pair_sentences target max_length"
    ),
}
# What stands for an option that is code, or for one that is in the tensor file `options`.
CODE = ["function"]
TENSOR = ["tensor"]

# What a model's outputs mean, and how a module, a function or an estimator is called.
OUTPUTS = Names("kind width classes guessed border subject epsilon is_unsettled label all_labels")
CALL = Names("spreads as_ids casts")
ESTIMATOR_CALL = Names("method options")

# The tensors of the models that are inside a bundle.
TREES = Names(
    "feature threshold missing_right branches level_start level_right level_counts value roots "
    "depths first_output base"
)
DENSE = Names("bias")
DENSE_NUMBERS = Names("features constants weight")
DENSE_LEVELS = Names("features counts table")
DENSE_LAYER = Names("weight bias")
TABLE_NET = Names(
    "level_counts mean scale y_mean y_scale entries.weight numbers.weight numbers.bias "
    "head.1.weight head.1.bias head.3.weight head.3.bias"
)

# And their functions.
OPERATIONS = Names(
    "add multiply divide at_least at_most single snap blank fill flag above equals square"
)
ACTIVATIONS = Names("identity logistic tanh relu")
LINKS = Names(
    "identity exp sigmoid step softplus signed_square log_softmax sigmoid_shares huber_shares"
)
