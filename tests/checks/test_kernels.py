"""The kernels' launches, and proof that the emulator notices mistakes in them."""

import math

import mlx.core as mx
import numpy as np
import pytest
from checks.building import KernelError
from checks.lint import text_problems
from checks.reference import expected_statistics

from mlxnan.checks import metal

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
COUNT = "const uint count = counts[0];"
LANE = "const uint lane = thread_index_in_threadgroup;"
ADD = "atomic_fetch_add_explicit(&result[lane], total, memory_order_relaxed);"

WRONG_ANSWERS = {
    "no barrier": ("statistics.metal", BARRIER, ""),
    "reads past the end": ("statistics.metal", "i < count", "i <= count"),
    "unset group memory": ("statistics.metal", "tallies[2][lane] =", "tallies[2][lane] +="),
    "overlapping threads": ("statistics.metal", "threads_per_grid.x", "256u"),
    "unordered key": ("classify.h", "? ~bits", "? bits"),
    "Inf taken as finite": ("classify.h", "largest >=", "largest >"),
    "crossed slots": ("flags.metal", "&result[17]", "&result[16]"),
}

REJECTED = {
    "early return": (LANE, f"{LANE} if (lane == 9u) {{ return; }}", "divergent barrier"),
    "two barriers": (BARRIER, f"if (lane) {{{BARRIER}\n}} else {{{BARRIER}}}", "divergent barrier"),
    "plain store": (ADD, "result[lane] = total;", "overloaded '='"),
    "write past the end": (ADD, ADD.replace("[lane]", "[lane + 6u]"), "outside the output"),
    "strong order": ("memory_order_relaxed", "memory_order_seq_cst", "memory_order_seq_cst"),
    "mixed max": ("max(first, ~i)", "max(first, 1)", "deleted function 'max'"),
    "huge group memory": ("[6][256]", "[6][2048]", "too much threadgroup memory"),
    "double": ("uint total", "double total", "floating-point"),
    "lambda": (COUNT, f"{COUNT} auto f = [](uint x) {{ return x; }};", "lambda"),
    "reserved name": ("column", "half", "a name that Metal"),
    "pointer in no space": (COUNT, f"{COUNT} uint* p = &nans;", "without an address space"),
    "cast": (COUNT, "const uint count = *(const device uint*)counts;", "a cast"),
    "wrong address space": (COUNT, f"{COUNT} const device uint* p = counts;", "cannot initialize"),
}


def agrees_with_numpy(size=9000):
    values = np.linspace(-5, 9, size, dtype=np.float32)
    healthy = mx.array(values)
    values[[1, size // 2, size - 1]] = -math.inf, math.nan, math.inf
    mixed, infinite = mx.array(values), mx.array(np.where(np.isnan(values), 0, values))
    return (
        metal.statistics_of_each([mixed]) == [expected_statistics(mixed)]
        and metal.nonfinite([healthy, infinite] * 12) == [False, True] * 12
    )


@pytest.mark.parametrize("max_groups", [1, 2, metal.MAX_GROUPS])
def test_any_grid_covers_the_array(kernels, monkeypatch, max_groups):
    monkeypatch.setattr(metal, "MAX_GROUPS", max_groups)
    assert agrees_with_numpy()


def test_many_arrays_share_a_launch(emulator):
    arrays = [mx.ones(i + 1) for i in range(2 * metal.FLAG_SLOTS)]
    assert metal.nonfinite([*arrays, mx.zeros(0), mx.arange(9)]) == [False] * (len(arrays) + 2)
    assert len(emulator.launched) == 2


def test_a_strided_array_is_copied_once_and_a_broadcast_never(emulator):
    weight = mx.ones((64, 32), mx.float16)
    assert metal.nonfinite([weight.T, weight]) == [False, False]
    assert emulator.copied_bytes == weight.nbytes
    mask = mx.broadcast_to(mx.array([0, -math.inf]), (1000, 2))
    assert metal.nonfinite([mask]) == [True]
    assert metal.statistics_of_each([mask])[0].neginf == 1000
    assert emulator.copied_bytes == weight.nbytes


def test_the_kernels_take_inputs_in_either_address_space(emulator, monkeypatch):
    monkeypatch.setattr(metal, "_as_input", lambda block: block)
    assert agrees_with_numpy(size=5)
    assert all("const constant" in text.partition("[[buffer(0)]]")[0] for text in emulator.launched)


def test_naming_an_input_address_space_fails_only_when_it_is_small(plant, monkeypatch):
    monkeypatch.setattr(metal, "_as_input", lambda block: block)
    plant("statistics.metal", COUNT, f"{COUNT} const device auto* p = values;")
    assert metal.statistics_of_each([mx.arange(8.0)])[0].finite_max == 7
    with pytest.raises(KernelError, match="incompatible initializer"):
        metal.statistics_of_each([mx.arange(7.0)])


@pytest.mark.slow
@pytest.mark.parametrize("mistake", WRONG_ANSWERS)
def test_a_planted_mistake_changes_an_answer(plant, mistake):
    plant(*WRONG_ANSWERS[mistake])
    assert not agrees_with_numpy()


@pytest.mark.slow
@pytest.mark.parametrize("mistake", REJECTED)
def test_a_planted_mistake_is_rejected(plant, mistake):
    right, wrong, message = REJECTED[mistake]
    plant("statistics.metal", right, wrong)
    with pytest.raises(KernelError, match=message):
        agrees_with_numpy()


def test_a_kernel_may_have_31_buffers():
    assert text_problems("a [[buffer(0)]], " * 31) == []
    assert text_problems("a [[buffer(0)]], " * 32) == ["too many buffers"]
