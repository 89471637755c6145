import re
import shlex
from pathlib import Path

import pytest

from tests.costs import brief_training
from tests.samples import loans
from xai_torch.apps.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


EXAMPLES = [
    ("README.md", "Enough on its own", ["audit/report.html", "shapley.png"]),
    ("docs/anova.md", "dose × age", ["shapes.png", "nim.ckpt"]),
    ("docs/reasons.md", "In every reason", []),
    ("docs/proofs.md", "gives another decision (proved)", ["proofs-region.png"]),
    ("docs/recourse.md", "or: Would be", ["options.png", "changes.png"]),
    ("docs/shapley.md", "are impossible", ["waterfall.png", "beeswarm.png", "comparison.png"]),
    ("docs/gradients.md", "error of the integral", ["gradients-digits.png"]),
    ("docs/faithfulness.md", "lower is better", ["faithfulness-curves.png"]),
    ("docs/calibration.md", "With one change", ["weights.png", "reliability.png"]),
    ("docs/training.md", "100 tensor", ["logs/plain"]),
    ("docs/concepts.md", "carry more than their names say", ["seven.png", "concepts-report.png"]),
    ("docs/layers.md", "around that layer", ["layers-channels.png"]),
    ("docs/text.md", "[not] [bad]", ["text.png", "sentence/report.html"]),
    ("docs/prompts.md", "raises each of its tokens", ["prompts-tokens.png"]),
    ("docs/corpus.md", "not × bad", []),
    ("docs/deployment.md", "Contributions to", ["wine-bundle/manifest.json"]),
    ("docs/rules.md", "internet == 'No' -> streaming == false", []),
    ("docs/players.md", "torch.Size([3, 5, 100, 1])", []),
    ("docs/images.md", "Decision: espresso", ["images-report.png", "images-superpixels.png"]),
    ("docs/sequences.md", "For the output at step 9", ["sequences-values.png"]),
    ("docs/distributions.md", "rows like the data's that meet it (exact)", []),
    ("docs/python.md", "stderr", ["row.png"]),
    ("docs/models.md", "False\nRow 0\nEnough on its own: income is missing", []),
]


# It calls a ResNet-18 some hundred times.
LONG = {"docs/images.md": pytest.mark.long}
# It downloads distilgpt2.
LONG["docs/prompts.md"] = pytest.mark.long


@pytest.mark.parametrize(
    ("page", "printed", "written"),
    [pytest.param(*example, marks=LONG.get(example[0], ())) for example in EXAMPLES],
)
def test_python_examples_run(page, printed, written, tmp_path, monkeypatch, capsys, request):
    if page in ("docs/text.md", "docs/prompts.md", "docs/corpus.md"):
        request.getfixturevalue("distilbert")
    monkeypatch.chdir(tmp_path)
    with brief_training():
        exec("\n".join(blocks(ROOT / page, "python")), {})
    assert printed in capsys.readouterr().out
    assert all(Path(name).stat().st_size for name in written)


def test_no_other_page_has_an_example_that_is_not_run():
    assert {page for page in PAGES if blocks(page, "python")} == {
        ROOT / page for page, _, _ in EXAMPLES
    }


@brief_training()
def test_the_readmes_command_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, y = loans()
    frame.assign(risk=y).to_csv("loans.csv", index=False)
    (command,) = [block for block in blocks(PAGES[0], "sh") if block.startswith("xai-torch")]
    assert main(shlex.split(command)[1:]) == 0
    assert {path.name for path in Path("audit").iterdir()} == {
        "report.html",
        "results.json",
        "tensorboard",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
