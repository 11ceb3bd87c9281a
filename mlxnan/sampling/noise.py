"""What random draws and `stop_gradient` have to do with a fault."""

import pickle
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mlxnan.core import budget, progress
from mlxnan.core.budget import OutOfTime
from mlxnan.core.search import shortest_prefix
from mlxnan.graph.walk import Visit, visits, with_earlier
from mlxnan.origin.replayed_fault import ReplayedFault
from mlxnan.replay.reruns import crashing_op
from mlxnan.replay.sandbox import ChildFailed, Sandbox
from mlxnan.replay.symptom import Symptom
from mlxnan.replay.tapped_run import TappedRun
from mlxnan.report.report import Report
from mlxnan.report.sections.noise import Draw, Noise, Reruns, Stop
from mlxnan.report.words import number, spelled
from mlxnan.sampling import compiled_runs, earlier_draws, repeats, schedules, stop_gradient
from mlxnan.sampling.draws import is_noise, reseeded
from mlxnan.sampling.forced_draws import ForcedDraws
from mlxnan.sampling.oracle import Oracle
from mlxnan.sampling.overrides import DRAWN, ORIGINAL, DrawOverride

_FEWEST_RERUNS, _MOST_RERUNS = 4, 100
# In elements, about a tenth of a second. Building an op costs as much as computing 20,000.
_WORK_FOR_RERUNS, _WORK_OF_A_TAP = 1e8, 2e4
_COMPILED_RERUNS = 12
_MOST_DRAWS = 200
_MOST_STOPS = 3


def add_noise(fault: ReplayedFault, report: Report) -> Report:
    if not fault.alarming:
        return report
    behind = _behind_the_fault(fault)
    draws = _draws_among(fault.analysis.tapped, behind)
    came_in = report.origin is not None and report.origin.kind == "input"
    repeated = repeats.among(draws)
    noise = _about_draws(fault, report, draws, repeated) if draws else Noise()
    if came_in and noise.reruns and noise.reruns.failed == noise.reruns.tried:
        noise = Noise()  # nobody suspects the noise of a value that was loaded bad
    noise = replace(noise, stops=_about_stops(fault, report, behind))
    if not noise.draws and report.origin and report.origin.op.startswith("random."):
        origin = report.origin  # in an evaluation of which nothing is left
        draw = Draw(origin.op, origin.frame, None, origin.index, spelled(origin.value))
        noise = replace(noise, draws=(draw,))
    known = {(hazard.kind, hazard.frame) for hazard in report.hazards}
    found = dict.fromkeys(repeated.values())
    hazards = report.hazards + tuple(h for h in found if (h.kind, h.frame) not in known)
    return replace(report, hazards=hazards).with_section(None if noise == Noise() else noise)


def _behind_the_fault(fault: ReplayedFault) -> set[int]:
    """The taps on the fault's path, and those that feed its origin or its turn into NaN."""
    tapped, causal_path = fault.analysis.tapped, fault.causal_path
    if causal_path is None:
        return tapped.ancestors([tapped.results[var] for var in fault.alarming], tapped.values)
    bad_elements = [
        bad_element.birth.tap
        for bad_element in (causal_path.origin, causal_path.nan)
        if bad_element
    ]
    return tapped.ancestors(bad_elements, tapped.values) | set(causal_path.path)


def _visits_of(tapped: TappedRun, taps: set[int]) -> list[Visit]:
    found = (tapped.taps[i].visit for i in sorted(taps) if tapped.taps[i].is_computed)
    return list(dict.fromkeys(filter(None, found)))


def _draws_among(tapped: TappedRun, taps: set[int]) -> list[Visit]:
    """With those of earlier evaluations that an input among the taps came from."""
    inputs = {tapped.taps[i].var for i in taps if tapped.taps[i].side == "input"}
    links = [link for var, link in earlier_draws.links(tapped.graph).items() if var in inputs]
    found = [*(v for link in links for v in visits(link.nodes)), *_visits_of(tapped, taps)]
    return list(dict.fromkeys(visit for visit in found if is_noise(visit.node)))


def _about_draws(
    fault: ReplayedFault, report: Report, draws: list[Visit], repeated: Container[Visit]
) -> Noise:
    graph = earlier_draws.with_draws(fault.evaluation.graph)
    oracle = Oracle(fault.evaluation, graph, fault.alarming)
    bench = ForcedDraws(oracle, set(draws).__contains__)
    listed = {dial: _describe(bench, dial, dial.visit in repeated) for dial in bench.starts}
    noise, guilty = Noise(), _born_in_a_draw(bench, fault, report)
    if fault.causal_path is None:
        noise = Noise(reruns=_compiled_reruns(fault, draws) if report.compile_only else None)
    elif listed and not crashing_op(graph):
        seeds = range(_affordable_reruns(fault.analysis.tapped))
        failing = bench.failing_seeds(seeds)
        if guilty is None and (healthy := [seed for seed in seeds if seed not in failing]):
            guilty = _needed_element(bench, healthy[0])
        reruns = Reruns(len(failing), len(seeds))
        noise = Noise(reruns=reruns, schedules=tuple(schedules.sweep(bench, is_failing=True)))
    if guilty is not None:
        dial, index = guilty
        key = tuple(bench.keys[dial][index[: bench.keys[dial].ndim - 1]].tolist())
        batch = (0,) * (dial.original.ndim - len(index))  # where one key serves a whole batch
        value = dial.original[(*batch, *index)].item()
        text = str(value) if isinstance(value, int) else number(value)
        first = replace(listed.pop(dial), key=key, index=index, value=text)
        listed = {dial: first} | listed
    return replace(noise, draws=tuple(listed.values())[:_MOST_DRAWS])


