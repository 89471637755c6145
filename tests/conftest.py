import gc
import os
from pathlib import Path

import pytest
import torch

import xai_torch as xt
from tests.explainers import METHODS

TURNS = 8


def pytest_addoption(parser):
    text = f"'all', or a hexadecimal number that picks one in {TURNS} of the long tests"
    parser.addoption("--long", help=text)


def pytest_collection_modifyitems(config, items):
    turn = config.getoption("--long")
    if turn == "all":
        return
    long = [item for item in items if item.get_closest_marker("long")]
    chosen = long[int(turn, 16) % TURNS :: TURNS] if turn else []
    left_out = set(long) - set(chosen)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    # Otherwise every full collection walks all that was imported.
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    """A net's first weights must not depend on which tests ran before."""
    torch.default_generator.manual_seed(0)
    # Moved off the seed, or code that reseeds with 0 would seem to leave the generator alone.
    torch.rand(1)


@pytest.fixture(params=METHODS.values(), ids=METHODS)
def method(request):
    return request.param


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("XAI_TORCH_DATA"):
        pytest.skip("XAI_TORCH_DATA does not name a folder of public tables")
    return Path(os.environ["XAI_TORCH_DATA"])


@pytest.fixture(scope="session")
def distilbert():
    from scripts.reproduction.text import MODEL, load_classifier

    try:
        return load_classifier(MODEL)
    except xt.InputError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
