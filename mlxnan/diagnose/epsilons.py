"""An epsilon that was meant to keep an operand from 0, and that its dtype rounds to 0."""

import mlx.core as mx

from mlxnan.checks.formats import dtype_name
from mlxnan.diagnose import knowledge, masks
from mlxnan.diagnose.lineage import op_name, operands, unmoved
from mlxnan.diagnose.observation import Observation
from mlxnan.diagnose.operands import Element
from mlxnan.graph import trees
from mlxnan.report.words import number

_GUARDS = ("add", "maximum", "clip")


def lost_epsilon(seen: Observation, signal: int, found: Element) -> str:
    """A sentence to follow the cause of the element, with a space before it, or nothing."""
    domain, numbers = knowledge.DOMAINS.get(found.name), found.numbers()
    if domain is None or numbers is None:
        return ""
    if [found.as_the_device_reads(n) for n in numbers[domain.operand :][:1]] != [0]:
        return ""
    given = operands(seen, signal)
    maker = list(unmoved(seen, given[-1 if domain.operand else 0]))[-1]
    if op_name(seen.signals[maker]) == "sqrt" and (inner := operands(seen, maker)):
        maker = list(unmoved(seen, inner[0]))[-1]
    visit, array = seen.signals[maker].visit, seen.values[maker]
    if visit is None or knowledge.name(visit.node) not in _GUARDS or not masks.is_float(array):
        return ""
    for leaf in trees.leaves(visit.node.template):
        if isinstance(leaf, float) and leaf and not mx.array(leaf, array.dtype):
            return f" The epsilon {number(leaf)} before it is 0 in {dtype_name(array.dtype)}."
        if isinstance(leaf, float) and leaf and not found.as_the_device_reads(leaf):
            return (
                f" The epsilon {number(leaf)} before it is 0 on the GPU, which has no subnormals."
            )
    return ""
