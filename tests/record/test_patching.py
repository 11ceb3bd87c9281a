"""What recording replaces, that the program cannot tell, and that all of it is put back."""

import copy
import functools
import pickle
import threading
import types

import mlx.core as mx
import mlx.nn as nn
import pytest
from record.comparing import ROOT, Replayer, bits
from support import python

import mlxnan
from mlxnan.patch import type_slots
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder

OWNERS = """[mx, mx.fast, mx.linalg, mx.fft, mx.random, mx.distributed, mx.array,
    mx.custom_function, type(mx.grad(abs))]"""
# Ids, because a recording would swap the functions in our own list too.
IDENTITIES = f"[{{name: id(value) for name, value in vars(o).items()}} for o in {OWNERS}]"


def identities():
    return eval(IDENTITIES, {"mx": mx}), type_slots.field(type_slots._VECTORCALL).value


def test_import_patches_nothing():
    source = f"import mlx.core as mx\nbefore = {IDENTITIES}\nimport mlxnan\n"
    done = python(ROOT, "-c", f"{source}print(before == {IDENTITIES})")
    assert done.stdout == "True\n", done.stderr


def test_all_is_restored_after_the_outermost_block():
    before = identities()
    with recording(Recorder()):
        patched = identities()
        with recording(Recorder()):
            assert identities() == patched != before
        assert identities() == patched
    assert identities() == before


def test_all_is_restored_after_an_exception():
    before = identities()
    with pytest.raises(ZeroDivisionError), recording(Recorder()):
        mx.grad(lambda x: 1 / 0)(mx.array(1.0))
    assert identities() == before


@pytest.mark.parametrize("ending", [KeyboardInterrupt, SystemExit, mlxnan.NonFiniteError])
def test_all_is_restored_however_nested_watches_end(ending):
    def fail(x):
        if ending is not mlxnan.NonFiniteError:
            raise ending
        return mx.log(x)

    before = identities()
    with pytest.raises(ending), mlxnan.watch(on_nan="warn"), mlxnan.watch():
        mx.eval(mx.vmap(mlxnan.compile(fail))(-mx.ones((2, 2))))
    assert identities() == before


def test_all_is_restored_after_ctrl_c_while_it_is_put_in(monkeypatch):
    def interrupt(*hooks):
        raise KeyboardInterrupt

    before = identities()
    monkeypatch.setattr(type_slots, "install", interrupt)
    with pytest.raises(KeyboardInterrupt), mlxnan.watch():
        pass
    assert identities() == before


def test_all_is_restored_after_the_last_of_overlapping_threads():
    before, alarms = identities(), []
    inside, alone = threading.Event(), threading.Event()

    def work():
        with mlxnan.watch(on_nan=alarms.append):
            inside.set()
            alone.wait()
            mx.eval(mx.log(-mx.ones(2)))

    worker = threading.Thread(target=work)
    with mlxnan.watch():
        worker.start()
        inside.wait()
    alone.set()
    worker.join()
    assert [report.origin.op for report in alarms] == ["log"]
    assert identities() == before


def test_inner_block_has_its_own_record():
    with recording(outer := Recorder()):
        with recording(inner := Recorder()):
            mx.ones(1)
        mx.ones(1) + 1
    assert (inner.ops, outer.ops) == (1, 2)


# Each binds `mx.tanh` early, and gives it back.
BINDINGS = {
    "from-import": ("from mlx.core import tanh", "tanh"),
    "module attribute": ("m = types.ModuleType('m'); m.act = mx.tanh", "m.act"),
    "instance attribute": ("class C: pass\nc = C(); c.act = mx.tanh", "c.act"),
    "slot": ("class C: __slots__ = ('act',)\nc = C(); c.act = mx.tanh", "c.act"),
    "class attribute": ("class C: act = mx.tanh", "C().act"),
    "nn.Module": ("m = nn.Module(); m.act = mx.tanh", "m.act"),
    "partial": ("p = functools.partial(mx.tanh)", "p.func"),
    "argument of a partial": ("p = functools.partial(lambda f: f, mx.tanh)", "p()"),
    "default": ("def get(act=mx.tanh): return act", "get()"),
    "keyword default": ("def get(*, act=mx.tanh): return act", "get()"),
    "closure": ("get = (lambda act: lambda: act)(mx.tanh)", "get()"),
    "list": ("acts = [mx.tanh]", "acts[0]"),
    "tuple": ("acts = (None, mx.tanh)", "acts[1]"),
    "dict": ("acts = {'tanh': mx.tanh}", "acts['tanh']"),
}


@pytest.mark.parametrize(("bind", "get"), BINDINGS.values(), ids=BINDINGS)
def test_early_binding_is_recorded_and_restored(bind, get):
    names = {"mx": mx, "nn": nn, "functools": functools, "types": types}
    exec(bind, names)
    with recording(Recorder(seen := Replayer())):
        mx.eval(eval(get, names)(mx.ones(2)))
    assert seen.ops == {"ones", "tanh"}
    assert eval(get, names) is mx.tanh


def test_binding_that_the_program_changed_is_left_alone():
    acts = [mx.tanh]
    with recording(Recorder()):
        acts[0] = abs
    assert acts == [abs]


def test_function_is_still_found_as_a_key():
    gains = {mx.tanh: 5 / 3}
    with recording(Recorder()):
        assert gains[mx.tanh] == 5 / 3
        assert mx.exp not in gains
        taken = {mx.tanh}
    assert mx.tanh in taken


def test_function_taken_while_recording_works_afterwards():
    with recording(recorder := Recorder()):
        negative = mx.negative
    assert negative(mx.array(1)).item() == -1
    assert recorder.ops == 0


def test_arrays_keep_their_type_and_can_be_subclassed():
    base = mx.array
    with recording(Recorder(seen := Replayer())):

        class Tagged(mx.array):
            pass

        assert type(mx.array(1)) is type(mx.ones(1) + 1) is mx.array is base
        assert type(tagged := Tagged([1, 2])) is Tagged
        assert (tagged * 2).tolist() == [2, 4]
    assert seen.sources == {"data"}
    assert memoryview(tagged).tolist() == [1, 2]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_models_can_be_cloned(clone):
    model = nn.Sequential(nn.Linear(2, 2), mx.tanh)
    plain = bits(model(mx.ones(2)))
    with recording(Recorder(seen := Replayer())):
        cloned = clone(model)
        mx.eval(cloned(mx.ones(2)))
    assert "tanh" in seen.ops
    assert "unseen" not in seen.sources
    assert seen.results[-1:] == plain == bits(cloned(mx.ones(2)))


def test_a_function_held_by_a_subclass_of_array_is_recorded():
    class Tensor(mx.array):
        root = mx.sqrt

    assert mlxnan.explain(lambda x: Tensor.root(x), (-mx.ones(2),)).origin.op == "sqrt"
    assert Tensor.root is mx.sqrt


def test_code_that_python_has_specialised_is_recorded_and_the_flags_come_back():
    def hot(x):
        return mx.array([x[0] - 2.0, x.sum()]).T.sqrt()

    flags, x = mx.array.__flags__ & 0xFFFF, mx.ones(2)
    for _ in range(5000):
        hot(x)
    report = mlxnan.explain(hot, (x,))
    assert (report.origin.op, report.unseen) == ("sqrt", ())
    assert mx.array.__flags__ & 0xFFFF == flags
