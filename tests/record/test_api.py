"""Every public callable of MLX is recorded, handled specially, or known to be irrelevant."""

import functools
from types import SimpleNamespace

import mlx.core as mx
import pytest
from record import reads
from record.api_examples import EXAMPLES, run
from record.comparing import MLX_IS_OLDER, Replayer, bits

from mlxnan.graph.functions import resolve
from mlxnan.record import patch
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder

TESTED_ELSEWHERE = {
    "test_reads.py": [*reads.READS, *reads.SAVES, "async_eval", "synchronize"],
    "test_special_calls.py": """load from_dlpack array.__init__ array.__deepcopy__
        array.__setstate__ export_function exporter import_function fast.metal_kernel
        fast.cuda_kernel fast.precompiled_cuda_kernel distributed.all_gather distributed.all_max
        distributed.all_min distributed.all_sum distributed.sum_scatter distributed.send
        distributed.recv distributed.recv_like""".split(),  # noqa: SIM905
    "test_random_programs.py": ["compile"],
}


def public_names():
    for prefix in ("", "fast.", "linalg.", "fft.", "random.", "distributed."):
        module = getattr(mx, prefix[:-1]) if prefix else mx
        for name in dir(module):
            value = getattr(module, name)
            if name[0] != "_" and callable(value) and not isinstance(value, type):
                yield prefix + name
    inherited = {"__new__", "__doc__", "__module__", "__hash__", "__weakref__", "__dict__"}
    yield from (f"array.{name}" for name in vars(mx.array) if name not in inherited)
    yield from (f"array.at.{name}" for name in dir(mx.ArrayAt) if name[0] != "_")


def test_every_public_callable_is_accounted_for():
    known = {op for op, _ in EXAMPLES}.union(patch.IRRELEVANT, *TESTED_ELSEWHERE.values())
    assert set(public_names()) - known == {"array.at"}  # whose methods are listed one by one


def test_nothing_that_makes_an_array_is_called_irrelevant():
    assert not patch.IRRELEVANT & {op for op, _ in EXAMPLES}


def _or_error(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return error


def _plain(source, device):
    with mx.stream(device):
        return bits([run(source), mx.random.state[0]])


def _device_and_plain(source):
    """What a GPU refuses, as it does most of `linalg`, runs on the CPU as it would in a program."""
    for device in mx.default_device(), mx.cpu:
        if not isinstance(plain := _or_error(_plain, source, device), Exception):
            break
    return device, plain


def _recorded(source, device, replayer):
    replayer.clear()
    with mx.stream(device):
        outputs = run(source)
    mx.eval(outputs)
    seen = SimpleNamespace(**{name: value.copy() for name, value in vars(replayer).items()})
    seen.bits = bits([outputs, mx.random.state[0]])
    return seen


@functools.cache
def outcomes():
    """One recording serves all examples, because each takes far longer to enter than to run."""
    plain = {source: _device_and_plain(source) for _, source in EXAMPLES}
    with recording(Recorder(replayer := Replayer())):
        return {
            source: (outcome, _or_error(_recorded, source, device, replayer))
            for source, (device, outcome) in plain.items()
        }


def _same_function(op, other):
    return op == other or ("array." not in op + other and resolve(op) is resolve(other))


@pytest.mark.parametrize(("op", "source"), EXAMPLES, ids=[source for _, source in EXAMPLES])
def test_example_is_recorded_and_replays(op, source):
    plain, seen = outcomes()[source]
    if isinstance(plain, Exception) and (MLX_IS_OLDER or "NYI" in str(plain)):
        assert type(seen) is type(plain)
        pytest.skip(f"this MLX cannot run it: {plain}")
    assert not isinstance(seen, Exception), seen
    assert seen.bits == plain
    assert any(_same_function(op, other) for other in seen.ops)
    assert seen.sources <= {"data"}
    assert set(seen.results) == set(plain[:-1])
    assert seen.replayed == seen.real
