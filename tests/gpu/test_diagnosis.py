"""What a diagnosis must get right when the default device is a GPU."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support import alarm, explain, needs_gpu, needs_metal

import mlxnan
from mlxnan.graph import functions

pytestmark = needs_gpu
ATTENTION = "fast.scaled_dot_product_attention"


@pytest.mark.parametrize(
    ("function", "x", "headline"),
    [
        (lambda x: x @ x, mx.full((2, 2), 3e19, mx.bfloat16), "bfloat16 overflow in matmul"),
        (mx.exp, mx.array([1.0, 100.0]), "float32 overflow in exp"),
        (lambda x: 1e30 / x, mx.array([1.0, 1e-30]), "float32 overflow in divide"),
        (lambda x: x.sum(0), mx.full((2, 2), 3e38), "float32 overflow in sum"),
    ],
)
def test_an_overflow_of_a_wide_dtype_is_called_one(function, x, headline):
    report = explain(lambda x: function(x), x)
    assert report.headline == headline and report.why.startswith("In float64 this value is")


def test_an_overflow_in_cross_entropy_is_one_of_its_logits_dtype():
    logits = mx.array([[40_000, -40_000]], mx.float16)
    report = explain(nn.losses.cross_entropy, logits, mx.array([1]))
    assert report.headline.startswith("float16 overflow") and report.inside_op is False
    assert report.why == "In float32 this value is 80,000, but float16 ends at 65,504."


def test_no_diagnosis_moves_another_threads_ops_to_the_cpu(monkeypatch, tmp_path):
    seen = set()

    def stream(device, real=mx.stream):
        seen.add(str(device))
        return real(device)

    monkeypatch.setattr(mx, "stream", stream)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # the other thread, which now waits for work
        for function in mx.exp, mx.grad(lambda x: ((x - 100) ** 0.0).sum()):
            report = alarm(mlxnan.compile(function, capture=tmp_path), mx.full((2, 2), 100.0).T)
            assert mlxnan.load(report.capture).report.headline == report.headline
    assert not seen


@needs_metal
class TestSubnormals:
    def test_a_flushed_divisor_is_no_fault_of_mlx(self):
        report = explain(lambda x: x / x, mx.array([1e-40, 1.0]))
        assert report.headline.startswith("division by zero") and report.inside_op is False
        assert report.why.endswith("The GPU treats values under 1.2e-38 as 0.")
        assert any(fix.finite for fix in report.fixes)

    def test_a_flushed_epsilon_is_named(self):
        report = explain(lambda x: x / (x + 1e-40), mx.array([0.0, 1.0]))
        assert "The epsilon 1e-40 before it is 0 on the GPU" in report.why

    def test_a_subnormal_that_plays_no_part_is_not_mentioned(self):
        assert "GPU" not in explain(mx.sqrt, mx.array([1e-40, -1.0])).why


class TestFloat64:
    @staticmethod
    def log(x):
        wide = x.astype(mx.float64, stream=mx.cpu)
        return mx.log(wide, stream=mx.cpu)

    def test_inside_grad(self):
        def loss(x):
            return self.log(x * 2).astype(mx.float32, stream=mx.cpu).sum()

        report = explain(mx.value_and_grad(loss), mx.array([1.0, -1.0]))
        assert (report.origin.op, report.origin.dtype) == ("log", "float64")

    def test_into_argmax(self):
        report = explain(lambda x: mx.argmax(self.log(x), stream=mx.cpu), mx.array([1.0, -1.0]))
        assert report.headline == "NaN in log, which is swallowed by argmax"

    @pytest.mark.parametrize("options", [{"keep_inputs": False}, {"every": 2}, {"strict": True}])
    def test_in_each_mode_of_the_guard(self, options):
        step = mlxnan.compile(self.log, **options)
        report = alarm(lambda: (step(mx.array([1.0, -1.0])), step(mx.ones(2))))
        assert (report.when, report.results[0].dtype) == ("call 1 of log()", "float64")

    def test_a_capture_is_replayed_in_it_on_the_cpu(self, tmp_path):
        report = alarm(mlxnan.compile(mx.exp, capture=tmp_path), mx.array([100.0]))
        assert not mlxnan.load(report.capture).replay(dtype="float64").found


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_every_n_finds_the_bad_call_although_scatters_are_unordered(dtype):
    mx.random.seed(0)
    model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64))
    model.set_dtype(dtype)
    optimizer = optim.Adam(1e-3)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]

    def update(tokens, scale):
        def loss():
            return nn.losses.cross_entropy(model(tokens), tokens).mean() * mx.sqrt(scale)

        value, grads = nn.value_and_grad(model, loss)()
        optimizer.update(model, grads)
        return value

    step = mlxnan.compile(update, state, state, every=50)
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        for call in range(1, 101):
            step(mx.random.randint(0, 64, (512,)), mx.array(-1.0 if call == 75 else 1.0))
    report = caught.value.report
    assert (report.headline, report.when) == ("NaN in sqrt", "call 75 of update()")
    assert optimizer.step.item() == 74 and not mlxnan.scan(state).found


@needs_metal
@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_a_scatter_that_drops_a_nan_update_is_a_silent_fault(name):
    def scatter(x):
        return getattr(mx.zeros(2).at[mx.array([0, 1])], name)(mx.log(x))

    report = explain(scatter, mx.array([2.0, -1.0]))
    assert report.headline == f"NaN in log, which is swallowed by at.{name}"


class TestAttention:
    q = mx.ones((1, 1, 1, 64))
    k = mx.ones((1, 1, 3, 64))

    def attend(self, mask):
        return mx.fast.scaled_dot_product_attention(self.q, self.k, self.k, scale=1, mask=mask)

    @pytest.fixture
    def as_on_metal(self, monkeypatch):
        """The simulated GPU has no fused kernel, so replays get one that also gives no NaN."""
        real = mx.fast.scaled_dot_product_attention
        monkeypatch.setitem(
            functions._SPECIAL, ATTENTION, lambda *a, **k: mx.nan_to_num(real(*a, **k))
        )

    @needs_metal
    def test_a_nan_in_the_mask_that_the_kernel_skips(self, as_on_metal):
        report = explain(lambda x: mx.nan_to_num(self.attend(mx.log(x))), mx.array([1, -1.0, 1]))
        assert report.headline == f"NaN in log, which is swallowed by {ATTENTION}"

    @needs_metal
    def test_a_row_that_is_all_masked(self, as_on_metal):
        report = explain(lambda: mx.nan_to_num(self.attend(mx.full((3,), -math.inf))))
        assert report.silent.kind == "no-finite-logit" and "no key" in report.why

    def test_an_ordinary_mask_or_a_nan_that_is_passed_on_and_discarded_is_none(self):
        assert not explain(lambda: self.attend(mx.array([0, 0, -math.inf]))).found
        wide = mx.ones((1, 1, 1, 48))  # for which there is no fused kernel

        def discarded(x):
            attend = mx.fast.scaled_dot_product_attention
            return mx.nan_to_num(attend(wide, wide, wide, scale=1, mask=mx.log(x)))

        assert not explain(discarded, mx.array([-1.0])).found

    def test_what_ran_under_grad_is_only_ever_run_again_under_it(self, monkeypatch):
        real, depth, outside = mx.fast.scaled_dot_product_attention, [0], []

        def attention(*args, **kwargs):
            outside.append(not depth[0])
            return real(*args, **kwargs)

        def counted(function):
            def call(*args, **kwargs):
                depth[0] += 1
                try:
                    return function(*args, **kwargs)
                finally:
                    depth[0] -= 1

            return call

        def transform(op, by_role, options, real=functions.transform):
            made = real(op, by_role, options)
            return counted(made) if op in ("value_and_grad", "vjp") else made

        monkeypatch.setitem(functions._SPECIAL, ATTENTION, attention)
        monkeypatch.setattr("mlxnan.replay.interpreter.transform", transform)
        monkeypatch.setattr(mx, "vjp", counted(mx.vjp))

        def loss(q):
            output = mx.fast.scaled_dot_product_attention(q, q, q, scale=1)
            return output.sum(), mx.argmax(output)

        step = mlxnan.compile(mx.value_and_grad(loss), strict=True)
        with suppress(mlxnan.NonFiniteError):
            step(mx.full((1, 1, 2, 64), 100, mx.float16))
        assert len(outside) > 3 and not any(outside)
