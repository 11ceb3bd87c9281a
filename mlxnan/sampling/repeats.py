"""Compiled functions that draw the same noise in every call."""

from mlxnan.fusion import hazards
from mlxnan.graph.nodes import Node, walk
from mlxnan.graph.replay import Visit
from mlxnan.report.data import Hazard, headline_frame


def hazard(draw: Visit) -> Hazard | None:
    """For a draw that takes its key from `mx.random.state`, which the function has not captured."""
    calls = [outer for outer in draw.ancestry() if outer.node.trace is not None]
    if not calls or (trace := calls[-1].node.trace) is None:
        return None
    splits = [node for node in walk(trace.body.nodes) if node.op == "random.next_key"]
    if not any(_feeds(split, draw.node) for split in splits):
        return None
    if frozen := hazards.frozen_key(trace, calls[-1].site):
        return frozen
    stack = splits[0].site.within(calls[-1].site).stack
    if splits[-1].outputs[0] in trace.body.outputs or not stack:
        return None
    advice = (
        f"{trace.name}() does not advance the random state, so its calls repeat the same draw. "
        "Add mx.random.state to outputs."
    )
    return Hazard("frozen-key", headline_frame(stack), advice)


def _feeds(split: Node, draw: Node) -> bool:
    """`reseeded` may have put an op between them, so they are paired by their place."""
    return split.outputs[1] in draw.inputs or split.site == draw.site
