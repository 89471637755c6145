"""What `help()` shows: every public member is documented, and its example runs."""

import doctest
import inspect
import re
from dataclasses import is_dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import xai_torch as xt
from tests.costs import brief_training
from tests.text.models import Planted, word_pieces


def members_of(name):
    """A public name, and the public methods and properties that the package gives it."""
    found = {name: getattr(xt, name)}
    for base in reversed(getattr(found[name], "__mro__", ())):
        if base.__module__.startswith("xai_torch."):
            for key, member in vars(base).items():
                member = getattr(member, "__func__", getattr(member, "func", member))
                is_public = key == "__call__" or not key.startswith("_")
                if is_public and (inspect.isfunction(member) or isinstance(member, property)):
                    found[f"{name}.{key}"] = member
    return found


MEMBERS = {key: member for name in xt.__all__ for key, member in members_of(name).items()}
EXAMPLES = {
    member.__doc__: key for key, member in MEMBERS.items() if ">>>" in (member.__doc__ or "")
}


# The other members of these classes are for the package's own methods, as their docstrings say.
ONLY_PUBLIC = {
    "BlackBox": "forward predict predict_proba",
    "Game": "__call__ outputs",
    "SameDecision": "",
    "Schema": "infer encode decode",
}


def is_for_users(owner, name):
    if owner in ONLY_PUBLIC:
        return name in ONLY_PUBLIC[owner].split()
    bases = [base for base in getattr(xt, owner).__mro__ if "xai_torch" not in base.__module__]
    # torch and Lightning call their own hooks.
    return name in ("forward", "log") or not any(name in vars(base) for base in bases)


def test_every_public_member_documents_its_arguments_and_what_it_returns():
    lacking = []
    for key, member in MEMBERS.items():
        owner, _, name = key.partition(".")
        if name and not is_for_users(owner, name):
            continue
        text = member.__doc__ or ""
        # Users are given boxes, schemas and results. They do not build them.
        is_given = is_dataclass(member) or key in ("BlackBox", "WordSurrogate")
        if isinstance(member, property) or is_given or key.endswith("Error"):
            wanted = []
        else:
            signature = inspect.signature(member)
            wanted = [one for one in signature.parameters if one not in ("self", "cls")]
            if inspect.isfunction(member) and signature.return_annotation is not None:
                wanted.append("Returns")
        lacking += [
            (key, word) for word in [r"\w+", *wanted] if not re.search(rf"\b{word}\b", text)
        ]
    assert lacking == []


@pytest.fixture(scope="module")
def names():
    random = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "age": random.integers(18, 70, 200),
            "income": random.uniform(10, 90, 200).round(1),
            "debt": random.uniform(0, 40, 200).round(1),
            "housing": pd.Categorical(random.choice(["own", "rent", "free"], 200)),
        }
    )
    y = (X["income"] - X["debt"] + random.normal(0, 10, 200) > 30).astype(int)
    encoder = make_column_transformer((OneHotEncoder(), ["housing"]), remainder="passthrough")
    model = make_pipeline(encoder, DecisionTreeClassifier(max_depth=4, random_state=0)).fit(X, y)
    modules = {"xt": xt, "torch": torch, "np": np, "pd": pd}
    text = {"classifier": Planted(), "tokenizer": word_pieces()}
    return {"X": X, "y": y, "model": model, **modules, **text}


@pytest.mark.parametrize("text", EXAMPLES, ids=EXAMPLES.values())
def test_an_example_prints_what_it_shows(text, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(text, dict(names), EXAMPLES[text], None, None)
    with brief_training():
        assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed
