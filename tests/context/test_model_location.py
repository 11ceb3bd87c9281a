"""A report names the layer, weight, expert, step, row and token, in hand-written models."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support import explain

import mlxnan
from mlxnan.report.sections.model_location import ModelLocation

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk = nn.Linear(8, 8, bias=False)

    def __call__(self, x):
        heads = self.qk(x).reshape(*x.shape[:2], 4, 2).transpose(0, 2, 1, 3)
        weights = mx.softmax(heads @ heads.swapaxes(-1, -2), axis=-1)
        return x + (weights @ heads).transpose(0, 2, 1, 3).reshape(x.shape)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(10, 8), nn.Embedding(64, 8)
        self.blocks = [Attention(), Attention()]

    def __call__(self, tokens):
        x = self.words(tokens) + self.places(mx.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return x


TOKENS = mx.array([[1, 2, 3, 4], [1, 2, 9, 4], [4, 3, 2, 1], [5, 5, 5, 5]])


def test_an_overflow_among_as_many_heads_as_tokens_is_placed_at_its_token():
    model = Encoder()
    model.words.weight[9] *= 1e4
    model.set_dtype(mx.float16)
    report = explain(model, TOKENS)
    assert report.origin.shape == (4, 4, 4, 4)
    assert report.terms == ModelLocation(layer=0, row=1, position=2, token=9)
    assert "Model   layer 0; row 1, position 2 (token id 9)" in str(report)


def test_a_bad_weight_has_a_token_only_if_just_one_meets_it():
    model = Encoder()
    model.blocks[1].qk.weight[3, 3] = mx.nan
    assert explain(model, TOKENS).terms == ModelLocation(layer=1, weight="blocks.1.qk.weight")
    model.words.weight[9, 0] = mx.nan
    assert explain(model, TOKENS).terms == ModelLocation(
        weight="words.weight", row=1, position=2, token=9
    )


def test_no_token_is_named_where_most_of_them_fail():
    model = Encoder()
    assert explain(lambda tokens: mx.sqrt(model(tokens)), TOKENS).terms is None


def test_a_loss_over_flattened_tokens():
    model = Encoder()

    def loss(tokens, counts):
        return (model(tokens).reshape(-1, 8) / counts.reshape(-1, 1)).sum()

    terms = explain(loss, TOKENS, mx.where(TOKENS == 9, 0.0, 1.0)).terms
    assert (terms.row, terms.position, terms.token) == (1, 2, 9)


@pytest.mark.parametrize("compiled", [True, False])
def test_the_step_and_the_weight_that_an_optimizer_spoils(compiled):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 2, bias=False))
    model.layers[0].freeze()
    optimizer = optim.Adam(1e-3, eps=0.0, betas=[0.9, 0.0])
    state = [model.state, optimizer.state]
    optimizer.init(model.trainable_parameters())

    def step(x, scale):
        optimizer.update(model, nn.value_and_grad(model, lambda: (model(x) * scale).sum())()[1])

    with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch():
        step = mx.compile(step, state, state) if compiled else step
        for scale in (1.0, 1.0, 0.0):
            step(mx.ones((5, 4)), mx.array(scale))
            mx.eval(state)
    assert caught.value.report.terms == ModelLocation(layer=1, weight="layers.1.weight", step=3)


def test_an_update_has_no_token_though_its_weight_has_as_many_rows_as_there_are_tokens():
    model, optimizer = nn.Embedding(16, 8), optim.Adam(1e-3, eps=0.0)

    def step(tokens):
        optimizer.update(model, nn.value_and_grad(model, lambda: model(tokens).sum())()[1])

    assert explain(step, TOKENS).terms == ModelLocation(weight="weight", step=1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = [nn.Sequential(nn.Linear(4, 4)) for _ in range(3)]

    def __call__(self, x):
        return sum(expert(x) for expert in self.experts)


def test_an_expert_that_is_a_module_of_its_own():
    model = nn.Sequential(nn.Identity(), Experts())
    model.layers[1].experts[2].layers[0].weight[:] = 3e38
    terms = explain(model, mx.ones((2, 4))).terms
    assert terms == ModelLocation(layer=1, expert=2, weight="layers.1.experts.2.layers.0.weight")


def test_an_id_or_a_label_out_of_range():
    def terms(function):
        with pytest.raises(mlxnan.NonFiniteError) as caught, mlxnan.watch(strict=True):
            mx.eval(function())
        return caught.value.report.terms

    model, at = Encoder(), {"row": 1, "position": 2}
    assert terms(lambda: model(TOKENS + 1)) == ModelLocation(**at, token=10)
    assert terms(lambda: nn.losses.cross_entropy(model(TOKENS), TOKENS)) == ModelLocation(
        **at, token=9
    )
    assert terms(lambda: mx.ones((4, 4))[TOKENS]) is None


def test_a_weight_goes_by_its_key_in_a_checkpoint_and_is_no_batch(tmp_path):
    path, weight = str(tmp_path / "model.safetensors"), mx.ones((4, 4))
    weight[2, 1] = 1e5
    mx.save_safetensors(path, {"blocks.3.up.weight": weight, "x": weight})
    cast = explain(lambda: mx.load(path)["blocks.3.up.weight"].astype(mx.float16) * 2)
    assert (cast.terms, cast.batch) == (ModelLocation(layer=3, weight="blocks.3.up.weight"), None)
    data = explain(lambda: mx.load(path)["x"].astype(mx.float16) * 2)
    assert (data.terms, data.batch.alone) == (None, (2,))


def test_a_wrapper_is_no_part_of_a_loaded_weight_s_name(tmp_path):
    path, model = str(tmp_path / "model.safetensors"), nn.Sequential(Adapted())
    mx.save_safetensors(path, {"layers.0.weight": mx.full((4, 4), mx.nan)})

    def run():
        model.layers[0].base.weight = mx.load(path)["layers.0.weight"]
        return model(mx.ones((1, 4)))

    report = explain(run)
    assert report.origin.input == report.terms.weight == "layers.0.weight"


def test_plain_arrays_have_no_terms():
    assert explain(lambda x: mx.sqrt(x), -mx.ones((2, 2))).to_dict()["terms"] is None


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(4, 4)
        self.base.bias = mx.zeros(4)
        self.a, self.b = mx.random.normal((4, 2)), mx.zeros((2, 4))

    def __call__(self, x):
        return self.base(x) + x @ self.a @ self.b


def zero_weights(model, x):
    def unit_vectors(x):
        y = model(x)
        return y / mx.linalg.norm(y, axis=-1, keepdims=True)

    report = explain(unit_vectors, x)
    assert report.origin.op == "divide"
    return list(report.terms.zero_weights) if report.terms else []


def test_a_weight_that_a_lenient_load_left_at_zero_is_named_among_those_meant_to_be():
    model = nn.Sequential(Adapted(), nn.RMSNorm(4), Adapted())
    model.layers[1].weight = mx.zeros(4)
    model.load_weights([("layers.1.gamma", mx.ones(4))], strict=False)
    assert zero_weights(model, mx.random.normal((3, 4))) == ["layers.1.weight"]


def test_every_zero_weight_that_has_to_change_is_named():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model.apply(mx.zeros_like)
    assert zero_weights(model, mx.ones((3, 4))) == ["layers.0.weight", "layers.1.weight"]


def test_zeros_in_the_data_are_not_blamed_on_a_fresh_bias_or_adapter():
    x = mx.random.normal((3, 4))
    x[1] = 0
    assert zero_weights(nn.Sequential(Adapted(), nn.LayerNorm(4)), x) == []
    assert zero_weights(Adapted(), mx.zeros((3, 4))) == []


def test_the_text_names_a_zero_weight():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.variance = mx.zeros(4)

        def __call__(self, x):
            return x * mx.rsqrt(self.variance)

    report = explain(nn.Sequential(Scaled()), mx.ones((2, 4)))
    assert "Zeros   layers.0.variance is all zeros" in str(report)
    assert report.to_dict()["terms"]["zero_weights"] == ["layers.0.variance"]


def test_a_pruned_row_is_not_blamed_on_the_zero_correction_that_is_added_to_it():
    class Normalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.delta = mx.eye(4) * mx.arange(4)[:, None], mx.zeros((4, 4))

        def __call__(self, x):
            return x / mx.linalg.norm(self.weight + 2 * self.delta, axis=1)

    report = explain(Normalised(), mx.ones((2, 4)))
    assert report.origin.op == "divide" and "Zeros" not in str(report)
