"""The measurements behind a verdict: against exact arithmetic, and on healthy operands."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlxnan.checks import compare, masks
from mlxnan.fixes.candidates import Candidate
from mlxnan.graph import functions, ops, trees
from mlxnan.graph.nodes import Call
from mlxnan.graph.walk import Visit
from mlxnan.replay.tapped_run import TappedRun
from mlxnan.upstream.tensors import as_float64

_ORDINARY = np.array([0.01, 0.1, 0.5, 0.9, 1.1, 2, 10, 1000])
_EXTREME = np.array([1e-30, 1e-12, 1e-7, 1 - 2.0**-23, 1, 1 + 2.0**-23])
_REAL_OPERANDS = 1 << 16


def changes_healthy(candidate: Candidate, tapped: TappedRun, to_the_edge: bool) -> bool:
    """Return whether a guard changes its op for healthy operands: the run's, or ordinary ones.

    A cure must be right `to_the_edge` of the domain, since that is where the true values lie.
    """
    visit = candidate.guarded
    if visit is None:
        return False
    if (name := ops.display_name(visit.node)) not in ops.DOMAINS:
        return _changes_a_root(candidate, visit, tapped)
    domain, is_reflected = ops.DOMAINS[name], ops.is_reflected(visit.node)
    at = 1 - domain.operand if is_reflected else domain.operand
    given = [tapped.values[i] for i in tapped.operands.get(visit, [])]
    real = as_float64(given[-1 if at else 0].reshape(-1)[:_REAL_OPERANDS]) if given else np.zeros(0)
    inside = real[(real != 0) & (domain.low < real) & (real < domain.high)]
    sizes = np.concatenate([_ORDINARY, _EXTREME]) if to_the_edge else _ORDINARY
    probe = mx.array(np.concatenate([sizes, -sizes, inside]).astype(np.float32))
    # With a whole exponent, a negative base is healthy too.
    args: list[Any] = [2.0, 2.0] if name in ops.SYMBOLS else [None]
    args[at] = probe

    def run(call: Call) -> list[mx.array]:
        return [getattr(mx, name)(*(call[0][::-1] if is_reflected else call[0]))]

    call: Call = tuple(args), {}
    old, new = run(call)[0], candidate.edits[0].run(visit, call, run)[0]
    share = compare.tolerance(visit.node.outputs[0].dtype)
    return bool((~masks.bad(old) & ~mx.isclose(new, old, rtol=share, atol=share / 10)).any())


def _changes_a_root(candidate: Candidate, visit: Visit, tapped: TappedRun) -> bool:
    """Return whether an epsilon under a root changes one of the run's norms that is not 0."""
    given = [tapped.values[i] for i in tapped.operands.get(visit, [])]
    if not given:
        return False

    def run(call: Call) -> list[mx.array]:
        return [functions.function_of(visit.node)(*call[0], **call[1])]

    def changes(x: mx.array) -> mx.array:
        call = trees.fill(visit.node.template, [x])
        old, new = run(call)[0], candidate.edits[0].run(visit, call, run)[0]
        return (old > 0) & (mx.abs(new - old) > compare.tolerance(old.dtype) * old)

    for _ in range(tapped.taps[tapped.operands[visit][0]].batch):
        changes = mx.vmap(changes)
    return bool(changes(given[0]).any())


def other_infs(new: mx.array, true: mx.array, may_be_finite: bool) -> mx.array:
    """Return where an Inf stands for a true number or, unless that may be, the reverse."""
    differs = masks.inf(new) != masks.inf(true.astype(new.dtype))
    return differs & masks.inf(new) if may_be_finite else differs


def agrees_at(new: mx.array, true: mx.array, elements: mx.array, share: float) -> bool:
    """Return whether an array has the true values at some elements, taken together."""
    if not new.shape == true.shape == elements.shape or not elements.any():
        return False
    chosen, everywhere = np.array(elements), as_float64(true)
    wanted, gap = everywhere[chosen], (as_float64(new) - everywhere)[chosen]
    floor = 0 if wanted.all() else 1e-6 * np.abs(everywhere[np.isfinite(everywhere)]).max(initial=0)
    is_near = np.abs(gap).sum() <= share * np.abs(wanted).sum() + (floor + 1e-7) * gap.size
    return bool(np.isfinite(wanted).all() and is_near)
