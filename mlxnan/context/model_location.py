"""Places the origin in a model: its layer, weight, expert, training step and token.

Each is read off the graph by one function below, and needs no library's names.
"""

import math
import re
from dataclasses import replace
from itertools import dropwhile

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.context.weights import failing_zero_weights, weight_behind, weight_taps
from mlxnan.graph import trees
from mlxnan.graph.nodes import Graph, Node
from mlxnan.graph.ops import GRADS, LOOKUPS, MAKE_NO_TOKENS, ROUTED
from mlxnan.graph.walk import Visit, walk
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.search import BadElement, CausalPath, ReplayedFault
from mlxnan.replay.interpreter import replay
from mlxnan.replay.one_op import element
from mlxnan.replay.tapped_run import TappedRun, op_name, operands, unmoved, value_of
from mlxnan.report.report import Report
from mlxnan.report.sections.model_location import ModelLocation

_LAYER = re.compile(r"(?:^|\.)(\w*(?:layer|block)s?|h)\.(\d+)(?=\.|$)")
_EXPERT = re.compile(r"(?:^|\.)\w*experts?\.(?:layers\.)?(\d+)(?=\.|$)")


def add_location(fault: ReplayedFault, report: Report) -> Report:
    """Return the report with the origin's place in the model."""
    if report.origin is None:
        return report
    place, causal_path = report.origin, fault.causal_path
    where = ModelLocation(weight=place.input if place.module else None)
    if causal_path is not None and not report.compile_only:
        where = _along_path(fault, causal_path, where, place.kind == "input")
    return _with_layer(report, where)


def add_index_location(graph: Graph, visit: Visit, report: Report) -> Report:
    """Do the same for an index out of range, where nothing can be replayed."""
    place, where = report.origin, ModelLocation(step=_step(graph, visit))
    assert place is not None
    module = visit.site.module
    is_id = module is not None and module.class_name.endswith("Embedding")
    # `cross_entropy` is one op on a GPU. Elsewhere it gathers, with one more axis on the labels.
    is_gathered = place.op == "take_along_axis" and module is None and place.shape[-1:] == (1,)
    is_label = is_gathered or place.op == "fast.cross_entropy"
    if len(place.shape) == 2 + is_gathered and (is_id or is_label):
        row, position = (place.index[axis] if place.shape[axis] > 1 else None for axis in (0, 1))
        where = replace(where, row=row, position=position, token=int(place.value))
    return _with_layer(report, where)


def _with_layer(report: Report, where: ModelLocation) -> Report:
    path = where.weight or (report.origin and report.origin.module) or ""
    layer, expert = _LAYER.search(_EXPERT.sub("", path)), _EXPERT.search(path)
    where = replace(where, layer=int(layer[2]) if layer else None)
    where = replace(where, expert=int(expert[1])) if expert else where
    return report.with_section(None if where == ModelLocation() else where)


def _along_path(
    fault: ReplayedFault, causal_path: CausalPath, where: ModelLocation, is_input: bool
) -> ModelLocation:
    tapped, origin = fault.analysis.tapped, causal_path.origin
    if origin.birth.earlier_origin is not None and not is_input:
        return where  # the step and the tokens of this evaluation are not those of the birth
    weights = weight_taps(fault.analysis)
    weight = _weight(tapped, weights, causal_path)
    first = next(filter(None, (tapped.taps[i].visit for i in causal_path.taps)), None)
    where = replace(
        where,
        weight=where.weight if weight is None else weights[weight],
        expert=_stacked_expert(tapped, weights, weight, origin),
        step=_step(fault.evaluation.graph, first) if first else None,
        zero_weights=tuple(failing_zero_weights(tapped, weights, origin)),
    )
    if where.expert is None:
        where = replace(where, expert=_routed_expert(tapped, origin))
    return _with_token(where, fault.analysis, causal_path, weights)


