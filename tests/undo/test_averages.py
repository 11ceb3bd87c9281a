"""A skipped step moves no average of the weights, and all else that reads them moves on."""

import mlx.core as mx
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_map
from undo import loops
from undo.loops import assert_close, batches
from undo.watching import skipping

pytestmark = pytest.mark.usefixtures("uncompiled")


def mixed(old, new):
    return tree_map(lambda a, b: 0.75 * a + 0.25 * b, old, new)


def evaluated_first(old, new):
    mx.eval(average := mixed(old, new))
    return average


def in_place(old, new):
    for name in old:
        old[name] *= 0.75
        old[name] += 0.25 * new[name]
    return old


def begun(old, new):
    mx.async_eval(average := mixed(old, new))
    return average


def averaging(data, mix, evaluate=None):
    params = {**loops.weights(), "b": mx.array(0.0)}
    average = tree_map(mx.zeros_like, params)
    for batch in data:
        grads = mx.grad(loops.loss_of)(params, *batch)
        params = tree_map(lambda p, g: p - 0.1 * g, params, grads)
        if evaluate:
            getattr(mx, evaluate)(params)
        average = mix(average, params)
    mx.eval(params, average)
    return params, average


@pytest.mark.parametrize(
    ("mix", "evaluate"),
    [
        (mixed, "eval"),
        (mixed, None),
        (evaluated_first, "eval"),
        (in_place, "eval"),
        (begun, "async_eval"),
    ],
)
def test_an_average_is_that_of_a_run_without_the_batches(mix, evaluate):
    data = batches(5, bad=(1, 2, 4))
    with skipping():
        state = averaging(data, mix, evaluate)
    assert_close(state, averaging([data[0], data[3]], mix))


def test_an_average_goes_back_with_the_weights_to_before_a_climb():
    def train(scales):
        w, average = mx.ones(2), mx.zeros(2)
        for x in map(mx.array, scales):
            loss, gradient = mx.value_and_grad(lambda w, x: ((w * x) ** 4).sum())(w, x)
            mx.eval(loss, w := w - 0.02 * gradient)
            mx.eval(average := mixed(average, w))
        return w, average

    with skipping() as texts:
        state = train([1.0] * 4 + [30.0, 1.0, 1.0, 1.0])
    assert "Skipped Steps 5 to 7." in texts[0]
    assert_close(state, train([1.0] * 5))


def test_a_teacher_does_not_average_the_statistics_that_were_put_back():
    def train(data):
        model, loss_and_grad = loops.network(norm=True)
        teacher, optimizer = loops.network(norm=True)[0], optim.SGD(0.1)
        for batch in data:
            loss, grads = loss_and_grad(*batch)
            loss.item()
            optimizer.update(model, grads)
            teacher.update(mixed(teacher.parameters(), model.parameters()))
            mx.eval(model.state, teacher.state)
        return model.state, teacher.state

    data = batches(3, bad=(1,))
    with skipping():
        state = train(data)
    assert_close(state, train(data[::2]))


def test_what_is_no_average_of_each_step_moves_on():
    def train(left_out=None):
        w, kept = mx.ones(2), [mx.zeros(2) for _ in range(6)] + [mx.array(0.0)]
        for i, x in enumerate([1.0, 2.0, mx.nan, 1.0]):
            if i != left_out:
                mx.eval(w := w - 0.1 * mx.grad(lambda w, x: (w * w * x).sum())(w, mx.array(x)))
            total, size, position, restarted, each_epoch, _, mean = kept
            kept = [
                total + w,
                mixed(size, w * w),
                mx.tanh(position + w),
                mx.where(mx.array([i == 2, i == 0]), w, restarted),
                mixed(each_epoch, w) if i == 2 else each_epoch,
                mixed(total, w),
                mixed(mean, w.mean()),
            ]
            mx.eval(kept)
            if i == 2:
                seen = [x.tolist() for x in kept]
        return seen

    with skipping():
        seen = train()
    assert seen == train(left_out=2)
