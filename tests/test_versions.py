"""MLX that is too old, MLX that is newer than mlxnan, and what `compat.py` works around."""

import gc
import json
import pickle
import runpy
import weakref
from contextlib import nullcontext
from pathlib import Path

import mlx.core as mx
import pytest
from support import bits, python, source_of, write

import mlxnan
from mlxnan import backend
from mlxnan.replay import pickling

ROOT = Path(__file__).parents[1]


def pretend(folder, version):
    """The installed MLX under another version number, for a Python started in `folder`."""
    source = f"import mlx.core\nmlx.core.__version__ = {version!r}"
    return {"PYTHONPATH": f"{write(folder, source, 'sitecustomize.py').parent}:{ROOT}"}


def test_an_older_mlx_is_refused_by_name(tmp_path):
    env = pretend(tmp_path, version := "0.26.1")
    message = f"mlxnan needs MLX 0.26.2 or newer, and this is MLX {version}."
    command = python(tmp_path, "-m", "mlxnan", "doctor", env=env)
    assert (command.returncode, len(command.stderr.splitlines())) == (2, 1)
    assert message in command.stderr
    assert f"ImportError: {message}" in python(tmp_path, "-c", "import mlxnan", env=env).stderr


@pytest.mark.parametrize(
    ("version", "is_old"),
    [("0.9.0.dev20240328+d8cb312", True), ("0.26.2", False), ("0.100.0rc1", False), ("1.0", False)],
)
def test_versions_are_compared_by_their_numbers(monkeypatch, version, is_old):
    monkeypatch.setattr(mx, "__version__", version)
    with pytest.raises(ImportError, match="or newer") if is_old else nullcontext():
        runpy.run_path(backend.__file__)


def test_the_requirement_and_ci_name_the_oldest_version():
    oldest = ".".join(map(str, backend.OLDEST))
    assert f'"mlx>={oldest}"' in (ROOT / "pyproject.toml").read_text()
    assert f"OLDEST_MLX={oldest} " in (ROOT / ".ci" / "run").read_text()


NEW_OPS = """
import json, sys, types
import mlx.core as mx

mx.special = sys.modules["mlx.core.special"] = types.ModuleType("mlx.core.special")

import mlxnan
from mlxnan.patch import type_slots

with type_slots.mutable([mx.array]):
    for owner in (mx, mx.fast, mx.array, mx.special):
        owner.new_op = lambda x, offset: mx.log(x + offset)

def origin(function):
    report = mlxnan.explain(function, (mx.array([4.0, 1.0]),))
    return report.origin.op, report.origin.phase, report.origin.index, len(report.unseen)

print(json.dumps([
    origin(lambda x: mx.new_op(x, offset=-2) * 2),
    origin(lambda x: mx.fast.new_op(x, -2) * 2),
    origin(lambda x: x.new_op(-2) * 2),
    origin(lambda x: mx.special.new_op(x, -2) * 2),
    origin(mx.grad(lambda x: mx.exp(mx.new_op(x, -1)).sum())),
]))
"""


def test_an_op_that_a_newer_mlx_adds_is_recorded_and_blamed(tmp_path):
    done = python(tmp_path, write(tmp_path, NEW_OPS), env={"PYTHONPATH": str(ROOT)})
    assert (done.returncode, done.stderr) == (0, "")
    *forward, backward = json.loads(done.stdout)
    ops = ["new_op", "fast.new_op", "new_op", "special.new_op"]
    assert forward == [[op, "forward", [1], 0] for op in ops]
    assert (backward[0], backward[2:]) == ("new_op", [[1], 0])


def test_each_shape_keeps_its_own_trace():
    @mlxnan.compile
    def by_size(x):
        if x.size == 1:
            return mx.log(x)
        return mx.sqrt(x)

    by_size(mx.ones(1)), by_size(mx.ones(2))
    for size, line in [(2, "return mx.sqrt(x)"), (1, "return mx.log(x)")]:
        with pytest.raises(mlxnan.NonFiniteError) as caught:
            by_size(-mx.ones(size))
        assert source_of(caught.value.report.origin) == line


def test_two_guards_of_a_function_with_captured_outputs():
    state = [mx.array(16.0)]

    def update():
        state[0] = mx.sqrt(state[0])

    first, second = (mlxnan.compile(update, state, state) for _ in range(2))
    assert (first(), second(), state[0].item()) == (None, None, 2)


def test_a_dead_guard_is_not_collected_while_its_function_is_traced():
    """That would erase the trace that MLX is filling in."""
    survivors = []

    def function(x):
        gc.collect()
        survivors.append(dead() is not None)
        return mx.sqrt(x)

    cycle = [mlxnan.compile(function)]
    cycle.append(cycle)
    dead, step = weakref.ref(cycle[0]._compiled), mlxnan.compile(function)
    gc.disable()
    try:
        del cycle
        assert (step(mx.array(4.0)).item(), survivors, dead()) == (2, [True], None)
    finally:
        gc.enable()


def test_a_refused_evaluation_leaves_the_heap_whole():
    """In a loop, because the damage depends on a race."""
    source = """
import mlx.core as mx
from mlxnan import compat

def refused():
    a = mx.ones((64, 64)).astype(mx.float64)
    result = mx.addmm(a[0], a, a.T)  # which MLX 0.26.2 refuses when it is evaluated
    try:
        mx.eval(result)
    except RuntimeError:
        compat.finish_failed_evaluation()

mx.set_default_device(mx.cpu)
for _ in range(1000):
    refused()
    z = mx.full((64, 64), 2.0)
    assert mx.addmm(z[0], z, z).sum().item() == 64 * 64 * 258
"""
    assert python(ROOT, "-c", source).returncode == 0


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float64], ids=str)
def test_every_float_reaches_a_child_process_as_it_is(dtype):
    with mx.stream(mx.cpu):
        arrays = [mx.array(1, dtype) / 3, (mx.arange(6).astype(dtype) / 7).reshape(2, 3).T]
        mx.eval(arrays)
        shipped = pickle.loads(pickling.dumps(arrays))
        assert ([x.dtype for x in shipped], bits(shipped)) == ([dtype] * 2, bits(arrays))
