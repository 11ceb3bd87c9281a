"""The traces of this process, oldest first: a kernel can be wrong because of an earlier one."""

from collections import deque
from dataclasses import replace

from mlxnan.graph.construct import blank
from mlxnan.graph.nodes import Graph, Input, Trace

MOST_TRACES = 512
traces: deque[Trace] = deque(maxlen=MOST_TRACES)


def remember(trace: Trace) -> None:
    """Log a trace without its function or data. Only one-element constants shape a kernel."""
    inputs = {
        var: input if input.array.size == 1 else Input(blank(input.array.shape, var.dtype), "given")
        for var, input in trace.frozen.inputs.items()
    }
    frozen = Graph(inputs, trace.frozen.nodes)
    traces.append(replace(trace, frozen=frozen, frozen_arrays={}, again=None))
