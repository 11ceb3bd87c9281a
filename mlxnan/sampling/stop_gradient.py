"""`stop_gradient`: the kernel that it is fused into, and what becomes of the step without that.

MLX removes it before fusion, so it separates nothing in the forward pass.
"""

import pickle
from dataclasses import replace
from functools import cached_property
from typing import Any

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.containment import suppressed
from mlxnan.core.budget import OutOfTime
from mlxnan.fusion import kernel_map
from mlxnan.graph import trees
from mlxnan.graph.construct import new_node
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Call, Graph, Node, Var
from mlxnan.graph.ops import ELEMENTWISE, REVERSE_MODE, display_name
from mlxnan.graph.walk import Visit, walk
from mlxnan.replay.interpreter import Run, replay
from mlxnan.replay.program import compiled_calls, program_of
from mlxnan.replay.rewrite import per_node, run_by
from mlxnan.replay.sandbox import ChildFailed, Sandbox
from mlxnan.replay.symptom import Symptom
from mlxnan.replay.taps import LazyTaps, Tap
from mlxnan.report.sections import noise
from mlxnan.report.sections.noise import Effect, Stop, Variant
from mlxnan.sampling import compiled_runs
from mlxnan.sampling.compiled_runs import Outcome, Readout

_MOST_OPS_BACK = 8  # in the search for a temperature


def is_stop(node: Node) -> bool:
    """Return whether a node is a `stop_gradient` on floats. Integers have no gradient."""
    return node.op == "stop_gradient" and bool(mx.issubdtype(node.outputs[0].dtype, mx.inexact))


def is_mlxs_own(visit: Visit) -> bool:
    """Return whether MLX's own Python made the call."""
    return any(frame.in_mlx for frame in visit.site.stack[-1:])


class StopSite:
    """All runs of one `stop_gradient` of the source. A healthy graph has no alarming element."""

    def __init__(self, symptom: Symptom, visits: list[Visit]) -> None:
        self.symptom, self.visits = symptom, visits
        self.nodes = {visit.node for visit in visits}
        self._calls = compiled_calls(symptom.graph)
        outermost = {visit.top for visit in visits}
        # The last, because a kernel can be wrong for one that an earlier call built.
        self._call = max(
            (i for i, call in enumerate(self._calls) if call in outermost), default=None
        )

    @property
    def is_compiled(self) -> bool:
        return any(outer.node.op == "compile" for v in self.visits for outer in v.ancestry())

    @cached_property
    def kernel(self) -> tuple[str | None, frozenset[Node]]:
        """Its kernel's name and ops: that with ops from both sides, or else those after."""
        if self._call is None:
            return None, frozenset()
        nodes = list(walk([self._calls[self._call]]))
        operands, outputs = {n.inputs[0] for n in self.nodes}, {n.outputs[0] for n in self.nodes}
        makers = {node for node in nodes if not operands.isdisjoint(node.outputs)}
        readers = {node for node in nodes if not outputs.isdisjoint(node.inputs)}
        touching = [k for k in self._kernels(self.symptom) if k[1] & (makers | readers)]
        return max(
            touching,
            key=lambda kernel: (bool(kernel[1] & readers), bool(kernel[1] & makers)),
            default=(None, frozenset()),
        )

    def _kernels(self, symptom: Symptom) -> list[tuple[str | None, frozenset[Node]]]:
        assert self._call is not None
        program = program_of(symptom.graph, compiled_calls(symptom.graph)[self._call])
        return [
            (k.name, frozenset(p.visit.node for p in k.parts if p.visit and not p.backward))
            for k in kernel_map.kernels(program)
        ]

    def describe(self, taps: list[Tap] | None = None) -> Stop:
        """Return what is known with no kernel built. A leak shows among a replay's `taps`."""
        if taps is None:
            lazy = LazyTaps(self.symptom.graph, list(self.symptom.alarming))
            lazy.close()
            taps = lazy.taps
        leaks = any(
            s.derivative and s.is_computed and s.visit and s.visit.node in self.nodes for s in taps
        )
        return Stop(self.visits[0].site.frame, self.is_compiled, leaks, self.kernel[0])

    def check(self, sandbox: Sandbox, with_variants: bool, taps: list[Tap] | None = None) -> Stop:
        """Return what `describe` does, and how compiled replays compare with eager ones."""
        stop = self.describe(taps)
        if not stop.compiled:
            return stop
        if self._call is None:
            return replace(stop, problem="Not replayed compiled: a transform calls the function.")
        if not compiled_runs.fits(self.symptom.graph):
            return replace(stop, problem="Not replayed compiled: its inputs are over 1 GB.")
        symptoms = self._variants() if with_variants else {(noise.AS_WRITTEN, ""): self.symptom}
        answers, problem = self._ask(sandbox, list(symptoms.values()))
        stop = replace(stop, problem=problem)
        if with_variants and len(answers) >= len(symptoms):
            stop = replace(stop, variants=self._table(symptoms, answers))
        return _with_agreement(stop, answers[0], answers[-1]) if problem is None else stop

    def _ask(self, sandbox: Sandbox, symptoms: list[Symptom]) -> tuple[list[Any], str | None]:
        answers: list[Any] = []
        cache = sandbox.cache(like_users=True)
        # The last three come from what cannot be pickled.
        expected = OutOfTime, ChildFailed, pickle.PicklingError, TypeError, AttributeError
        with suppressed(*expected) as asking:
            answers += sandbox.run(cache, compiled_runs.outcomes, symptoms)
            answers += sandbox.run(cache, compiled_runs.read_out, self.symptom, self._readout())
            return answers, None
        if isinstance(asking.error, OutOfTime):
            return answers, "The budget ended before its compiled replays had run."
        return answers, f"A compiled replay failed: {str(asking.error).strip()}."

    def _readout(self) -> Readout:
        """Return the values and gradients to read out, which excludes those inside `vmap`."""
        assert self._call is not None
        values, gradients = [], []
        for visit in self.visits:
            around = [outer.node for outer in reversed(visit.ancestry())]
            for node in around if around[0] is self._calls[self._call] else ():
                if node.op == "vmap":
                    break
                values += node.outputs if node is visit.node else []
                if node.op in REVERSE_MODE:
                    returned = 0 if node.op == "grad" else len(node.bodies[0].outputs)
                    gradients += node.outputs[returned:]
        return Readout(self._call, list(dict.fromkeys(values)), list(dict.fromkeys(gradients)))

    def _variants(self) -> dict[tuple[str, str], Symptom]:
        makers = {var: node for node in walk(self.symptom.graph.nodes) for var in node.outputs}
        scalars = _scalars(self.symptom.graph)
        temperatures = {v.node: _temperature(v, makers, scalars) for v in self.visits}
        folk = "+ 0.0 * temperature" if any(temperatures.values()) else "+ 0.0"
        return {
            (noise.AS_WRITTEN, "as written"): self.symptom,
            (noise.BARRIER, "mx.contiguous around it"): self._followed_by(_barrier, {}),
            (noise.FOLK, folk): self._followed_by(_folk_remedy, temperatures),
        }

    def _followed_by(self, function: Function, extra: dict[Node, list[Var]]) -> Symptom:
        def edit(node: Node) -> list[Node]:
            if node not in self.nodes:
                return [node]
            between = Var(node.outputs[0].dtype)
            after = new_node("edit", [between, *extra.get(node, [])], node.outputs, node)
            return [replace(node, outputs=[between]), run_by(after, function)]

        return Symptom(per_node(self.symptom.graph, edit), self.symptom.alarming)

    def _table(
        self, symptoms: dict[tuple[str, str], Symptom], outcomes: list[Outcome]
    ) -> tuple[Variant, ...]:
        ops, was_failing = self.kernel[1], not all(outcomes[0])
        table = []
        for ((name, code), symptom), outcome in zip(symptoms.items(), outcomes, strict=False):
            fused = bool(ops) and any(ops <= others for _, others in self._kernels(symptom))
            table.append(Variant(name, code, _effect(outcome, fused, outcomes[0]), *outcome, fused))
        finite = not self.symptom.fails()
        effect: Effect = "fails" if not finite else "cures" if was_failing else "healthy"
        return (*table, Variant(noise.UNCOMPILED, "uncompiled", effect, finite, True, False))


