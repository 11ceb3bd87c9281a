"""Which op and which element get the blame, and what the report says of them."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from support import explain, source_of

import mlxnan
from mlxnan.core.search import earliest_enough, shortest_prefix


def half(*values):
    return mx.array(values, mx.float16)


def test_the_index_is_that_of_an_element_which_reaches_the_result():
    x = mx.arange(-50.0, 0.0).reshape(5, 10)
    report = explain(lambda x: mx.log(x)[3, 7] + 1, x)
    assert (report.origin.index, report.origin.count) == ((3, 7), 50)
    assert report.origin.operands == ("-13",)
    assert [step.op for step in report.path] == ["log", "getitem", "add"]


def test_the_earlier_of_two_real_faults_is_named_whatever_their_elements():
    def function(x):
        first = mx.log(x)
        return (mx.sqrt(-x) + first).sum()

    assert explain(function, mx.array([1.0, -1.0])).origin.op == "log"


def test_an_op_that_passes_one_nan_on_and_makes_another_is_blamed_for_its_own():
    report = explain(lambda x: mx.log(mx.sqrt(x) - 2)[1], mx.array([-1.0, 1.0]))
    assert (report.origin.op, report.origin.count) == ("log", 1)


@pytest.mark.parametrize(("row", "op"), [(0, "square"), (1, "sum")])
def test_an_inf_comes_before_an_op_that_would_overflow_without_it(row, op):
    x = mx.array([[250, 250, 300], [250, 250, 1]], mx.float16)
    report = explain(lambda x: mx.square(x).sum(axis=1)[row] * 0, x)
    assert (report.origin.op, report.nan.op) == (op, "multiply")
    assert [step.op for step in report.path][-3:] == ["sum", "getitem", "multiply"]


def test_an_inf_comes_before_its_division_by_zero():
    report = explain(lambda x, y: mx.exp(x) / y, half(20, 1), half(0, 1))
    assert (report.origin.op, report.nan) == ("exp", None)


@pytest.mark.parametrize(
    "after",
    [
        mx.arccosh,
        lambda y: mx.log(y - 5),
        lambda y: mx.tile(y.astype(mx.float16), 200_000).sum(),
        lambda y: mx.linalg.inv(mx.broadcast_to(y, (3, 3)), stream=mx.cpu),
    ],
)
def test_an_op_that_would_fail_on_a_healed_value_is_not_blamed(after):
    assert explain(lambda x: after(mx.sqrt(x)), mx.array([-1.0])).origin.op == "sqrt"


def test_two_overflows_that_meet_name_the_earlier_and_the_meeting():
    report = explain(lambda x: mx.exp(x) - mx.square(x), half(300))
    assert (report.origin.op, report.nan.op) == ("exp", "subtract")


def test_the_nan_place_is_the_one_that_reaches_the_result():
    def function(x):
        big = mx.exp(x)
        return mx.concatenate([(big * 0)[:1], (big - big)[1:]])[1:] + (big * 0)[2]

    assert explain(function, half(20, 20, 1)).nan.op == "subtract"


def test_a_harmless_overflow_is_not_blamed_for_a_later_fault():
    assert explain(lambda x: mx.log(1 / mx.exp(x) - 0.5), half(20)).origin.op == "log"


def test_a_nan_that_travels_as_a_comparison_is_the_origin():
    def function(x):
        keep = mx.sqrt(x) > 0
        return keep.sum() / keep.sum()

    report = explain(function, mx.array([-1.0]))
    assert (report.origin.op, report.nan.op) == ("sqrt", "divide")
    assert "finite" in [step.value for step in report.path]


def test_a_written_inf_is_shown_but_not_blamed_even_evaluations_later():
    def function(x):
        mask = mx.where(x > 0, 0, -mx.inf)
        mx.eval(mask)
        return mx.softmax(x + mask)

    report = explain(function, mx.array([-1.0, -2.0]))
    assert report.origin.op == "softmax"
    assert source_of(report.written) == "mask = mx.where(x > 0, 0, -mx.inf)"


@pytest.mark.parametrize("is_data", [False, True])
def test_a_written_inf_is_not_named_for_a_parameter_inside_mlx(is_data):
    def entropy(logits):
        masked = logits if is_data else mx.where(logits > 0, logits, -mx.inf)
        logs = nn.log_softmax(masked)
        return mx.exp(logs) * logs

    with mlxnan.watch((reports := []).append):
        mx.eval(entropy(mx.array([1.0, -mx.inf if is_data else -1.0])))
    written = reports[0].written
    assert (written.op, written.input) == ("input" if is_data else "where", None)


def test_a_masked_label_blames_the_loss():
    def loss(logits):
        masked = mx.where(mx.array([True, False]), logits, -mx.inf)
        return nn.losses.cross_entropy(masked[None], mx.array([1])).mean()

    report = explain(lambda w: mx.value_and_grad(loss)(w)[0], mx.ones(2))
    assert "cross_entropy" in source_of(report.origin)
    assert report.origin.kind == "inf" and report.written.op == "where"


def masked_mean(x):
    return (x * (x > 5)).sum() / (x > 5).sum()


def entropy(x):
    logp = nn.log_softmax(mx.where(x > 0, x, -mx.inf))
    return (mx.exp(logp) * logp).sum()


@pytest.mark.parametrize(
    ("loss", "op", "phase"),
    [
        (masked_mean, "divide", "forward"),
        (mx.checkpoint(masked_mean), "divide", "forward"),
        (entropy, "multiply", "forward"),
        (lambda x: mx.value_and_grad(lambda y: mx.sqrt(y).sum())(x)[1].sum(), "sqrt", "forward"),
        (lambda x: mx.where(x > 0, mx.sqrt(x), 0).sum(), "sqrt", "backward"),
        (lambda x: mx.where(x > 0, mx.sqrt(x), 0).sum() + mx.log(-1.0), "sqrt", "backward"),
    ],
)
def test_a_gradient_is_traced_to_the_forward_fault_only_if_that_spoils_its_loss(loss, op, phase):
    report = explain(lambda x: mx.value_and_grad(loss)(x)[1], mx.array([-1.0, 1.0]))
    assert (report.origin.op, report.origin.phase) == (op, phase)


def test_a_loss_that_the_program_never_gets_is_not_blamed():
    assert explain(mx.grad(mx.log), mx.array(0.0)).origin.phase == "backward"


def test_a_loss_that_is_read_after_its_gradient_has_no_report_of_its_own():
    with pytest.warns(RuntimeWarning) as caught, mlxnan.watch(on_nan="warn"):
        loss, gradient = mx.value_and_grad(masked_mean)(mx.ones(2))
        mx.eval(gradient)
        loss.item()
    (text,) = [str(warning.message) for warning in caught]
    assert "an empty selection" in text and "forward pass" in text and "guards" in text


def test_a_tangent_counts_as_forward():
    report = explain(lambda x: mx.jvp(lambda y: mx.sqrt(y), [x], [mx.ones(1)])[1], mx.zeros(1))
    assert (report.origin.op, report.origin.phase, report.origin.part) == (
        "sqrt",
        "forward",
        "tangent",
    )


def test_gradients_that_overflow_when_they_are_summed():
    def loss(w):
        shared = w * 1
        return ((shared * 4e4).astype(mx.float32) + (shared * 5e4).astype(mx.float32)).sum()

    report = explain(mx.grad(loss), half(1e-3))
    assert (source_of(report.origin), report.origin.phase) == ("shared = w * 1", "backward")
    assert "add up" in report.why


def test_under_vmap_the_index_starts_with_the_sample_and_the_operands_are_its_own():
    x = mx.ones((2, 3, 4))
    x[1, 2, 3] = -7
    report = explain(mx.vmap(mx.vmap(lambda row: mx.log(row)), in_axes=1), x)
    assert (report.origin.index, report.origin.operands) == ((2, 1, 3), ("-7",))


def test_a_weight_from_a_file_is_named_with_the_line_that_loaded_it(tmp_path):
    path = str(tmp_path / "weights.safetensors")
    mx.save_safetensors(path, {"w": mx.array([[1.0, mx.inf], [2.0, 3.0]])})
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        model.layers[0].weight = mx.load(path)["w"].astype(mx.bfloat16)
        mx.eval(model.parameters())
        mx.eval(model(mx.ones(2)))
    origin = caught.value.report.origin
    assert (origin.kind, origin.input, origin.index) == ("input", "layers.0.weight", (0, 1))
    assert "mx.load" in source_of(origin)


def test_float64_is_diagnosed():
    with mx.stream(mx.cpu):
        report = explain(lambda x: mx.log(x.astype(mx.float64)), mx.array([-2.0]))
    assert (report.origin.dtype, report.origin.operands) == ("float64", ("-2",))


@pytest.mark.parametrize(
    ("function", "x", "why"),
    [
        (lambda x: mx.log(x), half(-0.5), "log(-0.5) is NaN: log needs a positive number."),
        (lambda x: 3 / x, half(0), "3 / 0 is +inf: divide needs a divisor other than 0."),
        (
            lambda x: x * x,
            half(300),
            "In float32 this value is 90,000, but float16 ends at 65,504.",
        ),
        (lambda x: x * -mx.inf, half(0), "0 * -inf is NaN."),
        (lambda x: x + 1e6, half(0), "float16 ends at 65,504, so the constant 1,000,000 acts as"),
        (lambda x: mx.linalg.norm(x), half(300, 400), "In float32 this value is 500, which fits"),
        (mx.grad(lambda x: mx.sqrt(x).sum()), half(0), "The gradient of sqrt is +inf: sqrt(0) has"),
    ],
)
def test_the_cause(function, x, why):
    assert explain(function, x).why.startswith(why)


def test_the_searches_find_the_first_sufficient_items():
    for length in range(1, 40):
        for answer in range(1, length + 1):
            assert shortest_prefix(length, lambda n, answer=answer: n >= answer) == answer
    items = list(range(20))
    assert earliest_enough(items, lambda some: {3, 11} <= set(some) or 15 in some) == [3, 11]
