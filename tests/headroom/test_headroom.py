"""Headroom, checked against direct measurement."""

import functools
import json
import re

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from support import bisect, bits, explain, python, write

import mlxnan
from mlxnan.cli import listeners as command

pytestmark = pytest.mark.usefixtures("uncompiled")


def largest(*arrays):
    return max(mx.abs(array).max().item() for array in arrays)


def layers_of(report):
    return {layer.name: layer for layer in report.headroom.layers}


def overflows(report):
    return report.to_dict()["headroom"]["float16_overflows"]


def chain(*gains, dtype=mx.float32):
    mx.random.seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in gains))
    for layer, gain in zip(model.layers, gains, strict=True):
        layer.weight = layer.weight * gain
    model.set_dtype(dtype)
    x = mx.random.normal((4, 8)).astype(dtype)
    mx.eval(model.parameters(), x)
    return model, x


@pytest.mark.parametrize(
    ("dtype", "wrap"),
    [(mx.float32, lambda f: f), (mx.bfloat16, mx.compile), (mx.float16, mx.vmap)],
    ids=["plain", "compiled", "vmap"],
)
def test_activations_are_those_of_a_direct_run(dtype, wrap):
    model, x = chain(3, 20, 0.1, dtype=dtype)
    found = layers_of(explain(wrap(lambda x: model(x)), x))
    assert list(found) == ["layers.0", "layers.1", "layers.2"]
    for layer, measured in zip(model.layers, found.values(), strict=True):
        x = layer(x)
        assert measured.activation.value == pytest.approx(largest(x), rel=mx.finfo(dtype).eps * 4)
        assert measured.activation.dtype == str(dtype).rpartition(".")[2]
        assert measured.gradient is None


@pytest.mark.parametrize("wrap", [lambda f: f, mx.checkpoint], ids=["plain", "checkpoint"])
def test_gradients_are_those_worked_out_by_hand(wrap):
    model, x = chain(3, 20, 0.1)
    weights = [np.array(layer.weight) for layer in model.layers]
    inputs = [np.array(x)]
    for weight in weights:
        inputs.append(inputs[-1] @ weight.T)

    def loss(parameters, x):
        model.update(parameters)
        return (model(x) ** 2).sum()

    found = layers_of(explain(mx.grad(wrap(loss), argnums=(0, 1)), model.parameters(), x))
    arriving = 2 * inputs[-1]
    for i in (2, 1, 0):
        flowing = arriving, arriving.T @ inputs[i], arriving @ weights[i]
        expected = max(np.abs(gradient).max() for gradient in flowing)
        assert found[f"layers.{i}"].gradient.value == pytest.approx(expected, rel=1e-5)
        arriving = flowing[-1]


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_the_first_layer_named_is_where_the_cast_model_fails(dtype):
    model, x = chain(300, 1000, 10, 1e-6, 1, dtype=dtype)
    report = explain(model, x)
    assert not report.found and overflows(report) == ["layers.1", "layers.2"]
    assert "2 layers would overflow float16" in str(report)
    model.set_dtype(mx.float16)
    assert explain(model, x.astype(mx.float16)).origin.module == "layers.1"


def test_a_gradient_can_be_what_overflows():
    model, x = chain(1e-3, 1e3, 1e3)
    report = explain(nn.value_and_grad(model, lambda x: model(x).sum()), x)
    assert report.headroom.overflows == (("layers.1", "gradient"), ("layers.0", "gradient"))