def _barrier(value: mx.array) -> mx.array:
    """End a fused kernel. A stopped value has no backward pass to split."""
    return mx.contiguous(value)


def _folk_remedy(value: mx.array, temperature: mx.array | float = 1.0) -> mx.array:
    return (value + 0.0 * temperature).reshape(value.shape).astype(value.dtype)


def _scalars(graph: Graph) -> set[Var]:
    """Return the operands that are one float."""
    found: set[Var] = set()

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        operands = zip(visit.node.inputs, trees.split(call)[1], strict=True)
        found.update(var for var, x in operands if x.size == 1 and masks.is_float(x))
        return run(call)

    replay(graph, [], hook)
    return found


def _temperature(stop: Visit, makers: dict[Var, Node], scalars: set[Var]) -> list[Var]:
    """Return the nearest array of one number that the operand is made from, in its body."""
    nearby = {n for body in stop.parent.node.bodies for n in body.nodes} if stop.parent else set()
    queue = list(stop.node.inputs)
    for position, var in enumerate(queue):
        if position and var in scalars:
            return [var]
        if (node := makers.get(var)) and node in nearby and position < _MOST_OPS_BACK:
            queue += node.inputs if display_name(node) in ELEMENTWISE else []
    return []


def _effect(outcome: Outcome, fused: bool, as_written: Outcome) -> Effect:
    """Return a variant's effect. One that leaves the ops fused has only renamed the kernel."""
    if not outcome.finite:
        return "fails"
    if not outcome.agrees:
        return "fails" if as_written.finite else "hides"
    if all(as_written):
        return "healthy"
    return "hides" if fused else "cures"


def _with_agreement(stop: Stop, as_written: Outcome, read: tuple[bool | None, ...]) -> Stop:
    """Add what the readout showed. It renames the kernel, so the results must agree too."""
    values, gradients = read
    if as_written.agrees:
        return replace(stop, values_agree=values is not False, gradients_agree=gradients)
    if False in read:
        return replace(stop, values_agree=values, gradients_agree=gradients)
    problem = "Its value agrees once it is read out, but that builds another kernel."
    return replace(stop, problem=problem if values else None)
