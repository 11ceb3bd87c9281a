"""Tried fixes say what the same edit of the source really does."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_map
from support import explain

from mlxnan.core import progress


def fixes(function, *args):
    return {fix.change: fix for fix in explain(function, *args).fixes}


def test_guards_of_an_operand_and_how_far_they_move_the_results():
    tried = fixes(mx.grad(lambda x: mx.sqrt(x).sum()), mx.array([0.0, 1e-6]))
    assert all(fix.finite for fix in tried.values())
    # The slope at 2e-6 against that at 1e-6.
    assert tried["sqrt(x + 1e-06)"].moved == pytest.approx(1 - 0.5**0.5, rel=1e-3)
    assert tried["double where: sqrt(x) if x > 0, else 0"].moved == 0


def test_a_guard_that_does_not_help_says_so():
    tried = fixes(lambda x: mx.log(x), mx.array([-1.0, 2.0]))
    assert not tried["log(x + 1e-06)"].finite
    assert tried["log(maximum(x, 1e-06))"].finite


def test_no_fix_is_finite_while_a_second_fault_remains():
    report = explain(lambda x: mx.log(x) + mx.sqrt(x), mx.array([-1.0]))
    assert report.fixes and not any(fix.finite for fix in report.fixes)
    assert report.notes[0].startswith("sqrt at ")


def test_a_fix_gives_the_new_value_of_a_scalar_result():
    fix = fixes(lambda x: mx.log(x).sum(), mx.array([-1.0, 1.0]))["log(maximum(x, 1e-06))"]
    assert fix.value == pytest.approx(-13.8155)


def test_an_edit_applies_to_every_run_of_its_line():
    def function(x):
        return sum(mx.log(x - i) for i in range(3))

    assert fixes(function, mx.array([-1.0]))["log(maximum(x, 1e-06))"].finite


def test_an_edit_of_an_optimizer_applies_to_weights_at_every_depth():
    def update(weights):
        return optim.Adam(1e-3).apply_gradients(tree_map(mx.zeros_like, weights), weights)

    weight = mx.ones(2, mx.float16)
    report = explain(update, {"a": weight, "b": {"c": weight + 1}})
    assert report.why.endswith("The epsilon 1e-08 before it is 0 in float16.")
    assert next(fix for fix in report.fixes if fix.change == "a / (x + 0.001)").finite


def test_an_epsilon_is_not_called_lost_where_its_dtype_holds_it():
    x = mx.array([-0.25], mx.float16)
    assert "epsilon" not in explain(lambda x: 1 / (x + 0.25), x).why
    lost = explain(lambda x: mx.rsqrt(mx.maximum(x, 1e-12)), x).why
    assert lost.endswith("The epsilon 1e-12 before it is 0 in float16.")


def test_a_finite_mask():
    def attend(x):
        return mx.softmax(mx.where(x > 0, x, -mx.inf), axis=-1)

    x = mx.array([[1.0, -1.0], [-1.0, -1.0]])
    fix = fixes(attend, x)["-1e+09 in place of -inf"]
    assert (fix.finite, fix.moved) == (True, 0)
    assert fixes(attend, x.astype(mx.float16))["-10000 in place of -inf"].finite


class Norm(nn.Module):
    def __call__(self, x):
        return mx.square(x) / mx.square(x).sum()


def test_a_wider_dtype_for_the_op_and_for_its_module():
    x = mx.array([300.0, 10.0], mx.float16)
    tried = fixes(nn.Sequential(Norm()), x)
    assert not tried["square in float32, cast back"].finite
    wide = Norm()(x.astype(mx.float32))
    moved = (mx.abs(wide.astype(mx.float16) - wide).max() / wide.max()).item()
    fix = tried["layers.0 in float32, cast back"]
    assert (fix.finite, fix.reference, fix.moved) == (True, "float32", pytest.approx(moved))
    assert tried["everything in bfloat16"].finite


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm = nn.RMSNorm(4)
        self.wi, self.wo = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
        self.wi.weight, self.wo.weight = mx.eye(4) * 3, mx.eye(4) * gain

    def __call__(self, x):
        # On two lines, because Python 3.10 has no columns to tell the products apart by.
        hidden = self.wi(self.norm(x).astype(self.norm.weight.dtype))
        return x + self.wo(hidden)


def stack_of_blocks(*gains):
    mx.random.seed(0)
    model = nn.Sequential(*map(Block, gains), nn.RMSNorm(4))
    model.set_dtype(mx.float16)
    return model, mx.array([[1.0, 2.0, 1.5, 1.0]], mx.float16)


def test_one_part_and_the_residual_in_float32_in_every_layer():
    model, x = stack_of_blocks(1, 3e4, 3e4)
    tried = fixes(model, x)
    assert not tried["layers.*.wo in float32, cast back"].finite
    for block in model.layers[:-1]:
        block.wo.set_dtype(mx.float32)
    edited = model(x)
    model.set_dtype(mx.float32)
    exact = model(x.astype(mx.float32))
    moved = (mx.abs(edited - exact).max() / mx.abs(exact).max()).item()
    fix = tried["layers.*.wo and the residual in float32"]
    assert fix.finite and fix.moved == pytest.approx(moved, rel=0.01)


def test_a_residual_that_overflows_by_itself():
    assert fixes(*stack_of_blocks(1e4, 1e4, 1e4))["the residual in float32"].finite
    tried = fixes(*stack_of_blocks(1e4, 1e4, 3e4))
    assert not tried["the residual in float32"].finite
    assert tried["layers.*.wo and the residual in float32"].finite


def test_a_part_has_one_name_in_an_encoder_and_a_decoder():
    model = nn.Module()
    (model.encoder, x), (model.decoder, _) = stack_of_blocks(3e4), stack_of_blocks(3e4)
    tried = fixes(lambda x: model.decoder(model.encoder(x)), x)
    assert tried["*.wo and the residual in float32"].finite


def test_a_long_diagnosis_shows_progress_and_a_healthy_call_none(monkeypatch, capfd):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    explain(lambda x: mx.log(x), mx.array([0.0]))
    assert "at replay" not in capfd.readouterr().err
    explain(lambda x: mx.log(x), mx.array([-1.0]))
    shown = capfd.readouterr().err
    assert "searching for the origin" in shown and "trying fixes" in shown and "at replay" in shown


def test_float32_is_not_given_to_an_op_that_reads_bits():
    def function(x):
        return (x * 1000).sum() + (x + 1).view(mx.int16).sum()

    fix = fixes(function, mx.array([100.0], mx.float16))["everything in float32"]
    assert fix.value == 100_000 + mx.array(101, mx.float16).view(mx.int16).item()
