"""A run that climbs before it fails is reported by its cause, and any other is not."""

import gc
import json
import math
from contextlib import nullcontext
from functools import cache, partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten, tree_map
from support import bisect

import mlxnan
from mlxnan.captures.read_divergence import decode_divergence
from mlxnan.core import progress
from mlxnan.history import kept
from mlxnan.history.course import Course
from mlxnan.report.page import as_page

WAYS = "eager", "lazy", "compiled", "compiled before", "guard"


@pytest.fixture(autouse=True)
def no_earlier_peak():
    """How many steps are kept depends on the peak memory of the process."""
    mx.reset_peak_memory()


@pytest.fixture
def notes(capfd, monkeypatch):
    """Returns what the test wrote to stderr. A guard gives its note when it is collected."""
    monkeypatch.setattr(progress, "QUIET_SECONDS", math.inf)

    def read():
        gc.collect()
        return " ".join(capfd.readouterr().err.split())

    read()
    return read


@pytest.fixture
def no_collection():
    """Keeps the garbage of other tests out of a measurement of memory."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="module")
def thrown_off():
    """Returns the report of a run with one bad batch, which is made once for each way."""
    return cache(partial(failure, spoil=one_bad_value))


def train(way="eager", rate=0.02, spoil=None, steps=80, sign=1, hidden=8, log=None, **options):
    """A regression by SGD. `spoil` may change a step's batch, and `log` gets what plain MLX has."""
    mx.random.seed(0)
    model = nn.Sequential(nn.Linear(4, hidden), nn.Linear(hidden, 1))
    optimizer = optim.SGD(rate)
    optimizer.init(model.parameters())
    state = [model.state, optimizer.state]

    def loss_fn(x, y):
        return sign * nn.losses.mse_loss(model(x), y)

    def step(x, y):
        loss, grads = nn.value_and_grad(model, loss_fn)(x, y)
        if log is not None:
            log.append((loss, grads, model.parameters()))
        optimizer.update(model, grads)
        return loss

    is_watched = way not in ("plain", "guard")
    before = mx.compile(step, inputs=state, outputs=state) if way == "compiled before" else step
    options |= {"strict": False} if way == "compiled before" else {}
    with mlxnan.watch(**options) if is_watched else nullcontext():
        compile = {"compiled": mx.compile, "guard": partial(mlxnan.compile, **options)}.get(way)
        run = compile(step, inputs=state, outputs=state) if compile else before
        for number in range(1, steps + 1):
            x = mx.random.normal((16, 4))
            y = x[:, :1] + 0.1 * mx.random.normal((16, 1))
            x, y = spoil(number, x, y) if spoil else (x, y)
            loss = run(x, y)
            if way != "lazy":
                mx.eval(state, loss)
            elif number % 10 == 0:
                loss.item()
    return loss.item()


def failure(*args, **kwargs):
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        train(*args, **kwargs)
    return caught.value.report


def one_bad_value(number, x, y):
    if number == 25:
        x[3, 2] = -999.0
    return x, y


def verdicts(report):
    return {fix.change.split()[0].partition("(")[0]: fix.verdict for fix in report.fixes}


