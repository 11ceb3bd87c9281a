"""A guard holds no more after many calls than after a few. See also `benchmarks/long_run.py`."""

import gc
import warnings
from contextlib import nullcontext

import mlx.core as mx
import pytest

import mlxnan

pytestmark = pytest.mark.slow
GOOD, BAD = mx.array([1.0, 4.0]), mx.array([1.0, -4.0])


@pytest.mark.parametrize(
    "options", [{}, {"every": 10}, {"keep_inputs": False}, {"strict": True}, {"on_nan": "skip"}]
)
@pytest.mark.parametrize("watched", [False, True])
def test_objects_and_array_memory_stay_flat(options, watched):
    state = [mx.zeros(2)]

    @mlxnan.compile(inputs=state, outputs=state, **options)
    def step(x):
        state[0] = mx.stack([state[0], mx.sqrt(x)[mx.array([1, 0])]]).max(0)
        return state[0].sum()

    def held_after(calls):
        for call in range(calls * (1 if watched else options.get("every", 1))):
            step(BAD if "on_nan" in options and call % 25 == 0 else GOOD)
        gc.collect()
        return len(gc.get_objects()), mx.get_active_memory()

    with warnings.catch_warnings(), mlxnan.watch() if watched else nullcontext():
        warnings.filterwarnings("ignore", "\n")  # the report of the skip
        (objects, size), (objects_later, size_later) = held_after(100), held_after(300)
    assert objects_later - objects < 50 and size_later <= size
