"""Turns a finding, which speaks of taps, into a story in the user's terms."""

from dataclasses import replace
from itertools import takewhile
from typing import Literal

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.core.source import Origin, PathStep, Place
from mlxnan.graph import ops
from mlxnan.graph.provenance import BirthKind
from mlxnan.origin import causes, inside_op
from mlxnan.origin.births import Birth, BirthAnalysis
from mlxnan.origin.search import BadElement, CausalPath
from mlxnan.replay.one_op import element
from mlxnan.replay.tapped_run import op_name
from mlxnan.replay.taps import Tap
from mlxnan.report.words import spelled


def describe_origin(analysis: BirthAnalysis, causal_path: CausalPath) -> Origin:
    origin = causal_path.origin
    story = origin.birth.story or _beginning(analysis, origin)
    if story.place.kind == "input":
        story = _with_input_name(analysis, story, causal_path.path)
    if causal_path.nan is None:
        story = replace(story, nan=None)
    elif causal_path.nan is not origin:
        story = replace(
            story, nan=causal_path.nan.birth.story.nan if causal_path.nan.birth.story else None
        )
        story = replace(story, nan=story.nan or describe_place(analysis, causal_path.nan))
    elif origin.birth.story is None:
        story = replace(story, nan=story.place)
    if causal_path.written is not None:
        story = replace(story, written=written_place(analysis, causal_path.written))
    return replace(story, path=(story.path + _steps(analysis, causal_path))[:_LONGEST_PATH])


# A value can stay in a program's state for ever, and its story must not grow with it.
_LONGEST_PATH = 100_000


def written_place(analysis: BirthAnalysis, birth: Birth) -> Place:
    if birth.story is not None:
        return birth.story.place
    found = describe_place(
        analysis, BadElement(birth, masks.first(birth.mask, 1)[1]), with_operands=False
    )
    return replace(found, input=analysis.names.of([analysis.tapped.taps[birth.tap].var])[0])


def describe_place(
    analysis: BirthAnalysis, bad_element: BadElement, with_operands: bool = True
) -> Place:
    i = bad_element.birth.tap
    tap, array, site = analysis.tapped.taps[i], analysis.tapped.values[i], analysis.site(i)
    value = _spell(array[bad_element.index])
    same = masks.nan(array) if value == "nan" else array == array[bad_element.index]
    is_input = tap.visit is None or bad_element.birth.kind is BirthKind.DATA
    # The operand of an edit of ours is the value that it replaces, which would mislead.
    with_operands &= tap.visit is not None and tap.visit.node.op != "edit"
    found = (
        element(analysis.tapped, i, bad_element.index) if with_operands and not is_input else None
    )
    return Place(
        op=op_name(tap),
        kind="input" if is_input else "nan" if value == "nan" else "inf",
        phase=tap.phase,
        module=site.module_name,
        input=None,
        stack=site.stack,
        dtype=dtype_name(array.dtype),
        shape=tuple(array.shape),
        count=masks.count(same & bad_element.birth.mask),
        index=bad_element.index,
        value=value,
        operands=found.describe() if found else (),
        part=_part(tap),
    )


def _part(tap: Tap) -> Literal["value", "gradient", "tangent"]:
    if "vjp" in tap.derivative or tap.objective == "gradient":
        return "gradient"
    return "tangent" if tap.derivative else "value"


def _spell(value: mx.array) -> str:
    return "nan" if masks.nan(value) else "-inf" if mx.real(value) < 0 else "+inf"


def _beginning(analysis: BirthAnalysis, bad_element: BadElement) -> Origin:
    tapped, i = analysis.tapped, bad_element.birth.tap
    tap, where = tapped.taps[i], describe_place(analysis, bad_element)
    value = spelled(where.value)
    if tap.visit is None and tapped.graph.inputs[tap.var].source == "dropped":
        why = f"The {value} was evaluated so long after its step that the step's inputs were gone."
        return Origin(where, value, why, inside_op=None, unseen=True)
    if _is_unseen(analysis, tap):
        why = f"The {value} came out of a call that mlxnan could not see into."
        return Origin(where, value, why, inside_op=None, unseen=True)
    if where.kind == "input":
        return Origin(where, value, f"The {value} was already in the data: no op here computed it.")
    if found := element(tapped, i, bad_element.index):
        cause, is_inside = causes.cause(found), inside_op.is_inside(found)
        why = cause.why + causes.lost_epsilon(tapped, i, found)
        return Origin(
            where, cause.title, why, inside_op=is_inside, title_names_the_op=cause.names_op
        )
    why = f"The gradients from several uses of this value add up to {value} in {where.dtype}."
    return Origin(where, f"{value} gradient", why)


def _is_unseen(analysis: BirthAnalysis, tap: Tap) -> bool:
    if tap.visit is not None:
        return tap.visit.node.op == "opaque"
    return analysis.tapped.graph.inputs[tap.var].source == "unseen"


def only_moves(tap: Tap) -> bool:
    """Does nothing happen to a value here, beyond being placed, reshaped or cast?"""
    if tap.derivative or tap.objective:
        return False
    node = tap.visit.node if tap.visit and tap.is_computed else None
    return node is None or ops.display_name(node) in ops.MOVES


def _with_input_name(analysis: BirthAnalysis, story: Origin, path: list[int]) -> Origin:
    """Data may be cast or moved before it becomes a weight, so look along the path."""
    if any(step.op not in ops.MOVES for step in story.path[1:]):
        return story
    moved = takewhile(only_moves, (analysis.tapped.taps[i] for i in path))
    variables = [tap.var for tap in moved]
    name, module = analysis.names.of(variables)
    if name is None or (story.place.input and analysis.names.weights.keys().isdisjoint(variables)):
        return story
    named = replace(story.place, input=name, module=module or story.place.module)
    return replace(story, place=named, nan=named if story.nan == story.place else story.nan)


def _steps(analysis: BirthAnalysis, causal_path: CausalPath) -> tuple[PathStep, ...]:
    tapped = analysis.tapped
    changes = {
        c.birth.tap: c for c in (causal_path.origin, causal_path.nan) if c and not c.birth.story
    }
    steps, was_bad = [], True
    for i in causal_path.path:
        tap = tapped.taps[i]
        if i not in changes and not tap.is_computed:
            continue
        value = "finite" if was_bad and i not in tapped.bad else None
        if i in changes:
            value = _spell(tapped.values[i][changes[i].index])
        was_bad, module = i in tapped.bad, analysis.site(i).module_name
        in_rule = tap.backward and "vjp" not in tap.derivative
        steps.append(PathStep(op_name(tap), module, value, tap.phase, in_rule))
    return tuple(steps)
