"""Ways to keep the default run short."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

import xai_torch as xt


def long(*values):
    """A case that runs only with `--long`."""
    return pytest.param(*values, marks=pytest.mark.long)


@contextmanager
def brief_training():
    """For tests of what is done with a surrogate, not of how close it is."""
    with patch.dict(xt.MetaANOVA.fit.__wrapped__.__kwdefaults__, steps=300):
        yield
