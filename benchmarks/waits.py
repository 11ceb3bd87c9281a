"""Counts the launches and the waits of a guarded call and of a diagnosis, by the model's depth.

Run `python tests/gpu/simulator.py benchmarks/waits.py`.
"""

import gc
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock, patch

import mlx.core as mx
from failing import Case

import mlxnan
from mlxnan.core import progress
from mlxnan.monitor import policy

sys.path.append(str(Path(__file__).parents[1] / "tests" / "gpu"))
from simulator import counts_of

WORK = [
    ("training", "forward NaN", 128),
    ("checkpointed", "backward NaN", 128),
    ("inference", "overflow", 256),
]


def measure(case: Case) -> None:
    gc.collect()
    step = case.step(mlxnan.compile)
    mx.reset_peak_memory()
    # The history samples the state of the first calls, and then ever more seldom.
    healthy = min(counts_of(lambda: step(1.0)) for _ in range(6))
    with (
        patch.object(progress, "replaying", Mock()) as replays,
        patch.object(progress, "waiting"),
        patch.object(policy, "say"),
    ):

        def fail() -> None:
            with suppress(mlxnan.NonFiniteError):
                step(0.0)

        failing = counts_of(fail)
    cells = [f"{n:,}" for n in (case.layers, *healthy, replays.call_count, *failing)]
    print("|", case.work, "|", " | ".join(cells), "|", flush=True)


def main() -> None:
    columns = "primitives | scans | waits"
    print(f"| Step | Layers | Healthy: {columns} | Diagnosis: replays | {columns} |")
    for work, fault, hidden in WORK:
        for layers in 4, 12, 40:
            measure(Case(work, fault, layers, hidden, (1, 8)))


if __name__ == "__main__":
    main()
