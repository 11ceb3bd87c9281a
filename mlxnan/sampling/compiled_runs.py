"""Compares compiled replays with eager ones. The jobs run in a child process."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from mlxnan.checks import compare
from mlxnan.graph.nodes import Graph, Var
from mlxnan.replay.program import compiled_calls, compiling, program_of
from mlxnan.replay.symptom import Symptom

# The child gets a copy of every input.
MOST_BYTES = 1 << 30


class Outcome(NamedTuple):
    """How one compiled replay compares with the eager one."""

    finite: bool  # where the alarm was, and wherever the eager results are
    agrees: bool


class Readout(NamedTuple):
    """A compiled call, by its place among the graph's, and values to read out of it."""

    call: int
    values: list[Var]
    gradients: list[Var]


def fits(graph: Graph) -> bool:
    """Return whether a graph's inputs are small enough to send to a child."""
    return sum(held.array.nbytes for held in graph.inputs.values()) <= MOST_BYTES


def outcomes(symptoms: list[Symptom]) -> Iterator[Outcome]:
    """Yield how each graph runs compiled, beside an eager replay."""
    for symptom in symptoms:
        compiled = symptom.run(hook=compiling(compiled_calls(symptom.graph)))
        eager, again = symptom.run(), symptom.run()
        finite = not replace(symptom, before=eager).fails_anywhere(compiled)
        yield Outcome(finite, agree(*(list(run.values()) for run in (compiled, eager, again))))


def read_out(symptom: Symptom, readout: Readout) -> Iterator[tuple[bool | None, bool | None]]:
    """Yield whether some values agree compiled and eager, and whether the gradients do."""
    program = program_of(symptom.graph, compiled_calls(symptom.graph)[readout.call])
    program = replace(program, outputs=[*readout.values, *readout.gradients, *program.outputs])
    runs = program.compiled(), program.eager(), program.eager()
    mx.eval(runs[0])
    count, end = len(readout.values), len(readout.values) + len(readout.gradients)
    values = agree(*(run[:count] for run in runs)) if readout.values else None
    yield values, agree(*(run[count:end] for run in runs)) if readout.gradients else None


def agree(
    compiled: list[mx.array], eager: list[mx.array], again: list[mx.array] | None = None
) -> bool:
    """Return whether runs agree. Fused kernels round otherwise, and on a GPU so may `again`."""
    return all(map(compare.close, compiled, eager, again or eager))
