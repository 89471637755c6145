"""The `xai-torch` command."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import ArgumentParser

from xai_torch import __version__
from xai_torch.apps.destination import require_destination
from xai_torch.apps.options import METHODS, TEACHERS, Options
from xai_torch.errors import InputError, ModelError

_MISTAKE, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        parsed = _parser().parse_args(arguments)
        with warnings.catch_warnings(record=True) as caught:
            print(_run(parsed.command, parsed[parsed.command]))
    except (InputError, ModelError) as error:
        print(f"xai-torch: {error}", file=sys.stderr)
        return _MISTAKE
    except KeyboardInterrupt:
        print("xai-torch: interrupted.", file=sys.stderr)
        return _INTERRUPTED
    # Held back until now, so that a mistake gets one message only.
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"xai-torch: warning: {message}", file=sys.stderr)
    return 0


def _run(command: str, flags: Any) -> str:
    given = {field.name: flags.get(field.name) for field in fields(Options)}
    options = Options(**{name: value for name, value in given.items() if value is not None})
    folder = require_destination(flags.out)
    from xai_torch.apps import commands  # Only now, since it loads torch
    from xai_torch.progress import progress_bar

    report = (
        commands.demo(options) if command == "demo" else commands.explain_file(Path(flags.data), flags.label, options)
    )
    with progress_bar("Writing the report", 1, options.progress, "report", delay=0):
        page = report.save(folder)
    return f"{report}\n\nWrote {page}, with results.json and tensorboard/ beside it."


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{message.rstrip('.')}. See `xai-torch --help` or `xai-torch explain --help`.")


def _parser() -> ArgumentParser:
    demo = _Parser(description="Explain a model of the breast cancer data that ships with scikit-learn.")
    explain = _Parser(description="Explain a model of a table in four ways, and write a report.")
    add = explain.add_argument
    add("data", type=str, help="A CSV or TSV file with a header.")
    add("--label", type=str, required=True, metavar="COLUMN", help="The column that the model predicts.")
    add("--model", type=str, metavar="FILE", help="Your model: a joblib or pickle file, or package.module:factory.")
    add("--teacher", choices=TEACHERS, help="The model to train if there is no --model; boosted unless given.")
    add("--trust", action="store_true", help="Load a --model file although it can run code.")
    add("--output", choices=("value", "logit", "probability"), help="What a --model module or function returns.")
    add("--task", choices=("classification", "regression"), help="How to read the label; by its values unless given.")
    add("--drop", type=str, nargs="+", metavar="COLUMN", help="Columns to leave out.")
    add("--categorical", type=str, nargs="+", metavar="COLUMN", help="Number columns to treat as categories.")
    add("--rules", type=str, metavar="FILE", help="Rules, one a line.")
    add("--rows", type=int, nargs="+", metavar="N", help="Rows to explain, from 0; five varied ones unless given.")
    add("--target", type=str, metavar="CLASS", help="The class to explain.")
    add("--methods", type=str, nargs="+", metavar="METHOD", help=f"Some of: {', '.join(METHODS)}.")
    add("--config", action="config", help="A YAML file of these options.")
    for command in (demo, explain):
        command.add_argument("--out", type=str, default="xai-report", metavar="DIR", help="Where to write.")
        command.add_argument("--device", type=str, default="cpu", help="A torch device, such as cuda.")
        command.add_argument("--seed", type=int, default=0, help="For the split, the teacher and all draws.")
        command.add_argument("--progress", type=bool, help="Show progress bars; in a terminal unless given.")

    parser = _Parser(prog="xai-torch", description="Explain a model in its own column names.", version=__version__)
    commands = parser.add_subcommands(dest="command")
    commands.add_subcommand("demo", demo, help=demo.description)
    commands.add_subcommand("explain", explain, help=explain.description)
    return parser
