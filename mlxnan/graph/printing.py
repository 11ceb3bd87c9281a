"""Prints nodes as plain MLX code."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks.dtypes import dtype_name
from mlxnan.graph import devices, ops, trees
from mlxnan.graph.nodes import Body, Node, Var
from mlxnan.graph.walk import reads, writes

_SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"},
    **{"pow": "**", "matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<"},
    **{"rshift": ">>", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}
_PREFIXES = {"neg": "-", "pos": "+", "invert": "~"}
_RETURN_A_LIST = ("split", "iter", "unstack", "meshgrid", "broadcast_arrays")
LEAVES = "arrays = lambda tree: [x for _, x in tree_flatten(tree) if isinstance(x, mx.array)]"


class Unprintable(Exception):
    """The nodes hold something that is not MLX's Python API."""


class Code(str):
    """Text that is already an expression."""


def literal(value: Any) -> str:
    """Print any constant of a call as an expression. Strings stay strings, whatever they hold."""
    if isinstance(value, Code):
        return value
    if isinstance(value, (list, tuple, set)):
        items = ", ".join(map(literal, value))
        if not isinstance(value, tuple):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, slice):
        return f"slice{literal((value.start, value.stop, value.step))}"
    if isinstance(value, mx.Dtype):
        return f"mx.{dtype_name(value).replace('bool', 'bool_')}"
    if devices.is_device(value):
        return f"mx.{devices.device_name(value)}"
    return _scalar(value.item() if isinstance(value, np.generic) else value)


def _scalar(value: Any) -> str:
    if isinstance(value, complex):
        return f"complex({_scalar(value.real)}, {_scalar(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return "mx.nan" if math.isnan(value) else "mx.inf" if value > 0 else "-mx.inf"
    if value is None or value is ... or type(value) in (bool, int, float, str):
        return "..." if value is ... else repr(value)
    raise Unprintable(f"a {type(value).__name__} among the arguments")


def _index(index: Any) -> str:
    def one(part: Any) -> str:
        if not isinstance(part, slice):
            return literal(part)
        bounds = ["" if x is None else literal(x) for x in (part.start, part.stop, part.step)]
        return ":".join(bounds if bounds[2] else bounds[:2])

    return (", ".join(map(one, index)) or "()") if isinstance(index, tuple) else one(index)


def _arguments(args: Any, kwargs: dict[str, Any]) -> str:
    plain = {name: value for name, value in kwargs.items() if name.isidentifier()}
    words = [*map(literal, args), *(f"{name}={literal(value)}" for name, value in plain.items())]
    rest = {name: value for name, value in kwargs.items() if name not in plain}
    return ", ".join([*words, f"**{literal(rest)}"] if rest else words)


def _operand(value: Any) -> str:
    text = literal(value)
    return f"({text})" if text.startswith("-") else text


