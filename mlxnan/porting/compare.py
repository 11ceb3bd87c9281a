"""`mlxnan.compare`: where a model parts from its reference, and why."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlxnan.core.budget import Budget
from mlxnan.graph.modules import module_type
from mlxnan.porting import arguments, conventions, findings, pairing, tolerances
from mlxnan.porting.calls import Arguments, Call, Model, Trace
from mlxnan.porting.causes import Explainer
from mlxnan.porting.forcing import Forcer, Run
from mlxnan.porting.mlx_model import MlxModel, quantization, uncompiled
from mlxnan.porting.tolerances import Tolerances
from mlxnan.porting.torch_model import TorchModel, torch_class
from mlxnan.porting.values import RELATED
from mlxnan.porting.weight_causes import WeightCauses
from mlxnan.record.state import paused
from mlxnan.report import wording
from mlxnan.report.report import Report
from mlxnan.report.sections import comparison
from mlxnan.report.words import in_any_layer

_PAIRING_ROUNDS = 4


def compare(
    model: Any,
    reference: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    names: Mapping[str, str | None] | None = None,
) -> Report:
    """Run a model and its reference on the same input, and name each module where they part.

    Every module is fed the reference's own input, so that one mistake does not hide the next.
    Rounding and quantization are no finding. Neither model is changed.

    Args:
        model: The port, an `mlx.nn.Module`.
        reference: A `torch.nn.Module`, or another `mlx.nn.Module`.
        args: The positional arguments of both, as a tuple. Arrays may be MLX's, PyTorch's or
            numpy's, with their channels first or last.
        kwargs: The keyword arguments, as the reference names them.
        names: Paths in the model and their paths in the reference, for modules that names and
            values do not pair. `*` stands for an index, and None leaves a module unpaired.

    Returns:
        A report whose `origin` is the first mistake, and whose `comparison` has all of them and
        the error by layer.

    Example:
        >>> import mlx.nn as nn
        >>> reference, port = (nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(2))
        >>> _ = port.update(reference.parameters())
        >>> port.layers[0].weight = port.layers[0].weight.T
        >>> mlxnan.compare(port, reference, (mx.random.normal((4, 8)),)).headline
        'layers.0 differs from the reference: its weight is transposed'
    """
    _validate(model, reference, args, kwargs, names)
    with paused(), uncompiled():
        is_torch = isinstance(reference, torch_class("nn.Module"))
        other = TorchModel(reference) if is_torch else MlxModel(reference)
        return _compare(MlxModel(model), other, (tuple(args), dict(kwargs or {})), names or {})


def _validate(model: Any, reference: Any, args: Any, kwargs: Any, names: Any) -> None:
    mlx_module, torch_module = module_type() or (), torch_class("nn.Module")
    if not isinstance(model, mlx_module):
        hint = ". The reference comes second." if isinstance(model, torch_module) else ""
        raise TypeError(f"model must be an mlx.nn.Module, and got {type(model).__name__}{hint}")
    if not isinstance(reference, (mlx_module, torch_module)):
        kind = type(reference).__name__
        raise TypeError(f"reference must be a torch.nn.Module or an mlx.nn.Module, and got {kind}")
    for name, module in ("model", model), ("reference", reference):
        if not callable(module):
            raise TypeError(f"{name} cannot be called: {type(module).__name__} has no __call__")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, and got {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a mapping, and got {type(kwargs).__name__}")
    if not isinstance(names, Mapping | None) or not all(
        isinstance(own, str) and isinstance(other, str | None)
        for own, other in (names or {}).items()
    ):
        raise TypeError("names must map paths in the model to paths in the reference, or to None")


def _compare(port: MlxModel, reference: Model, given: Arguments, names: pairing.Names) -> Report:
    paths = pairing.named(names, port, reference)
    (own, dropped), (theirs, unknown) = (arguments.bound(x, given) for x in (port, reference))
    if neither := [name for name in dropped if name in unknown]:
        raise TypeError(f"neither model takes the keyword argument {neither[0]!r}")
    notes = [comparison.not_passed(name, "model") for name in dropped]
    notes += [comparison.not_passed(name, "reference") for name in unknown]

    inputs, expected = _run_reference(reference, theirs)
    if expected.root.drew and any(module.training for module in reference.modules.values()):
        port.evaluates = reference.evaluates = True
        inputs, expected = _run_reference(reference, theirs)
        notes.append(comparison.BOTH_IN_EVAL)
    own, free = _run_port(port, own, expected)
    dtype = tolerances.precision([(port, free), (reference, expected)])
    least = tolerances.least_tolerance(dtype)

    pairs = pairing.Pairing(port, reference, expected, paths)
    pairs.extend(free, least)
    forcer = Forcer(port, own, pairs.pairs)
    run = forcer.run()
    for _ in range(_PAIRING_ROUNDS):  # past a mistake, only a forced run has values to pair by
        if not pairs.extend(run.trace, least):
            break
        run = forcer.run()
    if free.error is None:
        run = _to_the_end(forcer, run)
    mirror = None
    if isinstance(reference, MlxModel) and any(map(quantization, reference.modules.values())):
        mirror = Forcer(reference, inputs, {call.key: call for call in expected.calls})
    measure = functools.partial(tolerances.measured, dtype=dtype, mirror=mirror)
    forcer, run, limits = _with_shapes(forcer, run, measure)

    failing = limits.failing(run)
    drawing = _drawing(forcer, run)
    if random := [check for check in failing if check.owner in drawing]:
        notes.append(comparison.drew([check.owner.path for check in random]))
    failing = [check for check in failing if check not in random]
    output = findings.error_of(free.root, expected.root)
    harmless = conventions.harmless(forcer, run, failing, limits, output)
    failing = [check for check in failing if check not in harmless]
    if free.error is not None:
        if not failing:
            port.trace(own, raises=True)
        notes.append(comparison.raised(free.error))

    budget = Budget()
    weights = WeightCauses(port, reference, pairs.fingerprints, least)
    explainer = Explainer(forcer, run, limits, weights, budget)
    report = findings.report(explainer, failing, harmless, free, expected)
    if not budget.left:
        notes.append(wording.budget_ended(budget.seconds))
    return report.with_notes(*notes)


def _run_reference(reference: Model, given: Arguments) -> tuple[Arguments, Trace]:
    for variant in arguments.variants(reference, given):
        trace = reference.trace(variant)
        if trace.error is None:
            break
    else:  # its own error says best what it lacks
        variant = next(arguments.variants(reference, given))
        trace = reference.trace(variant, raises=True)
    if not trace.root.outputs:
        raise ValueError("the reference returns no array, so there is nothing to compare")
    arguments.mark_padding(trace)
    return variant, trace


def _run_port(port: MlxModel, given: Arguments, expected: Trace) -> tuple[Arguments, Trace]:
    """Run the port alone, with the layout of the arguments that suits it best."""
    runs: list[tuple[Arguments, Trace]] = []
    for variant in arguments.variants(port, given):
        ran = [arguments.shapes(each) for each, trace in runs if trace.error is None]
        if not ran or arguments.shapes(variant) in ran:  # then only the values can tell
            runs.append((variant, port.trace(variant)))

    def badness(trace: Trace) -> tuple[float, ...]:
        if trace.error is not None:
            return 1, -sum(bool(call.outputs) for call in trace.calls)
        error = findings.error_of(trace.root, expected.root)
        return 0, RELATED if error is None else min(error, RELATED)

    variant, trace = min(runs, key=lambda run: badness(run[1]))
    if trace.error is None and not trace.root.outputs:
        raise ValueError("the model returns no array, so there is nothing to compare")
    return variant, trace


def _to_the_end(forcer: Forcer, run: Run) -> Run:
    """Unpair the modules at which a port that runs by itself cannot take the reference's values."""
    while run.trace.error is not None:
        if not run.checks:
            raise run.trace.error
        last = in_any_layer(next(reversed(run.checks))[0])
        for key in [key for key in forcer.pairs if in_any_layer(key[0]) == last]:
            del forcer.pairs[key]
        run = forcer.run()
    return run


def _with_shapes(
    forcer: Forcer, run: Run, measure: Callable[[Forcer, Run], Tolerances]
) -> tuple[Forcer, Run, Tolerances]:
    """Count other shapes as mistakes only if putting in the reference's mends a later failure."""
    limits = measure(forcer, run)
    failing = {check.key for check in limits.failing(run)}
    if not run.misfits or not (failing or run.trace.error):
        return forcer, run, limits
    strict = replace(forcer, forces_shapes=True)
    other = strict.run()
    if other.trace.error is None:
        others = measure(strict, other)
        still = {(check.key, check.owner.key) for check in others.failing(other)}
        if run.trace.error or {(key, run.checks[key].owner.key) for key in failing} - still:
            return strict, other, others
    return forcer, run, limits


def _drawing(forcer: Forcer, run: Run) -> set[Call]:
    """Return the port's calls for whose own lines the reference draws random numbers."""
    paired = {forcer.pairs[call.key]: call for call in run.trace.calls if call.key in forcer.pairs}
    calls = forcer.pairs["", 0].walk()
    drawing = [x for x in calls if x.drew and not any(child.drew for child in x.children)]
    return {next(paired[x] for x in call.lineage() if x in paired) for call in drawing}
