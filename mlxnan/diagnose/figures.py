"""The numbers that the report page draws, from the arrays that the diagnosis already holds."""

import math
from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxnan.checks import masks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.core import budget
from mlxnan.fusion import description, kernel_map
from mlxnan.fusion.prebuild import without_data
from mlxnan.graph import ops
from mlxnan.graph.nodes import Node, Trace
from mlxnan.graph.walk import walk
from mlxnan.headroom.peaks import PeakReader, Peaks, layer_name
from mlxnan.origin.search import ReplayedFault
from mlxnan.replay.one_op import Index
from mlxnan.report.model import Kernel
from mlxnan.report.report import Report
from mlxnan.report.sections.figures import CELL_KINDS, FINITE, ElementMap, Figures, axis_across
from mlxnan.report.sections.headroom import Part

_MOST_TAPS, _MOST_LAYERS = 100_000, 2000
_MOST_CELLS = 32, 64
_MOST_TRACES, _MOST_KERNELS = 4, 500
_MOST_OPS = 10_000  # in one function


def add_figures(fault: ReplayedFault, report: Report) -> Report:
    """Return the report with maps of the bad elements, and each layer's magnitudes."""
    figures = Figures(maps=tuple(_maps(fault, report)))
    if len(fault.analysis.tapped.values) > _MOST_TAPS:
        reason = f"Magnitudes were not measured: the step has over {_MOST_TAPS:,} arrays."
        return report.with_section(replace(figures, left_out=(reason,)))
    return report.with_section(_with_layers(figures, fault))


def _with_layers(figures: Figures, fault: ReplayedFault) -> Figures:
    tapped, peaks = fault.analysis.tapped, Peaks()
    arrays = tapped.values.lazily(tapped.values)
    reader = PeakReader(peaks, tapped.graph, tapped.taps, tapped.parents, arrays)
    arrays.clear()
    reader.run()
    path = fault.causal_path.taps if fault.causal_path else []
    reached = tapped.descendants(tapped.bad.intersection(path), tapped.bad)
    bad: dict[tuple[str, Part], None] = {
        (layer_name(tap.visit.site), "gradient" if tap.backward else "activation"): None
        for tap in (tapped.taps[i] for i in sorted(reached))
        if tap.is_computed and tap.visit is not None
    }
    names = {name for name, _ in bad}
    layers = [layer for layer in peaks.layers.values() if layer.peaks or layer.name in names]
    if len(layers) > _MOST_LAYERS:
        reason = f"Magnitudes are not shown: the step has over {_MOST_LAYERS:,} layers."
        return replace(figures, left_out=(reason,))
    return replace(figures, layers=tuple(layers), spoiled=tuple(bad))


def _maps(fault: ReplayedFault, report: Report) -> Iterator[ElementMap]:
    """Yield maps of the origin, of the place where it became NaN, and of the first bad result."""
    tapped, causal_path = fault.analysis.tapped, fault.causal_path
    born = (causal_path.origin, causal_path.nan) if causal_path else ()
    indices = {bad.birth.tap: bad.index for bad in born if bad}
    arrays: list[tuple[str, mx.array, Index | None]]
    arrays = [(_name(fault, i), tapped.values.marks(i), index) for i, index in indices.items()]
    results = [v.held.array for v in fault.evaluation.values if v.var in fault.alarming]
    named = zip(report.results, results, strict=False)
    arrays += [(f"result: {result.name}", x, None) for result, x in named if x.size > 1][:1]
    return (element_map(name, array, index) for name, array, index in arrays if array.size > 1)


def _name(fault: ReplayedFault, i: int) -> str:
    tap = fault.analysis.tapped.taps[i]
    if tap.visit is None:
        return fault.analysis.names.of([tap.var])[0] or "an input"
    name = f"{ops.display_name(tap.visit.node)} in {layer_name(tap.visit.site)}"
    return f"gradient of {name}" if tap.backward else name


def element_map(name: str, array: mx.array, index: Index | None = None) -> ElementMap:
    """Return a grid of where an array is not finite, with the cell of `index` marked."""
    width = array.shape[axis_across(array.shape)]
    size = array.size // width, width
    step = math.ceil(size[0] / _MOST_CELLS[0]), math.ceil(size[1] / _MOST_CELLS[1])
    down, across = (np.arange(0, n, by) for n, by in zip(size, step, strict=True))

    def by_cell(combine: np.ufunc, mask: np.ndarray) -> np.ndarray:
        return combine.reduceat(combine.reduceat(mask, across, axis=1), down, axis=0)

    infinite = masks.inf(array)
    negative = infinite & (mx.real(array) < 0)
    cells, counts = np.full((len(down), len(across)), FINITE), []
    kinds = negative, infinite & ~negative, masks.nan(array)
    for letter, kind in zip(CELL_KINDS, kinds, strict=True):
        mask = np.asarray(kind).reshape(size)
        counts.append(int(np.count_nonzero(mask)))
        if counts[-1]:
            cells[by_cell(np.logical_or, mask)] = letter
            cells[by_cell(np.logical_and, mask)] = letter.upper()
    marked = None
    if index is not None:
        row, column = divmod(int(np.ravel_multi_index(index, array.shape)), size[1])
        marked = row // step[0], column // step[1]
    rows, dtype = tuple(map("".join, cells)), dtype_name(array.dtype)
    return ElementMap(name, dtype, tuple(array.shape), rows, step, tuple(counts), marked)


def add_kernels(fault: ReplayedFault, report: Report) -> Report:
    """Return the report with its fused kernels, from the recorded ops. It builds none of them."""
    figures = report.figures or Figures()
    taps = fault.analysis.tapped.taps
    path = [taps[i] for i in fault.causal_path.taps] if fault.causal_path else []
    passed = {(s.visit.node, s.backward) for s in path if s.visit and s.is_computed}
    calls = [outer.node for s in path if s.visit for outer in s.visit.ancestry()]
    traces = _first_calls(calls if path else _blamed_calls(fault, report))
    mapped = [t for t in traces if sum(1 for _ in walk(t.body.nodes)) <= _MOST_OPS][:_MOST_TRACES]
    on_path: list[Kernel] = []
    others: list[Kernel] = []
    for trace in mapped:
        budget.check()
        for fused in kernel_map.kernels(without_data(trace)):
            kernel = description.describe_kernel(fused, trace, traces[trace].site)
            holds = any(p.visit and (p.visit.node, p.backward) in passed for p in fused.parts)
            is_blamed = report.kernel is not None and kernel == report.kernel.real
            (on_path if holds or is_blamed else others).append(kernel)
    if len(mapped) < len(traces) or max(len(on_path), len(others)) > _MOST_KERNELS:
        reason = "Not all kernels are listed. `mlxnan kernels` lists them all."
        figures = replace(figures, left_out=(*figures.left_out, reason))
    first, rest = tuple(on_path[:_MOST_KERNELS]), tuple(others[:_MOST_KERNELS])
    return report.with_section(replace(figures, kernels_on_path=first, other_kernels=rest))


def _blamed_calls(fault: ReplayedFault, report: Report) -> list[Node]:
    """Return the compiled calls to map when there is no path, as with a wrong kernel."""
    calls = [node for node in fault.evaluation.graph.nodes if node.trace]
    name = report.kernel.region.function if report.kernel else None
    return [call for call in calls if call.trace and call.trace.name == name] or calls


def _first_calls(nodes: list[Node]) -> dict[Trace, Node]:
    """Return each trace with its first call."""
    found: dict[Trace, Node] = {}
    for node in nodes:
        if node.trace is not None:
            found.setdefault(node.trace, node)
    return found
