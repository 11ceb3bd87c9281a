"""What the audit has found of one line that draws."""

from dataclasses import dataclass, field

from mlxnan.core.source import Frame
from mlxnan.graph.nodes import Node
from mlxnan.graph.walk import Visit
from mlxnan.replay.reruns import crashing_op
from mlxnan.report.model import Fix, Hazard
from mlxnan.report.sections.noise import Schedule
from mlxnan.sampling import assessment, draws, repeats, schedules
from mlxnan.sampling.forced_draws import ForcedDraws
from mlxnan.sampling.oracle import Oracle

_MOST_ELEMENTS = 50_000_000  # a trial holds several numbers for each


@dataclass
class Line:
    source: draws.Source
    evaluations: int = 0
    problem: str | None = None
    is_suspect: bool = False  # some forced replay failed, however unlikely that may be
    hazard: Hazard | None = None
    fix: Fix | None = None
    repeats: Hazard | None = None
    schedules: list[Schedule] = field(default_factory=list)

    @property
    def probability(self) -> float:
        return (self.hazard.probability or 0) if self.hazard else 0

    def audit(self, oracle: Oracle, begun: set[Node], sweeps: bool) -> None:
        """`begun` are top-level nodes that an earlier evaluation ran in part.

        A loop that reads only its loss finishes each update in the next evaluation. Those draws
        are audited apart from the new ones, or one call would count twice.
        """
        if op := crashing_op(oracle.graph):
            raise ValueError(f"on other values, {op} may crash this MLX")
        oracle.add_silent_faults()
        if oracle.fails(oracle.graph):
            raise ValueError("uncompiled, the step fails as it is")
        ages = (False, True) if begun else (False,)
        benches = [self._bench(oracle, begun, is_old) for is_old in ages]
        benches = [bench for bench in benches if bench.size]
        if not benches or (frame := self.source[1]) is None:
            return
        try:
            for bench in benches:
                self._assess(bench, frame)
        finally:
            self.is_suspect = oracle.has_failed
        if benches[0].first.can_force:
            self.evaluations += 1
        else:
            self.problem = "it has no extremes to force, and was only rerun with other keys"
        if sweeps:
            self.schedules += schedules.sweep(benches[0], is_failing=False)

    def _bench(self, oracle: Oracle, begun: set[Node], is_old: bool) -> ForcedDraws:
        def is_chosen(visit: Visit) -> bool:
            top = visit.top
            return draws.source_of(visit) == self.source and (top in begun) == is_old

        bench = ForcedDraws(oracle, is_chosen)
        if bench.size > _MOST_ELEMENTS:
            raise ValueError(f"it draws more than {_MOST_ELEMENTS:,} elements a step")
        return bench

    def _assess(self, bench: ForcedDraws, frame: Frame) -> None:
        visit = bench.first.visit
        if any(v.node.trace and v.node.trace.body.calls > 1 for v in visit.ancestry()):
            self.repeats = self.repeats or repeats.among([visit]).get(visit)
        risk = assessment.assess(bench)
        # Within its error, a later estimate is no news.
        if risk is not None and risk.probability > self.probability * 1.5:
            self.hazard, self.fix = assessment.hazard(bench, risk, frame), None  # if time ends
            self.hazard, self.fix = assessment.explain(bench, risk, frame)
