"""Closes the recording so far into an `Evaluation`, each time that the program evaluates."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import mlx.core as mx

from mlxnan import compat
from mlxnan.core import interrupts
from mlxnan.graph import trees
from mlxnan.graph.dag import Dag
from mlxnan.graph.functions import Function
from mlxnan.graph.names import is_weight_key
from mlxnan.graph.nodes import Evaluation, Input, Use, Value
from mlxnan.graph.ops import REVERSE_MODE
from mlxnan.record import sites
from mlxnan.record.calls import Args, Kwargs, name_of_file
from mlxnan.record.lazy import LiveValue, PendingNode, graph_of, upstream
from mlxnan.record.recorder import Recorder, failsafe
from mlxnan.record.state import thread

T = TypeVar("T")
Kept = dict[LiveValue, bool]  # the values that outlive an evaluation, and whether each needs a scan

# A program that never blocks would otherwise have us hold every evaluation.
_MOST_WAITING = 16


class StartOver(Exception):
    """The listener has changed the arrays of an evaluation that has not run."""


def read(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Handle a call that evaluates its arguments and waits for them."""
    use = Use.READ if name.startswith("array.") else Use.EVALUATE
    raises = name == "array.__int__" and args[0].size == 1  # for a NaN or an Inf
    if raises or (use is Use.READ and recorder.follower()):  # which may give it another value
        evaluate(recorder, [args[0]], lambda: mx.eval(args[0]), use)
        return real(*args, **kwargs)
    return evaluate(recorder, trees.arrays((args, kwargs)), lambda: real(*args, **kwargs), use)


