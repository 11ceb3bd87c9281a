"""Turns a causal path into an `Origin` in the user's terms, and into provenance for later use."""

from dataclasses import replace
from itertools import takewhile
from typing import Literal

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.checks.masks import Masks
from mlxnan.core.source import Origin, PathStep, Place
from mlxnan.graph import ops
from mlxnan.graph.nodes import BirthKind, Provenance
from mlxnan.origin import causes, search
from mlxnan.origin.births import Birth, BirthAnalysis, sources
from mlxnan.origin.search import BadElement, CausalPath
from mlxnan.replay.one_op import element
from mlxnan.replay.tapped_run import op_name
from mlxnan.replay.taps import Tap
from mlxnan.report.words import spelled

# A value can stay in a program's state for ever, and its path must not grow with it.
_LONGEST_PATH = 100_000
# Elements with yet another origin get no provenance, and a later report calls them an input.
_MOST_ORIGINS = 8


def describe_origin(analysis: BirthAnalysis, causal_path: CausalPath) -> Origin:
    """Return the origin of a causal path, which may continue one from an earlier evaluation."""
    first, nan = causal_path.origin, causal_path.nan
    origin = first.birth.earlier_origin or _new_origin(analysis, first)
    if origin.place.kind == "input":
        origin = _with_input_name(analysis, origin, causal_path.taps)
    if nan is None:
        origin = replace(origin, nan=None)
    elif nan is not first:
        earlier = nan.birth.earlier_origin.nan if nan.birth.earlier_origin else None
        origin = replace(origin, nan=earlier or describe_place(analysis, nan))
    elif first.birth.earlier_origin is None:
        origin = replace(origin, nan=origin.place)
    if causal_path.written is not None:
        origin = replace(origin, written=written_place(analysis, causal_path.written))
    return replace(origin, path=(origin.path + _steps(analysis, causal_path))[:_LONGEST_PATH])


def written_place(analysis: BirthAnalysis, birth: Birth) -> Place:
    """Return the op with which the program wrote the Inf of a birth, or else the input."""
    if birth.earlier_origin is not None:
        return birth.earlier_origin.written or birth.earlier_origin.place
    found = describe_place(analysis, BadElement.first_of(birth), with_operands=False)
    tap = analysis.tapped.taps[birth.tap]
    return found if tap.visit else replace(found, input=analysis.names.of([tap.var])[0])


def describe_place(
    analysis: BirthAnalysis, bad_element: BadElement, with_operands: bool = True
) -> Place:
    """Return the op, the source line and the value of a bad element."""
    i = bad_element.birth.tap
    tap, array, site = analysis.tapped.taps[i], analysis.tapped.values.marks(i), analysis.site(i)
    value = _spell(array[bad_element.index])
    same = masks.nan(array) if value == "nan" else array == array[bad_element.index]
    is_input = tap.visit is None or bad_element.birth.kind is BirthKind.DATA
    # The operand of an edit of ours is the value that it replaces, which would mislead.
    with_operands &= tap.visit is not None and tap.visit.node.op != "edit"
    with_operands &= not is_input
    found = element(analysis.tapped, i, bad_element.index) if with_operands else None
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


def _new_origin(analysis: BirthAnalysis, bad_element: BadElement) -> Origin:
    tapped, i = analysis.tapped, bad_element.birth.tap
    tap, where = tapped.taps[i], describe_place(analysis, bad_element)
    value = spelled(where.value)
    source = tap.visit.node.op if tap.visit else tapped.graph.inputs[tap.var].source
    if source == "dropped":
        why = f"The {value} was evaluated so long after its step that the step's inputs were gone."
        return Origin(where, value, why, inside_op=None, unseen=True)
    if source in ("opaque", "unseen"):
        why = f"The {value} came out of a call that mlxnan could not see into."
        return Origin(where, value, why, inside_op=None, unseen=True)
    if where.kind == "input":
        return Origin(where, value, f"The {value} was already in the data: no op here computed it.")
    title, why, names_op, is_inside = causes.cause(tapped, i, bad_element.index)
    return Origin(where, title, why, inside_op=is_inside, title_names_the_op=names_op)


def only_moves(tap: Tap) -> bool:
    """Return whether nothing happens to a value here, beyond being placed, chosen or cast."""
    if tap.derivative or tap.objective:
        return False
    node = tap.visit.node if tap.visit and tap.is_computed else None
    return node is None or ops.display_name(node) in (*ops.MOVES, "where", "sort")


def _with_input_name(analysis: BirthAnalysis, origin: Origin, path: list[int]) -> Origin:
    """Name the input. Data may be cast or moved before it becomes a weight, so follow the path."""
    if any(step.op not in ops.MOVES for step in origin.path[1:]):
        return origin
    moved = takewhile(only_moves, (analysis.tapped.taps[i] for i in path))
    variables = [tap.var for tap in moved]
    name, module = analysis.names.of(variables)
    if name is None or (origin.place.input and analysis.names.weights.keys().isdisjoint(variables)):
        return origin
    named = replace(origin.place, input=name, module=module or origin.place.module)
    return replace(origin, place=named, nan=named if origin.nan == origin.place else origin.nan)


