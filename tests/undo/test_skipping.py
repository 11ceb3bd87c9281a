"""`watch(on_nan="skip")` leaves a loop's state as if the bad batches had never come."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_map
from support import assert_trained_alike, needs_mlx
from undo import loops
from undo.loops import assert_close, batches
from undo.watching import skipping

OUTPUTS_VARY = needs_mlx("0.29.3", "compiled functions whose traces return different trees")
SLOW = [pytest.param(style, marks=pytest.mark.slow) for style in loops.COMPILED]


@pytest.mark.parametrize("bad", [(0, 3), pytest.param((2, 3, 5), marks=pytest.mark.slow)])
@pytest.mark.parametrize("style", [*loops.EAGER, *SLOW])
def test_the_state_is_that_of_a_run_without_the_batches(style, bad, capfd):
    train, data = (loops.EAGER | loops.COMPILED)[style], batches(bad=bad)
    expected = train([batch for i, batch in enumerate(data) if i not in bad])
    with skipping() as texts:
        mx.eval(state := train(data))
    (text,) = texts
    assert f"Skipped Step {bad[0] + 1}," in text and "loops.py" in text
    assert f"skipped {len(bad)} of 6 steps" in capfd.readouterr().err
    assert_trained_alike(state, expected, 1e-5)


@pytest.mark.parametrize(
    "bad", [(0, 5), pytest.param((1, 3, 4), marks=pytest.mark.slow), (2, 3, 4, 5)]
)
@pytest.mark.parametrize(
    "compiles", [False, pytest.param(True, marks=[OUTPUTS_VARY, pytest.mark.slow])]
)
def test_a_sum_of_gradients_keeps_its_healthy_batches(compiles, bad):
    is_lost = {3, 4, 5} <= set(bad)  # with no healthy batch there is no update
    expected = loops.accumulating(batches(3 if is_lost else 6), left_out=bad)
    with skipping():
        state = loops.accumulating(batches(bad=bad), compiles)
    assert_close(state, expected)


def bootstrapped(kind, way, bad=0, left_out=0):
    """Each target comes of the weights, has their shape, and is 0 / 0 in the step that is `bad`."""
    mx.random.seed(0)
    model, average, optimizer = nn.Linear(2, 2), nn.Linear(2, 2), optim.SGD(0.1, 0.9)
    optimizer.init(model.parameters())
    state, position, targets = [average.state, model.state, optimizer.state], mx.ones((2, 2)), []

    def step(x, y):
        loss, grads = nn.value_and_grad(model, lambda: ((model(x) - y) ** 2).mean())()
        if way == "loss first":
            loss.item()
        optimizer.update(model, grads)
        old, new = average.parameters(), model.parameters()
        average.update(new if kind == "copy" else tree_map(lambda a, b: (a + b) / 2, old, new))

    step = mx.compile(step, state, state) if way == "compiled" else step
    for number in range(1, 5):
        x, one = mx.random.normal((2, 2), key=mx.random.key(number)), mx.array(float(number != bad))
        if kind == "rollout":
            position = mx.tanh(position @ model.weight + x)
        made = {"rollout": position, "product": x * model.weight}
        y = (made[kind] if kind in made else average(x)) * one / one
        del made
        if way == "target first":
            mx.eval(y)
        if number != left_out:
            step(x, y)
        if way != "lazy":
            mx.eval(state)
            targets.append(y)
    mx.eval(state, position)
    return state, position, [mx.nan_to_num(y) for y in targets]


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        ("average", "plain"),
        pytest.param("average", "compiled", marks=pytest.mark.slow),
        pytest.param("copy", "plain", marks=pytest.mark.slow),
        ("product", "target first"),
        ("rollout", "lazy"),
        pytest.param("rollout", "loss first", marks=pytest.mark.slow),
    ],
)
def test_what_the_new_weights_give_belongs_to_the_next_step(kind, way, capfd, request):
    if way != "compiled":
        request.getfixturevalue("uncompiled")
    with skipping():
        state = bootstrapped(kind, way, bad=3)
    assert "skipped 1 of 4 steps: 3\n" in capfd.readouterr().err
    assert_close(state, bootstrapped(kind, way, bad=3, left_out=3))
