"""An exception from the program's signal handler reaches the program, wherever mlxnan is."""

import functools
import gc
import inspect
import itertools
import signal
import sys
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support import explain

import mlxnan
from mlxnan.patch import type_slots
from mlxnan.record.recorder import active
from mlxnan.record.state import setting, thread

pytestmark = pytest.mark.slow
WITHOUT_SIGNALS = setting.__exit__.__code__, type_slots._get_buffer.__code__


def raising(kind):
    def handler(number, frame):
        raise kind

    return handler


def once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise TimeoutError


def forgetful(message, number, frame):
    del number, frame
    raise RuntimeError(message)


HANDLERS = {
    TimeoutError: once,
    RuntimeError: functools.partial(forgetful, "late"),
    ValueError: raising(ValueError),
    KeyboardInterrupt: raising(KeyboardInterrupt),
}


@pytest.fixture(autouse=True)
def own_handler():
    earlier = signal.getsignal(signal.SIGALRM)
    yield
    signal.signal(signal.SIGALRM, earlier)


def reads():
    x = (mx.ones(3) + 1) * 2
    return x.sum().item(), np.array(x + 1)


def interrupted_at(nth, kind, work):
    """Signal as the nth Python function starts. Return whether it was sent, and arrived."""
    calls = itertools.count()

    def on_call(frame, event, argument):
        # Python runs a handler as a function starts, unless that was switched off.
        is_start = not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_start and frame.f_code not in WITHOUT_SIGNALS and next(calls) == nth:
            signal.raise_signal(signal.SIGALRM)

    signal.signal(signal.SIGALRM, HANDLERS[kind])
    try:
        sys.settrace(on_call)
        work()
    except kind:
        return True, True
    finally:
        sys.settrace(None)
    return nth is not None and next(calls) > nth, False


@pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 runs handlers at any instruction")
@pytest.mark.parametrize("kind", HANDLERS)
def test_no_interrupt_of_a_watched_loop_is_lost_and_the_watch_goes_on(kind, no_collection):
    with mlxnan.watch():
        reads()  # fills the caches, so that each later run makes the same calls
        for nth in itertools.count():
            was_sent, has_arrived = interrupted_at(nth, kind, reads)
            assert was_sent == has_arrived, nth
            if not was_sent:
                break
        with pytest.raises(mlxnan.NonFiniteError, match="NaN in log"):
            mx.log(mx.array(-1.0)).item()
    assert nth > 100


def test_freeing_what_was_recorded_runs_no_python_in_which_an_interrupt_would_be_lost():
    custom = mx.custom_function(lambda x: x)
    with mlxnan.watch():
        custom.vjp(lambda primal, cotangent, output: cotangent)
        made = [custom, nn.Linear(2, 2), mx.compile(lambda x: x[x.argmax()])]
        made += [mlxnan.compile(lambda x: x - mx.inf), *(f(mx.ones(2)) for f in made)]
        made.append(made[3](mx.ones(2)))
        mx.eval(made[4:])
    gone = [weakref.ref(item) for item in made[1:]]
    del custom
    gc.collect()
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code))
    made.clear()
    gc.collect()
    sys.setprofile(None)
    assert called == [] and not any(reference() for reference in gone)


@pytest.mark.parametrize("kind", HANDLERS)
def test_an_interrupt_of_a_diagnosis_is_not_taken_for_a_failure_of_ours(kind, monkeypatch):
    calls, real = [], mx.eval

    def diagnose(interrupt_at):
        def evaluate(*args):
            calls.append(None)
            if len(calls) == interrupt_at:
                signal.raise_signal(signal.SIGALRM)
            real(*args)

        calls.clear()
        signal.signal(signal.SIGALRM, HANDLERS[kind])
        with mlxnan.watch(on_nan=lambda report: None), monkeypatch.context() as patch:
            patch.setattr(mx, "eval", evaluate)
            x = mx.full((4, 2), 300, mx.float16)
            (x * x * 0).sum().item()

    diagnose(None)
    for nth in range(1, len(calls), len(calls) // 8):
        with pytest.raises(kind):
            diagnose(nth)


def test_numpy_may_raise_on_nan_and_keeps_doing_so():
    with np.errstate(all="raise"):
        report = explain(lambda x: mx.log(x).sum(), mx.array([2.0, -1.0]))
        assert report.why.startswith("log(-1) is NaN") and report.fixes
        assert set(np.geterr().values()) == {"raise"}


def test_the_watch_goes_on_after_an_interrupt_at_each_call_of_a_transform():
    x, alarms = mx.ones(3), []

    def is_interrupted_at(nth):
        calls = itertools.count()

        def on_call(frame, event, argument):
            # Python runs a handler as a function is entered, unless that was switched off.
            if frame.f_code is not setting.__exit__.__code__ and next(calls) == nth:
                raise KeyboardInterrupt(frame)  # which a real one holds in its traceback

        try:
            sys.settrace(on_call)
            mx.grad(lambda x: x.sum())(x)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    with mlxnan.watch(on_nan=alarms.append):
        is_interrupted_at(None)  # fills the caches, so that each later run makes the same calls
        for nth in itertools.takewhile(is_interrupted_at, itertools.count()):
            assert active() is not None and thread.nodes is None, nth
        mx.log(mx.array(-1.0)).item()
    assert nth > 100 and len(alarms) == 1
