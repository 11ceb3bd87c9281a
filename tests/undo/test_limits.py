"""What `on_nan="skip"` says, when it goes further back, and when it stops."""

import gc
import re
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from support import assert_trained_alike, bits
from undo import loops
from undo.loops import batches
from undo.watching import skipping, stopped

import mlxnan
from mlxnan.diagnose import detect

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def searches(monkeypatch):
    """Counts the searches for an origin, each of which costs many steps."""
    made, search = [], detect._by_replay
    monkeypatch.setattr(detect, "_by_replay", lambda *args: made.append(1) or search(*args))
    return made


@pytest.mark.slow
def test_a_healthy_run_is_unchanged_and_silent(capfd):
    for train in loops.EAGER.values():
        with skipping() as texts:
            mx.eval(state := train(batches(3)))
        assert_trained_alike(state, train(batches(3)), 1e-5)
        assert not texts
    assert not capfd.readouterr().err


def test_a_gradient_that_the_program_masks_is_not_skipped():
    with skipping() as texts:
        w = mx.array([0.0, 4.0])
        for _ in range(3):
            gradient = mx.grad(lambda w: (w * mx.sqrt(w)).sum() + mx.sqrt(w * w).sum())(w)
            w = w - 0.1 * mx.where(mx.isfinite(gradient), gradient, 0)
    assert not texts and w[1].item() < 3


@pytest.mark.parametrize("style", [slow("BatchNorm and clipping"), "SGD on dicts"])
def test_a_repeat_has_no_search_and_prints_nothing(style, searches, capfd):
    with skipping():
        loops.EAGER[style](batches(8, bad=(1, 3, 4, 6)))
    assert len(searches) == 1
    first, listed, *_ = capfd.readouterr().err.splitlines()
    assert "the origin is" in first and listed == "mlxnan: skipped 4 of 8 steps: 2, 4, 5 and 7"


@pytest.mark.parametrize("fault", ["gradient overflow", "under a checkpoint"])
def test_a_repeat_is_known_wherever_its_origin_is(fault, searches):
    def loss(w, x):
        if fault == "under a checkpoint":
            return mx.checkpoint(lambda w, x: mx.sqrt(w * (300 - x)))(w, x).sum()
        return ((w * x).astype(mx.float32) * x).sum()

    w, optimizer = {"w": mx.full(2, 0.01, mx.float16)}, optim.SGD(1e-6)
    with skipping() as texts:
        for x in 400, 1, 400, 1, 400:
            grads = {"w": mx.grad(loss)(w["w"], mx.array(x, mx.float16))}
            mx.eval(w := optimizer.apply_gradients(grads, w))
    assert len(searches) == len(texts) == 1 and optimizer.step.item() == 2


def test_nan_in_the_data_set_is_a_repeat_only_where_the_batch_has_it(searches):
    table, w = mx.array([1.0, mx.nan, -1.0]), mx.ones(1)
    with skipping() as texts:
        for row in 1, 0, 1, 0, 2:
            w = w - 0.1 * mx.grad(lambda w, x: mx.sqrt(x * w).sum())(w, table[row])
            mx.eval(w)
    assert len(searches) == 2 and "Skipped Step 1," in texts[0] and "Skipped Step 5," in texts[1]


def test_another_origin_has_its_own_report_which_shows_the_bad_row():
    data = batches(bad=(1,))
    data[3][0][5, 2] = mx.nan
    data[3] = mx.array(np.array(data[3][0])), *data[3][1:]
    with skipping() as texts:
        state = loops.eager(data)
    assert "Skipped Step 2," in texts[0] and "Skipped Step 4," in texts[1]
    assert re.search(r"Model [^A-Z]*step 4\b", texts[1])  # although the optimizer has counted 3
    assert "batch.0: float32 [8, 4] with 1 NaN or Inf, row 5 is" in texts[1]
    assert_trained_alike(state, loops.eager([data[i] for i in (0, 2, 4, 5)]), 1e-5)


def test_the_list_of_skips_shows_the_bad_row_of_a_repeat(capfd):
    w = mx.ones(2)
    with skipping():
        for rows in [1, -2, 3], [4, 5, -6]:
            x = mx.array([[row, 1.0] for row in rows])
            mx.eval(w := w - 0.1 * mx.grad(lambda w, x: (mx.log(x) * w).sum())(w, x))
    assert "step 1: x[1] = -2, 1\nmlxnan:   step 2: x[2] = -6, 1" in capfd.readouterr().err


