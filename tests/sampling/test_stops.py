"""`stop_gradient` paths, with real faults of MLX's compile in processes with their own caches."""

import mlx.core as mx
import pytest
from sampling.auditing import audit
from support import bisect, explain, needs_mlx, raised_by_a_handler, write

from mlxnan.graph import functions
from mlxnan.sampling import compiled_runs

# MLX gives the kernels for the constants (21, 5) and (2, 15) one name.
COLLISION = """
    import mlx.core as mx

    @mx.compile
    def response(reading, floor, gain, temperature):
        noise = mx.random.permutation(reading)
        return mx.sqrt(mx.stop_gradient((noise - floor) * temperature) / gain)

    one = mx.array(1.0)
    mx.eval(response(mx.array([25.0, 30.0]), 21, 5, one))
    mx.eval(response(mx.array([3.0, 8.0]), 2, 15, one))
"""


@pytest.mark.slow
@pytest.mark.skipif(mx.default_device() != mx.Device(mx.cpu), reason="a fault of the CPU back end")
def test_the_barrier_cures_and_the_folk_remedy_only_hides(tmp_path):
    (tmp_path / "temp").mkdir()
    done, report = bisect(tmp_path, write(tmp_path, COLLISION), env={"TMPDIR": f"{tmp_path}/temp"})
    (stop,) = report["noise"]["stop_gradients"]
    assert (stop["line"], stop["kernel"]) == (6, report["kernel"]["name"])
    assert [(v["name"], v["effect"]) for v in stop["variants"]] == [
        ("as written", "fails"),
        ("barrier", "cures"),
        ("folk remedy", "hides"),
        ("uncompiled", "cures"),
    ]
    assert stop["values_agree"] is not True and stop["leaks"] is False
    assert "+ 0.0 * temperature" in done.stderr and "only hides" in done.stderr
    assert report["noise"]["reruns"]["verdict"] == "any key"


@needs_mlx("0.31.1", "returning a fused stop_gradient without a crash")
def test_a_healthy_compiled_step():
    def loss(x, temperature):
        return mx.exp(mx.stop_gradient(x * temperature)) @ x

    def program():
        return mx.compile(mx.value_and_grad(loss))(mx.arange(4.0), mx.array(0.5))

    (stop,) = audit(program).noise.stops
    assert stop.kernel.endswith("MultiplyExp") and stop.problem is None
    assert (stop.values_agree, stop.gradients_agree, stop.leaks) == (True, True, False)
    assert [variant.effect for variant in stop.variants] == ["healthy"] * 4
    assert [variant.fused for variant in stop.variants] == [True, False, True, False]


def gradient(x):
    return mx.grad(lambda x: (x * mx.stop_gradient(1 / x)).sum())(x)


def test_an_uncompiled_one_takes_no_room_in_the_text():
    report = explain(gradient, mx.zeros(2))
    (stop,) = report.noise.stops
    assert (stop.compiled, stop.leaks, stop.variants) == (False, False, ())
    assert not list(report.noise.rows())


def test_a_leak_is_seen(monkeypatch):
    monkeypatch.setitem(functions._SPECIAL, "stop_gradient", lambda x: x * 1)
    assert "A gradient leaks" in " ".join(str(explain(gradient, mx.zeros(2))).split())


def test_with_no_budget_the_kernel_is_still_named(tmp_path):
    source = """
        import mlx.core as mx
        mx.eval(mx.compile(lambda x: mx.stop_gradient(mx.log(x)) * x)(mx.zeros(2)))
    """
    (stop,) = bisect(tmp_path, "--budget", 0, write(tmp_path, source))[1]["noise"]["stop_gradients"]
    assert stop["kernel"] == "CompiledLogMultiply" and "budget" in stop["problem"]
    assert (stop["values_agree"], stop["variants"]) == (None, [])


def test_an_error_from_a_signal_handler_is_no_failure_of_a_compiled_replay(monkeypatch):
    step = mx.compile(lambda x: mx.stop_gradient(mx.log(x)) * x)
    with raised_by_a_handler(TypeError) as send_signal:
        monkeypatch.setattr("mlxnan.replay.sandbox.Sandbox.run", send_signal)
        explain(step, mx.zeros(2))


def test_an_ordinary_alarm_does_not_wait_for_one_that_only_feeds_it(monkeypatch):
    monkeypatch.setattr("mlxnan.replay.sandbox.Sandbox.run", None)
    report = explain(mx.compile(lambda x: mx.log(mx.stop_gradient(x))), -mx.ones(2))
    (stop,) = report.noise.stops
    assert (stop.compiled, stop.leaks, stop.values_agree, stop.problem) == (True, False, None, None)


@pytest.mark.parametrize(
    ("other", "agrees"),
    [([1 + 1e-6, -mx.inf], True), ([1.01, -mx.inf], False), ([1, mx.nan], False), ([1, 0], False)],
)
def test_only_rounding_may_differ(other, agrees):
    assert compiled_runs.agree([mx.array(other, mx.float32)], [mx.array([1, -mx.inf])]) == agrees
