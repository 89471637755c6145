"""MkDocs hooks, which fit Markdown that is written for GitHub into the site."""

from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name in ("README.md", "CHANGELOG.md"):
        # In the site they stand beside the pages, and not a folder above them.
        text = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    # GitHub needs a bar escaped in a table's code, and MkDocs would show the backslash.
    return markdown.replace("\\|", "|")