def _weight(tapped: TappedRun, weights: dict[int, str], causal_path: CausalPath) -> int | None:
    """Return the weight that the origin is, that its op reads, or that an optimizer updates."""
    start = causal_path.origin.birth.tap
    if (itself := weight_behind(tapped, weights, start)) is not None:
        return itself
    visit, shape = tapped.taps[start].visit, tapped.layouts[start].shape
    if visit is None or not weights:
        return None
    before = tapped.ancestors([start], tapped.values) if visit.site.module is None else set()
    updates = any(tapped.taps[i].objective == "gradient" for i in before)
    for i in causal_path.taps if updates else [start]:
        found = [weight_behind(tapped, weights, j) for j in operands(tapped, i)]
        read = [j for j in found if j is not None]
        read = [j for j in read if not updates or tapped.layouts[j].shape == shape]
        if read:  # a matrix rather than its bias, and packed numbers rather than their scales
            return max(read, key=lambda j: tapped.layouts[j].size)
    return None


def _stacked_expert(
    tapped: TappedRun, weights: dict[int, str], weight: int | None, origin: BadElement
) -> int | None:
    """Return the expert, if the origin is shaped like a weight with one matrix for each."""
    array = tapped.layouts[origin.birth.tap]
    if weight is None or array.ndim != 3 or _stacked(array) != _stacked(tapped.layouts[weight]):
        return None
    routed = (i for i in tapped.values if op_name(tapped.taps[i]) in ROUTED)
    read = (weight_behind(tapped, weights, i) for i in routed if tapped.taps[i].side == "operand")
    is_stack = "expert" in weights[weight] or weight in read
    return origin.index[0] if is_stack else None


def _stacked(array: mx.array) -> list[int]:
    """Return the shape, whether or not each matrix is transposed."""
    return [*array.shape[:1], *sorted(array.shape[1:])]


def _routed_expert(tapped: TappedRun, origin: BadElement) -> int | None:
    """Return the expert, if the origin has one row for each choice of a `gather_mm`."""
    start = origin.birth.tap
    choices = tuple(tapped.layouts[start].shape[:-2])
    rank = tapped.layouts[start].ndim
    alike = {i for i, x in tapped.layouts.items() if x.ndim == rank and x.shape[:-2] == choices}
    near = tapped.ancestors([start], alike)
    for i in sorted(near, reverse=True):
        visit = tapped.taps[i].visit
        if visit is None or op_name(tapped.taps[i]) not in ROUTED:
            continue
        given = {tapped.taps[j].position: tapped.values[j] for j in operands(tapped, i)}
        arrays = map(given.get, range(len(visit.node.inputs)))
        args, kwargs = trees.fill(visit.node.template, arrays)
        at = 3 if visit.node.op == "gather_mm" else 5
        chosen = kwargs.get("rhs_indices", args[at] if len(args) > at else None)
        if chosen is not None and chosen.shape == choices:
            return int(chosen[origin.index[:-2]].item())
    return None


def _step(graph: Graph, visit: Visit) -> int | None:
    """Return the call of a compiled training step, or else the count that the optimizer keeps."""
    top = visit.top
    trains = (node.op in GRADS or _counts_steps(node) for node in walk([top]))
    if top.op == "compile" and any(trains):
        return top.options.get("call")
    counters = [node for node in graph.nodes if _counts_steps(node)]
    # The replay is lazy, so nothing but the count is computed.
    return int(replay(graph, counters[0].outputs)[0].item()) if len(counters) == 1 else None


def _counts_steps(node: Node) -> bool:
    """Return whether it is the `step + 1` of one of MLX's optimizers."""
    frame = node.site.stack[-1] if node.site.stack else None
    in_optimizer = frame is not None and frame.in_mlx and frame.function == "apply_gradients"
    return in_optimizer and [var.dtype for var in node.outputs] == [mx.uint64]


