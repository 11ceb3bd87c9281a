"""Very long graphs, and graphs whose arrays do not fit in memory."""

import json

import mlx.core as mx
import pytest
from support import bisect, explain, source_of, write

import mlxnan
from mlxnan.replay import limits

MB = 1 << 20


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


def test_without_room_for_its_arrays_a_diagnosis_says_so_and_stays_in_the_limit(allow_only):
    x = mx.ones(MB // 2)  # 40 of these take 80 MB
    limit = allow_only(70 * MB)
    report = explain(layers, x, 38)
    assert mx.get_peak_memory() < limit
    assert report.found and report.origin is None
    assert "half the free memory" in report.why
    assert "The first NaN on the way to the result is in log, at" in report.why
    json.dumps(report.to_dict(), allow_nan=False)


def test_a_long_graph_needs_room_of_its_own_and_a_short_one_none(allow_only):
    allow_only(0)
    assert explain(layers, mx.ones(1), 1).origin.op == "log"
    report = explain(lambda x: sum([mx.log(x)] * 1000), mx.array(-1.0))
    assert report.found and "in the free memory" in report.why


def test_arrays_that_are_all_nan_need_no_room(allow_only):
    x = mx.ones(MB // 2)
    limit = allow_only(70 * MB)
    assert explain(layers, x, 1).origin.op == "log"
    assert mx.get_peak_memory() < limit


def test_an_inf_that_could_not_be_judged_is_not_passed_off_as_clean(allow_only):
    x = mx.ones(MB // 2)
    allow_only(70 * MB)
    with pytest.warns(RuntimeWarning, match="half the free memory"), mlxnan.watch():
        mx.eval(layers(x, None) / 0)
