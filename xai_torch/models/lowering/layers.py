"""scikit-learn's linear models, naive Bayes and MLPs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from sklearn import linear_model, naive_bayes, neural_network
from sklearn.base import is_classifier
from torch import Tensor

from xai_torch.data.features import Vocabulary
from xai_torch.models.arithmetic import Chain, alike
from xai_torch.models.dense import Affine, Dense, Levels, Numbers
from xai_torch.models.lowering.heads import Head, Inputs, Layers

_GENERALISED = (
    linear_model.PoissonRegressor,
    linear_model.GammaRegressor,
    linear_model.TweedieRegressor,
)
_NETS = (neural_network.MLPClassifier, neural_network.MLPRegressor)
_COUNTING = (naive_bayes.MultinomialNB, naive_bayes.ComplementNB, naive_bayes.BernoulliNB)
# Private bases are found through public classes. If one is renamed, its models run on the host.
_BASES = (linear_model.LinearRegression, linear_model.LogisticRegression, linear_model.SGDRegressor)
_LINEAR = tuple(
    base
    for kind in _BASES
    for base in kind.__mro__
    if base.__name__ in ("LinearModel", "LinearClassifierMixin", "BaseSGDRegressor")
)
_BAYES = (*_COUNTING, naive_bayes.GaussianNB, naive_bayes.CategoricalNB)
FAMILY = (*_LINEAR, *_GENERALISED, *_NETS, *_BAYES)
_BLOCK = 256


def read(estimator: Any) -> Head:
    if isinstance(estimator, naive_bayes.GaussianNB):
        return _gaussian(estimator)
    if isinstance(estimator, naive_bayes.CategoricalNB):
        return _categorical(estimator)
    if isinstance(estimator, _COUNTING):
        return _counting(estimator)
    inputs = [(j, ()) for j in range(estimator.n_features_in_)]
    kind = "logit" if is_classifier(estimator) else "value"
    if isinstance(estimator, _NETS):
        layers = Layers(estimator.coefs_, estimator.intercepts_, estimator.activation)
        link = "exp" if estimator.out_activation_ == "exp" else "identity"
        return Head(layers, inputs, kind, link)
    dense = estimator.coef_.toarray() if sparse.issparse(estimator.coef_) else estimator.coef_
    weight = np.atleast_2d(dense).T
    layers = Layers([weight], [np.zeros(weight.shape[1]) + estimator.intercept_])
    link = _linear_link(estimator, weight.shape[1])
    return Head(layers, inputs, "probability" if link.endswith("shares") else kind, link)


def _linear_link(estimator: Any, outputs: int) -> str:
    if isinstance(estimator, _GENERALISED):
        return "exp" if type(estimator._base_loss.link).__name__ == "LogLink" else "identity"
    if not hasattr(estimator, "predict_proba"):
        return "identity"
    if getattr(estimator, "loss", None) == "modified_huber":
        return "huber_shares"
    fits_each_class = isinstance(estimator, linear_model.SGDClassifier) or (
        getattr(estimator, "solver", None) == "liblinear"
        or getattr(estimator, "multi_class", None) == "ovr"
    )
    return "sigmoid_shares" if fits_each_class and outputs > 1 else "identity"


def _gaussian(model: Any) -> Head:
    # Each class has its own squared distances. Expanded, they would cancel at a tiny variance.
    means, variances = model.theta_.astype(np.float64), model.var_.astype(np.float64)
    inputs = [
        (j, (("add", -mean), ("square", 0.0)))
        for centre in means.tolist()
        for j, mean in enumerate(centre)
    ]
    weight = np.repeat(np.eye(len(means)), means.shape[1], 0) * (-0.5 / variances).reshape(-1, 1)
    return _bayes(
        inputs, weight, np.log(model.class_prior_) - np.log(2 * np.pi * variances).sum(1) / 2
    )


def _categorical(model: Any) -> Head:
    sizes = model.n_categories_.tolist()
    inputs = [
        (j, (("equals", float(level)),)) for j, size in enumerate(sizes) for level in range(size)
    ]
    head = _bayes(inputs, np.hstack(model.feature_log_prob_).T, model.class_log_prior_)
    known = {j: Vocabulary(tuple(range(size)), closed=True) for j, size in enumerate(sizes)}
    return replace(head, categories=known)


def _counting(model: Any) -> Head:
    weight, chain = model.feature_log_prob_, list[tuple[str, float]]()
    is_complement = isinstance(model, naive_bayes.ComplementNB)
    bias = np.zeros(len(weight)) if is_complement else model.class_log_prior_
    if isinstance(model, naive_bayes.BernoulliNB):
        absent = np.log1p(-np.exp(weight))
        weight, bias = weight - absent, bias + absent.sum(1)
        chain = [] if model.binarize is None else [("above", model.binarize)]
    return _bayes([(j, tuple(chain)) for j in range(weight.shape[1])], weight.T, bias)


def _bayes(inputs: Sequence[tuple[int, Chain]], weight: Any, bias: Any) -> Head:
    """From joint log-likelihoods: two classes' log-odds, or the log-probabilities of more."""
    if len(bias) == 2:
        return Head(Layers([np.diff(weight)], [np.diff(bias)]), inputs, "logit")
    return Head(Layers([weight], [bias]), inputs, "logit", "log_softmax")


def dense_model(layers: Layers, inputs: Inputs, link: str) -> Dense:
    """Layers over a model's own inputs, restated over the table's features."""
    weights = [_tensor(array) for array in layers.weights]
    biases = [_tensor(array) for array in layers.biases]
    is_category = inputs.counts[inputs.feature] > 0
    numbers = np.flatnonzero(~is_category)
    shares: list[Numbers | Levels] = []
    for kinds, constants, members in alike([inputs.chains[i] for i in numbers.tolist()]):
        features = torch.from_numpy(inputs.feature[numbers[members]])
        shares.append(Numbers(features, kinds, constants, weights[0][numbers[members].tolist()]))
    categories = np.unique(inputs.feature[is_category])
    if len(categories):
        columns = [np.flatnonzero(inputs.feature == j).tolist() for j in categories]
        table = torch.cat([_table(inputs, members, weights[0]) for members in columns])
        counts = torch.from_numpy(inputs.counts[categories])
        shares.append(Levels(torch.from_numpy(categories), counts, table))
    later = list(map(Affine, weights[1:], biases[1:]))
    return Dense(shares, biases[0], later, layers.activation, link)


def _table(inputs: Inputs, members: list[int], weight: Tensor) -> Tensor:
    """`[slots, outputs]` what each slot of one category adds to the first layer."""
    blocks = [members[start : start + _BLOCK] for start in range(0, len(members), _BLOCK)]
    return sum(
        (inputs.slot_values(block) @ weight[block] for block in blocks), weight.new_zeros(())
    )


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array, np.float64, order="C"))
