"""Word interactions of DistilBERT, fine-tuned on SST-2."""

from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

import xai_torch as xt
from scripts.reproduction.teachers import Lines
from trainers.text import load_classifier

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = ["the movie is not bad", "the film is never boring", "there is no fun here"]


@cache
def _classifier() -> tuple[Any, Any]:
    return load_classifier(MODEL)


def sentences() -> Lines:
    yield ["Sentence", "Top pair", "Its share", "Lead over the next", "Mean difference"]
    for sentence in SENTENCES:
        screening = xt.explain_text(*_classifier(), sentence).screening
        assert screening is not None
        top, second = (
            screening.to_frame().query("order == 2").nlargest(2, "score").to_dict("records")
        )
        lead = f"{top['score'] / second['score']:.0f}×"
        yield [
            sentence,
            " × ".join(top["term"]),
            f"{top['score']:.0%}",
            lead,
            f"{top['mean_difference']:+.1f}",
        ]


def corpus(folder: Path) -> Lines:
    table = pd.read_csv(folder / "sst2.csv")
    train, dev = (table[table["split"] == name] for name in ("train", "dev"))
    anova = xt.WordANOVA(*_classifier(), train["sentence"])
    screening = anova.screen()
    yield ["Pair", "Score", "Mean difference", "Sentences"]
    for pair in screening.to_frame().query("order == 2").head(5).to_dict("records"):
        score = f"{pair['score']:.0f} ± {pair['stderr']:.0f}"
        yield [" × ".join(pair["term"]), score, f"{pair['mean_difference']:+.1f}", pair["support"]]
    surrogate = anova.fit(held_out=dev["sentence"])
    accuracy = (surrogate.predict_proba(dev["sentence"]).argmax(1) == dev["label"]).mean()
    yield [
        f"{screening.evaluations:,} model calls",
        f"surrogate's dev accuracy {accuracy:.3f}",
        f"fidelity {surrogate.fidelity:.3f}",
        "",
    ]
