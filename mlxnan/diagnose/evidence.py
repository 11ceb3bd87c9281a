"""What a diagnosis hands to each further question."""

from dataclasses import dataclass

from mlxnan.budget import Budget
from mlxnan.diagnose.births import Analysis
from mlxnan.diagnose.masks import Mask
from mlxnan.diagnose.origin import Finding
from mlxnan.graph.nodes import Var, Window


@dataclass(frozen=True, eq=False)
class Evidence:
    window: Window
    analysis: Analysis  # of the eager replay
    finding: Finding | None  # None if the eager replay does not fail, as with a wrong kernel
    alarming: dict[Var, Mask]  # the elements of the results that raised the alarm
    budget: Budget
