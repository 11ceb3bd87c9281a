"""The time and the peak memory that `mlxnan.compile` adds to healthy steps.

Run `python benchmarks/guard.py`.
"""

import gc
import statistics
from collections.abc import Callable
from functools import partial

import mlx.core as mx
from timing import interleave, ratio
from workloads import Compile, Work, decoding, llama_training, mlp_training, wide_training

import mlxnan
from mlxnan.compat import platform_name

MODES: dict[str, Compile] = {
    "mx.compile": mx.compile,
    "mlxnan.compile": mlxnan.compile,
    "every=50": partial(mlxnan.compile, every=50),
    "keep_inputs=False": partial(mlxnan.compile, keep_inputs=False),
}
Build = Callable[[Compile], Work]
long_decoding = partial(decoding, length=81_920)


def time_row(name: str, build: Build, calls: int, rounds: int) -> str:
    plain, *others = interleave([build(compile) for compile in MODES.values()], calls, rounds)
    ratios = " | ".join(f"{ratio(times, plain):.2f}x" for times in others)
    return f"| {name} | {statistics.median(plain) * 1e3:.3g} ms | {ratios} |"


def peak(build: Build, compile: Compile) -> float:
    """In MB, over a few calls. `every=50` is then between two checks."""
    gc.collect()
    before = mx.get_active_memory()
    work = build(compile)
    work()
    mx.reset_peak_memory()
    for _ in range(3):
        work()
    return (mx.get_peak_memory() - before) / 1e6


def memory_row(name: str, build: Build) -> str:
    plain, *others = (peak(build, compile) for compile in MODES.values())
    cells = " | ".join(f"{mb:.0f} MB, {mb / plain:.2f}x" for mb in others)
    return f"| {name} | {plain:.0f} MB | {cells} |"


def main() -> None:
    print(platform_name())
    print(f"\n| Time | {' | '.join(MODES)} |")
    print(time_row("Adam step, llama", llama_training, calls=2, rounds=25), flush=True)
    print(time_row("Adam step, MLP", mlp_training, calls=50, rounds=301), flush=True)
    print(time_row("Decoding", decoding, calls=10, rounds=15), flush=True)
    print(time_row("Decoding, 10 times as long", long_decoding, calls=3, rounds=7), flush=True)
    print(f"\n| Peak memory | {' | '.join(MODES)} |")
    print(memory_row("Adam step, llama", llama_training), flush=True)
    print(memory_row("Adam step, MLP 1024-2048-1024, batch 1", wide_training), flush=True)
    print(memory_row("Decoding", decoding), flush=True)
    print(memory_row("Decoding, 10 times as long", long_decoding))


if __name__ == "__main__":
    main()
