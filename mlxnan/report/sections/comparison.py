"""How a model differs from its reference: the mistakes, their causes, and the error by layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from mlxnan.core.source import Frame
from mlxnan.report.model import Row, Section
from mlxnan.report.words import at, counted, few, in_any_layer, listed

CauseKind = Literal[
    # Of a weight.
    "transposed", "reshaped", "flipped", "reordered", "offset", "scaled", "rounded", "unloaded",
    "misplaced", "missing", "extra", "different",
    # Of a module's settings.
    "setting", "mode", "no-mask", "mask", "narrow",
    # Of its values.
    "factor", "shifted", "term", "activation", "shuffled", "shape", "dtype", "not-finite",
]  # fmt: skip

BOTH_IN_EVAL = "The reference draws random numbers in training mode, so both ran as after eval()."
_GROUPS_SHOWN, _LAYERS_SHOWN = 6, 3
_CLAIMS: dict[CauseKind, str] = {
    "transposed": "its {name} is transposed",
    "reshaped": "its {name} was reshaped where it needs a transpose",
    "flipped": "its {name} is flipped in space",
    "reordered": "its {name} has the right values in another order",
    "offset": "its {name} is off by {port}",
    "scaled": "its {name} is {port} times what it should be",
    "rounded": "its {name} was rounded to {port}",
    "unloaded": "its {name} looks never loaded",
    "misplaced": "its {name} is the reference's {reference}",
    "missing": "it lacks the reference's {name}",
    "extra": "it has a {name}, and the reference has none",
    "different": "its {name} differs by {port}",
    "setting": "its {name} is {port} and should be {reference}",
    "no-mask": "it gets no {name} and needs a causal one",
    "mask": "it gets a {name} and needs none",
    "narrow": "it needs more than {port}",
    "factor": "its values are {port} times the reference's",
    "shifted": "its values are off by {port}",
    "shuffled": "it has the right values in another order",
    "shape": "it has the shape {port} for the reference's {reference}",
    "dtype": "it gives {port} where the reference gives {reference}",
    "not-finite": "it gives NaN or Inf in {port}",
}


def share(error: float | None) -> str:
    """Return a relative error as a percentage, or with an exponent if it is tiny."""
    if error is None:
        return "-"
    if error < 1e-5:
        return f"{error:.0e}".replace("e-0", "e-") if error else "0"
    return f"{error * 100:.2g}%" if error < 0.995 else f"{error * 100:,.0f}%"


def not_passed(keyword: str, who: str) -> str:
    """Return the note on a keyword argument that only one model takes."""
    return f"The {who} takes no {keyword}, and ran without it."


def drew(paths: Sequence[str]) -> str:
    """Return the note on modules that could not be judged."""
    return f"Not judged, since the reference draws random numbers there: {_modules(paths)}."


def raised(error: Exception) -> str:
    """Return the note on a port that does not run to its end."""
    return f"By itself the model raises {type(error).__name__}: {error}"


def _modules(paths: Sequence[str]) -> str:
    """Return paths as a list, with one entry for a module that repeats in the layers."""
    groups: dict[str, list[str]] = {}
    for path in dict.fromkeys(paths):
        groups.setdefault(in_any_layer(path), []).append(path or "the model itself")
    return listed(each[0] if len(each) == 1 else name for name, each in groups.items())


def _term(term: str, excess: float) -> str:
    """Return the claim about a term. Only the excess is known, not how often each side adds it."""
    if abs(excess) == 1:
        return f"it adds {term} once too often" if excess > 0 else f"it does not add {term}"
    return f"it adds {abs(excess):.3g} times {term} too {'much' if excess > 0 else 'little'}"


@dataclass(frozen=True)
class Cause:
    """What is wrong with a module. `name` is the weight, setting or term that it is about."""

    kind: CauseKind
    name: str = ""
    port: str = ""
    reference: str = ""

    def claim(self) -> str:
        """Return it as a clause."""
        if self.kind == "mode":
            return f"it is in {'training' if self.port == 'True' else 'eval'} mode"
        if self.kind == "activation":
            own, other = (name or "no activation" for name in (self.port, self.reference))
            return f"it applies {own} where the reference applies {other}"
        if self.kind == "term":
            return _term(f"the {self.name}" if self.name else "its input", float(self.port) - 1)
        if self.kind == "not-finite" and self.name:
            return f"its {self.name} holds NaN or Inf"
        return _CLAIMS[self.kind].format_map(vars(self))

    def advice(self) -> str | None:
        """Return what the reader needs beyond the claim."""
        if self.kind == "unloaded":
            how = f"is all {self.port}" if self.port else "is spread as a new layer's is"
            return f"The {self.name} {how}. load_weights(strict=True) names the keys that it lacks."
        if self.kind == "mode":
            return f"Call model.{'eval' if self.port == 'True' else 'train'}()."
        if self.kind == "narrow":
            return "Compute it in float32."
        if self.kind == "not-finite" and not self.name:
            return "mlxnan.explain(model, args) finds the op."
        return None


@dataclass(frozen=True)
class Edge:
    """The input or the output of a module."""

    module: str
    side: Literal["input", "output"]

    def seen_from(self, path: str) -> str:
        """Return it in words, for a sentence about the module at `path`."""
        if self.module == path:
            return f"its {self.side}"
        return f"the {self.side} of {self.module.removeprefix(f'{path}.') or 'the model'}"


@dataclass(frozen=True)
class Mistake:
    """A module that differs from the reference when both have the same input."""

    module: str
    reference: str | None
    error: float | None  # None if a value is not finite, or the shapes differ
    tolerance: float
    causes: tuple[Cause, ...]
    mended: float | None  # the error in a run without the causes
    seen: Edge  # where the values differ
    after: Edge | None  # the last place inside it where they agreed
    own_lines: bool  # it calls other modules, and none that was compared is to blame
    unchecked: tuple[str, ...]  # the modules that it calls and that were not compared
    index: tuple[int, ...]
    value: str
    expected: str
    frame: Frame | None

    def claim(self) -> str:
        """Return the causes as a clause, or else what is known."""
        if self.causes:
            return listed((cause.claim() for cause in self.causes), most=2)
        return "the mistake is in its own lines" if self.own_lines else ""

    def finding(self) -> str:
        """Return both values at the element that differs most."""
        seen = self.seen.seen_from(self.module)
        if not self.value:
            return f"{seen} has another shape"
        where = f" at {list(self.index)}" if self.index else ""
        return f"{seen} is {self.value}{where}, and should be {self.expected}"

    def why(self) -> str:
        """Return the evidence."""
        seen = self.seen.seen_from(self.module)
        size = "differs" if self.error is None else f"is off by {share(self.error)}"
        bound = "" if self.error is None else f", and rounding explains {share(self.tolerance)}"
        sentences = [f"Given the reference's input, {seen} {size}{bound}."]
        if self.mended is not None:
            sentences.append(f"With that mended, the error is {share(self.mended)}.")
        elif self.own_lines:
            start = self.after.seen_from(self.module) if self.after else "its input"
            others = [path.removeprefix(f"{self.module}.") for path in self.unchecked]
            rest = (
                f", or at {_modules(others)}, which had nothing to be compared with"
                if others
                else ""
            )
            sentences.append(f"Look at its own lines between {start} and there{rest}.")
        advice = [text for cause in self.causes if (text := cause.advice())]
        return " ".join([*sentences, *advice[:1]])


@dataclass(frozen=True)
class LayerError:
    """The relative error of a paired module. None is an error that is no number."""

    module: str
    reference: str
    own: float | None  # of its own lines, given the reference's values
    total: float | None  # of its output, when the model runs by itself
    tolerance: float  # for `own`
    differs: bool


@dataclass(frozen=True)
class Comparison(Section):
    """What `mlxnan.compare` found."""

    json_field = "comparison"

    model: str  # the name of its class
    reference: str
    dtype: str  # the coarsest, which sets the tolerance
    bits: int | None  # the fewest of any quantized weight
    error: float | None  # of the output
    mistakes: tuple[Mistake, ...]
    layers: tuple[LayerError, ...]
    equivalent: tuple[str, ...]  # modules whose values differ in a way that cancels
    unpaired: tuple[str, ...]
    unpaired_in_reference: tuple[str, ...]

    def headline(self) -> str:
        """Return the headline of the report."""
        if not self.mistakes:
            bits = f" and {self.bits} bits" if self.bits else ""
            return (
                f"{self.model} agrees with the reference, within the rounding of {self.dtype}{bits}"
            )
        first = self.mistakes[0]
        claim = f": {first.claim()}" if first.claim() else ""
        return f"{first.module or self.model} differs from the reference{claim}"

    def why(self) -> str | None:
        """Return the evidence for the first mistake."""
        return self.mistakes[0].why() if self.mistakes else None

    def name(self, path: str) -> str:
        """Return what the report calls a module."""
        return path or self.model

    def short_rows(self) -> Iterator[Row]:
        if len(self.mistakes) > 1:
            lines = few(list(self._grouped()), _GROUPS_SHOWN)
            yield "All", [f"{counted(len(self.mistakes), 'module')} differ:", *lines]
        yield from self._summary()
        if not self.mistakes and self.layers:
            worst = sorted(self.layers, key=lambda layer: -(layer.own or 0))[:_LAYERS_SHOWN]
            yield "Largest", [f"{share(x.own)} in {self.name(x.module)}" for x in worst]

    def rows(self) -> Iterator[Row]:
        yield from self.worded()
        lines = []
        for each in self.layers:
            name = self.name(each.module) + (" (differs)" if each.differs else "")
            lines.append(f"{share(each.own):>7} {share(each.total):>7}  {name}")
        yield "Layers", [f"{'own':>7} {'total':>7}", *lines]

    def worded(self) -> Iterator[Row]:
        """Yield all rows but the table of layers, which the page draws."""
        for i, (first, *rest) in enumerate(self._groups()):
            claim = f": {first.claim()}" if first.claim() else ""
            lines = (
                [f"{self.name(first.module)}{at(first.frame)}{claim}. {first.why()}"] if i else []
            )
            if rest:
                lines.append(f"Like {first.module}: {listed((x.module for x in rest), len(rest))}.")
            if lines:
                yield "Also", lines
        yield from self._summary()
        if self.unpaired_in_reference:
            yield (
                "Unused",
                [f"Not paired in the reference: {_modules(self.unpaired_in_reference)}."],
            )

    def _groups(self) -> list[list[Mistake]]:
        """Return the mistakes, with those together that repeat in the layers."""
        groups: dict[tuple[object, ...], list[Mistake]] = {}
        for each in self.mistakes:
            kinds = tuple((cause.kind, in_any_layer(cause.name)) for cause in each.causes)
            groups.setdefault((in_any_layer(each.module), kinds), []).append(each)
        return list(groups.values())

    def _grouped(self) -> Iterator[str]:
        for first, *rest in self._groups():
            more = f" and {len(rest):,} like it" if rest else ""
            claim = first.claim() or f"off by {share(first.error)}"
            yield f"{self.name(first.module)}{more}: {claim}"

    def _summary(self) -> Iterator[Row]:
        if self.error is not None:
            yield "Output", [f"Run by itself, the model's output is off by {share(self.error)}."]
        if self.equivalent:
            names = _modules(self.equivalent)
            yield "Alike", [f"Other values, with the same effect on this input, at {names}."]
        text = f"{counted(len(self.layers), 'module')} with those of {self.reference}."
        if self.unpaired:
            text += f" Judged only as part of their callers: {_modules(self.unpaired)}."
        yield "Paired", [text]
