"""The CPU time and memory of recording, diagnosing and freeing one very large lazy graph.

Run `python benchmarks/scale.py`. Each case has a process of its own, and compiles no kernel.
"""

import argparse
import gc
import itertools
import resource
import subprocess
import sys
import time
from pathlib import Path

import mlx.core as mx

import mlxnan
from mlxnan.compat import platform_name

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

# MLX's own grad and compile recurse, and with no mlxnan overflow 8 MB before 50,000 chained ops.
STACK_FOR_MLX = 48 << 20


def chain(x: mx.array, ops: int, faulty: int) -> mx.array:
    for i in range(0, ops, 2):
        x = mx.sin(x) + 0.1 if i != faulty else mx.sqrt(x - 5)
    return x.sum()


def wide(x: mx.array, ops: int, faulty: int) -> mx.array:
    parts = [mx.sin(x + i) if i != faulty else mx.sqrt(x - 5) for i in range(0, ops, 2)]
    return mx.square(mx.stack(parts).mean())


SHAPES = {"chain": chain, "wide": wide}
TRANSFORMS = {"eager": lambda f: f, "grad": mx.value_and_grad, "compile": mx.compile}


def measure(shape: str, transform: str, born: str, ops: int) -> None:
    from record.comparing import stop_fusing

    stop_fusing()
    faulty = 2 if born == "early" else ops - 2
    function = TRANSFORMS[transform](lambda x: SHAPES[shape](x, ops, faulty))
    start = time.process_time()
    report = mlxnan.explain(function, (mx.ones(8),))
    assert report.origin.op == "sqrt", report
    del report, function
    gc.collect()
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak /= 1e6 if sys.platform == "darwin" else 1e3
    print(f"{seconds:.1f} s, {seconds / ops * 1e3:.2f} ms an op, {peak:,.0f} MB")


def in_a_process(shape: str, transform: str, born: str, ops: int) -> str:
    def widen_the_stack() -> None:
        if transform != "eager":
            most = resource.getrlimit(resource.RLIMIT_STACK)[1]
            resource.setrlimit(resource.RLIMIT_STACK, (STACK_FOR_MLX, most))

    command = [sys.executable, "-W", "error", __file__, "--one", shape, transform, born, str(ops)]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=widen_the_stack)
    return done.stdout.strip() or f"status {done.returncode}: {done.stderr[-300:]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[5_000, 20_000, 100_000])
    parser.add_argument("--one", nargs=4, metavar=("SHAPE", "TRANSFORM", "BORN", "OPS"))
    args = parser.parse_args()
    if args.one:
        return measure(*args.one[:3], int(args.one[3]))
    print(platform_name())
    print("\n| Graph | Inside | NaN born |", *(f"{ops:,} ops |" for ops in args.sizes))
    for case in itertools.product(SHAPES, TRANSFORMS, ("early", "late")):
        cells = [*case, *(in_a_process(*case, ops) for ops in args.sizes)]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
