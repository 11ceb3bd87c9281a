"""Experiments for kernels that are wrong only after another was built. The jobs run in a child."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import mlx.core as mx

from mlxnan.fusion import kernel_map
from mlxnan.fusion.kernel_map import FusedKernel
from mlxnan.fusion.regions import Region, Units
from mlxnan.graph.construct import blank
from mlxnan.graph.nodes import Graph, Trace
from mlxnan.graph.walk import Visit
from mlxnan.replay.program import Program


def without_data(trace: Trace) -> Program:
    """Return a trace as a program on blank arrays, which builds the same kernels."""
    return Program.of(trace, [blank(shape, dtype) for shape, dtype in trace.kinds])


def with_layout(program: Program) -> Program:
    """Return it on contiguous arrays. For blank ones MLX builds other variants of kernels."""
    arguments = {var: mx.contiguous(array) for var, array in program.arguments.items()}
    inputs = {
        var: held if held.array.size == 1 else replace(held, array=mx.contiguous(held.array))
        for var, held in program.graph.inputs.items()
    }
    mx.eval(arguments, [held.array for held in inputs.values()])
    return replace(program, graph=Graph(inputs, program.graph.nodes), arguments=arguments)


def same_name_kernels(programs: list[Program], name: str) -> Iterator[tuple[int, FusedKernel]]:
    """Yield the kernels of the same primitives, which are the ones that MLX can mix up."""
    for position, program in enumerate(programs):
        yield from ((position, k) for k in kernel_map.kernels(program) if k.name == name)


def only(program: Program, kernel: FusedKernel) -> Program:
    """Return the piece of a program that builds one of its kernels."""
    whole = Units(with_layout(program))
    visits: list[Visit] = [part.visit for part in kernel.parts if part.visit]
    nodes = {outer.node for visit in visits for outer in visit.ancestry()}
    return Region(whole, [unit for unit in whole.units if unit.node in nodes]).program


def outputs_after(earlier: list[Program], program: Program) -> Iterator[list[mx.array]]:
    """Yield a program's compiled outputs, once the earlier ones have built their kernels."""
    for first in earlier:
        _build_kernels(first)
    yield program.compiled()


def prebuild_kernels(earlier: list[Program]) -> None:
    """Build the kernels that earlier traces built, from programs `without_data`."""
    for program in earlier:
        _build_kernels(with_layout(program))


def _build_kernels(program: Program) -> None:
    with suppress(ValueError, RuntimeError):  # zeros do not suit every op, such as an inverse
        mx.eval(program.compiled())
