"""What happens when the program evaluates: the recording up to there closes as a `Evaluation`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import mlx.core as mx

from mlxnan.core import interrupts
from mlxnan.graph import trees
from mlxnan.graph.dag import Dag
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Evaluation, Input, Value
from mlxnan.record.calls import Args, Kwargs
from mlxnan.record.lazy import LiveValue, PendingNode, graph_of, upstream
from mlxnan.record.recorder import Recorder, failsafe
from mlxnan.record.state import thread

T = TypeVar("T")
Kept = dict[LiveValue, bool]  # the values that outlive an evaluation, and whether each needs a scan

# A program that never blocks would otherwise have us hold every evaluation.
_MOST_WAITING = 16


def read(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """A call that evaluates its arguments and waits for them."""
    return evaluate(recorder, trees.arrays((args, kwargs)), lambda: real(*args, **kwargs))


def read_later(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """`async_eval`, whose results are looked at when the program next waits."""
    arrays = trees.arrays((args, kwargs))
    return evaluate(recorder, arrays, lambda: real(*args, **kwargs), blocking=False)


def save(recorder: Recorder, name: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """A write to a file. The check comes first, so that an alarm spares the earlier file."""
    read(recorder, name, mx.eval, (trees.arrays((args, kwargs)),), {})
    return real(*args, **kwargs)


def evaluate(
    recorder: Recorder,
    arrays: list[mx.array],
    action: Callable[[], T],
    blocking: bool = True,
    names: list[str] | None = None,
) -> T:
    """Run an action that evaluates `arrays`, and tell the listener what it computed."""
    interrupts.raise_undelivered()
    if recorder.listener is None:
        return action()
    roots = _roots(recorder, arrays) or []
    if thread.step is not None:
        # A transform is still open, so there is no node to replay yet.
        result = action()
        thread.step.reads += roots
        return result
    opened = _open(recorder, roots)
    result = action()
    _close(recorder, opened, dict.fromkeys(roots) | dict(zip(roots, names or (), strict=False)))
    flush(recorder, leave=0 if blocking else _MOST_WAITING)
    interrupts.raise_undelivered()
    return result


def check_reads(recorder: Recorder, step: PendingNode) -> None:
    """Catch up on what the program evaluated inside a transform that has now ended."""
    roots, step.reads = step.reads, []
    if roots:
        _close(recorder, _open(recorder, roots), dict.fromkeys(roots))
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
    slots = [recorder.slot(array) for array in arrays]
    for slot, array in zip(slots, arrays, strict=True):
        if slot.array is None:
            slot.array = trees.snapshot(array)
    _vet_strangers(recorder)
    return slots


def _open(recorder: Recorder, roots: list[LiveValue]) -> tuple[Evaluation, Kept] | None:
    """The evaluation that is about to run, and the values in it that will outlive it."""
    if (found := _behind(roots)) is None:
        return None
    evaluation, slots, steps = found
    if recorder.preview is not None and steps:
        recorder.preview(evaluation, slots)
    kept = _let_go(recorder, roots, slots, steps)
    return None if kept is None else (evaluation, kept)


@failsafe
def _behind(roots: list[LiveValue]) -> tuple[Evaluation, list[LiveValue], list[PendingNode]]:
    slots, steps = upstream(roots)
    wanted = list(dict.fromkeys(slot.var for slot in roots))
    return Evaluation(graph_of(slots, steps), [], wanted), slots, steps


@failsafe
def _let_go(
    recorder: Recorder, roots: list[LiveValue], slots: list[LiveValue], steps: list[PendingNode]
) -> Kept:
    """Keep only what will outlive the evaluation, so that MLX can free the rest as it goes."""
    reached = Counter(slot.step for slot in slots)
    spent = Counter(slot for step in steps if _ends_here(step, reached) for slot in step.inputs)
    idle = _read_only_for_keys(slots, steps, reached)
    wanted, kept = set(roots), {}
    for slot in slots:
        if slot.step is not None and slot.array is not None:
            is_held = recorder.registry.is_held(slot)
            if slot in wanted or is_held or slot.uses > spent[slot]:
                kept[slot] = is_held or slot.uses > spent[slot] + idle[slot]
            else:
                slot.array = None
    if partly := [s for s in steps if s.node and s.node.bodies and not _ends_here(s, reached)]:
        recorder.unfinished.add(partly)
    return kept


def _read_only_for_keys(
    slots: list[LiveValue], steps: list[PendingNode], reached: Counter[PendingNode | None]
) -> Counter[LiveValue]:
    """What compiled calls read that have only their random state left to give.

    Their next replay needs it, but nothing can come of it: so it is with a sampler's logits.
    """
    partly = [s for s in steps if s.node and s.node.op == "compile" and not _ends_here(s, reached)]
    given = {slot.var for slot in slots} if partly else set()
    return Counter(
        slot
        for step in partly
        if step.node
        and all(v in given or (v.shape, v.dtype) == ((2,), mx.uint32) for v in step.node.outputs)
        for slot in step.inputs
    )


def _ends_here(step: PendingNode, reached: Counter[PendingNode | None]) -> bool:
    """False if other outputs may be evaluated later, and so still need the step's inputs."""
    node = step.node
    assert node is not None
    return reached[step] == len(node.outputs) and (node.op == "compile" or not node.bodies)


@failsafe
def _close(
    recorder: Recorder, opened: tuple[Evaluation, Kept] | None, roots: dict[LiveValue, str | None]
) -> None:
    if opened is None:
        return
    evaluation, kept = opened
    values = [
        Value(slot.var, slot.input, True, name)
        for slot, name in roots.items()
        if slot.input is not None and _may_alarm(slot.input, bool(recorder.waiting))
    ]
    # An operand need not have been evaluated (`zeros_like` reads only its shape), so ask MLX.
    others = [slot for slot in kept if slot not in roots]
    dag = Dag([slot.array for slot in others]) if others else None
    evaluated = [slot for i, slot in enumerate(others) if dag and dag.is_evaluated(i)]
    made = []
    for slot in [slot for slot in kept if slot in roots] + evaluated:
        held = Input(slot.array, "earlier")
        slot.mark_evaluated(held)
        made.append(held)
        if slot in roots or kept[slot]:
            values.append(Value(slot.var, held, slot in roots, roots.get(slot)))
    recorder.recent.add(evaluation.graph, made)
    if values:
        recorder.waiting.append(replace(evaluation, values=values))
        if evaluation.inspection is not None:
            evaluation.inspection.start()


def _may_alarm(held: Input, scans_are_due: bool) -> bool:
    """For an array that no op of this evaluation computes. Plain data never does."""
    if held.source == "earlier":
        return bool(held.provenance) or scans_are_due
    return held.source in ("unseen", "dropped")


def _vet_strangers(recorder: Recorder) -> None:
    """What another thread hands over is evaluated. A lazy array came from an unseen call."""
    strangers, recorder.strangers = recorder.strangers, []
    dag = Dag([slot.array for slot in strangers]) if strangers else None
    for position, slot in enumerate(strangers):
        if dag and slot.input is not None and not dag.is_evaluated(position):
            slot.input.source = "unseen"
            recorder.note_unseen(slot.input.site)
