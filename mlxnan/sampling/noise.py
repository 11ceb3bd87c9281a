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
from mlxnan.origin.births import Birth
from mlxnan.origin.search import ReplayedFault
from mlxnan.replay.edits import source_key
from mlxnan.replay.safety import crashing_op
from mlxnan.replay.sandbox import ChildFailed, Sandbox
from mlxnan.replay.symptom import Symptom
from mlxnan.replay.tapped_run import TappedRun
from mlxnan.report.report import Report
from mlxnan.report.sections.noise import Draw, Noise, Reruns, Stop
from mlxnan.report.words import number, spelled
from mlxnan.sampling import compiled_runs, earlier_draws, schedules, stop_gradient
from mlxnan.sampling.draws import is_noise, repeated_among, reseeded
from mlxnan.sampling.forced_draws import ForcedDraws, Oracle
from mlxnan.sampling.overrides import DRAWN, ORIGINAL, DrawOverride

_FEWEST_RERUNS, _MOST_RERUNS = 4, 100
# In elements, about a tenth of a second. Building an op costs as much as computing 20,000.
_WORK_FOR_RERUNS, _WORK_OF_A_TAP = 1e8, 2e4
_COMPILED_RERUNS = 12
_MOST_DRAWS = 200
_MOST_SEARCHES = 3  # for the guilty element, each from another healthy rerun
_MOST_STOPS = 3


def add_noise(fault: ReplayedFault, report: Report) -> Report:
    """Add the draws and the `stop_gradient` calls behind a fault, and what reruns show."""
    if not fault.alarming:
        return report
    behind = _behind_the_fault(fault)
    draws = _draws_among(fault.analysis.tapped, behind)
    came_in = report.origin is not None and report.origin.kind == "input"
    repeated = repeated_among(draws)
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
    """Return the taps on the fault's path, and those that feed its origin or its first NaN."""
    tapped, causal_path = fault.analysis.tapped, fault.causal_path
    if causal_path is None:
        return tapped.ancestors([tapped.results[var] for var in fault.alarming], tapped.values)
    births = [bad.birth.tap for bad in (causal_path.origin, causal_path.nan) if bad]
    return tapped.ancestors(births, tapped.values) | set(causal_path.taps)


def _visits_of(tapped: TappedRun, taps: set[int]) -> list[Visit]:
    found = (tapped.taps[i].visit for i in sorted(taps) if tapped.taps[i].is_computed)
    return list(dict.fromkeys(filter(None, found)))


def _draws_among(tapped: TappedRun, taps: set[int]) -> list[Visit]:
    """Return the draws among the taps, and the earlier ones that their inputs came from."""
    inputs = {tapped.taps[i].var for i in taps if tapped.taps[i].side == "input"}
    links = [link for var, link in earlier_draws.links(tapped.graph).items() if var in inputs]
    found = [*(v for link in links for v in visits(link.nodes)), *_visits_of(tapped, taps)]
    return list(dict.fromkeys(visit for visit in found if is_noise(visit.node)))


def _about_draws(
    fault: ReplayedFault, report: Report, draws: list[Visit], repeated: Container[Visit]
) -> Noise:
    graph = earlier_draws.with_draws(fault.evaluation.graph)
    oracle = Oracle(fault.evaluation, graph, fault.alarming)
    forced = ForcedDraws(oracle, set(draws).__contains__)
    listed = {each: _describe(forced, each, each.visit in repeated) for each in forced.starts}
    noise, guilty = Noise(), _born_in_a_draw(forced, fault, report)
    if fault.causal_path is None:
        noise = Noise(reruns=_compiled_reruns(fault, draws) if report.compile_only else None)
    elif listed and not crashing_op(graph):
        seeds = range(_affordable_reruns(fault.analysis.tapped))
        failing = forced.failing_seeds(seeds)
        healthy = [seed for seed in seeds if seed not in failing][:_MOST_SEARCHES]
        found = (_needed_element(forced, seed, fault.causal_path.origin.birth) for seed in healthy)
        guilty = guilty or next(filter(None, found), None)
        reruns = Reruns(len(failing), len(seeds))
        noise = Noise(reruns=reruns, schedules=tuple(schedules.sweep(forced, is_failing=True)))
    if guilty is not None:
        override, index = guilty
        key = tuple(forced.keys[override][index[: forced.keys[override].ndim - 1]].tolist())
        batch = (0,) * (override.original.ndim - len(index))  # where one key serves a whole batch
        value = override.original[(*batch, *index)].item()
        text = str(value) if isinstance(value, int) else number(value)
        first = replace(listed.pop(override), key=key, index=index, value=text)
        listed = {override: first} | listed
    return replace(noise, draws=tuple(listed.values())[:_MOST_DRAWS])


def _describe(forced: ForcedDraws, override: DrawOverride, is_repeated: bool) -> Draw:
    """Return a draw for the report. Under `vmap` its key is the first sample's."""
    high, low = forced.keys[override].reshape(-1, 2)[0].tolist()
    return Draw(override.op, override.visit.site.frame, (high, low), repeats=is_repeated)


