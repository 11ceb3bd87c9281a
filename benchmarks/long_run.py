"""Is memory flat over 20,000 guarded calls? Each mode runs in a process of its own.

Run `python benchmarks/long_run.py`.
"""

import gc
import multiprocessing
import os
import subprocess
import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from workloads import adam_step

import mlxnan
from mlxnan.compat import platform_name

WARM, CALLS, POISONED = 2_000, 20_000, 200
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "every=50": {"every": 50},
    "keep_inputs=False": {"keep_inputs": False},
    "strict=True": {"strict": True},
    f'on_nan="skip", 1 bad batch in {POISONED}': {"on_nan": "skip"},
    "inside watch": {},
}


def held() -> tuple[float, int, int]:
    """Resident MB, bytes of arrays, and Python objects."""
    gc.collect()
    resident = subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])
    return int(resident) / 1e3, mx.get_active_memory(), len(gc.get_objects())


def row(mode: str) -> str:
    warnings.filterwarnings("ignore", "\n")  # the report of the skip
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
    compile = partial(mlxnan.compile, **MODES[mode])
    with mlxnan.watch() if mode == "inside watch" else nullcontext():
        step = adam_step(model, lambda m, x, y: nn.losses.mse_loss(m(x), y), compile)
        for call in range(1, CALLS + 1):
            x, y = mx.random.normal((16, 32)), mx.random.normal((16, 1))
            step(x * mx.nan if "skip" in mode and call % POISONED == 1 else x, y)
            if call == WARM:
                early = held()
        late = held()
    cells = (f"{a:,.{d}f} to {b:,.{d}f}" for a, b, d in zip(early, late, (1, 0, 0), strict=True))
    return f"| {mode} | {' | '.join(cells)} |"


def main() -> None:
    print(f"{platform_name()}, from call {WARM:,} to call {CALLS:,}\n")
    print("| Mode | Resident MB | Array bytes | Python objects |")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for line in pool.imap(row, MODES):
            print(line, flush=True)


if __name__ == "__main__":
    main()
