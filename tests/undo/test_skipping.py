"""`watch(on_nan="skip")` leaves a loop's state as if the bad batches had never come."""

import mlx.core as mx
import pytest
from support import assert_trained_alike, needs_mlx
from undo import loops
from undo.loops import assert_close, batches
from undo.watching import skipping

OUTPUTS_VARY = needs_mlx("0.29.3", "compiled functions whose traces return different trees")
SLOW = [pytest.param(style, marks=pytest.mark.slow) for style in loops.COMPILED]


@pytest.mark.parametrize("bad", [(0, 3), pytest.param((2, 3, 5), marks=pytest.mark.slow)])
@pytest.mark.parametrize("style", [*loops.EAGER, *SLOW])
def test_the_state_is_that_of_a_run_without_the_batches(style, bad, capfd):
    train, data = (loops.EAGER | loops.COMPILED)[style], batches(bad=bad)
    expected = train([batch for i, batch in enumerate(data) if i not in bad])
    with skipping() as texts:
        mx.eval(state := train(data))
    (text,) = texts
    assert f"Skipped Step {bad[0] + 1}," in text and "loops.py" in text
    assert f"skipped {len(bad)} of 6 steps" in capfd.readouterr().err
    assert_trained_alike(state, expected, 1e-5)


@pytest.mark.parametrize(
    "bad", [(0, 5), pytest.param((1, 3, 4), marks=pytest.mark.slow), (2, 3, 4, 5)]
)
@pytest.mark.parametrize(
    "compiles", [False, pytest.param(True, marks=[OUTPUTS_VARY, pytest.mark.slow])]
)
def test_a_sum_of_gradients_keeps_its_healthy_batches(compiles, bad):
    is_lost = {3, 4, 5} <= set(bad)  # with no healthy batch there is no update
    expected = loops.accumulating(batches(3 if is_lost else 6), left_out=bad)
    with skipping():
        state = loops.accumulating(batches(bad=bad), compiles)
    assert_close(state, expected)
