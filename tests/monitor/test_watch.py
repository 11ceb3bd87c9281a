"""What a `watch` block covers: its threads and tasks, and what it leaves unevaluated."""

import asyncio
import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support import source_of

import mlxnan
from mlxnan.patch.stand_ins import StandIn


def is_patched():
    mx.zeros(1)  # the next call ends what an alarm has left
    return isinstance(mx.sqrt, StandIn)


def root(value):
    return mx.sqrt(mx.array([value, 4.0]))


@pytest.mark.parametrize(
    "read",
    [
        print,
        lambda y: mx.eval(y),
        np.array,
        lambda y: (y + 1).sum().item(),
        lambda y: y.argmax().item(),
        lambda y: mx.isnan(y).any().item(),
        lambda y: mx.allclose(y, mx.ones(2)).item(),
    ],
)
def test_a_value_from_the_block_is_checked_when_it_is_evaluated_after_it(read):
    with mlxnan.watch():
        y = root(-1.0)
    assert is_patched()
    with pytest.raises(mlxnan.NonFiniteError) as caught:
        read(y)
    assert caught.value.report.origin.op == "sqrt"
    assert not is_patched()


def test_what_is_computed_after_the_block_is_not_its_fault():
    with mlxnan.watch():
        y = root(1.0)
    assert np.isnan(mx.log(-y).tolist()).all() and np.isnan(root(-1.0).tolist()[0])
    assert y.tolist() == [1, 2]
    assert not is_patched()


def test_a_later_block_finds_the_origin_in_an_earlier_one():
    with mlxnan.watch():
        y = root(-1.0)
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        mx.eval(y * 2)
    assert caught.value.report.origin.op == "sqrt"


def test_work_that_is_handed_to_a_thread_is_checked():
    with pytest.raises(mlxnan.NonFiniteError), mlxnan.watch(), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: root(-1.0).tolist()).result()


def test_a_workers_error_that_nothing_passes_on_is_raised_as_the_block_ends():
    with pytest.raises(mlxnan.NonFiniteError), mlxnan.watch(), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: root(-1.0).tolist())


def test_a_thread_with_a_block_of_its_own_keeps_its_policy():
    theirs, ours = [], []

    def work():
        with mlxnan.watch(theirs.append):
            root(-1.0).tolist()

    with mlxnan.watch(ours.append):
        (worker := threading.Thread(target=work)).start()
        worker.join()
    assert (len(theirs), len(ours)) == (1, 0)


def test_each_task_has_its_own_block_and_its_own_allowance():
    async def main():
        first_has_left, second_is_done = asyncio.Event(), asyncio.Event()
        reports = {"early": [], "late": []}

        async def early():
            with mlxnan.watch(reports["early"].append):
                await asyncio.sleep(0)
            with mlxnan.allow():
                first_has_left.set()
                await second_is_done.wait()

        async def late():
            with mlxnan.watch(reports["late"].append):
                await first_has_left.wait()
                await asyncio.sleep(0)
                root(-1.0).tolist()
                second_is_done.set()

        async def unwatched():
            mx.log(mx.array(-1.0)).item()

        await asyncio.gather(early(), late(), unwatched())
        return {name: [report.origin.op for report in found] for name, found in reports.items()}

    assert asyncio.run(main()) == {"early": [], "late": ["sqrt"]}
    assert not is_patched()


class Sampler(nn.Module):
    def __call__(self, x, *more, shift):
        RUNS.append(1)
        return mx.sqrt(x + more[0] + shift).argmax()


def sample(offset, x, *more, **named):
    RUNS.append(1)
    return mx.sqrt(x + more[0] + named["shift"] + offset).argmax()


RUNS = []


@pytest.mark.parametrize("make", [Sampler, lambda: functools.partial(sample, 0)])
def test_a_function_compiled_before_the_block_is_checked_and_runs_once(make):
    RUNS.clear()
    step, one = mx.compile(make()), mx.ones(3)
    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        assert step(one, one, shift=one).item() == 0
        assert (len(RUNS), sys.getprofile()) == (1, None)
        step(one, one, shift=-3 * one).item()
    assert source_of(caught.value.report.origin).startswith("return mx.sqrt")


def test_it_decorates_a_function_and_refuses_to_without_parentheses():
    def logarithm(x):
        return mx.log(x).item()

    watched = mlxnan.watch()(logarithm)
    assert watched(mx.array(1.0)) == 0
    with pytest.raises(mlxnan.NonFiniteError):
        watched(mx.array(-1.0))
    for args in [mx.array(1.0)], [nn.ReLU()], []:
        with pytest.raises(TypeError, match="with the parentheses"):
            mlxnan.watch(logarithm)(*args)
