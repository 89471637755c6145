"""scikit-learn's linear models, naive Bayes and MLPs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import linear_model, naive_bayes, neural_network
from sklearn.base import is_classifier

from xai_torch.data.features import Vocabulary
from xai_torch.models.arithmetic import Chain
from xai_torch.models.lowering.heads import Head, Layers

_GENERALISED = (
    linear_model.PoissonRegressor,
    linear_model.GammaRegressor,
    linear_model.TweedieRegressor,
)
_NETS = (neural_network.MLPClassifier, neural_network.MLPRegressor)
_COUNTING = (naive_bayes.MultinomialNB, naive_bayes.ComplementNB, naive_bayes.BernoulliNB)
# Private bases are found through public classes. If one is renamed, its models run on the host and the rest still work.
_LINEAR = tuple(
    base
    for kind in (
        linear_model.LinearRegression,
        linear_model.LogisticRegression,
        linear_model.SGDRegressor,
    )
    for base in kind.__mro__
    if base.__name__ in ("LinearModel", "LinearClassifierMixin", "BaseSGDRegressor")
)
FAMILY = (
    *_LINEAR,
    *_GENERALISED,
    *_NETS,
    *_COUNTING,
    naive_bayes.GaussianNB,
    naive_bayes.CategoricalNB,
)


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
        return Head(
            layers, inputs, kind, "exp" if estimator.out_activation_ == "exp" else "identity"
        )
    weight = np.atleast_2d(
        estimator.coef_.toarray() if sparse.issparse(estimator.coef_) else estimator.coef_
    ).T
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
    # Each class has its own squared distances: expanding them would cancel badly where a variance is tiny.
    means, variances = model.theta_.astype(np.float64), model.var_.astype(np.float64)
    inputs = [
        (j, (("add", -mean), ("square", 0.0)))
        for own in means.tolist()
        for j, mean in enumerate(own)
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
    return replace(
        head,
        categories={j: Vocabulary(tuple(range(size)), closed=True) for j, size in enumerate(sizes)},
    )


def _counting(model: Any) -> Head:
    weight, chain = model.feature_log_prob_, list[tuple[str, float]]()
    bias = (
        np.zeros(len(weight))
        if isinstance(model, naive_bayes.ComplementNB)
        else model.class_log_prior_
    )
    if isinstance(model, naive_bayes.BernoulliNB):
        absent = np.log1p(-np.exp(weight))
        weight, bias = weight - absent, bias + absent.sum(1)
        chain = [] if model.binarize is None else [("above", model.binarize)]
    return _bayes([(j, tuple(chain)) for j in range(weight.shape[1])], weight.T, bias)


def _bayes(inputs: Sequence[tuple[int, Chain]], weight: Any, bias: Any) -> Head:
    """From joint log-likelihoods: the log-odds of two classes, or the log-probabilities of more."""
    if len(bias) == 2:
        return Head(Layers([np.diff(weight)], [np.diff(bias)]), inputs, "logit")
    return Head(Layers([weight], [bias]), inputs, "logit", "log_softmax")
