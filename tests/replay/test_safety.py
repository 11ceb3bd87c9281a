"""No experiment ends the process, fills the memory or outlasts the budget."""

import gc
import math
import os
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from support import bisect, bits, explain, needs_mlx, python, write

import mlxnan
from mlxnan import compat
from mlxnan.core import ranks
from mlxnan.graph import functions
from mlxnan.replay import limits, safety

MB, GB = 1 << 20, 1 << 30
needs_svd = needs_mlx("0.31.1", "an SVD that is known not to corrupt the heap")
SOLVERS = [
    *((f"linalg.{name}", ()) for name in ("eig", "eigvals", "eigh", "eigvalsh")),
    ("linalg.eigh", ("U",)),
    pytest.param("linalg.svd", (), marks=needs_svd),
    pytest.param("linalg.pinv", (), marks=needs_svd),
    pytest.param("linalg.norm", (2, (1, 2)), marks=needs_svd),
    pytest.param("linalg.norm", ("nuc", (1, 2), True), marks=needs_svd),
]


@pytest.mark.parametrize(("op", "more"), SOLVERS)
def test_a_solver_gives_its_own_bits_for_a_finite_matrix_and_nan_for_another(op, more):
    good = mx.array([[[2.0, 1.0], [1.0, 3.0]]] * 2)
    mixed = mx.stack([good[0], mx.full((2, 2), math.nan)])
    function, options = functions.resolve(op), {"stream": mx.cpu}
    expected = function(good, *more, **options)
    expected = [expected] if isinstance(expected, mx.array) else list(expected)
    assert bits(safety.run(op, function, ((good, *more), options))) == bits(expected)
    outputs = safety.run(op, function, ((mixed, *more), options))
    assert bits([x[0] for x in outputs]) == bits([x[0] for x in expected])
    assert all(np.isnan(np.array(x[1])).all() for x in outputs)


@pytest.mark.parametrize("triangle", ["L", "U"])
def test_a_nan_in_the_triangle_that_is_not_read_stays_harmless(triangle):
    lower = mx.array([[2.0, math.nan], [1.0, 3.0]])
    calls = [((matrix, triangle), {"stream": mx.cpu}) for matrix in (lower, lower.T)]
    values = [safety.run("linalg.eigvalsh", mx.linalg.eigvalsh, call)[0] for call in calls]
    np.testing.assert_array_equal(values, [mx.linalg.eigvalsh(*a, **k) for a, k in calls])
    assert pytest.approx([1.381966, 3.618034]) in [x.tolist() for x in values]


@pytest.mark.parametrize("transform", [mx.vmap, mx.compile, mx.checkpoint])
def test_the_triangle_is_found_out_inside_a_transform(transform):
    compat.eigh_reads_upper.cache_clear()
    found = []
    transform(lambda x: found.append(compat.eigh_reads_upper("U")) or x)(mx.ones(2))
    assert found == [not compat.eigh_reads_upper("L")]


@needs_mlx("0.32.0", "a factorisation that raises when it fails")
def test_rows_are_tried_alone_although_that_gives_lapack_a_nan(tmp_path):
    source = """
    import mlx.core as mx, mlxnan
    mx.disable_compile()
    mx.random.seed(0)

    @mlxnan.compile(on_nan="skip")
    def loss(x, weight):
        z = (x - x.mean(0)) / x.std(0)
        top = mx.abs(mx.linalg.eigvals(z.T @ z, stream=mx.cpu)).max()
        return (mx.sqrt(weight) * (z * z).sum(1)).mean() / top

    loss(mx.random.normal((8, 3)), mx.array([1.0] * 7 + [-1.0]))
    print("the end")
    """
    done = python(tmp_path, write(tmp_path, source))
    assert done.stdout == "the end\n" and "Row 7 fails alone" in done.stderr


def test_the_finding_is_out_before_an_experiment_can_end_the_process(tmp_path):
    source = """
    import os, mlx.core as mx, mlxnan.fixes.trials
    mlxnan.fixes.trials.Trials.run = lambda self: os._exit(0)
    mx.log(mx.array(-1.0)).item()
    """
    done, report = bisect(tmp_path, write(tmp_path, source))
    assert report["found"] and report["origin"]["op"] == "log"
    assert "the origin is log at" in done.stderr and "program.py:3" in done.stderr


def test_a_guard_writes_the_finding_first_too_unless_a_function_takes_it(capfd, monkeypatch):
    monkeypatch.setattr("mlxnan.core.progress.QUIET_SECONDS", math.inf)
    with pytest.raises(mlxnan.NonFiniteError):
        mlxnan.compile(lambda x: mx.log(x))(mx.array(-1.0))
    assert "the origin is log at" in capfd.readouterr().err
    mlxnan.compile(lambda x: mx.log(x), on_nan=lambda report: None)(mx.array(-1.0))
    assert capfd.readouterr().err == ""


def half_model(layers, width):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    for layer in model.layers:
        layer.weight = mx.contiguous(mx.full((width, width), 1 / width, mx.float16))
    mx.eval(model.parameters())
    return model