def test_the_indices_that_picked_the_batch_are_shown():
    table, w = mx.array([[1.0], [2.0], [-1.0], [3.0]]), mx.ones(1)
    with skipping() as texts:
        for picked in [0, 1], [3, 2]:
            ids = mx.array(picked)
            w = w - 0.1 * mx.grad(lambda w, x: mx.sqrt(x * w).sum())(w, table[ids])
            mx.eval(w)
    assert "ids: int32 [2]" in texts[0]


def test_a_fault_of_the_update_itself_is_undone():
    def train(scales):
        w, square = mx.ones(2), mx.zeros(2)
        for scale in map(mx.array, scales):
            gradient = mx.grad(lambda w, scale: (w * scale).sum())(w, scale)
            square = 0.9 * square + gradient * gradient
            w = w - 0.1 * gradient / mx.sqrt(square)
            mx.eval(w, square)
        return w, square

    with skipping():
        state = train([1.0, 1e30, 2.0])
    assert bits(state) == bits(train([1.0, 2.0]))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_step_with_a_token_out_of_range_never_runs(compiles):
    def train(tokens):
        mx.random.seed(0)
        model, optimizer, losses = nn.Embedding(4, 2), optim.SGD(0.5), []

        def step(ids):
            loss, grads = nn.value_and_grad(model, lambda: model(ids).sum())()
            optimizer.update(model, grads)
            return loss

        state = [model.state, optimizer.state]
        step = mx.compile(step, state, state) if compiles else step
        for token in tokens:
            mx.eval(loss := step(mx.array([token])), state)
            losses.append(loss.item())
        return state, losses

    with skipping() as texts:
        state, losses = train([1, 2_000_000_000, 2, 2_000_000_000])
    assert "Skipped Step 2," in texts[0] and "2000000000" in texts[0] and len(texts) == 1
    assert np.isnan(losses).tolist() == [False, True, False, True]
    assert bits(state) == bits(train([1, 2])[0])


def test_a_checkpoint_right_after_a_bad_step_has_the_old_weights(tmp_path):
    (model, loss_and_grad), optimizer = loops.network(), optim.Adam(0.1)
    before = bits(model.parameters())
    with skipping():
        optimizer.update(model, loss_and_grad(*batches(bad=(0,))[0])[1])
        model.save_weights(str(tmp_path / "model.npz"))
    assert bits(loops.network()[0].load_weights(str(tmp_path / "model.npz"))) == before


def test_a_bad_validation_batch_undoes_nothing():
    (model, loss_and_grad), optimizer = loops.network(), loops.scheduled_adam()
    x, y, nothing = batches(bad=(0,))[0]
    with skipping() as texts:
        for batch in batches(3):
            loops.error(model(x), y, nothing).item()
            optimizer.update(model, loss_and_grad(*batch)[1])
    assert len(texts) == 1 and "no step was skipped" in texts[0]
    assert_trained_alike((model, optimizer.state), loops.eager(batches(3)), 1e-5)


def test_outside_training_it_stops():
    assert "no part of a training step" in stopped(lambda: mx.eval(mx.log(-mx.ones(2))))


def test_weights_that_were_bad_from_the_start_stop_it():
    w = mx.array([1.0, mx.nan])
    text = stopped(lambda: mx.eval(w - mx.grad(lambda w: (w * w).sum())(w)))
    assert "the weights held NaN before it" in text


def test_weights_that_numpy_updates_stop_it():
    def train():
        w = np.ones(2, np.float32)
        for x in 1.0, -1.0:
            w -= 0.1 * np.array(mx.grad(lambda w, x: mx.sqrt(w * x).sum())(mx.array(w), x))

    assert "updated outside MLX" in stopped(train)


def test_one_rank_does_not_skip_alone(monkeypatch):
    monkeypatch.setattr("mlxnan.undo.blame.ranks", type("", (), {"own": lambda: 1}))
    assert "on this rank alone" in stopped(lambda: loops.dicts(batches(bad=(1,))))


def test_a_run_that_only_skips_stops(monkeypatch):
    monkeypatch.setattr("mlxnan.monitor.skip_log.MOST_IN_A_ROW", 4)
    assert "4 steps in a row" in stopped(lambda: loops.dicts(batches(bad=range(1, 6))))


