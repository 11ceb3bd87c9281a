"""However the program evaluates an array, the listener hears of it."""

import io
import pickle

import mlx.core as mx
import numpy as np
import pytest
from record.comparing import Replayer, bits
from record.reads import READS, SAVES
from support import needs_mlx

import mlxnan
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder
from mlxnan.record.state import paused


def read(source):
    names = {"mx": mx, "np": np, "io": io, "pickle": pickle, "x": mx.array(2) * 3}
    return repr(eval(source, names))


@pytest.mark.parametrize(("name", "source"), [(n, s) for n in READS for s in READS[n]])
def test_read_gives_one_window_and_the_same_answer(name, source):
    if name[6:] in ("__complex__", "__index__", "__bytes__") and not hasattr(mx.array, name[6:]):
        pytest.skip("this MLX lacks it")
    if name == "array.__dlpack__" and mx.metal.is_available():
        pytest.skip("numpy refuses a Metal buffer")
    plain = read(source)
    with recording(Recorder(seen := Replayer())):
        assert read(source) == plain
    assert seen.results == seen.replayed == bits(mx.array(6))


@pytest.mark.parametrize("name", SAVES)
def test_save_gives_a_window_and_writes_the_file(name, tmp_path):
    suffix, source = SAVES[name]
    file = str(tmp_path / f"saved.{suffix}")
    with recording(Recorder(seen := Replayer())):
        eval(source, {"mx": mx, "file": file, "x": mx.arange(3.0) * 2})
    assert seen.results == seen.replayed == bits(mx.load(file)) == bits(mx.array([0.0, 2.0, 4.0]))


@pytest.mark.parametrize("wait", ["mx.synchronize()", "mx.eval(x)", "mx.array(1).item()"])
def test_async_results_wait_for_the_next_blocking_read(wait):
    with recording(Recorder(seen := Replayer())):
        x = mx.array(2) * 3
        mx.async_eval(x)
        assert not seen.results
        eval(wait, {"mx": mx, "x": x})
    assert seen.results[:1] == seen.replayed[:1] == bits(mx.array(6))


@pytest.mark.parametrize("source", ["np.array(x)", "np.asarray(x)", "np.exp(x)", "memoryview(x)"])
def test_alarm_gets_out_through_the_buffer_protocol(source):
    with pytest.raises(mlxnan.NonFiniteError), mlxnan.watch():
        eval(source, {"np": np, "x": mx.log(mx.array(-1.0))})


def test_read_inside_a_transform_is_checked_when_it_ends():
    def loss(x):
        (x * 3).item()
        return x * x

    with recording(Recorder(seen := Replayer())):
        mx.grad(loss)(mx.array(2.0))
    assert seen.results == seen.replayed == bits(mx.array(6.0))


@needs_mlx("0.32.0", "errors in the buffer protocol, and aborts")
def test_a_failed_read_of_our_own_does_not_reach_the_program():
    without_a_value = []
    mx.vmap(lambda x: without_a_value.append(x) or -x)(mx.ones(2))
    with mlxnan.watch():
        with paused(), pytest.raises(RuntimeError):
            np.asarray(without_a_value[0])
        assert np.asarray(mx.ones(1)).tolist() == [1]
