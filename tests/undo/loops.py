"""Training loops in many styles. Each takes batches, and returns its state at the end."""

from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_map

from mlxnan.graph import trees


def batches(count=6, bad=()):
    """Each is inputs, targets and a weight for each row. Where those are 0 the loss is 0 / 0."""
    made = []
    for i in range(count):
        x = mx.random.normal((8, 4), key=mx.random.key(i))
        made.append((x, x[:, :2] * 0.5, mx.zeros(8) if i in bad else mx.ones(8)))
    mx.eval(made)
    return made


def assert_close(tree, other):
    """For steps that a replay has computed, which are not fused as the program's are."""
    pairs = list(zip(trees.arrays(tree), trees.arrays(other), strict=True))
    assert pairs and all(mx.allclose(a, b, atol=1e-5).item() for a, b in pairs)


def error(prediction, y, weights):
    return (((prediction - y) ** 2).sum(1) * weights).sum() / weights.sum()


def network(norm=False):
    mx.random.seed(0)
    middle = [nn.BatchNorm(6)] if norm else []
    model = nn.Sequential(nn.Linear(4, 6), *middle, nn.Linear(6, 2))
    return model, nn.value_and_grad(model, lambda x, y, weights: error(model(x), y, weights))


def scheduled_adam():
    return optim.Adam(optim.cosine_decay(0.05, 20), bias_correction=True)


def eager(data, optimizer=scheduled_adam, norm=False, clips=False, reads="after"):
    (model, loss_and_grad), optimizer, total = network(norm), optimizer(), mx.array(0.0)
    for batch in data:
        loss, grads = loss_and_grad(*batch)
        if reads == "before":
            loss.item()
        if clips:
            grads, _ = optim.clip_grad_norm(grads, 0.5)
        optimizer.update(model, grads)
        total += loss
        if reads == "after":
            mx.eval(model.state, optimizer.state, total)
        if reads != "never":
            loss.item()
    return model.state, optimizer.state


def compiled(data, compile=None, norm=True):
    (model, loss_and_grad), optimizer = network(norm), scheduled_adam()
    state = [model.state, optimizer.state, mx.random.state]

    @partial(compile or mx.compile, inputs=state, outputs=state)
    def step(x, y, weights):
        loss, grads = loss_and_grad(x, y, weights)
        optimizer.update(model, grads)
        return loss

    for batch in data:
        loss = step(*batch)
        mx.eval(state)
        loss.item()
    return state[:2]


def weights():
    return {"w": mx.full((4, 2), 0.1), "b": mx.zeros(2)}


def loss_of(params, x, y, weights):
    return error(x @ params["w"] + params["b"], y, weights)


def dicts(data):
    params = weights()
    for batch in data:
        grads = mx.grad(loss_of)(params, *batch)
        params = tree_map(lambda p, g: 0.99 * p - 0.1 * g, params, grads)
        mx.eval(params)
    return params


def in_place(data):
    w, b, speed = *weights().values(), mx.zeros((4, 2))
    for x, y, rows in data:
        loss, (dw, db) = mx.value_and_grad(
            lambda w, b: error(x @ w + b, y, rows),  # noqa: B023
            argnums=(0, 1),
        )(w, b)
        speed *= 0.9
        speed += dw
        w -= 0.1 * speed
        mx.eval(w)
        b -= 0.1 * db
        mx.eval(b, loss)
    return w, b, speed


def adam_step(params, moments, count, batch):
    loss, grads = mx.value_and_grad(loss_of)(params, *batch)
    count = count + 1
    first = tree_map(lambda m, g: 0.9 * m + 0.1 * g, moments[0], grads)
    second = tree_map(lambda v, g: 0.99 * v + 0.01 * g * g, moments[1], grads)
    rate = 0.05 / (1 - 0.9**count)
    params = tree_map(lambda p, m, v: p - rate * m / (mx.sqrt(v) + 1e-6), params, first, second)
    return params, (first, second), count, loss


def functional(data, compiles=False):
    step = mx.compile(adam_step) if compiles else adam_step
    params, count = weights(), mx.array(0.0)
    moments = (tree_map(mx.zeros_like, params),) * 2
    for batch in data:
        params, moments, count, loss = step(params, moments, count, batch)
        mx.eval(params, loss)
    return params, moments, count


@dataclass(slots=True)
class Trainer:
    params: dict
    average: dict

    def stepped(self, batch):
        grads = mx.grad(loss_of)(self.params, *batch)
        params = tree_map(lambda p, g: p - 0.1 * g, self.params, grads)
        average = tree_map(lambda a, p: 0.5 * (a + p), self.average, params)
        mx.eval(params, average)
        return Trainer(params, average)


def objects(data):
    trainer = Trainer(weights(), weights())
    for batch in data:
        trainer = trainer.stepped(batch)
    mx.eval(trainer.params)
    return trainer.params, trainer.average


def validated(data):
    """Nothing evaluates the update but the validation that follows it."""
    (model, loss_and_grad), optimizer, scores = network(), optim.AdamW(0.05), []
    for batch in data:
        optimizer.update(model, loss_and_grad(*batch)[1])
        scores.append(model(mx.ones((1, 4))).sum().item())
    assert all(score == score for score in scores)
    return model.state, optimizer.state


def two_optimizers():
    parts = [optim.SGD(0.1, momentum=0.9, weight_decay=0.1), optim.Adafactor()]
    return optim.MultiOptimizer(parts, [lambda path, weight: weight.ndim == 1])


EAGER = {
    "Adam with a schedule": eager,
    "BatchNorm and clipping": partial(eager, norm=True, clips=True),
    "SGD with decay": partial(eager, optimizer=lambda: optim.SGD(0.1, 0.9, weight_decay=0.1)),
    "two optimizers": partial(eager, optimizer=two_optimizers),
    "loss read before the update": partial(eager, norm=True, clips=True, reads="before"),
    "only the loss evaluated": partial(eager, norm=True, reads="loss"),
    "nothing evaluated": partial(eager, reads="never"),
    "validation after each step": validated,
    "SGD on dicts": dicts,
    "updates in place": in_place,
    "functional Adam": functional,
    "state in objects": objects,
}
COMPILED = {"captured state": compiled, "state in arguments": partial(functional, compiles=True)}


def accumulating(data, compiles=False, left_out=()):
    """An update for each three batches. One that is `left_out` adds a gradient of zero."""
    (model, loss_and_grad), optimizer, total = network(), optim.SGD(0.1, 0.9), {}
    state = [model.state, optimizer.state]

    def step(batch, total, updates, is_left_out):
        loss, grads = loss_and_grad(*batch)
        grads = tree_map(mx.zeros_like, grads) if is_left_out else grads
        total = tree_map(mx.add, total, grads) if total else grads
        if updates:
            optimizer.update(model, total)
        return loss, {} if updates else total

    step = mx.compile(step, state, state) if compiles else step
    for i, batch in enumerate(data):
        loss, total = step(batch, total, i % 3 == 2, i in left_out)
        mx.eval(loss, total, state)
    return state
