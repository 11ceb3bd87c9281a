"""What following the loss and holding the last steps adds to a healthy training step.

Run `python benchmarks/history.py`.
"""

import statistics
import time
from contextlib import nullcontext
from unittest import mock

import mlx.core as mx
from workloads import Compile, Work, mlp_training, wide_training

import mlxnan
from mlxnan.history.call_training import CallTraining
from mlxnan.history.evaluation_training import EvaluationTraining

MODES: dict[str, tuple[Compile, type]] = {
    "mlxnan.compile": (mlxnan.compile, CallTraining),
    "compiled, under watch": (lambda step, **state: mx.compile(step, **state), EvaluationTraining),
    "eager, under watch": (lambda step, **state: step, EvaluationTraining),
}


def measure(work: Work, log: type, is_on: bool, calls: int) -> tuple[float, float]:
    """Return the CPU seconds of a call, and the peak memory in MB."""
    with nullcontext() if is_on else mock.patch.object(log, "note", lambda *args: False):
        for _ in range(3):
            work()
        mx.reset_peak_memory()
        started = time.process_time()
        for _ in range(calls):
            work()
        return (time.process_time() - started) / calls, mx.get_peak_memory() / 1e6


def main() -> None:
    print("| Step | Without | With | Wide MLP, without | With |")
    for name, (compile, log) in MODES.items():
        with mlxnan.watch() if log is EvaluationTraining else nullcontext():
            work = mlp_training(compile)
            rounds = [[measure(work, log, on, 20)[0] for on in (False, True)] for _ in range(30)]
            work = wide_training(compile)
            off, on = (measure(work, log, on, 3)[1] for on in (False, True))
        plain = statistics.median(without for without, _ in rounds) * 1e3
        ratio = statistics.median(b / a for a, b in rounds)
        print(f"| {name} | {plain:.2g} ms | {ratio:.2f}x | {off:.0f} MB | {on:.0f} MB |")


if __name__ == "__main__":
    main()