def _describe(bench: ForcedDraws, dial: DrawOverride, is_repeated: bool) -> Draw:
    """Under `vmap` each sample has a key, and this is the first one's."""
    high, low = bench.keys[dial].reshape(-1, 2)[0].tolist()
    return Draw(dial.op, dial.visit.site.frame, (high, low), repeats=is_repeated)


def _affordable_reruns(tapped: TappedRun) -> int:
    """By the size of the step and not by the clock, so that a report is the same every time."""
    work = sum(array.size + _WORK_OF_A_TAP for array in tapped.values.values())
    return max(_FEWEST_RERUNS, min(_MOST_RERUNS, int(_WORK_FOR_RERUNS / work)))


def _born_in_a_draw(
    bench: ForcedDraws, fault: ReplayedFault, report: Report
) -> tuple[DrawOverride, tuple[int, ...]] | None:
    if fault.causal_path is None or report.origin is None:
        return None
    origin = fault.causal_path.origin
    tap = fault.analysis.tapped.taps[origin.birth.tap]
    for dial in bench.starts:
        is_the_input = tap.visit is None and tap.var in dial.visit.node.outputs
        if is_the_input or (tap.visit == dial.visit and not tap.derivative):
            return (dial, origin.index) if len(origin.index) == len(dial.shape) else None
    return None


def _needed_element(bench: ForcedDraws, healthy_seed: int) -> tuple[DrawOverride, tuple[int, ...]]:
    """Puts the program's own noise back into a healthy rerun, until that fails."""

    def fails(count: int) -> bool:
        rungs = np.full(bench.size, DRAWN, np.int32)
        rungs[:count] = ORIGINAL
        bench.set(rungs, healthy_seed)
        return bench.fails()

    return bench.locate(shortest_prefix(bench.size, fails) - 1)


def _compiled_reruns(fault: ReplayedFault, draws: list[Visit]) -> Reruns | None:
    """For a wrong kernel, of which eager replays say nothing. Data drawn outside is left out."""
    graph = fault.evaluation.graph
    if not any(v.top.trace for v in draws) or not compiled_runs.fits(graph):
        return None
    graphs = [graph, *(reseeded(graph, seed) for seed in range(_COMPILED_RERUNS))]
    symptoms, failed = [Symptom(each, fault.alarming) for each in graphs], []
    with (
        Sandbox(budget.current()) as sandbox,
        suppress(OutOfTime, ChildFailed, pickle.PicklingError),
    ):
        for outcome in sandbox.run(
            sandbox.cache(like_users=True), compiled_runs.outcomes, symptoms
        ):
            failed.append(not outcome.finite)
    return Reruns(sum(failed[1:]), len(failed) - 1) if failed[1:] and failed[0] else None


def _about_stops(fault: ReplayedFault, report: Report, behind: set[int]) -> tuple[Stop, ...]:
    """MLX's own layers use it too. Those count only where they are in a wrong kernel."""
    tapped, graph = fault.analysis.tapped, fault.evaluation.graph
    found = _visits_of(tapped, behind)
    if report.compile_only and fault.causal_path is not None:
        if report.kernel is None:
            return ()  # a trace froze something, so no replay stands for the uncompiled program
        graph = with_earlier(graph)  # where the kernel gave a wrong value that was finite
        found = list(visits([node for node in graph.nodes if node.trace]))
    lines = stop_gradient.by_line(visit for visit in found if stop_gradient.is_stop(visit.node))
    paths = [stop_gradient.StopSite(Symptom(graph, fault.alarming), line) for line in lines]
    wrong = report.kernel and (report.kernel.real or report.kernel.region).name
    suspects = [path for path in paths if wrong and path.kernel[0] == wrong]
    own = [path for path in paths if not stop_gradient.is_mlxs_own(path.visits[0])]
    chosen = list(dict.fromkeys(suspects + own))[:_MOST_STOPS]
    if not chosen:
        return ()
    progress.stage("trying each stop_gradient in other ways")
    taps = tapped.taps if graph is fault.evaluation.graph else None
    first = next((path for path in chosen if _is_worth_kernels(path, fault, report)), None)
    with Sandbox(budget.current()) as sandbox:
        return tuple(
            path.check(sandbox, path is first, taps)
            if path is first or path in suspects
            else path.describe(taps)
            for path in chosen
        )


def _is_worth_kernels(path: stop_gradient.StopSite, fault: ReplayedFault, report: Report) -> bool:
    """Building them takes seconds. An ordinary alarm waits only for one that may play a part."""
    if not path.is_compiled:
        return False
    if report.compile_only or fault.causal_path is None:
        return True
    tapped = fault.analysis.tapped
    own = {i for visit in path.visits for i in tapped.by_visit.get(visit, ())}
    if not own.isdisjoint(fault.causal_path.path):
        return True
    return bool(_draws_among(tapped, tapped.ancestors(own, tapped.values)))
