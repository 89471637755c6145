"""The examples of the manual's pages.

A page's examples build on each other. A `text` block right after one shows what it prints; a last
line of `...` says that the rest is cut. A picture `pictures/NAME.png` is one that an example saves
as `NAME.png`.
"""

import io
import re
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from xai_torch.apps.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(
    # Of the commands, only the demo needs no file of the reader's.
    r"```(?:python\n(?P<code>.*?)|sh\nxai-torch demo\n)```\n(?:\n```text\n(?P<shown>.*?)```\n)?",
    re.DOTALL,
)
CUT = "..."
# The page whose pictures a browser takes. Their names begin so too.
SCREENSHOT = "report"


def run_examples(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Run a page's examples in the working folder, and yield each with what it printed."""
    names: dict[str, object] = {}
    for example in EXAMPLE.finditer(text):
        with redirect_stdout(io.StringIO()) as printed:
            if example["code"]:
                exec(example["code"], names)
            else:
                main(["demo"])
        yield example, printed.getvalue()


def pictures_of(text: str) -> list[str]:
    """Return the file names of the pictures that a page shows."""
    return re.findall(r"\]\((?:docs/)?pictures/([^)]+)\)", text)
