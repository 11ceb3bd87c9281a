"""What each thread is doing, as far as recording goes."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from mlxnan.graph import stack

if TYPE_CHECKING:
    from mlxnan.graph.nodes import Node
    from mlxnan.record.lazy import Step
    from mlxnan.record.recorder import Recorder


class ThreadState(threading.local):
    """Setting an attribute on the class sets it for every thread."""

    recorder: "Recorder | None" = None
    paused = False  # MLX or mlxnan is running, not the program
    allowed = False  # inside `mlxnan.allow()`
    step: "Step | None" = None  # the outermost open transform, or the innermost compile trace
    nodes: "list[Node] | None" = None  # of the innermost open body
    boundary: FrameType | None = None  # recorded stacks end here
    undelivered: BaseException | None = None  # raised where C could not pass it on


thread = ThreadState()
stack.CARRIED.append(thread)
# Counts MLX calls from threads that do not record, such as one that loads batches.
unrecorded = SimpleNamespace(calls=0)


def active() -> "Recorder | None":
    """The recorder that should see this thread's next call, if any."""
    return None if thread.paused else thread.recorder


@contextmanager
def setting(**values: Any) -> Iterator[None]:
    """Change this thread's state for a block."""
    own = vars(thread)
    earlier = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(earlier)


def paused() -> AbstractContextManager[None]:
    """Keep a block's MLX calls out of the recording."""
    return setting(paused=True)
