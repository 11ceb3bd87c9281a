"""Fused kernels as text and as JSON: a wrong one, and the list of all."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from mlxnan.core.source import Frame
from mlxnan.report.model import Kernel, KernelFault, KernelOp, Row
from mlxnan.report.words import counted, few, kernel_name, line_fields, location, op_in

_LINES_SHOWN = 6
_STATEMENTS_SHOWN = 10


def fault_rows(fault: KernelFault, verbose: bool) -> Iterator[Row]:
    """Yield the rows about a wrong kernel. Its generated source is only for the verbose text."""
    lines = few(_source_lines(fault.lines), _LINES_SHOWN)
    yield "Kernel" if fault.cause != "simplifier" else "Region", [_title(fault), *lines]
    at = f" at {list(fault.index)}" if fault.index else ""
    values = f"{_op(fault.wrong)}{at} is {fault.compiled} compiled and {fault.eager} uncompiled"
    yield "Values", [values + (", a difference of rounding only." if fault.rounding else ".")]
    if fault.after is not None:
        call = f" the call at {location(fault.after.call)} of" if fault.after.call else ""
        name = kernel_name(fault.after.name)
        first = f"It is wrong only after{call} {fault.after.function}() built {name}"
        after = _source_lines(fault.after.lines)[:_LINES_SHOWN]
        yield "After", [first + (":" if after else "."), *after]
    elif fault.cause == "history":
        yield "After", ["It is right with an empty kernel cache. No one call seen here spoils it."]
    if fault.source and verbose:
        yield "Source", _statements(fault)


def _title(fault: KernelFault) -> str:
    if fault.cause == "simplifier":
        title = "No kernel is wrong alone: compile merges or drops some of these ops"
    else:
        title = kernel_name((fault.real or fault.region).name)
    if fault.alternatives:
        title += f" (or {', '.join(map(kernel_name, fault.alternatives))}, of the same op)"
    size = counted(len(fault.region.ops), "op")
    return f"{title}, {'shrunk to' if fault.smallest else 'when the budget ended within'} {size}:"


def _statements(fault: KernelFault) -> list[str]:
    """Return the arithmetic of the generated source. The JSON has the whole text."""
    lines = [line.strip() for line in (fault.source or "").splitlines()]
    if fault.reconstructed:
        return ["A reconstruction, since no generated source was found:", *lines]
    lines = [line for line in lines if re.match(r"\S+ tmp_\w+ = ", line)]
    return few(lines, _STATEMENTS_SHOWN)


def _op(op: KernelOp) -> str:
    return op_in(op.phase, op.op)


def _source_lines(frames: tuple[Frame, ...]) -> list[str]:
    return [f"{location(frame)} | {frame.text().strip()}" for frame in frames]


def map_lines(kernels: list[Kernel]) -> Iterator[str]:
    """Yield the text of `mlxnan kernels`. Those that differ only in module are listed once."""
    alike = Counter(
        (k.function, k.name, tuple(dict.fromkeys((_op(op), op.frame) for op in k.ops)))
        for k in kernels
    )
    function = None
    for (name_of_function, name, ops), times in alike.items():
        if name_of_function != function:
            function = name_of_function
            yield f"{function}(): {counted(sum(k.function == function for k in kernels), 'kernel')}"
        yield f"  {name}{f' ({times} times)' if times > 1 else ''}"
        by_line: dict[str, list[str]] = {}
        for op, frame in ops:
            by_line.setdefault(location(frame) if frame else "unknown line", []).append(op)
        yield from (f"      {line}  {', '.join(names)}" for line, names in by_line.items())
        if not ops:
            yield "      could not be matched with the recorded ops"


def kernel_dict(kernel: Kernel) -> dict[str, Any]:
    """Return a kernel as JSON."""
    return {
        "name": kernel.name,
        "function": kernel.function,
        "call": kernel.call and line_fields(kernel.call),
        "lines": [line_fields(frame) for frame in kernel.lines],
        "ops": [kernel_op_dict(op) for op in kernel.ops],
    }


def kernel_op_dict(op: KernelOp) -> dict[str, Any]:
    """Return one op of a kernel as JSON."""
    return {"op": op.op, "phase": op.phase, "module": op.module} | line_fields(op.frame)
