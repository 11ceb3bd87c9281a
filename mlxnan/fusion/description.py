"""Puts kernels, and what the experiments showed of them, into the report's terms."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from mlxnan.checks import compare, masks
from mlxnan.checks.blocks import unravel
from mlxnan.checks.dtypes import to_numpy
from mlxnan.fusion import kernel_map, workarounds
from mlxnan.fusion.isolation import Earlier, Isolation
from mlxnan.fusion.kernel_map import FusedKernel
from mlxnan.fusion.prebuild import without_data
from mlxnan.fusion.regions import Port, Unit
from mlxnan.graph.nodes import Node, Site, Trace
from mlxnan.graph.ops import display_name
from mlxnan.graph.walk import Visit
from mlxnan.replay.edits import Edit
from mlxnan.report.model import Kernel, KernelFault, KernelOp
from mlxnan.report.words import location, number

_ROUNDING_STEPS = 4


def _op(visit: Visit, call: Site, backward: bool) -> KernelOp:
    site = visit.site.within(call)
    phase: Literal["forward", "backward"] = "backward" if backward else "forward"
    return KernelOp(display_name(visit.node), phase, site.frame, site.module_name)


def describe_kernel(fused: FusedKernel, trace: Trace, call: Site | None = None) -> Kernel:
    """Return a fused kernel with the op and the source line of each of its parts."""
    call = call or trace.site
    parts = {(p.visit.node, p.backward): p.visit for p in fused.parts if p.visit}
    ops = (_op(visit, call, backward) for (_, backward), visit in parts.items())
    return Kernel(fused.name, trace.name, tuple(ops), call.frame)


def describe_fault(found: Isolation) -> KernelFault:
    """Return the report's account of a wrong kernel."""
    call, port = found.call, found.region.ports[found.port]
    assert call.trace is not None
    cause, guilty = _cause(found, port), found.kernels[-1] if found.kernels else None
    in_backward = {p.visit.node for k in found.kernels for p in k.parts if p.visit and p.backward}
    ops = [
        op
        for unit in found.units
        for op in _inside(unit, guilty, call)
        or [_op(Visit(unit.node), call.site, unit.node in in_backward)]
    ]
    is_kernel = guilty is not None and cause != "simplifier" and found.verified.smallest
    real = source = None
    if guilty and is_kernel:
        real = _real_kernel(found, guilty)
        source = found.source or " > ".join(p.primitive for p in guilty.parts) or guilty.name
    compiled, eager = found.verified.wrong[found.port], found.region.program.eager()[found.port]
    return KernelFault(
        cause,
        Kernel(guilty.name if guilty else "", call.trace.name, tuple(ops)),
        describe_kernel(real, call.trace, call.site) if real else None,
        found.verified.smallest,
        _op(Visit(port.unit.node), call.site, port.gradient is not None),
        *_difference(compiled, eager),
        alternatives=tuple(k.name for k in found.kernels[:-1]) if is_kernel else (),
        source=source,
        reconstructed=is_kernel and found.source is None,
        after=_earlier(found.earlier) if found.earlier else None,
    )


def _inside(unit: Unit, guilty: FusedKernel | None, call: Node) -> list[KernelOp]:
    """Return the ops of a transform that the kernel holds. The shrinker never cuts one."""
    if guilty is None or call.trace is None or not unit.node.bodies:
        return []
    parts = [
        p for p in guilty.parts if p.visit and unit.node in [v.node for v in p.visit.ancestry()]
    ]
    return list(describe_kernel(replace(guilty, parts=tuple(parts)), call.trace, call.site).ops)


def _earlier(earlier: Earlier) -> Kernel:
    kernel = earlier.kernel or FusedKernel("a kernel", (), frozenset())
    return describe_kernel(kernel, earlier.trace)


def _cause(found: Isolation, port: Port) -> Literal["history", "shape", "simplifier", "kernel"]:
    if found.needs_history:
        return "history"
    if found.needs_traced_shape:
        return "shape"
    # An op that the wrong value does not depend on can matter only by being taken for another.
    unrelated = set(found.units) - _leading_to(found, port)
    is_simplifier = found.verified.smallest and (unrelated or not found.kernels)
    return "simplifier" if is_simplifier else "kernel"


def _leading_to(found: Isolation, port: Port) -> set[Unit]:
    whole = found.region.whole
    needed = {port.var}
    leading = set()
    for unit in reversed(found.units):
        gradient = unit.gradient
        in_backward = gradient is not None and (
            gradient is port.gradient or not needed.isdisjoint(gradient.results.values())
        )
        if in_backward or not needed.isdisjoint(unit.writes):
            leading.add(unit)
            needed.update(map(whole.origin_of, unit.reads))
    return leading


def _real_kernel(found: Isolation, guilty: FusedKernel) -> FusedKernel | None:
    """Return the kernel of the whole function that has most in common with the region's."""

    def parts(fused: FusedKernel) -> set[Any]:
        return {(p.primitive, p.visit.node, p.backward) for p in fused.parts if p.visit}

    def likeness(fused: FusedKernel) -> tuple[int, bool]:
        return len(parts(fused) & parts(guilty)), fused.name == guilty.name

    best = max(kernel_map.kernels(found.region.whole.program), key=likeness, default=None)
    return best if best and likeness(best)[0] else None


def _difference(compiled: mx.array, eager: mx.array) -> tuple[tuple[int, ...], str, str, bool]:
    """Return where the two differ most, both values, and whether that is within rounding."""
    if (compiled.shape, compiled.dtype) != (eager.shape, eager.dtype):
        return (), *(f"{x.dtype} {list(x.shape)}" for x in (compiled, eager)), False  # type: ignore[return-value]
    a, b = (to_numpy(x).astype(complex) for x in (compiled, eager))
    with np.errstate(all="ignore"):
        apart = abs(a - b)
        gap = np.nan_to_num(apart / np.maximum(abs(a), abs(b)), nan=np.inf)
    alike = (a == b) | (np.isnan(a) & np.isnan(b))
    gap = np.where(alike, np.where(np.signbit(a.real) != np.signbit(b.real), 1e-300, -1), gap)
    beyond_noise = ~alike & ~(apart <= compare.noise(eager))
    if beyond_noise.any():  # a sum that cancels differs by a large share in any other order
        gap = np.where(beyond_noise, gap, -1)
    index = unravel(int(gap.argmax()), gap.shape)
    eps = mx.finfo(eager.dtype).eps if masks.is_float(eager) else 0
    rounding = bool(1e-300 < gap[index] <= _ROUNDING_STEPS * eps)
    values = [x[index].item() for x in (compiled, eager)]
    spelled = [repr(value) if rounding else number(value) for value in values]
    return index, spelled[0], spelled[1], rounding


def describe_workaround(edit: Edit, node: Node, call: Node) -> str:
    """Return the title of a workaround at one op of a compiled call."""
    op = _op(Visit(node), call.site, False)
    line = location(op.frame) if op.frame else "its line"
    return workarounds.TITLES[edit.action].format(op=op.op, line=line)


def kernels_of(traces: Iterable[Trace]) -> list[Kernel]:
    """Return every fused kernel of some traces."""
    return [
        describe_kernel(k, trace)
        for trace in traces
        for k in kernel_map.kernels(without_data(trace))
    ]
