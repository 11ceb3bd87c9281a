"""Records collectives. See `graph/collectives.py` for how they replay.

Evaluating a collective that the program has not would hang this rank. So a graph never holds a
result itself, only a blank, and `fill_in` replaces the blanks of those that have been evaluated.
"""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlxnan import checks
from mlxnan.checks.dtypes import dtype_name
from mlxnan.core.weak import WeakKeys
from mlxnan.graph import collectives, trees
from mlxnan.graph.construct import blank
from mlxnan.graph.dag import Dag
from mlxnan.graph.functions import Function
from mlxnan.graph.nodes import Call, Graph, Input, Node, Site, Trace, Var
from mlxnan.graph.walk import Visit, walk, with_earlier
from mlxnan.record import sites
from mlxnan.record.calls import Args, Kwargs, finish, start_record
from mlxnan.record.lazy import LiveValue, PendingNode
from mlxnan.record.recorder import Recorder, failsafe
from mlxnan.record.state import thread
from mlxnan.replay.interpreter import Run, replay

Kind = tuple[tuple[int, ...], mx.Dtype]


class _Awaited(Input):
    __slots__ = ("__weakref__",)


# Beside the inputs and not in them, so that nothing which copies or saves a graph meets a result.
_results: WeakKeys[Input, mx.array | None] = WeakKeys()


@dataclass(frozen=True)
class _Exchange:
    kind: Kind  # of what is received
    site: Site
    group: mx.distributed.Group | None  # None unless all of its ranks take part


@dataclass(eq=False)
class Exchanges:
    """The collectives of a compiled function's trace.

    The trace returns their results beside its own, which changes no kernel because a collective
    is never fused. What each received is one more param of the body, after the state.
    """

    listed: list[_Exchange] = field(default_factory=list)
    params: list[Var] = field(default_factory=list)
    results: list[mx.array] = field(default_factory=list)  # of the last call, until taken
    returned: list[int] = field(default_factory=list)  # the exchange that each result is of

    @property
    def groups(self) -> list[mx.distributed.Group]:
        """The groups in the order of first use, which is the same on all ranks."""
        found = {id(e.group): e.group for e in self.listed if e.group is not None}
        return list(found.values())

    def take(self) -> list[tuple[_Exchange, mx.array | None]]:
        """Hand over each exchange with its result in the last call, and keep no result."""
        known, self.results = dict(zip(self.returned, self.results, strict=False)), []
        return [(exchange, known.get(i)) for i, exchange in enumerate(self.listed)]

    def take_inputs(self) -> list[Input]:
        """Hand over those results as inputs for the params, outside any recording."""
        return [_awaited(exchange, result) for exchange, result in self.take()]


_of_traces: WeakKeys[PendingNode, Exchanges] = WeakKeys()


def collective(recorder: Recorder, op: str, real: Function, args: Args, kwargs: Kwargs) -> Any:
    """Record a call of `mx.distributed`."""
    result = real(*args, **kwargs)
    _record(recorder, op.rpartition(".")[2], args, kwargs, result)
    return result


@failsafe
def _record(recorder: Recorder, name: str, args: Args, kwargs: Kwargs, result: mx.array) -> None:
    group = kwargs.get("group") or mx.distributed.init()  # the call has made it already
    if name not in (*collectives.NAMES, "send"):  # of a newer MLX
        start_record(recorder, result, "unseen")
        return
    shares = [] if name in collectives.BETWEEN_TWO else [args[0] if args else kwargs["x"]]
    if shares and not isinstance(shares[0], mx.array):
        shares = [mx.array(shares[0], result.dtype)]
        start_record(recorder, shares, "data")
    if shares and (group.size() == 1 or name == "send"):
        finish(recorder, recorder.begin("array.__copy__", (tuple(shares), {})), result)
        return
    kind = collectives.received_kind(result)
    live = _receive(_Exchange(kind, sites.here()[0], group if shares else None), result)
    recorder.registry.bind(given := blank(*kind), live)
    options = {"dtype": dtype_name(result.dtype), "rank": group.rank(), "size": group.size()}
    finish(recorder, recorder.begin(collectives.PREFIX + name, ((given, *shares), options)), result)


