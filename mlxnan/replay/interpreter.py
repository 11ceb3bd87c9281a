"""The interpreter, which runs a graph's nodes and passes each through a hook."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import mlx.core as mx

from mlxnan.graph import ops, trees
from mlxnan.graph.deep_stack import on_a_deep_stack
from mlxnan.graph.functions import Function, function_of, transform
from mlxnan.graph.nodes import Call, Graph, Node, Var
from mlxnan.graph.walk import Visit, walk
from mlxnan.replay import safety

Run = Callable[[Call], list[mx.array]]
# A hook stands in for a node: it may change the arguments, the outputs, or both.
Hook = Callable[[Visit, Call, Run], list[mx.array]]

_LONG_CHAIN = 2000
_is_exact = ContextVar("is_exact", default=False)


class CannotReplay(Exception):
    """The recording lacks something that this replay needs."""


def unchanged(visit: Visit, call: Call, run: Run) -> list[mx.array]:
    """Run an op as it was recorded. This is the default hook."""
    return run(call)


@contextmanager
def exactly() -> Iterator[None]:
    """Make replays add no op, so that a trace of `mx.compile` gives the program's kernels.

    Any other replay goes through `safety`, since an edit can give an op values that crash MLX.
    """
    token = _is_exact.set(True)
    try:
        yield
    finally:
        _is_exact.reset(token)


def replay(
    graph: Graph,
    wanted: Iterable[Var],
    hook: Hook = unchanged,
    inputs: dict[Var, mx.array] | None = None,
) -> list[mx.array]:
    """Build the wanted arrays again, lazily and uncompiled. `inputs` replaces some of them."""
    if _is_exact.get() or not _is_deep(graph):
        return _replay(graph, wanted, hook, inputs)
    streams = [mx.default_stream(mx.cpu), mx.default_stream(mx.default_device())]

    def on_our_streams() -> list[mx.array]:
        for stream in streams:  # not `mx.stream`, which sets the device of every thread
            mx.set_default_stream(stream)
        return _replay(graph, wanted, hook, inputs)

    return on_a_deep_stack(on_our_streams)


def _is_deep(graph: Graph) -> bool:
    """Return whether it has a transform, and a chain that a hook could make too long for one."""
    nodes = list(walk(graph.nodes))
    if len(nodes) <= _LONG_CHAIN or all(not n.bodies or n.op in ops.INLINE for n in nodes):
        return False
    depths: dict[Var, int] = {}
    _measure(graph.nodes, depths)
    return max(depths.values()) > _LONG_CHAIN


def _measure(nodes: list[Node], depths: dict[Var, int]) -> None:
    for node in nodes:
        depth = max((depths.get(var, 0) for var in node.inputs), default=0)
        for body in node.bodies:
            depths.update(dict.fromkeys(body.params, depth))
            _measure(body.nodes, depths)
            depth = max([depth, *(depths.get(var, 0) for var in body.outputs)])
        depths.update(dict.fromkeys(node.outputs, depth + 1))


def _replay(
    graph: Graph, wanted: Iterable[Var], hook: Hook, inputs: dict[Var, mx.array] | None
) -> list[mx.array]:
    values = {var: held.array for var, held in graph.inputs.items()} | (inputs or {})
    interpreter = Interpreter(values, hook)
    try:
        interpreter.run(graph.nodes)
        return interpreter.read(wanted)
    finally:
        values.clear()  # MLX keeps custom rules alive, and they would keep every intermediate


class Interpreter:
    """Runs nodes over one table of values, which all bodies share."""

    def __init__(self, values: dict[Var, mx.array], hook: Hook) -> None:
        self.values = values
        self.hook = hook

    def read(self, variables: Iterable[Var]) -> list[mx.array]:
        """Return the arrays of some variables."""
        return [self.values[var] for var in variables]

    def run(self, nodes: list[Node], parent: Visit | None = None, role: str = "call") -> None:
        """Run nodes in order, each through the hook."""
        for node in nodes:
            visit = Visit(node, parent, role)
            call = trees.fill(node.template, self.read(node.inputs))
            outputs = self.hook(visit, call, partial(self._execute, visit))
            self.values.update(zip(node.outputs, outputs, strict=True))

    def _execute(self, visit: Visit, call: Call) -> list[mx.array]:
        node = visit.node
        # The ops in a body have their own devices, and a hook's ops on float64 need the CPU.
        stays = node.bodies and not _is_exact.get() and mx.default_device() == mx.Device(mx.cpu)
        if stays or node.device == mx.default_device():
            return self._call(visit, call)
        with mx.stream(node.device):
            return self._call(visit, call)

    def _call(self, visit: Visit, call: Call) -> list[mx.array]:
        function = self._function(visit)
        if _is_exact.get():
            return trees.arrays(function(*call[0], **call[1]))
        return safety.run(visit.node.op, function, call)

    def _function(self, visit: Visit) -> Function:
        node = visit.node
        if not node.bodies:
            return function_of(node)
        runs: Counter[str] = Counter()
        functions: dict[str, Function] = {
            role: partial(self._next_body, visit, role, runs)
            for role in ("call", *node.options.get("rules", ()))
        }
        if node.op in ops.INLINE:
            return functions["call"]
        return transform(node.op, functions, node.options)

    def _next_body(
        self, visit: Visit, role: str, runs: Counter[str], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run a role's next body. Runs can differ, as when a checkpoint draws new noise."""
        bodies = [body for body in visit.node.bodies if body.role == role]
        if runs[role] >= len(bodies):
            raise CannotReplay(f"the replay ran the {role} rule more often than the program did")
        body, arguments = bodies[runs[role]], trees.arrays((args, kwargs))
        runs[role] += 1
        # Not strict: the cotangents of a `vjp` that raised are arguments but no params.
        self.values.update(zip(body.params, arguments, strict=False))
        self.run(body.nodes, visit, role)
        return trees.fill(body.template, self.read(body.outputs))
