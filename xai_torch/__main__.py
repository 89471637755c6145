"""`python -m xai_torch` is the `xai-torch` command."""

import sys

from xai_torch.apps.cli import command

sys.exit(command())