def test_a_block_follows_its_parts_and_the_text_does_not_repeat_the_residual_stream():
    class Block(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.up, self.gain = nn.Linear(8, 8), gain

        def __call__(self, x):
            return x + self.gain * self.up(mx.tanh(x))

    mx.random.seed(0)
    model = nn.Sequential(*(Block(1e4 if i == 3 else 1e-6) for i in range(12)))
    step = mx.grad(
        lambda x: functools.reduce(lambda x, f: mx.checkpoint(f)(x), model.layers, x).sum()
    )
    report = explain(step, mx.ones(8))
    names = [name for name in layers_of(report) if name.startswith("layers")]
    assert names == [f"layers.{i}{part}" for i in range(12) for part in (".up", "")]
    assert 2 <= len(re.findall(r"layers\.\d+  ", str(report))) <= 4


def test_a_weight_or_an_argument_that_float16_cannot_hold_is_named():
    model, x = chain(1)
    model.layers[0].weight[:, 0] = 1e5
    x[:, 0], x[:, 1], model.layers[0].weight[:, 1] = 0, -2e5, 0
    mx.eval(model.parameters(), x)
    report = explain(lambda batch: model(batch), x)
    assert dict(report.headroom.inputs) == {"batch": 2e5, "layers.0.weight": 1e5}
    assert "batch holds 200,000" in str(report) and "No layer would" not in str(report)


def test_a_model_that_fits_is_told_so():
    report = explain(*chain(3, 20))
    assert overflows(report) == []
    assert "No layer would overflow. The nearest to 65,504 is layers.1" in str(report)


def test_float32_inside_a_half_precision_model_would_stay_float32():
    class Norm(nn.Module):
        def __call__(self, x):
            wide = x.astype(mx.float32)
            return (wide * mx.rsqrt((wide * wide).mean())).astype(x.dtype)

    model, x = chain(3000, dtype=mx.bfloat16)
    model.layers.append(Norm())
    report = explain(model, x)
    assert largest(model.layers[0](x)) ** 2 > 1e6 and overflows(report) == []
    assert layers_of(report)["layers.1"].activation.dtype == "bfloat16"


def test_without_modules_each_line_is_a_layer():
    def grow(x):
        y = x * 1000
        return y * 1000

    line = grow.__code__.co_firstlineno
    report = explain(grow, mx.ones(3))
    values = {name: layer.activation.value for name, layer in layers_of(report).items()}
    assert values == {f"grow:{line + 1}": 1e3, f"grow:{line + 2}": 1e6}
    assert overflows(report) == [f"grow:{line + 2}"]


KEEP = np.tril(np.ones((4, 4), np.float32))
LEAST = float(np.finfo(np.float32).min)
MASKS = {
    "where": (lambda s, keep: mx.where(keep > 0, s, -1e9), -1e9),
    "least": (lambda s, keep: mx.where(keep > 0, s, LEAST), LEAST),
    "array": (lambda s, keep: mx.where(keep > 0, s, mx.array(-1e9)), -1e9),
    "added": (lambda s, keep: s + (1 - keep) * -1e9, -1e9),
    "subtracted": (lambda s, keep: s - 1e9 * (1 - keep), 1e9),
    "scaled": (lambda s, keep: (s + mx.triu(mx.full((4, 4), -1e9), 1))[None] / 8, -1e9),
    "assigned": (lambda s, keep: (t := s + 0, t.__setitem__((0, 1), -1e30))[0], -1e30),
    "floored": (lambda s, keep: mx.maximum(s + mx.log(keep), -1e9), -1e9),
    "cleaned": (lambda s, keep: mx.nan_to_num(s + mx.log(keep)), LEAST),
    "idle": (lambda s, keep: s + (1 - mx.ones_like(keep)) * -1e9, -1e9),
    "small": (lambda s, keep: s + (1 - keep) * -10_000, None),
    "infinite": (lambda s, keep: mx.where(keep > 0, s, -mx.inf), None),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_no_activation(name):
    mask, constant = MASKS[name]
    x = mx.arange(16.0).reshape(4, 4)
    report = explain(lambda x, keep: mx.softmax(mask(x * 2, keep), -1), x, mx.array(KEEP))
    assert max(layer.activation.value for layer in report.headroom.layers) == 30
    expected = [] if constant is None else [pytest.approx(constant)]
    assert [mask.value for mask in report.headroom.masks] == expected
    assert ("inf in float16" in str(report)) == (constant is not None)
    assert report.notes == ()


def test_a_mask_may_be_an_argument_or_come_from_an_earlier_evaluation():
    def attend(x, mask):
        scores = x + mask
        mx.eval(scores)
        return mx.softmax(scores / 2, -1)

    report = explain(attend, mx.arange(16.0).reshape(4, 4), mx.array((1 - KEEP) * -1e9))
    assert max(layer.activation.value for layer in report.headroom.layers) == 15
    assert "-1e+09 in mask is -inf in float16" in str(report)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 1e5,
        lambda x: x * -1e5,
        lambda x: x * mx.array(-1e5),
        lambda x: mx.ones(3) * x[-1] * 1e5,
        lambda x: mx.softmax((x + mx.array([-1e4, 0, 0])) * 1e5),
    ],
)
def test_a_large_factor_is_no_mask(function):
    report = explain(function, mx.array([0.0, 0.5, 1.0]))
    assert len(overflows(report)) == 1 and not report.headroom.masks


def test_what_no_result_needs_is_not_measured():
    def loss(x):
        x * 1e20
        return (x * 2).sum()

    assert overflows(explain(mx.grad(loss), mx.ones(2))) == []


