"""Compiles seeded random ONNX models, and compares their results with ONNX Runtime's.

    python tools/fuzz.py [--seed FIRST] [--count N] [--workers N] [--folder FOLDER]
    python tools/fuzz.py --replay SEED

A seed that differs, is refused, crashes or hangs is reported, and its model and inputs are saved.
`--replay` prints one seed's model and checks it in this process, where a debugger can follow.
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from fuzzing.cases import Case, case_of
from workers import run_in_workers

TIMEOUT = 120  # seconds for one seed


def check(seed: int) -> None:
    case_of(seed).check()


def save(seed: int, folder: Path) -> None:
    case = case_of(seed)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(case.model, folder / "model.onnx")
    (folder / "target.txt").write_text(f"{case}\n")
    for number, feeds in enumerate(case.runs):
        np.savez(folder / f"inputs{number}.npz", **feeds)
        np.savez(
            folder / f"expected{number}.npz", **{y.name: y.arrays[number] for y in case.outputs}
        )


def saves(seed: int, folder: Path) -> bool:
    """In a process of its own, since making a case runs ONNX Runtime, which may be what crashed."""
    process = multiprocessing.get_context("fork").Process(target=save, args=(seed, folder))
    process.start()
    process.join(TIMEOUT)
    process.kill()
    return process.exitcode == 0


def replay(case: Case) -> None:
    print(onnx.helper.printable_graph(case.model.graph), case, sep="\n", flush=True)
    faulthandler.enable()
    case.check()
    print("It agrees.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="for what fails")
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    # These models share their tile functions, but would only crowd out the user's own.
    cache = tempfile.TemporaryDirectory()
    os.environ["KILN_CACHE"] = cache.name
    if options.replay is not None:
        replay(case_of(options.replay))
        return 0

    seeds = range(options.seed, options.seed + options.count)
    tests = {str(seed): partial(check, seed) for seed in seeds}
    counts = Counter[str]()
    for name, outcome in run_in_workers(tests, max(options.workers, 1), TIMEOUT):
        if outcome.kind == "passes":
            counts["passes"] += 1
        elif saves(int(name), options.folder / name):
            counts[outcome.kind] += 1
            print(
                f"Seed {name} {outcome.kind}: {outcome.detail}\n  Saved in {options.folder / name}"
            )
        else:
            counts["unmade"] += 1
            print(f"Seed {name} gives no model: {outcome.detail}")
        sys.stdout.flush()
    print(
        f"{counts['passes']} of {len(tests)} agree. Refused: {counts['refused']}."
        f" Different: {counts['differs']}. Crashed: {counts['crashes']}."
        f" Not made: {counts['unmade']}."
    )
    return int(counts["passes"] < len(tests))


if __name__ == "__main__":
    sys.exit(main())
