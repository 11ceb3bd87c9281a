"""A capture's arrays, against those that the program computes by itself."""

import inspect
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
from support import bits, write

import mlxnan


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wo = nn.Linear(3, 3)

    def __call__(self, x):
        return mx.tanh(self.wo(x)) + x


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(i for i, line in enumerate(lines) if text in line)


@pytest.fixture
def case(tmp_path, uncompiled):
    model, x = nn.Sequential(Block(), Block()), mx.random.normal((4, 3))
    mx.eval(model.parameters(), x)

    def step(batch):
        loss, grads = nn.value_and_grad(model, lambda: model(batch).square().sum())()
        return mx.log(-loss), grads

    reports = []
    mlxnan.compile(step, on_nan=reports.append, capture=tmp_path)(x)
    return model, x, mlxnan.load(reports[0].capture)


def test_in_eager_code_the_inputs_have_the_names_of_the_programs_variables(captured):
    def step():
        batch = {"x": mx.array([1.0, 0.0]), "y": mx.array([2.0])}
        scaled = batch["x"] * 2
        mx.eval(mx.grad(lambda x, y: (mx.sqrt(x) * y).sum())(scaled, batch["y"]))

    inputs = mlxnan.load(captured(step).capture).inputs
    expected = {"scaled": [2, 0], "batch.y": [2], "batch.x": [1, 0]}
    assert {name: array.tolist() for name, array in inputs.items()} == expected


def test_values_by_module_and_by_line(case):
    model, x, capture = case
    first, second = model.layers
    line = line_of(Block.__call__, "tanh")
    assert bits(capture.inputs["batch"]) == bits(x)
    assert bits(capture.inputs["layers.1.wo.bias"]) == bits(second.wo.bias)
    assert bits(capture.value("layers.0")) == bits(first(x))
    assert bits(capture.value("layers.1.wo")) == bits(second.wo(first(x)))
    assert bits(capture.value(f"test_looking.py:{line}")) == bits(model(x))
    assert bits(capture.value(line, "layers.0", op="tanh")) == bits(mx.tanh(first.wo(x)))
    assert bits(capture.values(line, op="add")) == bits([first(x), model(x)])


def test_gradients_by_module_and_by_weight(case):
    model, x, capture = case
    first, second = model.layers
    expected = mx.grad(lambda h: second(h).square().sum())(first(x))
    weights = nn.value_and_grad(model, lambda: model(x).square().sum())()[1]
    assert mx.allclose(capture.gradient("layers.0"), expected)
    assert mx.allclose(capture.gradients(op="add")[0], expected)
    assert mx.allclose(capture.gradient("layers.0.wo.weight"), weights["layers"][0]["wo"]["weight"])


@pytest.mark.parametrize("wrap", [lambda f: f, mx.checkpoint], ids=["plain", "checkpointed"])
def test_gradients_come_in_the_order_of_the_values(captured, wrap):
    def loss(x):
        a, b, c = (wrap(mx.exp)(x * k) for k in (0, 1, 2))
        return c * 30 + a * 10 + b * 20

    def step():
        return mx.grad(loss)(mx.array(1.0)) / 0, mx.grad(lambda x: mx.exp(x) * 40)(mx.array(3.0))

    capture = mlxnan.load(captured(step).capture)
    assert [round(x.log().item()) for x in capture.values(op="exp")] == [0, 1, 2, 3]
    assert [x.item() for x in capture.gradients(op="exp")] == [10, 20, 30, 40]


def test_the_step_before_is_left_out_though_its_random_key_was_still_lazy(captured):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Dropout(1e-9))

    def loss(x):
        return model(x).sum(), mx.sqrt(4.5 - x)

    def train():
        for value in 3.0, 4.0, 5.0:
            x = mx.array([value])
            mx.eval(nn.value_and_grad(model, loss)(x))

    capture = mlxnan.load(captured(train).capture)
    assert capture.gradient("layers.0.weight").item() == 5
    assert [x.item() for x in capture.values(op="subtract") if x.size == 1] == [-0.5]
    assert not {3.0, 4.0} & {x.item() for x in capture.inputs.values() if x.size == 1}


def test_of_several_calls_in_one_evaluation_the_last_has_the_plain_names(captured):
    model = nn.Linear(1, 1, bias=False)

    def step(x, weights):
        model.update(weights)
        return nn.value_and_grad(model, lambda: model(x).sum())()[1], mx.sqrt(4.5 - x)

    def accumulate():
        weights, compiled = model.parameters(), mx.compile(step)
        return [compiled(mx.array([value]), weights) for value in (3.0, 5.0)]

    mx.enable_compile()
    capture = mlxnan.load(captured(accumulate).capture)
    assert (capture.inputs["x"].item(), capture.inputs["x #2"].item()) == (5, 3)
    assert [x.item() for x in capture.gradients("weight")] == [3, 5]


def test_a_place_that_has_nothing_is_named(case):
    capture = case[2]
    with pytest.raises(LookupError, match=r"no op ran at layers\.7"):
        capture.value("layers.7")
    with pytest.raises(LookupError, match="no gradient flows"):
        capture.gradient(op="log")
    with pytest.raises(LookupError, match="several modules"):
        capture.gradient("wo.weight")
    with pytest.raises(TypeError, match="a place is"):
        capture.value(1.5)


def test_under_vmap_the_whole_batch_comes(captured):
    x = mx.array([[1.0, 2.0], [0.0, 3.0]])
    capture = mlxnan.load(captured(mx.vmap(mx.grad(lambda row: mx.sqrt(row * 2).sum())), x).capture)
    assert capture.value(op="multiply").tolist() == (x * 2).tolist()
    assert mx.allclose(capture.gradient(op="multiply"), 0.5 / mx.sqrt(x * 2))


def test_pdb_opens_after_the_report_with_the_arrays_and_the_programs_frames(tmp_path):
    script = write(
        tmp_path,
        """
        import mlx.core as mx
        secret = 6 * 7
        x = mx.array([1.0, 0.0])
        y = x * 3
        print("out"); print(y / x)
        """,
    )
    commands = "p value(4).tolist(), report.origin.op\np inputs['x'].tolist()\nup\np secret\nq\n"
    done = subprocess.run(
        [sys.executable, "-m", "mlxnan", "bisect", "--pdb", script],
        input=commands,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stdout) == (1, "out\n")
    after_report = done.stderr.partition("Why")[2]
    for answer in "([3.0, 0.0], 'divide')", "(Pdb) [1.0, 0.0]", "(Pdb) 42":
        assert answer in after_report
