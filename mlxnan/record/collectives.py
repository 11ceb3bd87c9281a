"""Records what other ranks send."""

from typing import Any

import mlx.core as mx

from mlxnan.graph.ops import Function
from mlxnan.record.calls import Args, Kwargs, finish, start_record
from mlxnan.record.recorder import Recorder


def collective(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """A replay must never wait for other ranks, so what they sent starts a new record."""
    result = real(*args, **kwargs)
    alone = (kwargs.get("group") or mx.distributed.init()).size() == 1
    if alone and args and isinstance(args[0], mx.array):
        finish(recorder, recorder.begin("array.__copy__", (args[:1], {})), result)
    else:
        start_record(recorder, result, "unseen")
    return result
