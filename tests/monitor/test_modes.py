"""`every=N` and `keep_inputs=False`."""

import random
import weakref
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support import alarm, bits, needs_mlx

import mlxnan
from mlxnan import compat
from mlxnan.graph import trees
from mlxnan.graph.dag import Dag
from mlxnan.record.state_snapshot import StateView

GOOD, BAD = mx.array([1.0, 4.0]), mx.array([1.0, -4.0])


class Training:
    """Between calls it changes the learning rate, draws noise and reuses its batch buffer."""

    def __init__(self, compile):
        mx.random.seed(0)
        model, self.optimizer = nn.Linear(2, 1), optim.SGD(0.1, momentum=0.9)
        self.state = [model.state, self.optimizer.state, mx.random.state]
        self.batch = mx.zeros(2)

        def loss_fn(x):
            return model(mx.log(x + mx.random.uniform())).sum()

        @partial(compile, inputs=self.state, outputs=self.state)
        def step(x):
            loss, grads = nn.value_and_grad(model, loss_fn)(x)
            self.optimizer.update(model, grads)
            return loss

        self.step = step

    def prepare(self, number, bad=False):
        self.optimizer.learning_rate = 0.1 / number
        self.batch[:] = (BAD if bad else GOOD) + mx.random.uniform()

    def run(self, numbers, bad=()):
        for number in numbers:
            self.prepare(number, number in bad)
            mx.eval(self.step(self.batch), self.state)


@pytest.mark.parametrize("options", [{"every": 4}, {"keep_inputs": False}])
def test_the_same_bits_as_mx_compile(options):
    def run(compile):
        training = Training(compile)
        training.run(range(1, 11))
        return bits(training.state)

    assert run(partial(mlxnan.compile, **options)) == run(mx.compile)


@pytest.mark.parametrize("first_bad", [1, 4, 5, 7])
def test_every_finds_the_first_bad_call_and_goes_back_to_before_it(first_bad):
    plain = Training(mx.compile)
    plain.run(range(1, first_bad))
    plain.prepare(first_bad, bad=True)
    expected = bits(plain.state)

    training = Training(partial(mlxnan.compile, every=4))
    check = 4 if first_bad <= 4 else 8
    training.run(range(1, check), bad=(first_bad, first_bad + 1))
    report = alarm(training.run, [check], [first_bad])
    assert (report.when, report.origin.op) == (f"call {first_bad} of step()", "log")
    assert bits(training.state) == expected
    training.run(range(1, 9))


@pytest.mark.parametrize("nested", [list, tuple])
def test_every_follows_state_that_nobody_touches_between_calls(nested):
    state = {"pair": nested([mx.zeros(2), {"count": mx.array(0)}])}

    def update(x):
        total, rest = state["pair"]
        state["pair"] = nested([mx.stack([total, mx.sqrt(x)]).sum(0), {"count": rest["count"] - 1}])

    step = mlxnan.compile(update, state, state, every=6)
    for x in (GOOD, GOOD, GOOD, BAD, GOOD):
        step(x)
    assert alarm(step, GOOD).when == "call 4 of update()"
    assert (state["pair"][0].tolist(), state["pair"][1]["count"].item()) == ([3, 6], -3)


def test_every_evaluates_only_the_calls_that_it_checks():
    step = mlxnan.compile(lambda x: mx.sqrt(x), every=3)
    assert [Dag([step(GOOD)]).is_evaluated(0) for _ in range(6)] == [False, False, True] * 2


def test_every_notices_a_bad_loss_that_left_no_trace_in_the_state():
    step = mlxnan.compile(lambda x: mx.sqrt(x).sum(), every=3)
    step(GOOD), step(BAD)
    assert alarm(step, GOOD).when == "call 2 of <lambda>()"


def test_every_follows_state_that_is_passed_as_an_argument_and_holds_one_copy_of_it(no_collection):
    step = mlxnan.compile(lambda w, x: mx.stack([w, mx.sqrt(x)]).sum(axis=0), every=6)
    w, good, bad = mx.zeros(100_000), mx.ones(100_000), -mx.ones(100_000)
    mx.eval(w := step(w, good), bad)
    mx.synchronize()
    before = mx.get_active_memory()
    for x in (good, bad, good, good):
        mx.eval(w := step(w, x))
    mx.synchronize()
    assert mx.get_active_memory() - before < 1.5 * w.nbytes
    assert alarm(step, w, good).when == "call 3 of <lambda>()"


