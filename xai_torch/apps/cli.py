"""The `xai-torch` command."""

import io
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
from xai_torch.progress import status
from xai_torch.tables.files.options import Reading

_MISTAKE, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console may lack the letters of a column's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        parsed = _parser().parse_args((sys.argv[1:] if arguments is None else arguments) or ["--help"])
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
    options = Options(**_given(flags, Options), reading=Reading(**_given(flags, Reading)))
    folder = require_destination(flags.out)
    with status("Starting", options.progress):
        from xai_torch.apps import commands  # Only now, since it loads torch

    report = (
        commands.demo(options) if command == "demo" else commands.explain_file(Path(flags.data), flags.label, options)
    )
    with status("Writing the report", options.progress):
        page = report.save(folder)
    return f"{report}\n\nWrote {page}, with results.json and tensorboard/ beside it."


def _given(flags: Any, kind: type[Options | Reading]) -> dict[str, Any]:
    return {field.name: value for field in fields(kind) if (value := flags.get(field.name)) is not None}


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{message.rstrip('.')}. See `xai-torch --help` or `xai-torch explain --help`.")


def _parser() -> ArgumentParser:
    demo = _Parser(description="Explain a model of the breast cancer data that ships with scikit-learn.")
    explain = _Parser(description="Explain a model of a table in four ways, and write a report.")
    add = explain.add_argument
    add("data", type=str, help="A CSV, TSV, xlsx or Parquet file.")
    add("--label", type=str, required=True, metavar="COLUMN", help="The column that the model predicts.")
    add(
        "--model",
        type=str,
        metavar="FILE",
        help="Your model: an XGBoost, LightGBM, .skops, .pt2, joblib or pickle file, or package.module:factory.",
    )
    add("--teacher", choices=TEACHERS, help="The model to train if there is no --model; boosted unless given.")
    add("--trust", action="store_true", help="Load a --model file although it can run code.")
    add("--output", choices=("value", "logit", "probability"), help="What a --model module or function returns.")
    add("--classes", type=str, nargs="+", metavar="CLASS", help="The label's values in the order of --model's outputs.")
    add("--task", choices=("classification", "regression"), help="How to read the label; by its values unless given.")
    add("--drop", type=str, nargs="+", metavar="COLUMN", help="Columns to leave out.")
    add("--keep", type=str, nargs="+", metavar="COLUMN", help="Columns that only look like identifiers.")
    add("--categorical", type=str, nargs="+", metavar="COLUMN", help="Number columns to treat as categories.")
    add("--rules", type=str, metavar="FILE", help="Rules, one a line.")
    add("--fixed", type=str, nargs="+", metavar="COLUMN", help="Columns that a contrast may not change.")
    add("--rows", type=int, nargs="+", metavar="N", help="Rows to explain, from 0; five varied ones unless given.")
    add("--target", type=str, metavar="CLASS", help="The class to explain.")
    add("--methods", type=str, nargs="+", metavar="METHOD", help=f"Some of: {', '.join(METHODS)}.")
    add("--max-order", dest="max_order", type=int, metavar="N", help="The most features in a term; 2 unless given.")
    add("--config", action="config", help="A YAML file of these options.")
    add = explain.add_argument_group("Where the table file is ambiguous").add_argument
    add("--encoding", type=str, metavar="NAME", help="Such as cp1252 or utf-16; UTF-8 unless given.")
    add("--separator", type=str, metavar="CHARACTER", help="What separates the columns; `tab` for a tab.")
    add("--sheet", type=str, metavar="NAME", help="The workbook's sheet.")
    add("--skip", type=int, metavar="N", help="Lines above the table.")
    add("--header", type=bool, help="Whether the table's first line holds its names.")
    add("--footer", type=int, metavar="N", help="Last rows to leave out, such as totals.")
    add("--ragged", type=bool, help="Whether lines may leave out their last cells if those are empty.")
    add("--quotes", type=bool, help="Whether quotes enclose cells, or are ordinary characters.")
    add("--decimal", choices=(".", ","), metavar="MARK", help="The decimal mark: a point or a comma.")
    add("--day-first", dest="day_first", type=bool, help="Whether 01/02/2024 is in February.")
    add("--missing", type=str, nargs="+", metavar="TEXT", help="Further spellings of a missing value, such as -999.")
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