def _with_token(
    where: ModelLocation, analysis: BirthAnalysis, causal_path: CausalPath, weights: dict[int, str]
) -> ModelLocation:
    """Add the token, if the model looks tokens up and the element belongs to just one."""
    tapped, path = analysis.tapped, causal_path.taps
    path = list(dropwhile(lambda i: weight_behind(tapped, weights, i) is not None, path))
    lookup = _embedding(tapped, weights, path[0]) if path else None
    if lookup is None:
        return where
    tokens = tapped.values[operands(tapped, lookup)[1]]
    # A weight's gradient and its update may have the shape of the tokens too, by chance.
    forward = {i for i in tapped.values if not tapped.taps[i].backward}
    activations = tapped.descendants([lookup], forward)
    path = [i for i in path if value_of(tapped, i) in activations]
    at = _first_token_reached(analysis, causal_path.origin, path, tuple(tokens.shape))
    if at is None:
        return where
    row = at[0] if tokens.ndim == 2 and len(tokens) > 1 else None
    before = _tokens_before(tapped, lookup, row or 0)
    # Fed one token and no offset, a model with a cache may be anywhere in its sequence.
    position = None if before is None and tokens.shape[-1] == 1 else (before or 0) + at[-1]
    return replace(where, row=row, position=position, token=tokens[at].item())


def _embedding(tapped: TappedRun, weights: dict[int, str], start: int) -> int | None:
    """Return the last lookup of token ids before `start`, in the largest table of weights."""
    found = []
    for i in tapped.ancestors([start], tapped.values):
        tap = tapped.taps[i]
        if tap.side != "output" or tap.derivative or op_name(tap) not in LOOKUPS:
            continue
        given = operands(tapped, i)
        if len(given) == 2 and weight_behind(tapped, weights, given[0]) is not None:
            table, ids = (tapped.layouts[j] for j in given)
            maker = op_name(tapped.taps[list(unmoved(tapped, given[1]))[-1]])
            if table.ndim == 2 and ids.ndim in (1, 2) and maker not in MAKE_NO_TOKENS:
                found.append((len(table), i))
    return max(found)[1] if found else None


def _first_token_reached(
    analysis: BirthAnalysis, origin: BadElement, path: list[int], shape: tuple[int, ...]
) -> tuple[int, ...] | None:
    """Follow the one element until its array has a vector for each token.

    That leads out of attention heads and sorted experts without knowing either.
    """
    tapped = analysis.tapped

    def starting_with(axes: tuple[int, ...]) -> list[int]:
        shapes = ((i, tuple(tapped.layouts[i].shape)) for i in path if i in tapped.bad)
        return [i for i, own in shapes if axes in (own, own[:-1])]

    per_token = starting_with(shape) or starting_with((math.prod(shape),))
    if not per_token:
        return None
    bad_tokens = len(_tokens_in(masks.bad(tapped.values.marks(per_token[0])), shape))
    if bad_tokens > max(1, math.prod(shape) // 2):
        return None  # to name one would say that it is special
    reached = masks.only(origin.birth.mask.shape, origin.index)
    if per_token[0] != origin.birth.tap:
        propagation = analysis.propagate([replace(origin.birth, mask=reached)], keep=per_token[:1])
        reached = analysis.reached(propagation, per_token[0])
    places = _tokens_in(reached, shape)
    return tuple(places[0].tolist()) if len(places) == 1 else None


def _tokens_in(mask: mx.array, shape: tuple[int, ...]) -> np.ndarray:
    return np.argwhere(np.array(mask.reshape(*shape, -1).any(axis=-1)))


def _tokens_before(tapped: TappedRun, lookup: int, row: int) -> int | None:
    """Return how many tokens a cache already holds, as the model tells its rotary embedding."""
    for i in tapped.values:
        tap = tapped.taps[i]
        if i > lookup and tap.side == "output" and op_name(tap) == "fast.rope":
            found = element(tapped, i, (0,) * tapped.layouts[i].ndim)
            offset = found.call[1].get("offset") if found else None
            if isinstance(offset, mx.array):
                offset = offset.reshape(-1)[row if offset.size > 1 else 0].item()
            return offset if isinstance(offset, int) else None
    return None
