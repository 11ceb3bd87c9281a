"""Attaches to each evaluated non-finite array where it came from, for the windows to come."""

from dataclasses import replace

import mlx.core as mx

from mlxnan.diagnose import masks, origin, telling
from mlxnan.diagnose.births import Analysis, Kind, Mark, sources
from mlxnan.diagnose.masks import Masks
from mlxnan.diagnose.origin import Finding
from mlxnan.diagnose.story import Story

# Elements with yet another origin stay unmarked, and a later report calls them an input.
_MOST_ORIGINS = 8


class Marker:
    """Shares out the bad elements of the wanted values among their origins."""

    def __init__(self, analysis: Analysis, alarming: Masks) -> None:
        self.analysis, self.alarming = analysis, alarming
        seen = analysis.seen
        results = seen.results.values()
        self.marks: dict[int, list[Mark]] = {i: [] for i in results}
        self.left = {i: masks.bad(seen.values[i]) for i in results if i in seen.bad}

    def mark_all(self, known: Finding | None) -> dict[int, list[Mark]]:
        """`known` is the finding of this window's alarm, if it had one."""
        for kind in (Kind.MEANT, Kind.WRITTEN):
            self._mark_harmless(kind)
        for _ in range(_MOST_ORIGINS):
            finding = known or (origin.find(self.analysis, self.left) if self.left else None)
            if finding is None:
                break
            self._mark_from(finding)
            known = None
        return self.marks

    def _add(self, i: int, kind: Kind, mask: mx.array, story: Story) -> None:
        mask = mask & self.left[i]
        if masks.count(mask):
            self.marks[i].append(Mark(kind, mask, story))
            self.left[i] = self.left[i] & ~mask  # `&=` would change the analysis's own mask

    def _mark_harmless(self, kind: Kind) -> None:
        analysis, seen = self.analysis, self.analysis.seen
        births = analysis.of_kind(kind)
        if not births or not self.left:
            return
        passed = analysis.spreader.spread(sources(births))
        unclaimed = set(seen.bad)
        for birth in births:  # each value goes to the earliest birth that it comes from
            if birth.signal not in unclaimed:
                continue
            unclaimed -= (reached := seen.descendants([birth.signal], unclaimed))
            if ends := [i for i in reached if i in self.left]:
                story = Story(telling.written_place(analysis, birth))
            for i in ends:
                harmless = masks.bad(passed[i]) & ~self.alarming.get(i, mx.array(False))
                self._add(i, kind, harmless, story)
        self.left = masks.nonempty(self.left)

    def _mark_from(self, finding: Finding) -> None:
        analysis = self.analysis
        spread = analysis.spread(finding.carriers)
        story = telling.tell(analysis, finding)
        kind = finding.carriers[0].kind if finding.carriers else Kind.FAULT
        for i in list(self.left):
            mask = analysis.reached(spread, i) if finding.carriers else masks.bad(spread[i])
            loud = self.alarming.get(i, mx.array(False))
            # The path was followed to one value only.
            own = story if finding.path[-1] == i else replace(story, path=story.path[:1])
            self._add(i, Kind.FAULT, mask & loud, own)
            self._add(i, kind, mask & ~loud, own)
        self.left = masks.nonempty(self.left)
