"""The time and memory of a diagnosis, against a healthy step of the same model under `mx.compile`.

Run `python benchmarks/diagnosis.py`. `--profile` adds a line for each stage.
"""

import argparse
import gc
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from unittest.mock import patch

import mlx.core as mx
from failing import Case
from workloads import Compile

import mlxnan
from mlxnan.compat import platform_name
from mlxnan.core import progress
from mlxnan.monitor import policy

ACTIVATIONS, WEIGHTS = (8, 32, (8, 64)), (4, 256, (1, 16))
CASES = [
    Case("training", "forward NaN", *ACTIVATIONS),
    Case("training", "NaN in one row", *ACTIVATIONS),
    Case("training", "backward NaN", *ACTIVATIONS),
    Case("checkpointed", "forward NaN", *ACTIVATIONS),
    Case("inference", "overflow", *ACTIVATIONS),
    Case("training", "forward NaN", *WEIGHTS),
    Case("inference", "overflow", *WEIGHTS),
]
SHOWN, SEARCHING = "the origin is shown", "searching for the origin"


def ten_times(case: Case) -> Case:
    """Ten times the rows of the batch, or ten times the weights, whichever fill the memory."""
    if case.hidden == WEIGHTS[1]:
        return replace(case, layers=10, hidden=512)
    return replace(case, batch=(10 * case.batch[0], case.batch[1]))


def healthy(case: Case, compile: Compile) -> tuple[Callable[[float], object], float, int]:
    """Return a step, and the CPU time and the peak memory of its second call."""
    gc.collect()
    step = case.step(compile)
    step(1.0)
    mx.reset_peak_memory()
    start = time.process_time()
    step(1.0)
    return step, time.process_time() - start, mx.get_peak_memory()


def stages(case: Case, step: Callable[[float], object]) -> list[tuple[str, float, int]]:
    """Fail, and return the CPU time and the peak so far at the start of each stage."""
    found = []

    def note(stage: str) -> None:
        found.append((stage, time.process_time(), mx.get_peak_memory()))

    with patch.object(progress, "stage", note), patch.object(policy, "say", lambda _: note(SHOWN)):
        try:
            step(0.0)
        except mlxnan.NonFiniteError as error:
            note("done")
            assert f"layers.{case.layers // 2}." in error.report.origin.module, error.report
            return found
    raise AssertionError("the planted fault raised no alarm")


def measure(case: Case, profile: bool) -> None:
    seconds, peak = healthy(case, mx.compile)[1:]
    step, _, guarded = healthy(case, mlxnan.compile)
    found = stages(case, step)
    names, start = [name for name, _, _ in found], found[0][1]
    searched = next(each for each in found[names.index(SEARCHING) + 1 :] if each[0] != SHOWN)
    cells = [
        f"{case.work}, {case.layers} x {case.hidden}, batch {case.batch[0]} x {case.batch[1]}",
        case.fault,
        f"{seconds:.2f} s, {peak / 1e6:,.0f} MB",
        *(f"{(at - start) / seconds:.1f}" for _, at, _ in (found[names.index(SHOWN)], found[-1])),
        *(f"{size / peak:.2f}x" for size in (guarded, searched[2], found[-1][2])),
    ]
    print("|", " | ".join(cells), "|", flush=True)
    for (name, began, _), (_, ended, size) in pairwise(found if profile else ()):
        print(f"    {name:36} {(ended - began) / seconds:5.1f} steps, peak {size / peak:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), metavar="N")
    options = parser.parse_args()
    print(platform_name())
    print("\n| Step | Fault | Healthy | Steps to: origin | report | Peak: guard | search | all |")
    for case in (CASES[n] for n in options.cases):
        for sized in case, ten_times(case):
            measure(sized, options.profile)


if __name__ == "__main__":
    main()