def read_later(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Handle `async_eval`, whose results are checked when the program next waits."""
    arrays = trees.arrays((args, kwargs))
    return evaluate(recorder, arrays, lambda: real(*args, **kwargs), Use.EVALUATE, blocking=False)


def save(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Handle a write to a file. The check comes first, so that an alarm spares the earlier file."""
    found = dict(trees.with_paths((args, kwargs)))
    here = failsafe(sites.here)()
    by_a_module = here is not None and any(frame.in_mlx for frame in here[0].stack[-1:])
    keys = [path[-1] if isinstance(path[-1], str) else "" for path in found]
    names = [f"model.{key}" if by_a_module and not is_weight_key(key) else key for key in keys]
    arrays = list(found.values())
    evaluate(recorder, arrays, lambda: mx.eval(arrays), Use.SAVE, names=names)
    if recorder.before_save is not None:
        recorder.before_save(arrays)
    result = real(*args, **kwargs)
    if recorder.after_save is not None:
        file = name_of_file(args[0] if args else kwargs.get("file"))
        if file is not None:
            recorder.after_save(file, arrays)
    return result


def evaluate(
    recorder: Recorder,
    arrays: list[mx.array],
    action: Callable[[], T],
    use: Use,
    blocking: bool = True,
    names: list[str] | None = None,
) -> T:
    """Run an action that evaluates `arrays`, and tell the listener what it computed."""
    interrupts.raise_undelivered()
    if recorder.listener is None:
        return action()
    recorder.reads += len(arrays)
    if follower := recorder.follower():
        follower.before_evaluation(use)
    roots = _roots(recorder, arrays) or []
    if thread.pending is not None:
        # A transform is still open, so there is no node to replay yet.
        result = action()
        thread.pending.reads = [*thread.pending.reads, *roots]
        return result
    try:
        opened = _open(recorder, roots, use)
    except StartOver:
        return evaluate(recorder, arrays, action, use, blocking, names)
    result = action()
    _close(recorder, opened, dict.fromkeys(roots) | dict(zip(roots, names or (), strict=False)))
    flush(recorder, leave=0 if blocking else _MOST_WAITING)
    interrupts.raise_undelivered()
    return result


def check_reads(recorder: Recorder, pending: PendingNode) -> None:
    """Catch up on what the program evaluated inside a transform that has now ended."""
    roots, pending.reads = list(pending.reads), ()
    if roots:
        _close(recorder, _open(recorder, roots, Use.EVALUATE), dict.fromkeys(roots))
        flush(recorder)


def flush(recorder: Recorder, leave: int = 0) -> None:
    """Hand waiting evaluations to the listener, oldest first."""
    while len(recorder.waiting) > leave and recorder.listener is not None:
        try:
            evaluation = recorder.waiting.pop(0)
        except IndexError:  # another thread took it
            return
        recorder.listener(evaluation)


@failsafe
def _roots(recorder: Recorder, arrays: list[mx.array]) -> list[LiveValue]:
    values = [recorder.value_of(array) for array in arrays]
    for live, array in zip(values, arrays, strict=True):
        if live.array is None:
            live.array = trees.snapshot(array)
    _check_unknown_arrays(recorder)
    return values


def _open(recorder: Recorder, roots: list[LiveValue], use: Use) -> tuple[Evaluation, Kept] | None:
    """Return the evaluation that is about to run, and the values in it that will outlive it."""
    if (found := _behind(roots)) is None:
        return None
    evaluation, values, nodes = found
    evaluation.use = use
    if recorder.preview is not None and nodes:
        recorder.preview(evaluation, values)
    kept = _let_go(recorder, roots, values, nodes)
    check = evaluation.inspection
    if check is not None and recorder.listener is not None and not check.before_run():
        flush(recorder)  # an earlier fault comes first
        recorder.listener(replace(evaluation, last_ops=None))
    return None if kept is None else (evaluation, kept)


@failsafe
def _behind(roots: list[LiveValue]) -> tuple[Evaluation, list[LiveValue], list[PendingNode]]:
    values, nodes = upstream(roots)
    wanted = list(dict.fromkeys(live.var for live in roots))
    return Evaluation(graph_of(values, nodes), [], wanted), values, nodes


@failsafe
def _let_go(
    recorder: Recorder, roots: list[LiveValue], values: list[LiveValue], nodes: list[PendingNode]
) -> Kept:
    """Keep only what will outlive the evaluation, so that MLX can free the rest as it goes."""
    reached = Counter([live.step for live in values])
    partly = dict.fromkeys([n for n in nodes if not _ends_here(n, reached)])
    spent = Counter([live for n in nodes if n not in partly for live in n.inputs])
    idle = _read_only_for_keys(values, partly)
    wanted, kept = set(roots), {}
    for live in values:
        if live.step is not None and live.array is not None:
            is_held = recorder.registry.is_held(live)
            if live in wanted or is_held or live.uses > spent[live]:
                kept[live] = is_held or live.uses > spent[live] + idle[live]
            else:
                live.array = None
    if transforms := [n for n in partly if n.node and n.node.bodies]:
        recorder.unfinished.add(transforms)
    return kept


def _read_only_for_keys(
    values: list[LiveValue], unfinished: Iterable[PendingNode]
) -> Counter[LiveValue]:
    """Count the operands of compiled calls that have only their random state left to give.

    Their next replay needs it, but nothing can come of it: so it is with a sampler's logits.
    """
    partly = [n for n in unfinished if n.node and n.node.op == "compile"]
    given = {live.var for live in values} if partly else set()
    return Counter(
        live
        for pending in partly
        if pending.node and all(v in given or compat.may_be_a_key(v) for v in pending.node.outputs)
        for live in pending.inputs
    )


def _ends_here(pending: PendingNode, reached: Counter[PendingNode | None]) -> bool:
    """Return False if other outputs may be evaluated later, and so still need the inputs."""
    node = pending.node
    assert node is not None
    return reached[pending] == len(node.outputs) and (node.op == "compile" or not node.bodies)


@failsafe
def _close(
    recorder: Recorder, opened: tuple[Evaluation, Kept] | None, roots: dict[LiveValue, str | None]
) -> None:
    if opened is None:
        return
    evaluation, kept = opened
    results = [
        Value(live.var, live.input, True, name)
        for live, name in roots.items()
        if live.input is not None and _may_alarm(live.input, evaluation.use, bool(recorder.waiting))
    ]
    # An operand need not have been evaluated (`zeros_like` reads only its shape), so ask MLX.
    others = [live for live in kept if live not in roots]
    dag = Dag([live.array for live in others]) if others else None
    evaluated = [live for i, live in enumerate(others) if dag and dag.is_evaluated(i)]
    made = []
    for live in [live for live in kept if live in roots] + evaluated:
        input = Input(live.array, "earlier", is_gradient=_is_gradient(live))
        live.mark_evaluated(input)
        made.append(input)
        if live in roots or kept[live]:
            results.append(Value(live.var, input, live in roots, roots.get(live)))
    recorder.recent.add(evaluation.graph, made)
    recorder.links.add(evaluation.graph, made)
    if results:
        recorder.waiting.append(replace(evaluation, values=results))
        if evaluation.inspection is not None:
            evaluation.inspection.after_run()


def _is_gradient(live: LiveValue) -> bool:
    node = live.step.node if live.step else None
    if node is None or node.op not in REVERSE_MODE:
        return False
    return node.op == "grad" or live.var not in node.outputs[: len(node.bodies[0].outputs)]


def _may_alarm(input: Input, use: Use, scans_are_due: bool) -> bool:
    """Return whether a result that this evaluation does not compute needs a scan."""
    if input.source == "earlier":
        return bool(input.provenance) or scans_are_due
    return use is Use.SAVE or input.source in ("unseen", "dropped")


def _check_unknown_arrays(recorder: Recorder) -> None:
    """Mark the lazy ones as unseen: what another thread hands over is already evaluated."""
    unknown, recorder.unknown = recorder.unknown, []
    dag = Dag([live.array for live in unknown]) if unknown else None
    for position, live in enumerate(unknown):
        if dag and live.input is not None and not dag.is_evaluated(position):
            live.input.source = "unseen"
            recorder.note_unseen(live.input.site)
