"""Nothing that scikit-learn has announced to remove is needed."""

import re
import runpy
from pathlib import Path

import sklearn
from sklearn import linear_model

import xai_torch as xt
from xai_torch.models.lowering import layers


def sources(package):
    paths = (
        path
        for path in Path(package.__file__).parent.rglob("*.py")
        if "tests" not in path.parts[-2:]
    )
    return [path.read_text(encoding="utf-8") for path in paths]


def test_no_deprecated_name_and_no_private_module_of_scikit_learn_is_named():
    definition = re.compile(r"^@deprecated\(.*?^(?:class|def) (\w+)", re.MULTILINE | re.DOTALL)
    deprecated = {name for text in sources(sklearn) for name in definition.findall(text)}
    ours = "\n".join(text for text in sources(xt) if "from sklearn" in text)
    assert {name for name in deprecated if re.search(rf"(\.|import .*\b){name}\b", ours)} == set()
    assert re.findall(r"(?:from|import) sklearn[\w.]*\._\w+", ours) == []


def test_linear_models_are_converted_without_the_passive_aggressive_ones(monkeypatch):
    for name in ("PassiveAggressiveRegressor", "PassiveAggressiveClassifier"):
        monkeypatch.delattr(linear_model, name, raising=False)
    family = runpy.run_path(layers.__file__)["FAMILY"]
    kinds = (
        linear_model.Ridge,
        linear_model.SGDRegressor,
        linear_model.Perceptron,
        linear_model.LogisticRegression,
    )
    assert all(issubclass(kind, family) for kind in kinds)
