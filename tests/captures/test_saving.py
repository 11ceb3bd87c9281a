"""A capture gives the report of the run that made it, and saving one never costs that report."""

import json
import os
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from support import bisect, bits, python, write

import mlxnan
from mlxnan.captures import values
from mlxnan.checks import dtypes
from mlxnan.checks.dtypes import to_numpy
from mlxnan.graph import trees

X = mx.array([[1.0, 0.0, 2.0], [3.0, 4.0, 5.0]])


def same(report):
    again = mlxnan.load(report.capture).report
    assert not any("capture" in note for note in report.notes)
    assert again.to_dict() == report.to_dict() | {"capture": None}
    assert str(again) == str(report).rpartition("\n  Next")[0]


@mx.custom_function
def root(x):
    return mx.sqrt(x)


@root.vjp
def root_vjp(x, cotangent, y):
    return cotangent * (y - y) / y


def in_place(x):
    x = mx.array(x)
    x[..., ::-1] += np.float32(1)
    x[0, 1:] = x[0, :1] - 2
    return mx.log(x.at[mx.array([0])].add(-np.arange(3.0)))


def noisy(x):
    return mx.log(x - 5 * mx.random.uniform(shape=x.shape) - 1)


def log_in_float64(x):
    return mx.log((-x).astype(mx.float64, stream=mx.cpu), stream=mx.cpu)


KINDS = {
    "custom rule": mx.grad(lambda x: root(x).sum()),
    "vmap of grad": mx.vmap(mx.grad(lambda x: (mx.sqrt(x) * 0).sum())),
    "checkpoint": mx.grad(lambda x: mx.checkpoint(lambda y: mx.sqrt(y * y))(x).sum()),
    "jvp": lambda x: mx.jvp(lambda y: mx.sqrt(y) * y, [x], [mx.ones_like(x)]),
    "keywords": lambda x: mx.grad(lambda *, w: (w["a"] / w["a"]).sum(), argnames="w")(w={"a": x}),
    "in place": in_place,
    "complex": lambda x: (x * 1j) / (x * complex(0, 1)),
    "float64": log_in_float64,
    "draw": noisy,
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_report_is_the_same(captured, kind):
    same(captured(KINDS[kind], X))


def test_an_origin_in_an_earlier_evaluation_is_kept(captured):
    def late(x):
        logs = mx.log(x)
        mx.eval(logs)
        return logs - logs

    report = captured(late, X)
    assert report.origin.op == "log"
    same(report)
    assert "earlier evaluation" in mlxnan.load(report.capture).replay(dtype="float64").notes[0]


SILENT = {
    "index": lambda x: x[mx.array([1, 10**9])] * 2,
    "swallowed": lambda x: mx.argmax(x / x, axis=1),
    "no-finite-logit": lambda x: mx.random.categorical(x - mx.inf),
}


@pytest.mark.parametrize("kind", SILENT)
def test_a_silent_fault_is_found_again(captured, kind):
    report = captured(SILENT[kind], X, strict=True)
    assert report.silent.kind == kind
    same(report)


def test_noise_from_an_earlier_evaluation_can_be_drawn_again(captured):
    def late(key):
        noise = mx.random.uniform(key=key)
        mx.eval(noise)
        return mx.log(noise - 0.1)

    key = next(k for k in map(mx.random.key, range(999)) if mx.random.uniform(key=k) < 0.1)
    same(report := captured(late, key))
    assert not all(mlxnan.load(report.capture).replay(seed=seed).found for seed in range(3))


def test_each_seed_draws_that_noise_anew(captured):
    def late(key):
        noise = mx.random.uniform(key=key)
        mx.eval(noise)
        return mx.log(noise - 1)

    report = captured(late, mx.random.key(99))
    capture = mlxnan.load(report.capture)
    assert capture.replay().origin.operands == report.origin.operands
    drawn = {capture.replay(seed=seed).origin.operands for seed in range(3)}
    assert len(drawn - {report.origin.operands}) == 3


def test_a_training_step_with_its_state(tmp_path, uncompiled):
    model, optimizer = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.1)), optim.Adam(0.1)
    state = [model.state, optimizer.state, mx.random.state]

    @mlxnan.compile(inputs=state, outputs=state, capture=tmp_path)
    def step(x, scale):
        loss, grads = nn.value_and_grad(model, lambda: (model(x) / scale).sum())()
        optimizer.update(model, grads)
        return loss

    for _ in range(4):
        step(X, mx.array(1.0))
    before = bits(model.parameters())
    with pytest.raises(mlxnan.NonFiniteError) as alarm:
        step(X, mx.array(0.0))
    report = alarm.value.report
    assert bits(model.parameters()) == before
    assert sorted(os.listdir(report.capture)) == ["arrays.safetensors", "capture.json"]
    same(report)
    inputs = mlxnan.load(report.capture).inputs
    assert bits([inputs["x"], inputs["layers.0.weight"]]) == bits([X, model.layers[0].weight])


