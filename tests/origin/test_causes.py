"""The sentence on why an element is not finite."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from support import explain, needs_mlx

# A factor that each dtype holds, whose square it does not.
LARGE = {"float16": 2.0**10, "bfloat16": 2.0**70, "float32": 2.0**70}
SQUARES = {"float16": "1,048,576", "bfloat16": "1.3938e+42", "float32": "1.3938e+42"}
PRODUCTS = {"multiply": lambda x, w: x * w, "matmul": lambda x, w: x @ w}


@pytest.mark.parametrize("noun", ["gradient", "tangent"])
@pytest.mark.parametrize("op", PRODUCTS)
@pytest.mark.parametrize("name", LARGE)
def test_a_derivative_that_is_too_large_is_an_overflow(name, op, noun):
    dtype, transform = getattr(mx, name), mx.vjp if noun == "gradient" else mx.jvp

    def derivative(x, large):
        return transform(lambda x: PRODUCTS[op](x, large), [x], [large])[1]

    report = explain(derivative, mx.ones((1, 1), dtype), mx.full((1, 1), LARGE[name], dtype))
    assert report.headline == f"{name} overflow of a {noun} in {op}"
    assert f"the {noun} of {op} is {SQUARES[name]}, but {name} ends at" in report.why
    assert report.inside_op is False and "MLX" not in report.why


@pytest.mark.parametrize(
    ("function", "x", "why"),
    [
        (mx.log, 2.0**-20, "the gradient of log is 1,048,576"),
        (lambda x: x.astype(mx.float32) * 1e6, 1.0, "the gradient of astype is 1,000,000"),
        (lambda x: x * 40000 + x * 40000, 0.25, "several uses of this value add up to 80,000"),
    ],
)
def test_other_gradients_that_are_too_large_for_float16(function, x, why):
    report = explain(mx.grad(function), mx.array(x, mx.float16))
    assert report.headline.startswith("float16 overflow of a gradient")
    assert f"{why}, but float16 ends at 65,504" in report.why and report.inside_op is False


@pytest.mark.parametrize(
    ("function", "fits"), [(lambda x: (x**0.0).sum(), True), (mx.linalg.norm, False)]
)
def test_mlxs_rule_is_blamed_only_where_the_exact_derivative_fits(function, fits):
    report = explain(mx.grad(function), mx.zeros(2))
    assert ("MLX's rule" in report.why, bool(report.inside_op)) == (fits, fits)
    assert "overflow" not in report.headline


@pytest.mark.parametrize("exponent", [mx.inf, -mx.inf, mx.nan])
def test_a_negative_base_with_an_exponent_that_is_not_finite(exponent):
    base = -0.5 if exponent < 0 else -2.0
    report = explain(mx.grad(lambda x: x**exponent), mx.array(base))
    assert report.origin.op == "power" and "needs" not in report.why


@pytest.mark.parametrize("targets", [[1], [-2], [[0.0, 1.0, 0.0]]], ids=str)
def test_the_loss_of_a_masked_label_has_a_cause_for_any_kind_of_target(targets):
    def loss(logits, targets):
        return nn.losses.cross_entropy(logits, targets).sum()

    report = explain(mx.value_and_grad(loss), mx.array([[0, -mx.inf, 1]]), mx.array(targets))
    assert report.origin is not None and report.why
    if targets == [1]:
        assert report.why == "The logit of the label is -inf, so its probability is 0."


@pytest.mark.parametrize(
    "function",
    [
        lambda: mx.rsqrt(0.0),
        lambda: mx.divide(1.0, 0.0),
        lambda: (mx.ones(2, mx.float16) + 1e-12) / 0,
        lambda: 0.0 ** (1e-12 - mx.ones(2, mx.float16)),
    ],
)
def test_a_zero_that_is_a_python_number_has_lost_no_epsilon(function):
    why = explain(function).why
    assert " needs " in why and "epsilon" not in why


def written_at(index, value):
    x = mx.zeros(80_000, mx.float16)
    x[index] = value
    return x


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda: written_at(70_000, 1e6), "the constant 1,000,000 acts"),
        (lambda: written_at(70_000, mx.array(1e6)), "this value is 1,000,000"),
        (lambda: written_at(-10_000, mx.array(-3e5)), "this value is -300,000"),
        (lambda: mx.full(shape=70_000, vals=1e6, dtype=mx.float16), "the constant 1,000,000 acts"),
        (
            lambda: mx.pad(mx.ones(1, mx.float16), (0, 70_000), constant_values=1e6),
            "the constant 1,000,000 acts",
        ),
        (lambda: mx.array([-1e6, 2e6], mx.float16), "float16 ends at 65,504"),
    ],
)
def test_an_index_a_shape_or_a_mask_beside_it_is_not_taken_for_the_value(function, why):
    assert why in explain(function).why


@pytest.mark.parametrize(
    ("scores", "axis", "is_masked"),
    [
        ([[-mx.inf, 0], [-mx.inf, 1]], 0, True),
        ([[-mx.inf, -mx.inf], [mx.inf, 1]], 0, False),
        ([[-mx.inf, -mx.inf], [mx.inf, 1]], None, False),
        ([[-mx.inf, -mx.inf], [0, 1]], (-1,), True),
    ],
)
def test_the_row_of_a_softmax_lies_along_its_axis(scores, axis, is_masked):
    report = explain(lambda x: mx.softmax(x, axis), mx.array(scores))
    assert ("whole row is -inf" in report.why) == is_masked


@pytest.mark.parametrize(
    ("op", "other", "why"),
    [("divide", 0, "the divisor is 0"), ("multiply", mx.inf, "an operand is +inf")],
)
def test_a_gradient_names_the_other_operand_that_spoils_it(op, other, why):
    def gradient(x, y):
        return mx.vjp(lambda x: getattr(mx, op)(x, y), [x], [x])[1]

    assert why in explain(gradient, mx.ones(2), mx.array([1.0, other])).why


def vjp(function):
    return mx.grad(lambda x: function(x).sum())


def jvp(function):
    return lambda x: mx.jvp(function, [x], [mx.ones_like(x)])[1][0]


@pytest.mark.parametrize("outer", [vjp, jvp])
@pytest.mark.parametrize("inner", [vjp, jvp])
def test_an_infinite_second_derivative_is_not_mlxs_fault(outer, inner):
    report = explain(outer(inner(lambda x: x**1.5)), mx.array([0.0, 1.0]))
    assert report.inside_op is False and "MLX" not in report.text()
    assert "second or later derivative of power, and 0 ** 1.5 has no finite one" in report.why


def test_a_higher_derivative_that_exists_is_not_called_infinite():
    report = explain(vjp(vjp(vjp(lambda x: x**2))), mx.zeros(1))
    assert report.inside_op is None and "computing it for 0 ** 2 gives NaN" in report.why


def test_a_first_derivative_inside_a_second_keeps_its_cause():
    second = mx.value_and_grad(lambda x: vjp(lambda x: x**0.0 * x)(x).sum())
    assert explain(second, mx.zeros(1)).inside_op


@pytest.mark.parametrize(
    ("function", "title", "why"),
    [
        (lambda x: mx.std(x[0, :1], ddof=1), "std of 1 element", "needs at least 2 elements"),
        (lambda x: mx.var(x, 0, False, 2), "var of 2 elements", "needs at least 3 elements"),
        (lambda x: x[:0].mean(0), "mean of no elements", "shape [0, 3] gives it none"),
        (lambda x: (x * 200).var(ddof=1), "float16 overflow", "float16 ends at"),
    ],
)
def test_an_average_of_too_few_elements(function, title, why):
    report = explain(function, mx.arange(6, dtype=mx.float16).reshape(2, 3))
    assert title in report.headline and why in report.why and report.inside_op is False


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (mx.grad(lambda x: mx.linalg.norm(x, 2, 1).sum()), "a vector that is all 0"),
        pytest.param(
            lambda x: mx.jvp(lambda x: mx.linalg.norm(x, axis=1), [x], [x])[1],
            "is all 0",
            marks=needs_mlx("0.30.1", "a jvp of sum"),
        ),
        (mx.grad(lambda x: (x.T + 2).std(0).sum()), "values that are all 2"),
    ],
)
def test_the_row_at_which_a_norm_has_no_derivative_is_described(function, why):
    report = explain(function, mx.array([[3.0, 4.0], [0.0, 0.0]]))
    assert why in report.why and "float32" not in report.why


@pytest.mark.parametrize(
    ("function", "x", "why"),
    [
        (mx.arccos, 1.0000001, "arccos(1.0000001) is NaN"),
        (mx.arccosh, 0.9999999, "arccosh(0.9999999) is NaN"),
        (lambda x: (-2) ** x, 2.0000002, "(-2) ** 2.0000002 is NaN"),
        (mx.arccos, 1.1, "arccos(1.1) is NaN"),
    ],
)
def test_an_operand_has_the_digits_that_put_it_outside_the_domain(function, x, why):
    assert explain(function, mx.array(x)).why.startswith(why)