class Printer:
    """Prints code that runs with `device` as the default.

    `constant` names a numpy array that a call was given. Compiled calls stay so if `compiling`.
    """

    def __init__(self, constant: Callable[[mx.array], str], device: str, compiling: bool) -> None:
        self.names: dict[Var, str] = {}
        self.needs_leaves = False
        self._constant, self._device, self._compiling = constant, device, compiling
        self._count = itertools.count(1)

    def name(self, var: Var, stem: str = "v") -> str:
        """Give a value a new variable, and return it."""
        self.names[var] = f"{stem}{next(self._count)}"
        return self.names[var]

    def statements(self, nodes: list[Node], wanted: list[Var]) -> list[str]:
        """Print the lines that run `nodes`, after which each of `wanted` has a variable."""
        lines = []
        for position, node in enumerate(nodes):
            if node.op == "array.__copy__":
                self.names[node.outputs[0]] = self.names[node.inputs[0]]
            elif node.bodies:
                later = {*wanted, *(var for other in nodes[position + 1 :] for var in reads(other))}
                lines += self._transform(node, later)
            elif devices.device_name(node.device) == self._device:
                lines += self._op(node)
            else:
                lines += [f"with mx.stream({literal(node.device)}):", *indented(self._op(node))]
        return lines

    def _call(self, node: Node) -> Any:
        def named(leaf: Any) -> Any:
            return Code(self._constant(mx.array(leaf))) if isinstance(leaf, np.ndarray) else leaf

        call = trees.fill(node.template, (Code(self.names[var]) for var in node.inputs))
        return trees.map_leaves(named, call)

    def _op(self, node: Node) -> list[str]:
        if "function" in node.options:
            raise Unprintable("a call that could not be seen into")
        args, kwargs = self._call(node)
        target = ", ".join(map(self.name, node.outputs))
        short = node.op.removeprefix("array.").strip("_")
        if node.op in ops.IN_PLACE:
            change = f"[{_index(args[1])}] =" if short == "setitem" else f" {_SYMBOLS[short[1:]]}="
            return [f"{target} = mx.array({args[0]})", f"{target}{change} {literal(args[-1])}"]
        expression = _expression(node.op, short, args, kwargs)
        if len(node.outputs) == 1 and short in _RETURN_A_LIST:
            target += ","
        return [f"{target} = {expression}"]

    def _transform(self, node: Node, later: set[Var]) -> list[str]:
        args, kwargs = self._call(node)
        first = node.bodies[0]
        returned = node.op in ("vjp", "jvp", "value_and_grad")
        passed_on = dict(zip(first.outputs, node.outputs, strict=False)) if returned else {}
        escaping = later.intersection(writes(node)) - {*node.outputs, *passed_on, *first.params}
        outer = dict(zip(first.params, (self.names[var] for var in node.inputs), strict=False))
        name = f"f{next(self._count)}"
        lines = self._function(name, first, escaping, _is_flat(node))
        for role in node.options.get("rules", ()):
            body = next((body for body in node.bodies if body.role == role), None)
            rule = f"{name}_{role}"  # one that never ran has no body, and any callable will do
            lines += self._function(rule, body, set(), False) if body else [f"{rule} = print"]
        self.names.update(outer)
        if self._compiling and node.trace is not None:
            name = f"mx.compile({name})"
        call = f"{_applied(node, name, lines)}{_arguments(args, kwargs)})"
        target = ", ".join(map(self.name, node.outputs))
        self.names.update({inner: self.names[var] for inner, var in passed_on.items()})
        if node.op in ("vjp", "jvp"):
            names = [self.names[var] for var in node.outputs]
            count = len(first.outputs)
            return [*lines, f"[{', '.join(names[:count])}], [{', '.join(names[count:])}] = {call}"]
        self.needs_leaves = True
        return [*lines, f"[{target}] = arrays([{call}])"]

    def _function(self, name: str, body: Body, escaping: set[Var], flat: bool) -> list[str]:
        params = ", ".join(map(self.name, body.params))
        self.needs_leaves |= not flat
        head = [] if flat else [f"[{params}] = arrays([args, kwargs])"]
        lines = head + self.statements(body.nodes, [*body.outputs, *escaping])
        for var in [var for node in body.nodes for var in writes(node) if var in escaping]:
            inner = self.names[var]
            lines += [f"global {self.name(var, 'kept')}", f"{self.names[var]} = {inner}"]
        result = trees.fill(body.template, (Code(self.names[var]) for var in body.outputs))
        lines.append(f"return {literal(result)}")
        return [f"def {name}({params if flat else '*args, **kwargs'}):", *indented(lines)]


def indented(lines: list[str]) -> Iterator[str]:
    """Indent lines by one level."""
    return (f"    {line}" for line in lines)


def _is_flat(node: Node) -> bool:
    args, kwargs = node.template
    return node.op in ("vjp", "jvp") or (not kwargs and all(arg is trees.Hole for arg in args))


def _applied(node: Node, function: str, lines: list[str]) -> str:
    """The call of a transform up to its arguments. A custom function adds its set-up to `lines`."""
    if node.op in ops.INLINE:
        return f"{function}("
    if node.op in ("vjp", "jvp"):
        return f"mx.{node.op}({function}, "
    if node.op != "custom_function":
        return f"mx.{node.op}({_arguments([Code(function)], dict(node.options))})("
    lines.append(f"{function} = mx.custom_function({function})")
    lines += [f"{function}.{role}({function}_{role})" for role in node.options["rules"]]
    return f"{function}("


def _expression(op: str, short: str, args: Any, kwargs: dict[str, Any]) -> str:
    if op == "random.next_key":
        return f"mx.random.split({args[0]})"
    if not op.startswith("array."):
        return f"mx.{op}({_arguments(args, kwargs)})"
    if short in _SYMBOLS and op.endswith("__"):
        return f"{args[0]} {_SYMBOLS[short]} {_operand(args[1])}"
    if short[1:] in _SYMBOLS and op.startswith("array.__r"):
        return f"{_operand(args[1])} {_SYMBOLS[short[1:]]} {args[0]}"
    if short in _PREFIXES:
        return f"{_PREFIXES[short]}{args[0]}"
    if short == "getitem":
        return f"{args[0]}[{_index(args[1])}]"
    if short.startswith("at."):
        return f"{args[0]}.at[{_index(args[1])}].{short[3:]}({literal(args[2])})"
    attribute = op.removeprefix("array.")
    if isinstance(getattr(mx.array, attribute), property):
        return f"{args[0]}.{attribute}"
    return f"{args[0]}.{attribute}({_arguments(args[1:], kwargs)})"