def regression(scales, rate=0.05, compile=None, after=lambda step, model: None):
    """A batch that is scaled up throws the weights off, and they overflow some steps later."""
    mx.random.seed(0)
    model, optimizer = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), optim.SGD(rate, 0.5)
    state = [model.state, optimizer.state]

    def step(x):
        loss, grads = nn.value_and_grad(model, lambda: ((model(x) - x[:, :1]) ** 2).mean())()
        optimizer.update(model, grads)
        return loss

    step = compile(step, state, state) if compile else step
    for i, scale in scales.items():
        mx.eval(step(scale * mx.random.normal((16, 4), key=mx.random.key(i))), state)
        after(i, model)
    return state


def undone(text):
    first, last = text.split("Skipped Steps ")[1].split(".")[0].split(" to ")
    return range(int(first), int(last) + 1)


@pytest.mark.parametrize("way", ["eager", slow("compiled"), "guard", slow("watched guard")])
@pytest.mark.parametrize(("at", "is_large"), [(1, False), (8, True)])
def test_it_goes_back_to_before_the_batch_that_ruined_the_weights(way, at, is_large, monkeypatch):
    if is_large:  # so that no healthy step is kept
        monkeypatch.setattr(
            "mlxnan.history.kept.KeptSteps.add_healthy", lambda kept, *_: kept.clear()
        )
    scales = {step: 30.0 if step == at else 1.0 for step in range(1, 21)}
    guard = partial(mlxnan.compile, on_nan="skip")
    compile = {"eager": None, "compiled": lambda *args: mx.compile(*args)}.get(way, guard)
    with skipping(on_nan={"guard": None, "watched guard": "raise"}.get(way, "skip")) as texts:
        state = regression(scales, compile=compile)
    (text,) = texts
    assert undone(text)[0] == at and len(undone(text)) > 1
    expected = regression({step: 1.0 for step in scales if step not in undone(text)})
    loops.assert_close(state, expected)


@pytest.mark.parametrize(
    "way", ["eager", slow("compiled"), slow("watched guard"), slow("inner block")]
)
def test_the_count_goes_on_after_going_back(way, capfd):
    scales = {step: 30.0 if step in (6, 18) else 1.0 for step in range(1, 25)}
    guard = partial(mlxnan.compile, on_nan="skip")
    compile = {"compiled": lambda *args: mx.compile(*args), "watched guard": guard}.get(way)
    with skipping("raise" if way in ("watched guard", "inner block") else None):
        if way == "inner block":
            regression(dict.fromkeys(range(3), 1.0))
        with skipping(None if way == "watched guard" else "skip"):
            regression(scales, compile=compile)
    gc.collect()  # a guard lists its skips as it goes
    assert re.search(r"skipped \d+ of 24 \w+: 6-\d+ and 18-\d+\n", capfd.readouterr().err)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_count_goes_on_after_freeze_and_unfreeze(compiles, capfd):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    with skipping():
        for phase, bad in enumerate([2, 0, 1]):
            model.layers[0].unfreeze() if phase == 1 else model.layers[0].freeze()
            optimizer = optim.SGD(0.01)

            def step(x, optimizer=optimizer):
                optimizer.update(model, nn.value_and_grad(model, lambda: (model(x) / x).sum())()[1])

            step.__name__, state = f"phase{phase}", [model.state, optimizer.state]
            step = mx.compile(step, state, state) if compiles else step
            for i in range(3):
                mx.eval(step(mx.full((1, 2), float(i != bad))), state)
    assert "skipped 3 of 9 steps: 3, 4 and 8\n" in capfd.readouterr().err


def test_models_that_train_in_turns_keep_their_own_counts(capfd):
    def update(weights, other, x):
        gradients = mx.grad(lambda ws: (sum(ws) * other[0] / x).sum())(weights)
        return [w - 0.01 * g for w, g in zip(weights, gradients, strict=True)]

    critic, generator = [mx.ones(2)], [mx.ones(2), mx.ones(2)]
    with skipping():
        for x in 1.0, 0.0:
            for _ in range(3):
                mx.eval(critic := update(critic, generator, mx.array(1.0)), generator)
            mx.eval(generator := update(generator, critic, mx.array(x)))
    assert "skipped 1 of 6 steps: 2\n" in capfd.readouterr().err


