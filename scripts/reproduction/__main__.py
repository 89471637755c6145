"""Prints the docs' results as Markdown tables."""

import argparse
import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from scripts.reproduction import (
    backgrounds,
    calibration,
    classes,
    concepts,
    distributions,
    faithfulness,
    functions,
    images,
    intervals,
    labels,
    layers,
    nets,
    pairs,
    reasons,
    scale,
    service,
    shapley,
    tables,
    text,
    training,
)
from scripts.reproduction.teachers import Lines

SYNTHETIC = {
    "auroc": functions.auroc,
    "losses": training.losses,
    "orders": functions.orders,
    "step": functions.steps,
    "tau": functions.taus,
    "bisection": scale.bisection,
    "minimum": reasons.minimum,
    "sampling": reasons.sampling,
    "proofs": reasons.proofs,
    "errors": shapley.errors,
    "recovery": shapley.recovery,
    "conditionals": distributions.conditionals,
    "precisions": distributions.precisions,
    "agreement": calibration.agreement,
    "image_reports": images.reports,
    "digits": concepts.digits,
    "leakage": concepts.leakage,
    "layers": layers.layers,
    "resnet": faithfulness.resnet,
    "sentences": text.sentences,
    "service": service.load,
}
REAL: dict[str, Callable[[Path], Lines]] = {
    "surrogates": tables.surrogates,
    "importance": tables.importance,
    "backgrounds": backgrounds.backgrounds,
    "msev": distributions.msev,
    "coverage": calibration.coverage,
    "fifths": intervals.fifths,
    "few": intervals.few_rows,
    "overconfidence": calibration.overconfidence,
    "classes": classes.several_classes,
    "printed": reasons.printed,
    "nets": nets.nets,
    "digit_reasons": images.digit_reasons,
    "labels": labels.labels,
    "callback": training.callback,
    "pairs": pairs.pairs,
    "faithfulness": faithfulness.digits,
    "corpus": text.corpus,
    "text_budget": text.text_budget,
}

parser = argparse.ArgumentParser("scripts/reproduce", description=__doc__)
parser.add_argument(
    "tables", nargs="*", metavar="TABLE", help=f"Some of: {', '.join([*SYNTHETIC, *REAL])}."
)
parser.add_argument(
    "--data", type=Path, default=os.environ.get("XAI_TORCH_DATA", "data"), help="The public tables."
)
flags = parser.parse_args()
names = flags.tables or [*SYNTHETIC, *REAL]
if unknown := [name for name in names if name not in SYNTHETIC and name not in REAL]:
    parser.error(f"there is no table {unknown[0]!r}. Choose from: {', '.join([*SYNTHETIC, *REAL])}")
if REAL.keys() & names and (absent := tables.absent_files(flags.data)):
    parser.error(
        f"{flags.data} lacks {', '.join(absent)}. Pass --data, or name some of: "
        f"{', '.join(SYNTHETIC)}"
    )

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="pytorch_lightning")
warnings.filterwarnings(
    "ignore", "These columns move together|Autograd cannot see|Stochastic Optimizer"
)
for name in names:
    print(f"\n## {name}\n", flush=True)
    for number, cells in enumerate(
        SYNTHETIC[name]() if name in SYNTHETIC else REAL[name](flags.data)
    ):
        print(
            "| "
            + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
            + " |"
        )
        print("|---" * len(cells) + "|\n" if number == 0 else "", end="", flush=True)
