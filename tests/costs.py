"""Ways to keep the default run short."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest


def long(*values):
    """A case that runs only with `--long`."""
    return pytest.param(*values, marks=pytest.mark.long)


@contextmanager
def brief_training():
    """For tests of what is done with a surrogate, not of how close it is."""
    with patch("xai_torch.nim.distillation.DEFAULT_STEPS", 300):
        yield
