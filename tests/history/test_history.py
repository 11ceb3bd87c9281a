"""A report shows whether the run diverged first or failed at once."""

import json
from contextlib import contextmanager, nullcontext
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

import mlxnan
from mlxnan.captures.read import decode_history
from mlxnan.history.log import HistoryLog


@contextmanager
def watched():
    with mlxnan.watch():
        yield lambda *args, **kwargs: mx.compile(*args, **kwargs)


WAYS = {
    "compile": lambda: nullcontext(mlxnan.compile),
    "every": lambda: nullcontext(partial(mlxnan.compile, every=8)),
    "unheld": lambda: nullcontext(partial(mlxnan.compile, keep_inputs=False)),
    "watch": watched,
}


def train(compile, trouble):
    """A regression that is healthy for 100 calls."""
    mx.random.seed(0)
    model, optimizer, x = nn.Linear(4, 2), optim.SGD(0.05), mx.random.normal((8, 4))
    optimizer.init(model.parameters())
    state = [model.state, optimizer.state]

    def step(x):
        loss, grads = nn.value_and_grad(
            model, lambda: mx.mean(mx.square(model(x) - x[:, :1] ** 2))
        )()
        optimizer.update(model, grads)
        return loss

    step = compile(step, inputs=state, outputs=state)
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        for call in range(1, 400):
            if call == 101 and trouble == "rate":
                optimizer.learning_rate = 4.0
            mx.eval(step(x * mx.nan if call == 101 and trouble == "batch" else x), state)
    return caught.value.report


@pytest.mark.parametrize("way", WAYS)
def test_a_run_that_diverges_names_what_grew_and_from_which_call(way):
    with WAYS[way]() as compile:
        report = train(compile, "rate")
    growth = {growth.name: growth for growth in report.history.growth}
    loss = growth.pop("output")
    assert (
        96 <= loss.since <= 110 and loss.after > 1e30 and loss.until == report.history.failed_at - 1
    )
    ((name, weight),) = growth.items()
    assert name.startswith("state.0.") and 50 <= weight.since <= 110
    assert f"call {report.history.failed_at} of" in report.when
    assert 101 <= report.divergence.since <= (112 if way == "every" else 106)


@pytest.mark.parametrize("way", ["compile", "watch"])
def test_a_poisoned_batch_fails_at_once(way):
    with WAYS[way]() as compile:
        report = train(compile, "batch")
    assert (report.history.growth, report.history.points[-1].at) == ((), 100)
    assert "state.0.weight" in report.history.points[-1].magnitudes
    assert "at once: no result blew up in the 100 calls before" in " ".join(
        report.text(verbose=True).split()
    )


def test_eager_training_is_followed_by_evaluation():
    with mlxnan.watch():
        history = train(lambda step, **state: step, "rate").history
    assert history.unit == "evaluation"
    assert {growth.name for growth in history.growth} in (
        {"the loss", "weight"},
        {"the loss", "bias"},
    )


def test_state_that_grows_unseen_by_any_scalar_is_named_and_a_running_total_is_not():
    state = {"total": mx.zeros(2), "hidden": mx.ones(2)}

    @mlxnan.compile(inputs=state, outputs=state)
    def step(gain):
        state.update(total=state["total"] + 50, hidden=state["hidden"] * gain)

    with pytest.raises(mlxnan.NonFiniteError) as caught:
        for call in range(1, 400):
            step(mx.array(1.0 if call <= 130 else 2.0))
    (growth,) = caught.value.report.history.growth
    assert (growth.name, growth.after) == ("state.hidden", 2.0**127) and growth.before < 10
    assert 100 < growth.since <= 134


@pytest.mark.parametrize("in_turns", [False, True])
def test_functions_of_one_name_do_not_share_a_history(in_turns):
    def run(size, gains):
        state = [mx.full((2,), size)]

        @partial(mx.compile, inputs=state, outputs=state)
        def step(gain):
            state[0] = state[0] * gain
            return state[0].sum()

        for gain in gains:
            yield mx.eval(step(mx.array(gain)), state)

    runs = run(1.0, [1.0] * 20), run(5000.0, [1.0] * 9 + [1e38])
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        list(zip(*runs[::-1], strict=False)) if in_turns else list(map(list, runs))
    series = caught.value.report.history.series()
    assert {size for _, size in series["state.0"]} == {5000}
    assert {size for _, size in series["output"]} == {10_000}


def test_it_is_bounded_and_takes_few_samples_of_a_noisy_run():
    log, samples, arrays = HistoryLog(), 0, [("w", mx.ones(1))]
    for call, loss in enumerate(mx.random.normal((20_000,), key=mx.random.key(0)).tolist(), 1):
        if log.note(call, ["loss"], [loss]):
            log.sample([*arrays, ("momentum", mx.array(loss**3))])
            samples += 1
    history = log.add_to(mlxnan.Report(True, ""), 20_001, lambda: arrays).history
    times = [point.at for point in history.points]
    assert samples < 200 and len(times) <= 128
    assert times[0] == 1 and times[-64:] == list(range(19_937, 20_001))


def test_it_survives_json_and_refuses_other_data():
    history = train(mlxnan.compile, "rate").history
    data = json.loads(json.dumps(history.as_json(), allow_nan=False))
    assert decode_history(data) == history
    point = data["points"][0]
    changes = [{"unit": "day"}, {"failed_at": "3"}, {"points": {}}, {"growth": [{}]}]
    changes += [{"points": [point | {"scalars": x}]} for x in ([], {"a": mx.nan}, {"a": 10**400})]
    for damaged in [None, [], {}, *(data | change for change in changes)]:
        with pytest.raises((ValueError, TypeError, KeyError)):
            decode_history(damaged)
