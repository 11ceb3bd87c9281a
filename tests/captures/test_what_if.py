"""`mlxnan replay CAPTURE`, as it was and with changes."""

import json
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import pytest
from support import bisect, python, write

import mlxnan
from mlxnan.captures import files
from mlxnan.cli import main
from mlxnan.diagnose import capture_changes, first_disagreement
from mlxnan.graph.walk import walk


def replay(folder, *args, env=None):
    path = folder / "again.json"
    done = python(folder, "-m", "mlxnan", "replay", "--json", path, *args, env=env)
    return done, json.loads(path.read_text())


def test_dtype(captured):
    def overflows(x):
        return (x * x * mx.ones(2, mx.float16)).astype(mx.float32).sum()

    capture = mlxnan.load(captured(overflows, mx.array([300, 1], mx.float16)).capture)
    assert [capture.replay(dtype=d).found for d in ("float32", mx.bfloat16)] == [False, False]
    assert "float32 for float16, the fault is gone" in str(capture.replay(dtype="float32"))
    same = capture.replay(dtype="float16")
    assert same.to_dict()["what_if"]["same_origin"] and "already in float16" in same.notes[0]
    assert capture.report.found  # the capture itself is as it was


def test_a_narrower_dtype_holds_for_ops_with_a_dtype_of_their_own(captured):
    def two_faults(x):
        large = (x + mx.ones(2)) * x
        return large / large + x / x

    capture = mlxnan.load(captured(two_faults, mx.array([300.0, 0.0])).capture)
    report = capture.replay(dtype="float16")
    assert (report.origin.op, report.origin.dtype) == ("multiply", "float16")
    assert "moves to another origin" in str(report)


def test_seed(captured):
    def rarely(key):
        return mx.log(mx.random.uniform(key=key) - 0.1)

    key = next(k for k in map(mx.random.key, range(999)) if mx.isnan(rarely(k)))
    capture = mlxnan.load(captured(rarely, key).capture)
    found = [capture.replay(seed=seed).found for seed in range(6)]
    assert found == [capture.replay(seed=seed).found for seed in range(6)]
    assert capture.report.found and found.count(False) >= 3


STALE = """
import mlx.core as mx
scale = 0.0
@mx.compile
def f(x):
    return x / (x * scale)
f(mx.ones(2))
scale = 2.0
print(f(mx.ones(2)))
"""


def test_a_frozen_value_needs_no_script_and_goes_without_compile(tmp_path):
    script = write(tmp_path, STALE)
    report = bisect(tmp_path, "--capture", "out", script)[1]
    script.unlink()
    done, again = replay(tmp_path, report["capture"])
    assert (done.returncode, again) == (1, report | {"capture": None})
    assert again["compile_only"] and "return x / (x * scale)" in done.stdout
    done, uncompiled = replay(tmp_path, report["capture"], "--no-compile")
    assert (done.returncode, uncompiled["found"], uncompiled["what_if"]["stays"]) == (
        0,
        False,
        False,
    )


COLLISION = """
import mlx.core as mx
x = mx.array([1.0, 2.0])
mx.eval(mx.compile(lambda x: (x - 21) * 5)(mx.array([1, 2])))
y = mx.compile(lambda x: (x - 2) * 15)(mx.array([3, 4]))
print(mx.sqrt(y))
"""


@pytest.mark.slow
def test_a_kernel_that_is_wrong_after_another_fails_on_a_new_machine(tmp_path):
    if mx.default_device() != mx.Device(mx.cpu):
        pytest.skip("this rests on a fault of MLX's CPU back end")
    caches = [{"TMPDIR": str(tmp_path / name)} for name in ("here", "there")]
    for cache in caches:
        Path(cache["TMPDIR"]).mkdir()
    script = write(tmp_path, COLLISION)
    report = bisect(tmp_path, "--capture", "out", script, env=caches[0])[1]
    if not report["found"]:
        pytest.skip("this MLX does not mix up the two kernels")
    script.unlink()
    done, again = replay(tmp_path, report["capture"], env=caches[1])
    assert (done.returncode, again["kernel"]["cause"], report["notes"]) == (1, "history", [])
    assert (again["origin"], again["kernel"]) == (report["origin"], report["kernel"])
    assert not mlxnan.load(report["capture"]).replay(compile=False).found


def test_kernels_of_a_capture(tmp_path, capsys):
    with pytest.raises(mlxnan.NonFiniteError) as alarm:
        mlxnan.compile(lambda x: mx.log(-x), capture=tmp_path)(mx.ones(2))
    assert main(["kernels", alarm.value.report.capture]) == 0
    assert "CompiledNegativeLog" in capsys.readouterr().out


def chain(x):
    return mx.log(mx.cos(x * 2))


def swap(contents, old, new):
    """What another device's faulty op would look like."""
    next(node for node in walk(contents.evaluation.graph.nodes) if node.op == old).op = new
    return contents


def test_the_first_op_that_disagrees_is_named(captured):
    fresh = files.read(Path(captured(chain, mx.array([0.1, 1.0])).capture))
    assert first_disagreement.between(fresh().evaluation, fresh().evaluation) is None
    assert first_disagreement.with_capture(fresh()) is None
    exact = first_disagreement.between(fresh().evaluation, swap(fresh(), "cos", "sin").evaluation)
    assert (exact.op, exact.index, exact.there[:6], exact.here[:6]) == (
        "cos",
        (0,),
        "0.9800",
        "0.1986",
    )
    by_range = first_disagreement.with_capture(swap(fresh(), "cos", "sin"))
    assert (by_range.frame, by_range.index) == (exact.frame, None)
    origin = first_disagreement.with_capture(swap(fresh(), "log", "abs"))
    assert (origin.index, origin.there) == ((1,), "NaN")


def test_a_gradient_that_disagrees_is_named(captured):
    report = captured(mx.grad(lambda x: mx.sqrt(x).sum()), mx.array([1.0, 0.0]))
    fresh = files.read(Path(report.capture))
    assert first_disagreement.with_capture(fresh()) is None
    found = first_disagreement.with_capture(swap(fresh(), "sqrt", "exp"))
    assert (found.phase, found.index, found.there, found.here) == ("backward", (1,), "+inf", "1")


@pytest.mark.skipif(capture_changes.has_gpu(), reason="it is about machines without a GPU")
def test_a_capture_from_a_gpu_runs_on_the_cpu(captured, capsys):
    path = Path(captured(chain, mx.array([0.1, 1.0])).capture)
    contents = files.read(path)()
    for node in contents.evaluation.graph.nodes:
        node.device = mx.Device(mx.gpu)
    files.write(replace(contents, versions=contents.versions | {"device": "gpu"}), path)
    assert "Replayed on the CPU, the fault stays" in str(mlxnan.load(path).report)
    assert main(["replay", "--device", "gpu", str(path)]) == 2
    assert capsys.readouterr().err == "mlxnan: MLX has no GPU on this machine\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seed", "-1", "CAPTURE"], "seed must be"),
        (["--dtype", "int8", "CAPTURE"], "invalid choice"),
        (["CAPTURE", "extra"], "takes no arguments"),
        (["--json", "CAPTURE/capture.json", "CAPTURE"], "overwrite"),
        (["--no-compile", __file__], "need a capture"),
    ],
)
def test_bad_usage(captured, capsys, words, message):
    path = captured(chain, mx.array([1.0])).capture
    assert main(["replay", *(word.replace("CAPTURE", path) for word in words)]) == 2
    assert message in capsys.readouterr().err
    assert mlxnan.load(path).report.found
