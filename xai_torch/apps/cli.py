"""The `xai-torch` command and its flags. Nothing heavy is imported, so `--help` is instant."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn, TextIO, TypeVar

from jsonargparse import ArgumentParser

from xai_torch.apps.options import (
    BUNDLES_HOLD,
    METHODS,
    TEACHERS,
    Batching,
    Opening,
    Options,
    Serving,
)
from xai_torch.apps.report_folder import require_report_folder
from xai_torch.errors import InputError, ModelError, printable, printable_lines
from xai_torch.io.tables import Reading
from xai_torch.progress import status
from xai_torch.version import VERSION

Kind = TypeVar("Kind", Options, Reading, Opening, Serving, Batching)
_MISTAKE = 2
_INTERRUPTED = 130
_PIPE_CLOSED = 141
_COLLECTOR_THRESHOLDS = 5000, 10, 100
_DATA = "A CSV, TSV, xlsx or Parquet file."
_PHRASES = "Your words for the table of reasons: a CSV with the columns feature, decision, phrase."


def command() -> int:
    """`main`, in a process of its own."""
    # The libraries make a million objects that live to the end, and the collector would go through
    # them again and again, and once more on the way out.
    gc.set_threshold(*_COLLECTOR_THRESHOLDS)
    try:
        return main()
    except BrokenPipeError:
        return _PIPE_CLOSED
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            _print("", stream, end="")
        gc.freeze()


def _print(text: str, stream: TextIO, end: str = "\n") -> None:
    """A reader that has left, as `head` does, is no failure of the work."""
    try:
        print(text, file=stream, end=end, flush=True)
    except BrokenPipeError:
        # Python would flush the stream once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console may lack the letters of a column's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        parsed = _parser().parse_args(arguments or ["--help"])
        flags = parsed[parsed.command]
        with warnings.catch_warnings(record=True) as caught:
            if parsed.command == "serve":
                _serve(flags, caught)
            elif parsed.command == "batch":
                _print(printable_lines(_batch(flags)), sys.stdout)
            else:
                _print(printable_lines(_explain(parsed.command, flags)), sys.stdout)
    except (InputError, ModelError) as error:
        _print(f"xai-torch: {error}", sys.stderr)
        return _MISTAKE
    except KeyboardInterrupt:
        _print("xai-torch: interrupted.", sys.stderr)
        return _INTERRUPTED
    # Held back until now, so that a mistake gets one message only.
    _show(caught)
    return 0


def _show(caught: list[warnings.WarningMessage]) -> None:
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        _warn(message)
    caught.clear()


def _warn(message: object, *_: object, **__: object) -> None:
    _print(f"xai-torch: warning: {printable(message)}", sys.stderr)


def _explain(command: str, flags: Any) -> str:
    options = _given(Options, flags, reading=_given(Reading, flags))
    folder = require_report_folder(flags.out, flags.overwrite)
    with status("Starting", options.progress):
        from xai_torch.apps import commands

    bundles = None if flags.bundles is None else Path(flags.bundles).expanduser()
    if bundles is not None:
        commands.require_bundles_folder(bundles, options.chosen_methods, flags.overwrite)
    if command == "demo":
        done = commands.demo(options)
    else:
        done = commands.explain_file(Path(flags.data), flags.label, options)
    with status("Writing the report", options.progress):
        page = printable(done.report.save(folder, overwrite=flags.overwrite))
        table = "" if done.report.reason_table is None else "reasons.csv, "
        text = f"{done.report}\n\nWrote {page}, with {table}results.json and tensorboard/"
        text += " beside it."
        if bundles is not None:
            commands.save_bundles(bundles, done, flags.overwrite)
            text += f"\nWrote bundles to {printable(bundles)}. {BUNDLES_HOLD}"
    if any(folder.glob("bundles/*/manifest.json")):
        advice = "Move it away before you pass the report on."
        warnings.warn(f"{folder / 'bundles'} holds rows of a table. {advice}", stacklevel=1)
    return text


def _batch(flags: Any) -> str:
    opening = _given(Opening, flags)
    options = _given(Batching, flags, reading=_given(Reading, flags))
    from xai_torch.apps import batch

    return batch.run(opening, options)


def _serve(flags: Any, caught: list[warnings.WarningMessage]) -> None:
    opening = _given(Opening, flags)
    options = _given(Serving, flags)
    for name in ("fastapi", "uvicorn", "prometheus_client"):
        if find_spec(name) is None:
            raise InputError(
                f"The service needs {name}. In a clone, install it with `pip install '.[serve]'`."
            )
    from xai_torch.apps.deployed import open_from_flags
    from xai_torch.apps.service.app import serve

    bundle = open_from_flags(opening, opening.device)
    # A service has no end to hold them back for.
    _show(caught)
    warnings.showwarning = _warn
    serve(bundle, options)


def _given(kind: type[Kind], flags: Any, **parts: Any) -> Kind:
    values = {field.name: flags.get(field.name) for field in fields(kind)} | parts
    return kind(**{name: value for name, value in values.items() if value is not None})


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(
            f"{message.rstrip('.')}. See `xai-torch --help` or `xai-torch COMMAND --help`."
        )

    def _check_value_key(self, action: Any, value: Any, *others: Any, **options: Any) -> Any:
        # A config's `rows: all` is a list of one, as `--rows all` is.
        if action.nargs == "+" and isinstance(value, str | int | float):
            value = [value]
        return super()._check_value_key(action, value, *others, **options)


class _Flags:
    """Adds flags by their usage, as in `--rows N ...`, to a parser or a group."""

    def __init__(self, parser: Any) -> None:
        self._parser = parser

    def __call__(self, usage: str, text: str, kind: Any = str, **options: Any) -> None:
        name, *values = usage.split()
        if name.startswith("--"):
            options["dest"] = name[2:].replace("-", "_")
        if values:
            options["metavar"] = values[0]
        if "..." in values:
            options["nargs"] = "+"
        if not options.keys() & {"choices", "action"}:
            options["type"] = kind
        self._parser.add_argument(name, help=text, **options)


def _parser() -> ArgumentParser:
    descriptions = {
        "demo": "Explain a model of the breast cancer data that ships with scikit-learn.",
        "explain": "Explain a model of a table in four ways, and write a report.",
        "batch": "Explain every row of a file. Run it again to resume, or under torchrun to share "
        "the work.",
        "serve": "Explain rows over HTTP.",
    }
    parsers = {name: _Parser(description=text) for name, text in descriptions.items()}
    _add_explain(_Flags(parsers["explain"]))
    for name in ("demo", "explain"):
        _add_report(_Flags(parsers[name]))
    for name in ("batch", "serve"):
        add = _Flags(parsers[name])
        add("bundle", "A folder from `xai-torch explain --bundles` or `xt.save`.")
        _add_model(add)
        (_add_batch if name == "batch" else _add_serve)(add)
    for name in ("explain", "batch"):
        _add_reading(_Flags(parsers[name].add_argument_group("Where the table file is ambiguous")))
    description = "Explain a model in its own column names."
    root = _Parser(prog="xai-torch", description=description, version=VERSION)
    commands = root.add_subcommands(dest="command")
    for name, parser in parsers.items():
        add = _Flags(parser)
        add("--device", "A torch device, such as cuda.", default="cpu")
        if name != "serve":
            text = "Replace a file that xai-torch did not write. Its own is replaced anyway."
            add("--overwrite", text, bool, default=False)
            add("--progress", "Show progress bars; in a terminal unless given.", bool)
        if name != "demo":
            parser.add_argument("--config", action="config", help="A YAML file of these options.")
        commands.add_subcommand(name, parser, help=parser.description)
    return root


def _add_explain(add: _Flags) -> None:
    add("data", _DATA)
    add("--label COLUMN", "The column that the model predicts.", required=True)
    _add_model(add)
    add("--teacher", "The model to train without --model; boosted unless given.", choices=TEACHERS)
    add("--classes CLASS ...", "The label's values in the order of --model's outputs.")
    text = "Stop if the labels show that --model was trained on these rows or has swapped classes."
    add("--check-labels", text, bool, default=True)
    tasks = ("classification", "regression")
    add("--task", "How to read the label; by its values unless given.", choices=tasks)
    add("--drop COLUMN ...", "Columns to leave out.")
    add("--keep COLUMN ...", "Columns that only look like identifiers.")
    add("--categorical COLUMN ...", "Number columns to treat as categories.")
    add("--rules FILE", "Rules, one a line.")
    add("--fixed COLUMN ...", "Columns that a contrast may not change.")
    text = "Rows to explain, from 0, or `all`; five varied ones unless given."
    add("--rows N ...", text, int | str)
    add("--id COLUMN", "The column that names the rows. The default model does not get it.")
    add("--cohorts COLUMN ...", "Columns to break the results down by, also dropped ones.")
    add("--phrases FILE", _PHRASES)
    text = "The class to explain; of a multi-label model, the output that --label is, from 0."
    add("--target CLASS", text)
    add("--methods METHOD ...", f"Some of: {', '.join(METHODS)}.")
    text = "What a regressor's intervals scale with; `constant` gives all rows one width."
    add("--difficulty", text, choices=("auto", "forest", "constant"), default="auto")
    text = "The most features in a term; unless given, pairs, and more where the model has them."
    add("--max-order N", text, int)
    add("--budget N", "Coalitions for a row's Shapley values. More narrow their errors.", int)


def _add_report(add: _Flags) -> None:
    add("--out DIR", "Where to write.", default="xai-report")
    text = "Also save each method's explainer there, for `serve` and `batch`."
    add("--bundles DIR", f"{text} {BUNDLES_HOLD}")
    text = (
        "What a classifier's Shapley values add up to: its probability unless given, or log-odds."
    )
    add("--scale", text, choices=("probability", "raw"))
    text = (
        "The probability from which a model of two classes decides for the second, in the model's "
        "order or else sorted."
    )
    add("--cutoff P", text, float)
    text = "Put the model in the page, for exact what-if answers. Its readers then have it."
    add("--embed-model", text, bool, default=False)
    add("--seed", "For the split, the default model and all draws.", int, default=0)


def _add_batch(add: _Flags) -> None:
    add("data", _DATA)
    add("--out FILE", "A .csv or .parquet file.", required=True)
    add("--id COLUMN", "The column that names the rows. It becomes the output's `id`.")
    add("--keep COLUMN ...", "Further columns to copy into the output.")
    text = "Write each row's decision, top four reasons and recourse, in place of the numbers."
    add("--reasons", text, action="store_true")
    add("--phrases FILE", _PHRASES)
    add("--fixed COLUMN ...", "Columns that the recourse may not change.")
    add("--recourse", "Whether to search for it, which takes the most time.", bool, default=True)
    add("--chunk-rows N", "Rows that are explained and saved together.", int)
    add("--restart", "Discard an unfinished job for the same --out.", action="store_true")


def _add_serve(add: _Flags) -> None:
    add("--host", "0.0.0.0 opens it to other machines.", default=Serving.host)
    add(
        "--token-file FILE", "Holds a bearer token to require. XAI_TORCH_TOKEN may hold it instead."
    )
    add("--port N", "0 takes any free one.", int, default=Serving.port)
    add("--max-rows N", "In one request.", int, default=Serving.max_rows)
    add("--max-bytes N", "In one request.", int, default=Serving.max_bytes)
    add("--cache-mb N", "Memory for recent answers.", int, default=Serving.cache_mb)
    add("--window N", "Recent rows that drift is measured on.", int, default=Serving.window)


def _add_model(add: _Flags) -> None:
    files = "an XGBoost, LightGBM, CatBoost, .onnx, .skops, .pt2, joblib or pickle file"
    add("--model FILE", f"Your model: {files}, or package.module:factory.")
    add("--trust", "Load a --model file although it can run code.", action="store_true")
    kinds = ("value", "logit", "probability", "multilabel", "multilabel_logit")
    add("--output", "What a --model module or function returns.", choices=kinds)


def _add_reading(add: _Flags) -> None:
    add("--encoding NAME", "Such as cp1252 or utf-16; UTF-8 unless given.")
    add("--separator CHARACTER", "What separates the columns; `tab` for a tab.")
    add("--sheet NAME", "The workbook's sheet.")
    add("--skip N", "Lines above the table.", int)
    add("--header", "Whether the table's first line holds its names.", bool)
    add("--footer N", "Last rows to leave out, such as totals.", int)
    add("--ragged", "Whether lines may leave out their last cells if those are empty.", bool)
    add("--quotes", "Whether quotes enclose cells, or are ordinary characters.", bool)
    add("--decimal MARK", "The decimal separator: a point or a comma.", choices=(".", ","))
    add("--day-first", "Whether 01/02/2024 is in February.", bool)
    add("--missing TEXT ...", "Further spellings of a missing value, such as -999.")
