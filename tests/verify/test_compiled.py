"""Compiled calls against the same Python uncompiled. No function here has ops to fuse."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support import source_of
from verify.verifying import verified, verify, wrong

from mlxnan.graph.nodes import Evaluation
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder
from mlxnan.verify.kernels import disagreement
from mlxnan.verify.schedule import Schedule

X = mx.array([1.0, 2.0])


@pytest.mark.parametrize(("kind", "make"), [("frozen-value", float), ("stale-capture", mx.array)])
def test_a_captured_value_that_changes(kind, make):
    def program():
        scaled = mx.compile(lambda x: x * scale)
        for number in 2.0, 2.0, 5.0:
            scale = make(number) if make is float else make([number, number])
            mx.eval(scaled(X))

    report, found = wrong(program)
    assert (found.cause, report.hazards[0].kind, report.compile_only) == (kind, kind, True)
    assert (found.op.value, found.op.reference, report.origin.op) == ("4", "10", "multiply")
    assert report.when.startswith("call 3 ")


def test_a_value_that_changes_only_after_the_call_is_no_finding():
    def program():
        scale, scaled = 2.0, mx.compile(lambda x: x * scale)
        outputs = [scaled(X), scaled(X)]
        scale = 5.0
        mx.eval(outputs)

    assert verified(program).traced_again == 1


def test_a_frozen_value_that_changes_no_result_is_no_finding():
    def program():
        floored = mx.compile(lambda x: mx.maximum(x, floor))
        for floor in -1.0, -2.0:  # noqa: B007
            mx.eval(floored(X))

    assert verified(program).traced_again == 1


def test_a_baked_shape():
    def program():
        shares = mx.compile(lambda x: x / x.size, shapeless=True)
        for size in *[2] * 40, 4:
            mx.eval(shares(mx.ones(size)))

    report, found = wrong(program)
    assert (found.cause, found.op.value, found.op.reference) == ("baked-shape", "0.5", "0.25")
    assert "x.size" in source_of(report.origin)


def draws(seeds_again=False, **state):
    mx.random.seed(0)
    draw, drawn = mx.compile(lambda x: mx.random.permutation(20), **state), []
    for _ in range(3):
        if seeds_again:
            mx.random.seed(0)
        drawn.append(draw(X).tolist())
    return drawn


def test_a_frozen_key_is_found_unless_the_program_asks_for_the_same_draw():
    assert wrong(draws)[1].cause == "frozen-key"
    assert verified(lambda: draws(seeds_again=True)).traced_again == 2


def test_tracing_again_leaves_the_random_stream_and_the_variables_alone():
    state, drawn, traces = {"inputs": mx.random.state, "outputs": mx.random.state}, [], []

    def program():
        drawn.extend(draws(**state))
        counting = mx.compile(lambda x: traces.append(1) or -x)
        mx.eval(counting(X), counting(X))

    assert verified(program).traced_again == 3
    assert (drawn, traces) == (draws(**state), [1])


def test_python_that_cannot_run_twice_gets_a_note():
    def program():
        once = [2.0]
        scaled = mx.compile(lambda x: x * once.pop())
        mx.eval(scaled(X), scaled(X))

    report = verify(program)
    assert not report.found and "IndexError" in report.notes[0]


def recorded(function, *args) -> Evaluation:
    evaluations = []
    with recording(Recorder(evaluations.append)):
        mx.eval(mx.compile(function)(*args))
    return evaluations[-1]


def test_a_result_differs_only_beyond_what_rounding_does_to_it():
    # The first two tie, so a kernel that rounds otherwise may choose either.
    ties, table = mx.array([[1.0, 1.0, 0.0]] * 32), mx.array([10.0, 20.0, 1000.0])
    evaluation = recorded(lambda x, table: table[mx.exp(x).argmax(-1)], ties, table)
    (var,) = evaluation.wanted
    assert disagreement(evaluation.graph, {var: mx.full(32, 20.0)}) is None
    assert disagreement(evaluation.graph, {var: mx.full(32, 1000.0)}).alarming.keys() == {var}


def test_checks_come_early_and_then_ever_more_rarely():
    schedule = Schedule()
    gaps = {run: gap for run in range(1, 101) if (gap := schedule.due("step"))}
    assert gaps == {1: 1, 2: 1, 4: 2, 16: 12, 64: 48}
    assert schedule.due("validation") and schedule.due("step", shapes="another")
    assert 8 < sum(bool(schedule.due("decoding", length)) for length in range(1000)) < 25


def train(optimizer):
    """Train with a compiled step that captures the model's state and not the optimizer's."""
    model = nn.Linear(2, 1, bias=False)

    def step(x):
        loss, gradients = nn.value_and_grad(model, lambda: model(x).sum())()
        optimizer.update(model, gradients)
        return loss

    step = mx.compile(step, inputs=model.state, outputs=model.state)
    for _ in range(3):
        mx.eval(step(X), model.state)


def test_an_optimizer_whose_state_is_lost_after_each_call():
    report, found = wrong(lambda: train(optim.SGD(0.1, momentum=0.9)))
    assert (found.cause, found.op) == ("stale-capture", None)
    assert "Add optimizer.state to inputs and outputs" in report.hazards[0].advice
    assert "optimizer.update" in source_of(report.origin)


def test_an_optimizer_that_needs_no_state_is_no_finding():
    assert verified(lambda: train(optim.SGD(0.1))).traced_again == 2


def test_a_cache_that_a_trace_filled_is_no_finding():
    def program():
        cache = {}
        scaled = mx.compile(lambda x: x * cache.setdefault("size", mx.ones_like(x).sum() + x[0]))
        for _ in range(3):
            mx.eval(scaled(X))

    assert verified(program).traced_again == 2


def test_a_frozen_branch_is_named_at_its_first_op():
    def program():
        step = mx.compile(lambda x: x.sum().exp() if is_training else x.sum())
        for is_training in True, False:  # noqa: B007
            mx.eval(step(X))

    report, found = wrong(program)
    assert (report.origin.op, found.op, found.result.reference) == ("exp", None, "3")
    assert "one branch" in report.hazards[0].advice


def test_a_total_that_is_updated_in_place_and_lost():
    def program():
        state = {"total": mx.zeros(2)}

        @mx.compile
        def add(x):
            state["total"] += x
            return state["total"].sum()

        for _ in range(2):
            mx.eval(add(X))

    assert "Add state to inputs and outputs" in wrong(program)[0].hazards[0].advice


def test_a_schedule_that_is_not_captured_is_named_at_its_counter():
    report, found = wrong(lambda: train(optim.SGD(optim.linear_schedule(0.1, 0.0, 2))))
    assert "optimizer.state['step']" in report.hazards[0].advice
    assert (found.op.value, found.op.reference) == ("0", "1")