def test_the_files_that_a_climb_has_ruined_are_named_and_left(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    best = {}

    def save(step, model):
        if step == 5:
            best.update(weight=model.layers[0].weight)
        if step in (5, 6, 14):
            model.save_weights("last.npz")
            model.save_weights(f"{step}.npz")
            mx.savez(f"best{step}.npz", **best)

    with skipping() as texts:
        regression({step: 30.0 if step == 6 else 1.0 for step in range(1, 15)}, after=save)
    assert "Do not resume from last.npz and 6.npz, which were" in texts[0]
    assert "mlxnan: Do not resume from 6.npz, which was" in capfd.readouterr().err
    assert mx.load("6.npz")["layers.0.weight"].abs().max() > 10


def test_a_validation_loss_that_fails_first_does_not_deny_the_skip():
    def validate(step, model):
        (model(mx.full((1, 4), 1e8)) ** 2).sum().item()

    with skipping() as texts:
        regression({step: 30.0 if step == 6 else 1.0 for step in range(1, 13)}, after=validate)
    assert "diverged from step 6" in texts[0] and "undone only once a step fails" in texts[0]


@pytest.mark.slow
def test_it_stops_if_the_state_from_before_the_climb_is_gone(monkeypatch):
    monkeypatch.setattr("mlxnan.history.kept.KeptSteps._fits", lambda *args: False)
    scales = {step: 30.0 if step == 8 else 1.0 for step in range(1, 21)}
    assert "earlier steps ruined the weights" in stopped(lambda: regression(scales))


@pytest.mark.slow
def test_it_stops_if_the_run_diverges_each_time():
    text = stopped(lambda: regression(dict.fromkeys(range(200), 1.0), rate=3.0))
    assert "diverges each time" in text


@pytest.mark.parametrize("way", ["eager", "late state", "compiled", "guard"])
def test_after_a_warning_ruined_weights_cost_no_search_and_get_no_report(way, searches):
    def train(count):
        scales = {step: mx.nan if step == 1 else 1.0 for step in range(count)}
        if way == "late state":
            return loops.eager(batches(count, bad=(1,)), reads="loss")
        guard = partial(mlxnan.compile, on_nan="warn")
        compile = {"eager": None, "compiled": lambda *args: mx.compile(*args)}.get(way, guard)
        return regression(scales, compile=compile)

    with skipping(on_nan=None if way == "guard" else "warn") as texts:
        train(12)
    assert len(texts) == 1 and len(searches) <= 3


def test_after_a_warning_the_same_climb_gets_no_second_report():
    def validate(step, model):
        (model(mx.full((1, 4), 1e8)) ** 2).sum().item()

    with skipping(on_nan="warn") as texts:
        regression({step: 30.0 if step == 6 else 1.0 for step in range(1, 13)}, after=validate)
    assert sum("diverged from step 6" in text for text in texts) == 1


def test_after_a_warning_a_new_fault_beside_the_old_nan_is_reported():
    with skipping(on_nan="warn") as texts:
        mx.eval(x := mx.log(mx.array([-1.0, 0.5])), total := x.sum())
        mx.eval(total + 1, mx.sqrt(x[1:]))
    assert [text.split()[2] for text in texts] == ["log", "sqrt"]


def test_two_models_that_fail_on_one_batch_count_as_one_step(capfd):
    first, second = loops.weights(), {**loops.weights(), "unused": mx.zeros(1)}
    with skipping():
        for batch in batches(3, bad=(1,)):
            for params in first, second:
                for name, gradient in mx.grad(loops.loss_of)(params, *batch).items():
                    params[name] -= 0.1 * gradient
            mx.eval(first, second)
    assert "skipped 1 of 3 steps: 2\n" in capfd.readouterr().err
    assert bits(first).items() <= bits(second).items() and mx.isfinite(first["w"]).all()


def test_gradients_that_a_loss_scaler_drops_untested_raise_no_alarm():
    def loss(weights, scale):
        return sum(w.astype(mx.float16).sum().astype(mx.float32) for w in weights) * scale

    weights, scale = [mx.ones(2), mx.ones(2)], 2.0**17
    with skipping() as texts:
        for _ in range(4):
            gradients = mx.grad(loss)(weights, scale)
            if all(mx.isfinite(g).all().item() for g in gradients):  # which stops at the first
                weights = [w - g / scale for w, g in zip(weights, gradients, strict=True)]
            else:
                scale /= 2
    assert not texts and weights[0].tolist() == [-1, -1]
