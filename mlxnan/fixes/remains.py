"""What the alarm rules say of the non-finite values that a fix leaves."""

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.masks import Mask
from mlxnan.core.source import Place
from mlxnan.graph import ops
from mlxnan.graph.nodes import Graph, Var
from mlxnan.graph.walk import Visit
from mlxnan.origin import description, rules, search
from mlxnan.origin.births import BirthAnalysis
from mlxnan.replay.edits import source_key


def are_harmless(edited: Graph, infs: dict[Var, Mask]) -> bool:
    """Return whether some Infs in a graph's results are no fault, as -inf from log(0) is none."""
    analysis = BirthAnalysis(edited, list(infs))
    tapped, counted = analysis.tapped, rules.judge(analysis).both
    for var, mask in infs.items():
        i = tapped.results[var]
        # An Inf that the graph lacks comes of casting a result back.
        if i not in tapped.bad or (mask & ~masks.inf(tapped.values.marks(i))).any():
            return False
        if i in counted and (mask & counted[i]).any():
            return False
    return True


def leave_a_choice(op: str, operand: mx.array, alarming: Mask) -> bool:
    """Return whether an op that swallowed NaN can work with the Infs that it now gets.

    Its axis is not known here. So each row needs a finite value among those that were bad.
    """
    if op not in {ops.SAMPLER, "argmax", *ops.SORTS} or not operand.ndim:
        return False
    is_lost = alarming.any(-1) & ~(alarming & ~masks.bad(operand)).any(-1)
    return not is_lost.any() and not (operand == mx.inf).any()


def next_origin(edited: Graph, alarming: dict[Var, Mask], mended: Visit) -> Place | None:
    """Return the origin of what is still bad, unless the mended op has a part in it."""
    analysis = BirthAnalysis(edited, list(alarming))
    visits = (analysis.tapped.taps[birth.tap].visit for birth in analysis.candidates)
    if any(visit and source_key(visit) == source_key(mended) for visit in visits):
        return None
    path = search.locate(analysis, alarming)
    if path is None or analysis.tapped.taps[path.origin.birth.tap].visit is None:
        return None
    return description.describe_place(analysis, path.origin, False)
