"""The map names the kernels that MLX really builds, and the lines in each."""

import json
from collections import Counter
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support import needs_mlx, python, source_of, write

from mlxnan.fusion import description
from mlxnan.fusion.kernel_map import FUSED
from mlxnan.graph.dag import Dag
from mlxnan.graph.trees import arrays
from mlxnan.record import traces
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder


def mapped(function, *args, state=None, shapeless=False):
    """The map of one call, checked against the real call's own graph. Nothing is evaluated."""
    mx.eval(args, state or [])
    with recording(Recorder()):
        outputs = mx.compile(function, state, state, shapeless)(*args)
    built = set(Dag(arrays((outputs, state))).makers.values())
    kernels = description.kernels_of([traces.process_traces[-1]])
    assert Counter(k.name for k in kernels) == Counter(
        p.label for p in built if p.label.startswith(FUSED)
    )
    assert kernels and all(kernel.ops and all(op.frame for op in kernel.ops) for kernel in kernels)
    return kernels


def test_each_kernel_has_its_own_lines_forward_and_backward():
    def loss(x):
        first = mx.exp(mx.abs(x))
        second = mx.tanh(mx.cumsum(first))
        return mx.sin(second).sum()

    kernels = mapped(mx.value_and_grad(loss), mx.ones(3))
    forward = next(k for k in kernels if k.name == "CompiledAbsExp")
    assert [source_of(op) for op in forward.ops] == ["first = mx.exp(mx.abs(x))"] * 2
    backward = [{op.op for op in k.ops if op.phase == "backward"} for k in kernels]
    assert {"exp", "abs"} in backward and any({"sin", "tanh"} <= ops for ops in backward)


@pytest.mark.parametrize(
    "transform",
    [
        mx.vmap,
        lambda f: mx.vmap(mx.grad(f)),
        lambda f: mx.grad(lambda x: mx.grad(f)(x).sum()),
        lambda f: mx.grad(mx.checkpoint(f)),
        pytest.param(
            lambda f: lambda x: mx.jvp(f, [x], [x])[1], marks=needs_mlx("0.30.1", "a jvp of sum")
        ),
    ],
)
def test_transforms(transform):
    mapped(transform(lambda x: (mx.tanh(x * 2 + 1) * x).sum()), mx.ones((2, 3)))


def test_shapeless():
    (kernel,) = mapped(lambda x, y: mx.exp(x) * y + 1, mx.ones((2, 3)), mx.ones(3), shapeless=True)
    assert [op.op for op in kernel.ops] == ["exp", "multiply", "add"]


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_every_kernel_of_a_real_training_step(architecture):
    module = pytest.importorskip(f"mlx_lm.models.{architecture}")
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 32)
    counts = dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2)
    args = module.ModelArgs(model_type=architecture, rms_norm_eps=1e-5, **sizes, **counts)
    model = module.Model(args)
    optimizer = optim.AdamW(1e-3)
    optimizer.init(model.trainable_parameters())

    def step(tokens):
        def loss():
            return nn.losses.cross_entropy(model(tokens), tokens, reduction="mean")

        optimizer.update(model, nn.value_and_grad(model, loss)()[1])

    kernels = mapped(step, mx.ones((2, 5), mx.int32), state=[model.state, optimizer.state])
    ops = [op for kernel in kernels for op in kernel.ops]
    assert {"model.layers.0.input_layernorm", "model.layers.1.input_layernorm"} <= {
        op.module for op in ops if op.phase == "backward"
    }
    assert any("optimizer.update" in source_of(op) for op in ops)


def test_the_command_maps_a_healthy_program_and_one_with_nan(tmp_path):
    source = """
    import mlx.core as mx
    @mx.compile
    def level(x):
        return mx.log(mx.negative(x))
    print(level(mx.ones(2)).tolist())
    """
    script = write(tmp_path, source)
    done = python(tmp_path, "-m", "mlxnan", "kernels", "--json", "map.json", script)
    assert (done.returncode, done.stderr) == (0, "mlxnan: 1 fused kernel in 1 trace\n")
    assert done.stdout.splitlines() == [
        "[nan, nan]",
        "level(): 1 kernel",
        "  CompiledNegativeLog",
        "      program.py:4  negative, log",
    ]
    (kernel,) = json.loads(Path(tmp_path, "map.json").read_text())["kernels"]
    assert kernel["lines"] == [{"file": str(script), "line": 4}]
