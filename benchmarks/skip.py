"""What a repeated skip costs, and a step after `on_nan="warn"` has let NaN into the weights.

Run `python benchmarks/skip.py`. Each figure is CPU time, over that of a healthy step beside it.
"""

import gc
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Literal

import mlx.core as mx
import mlx.nn as nn
from workloads import Compile, adam_step, llama, wide_training

import mlxnan

Step = Callable[[bool], object]  # takes whether the batch is bad
Make = Callable[[Compile], Step]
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


def seconds(step: Step, *batches: bool) -> float:
    started = time.process_time()
    for is_bad in batches:
        step(is_bad)
    return time.process_time() - started


def watched(way: str, on_nan: Literal["skip", "warn"]) -> AbstractContextManager[None]:
    return nullcontext() if way == "mlxnan.compile" else mlxnan.watch(on_nan)


def compiler(way: str, on_nan: str) -> Compile:
    return partial(WAYS[way], on_nan=on_nan) if way == "mlxnan.compile" else WAYS[way]


def skipping(make: Make, way: str, rounds: int) -> tuple[float, float]:
    """Return the seconds of a healthy step under "skip", and the ratio of a repeated skip."""
    with watched(way, "skip"):
        step = make(compiler(way, "skip"))
        seconds(step, False, True, False)  # with the report
        # A skip leaves some work for the next step, so that is counted too.
        times = [(seconds(step, False), seconds(step, True, False)) for _ in range(rounds)]
    return statistics.median(t for t, _ in times), statistics.median(b / t - 1 for t, b in times)


def ruined(make: Make, way: str, rounds: int) -> float:
    """Return the ratio of a step with NaN weights, under "warn"."""
    with watched(way, "warn"):
        steps = make(compiler(way, "warn")), make(compiler(way, "warn"))
        seconds(steps[0], False, False)
        seconds(steps[1], False, True, False)
        times = [[seconds(step, False) for step in steps] for _ in range(rounds)]
    return statistics.median(bad / good for good, bad in times)


def following(make: Make, way: str, rounds: int) -> float:
    """Return the ratio of a healthy step under "skip" to one under "warn"."""

    def measured(step: Step, on_nan: Literal["skip", "warn"]) -> float:
        with watched(way, on_nan):
            step(False)
            return seconds(step, False)

    with watched(way, "warn"):
        plain, followed = make(compiler(way, "warn")), make(compiler(way, "skip"))
    return statistics.median(
        measured(followed, "skip") / measured(plain, "warn") for _ in range(rounds)
    )


def peak(way: str, on_nan: Literal["skip", "warn"]) -> float:
    """Return the peak MB of healthy steps whose state outweighs their activations."""
    gc.collect()
    with watched(way, on_nan):
        work = wide_training(compiler(way, on_nan))
        mx.reset_peak_memory()
        for _ in range(4):
            work()
        return float(mx.get_peak_memory() / 1e6)


def main() -> None:
    warnings.simplefilter("ignore")
    print("| Step | Healthy | Against warn | A repeated skip | NaN weights under warn |")
    for model, make, rounds in ("llama", llama_step, 5), ("small MLP", mlp_step, 41):
        for way in WAYS:
            (healthy, skip), more = skipping(make, way, rounds), following(make, way, rounds)
            ratios = " | ".join(f"{x:.2f}x" for x in (more, skip, ruined(make, way, rounds)))
            print(f"| {model}, {way} | {healthy * 1e3:.3g} ms | {ratios} |", flush=True)
    for way in WAYS:
        print(f"{way}: {peak(way, 'warn'):.0f} MB under warn, {peak(way, 'skip'):.0f} under skip")


if __name__ == "__main__":
    main()
