"""Under strict, a NaN that an op swallows is traced to where it was born."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from support import bits, source_of

import mlxnan

pytestmark = pytest.mark.usefixtures("uncompiled")


def reports_of(work, strict=True):
    reports = []
    with mlxnan.watch(reports.append, strict=strict):
        mx.eval(work())
    return reports


def scores(bad=-1.0):
    x = mx.arange(1.0, 129.0).reshape(2, 64)
    x[1, 3] = bad
    return mx.sqrt(x)


def stored(values):
    out = mx.zeros(values.shape, mx.int32)
    out[:] = values
    return out


SWALLOWERS = {
    "argmax": lambda x: x.argmax(axis=-1),
    "argmin": mx.argmin,
    "sort": lambda x: mx.sort(x)[:, 0],
    "argsort": mx.argsort,
    "partition": lambda x: mx.partition(x, 2)[:, 2] > 1,
    "argpartition": lambda x: mx.argpartition(x, kth=2, axis=-1)[:, :2],
    "topk": lambda x: mx.topk(x, 3) > 1,
    "random.categorical": lambda x: mx.random.categorical(logits=x),
    "random.bernoulli": lambda x: mx.random.bernoulli(x / 20),
    "quantize": lambda x: mx.quantize(x)[0],
    "astype": lambda x: x.astype(mx.uint8),
    "setitem": stored,
}


@pytest.mark.parametrize("op", SWALLOWERS)
def test_origin_is_the_birth_and_the_swallower_is_named(op):
    [report] = reports_of(lambda: SWALLOWERS[op](scores()))

    assert (source_of(report.origin), report.origin.index) == ("return mx.sqrt(x)", (1, 3))
    assert (report.silent.kind, report.silent.op, report.silent.index) == ("swallowed", op, (1, 3))
    assert f"swallowed by {op}" in report.headline
    assert report.path[-1].op == op
    assert not reports_of(lambda: SWALLOWERS[op](scores(1.0)))
    assert not reports_of(lambda: SWALLOWERS[op](scores()), strict=False)


TRANSFORMS = {
    "compile": mx.compile,
    "grad": mx.grad,
    "checkpoint": mx.checkpoint,
    "vmap": mx.vmap,
    "compiled vmap of vmap": lambda f: mx.compile(mx.vmap(mx.vmap(f))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_inside_transforms(name):
    def pick(x):
        best = mx.argmax(mx.sqrt(mx.stop_gradient(x)), axis=-1)
        return (best * x.sum()).sum()

    x = mx.ones((2, 3, 4))
    x[1, 2, 0] = -1
    [report] = reports_of(lambda: TRANSFORMS[name](pick)(x))
    assert (report.origin.op, report.origin.index) == ("sqrt", (1, 2, 0))
    assert source_of(report.silent) == source_of(report.origin)


def test_the_guilty_call_of_a_compiled_function_is_found():
    mx.enable_compile()

    def work():
        best = mx.compile(lambda x: mx.argmax(x))
        return [best(scores(bad)) for bad in (1.0, -1.0, 2.0)]

    [report] = reports_of(work)
    assert (report.when, report.origin.op) == ("call 2 of <lambda>()", "sqrt")


def test_a_nan_from_an_earlier_evaluation_keeps_its_origin():
    def work():
        kept = scores()
        mx.eval(kept[0])
        return kept.argmax()

    [report] = reports_of(work)
    assert report.origin.op == "sqrt"


def test_a_bad_weight_is_named_when_it_is_quantized():
    model = nn.Sequential(nn.Linear(64, 2, bias=False))
    model.layers[0].weight[1, 5] = mx.nan
    mx.eval(model.parameters())

    def work():
        nn.quantize(model)
        return model.layers[0].weight

    [report] = reports_of(work)
    assert (report.origin.kind, report.origin.index) == ("input", (1, 5))


def test_an_index_that_was_cast_from_nan_is_blamed_on_the_nan():
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch(strict=True):
        mx.eval(mx.ones(20)[scores().astype(mx.int32) + (1 << 30)])
    report = caught.value.report
    assert (report.origin.op, report.silent.op) == ("sqrt", "astype")
    assert "out of range" in report.notes[-1]


def valid():
    return ~mx.isnan(scores())


DISCARDED = {
    "before": lambda: mx.where(valid(), scores(), 0).argmax(),
    "where": lambda: mx.where(valid(), scores().astype(mx.int32) + 1, -1),
    "slice": lambda: scores().argmax(axis=-1)[0],
    "mask": lambda: ((scores().argmax(axis=-1) == 3) * mx.array([1, 0])).sum(),
    "gather": lambda: mx.where(valid(), mx.ones(4)[mx.clip(scores().astype(mx.int32), 0, 3)], 0),
    "masked median": lambda: mx.sort(mx.where(valid(), scores(), mx.nan))[:, 31],
    "never evaluated": lambda: mx.compile(lambda x: (x[0], x.argmax()))(scores())[0],
    "inf": lambda: (1 / (scores(0.0))).argmax(),
    "viterbi": lambda: mx.full((2, 3), -mx.inf).argmax(axis=-1),
}
KEPT = {
    "where": lambda: mx.where(valid(), -1, scores().astype(mx.int32)),
    "slice": lambda: scores().argmax(axis=-1)[1],
    "mask": lambda: ((scores().argmax(axis=-1) == 60) * mx.array([0, 1])).sum(),
    "index": lambda: mx.ones(64)[scores().argmax(axis=-1)],
    "transform": lambda: mx.vmap(lambda x: x + 1)(scores().argmax(axis=-1)),
}


@pytest.mark.parametrize("name", DISCARDED)
def test_what_reaches_no_result_is_no_fault(name):
    assert not reports_of(DISCARDED[name])


@pytest.mark.parametrize("name", KEPT)
def test_what_reaches_a_result_is(name):
    assert [report.origin.op for report in reports_of(KEPT[name])] == ["sqrt"]


@pytest.mark.parametrize("padded", [0, 1])
def test_a_discarded_nan_in_the_same_operand_is_not_blamed(padded):
    def work():
        rows = [mx.zeros(3) / 0, mx.log(-mx.ones(3))]
        best = mx.stack(rows[::-1] if padded else rows).argmax(axis=-1)
        return mx.where(mx.arange(2) == padded, 0, best)

    [report] = reports_of(work)
    assert (report.origin.op, report.silent.index) == ("log", (1 - padded, 0))


def test_allow_covers_the_birth_or_the_swallower():
    def born():
        with mlxnan.allow():
            x = scores()
        return x.argmax()

    def swallowed():
        x = scores()
        with mlxnan.allow():
            return x.argmax()

    assert not reports_of(born) + reports_of(swallowed)


def sample(allowed, axis=-1):
    logits = mx.where(allowed, mx.ones((3, 3)), -mx.inf)
    return mx.random.categorical(logits, axis)


def test_a_row_with_no_finite_logit_is_blamed_on_the_draw_and_shows_the_mask():
    allowed = mx.array([[True], [False], [True]])
    [report] = reports_of(lambda: sample(allowed))
    assert (report.silent.kind, report.origin.index) == ("no-finite-logit", (1, 0))
    assert source_of(report.origin) == "return mx.random.categorical(logits, axis)"
    assert source_of(report.written).startswith("logits = mx.where")
    assert not reports_of(lambda: sample(allowed, axis=0))
    assert not reports_of(lambda: mx.where(allowed[:, 0], sample(allowed), 0))


def test_logits_that_all_overflowed_are_blamed_on_the_overflow():
    [report] = reports_of(lambda: mx.random.categorical(mx.full((4,), -9, mx.float16) / 1e-4))
    assert (report.origin.op, report.silent.kind) == ("divide", "no-finite-logit")


def test_a_strict_sampling_loop_draws_the_same_tokens():
    def generate():
        mx.random.seed(3)
        draw = mx.compile(lambda x: mx.random.categorical(x * 0.1), *[mx.random.state] * 2)
        tokens = [mx.array([1, 2])]
        for _ in range(5):
            tokens.append(draw(scores(1.0)[0][tokens[-1]][:, None] * scores(1.0)))
            mx.async_eval(tokens[-1])
        return [*tokens, mx.random.uniform()]

    with mlxnan.watch(strict=True):
        watched = bits(generate())
    assert watched == bits(generate())


@pytest.mark.parametrize("wrap", [lambda f: f, mx.checkpoint, mx.compile])
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("into", ["aux", "loss"])
def test_a_discard_inside_grad_is_followed(wrap, masked, into):
    counts = mx.array([1.0, 0.0])

    def loss(w):
        bins = mx.stop_gradient(w / counts).astype(mx.int32)
        total = (bins * (counts > 0) if masked else bins).sum().astype(mx.float32)
        return ((w * w).sum(), total) if into == "aux" else ((w * total).sum(), w)

    def work():
        results, gradient = mx.value_and_grad(wrap(loss))(mx.array([1.0, 0.0]))
        return results if into == "aux" else gradient

    assert [report.origin.op for report in reports_of(work)] == ([] if masked else ["divide"])


def halves(*values):
    return mx.array(values, mx.float16)


@pytest.mark.parametrize("signal", [4e4, 40.0])
def test_the_log_of_a_zero_that_an_overflow_made_is_a_fault(signal):
    [report] = reports_of(lambda: 10 * mx.log10(halves(signal) / halves(6e4, 6e4).sum()))
    assert (report.origin.op, report.silent.kind) == ("sum", "overflow")


def test_the_log_of_a_zero_that_would_be_there_without_the_overflow_is_no_fault():
    assert not reports_of(lambda: mx.log(1 / (1 + mx.exp(halves(11.1, 20, 0)))))
    assert not reports_of(lambda: mx.log(halves(0) / halves(6e4, 6e4).sum()))
