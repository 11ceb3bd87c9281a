"""Replacements for an opaque call, for a child or a capture, where it cannot run again."""

import functools
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.containment import suppressed
from mlxnan.graph import trees
from mlxnan.graph.construct import blank
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Call, Graph, Node
from mlxnan.graph.walk import Visit, walk
from mlxnan.replay.interpreter import Run, replay

Runs = list[tuple[list[mx.array], list[mx.array]]]  # operands and outputs


def export(node: Node) -> bytes | None:
    """Return the call exported for the recorded shapes, or None if MLX cannot export it."""

    def call(*operands: mx.array) -> list[mx.array]:
        args, kwargs = trees.fill(node.template, operands)
        return trees.arrays(node.options["function"](*args, **kwargs))

    with tempfile.TemporaryDirectory(prefix="mlxnan-") as temp, mx.stream(node.device):
        path = Path(temp, "call.mlxfn")
        with suppressed(ValueError, RuntimeError):
            operands = [blank(var.shape or (), var.dtype) for var in node.inputs]
            mx.export_function(str(path), call, tuple(operands))
            return path.read_bytes()
    return None


class Imported:
    """An exported call, which builds the same primitives as the original."""

    def __init__(self, exported: bytes) -> None:
        self.exported = exported

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[mx.array]:
        return list(_imported(self.exported)(trees.arrays((args, kwargs))))


@functools.cache
def _imported(exported: bytes) -> Function:
    """Import a call. Its file stays, since MLX reads the constants lazily."""
    with tempfile.NamedTemporaryFile(suffix=".mlxfn", delete=False) as file:
        file.write(exported)
    return mx.import_function(file.name)  # type: ignore[no-any-return]


def runs_in(graph: Graph) -> dict[Node, Runs]:
    """Return the operands and outputs of each opaque call in a replay."""
    found: dict[Node, Runs] = defaultdict(list)

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        outputs = run(call)
        if visit.node.op == "opaque":
            found[visit.node].append((trees.arrays(call), outputs))
        return outputs

    if any(node.op == "opaque" for node in walk(graph.nodes)):
        replay(graph, [], hook)
    return found


class Recorded:
    """A call that gives the outputs of the recorded run that had the same operands."""

    def __init__(self, runs: Runs) -> None:
        self.runs = runs

    def __call__(self, *args: Any, **kwargs: Any) -> list[mx.array]:
        if not self.runs:
            raise ValueError("a call that could not be seen into has no saved outputs")
        # The barriers keep these ops out of the fused kernels around the call.
        given = [mx.contiguous(mx.stop_gradient(x)) for x in trees.arrays((args, kwargs))]
        chosen = _outputs_for(given, *self.runs[0])
        for operands, outputs in self.runs[1:]:
            pairs = zip(_outputs_for(given, operands, outputs), chosen, strict=True)
            chosen = [mx.where(_alike(given, operands), new, old) for new, old in pairs]
        return [mx.contiguous(x) for x in chosen]


def _alike(given: list[mx.array], operands: list[mx.array]) -> mx.array:
    pairs = zip(given, operands, strict=True)
    return mx.stack([mx.array(True), *(((a == b) | masks.bad(b)).all() for a, b in pairs)]).all()


def _outputs_for(
    given: list[mx.array], operands: list[mx.array], outputs: list[mx.array]
) -> list[mx.array]:
    """Return outputs that pass NaN on: finite if the operands now are, bad if newly bad."""
    healed = _any_bad(operands) & ~_any_bad(given)
    outputs = [mx.where(healed & masks.bad(x), mx.ones_like(x), x) for x in outputs]
    news = [_any_bad([a]) & ~_any_bad([b]) for a, b in zip(given, operands, strict=False)]
    spoiled = mx.stack([mx.array(False), *news]).any()
    return [mx.where(spoiled, mx.nan, x) if masks.is_float(x) else x for x in outputs]


def _any_bad(arrays: list[mx.array]) -> mx.array:
    flags = [masks.bad(x).any() for x in arrays if masks.is_float(x)]
    return mx.stack([mx.array(False), *flags]).any()
