"""From a node's name to the MLX call that it stands for."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import mlx.core as mx

from mlxnan.graph import collectives
from mlxnan.graph.nodes import Node, Options
from mlxnan.graph.ops import IN_PLACE
from mlxnan.graph.trees import snapshot

Function = Callable[..., Any]


def function_of(node: Node) -> Function:
    """Return what runs a node that has no body. An opaque call, or an edit, brings its own."""
    return node.options.get("function") or resolve(node.op)


def resolve(op: str) -> Function:
    """Return the function that runs an op and gives all of its outputs."""
    if op in _SPECIAL:
        return _SPECIAL[op]
    if op.removeprefix(collectives.PREFIX) in collectives.NAMES:
        return partial(collectives.replayed, op.removeprefix(collectives.PREFIX))
    if op.startswith("array.at."):
        return lambda array, index, value: getattr(array.at[index], op.split(".")[-1])(value)
    target: Any = reduce(getattr, op.split("."), mx)
    if op in IN_PLACE:
        return partial(_on_a_copy, target)
    return target.__get__ if isinstance(target, property) else target


def transform(op: str, functions: dict[str, Function], options: Options) -> Function:
    """Apply MLX's own transform to `functions`, given by role. Record and replay share this."""
    if op == "custom_function":
        custom = mx.custom_function(functions["call"])
        for role in options["rules"]:
            getattr(custom, role)(functions[role])
        return custom  # type: ignore[no-any-return]
    if op in ("vjp", "jvp"):
        return partial(getattr(mx, op), functions["call"])
    return getattr(mx, op)(functions["call"], **options)  # type: ignore[no-any-return]


def _on_a_copy(update: Function, array: mx.array, *rest: Any) -> mx.array:
    array = snapshot(array)
    update(array, *rest)
    return array


_SPECIAL: dict[str, Function] = {
    "array.__iter__": list,
    "random.next_key": lambda state: list(mx.random.split(state)),
}
