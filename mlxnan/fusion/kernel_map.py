"""Which ops and source lines each fused kernel holds. This only traces, and builds no kernel."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlxnan.fusion.matching import FUSED, Matcher
from mlxnan.graph import ops, trees
from mlxnan.graph.dag import Dag, Primitive
from mlxnan.graph.nodes import Call, Graph, Input
from mlxnan.graph.walk import Visit
from mlxnan.replay.interpreter import Run
from mlxnan.replay.program import Program
from mlxnan.replay.taps import LazyTaps, Tap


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
    matched, owners = Matcher(before, after, tap_at).kernels(list(ends)), _owners(before, tap_at)

    def part(name: str) -> KernelPart:
        owner = owners.get(name)
        return KernelPart(
            before.makers[name].label, *((owner.visit, owner.backward) if owner else (None, False))
        )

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
    gradients = {name: s for name, s in tap_at.items() if s.derivative.count("vjp") % 2}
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
