"""The command line, run in this process."""

from xai_torch.apps.cli import main


def run(command):
    """The exit status of `xai-torch COMMAND`."""
    return main(command.split())
