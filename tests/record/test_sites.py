"""Each node knows its source stack and its module."""

import linecache
import sys

import mlx.core as mx
import mlx.nn as nn

from mlxnan.graph.walk import walk
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder


def nodes_of(function):
    evaluations = []
    with recording(Recorder(evaluations.append)):
        mx.eval(function())
    return {node.op: node for node in walk(evaluations[-1].graph.nodes)}


def inner(x):
    return mx.sin(x) + mx.cos(x)


def test_stack_runs_outermost_first_without_our_own_frames():
    stack = nodes_of(lambda: mx.vmap(inner)(mx.ones(2)))["cos"].site.stack
    assert [frame.function for frame in stack[-3:]] == ["nodes_of", "<lambda>", "inner"]


def test_frame_has_columns_where_python_has_them():
    frame = nodes_of(lambda: inner(mx.ones(2)))["cos"].site.stack[-1]
    line = linecache.getline(frame.file, frame.line)
    expected = "mx.cos(x)" if sys.version_info >= (3, 11) else "    return mx.sin(x) + mx.cos(x)\n"
    assert line[frame.column : frame.end_column] == expected


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.proj, self.act = nn.Linear(2, 2, bias=act is None), act

    def __call__(self, x):
        return self.proj(x) if self.act is None else getattr(mx, self.act)(self.proj(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [Block("sin"), {"last": Block(None)}]

    def __call__(self, x):
        return mx.exp(self.layers[1]["last"](self.layers[0](x)))


def test_module_paths():
    model = Model()
    nodes = nodes_of(lambda: nn.value_and_grad(model, lambda x: model(x).sum())(mx.ones(2)))
    paths = {op: node.site.module.name() for op, node in nodes.items() if node.site.module}
    assert paths["sin"] == "layers.0"
    assert paths["addmm"] == "layers.1.last.proj"
    assert paths["exp"] == ""
    assert "array.sum" not in paths
    assert list(nodes["addmm"].weights.values()) == ["bias"]


def test_part_that_is_called_directly_has_its_full_path():
    model = Model()
    assert nodes_of(lambda: model.layers[0](mx.ones(2)))["sin"].site.module.name() == "layers.0"
