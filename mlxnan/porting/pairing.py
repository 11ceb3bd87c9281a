"""Finds, for each module call of the port, the same call in the reference."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from mlxnan.porting import values
from mlxnan.porting.calls import Call, Model, Pairs, Trace
from mlxnan.porting.fingerprints import Fingerprints
from mlxnan.porting.values import Value
from mlxnan.report.words import did_you_mean

Names = Mapping[str, str | None]


def named(names: Names, port: Model, reference: Model) -> dict[str, str | None]:
    """Return the reference's path for each module of the port that `names` covers."""
    found: dict[str, str | None] = {}
    # A longer name is more specific, and so comes later.
    for own, other in sorted(
        names.items(), key=lambda item: (item[0].count("."), "*" not in item[0])
    ):
        pattern = re.escape(own).replace(r"\*", "([^.]+)") + r"((?:\..+)?)"
        matches = [x for path in port.modules if (x := re.fullmatch(pattern, path))]
        if not matches:
            raise ValueError(_lacks("model", own, port))
        if other is not None and other.count("*") != own.count("*"):
            raise ValueError(f'names maps "{own}" to "{other}", which has another number of *')
        for match in matches:
            *indices, rest = match.groups()
            start = other and other.replace("*", "%s") % tuple(indices)
            if start and not any(f"{path}.".startswith(f"{start}.") for path in reference.modules):
                raise ValueError(_lacks("reference", start, reference))
            path = None if start is None else f"{start}{rest}".lstrip(".")
            if path is None or path in reference.modules:
                found[match[0]] = path
    return found


def _lacks(who: str, path: str, model: Model) -> str:
    hint = did_you_mean(path, model.modules)
    return f'names has "{path}", and the {who} has no such module{hint}'


