"""The two senses of "it still fails", and the one sense of "these arrays agree"."""

import mlx.core as mx
import pytest
from replay.replaying import recorded

from mlxnan.captures.schema import ArrayOfOp
from mlxnan.diagnose import first_disagreement
from mlxnan.replay.symptom import Symptom
from mlxnan.sampling import compiled_runs


@pytest.mark.parametrize(
    ("now", "persists", "same_value", "anywhere"),
    [
        ([mx.nan, -mx.inf, 1], True, True, True),
        ([mx.inf, -mx.inf, 1], True, False, True),
        ([0, -mx.inf, mx.nan], False, False, True),
        ([0, -mx.inf, 1], False, False, False),
    ],
)
def test_the_same_failure_is_told_from_a_new_one(now, persists, same_value, anywhere):
    graph, (var,) = recorded(lambda x: -x, mx.ones(3))
    before = {var: mx.array([mx.nan, -mx.inf, 1])}  # a fault, a mask and a number
    symptom, results = Symptom(graph, {var: mx.isnan(before[var])}, before), {var: mx.array(now)}
    assert symptom.persists(results) == persists
    assert symptom.persists(results, same_value=True) == same_value
    assert symptom.fails_anywhere(results) == anywhere


@pytest.mark.parametrize(
    ("value", "dtype", "agrees"),
    [
        (1.0005, mx.float32, True),
        (1.002, mx.float32, False),
        (1.03, mx.bfloat16, True),
        (1.07, mx.bfloat16, False),
    ],
)
def test_compiled_runs_and_captures_have_one_tolerance(value, dtype, agrees):
    one, other = mx.array([1.0], dtype), mx.array([value], dtype)
    op = ArrayOfOp(tuple(recorded(lambda x: -x, one)[0].nodes), 0, ())
    assert compiled_runs.agree([other], [one]) == agrees
    assert (first_disagreement._between(op, one, other) is None) == agrees
