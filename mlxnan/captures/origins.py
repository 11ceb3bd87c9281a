"""Marks as JSON and back: what earlier evaluations showed of an input's non-finite elements."""

from collections.abc import Callable
from typing import Any

from mlxnan.captures.validate import Table, counts, one_of, optional, several, typed
from mlxnan.core.source import Frame, Origin, PathStep, Place

_PLACES = ("origin", "nan", "written")
_TITLES_THAT_NAME_THE_OP = ("division by zero", "log of zero")  # format 1 has no field for that
_PHASES = ("forward", "backward")


def encode(story: Origin, frame: Callable[[Frame], int]) -> dict[str, Any]:
    places = dict(zip(_PLACES, (story.place, story.nan, story.written), strict=True))
    return {name: place and _encode_place(place, frame) for name, place in places.items()} | {
        "title": story.title,
        "why": story.why,
        "path": [[step.op, step.module, step.value, step.phase] for step in story.path],
        "inside_op": story.inside_op,
        "unseen": story.unseen,
        "time": story.time,
    }


def _encode_place(place: Place, frame: Callable[[Frame], int]) -> dict[str, Any]:
    plain = ("op", "kind", "phase", "module", "input", "dtype", "count", "value", "part")
    return {name: getattr(place, name) for name in plain} | {
        "stack": list(map(frame, place.stack)),
        "shape": list(place.shape),
        "index": list(place.index),
        "operands": list(place.operands),
    }


def decode(entry: Any, frames: Table[Frame]) -> Origin:
    nan, written = (
        None if entry[name] is None else _decode_place(entry[name], frames) for name in _PLACES[1:]
    )
    return Origin(
        place=_decode_place(entry["origin"], frames),
        title=typed(entry["title"], str),
        why=typed(entry["why"], str),
        nan=nan,
        written=written,
        path=tuple(
            PathStep(
                typed(op, str), optional(module, str), optional(value, str), one_of(phase, *_PHASES)
            )
            for op, module, value, phase in entry["path"]
        ),
        inside_op=optional(entry["inside_op"], bool),
        unseen=typed(entry["unseen"], bool),
        title_names_the_op=entry["title"] in _TITLES_THAT_NAME_THE_OP,
        time=typed(entry["time"], int),
    )


def _decode_place(entry: Any, frames: Table[Frame]) -> Place:
    return Place(
        op=typed(entry["op"], str),
        kind=one_of(entry["kind"], "nan", "inf", "index", "input"),
        phase=one_of(entry["phase"], *_PHASES),
        module=optional(entry["module"], str),
        input=optional(entry["input"], str),
        stack=tuple(frames.each(entry["stack"])),
        dtype=typed(entry["dtype"], str),
        shape=counts(entry["shape"]),
        count=typed(entry["count"], int),
        index=counts(entry["index"]),
        value=typed(entry["value"], str),
        operands=several(entry["operands"], str),
        part=one_of(entry["part"], "value", "gradient", "tangent"),
    )