@pytest.mark.parametrize("held", [0, 1 << 20], ids=["by array", "by element"])
def test_an_overflow_that_ends_finite_is_noted(monkeypatch, held):
    monkeypatch.setattr("mlxnan.diagnose.headroom_meter._MOST_BYTES_HELD", held)

    def gate(x):
        return mx.softmax(mx.where(x > 0, 1 / (1 + mx.exp(x)), -mx.inf))

    (note,) = explain(gate, mx.array([-1, 2, 20], mx.float16)).notes
    assert note.startswith("exp at ") and "gives +inf in float16" in note


def test_the_activations_are_not_held_at_once():
    def deep(x):
        for _ in range(15):
            x = x * 1.01 + 1
        return x

    x = mx.ones((1 << 20,))
    mx.eval(x)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert explain(deep, x).headroom.measured == 1
    assert mx.get_peak_memory() - before < 10 * x.nbytes  # of 30


def test_training_goes_on_with_the_same_bits():
    def train(call):
        model, x = chain(1, 1)
        model.layers.insert(1, nn.Dropout(0.5))
        optimizer = optim.Adam(1e-2)

        def step():
            optimizer.update(model, nn.value_and_grad(model, lambda: model(x).sum())()[1])

        for _ in range(3):
            call(step)
        return bits([model.state, optimizer.state, mx.random.uniform()])

    assert train(mlxnan.explain) == train(lambda step: step())


def test_a_long_run_is_measured_throughout_at_a_fixed_share_of_its_time():
    now, measured = [0.0], []

    def measure():
        measured.append(step)
        now[0] += 4

    schedule = command.MeasuringSchedule(lambda: now[0])
    for step in range(10_000):
        now[0] += 1
        schedule.offer("validation" if step == 5001 else "training", measure)
    assert len(measured) * 4 == pytest.approx(command.SHARE * 10_000, rel=0.01)
    assert max(np.diff(measured)) <= 40 and 5001 in measured


TRAINING = """
import mlx.core as mx, mlx.nn as nn
mx.random.seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
def step(x):
    loss, gradients = nn.value_and_grad(model, lambda: model(x).mean())()
    return loss
step = mx.compile(step, inputs=model.state, outputs=model.state)
for scale in (1, 1e6, 1):
    x = mx.random.normal((8, 4)) * scale
    print(step(x).item(), mx.abs(model.layers[0](x)).max().item())
print(1 / mx.exp(mx.array(20, mx.float16)))
"""


def test_bisect_gives_the_largest_of_all_evaluations(tmp_path):
    program = write(tmp_path, TRAINING)
    done, report = bisect(tmp_path, "--headroom", program)
    assert (done.returncode, report["found"]) == (0, False)
    assert done.stdout == python(tmp_path, program).stdout
    found = report["headroom"]
    assert found["measured"] == found["evaluations"] == 7
    first = next(layer for layer in found["layers"] if layer["name"] == "layers.0")
    assert first["activation"]["value"] == pytest.approx(float(done.stdout.split()[3]))
    assert {"layers.0", "layers.1"} <= set(found["float16_overflows"])
    assert "in 7 evaluations" in done.stderr and "exp at program.py:11 gives +inf" in done.stderr


def test_an_alarm_keeps_what_was_measured_before_it(tmp_path):
    source = "import mlx.core as mx\nx = mx.ones(2) * 7\nprint(x)\nprint(mx.log(-x))\n"
    done, report = bisect(tmp_path, "--headroom", write(tmp_path, source))
    assert done.returncode == 1 and report["origin"]["op"] == "log"
    assert [layer["activation"]["value"] for layer in report["headroom"]["layers"]] == [7]


def test_explain_stops_before_an_index_that_would_crash():
    report = explain(lambda x, i: x[i] * 2, mx.ones(4), mx.array([1, 2_000_000_000]))
    assert report.origin.kind == "index" and report.headroom is None
    assert "1 of 2 indices is out of range" in report._repr_html_()


def test_an_evaluation_past_the_limit_is_said_to_be_left_out(monkeypatch):
    monkeypatch.setattr("mlxnan.replay.limits.MOST_OPS", 2)
    text = str(explain(lambda x: (x + 1) * 2 - 3, mx.ones(2)))
    assert (
        "in 0 of 1 evaluation" in text
        and "not measured. This evaluation has more than 2 ops" in text
    )


def test_the_json_is_strict_for_odd_arrays():
    def odd(x):
        with mx.stream(mx.cpu):
            wide = x.astype(mx.float64) * 1e30
        return wide, mx.fft.fft(x * 1e5), x[:0] * 2, x.astype(mx.int32), mx.log(x * 0)

    report = explain(odd, mx.ones(4))
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["headroom"]["measured"] == 1
    assert "float64" in str(report)
