"""What a recorded graph needs before it is replayed: its traces, and a device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from mlxnan.core import interrupts
from mlxnan.graph.construct import Shape
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Graph, Trace
from mlxnan.graph.walk import walk
from mlxnan.record import collectives
from mlxnan.record.compiled import attach
from mlxnan.record.patch import recording
from mlxnan.record.recorder import Recorder


def own_recording() -> AbstractContextManager[None]:
    """Record a block, such as a trace, apart from any recording that is under way."""
    return recording(Recorder())


@contextmanager
def replayable(graph: Graph) -> Iterator[None]:
    """Give an evaluated graph its missing traces and what collectives sent, and pick a device."""
    add_missing_traces(graph)
    collectives.fill_in(graph)
    with device_for(graph):
        yield


def add_missing_traces(graph: Graph) -> None:
    """Give a trace to each call that MLX traced before recording began."""
    late = [node for node in walk(graph.nodes) if node.late_trace is not None]
    for node in late:
        assert node.late_trace is not None
        with own_recording():
            trace = node.late_trace()
        attach(node, trace)
        graph.inputs.update(trace.frozen.inputs)


class ProgramRaised(Exception):
    """The function's Python no longer runs, which is no fault of ours."""


def retrace(trace: Trace, shapes: list[Shape]) -> Trace:
    """Trace a function again for these shapes. Raise `ProgramRaised` if its Python does."""
    assert trace.again is not None
    try:
        with own_recording():
            return trace.again(shapes)
    except Exception as error:
        interrupts.pass_on(error)
        raise ProgramRaised(f"{type(error).__name__}: {error}") from error
