import dataclasses
from math import inf, nan

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support import bisect, write

import mlxnan


def test_counts_first_index_and_range():
    found = mlxnan.scan({"a": [mx.array([[1, -inf], [nan, nan], [inf, -2]])], "b": mx.ones(2)})
    assert list(found) == ["a.0", "b"] and found.found
    assert dataclasses.astuple(found["a.0"]) == ("float32", (3, 2), 2, 1, 1, (0, 1), -2, 1, False)
    assert str(found).splitlines() == [
        "a.0: float32 [3, 2]; 2 NaN, 1 +inf, 1 -inf, first at [0, 1]; finite from -2 to 1",
        "NaN or Inf in 1 of 2 arrays",
    ]


def test_results_are_immutable():
    found = mlxnan.scan({"a": mx.ones(1)})
    with pytest.raises(TypeError):
        found["a"] = None
    with pytest.raises(AttributeError):
        found["a"].nan = 1


def test_a_lone_bad_scalar():
    found = mlxnan.scan(mx.array(nan))
    assert found.found and found[""].first_bad == ()


def test_a_module_with_its_private_arrays():
    model = nn.Sequential(nn.Linear(2, 2))
    model.layers[0]._table = mx.array([inf])
    found = mlxnan.scan(model)
    assert set(found) == {"layers.0.weight", "layers.0.bias", "layers.0._table"}
    assert found["layers.0._table"].posinf == 1


@pytest.mark.parametrize("value", [65504.0, 65519.99, 65520.0, -65520.0, -65519.0])
def test_overflow_is_what_a_cast_would_do(value):
    x = mx.array([value, 0])
    assert mlxnan.scan(x)[""].overflows_float16 == mx.isinf(x.astype(mx.float16)).any().item()


def test_neither_an_inf_nor_an_integer_overflows():
    found = mlxnan.scan([mx.array([inf]), mx.array([1 << 20])])
    assert not any(array.overflows_float16 for array in found.values())


def test_no_array_is_passed_over():
    found = mlxnan.scan({"a.b": mx.ones(1), "a": {"b": mx.array(nan)}, "n": np.array([1e300, nan])})
    assert [array.nan for array in found.values()] == [0, 1, 1]
    assert found["n"].finite_max == 1e300


def test_a_numpy_scalar_is_an_array():
    found = mlxnan.scan({"mean": np.array([nan], np.float32).mean()})
    assert found.found and (found["mean"].dtype, found["mean"].first_bad) == ("float32", ())


def test_a_layer_that_holds_its_model():
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    model.layers[0]._owner = model
    assert list(mlxnan.scan([model, model])) == ["0.layers.0.weight", "1.layers.0.weight"]


def test_what_is_no_tree_is_not_called_clean():
    with pytest.raises(TypeError, match="but got str"):
        mlxnan.scan("model.safetensors")


def test_names_are_printed_literally():
    assert str(mlxnan.scan({"[b]\x1b[2J\n": mx.array(nan)})).startswith(r"[b]\x1b[2J\n: float32")


def test_no_alarm_in_watch_until_the_program_uses_the_value():
    with pytest.raises(mlxnan.NonFiniteError) as alarm, mlxnan.watch():
        bad = mx.log(mx.array([-1.0, 1.0]))
        found = mlxnan.scan([bad, bad.astype(mx.bfloat16), np.array([nan])])
        mx.eval(mx.ones(2) + 1)
        reached = True
        mx.eval(bad * 2)
    assert reached and [array.nan for array in found.values()] == [1, 1, 1]
    assert alarm.value.report.origin.op == "log"


def test_bisect_sees_nothing_of_a_scan(tmp_path):
    source = """
        import mlx.core as mx, mlxnan
        bad = mx.log(mx.array([-1.0]))
        mx.eval(mx.ones(2) + 1)
    """
    _, without = bisect(tmp_path, write(tmp_path, source))
    done, report = bisect(tmp_path, write(tmp_path, source + "    print(mlxnan.scan(bad))"))
    assert done.returncode == 0 and "1 NaN" in done.stdout
    assert report == without
