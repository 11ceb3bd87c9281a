"""What `identify`, `transform_probe`, `type_slots` and `compat` rely on in MLX."""

import gc
import threading
import weakref
from contextlib import ExitStack

import mlx.core as mx
import numpy as np
import pytest
from record.comparing import ROOT
from support import python

from mlxnan import compat
from mlxnan.patch import type_slots
from mlxnan.record import identify, transform_probe
from mlxnan.record.state import paused


def never_run(*args, **kwargs):
    raise AssertionError("identifying a transform must not run its function")


STATE = [mx.array(1.0)]
RECIPES = [
    ("grad", {"argnums": [0], "argnames": set()}),
    ("grad", {"argnums": [0, 2], "argnames": set()}),
    ("value_and_grad", {"argnums": [1], "argnames": {"scale"}}),
    ("value_and_grad", {"argnums": [], "argnames": {"scale"}}),
    ("vmap", {"in_axes": (0, None, 1), "out_axes": 1}),
    ("compile", {"inputs": STATE, "outputs": None}),
    ("checkpoint", {}),
]


@pytest.mark.parametrize(("op", "options"), RECIPES)
def test_transformed_function_tells_how_it_was_made(op, options):
    transformed = getattr(mx, op)(never_run, **options)
    assert type(transformed) is compat.transformed_type()
    made = identify.recipe(transformed, (1, 2, 3), {"scale": 4, "other": 5})
    if op == "compile":
        assert made == identify.Recipe(op, never_run, {}, (options["inputs"], options["outputs"]))
    else:
        assert made == identify.Recipe(op, never_run, options)


def test_call_without_the_differentiated_argument_has_no_recipe():
    assert identify.recipe(mx.grad(never_run, argnums=2), (1,), {}) is None


def test_custom_function_lists_its_rules_in_a_fixed_order():
    custom = mx.custom_function(never_run)
    rules = {role: lambda a, b: None for role in ("vmap", "jvp", "vjp")}
    for role, rule in rules.items():
        getattr(custom, role)(rule)
    assert identify.custom_rules(custom) == {"call": never_run} | rules


def test_lone_rule_is_known_by_its_arguments_or_its_decorator():
    backward, forward, unclear = (mx.custom_function(never_run) for _ in range(3))
    backward.vjp(lambda primals, cotangent, output: None)
    unclear.vmap(lambda inputs, axes: None)

    @forward.jvp
    def rule(primals, tangents):
        pass

    assert list(identify.custom_rules(backward)) == ["call", "vjp"]
    assert list(identify.custom_rules(forward)) == ["call", "jvp"]
    assert identify.custom_rules(unclear) is None


@pytest.mark.parametrize("disabled", [False, True])
@pytest.mark.parametrize("transform", ["grad", "vmap"])
def test_tracers_and_transforms_can_be_detected(transform, disabled, request):
    if disabled:
        request.getfixturevalue("uncompiled")
    constant, seen = mx.ones(2), []

    def look(x):
        seen.extend(
            [transform_probe.inside_transform(), *map(transform_probe.is_tracer, (x * 2, constant))]
        )
        return x.sum()

    with paused():
        getattr(mx, transform)(look)(mx.ones(2))
        assert seen == [True, True, False]
        assert not transform_probe.inside_transform()
        assert transform_probe.compile_is_disabled() == disabled


def test_transforms_can_be_detected_without_a_compiler(tmp_path):
    source = """
import mlx.core as mx
from mlxnan.record.transform_probe import inside_transform
from mlxnan.record.transform_probe import is_tracer
data = mx.array(1.0)
print(inside_transform(), is_tracer(data + 1))
mx.grad(lambda x: print(inside_transform(), is_tracer(x + 1), is_tracer(data)) or x)(mx.array(2.0))
"""
    done = python(ROOT, "-c", source, env={"PATH": str(tmp_path)})
    assert done.stdout.split() == ["False", "False", "True", "True", "False"], done.stderr


def test_slots_send_calls_through_the_methods_that_we_replace():
    calls, monkeypatch = [], pytest.MonkeyPatch()

    def count(kind, name):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args: calls.append(name) or real(*args))

    with type_slots.mutable([mx.array, compat.transformed_type()]), ExitStack() as undo:
        undo.callback(monkeypatch.undo)
        count(mx.array, "__init__")
        count(compat.transformed_type(), "__call__")
        undo.callback(type_slots.install(lambda: False, lambda array: None))
        assert np.array(mx.vmap(mx.negative)(mx.array([1, 2]))).tolist() == [-1, -2]
    assert calls == ["__init__", "__call__"]


def test_arrays_take_weak_references_and_the_collector_lists_them():
    array = mx.ones(1)
    assert weakref.ref(array)() is array
    assert any(item is array for item in gc.get_objects())


def test_draw_without_a_key_splits_the_state():
    mx.random.seed(3)
    before = compat.random_key()
    assert compat.random_key() is before
    drawn = mx.random.normal((2,))
    state, key = mx.random.split(before)
    assert compat.random_key() is not before
    assert compat.random_key().tolist() == state.tolist()
    assert drawn.tolist() == mx.random.normal((2,), key=key).tolist()


def test_random_stream_can_be_set_back():
    mx.random.normal()
    key, drawn = compat.random_key(), mx.random.normal((2,))
    compat.set_random_key(key)
    assert mx.random.normal((2,)).tolist() == drawn.tolist()


def test_random_state_is_a_list_or_recognised():
    assert compat.is_random_state(mx.random.state) != isinstance(mx.random.state, list)


def test_the_probe_of_a_thread_ends_with_it():
    """MLX can abort at exit if a compiled function outlives the thread that traced it."""
    probes = []
    worker = threading.Thread(target=lambda: probes.append(weakref.ref(transform_probe._ready())))
    gc.disable()
    try:
        worker.start()
        worker.join()
        assert probes[0]() is None
    finally:
        gc.enable()