@pytest.mark.parametrize("name", dtypes.DTYPES)
def test_arrays_keep_their_bits_and_layout(name):
    with mx.stream(mx.cpu):
        base = mx.arange(24).reshape(4, 6).astype(dtypes.dtype_named(name))
        for array in (
            base,
            base.T,
            base[::-2, 1::2],
            base[0, 0],
            base[:0],
            mx.broadcast_to(base[0], (3, 6)),
        ):
            entry, tensor = values.encode_array(array)
            again = values.decode_array(json.loads(json.dumps(entry)), tensor)
            assert (again.dtype, again.shape, to_numpy(again).tolist()) == (
                array.dtype,
                array.shape,
                to_numpy(array).tolist(),
            )
            assert values.encode_array(again)[0] == entry


def test_constants_keep_their_types():
    value = (
        [1, 1.0, -0.0, True, None, "\ud800", float("nan"), -float("inf"), complex(1, float("inf"))],
        {"a": (), 3: {"w"}, (1, 2): [slice(None, trees.Hole, -1), ..., range(3)]},
        (mx.bfloat16, 2**70, np.float16(0.1), np.array([[1e-300]]), np.zeros((0, 2), bool)),
    )
    stored = []
    text = json.dumps(
        values.encode_constant(value, lambda x: stored.append(x) or len(stored) - 1),
        allow_nan=False,
    )
    assert repr(values.decode_constant(json.loads(text), stored.__getitem__)) == repr(value)


def test_a_call_that_cannot_be_seen_into_is_saved_as_its_outputs(captured, tmp_path):
    mx.export_function(path := str(tmp_path / "f.mlxfn"), lambda x: x - 1, X)

    def before_it(x):
        return mx.import_function(path)(x / x)

    def after_it(x):
        imported = mx.import_function(path)
        return mx.sqrt(imported(imported(x + 1)[0])[0])

    for function, op in (before_it, "divide"), (after_it, "sqrt"):
        report = captured(function, X)
        again = mlxnan.load(report.capture).report
        assert (again.origin, again.unseen) == (report.origin, report.unseen)
        assert again.origin.op == op


def test_one_capture_per_origin(tmp_path):
    reports = []
    with mlxnan.watch(reports.append, capture=tmp_path):
        for shift in 1, 2:
            mx.eval(mx.log(X - shift))
        mx.eval(X / X)
    assert reports[0].capture == reports[1].capture != reports[2].capture
    assert len(os.listdir(tmp_path)) == 2
    assert "first time" in reports[1].notes[0]
    assert mlxnan.load(reports[1].capture).report.origin == reports[0].origin != reports[1].origin


PROGRAM = """
import sys
import mlx.core as mx
x = mx.random.normal((int(sys.argv[1]),), key=mx.random.key(0))
mx.eval(x)
print(mx.log(x).sum())
"""


def test_a_later_run_replaces_the_capture_unless_the_disk_is_full(tmp_path):
    script = write(tmp_path, PROGRAM)
    first = bisect(tmp_path, "--capture", "out/nan", script, 50)[1]["capture"]
    Path(first, "notes.txt").write_text("mine")
    assert bisect(tmp_path, "--capture", "out/nan", script, 70)[1]["capture"] == first

    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"
    script.write_text(script.read_text().replace("import sys\n", f"import sys; exec({limit!r})\n"))
    done, report = bisect(tmp_path, "--capture", "out/nan", script, 100_000)
    assert (done.returncode, report["origin"]["op"], report["capture"]) == (1, "log", None)
    assert report["notes"][-1].startswith("The capture could not be saved")

    assert os.listdir(tmp_path / "out/nan") == [Path(first).name]
    assert Path(first, "notes.txt").read_text() == "mine"
    assert mlxnan.load(first).report.origin.shape == (70,)


def test_a_capture_that_does_not_fail_again_says_so(captured, monkeypatch):
    def healed(array):
        entry, tensor = encode(array)
        return entry, tensor + 1

    encode = values.encode_array
    monkeypatch.setattr(values, "encode_array", healed)
    assert "does not fail" in captured(lambda x: x / x, X).notes[0]


def test_without_inputs_there_is_no_capture(tmp_path, uncompiled):
    with pytest.raises(mlxnan.NonFiniteError, match="No capture was saved"):
        mlxnan.compile(lambda x: x / x, keep_inputs=False, capture=tmp_path)(X)
    assert not os.listdir(tmp_path)


def test_a_file_in_place_of_the_folder_is_refused_before_the_run(tmp_path):
    script = write(tmp_path, "print('ran')")
    done = python(tmp_path, "-m", "mlxnan", "bisect", "--capture", script, script)
    assert (done.returncode, done.stdout) == (2, "")
    assert "not a writable folder" in done.stderr
