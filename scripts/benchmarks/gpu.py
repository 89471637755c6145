"""Runs the device tests and the benchmark on CUDA, and prints a table for docs/devices.md."""

# The standard library alone, so that a missing GPU shows before anything is installed.
import argparse
import shutil
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_TESTS = ["tests/test_contract.py", "tests/test_devices.py", "tests/accelerators"]
_HEADER = ["Job", "CPU", "Device", "Speed-up", "Peer", "Ratio to it", "In the model", "Peak memory"]
_VERSION = "import sys, torch; torch.zeros(1, device=sys.argv[1]); print(torch.__version__)"

# By its job and its peer, a race's cells under their headings.
Races = dict[tuple[str, str], dict[str, str]]


def first_gpu() -> str | None:
    if shutil.which("nvidia-smi") is None:
        return None
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True)
    return None if found.returncode else next(iter(found.stdout.splitlines()), None)


def relayed(*command: str | Path) -> tuple[list[str], bool]:
    """A command's lines, which are shown on stderr as they come, and whether it succeeded."""
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", file=sys.stderr, flush=True)
            lines.append(line.strip())
    return lines, process.returncode == 0


def races_in(lines: list[str]) -> Races:
    """From what the benchmark prints. Its other tables have fewer columns."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    header = next((row for row in rows if row[:2] == ["Job", "Peer"]), None)
    if header is None:
        return {}
    races = [row for row in rows if len(row) == len(header) and row[0] not in ("Job", "---")]
    return {(row[0], row[1]): dict(zip(header, row, strict=True)) for row in races}


def seconds_in(duration: str) -> float:
    number, unit = duration.split()
    return float(number.replace(",", "")) / (1000 if unit == "ms" else 1)


def table(on_cpu: Races, on_device: Races) -> str:
    rows = [_HEADER, ["---"] * len(_HEADER)]
    for (job, peer), race in on_device.items():
        before = speed_up = ""
        if (job, peer) in on_cpu:
            before = on_cpu[job, peer]["Ours"]
            speed_up = f"{seconds_in(before) / seconds_in(race['Ours']):,.1f}×"
        measured = [race[name] for name in ("Ratio", "In the model", "Peak memory")]
        rows.append([job, before, race["Ours"], speed_up, peer, *measured])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="As for scripts/benchmark.")
    parser.add_argument("--data", help="Holds the public tables.")
    parser.add_argument("-k", default="", metavar="NAMES", help="Picks tests, as for pytest.")
    parser.add_argument(
        "--device", default="cuda", choices=["cuda", "cpu"], help="cpu only tries this command out."
    )
    flags = parser.parse_args()
    hardware = first_gpu() if flags.device == "cuda" else "the CPU"
    if hardware is None:
        sys.exit("There is no CUDA GPU here: nvidia-smi finds none. Nothing was run.")
    if subprocess.run([_ROOT / "scripts/setup", "dev"], stdout=sys.stderr).returncode:
        return 1
    version, works = relayed(_ROOT / ".venv/bin/python", "-c", _VERSION, flags.device)
    if not works:
        sys.exit(f"The torch in .venv cannot use {hardware}. Install a build for its driver.")

    device = f"--device={flags.device}"
    tests, passed = relayed(
        _ROOT / "scripts/test", "-q", "--long=all", device, "-k", flags.k, *_TESTS
    )
    benchmark = [
        _ROOT / "scripts/benchmark",
        *flags.jobs,
        *(["--data", flags.data] if flags.data else []),
    ]
    on_device, ran_on_device = relayed(*benchmark, device)
    on_cpu, ran_on_cpu = relayed(*benchmark, "--device=cpu")

    outcome = tests[-1].strip("= ") if tests else "did not run"
    print(f"On {hardware}, with torch {version[-1]}, beside one CPU thread. Tests: {outcome}.\n")
    print(table(races_in(on_cpu), races_in(on_device)))
    if not (ran_on_device and ran_on_cpu):
        print("\nSome jobs failed, and are missing above.")
    return 0 if passed and ran_on_device and ran_on_cpu else 1


if __name__ == "__main__":
    sys.exit(main())
