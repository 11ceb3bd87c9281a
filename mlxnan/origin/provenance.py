"""Attaches to each evaluated non-finite array where it came from, for the evaluations to come."""

from dataclasses import replace

import mlx.core as mx

from mlxnan.checks import masks
from mlxnan.checks.masks import Masks
from mlxnan.core.source import Origin
from mlxnan.graph.provenance import BirthKind, Provenance
from mlxnan.origin import description, search
from mlxnan.origin.births import BirthAnalysis, sources
from mlxnan.origin.search import CausalPath

# Elements with yet another origin stay unmarked, and a later report calls them an input.
_MOST_ORIGINS = 8


class ProvenanceWriter:
    """Shares out the bad elements of the wanted values among their origins."""

    def __init__(self, analysis: BirthAnalysis, alarming: Masks) -> None:
        self.analysis, self.alarming = analysis, alarming
        tapped = analysis.tapped
        results = tapped.results.values()
        self.provenance: dict[int, list[Provenance]] = {i: [] for i in results}
        self.left = {i: masks.bad(tapped.values[i]) for i in results if i in tapped.bad}

    def mark_all(self, known: CausalPath | None) -> dict[int, list[Provenance]]:
        """`known` is the finding of this evaluation's alarm, if it had one."""
        for kind in (BirthKind.ALLOWED, BirthKind.WRITTEN):
            self._mark_harmless(kind)
        for _ in range(_MOST_ORIGINS):
            causal_path = known or (search.find(self.analysis, self.left) if self.left else None)
            if causal_path is None:
                break
            self._mark_from(causal_path)
            known = None
        return self.provenance

    def _add(self, i: int, kind: BirthKind, mask: mx.array, story: Origin) -> None:
        mask = mask & self.left[i]
        if masks.count(mask):
            self.provenance[i].append(Provenance(kind, mask, story))
            self.left[i] = self.left[i] & ~mask  # `&=` would change the analysis's own mask

    def _mark_harmless(self, kind: BirthKind) -> None:
        analysis, tapped = self.analysis, self.analysis.tapped
        births = analysis.of_kind(kind)
        if not births or not self.left:
            return
        passed = analysis.propagator.propagate(sources(births))
        unclaimed = set(tapped.bad)
        for birth in births:  # each value goes to the earliest birth that it comes from
            if birth.tap not in unclaimed:
                continue
            unclaimed -= (reached := tapped.descendants([birth.tap], unclaimed))
            if ends := [i for i in reached if i in self.left]:
                story = Origin(description.written_place(analysis, birth))
            for i in ends:
                harmless = masks.bad(passed[i]) & ~self.alarming.get(i, mx.array(False))
                self._add(i, kind, harmless, story)
        self.left = masks.nonempty(self.left)

    def _mark_from(self, causal_path: CausalPath) -> None:
        analysis = self.analysis
        propagation = analysis.propagate(causal_path.carriers)
        story = description.describe_origin(analysis, causal_path)
        kind = causal_path.carriers[0].kind if causal_path.carriers else BirthKind.FAULT
        for i in list(self.left):
            mask = (
                analysis.reached(propagation, i)
                if causal_path.carriers
                else masks.bad(propagation[i])
            )
            alarming = self.alarming.get(i, mx.array(False))
            # The path was followed to one value only.
            own = story if causal_path.path[-1] == i else replace(story, path=story.path[:1])
            self._add(i, BirthKind.FAULT, mask & alarming, own)
            self._add(i, kind, mask & ~alarming, own)
        self.left = masks.nonempty(self.left)
