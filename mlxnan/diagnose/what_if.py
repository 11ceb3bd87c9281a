"""Diagnoses a capture, as it was or with a change, and says whether its fault stays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlxnan import compat
from mlxnan.captures.schema import Contents, Unusable
from mlxnan.checks.dtypes import dtype_name, dtype_named
from mlxnan.containment import suppressed
from mlxnan.core import progress
from mlxnan.core.budget import Budget
from mlxnan.diagnose import bad_index, first_disagreement, silent_faults
from mlxnan.diagnose.detect import detect
from mlxnan.diagnose.explain import explain
from mlxnan.diagnose.options import DiagnosisOptions
from mlxnan.failures import first_line
from mlxnan.fusion import prebuild, stale_trace
from mlxnan.fusion.prebuild import without_data
from mlxnan.graph import devices, ops, trees
from mlxnan.graph.construct import Shape, new_node
from mlxnan.graph.devices import DEVICES, device_name, is_device, made_default
from mlxnan.graph.nodes import Call, Evaluation, Graph, Input, Node, Trace, Var
from mlxnan.graph.walk import Visit, walk
from mlxnan.replay import edits
from mlxnan.replay.edits import EVERYTHING, Edit, widener
from mlxnan.replay.interpreter import Run, replay
from mlxnan.replay.program import Program, compiling
from mlxnan.replay.sandbox import Sandbox
from mlxnan.report.report import Report
from mlxnan.report.sections.what_if import Disagreement, WhatIf
from mlxnan.sampling import draws, earlier_draws


def _with_results(evaluation: Evaluation, arrays: list[mx.array]) -> Evaluation:
    devices.evaluate(arrays)
    pairs = zip(evaluation.values, arrays, strict=True)
    return Evaluation(evaluation.graph, [replace(v, held=Input(x, "earlier")) for v, x in pairs])


def run_eagerly(evaluation: Evaluation) -> Evaluation:
    """Return an evaluation with the results of an uncompiled replay."""
    return _with_results(
        evaluation, replay(evaluation.graph, [value.var for value in evaluation.values])
    )


def run_compiled(contents: Contents, sandbox: Sandbox, with_users_cache: bool) -> Evaluation:
    """Return it run in a child, with this machine's kernels or after the earlier traces."""
    evaluation = contents.evaluation
    earlier = [] if with_users_cache else list(map(prebuild.without_data, contents.earlier))
    job = evaluation.graph, [value.var for value in evaluation.values], earlier
    (arrays,) = sandbox.run(sandbox.cache(with_users_cache), _compiled_results, *job)
    return _with_results(evaluation, arrays)


def _compiled_results(
    graph: Graph, wanted: list[Var], earlier: list[Program]
) -> Iterator[list[mx.array]]:
    prebuild.prebuild_kernels(earlier)
    yield replay(graph, wanted, compiling(set(walk(graph.nodes))))


def has_traces(graph: Graph) -> bool:
    """Return whether a graph has a call that can be compiled again."""
    return any(node.trace is not None for node in walk(graph.nodes))


def uncompiled(evaluation: Evaluation) -> Evaluation:
    """Return it as the Python would run without `mx.compile`. This edits the nodes."""

    def stored(trace: Trace, shapes: list[Shape]) -> Trace:
        assert trace.again is not None
        return trace.again(shapes)

    graph = stale_trace.retrace_and_compare(evaluation.graph, stored).graph
    for node in walk(graph.nodes):
        node.trace = node.late_trace = None
    return Evaluation(graph, evaluation.values)


LoadCopy = Callable[[], Contents]  # gives a copy that may be edited

_FROM_BEFORE = (
    "The origin is in an earlier evaluation, which the capture tells of but does not hold, "
    "so no change reaches it."
)


@dataclass(frozen=True)
class WhatIfOptions:
    """The changes with which to run a capture."""

    dtype: str | None = None
    device: str | None = None
    compile: bool = True
    seed: int | None = None


@dataclass(frozen=True)
class Staged:
    """A capture, ready to run on this machine."""

    contents: Contents
    device: str
    changes: tuple[str, ...]
    notes: tuple[str, ...]


def has_gpu() -> bool:
    """Return whether MLX can run an op on a GPU here."""
    with suppressed(ValueError, RuntimeError) as refusal:
        mx.eval(mx.add(0, 0, stream=mx.gpu))
    return refusal.error is None


