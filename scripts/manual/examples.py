"""The examples of the manual's pages.

A page's examples build on each other. A `text` block right after one shows what it prints; a last
line of `...` says that the rest is cut. A picture `pictures/NAME.png` is one that an example saves
as `NAME.png`.
"""

import io
import re
import shlex
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

from fastapi.testclient import TestClient

from xai_torch.apps.cli import main
from xai_torch.apps.service import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(
    # The other commands need a file of the reader's.
    r"```(?:python\n(?P<code>.*?)|sh\n(?P<commands>xai-torch (?:demo|\w+ wine-bundle).*?))```\n"
    r"(?:\n```text\n(?P<shown>.*?)```\n)?",
    re.DOTALL,
)
CUT = "..."
# The pictures that a browser takes have names that begin so.
SCREENSHOT = "report"


def run_examples(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Run a page's examples in the working folder, and yield each with what it printed."""
    names: dict[str, object] = {}
    for example in EXAMPLE.finditer(text):
        with redirect_stdout(io.StringIO()) as printed:
            if example["code"]:
                exec(example["code"], names)
            else:
                _run_commands(example["commands"])
        yield example, printed.getvalue()


def _run_commands(lines: str) -> None:
    """In this process: `serve` opens no port, and `curl` is answered by its app."""
    with patch.object(app, "serve") as serve:
        for line in lines.splitlines():
            match shlex.split(line, comments=True):
                case ["xai-torch", *arguments]:
                    assert main(arguments) == 0, line
                case ["curl", url, "-o", path, "--json", body]:
                    bundle, options = serve.call_args.args
                    headers = {"Content-Type": "application/json"}
                    with TestClient(app.app_of(bundle, options, None)) as client:
                        answer = client.post(f"http://{url}", content=body, headers=headers)
                    Path(path).write_bytes(answer.raise_for_status().content)
                case _:
                    raise ValueError(f"An example cannot run {line!r}.")


def pictures_of(text: str) -> list[str]:
    """Return the file names of the pictures that a page shows."""
    return re.findall(r"\]\((?:docs/)?pictures/([^)]+)\)", text)
