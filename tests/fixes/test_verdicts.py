"""A fix cures, guards or hides, and the code that it shows does what its replay did."""

import itertools
import math
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from support import alarm, explain, needs_mlx, write

import mlxnan
from mlxnan import compat

pytestmark = pytest.mark.usefixtures("uncompiled")
needs_columns = pytest.mark.skipif(sys.version_info < (3, 11), reason="Python has no columns")


def verdicts(report):
    return {fix.change: fix.flaw or fix.verdict for fix in report.fixes}


def readings():
    return 1500 + 0.45 * mx.random.normal((64, 16), key=mx.random.key(0))


def layer_norm(x):
    mean = x.mean(axis=-1, keepdims=True)
    variance = mx.square(x).mean(axis=-1, keepdims=True) - mx.square(mean)
    return (x - mean) * mx.rsqrt(variance + 1e-5)


def test_a_clamp_on_a_cancelled_variance_hides_and_the_stable_op_comes_first():
    report = explain(lambda x: layer_norm(x).sum(), readings())
    assert (report.fixes[0].change, report.fixes[0].verdict) == ("mx.var", "cures")
    assert verdicts(report)["rsqrt(maximum(x, 1e-06))"] == "departs"
    assert "maximum" not in str(report) and "maximum" in report.text(verbose=True)


def test_both_logarithms_of_a_cross_entropy_are_made_stable_together():
    def loss(logits, y):
        p = mx.sigmoid(logits)
        return -(y * mx.log(p) + (1 - y) * mx.log(1 - p)).sum()

    best = explain(loss, mx.array([25.0, -110.0]), mx.array([0.0, 1.0])).fixes[0]
    assert (best.change, best.verdict, best.value) == ("nn.log_sigmoid of the logits", "cures", 135)


def test_a_clamp_hides_although_the_result_hardly_feels_it():
    report = explain(lambda x: 1e9 + layer_norm(x)[:, 0].mean(), readings())
    assert verdicts(report)["rsqrt(maximum(x, 1e-06))"] == "departs"


def test_where_no_true_value_exists_a_harmless_change_guards():
    report = explain(lambda x: x.sum(-1) / (x > 0).sum(-1), mx.array([[1.0, 2], [0, 0]]))
    assert set(verdicts(report).values()) == {"guards"}


def test_an_epsilon_that_outweighs_healthy_operands_hides():
    report = explain(lambda x: x / x, mx.array([0, 1e-7, 1]))
    assert verdicts(report) == {
        "double where: a / x if x != 0, else 0": "guards",
        "a / (x + 1e-06)": "changes-healthy",
    }


def test_a_clamp_on_the_base_of_a_power_hides():
    report = explain(mx.grad(lambda p: (mx.array([-2.0, 3.0]) ** p).sum()), mx.array(2.0))
    assert verdicts(report)["maximum(x, 1e-06) ** p"] == "changes-healthy"
    assert "No cure: 2 changes only hide it" in str(report)


def test_a_finite_mask_hides_only_if_a_masked_entry_then_counts():
    def weights(x):
        return mx.softmax(mx.where(x > 0, x, -mx.inf), axis=-1)

    x, change = mx.array([[1.0, -1.0], [-1.0, -1.0]]), "-1e+09 in place of -inf"
    tried = verdicts(explain(weights, x))
    assert (tried[change], tried["0 for a row that is masked whole"]) == ("unmasks", "guards")
    padded = explain(lambda x: weights(x) * mx.array([[1.0], [0.0]]), x)
    assert verdicts(padded)[change] == "guards"


def test_zero_for_the_logarithm_of_zero_guards_only_if_no_result_feels_it():
    p, change = mx.array([0.0, 1.0]), "double where: log(x) if x > 0, else 0"
    tried = verdicts(explain(lambda p: -mx.log(p).sum(), p))
    assert (tried[change], tried["log(maximum(x, 1e-06))"]) == ("arbitrary", "guards")
    assert verdicts(explain(lambda p: (p * mx.log(p)).sum(), p))[change] == "guards"


