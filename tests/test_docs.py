import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import xai_torch as xt
from scripts.manual.examples import CUT, EXAMPLE, PAGES, ROOT, SCREENSHOT, pictures_of, run_examples
from tests.costs import brief_training
from tests.samples import loans
from xai_torch.apps.cli import main


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


# Each page, something that it prints, and what it writes beside its pictures.
EXAMPLES = [
    ("README.md", "Enough on its own", ["audit/report.html"]),
    ("docs/tutorial.md", 'Would be "approved" with: debt', ["audit/report.html"]),
    ("docs/report.md", "L-2040", ["audit/report.html"]),
    ("docs/choosing.md", "[0.16 0.16]\nCalibrated weights: [0. 0.]", []),
    ("docs/migrating.md", "True\nall rows: 0% apart", []),
    ("docs/command-line.md", "Wrote xai-report", ["xai-report/report.html"]),
    ("docs/anova.md", "dose × age", ["nim.ckpt"]),
    ("docs/reasons.md", "In every reason", []),
    ("docs/proofs.md", "gives another decision (proved)", []),
    ("docs/recourse.md", "or: Would be", []),
    ("docs/shapley.md", "0.262  0.154     0.145   0.000", []),
    ("docs/gradients.md", "error of the integral", []),
    ("docs/faithfulness.md", "lower is better", []),
    ("docs/calibration.md", "With one change", []),
    ("docs/training.md", "100 [", ["logs/plain"]),
    ("docs/concepts.md", "carry more than their names say", []),
    ("docs/layers.md", "around that layer", []),
    ("docs/text.md", "[not] [bad]", ["sentence/report.html"]),
    ("docs/prompts.md", "raises each of its tokens", []),
    ("docs/corpus.md", "(not, bad)", []),
    ("docs/deployment.md", "Wrote 89 rows", ["wine-bundle/manifest.json", "answer.json"]),
    ("docs/rules.md", "internet == 'No' -> streaming == false", []),
    ("docs/players.md", "torch.Size([3, 5, 100, 1])", []),
    ("docs/images.md", "Decision: espresso", []),
    ("docs/sequences.md", "For the output at step 9", []),
    ("docs/distributions.md", "rows like the data's that meet it (exact)", []),
    ("docs/python.md", "stderr", []),
    ("docs/plots.md", "", []),
    ("docs/reason-table.md", "Income too low", []),
    ("docs/models.md", "False\nEnough on its own: income is missing", []),
]


# It calls a ResNet-18 some hundred times.
LONG = {"docs/images.md": pytest.mark.long}
# It downloads distilgpt2.
LONG["docs/prompts.md"] = pytest.mark.long
# It runs the whole demo.
LONG["docs/command-line.md"] = pytest.mark.long
# shap compiles its maskers.
LONG["docs/migrating.md"] = pytest.mark.long


def wording(text):
    """Its lines without their numbers, which in a trained net differ from one CPU to the next."""
    masked = re.sub(r"±|[-+]?\d[\d.,]*(e[-+]\d+)?", " ", text)
    return {" ".join(line.split()) for line in masked.splitlines()}


@pytest.mark.parametrize(
    ("page", "phrase", "written"),
    [
        pytest.param(*example, marks=LONG.get(example[0], ()), id=Path(example[0]).stem)
        for example in EXAMPLES
    ],
)
def test_examples_print_and_draw_what_their_page_shows(
    page, phrase, written, tmp_path, monkeypatch, request
):
    if page in ("docs/text.md", "docs/prompts.md", "docs/corpus.md"):
        request.getfixturevalue("distilbert")
    monkeypatch.chdir(tmp_path)
    text = (ROOT / page).read_text(encoding="utf-8")
    with brief_training():
        results = list(run_examples(text))
    for example, printed in results:
        stale = wording(example["shown"] or "") - wording(printed) - {CUT}
        assert not stale, f"Run `scripts/docs redraw {Path(page).stem}`."
    assert phrase in "".join(printed for _, printed in results)
    drawn = [name for name in pictures_of(text) if not name.startswith(SCREENSHOT)]
    assert all(Path(name).stat().st_size for name in written + drawn)


def test_no_other_page_has_an_example_that_is_not_run():
    assert {page for page in PAGES if EXAMPLE.search(page.read_text(encoding="utf-8"))} == {
        ROOT / page for page, _, _ in EXAMPLES
    }


def test_every_picture_is_shown_and_small():
    shown = {name for page in PAGES for name in pictures_of(page.read_text(encoding="utf-8"))}
    sizes = {path.name: path.stat().st_size for path in (ROOT / "docs/pictures").iterdir()}
    assert set(sizes) == shown
    assert max(sizes.values()) < 150_000


@brief_training()
def test_the_readmes_command_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, y = loans()
    frame.assign(risk=y).to_csv("loans.csv", index=False)
    (command,) = [block for block in blocks(PAGES[0], "sh") if block.startswith("xai-torch")]
    assert main(shlex.split(command)[1:]) == 0
    assert {path.name for path in Path("audit").iterdir()} == {
        "reasons.csv",
        "report.html",
        "results.json",
        "tensorboard",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_site_builds_with_every_public_name_and_loads_nothing_from_outside(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    pages = {page.name: page.read_text(encoding="utf-8") for page in tmp_path.glob("*.html")}
    documented = re.findall(r'<h3 id="xai_torch\.(\w+)"', pages["reference.html"])
    assert sorted(documented) == sorted(xt.__all__)
    outside = re.compile(r'<(?:script|link|img)[^>]* (?:src|href)="(?:https?:)?//')
    assert [name for name, page in pages.items() if outside.search(page)] == []
