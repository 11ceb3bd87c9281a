"""The time and memory of a whole diagnosis, against an eager training step of the same model.

Run `python benchmarks/diagnosis.py`.
"""

import statistics
from collections.abc import Callable
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from timing import interleave, ratio
from workloads import Work, adam_step, llama, llama_training, next_token_loss

import mlxnan
from mlxnan.compat import platform_name

# Each is harmless when `level` is 1 and makes NaN when it is 0.
FAULTS: dict[str, Callable[[mx.array, mx.array], mx.array]] = {
    "forward NaN": lambda x, level: x * mx.log(mx.abs(x) + 3 * level - 1),
    "overflow, then NaN": lambda x, level: x * mx.exp(200 * (1 - level) * mx.abs(x)),
    "backward NaN": lambda x, level: x + mx.sqrt(mx.maximum(x, 0) + level),
}


class Faulty(nn.Module):
    def __init__(self, inner: nn.Module, fault: Callable[[mx.array], mx.array]) -> None:
        super().__init__()
        self.inner, self.fault = inner, fault

    def __call__(self, x: mx.array) -> mx.array:
        return self.inner(self.fault(x))


def failing_step(layers: int, fault: str) -> Work:
    model, now = llama(layers), {}
    layer = model.layers[layers // 2]
    layer.mlp = Faulty(layer.mlp, lambda x: FAULTS[fault](x, now["level"]))

    def loss(model: nn.Module, tokens: mx.array, level: mx.array) -> mx.array:
        now["level"] = level
        return next_token_loss(model, tokens)

    step = partial(adam_step(model, loss, mlxnan.compile), mx.random.randint(0, 512, (4, 65)))
    step(mx.array(1.0))

    def fail() -> None:
        try:
            step(mx.array(0.0))
        except mlxnan.NonFiniteError as error:
            assert error.report.origin.module == f"model.layers.{layers // 2}.mlp", error.report
        else:
            raise AssertionError("the planted fault raised no alarm")

    return fail


def uncompiled(function: Callable[..., mx.array], **captured: object) -> Callable[..., mx.array]:
    return function


def measured(work: Work, peaks: list[int]) -> Work:
    """Notes how far MLX's memory rises above what it holds already."""

    def run() -> None:
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        work()
        peaks.append(mx.get_peak_memory() - before)

    return run


def main() -> None:
    print(platform_name())
    print("\n| Fault | Layers | Eager step | Diagnosis | Ratio | Step's memory | Diagnosis's |")
    for layers, faults, rounds in (4, FAULTS, 3), (40, ["forward NaN"], 1):
        for fault in faults:
            rivals = [llama_training(uncompiled, llama(layers)), failing_step(layers, fault)]
            peaks: tuple[list[int], list[int]] = [], []
            step, diagnosis = interleave(list(map(measured, rivals, peaks)), calls=1, rounds=rounds)
            times = " | ".join(f"{statistics.median(t):.2f} s" for t in (step, diagnosis))
            memory = " | ".join(f"{max(own) / 1e6:,.0f} MB" for own in peaks)
            cells = fault, layers, times, f"{ratio(diagnosis, step):.0f}x", memory
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
