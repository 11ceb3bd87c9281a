"""What a guard checks beside each call's results: labels, and with `every=N` the other calls."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from support import alarm, python, write

import mlxnan
from mlxnan.monitor import index_arguments


def loss(labels):
    losses = nn.losses.cross_entropy(mx.zeros((3, 10)), labels)
    return mx.where(labels == -100, 0, losses).sum()


@pytest.mark.parametrize("options", [{}, {"every": 50}, {"keep_inputs": False}])
@pytest.mark.parametrize("label", [10, -50])
def test_a_label_out_of_range_is_found_in_any_call(options, label):
    step = mlxnan.compile(loss, **options)
    for labels in ([1, 2, 3], [0, -100, 9], [4, 4, 4]):
        step(mx.array(labels))
    report = alarm(step, mx.array([1, label, 3]))
    assert (report.origin.kind, report.when) == ("index", "call 4 of loss()")


@pytest.mark.parametrize("options", [{}, {"every": 50}, {"keep_inputs": False}])
def test_labels_are_checked_after_calls_that_had_none(options):
    step = mlxnan.compile(lambda x, labels=None: x if labels is None else loss(labels), **options)
    step(mx.ones(1))
    assert alarm(step, mx.ones(1), mx.array([1, 10, 3])).origin.kind == "index"


@pytest.mark.parametrize("other", [(mx.int32, 0.0), (mx.bfloat16, 1.0)])
def test_each_trace_has_its_own_labels(other):
    step = mlxnan.compile(lambda y, weight: loss(y.astype(mx.int32)) if weight else y.sum())
    step(mx.array([1, 2, 3]), 1.0)
    step(mx.array([1, 2, 3], other[0]), other[1])
    assert alarm(step, mx.array([1, 10, 3]), 1.0).origin.kind == "index"


def test_a_masked_label_does_not_excuse_the_same_id():
    step = mlxnan.compile(lambda ids, labels: mx.ones(10)[ids].sum() + loss(labels))
    labels = mx.array([1, -100, 3])
    step(mx.array([1, 2, 3]), labels)
    assert alarm(step, labels, labels).origin.kind == "index"


def test_labels_in_range_are_inspected_once(monkeypatch):
    made, real = [], index_arguments.Inspection
    monkeypatch.setattr(
        index_arguments, "Inspection", lambda *a, **k: made.append(1) or real(*a, **k)
    )
    step = mlxnan.compile(lambda ids: mx.ones((100, 2))[ids].sum())
    for top in range(1, 100):
        step(mx.array([0, top]))
    assert len(made) == 1


def test_a_skipped_call_with_a_bad_id_never_runs():
    state = [mx.zeros(4)]

    def add(ids):
        state[0] = state[0].at[ids].add(1)

    step = mlxnan.compile(add, state, state, on_nan="skip")
    with pytest.warns(RuntimeWarning, match="out of range"):
        for ids in ([0], [1 << 30], [3]):
            step(mx.array(ids))
    assert state[0].tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("keep_inputs", [True, False])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16])
def test_every_checks_a_large_result_between_two_checks(keep_inputs, dtype):
    step = mlxnan.compile(lambda x: mx.log(x), every=4, keep_inputs=keep_inputs)
    for value in (6e4, 6e4, 6e4, 6e4, 1, -1, 1):
        step(mx.full(1 << 14, value, dtype))
    assert alarm(step, mx.ones(1 << 14, dtype)).when.endswith(
        "call 6 of <lambda>()" if keep_inputs else "call 7 of <lambda>()"
    )


@pytest.mark.parametrize("keep_inputs", [True, False])
def test_every_checks_the_last_calls_when_the_guard_is_freed(keep_inputs):
    reports = []
    step = mlxnan.compile(
        lambda x: mx.log(x), every=50, on_nan=reports.append, keep_inputs=keep_inputs
    )
    for value in (1.0, -1.0):
        step(mx.array(value))
    assert not reports
    del step
    assert len(reports) == 1 and reports[0].when.endswith("call 2 of <lambda>()")


def test_every_checks_the_last_calls_at_exit(tmp_path):
    source = """
        import mlx.core as mx, mlxnan
        step = mlxnan.compile(lambda x: mx.log(x), every=50)
        print(step(mx.array(-1.0)).item())
        """
    done = python(tmp_path, write(tmp_path, source))
    assert (done.returncode, done.stdout) == (1, "nan\n")
    assert "NaN in log" in done.stderr and "Traceback" not in done.stderr
