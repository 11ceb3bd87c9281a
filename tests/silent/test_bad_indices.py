"""Under strict, an index out of range is named before MLX uses it."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support import alarm, bisect, bits, source_of, write

import mlxnan
from mlxnan.graph.dag import Dag
from mlxnan.silent import inspection
from mlxnan.silent.spans import Screen

FAR = 1 << 30  # MLX would crash on it, and take the test run along


def strict_alarm(work):
    def run():
        with mlxnan.watch(strict=True):
            mx.eval(work())

    return alarm(run)


def healthy(work):
    with mlxnan.watch(strict=True):
        mx.eval(result := work())
    return result


def table():
    return mx.arange(20.0).reshape(4, 5)


def assigned(array, index, value=1.0):
    array[index] = value
    return array


def quantized_experts(index):
    weights = mx.quantize(mx.ones((4, 32, 64)))
    return mx.gather_qmm(mx.ones((1, 1, 64)), *weights, mx.array([0]), rhs_indices=index)


def pair(i):
    return mx.array([1, i])


# The op, the least and the greatest index that it takes, and a call of it.
GATHERS = {
    "take flat": ("take", -20, 19, lambda i: mx.take(table(), pair(i))),
    "take axis": ("take", -5, 4, lambda i: mx.take(table(), indices=pair(i), axis=-1)),
    "along": ("take_along_axis", -4, 3, lambda i: mx.take_along_axis(table(), pair(i)[:, None], 0)),
    "put": (
        "put_along_axis",
        *(-5, 4),
        lambda i: mx.put_along_axis(table(), pair(i)[None], mx.array(0.0), 1),
    ),
    "array": ("getitem", -4, 3, lambda i: table()[pair(i)]),
    "number": ("getitem", -4, 3, lambda i: table()[i]),
    "list": ("getitem", -4, 3, lambda i: table()[[1, i]]),
    "list of arrays": ("getitem", -4, 3, lambda i: table()[[mx.array(1), mx.array(i)]]),
    "ellipsis": ("getitem", -5, 4, lambda i: table()[None, ..., pair(i), None]),
    "second axis": ("getitem", -5, 4, lambda i: table()[pair(0), pair(i)]),
    "setitem": ("setitem", -5, 4, lambda i: assigned(table(), (slice(None), pair(i)))),
    "setitem number": ("setitem", -4, 3, lambda i: assigned(table(), i)),
    "at": ("at.add", -4, 3, lambda i: table().at[pair(i)].add(1.0)),
    "gather_mm": (
        "gather_mm",
        *(0, 5),
        lambda i: mx.gather_mm(mx.ones((1, 2, 2)), mx.ones((2, 3, 2, 2)), pair(0) * 0, pair(i)),
    ),
    "gather_qmm": ("gather_qmm", 0, 3, lambda i: quantized_experts(pair(i))),
    "slice": ("slice", 0, 2, lambda i: mx.slice(table(), pair(i), (0, 1), (1, 3))),
    "slice_update": (
        "slice_update",
        *(0, 3),
        lambda i: mx.slice_update(table(), mx.ones((4, 2)), mx.array([i]), (1,)),
    ),
    "labels": (None, -5, 4, lambda i: nn.losses.cross_entropy(table()[:2], pair(i))),
}
if hasattr(mx.fast, "cross_entropy"):
    GATHERS["fused"] = None, -5, 4, lambda i: mx.fast.cross_entropy(table()[:2], pair(i))


@pytest.mark.parametrize(("op", "low", "high", "call"), GATHERS.values(), ids=GATHERS)
def test_each_gather_and_scatter_has_its_exact_range(op, low, high, call):
    for index in (low, high):
        assert bits(healthy(lambda i=index: call(i))) == bits(call(index))
    for index in (low - 1, high + 1):
        report = strict_alarm(lambda i=index: call(i))
        assert (report.origin.kind, report.origin.value) == ("index", str(index))
        assert (report.silent.low, report.silent.bound) == (low, high + 1)
        assert op in (None, report.origin.op)


def look_up(weights, tokens):
    return weights[tokens * 1].sum()


def with_rule(weights, tokens):
    doubled = mx.custom_function(lambda w: w * 2)
    doubled.vjp(lambda w, cotangent, out: cotangent * look_up(w, tokens))
    return doubled(weights).sum()


def rows_of(function):
    return lambda w, t: mx.vmap(function, in_axes=(None, 0))(w, t)


TRANSFORMS = {
    "compile": mx.compile,
    "shapeless": lambda f: mx.compile(f, shapeless=True),
    "grad": mx.grad,
    "value_and_grad": mx.value_and_grad,
    "checkpoint": lambda f: lambda w, t: mx.grad(mx.checkpoint(lambda w: f(w, t)))(w),
    "vjp": lambda f: lambda w, t: mx.vjp(lambda w: f(w, t), [w], [mx.array(1.0)])[1],
    "vmap": rows_of,
    "vmap of vmap": lambda f: rows_of(rows_of(f)),
    "compiled vmap of grad": lambda f: mx.compile(rows_of(mx.grad(f))),
    "after a vmap": lambda f: mx.compile(lambda w, t: f(w * rows_of(f)(w, t).sum(), t)),
    "vjp rule": lambda f: mx.grad(with_rule),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_inside_transforms(name):
    def run(last):
        tokens = mx.array([[0, 1, 2], [3, -4, last]])
        # A new function each time, or MLX would use the trace from outside the block.
        return TRANSFORMS[name](lambda w, t: look_up(w, t))(table(), tokens)

    assert bits(healthy(lambda: run(2))) == bits(run(2))
    origin = strict_alarm(lambda: run(FAR)).origin
    assert source_of(origin) == "return weights[tokens * 1].sum()"
    assert (origin.index, origin.count, origin.value) == ((1, 2), 1, str(FAR))
    assert origin.phase == ("backward" if name == "vjp rule" else "forward")


def test_a_late_call_of_a_compiled_step_is_named_with_its_weight():
    model = nn.Sequential(nn.Embedding(8, 4))
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch(strict=True):

        @mx.compile
        def step(batch):
            return model(batch[:, :-1])

        for last in (7, 7, FAR):
            mx.eval(step(mx.array([[1, last, 99]])))  # 99 is sliced away
    report = caught.value.report
    assert (report.when, report.origin.module) == ("call 3 of step()", "layers.0")
    assert "layers.0.weight has shape [8, 4] and takes -8 to 7" in report.why
    fields = report.to_dict()["silent"]
    assert (fields["kind"], fields["index"], fields["bound"]) == ("index", [0, 1], 8)


def test_shapeless_function_is_checked_at_the_shapes_of_each_call():
    def work():
        pick = mx.compile(lambda x, y: mx.take(y, mx.argmax(x, keepdims=True)), shapeless=True)
        mx.eval(pick(mx.arange(3.0), mx.ones(3)))
        return pick(mx.arange(9.0), mx.ones(3))

    assert strict_alarm(work).origin.value == "8"


@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile], ids=["eager", "compiled"])
def test_indices_that_come_from_a_bad_gather_are_never_computed(wrap):
    def twice(links, start):
        following = links[start + 0]
        return links[following]

    report = strict_alarm(lambda: wrap(twice)(mx.arange(4), mx.array([FAR])))
    assert source_of(report.origin) == "following = links[start + 0]"


def test_a_gather_that_never_runs_is_no_fault():
    def work():
        both = mx.compile(lambda x, i: (x + 1, x[i]))
        return both(table(), pair(FAR))[0] + mx.zeros_like(table()[pair(FAR)]).sum()

    assert healthy(work)[0, 0].item() == 1


def test_an_array_that_an_earlier_evaluation_passed_over_is_still_checked():
    def work():
        picked = table()[pair(2) * FAR // 4]
        mx.eval(mx.zeros_like(picked))
        return picked

    assert strict_alarm(work).origin.kind == "index"


def test_allow_and_strict_false_do_not_check():
    with mlxnan.watch(strict=True), mlxnan.allow():
        assert assigned(mx.zeros(3), 3).tolist() == [0, 0, 0]
    with mlxnan.watch(strict=False):
        assert assigned(mx.zeros(3), 3).tolist() == [0, 0, 0]


def test_a_program_that_goes_on_hears_of_it_once():
    reports = []
    with mlxnan.watch(reports.append, strict=True):
        mx.eval(assigned(mx.zeros(3), 3) / 0)
    assert [report.origin.kind for report in reports] == ["index"]


def test_an_earlier_async_fault_comes_first():
    def work():
        mx.async_eval(mx.log(mx.array(-1.0)))
        return table()[pair(FAR)]

    assert strict_alarm(work).origin.op == "log"


def test_nothing_is_evaluated_before_the_program_does():
    with mlxnan.watch(strict=True):
        index = (mx.ones(2) * 2).astype(mx.int32)
        picked = table()[index]
        mx.eval(table() + 1)
        assert not Dag([index]).is_evaluated(0)
        mx.eval(picked)


def test_indices_in_range_by_construction_are_not_looked_at(monkeypatch, uncompiled):
    def route(x):
        chosen = mx.stop_gradient(mx.argpartition(x, 2, axis=-1)[..., :2])
        order = mx.argsort(chosen.flatten())
        return mx.take_along_axis(x, chosen, -1).sum() + x[order // 2] + x[mx.arange(4)[::-1]].sum()

    looked = []
    real = inspection._bad_indices
    monkeypatch.setattr(inspection, "_bad_indices", lambda g: looked.extend(g) or real(g))
    with mlxnan.watch(strict=True):
        token = mx.argmax(table()[:, 0], keepdims=True)
        for function in (route, mx.compile(lambda x: route(x)), mx.grad(lambda x: route(x).sum())):
            mx.async_eval(token)
            token = mx.random.categorical(function(table()[token[None]][0] + table())[:4].T)[:1]
        mx.eval(token)
        assert not looked
        mx.eval(table()[mx.array([1])])
    assert looked


def random_integers(rng, depth):
    if not depth:
        values = mx.array(rng.normal(size=(6, 6)).astype(np.float32))
        start = int(rng.integers(-9, 9))
        sources = mx.argmax(values, 0), mx.argsort(values)[0], mx.arange(start, start - 12, -2)
        return sources[rng.integers(3)]
    a, b, n = random_integers(rng, depth - 1), random_integers(rng, 0), int(rng.integers(1, 128))
    choices = [
        *(lambda: a + b, lambda: a - b, lambda: n - a, lambda: a * b, lambda: a * n),
        *(lambda: a // n, lambda: a % n, lambda: mx.maximum(a, b), lambda: mx.minimum(a, n)),
        *(lambda: mx.where(a > b, a, n), lambda: mx.concatenate([a, b])[3:9]),
        *(lambda: a.astype(mx.int8), lambda: a.astype(mx.uint32), lambda: mx.sort(a)),
    ]
    return choices[rng.integers(len(choices))]()


def test_no_value_lies_outside_its_span(monkeypatch):
    spans, keep = {}, Screen._keep
    monkeypatch.setattr(Screen, "_keep", lambda *a: keep(*a) or spans.update([a[1:]]))
    rng, known = np.random.default_rng(0), 0
    with mlxnan.watch(strict=True):
        for _ in range(400):
            array = random_integers(rng, 3)
            values = array.tolist()
            if span := spans.get(mlxnan.monitor.monitor.current().recorder.registry.get(array).var):
                known += 1
                assert span[0] <= min(values) and max(values) <= span[1]
    assert known > 150


def test_a_function_that_first_ran_before_the_watch_is_not_passed_off_as_checked():
    lookup = mx.compile(lambda i: table()[i])
    lookup(pair(1))
    with pytest.warns(RuntimeWarning, match="labels and tokens are not checked"):
        healthy(lambda: lookup(pair(1)))


def test_explain_looks_past_an_earlier_compiled_function_inside_a_transform():
    double = mx.compile(lambda x: x * 2)
    loss = mx.grad(lambda w, i: w[double(pair(0)) + i].sum())
    assert mlxnan.explain(loss, (table(), mx.array(1))).found is False
    assert mlxnan.explain(loss, (table(), mx.array(FAR))).origin.kind == "index"


def test_bisect_stops_before_the_crash_unless_told_not_to(tmp_path):
    source = "import mlx.core as mx\nx = mx.zeros(3)\nx[{}] = 1\nprint(x.tolist())"
    done, report = bisect(tmp_path, write(tmp_path, source.format(f"mx.array([{FAR}])")))
    assert (done.returncode, done.stdout, report["origin"]["kind"]) == (1, "", "index")
    done, report = bisect(tmp_path, "--no-strict", write(tmp_path, source.format(3)))
    assert (done.returncode, report["found"]) == (0, False)
