"""Names the origin's op before its search has ended, where the rest cannot change the answer."""

from collections.abc import Callable

from mlxnan.checks import masks
from mlxnan.containment import contained, suppressed
from mlxnan.core.source import Place
from mlxnan.graph import collectives
from mlxnan.graph.nodes import BirthKind, Value
from mlxnan.origin import rules, search
from mlxnan.origin.births import BirthAnalysis
from mlxnan.origin.description import describe_place
from mlxnan.origin.search import BadElement
from mlxnan.replay.limits import TooLarge
from mlxnan.replay.tapped_run import TappedRun

Tell = Callable[[Place], object]


class EarlyOrigin:
    """Looks for the commonest case: the first birth of all is enough to make a result NaN.

    The search tries that birth first, and goes on only for the element and the path.
    """

    def __init__(self, results_with_nan: list[Value], tell: Tell) -> None:
        self._results, self._tell = results_with_nan, tell

    def look_at_one_result(self, tapped: TappedRun) -> None:
        """Look at the first result to get NaN, such as the loss, if that is much less work."""
        both = [value for value in self._results if tapped.results[value.var] in tapped.with_nan]
        if not both:
            return
        first = min(both, key=lambda value: tapped.values.turn[tapped.results[value.var]])
        part = tapped.only_for(first.var)
        others = tapped.bad - part.bad
        if len(others) > len(part.bad):
            with contained("naming the origin early"), suppressed(TooLarge):
                analysis = BirthAnalysis(part.graph, [first.var], part)
                self.look(analysis, rules.judge(analysis), before=min(others))

    def look(
        self, analysis: BirthAnalysis, verdict: rules.Verdict, before: int | None = None
    ) -> None:
        """Tell of the first birth if it is the origin. Unknown ones may start at tap `before`."""
        tapped, first = analysis.tapped, next(iter(analysis.candidates), None)
        if first is None or first.kind is not BirthKind.FAULT or first.earlier_origin is not None:
            return
        visit = tapped.taps[first.tap].visit
        if (
            visit is None
            or visit.node.op == "opaque"
            or visit.node.op.startswith(collectives.PREFIX)
        ):
            return
        if before is not None and before < first.tap:
            return
        real = {tapped.results.get(value.var, -1): value.held.array for value in self._results}
        faults = {i: mask & masks.nan(real[i]) for i, mask in verdict.faults.items() if i in real}
        if search.first_if_enough(analysis, masks.nonempty(faults)):
            self._results = []
            self._tell(describe_place(analysis, BadElement.first_of(first), with_operands=False))
