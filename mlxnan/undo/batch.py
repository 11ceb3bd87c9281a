"""Says what was in the batch of a step, in terms by which the user can find it in the data."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.containment import suppressed
from mlxnan.core.source import Place
from mlxnan.graph.nodes import Input
from mlxnan.graph.ops import LOOKUPS, display_name
from mlxnan.graph.walk import backward_slice
from mlxnan.history.training_steps import argument_names
from mlxnan.replay.interpreter import replay
from mlxnan.report.sections.skips import BatchArray
from mlxnan.undo import flow, variables
from mlxnan.undo.step import Effects

_MOST_ARRAYS, _MOST_VALUES = 6, 64


def of_a_step(effects: Effects, rows: Sequence[int], place: Place | None) -> tuple[BatchArray, ...]:
    """Describe the arrays that a step reads and did not get from training.

    `rows` are known to be bad, as is that of the element at `place`, if that has the batch's rows.
    """
    step, graph = effects.step, effects.graph
    node, places = step.node, step.before.places
    carried = {*effects.state.values(), *step.weights}
    carried.update(var for path, var in places.items() if variables.name_of(path) is None)
    if node.trace is not None:
        labels = zip(node.inputs, node.trace.body.names.values(), strict=False)
        names = {var: name for var, name in labels if not name.startswith("state.")}
    else:
        names = dict(zip(node.inputs, argument_names(node), strict=True))
        earlier = set(flow.operands(step.previous.node)) if step.previous else set()
        names |= {v: "" for v in flow.operands(node) if v not in names and v not in earlier}
    if step.previous is not None:
        # A bad target that the last step's weights gave is this step's batch all the same.
        marked = {var for var, given in graph.inputs.items() if given.reported}
        carried.update(step.previous.marks_so_far().keys() - marked)
    batch = [var for var in names if var not in carried and var.dtype != mx.uint32] or [
        var for var in names if var not in carried
    ]
    # The indices that picked the batch say most about where it is from.
    picks = (n for n in graph.nodes if display_name(n) in LOOKUPS and n.outputs[0] in batch)
    batch = list(dict.fromkeys([*batch, *(var for n in picks for var in n.inputs[1:])]))
    for path, var in sorted(places.items(), key=lambda place: -len(place[0])):
        if var in batch and (node.trace is None or var not in names):
            names[var] = variables.name_of(path) or names.get(var, "")
    named = [var for var in batch if names.get(var)] or batch
    known = {v: effects.old(v) for v in named[:_MOST_ARRAYS]}
    missing = [var for var, given in known.items() if given is None]
    if missing:
        again = replay(backward_slice(graph, missing, {}), missing)
        known |= {var: Input(x, "earlier") for var, x in zip(missing, again, strict=True)}
    arrays = {names.get(v) or f"array {i}": x.array for i, (v, x) in enumerate(known.items()) if x}
    if place is not None and any(x.shape[:1] == place.shape[:1] for x in arrays.values()):
        rows = place.index[:1]
    return _described(arrays, rows)


def _described(arrays: dict[str, mx.array], rows: Sequence[int]) -> tuple[BatchArray, ...]:
    """Describe a batch by one row: the first that is known to be bad, or else the first."""
    sizes = [array.shape[0] for array in arrays.values() if array.ndim]
    flags = checks.nonfinite(list(arrays.values()))
    bad = {n: masks.bad(x) for (n, x), flag in zip(arrays.items(), flags, strict=True) if flag}
    firsts = [masks.first(mask, 1)[1] for mask in bad.values() if mask.shape[:1] == (*sizes[:1],)]
    row = next(iter([*rows, *(index[0] for index in firsts if index)]), None)
    found, has_text = [], False
    for name, array in arrays.items():
        is_by_row = array.ndim > 1 or (row is not None and array.ndim == 1)
        at = (row or 0) if is_by_row and array.shape[0] == sizes[0] > (row or 0) else None
        part = array if at is None else mx.take(array, at, axis=0, stream=mx.cpu)
        flat = part.flatten(stream=mx.cpu)
        first = mx.slice(flat, mx.array([0]), (0,), (min(flat.size, _MOST_VALUES),), stream=mx.cpu)
        values = first.tolist()
        text = None if has_text or array.ndim != 2 else _text(values, array.dtype)
        has_text |= text is not None
        count = masks.count(bad[name]) if name in bad else 0
        plain = tuple(x if type(x) is not complex and math.isfinite(x) else str(x) for x in values)
        found.append(BatchArray(name, dtype_name(array.dtype), array.shape, count, at, plain, text))
    return tuple(found)


def _text(values: list[Any], dtype: mx.Dtype) -> str | None:
    """Decode tokens, if the program has a tokenizer."""
    if mx.issubdtype(dtype, mx.integer) and (tokenizer := variables.tokenizer()) is not None:
        with suppressed(Exception):  # they may be no tokens, or past the vocabulary
            return str(tokenizer.decode(values))
    return None
