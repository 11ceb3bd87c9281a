"""A later block spares the searches of the heap, and still finds what is new since the last."""

import gc
import weakref

import mlx.core as mx
import mlx.nn as nn
import pytest
from support import python, write

import mlxnan
from mlxnan.core import heap


def block(compute=lambda: mx.ones(2)):
    reports = []
    with mlxnan.watch(on_nan=reports.append):
        mx.eval(compute())
    return reports


@pytest.mark.skipif(
    type(mx.eval) in map(type, gc.get_referents(mx.compile(abs))),
    reason="this MLX makes a function like a custom kernel for each transform",
)
def test_a_training_loop_with_a_block_for_each_step_searches_once(tmp_path):
    source = """
        import gc, mlx.core as mx, mlx.nn as nn, mlxnan
        model, searches = nn.Linear(2, 2), []
        model.act = mx.tanh
        mx.eval(model.parameters())
        objects, referrers = gc.get_objects, gc.get_referrers
        gc.get_objects = lambda *age: objects(*age) if age else searches.append(1) or objects()
        gc.get_referrers = lambda *items: searches.append(1) or referrers(*items)
        for step in range(5):
            searches.clear()
            with mlxnan.watch():
                model.weight = model.act(model.weight)
                mx.eval(model.weight)
                gc.collect()
            print(bool(searches))
        """
    assert python(tmp_path, write(tmp_path, source)).stdout.split()[-3:] == ["False"] * 3


@pytest.mark.parametrize("is_old", [False, True])
def test_an_array_from_between_two_blocks_is_an_input(is_old):
    gone = mx.ones(3)
    block()
    del gone
    new = -mx.ones(2)
    gc.collect(2 if is_old else 0)
    (report,) = block(lambda: mx.log(new))
    assert report.origin.op == "log" and not report.unseen


def test_a_function_that_has_moved_to_another_holder_is_recorded():
    first, second = {"act": mx.log}, {}
    block(), block()
    second["act"] = first.pop("act")
    (report,) = block(lambda: second["act"](-mx.ones(2)))
    assert report.origin.op == "log" and not report.unseen


def test_the_holder_of_a_function_is_not_kept_alive():
    model, other = nn.Linear(2, 2), [mx.tanh, mx.ones(2)]
    model.act = mx.tanh
    block()
    alive = [weakref.ref(model.weight), weakref.ref(other[1])]
    del model, other
    assert [reference() for reference in alive] == [None, None]


def test_the_cache_lists_what_a_search_would():
    class Thing:
        pass

    class Special(Thing):
        pass

    cache, things = heap.InstanceCache(Thing), []
    for step in range(12):
        things = [*things[step % 2 :], (Special if step % 3 else Thing)()]
        gc.collect(min(step % 4, 2))
        assert cache.all().keys() == set(map(id, things))
        cache.add(())
