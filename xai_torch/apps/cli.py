"""The `xai-torch` command."""

import io
import sys
import warnings
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from xai_torch.apps.flags import parser_of_commands
from xai_torch.apps.options import BUNDLES_HOLD, Batching, Opening, Options, Serving
from xai_torch.apps.report_folder import require_report_folder
from xai_torch.errors import InputError, ModelError, printable, printable_lines
from xai_torch.io.tables.options import Reading
from xai_torch.progress import status

_MISTAKE, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console may lack the letters of a column's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        parsed = parser_of_commands().parse_args(
            (sys.argv[1:] if arguments is None else arguments) or ["--help"]
        )
        with warnings.catch_warnings(record=True) as caught:
            flags = parsed[parsed.command]
            if parsed.command == "serve":
                _serve(flags, caught)
            else:
                print(
                    printable_lines(
                        _batch(flags)
                        if parsed.command == "batch"
                        else _explain(parsed.command, flags)
                    )
                )
    except (InputError, ModelError) as error:
        print(f"xai-torch: {error}", file=sys.stderr)
        return _MISTAKE
    except KeyboardInterrupt:
        print("xai-torch: interrupted.", file=sys.stderr)
        return _INTERRUPTED
    # Held back until now, so that a mistake gets one message only.
    _show(caught)
    return 0


def _show(caught: list[warnings.WarningMessage]) -> None:
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        _warn(message)
    caught.clear()


def _warn(message: object, *_: object, **__: object) -> None:
    print(f"xai-torch: warning: {printable(message)}", file=sys.stderr)


def _explain(command: str, flags: Any) -> str:
    options = Options(**_given(flags, Options), reading=Reading(**_given(flags, Reading)))
    folder = require_report_folder(flags.out, flags.overwrite)
    with status("Starting", options.progress):
        # Only now, since they load torch
        from xai_torch.apps import commands
        from xai_torch.io.bundles.collection import require_collection_folder, save_collection

    bundles = None if flags.bundles is None else Path(flags.bundles).expanduser()
    if bundles is not None:
        require_collection_folder(bundles, options.chosen_methods, flags.overwrite)
    done = (
        commands.demo(options)
        if command == "demo"
        else commands.explain_file(Path(flags.data), flags.label, options)
    )
    with status("Writing the report", options.progress):
        page = done.report.save(folder, overwrite=flags.overwrite)
        lines = [
            str(done.report),
            "",
            f"Wrote {printable(page)}, with results.json and tensorboard/ beside it.",
        ]
        if bundles is not None:
            save_collection(bundles, done.report._explainers, done.unseen, flags.overwrite)
            lines.append(f"Wrote bundles to {printable(bundles)}. {BUNDLES_HOLD}")
    if any(folder.glob("bundles/*/manifest.json")):
        warnings.warn(
            f"{folder / 'bundles'} holds rows of a table. Move it away before you pass the report on.",
            stacklevel=1,
        )
    return "\n".join(lines)


def _batch(flags: Any) -> str:
    opening = Opening(**_given(flags, Opening))
    options = Batching(**_given(flags, Batching), reading=Reading(**_given(flags, Reading)))
    from xai_torch.apps.batch import job
    from xai_torch.io.bundles.opening import opened

    return job.run(partial(opened, opening), opening.device, options)


def _serve(flags: Any, caught: list[warnings.WarningMessage]) -> None:
    opening, options = Opening(**_given(flags, Opening)), Serving(**_given(flags, Serving))
    if absent := [
        name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None
    ]:
        raise InputError(
            f"The service needs {absent[0]}. In a clone, install it with `pip install '.[serve]'`."
        )
    from xai_torch.apps.service.server import serve
    from xai_torch.io.bundles.opening import opened

    bundle = opened(opening, opening.device)
    # A service has no end to hold them back for.
    _show(caught)
    warnings.showwarning = _warn
    serve(bundle, options)


def _given(
    flags: Any, kind: type[Options | Reading | Opening | Serving | Batching]
) -> dict[str, Any]:
    return {
        field.name: value for field in fields(kind) if (value := flags.get(field.name)) is not None
    }