def _receive(exchange: _Exchange, result: mx.array | None) -> LiveValue:
    var, pending = Var(exchange.kind[1]), thread.pending
    if pending is None or pending.node is not None:
        return LiveValue(var, input=_awaited(exchange, result))
    exchanges = _of_traces.setdefault(pending, Exchanges())
    if result is not None:
        exchanges.returned.append(len(exchanges.listed))
        exchanges.results.append(trees.snapshot(result))
    exchanges.listed.append(exchange)
    exchanges.params.append(var)
    return LiveValue(var, pending)


def _awaited(exchange: _Exchange, result: mx.array | None) -> Input:
    kind = exchange.kind if result is None else collectives.received_kind(result)
    input = _Awaited(blank(*kind), "data", exchange.site, "what other ranks sent")
    _results[input] = None if result is None else trees.snapshot(result)
    return input


def close_trace(pending: PendingNode, trace: Trace, outputs: list[mx.array]) -> Exchanges:
    """Add a param to a trace for each of its collectives, and return them."""
    if (exchanges := _of_traces.pop(pending)) is None:
        return Exchanges()
    trace.body.params = trace.body.params + exchanges.params
    trace.kinds = trace.kinds + [exchange.kind for exchange in exchanges.listed]
    # One that leads to no output may be a stand-in of `vmap`, which compile would refuse.
    dag = Dag(exchanges.results + outputs)
    needed, stack = set[str](), dag.names[len(exchanges.results) :]
    while stack:
        if (name := stack.pop()) not in needed:
            needed.add(name)
            stack += dag.makers[name].inputs if name in dag.makers else ()
    kept = [
        i for i in range(len(exchanges.results)) if dag.names[i] in needed or dag.is_evaluated(i)
    ]
    exchanges.returned = [exchanges.returned[i] for i in kept]
    exchanges.results = [exchanges.results[i] for i in kept]
    return exchanges


def join(call: Node, exchanges: Exchanges) -> list[LiveValue]:
    """Add an operand to a recorded compiled call for each collective in it."""
    if not exchanges.listed:
        return []
    values = [_receive(exchange, result) for exchange, result in exchanges.take()]
    _add_operands(call, [live.var for live in values])
    return values


def _add_operands(call: Node, operands: list[Var]) -> None:
    call.inputs = call.inputs + operands
    call.template = (trees.Hole,) * len(call.inputs), {}


def fill_in(graph: Graph) -> None:
    """Put in what the graph's collectives gave. Call it after the evaluation, before a replay."""
    for node in walk(graph.nodes):
        if node.trace is not None and len(node.inputs) < len(node.trace.kinds):
            # The trace was made after the call, whose results are gone.
            kinds = node.trace.kinds[len(node.inputs) :]
            lost = {Var(kind[1]): Input(blank(*kind), "unseen", node.site) for kind in kinds}
            graph.inputs.update(lost)
            _add_operands(node, list(lost))
    if not _results.entries:
        return
    awaited = [input for input in with_earlier(graph).inputs.values() if input in _results]
    if any(node.op == "vmap" for node in walk(graph.nodes)):
        for input in awaited:  # it runs another collective in place of the one that we saw
            input.source = "unseen"
    known = {input: result for input in awaited if (result := _results[input]) is not None}
    dag = Dag(list(known.values())) if known else None
    arrived = {input: known[input] for i, input in enumerate(known) if dag and dag.is_evaluated(i)}
    for input, result in arrived.items():
        input.array, input.source = collectives.received("", result), "data"
        _results.pop(input)
    flags = checks.nonfinite(list(arrived.values()))
    if bad := {input: arrived[input] for input, flag in zip(arrived, flags, strict=True) if flag}:
        _find_own_shares(graph, bad)
    mx.eval([input.array for input in arrived])


def _find_own_shares(graph: Graph, results: dict[Input, mx.array]) -> None:
    """Find by a replay what this rank sent, which a compiled call does not show."""
    by_array = {id(input.array): input for input in results}
    found: dict[Input, mx.array] = {}

    def hook(visit: Visit, call: Call, run: Run) -> list[mx.array]:
        (name, (args, options)) = collectives.name_of(visit.node), call
        if name and len(args) == 2 and (input := by_array.get(id(args[0]))):
            share = collectives.placed(name, args[1], options["rank"], options["size"])
            found[input] = collectives.received(name, results[input], share)
        return run(call)

    replay(graph, [], hook)
    for input, array in found.items():
        input.array = array