class Pairing:
    """The pairs so far. Each step pairs only calls that are still free on both sides."""

    def __init__(
        self, port: Model, reference: Model, expected: Trace, names: Mapping[str, str | None]
    ) -> None:
        self.pairs: Pairs = {("", 0): expected.root}
        self.fingerprints = Fingerprints(reference)
        self._port, self._reference, self._expected, self._names = port, reference, expected, names
        self._taken = {expected.root}
        self._others = _by_path(expected.calls)

    def extend(self, trace: Trace, tolerance: float) -> bool:
        """Pair what a run of the port shows, and return whether there is any new pair."""
        count = len(self.pairs)
        self._by_name(trace)
        self._by_values(trace, tolerance, weighted_only=True)
        self._by_weights(trace)
        self._by_elimination(trace)
        self._by_values(trace, tolerance, weighted_only=False)
        self._by_name(trace)
        return len(self.pairs) > count

    def _pair(self, call: Call, other: Call) -> None:
        if call.key not in self.pairs and other not in self._taken:
            self.pairs[call.key] = other
            self._taken.add(other)

    def _free(self, trace: Trace) -> tuple[list[Call], list[Call]]:
        own = [
            x
            for x in trace.calls
            if x.key not in self.pairs and self._names.get(x.path, "") is not None
        ]
        return own, [call for call in self._expected.calls if call not in self._taken]

    def _by_name(self, trace: Trace) -> None:
        """Pair by `names`, by the same path, and by the same path below a paired module."""
        calls = _by_path(trace.calls)
        for path in sorted(calls, key=lambda path: path not in self._names):
            own = calls[path]
            guesses = [self._names[path]] if path in self._names else self._guesses(own[0])
            for others in (self._others[guess] for guess in guesses if guess in self._others):
                is_whole = len(own) == len(others) or trace.error is not None
                # The same name is given to other things too, such as an index in a `Sequential`.
                is_alike = _holds_weights(self._port, own[0]) == _holds_weights(
                    self._reference, others[0]
                )
                if path in self._names or (is_whole and is_alike):
                    for call, other in zip(own, others, strict=False):
                        self._pair(call, other)

    def _guesses(self, call: Call) -> list[str | None]:
        above = [x for x in call.lineage()[1:] if x.key in self.pairs]
        around = [x for x in above if call.path.startswith(f"{x.path}.")]
        below = [self.pairs[x.key].path + call.path.removeprefix(x.path) for x in around[:1]]
        return [*below, call.path]

    def _by_values(self, trace: Trace, tolerance: float, weighted_only: bool) -> None:
        """Pair calls that hold the same paired calls and take the same input, inner ones first."""
        own, others = self._free(trace)
        if weighted_only:
            own = [call for call in own if self._port.weights(call.module)]
        anchors = {key: x for key, x in self.pairs.items() if self._reference.weights(x.module)}
        anchored = set(anchors.values())
        groups = defaultdict(list)
        for other in others if own else ():
            held = frozenset(x for x in other.walk() if x in anchored)
            groups[held, held or self._kind(self._reference, other)].append(other)
        for call in sorted(own, key=lambda call: -len(call.lineage())):
            held = frozenset(anchors[x.key] for x in call.walk() if x.key in anchors)
            group = groups[held, held or self._kind(self._port, call)]
            fed = [
                x
                for x in group
                if x not in self._taken and _agree(call.inputs, x.inputs, tolerance)
            ]
            best = [other for other in fed if _agree(call.outputs, other.outputs, tolerance)]
            if not weighted_only:  # a mistake in it shows as another output
                alike = [other for other in fed if held or _is_namesake(call, other)]
                best += sorted(alike, key=lambda other: _size(other) != _size(call))
            if best:
                self._pair(call, best[0])

    def _by_weights(self, trace: Trace) -> None:
        own, others = map(_by_path, self._free(trace))
        found = []
        for path, calls in own.items():
            weights = self._port.weights(calls[0].module).values()
            paths = [
                name
                for name, theirs in others.items()
                if len(theirs) == len(calls) and _size(theirs[0]) == _size(calls[0])
            ]
            if weights and paths:
                data = max(weights, key=lambda weight: math.prod(weight.shape)).read()
                found += [(x, path, other) for x, other, _ in self.fingerprints.alike(data, paths)]
        for _, path, other in sorted(found, key=lambda each: -each[0]):
            for pair in zip(own[path], others[other], strict=True):
                self._pair(*pair)

    def _by_elimination(self, trace: Trace) -> None:
        """Pair in order, where each side has as many calls left with weights of one size."""
        groups: dict[Hashable, tuple[list[Call], list[Call]]] = defaultdict(lambda: ([], []))
        models = self._port, self._reference
        for side, calls in enumerate(self._free(trace)):
            for call in calls:
                if kind := self._kind(models[side], call):
                    groups[kind][side].append(call)
        for own, others in groups.values():
            for pair in zip(own, others, strict=True) if len(own) == len(others) else ():
                self._pair(*pair)

    def _kind(self, model: Model, call: Call) -> tuple[int, ...]:
        """Return the sorted shape of a module's largest own weight."""
        shapes = [weight.shape for weight in model.weights(call.module).values()]
        return tuple(sorted(max(shapes, key=math.prod, default=())))


def _by_path(calls: Iterable[Call]) -> dict[str, list[Call]]:
    found = defaultdict(list)
    for call in calls:
        found[call.path].append(call)
    return dict(found)


def _holds_weights(model: Model, call: Call) -> bool:
    return any(model.weights(each.module) for each in call.walk())


def _size(call: Call) -> int | None:
    return call.outputs[0].data.size if call.outputs else None


def _agree(got: list[Value], expected: list[Value], tolerance: float) -> bool:
    match = values.match(got[0], expected) if got else None
    return match is not None and match.error <= tolerance


def _is_namesake(call: Call, other: Call) -> bool:
    """Return whether one class is named after the other, as `GELUActivation` is after `GELU`."""
    first, second = sorted((type(x.module).__name__.lower() for x in (call, other)), key=len)
    return first in second
