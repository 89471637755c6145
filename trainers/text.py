"""python -m trainers.text --config configs/sst2.yaml"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import xai_torch as xt
from trainers.run import Run, log_results, option, parsed, read_csv, require_columns, warm_then_cool


@dataclass(kw_only=True)
class Options(Run):
    data: str = option(
        "A CSV file. Its column `split` says train or dev; without one, a fifth is set aside."
    )
    text: str = option("The column of sentences.", "sentence")
    label: str = option("The column to predict.", "label")
    classes: list[str] | None = option("Names for the sorted labels.", None)
    model: str = option(
        "The name or folder of a Hugging Face model.", "distilbert/distilbert-base-uncased"
    )
    steps: int = option(
        "Training steps. With 0, a model that is trained already is explained as it is.", 600
    )
    batch_size: int = option("Sentences a step and process.", 32)
    learning_rate: float = option("The peak rate.", 5e-5)
    max_length: int = option("The most tokens that are read.", 128)
    examples: list[str] = option("Sentences that each get a report.", [])
    anova: dict[str, Any] = option(
        "Keywords of WordANOVA, as in --anova.min_count 5.", {}, [xt.WordANOVA]
    )


def load_classifier(name: str, **options: Any) -> tuple[Any, Any]:
    try:
        model = AutoModelForSequenceClassification.from_pretrained(name, **options)
        return model, AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise xt.InputError(
            f"Cannot load the model {name!r}: {str(error).splitlines()[0]}"
        ) from error


class FineTuning(pl.LightningModule):
    def __init__(self, model: Any, learning_rate: float) -> None:
        super().__init__()
        self.model, self.learning_rate = model, learning_rate

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss: Tensor = self.model(**batch).loss
        self.log("loss/label", loss)
        return loss

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return warm_then_cool(
            torch.optim.AdamW(self.parameters(), self.learning_rate), self.trainer
        )


def split(options: Options) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """Frames of `text` and class index `y` to train and to test on, and the classes."""
    # A sentence may well be "None" or "null".
    table = read_csv(options.data, converters={options.text: str})
    require_columns(table, options.data, [options.text, options.label])
    labels = table[options.label].astype("category")
    classes = options.classes or [str(label) for label in labels.cat.categories]
    if len(classes) != len(labels.cat.categories) or len(classes) < 2:
        raise xt.InputError(
            f"{options.label!r} has {len(labels.cat.categories)} labels. It needs two or more, "
            "and --classes as many."
        )
    frame = pd.DataFrame({"text": table[options.text], "y": labels.cat.codes.astype(int)})
    frame = frame[labels.notna()]
    if "split" in table:
        part = table["split"][frame.index]
        train, dev = frame[part == "train"], frame[part.isin(["dev", "validation"])]
    else:
        dev = frame.sample(frac=0.2, random_state=options.seed)
        train = frame.drop(dev.index)
    if not (len(train) and len(dev)):
        raise xt.InputError(
            f"{options.data} needs labelled rows to train on, and others to test on: the "
            "splits train and dev."
        )
    return train, dev, classes


def run(options: Options) -> None:
    """Fine-tune a text classifier, find the words and pairs that it uses, and explain examples."""
    pl.seed_everything(options.seed, verbose=False)
    train, dev, classes = split(options)
    new_head = {
        "id2label": dict(enumerate(classes)),
        "label2id": {name: i for i, name in enumerate(classes)},
        "ignore_mismatched_sizes": True,
        "problem_type": "single_label_classification",
    }
    model, tokenizer = load_classifier(options.model, **new_head if options.steps else {})
    if model.config.num_labels != len(classes):
        raise xt.InputError(
            f"The model has {model.config.num_labels} classes, and {options.data} has "
            f"{len(classes)}."
        )
    known = [str(model.config.id2label[i]).casefold() for i in range(len(classes))]
    folded = [name.casefold() for name in classes]
    if sorted(known) != sorted(folded):
        print(
            f"The labels {classes} are taken for the model's {known}. If not, rename them with "
            "--classes."
        )
    elif known != folded:
        dev = dev.assign(y=[known.index(folded[code]) for code in dev["y"]])
    if tokenizer.pad_token is None:
        tokenizer.pad_token, model.config.pad_token_id = tokenizer.eos_token, tokenizer.eos_token_id
    length = min(options.max_length, tokenizer.model_max_length)

    def collate(rows: list[tuple[str, int]]) -> dict[str, Tensor]:
        texts, labels = zip(*rows, strict=True)
        tokens = tokenizer(
            list(texts), padding=True, truncation=True, max_length=length, return_tensors="pt"
        )
        return {**tokens, "labels": torch.tensor(labels)}

    def batches(frame: pd.DataFrame, shuffle: bool) -> DataLoader[Any]:
        rows: Any = list(zip(frame["text"], frame["y"], strict=True))
        return DataLoader(rows, options.batch_size, shuffle, collate_fn=collate)

    out = Path(options.out)
    out.mkdir(parents=True, exist_ok=True)
    if options.steps:
        trainer = options.fit(
            "text", FineTuning(model, options.learning_rate), batches(train, True), options.steps
        )
    else:
        trainer = options.lightning("text")
    if not trainer.is_global_zero:
        return
    model.to(trainer.strategy.root_device)
    if options.steps:
        model.save_pretrained(out / "model")
        tokenizer.save_pretrained(out / "model")
    logits = []
    with torch.no_grad():
        for batch in batches(dev, False):
            inputs = {key: tensor.to(model.device) for key, tensor in batch.items()}
            logits.append(model(**inputs).logits.float().cpu())
    anova = xt.WordANOVA(model, tokenizer, train["text"], **{"max_length": length, **options.anova})
    screening, surrogate = anova.screen(), anova.fit(held_out=dev["text"])
    accuracy = float((torch.cat(logits).numpy().argmax(1) == dev["y"]).mean())
    simpler = float((surrogate.predict_proba(dev["text"]).argmax(1) == dev["y"]).mean())
    scores = {"dev_accuracy/model": accuracy, "dev_accuracy/surrogate": simpler}
    figures = {"words": xt.plot(screening), "surrogate": xt.plot(surrogate)}
    log_results(trainer, scores, figures)
    for name, figure in figures.items():
        figure.savefig(out / f"{name}.png")
    print(screening, surrogate, sep="\n")
    print(f"Dev accuracy: {accuracy:.3f}, and {simpler:.3f} for the surrogate.")
    for number, sentence in enumerate(options.examples):
        report = xt.explain_text(
            model, tokenizer, sentence, max_length=length, random_state=options.seed
        )
        print(f"\n{report}\nWrote {report.save(out / f'example_{number}')}.")


def main(arguments: Sequence[str] | None = None) -> None:
    with parsed(Options, run.__doc__, arguments) as options:
        run(options)


if __name__ == "__main__":
    main()
