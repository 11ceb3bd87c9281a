"""Compares compiled replays with eager ones. The jobs run in a child process."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from mlxnan.diagnose import masks, trials
from mlxnan.fusion.case import Case
from mlxnan.graph.nodes import Graph, Var
from mlxnan.graph.replay import replay

# The child gets a copy of every input.
MOST_BYTES = 1 << 30


class Outcome(NamedTuple):
    finite: bool  # where the alarm was, and wherever the eager results are
    agrees: bool


class Probe(NamedTuple):
    """A compiled call, by its place among the case's, and values to read out of it."""

    call: int
    values: list[Var]
    gradients: list[Var]


def fits(graph: Graph) -> bool:
    return sum(held.array.nbytes for held in graph.inputs.values()) <= MOST_BYTES


def outcomes(cases: list[Case]) -> Iterator[Outcome]:
    for case in cases:
        compiled = replay(case.graph, case.alarming, case.compiling(case.calls, {}))
        eager = replay(case.graph, case.alarming)
        new = any(
            (masks.bad(c) & ~masks.bad(e)).any() for c, e in zip(compiled, eager, strict=True)
        )
        yield Outcome(not new and not case.is_failure(compiled), agree(compiled, eager))


def probed(case: Case, probe: Probe) -> Iterator[tuple[bool | None, bool | None]]:
    """Whether the probe's values agree, and its gradients."""
    program = case.program(case.calls[probe.call])
    program = replace(program, outputs=[*probe.values, *probe.gradients, *program.outputs])
    compiled, eager = program.compiled(), program.eager()
    mx.eval(compiled)
    count, end = len(probe.values), len(probe.values) + len(probe.gradients)
    values = agree(compiled[:count], eager[:count]) if probe.values else None
    yield values, agree(compiled[count:end], eager[count:end]) if probe.gradients else None


def agree(compiled: list[mx.array], eager: list[mx.array]) -> bool:
    return all(map(_close, compiled, eager))


def _close(compiled: mx.array, eager: mx.array) -> bool:
    """Fused kernels may round otherwise, so half of the dtype's digits must do."""
    if compiled.shape != eager.shape:
        return False
    if not masks.is_float(eager) or not eager.size:
        return bool(mx.array_equal(compiled, eager))
    either = masks.bad(compiled) | masks.bad(eager)
    if (either & (compiled != eager) & ~(masks.nan(compiled) & masks.nan(eager))).any():
        return False
    var = Var(eager.dtype)
    distance = trials.distance({var: compiled}, {var: eager})
    if distance is None:  # no eager value is finite and other than 0
        return not mx.where(either, False, compiled != eager).any()
    return distance <= math.sqrt(mx.finfo(mx.real(eager).dtype).eps)
