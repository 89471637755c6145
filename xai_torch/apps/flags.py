"""The command line's flags."""

from typing import NoReturn

from jsonargparse import ArgumentParser

from xai_torch import __version__
from xai_torch.apps.options import BUNDLES_HOLD, METHODS, TEACHERS, Serving
from xai_torch.errors import InputError


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(
            f"{message.rstrip('.')}. See `xai-torch --help` or `xai-torch COMMAND --help`."
        )


def parser_of_commands() -> ArgumentParser:
    demo = _Parser(
        description="Explain a model of the breast cancer data that ships with scikit-learn."
    )
    explain = _Parser(description="Explain a model of a table in four ways, and write a report.")
    add = explain.add_argument
    add("data", type=str, help="A CSV, TSV, xlsx or Parquet file.")
    add(
        "--label",
        type=str,
        required=True,
        metavar="COLUMN",
        help="The column that the model predicts.",
    )
    _add_model(explain)
    add(
        "--teacher",
        choices=TEACHERS,
        help="The model to train if there is no --model; boosted unless given.",
    )
    add(
        "--classes",
        type=str,
        nargs="+",
        metavar="CLASS",
        help="The label's values in the order of --model's outputs.",
    )
    text = "Stop if the labels show that --model was trained on these rows or has its classes in another order."
    add("--check-labels", dest="check_labels", type=bool, default=True, help=text)
    add(
        "--task",
        choices=("classification", "regression"),
        help="How to read the label; by its values unless given.",
    )
    add("--drop", type=str, nargs="+", metavar="COLUMN", help="Columns to leave out.")
    add(
        "--keep",
        type=str,
        nargs="+",
        metavar="COLUMN",
        help="Columns that only look like identifiers.",
    )
    add(
        "--categorical",
        type=str,
        nargs="+",
        metavar="COLUMN",
        help="Number columns to treat as categories.",
    )
    add("--rules", type=str, metavar="FILE", help="Rules, one a line.")
    add(
        "--fixed",
        type=str,
        nargs="+",
        metavar="COLUMN",
        help="Columns that a contrast may not change.",
    )
    add(
        "--rows",
        type=int,
        nargs="+",
        metavar="N",
        help="Rows to explain, from 0; five varied ones unless given.",
    )
    add(
        "--target",
        type=str,
        metavar="CLASS",
        help="The class to explain; of a multi-label model, the output that --label is, from 0.",
    )
    add("--methods", type=str, nargs="+", metavar="METHOD", help=f"Some of: {', '.join(METHODS)}.")
    text = "The most features in a term; unless given, pairs, and larger terms where the model has them."
    add("--max-order", dest="max_order", type=int, metavar="N", help=text)
    add("--config", action="config", help="A YAML file of these options.")
    _add_reading(explain)
    for command in (demo, explain):
        command.add_argument(
            "--out", type=str, default="xai-report", metavar="DIR", help="Where to write."
        )
        text = f"Also save each method's explainer there, for `serve` and `batch`. {BUNDLES_HOLD}"
        command.add_argument("--bundles", type=str, metavar="DIR", help=text)
        _add_overwrite(command)
        text = "What a classifier's Shapley values add up to: its probability unless given, or its raw log-odds."
        command.add_argument("--scale", choices=("probability", "raw"), help=text)
        command.add_argument(
            "--device", type=str, default="cpu", help="A torch device, such as cuda."
        )
        command.add_argument(
            "--seed", type=int, default=0, help="For the split, the teacher and all draws."
        )
        command.add_argument(
            "--progress", type=bool, help="Show progress bars; in a terminal unless given."
        )

    parser = _Parser(
        prog="xai-torch",
        description="Explain a model in its own column names.",
        version=__version__,
    )
    commands = parser.add_subcommands(dest="command")
    for name, own in {
        "demo": demo,
        "explain": explain,
        "batch": _batch(),
        "serve": _serve(),
    }.items():
        commands.add_subcommand(name, own, help=own.description)
    return parser