def test_fixes_in_a_wider_dtype_hold_no_copy_of_the_model(allow_only):
    model = half_model(24, 1024)  # 48 MB
    limit = allow_only(30 * MB)
    report = explain(lambda x: (model(x) * 300 * 300 * 0).sum(), mx.ones((1, 1024), mx.float16))
    assert {fix.change: fix.finite for fix in report.fixes}["everything in float32"]
    assert mx.get_peak_memory() < limit


def test_a_fix_that_cannot_fit_is_named_and_not_tried(allow_only):
    gc.collect()  # or an earlier test's arrays could be freed later, and make room
    model = half_model(1, 3072)  # 18 MB in one matrix
    limit = allow_only(30 * MB)
    report = explain(lambda x: (model(x) * 300 * 300 * 0).sum(), mx.ones((1, 3072), mx.float16))
    assert report.origin.op == "multiply" and mx.get_peak_memory() < limit
    assert any("free memory: " in n and "everything in float32" in n for n in report.notes)


@pytest.mark.parametrize("fault", [pytest.param("forward", marks=pytest.mark.slow), "backward"])
def test_a_step_that_nearly_fills_the_memory_gets_its_origin_and_rollback(
    fault, allow_only, uncompiled
):
    mx.random.seed(0)
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(12)))
    model.layers.insert(0, nn.Linear(512, 512))
    optimizer = optim.AdamW(1e-4)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]

    def loss(x, scale):
        return mx.sqrt(model(x).square().mean() * scale)

    def update(x, scale):
        value, grads = nn.value_and_grad(model, loss)(x, scale)
        optimizer.update(model, grads)
        return value

    step, x = mlxnan.compile(update, state, state), mx.ones((2, 512))
    mx.eval(state)
    allow_only(75 * MB)  # the state is 39 MB, and a call makes it again
    step(x, mx.array(1.0))
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        step(x, mx.array(-1.0 if fault == "forward" else 0.0))
    origin = caught.value.report.origin
    assert (origin.op, origin.phase) == ("sqrt", fault)
    assert not mlxnan.scan(state).found


@pytest.fixture
def on_a_mac(monkeypatch, tmp_path):
    """A Mac of 16 GB, whose `vm_stat` tells of the given free bytes."""

    def pretend(free):
        pages = free // 16384 // 2
        text = f"(page size of 16384 bytes)\nPages free: {pages}.\nPages active: 999999.\n"
        script = f"#!/bin/sh\necho '{text}Pages inactive:   {pages}.'\n"
        write(tmp_path, script, "vm_stat").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setattr(sys, "platform", "darwin")
        info = {"max_recommended_working_set_size": 10 * GB, "resource_limit": 40}
        monkeypatch.setattr(compat, "device_info", lambda: info)
        monkeypatch.setattr(compat, "memory_limit", lambda: 15 * GB)
        monkeypatch.setattr(mx, "get_active_memory", lambda: 8 * GB)
        monkeypatch.setattr(mx, "get_cache_memory", lambda: 0)

    return pretend


@pytest.mark.parametrize(("system", "free"), [(6 * GB, 2 * GB), (GB, GB)])
def test_free_memory_on_a_mac_heeds_the_working_set_and_other_programs(on_a_mac, system, free):
    on_a_mac(system)
    assert limits.free_memory() == free


def test_a_step_with_more_arrays_than_the_gpu_can_hold_is_refused(on_a_mac):
    on_a_mac(GB)
    report = explain(lambda x: sum([mx.log(x)] * 30), mx.array(-1.0))
    assert report.found and "the GPU can hold only 40" in report.why


def test_on_cuda_free_memory_is_the_cards(monkeypatch):
    monkeypatch.setattr(compat, "device_info", lambda: {"free_memory": 4096 * GB})
    monkeypatch.setattr(compat, "memory_limit", lambda: 8192 * GB)
    assert limits.free_memory() == pytest.approx(4096 * GB, rel=0.01)


def test_one_budget_ends_every_experiment_but_leaves_the_origin(tmp_path):
    source = """
    import mlx.core as mx
    x = mx.array([[1.0, 2.0], [3.0, -9.0]]) + mx.random.uniform(shape=(2, 2), key=mx.random.key(0))
    print(mx.log(x).sum())
    """
    program = write(tmp_path, source)
    whole = bisect(tmp_path, program)[1]
    assert whole["fixes"] and whole["batch"] and whole["noise"]["reruns"]
    done, report = bisect(tmp_path, "--budget", 0, "--capture", "saved", program)
    assert (done.returncode, report["origin"], report["why"]) == (1, whole["origin"], whole["why"])
    assert (report["fixes"], report["batch"], report["noise"]) == ([], None, None)
    assert report["notes"][0] == "The budget of 0 s ended before all experiments had run."
    assert mlxnan.load(report["capture"]).report.origin.op == "log"


def test_on_metal_a_rank_pauses_for_less_than_the_others_can_wait(monkeypatch):
    assert limits.bearable_budget(90).seconds == 90
    monkeypatch.setattr(ranks, "own", lambda: ranks.Rank(0, 2, "job"))
    assert limits.bearable_budget(90).seconds == (3 if mx.metal.is_available() else 90)
