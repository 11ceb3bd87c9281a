"""Hunts for faults of mlxnan itself with the random programs of tests/record.

Run `python benchmarks/hunt.py --minutes 60`, and `--show SEED` to see one program and its report.
One worker runs at a time. When it crashes or hangs, the next one goes on from the following seed.
"""

import argparse
import itertools
import os
import resource
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path[:0] = str(ROOT), str(ROOT / "tests")

CPU_SECONDS_A_PROGRAM = 120
SEEDS_A_WORKER = 500


def build_no_kernels() -> None:
    """Each takes a second, and a diagnosis would build some in a child process."""
    from record.comparing import stop_fusing

    from mlxnan.replay import sandbox

    def out_of_time(*arguments: object) -> None:
        raise sandbox.OutOfTime

    stop_fusing()
    sandbox._run_job = out_of_time


def work(first: int) -> None:
    """Prints a line as each stage begins, so that the last one tells whose a crash was."""
    from record.judging import Trial, Unfit, Wrong

    build_no_kernels()
    for seed in range(first, first + SEEDS_A_WORKER):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_A_PROGRAM)  # ends the process
        signal.alarm(10 * CPU_SECONDS_A_PROGRAM)  # as does this, for a deadlock
        trial = Trial(seed)
        try:
            print(seed, "unfit: crashes MLX alone", flush=True)
            trial.ask_mlx()
            print(seed, "WRONG: crash or hang", flush=True)
            verdict = trial.judge()
        except Unfit as unfit:
            verdict = f"unfit: {unfit}"
        except Wrong as wrong:
            verdict = f"WRONG: {wrong.args[0]}"
        except Exception as error:
            verdict = f"WRONG: raised {type(error).__name__}"
        print(seed, verdict, flush=True)


def show(seed: int) -> None:
    from record.judging import Trial, Unfit, Wrong

    build_no_kernels()
    trial = Trial(seed)
    for number, line in enumerate(trial.program.source.splitlines(), 1):
        print(f"{number:4} {line}")
    print(f"fault: {trial.fault}, run by: {trial.way}, strict: {trial.strict}", flush=True)
    try:
        trial.ask_mlx()
        print(trial.judge())
    except Wrong as wrong:
        print(*wrong.args, sep="\n")
    except Unfit:
        traceback.print_exc()


def verdicts(first: int):
    """Each seed from `first` on, with the last thing that a worker said of it."""
    while True:
        command = [sys.executable, __file__, "--worker", "--first", str(first)]
        quiet = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=quiet
        ) as worker:
            lines = (line.strip().split(" ", 1) for line in worker.stdout if line[0].isdigit())
            started = first
            try:
                for seed, said in itertools.groupby(lines, lambda line: int(line[0])):
                    yield seed, list(said)[-1][1]
                    first = seed + 1
            finally:
                worker.kill()
                worker.wait()  # or its CPU time would not be counted
        if first == started:
            sys.exit(f"The worker did not start. To see why, run: {' '.join(command)}")


def hunt(first: int, minutes: float, programs: int | None) -> int:
    counts: Counter[str] = Counter()
    start, running = time.monotonic(), verdicts(first)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for seed, verdict in itertools.islice(running, programs):
            counts[verdict] += 1
            if verdict.startswith("WRONG"):
                print(f"seed {seed}: {verdict}", flush=True)
            if time.monotonic() - start > minutes * 60:
                break
    except KeyboardInterrupt:
        pass
    running.close()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"\n{counts.total():,} programs from seed {first}", end=", ")
    print(f"in {time.monotonic() - start:.0f} s, with {used.ru_utime + used.ru_stime:.0f} s of CPU")
    for verdict, count in sorted(counts.items()):
        print(f"{count:8,}  {verdict}")
    return int(any(verdict.startswith("WRONG") for verdict in counts))


def main() -> int | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--programs", type=int, help="stop after so many")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--show", type=int, metavar="SEED")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.show is not None:
        return show(args.show)
    return work(args.first) if args.worker else hunt(args.first, args.minutes, args.programs)


if __name__ == "__main__":
    sys.exit(main())
