"""Follows the arrays that a recording left unevaluated, until the program evaluates or drops them.

Nothing else is recorded meanwhile, and what these calls make by themselves counts as allowed.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlxnan.core import interrupts
from mlxnan.graph import indexing, trees
from mlxnan.graph.nodes import BirthKind
from mlxnan.graph.walk import walk
from mlxnan.record import transform_probe
from mlxnan.record.lazy import LiveValue, upstream
from mlxnan.record.recorder import Recorder
from mlxnan.record.state import allowing, paused, setting

# MLX stays patched meanwhile, which slows each call a little. An array that is still unevaluated
# after so many calls has most likely been evaluated unseen, inside a transform.
MOST_CALLS = 10_000


def are_in(recorder: Recorder) -> bool:
    """Forget all other arrays of a recording, and return whether any may hide a fault."""
    recorder.registry.keep_only(_is_open)
    values, pending = upstream(live for _, live in recorder.registry.live())
    nodes = list(walk([each.node for each in pending if each.node]))
    has_floats = any(mx.issubdtype(live.var.dtype, mx.inexact) for live in values)
    return has_floats or any(indexing.takes_indices(node.op) for node in nodes)


def _is_open(live: LiveValue) -> bool:
    parts = live.input.provenance if live.input else ()
    return live.step is not None or any(part.kind is BirthKind.FAULT for part in parts)


class Leftovers:
    """The arrays of one recording. `on_end` is called when none is left."""

    def __init__(
        self, recorder: Recorder, is_checked: Callable[[str], bool], on_end: Callable[[], None]
    ) -> None:
        self.recorder, self._is_checked, self.end = recorder, is_checked, on_end
        self._calls = 0

    def are_among(self, arguments: Any) -> bool:
        """Count a call, and return whether it is to be recorded."""
        registry = self.recorder.registry
        self._calls += 1
        if registry.is_empty or self._calls > MOST_CALLS:
            interrupts.raise_undelivered()  # an alarm that numpy has dropped
            self.end()
            return False
        if not any(map(registry.get, trees.arrays(arguments))):
            return False
        with paused():
            return not transform_probe.inside_transform()

    def record(self, op: str, handle: Callable[[], Any], evaluates: bool) -> Any:
        """Run the handler of a call."""
        recorder = self.recorder
        with setting(recorder=recorder, paused=True), allowing(not self._is_checked(op)):
            result = handle()
            unknown, recorder.unknown = recorder.unknown, []
        if evaluates or unknown:
            recorder.registry.keep_only(_is_open)
        if recorder.registry.is_empty:
            self.end()
        return result

    def hand_to(self, recorder: Recorder) -> None:
        """Let a new recording go on with the arrays."""
        for array, live in self.recorder.registry.live():
            if _is_open(live):
                live.owners = ()
                recorder.registry.bind(array, live)
        self.end()
