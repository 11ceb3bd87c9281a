"""`mlxnan.apply_plan`. Masks and optimizers, which it changes for good, need a process."""

import json

import mlx.core as mx
import mlx.nn as nn
import pytest
from planning.program import TOKENS, build
from support import bits

import mlxnan

CURE = {"float32": ["layers.1.down"], "cast_back_outputs": ["layers.*.norm", "norm"]}


@pytest.fixture
def plan(tmp_path):
    def write(models):
        (path := tmp_path / "plan.json").write_text(json.dumps({"format": 1, "models": models}))
        return path

    return write


def test_a_missing_module_is_refused_by_name_and_nothing_changes(plan):
    net = build()
    before = bits(net)
    with pytest.raises(ValueError, match=r'Net lacks: "layers.1.dwn". Did you mean "layers.1.down'):
        mlxnan.apply_plan(net, plan({"Net": {"float32": ["norm", "layers.1.dwn"]}}))
    assert bits(net) == before and type(net.norm) is nn.RMSNorm


def test_a_plan_of_two_models_gives_each_its_own_part(plan):
    path = plan({"Net": CURE, "Linear": {"float32": [""]}})
    (linear := nn.Linear(2, 2)).set_dtype(mx.float16)
    mlxnan.apply_plan(linear, path)
    assert linear.weight.dtype == mx.float32
    with pytest.raises(ValueError, match="is for Linear and Net, and the model is a RMSNorm"):
        mlxnan.apply_plan(nn.RMSNorm(2), path)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        mlxnan.apply_plan(linear.parameters(), path)


def test_the_part_for_any_class_holds_beside_that_for_one(plan):
    path = plan({"*": {"float32": ["layers.0"]}, "Net": {"float32": ["norm"]}})
    net, other = build(), nn.Sequential(nn.RMSNorm(2))
    other.set_dtype(mx.float16)
    for model in net, other:
        mlxnan.apply_plan(model, path)
    weights = net.layers[0].up.weight, net.norm.weight, other.layers[0].weight, net.head.weight
    assert [weight.dtype for weight in weights] == [mx.float32] * 3 + [mx.float16]


def test_names_and_classes_stay_and_a_second_plan_replaces_the_casts(plan, uncompiled):
    net, tokens = build("residual"), mx.array(TOKENS)
    names, text = list(bits(net)), repr(net)
    mlxnan.apply_plan(net, plan({"Net": CURE}))
    assert (list(bits(net)), repr(net)) == (names, text) and isinstance(net.norm, nn.RMSNorm)
    assert net(tokens).dtype == mx.float16
    mlxnan.apply_plan(net, plan({"Net": {"float32": ["layers.1.down"]}}))
    assert net(tokens).dtype == mx.float32 and type(net.norm) is nn.RMSNorm


@pytest.mark.parametrize("state", [[], ["inputs"], ["inputs", "outputs"]])
def test_it_holds_under_compile_even_for_weights_that_were_cast_later(plan, state):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.RMSNorm(2))
    model.layers[0].weight = mx.full((2, 2), 60_000.0)
    casts = {"float32": ["layers.0"], "cast_back_outputs": ["layers.1"]}
    mlxnan.apply_plan(model, plan({"Sequential": casts}))
    model.set_dtype(mx.float16)
    x = mx.ones(2, mx.float16)
    compiled = mx.compile(lambda x: model(x), **dict.fromkeys(state, model.state))
    for result in (compiled(x), compiled(x), model(x)):
        assert (result.dtype, result.tolist()) == (mx.float16, [1, 1])


def test_other_methods_cast_too_and_a_cache_stays_the_same_object(plan):
    class Cached(nn.Module):
        def step(self, x, cache):
            cache.append(x.dtype)
            return {"y": x * 1000, "count": 1}

    mlxnan.apply_plan(model := Cached(), plan({"Cached": {"float32": [""]}}))
    result = model.step(x=mx.array(1000, mx.float16), cache=(cache := []))
    assert (result["y"].item(), result["count"], cache) == (1e6, 1, [mx.float32])
