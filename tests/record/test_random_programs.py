"""Seeded random programs. Set MLXNAN_SEEDS=start:stop to try other seeds."""

import os

import mlx.core as mx
import numpy as np
import pytest
from record.comparing import ROOT, Replayer, bits
from record.programs import TRANSFORMS, Program, generate
from support import python

import mlxnan
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder


def outcome(main):
    """The results and the random state after them, and whether all are finite."""
    results = main()
    finite = all(np.isfinite(np.array(x.astype(mx.float32))).all() for x in results)
    return bits([results, mx.random.state[0]]), finite


def programs(count, finite=True, **options):
    """Each program that MLX itself can run, its loaded `main`, and its plain outcome."""
    start, stop = map(int, os.environ.get("MLXNAN_SEEDS", f"0:{count}").split(":"))
    found = []
    for seed in range(start, stop):
        program = generate(seed, **options)
        try:
            plain = outcome(program.load())
        except (RuntimeError, ValueError):  # such as the jvp of a scatter
            mx.random.seed(0)  # a failed trace can leave a placeholder there
            continue
        if plain[1] == finite:  # a transform can drop a planted fault
            found.append((program, program.load(), plain))
    assert len(found) > (stop - start) / 4
    return found


def check_replays(cases):
    """Returns the ops that were recorded."""
    ops = set()
    with recording(Recorder(seen := Replayer())):
        for program, main, plain in cases:
            seen.clear()
            assert outcome(main) == plain, program.file
            assert seen.replayed == seen.real, program.file
            assert "unseen" not in seen.sources, program.file
            assert plain[0][-2] in seen.results, program.file
            ops |= seen.ops
    return ops


def test_replay_equals_the_real_run(unfused):
    assert check_replays(programs(80)) >= set(TRANSFORMS)


def test_replay_equals_the_real_run_with_compile_disabled(uncompiled):
    assert check_replays(programs(30, decoys=True)) >= set(TRANSFORMS) - {"compile"}


def test_replay_equals_a_run_with_fused_kernels():
    """Powers of two scale exactly, so fusion cannot change the rounding."""
    source = """\
import mlx.core as mx
def f(h):
    return mx.abs(h * 2) * 0.25
early = mx.compile(f)
def main():
    mx.random.seed(0)
    step = mx.compile(lambda h: f(h @ h))
    h = early(early(mx.random.normal((4, 4))))
    mx.eval(h := step(step(h)))
    return [h]
"""
    program = Program("<fused>", source)
    assert "compile" in check_replays([(program, program.load(), outcome(program.load()))])


def test_decoys_raise_no_alarm(unfused):
    cases, reports = programs(40, decoys=True), []
    with mlxnan.watch(on_nan=reports.append):
        for program, main, plain in cases:
            assert outcome(main) == plain, program.file
            assert not reports, program.file


@pytest.mark.slow
@pytest.mark.float64_refused
def test_a_short_hunt_over_the_whole_api_finds_nothing():
    """In processes of its own, because MLX alone crashes on some of these programs."""
    done = python(ROOT, "benchmarks/hunt.py", "--programs", 40, "--minutes", 3)
    assert done.returncode == 0, done.stdout + done.stderr
    # Which programs are fit depends on the ops that this MLX has.
    for verdict in "right origin", "silent: healthy":
        assert verdict in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["forward", "overflow", "backward"])
def test_planted_fault_is_found_among_decoys(fault, unfused, monkeypatch):
    # For the children that try each decoy's stop_gradient, which would build dozens of kernels.
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")
    for program, main, _ in programs(6, finite=False, decoys=True, fault=fault):
        report = mlxnan.explain(main)
        assert report.origin, program.file
        frame = report.origin.stack[-1]
        assert (frame.file, frame.line) == (program.file, program.line_of("origin"))
        assert report.origin.phase == ("backward" if fault == "backward" else "forward"), frame
        if fault == "overflow":
            assert report.nan.stack[-1].line == program.line_of("becomes NaN"), program.file
