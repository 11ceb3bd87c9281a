"""The fused kernels, each with the source lines that it holds."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from mlxnan.core.source import Frame
from mlxnan.report.findings import Findings
from mlxnan.report.model import Kernel
from mlxnan.report.page.markup import Html, folded, section, tag
from mlxnan.report.sections.figures import Figures
from mlxnan.report.words import counted, location

_SHOWN, _MOST_FOLDED = 3, 100


def listing(report: Findings, figures: Figures) -> Html | None:
    """Draw the kernels on the causal path, and fold the others away."""
    on_path = list(_cards(figures.kernels_on_path, report))
    others = list(_cards(figures.other_kernels, report))
    if not on_path and not others:
        return None
    every = figures.kernels_on_path + figures.other_kernels
    functions = ", ".join(dict.fromkeys(f"{kernel.function}()" for kernel in every))
    summary = f"{counted(len(every), 'kernel')} in {functions}"
    if report.path:
        summary += f", {len(figures.kernels_on_path) or 'none'} on the path"
    return section(
        "Fused kernels",
        tag("p.dim", summary + "."),
        on_path[:_SHOWN],
        _folded("More on the path", on_path[_SHOWN:]),
        _folded("The others", others) if on_path or report.path else others[:_MOST_FOLDED],
    )


def _folded(summary: str, cards: list[Html]) -> Html | None:
    cut = f", the first {_MOST_FOLDED}" if len(cards) > _MOST_FOLDED else ""
    return folded(summary + cut, cards[:_MOST_FOLDED]) if cards else None


def _cards(kernels: Sequence[Kernel], report: Findings) -> Iterator[Html]:
    """Yield a card for each kernel. Those that differ only in their module share one."""
    blamed = {place.frame for place in (report.origin, report.nan) if place and place.frame}
    alike = Counter((kernel.name, kernel.by_line) for kernel in kernels)
    # Those that hold the origin come first.
    in_order = sorted(alike, key=lambda kernel: all(blamed.isdisjoint(f) for f, _ in kernel[1]))
    for name, lines in in_order:
        times = alike[name, lines]
        primitives = re.findall(r"[A-Z][^A-Z]*|^[^A-Z]+", name)
        title = tag("code", (tag("span.part", primitive) for primitive in primitives))
        count = tag("span.dim", f" {times:,} times") if times > 1 else None
        rows = [_line(frames, ops, not blamed.isdisjoint(frames)) for frames, ops in lines]
        unmatched = tag("p.dim", "It could not be matched with the recorded ops.")
        yield tag("div.kernel", tag("p", title, count), rows or unmatched)


def _line(frames: tuple[Frame, ...], ops: tuple[str, ...], is_blamed: bool) -> Html:
    where, code = (location(frames[0]), frames[0].text().strip()) if frames else ("unknown", "")
    cells = tag("code.dim", where), tag("code", code[:200]), tag("small", ", ".join(ops))
    return tag("div.held.nan.here" if is_blamed else "div.held", cells)
