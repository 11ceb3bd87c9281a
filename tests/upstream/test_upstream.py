"""The op at which an origin's operand went wrong, on programs that mark it with `# UPSTREAM`."""

import gc
import math
import runpy
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support import alarm, explain, needs_mlx, source_of

import mlxnan
from mlxnan.record import links
from mlxnan.report.page import as_page
from mlxnan.upstream import rounding

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))
CAUSES = {
    "cancellation": "pairwise running",
    "underflow": "epsilon forward likelihood square underflow",
    "rounding": "clip cosine decay noise sigmoid tanh timestamps",
    "wrap": "int16 uint8",
    "empty-selection": "class masks scatter slice two",
    "schedule": "schedule temperature",
    "mask": "mask",
    "data": "zero",
}

FACTORS = needs_mlx("0.32.0", "a linalg op that is safe to replay on other values")

pytestmark = pytest.mark.usefixtures("uncompiled")


def watched(function, *args):
    def run():
        with mlxnan.watch():
            function(*args)

    return alarm(run)


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.stem)
def test_the_marked_line_is_upstream_and_an_ordinary_operand_has_none(
    program, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    report = watched(runpy.run_path, str(program))
    upstream = report.to_dict()["upstream"]
    if program.name.startswith("ordinary_"):
        assert upstream is None and report.origin is not None
        return
    assert source_of(report.upstream.place).endswith("# UPSTREAM")
    assert program.name.split("_")[0] in CAUSES[upstream["cause"]].split()
    assert report.headline.startswith(report.upstream.title)
    assert len(str(report).splitlines()) <= 30


def one_pass_deviation(x):
    variance = (x * x).mean(-1) - mx.square(x.mean(-1))
    return mx.sqrt(variance)


def test_the_report_has_the_real_and_the_exact_value_in_every_view():
    x = 1500 + 0.2 * mx.random.normal((64, 16), key=mx.random.key(0))
    report = explain(one_pass_deviation, x)
    upstream, (row,) = report.upstream, report.origin.index
    real = ((x * x).mean(-1) - mx.square(x.mean(-1)))[row].item()
    assert (upstream.place.index, float(upstream.place.value)) == ((row,), real)
    assert upstream.exact == pytest.approx(np.array(x, np.float64)[row].var(), rel=1e-6)
    assert report.to_dict()["upstream"]["kind"] == "wrong"
    text = str(report)
    assert text.index("variance = (x") < text.index("mx.sqrt(variance)") < text.index("  Root ")
    assert "Root cause" in as_page(report)


def test_a_cancellation_that_is_not_what_made_the_operand_negative_is_not_named():
    def function(x):
        return mx.sqrt((x * x).mean(-1) - mx.square(x.mean(-1)) - 50)

    x = 1500 + 0.2 * mx.random.normal((64, 16), key=mx.random.key(0))
    assert explain(function, x).upstream is None


def test_a_finding_that_a_replay_does_not_prove_is_dropped():
    def function(x):
        return mx.log((x > 5).sum() * mx.zeros(()))  # selecting more would not help

    assert explain(function, mx.ones(3)).upstream is None


def test_a_quotient_of_integers_that_is_rounded_down_has_not_wrapped():
    assert explain(lambda i: mx.sqrt(i // 2), mx.array([-1, -4])).upstream is None


def test_a_gradient_is_followed_back_where_both_operands_were_broadcast():
    gradient = mx.grad(lambda b, a: (a / mx.exp(b)).sum())
    upstream = explain(gradient, mx.array([[1.0], [2], [-200]]), mx.ones((1, 4))).upstream
    assert (upstream.cause, upstream.place.index) == ("underflow", (2, 0))


def test_the_gradient_of_a_numerator_is_followed_back_though_the_loss_is_not_evaluated():
    gradient = mx.grad(lambda a, b: (a / mx.exp(b)).sum())
    upstream = explain(gradient, mx.ones(3), mx.array([1.0, 2, -200])).upstream
    assert (upstream.cause, upstream.place.index) == ("underflow", (2,))


def density(scales, angle):
    (wide, thin), cos, sin = mx.exp(scales), mx.cos(angle), mx.sin(angle)
    a, c = cos * cos * wide + sin * sin * thin, sin * sin * wide + cos * cos * thin
    b = cos * sin * (wide - thin)
    determinant = a * c - b * b
    return mx.exp(-0.5 * c / determinant)


@pytest.mark.parametrize("cheap", [1 << 22, 0], ids=["small", "large"])
def test_an_overflow_is_followed_to_the_cancellation_that_gave_the_wrong_sign(cheap, monkeypatch):
    monkeypatch.setattr(rounding, "_CHEAP", cheap)
    upstream = explain(density, mx.array([6.0, -14]), mx.linspace(0.3, 1.2, 32)).upstream
    assert upstream.cause == "cancellation" and source_of(upstream.place).startswith("determinant")
    assert upstream.exact == pytest.approx(math.exp(-8), rel=1e-3)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16])
def test_a_cancellation_is_not_named_if_the_exact_operand_overflows_too(dtype):
    eps = float(mx.finfo(dtype).eps)
    size = 90 if dtype == mx.float32 else 12

    def function(x):
        return mx.exp(((1 + x) - 1) / (0.6 * eps) * size)  # the quotient is 1.67, and not 1

    assert explain(function, mx.array([0.6 * eps], dtype)).upstream is None


def kernel_matrix():
    x = mx.linspace(0, 1, 30)
    return mx.exp(-0.5 * (x[:, None] - x) ** 2 / 0.3**2)


def log_determinant(matrix, upper=False):
    factor = mx.linalg.cholesky(matrix, upper, stream=mx.cpu)
    return 2 * mx.log(mx.diagonal(factor, 0, -2, -1)).sum()


@FACTORS
def test_a_failed_factorization_is_named_with_a_jitter_that_works():
    report = explain(log_determinant, mx.stack([mx.eye(30), kernel_matrix()]))
    upstream = report.upstream
    assert (upstream.cause, upstream.place.op) == ("factorization", "linalg.cholesky")
    assert upstream.place.index[0] == 1 and "not positive definite" in upstream.why
    assert mx.isfinite(log_determinant(kernel_matrix() + upstream.constant * mx.eye(30)))
    assert not any(fix.verdict == "guards" for fix in report.fixes)


@FACTORS
def test_no_jitter_is_advised_for_a_matrix_that_is_plainly_indefinite():
    def function():
        factor = mx.linalg.cholesky(mx.array([[1.0, 2], [0, 1]]), upper=True, stream=mx.cpu)
        mx.eval(factor)
        mx.eval(mx.log(mx.diag(factor)))

    upstream = watched(function).upstream
    assert upstream.eigenvalues == pytest.approx((-1, 3))
    assert upstream.constant is None and upstream.is_earlier


@pytest.mark.parametrize("corner", [0.5, 2.0], ids=["sound", "failed"])
def test_a_factorization_that_is_not_to_blame_is_not_named(corner):
    def function(matrix):
        return mx.log(mx.linalg.cholesky(matrix, stream=mx.cpu)[0, 0] - 5)

    assert explain(function, mx.array([[1, corner], [corner, 1]])).upstream is None


@pytest.mark.parametrize("size", [4, links.MOST_BYTES], ids=["small", "large"])
def test_a_set_up_that_is_evaluated_with_the_first_step_is_kept(size):
    def sample(x):
        betas = mx.linspace(1e-4, 0.02, 5).astype(mx.bfloat16)
        alphas = 1 - betas
        signal = mx.cumprod(alphas)
        for t in reversed(range(5)):
            x = x * betas[t] / mx.sqrt(1 - signal[t])
            mx.eval(x)

    mx.eval(x := mx.ones(size, mx.bfloat16))
    assert source_of(watched(sample, x).upstream.place) == "alphas = 1 - betas"


def test_data_is_named_by_argument_and_row():
    def function(weights, counts):
        return mx.log(counts.T.reshape(-1)) * weights

    report = explain(function, mx.ones(6), mx.array([[1.0, 2], [3, 4], [-1, 2]]))
    assert (report.data.input, report.data.row, report.data.file) == ("counts", 2, None)
    assert report.upstream is None and "row 2 of counts" in str(report)


@pytest.mark.parametrize("value", [-3.0, math.nan])
def test_data_is_named_by_file_and_by_its_row_there(value, tmp_path):
    table = np.ones((6, 2), np.float32)
    table[4, 1] = value
    np.savez(path := tmp_path / "table.npz", rates=table)

    def function():
        batch = mx.load(str(path))["rates"][3:]
        mx.eval(mx.value_and_grad(lambda x: mx.log(x).sum())(batch))

    data = watched(function).data
    assert (data.input, data.index, data.file) == ("rates", (4, 1), str(path))


def test_operands_that_no_kernel_could_take_are_not_blamed_on_mlx():
    def attend(x, mask=None):
        return mx.fast.scaled_dot_product_attention(x, x, x, scale=1.0, mask=mask)

    x = mx.ones((1, 1, 4, 8))
    x[0, 0, 2, 1] = 1e20
    for report in explain(attend, x), explain(lambda x: x.std(), x):
        assert report.inside_op is False and "MLX" not in report.headline
        assert "is given 1e+20" in report.why and report.data.index == (0, 0, 2, 1)


def test_kept_evaluations_stay_within_their_bound():
    size = links.MOST_BYTES // 4
    gc.collect()
    before = mx.get_active_memory()
    with mlxnan.watch():
        x = mx.ones(size)
        for _ in range(50):
            x = x + 1
            mx.eval(x)
        mx.synchronize()
        held = mx.get_active_memory() - before
    assert held <= (links.MOST_PER_LINE + 2) * links.MOST_BYTES


@FACTORS
def test_the_noise_of_float64_is_not_given_as_the_exact_value():
    def upstream_of(operand):
        with mlxnan.watch((reports := []).append):
            mx.eval(mx.sqrt(operand()))
        return reports[0].upstream

    def eigenvalues(matrix):
        return mx.linalg.eigvalsh(matrix, stream=mx.cpu)

    row = mx.arange(1.0, 13.0)
    assert upstream_of(lambda: eigenvalues(mx.outer(row, row))).exact == 0
    assert upstream_of(lambda: eigenvalues(mx.diag(mx.array([1, -1e-20])))) is None
