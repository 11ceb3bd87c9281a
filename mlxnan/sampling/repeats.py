"""Compiled functions that draw the same noise in every call."""

import functools
from collections.abc import Iterable

from mlxnan.core.source import Frame
from mlxnan.fusion import stale_trace
from mlxnan.graph.nodes import Trace
from mlxnan.graph.walk import Visit, walk
from mlxnan.report.model import Hazard


def among(draws: Iterable[Visit]) -> dict[Visit, Hazard]:
    """The draws that take their keys from `mx.random.state` where that is not captured."""
    frozen_key, keyless, found = (
        functools.cache(stale_trace.frozen_key),
        functools.cache(_keyless),
        {},
    )
    for draw in draws:
        call = next((v for v in reversed(draw.ancestry()) if v.node.trace), None)
        if call is None or (trace := call.node.trace) is None:
            continue
        if draw.node.site.stack in keyless(trace) and (hazard := frozen_key(trace, call.site)):
            found[draw] = hazard
    return found


def _keyless(trace: Trace) -> set[tuple[Frame, ...]]:
    """Where it draws without a key. Not by value, since `reseeded` puts an op before the draw."""
    return {node.site.stack for node in walk(trace.body.nodes) if node.op == "random.next_key"}
