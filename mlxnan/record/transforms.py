"""Records `grad`, `vjp`, `jvp`, `vmap`, `checkpoint` and `custom_function` as nodes with bodies."""

from functools import partial
from typing import Any

from mlxnan.graph import trees
from mlxnan.graph.functions import Function, transform
from mlxnan.graph.nodes import Call, Node, Options
from mlxnan.graph.ops import GRADS
from mlxnan.patch.stand_ins import intercepted
from mlxnan.record import calls, evaluations, identify
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.compiled import CompiledCall
from mlxnan.record.lazy import LiveValue
from mlxnan.record.recorder import Recorder, failsafe
from mlxnan.record.state import paused, setting, thread


def apply(
    recorder: Recorder, op: str, functions: dict[str, Function], options: Options, call: Call
) -> Any:
    """Run MLX's transform over stand-ins for `functions` that record what they do."""
    args, kwargs = call
    if follower := recorder.follower() if op in GRADS else None:
        follower.before_call()
    begun = recorder.begin(op, call, **options)
    if begun is None:
        return transform(op, functions, options)(*args, **kwargs)
    node, pending = begun[0], recorder.pending_for(*begun)
    node.template = trees.plain(node.template)
    written: dict[trees.Path, LiveValue] = {}
    stand_ins: dict[str, Function] = {
        role: partial(_run_body, recorder, node, role, function, written)
        for role, function in functions.items()
    }
    result = None
    try:
        with setting(pending=pending):
            result = transform(op, stand_ins, options)(*args, **kwargs)
    except BaseException:
        node.op = "call"  # what the body did before it raised can still be replayed
        del node.bodies[1:]
        raise
    finally:
        recorder.rebind((args, kwargs), written)
        written.clear()
        if node.bodies:
            recorder.finish(node, pending, trees.arrays(result))
            if follower is not None:
                follower.after_call(node)
        if thread.pending is None:
            evaluations.check_reads(recorder, pending)
    return result


def _run_body(
    recorder: Recorder,
    node: Node,
    role: str,
    function: Function,
    written: dict[trees.Path, LiveValue],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run and record one body. MLX calls a rule in the backward pass, long after its node."""
    if thread.recorder is not recorder or thread.pending is None:
        return function(*args, **kwargs)
    body = recorder.open_body(role, trees.arrays((args, kwargs)))
    with setting(nodes=body.nodes, paused=False):
        node.bodies.append(body)
        result = intercepted(function)(*args, **kwargs)
    with paused():
        recorder.close_body(body, result)
        body.template = trees.plain(body.template)
        if node.op in GRADS:  # these let the body write to its arguments
            written.update(recorder.values_by_path((args, kwargs)))
    return result


def immediate(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Record `mx.vjp` or `mx.jvp`, which take the function and its arguments at once."""
    kwargs = dict(kwargs)
    function = args[0] if args else kwargs.pop("fun", None)
    if not callable(function):
        return real(*args, **kwargs)
    in_order = dict(sorted(kwargs.items(), key=lambda item: item[0] != "primals"))
    return apply(recorder, name, {"call": function}, {}, (args[1:], in_order))


def transformed_call(
    recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs
) -> Any:
    """Record a call of what `grad`, `vmap`, `checkpoint` or an unpatched `compile` returned."""
    transformed, args = args[0], args[1:]
    made = failsafe(identify.recipe)(transformed, args, kwargs)
    if made is None:
        return calls.opaque(recorder, "transform", transformed, args, kwargs)
    if made.op != "compile":
        return apply(recorder, made.op, {"call": made.function}, made.options, (args, kwargs))
    call = CompiledCall(made.function, *made.state, (args, kwargs))
    return call.record(recorder, lambda: (transformed(*args, **kwargs), None), is_foreign=True)


def custom_call(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Record a call of an `mx.custom_function`."""
    functions = failsafe(identify.custom_rules)(args[0])
    if functions is None:
        return calls.opaque(recorder, "custom_function", args[0], args[1:], kwargs)
    rules = tuple(role for role in functions if role != "call")
    return apply(recorder, "custom_function", functions, {"rules": rules}, (args[1:], kwargs))


def custom_rule(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Note the role of a rule that is given to `custom_function.vjp`, `.jvp` or `.vmap`."""
    for rule in (*args[1:], *kwargs.values()):
        identify.note_rule(rule, name.rpartition(".")[2])
    return real(*args, **kwargs)
