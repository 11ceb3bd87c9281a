"""What a repeated skip costs, and a step after `on_nan="warn"` has let NaN into the weights.

Run `python benchmarks/skip.py`. Each figure is CPU time, over that of a healthy step beside it.
"""

import io
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext, redirect_stderr
from functools import partial
from typing import Any, Literal

import mlx.core as mx
import mlx.nn as nn
from workloads import Compile, adam_step, llama

import mlxnan

Step = Callable[[bool], object]  # takes whether the batch is bad
WAYS: dict[str, Compile] = {
    "eager, under watch": lambda step, **state: step,
    "compiled, under watch": lambda step, **state: mx.compile(step, **state),
    "mlxnan.compile": mlxnan.compile,
}


def masked_mean(losses: mx.array, mask: mx.array) -> mx.array:
    return (losses * mask).sum() / mask.sum()


def llama_step(compile: Compile) -> Step:
    def loss(model: nn.Module, tokens: mx.array, mask: mx.array) -> mx.array:
        return masked_mean(nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]), mask)

    step, tokens = adam_step(llama(), loss, compile), mx.random.randint(0, 512, (4, 65))
    return lambda is_bad: step(tokens, mx.full((4, 64), 0.0 if is_bad else 1.0))


def mlp_step(compile: Compile) -> Step:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
    step = adam_step(model, lambda m, x, mask: masked_mean((m(x) - 1) ** 2, mask), compile)
    x = mx.random.normal((16, 32))
    return lambda is_bad: step(x, mx.full((16, 1), 0.0 if is_bad else 1.0))


def seconds(step: Step, is_bad: bool) -> float:
    started = time.process_time()
    step(is_bad)
    return time.process_time() - started


def measure(
    make: Callable[[Compile], Step], way: str, on_nan: Literal["skip", "warn"], rounds: int
) -> tuple[float, float]:
    """Return the seconds of a healthy step, and of a repeated skip or a step with NaN weights."""
    is_a_guard = way == "mlxnan.compile"
    compile: Any = partial(WAYS[way], on_nan=on_nan) if is_a_guard else WAYS[way]
    with nullcontext() if is_a_guard else mlxnan.watch(on_nan):
        step = make(compile)
        healthy = [seconds(step, False) for _ in range(rounds + 2)][2:]
        step(True)  # which has the report
        if on_nan == "warn":
            return statistics.median(healthy), statistics.median(
                seconds(step, False) for _ in range(rounds)
            )
        # A skip leaves some work for the next step, so that is counted too.
        times = [[seconds(step, is_bad) for is_bad in (True, False, False)] for _ in range(rounds)]
    usual = statistics.median(last for _, _, last in times)
    return usual, statistics.median(bad + after for bad, after, _ in times) - usual


def main() -> None:
    warnings.simplefilter("ignore")
    print("| Step | Healthy | Healthy under skip | A repeated skip | NaN weights under warn |")
    for model, make, rounds in ("llama", llama_step, 5), ("small MLP", mlp_step, 41):
        for way in WAYS:
            with redirect_stderr(io.StringIO()):
                plain, ruined = measure(make, way, "warn", rounds)
                healthy, skip = measure(make, way, "skip", rounds)
            ratios = (f"{x:.2f}x" for x in (healthy / plain, skip / healthy, ruined / plain))
            print(f"| {model}, {way} | {plain * 1e3:.3g} ms | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