@pytest.mark.parametrize("way", WAYS)
def test_one_batch_is_named_with_its_row_and_what_plain_mlx_measures(way, thrown_off):
    report, log = thrown_off(way), []
    train("plain", spoil=one_bad_value, steps=26, log=log)
    found, (loss, grads, _) = report.divergence, log[24]
    assert report.headline == "diverged from step 25: one batch threw the weights off"
    assert (found.cause, found.since, report.batch) == ("batch", 25, None)
    assert (found.outlier.index, found.outlier.value, found.outlier.rows) == ((3, 2), -999, 1)
    assert found.outlier.name == "x"
    before, after = (dict(tree_flatten(log[i][2]))[found.parameter] for i in (24, 25))
    assert mx.linalg.norm(after) > 100 * mx.linalg.norm(before)
    (guilty,) = (step for step in found.steps if step.step == 25)
    norm = math.hypot(*(mx.linalg.norm(g).item() for _, g in tree_flatten(grads)))
    figures = guilty.loss, guilty.gradient_norm, guilty.learning_rate
    assert figures == pytest.approx((loss.item(), norm, 0.02), rel=1e-3)
    assert (report.fixes[0].change, report.fixes[0].verdict) == (
        "leave out the batch of step 25",
        "cures",
    )
    assert len(str(report).splitlines()) <= 30 and "at once" not in report.text(verbose=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_rate_that_grows_too_far_and_the_smaller_one_trains(way):
    report = failure(way, optim.linear_schedule(0.01, 1.0, 50), steps=120)
    assert report.divergence.cause == "step-size" and 15 < report.divergence.since < 50
    factor = float(report.fixes[0].change.removeprefix("learning rate x "))
    assert train("plain", optim.linear_schedule(0.01 * factor, factor, 50), steps=120) < 0.1


def test_a_replay_with_a_smaller_step_gives_the_loss_of_that_learning_rate():
    report = failure(rate=1.0)
    fix, (first, last) = report.fixes[0], report.divergence.replayed
    rate = float(fix.change.split()[-1].rstrip(")"))
    assert first == 1 and fix.value == pytest.approx(train("plain", rate, steps=last), rel=1e-3)


def test_a_rate_that_trains_nothing_is_no_cure_for_a_batch(thrown_off):
    (fix,) = (fix for fix in thrown_off("eager").fixes if fix.change.startswith("learning rate"))
    assert fix.change.startswith("learning rate x 0.1 ")


def test_a_sum_that_overflows_inside_a_mean_is_called_an_overflow():
    report = descend(lambda w: (w * w).mean(), mx.full(64, 1e17), 96.0, 20)
    assert report.why == "It ended in float32 overflow inside mean."


def test_a_loss_with_no_floor_has_no_cure():
    report = failure(rate=0.1, sign=-1)
    assert report.divergence.cause == "unbounded-loss"
    assert {fix.verdict for fix in report.fixes} <= {"hides", "fails"}


def descend(loss_fn, w, rate, steps, reads_the_loss=True):
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        for _ in range(steps):
            if reads_the_loss:
                loss, gradient = mx.value_and_grad(loss_fn)(w)
            else:
                loss, gradient = None, mx.grad(loss_fn)(w)
            w = w - rate * gradient
            mx.eval(w, loss)
    return caught.value.report


def test_a_loss_that_only_triples_in_16_steps():
    report = descend(lambda w: mx.square(w).sum(), mx.array([140, 1], mx.float16), 1.018, 40)
    assert report.divergence.cause == "step-size" and report.divergence.since <= 3
    assert report.history.growth


def test_hand_written_descent_that_never_computes_its_loss():
    report = descend(lambda w: mx.square(w).sum(), mx.array([1.0, 2.0]), 3.0, 99, False)
    assert (report.divergence.cause, report.divergence.parameter) == ("step-size", "w")
    assert report.divergence.steps[0].learning_rate == 3


def test_ascent_by_mistake_is_not_blamed_on_the_step_size():
    report = descend(lambda w: mx.square(w).sum(), mx.array([1.0, 2.0]), -1.0, 99)
    assert report.divergence.cause == "unknown" and "cures" not in verdicts(report).values()


def test_master_weights_are_followed_through_their_cast():
    weights = {"a": mx.array([1.0, 2.0])}
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        for _ in range(40):
            half = tree_map(lambda w: w.astype(mx.float16), weights)
            loss, grads = mx.value_and_grad(lambda p: mx.square(p["a"]).sum())(half)
            weights = tree_map(lambda w, g: w - 2 * g.astype(mx.float32), weights, grads)
            mx.eval(loss, weights)
    report = caught.value.report
    steps = report.divergence.replayed[1]
    assert report.fixes[0].value == pytest.approx(5 * 0.36 ** (steps - 1), rel=0.02)


NO_DIVERGENCE = {
    "an overflow at once": lambda n, x, y: (x, y * (1e25 if n == 30 else 1)),
    "a spike that passed": lambda n, x, y: (x, y * (8 if n == 10 else 1) / (n != 50)),
    "a spike just before": lambda n, x, y: (x, y * (3 if n == 49 else 1) / (n != 50)),
    "harder data": lambda n, x, y: (x, (y + max(n - 30, 0) / 20 * x[:, 1:2] ** 3) / (n != 50)),
}


@pytest.mark.parametrize("case", NO_DIVERGENCE)
def test_a_fault_that_needs_no_climb_is_no_divergence(case):
    report = failure(spoil=NO_DIVERGENCE[case])
    assert report.to_dict()["divergence"] is None and "diverged from" not in report.headline


@pytest.mark.parametrize(
    ("way", "sizes", "is_kept"),
    [
        ("eager", [0.1, 1, 1, 1], True),
        pytest.param("guard", [0.1, 1, 1, 1], True, marks=pytest.mark.slow),
        ("eager", [0.1, 1, 0.7, 0.2], False),
    ],
)
def test_noise_before_an_empty_mask_is_no_divergence(way, sizes, is_kept, monkeypatch):
    for bound in () if is_kept else ("HEALTHY_BYTES", "HEALTHY_SHARE", "MOST_BYTES"):
        monkeypatch.setattr(kept, bound, 0)

    def step(w, x, mask):
        loss, g = mx.value_and_grad(lambda w: ((w * x) ** 2 * mask).sum() / mask.sum())(w)
        return loss, w - 0.01 * g

    w, run = mx.ones(2), mlxnan.compile(step) if way == "guard" else step
    watching = mlxnan.watch() if way == "eager" else nullcontext()
    with pytest.raises(mlxnan.NonFiniteError) as caught, watching:
        for number, size in enumerate([*sizes, 1]):
            loss, w = run(w, mx.full(2, float(size)), mx.array([number < len(sizes)] * 2))
            mx.eval(loss, w)
    report = caught.value.report
    assert report.divergence is None and "guards" in verdicts(report).values()


@pytest.mark.usefixtures("uncompiled")
def test_a_last_fault_with_a_root_cause_is_told_in_one_sentence():
    def loss(w):
        return mx.square(w).sum() - mx.log(mx.softmax(w)).sum() / 1000

    report = descend(loss, mx.array([1.0, -1.0]), 5.0, 9)
    assert report.divergence.cause == "step-size"
    assert report.why.startswith("In the end, float32 underflow in softmax leads to log of zero")


@pytest.mark.parametrize("way", ["eager", "guard"])
def test_the_capture_holds_the_guilty_step(way, tmp_path):
    report, log = failure(way, spoil=one_bad_value, capture=tmp_path), []
    train("plain", spoil=one_bad_value, steps=25, log=log)
    capture = mlxnan.load(report.capture)
    assert capture.inputs["x"][3, 2].item() == -999 and capture.last_step.inputs["x"].min() > -9
    assert mx.allclose(capture.inputs["layers.0.weight"], log[24][2]["layers"][0]["weight"], 1e-3)
    again = capture.report
    assert (again.headline, again.divergence) == (report.headline, report.divergence)
    assert again.fixes == report.fixes and not report.notes


def test_calls_that_were_not_checked_are_not_guessed_at():
    found = failure("guard", spoil=one_bad_value, every=8).divergence
    assert found is None or (found.cause, found.since) == ("batch", 25)


def test_a_loss_scale_that_grows_gets_no_note(notes):
    w = mx.array([1.0, 2.0])
    with mlxnan.watch():
        for step in range(40):
            scale = 2.0 ** (step // 4)
            loss, g = mx.value_and_grad(lambda w, by: by * (1 + mx.square(w).sum()))(w, scale)
            w = w - 0.01 * g / scale
            mx.eval(w, loss)
    assert not notes()


def test_the_json_is_read_back_and_other_data_is_refused(thrown_off):
    report = thrown_off("eager")
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert decode_divergence(data) == (report.divergence, report.fixes)
    for change in {"cause": "luck"}, {"since": "3"}, {"steps": [{}]}, {"replayed": [1]}:
        with pytest.raises((ValueError, TypeError, KeyError)):
            decode_divergence(data | {"divergence": data["divergence"] | change})
    page = as_page(report)
    assert "Divergence" in page and "gradient norm" in page and "x[3, 2] is -999" in page


@pytest.mark.parametrize("way", ["eager", "guard"])
def test_a_run_that_blows_up_and_stays_finite_gets_a_note(way, notes):
    def spoil(number, x, y):
        return x, y * (60 if number == 30 else 1)

    assert 5 < train(way, 0.02, spoil, steps=33) < math.inf
    said = notes()
    assert said.count("The run stayed finite, but diverged from step") == 1
    assert ("leave out the batch of step 30" in said) == (way == "eager")


@pytest.mark.parametrize("way", ["eager", "guard"])
def test_a_run_that_recovers_gets_none(way, notes):
    assert train(way, spoil=lambda n, x, y: (x, y * (8 if n == 10 else 1)), steps=40) < 0.1
    assert not notes()


@pytest.mark.slow
def test_bisect_gives_that_note_and_finds_no_fault(tmp_path):
    (tmp_path / "run.py").write_text(
        "import mlx.core as mx\nw = mx.ones(2)\nfor _ in range(12):\n"
        "    loss, g = mx.value_and_grad(lambda w: mx.square(w).sum())(w)\n"
        "    w = w - 2 * g\n    mx.eval(w, loss)\n"
    )
    done, report = bisect(tmp_path, "run.py")
    assert (done.returncode, report["found"], report["divergence"]) == (0, False, None)
    assert "the learning rate is too high" in report["notes"][0] and "stayed finite" in done.stderr


@pytest.mark.usefixtures("no_collection")
@pytest.mark.parametrize("way", ["eager", "guard"])
def test_a_large_model_is_held_only_from_the_first_sign_of_trouble(way, monkeypatch):
    monkeypatch.setattr(kept, "HEALTHY_BYTES", 0)
    monkeypatch.setattr(kept, "HEALTHY_SHARE", 0)
    used = {}

    def spoil(number, x, y):
        mx.synchronize()  # a stream frees its arrays after the evaluation has returned
        used[number] = mx.get_active_memory()
        return x, y * (4 if number == 12 else 1)

    train(way, 0.0005, spoil, steps=30, hidden=2048)
    weights = 6 * 2048 * 4
    assert used[15] - used[11] >= 0.9 * weights > 3 * (used[30] - used[11])
    assert failure(way, spoil=one_bad_value).divergence.cause == "batch"


def test_a_large_model_whose_loss_is_read_after_its_update(monkeypatch):
    monkeypatch.setattr(kept, "HEALTHY_BYTES", 0)
    monkeypatch.setattr(kept, "HEALTHY_SHARE", 0)
    mx.random.seed(0)
    model, optimizer = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), optim.SGD(0.01, 0.9)
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        for number in range(1, 60):
            x, y = one_bad_value(number, x := mx.random.normal((16, 4)), x[:, :1])
            loss, grads = nn.value_and_grad(model, lambda a, b: mx.square(model(a) - b).mean())(
                x, y
            )
            optimizer.update(model, grads)
            mx.eval(model.parameters(), optimizer.state)
            loss.item()
    found = caught.value.report.divergence
    assert (found.cause, found.since) == ("batch", 25)


@pytest.mark.parametrize("way", ["eager", "guard"])
def test_steps_that_do_not_fit_are_not_kept_and_no_cause_is_guessed(way, monkeypatch):
    for bound in "HEALTHY_BYTES", "HEALTHY_SHARE", "MOST_BYTES":
        monkeypatch.setattr(kept, bound, 0)
    report = failure(way, spoil=one_bad_value)
    found = report.divergence
    assert (found.cause, found.since, found.replayed, report.fixes) == ("unknown", 25, None, ())


def test_a_climb_longer_than_the_bound_is_replayed_from_its_start(monkeypatch):
    monkeypatch.setattr(kept, "MOST_STEPS", 12)
    found = descend(lambda w: mx.square(w).sum(), mx.array([1.0, 2.0]), 2.0, 99).divergence
    assert (found.cause, found.replayed) == ("step-size", (1, 12))


def test_a_noisy_loss_stays_on_course_and_a_new_level_becomes_the_course():
    noise = (1 + 0.2 * mx.random.normal((5000,), key=mx.random.key(0))).tolist()
    course, off = Course(), 0
    for step, x in enumerate(noise):
        course.add(step, x * (1 + 20 / (1 + step / 10)) * (3 if step > 3000 else 1))
        off += course.is_off
    assert 0 < off < 100 and not course.is_off and len(course.points) <= 512
