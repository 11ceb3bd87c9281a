"""The largest activation and gradient of each layer, from the taps of replays."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks import Statistics, masks
from mlxnan.checks.dtypes import NARROW, dtype_name
from mlxnan.core import notebook
from mlxnan.core.source import Frame
from mlxnan.graph import ops
from mlxnan.graph.names import Names
from mlxnan.graph.nodes import Graph, Site
from mlxnan.headroom import mask_constants
from mlxnan.origin import mask_overflow
from mlxnan.replay.limits import eval_in_batches
from mlxnan.replay.taps import Tap
from mlxnan.report.sections.headroom import FLOAT16_OVERFLOWS_AT, Layer, MaskConstant, Part, Peak
from mlxnan.report.words import location


class Peaks:
    """What all replays so far have shown. It holds no array."""

    def __init__(self) -> None:
        self.layers: dict[str, Layer] = {}
        self.overflows: dict[str, Part] = {}
        self.inputs: dict[str, float] = {}  # weights and data that float16 cannot hold
        self.masks: dict[object, MaskConstant] = {}
        self.constants: set[float] = set()  # a later evaluation may start from masked values
        self.model_is_half = False  # the last that ran; then what is float32 is so on purpose

    def add(self, name: str, part: Part, peak: Peak) -> None:
        """Keep a peak if it is the layer's highest so far."""
        layer = self.layers[name]
        known = layer.peaks.get(part)
        if known is None or peak.rank > known.rank:
            self.layers[name] = replace(layer, **{part: peak})  # type: ignore[arg-type]
        if peak.overflows_float16:
            self.overflows.setdefault(name, part)

    def add_mask(self, value: float, frame: Frame | None, name: str | None = None) -> None:
        """Keep a mask constant if float16 cannot hold it."""
        if abs(value) >= FLOAT16_OVERFLOWS_AT:
            key = (frame.file, frame.line) if frame else name
            self.masks.setdefault(key, MaskConstant(value, frame, name))


@dataclass(frozen=True, slots=True)
class Reading:
    """The statistics of one array."""

    found: Statistics
    constant: float | None = None  # the most extreme of its masked elements

    @property
    def is_finite(self) -> bool:
        return self.found.first_bad is None