def _steps(analysis: BirthAnalysis, causal_path: CausalPath) -> tuple[PathStep, ...]:
    tapped, born = analysis.tapped, (causal_path.origin, causal_path.nan)
    changes = {bad.birth.tap: bad for bad in born if bad and not bad.birth.earlier_origin}
    steps, was_bad = [], True
    for i in causal_path.taps:
        tap = tapped.taps[i]
        if i not in changes and not tap.is_computed:
            continue
        value = "finite" if was_bad and i not in tapped.bad else None
        if i in changes:
            value = _spell(tapped.values.marks(i)[changes[i].index])
        was_bad, module = i in tapped.bad, analysis.site(i).module_name
        in_rule = tap.backward and "vjp" not in tap.derivative
        steps.append(PathStep(op_name(tap), module, value, tap.phase, in_rule))
    return tuple(steps)


class ProvenanceWriter:
    """Finds the origin of each bad element of the wanted values, for the evaluations to come."""

    def __init__(self, analysis: BirthAnalysis, faults: Masks, suspects: Masks) -> None:
        self.analysis, self.faults, self.suspects = analysis, faults, suspects
        tapped = analysis.tapped
        results = tapped.results.values()
        self.provenance: dict[int, list[Provenance]] = {i: [] for i in results}
        self.left = {i: masks.bad(tapped.values.marks(i)) for i in results if i in tapped.bad}

    def assign(self, known: CausalPath | None) -> dict[int, list[Provenance]]:
        """Return the provenance of each result's tap. `known` is the alarm's path, if any."""
        for kind in (BirthKind.ALLOWED, BirthKind.WRITTEN):
            self._add_harmless(kind)
        for _ in range(_MOST_ORIGINS):
            causal_path = known or (search.find(self.analysis, self.left) if self.left else None)
            if causal_path is None:
                break
            self._add_path(causal_path)
            known = None
        return self.provenance

    def _add(
        self, kind: BirthKind, found: Masks, origin: Origin, ends_at: int | None = None
    ) -> None:
        """Give elements that are left their origin. Its path may lead to one value only."""
        short = origin if ends_at is None else replace(origin, path=origin.path[:1])
        for i, mask in masks.nonempty(
            {i: mask & self.left[i] for i, mask in found.items()}
        ).items():
            self.provenance[i].append(Provenance(kind, mask, origin if i == ends_at else short))
            self.left[i] = self.left[i] & ~mask  # `&=` would change the analysis's own mask

    def _add_harmless(self, kind: BirthKind) -> None:
        analysis, tapped = self.analysis, self.analysis.tapped
        births = analysis.of_kind(kind)
        if not births or not self.left:
            return
        passed = analysis.propagator.propagate(sources(births))
        unclaimed = set(tapped.bad)
        for birth in births:  # each value goes to the earliest birth that it comes from
            if birth.tap not in unclaimed:
                continue
            unclaimed -= (reached := tapped.descendants([birth.tap], unclaimed))
            if not (ends := [i for i in reached if i in self.left]):
                continue
            origin = Origin(written_place(analysis, birth))
            harmless = {
                i: masks.bad(passed[i]) & ~self.faults.get(i, mx.array(False)) for i in ends
            }
            if kind is BirthKind.WRITTEN and origin.place.value == "-inf":
                self._add_negated(harmless)
            self._add(kind, harmless, origin)
        self.left = masks.nonempty(self.left)

    def _add_negated(self, harmless: Masks) -> None:
        """Keep the op that made +inf of a written -inf, which is the origin if a loss gets it."""
        analysis, marks = self.analysis, self.analysis.tapped.values.marks
        positive = {i: mask & (mx.real(marks(i)) > 0) for i, mask in harmless.items()}
        for i, mask in masks.nonempty(positive).items():
            if found := search.written_objective(analysis, {i: mask}):
                self._add(BirthKind.WRITTEN, {i: mask}, describe_origin(analysis, found))

    def _add_path(self, causal_path: CausalPath) -> None:
        analysis, carriers = self.analysis, causal_path.carriers
        propagation = analysis.propagate(carriers)
        origin, end = describe_origin(analysis, causal_path), causal_path.taps[-1]
        kind = carriers[0].kind if carriers else BirthKind.FAULT
        reached = {
            i: analysis.reached(propagation, i) if carriers else masks.bad(propagation[i])
            for i in self.left
        }

        def among(some: Masks) -> Masks:
            return {i: mask & some[i] for i, mask in reached.items() if i in some}

        self._add(BirthKind.FAULT, among(self.faults), origin, end)
        if kind is BirthKind.DATA:
            self._add(BirthKind.MISSING, among(self.suspects), origin, end)
        self.left = masks.nonempty(self.left)
        self._add(kind, among(self.left), origin, end)
        self.left = masks.nonempty(self.left)
