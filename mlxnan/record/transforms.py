"""Records `grad`, `vjp`, `jvp`, `vmap`, `checkpoint` and `custom_function` as nodes with bodies."""

from functools import partial
from typing import Any

from mlxnan.graph import trees
from mlxnan.graph.functions import Function, transform
from mlxnan.graph.nodes import Node
from mlxnan.graph.ops import GRADS
from mlxnan.record import calls, evaluations, identify
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.compiled import CompiledCall
from mlxnan.record.lazy import LiveValue
from mlxnan.record.recorder import Recorder, failsafe
from mlxnan.record.stand_ins import recorded
from mlxnan.record.state import paused, setting, thread


def apply(
    recorder: Recorder,
    op: str,
    functions: dict[str, Function],
    options: dict[str, Any],
    args: Args,
    kwargs: Kwargs,
) -> Any:
    """Run MLX's transform over stand-ins for `functions` that record what they do."""
    begun = recorder.begin(op, (args, kwargs), **options)
    if begun is None:
        return transform(op, functions, options)(*args, **kwargs)
    node, step = begun[0], recorder.step_for(*begun)
    node.template = trees.plain(node.template)
    written: dict[trees.Path, LiveValue] = {}
    stand_ins: dict[str, Function] = {
        role: partial(_run_body, recorder, node, role, function, written)
        for role, function in functions.items()
    }
    result = None
    try:
        with setting(step=step):
            result = transform(op, stand_ins, options)(*args, **kwargs)
    except BaseException:
        node.op = "call"  # what the body did before it raised can still be replayed
        del node.bodies[1:]
        raise
    finally:
        recorder.recognise((args, kwargs), written)
        written.clear()
        if node.bodies:
            recorder.finish(node, step, trees.arrays(result))
        if thread.step is None:
            evaluations.check_reads(recorder, step)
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
    """MLX calls a rule during the backward pass, long after its node was added."""
    if thread.recorder is not recorder or thread.step is None:
        return function(*args, **kwargs)
    with recorder.body(role, trees.arrays((args, kwargs))) as body:
        node.bodies.append(body)
        result = recorded(function)(*args, **kwargs)
    with paused():
        recorder.close_body(body, result)
        body.template = trees.plain(body.template)
        if node.op in GRADS:  # these let the body write to its arguments
            written.update(recorder.slots_by_path((args, kwargs)))
    return result


def immediate(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """`mx.vjp` and `mx.jvp`, which take the function and its arguments at once."""
    kwargs = dict(kwargs)
    function = args[0] if args else kwargs.pop("fun", None)
    if not callable(function):
        return real(*args, **kwargs)
    in_order = dict(sorted(kwargs.items(), key=lambda item: item[0] != "primals"))
    return apply(recorder, name, {"call": function}, {}, args[1:], in_order)


def transformed_call(
    recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs
) -> Any:
    """A call of what `grad`, `vmap` or `checkpoint` returned, or `compile` before the patch."""
    transformed, args = args[0], args[1:]
    made = failsafe(identify.recipe)(transformed, args, kwargs)
    if made is None:
        return calls.opaque(recorder, "transform", transformed, args, kwargs)
    if made.op != "compile":
        return apply(recorder, made.op, {"call": made.function}, made.options, args, kwargs)
    call = CompiledCall(
        made.function, made.options["inputs"], made.options["outputs"], args, kwargs
    )
    return call.record(recorder, lambda: (transformed(*args, **kwargs), None), True)


def custom_call(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """A call of an `mx.custom_function`."""
    functions = failsafe(identify.custom_rules)(args[0])
    if functions is None:
        return calls.opaque(recorder, "custom_function", args[0], args[1:], kwargs)
    rules = tuple(role for role in functions if role != "call")
    return apply(recorder, "custom_function", functions, {"rules": rules}, args[1:], kwargs)


def custom_rule(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """`custom_function.vjp` and its two siblings."""
    for rule in (*args[1:], *kwargs.values()):
        identify.note_rule(rule, name.rpartition(".")[2])
    return real(*args, **kwargs)
