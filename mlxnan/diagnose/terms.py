"""The origin in a model's terms. They are read off the graph, and need no library's names."""

import re
from dataclasses import replace

import mlx.core as mx

from mlxnan.diagnose import tokens, zeros
from mlxnan.diagnose.evidence import Evidence
from mlxnan.diagnose.lineage import op_name, operands
from mlxnan.diagnose.observation import Observation
from mlxnan.diagnose.origin import Culprit, Finding
from mlxnan.diagnose.weights import ROUTED, weight_behind, weight_signals
from mlxnan.graph import trees
from mlxnan.graph.nodes import Graph, Node, walk
from mlxnan.graph.replay import Visit, replay
from mlxnan.report.terms import Terms
from mlxnan.report.whole import Report

_LAYER = re.compile(r"(?:^|\.)(\w*(?:layer|block)s?|h)\.(\d+)(?=\.|$)")
_EXPERT = re.compile(r"(?:^|\.)\w*experts?\.(?:layers\.)?(\d+)(?=\.|$)")


def add_terms(evidence: Evidence, report: Report) -> Report:
    if report.origin is None:
        return report
    place, finding = report.origin, evidence.finding
    terms = Terms(weight=place.input if place.module else None)
    if finding is not None and not report.compile_only:
        terms = _of_finding(evidence, finding, terms, place.kind == "input")
    return _with_path(report, terms)


def add_index_terms(graph: Graph, visit: Visit, report: Report) -> Report:
    """For an index out of range, where nothing can be replayed. Ids and labels have positions."""
    place, terms = report.origin, Terms(step=_step(graph, visit))
    assert place is not None
    module = visit.site.module
    is_id = module is not None and module.class_name.endswith("Embedding")
    # `cross_entropy` is one op on a GPU. Elsewhere it gathers, with one more axis on the labels.
    is_gathered = place.op == "take_along_axis" and module is None and place.shape[-1:] == (1,)
    is_label = is_gathered or place.op == "fast.cross_entropy"
    if len(place.shape) == 2 + is_gathered and (is_id or is_label):
        row, position = (place.index[axis] if place.shape[axis] > 1 else None for axis in (0, 1))
        terms = replace(terms, row=row, position=position, token=int(place.value))
    return _with_path(report, terms)


def _with_path(report: Report, terms: Terms) -> Report:
    path = terms.weight or (report.origin and report.origin.module) or ""
    layer, expert = _LAYER.search(_EXPERT.sub("", path)), _EXPERT.search(path)
    terms = replace(
        terms,
        layer=int(layer[2]) if layer else None,
        expert=int(expert[1]) if expert else terms.expert,
    )
    return replace(report, terms=None if terms == Terms() else terms)


def _of_finding(evidence: Evidence, finding: Finding, terms: Terms, is_input: bool) -> Terms:
    seen, origin = evidence.analysis.seen, finding.origin
    if origin.birth.story is not None and not is_input:
        return terms  # the step and the tokens of this evaluation are not those of the birth
    weights = weight_signals(evidence.analysis)
    weight = _weight(seen, weights, finding)
    first = next(filter(None, (seen.signals[i].visit for i in finding.path)), None)
    terms = replace(
        terms,
        weight=terms.weight if weight is None else weights[weight],
        expert=_stacked_expert(seen, weights, weight, origin),
        step=_step(evidence.window.graph, first) if first else None,
        zero_weights=tuple(zeros.guilty_weights(seen, weights, origin)),
    )
    if terms.expert is None:
        terms = replace(terms, expert=_routed_expert(seen, origin))
    if (token := tokens.find(evidence.analysis, finding, weights)) is None:
        return terms
    return replace(terms, row=token.row, position=token.position, token=token.id)


def _weight(seen: Observation, weights: dict[int, str], finding: Finding) -> int | None:
    """The weight that the origin is, that its op reads, or that an optimizer is updating."""
    start = finding.origin.birth.signal
    if (itself := weight_behind(seen, weights, start)) is not None:
        return itself
    visit, shape = seen.signals[start].visit, seen.values[start].shape
    if visit is None or not weights:
        return None
    updates = visit.site.module is None and any(
        seen.signals[i].objective == "gradient" for i in seen.ancestors([start], seen.values)
    )
    for i in finding.path if updates else [start]:
        found = [weight_behind(seen, weights, j) for j in operands(seen, i)]
        read = [
            j for j in found if j is not None and (not updates or seen.values[j].shape == shape)
        ]
        if read:  # a matrix rather than its bias, and packed numbers rather than their scales
            return max(read, key=lambda j: seen.values[j].size)
    return None


def _stacked_expert(
    seen: Observation, weights: dict[int, str], weight: int | None, origin: Culprit
) -> int | None:
    """For an origin with the shape of a weight that holds one matrix for each expert."""
    array = seen.values[origin.birth.signal]
    if weight is None or array.ndim != 3 or _stacked(array) != _stacked(seen.values[weight]):
        return None
    routed = [i for i in seen.values if op_name(seen.signals[i]) in ROUTED]
    is_stack = "expert" in weights[weight] or any(
        seen.signals[i].side == "operand" and weight_behind(seen, weights, i) == weight
        for i in routed
    )
    return origin.index[0] if is_stack else None


def _stacked(array: mx.array) -> list[int]:
    """The shape, whether or not each matrix is transposed."""
    return [*array.shape[:1], *sorted(array.shape[1:])]


def _routed_expert(seen: Observation, origin: Culprit) -> int | None:
    """For an origin in or after a `gather_mm`, while its array has one row for each choice."""
    start = origin.birth.signal
    choices = tuple(seen.values[start].shape[:-2])
    rank = seen.values[start].ndim
    alike = {i for i, x in seen.values.items() if x.ndim == rank and x.shape[:-2] == choices}
    near = seen.ancestors([start], alike)
    for i in sorted(near, reverse=True):
        visit = seen.signals[i].visit
        if visit is None or op_name(seen.signals[i]) not in ROUTED:
            continue
        given = {seen.signals[j].position: seen.values[j] for j in operands(seen, i)}
        args, kwargs = trees.fill(
            visit.node.template, map(given.get, range(len(visit.node.inputs)))
        )
        at = 3 if visit.node.op == "gather_mm" else 5
        chosen = kwargs.get("rhs_indices", args[at] if len(args) > at else None)
        if chosen is not None and chosen.shape == choices:
            return int(chosen[origin.index[:-2]].item())
    return None


def _step(graph: Graph, visit: Visit) -> int | None:
    """The call of a compiled training step, or else the count that the optimizer keeps."""
    top = visit.top
    trains = (node.op in ("grad", "value_and_grad") or _counts_steps(node) for node in walk([top]))
    if top.op == "compile" and any(trains):
        return top.options.get("call")
    counters = [node for node in graph.nodes if _counts_steps(node)]
    # The replay is lazy, so nothing but the count is computed.
    return int(replay(graph, counters[0].outputs)[0].item()) if len(counters) == 1 else None


def _counts_steps(node: Node) -> bool:
    """Is it the `step + 1` of one of MLX's optimizers?"""
    frame = node.site.stack[-1] if node.site.stack else None
    in_optimizer = frame is not None and frame.in_mlx and frame.function == "apply_gradients"
    return in_optimizer and [var.dtype for var in node.outputs] == [mx.uint64]
