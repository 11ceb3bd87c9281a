"""The fused kernels of the compiled calls on the causal path, for the report page."""

from dataclasses import replace

from mlxnan import budget
from mlxnan.diagnose.evidence import Evidence
from mlxnan.fusion import kernel_map, telling
from mlxnan.fusion.priming import without_data
from mlxnan.graph.nodes import Node, Trace, walk
from mlxnan.report.data import Kernel
from mlxnan.report.figures import Figures
from mlxnan.report.whole import Report

_MOST_TRACES = 4
_MOST_OPS = 10_000  # in one function
_MOST_KERNELS = 500


def add_kernels(evidence: Evidence, report: Report) -> Report:
    """This traces the recorded ops, and builds no kernel."""
    figures = report.figures or Figures()
    signals = evidence.analysis.seen.signals
    path = [signals[i] for i in evidence.finding.path] if evidence.finding else []
    passed = {(s.visit.node, s.backward) for s in path if s.visit and s.is_computed}
    calls = [outer.node for s in path if s.visit for outer in s.visit.ancestry()]
    traces = _traces(calls if path else _blamed_calls(evidence, report))
    mapped = [t for t in traces if sum(1 for _ in walk(t.body.nodes)) <= _MOST_OPS][:_MOST_TRACES]
    on_path: list[Kernel] = []
    others: list[Kernel] = []
    for trace in mapped:
        budget.check()
        for fused in kernel_map.kernels(without_data(trace)):
            kernel = telling.kernel(fused, trace, traces[trace].site)
            holds = any(p.visit and (p.visit.node, p.backward) in passed for p in fused.parts)
            is_guilty = report.kernel is not None and kernel == report.kernel.real
            (on_path if holds or is_guilty else others).append(kernel)
    left_out = figures.left_out
    if len(mapped) < len(traces) or max(len(on_path), len(others)) > _MOST_KERNELS:
        left_out += ("Not all kernels are listed. `mlxnan kernels` lists them all.",)
    kernels = tuple(on_path[:_MOST_KERNELS]), tuple(others[:_MOST_KERNELS])
    figures = replace(figures, kernels_on_path=kernels[0], other_kernels=kernels[1])
    return replace(report, figures=replace(figures, left_out=left_out))


def _blamed_calls(evidence: Evidence, report: Report) -> list[Node]:
    """There is no path where the uncompiled ops are healthy."""
    calls = [node for node in evidence.window.graph.nodes if node.trace]
    name = report.kernel.region.function if report.kernel else None
    return [call for call in calls if call.trace and call.trace.name == name] or calls


def _traces(nodes: list[Node]) -> dict[Trace, Node]:
    """Each with its first call."""
    found: dict[Trace, Node] = {}
    for node in nodes:
        if node.trace is not None:
            found.setdefault(node.trace, node)
    return found
