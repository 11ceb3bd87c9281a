"""Narrow dtypes against wide ones, and the GPU against the CPU."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support import ON_GPU, needs_gpu, source_of
from verify.verifying import verified, wrong

import mlxnan

BF16 = mx.bfloat16
pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda: mx.arange(1000, 1016).astype(BF16), "astype"),
        (lambda: mx.arange(1000, 1016, dtype=BF16), "arange"),
        (lambda: mx.arange(16).astype(BF16) + 1000, "add"),
        (lambda: mx.arange(1000, 1016) * mx.ones(1, BF16), "multiply"),
        (lambda: mx.array([1001.0, 1002.0, 1003.0, 1005.0], BF16), "array"),
        (lambda: mx.array([1001]).astype(BF16), "astype"),
    ],
)
def test_positions_that_collapse_are_named_where_they_round(make, op):
    report, found = wrong(lambda: mx.eval(mx.sin(make())))
    assert (found.cause, report.origin.op, report.origin.dtype) == ("collapse", op, "bfloat16")
    assert float(found.op.value) == make()[found.op.index].item() != float(found.op.reference)


def test_positions_are_followed_from_an_earlier_evaluation_and_into_vmap():
    def program():
        positions = mx.arange(1000, 1016).astype(BF16)
        mx.eval(positions)
        mx.eval(mx.vmap(mx.cos)(positions))

    report, _ = wrong(program)
    assert "astype" in source_of(report.origin) and report.when == "evaluation 2"


def test_ids_that_go_through_a_narrow_float_must_come_back():
    _, found = wrong(lambda: mx.eval(mx.array([7, 30001]).astype(mx.float16).astype(mx.int32)))
    assert (found.result.value, found.result.reference) == ("30,000", "30,001")


def test_merged_neighbours_that_no_result_minds_are_no_finding():
    def program():
        grid = mx.linspace(-1, 1, 2000).astype(BF16)
        mx.eval(mx.tanh(grid).astype(mx.float32).mean(), grid.argmax())
        mx.eval(mx.rsqrt(mx.arange(900, 999).astype(BF16)))

    assert verified(program).float32_ops == 4


def test_an_op_that_stalls_gives_both_values():
    report, found = wrong(lambda: mx.eval(mx.cumsum(mx.ones(4096, mx.float16))))
    assert (found.cause, found.against, report.inside_op) == ("inexact", "float32", True)
    assert (found.op.index, found.op.value, found.op.reference) == ((4095,), "2048", "4096")


def test_an_error_that_reaches_no_result_is_no_finding():
    assert verified(lambda: mx.eval(mx.cumsum(mx.ones(4096, mx.float16))[:100])).float32_ops


def test_an_op_inside_vmap_is_checked():
    def rows(x, scale):
        return mx.cumsum(x) * scale

    program = mx.ones((1024, 3), BF16), mx.array(2.0)
    report, _ = wrong(lambda: mx.eval(mx.vmap(rows, in_axes=(1, None))(*program)))
    assert report.origin.op == "cumsum"


def test_a_gradient_that_stalls_is_named_in_the_backward_pass():
    def loss(table):
        return table[mx.zeros(1024, mx.int32)].astype(mx.float32).sum()

    report, found = wrong(lambda: mx.eval(mx.grad(loss)(mx.ones((2, 4), BF16))))
    assert (report.origin.op, report.origin.phase) == ("getitem", "backward")
    assert (found.op.value, found.op.reference) == ("256", "1024")


def test_an_underflow_counts_only_if_a_result_could_hold_the_value():
    x = mx.full(4, 1e-4, mx.float16)
    assert wrong(lambda: mx.eval(mx.sqrt(x * x)))[0].origin.op == "multiply"
    assert verified(lambda: mx.eval(x * x)).float32_ops == 1


def test_a_difference_that_cancels_is_ordinary_rounding():
    x = mx.full(4, 0.1, BF16)
    assert verified(lambda: mx.eval(x - 0.1, mx.logsumexp(mx.log(x * 2.5)))).float32_ops == 4


@pytest.mark.parametrize(
    ("compute", "op", "value", "reference"),
    [
        (lambda: mx.array([200], mx.uint8) + 100, "add", "44", "300"),
        (lambda: mx.array([0.0, 1.0]).argmin() - 1, "subtract", "4,294,967,295", "-1"),
        (lambda: mx.array([40_000]).astype(mx.int16), "astype", "-25,536", "40,000"),
        (lambda: mx.full(4, 2**30).sum(), "sum", "0", "4,294,967,296"),
    ],
)
def test_an_integer_that_wraps(compute, op, value, reference):
    report, found = wrong(lambda: mx.eval(compute()))
    assert (found.cause, report.origin.op) == ("wrap", op)
    assert (found.op.value, found.op.reference) == (value, reference)


def test_a_counter_is_checked_when_it_is_about_to_wrap():
    def program():
        count = mx.array(0, mx.uint8)
        for _ in range(100):
            mx.eval(count := count + 3)

    report, found = wrong(program)
    assert (report.when, found.op.value, found.op.reference) == ("evaluation 86", "2", "258")


def test_a_wrap_that_is_meant_or_undone_is_no_finding():
    def program():
        x, data = mx.array([70_000, 3]), mx.array([250, 3], mx.uint8)
        mx.eval((x * 73856093) ^ x, x.astype(mx.uint32) * 1664525 + 1013904223)
        mx.eval((data + 100) - 100)
        with mlxnan.allow():
            mx.eval(data * 3)

    assert verified(program).int64_ops


def count_to(steps, evaluates):
    total = mx.array(240, BF16)
    for _ in range(steps):
        total = total + 1
        if evaluates:
            mx.eval(total)
    mx.eval(total)


@pytest.mark.parametrize("evaluates", [False, True])
def test_a_running_sum_that_stalls(evaluates):
    report, found = wrong(lambda: count_to(60, evaluates))
    assert (found.cause, source_of(report.origin)) == ("stall", "total = total + 1")
    assert (found.op.value, found.op.reference) == ("256", "257")
    assert verified(lambda: count_to(16, evaluates)).float32_ops


def train(optimizer, steps=5, evaluates=True):
    mx.random.seed(0)
    model, x = nn.Linear(4, 4, bias=False), mx.random.normal((8, 4)).astype(BF16)
    model.set_dtype(BF16)
    for _ in range(steps):
        _, grads = nn.value_and_grad(model, lambda: (model(x) - 1).square().mean())()
        optimizer.update(model, grads)
        if evaluates:
            mx.eval(model.parameters(), optimizer.state)
    mx.eval(model.parameters())


@pytest.mark.parametrize("evaluates", [False, True])
@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW])
def test_updates_that_round_away(kind, evaluates):
    report, found = wrong(lambda: train(kind(1e-6), evaluates=evaluates))
    assert (found.cause, source_of(report.origin)) == (
        "lost-update",
        "optimizer.update(model, grads)",
    )
    assert found.lost > 0.95


def test_updates_that_are_lost_only_in_a_warm_up_are_no_finding():
    assert verified(lambda: train(optim.SGD(optim.linear_schedule(1e-7, 0.3, 5)), 7)).float32_ops
    assert verified(lambda: train(optim.SGD(optim.linear_schedule(0, 1e-3, 999)), 7)).float32_ops


def descend(update):
    w, carry = mx.ones(4, BF16), mx.zeros(4, BF16)
    for _ in range(6):
        w, carry = update(w, carry, -1e-4 * mx.grad(lambda w: w.square().sum())(w))
        mx.eval(w, carry)


def test_an_update_in_float32_is_lost_in_the_cast_back():
    def update(w, carry, change):
        return (w.astype(mx.float32) + change).astype(BF16), carry

    assert wrong(lambda: descend(update))[0].origin.op == "astype"


def test_an_update_whose_loss_is_carried_on_is_no_finding():
    def kahan(w, carry, change):
        new = w + (term := change - carry)
        return new, (new - w) - term

    def in_float32(w, carry, change):
        wide = w.astype(mx.float32) + (carry + change)
        return (new := wide.astype(BF16)), (wide - new).astype(BF16)

    assert verified(lambda: descend(kahan)).checked == 6
    assert verified(lambda: descend(in_float32)).checked == 6


@pytest.mark.parametrize("slope", [lambda w: 2 * (w - 1.3), mx.grad(lambda w: (w - 1.3) ** 2)])
def test_updates_that_are_lost_after_convergence_are_no_finding(slope):
    def program():
        w = mx.array(0, BF16)
        for _ in range(3):
            for _ in range(50):
                w = w - 0.1 * slope(w)
            mx.eval(w, (w - 1.3) ** 2)

    assert verified(program).checked == 3


@pytest.mark.parametrize("evaluates", [False, True])
def test_a_fit_that_needs_one_step_has_learned(evaluates):
    def program():
        w = mx.zeros(2, BF16)
        for _ in range(6):
            w = w - 0.5 * mx.grad(lambda w: (w.astype(mx.float32) - 1.3).square().sum())(w)
            mx.eval([w] if evaluates else [])
        mx.eval(w)

    assert verified(program).float32_ops


def test_a_decay_that_rounds_away():
    def decay(factor):
        rate = mx.ones((), BF16)
        for _ in range(12):
            mx.eval(rate := rate * factor)

    assert wrong(lambda: decay(0.999))[0].origin.op == "multiply"
    assert verified(lambda: decay(0.9)).checked == 12


AVERAGES = {
    "mix": lambda old, new, rate: (1 - rate) * old + rate * new.astype(BF16),
    "gap": lambda old, new, rate: old + rate * (new.astype(BF16) - old),
    "wide": lambda old, new, rate: ((1 - rate) * old.astype(mx.float32) + rate * new).astype(BF16),
}


def follow(average, rate, speed, slowing=1.0):
    weights = mx.linspace(1, 2, 8).astype(BF16).astype(mx.float32)
    mx.eval(mean := weights.astype(BF16), weights)
    for step in range(8):
        weights = weights + speed * slowing**step * mx.grad(mx.sum)(weights)
        mx.eval(mean := average(mean, weights, rate), weights)


@pytest.mark.parametrize("form", AVERAGES)
def test_a_slow_average_that_falls_ever_further_behind(form):
    _, found = wrong(lambda: follow(AVERAGES[form], 0.001, speed=0.05))
    assert (found.cause, found.lost) == ("lost-update", 1)


@pytest.mark.parametrize("form", AVERAGES)
def test_a_fast_average_that_rests_near_its_target_is_no_finding(form):
    assert verified(lambda: follow(AVERAGES[form], 0.1, speed=0.01, slowing=0.2)).checked


def test_a_second_moment_whose_decay_rounds_away_is_no_finding():
    def program():
        moment = mx.ones(8, BF16)  # as from a checkpoint
        for _ in range(6):
            gradient = mx.grad(lambda w: w.square().sum())(mx.array([0] * 7 + [1.3], BF16))
            mx.eval(moment := 0.999 * moment + 0.001 * mx.square(gradient))

    assert verified(program).checked == 6


def test_an_epsilon_that_is_lost_at_every_step_is_no_update():
    def program():
        for step in range(6):
            mx.eval(x := mx.full(4, step + 1, BF16))
            mx.eval(x + 1e-4)

    assert verified(program).float32_ops


def test_only_a_gpu_is_compared_with_the_cpu():
    def program():
        x = mx.random.normal((300, 8), key=mx.random.key(0))
        bins = mx.zeros((4, 8)).at[mx.arange(300) % 4].add(x)
        mx.eval(mx.grad(lambda b: mx.softmax(x @ b.T * 30).square().sum())(bins), mx.sort(x))

    assert bool(verified(program).cpu_ops) == ON_GPU


def test_a_loss_that_cancels_inside_one_op_is_ordinary_rounding():
    logits = mx.random.normal((64, 20), key=mx.random.key(0)).astype(BF16)
    labels = mx.arange(64) % 20
    logits = logits / 4 + 8 * (labels[:, None] == mx.arange(20))

    def loss(logits):
        attended = mx.softmax(logits * 1.5, -1)[:, 0].sum()
        return nn.losses.cross_entropy(logits, labels).mean(), attended  # on a GPU, one op

    def program():
        mx.eval(mx.value_and_grad(loss)(logits), mx.grad(lambda x: loss(x)[1])(logits))

    assert verified(program).float32_ops


def test_an_error_is_judged_by_what_an_argmax_is_given():
    def best(length):
        return mx.cumsum(mx.ones(4096, mx.float16))[:length].argmax().item()

    assert wrong(lambda: best(4096))[0].origin.op == "cumsum"
    assert verified(lambda: best(100)).float32_ops


@needs_gpu
def test_a_value_that_the_gpu_flushes_to_zero():
    def length():
        return mx.sqrt(mx.full(3, 1e-20).square().sum())

    with mx.stream(mx.cpu):
        on_the_cpu = length().item()
    if length().item():
        pytest.skip("this GPU keeps subnormal numbers")
    report, found = wrong(lambda: mx.eval(length()))
    assert (found.cause, found.against, report.origin.op) == ("device", "cpu", "square")
    assert float(found.result.reference) == pytest.approx(on_the_cpu, rel=1e-4, abs=0)