class PeakReader:
    """Reads the arrays of one replay in the order they were made, and keeps none of them.

    MLX frees an array once all that read it are evaluated, so lazy `arrays` take about the memory
    of a plain run.
    """

    def __init__(
        self,
        peaks: Peaks,
        graph: Graph,
        taps: Sequence[Tap],
        parents: Mapping[int, Sequence[int]],
        arrays: Mapping[int, mx.array],
    ) -> None:
        self.peaks, self.graph, self.taps, self.parents = peaks, graph, taps, parents
        self.readings: dict[int, Reading] = {}
        self.bytes = 0  # of all that was read
        self._weights = Names(graph).weights
        if self._weights:
            peaks.model_is_half = any(var.dtype in NARROW for var in self._weights)
        data = () if self._weights else graph.inputs
        self._in_half = peaks.model_is_half or any(var.dtype in NARROW for var in data)
        self._placed = set(peaks.layers)
        self._same_as: dict[int, int] = {}
        self._unread: dict[int, mx.array] = {}
        for i in sorted(parents):
            if taps[i].visit is None and not parents[i]:
                continue
            if self._is_repeat(i, arrays):
                self._same_as[i] = self._same_as.get(parents[i][0], parents[i][0])
            elif masks.is_float(arrays[i]):
                self._unread[i] = arrays[i]

    def run(self) -> None:
        """Evaluate each array, and add it to the peaks."""
        for piece in eval_in_batches(self._unread):
            counts = checks.statistics_of_each(list(piece.values()))
            for i, found in zip(list(piece), counts, strict=True):
                self._read(i, piece.pop(i), found)

    def read_inputs(self) -> None:
        """Look at the weights and data that a cast to float16 would change."""
        for i in self.parents:
            dtype = self.taps[i].var.dtype
            if self.taps[i].side == "input" and dtype != mx.float16:
                self._read_input(i)

    def operands(self, i: int) -> list[Reading]:
        """Return the readings of a tap's operands. Inputs are large, so they are read only now."""
        sources = [self._same_as.get(parent, parent) for parent in self.parents[i]]
        for source in sources:
            if self.taps[source].side == "input":
                self._read_input(source)
        return [self.readings[source] for source in sources if source in self.readings]

    def _is_repeat(self, i: int, arrays: Mapping[int, mx.array]) -> bool:
        """Return whether it has another tap, or is a weight that is only transposed or cast."""
        tap = self.taps[i]
        if len(self.parents[i]) != 1 or tap.derivative:
            return False
        if tap.is_copy or tap.visit is None or tap.visit.node.bodies:
            return True
        node = tap.visit.node
        moved = bool(node.weights) and ops.display_name(node) in ops.MOVES
        return moved and arrays[i].size == arrays[self.parents[i][0]].size

    def _read_input(self, i: int) -> None:
        var = self.taps[i].var
        given = self.graph.inputs[var]
        if i in self.readings or not masks.is_float(given.array):
            return
        found = checks.statistics(given.array)
        constant = mask_constants.in_data(given.array, found, self.peaks.constants)
        self.readings[i] = Reading(found, constant)
        module, attribute = self._weights.get(var, (None, ""))
        was_measured = given.source == "earlier" and not module  # when it was computed
        if found.size == 1 or was_measured or not (ends := mask_constants.ends(found)):
            return
        name, frame = module.name(attribute) if module else given.name, given.site.frame
        if constant is not None:
            self.peaks.add_mask(constant, None if name else frame, name)
        elif not self._stays_wide(var.dtype) and not attribute.startswith("_"):  # no parameter
            name = name or (f"the data at {location(frame)}" if frame else "an input")
            if (size := max(map(abs, ends))) >= FLOAT16_OVERFLOWS_AT:
                self.peaks.inputs[name] = max(size, self.peaks.inputs.get(name, 0))

    def _stays_wide(self, dtype: mx.Dtype) -> bool:
        return dtype not in NARROW and (self._in_half or dtype != mx.float32)

    def _read(self, i: int, array: mx.array, found: Statistics) -> None:
        tap = self.taps[i]
        self.bytes += array.nbytes
        self.readings[i] = Reading(found)
        if tap.visit is None or tap.is_copy:
            return
        site = tap.visit.site
        name = layer_name(site)
        self._place(name, tap)
        if not tap.backward and tap.is_computed and array.dtype != mx.complex64:
            self.readings[i] = Reading(found, self._mask_constant(i, array, found))
        if (constant := self.readings[i].constant) is not None:
            self.peaks.constants.add(float(f"{constant:.3g}"))
            found = checks.statistics(mask_constants.without(constant, array))
        if found.finite_min is None or found.finite_max is None or _builds_a_model(site):
            return
        size, op = max(abs(found.finite_min), abs(found.finite_max)), tap.visit.node
        stays_wide = self._stays_wide(array.dtype)
        peak = Peak(size, dtype_name(array.dtype), ops.display_name(op), site.frame, stays_wide)
        self.peaks.add(name, "gradient" if tap.backward else "activation", peak)

    def _place(self, name: str, tap: Tap) -> None:
        """Order a layer by where it first finishes, so that a block comes after its parts."""
        if name not in self._placed:
            self.peaks.layers[name] = self.peaks.layers.pop(name, Layer(name))
        if tap.backward and len(self._placed) < len(self.peaks.layers):
            self._placed.update(self.peaks.layers)  # a checkpoint will run them again

    def _mask_constant(self, i: int, array: mx.array, found: Statistics) -> float | None:
        visit = self.taps[i].visit
        assert visit is not None
        given = mask_overflow.constants(visit.node)
        if not mask_constants.ends(found):
            if given and (idle := mask_constants.unused(visit.node, given, found)):
                self.peaks.add_mask(idle, visit.site.frame)
            return None
        operands = self.operands(i)
        scalars = [r.found for r in operands if r.found.size == 1]
        given += [end for scalar in scalars for end in mask_constants.ends(scalar)]
        arriving = [r.constant for r in operands if r.constant and r.found.size > 1]
        constant = mask_constants.written(visit.node, given, array, found)
        if constant is None:
            return mask_constants.carried(arriving, found)
        self.peaks.add_mask(constant, visit.site.frame)
        return constant


def layer_name(site: Site) -> str:
    """Return a module's path, or the function and line where there is no module."""
    if site.module is not None:
        return site.module.name() or site.module.class_name
    if (frame := site.frame) is None:
        return "unknown line"
    function = frame.short_name
    if function[0] == "<" and notebook.cell_number(frame.file):
        return location(frame)
    return f"{os.path.basename(frame.file) if function[0] == '<' else function}:{frame.line}"


def _builds_a_model(site: Site) -> bool:
    """Return whether the op makes initial weights, which are no activations."""
    return site.module is None and any(frame.function == "__init__" for frame in site.stack[-2:])
