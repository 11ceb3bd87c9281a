"""What random draws and `stop_gradient` have to do with a fault."""

import pickle
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mlxnan.budget import OutOfTime
from mlxnan.diagnose import progress
from mlxnan.diagnose.evidence import Evidence
from mlxnan.diagnose.observation import Observation
from mlxnan.diagnose.reruns import crashing_op
from mlxnan.diagnose.search import shortest_prefix
from mlxnan.fusion.case import Case
from mlxnan.fusion.child import ChildFailed
from mlxnan.fusion.lab import Lab
from mlxnan.graph.nodes import with_earlier
from mlxnan.graph.replay import Visit
from mlxnan.report.noise import Draw, Noise, Reruns, Stop
from mlxnan.report.whole import Report
from mlxnan.report.words import number, spelled
from mlxnan.sampling import compiled, earlier, keys, repeats, schedules, stops
from mlxnan.sampling.bench import Bench
from mlxnan.sampling.forcing import DRAWN, ORIGINAL, Dial
from mlxnan.sampling.oracle import Oracle
from mlxnan.sampling.rewriting import visits

_FEWEST_RERUNS, _MOST_RERUNS = 4, 100
# In elements, about a tenth of a second. Building an op costs as much as computing 20,000.
_WORK_FOR_RERUNS, _WORK_OF_A_SIGNAL = 1e8, 2e4
_COMPILED_RERUNS = 12
_MOST_DRAWS = 200
_MOST_STOPS = 3


def add_noise(evidence: Evidence, report: Report) -> Report:
    if not evidence.alarming:
        return report
    behind = _behind_the_fault(evidence)
    draws = _draws_among(evidence.analysis.seen, behind)
    came_in = report.origin is not None and report.origin.kind == "input"
    repeated = repeats.among(draws)
    noise = _about_draws(evidence, report, draws, repeated) if draws else Noise()
    if came_in and noise.reruns and noise.reruns.failed == noise.reruns.tried:
        noise = Noise()  # nobody suspects the noise of a value that was loaded bad
    noise = replace(noise, stops=_about_stops(evidence, report, behind))
    if not noise.draws and report.origin and report.origin.op.startswith("random."):
        origin = report.origin  # in an evaluation of which nothing is left
        draw = Draw(origin.op, origin.frame, None, origin.index, spelled(origin.value))
        noise = replace(noise, draws=(draw,))
    known = {(hazard.kind, hazard.frame) for hazard in report.hazards}
    found = dict.fromkeys(repeated.values())
    hazards = report.hazards + tuple(h for h in found if (h.kind, h.frame) not in known)
    return replace(report, hazards=hazards, noise=None if noise == Noise() else noise)


def _behind_the_fault(evidence: Evidence) -> set[int]:
    """The signals on the fault's path, and those that feed its origin or its turn into NaN."""
    seen, finding = evidence.analysis.seen, evidence.finding
    if finding is None:
        return seen.ancestors([seen.results[var] for var in evidence.alarming], seen.values)
    culprits = [culprit.birth.signal for culprit in (finding.origin, finding.nan) if culprit]
    return seen.ancestors(culprits, seen.values) | set(finding.path)


def _visits_of(seen: Observation, signals: set[int]) -> list[Visit]:
    found = (seen.signals[i].visit for i in sorted(signals) if seen.signals[i].is_computed)
    return list(dict.fromkeys(filter(None, found)))


def _draws_among(seen: Observation, signals: set[int]) -> list[Visit]:
    """With those of earlier evaluations that an input among the signals came from."""
    inputs = {seen.signals[i].var for i in signals if seen.signals[i].side == "input"}
    links = [link for var, link in earlier.links(seen.graph).items() if var in inputs]
    found = [*(v for link in links for v in visits(link.nodes)), *_visits_of(seen, signals)]
    return list(dict.fromkeys(visit for visit in found if keys.is_noise(visit.node)))


def _about_draws(
    evidence: Evidence, report: Report, draws: list[Visit], repeated: Container[Visit]
) -> Noise:
    graph = earlier.with_draws(evidence.window.graph)
    oracle = Oracle(evidence.window, graph, evidence.alarming)
    bench = Bench(oracle, set(draws).__contains__)
    listed = {dial: _describe(bench, dial, dial.visit in repeated) for dial in bench.starts}
    noise, guilty = Noise(), _born_in_a_draw(bench, evidence, report)
    if evidence.finding is None:
        noise = Noise(reruns=_compiled_reruns(evidence, draws) if report.compile_only else None)
    elif listed and not crashing_op(graph):
        seeds = range(_affordable_reruns(evidence.analysis.seen))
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


