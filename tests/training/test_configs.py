"""The trainers on images and on text, shortened, on data that is made here."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from PIL import Image

import xai_torch as xt
from tests.costs import long
from tests.text.models import sentences, tiny, truth, word_pieces
from tests.training.test_callback import curves
from trainers import concepts, images, text
from trainers.bottleneck import Bottleneck

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

CONFIGS = Path(__file__).parents[2] / "configs"
TWO = ["--trainer.accelerator", "cpu", "--trainer.devices", "2"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


@pytest.fixture
def celeba():
    """Each colour is an attribute, and red and green together make the label."""
    random, folder = np.random.default_rng(0), Path("data/celeba/images")
    folder.mkdir(parents=True)
    table = pd.DataFrame(
        random.choice([-1, 1], (200, 3)),
        [f"{i:06d}.jpg" for i in range(200)],
        ["Red", "Green", "Blue"],
    )
    for name, signs in table.iterrows():
        Image.fromarray(
            (100 + 60 * signs.to_numpy() + random.integers(50, size=(20, 16, 3))).astype(np.uint8)
        ).save(folder / name)
    table.assign(Smiling=table["Red"] * table["Green"]).to_csv("data/celeba/attributes.csv")
    hf.ResNetModel(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic")
    ).save_pretrained("resnet")
    short = [
        "--size",
        "[32, 32]",
        "--steps",
        "60",
        "--head_steps",
        "100",
        "--learning_rate",
        "0.02",
        "--batch_size",
        "16",
    ]
    return [
        "--config",
        str(CONFIGS / "celeba.yaml"),
        "--encoder",
        "resnet",
        *short,
        "--explain.methods",
        "[screening, shapley]",
    ]


@pytest.fixture
def sst2():
    texts = sentences(600)
    splits = ["train"] * 500 + ["dev"] * 100
    pd.DataFrame(
        {"sentence": texts, "label": (truth(texts) > 0).astype(int), "split": splits}
    ).to_csv("data/sst2.csv")
    # A narrower net with dropout gets stuck on some seeds.
    wide = {"hidden_size": 48, "intermediate_size": 48, "num_attention_heads": 4}
    model = tiny(
        initializer_range=0.1, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **wide
    )
    for part in (model.bert, word_pieces()):
        part.save_pretrained("bert")
    return [
        "--config",
        str(CONFIGS / "sst2.yaml"),
        "--model",
        "bert",
        "--learning_rate",
        "0.003",
        "--steps",
        "200",
    ]


def in_one_process(script, flags):
    script.main(flags)


def in_two_processes(script, flags):
    command = [sys.executable, "-m", script.__name__, *flags, *TWO]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"Accuracy on|Dev accuracy", done.stdout)) == 1


either_way = pytest.mark.parametrize("start", [in_one_process, long(in_two_processes)])


def ranked_pairs(folder):
    pairs = [
        candidate
        for candidate in json.loads(Path(folder, "results.json").read_text())["screening"][
            "candidates"
        ]
        if candidate["order"] == 2
    ]
    return sorted(pairs, key=lambda candidate: -candidate["score"])


@pytest.mark.long
def test_the_digits_task_shows_its_planted_pair():
    concepts.main(
        [
            "--config",
            str(CONFIGS / "digits.yaml"),
            "--steps",
            "400",
            "--head_steps",
            "500",
            "--explain.methods",
            "[screening]",
        ]
    )
    first, second, *_ = ranked_pairs("runs/digits")
    assert first["term"] == ["even0", "even1"] and first["score"] > 118 * second["score"]
    assert "interaction_strength/00_01_even0_×_even1" in curves("runs/digits/head/version_0")
    interventions = pd.read_csv("runs/digits/interventions.csv")
    assert interventions.groupby("policy").size().tolist() == [7, 7, 7]
    assert Path("runs/digits/concepts.png").stat().st_size


@either_way
@pytest.mark.long
def test_the_celeba_config_runs_and_resumes(celeba, start):
    start(concepts, celeba)
    before = Bottleneck.load_from_checkpoint("runs/celeba/head/last.ckpt").model
    concepts.main([*celeba, "--resume", "true", "--head_steps", "200"])
    after, logged = (
        Bottleneck.load_from_checkpoint("runs/celeba/head/last.ckpt").model,
        curves("runs/celeba/head/version_1"),
    )
    torch.testing.assert_close(after.encoder.state_dict(), before.encoder.state_dict())
    assert min(logged["loss/label"]) >= 100 and logged["test_accuracy/label"][200] > 0.9
    assert ranked_pairs("runs/celeba")[0]["term"] == ["Red", "Green"] and list(
        Path("runs/celeba").glob("image_*.png")
    )
    pretrained = hf.ResNetModel.from_pretrained("resnet").embedder.state_dict()
    torch.testing.assert_close(after.encoder[0][0][0].stages[0].state_dict(), pretrained)


def test_a_run_counted_in_epochs_learns_and_is_not_resumed_for_another_label(celeba, capsys):
    concepts.main(
        [
            *celeba,
            "--trainer.max_steps",
            "-1",
            "--trainer.max_epochs",
            "6",
            "--explain.methods",
            "[screening]",
        ]
    )
    assert max(curves("runs/celeba/head/version_0")["test_accuracy/concepts"].values()) > 0.9
    with pytest.raises(SystemExit, match="2"):
        concepts.main([*celeba, "--resume", "true", "--label", "Red"])
    assert "trained with --label Smiling" in capsys.readouterr().err


def test_deep_and_transparent_images_keep_their_contents():
    Image.fromarray(np.full((4, 4), 2**14, np.uint16)).save("deep.png")
    Image.fromarray(np.uint8(np.eye(4)[..., None] * [0, 0, 0, 255])).save("drawn.png")
    Path("table.csv").write_text("file;label;dark\ndeep.png;a;yes\ndrawn.png;b;no\nlost.png;a;no\n")
    data = images.folder(".", "table.csv", "label", [], (4, 4))
    np.testing.assert_allclose(data[0][0], 0.25, atol=1e-3)
    np.testing.assert_allclose(data[1][0][0], (1 - np.eye(4)) / 2, atol=0.01)
    assert data.attributes.tolist() == [[1], [-1]]


@pytest.mark.long
def test_joint_training_learns_concepts_and_label_together(celeba):
    concepts.main(
        [
            *celeba,
            "--schedule",
            "joint",
            "--encoder",
            "cnn",
            "--steps",
            "150",
            "--explain.methods",
            "[screening]",
        ]
    )
    logged = curves("runs/celeba/joint/version_0")
    assert min(logged["test_accuracy/label"][150], logged["test_accuracy/concepts"][150]) > 0.9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--images", "data"], "none of the files"),
        (["--label", "Sad"], "no column 'Sad'"),
        (["--explain.rules", "Bold > 0"], "no feature 'Bold'"),
        (["--trainer.precision", "foo"], "Lightning refuses"),
        (["--explain.rule", "x"], "--explain.rule"),
    ],
)
def test_a_mistake_ends_in_one_message(celeba, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        concepts.main([*celeba, *flags])
    assert message in capsys.readouterr().err


@either_way
@pytest.mark.long
def test_the_sst2_config_runs_and_resumes(sst2, capsys, start):
    start(text, [*sst2, "--steps", "100", "--examples", "[]"])
    text.main([*sst2, "--resume", "true"])
    logged = curves("runs/sst2/text/version_1")
    assert min(logged["loss/label"]) >= 100 and logged["dev_accuracy/model"][200] > 0.95
    assert Path("runs/sst2/example_0/report.html").exists()
    capsys.readouterr()
    text.main([*sst2, "--model", "runs/sst2/model", "--steps", "0", "--examples", "[]"])
    assert "beyond the two alone:\n  not × bad" in capsys.readouterr().out
    assert (
        xt.explain_text(*text.load_classifier("runs/sst2/model"), "bad")[0].decision == "negative"
    )


def test_no_config_goes_untested():
    assert {path.stem for path in CONFIGS.iterdir()} == {
        "abalone",
        "california",
        "german_credit",
        "f1_f10",
        "celeba",
        "digits",
        "sst2",
    }
