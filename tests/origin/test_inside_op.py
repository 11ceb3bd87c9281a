"""Faults inside one op, and reproducers of ordinary faults."""

import mlx.core as mx
import pytest
from support import bisect, explain, python, write


def half(value, *shape):
    return mx.full(shape, value, mx.float16)


@pytest.mark.parametrize(
    ("function", "x", "inside"),
    [
        (lambda x: mx.linalg.norm(x), half(300, 2), True),
        (lambda x: mx.linalg.norm(x), mx.full(2, 1e30), True),
        (lambda x: x.std(), mx.array([0, 900], mx.float16), True),
        (mx.grad(lambda x: (x**0.0).sum()), mx.zeros(2), True),
        (mx.grad(lambda x: (1e30 * mx.square(x).astype(mx.float32))[0]), mx.full(2, 1e12), False),
        (lambda x: x @ x, half(300, 2), False),
        (lambda x: x.sum(), half(300, 999), False),
        (lambda x: mx.log(x), half(-1, 2), False),
        (lambda x: x * 1e9, half(0, 2), False),
        (lambda x: x / 1e-9, half(0, 2), False),
        (lambda x: mx.softmax(x - mx.inf), half(0, 2), False),
        (mx.grad(lambda x: mx.sqrt(x).sum()), mx.zeros(2), False),
        (mx.grad(lambda x: (1 / (1 + mx.exp(x))).sum()), mx.full(2, 95.0), False),
    ],
)
def test_inside_op_means_finite_operands_and_an_exact_result_that_fits(function, x, inside):
    report = explain(function, x)
    assert report.inside_op is inside
    assert (f"MLX {mx.__version__} on " in report.headline) is inside


def test_the_opinions_and_the_smallest_length_that_fails():
    report = explain(lambda x: mx.linalg.norm(x, axis=-1), half(32, 7, 400))
    opinions = {opinion.how: opinion.value for opinion in report.opinions}
    assert opinions["again"] == opinions["on contiguous copies"] == "+inf"
    assert opinions["in float64"] == opinions["in numpy"] == "640"
    assert report.smallest_shapes == ((1, 64),)  # 64 * 32 ** 2 is just past 65,504


ORDINARY = {
    "forward": "print(mx.log(mx.tanh(mx.random.normal((9, 9)).T[::2] * 2) - 0.5).sum())",
    "in place": "x = mx.ones(3)\nx[1:] = -2\nx *= 3\nprint(mx.sqrt(x.at[0].add(1)))",
    "input": "print(mx.array([1.0, mx.nan]).astype(mx.bfloat16) * 2)",
    "earlier": "y = mx.log(mx.zeros(2))\nmx.eval(y)\nprint(y * 0)",
    "batched": "print(mx.vmap(mx.grad(lambda x: mx.sqrt(x).sum()))(mx.eye(3)))",
    "second order": "g = mx.grad(lambda x: x ** 1.5)\nprint(mx.grad(g)(mx.array(0.0)))",
    "tangent": "print(mx.jvp(lambda x: mx.sqrt(x), [mx.zeros(2)], [mx.ones(2)])[1])",
    "hostile name": "print(mx.compile(lambda d: mx.grad(lambda d: mx.grad(lambda x: x ** 1.5)"
    "(d['\"\\n']))(d))({'\"\\n': mx.array(0.0)}))",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ORDINARY)
def test_the_reproducer_of_an_ordinary_fault_is_short_plain_and_fails(tmp_path, kind):
    script = write(tmp_path, "import mlx.core as mx\nmx.disable_compile()\n" + ORDINARY[kind])
    _, report = bisect(tmp_path, "--repro", "a/b", script)
    path = tmp_path / "a" / "b" / "repro.py"
    text, done = path.read_text(), python("/", path)
    assert report["repro"] == str(path)
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.startswith(f"mlx {mx.__version__}")
    assert "mlxnan" not in text and len(text.splitlines()) <= 45
    assert path.with_suffix(".npz").exists() == ("repro.npz" in text)


def test_the_reproducer_exits_0_once_the_fault_is_gone(tmp_path):
    script = write(tmp_path, "import mlx.core as mx\nprint(mx.log(mx.array(-2.0)))")
    bisect(tmp_path, "--repro", "out", script)
    mended = (tmp_path / "out" / "repro.py").read_text().replace("-2.0", "2.0")
    assert python(tmp_path, write(tmp_path, mended)).returncode == 0