def test_nothing_guards_a_pole_that_earlier_rounding_may_have_made():
    def run(numerator):
        with mlxnan.watch():
            kept = 1 - mx.array([1e-4, 0.5]).astype(mx.bfloat16)
            for _ in range(150):  # too many ops for the record to be kept
                kept = (kept * 2) / 2
            mx.eval(kept)
            mx.eval(numerator / (1 - kept))

    tried = verdicts(alarm(run, 1.0))
    assert tried["a / (x + 1e-06)"] == "arbitrary" and "guards" not in tried.values()
    assert tried["float32 in this evaluation only"] == "fails"
    assert "everything in float32" not in tried
    assert verdicts(alarm(run, mx.array([0.0, 1.0])))["a / (x + 1e-06)"] == "guards"


@pytest.mark.skipif(compat.may_crash_on_other_values("linalg.cholesky"), reason="no fix is tried")
def test_a_clamp_does_not_guard_what_a_failed_factorization_left():
    def log_determinant(x):
        kernel = mx.exp(-0.5 * (x[:, None] - x[None]) ** 2 / 0.3**2)
        return mx.log(mx.diag(mx.linalg.cholesky(kernel, stream=mx.cpu))).sum()

    report = explain(log_determinant, mx.linspace(0, 1, 30))
    assert report.fixes and "guards" not in verdicts(report).values()


def test_the_figure_beside_a_fix_is_the_loss_and_no_gradient():
    def step(loss):
        weights = {"bias": mx.ones(1), "gain": mx.array(1.0)}
        value, gradients = mx.value_and_grad(loss)(weights)
        return gradients, value

    def only_the_gradient_is_bad(w):
        return 7 + mx.sqrt(w["bias"] - w["gain"]).sum()

    def the_loss_is_bad(w):
        return 7 + mx.sqrt(w["bias"] - 2 * w["gain"]).sum()

    assert explain(lambda: step(only_the_gradient_is_bad)).fixes[0].value is None
    assert explain(lambda: step(the_loss_is_bad)).fixes[0].value == pytest.approx(7, abs=0.01)


def test_overwriting_a_bad_weight_hides():
    layer = nn.Linear(2, 2)
    layer.weight = mx.array([[1, math.nan], [1, 1]])
    report = explain(nn.value_and_grad(layer, lambda x: layer(x).sum()), mx.ones(2))
    assert list(verdicts(report).values()) == ["bad-data"]


def sample(logits, temperature=1e-4):
    probabilities = mx.softmax(logits / temperature, axis=-1)
    return mx.random.categorical(mx.log(probabilities), key=mx.random.key(0))


def test_a_cure_may_leave_the_logarithm_of_zero():
    tried = verdicts(explain(sample, mx.array([[9, 8, 1]], mx.float16)))
    assert tried["everything in float32"] == tried["sample() in float32, cast back"] == "cures"
    assert tried["divide clipped to the range of float16"] == "departs"  # 9 and 8 tie


def test_a_fix_fails_if_it_leaves_a_sampler_no_finite_logit():
    tried = verdicts(explain(sample, mx.array([[1, 2], [-mx.inf, -mx.inf]]), 1.0))
    assert tried["0 for a row that is masked whole"] == "fails"


def test_the_logarithm_of_zero_may_remain_in_a_result_but_not_in_a_loss():
    def logs(x):
        return mx.log(x / x.sum(-1, keepdims=True))

    x, change = mx.array([[0.0, 0], [1, 1]]), "double where: a / x if x != 0, else 0"
    assert verdicts(explain(logs, x))[change] == "guards"
    assert verdicts(explain(lambda x: -logs(x).sum(), x))[change] == "fails"


