"""Takes a compile-only failure to its smallest region, its cause, and a workaround that ran."""

from contextlib import suppress
from dataclasses import dataclass, replace

from mlxnan.checks.compare import same
from mlxnan.core import progress
from mlxnan.core.budget import OutOfTime
from mlxnan.fusion import kernel_map, prebuild, shrink, workarounds
from mlxnan.fusion.kernel_map import FusedKernel
from mlxnan.fusion.regions import Region, Unit, Units
from mlxnan.fusion.shrink import Verified
from mlxnan.graph.nodes import Node, Trace
from mlxnan.replay.edits import Edit
from mlxnan.replay.kernel_cache import PrivateCache, is_source_of
from mlxnan.replay.program import Program, compiled_calls, program_of
from mlxnan.replay.sandbox import ChildFailed, Sandbox
from mlxnan.replay.symptom import FailureTest, Results
from mlxnan.report import wording

# The rest of the budget is for the cause and the workaround.
_SHARE_FOR_SHRINKING = 0.8


@dataclass
class Earlier:
    """The kernel that has to be built first."""

    trace: Trace
    kernel: FusedKernel | None
    program: Program


@dataclass
class Isolation:
    """What the experiments showed. Each step fills in its fields, if the budget allows."""

    call: Node
    region: Region
    units: list[Unit]
    verified: Verified
    kernels: list[FusedKernel]  # of the region, that lead to its wrong output, the likeliest last
    needs_history: bool | None = None
    needs_traced_shape: bool = False
    earlier: Earlier | None = None
    source: str | None = None
    workaround: tuple[Edit, Node, Results] | None = None  # with its op, and the results

    @property
    def port(self) -> int:
        return self.verified.port


class Isolator:
    """Runs the experiments on one failure in child processes. `notes` says what cut them short."""

    def __init__(
        self, symptom: FailureTest, traces: list[Trace], sandbox: Sandbox, ran_here: bool = True
    ) -> None:
        self.symptom, self.traces, self.sandbox, self.ran_here = symptom, traces, sandbox, ran_here
        # With the user's kernels at hand, only new ones take time to build.
        self.cache = sandbox.cache(like_users=True)
        self.prebuilt: list[Program] = []
        self.notes: list[str] = []

    def run(self) -> Isolation | None:
        """Return what the experiments showed, or None if no compiled replay failed."""
        progress.stage("running the step compiled, in a new process")
        verified = self._search()
        if verified is None and not self.notes and self.traces:
            # The first cache now has the right kernel, and so may that of another machine.
            self.cache = self.sandbox.cache(like_users=self.ran_here)
            self.prebuilt = [prebuild.without_data(trace) for trace in self.traces]
            verified = self._search()
        if verified is None:
            return None
        found = self._isolation(verified)
        for step in (self._find_cause, self._find_workaround) if verified.smallest else ():
            try:
                step(found)
            except (OutOfTime, ChildFailed) as error:
                self._note(error)
        return found

    def _note(self, error: Exception) -> None:
        ended = wording.budget_ended(self.sandbox.budget.seconds)
        note = ended if isinstance(error, OutOfTime) else f"An experiment failed: {error}".strip()
        if note not in self.notes:
            self.notes.append(note)

    def _search(self) -> Verified | None:
        best, arguments = None, (self.symptom, self.prebuilt)
        try:
            for best in self.sandbox.run(
                self.cache, shrink.search, *arguments, share=_SHARE_FOR_SHRINKING
            ):
                progress.stage(f"shrinking the compiled region, now {len(best.units):,} ops")
        except (OutOfTime, ChildFailed) as error:
            self._note(error)
        return best

    def _isolation(self, verified: Verified) -> Isolation:
        call = compiled_calls(self.symptom.graph)[verified.call]
        whole = Units(program_of(self.symptom.graph, call))
        units = [whole.units[i] for i in verified.units]
        region = Region(whole, units)
        if verified.arguments is not None:
            arguments = dict(zip(region.program.arguments, verified.arguments, strict=True))
            region.program = replace(region.program, arguments=arguments)
        kernels = [k for k in kernel_map.kernels(region.program) if verified.port in k.feeds]
        return Isolation(call, region, units, verified, kernels)

    def _is_wrong_after(
        self,
        found: Isolation,
        earlier: list[Program],
        cache: PrivateCache,
        program: Program | None = None,
    ) -> bool:
        """Return whether the region does the same harm in a new process, in any bits."""
        program, wrong = program or found.region.program, found.verified.wrong
        (outputs,) = self.sandbox.run(cache, prebuild.outputs_after, earlier, program)
        again = {port: outputs[port] for port in wrong}
        if any(again[port].shape != wrong[port].shape for port in wrong):
            return False
        if all(same(again[port], wrong[port]) for port in wrong):
            return True
        return self.symptom.fails(found.region.spliced(self.symptom.graph, found.call, again))

    def _find_cause(self, found: Isolation) -> None:
        progress.stage("running the region with an empty kernel cache")
        empty = self.sandbox.cache(like_users=False)
        found.needs_history = not self._is_wrong_after(found, [], empty)
        self._find_source(found, empty)
        program = found.region.program
        if found.needs_history:
            progress.stage("looking for the kernel that has to be built first")
            found.earlier = self._find_earlier(found)
        elif program.traced_at not in (None, [x.shape for x in program.arguments.values()]):
            retraced = Program(program.graph, program.arguments, program.outputs)
            found.needs_traced_shape = not self._is_wrong_after(found, [], empty, retraced)

    def _find_source(self, found: Isolation, empty: PrivateCache) -> None:
        """Find the kernel's source, preferring one that differs in the cache that failed."""
        for kernel in list(found.kernels):
            primitives = [part.primitive for part in kernel.parts]
            for name, text in empty.sources().items():
                if primitives and is_source_of(text, primitives):
                    ran = self.cache.source(name) or text
                    if ran != text:
                        found.kernels, found.source = [kernel], ran
                        return
                    found.source = ran

    def _find_earlier(self, found: Isolation) -> Earlier | None:
        programs = [prebuild.without_data(trace) for trace in self.traces]
        tried = set()
        for guilty in reversed(found.kernels):
            for position, kernel in prebuild.same_name_kernels(programs, guilty.name):
                source = position, tuple(p.visit.site.stack for p in kernel.parts if p.visit)
                if source not in tried:  # as the same line is in every layer
                    tried.add(source)
                    first = prebuild.only(programs[position], kernel)
                    if self._is_wrong_after(found, [first], self.sandbox.cache(like_users=False)):
                        found.kernels = [guilty]
                        return Earlier(self.traces[position], kernel, first)
        for trace, program in zip(self.traces, programs, strict=True):
            with suppress(ChildFailed):
                first = prebuild.with_layout(program)
                if self._is_wrong_after(found, [first], self.sandbox.cache(like_users=False)):
                    return Earlier(trace, None, first)
        return None

    def _find_workaround(self, found: Isolation) -> None:
        progress.stage("trying workarounds")
        tries = workarounds.candidates(found.units)
        arguments = self.symptom, found.verified.call, list(tries), self.prebuilt
        for edit, arrays in self.sandbox.run(self.cache, workarounds.first_that_works, *arguments):
            results = dict(zip(self.symptom.alarming, arrays, strict=True))
            found.workaround = edit, tries[edit], results
