"""What a diagnosis hands to each further question."""

from dataclasses import dataclass

from mlxnan.checks.masks import Mask
from mlxnan.core.budget import Budget
from mlxnan.graph.nodes import Evaluation, Var
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.search import CausalPath


@dataclass(frozen=True, eq=False)
class Fault:
    evaluation: Evaluation
    analysis: BirthAnalysis  # of the eager replay
    causal_path: CausalPath | None  # None if the eager replay does not fail, as with a wrong kernel
    alarming: dict[Var, Mask]  # the elements of the results that raised the alarm
    budget: Budget