def test_a_masked_logit_does_not_keep_a_stable_op_from_curing():
    def log_softmax(x):
        return mx.log(mx.exp(x) / mx.exp(x).sum())

    tried = verdicts(explain(log_softmax, mx.array([100, 95, -mx.inf])))
    assert tried["nn.log_softmax of the logits"] == "cures"
    assert tried["exp(minimum(x, 88))"] in ("departs", "fails")


def test_a_fix_that_is_close_only_at_the_origin_hides():
    def rotate(positions):
        return mx.cos(positions.astype(mx.float16)).sum()

    tried = verdicts(explain(rotate, mx.arange(70_000, 70_004)))
    assert tried["everything in float32"] == "cures"
    assert tried["everything in bfloat16"] == "departs"


def test_a_fix_cures_although_a_sum_near_zero_magnifies_its_rounding():
    def balance(x):
        return (x * x / 1000 * mx.array([1, -1], mx.float16)).sum()

    fixes = explain(balance, mx.array([300, 301], mx.float16)).fixes
    narrow = next(fix for fix in fixes if fix.change == "everything in bfloat16")
    assert narrow.verdict == "cures" and narrow.moved > 0.05


def test_an_epsilon_that_outweighs_a_healthy_norm_hides():
    gradient = mx.grad(lambda x: mx.vmap(mx.linalg.norm)(x).sum())
    for size, verdict in (1, "guards"), (1e-6, "changes-healthy"):
        report = explain(gradient, mx.array([[0.0, 0], [size, 0]]))
        assert verdicts(report)["sqrt(sum(x ** 2) + 1e-12)"] == verdict


def test_a_guard_names_the_origin_that_fails_next():
    def f1(hits, guesses):
        precision = hits / guesses
        return precision * hits / (precision + hits)

    report = explain(f1, mx.array([2.0, 0]), mx.array([3.0, 0]))
    line = report.origin.frame.line + 1
    assert {(fix.verdict, fix.next_origin.frame.line) for fix in report.fixes} == {("fails", line)}
    assert "finite here, but divide" in str(report)
    assert report.to_dict()["fixes"][0]["next_origin"]["op"] == "divide"
    assert not any(fix.next_origin for fix in explain(mx.log, mx.array([-1.0])).fixes)


def train(model, optimizer, loss, compiled=False):
    def step():
        optimizer.update(model, nn.value_and_grad(model, loss)()[1])

    state = [model.state, optimizer.state]
    step = mx.compile(step, inputs=state, outputs=state) if compiled else step
    with mlxnan.watch():
        for _ in range(3):
            step()
            mx.eval(state)


def test_adam_in_float16_is_cured_by_state_in_float32_and_not_by_a_clipped_square():
    model = nn.Module()
    model.weight = mx.ones(3, mx.float16)
    optimizer = optim.Adam(1e-3, eps=1e-4)
    tried = verdicts(alarm(train, model, optimizer, lambda: (model.weight * 3e4).mean()))
    assert next(iter(tried.items())) == ("the optimizer's state in float32", "cures")
    assert tried["square clipped to the range of float16"] in ("departs", "returns", "fails")


@pytest.mark.parametrize("compiled", [False, True])
def test_a_guard_after_which_the_fault_is_back_within_a_few_steps_hides(compiled):
    model = nn.Module()
    model.weight = mx.array([0.0, 1.5])

    def loss():  # two steps take the second weight below 0
        return mx.sqrt(model.weight[0]) + model.weight[1] ** 1.1

    report = alarm(train, model, optim.SGD(1.0), loss, compiled)
    assert verdicts(report)["double where: sqrt(x) if x > 0, else 0"] == "returns"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.wo = nn.RMSNorm(32), nn.Linear(32, 32)
        self.wo.weight = mx.random.uniform(2e3, 4e3, (32, 32), key=mx.random.key(0))

    def __call__(self, x):
        return x + self.wo(self.norm(x))