def _affordable_reruns(tapped: TappedRun) -> int:
    """Return a count by the size of the step, not the clock, so that a report repeats."""
    work = sum(array.size + _WORK_OF_A_TAP for array in tapped.layouts.values())
    return max(_FEWEST_RERUNS, min(_MOST_RERUNS, int(_WORK_FOR_RERUNS / work)))


def _born_in_a_draw(
    forced: ForcedDraws, fault: ReplayedFault, report: Report
) -> tuple[DrawOverride, tuple[int, ...]] | None:
    if fault.causal_path is None or report.origin is None:
        return None
    origin = fault.causal_path.origin
    tap = fault.analysis.tapped.taps[origin.birth.tap]
    for override in forced.starts:
        is_the_input = tap.visit is None and tap.var in override.visit.node.outputs
        if is_the_input or (tap.visit == override.visit and not tap.derivative):
            return (override, origin.index) if len(origin.index) == len(override.shape) else None
    return None


def _needed_element(
    forced: ForcedDraws, healthy_seed: int, birth: Birth
) -> tuple[DrawOverride, tuple[int, ...]] | None:
    """Return the element of the program's noise that makes a healthy rerun fail as it did."""

    def fails(own: slice | np.ndarray) -> bool:
        indices = np.full(forced.size, DRAWN, np.int32)
        indices[own] = ORIGINAL
        return forced.fails_at(indices, healthy_seed)

    element = shortest_prefix(forced.size, lambda count: fails(slice(count))) - 1
    if not fails(np.arange(forced.size) != element):
        return forced.locate(element)
    # Either the real run fails in several places, or this mixture of two noises fails by chance.
    diagnosis = forced.oracle.diagnose(forced.graph) if fails(slice(element + 1)) else None
    mask = diagnosis[1].origin.birth.mask if diagnosis else None
    is_alike = mask is not None and mask.shape == birth.mask.shape and (mask & birth.mask).any()
    return forced.locate(element) if is_alike else None


def _compiled_reruns(fault: ReplayedFault, draws: list[Visit]) -> Reruns | None:
    """Return how often a wrong kernel fails with other keys, for draws in compiled calls."""
    graph = fault.evaluation.graph
    if not any(v.top.trace for v in draws) or not compiled_runs.fits(graph):
        return None
    graphs = [graph, *(reseeded(graph, seed) for seed in range(_COMPILED_RERUNS))]
    symptoms, failed = [Symptom(each, fault.alarming) for each in graphs], []
    with (
        Sandbox(budget.current()) as sandbox,
        suppress(OutOfTime, ChildFailed, pickle.PicklingError),
    ):
        cache = sandbox.cache(like_users=True)
        for outcome in sandbox.run(cache, compiled_runs.outcomes, symptoms):
            failed.append(not outcome.finite)
    return Reruns(sum(failed[1:]), len(failed) - 1) if failed[1:] and failed[0] else None


def _about_stops(fault: ReplayedFault, report: Report, behind: set[int]) -> tuple[Stop, ...]:
    """Return the `stop_gradient` calls. MLX's own count only if they are in a wrong kernel."""
    tapped, graph = fault.analysis.tapped, fault.evaluation.graph
    found = _visits_of(tapped, behind)
    if report.compile_only and fault.causal_path is not None:
        if report.kernel is None:
            return ()  # a trace froze something, so no replay stands for the uncompiled program
        graph = with_earlier(graph)  # where the kernel gave a wrong value that was finite
        found = list(visits([node for node in graph.nodes if node.trace]))
    lines: dict[tuple[str, ...], list[Visit]] = {}
    for visit in found:
        if stop_gradient.is_stop(visit.node):
            lines.setdefault(source_key(visit), []).append(visit)
    symptom = Symptom(graph, fault.alarming)
    sites = [stop_gradient.StopSite(symptom, line) for line in lines.values()]
    wrong = report.kernel and (report.kernel.real or report.kernel.region).name
    suspects = [site for site in sites if wrong and site.kernel[0] == wrong]
    own = [site for site in sites if not stop_gradient.is_mlxs_own(site.visits[0])]
    chosen = list(dict.fromkeys(suspects + own))[:_MOST_STOPS]
    if not chosen:
        return ()
    progress.stage("trying each stop_gradient in other ways")
    taps = tapped.taps if graph is fault.evaluation.graph else None
    first = next((site for site in chosen if _is_worth_kernels(site, fault, report)), None)
    with Sandbox(budget.current()) as sandbox:
        return tuple(
            site.check(sandbox, site is first, taps)
            if site is first or site in suspects
            else site.describe(taps)
            for site in chosen
        )


def _is_worth_kernels(site: stop_gradient.StopSite, fault: ReplayedFault, report: Report) -> bool:
    """Return whether one may play a part, and so is worth the seconds that kernels take."""
    if not site.is_compiled:
        return False
    if report.compile_only or fault.causal_path is None:
        return True
    tapped = fault.analysis.tapped
    own = {i for visit in site.visits for i in tapped.by_visit.get(visit, ())}
    if not own.isdisjoint(fault.causal_path.taps):
        return True
    return bool(_draws_among(tapped, tapped.ancestors(own, tapped.values)))