def apply_what_if(load_copy: LoadCopy, changes: WhatIfOptions) -> Staged:
    """Load a copy of a capture, and make the changes to it."""
    contents, made, notes = load_copy(), [], []
    was = "gpu" if "gpu" in _devices_of(contents) else "cpu"
    stays = was == "gpu" and has_gpu() and changes.dtype != "float64"  # which only the CPU has
    device = changes.device or ("gpu" if stays else "cpu")
    if device == "gpu" and not has_gpu():
        raise Unusable("MLX has no GPU on this machine")
    if device != was:
        to_device(contents, devices.device_named(device))
    if changes.device or device != was:
        made.append(f"on the {device.upper()}")
    with made_default(devices.device_named(device)):
        if not changes.compile:
            if not has_traces(contents.evaluation.graph):
                notes.append("Nothing in the capture was compiled.")
            contents = replace(contents, evaluation=uncompiled(contents.evaluation), earlier=())
            made.append("uncompiled")
        if changes.dtype is not None:
            name, dtype = changes.dtype, dtype_named(changes.dtype)
            old = _dtypes_to_replace(contents, dtype)
            apply_cast(contents, edits.cast(old, dtype))
            replaced = " and ".join(map(dtype_name, old))
            made.append(f"with {name} for {replaced}" if old else f"in {name}")
            if not old:
                notes.append(f"The capture was already in {name}.")
        if changes.seed is not None:
            graph = earlier_draws.with_draws(contents.evaluation.graph)
            if not draws.draws(graph):
                notes.append("The capture holds no random draw.")
            evaluation = Evaluation(draws.reseeded(graph, changes.seed), contents.evaluation.values)
            contents = replace(contents, evaluation=evaluation)
            made.append(f"with seed {changes.seed}")
    return Staged(contents, device, tuple(made), tuple(notes))


def diagnose_capture(
    load_copy: LoadCopy, changes: WhatIfOptions, options: DiagnosisOptions
) -> tuple[Report, Staged]:
    """Return the report of a capture with changes. Raises `Unusable` if MLX refuses it."""
    with suppressed(Exception) as attempt:  # MLX has no one class for what it refuses
        staged = apply_what_if(load_copy, changes)
        with made_default(devices.device_named(staged.device)), progress.tracking():
            report = _examine(staged, replace(options, earlier=staged.contents.earlier))
            return _with_what_if(report, load_copy, staged, changes), staged
    assert attempt.error is not None
    if isinstance(attempt.error, Unusable):
        raise attempt.error
    how = "" if changes == WhatIfOptions() else " with these changes"
    raise Unusable(f"the capture does not run{how}: {first_line(attempt.error)}")


def _examine(staged: Staged, options: DiagnosisOptions) -> Report:
    contents = staged.contents
    when = contents.report["when"] or "the capture"
    graph, wanted = contents.evaluation.graph, [value.var for value in contents.evaluation.values]
    fault, ran = None, "uncompiled"
    if contents.report.get("silent") is not None:
        fault = silent_faults.detect_silent(silent_faults.inspect(graph, wanted), when)
    elif staged.changes:  # other keys or another dtype may put an index out of range
        fault = bad_index.find(graph, wanted, when)
    fault = fault or detect(run_eagerly(contents.evaluation), when)
    # A fault that never needed compiling is not worth the seconds that each kernel takes.
    worth_compiling = contents.report.get("compile_only") is not False or not staged.changes
    if fault is None and worth_compiling and has_traces(graph):
        progress.stage("running the capture compiled, in a new process")
        ran = "compiled and uncompiled"
        with Sandbox(Budget(options.seconds)) as sandbox:
            for with_users_cache in (True, False):
                fault = fault or detect(run_compiled(contents, sandbox, with_users_cache), when)
    if fault is None:
        return Report(False, f"nothing found when the capture ran {ran}", when)
    return explain(fault, options)


def _with_what_if(
    report: Report, load_copy: LoadCopy, staged: Staged, changes: WhatIfOptions
) -> Report:
    contents = staged.contents
    same = report.found and _place(report.to_dict()) == _place(contents.report)
    there, here = contents.versions["platform"], compat.platform_name()
    report = report.with_notes(*staged.notes)
    if same:
        report = report.with_section(contents.history)
    if same and not staged.changes:
        return report
    inputs = contents.evaluation.graph.inputs.values()
    earlier = [part.origin.place.stack for held in inputs for part in held.provenance]
    if same and report.origin and report.origin.stack in earlier:
        report = report.with_notes(_FROM_BEFORE)
    only_moved = replace(changes, device=None) == WhatIfOptions()
    disagreement = _disagreement(load_copy, staged) if only_moved and not same else None
    made = staged.changes + ((f"with {here}",) if there != here and not staged.changes else ())
    return report.with_section(WhatIf(made, report.found, same, there, here, disagreement))


def _place(report: dict[str, Any]) -> Any:
    origin = report.get("origin")
    return isinstance(origin, dict) and [origin.get(key) for key in ("op", "stack", "phase")]


def _disagreement(load_copy: LoadCopy, staged: Staged) -> Disagreement | None:
    """Return the first op that differs, on the same operands if both devices are at hand."""
    first = apply_what_if(load_copy, WhatIfOptions())
    if first.device == staged.device or first.contents.versions["mlx"] != mx.__version__:
        return first_disagreement.with_capture(staged.contents)
    return first_disagreement.between(first.contents.evaluation, staged.contents.evaluation)


