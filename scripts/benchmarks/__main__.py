"""Times each job beside its peer, once their answers agree, and prints Markdown tables."""

import argparse
import os
import subprocess
import sys
import warnings
from importlib import import_module
from pathlib import Path

from scripts.benchmarks.race import HEADER, Disagreement, Setting
from xai_torch import InputError
from xai_torch.models.placement import usable_device

RACES = {
    "report_values": "boosters",
    "exact_values": "boosters",
    "exact_pairs": "boosters",
    "catboost_values": "boosters",
    "forest_values": "boosters",
    "forward": "forward",
    "screening": "anova",
    "surrogate": "surrogate",
    "tree_proofs": "reasons",
    "forest_proofs": "reasons",
    "net_proofs": "nets",
    "tree_reasons": "reasons",
    "sampled_reasons": "reasons",
    "recourse": "recourse",
    "sampled_values": "shapley",
    "many_players": "shapley",
    "neighbour_values": "shapley",
    "image_values": "images",
    "calibrated": "calibration",
    "prompts": "prompts",
    "large_jobs": "large",
}
MODULES = {
    **RACES,
    "command": "command",
    "threads": "threads",
    "profiles": "profiles",
    "waits": "waits",
    "growth": "growth",
    "wide": "wide",
}


def show(cells: list[str], is_header: bool = False) -> None:
    print(
        "\n" * is_header
        + "| "
        + " | ".join(cells)
        + " |"
        + ("\n" + "|---" * len(cells) + "|") * is_header,
        flush=True,
    )


def run(job: str, flags: argparse.Namespace) -> int:
    warnings.simplefilter("ignore")
    lines = getattr(import_module(f"scripts.benchmarks.{MODULES[job]}"), job)(
        Setting(flags.device, flags.threads, flags.data)
    )
    if job in RACES and flags.alone == "first":
        show(HEADER, True)
    try:
        for number, line in enumerate(lines):
            show(line.line() if job in RACES else line, job not in RACES and number == 0)
    except (Disagreement, InputError) as error:
        print(f"{job} was not timed: {error}", file=sys.stderr)
        return 1
    return 0


def main() -> int:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"Some of: {', '.join(MODULES)}.")
    parser.add_argument(
        "--device", default="cpu", help="For our side, and for a net that a peer calls."
    )
    parser.add_argument("--threads", type=int, default=1, help="For both sides; 1 unless given.")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("XAI_TORCH_DATA", "data"),
        help="Holds the public tables.",
    )
    parser.add_argument("--alone", choices=["first", "later"], help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := [job for job in flags.jobs if job not in MODULES]:
        parser.error(f"there is no job {unknown[0]!r}. Choose from: {', '.join(MODULES)}")
    if flags.threads < 1:
        parser.error(f"--threads must be at least 1, not {flags.threads}")
    if flags.alone:
        return run(flags.jobs[0], flags)
    try:
        usable_device(flags.device)
    except InputError as error:
        parser.error(str(error))
    # A process for each job, so that its threads and its memory are its own.
    threads = dict.fromkeys(
        ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(flags.threads)
    )
    command = [
        sys.executable,
        "-m",
        "scripts.benchmarks",
        f"--device={flags.device}",
        f"--threads={flags.threads}",
        f"--data={flags.data}",
    ]
    jobs = [job for job in MODULES if job in (flags.jobs or MODULES)]
    runs = [
        subprocess.run(
            [*command, job, "--alone", "later" if i else "first"], env=os.environ | threads
        )
        for i, job in enumerate(jobs)
    ]
    return int(any(run.returncode for run in runs))


sys.exit(main())
