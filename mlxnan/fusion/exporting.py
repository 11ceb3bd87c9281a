"""Takes a call that could not be seen into to a child process, as MLX's own export of it.

The export holds a custom kernel's source, which Python cannot read back from the kernel.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxnan.graph import trees
from mlxnan.graph.nodes import Node
from mlxnan.graph.ops import Function
from mlxnan.graph.program import blank


def export(node: Node) -> bytes | None:
    """The call, for operands of the recorded shapes. None if MLX cannot export it."""

    def call(*operands: mx.array) -> list[mx.array]:
        args, kwargs = trees.fill(node.template, operands)
        return trees.arrays(node.options["function"](*args, **kwargs))

    with tempfile.TemporaryDirectory(prefix="mlxnan-") as temp, mx.stream(node.device):
        path = Path(temp, "call.mlxfn")
        try:
            operands = [blank(var.shape or (), var.dtype) for var in node.inputs]
            mx.export_function(str(path), call, tuple(operands))
        except (ValueError, RuntimeError):
            return None
        return path.read_bytes()


class Imported:
    """Stands in for the call, and builds the same primitives."""

    def __init__(self, exported: bytes) -> None:
        self.exported = exported

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[mx.array]:
        return list(_imported(self.exported)(trees.arrays((args, kwargs))))


@functools.cache
def _imported(exported: bytes) -> Function:
    """MLX reads the constants lazily, so the file stays until the child's folder is removed."""
    with tempfile.NamedTemporaryFile(suffix=".mlxfn", delete=False) as file:
        file.write(exported)
    return mx.import_function(file.name)  # type: ignore[no-any-return]
