"""Which ops and source lines each fused kernel holds. This only traces, and builds no kernel.

A fused kernel's name lists its primitives in the order of a depth-first walk from its last output,
and its inputs come in the order of that walk too. So we walk the unfused graph and, at each array,
try both readings: inside the kernel, or an input of it.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlxnan.graph import ops, trees
from mlxnan.graph.dag import Dag, Primitive
from mlxnan.graph.nodes import Call, Graph, Input
from mlxnan.graph.walk import Visit
from mlxnan.replay.interpreter import Run
from mlxnan.replay.program import Program
from mlxnan.replay.taps import LazyTaps, Tap

FUSED = "Compiled"
_NO_OPS = ("Copy", "StopGradient")
_MOST_GUESSES = 20_000  # for one kernel; it stays unmatched after that


class KernelPart(NamedTuple):
    """One primitive of a kernel, and the op that it belongs to."""

    primitive: str
    visit: Visit | None
    backward: bool


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """One kernel that `mx.compile` builds, under MLX's name for it."""

    name: str
    parts: tuple[KernelPart, ...]  # empty if it could not be matched
    feeds: frozenset[int]  # the outputs of the program that depend on it


def kernels(program: Program) -> list[FusedKernel]:
    """Return a program's fused kernels, in an order in which they can run."""
    after = Dag(program.compiled())
    before, lazy = _unfused(program)
    tap_at = dict(zip(before.names, lazy.taps, strict=True))
    ends = zip((before.names[i] for i in lazy.results), after.names, strict=True)
    matched, owners = _Matcher(before, after, tap_at).kernels(list(ends)), _owners(before, tap_at)

    def part(name: str) -> KernelPart:
        owner = owners.get(name)
        visit, backward = (owner.visit, owner.backward) if owner else (None, False)
        return KernelPart(before.makers[name].label, visit, backward)

    fused = dict.fromkeys(m for m in after.makers.values() if m.label.startswith(FUSED))
    feeds = _outputs_fed(after)
    return [FusedKernel(k.label, tuple(map(part, matched.get(k, ()))), feeds[k]) for k in fused]


def _outputs_fed(dag: Dag) -> dict[Primitive, frozenset[int]]:
    feeds: dict[Primitive, frozenset[int]] = dict.fromkeys(dag.makers.values(), frozenset())
    for position, name in enumerate(dag.names):
        if name in dag.makers:
            feeds[dag.makers[name]] |= {position}
    for maker in reversed(feeds):
        for source in filter(None, map(dag.makers.get, maker.inputs)):
            feeds[source] |= feeds[maker]
    return feeds


class _OutputTaps(LazyTaps):
    """Taps on operands would regroup the sums of gradients, and so would one on an op that
    returns its operand. Without those, the graph is the real one but for the taps."""

    def hook(self, visit: Visit, call: Call, run: Run) -> list[mx.array]:
        node = visit.node
        if node.bodies:
            return super().hook(visit, call, run)
        outputs, operands = run(call), trees.arrays(call)
        kinds = [[(x.shape, x.dtype) for x in side] for side in (outputs, operands)]
        if ops.display_name(node) in ops.MOVES and kinds[0] == kinds[1]:
            return outputs
        return self.tap_outputs(visit, outputs)


def _unfused(program: Program) -> tuple[Dag, LazyTaps]:
    """Return the graph before fusion. It is traced, as shapeless code has other primitives."""
    found = []

    def trace(arguments: list[mx.array]) -> list[mx.array]:
        given = zip(program.arguments, arguments, strict=True)
        inputs = program.graph.inputs | {var: Input(array, "given") for var, array in given}
        lazy = _OutputTaps(Graph(inputs, program.graph.nodes), program.outputs)
        found.append((Dag(lazy.arrays), lazy))
        lazy.close()
        return []

    program.compiled(trace)
    return found[0]


def _owners(dag: Dag, tap_at: dict[str, Tap]) -> dict[str, Tap]:
    """Return each primitive's op. Forward ones end at its tap, and backward ones start there."""
    owners: dict[str, Tap] = {}
    for name, tap in tap_at.items():
        # An array that the trace evaluated, as for a shape, has no maker left.
        stack = dag.makers[name].inputs[:1] if tap.is_computed and name in dag.makers else []
        while stack:
            source = stack.pop()
            if source in dag.makers and source not in tap_at and source not in owners:
                owners[source] = tap
                stack += dag.makers[source].inputs
    order = {tap: i for i, tap in enumerate(tap_at.values())}
    gradients = {name: tap for name, tap in tap_at.items() if tap.derivative.count("vjp") % 2}
    for name, maker in dag.makers.items():
        arriving = [gradients[source] for source in maker.inputs if source in gradients]
        if arriving and name not in tap_at and name not in owners:
            # Where gradients are summed, the later one is being added.
            owners[name] = gradients[name] = max(arriving, key=order.__getitem__)
    for name, maker in reversed(dag.makers.items()):  # such as the cosine in a sine's gradient
        for source in maker.inputs if name in owners else ():
            if source not in tap_at:
                owners.setdefault(source, owners[name])
    return owners


