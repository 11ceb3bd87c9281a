"""`mlxnan.compare` with an MLX reference, which needs no PyTorch."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from pages import Document
from support import bits, needs_mlx, python, source_of

import mlxnan
from mlxnan import compat
from mlxnan.record.transform_probe import compile_is_disabled

ROOT = Path(__file__).parents[2]
X = mx.array(np.random.default_rng(0).standard_normal((2, 5, 64), np.float32))


@pytest.fixture(autouse=True)
def seeded():
    """Whether a weight looks never loaded is judged by its statistics."""
    mx.random.seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.gain = 1.0

    def __call__(self, x):
        hidden = mx.tanh(self.up(self.norm(x)))
        return x + self.gain * self.down(hidden)


class Net(nn.Module):
    def __init__(self, depth=2, block=Block):
        super().__init__()
        self.blocks = [block() for _ in range(depth)]

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def twins(port=Net, reference=Net):
    reference, port = reference(), port()
    port.update(copy.deepcopy(reference.parameters()))
    return port.eval(), reference.eval()


def to_bfloat16(port, reference):
    """Without biases, which older MLX cannot add to a narrow product on the CPU."""
    for module in port.modules() + reference.modules():
        module.pop("bias", None)
    port.set_dtype(mx.bfloat16)


def with_block(call):
    block = type("Block", (Block,), {"__call__": call})
    return lambda: Net(block=block)


def claims(port, reference, *args, **options):
    report = mlxnan.compare(port, reference, args or (X,), **options)
    assert report.found == bool(report.comparison.mistakes)
    return {mistake.module: mistake.claim() for mistake in report.comparison.mistakes}


def test_a_model_agrees_with_itself():
    model = Net()
    report = mlxnan.compare(model, model, (X,))
    assert not report.found and report.origin is None and report.comparison.error == 0
    assert len(report.comparison.layers) == len(model.modules())


def test_the_report_has_the_line_and_both_values():
    port, reference = twins()
    up = port.blocks[1].up
    up.weight = up.weight.T
    report = mlxnan.compare(port, reference, (X,))
    origin, (mistake,) = report.origin, report.comparison.mistakes
    assert (origin.kind, origin.module, origin.op) == ("wrong", "blocks.1.up", "Linear")
    assert source_of(origin) == "hidden = mx.tanh(self.up(self.norm(x)))"
    x = reference.blocks[1].norm(reference.blocks[0](X))
    for value, module in (origin.value, up), (mistake.expected, reference.blocks[1].up):
        assert float(value) == pytest.approx(module(x)[origin.index].item(), rel=1e-4)
    assert f"is {origin.value} at" in str(report) and mistake.mended < 1e-6


@pytest.mark.parametrize(
    "spoil, claim",
    [
        (lambda w: w * 0, "its weight looks never loaded"),
        (lambda w: w * 0.5, "its weight is 0.5 times what it should be"),
        (lambda w: w - 1, "its weight is off by -1"),
        (lambda w: w[::-1], "its weight has the right values in another order"),
        (lambda w: w.astype(mx.bfloat16).astype(w.dtype), "its weight was rounded to bfloat16"),
        (lambda w: w + 0.1 * w[::-1], "its weight differs by 10%"),
        (lambda w: w.at[0, 0].add(mx.nan), "its weight holds NaN or Inf"),
    ],
)
def test_what_is_wrong_with_a_weight(spoil, claim):
    port, reference = twins()
    port.blocks[0].down.weight = spoil(port.blocks[0].down.weight)
    assert claims(port, reference) == {"blocks.0.down": claim}


def test_a_norm_that_adds_one_to_its_weight_only_in_the_reference():
    class Centred(nn.RMSNorm):
        def __call__(self, x):
            return mx.fast.rms_norm(x, 1 + self.weight, self.eps)

    port, reference = nn.RMSNorm(64), Centred(64)
    port.weight = reference.weight = X[0, 0]
    assert claims(port, reference) == {"": "its weight is off by -1"}


@pytest.mark.parametrize(
    "call, claim",
    [
        (lambda m, x: m.down(mx.tanh(m.up(m.norm(x)))), "it does not add its input"),
        (lambda m, x: x + Block.__call__(m, x), "it adds its input once too often"),
        (lambda m, x: Block.__call__(m, x) - x / 4, "it adds 0.25 times its input too little"),
        (lambda m, x: 2 * Block.__call__(m, x), "its values are 2 times the reference's"),
        (lambda m, x: x + m.down(m.up(m.norm(x))), "it applies no activation where the refer"),
        (lambda m, x: x + m.down(mx.sin(m.up(m.norm(x)))), "the mistake is in its own lines"),
        (lambda m, x: Block.__call__(m, x) / (x > -2), "it gives NaN or Inf in float32"),
    ],
)
def test_a_parent_is_blamed_when_its_children_agree(call, claim):
    found = claims(*twins(with_block(call)))
    assert list(found) == ["blocks.0", "blocks.1"] and found["blocks.0"].startswith(claim)


def test_a_write_to_an_argument_still_reaches_the_caller():
    class Doubling(nn.Linear):
        def __call__(self, x):
            y = super().__call__(x)
            x *= 2
            return y

    def call(module, x):
        return module.up(x) + x

    port, reference = twins(with_block(call), with_block(call))
    object.__setattr__(port.blocks[1].up, "__class__", Doubling)
    assert list(claims(port, reference)) == ["blocks.1"]


def test_a_small_branch_of_a_large_residual_is_checked_in_bfloat16():
    port, reference = twins()
    port.blocks[0].down.weight *= 1.1
    to_bfloat16(port, reference)
    assert list(claims(port, reference, (20 * X).astype(mx.bfloat16))) == ["blocks.0.down"]


def test_a_scale_on_the_other_side_of_a_module_is_no_mistake():
    port, reference = twins()
    port.blocks[1].gain = 0.25
    port.blocks[1].down.update({k: 4 * x for k, x in port.blocks[1].down.parameters().items()})
    port.blocks[0].up.bias += 1
    report = mlxnan.compare(port, reference, (X,))
    assert [mistake.module for mistake in report.comparison.mistakes] == ["blocks.0.up"]
    assert report.comparison.equivalent == ("blocks.1.down", "blocks.1")


MODES = [{"bits": bits} for bits in (2, 3, 4, 6, 8)]
MODES.append(pytest.param({"bits": 4, "mode": "mxfp4"}, marks=needs_mlx("0.29", "mxfp4")))


@pytest.mark.parametrize("how", MODES, ids=str)
def test_quantization_is_no_finding_and_hides_no_wrong_weight(how):
    port, reference = twins()
    port.blocks[1].up.weight = port.blocks[1].up.weight.T
    nn.quantize(port, group_size=32, **how)
    assert claims(port, reference) == {"blocks.1.up": "its weight is transposed"}


def test_the_reference_may_be_the_quantized_one():
    port, reference = twins()
    nn.quantize(reference, group_size=32, bits=4)
    assert claims(port, reference) == {}
    port.blocks[0].up.weight *= 2
    assert list(claims(port, reference)) == ["blocks.0.up"]


@pytest.mark.parametrize("seed", range(3))
def test_rounding_that_picks_another_expert_is_no_finding(seed):
    def route(module, x):
        best = mx.argmax(1 + 0.05 * module.up(x)[..., :4], -1)
        return module.down(x * (best[..., None] - 1.5).astype(x.dtype))

    port, reference = twins(with_block(route), with_block(route))
    to_bfloat16(port, reference)
    report = mlxnan.compare(port, reference, (np.random.default_rng(seed).normal(size=(64, 64)),))
    assert not report.found and max(layer.own for layer in report.comparison.layers) > 0.1


def test_what_a_narrow_dtype_breaks_is_a_finding():
    def call(module, x):
        return (x + 300) - 300

    port, reference = twins(with_block(call), with_block(call))
    port.set_dtype(mx.bfloat16)
    assert claims(port, reference, np.array(X))["blocks.0"] == "it needs more than bfloat16"


def test_a_top_k_may_come_in_another_order():
    class Router(nn.Module):
        def __call__(self, x):
            best = mx.argsort(x)[..., -3:][..., :: self.step]
            return best, mx.take_along_axis(x, best, -1)

    class Mixture(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.router = Router()
            self.router.step = step

        def __call__(self, x):
            best, scores = self.router(x)
            return (best * scores).sum(-1)

    comparison = mlxnan.compare(Mixture(1), Mixture(-1), (X,)).comparison
    assert not comparison.mistakes and not comparison.equivalent


def renamed(model):
    """Return a port of `Net` in which no module has its name."""

    class Layer(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.ln, self.fc1, self.fc2 = map(copy.deepcopy, (block.norm, block.up, block.down))

        def __call__(self, x):
            return x + self.fc2(mx.tanh(self.fc1(self.ln(x))))

    return nn.Sequential(*map(Layer, model.blocks))


def test_modules_with_other_names_are_paired_though_no_weight_was_loaded():
    port, reference = renamed(Net()), Net()
    mistakes = mlxnan.compare(port, reference, (X,)).comparison.mistakes
    assert {mistake.module: mistake.reference for mistake in mistakes} == {
        f"layers.{i}.{own}": f"blocks.{i}.{other}"
        for i in range(2)
        for own, other in [("fc1", "up"), ("fc2", "down")]
    }
    assert all(cause.kind == "unloaded" for each in mistakes for cause in each.causes)


def test_names_override_the_pairing():
    reference = Net()
    port = renamed(reference)
    first = port.layers[0]
    first.fc1, first.fc2 = first.fc2, first.fc1
    names = {"layers.*": "blocks.*", "layers.*.fc1": "blocks.*.up", "layers.*.fc2": "blocks.*.down"}
    assert list(claims(port, reference)) == ["layers.0"]
    assert list(claims(port, reference, names=names)) == ["layers.0.fc1", "layers.0.fc2"]
    report = mlxnan.compare(port, reference, (X,), names=names | {"layers.0": None})
    assert [path for path in report.comparison.unpaired if path.startswith("layers.0")]


@dataclass(frozen=True)
class Output:
    hidden: mx.array
    extra: dict


def test_records_and_further_outputs_are_compared():
    class Wrapped(Net):
        def __call__(self, x):
            return Output(super().__call__(x), {"mean": self.factor * x.mean(-1)})

    port, reference = twins(Wrapped, Wrapped)
    port.factor = reference.factor = 1
    assert claims(port, reference) == {}
    port.factor = 3
    assert list(claims(port, reference)) == [""]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def __call__(self, x, attention_mask=None):
        return self.function(x)


def test_a_loss_beside_the_main_output_is_compared():
    reference = Function(lambda x: (x, mx.square(x).mean()))
    assert list(claims(Function(lambda x: (x, mx.square(x).sum())), reference)) == [""]
    assert claims(Function(lambda x: (x, mx.square(x).sum() / x.size)), reference) == {}
    assert claims(Function(lambda x: (x, x.sum(), mx.square(x).mean())), reference) == {}


def test_indices_for_values_are_not_called_nan():
    indices, values = Function(lambda x: x.argmax(-1)), Function(lambda x: x.max(-1))
    assert claims(indices, values) == {"": "it gives uint32 where the reference gives floats"}
    assert claims(values, indices) == {"": "it gives float32 where the reference gives integers"}


def test_padded_tokens_hide_no_cause_and_are_never_the_element_shown():
    mask = mx.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    port = Function(lambda x: mx.where(mask[..., None], 2 * x, 99))
    report = mlxnan.compare(port, Function(lambda x: x), (X,), {"attention_mask": mask})
    assert report.headline.endswith("its values are 2 times the reference's")
    assert mask[report.origin.index[:2]] == 1
    port = Function(lambda x: x[:, ::-1])
    report = mlxnan.compare(port, Function(lambda x: x), (X,), {"attention_mask": mask})
    assert report.headline.endswith("the right values in another order")


@pytest.mark.parametrize("outlier", [1.0, 1e5])
def test_an_outlier_does_not_make_the_rounding_of_a_small_value_a_finding(outlier):
    x = mx.array([[outlier, 3, 2, 1e-6]])
    port = Function(lambda x: (x + 1) - 1)
    assert claims(port, Function(lambda x: x), x) == {}


def test_an_output_of_another_shape():
    port, reference = twins(type("Last", (Net,), {"__call__": lambda m, x: Net.__call__(m, x)[0]}))
    assert claims(port, reference) == {
        "": "it has the shape [5, 64] for the reference's [2, 5, 64]"
    }


def test_padding_before_a_convolution_is_no_mistake():
    class Padded(nn.Module):
        def __init__(self, inside):
            super().__init__()
            self.conv, self.head = nn.Conv1d(64, 8, 3, padding=inside), nn.Linear(8, 8)

        def __call__(self, x):
            outside = 1 - self.conv.padding
            return self.head(self.conv(mx.pad(x, [(0, 0), (outside, outside), (0, 0)])))

    port, reference = twins(lambda: Padded(0), lambda: Padded(1))
    assert claims(port, reference) == {}
    port.head.bias += 1
    assert list(claims(port, reference)) == ["head"]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.up = nn.BatchNorm(64), nn.Dropout(0.5), nn.Linear(64, 64)
        self.steps, self.seen, self.calls = mx.array(0), [], 0
        self.fused = mx.compile(lambda x: self.up(x))

    def __call__(self, x, cache):
        self.steps += 1
        self.calls += 1
        self.seen.append(x)
        cache.append(x)
        x += len(cache)
        return self.fused(self.drop(self.norm(x)))


@pytest.mark.parametrize("dropout", [True, False])
def test_neither_model_nor_the_arguments_nor_the_random_stream_change(dropout):
    models = twins(Stateful, Stateful)
    models[0].up.weight = models[0].up.weight.T
    for model in models:
        model.train().drop.train(dropout)
    x, cache = mx.array(X), []

    def state():
        modules = [each for model in models for each in model.modules()]
        attributes = [
            (type(each), dict(vars(each)), list(map(id, each.values()))) for each in modules
        ]
        return bits((models, x, cache, compat.random_key())), attributes, compile_is_disabled()

    before = state()
    assert claims(*models, x, cache) == {"up": "its weight is transposed"}
    assert state() == before


def test_noise_in_the_reference_is_not_judged():
    def noisy(key):
        return with_block(lambda m, x: Block.__call__(m, x) + mx.random.normal(x.shape, key=key))

    report = mlxnan.compare(*twins(noisy(mx.random.key(1)), noisy(None)), (X,))
    assert not report.found and "random numbers there: blocks.*." in report.notes[0]


def test_a_module_under_vmap_is_judged_with_its_caller():
    port, reference = twins(with_block(lambda m, x: x + m.down(mx.tanh(mx.vmap(m.up)(m.norm(x))))))
    assert claims(port, reference) == {}
    port.blocks[0].up.bias += 1
    assert list(claims(port, reference)) == ["blocks.0"]


def test_a_module_that_only_the_port_calls_in_a_loop():
    def call(module, x):
        rows = [module.up(row) for row in module.norm(x)]
        return x + module.down(mx.tanh(mx.stack(rows)))

    port, reference = twins(with_block(call))
    assert claims(port, reference) == {}
    port.blocks[0].up.weight *= 2
    assert claims(port, reference) == {"blocks.0.up": "its weight is 2 times what it should be"}


def test_a_port_that_cannot_take_other_arrays_is_still_checked_to_its_end():
    class Keeping(nn.Linear):
        def __call__(self, x):
            self.last = super().__call__(x)
            return self.last

    def call(module, x):
        hidden = module.up(module.norm(x))
        assert hidden is module.up.last
        return x + module.down(mx.tanh(hidden))

    port, reference = twins(with_block(call))
    for block in port.blocks:
        object.__setattr__(block.up, "__class__", Keeping)
    port.blocks[1].down.bias += 1
    assert list(claims(port, reference)) == ["blocks.1.down"]


def test_a_mistake_inside_a_module_whose_output_has_no_counterpart():
    class Halving(Net):
        def __call__(self, x):
            return self.blocks[0](x)[:, :2]

    port, reference = twins(Halving, Halving)
    inside = with_block(lambda m, x: Block.__call__(m, x)[:, :2])().blocks[0]
    reference.blocks[0] = inside.update(reference.blocks[0].parameters())
    port.blocks[0].down.weight *= 2
    assert list(claims(port, reference)) == ["blocks.0.down"]


def test_inside_watch():
    port, reference = twins()
    port.blocks[0].up.bias *= mx.nan
    with mlxnan.watch():
        assert list(claims(port, reference)) == ["blocks.0.up"]


def test_an_error_of_either_model_is_raised_as_it_is():
    def fail(module, x):
        raise KeyError("of the model")

    port, reference = twins(with_block(fail))
    for models in (port, reference), (reference, port):
        with pytest.raises(KeyError, match="of the model"):
            mlxnan.compare(*models, (X,))
    assert type(port.blocks[0].up) is nn.Linear and not compile_is_disabled()


@pytest.mark.parametrize(
    "changes, kind, text",
    [
        ({"model": abs}, TypeError, "model must be an mlx.nn.Module"),
        ({"reference": "gpt2"}, TypeError, "and got str"),
        ({"reference": nn.Module()}, TypeError, "reference cannot be called"),
        ({"args": X}, TypeError, "args must be a tuple"),
        ({"kwargs": [1]}, TypeError, "kwargs must be a mapping"),
        ({"kwargs": {"mask": 1}}, TypeError, "neither model takes the keyword argument 'mask'"),
        ({"names": ["blocks"]}, TypeError, "names must map"),
        ({"names": {"block.0": "blocks.0"}}, ValueError, 'model has no .* mean "blocks.0"'),
        ({"names": {"blocks.0": "blocks.7"}}, ValueError, "reference has no such module"),
        ({"names": {"blocks.*": "blocks.0"}}, ValueError, "another number of"),
        ({"model": nn.Sequential(lambda x: None)}, ValueError, "the model returns no array"),
    ],
)
def test_bad_input(changes, kind, text):
    with pytest.raises(kind, match=text):
        mlxnan.compare(**{"model": Net(), "reference": Net(), "args": (X,)} | changes)


@pytest.mark.parametrize("depth", [2, 12])
def test_the_views(depth):
    port, reference = twins(lambda: Net(depth), lambda: Net(depth))
    for block in port.blocks:
        block.down.weight = block.down.weight.T
    port.blocks[1].up.bias *= mx.inf
    report = mlxnan.compare(port, reference, (X,))
    lines = str(report).splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 80
    assert f"blocks.0.down and {depth - 1} like it" in str(report)
    assert report.text(verbose=True).count("(differs)") == depth + 1

    written = json.loads(json.dumps(report.to_dict(), allow_nan=False))["comparison"]
    mistake = written["mistakes"][0]
    fields = {*written, *mistake, *mistake["causes"][0], *mistake["seen"], *written["layers"][0]}
    reference_page = (ROOT / "docs/reference/report.md").read_text(encoding="utf-8")
    section = reference_page.partition("### Comparison")[2]
    assert [field for field in fields if field not in section] == []

    page = Document(report.html())
    assert "Error by layer" in page.texts("h2")
    assert {layer["module"] or "Net" for layer in written["layers"]} <= set(page.texts("code"))
    assert len(page.find("circle.nan" if depth > 2 else "rect.nan")) == depth + 1


def test_pytorch_is_not_imported():
    source = """
import sys, mlx.core as mx, mlx.nn as nn, mlxnan
print(mlxnan.compare(nn.Linear(2, 2), nn.Linear(2, 2), (mx.ones(2),)).found, "torch" in sys.modules)
"""
    done = python(ROOT, "-c", source)
    assert done.stdout == "True False\n", done.stderr
