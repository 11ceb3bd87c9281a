"""Turns a finding, which speaks of signals, into a story in the user's terms."""

from dataclasses import replace
from itertools import takewhile
from typing import Literal

import mlx.core as mx

from mlxnan.checks.formats import dtype_name
from mlxnan.diagnose import causes, epsilons, knowledge, masks, opinions
from mlxnan.diagnose.births import Analysis, Birth, Kind
from mlxnan.diagnose.lineage import op_name
from mlxnan.diagnose.operands import element
from mlxnan.diagnose.origin import Culprit, Finding
from mlxnan.diagnose.story import Story
from mlxnan.diagnose.taps import Signal
from mlxnan.report.data import PathStep, Place
from mlxnan.report.words import spelled


def tell(analysis: Analysis, finding: Finding) -> Story:
    origin = finding.origin
    story = origin.birth.story or _beginning(analysis, origin)
    if story.origin.kind == "input":
        story = _with_input_name(analysis, story, finding.path)
    if finding.nan is None:
        story = replace(story, nan=None)
    elif finding.nan is not origin:
        story = replace(story, nan=finding.nan.birth.story.nan if finding.nan.birth.story else None)
        story = replace(story, nan=story.nan or place(analysis, finding.nan))
    elif origin.birth.story is None:
        story = replace(story, nan=story.origin)
    if finding.written is not None:
        story = replace(story, written=written_place(analysis, finding.written))
    return replace(story, path=(story.path + _steps(analysis, finding))[:_LONGEST_PATH])


# A value can stay in a program's state for ever, and its story must not grow with it.
_LONGEST_PATH = 100_000


def written_place(analysis: Analysis, birth: Birth) -> Place:
    if birth.story is not None:
        return birth.story.origin
    found = place(analysis, Culprit(birth, masks.first(birth.mask, 1)[1]), with_operands=False)
    return replace(found, input=analysis.names.of([analysis.seen.signals[birth.signal].var])[0])


def place(analysis: Analysis, culprit: Culprit, with_operands: bool = True) -> Place:
    i = culprit.birth.signal
    signal, array, site = analysis.seen.signals[i], analysis.seen.values[i], analysis.site(i)
    value = _spell(array[culprit.index])
    same = masks.nan(array) if value == "nan" else array == array[culprit.index]
    is_input = signal.visit is None or culprit.birth.kind is Kind.DATA
    # The operand of an edit of ours is the value that it replaces, which would mislead.
    with_operands &= signal.visit is not None and signal.visit.node.op != "edit"
    found = element(analysis.seen, i, culprit.index) if with_operands and not is_input else None
    return Place(
        op=op_name(signal),
        kind="input" if is_input else "nan" if value == "nan" else "inf",
        phase="backward" if signal.backward else "forward",
        module=site.module_name,
        input=None,
        stack=site.stack,
        dtype=dtype_name(array.dtype),
        shape=tuple(array.shape),
        count=masks.count(same & culprit.birth.mask),
        index=culprit.index,
        value=value,
        operands=found.describe() if found else (),
        part=_part(signal),
    )


def _part(signal: Signal) -> Literal["value", "gradient", "tangent"]:
    if "vjp" in signal.derivative or signal.objective == "gradient":
        return "gradient"
    return "tangent" if signal.derivative else "value"


def _spell(value: mx.array) -> str:
    return "nan" if masks.nan(value) else "-inf" if mx.real(value) < 0 else "+inf"


def _beginning(analysis: Analysis, culprit: Culprit) -> Story:
    seen, i = analysis.seen, culprit.birth.signal
    signal, where = seen.signals[i], place(analysis, culprit)
    value = spelled(where.value)
    if signal.visit is None and seen.graph.inputs[signal.var].source == "dropped":
        why = f"The {value} was evaluated so long after its step that the step's inputs were gone."
        return Story(where, value, why, inside_op=None, unseen=True)
    if _is_unseen(analysis, signal):
        why = f"The {value} came out of a call that mlxnan could not see into."
        return Story(where, value, why, inside_op=None, unseen=True)
    if where.kind == "input":
        return Story(where, value, f"The {value} was already in the data: no op here computed it.")
    if found := element(seen, i, culprit.index):
        title, why = causes.cause(found)
        why += epsilons.lost_epsilon(seen, i, found)
        return Story(where, title, why, inside_op=opinions.is_inside(found))
    why = f"The gradients from several uses of this value add up to {value} in {where.dtype}."
    return Story(where, f"{value} gradient", why)


def _is_unseen(analysis: Analysis, signal: Signal) -> bool:
    if signal.visit is not None:
        return signal.visit.node.op == "opaque"
    return analysis.seen.graph.inputs[signal.var].source == "unseen"


def only_moves(signal: Signal) -> bool:
    """Does nothing happen to a value here, beyond being placed, reshaped or cast?"""
    if signal.derivative or signal.objective:
        return False
    node = signal.visit.node if signal.visit and signal.is_computed else None
    return node is None or knowledge.name(node) in knowledge.MOVES


def _with_input_name(analysis: Analysis, story: Story, path: list[int]) -> Story:
    """Data may be cast or moved before it becomes a weight, so look along the path."""
    if any(step.op not in knowledge.MOVES for step in story.path[1:]):
        return story
    moved = takewhile(only_moves, (analysis.seen.signals[i] for i in path))
    variables = [signal.var for signal in moved]
    name, module = analysis.names.of(variables)
    if name is None or (story.origin.input and analysis.names.weights.keys().isdisjoint(variables)):
        return story
    named = replace(story.origin, input=name, module=module or story.origin.module)
    return replace(story, origin=named, nan=named if story.nan == story.origin else story.nan)


def _steps(analysis: Analysis, finding: Finding) -> tuple[PathStep, ...]:
    seen = analysis.seen
    changes = {c.birth.signal: c for c in (finding.origin, finding.nan) if c and not c.birth.story}
    steps, was_bad = [], True
    for i in finding.path:
        signal = seen.signals[i]
        if i not in changes and not signal.is_computed:
            continue
        value = "finite" if was_bad and i not in seen.bad else None
        if i in changes:
            value = _spell(seen.values[i][changes[i].index])
        was_bad, module = i in seen.bad, analysis.site(i).module_name
        phase = "backward" if "vjp" in signal.derivative else "forward"
        steps.append(PathStep(op_name(signal), module, value, phase))
    return tuple(steps)