FLOATS = (mx.float16, mx.bfloat16, mx.float32, mx.float64)
_CPU = DEVICES["cpu"]


def _traces(contents: Contents) -> list[Trace]:
    called = [node.trace for node in walk(contents.evaluation.graph.nodes) if node.trace]
    return list(dict.fromkeys([*called, *contents.retraces.values(), *contents.earlier]))


def _graphs(contents: Contents) -> Iterator[Graph]:
    yield contents.evaluation.graph
    for trace in _traces(contents):
        yield trace.frozen
        yield Graph({}, trace.body.nodes)


def _nodes(contents: Contents) -> list[Node]:
    return list(dict.fromkeys(node for graph in _graphs(contents) for node in walk(graph.nodes)))


def _variables(graph: Graph) -> Iterator[Var]:
    yield from graph.inputs
    for node in walk(graph.nodes):
        yield from node.outputs
        yield from (var for body in node.bodies for var in body.params)


def _devices_of(contents: Contents) -> set[str]:
    """Return the devices of a capture's nodes, and of their `stream=` arguments."""
    found = (x for n in _nodes(contents) for x in (n.device, *trees.leaves(n.template)))
    return {device_name(x) for x in found if is_device(x)}


def to_device(contents: Contents, device: mx.Device) -> None:
    """Move every op that can run there. One that the program sent to the CPU by `stream=` stays."""
    for node in _nodes(contents):
        has_float64 = any(var.dtype == mx.float64 for var in node.inputs + node.outputs)
        node.device = _CPU if has_float64 else device
        if device == _CPU:
            node.template = trees.map_leaves(lambda x: device if is_device(x) else x, node.template)
    if device != _CPU:
        with mx.stream(_CPU):
            replay(contents.evaluation.graph, [], _back_if_refused)
            for program in map(without_data, _traces(contents)):
                program.call(program.arguments.values(), _back_if_refused)


def _back_if_refused(visit: Visit, call: Call, run: Run) -> list[mx.array]:
    """Run an op, moving it to the CPU if the GPU refuses it, which MLX does at the call."""
    if not visit.node.bodies:
        try:
            return run(call)
        except ValueError:
            visit.node.device = _CPU
    return run(call)


def _dtypes_to_replace(contents: Contents, dtype: mx.Dtype) -> list[mx.Dtype]:
    """Return the step's narrowest floats, and all that are narrower than `dtype`.

    So what a float16 model casts to float32 on purpose stays in float32.
    """
    used = {var.dtype for var in _variables(contents.evaluation.graph)}.intersection(FLOATS)
    narrowest = min((kind.size for kind in used), default=0)
    others = [kind for kind in FLOATS if kind in used and kind != dtype]
    return [kind for kind in others if kind.size == narrowest or kind.size < dtype.size]


def apply_cast(contents: Contents, edit: Edit) -> None:
    """Write a cast of everything into the inputs and traces, so that they can be compiled too."""
    assert (edit.scope, edit.action) == (EVERYTHING, "cast")
    new, *old = (dtype_named(str(name)) for name in edit.arguments)
    convert = widener(old, new)
    for graph in _graphs(contents):
        for held in graph.inputs.values():
            held.array = convert(held.array)
        for var in _variables(graph):
            var.dtype = convert(var.dtype)
    for trace in _traces(contents):
        trace.kinds = [(shape, convert(kind)) for shape, kind in trace.kinds]
    for node in _nodes(contents):
        if ops.display_name(node) != "view":
            node.template = trees.map_leaves(convert, node.template)
    _cast_own_dtypes(contents.evaluation.graph)


def _cast_own_dtypes(graph: Graph) -> None:
    """Cast the output of an op such as `mx.ones(3)`, whose dtype would promote what follows."""
    own_dtypes: dict[Var, mx.Dtype] = {}

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        pairs = list(zip(visit.node.outputs, run(call), strict=True))
        own_dtypes.update({var: x.dtype for var, x in pairs if x.dtype != var.dtype})
        return [x.astype(var.dtype) for var, x in pairs]

    replay(graph, [], hook)
    bodies = dict.fromkeys(body for node in walk(graph.nodes) for body in node.bodies)
    for nodes in [graph.nodes, *(body.nodes for body in bodies)]:
        nodes[:] = [each for node in nodes for each in _with_casts(node, own_dtypes)]


def _with_casts(node: Node, own_dtypes: dict[Var, mx.Dtype]) -> Iterator[Node]:
    yield node
    for position, var in enumerate(node.outputs):
        if var in own_dtypes:
            node.outputs[position] = Var(own_dtypes[var])
            cast = new_node("array.astype", [node.outputs[position]], [var], node)
            cast.template = (trees.Hole, var.dtype), {}
            yield cast
