"""Ports of transformers' own models: each mistake is named, and a right port raises nothing."""

import copy
import functools
import re
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support import ON_GPU, python

import mlxnan

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("mlx_lm")

from porting import ports  # noqa: E402
from porting.ports import bert, llama, resnet, whisper  # noqa: E402

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def seeded():
    """Whether a weight looks never loaded is judged by its statistics."""
    mx.random.seed(0)


def at(port, path):
    return dict(port.named_modules())[path]


def change(name, function):
    return lambda module: setattr(module, name, function(getattr(module, name)))


def put(name, value):
    return lambda module: setattr(module, name, value)


def method(name, function):
    def edit(module):
        kind = type(module)
        object.__setattr__(module, "__class__", type(kind.__name__, (kind,), {name: function}))

    return edit


def unloaded(module):
    module.weight = nn.Linear(*module.weight.shape[::-1]).weight


def new_statistics(module):
    module.running_mean, module.running_var = 0 * module.weight, mx.ones_like(module.weight)


def swap_gate_and_up(mlp):
    mlp.gate_proj.weight, mlp.up_proj.weight = mlp.up_proj.weight, mlp.gate_proj.weight


def no_residual(self, x, mask=None, cache=None):
    h = x + self.self_attn(self.input_layernorm(x), mask, cache)
    return self.mlp(self.post_attention_layernorm(h))


def gelu_gate(self, x):
    return self.down_proj(nn.gelu(self.gate_proj(x)) * self.up_proj(x))


def no_last_relu(self, x):
    return self.b(nn.relu(self.a(x))) + self.skip(x)


def from_torch_by_reshape(weight):
    return mx.moveaxis(weight, -1, 1).reshape(weight.shape)


def interleaved(weight):
    return weight.reshape(-1, 2, 8, 64).swapaxes(1, 2).reshape(weight.shape)


L = "model.layers.1"
A, M = f"{L}.self_attn", f"{L}.mlp"
# The module to spoil and how, and the cause.
LLAMA = {
    "transposed": (f"{A}.o_proj", change("weight", mx.transpose), "is transposed"),
    "never loaded": (f"{M}.down_proj", unloaded, "weight looks never loaded"),
    "norm off by one": ("model.norm", change("weight", lambda w: w + 1), "off by +1"),
    "scale": (A, put("scale", 0.125), "0.125 and should be 0.25"),
    "rope style": (f"{A}.rope", put("traditional", True), "traditional is True"),
    "rope base": (f"{A}.rope", put("base", 5e5), "should be 10000"),
    "rows permuted": (f"{A}.q_proj", change("weight", interleaved), "another order"),
    "residual": (L, method("__call__", no_residual), "does not add the input of post_"),
    "gate": (M, method("__call__", gelu_gate), "gelu where the reference applies silu"),
    "embedding scale": ("model.embed_tokens", change("weight", lambda w: 8 * w), "8 times"),
}
BERT = {
    "epsilon": ("ln", put("eps", 1e-5), "eps is 1e-05 and should be 1e-12"),
    "approximate gelu": ("blocks.1", put("act", nn.gelu_approx), "gelu_approx where"),
    "bias left out": ("blocks.0.up", lambda m: m.pop("bias"), "lacks the reference's bias"),
    "dropout": ("blocks.1.drop", nn.Module.train, "in training mode"),
    "heads": ("blocks.0.attn", method("join", lambda _, x: x.reshape(2, 7, 64)), "another order"),
    "positions": ("", put("first", 1), "off by +1"),
    "unloaded, other name": ("blocks.1.attn.k", unloaded, "never loaded"),
    "scale, other name": ("blocks.1.attn", put("scale", 1.0), "1 and should be 0.25"),
}
RESNET = {
    "kernel reshaped": ("blocks.1.a.conv", change("weight", from_torch_by_reshape), "reshaped"),
    "kernel transposed": ("stem.conv", change("weight", lambda w: w.swapaxes(1, 2)), "transposed"),
    "kernel flipped": ("blocks.0.b.conv", change("weight", lambda w: w[:, ::-1, ::-1]), "flipped"),
    "padding": ("stem.conv", put("padding", (0, 0)), "(0, 0) and should be (3, 3)"),
    "stride": ("blocks.1.a.conv", put("stride", (1, 1)), "(1, 1) and should be (2, 2)"),
    "statistics": ("blocks.0.a.bn", new_statistics, "running_mean looks never loaded"),
    "batch norm mode": ("blocks.1.b.bn", nn.Module.train, "in training mode"),
    "batch norm epsilon": ("stem.bn", put("eps", 1e-3), "should be 1e-05"),
    "relu left out": ("blocks.0", method("__call__", no_last_relu), "reference applies relu"),
}
WHISPER = {
    "bias unloaded": ("encoder.layers.0.fc1", change("bias", mx.zeros_like), "bias looks never"),
    "1-d padding": ("encoder.conv2", put("padding", 0), "padding is 0 and should be 1"),
    "table unloaded": ("decoder", change("positions", mx.zeros_like), "positions looks never"),
}
BY_PORT = {llama: LLAMA, bert: BERT, resnet: RESNET, whisper: WHISPER}
MISTAKES = {name: (make, *rest) for make, each in BY_PORT.items() for name, rest in each.items()}
WITHIN_BFLOAT16 = {"epsilon", "approximate gelu", "batch norm epsilon", "rope base"}


