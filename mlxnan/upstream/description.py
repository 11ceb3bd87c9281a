"""Turns a finding into the report's sections, which hold no array."""

from mlxnan.checks.dtypes import dtype_name
from mlxnan.core.source import Place
from mlxnan.graph import ops
from mlxnan.graph.names import Names
from mlxnan.replay.one_op import OpAtIndex, element
from mlxnan.report.sections.upstream import DataSource, Upstream
from mlxnan.report.words import number
from mlxnan.upstream.finding import Finding


def describe(finding: Finding) -> Upstream | None:
    """Return the upstream place. Data is one only if it is finite and comes from a file."""
    elements, tensor = finding.elements, finding.elements.tensor
    value = number(elements.values[0]) if len(elements.flat) else "empty"
    if finding.cause == "rounding":  # where the last digits matter
        value = format(elements.values[0], ".8g" if abs(elements.values[0]) < 1e4 else ".12g")
    given, is_data = tensor.input, finding.cause == "data"
    if is_data and (given is None or not given.file or tensor.number in tensor.run.tapped.bad):
        return None
    op = element(tensor.run.tapped, tensor.number, elements.index) if tensor.layout.size else None
    count = len(set(elements.flat)) if finding.wrong is None else int(finding.wrong.sum())
    place = Place(
        op=tensor.name,
        kind="input" if is_data else "wrong",
        phase=tensor.tap.phase,
        module=tensor.site.module_name,
        input=given.name if given else None,
        stack=tensor.site.stack,
        dtype=dtype_name(tensor.layout.dtype),
        shape=tensor.shape,
        count=count,
        index=elements.index,
        value=value,
        operands=_operands(op) if op else (),
    )
    exact = None if finding.exact is None else float(finding.exact)
    constant = None if finding.constant is None else float(finding.constant)
    is_earlier = tensor.run.reader is not None
    return Upstream(finding.cause, place, exact, constant, is_earlier, finding.eigenvalues)


def _operands(op: OpAtIndex) -> tuple[str, ...]:
    """Return the operands, with the digits in which two that cancel differ, and a threshold."""
    if (numbers := op.numbers()) is not None:
        return tuple(f"{x:.9g}" for x in numbers)
    compared = op.call[0] if op.name in ops.RELATIONS else ()
    return op.describe() + tuple(number(x) for x in compared if isinstance(x, (int, float)))


def data_source(finding: Finding) -> DataSource | None:
    """Return the argument, the row and the file that a value came in, if it has a name or file."""
    if not finding.path or (given := finding.elements.tensor.input) is None:
        return None
    runs = {each.tensor.run for each in finding.path}
    names = {run: Names(run.tapped.graph) for run in runs}
    value = finding.elements.values[0]
    for each in finding.path[-1:] if given.file else finding.path[::-1]:
        known, var = names[each.tensor.run], each.tensor.tap.var
        name = known.of([var])[0]
        if given.file or (name and var not in known.weights and each.values[0] == value):
            index = each.index
            return DataSource(name, index[0] if index else None, index, given.file, number(value))
    return None
