"""The numbers that the report page draws, from the arrays that the diagnosis already holds."""

import math
from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlxnan.checks.formats import dtype_name
from mlxnan.diagnose import knowledge, masks
from mlxnan.diagnose.evidence import Evidence
from mlxnan.diagnose.magnitudes import Ledger, Survey, layer_name
from mlxnan.diagnose.operands import Index
from mlxnan.report.figures import CELL_KINDS, FINITE, ElementMap, Figures, axis_across
from mlxnan.report.headroom import Part
from mlxnan.report.whole import Report

_MOST_SIGNALS = 100_000
_MOST_LAYERS = 2000
_MOST_CELLS = 32, 64


def add_figures(evidence: Evidence, report: Report) -> Report:
    figures = Figures(maps=tuple(_maps(evidence, report)))
    if len(evidence.analysis.seen.values) > _MOST_SIGNALS:
        reason = f"Magnitudes were not measured: the step has over {_MOST_SIGNALS:,} arrays."
        return replace(report, figures=replace(figures, left_out=(reason,)))
    return replace(report, figures=_with_layers(figures, evidence))


def _with_layers(figures: Figures, evidence: Evidence) -> Figures:
    seen, ledger = evidence.analysis.seen, Ledger()
    Survey(ledger, seen.graph, seen.signals, seen.parents, seen.values).run()
    path = evidence.finding.path if evidence.finding else []
    reached = seen.descendants(seen.bad.intersection(path), seen.bad)
    spoiled: dict[tuple[str, Part], None] = {
        (layer_name(signal.visit.site), "gradient" if signal.backward else "activation"): None
        for signal in (seen.signals[i] for i in sorted(reached))
        if signal.is_computed and signal.visit is not None
    }
    names = {name for name, _ in spoiled}
    layers = [layer for layer in ledger.layers.values() if layer.peaks or layer.name in names]
    if len(layers) > _MOST_LAYERS:
        reason = f"Magnitudes are not shown: the step has over {_MOST_LAYERS:,} layers."
        return replace(figures, left_out=(reason,))
    return replace(figures, layers=tuple(layers), spoiled=tuple(spoiled))


def _maps(evidence: Evidence, report: Report) -> Iterator[ElementMap]:
    """Of the origin, of the place where it became NaN, and of the first bad result."""
    seen, finding = evidence.analysis.seen, evidence.finding
    culprits = {c.birth.signal: c for c in (finding.origin, finding.nan) if c} if finding else {}
    arrays: list[tuple[str, mx.array, Index | None]] = [
        (_name(evidence, i), seen.values[i], culprit.index) for i, culprit in culprits.items()
    ]
    results = [v.held.array for v in evidence.window.values if v.var in evidence.alarming]
    arrays += [
        (f"result: {result.name}", array, None)
        for result, array in zip(report.results, results, strict=False)
        if array.size > 1
    ][:1]
    return (element_map(name, array, index) for name, array, index in arrays if array.size > 1)


def _name(evidence: Evidence, i: int) -> str:
    signal = evidence.analysis.seen.signals[i]
    if signal.visit is None:
        return evidence.analysis.names.of([signal.var])[0] or "an input"
    op = "gradient of " * signal.backward + knowledge.name(signal.visit.node)
    return f"{op} in {layer_name(signal.visit.site)}"


def element_map(name: str, array: mx.array, index: Index | None = None) -> ElementMap:
    width = array.shape[axis_across(array.shape)]
    size = array.size // width, width
    step = math.ceil(size[0] / _MOST_CELLS[0]), math.ceil(size[1] / _MOST_CELLS[1])
    down, across = (np.arange(0, n, by) for n, by in zip(size, step, strict=True))

    def by_cell(combine: np.ufunc, mask: np.ndarray) -> np.ndarray:
        return combine.reduceat(combine.reduceat(mask, across, axis=1), down, axis=0)

    infinite = masks.inf(array)
    negative = infinite & (mx.real(array) < 0)
    cells, counts = np.full((len(down), len(across)), FINITE), []
    for letter, kind in zip(
        CELL_KINDS, (negative, infinite & ~negative, masks.nan(array)), strict=True
    ):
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