def compare(port, reference, args, kwargs):
    return mlxnan.compare(port, reference, args, kwargs)


def blamed(report):
    return [mistake.module for mistake in report.comparison.mistakes]


def narrowed(port, precision):
    port.set_dtype(getattr(mx, "bfloat16" if precision == "4 bits" else precision))
    if precision == "4 bits":
        nn.quantize(port, group_size=32, bits=4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_with_its_cause(name, precision):
    make, path, spoil, cause = MISTAKES[name]
    port, *rest = make()
    narrowed(port, precision)
    spoil(at(port, path))
    report = compare(port, *rest)
    if precision == "float32" or name not in WITHIN_BFLOAT16:
        assert blamed(report) == [path], str(report)
        assert (report.origin.kind, report.origin.module) == ("wrong", path or None)
    else:
        assert not report.found
    if precision == "float32":
        assert cause in report.headline, str(report)
    assert len(str(report).splitlines()) <= 30


@pytest.mark.parametrize("name", ["transposed", "never loaded", "scale", "unloaded, other name"])
def test_a_mistake_is_named_in_4_bits(name):
    make, path, spoil, cause = MISTAKES[name]
    port, *rest = make()
    spoil(at(port, path))
    narrowed(port, "4 bits")
    report = compare(port, *rest)
    assert blamed(report) == [path] and cause in report.headline, str(report)


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16", "4 bits"])
@pytest.mark.parametrize("make", [llama, functools.partial(llama, True), bert, resnet, whisper])
def test_a_right_port_raises_nothing_and_gets_its_error_by_layer(make, precision):
    port, *rest = make()
    narrowed(port, precision)
    report = compare(port, *rest)
    assert not report.found and not report.notes, str(report)
    layers = {layer.module: layer for layer in report.comparison.layers}
    assert {path for path, module in port.named_modules() if "weight" in module} <= set(layers)
    low, high = {"float32": (0, 1e-5), "4 bits": (0.02, 0.2)}.get(precision, (1e-4, 0.02))
    assert low < max(layer.own for layer in layers.values()) < high
    assert layers[""].total == report.comparison.error > 0


@pytest.mark.parametrize("make", [llama, bert, resnet, whisper])
def test_the_reference_may_be_the_narrow_one(make):
    port, reference, *rest = make()
    assert not compare(port, copy.deepcopy(reference).bfloat16(), *rest).found


@pytest.mark.parametrize(
    "names",
    [
        ["embedding scale", "scale", "transposed", "never loaded", "norm off by one"],
        ["epsilon", "heads", "bias left out", "unloaded, other name", "approximate gelu"],
        ["kernel transposed", "statistics", "kernel flipped", "stride", "batch norm mode"],
    ],
)
def test_one_mistake_does_not_hide_the_next(names):
    port, *rest = MISTAKES[names[0]][0]()
    for name in names:
        MISTAKES[name][2](at(port, MISTAKES[name][1]))
    mistakes = compare(port, *rest).comparison.mistakes
    assert [each.module for each in mistakes] == [MISTAKES[name][1] for name in names]
    assert all(MISTAKES[x][3] in each.claim() for x, each in zip(names, mistakes, strict=True))


def test_swapped_weights_name_each_other():
    port, *rest = llama()
    swap_gate_and_up(at(port, f"{L}.mlp"))
    gate, up = compare(port, *rest).comparison.mistakes
    assert gate.claim() == f"its weight is the reference's {L}.mlp.up_proj.weight"
    assert up.claim() == f"its weight is the reference's {L}.mlp.gate_proj.weight"


def test_a_tied_embedding_is_one_mistake():
    port, *rest = llama(tied=True)
    port.model.embed_tokens.weight = nn.Embedding(96, 64).weight
    report = compare(port, *rest)
    assert blamed(report) == ["model.embed_tokens"] and "never loaded" in report.headline


def test_a_missing_causal_mask():
    port, *rest = whisper()
    port.decoder.mask = None
    report = compare(port, *rest)
    assert blamed(report) == ["decoder.layers.0.self_attn"] and "causal" in report.headline


def test_a_parents_own_line_is_shown():
    port, *rest = bert()
    port.blocks[0].act = mx.sin
    report = compare(port, *rest)
    assert report.headline == "blocks.0 differs from the reference: the mistake is in its own lines"
    assert "self.act(self.up(x))" in report.origin.frame.text()


@pytest.mark.parametrize("precision", ["float32", "4 bits"])
def test_permuted_rows_with_the_other_rope_are_right(precision):
    port, *rest = llama()
    for layer in port.layers:
        layer.self_attn.rope.traditional = True
        for projection in layer.self_attn.q_proj, layer.self_attn.k_proj:
            projection.weight = interleaved(projection.weight)
    unloaded(port.layers[0].mlp.up_proj)
    narrowed(port, precision)
    report = compare(port, *rest)
    assert blamed(report) == ["model.layers.0.mlp.up_proj"]
    assert f"{L}.self_attn.q_proj" in report.comparison.equivalent


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_folded_batch_norm_is_right(precision):
    port, *rest = resnet()
    for _, module in port.named_modules():
        if isinstance(module, ports.ConvNorm):
            scale = module.bn.weight * mx.rsqrt(module.bn.running_var + module.bn.eps)
            module.conv.weight = module.conv.weight * scale[:, None, None, None]
            module.conv.bias = module.bn.bias - module.bn.running_mean * scale
            module.bn = nn.Identity()
    narrowed(port, precision)
    report = compare(port, *rest)
    assert not report.found, str(report)


def test_what_padded_tokens_hold_does_not_count():
    def zero_the_padding(self, x, mask):
        return ports.BertLayer.__call__(self, x, mask) * mask[:, 0, 0, :, None]

    port, *rest = bert()
    method("__call__", zero_the_padding)(port.blocks[0])
    assert not compare(port, *rest).found


@pytest.mark.parametrize("convert", [mx.array, torch.tensor, np.array])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("size", [3, 12])
def test_an_image_may_come_in_any_form(convert, order, size):
    port, reference, _, _ = resnet()
    image = np.random.default_rng(0).standard_normal((2, 3, size, size)).transpose(order)
    report = mlxnan.compare(port, reference, (convert(image.astype(np.float32)),))
    assert not report.found and report.comparison.error < 1e-5


def test_a_tokenizers_output_suits_a_model_that_takes_only_ids():
    port, reference, (ids,), _ = llama()
    batch = {"input_ids": torch.tensor(ids), "attention_mask": torch.ones(ids.shape).long()}
    report = mlxnan.compare(port, reference, kwargs=transformers.BatchEncoding(batch))
    assert not report.found
    assert report.notes == ("The model takes no attention_mask, and ran without it.",)


@pytest.mark.parametrize("make", [bert, resnet])
def test_a_reference_in_training_mode_is_left_as_it_was(make):
    port, reference, *rest = make()
    port.train()
    reference = copy.deepcopy(reference).train()
    before, random = copy.deepcopy(reference.state_dict()), torch.get_rng_state()
    report = compare(port, reference, *rest)
    assert not report.found, str(report)
    assert bool(report.notes) == (make is bert)  # which has dropout
    assert all(torch.equal(x, before[key]) for key, x in reference.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())
    for module in reference.modules():
        assert module.training and not module._forward_hooks and not module._forward_pre_hooks


def test_the_models_in_the_wrong_order():
    port, reference, args, _ = llama()
    with pytest.raises(TypeError, match="The reference comes second"):
        mlxnan.compare(reference, port, args)


@pytest.mark.slow
def test_the_recipe_prints_what_the_guide_shows_and_agrees_with_its_fix():
    def masked(text):
        return re.sub(r"-?\d[\d.e-]*", "#", " ".join(text.split()))

    guide = (ROOT / "docs/guides/porting.md").read_text(encoding="utf-8")
    wrong, right = re.findall(r"```text\n(.*?)```", guide, flags=re.S)
    for shown, options in (wrong, []), (right, ["--fix"]):
        done = python(ROOT, "examples/porting/gpt2.py", *options)
        assert done.returncode == (0 if options else 1), done.stderr
        if sys.version_info >= (3, 11) and not ON_GPU:
            assert masked(shown.partition("  Largest")[0]) in masked(done.stdout)
