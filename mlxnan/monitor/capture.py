"""`mlxnan.load`, and the `Capture` that it returns."""

import functools
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxnan.captures import files, lookup
from mlxnan.captures.lookup import Where
from mlxnan.checks.dtypes import dtype_name
from mlxnan.diagnose import capture_changes, what_if
from mlxnan.diagnose.capture_changes import LoadCopy, WhatIfOptions
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.graph import devices
from mlxnan.graph.devices import device_for
from mlxnan.graph.nodes import Evaluation, Graph, Var
from mlxnan.record.state import paused
from mlxnan.report.report import Report

FLOAT_NAMES = tuple(map(dtype_name, capture_changes.FLOATS))


class ValueLookup:
    """The arrays of one evaluation. Each is computed when asked for, uncompiled."""

    def __init__(self, evaluation: Evaluation, variables: dict[Var, str]) -> None:
        self._evaluation, self._variables = evaluation, variables

    def _evaluated(self, compute: Callable[[Graph], Any]) -> Any:
        with paused(), device_for(self._evaluation.graph):
            found = compute(lookup.own_step(self._evaluation))
            mx.eval(found)
        return found

    @property
    def inputs(self) -> dict[str, mx.array]:
        """Arguments, weights, state and keys, by name, or else by the line that made them."""
        return dict(self._evaluated(lambda graph: lookup.inputs(graph, self._variables)))

    def values(self, *where: Where, op: str | None = None) -> list[mx.array]:
        """Return the output of each op at a place, in the order that they ran.

        Args:
            where: "train.py:41", a line number or a module path. Several narrow it down.
            op: Only ops of this name, such as "matmul".

        Example:
            >>> capture.values("layers.3.mlp", op="matmul")  # doctest: +SKIP
        """
        return list(self._evaluated(lambda graph: lookup.values(graph, where, op)))

    def value(self, *where: Where, op: str | None = None) -> mx.array:
        """Return the last of `values(*where, op=op)`, as in `capture.value("train.py:41")`."""
        return self._evaluated(lambda graph: lookup.values(graph, where, op)[-1])

    def gradients(self, *where: Where, op: str | None = None) -> list[mx.array]:
        """Return the gradient of each of `values(*where, op=op)` that has one."""
        return list(self._evaluated(lambda graph: lookup.gradients(graph, where, op)))

    def gradient(self, *where: Where, op: str | None = None) -> mx.array:
        """Return the last of `gradients`, or a weight's, as in `capture.gradient("wo.weight")`."""
        return self._evaluated(lambda graph: lookup.gradients(graph, where, op)[-1])


class Capture(ValueLookup):
    """A saved failing evaluation, from `mlxnan.load`. It needs neither its script nor its files.

    After a divergence its arrays are those of the step at which the run left its course, and
    `last_step` has those of the step that failed.
    """

    def __init__(self, path: Path, load_copy: LoadCopy) -> None:
        contents = capture_changes.apply_what_if(load_copy, WhatIfOptions()).contents
        guilty = contents.guilty and Evaluation(contents.guilty, [])
        super().__init__(guilty or contents.evaluation, contents.variables)
        self.last_step = ValueLookup(contents.evaluation, contents.variables)
        self.path, self.versions, self._load_copy = path, contents.versions, load_copy

    def __repr__(self) -> str:
        return f"<Capture {str(self.path)!r}>"

    @functools.cached_property
    def report(self) -> Report:
        """The diagnosis, made again on this machine."""
        return self.replay()

    def replay(
        self,
        *,
        dtype: mx.Dtype | str | None = None,
        device: mx.Device | str | None = None,
        compile: bool = True,
        seed: int | None = None,
    ) -> Report:
        """Diagnose it again with something changed. `found` says whether there is still a fault.

        Args:
            dtype: The float dtype to compute in.
            device: "cpu" or "gpu".
            compile: False runs its compiled functions op by op.
            seed: Gives every random draw other noise.

        Example:
            >>> capture.replay(dtype=mx.float32).found  # doctest: +SKIP
            False
        """
        with paused():
            changes = what_if_options(dtype, device, compile, seed)
            return what_if.diagnose_capture(self._load_copy, changes, DiagnosisOptions())[0]


Capture.__module__ = "mlxnan"


def what_if_options(dtype: Any, device: Any, compile: bool, seed: Any) -> WhatIfOptions:
    """Return the arguments of `Capture.replay` as options. Raise `ValueError` for a bad one."""
    name = dtype_name(dtype) if isinstance(dtype, mx.Dtype) else dtype
    if name not in (None, *FLOAT_NAMES):
        raise ValueError(f"dtype must be one of {', '.join(FLOAT_NAMES)}, and got {dtype!r}")
    device = devices.device_name(device) if devices.is_device(device) else device
    if device not in (None, *devices.DEVICES):
        raise ValueError(f"device must be 'cpu' or 'gpu', and got {device!r}")
    if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 1 << 64):
        raise ValueError(f"seed must be a whole number from 0 to 2**64 - 1, and got {seed!r}")
    return WhatIfOptions(name, device, compile, None if seed is None else int(seed))


def load(path: str | os.PathLike[str]) -> Capture:
    """Open a capture, running no code from it. Raise `ValueError` if it is damaged or too new.

    Args:
        path: A capture that `capture=` or `--capture` saved, as `report.capture` names it.

    Example:
        >>> import tempfile
        >>> reports, folder = [], tempfile.TemporaryDirectory()
        >>> step = mlxnan.compile(lambda x: mx.log(x), on_nan=reports.append, capture=folder.name)
        >>> _ = step(mx.array(-1.0))
        >>> mlxnan.load(reports[0].capture).inputs["x"].item()
        -1.0
        >>> folder.cleanup()
    """
    with paused():
        return Capture(Path(path), files.read(Path(path)))