@needs_mlx("0.29.3", "products in half precision on the CPU")
def test_the_residual_in_float32_is_tried_in_a_quantized_model_with_biases():
    mx.random.seed(0)
    model = nn.Sequential(Block(), Block(), nn.RMSNorm(32))
    model.set_dtype(mx.float16)
    nn.quantize(model, group_size=32, bits=8)
    tried = verdicts(explain(model, mx.ones((2, 32), mx.float16)))
    assert tried["layers.*.wo and the residual in float32"] == "cures"


@pytest.fixture
def defined(tmp_path):
    """Makes `f(x)` of one line, in a file of its own that also has some variables."""
    numbers = itertools.count()

    def define(line):
        source = f"import mlx.core as mx\ndef f(x):\n    {line}\nv, is_inf = 1e3, mx.array(True)\n"
        path, names = write(tmp_path, source, f"f{next(numbers)}.py"), {}
        exec(compile(source, path, "exec"), names)
        return names["f"]

    return define


BIG = [[1.0, 200.0], [-3.0, 2.0]]


@needs_columns
@pytest.mark.parametrize(
    ("line", "x", "change", "exact"),
    [
        ("mx.exp(x) / (1 + mx.exp(x))", BIG, "mx.sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("2 * mx.log(mx.exp(x) + 1)", BIG, "mx.logaddexp", lambda x: 2 * np.logaddexp(x, 0)),
        ("mx.log(mx.exp(x).sum(-1))", BIG, "mx.logsumexp", lambda x: np.log(np.exp(x).sum(-1))),
        ("1 / mx.log(1 + x)", [1e-10, 1.0], "mx.log1p", lambda x: 1 / np.log1p(x)),
        ("x / (mx.exp(x) - 1)", [1e-10, 1.0], "mx.expm1", lambda x: x / np.expm1(x)),
        ("mx.sqrt(x * x + x)", [-0.5, 1.0], "double where: sqrt", lambda x: [0, 2**0.5]),
        ("mx.sqrt(x.astype(mx.int8))", [200.0], "astype in int32", np.sqrt),
    ],
)
def test_the_code_to_type_gives_the_exact_result(line, x, change, exact, defined):
    given = mx.array(x).astype(mx.int32) if "int8" in line else mx.array(x)
    report = explain(defined(f"return {line}"), given)
    fix = next(fix for fix in report.fixes if fix.change.startswith(change))
    assert fix.verdict == ("guards" if "where" in change else "cures") and fix.frame.line == 3
    assert np.allclose(defined(fix.code)(given), exact(np.array(x)), rtol=1e-4)


HALF = mx.array([100.0], mx.float16)


@needs_columns
@pytest.mark.parametrize(
    ("line", "x", "change"),
    [
        ("mx.grad(lambda x: ((x + 1) / (1 + mx.exp(-x))).sum())(x).sum()", [-99.0, 2], "a product"),
        ("(mx.sqrt(x - 1) * v).sum()", [0.0, 5.0], "double where"),
        ("mx.grad(lambda x: mx.linalg.norm(x, 2, 1).sum())(x).sum()", [[0, 0], [3, 4.0]], "sqrt(s"),
        ("mx.grad(lambda x: x.std(1, ddof=1).sum())(x).max()", [[1, 1], [3, 5.0]], "sqrt(var"),
        ("1 + mx.std(x + 1, ddof=1)", [2.0], "0 for the std"),
        ("(1 + x.var(-1, True, 1))[1, 0]", [[2.0], [3.0]], "0 for the var"),
        ("1 + x[:0].mean()", [2.0], "0 for the mean"),
        ("mx.softmax(x, axis=0)[0].sum()", [[-mx.inf, 1.0], [-mx.inf, 2.0]], "0 for a row"),
        ("mx.softmax(mx.where(is_inf, -mx.inf, x))[0]", [1.0, 2.0], "-1e+09"),
        ("mx.softmax(mx.minimum(x - mx.inf, mx.array([0, -1.0])))[0]", [1.0, 2.0], "-1e+09"),
        ("(mx.log(x) * len('a  # b')).sum()  # a comment", [-1.0, 2.0], "log(maximum"),
    ],
)
def test_the_code_to_type_gives_the_value_of_the_replay(line, x, change, defined):
    report = explain(defined(f"return {line}"), mx.array(x))
    fix = next(fix for fix in report.fixes if fix.change.startswith(change))
    assert defined(fix.code)(mx.array(x)).item() == pytest.approx(fix.value, rel=1e-5)


@needs_columns
@pytest.mark.parametrize(
    ("line", "change", "typed"),
    [
        ("v * x", "multiply in", "return (v * x.astype(mx.float32)).astype(mx.float16)"),
        ("mx.exp(-mx.where(x < 0, x, -1e9))", "where in", "return mx.exp(-mx.where(x < 0, x.as"),
        ("x.at[0].multiply(x * 9)", "at.multiply in", "return x.astype(mx.float32).at[0]"),
        ("list(map(mx.log, [-x]))", "log(maximum", "mx.log(mx.maximum(x, 0.001))"),
        ("mx.divide(*[x - x, x - x])", "a / (x +", "a / (x + 0.001)"),
    ],
)
def test_the_code_to_type_changes_only_an_array_that_the_op_got(line, change, typed, defined):
    fixes = explain(defined(f"return {line}"), HALF).fixes
    assert next(fix for fix in fixes if fix.change.startswith(change)).code.startswith(typed)


def test_the_code_to_type_casts_no_argument_that_may_not_be_an_array():
    def scaled(settings, x):
        return x * settings["scale"] / 4000

    best = explain(lambda x: scaled({"scale": 1e3}, x), HALF).fixes[0]
    assert best.code == "x = x.astype(mx.float32)  # every 16-bit array in scaled()"


@needs_columns
@pytest.mark.parametrize(
    ("body", "call", "is_typed"),
    [
        ("a * a / 1000", "g(x)", True),
        ("a * b / (a * a + b * b)", "g(x, x + 100)", False),
        ("a * b / (b * b)", "g(x)", False),
        ("(a * a).astype(mx.float16) / 1000", "g(x)", False),
        ("a * a / 1000", "g(x) + g(x + 1)", False),
        ("a * a / 1000, a + 1", "sum(g(x))", False),
    ],
)
def test_a_call_is_shown_only_if_one_cast_widens_all_of_it(body, call, is_typed, defined):
    before = f"def g(a, b=mx.array(400, mx.float16)):\n        return {body}\n    "
    x = mx.array(300, mx.float16)
    best = explain(defined(f"{before}return {call}"), x).fixes[0]
    assert (best.change, best.verdict) == ("g() in float32, cast back", "cures")
    if is_typed:
        assert defined(before + best.code)(x).item() == best.value == 90
    else:
        assert best.frame is None and best.code.endswith("# every 16-bit array in g()")


@needs_columns
def test_the_code_for_a_cast_that_overflows_changes_its_dtype(tmp_path):
    source = "y = mx.array(1e5).astype(mx.float16) / 1000"
    program, names = compile(source, write(tmp_path, source, "cast.py"), "exec"), {"mx": mx}
    best = explain(lambda: exec(program, names) or names["y"]).fixes[0]
    exec(best.code, names)
    assert names["y"].item() == best.value == 100


def test_a_norm_that_is_written_out_gets_the_fast_one():
    def norm(x):
        normed = x * mx.rsqrt(mx.mean(x**2, axis=-1, keepdims=True) + 1e-6)
        return normed / normed.sum()

    report = explain(norm, mx.array([300.0, 20.0], mx.float16))
    assert next(iter(verdicts(report).items())) == ("mx.fast.rms_norm", "cures")


def test_the_operand_of_a_silent_fault_is_not_shown_as_the_result():
    report = explain(lambda d: 10 * mx.log10(255**2 / (d**2).sum()), mx.full(4096, 8, mx.float16))
    assert report.fixes[0].verdict == "cures" and {fix.value for fix in report.fixes} == {None}