def test_every_tells_an_earlier_fault_from_an_earlier_log_of_zero():
    def run(x):
        state = [mx.zeros(2)]
        step = mlxnan.compile(
            lambda x: state.__setitem__(0, mx.stack([state[0], mx.log(x)]).sum(axis=0)),
            state,
            state,
            every=3,
        )
        step(GOOD), step(x), step(GOOD)
        return state

    state = run(mx.array([0.0, 1.0]))

    assert state[0][0].item() == -mx.inf
    assert alarm(run, BAD).when == "call 2 of <lambda>()"


def test_every_with_warn_reports_an_origin_once():
    training = Training(partial(mlxnan.compile, every=4, on_nan="warn"))
    with pytest.warns(RuntimeWarning, match="call 2 of step") as caught:
        training.run(range(1, 13), bad=[2])
    assert len(caught) == 1


@pytest.mark.parametrize("every", [0, -1, 2.5, "3", True])
def test_a_bad_every_is_named(every):
    with pytest.raises(ValueError, match="every must be a whole number"):
        mlxnan.compile(mx.sqrt, every=every)


def test_without_inputs_the_bad_results_are_named_and_the_call_stands():
    training = Training(partial(mlxnan.compile, keep_inputs=False))
    training.run([1, 2])
    report = alarm(training.run, [3], [3])
    assert (report.origin, report.when) == (None, "call 3 of step()")
    assert {"output", "state.0.weight"} <= {result.name for result in report.results}
    assert "keep_inputs=False" in report.why and mx.isnan(training.state[0]["weight"]).any()


def meant(x):
    with mlxnan.allow():
        return mx.sqrt(x)


@pytest.mark.parametrize(
    ("function", "x", "alarms"),
    [
        (lambda x: mx.exp(x), mx.array([100.0]), True),
        (lambda x: x.astype(mx.float16), mx.array([1e6]), True),
        (lambda x: mx.value_and_grad(lambda y: mx.log(y).sum())(x)[0], mx.array([0.0]), True),
        (lambda x: mx.log(x), mx.array([0.0]), False),
        (lambda x: mx.maximum(x, mx.inf), mx.array([0.0]), False),
        (lambda x: mx.negative(x), mx.array([-mx.inf]), False),
        (lambda x: x.reshape(1, 1), mx.array([mx.nan]), False),
        (meant, BAD, False),
    ],
)
def test_without_inputs_the_graph_judges_an_inf(function, x, alarms):
    reports = []
    mlxnan.compile(function, on_nan=reports.append, keep_inputs=False)(x)
    assert bool(reports) == alarms


@pytest.mark.parametrize("keep_inputs", [True, False])
def test_only_kept_inputs_are_alive_while_the_call_is_evaluated(keep_inputs, monkeypatch):
    state, alive = [mx.ones(2)], []
    step = mlxnan.compile(lambda: state.append(-state.pop()), state, state, keep_inputs=keep_inputs)
    step()
    old, evaluate = weakref.ref(state[0]), mx.eval
    monkeypatch.setattr(mx, "eval", lambda *a: (alive.append(old() is not None), evaluate(*a)))
    step()
    assert alive[-1] is keep_inputs


def test_past_the_memory_limit_it_warns_once_and_still_keeps_the_inputs(monkeypatch, no_collection):
    state = [mx.ones(1 << 20)]
    mx.eval(state)
    mx.synchronize()
    limit = mx.get_active_memory() + state[0].nbytes // 2
    monkeypatch.setattr(compat, "memory_limit", lambda: limit)
    step = mlxnan.compile(lambda x: state.__setitem__(0, mx.sqrt(x)[0] * state[0]), state, state)
    with pytest.warns(RuntimeWarning, match="takes 4 MB, which passes the memory limit") as caught:
        step(GOOD), step(GOOD)
    assert len(caught) == 1 and alarm(step, -GOOD).origin.op == "sqrt"
    assert not mlxnan.scan(state).found


