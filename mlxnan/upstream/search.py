"""Picks the guilty operand of an origin, follows it back, and keeps what a replay proves."""

from collections.abc import Iterator
from itertools import chain, islice

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.containment import suppressed
from mlxnan.graph import ops, trees
from mlxnan.graph.devices import SMALLEST_NORMAL, flushes
from mlxnan.origin.search import CausalPath
from mlxnan.replay.tapped_run import TappedRun, operands
from mlxnan.upstream import factors, logic, proof, rounding
from mlxnan.upstream.exact import Exact
from mlxnan.upstream.finding import Finding
from mlxnan.upstream.tensors import (
    Elements,
    Run,
    Tensor,
    as_float64,
    before_broadcast,
    maker,
    sources,
)

_MOST_PROOFS = 3


def find(tapped: TappedRun, causal_path: CausalPath) -> Finding | None:
    """Return where the origin's operand went wrong, or None if it is ordinary or nothing tells."""
    birth = causal_path.origin.birth
    origin = Tensor(Run(tapped), birth.tap).at(causal_path.origin.index)
    if birth.earlier_origin is not None:
        origin = _first_bad(origin)
    if origin.tensor.input is not None:
        return Finding("data", origin, path=(origin,)) if origin.tensor.input.file else None
    if not origin.tensor.tap.is_computed or origin.tensor.layout.dtype == mx.complex64:
        return None
    kinds = factors.failed_before(origin.tensor), _findings(origin)
    tried = chain.from_iterable(islice(filter(None, kind), _MOST_PROOFS) for kind in kinds)
    return next((each for each in tried if proof.removes_the_fault(each, origin)), None)


def _first_bad(element: Elements) -> Elements:
    """Follow a non-finite element back into the evaluation in which it was born."""
    while True:
        element = maker(element)
        bad = [x.where(~np.isfinite(x.values)) for x in sources(element) if len(x.flat)]
        if (earlier := next((x for x in bad if len(x.flat)), None)) is None:
            return element
        element = earlier.where(np.array([0]))


def _findings(origin: Elements) -> Iterator[Finding | None]:
    tensor = origin.tensor
    if empty := [x for x in tensor.operands if not x.layout.size]:
        yield logic.follow_emptiness(empty[0])
        return
    if tensor.name == ops.ATTENTION:
        yield from _of_attention(origin)
        return
    given = [x for x in _operands(origin) if len(x.flat)]
    if not given:
        return
    exact = Exact([x.tensor for x in given])
    if (outside := _outside_domain(tensor, given)) is not None:
        yield from _of_domain(outside, ops.DOMAINS[tensor.name], exact)
    for part in given:
        values = part.values
        if (values == -np.inf).all() and not tensor.is_elementwise:
            yield logic.follow_uniform(part, is_reduced=True)
        elif outside is None and np.isfinite(values).all():
            largest = part.where(np.array([np.abs(values).argmax()]))
            if tensor.name not in ops.DOMAINS and not exact.has_integers:
                yield rounding.follow_overflow(largest, exact) if largest.values[0] else None
            elif rounding.is_far(largest.values, exact.at(largest))[0]:
                yield rounding.follow_error(largest, exact)
            yield logic.follow_large(largest)
            if tensor.tap.derivative and not values.any():  # as for the norm of a zero vector
                yield logic.follow_uniform(part, otherwise=rounding.error_at)


def _operands(origin: Elements) -> list[Elements]:
    """Return the operands' elements that the bad one was computed from."""
    tensor = origin.tensor
    if not tensor.tap.derivative:
        return sources(origin)
    if not tensor.is_elementwise:
        own = tensor.operands[tensor.tap.position :][:1]
        return [Elements(x, origin.flat) for x in own if x.shape == tensor.shape]
    # The replay lacks an operand that no gradient reads, such as a numerator.
    known = [Tensor(tensor.run, i) for i in operands(tensor.run.tapped, tensor.number)]
    # The gradient of an operand that was broadcast is a sum over many elements of the others.
    with suppressed(ValueError) as broadcasting:
        whole = np.broadcast_shapes(tensor.shape, *(x.shape for x in known))
    if broadcasting.error:  # `vmap` has given some of them more axes
        return []
    flat = origin.flat
    if whole != tensor.shape:
        every = np.arange(np.prod(whole, dtype=int))
        flat = every[before_broadcast(every, whole, tensor.shape) == flat[0]]
    return [Elements(x, before_broadcast(flat, whole, x.shape)) for x in known]


def _outside_domain(tensor: Tensor, given: list[Elements]) -> Elements | None:
    """Return the element of the operand that is finite, but outside the op's domain."""
    domain = ops.DOMAINS.get(tensor.name)
    if domain is None or tensor.tap.visit is None:
        return None
    parts = {x.tensor.tap.position: x for x in given}
    in_order = [parts.get(n) for n in range(len(tensor.tap.visit.node.inputs))]
    part = tensor.written(in_order)[domain.operand]
    if not isinstance(part, Elements):
        return None
    values = part.values
    if flushes(tensor.tap.visit.node.device, part.tensor.layout.dtype):
        values = np.where(np.abs(values) < SMALLEST_NORMAL, 0, values)
    inside = values != 0 if domain.only_not_zero else (domain.low < values) & (values < domain.high)
    outside = np.flatnonzero(~inside & np.isfinite(values))
    return part.where(outside[:1]) if len(outside) else None


def _of_domain(element: Elements, domain: ops.Domain, exact: Exact) -> Iterator[Finding | None]:
    real, true = element.values[0], exact.at(element)[0]
    edge = min(domain.low, domain.high, key=lambda bound: abs(bound - real))
    edge = 0 if domain.only_not_zero else edge
    if edge == 0 and rounding.is_far(real, true):
        yield rounding.follow_error(element, exact)
    elif real != true and (domain.holds(true) or abs(true - edge) < 1e-9):
        yield rounding.follow_edge(element, exact)
    if real == 0:
        yield logic.follow_uniform(element, otherwise=rounding.error_at)
    else:
        yield logic.follow_sign(element)


def _of_attention(origin: Elements) -> Iterator[Finding | None]:
    """Follow the row of the mask that belongs to the bad query, and any huge query or key."""
    tensor = origin.tensor
    if not tensor.operands or tensor.tap.visit is None:
        return
    mask = trees.fill(tensor.tap.visit.node.template, tensor.operands)[1].get("mask")
    if isinstance(mask, Tensor) and not tensor.tap.derivative and mask.shape:
        shape = (*tensor.shape[:-1], mask.shape[-1])
        first = origin.flat[0] // tensor.shape[-1] * shape[-1]
        row = Elements(mask, before_broadcast(first + np.arange(shape[-1]), shape, mask.shape))
        values = row.values
        if (values == (0 if mask.layout.dtype == mx.bool_ else -np.inf)).all():
            yield logic.follow_uniform(row, is_reduced=True)
        elif (values <= -logic.LARGE).all():
            yield logic.follow_large(row.where(np.argsort(values)[::-1]))
    for operand in tensor.operands[:3]:
        if not masks.bad(operand.array).any():
            largest = as_float64(mx.argmax(mx.abs(operand.array))).astype(int).reshape(1)
            yield logic.follow_large(Elements(operand, largest))