def _batch() -> ArgumentParser:
    batch = _on_bundle(
        "Explain every row of a file. Run it again to resume, or under torchrun to share the work."
    )
    add = batch.add_argument
    add("data", type=str, help="A CSV, TSV, xlsx or Parquet file.")
    add("--out", type=str, required=True, metavar="FILE", help="A .csv or .parquet file.")
    add(
        "--keep",
        type=str,
        nargs="+",
        metavar="COLUMN",
        help="Columns to copy into the output, such as an id.",
    )
    add(
        "--chunk-rows",
        dest="chunk_rows",
        type=int,
        metavar="N",
        help="Rows that are explained and saved together.",
    )
    add("--restart", action="store_true", help="Discard an unfinished job for the same --out.")
    _add_overwrite(batch)
    add("--progress", type=bool, help="Show a progress bar; in a terminal unless given.")
    _add_reading(batch)
    return batch


def _serve() -> ArgumentParser:
    serve, usual = _on_bundle("Explain rows over HTTP."), Serving()
    serve.add_argument(
        "--host", type=str, default=usual.host, help="0.0.0.0 opens it to other machines."
    )
    text = "Holds a bearer token to require. XAI_TORCH_TOKEN may hold it instead."
    serve.add_argument("--token-file", dest="token_file", type=str, metavar="FILE", help=text)
    for name, text in {
        "port": "0 takes any free one.",
        "max_rows": "In one request.",
        "max_bytes": "In one request.",
        "cache_mb": "Memory for recent answers.",
        "window": "Recent rows that drift is measured on.",
    }.items():
        serve.add_argument(
            f"--{name.replace('_', '-')}",
            dest=name,
            type=int,
            default=getattr(usual, name),
            metavar="N",
            help=text,
        )
    return serve


def _on_bundle(description: str) -> ArgumentParser:
    command = _Parser(description=description)
    command.add_argument(
        "bundle", type=str, help="A folder from `xai-torch explain --bundles` or `xt.save`."
    )
    _add_model(command)
    command.add_argument("--device", type=str, default="cpu", help="A torch device, such as cuda.")
    command.add_argument("--config", action="config", help="A YAML file of these options.")
    return command


def _add_overwrite(command: ArgumentParser) -> None:
    text = "Replace a file that xai-torch did not write. Its own earlier output is replaced anyway."
    command.add_argument("--overwrite", type=bool, default=False, help=text)


def _add_model(command: ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--model",
        type=str,
        metavar="FILE",
        help="Your model: an XGBoost, LightGBM, .skops, .pt2, joblib or pickle file, or package.module:factory.",
    )
    add("--trust", action="store_true", help="Load a --model file although it can run code.")
    kinds = ("value", "logit", "probability", "multilabel", "multilabel_logit")
    add("--output", choices=kinds, help="What a --model module or function returns.")


def _add_reading(command: ArgumentParser) -> None:
    add = command.add_argument_group("Where the table file is ambiguous").add_argument
    add(
        "--encoding", type=str, metavar="NAME", help="Such as cp1252 or utf-16; UTF-8 unless given."
    )
    add(
        "--separator",
        type=str,
        metavar="CHARACTER",
        help="What separates the columns; `tab` for a tab.",
    )
    add("--sheet", type=str, metavar="NAME", help="The workbook's sheet.")
    add("--skip", type=int, metavar="N", help="Lines above the table.")
    add("--header", type=bool, help="Whether the table's first line holds its names.")
    add("--footer", type=int, metavar="N", help="Last rows to leave out, such as totals.")
    add(
        "--ragged",
        type=bool,
        help="Whether lines may leave out their last cells if those are empty.",
    )
    add("--quotes", type=bool, help="Whether quotes enclose cells, or are ordinary characters.")
    add(
        "--decimal",
        choices=(".", ","),
        metavar="MARK",
        help="The decimal mark: a point or a comma.",
    )
    add("--day-first", dest="day_first", type=bool, help="Whether 01/02/2024 is in February.")
    add(
        "--missing",
        type=str,
        nargs="+",
        metavar="TEXT",
        help="Further spellings of a missing value, such as -999.",
    )
