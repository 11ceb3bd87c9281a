"""An exception from the program's signal handler reaches the program, wherever mlxnan is."""

import functools
import itertools
import signal
import sys
import time

import mlx.core as mx
import numpy as np
import pytest
from support import explain

import mlxnan
from mlxnan.record.recorder import active
from mlxnan.record.state import setting, thread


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
def own_timer():
    earlier = signal.getsignal(signal.SIGALRM)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, earlier)


def interrupted(kind, seconds, work):
    """Does the exception arrive, rather than the work go on long after the timer ran out?"""
    signal.signal(signal.SIGALRM, HANDLERS[kind])
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline:
            work()
    except kind:
        return True
    return False


def reads():
    x = (mx.ones(3) + 1) * 2
    return x.sum().item(), np.array(x + 1), mx.grad(lambda x: x.sum())(x).tolist()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 runs handlers at any instruction")
@pytest.mark.parametrize("kind", HANDLERS)
def test_no_interrupt_of_a_watched_loop_is_lost_and_the_watch_goes_on(kind):
    delays = np.random.default_rng(0).uniform(0.0005, 0.002, 150)
    with mlxnan.watch(strict=True):
        assert all(interrupted(kind, delay, reads) for delay in delays)
        with pytest.raises(mlxnan.NonFiniteError, match="NaN in log"):
            mx.log(mx.array(-1.0)).item()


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