class _Walk(NamedTuple):
    todo: tuple[tuple[str, bool], ...]  # an array, and whether its operands are done
    rest: str  # of the kernel's name
    inside: tuple[str, ...]
    inputs: tuple[str, ...]


class _Matcher:
    """Matches two graphs. `taps` are arrays of `before` that the real trace does not have."""

    def __init__(self, before: Dag, after: Dag, taps: Container[str]) -> None:
        self.before, self.after = before, after
        self._source: dict[str, str] = {}
        self._form: dict[str, int] = {}  # equal for arrays that the simplifier may have merged
        for name, maker in before.makers.items():
            if maker.label in _NO_OPS or name in taps:
                self._source[name] = self._skip(maker.inputs[0])
            else:
                forms = (self._form.get(self._skip(i)) for i in maker.inputs)
                self._form[name] = hash((maker.label, maker.outputs.index(name), *forms))

    def kernels(self, ends: list[tuple[str, str]]) -> dict[Primitive, list[str]]:
        """Return the unfused arrays that each kernel computes. `ends` pairs up the outputs."""
        found: dict[Primitive, list[str]] = {}
        seen: set[Primitive] = set()
        stack = [(self._skip(before), after) for before, after in ends]
        while stack:
            before, after = stack.pop()
            old, new = self.before.makers.get(before), self.after.makers.get(after)
            if old is None or new is None or new in seen:
                continue
            if not new.label.startswith(FUSED):
                seen.add(new)
                stack += zip(map(self._skip, old.inputs), new.inputs, strict=False)
            elif after == new.outputs[-1] and (walk := self._read(new, before)):
                seen.add(new)
                found[new] = list(walk.inside)
                stack += zip(walk.inputs, self._computed_inputs(new), strict=True)
        return found

    def _skip(self, name: str) -> str:
        return self._source.get(name, name)

    def _computed_inputs(self, kernel: Primitive) -> list[str]:
        """Return the inputs but for constants and arguments, which cannot be told apart."""
        return [name for name in kernel.inputs if name in self.after.makers]

    def _read(self, kernel: Primitive, root: str) -> _Walk | None:
        inputs = [self.after.makers[name] for name in self._computed_inputs(kernel)]
        guesses = [self._enter(_Walk((), kernel.label.removeprefix(FUSED), (), ()), root)]
        for _ in range(_MOST_GUESSES):
            if not guesses:
                break
            walk = guesses.pop()
            if walk.todo:
                guesses += self._steps(walk, inputs)
            elif not walk.rest and len(walk.inputs) == len(inputs):
                return walk
        return None

    def _enter(self, walk: _Walk, name: str) -> _Walk:
        operands = [self._skip(i) for i in self.before.makers[name].inputs]
        first = tuple((i, False) for i in operands if i in self.before.makers)
        return walk._replace(todo=(*first, (name, True), *walk.todo))

    def _steps(self, walk: _Walk, inputs: list[Primitive]) -> list[_Walk]:
        """Return the ways to go on, the likeliest last."""
        (name, operands_done), *todo = walk.todo
        walk, label = walk._replace(todo=tuple(todo)), self.before.makers[name].label
        if operands_done:
            fits = walk.rest.startswith(label)
            done = walk._replace(rest=walk.rest[len(label) :], inside=(*walk.inside, name))
            return [done] if fits else []
        met = (*walk.inside, *walk.inputs)
        steps = [walk] if any(self._form[other] == self._form[name] for other in met) else []
        # MLX gives a kernel its own copy of a broadcast, sometimes twice.
        if name in met and label != "Broadcast":
            return steps
        if label in walk.rest:
            steps.append(self._enter(walk, name))
        if len(walk.inputs) < len(inputs) and _may_make(inputs[len(walk.inputs)], label):
            steps.append(walk._replace(inputs=(*walk.inputs, name)))
        return steps


def _may_make(maker: Primitive, label: str) -> bool:
    if not maker.label.startswith(FUSED):
        return maker.label == label
    return maker.label.endswith(label) if len(maker.outputs) == 1 else label in maker.label
