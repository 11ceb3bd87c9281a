"""Custom kernels and imported functions that were made while MLX was not patched."""

import functools
import threading
import types

import mlx.core as mx
import pytest
from support import needs_metal, source_of

import mlxnan
from mlxnan.graph.walk import walk
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder

HOLDERS = {
    "closure": lambda f: lambda: f,
    "attribute": lambda f: functools.partial(getattr, types.SimpleNamespace(f=f), "f"),
    "dict": lambda f: functools.partial({"f": f}.get, "f"),
    "cache": lambda f: functools.cache([f].pop),
}


@pytest.fixture
def file(tmp_path):
    path = str(tmp_path / "double.mlxfn")
    mx.export_function(path, lambda x: x + x, mx.ones(2))
    return path


def opaque_names(function):
    evaluations = []
    with recording(Recorder(evaluations.append)):
        mx.eval(function())
    return [n.options["name"] for w in evaluations for n in walk(w.graph.nodes) if n.op == "opaque"]


@pytest.mark.parametrize("holder", HOLDERS)
def test_it_is_recorded_wherever_it_is_held(file, holder):
    held = HOLDERS[holder](mx.import_function(file))
    before = held()
    assert opaque_names(lambda: held()(mx.ones(2))) == ["import_function"]
    assert held() is before and before(mx.ones(2))[0].tolist() == [2, 2]


def test_one_from_a_thread_that_is_not_recorded(file):
    def call():
        made = []
        loader = threading.Thread(target=lambda: made.append(mx.import_function(file)))
        loader.start()
        loader.join()
        return made[0](mx.ones(2))

    assert opaque_names(call) == ["import_function"]


def test_its_errors_and_the_other_functions_stay_as_they_are(file):
    double, size = mx.import_function(file), mx.get_active_memory
    flags = type(size).__flags__ & 1 << 11  # whether calls take the fast way
    with mlxnan.watch():
        with pytest.raises(ValueError, match="import_function"):
            double(x=mx.ones(3))
        assert size.__call__() >= 0 and type(size).__flags__ & flags
    assert type(size).__flags__ & flags


@pytest.mark.parametrize("guard", ["compile", "watch"])
@pytest.mark.parametrize("op", ["sqrt", "log"])
def test_a_fault_before_or_after_it_has_its_origin(file, guard, op):
    double = mx.import_function(file)

    def step(x, y):
        doubled = double(mx.sqrt(x).reshape(1, 2).sum(0))[0]
        return mx.log(mx.concatenate([doubled, y])).sum()

    good, bad = mx.ones(2), mx.array([1.0, -1.0])
    with pytest.raises(mlxnan.NonFiniteError) as raised:
        if guard == "compile":
            mlxnan.compile(step)(*((bad, good) if op == "sqrt" else (good, bad)))
        else:
            with mlxnan.watch():
                mx.eval(step(*((bad, good) if op == "sqrt" else (good, bad))))
    assert f"mx.{op}(" in source_of(raised.value.report.origin)


def test_strict_checks_a_healthy_step_around_it(file, capsys):
    double = mx.import_function(file)
    step = mlxnan.compile(lambda x: mx.argmax(double(x)[0]), strict=True)
    assert step(mx.array([1.0, 2.0])).item() == 1
    assert capsys.readouterr().err == ""


@needs_metal
def test_a_metal_kernel_is_named_as_one():
    copy = mx.fast.metal_kernel("copy", ["x"], ["y"], "y[0] = x[0];")
    launch = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "output_dtypes": [mx.float32]}
    names = opaque_names(lambda: copy(inputs=[mx.ones(1)], output_shapes=[(1,)], **launch))
    assert names == ["fast.metal_kernel"]
