import os
from pathlib import Path

import pytest

from tests.explainers import METHODS


@pytest.fixture(params=METHODS.values(), ids=METHODS)
def method(request):
    return request.param


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("XAI_TORCH_DATA"):
        pytest.skip("XAI_TORCH_DATA does not name a folder of public tables")
    return Path(os.environ["XAI_TORCH_DATA"])
