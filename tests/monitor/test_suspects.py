"""Values that are a fault only by what follows: each harmful use, beside its harmless twin."""

import contextlib
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from support import alarm, source_of

import mlxnan

pytestmark = pytest.mark.usefixtures("uncompiled")


def computed():
    return mx.sqrt(mx.array([4.0, -1.0, 9.0]))


def missing():
    return mx.array([1.0, np.nan, 3.0, 2.0])


def half(*values):
    return mx.array(values, mx.float16)


def model():
    mx.random.seed(0)
    layer = nn.Linear(4, 1, bias=False)
    layer.set_dtype(mx.float16)
    return layer


def scaled_loss(layer, scale):
    x = mx.full((8, 4), 3, mx.float16)
    return mx.square(layer(x).astype(mx.float32) - 5).mean() * scale


def train_with_a_scaler(tests, wrap=lambda function: function):
    layer, optimizer, scale, dropped = model(), optim.SGD(1e-3), 2.0**16, 0
    gradients_of = wrap(lambda weights, scale: mx.grad(with_weights)(weights, scale))

    def with_weights(weights, scale):
        (copy := model()).update(weights)
        return scaled_loss(copy, scale)

    for _ in range(8):
        gradients = gradients_of(layer.parameters(), mx.array(scale))
        mx.eval(gradients)
        if tests and not all(mx.isfinite(g).all().item() for _, g in tree_flatten(gradients)):
            scale, dropped = scale / 4, dropped + 1
            continue
        optimizer.update(layer, tree_map(lambda g, scale=scale: g / scale, gradients))
        mx.eval(layer.parameters())
    assert 0 < dropped < 8 or not tests


def raises_itself():
    if mx.isnan(computed().sum()).item():
        raise ValueError("the loss is NaN")


def masked_labels(weights):
    # From the last row, -100 reaches back to an earlier one. Stray memory could hold a NaN.
    labels = mx.array([1] * 23 + [-100])
    return (nn.losses.cross_entropy(mx.zeros((24, 5)), labels) * weights(labels)).sum().item()


def norm(x, floor=lambda length: length):
    return (x / floor(mx.sqrt(mx.square(x).sum(-1, keepdims=True)))).tolist()


def validation_loss():
    logits = mx.array([[0.0, -mx.inf]])
    return nn.losses.cross_entropy(logits, mx.array([1])).mean().item()


def nanmean(x):
    known = ~mx.isnan(x)
    return (mx.where(known, x, 0).sum() / known.sum()).item()


def rescaled_then(use):
    mx.eval(x := missing() * 2)
    return use(x)


# The op of the origin, and the program.
FAULTS = {
    "only tested": ("sqrt", lambda: mx.isnan(computed().sum()).item()),
    "compared with a threshold": ("sqrt", lambda: (computed().mean() < 3).item()),
    "allclose": ("sqrt", lambda: mx.allclose(computed(), mx.ones(3)).item()),
    "makes the program raise": ("sqrt", raises_itself),
    "a norm that overflows": ("square", lambda: norm(half([300, 1], [1, 2]))),
    "the same under a floor": (
        "square",
        lambda: norm(half([300, 1], [1, 2]), lambda length: mx.maximum(length, 1e-4)),
    ),
    "logits that tie at +inf": ("multiply", lambda: (half(700, 900, 1) * 100).argmax().item()),
    "a validation loss of +inf": ("subtract fast.cross_entropy", validation_loss),  # as on a GPU
    "a missing value that is read": ("input", lambda: rescaled_then(lambda x: x.sum().item())),
    "one that is left at the end": ("input", lambda: rescaled_then(lambda x: None)),
    "a median that does not count them": ("input", lambda: mx.sort(missing())[2].item()),
    "a label of -100 that counts": ("", lambda: masked_labels(lambda labels: 1)),
    "loss scaling with no test": ("", lambda: train_with_a_scaler(tests=False)),
}
HEALTHY = {
    "tested, and then masked": lambda: nanmean(computed()),
    "a missing value, rescaled and left out": lambda: rescaled_then(nanmean),
    "counted": lambda: mx.isnan(missing()).sum().item(),
    "sorted last": lambda: mx.sort(missing())[:2].tolist(),
    "a saturating sigmoid": lambda: (1 / (1 + mx.exp(half(50, -2)))).tolist(),
    "asking whether it would overflow": lambda: mx.isinf(mx.array([1e5]).astype(mx.float16)).item(),
    "a clipped overflow": lambda: mx.clip(half(700, 1) * 100, -6e4, 6e4).tolist(),
    "-1e9 as a float16 mask": lambda: (half(1, 2) + mx.array([0, -1e9], mx.float16)).tolist(),
    "the lowest number twice": lambda: (half(0, -65504) + half(0, -65504)).tolist(),
    "a masked label of -100": lambda: masked_labels(lambda labels: labels != -100),
    "discarded inside vmap": lambda: mx.vmap(lambda x: mx.where(x > 0, x.astype(mx.int32), 0))(
        computed()
    ).tolist(),
    "loss scaling": lambda: train_with_a_scaler(tests=True),
}