def test_the_quick_reading_of_state_follows_every_change_of_its_form():
    rng, new = random.Random(0), lambda: mx.array(0)
    first, second, items = {"a": new(), "n": 1}, {"b": new(), "c": (new(), [new()])}, [new()]
    tree = [first, second, items, mx.random.state]
    changes = [
        lambda: first.update(a=new()),
        lambda: first.update(n=rng.choice([1, None, new(), {"deep": new()}])),
        lambda: second.update(b=second.pop("b")),
        lambda: items.append(new()),
        lambda: items and second.update(moved=items.pop(0)),
        lambda: second.update(c=(new(), [new()])),
        lambda: second["c"][1].append(new()),
        lambda: mx.random.seed(1),
    ]
    cells = StateView(tree)
    for _ in range(300):
        rng.choice(changes)()
        assert list(map(id, cells.arrays())) == list(map(id, trees.arrays(tree)))


def test_every_does_not_trust_a_replay_that_missed_an_update_in_place(uncompiled):
    state = {"x": mx.zeros(2)}

    def update(y):
        state["x"] = mx.stack([state["x"], -mx.ones(2)]).sum(0)
        return mx.sqrt(y * mx.ones(2) + state["x"]), mx.full(2, -mx.inf)

    step = mlxnan.compile(update, state, state, every=4)
    for _ in range(7):
        state["x"] += 10
        step(0.0)
    report = alarm(step, -100.0)
    assert report.when == "call 8 of update()" and "in-place" in report.notes[-1]


def test_without_inputs_a_mask_that_is_put_into_the_state_is_no_fault():
    state = [mx.zeros(2)]
    step = mlxnan.compile(lambda: mx.negative(state[0]), state, state, keep_inputs=False)
    step()
    state[0] = mx.array([0, -mx.inf])
    assert step().tolist() == step().tolist() == [0, mx.inf]


def test_every_rolls_back_to_the_last_check_when_its_replay_goes_another_way():
    state = [mx.ones(2)]
    step = mlxnan.compile(lambda: state.__setitem__(0, mx.sqrt(state[0])), state, state, every=4)
    for _ in range(6):
        step()
    state[0] -= 5  # in place, so no replay makes the NaN of the next call
    step()
    assert "in-place" in alarm(step).notes[-1] and state[0].tolist() == [1, 1]


def test_every_does_not_miss_a_nan_result_that_its_replay_lacks(uncompiled):
    state = [mx.ones(2)]

    def update():
        state[0] = mx.negative(state[0])
        return mx.log(state[0].min() + 2)

    step = mlxnan.compile(update, state, state, every=3)
    step()
    state[0] *= -5
    step()
    state[0] = mx.ones(2)
    assert alarm(step).when == "the calls up to call 2 of update()"


def test_without_inputs_infs_of_both_signs_between_two_checks_are_no_nan():
    bounds = mx.array([mx.inf, -mx.inf])
    step = mlxnan.compile(lambda x: mx.concatenate([x, bounds]), every=2, keep_inputs=False)
    step(mx.ones(2000)), step(mx.ones(2000))


@pytest.mark.parametrize(("last", "names"), [(GOOD, []), (BAD, ["state.root"])])
def test_without_inputs_a_nan_that_is_only_passed_on_between_checks_is_no_fault(last, names):
    state, reports = {"best": mx.array(mx.nan), "root": GOOD}, []

    def update(x):
        state["root"] = mx.sqrt(x)
        return state["best"].reshape(1)

    step = mlxnan.compile(update, state, state, on_nan=reports.append, every=2, keep_inputs=False)
    step(GOOD), step(GOOD), step(last)
    del step
    assert [result.name for report in reports for result in report.results] == names


@needs_mlx("0.32.0", "an error, in place of an abort, for a singular matrix")
def test_every_checks_the_earlier_calls_when_mlx_refuses_the_checked_one():
    step = mlxnan.compile(lambda x, m: (mx.sqrt(x), mx.linalg.inv(m, stream=mx.cpu)), every=2)
    step(BAD, mx.eye(2))
    assert alarm(step, GOOD, mx.zeros((2, 2))).when == "call 1 of <lambda>()"
