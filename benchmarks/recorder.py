"""What `watch` costs where Python is the cost: generation with a tiny llama, and entering a block.

Run `python benchmarks/recorder.py`, with `--profile` for where the time goes.
"""

import argparse
import cProfile
import pstats
import statistics
import time
from contextlib import nullcontext
from functools import partial

import mlx.core as mx
from mlx_lm.generate import generate_step
from timing import ratio
from workloads import llama

import mlxnan
from mlxnan.compat import platform_name

WAYS = {"plain": nullcontext, "watch": mlxnan.watch, "no": partial(mlxnan.watch, strict=False)}


def generation(model, block, tokens, clock):
    """The time of the tokens after the first, without that of entering the block."""
    with block():
        steps = generate_step(mx.arange(4), model, max_tokens=tokens + 1)
        next(steps)
        start = clock()
        list(steps)
        return (clock() - start) / tokens


def generation_row(layers, rounds, clock):
    model, tokens = llama(layers, hidden=16), 240 // layers + 4
    times = [
        [generation(model, way, tokens, clock) for way in WAYS.values()] for _ in range(rounds)
    ]
    plain, *others = zip(*times, strict=True)
    ratios = " | ".join(f"{ratio(own, plain):.2f}x" for own in others)
    return f"| {layers} layers | {statistics.median(plain) * 1e3:.2f} ms | {ratios} |"


def entering_row(objects, clock):
    heap, times = [[] for _ in range(objects)], []
    for _ in range(6):
        start = clock()
        with mlxnan.watch():
            mx.eval(mx.ones(2) + 1)
        times.append((clock() - start) * 1e3)
    return f"| {len(heap):,} | {times[0]:,.0f} ms | {statistics.median(times[1:]):,.1f} ms |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    if options.profile:
        profile, model = cProfile.Profile(time.thread_time), llama(12, hidden=16)
        with mlxnan.watch():
            next(steps := generate_step(mx.arange(4), model, max_tokens=20))
            profile.runcall(list, steps)
        pstats.Stats(profile).sort_stats("tottime").print_stats(40)
        return
    print(platform_name())
    print("\n| One token | Plain | `watch` | `strict=False` |")
    for layers in (12, 120):
        print(generation_row(layers, options.rounds, clock), flush=True)
    print("\n| Python objects | First block | Later ones |")
    for objects in (200_000, 2_000_000):
        print(entering_row(objects, clock), flush=True)


if __name__ == "__main__":
    main()
