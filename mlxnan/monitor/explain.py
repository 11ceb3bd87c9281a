"""`mlxnan.explain`: the report for one call, healthy or not."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlxnan.diagnose.headroom_meter import HeadroomMeter, computes
from mlxnan.graph import devices, trees
from mlxnan.graph.nodes import Evaluation, Site, Use
from mlxnan.monitor.monitor import Monitor, running
from mlxnan.monitor.policy import NonFiniteError, Policy
from mlxnan.patch.stand_ins import intercepted
from mlxnan.record import evaluations
from mlxnan.record.reachable_state import ReachableState
from mlxnan.record.recorder import Recorder
from mlxnan.record.state import paused
from mlxnan.record.traces import argument_names
from mlxnan.report.report import Report


class _Explaining(Monitor):
    """Keeps the first report, and measures the evaluations of a healthy call."""

    traces_again = True

    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.meter = HeadroomMeter()
        super().__init__(Policy(self.reports.append, strict=True), sees_all=True)

    def __call__(self, evaluation: Evaluation) -> None:
        if not self.reports:
            super().__call__(evaluation)
        if self.reports and not evaluation.values:  # or MLX would run the gather, and might crash
            raise NonFiniteError(self.reports[0])
        if not self.reports and computes(evaluation):
            self.meter.measure(evaluation)


def explain(
    fun: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> Report:
    """Call `fun(*args, **kwargs)` once, evaluate what it returns, and report on it.

    It looks for silent faults too, and raises no `NonFiniteError`.

    Args:
        fun: Any function or module, compiled or not.
        args: Its positional arguments, as a tuple.
        kwargs: Its keyword arguments.

    Returns:
        The report of the first fault. For a healthy call, that of each layer's headroom.

    Example:
        >>> mlxnan.explain(lambda x: mx.sqrt(x), (mx.array([4.0, -1.0]),)).why
        'sqrt(-1) is NaN: sqrt needs a number that is not negative.'
    """
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of arguments, and got {type(args).__name__}")
    args, kwargs = tuple(args), dict(kwargs or {})
    monitor = _Explaining()
    recorder = monitor.recorder
    with running(monitor):
        with paused():
            names = argument_names(fun, args, kwargs)
            for array, name in zip(trees.arrays((args, kwargs)), names, strict=True):
                recorder.add_input(array, "given", Site(), name)
        try:
            _evaluate(recorder, fun, intercepted(fun)(*args, **kwargs), (args, kwargs))
        except NonFiniteError as error:  # also of a `mlxnan.compile` or `watch` inside
            return monitor.reports[0] if monitor.reports else error.report
        except Exception:  # which a NaN may have caused
            monitor.conclude_suspects()
            if not monitor.reports:
                raise
    if monitor.reports:
        return monitor.reports[0]
    return monitor.meter.added_to(monitor.summary())


def _evaluate(recorder: Recorder, fun: Any, result: Any, given: Any) -> None:
    with paused():
        arrays = trees.arrays(result) + _stored_arrays(recorder, fun, (result, *given))
        names = trees.names(result, "output")
        evaluations.evaluate(
            recorder, arrays, lambda: devices.evaluate(arrays), Use.READ, names=names
        )


def _stored_arrays(recorder: Recorder, fun: Any, data: Any) -> list[mx.array]:
    """Return what the call computed and put into a model, an optimizer or a returned object."""
    found = []
    for _, array in ReachableState((fun, data)).arrays:
        live = recorder.registry.get(array)
        node = live.step.node if live and live.step else None
        if live and node and live.var in node.outputs:  # not what escaped from a transform
            found.append(array)
    return found
