"""Compiled functions that draw the same noise in every call."""

from mlxnan.fusion import hazards
from mlxnan.graph.nodes import walk
from mlxnan.graph.replay import Visit
from mlxnan.report.data import Hazard


def hazard(draw: Visit) -> Hazard | None:
    """For a draw that takes its key from `mx.random.state`, which the function has not captured."""
    for call in reversed(draw.ancestry()):
        if (trace := call.node.trace) is not None:
            # `reseeded` puts an op between the split and the draw, so they are paired by place.
            splits = (node for node in walk(trace.body.nodes) if node.op == "random.next_key")
            takes_the_state = any(split.site == draw.node.site for split in splits)
            return hazards.frozen_key(trace, call.site) if takes_the_state else None
    return None
