"""The op names that a capture may use: those of MLX's API that only compute arrays."""

import functools

import mlx.core as mx

from mlxnan.graph import collectives
from mlxnan.record import api, calls

# The nodes that are no plain op, and the options that each is saved with.
OPTIONS = {
    "grad": ("argnums", "argnames"),
    "value_and_grad": ("argnums", "argnames"),
    "vmap": ("in_axes", "out_axes"),
    "custom_function": ("rules",),
    "compile": ("name", "call", "made_trace"),
    "opaque": ("name",),
    **dict.fromkeys(("vjp", "jvp", "checkpoint", "call"), ()),
}


@functools.cache
def plain_ops() -> frozenset[str]:
    """Nothing that reads or writes a file, builds a kernel from text, or talks to other ranks."""
    computing = (calls.op, calls.draw, calls.conversion, calls.iteration)
    names = {name for name, _, _ in api.callables() if api.handler_for(name) in computing}
    updates = {f"array.at.{name}" for name in dir(mx.ArrayAt) if not name.startswith("_")}
    received = {collectives.PREFIX + name for name in collectives.NAMES}  # they replay alone
    return frozenset({"array", "random.next_key", *names, *updates, *received})
