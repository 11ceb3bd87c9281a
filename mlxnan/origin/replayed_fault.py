"""What the search for an origin hands to the experiments after it."""

from dataclasses import dataclass

from mlxnan.checks.masks import Mask
from mlxnan.graph.nodes import Evaluation, Var
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.search import CausalPath


@dataclass(frozen=True, eq=False)
class ReplayedFault:
    """A faulty evaluation with the arrays of its uncompiled replay."""

    evaluation: Evaluation
    analysis: BirthAnalysis
    causal_path: CausalPath | None  # None if no birth accounts for it, as with a wrong kernel
    alarming: dict[Var, Mask]  # the elements of the results that raised the alarm
    reproduces: bool  # the replay fails too
