"""Compiled functions that draw the same noise in every call."""

import functools
from collections.abc import Iterable

from mlxnan.core.source import Frame
from mlxnan.fusion import stale_trace
from mlxnan.graph.nodes import Trace
from mlxnan.graph.walk import Visit, walk
from mlxnan.report.model import Hazard


def among(draws: Iterable[Visit]) -> dict[Visit, Hazard]:
    """Return the draws that take their keys from `mx.random.state` where that is not captured."""
    frozen_key, keyless = functools.cache(stale_trace.frozen_key), functools.cache(_keyless)
    found = {}
    for draw in draws:
        call = next((v for v in reversed(draw.ancestry()) if v.node.trace), None)
        if call is None or (trace := call.node.trace) is None:
            continue
        if draw.node.site.stack in keyless(trace) and (hazard := frozen_key(trace, call.site)):
            found[draw] = hazard
    return found


def _keyless(trace: Trace) -> set[tuple[Frame, ...]]:
    """Return the stacks of keyless draws, which `reseeded` keeps though it changes their `Var`s."""
    return {node.site.stack for node in walk(trace.body.nodes) if node.op == "random.next_key"}
