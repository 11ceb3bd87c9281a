"""Which taps are a model's weights, and which weights an op was given."""

from mlxnan.graph.ops import LOOKUPS
from mlxnan.origin.births import BirthAnalysis
from mlxnan.replay.tapped_run import TappedRun, op_name, operands, unmoved


def weight_taps(analysis: BirthAnalysis) -> dict[int, str]:
    """The arrays of modules and checkpoints by name, at the tap where each enters or is made."""
    tapped, names, found = analysis.tapped, analysis.names, {}
    for i in tapped.values:
        tap = tapped.taps[i]
        if tap.derivative or tap.side == "result":
            continue
        is_weight = tap.var in names.weights or tap.var in names.checkpoint
        if tap.side != "operand" and is_weight:
            found[i] = str(names.of([tap.var])[0])
        elif tap.side == "operand" and tap.visit and tapped.parents[i]:
            # What an earlier compiled call of the evaluation returned goes by another `Var` here.
            module, attribute = tap.visit.site.module, tap.visit.node.weights.get(tap.var)
            if module is not None and attribute is not None:
                found.setdefault(tapped.parents[i][0], module.name(attribute))
    return found


def weight_behind(tapped: TappedRun, weights: dict[int, str], i: int) -> int | None:
    """The weight that a tap is, apart from being moved. What is looked up in one is data."""
    for j in unmoved(tapped, i):
        if j in weights:
            return j
        is_lookup = tapped.taps[j].side == "output" and op_name(tapped.taps[j]) in LOOKUPS
        if is_lookup and len(operands(tapped, j)) > 1:
            break
    return None
