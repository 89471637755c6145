"""Renews the outputs and pictures of the pages that are named, such as `images`, or of all."""

import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from scripts.manual.examples import CUT, PAGES, ROOT, pictures_of, run_examples
from scripts.manual.screenshots import SCREENSHOTS, take_screenshots

PICTURES = ROOT / "docs" / "pictures"
MAX_WIDTH = 1100


def as_shown(printed: str, shown: str) -> str:
    """Return the new output, cut to the old one's length if that was cut."""
    lines = [line.rstrip() for line in printed.rstrip().splitlines()]
    old = shown.splitlines()
    if old and old[-1].strip() == CUT and len(lines) >= len(old):
        lines = [*lines[: len(old) - 1], CUT]
    return "\n".join(lines) + "\n"


def save_small(source: Path) -> None:
    picture = Image.open(source).convert("RGB")
    picture.thumbnail((MAX_WIDTH, picture.height), Image.Resampling.LANCZOS)
    # This method keeps a chart's few flat colours as they are.
    palette = picture.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    palette.save(PICTURES / source.name, optimize=True)


def redraw(page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    # Aside, since a page may write more than it shows.
    with TemporaryDirectory() as folder, chdir(folder):
        results = list(run_examples(text))
        if page.stem in SCREENSHOTS:
            take_screenshots(page.stem)
        for name in pictures_of(text):
            if Path(name).exists():
                save_small(Path(name))
    # From the end, so that the earlier positions hold.
    for example, printed in reversed(results):
        if example["shown"] is not None:
            start, end = example.span("shown")
            text = text[:start] + as_shown(printed, example["shown"]) + text[end:]
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    by_name = {page.stem: page for page in PAGES}
    if unknown := sorted(set(sys.argv[1:]) - set(by_name)):
        sys.exit(f"There is no page {unknown[0]!r}. The pages are: {', '.join(by_name)}.")
    for name in sys.argv[1:] or by_name:
        print(name, file=sys.stderr)
        redraw(by_name[name])
