"""Which signals are a model's weights, and which weights an op was given."""

from mlxnan.diagnose.births import Analysis
from mlxnan.diagnose.lineage import op_name, operands, unmoved
from mlxnan.diagnose.observation import Observation

# Their second operand is a matrix, or a stack of them, that every row of the first goes through.
PRODUCTS = frozenset({"matmul", "addmm", "quantized_matmul", "gather_mm", "gather_qmm"})
ROUTED = frozenset({"gather_mm", "gather_qmm"})
LOOKUPS = frozenset({"getitem", "take"})


def weight_signals(analysis: Analysis) -> dict[int, str]:
    """The arrays of modules and checkpoints by name, at the signal where each enters or is made."""
    seen, names, found = analysis.seen, analysis.names, {}
    for i in seen.values:
        signal = seen.signals[i]
        if signal.derivative or signal.side == "result":
            continue
        is_weight = signal.var in names.weights or signal.var in names.checkpoint
        if signal.side != "operand" and is_weight:
            found[i] = str(names.of([signal.var])[0])
        elif signal.side == "operand" and signal.visit and seen.parents[i]:
            # What an earlier compiled call of the window returned goes by another `Var` here.
            module, attribute = signal.visit.site.module, signal.visit.node.weights.get(signal.var)
            if module is not None and attribute is not None:
                found.setdefault(seen.parents[i][0], module.name(attribute))
    return found


def weight_behind(seen: Observation, weights: dict[int, str], i: int) -> int | None:
    """The weight that a signal is, apart from being moved. What is looked up in one is data."""
    for j in unmoved(seen, i):
        if j in weights:
            return j
        is_lookup = seen.signals[j].side == "output" and op_name(seen.signals[j]) in LOOKUPS
        if is_lookup and len(operands(seen, j)) > 1:
            break
    return None