def reports_of(program):
    reports = []
    with contextlib.suppress(ValueError), mlxnan.watch(reports.append):
        program()
    return reports


@pytest.mark.parametrize("case", FAULTS)
def test_a_value_that_does_harm_raises_the_alarm(case):
    op, program = FAULTS[case]
    report = reports_of(program)[0]
    assert report.origin is not None
    assert report.origin.op in op.split() or not op


@pytest.mark.parametrize("case", HEALTHY)
def test_one_that_the_program_deals_with_does_not(case):
    with mlxnan.watch():
        HEALTHY[case]()


@pytest.mark.parametrize("stray", [np.nan, np.inf])
def test_a_weight_of_0_does_not_discard_a_stray_value_that_is_not_finite(stray):
    def loss(logits, labels):
        return (mx.take_along_axis(logits, labels, 1) * (labels != -100)).sum()

    memory = mx.array(np.pad(np.zeros((3, 5)), ((30, 0), (0, 0)), constant_values=stray))
    mx.eval(logits := memory[30:], labels := mx.array([[1], [-100], [2]]))
    assert mx.isnan(loss(logits, labels))
    report = reports_of(lambda: loss(logits, labels).item())[0]
    assert (report.origin.kind, report.origin.value) == ("index", "-100")
    assert "A weight of 0" in str(report)


def test_a_mask_from_a_file_is_no_fault_but_a_saved_weight_is(tmp_path):
    path = str(tmp_path / "model.safetensors")
    mx.save_safetensors(path, {"mask": mx.array([0.5, -np.inf, -1]), "fc.weight": missing()})
    with mlxnan.watch():
        mx.eval(mx.load(path)["mask"] + 1)
    with pytest.raises(mlxnan.NonFiniteError), mlxnan.watch():
        weights = {"fc.weight": mx.load(path)["fc.weight"].astype(mx.bfloat16)}
        mx.save_safetensors(str(tmp_path / "out"), weights)
    assert not (tmp_path / "out.safetensors").exists()


def test_the_programs_own_error_stays_beside_the_report():
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        x = computed()
        if mx.isnan(x).any().item():
            raise ValueError("the loss is NaN")
    assert isinstance(caught.value.__context__, ValueError)
    assert source_of(caught.value.report.origin).startswith("return mx.sqrt")


@pytest.mark.parametrize("options", [{}, {"every": 3}, {"keep_inputs": False}, {"strict": True}])
def test_a_guard_lets_a_loss_scaler_and_missing_values_pass(options):
    train_with_a_scaler(True, mlxnan.compile(**options))
    rescale = mlxnan.compile(lambda x: x * 2, **options)
    assert [np.isnan(np.array(rescale(missing()))).sum() for _ in range(4)] == [1] * 4


def test_a_guard_blames_the_overflow_that_no_scaler_tested():
    report = alarm(train_with_a_scaler, False, mlxnan.compile())
    assert (report.when, report.origin.phase) == ("call 1 of <lambda>()", "backward")


@pytest.mark.parametrize("keep_inputs", [True, False])
def test_a_guard_alarms_when_a_missing_value_spoils_its_result(keep_inputs):
    assert alarm(mlxnan.compile(lambda x: x.mean(), keep_inputs=keep_inputs), missing()).found


@pytest.mark.parametrize(
    "use",
    [
        lambda x: mx.isnan(x).any() and sys.exit("bad loss"),
        lambda x: int(x.sum()),
        lambda x: mx.eval(1 - 0.1 * mx.sign(x)),
    ],
    ids=["exit", "int", "sign"],
)
def test_a_nan_that_no_result_shows_is_found(use):
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        use(computed())
    assert caught.value.report.origin.op == "sqrt"


def test_the_sign_of_a_missing_value_may_be_masked_later():
    with mlxnan.watch():
        mx.eval(x := mx.sign(missing()) * mx.log1p(mx.abs(missing())))
        assert mx.nan_to_num(x)[1].item() == 0


def test_a_nan_that_is_tested_and_then_printed_gets_fixes_for_its_op():
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        if mx.isnan(x := computed()).any():
            print(x)
    report = caught.value.report
    assert report.headline == "NaN in sqrt" and "sqrt(maximum(" in str(report)
    assert "never masked" not in str(report)
