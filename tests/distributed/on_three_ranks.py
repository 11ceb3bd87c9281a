"""Runs on each of three ranks, and writes what each scenario gave to `RANK.json`.

One launch serves them all. A rank that fell out of step would hang or spoil the later ones.
"""

import json
import linecache
import warnings
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

import mlxnan

RANK = mx.distributed.init().rank()
all_sum = mx.distributed.all_sum
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def data(bad_on=2, bad=-1.0):
    return mx.array([1.0, bad if bad_on == RANK else 2.0])


def summary(report):
    frame = report.origin and report.origin.frame
    return {
        "headline": report.headline,
        "op": report.origin and report.origin.op,
        "phase": report.origin and report.origin.phase,
        "source": frame and linecache.getline(frame.file, frame.line).strip(),
        "ranks": report.to_dict()["ranks"],
        "compile_only": report.compile_only,
        "unseen": len(report.unseen),
    }


def watched(function):
    reports = []
    with mlxnan.watch(on_nan=reports.append):
        mx.eval(function())
    return list(map(summary, reports))


def guarded(function, *args, **options):
    reports = []
    mlxnan.compile(function, on_nan=reports.append, **options)(*args)
    return list(map(summary, reports))


def training(compile):
    mx.random.seed(0)
    model, optimizer = nn.Linear(2, 1), optim.SGD(0.1)
    state = [model.state, optimizer.state]

    def step(x, metric):
        loss, grads = nn.value_and_grad(model, lambda: model(mx.log(x)).sum())()
        optimizer.update(model, nn.average_gradients(grads))
        return loss, mx.sqrt(metric)

    return compile(step, state, state), model


@scenario
def eager():
    return watched(lambda: all_sum(mx.log(data())) * 2)


@scenario
def compiled_twice_in_one_evaluation():
    def both():
        step = mx.compile(lambda x: all_sum(mx.log(x)))
        return step(data(bad_on=None)), step(data())

    return watched(both)


@scenario
def in_a_guard():
    return guarded(lambda x: all_sum(all_sum(mx.log(x))), data())


@scenario
def gathered():
    return guarded(lambda x: mx.distributed.all_gather(mx.log(x)).sum(), data())


@scenario
def under_grad():
    return watched(lambda: mx.value_and_grad(lambda x: all_sum(mx.log(x)).sum())(data())[0])


@scenario
def in_a_backward_rule():
    @mx.custom_function
    def shared(x):
        return x

    shared.vjp(lambda x, cotangent, output: all_sum(cotangent))
    return guarded(mx.grad(lambda x, y: mx.sqrt(shared(x) * y).sum()), data(None), data(bad=0.0))


@scenario
def sent():
    def pass_on():
        x = mx.log(data())
        if RANK == 2:
            return mx.distributed.send(x, 0)
        return mx.distributed.recv_like(x, 2) + 1 if RANK == 0 else x

    return watched(pass_on)


@scenario
def opposite_overflows():
    return watched(lambda: all_sum(mx.exp(mx.array([100.0 * bool(RANK)])) * (-1) ** RANK))


@scenario
def two_origins():
    return watched(lambda: all_sum(mx.log(mx.array([RANK - 0.5, 1.5 - RANK]))))


@scenario
def overflow_of_the_sum():
    return watched(lambda: all_sum(mx.full(2, 2e38)))


@scenario
def beside_a_collective_that_never_runs():
    def fail():
        return mx.log(data()) + mx.zeros_like(all_sum(data()))

    return watched(fail) + guarded(lambda x: (all_sum(x), mx.log(x))[1], data())


@scenario
def compiled_before_the_block():
    step = mx.compile(lambda x: all_sum(mx.log(x)))
    return watched(lambda: step(data()))


@scenario
def under_vmap():
    mapped = mx.vmap(lambda x: all_sum(mx.log(x)))
    return watched(lambda: mapped(data())) + guarded(mapped, data())


@scenario
def masks():
    mask = partial(data, bad=-mx.inf)
    return watched(lambda: mx.distributed.all_gather(mask()) + 1) + guarded(
        lambda x: (all_sum(x), mx.distributed.all_max(-x)), mask()
    )


@scenario
def healthy_is_unchanged():
    def run(compile):
        step, model = training(compile)
        mapped = compile(mx.vmap(lambda x: all_sum(x)))(mx.ones((2, 2)))
        either = compile(lambda x, shared: all_sum(x) if shared else -x)
        others = [either(mx.ones(1), shared) for shared in (True, False, True)]
        for _ in range(3):
            mx.eval(step(data(bad=3.0), mx.array(1.0)), model.state)
        return [x.tolist() for x in (model.weight, mapped, *others)]

    plain, guard = run(mx.compile), run(mlxnan.compile)
    with mlxnan.watch():
        return plain == guard == run(lambda *args: mx.compile(*args))


@scenario
def skipping():
    """The second call is bad on all ranks, and the third on rank 1 alone."""
    good, one = data(bad=3.0), mx.array(1.0)
    calls = [(good, one), (data(), one), (good, -one if RANK == 1 else one), (good, one)]
    step, plain = training(mx.compile)
    for call in calls[::3]:
        mx.eval(step(*call), plain.state)
    step, model = training(partial(mlxnan.compile, on_nan="skip"))
    with warnings.catch_warnings(record=True) as caught:
        for call in calls:
            step(*call)
    headlines = [str(warning.message).split("  ")[0].strip() for warning in caught]
    return {"in_step": model.weight.tolist() == plain.weight.tolist(), "headlines": headlines}


@scenario
def skipping_before_the_call_runs():
    state = [mx.zeros(1)]

    @mlxnan.compile(inputs=state, outputs=state, on_nan="skip", strict=True)
    def step(index):
        state[0] = mx.stack([state[0], all_sum(mx.arange(3.0)[index])]).sum(0)

    with warnings.catch_warnings(record=True):
        for index in (1, 2_000_000_000 if RANK == 2 else 0, 2):
            step(mx.array([index]))
    return state[0].item()


@scenario
def every():
    reports = []
    step, _ = training(partial(mlxnan.compile, every=4, on_nan=reports.append))
    with warnings.catch_warnings(record=True) as caught:
        for x in (data(None), data()):
            step(x, mx.array(1.0))
    return [report.when for report in reports] + [str(warning.message) for warning in caught]


if __name__ == "__main__":
    with warnings.catch_warnings(record=True) as unexpected:
        results = {name: function() for name, function in SCENARIOS.items()}
    results["warnings"] = [str(warning.message) for warning in unexpected]
    Path(f"{RANK}.json").write_text(json.dumps(results))
