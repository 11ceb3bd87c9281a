"""Very long graphs, and graphs whose arrays do not fit in memory."""

import gc
import json

import mlx.core as mx
import pytest
from support import bisect, explain, source_of, write

import mlxnan
from mlxnan.replay import limits
from mlxnan.report import wording

MB = 1 << 20


@pytest.mark.slow
def test_a_chain_that_mlx_can_just_differentiate_is_diagnosed(tmp_path):
    """On this stack MLX walks 2,500 chained ops, but not the taps on them as well."""
    write(
        tmp_path,
        """
        import threading
        import mlx.core as mx

        def chain(x):
            for _ in range(2500):
                x = mx.sin(x)
            return mx.sqrt(x * 0).sum()

        threading.stack_size(1 << 20)
        thread = threading.Thread(target=lambda: mx.eval(mx.grad(chain)(mx.ones(1))))
        thread.start()
        thread.join()
        """,
    )
    done, report = bisect(tmp_path, "program.py")
    assert done.returncode == 1, done.stderr
    assert (report["origin"]["op"], report["origin"]["phase"]) == ("sqrt", "backward")
    assert "Please report this" not in done.stderr


def test_many_masked_results_of_one_graph_each_keep_the_line_of_their_mask():
    reports = []
    with mlxnan.watch(on_nan=reports.append):
        x = mx.arange(3.0)
        low = [mx.where(x > 1, x, -mx.inf) + i for i in range(50)]
        high = [mx.where(x > 1, x, mx.inf) + i for i in range(50)]
        mx.eval(low, high)
        mx.eval(low[20] * 0)
        mx.eval(high[30] * 0)
    assert [source_of(report.written).split()[0] for report in reports] == ["low", "high"]


def test_past_the_most_ops_the_alarm_is_raised_with_the_reason(monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPS", 10)
    assert explain(lambda x: sum([mx.log(x)] * 9), mx.array(-1.0)).origin.op == "log"
    report = explain(lambda x: sum([mx.log(x)] * 10), mx.array(-1.0))
    assert report.found and report.origin is None
    assert "more than 10 ops" in report.why


def layers(x, faulty):
    for i in range(40):
        x = mx.sin(x) if i != faulty else mx.log(x - 2)
    return x.sum()


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(limits, "_ALWAYS_THERE", 2 * MB)
    mx.random.seed(0)


@pytest.mark.parametrize("faulty", [1, 38])
def test_arrays_that_would_not_fit_together_are_computed_again(allow_only, faulty):
    x = mx.arange(MB // 8) % 1000 / 250  # 40 of these take 20 MB
    mx.eval(x)
    limit = allow_only(10 * MB)
    report = explain(layers, x, faulty)
    assert mx.get_peak_memory() < limit
    assert report.origin.op == "log"


def test_with_no_free_memory_a_step_that_ran_still_gets_its_origin(allow_only):
    def step(weights, x):
        def loss(weights):
            y = x
            for i, weight in enumerate(weights):
                y = mx.sin(y * weight) if i != 2 else mx.sqrt(y * weight)
            return y.sum()

        return mx.value_and_grad(loss)(weights)

    x, weights = mx.random.uniform(-1e-3, 1, (MB // 8,)), [mx.ones(1) for _ in range(12)]
    mx.eval(x, weights)
    gc.collect()  # or an earlier test's arrays could be freed later, and make room
    allow_only(0)
    report = explain(step, weights, x)
    assert (report.origin.op, report.origin.phase) == ("sqrt", "forward")
    assert wording.ONE_RESULT in report.notes
    json.dumps(report.to_dict(), allow_nan=False)


def test_a_mask_written_in_every_layer_is_stored_once_for_all_rows(allow_only):
    def attend(x, keep):
        for _ in range(40):
            x = x + mx.exp(mx.where(keep, mx.sin(x), -mx.inf))
        return mx.log(-x).sum()

    x, keep = mx.random.uniform(shape=(64, 32, 32)), mx.tri(32) > 0
    mx.eval(x, keep)
    limit = allow_only(12 * MB)
    assert explain(attend, x, keep).origin.op == "log"
    assert mx.get_peak_memory() < limit


def test_a_long_graph_needs_room_on_the_host_and_a_short_one_none(allow_only, monkeypatch):
    allow_only(0)
    assert explain(lambda x: sum([mx.log(x)] * 200), mx.array(-1.0)).origin.op == "log"
    monkeypatch.setattr(mx, "get_cache_memory", lambda: 0)
    monkeypatch.setattr(limits, "_left_on_the_host", lambda: 0)
    assert explain(mx.log, mx.array(-1.0)).origin.op == "log"
    report = explain(lambda x: sum([mx.log(x)] * 200), mx.array(-1.0))
    assert report.found and "in the free memory" in report.why


def test_an_inf_is_judged_with_no_free_memory(allow_only):
    x = mx.ones(MB // 8)
    allow_only(0)
    assert explain(lambda x: layers(x, None) / 0, x).origin.op == "divide"


def test_an_inf_that_could_not_be_judged_is_not_passed_off_as_clean(monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPS", 10)
    with pytest.warns(RuntimeWarning, match="a mask or a fault"), mlxnan.watch():
        mx.eval(layers(mx.ones(1), None) / 0)