def _describe(bench: Bench, dial: Dial, is_repeated: bool) -> Draw:
    """Under `vmap` each sample has a key, and this is the first one's."""
    high, low = bench.keys[dial].reshape(-1, 2)[0].tolist()
    return Draw(dial.op, dial.visit.site.frame, (high, low), repeats=is_repeated)


def _affordable_reruns(seen: Observation) -> int:
    """By the size of the step and not by the clock, so that a report is the same every time."""
    work = sum(array.size + _WORK_OF_A_SIGNAL for array in seen.values.values())
    return max(_FEWEST_RERUNS, min(_MOST_RERUNS, int(_WORK_FOR_RERUNS / work)))


def _born_in_a_draw(
    bench: Bench, evidence: Evidence, report: Report
) -> tuple[Dial, tuple[int, ...]] | None:
    if evidence.finding is None or report.origin is None:
        return None
    origin = evidence.finding.origin
    signal = evidence.analysis.seen.signals[origin.birth.signal]
    for dial in bench.starts:
        is_the_input = signal.visit is None and signal.var in dial.visit.node.outputs
        if is_the_input or (signal.visit == dial.visit and not signal.derivative):
            return (dial, origin.index) if len(origin.index) == len(dial.shape) else None
    return None


def _needed_element(bench: Bench, healthy_seed: int) -> tuple[Dial, tuple[int, ...]]:
    """Puts the program's own noise back into a healthy rerun, until that fails."""

    def fails(count: int) -> bool:
        rungs = np.full(bench.size, DRAWN, np.int32)
        rungs[:count] = ORIGINAL
        bench.set(rungs, healthy_seed)
        return bench.fails()

    return bench.locate(shortest_prefix(bench.size, fails) - 1)


def _compiled_reruns(evidence: Evidence, draws: list[Visit]) -> Reruns | None:
    """For a wrong kernel, of which eager replays say nothing. Data drawn outside is left out."""
    graph = evidence.window.graph
    if not any(v.top.trace for v in draws) or not compiled.fits(graph):
        return None
    graphs = [graph, *(keys.reseeded(graph, seed) for seed in range(_COMPILED_RERUNS))]
    cases, failed = [Case(each, evidence.alarming) for each in graphs], []
    with Lab(evidence.budget) as lab, suppress(OutOfTime, ChildFailed, pickle.PicklingError):
        for outcome in lab.run(lab.cache(like_users=True), compiled.outcomes, cases):
            failed.append(not outcome.finite)
    return Reruns(sum(failed[1:]), len(failed) - 1) if failed[1:] and failed[0] else None


def _about_stops(evidence: Evidence, report: Report, behind: set[int]) -> tuple[Stop, ...]:
    """MLX's own layers use it too. Those count only where they are in a wrong kernel."""
    seen, graph = evidence.analysis.seen, evidence.window.graph
    found = _visits_of(seen, behind)
    if report.compile_only and evidence.finding is not None:
        if report.kernel is None:
            return ()  # a trace froze something, so no replay stands for the uncompiled program
        graph = with_earlier(graph)  # where the kernel gave a wrong value that was finite
        found = list(visits([node for node in graph.nodes if node.trace]))
    lines = stops.by_line(visit for visit in found if stops.is_stop(visit.node))
    paths = [stops.Path(Case(graph, evidence.alarming), line) for line in lines]
    wrong = report.kernel and (report.kernel.real or report.kernel.region).name
    suspects = [path for path in paths if wrong and path.kernel[0] == wrong]
    own = [path for path in paths if not stops.is_mlxs_own(path.visits[0])]
    chosen = list(dict.fromkeys(suspects + own))[:_MOST_STOPS]
    if not chosen:
        return ()
    progress.stage("trying each stop_gradient in other ways")
    signals = seen.signals if graph is evidence.window.graph else None
    first = next((path for path in chosen if _is_worth_kernels(path, evidence, report)), None)
    with Lab(evidence.budget) as lab:
        return tuple(
            path.check(lab, path is first, signals)
            if path is first or path in suspects
            else path.describe(signals)
            for path in chosen
        )


def _is_worth_kernels(path: stops.Path, evidence: Evidence, report: Report) -> bool:
    """Building them takes seconds. An ordinary alarm waits only for one that may play a part."""
    if not path.is_compiled:
        return False
    if report.compile_only or evidence.finding is None:
        return True
    seen = evidence.analysis.seen
    own = {i for visit in path.visits for i in seen.at_visit.get(visit, ())}
    if not own.isdisjoint(evidence.finding.path):
        return True
    return bool(_draws_among(seen, seen.ancestors(own, seen.values)))
