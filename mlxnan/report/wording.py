"""The first line of a report, and the sentences for when there is no origin to name."""

from dataclasses import replace

from mlxnan import compat
from mlxnan.core.source import Place
from mlxnan.graph.nodes import Node
from mlxnan.graph.provenance import Origin
from mlxnan.report.model import BadResult, KernelFault
from mlxnan.report.report import Report
from mlxnan.report.words import location, spelled

TRACED_LATE = (
    "A function was compiled before recording began, so it was traced again for this report. "
    "Use mlxnan.compile to record its real trace."
)
NO_SINGLE_ORIGIN = "The replay gives the same bad values, but no birth in it accounts for them."
ONE_RESULT = "Other results are bad too. For want of memory, only this one was followed back."
BOTH_WAYS = "The same with and without mx.compile."
FROZEN = "Only when compiled: traced again, with the variables as they are now, it is finite."
THIS_CALL_BOTH_WAYS = (
    "This call fails without mx.compile too, but what was frozen may have spoiled earlier ones."
)
NESTED = "A compiled call inside another transform is not isolated. Try it outside the transform."
STRETCH_LOST = (
    "The calls since the last check do not replay as they ran, as after an in-place update between "
    "them, so another may be the first bad call. A rollback goes to the last check. Use every=1 "
    "to tell."
)
KERNEL = "Only when compiled: the same ops on the same inputs are finite one by one."
NOT_IN_CHILD = "It did not reproduce compiled in a new process, so no kernel can be named."
NO_REPRODUCER = "No reproducer was written: none that was tried failed when it ran."
CANNOT_REPLAY = "The step cannot be replayed past a call that mlxnan could not see into."


def not_reproduced(compiled: bool, unseen: bool) -> str:
    if unseen:
        return "It did not reproduce in a replay, which lacks what could not be seen into."
    if compiled:
        return "It did not reproduce when the same ops ran uncompiled on the same inputs."
    return "It did not reproduce when the same ops ran again on the same inputs."


def when(nodes: list[Node], otherwise: str) -> str:
    """The last compiled call among top-level nodes that the program itself made, if any."""
    for node in reversed(nodes):
        if node.op == "compile" and not node.site.module and node.options["call"] is not None:
            first = node.bodies[0].nodes[:1] if node.bodies else []
            if not any(inner.site.stack and inner.site.stack[0].in_mlx for inner in first):
                return f"call {node.options['call']:,} of {node.options['name']}()"
    return otherwise


def another_fault(place: Place) -> str:
    where = f"{place.op} at {location(place.frame)}" if place.frame else "Another input"
    return f"{where} also makes a result bad, so mending the first is not enough."


def without_origin(results: tuple[BadResult, ...]) -> str:
    return (
        f"{'NaN' if any(result.nan for result in results) else 'Inf'} in a result, origin unknown"
    )


def with_story(report: Report, story: Origin) -> Report:
    report = replace(report, why=story.why, path=story.path)
    if story.unseen:
        frames = tuple(dict.fromkeys(filter(None, (story.origin.frame, *report.unseen))))
        headline = f"{story.title} from a call that mlxnan could not see into"
        return replace(report, headline=headline, unseen=frames)
    headline = f"{story.title} in {_short(story.origin)}"
    if story.title.endswith("zero") and story.origin.frame:  # the title has named the op
        module = story.origin.module
        headline = story.title + (
            f" in {module}" if module else f" at {location(story.origin.frame)}"
        )
    if story.nan is not None and story.nan != story.origin:
        headline += f", which became NaN in {_short(story.nan)}"
    if story.inside_op:
        headline += f": a fault inside the op, with {compat.platform_name()}"
    report = replace(report, inside_op=story.inside_op)
    return replace(
        report, headline=headline, origin=story.origin, nan=story.nan, written=story.written
    )


def of_kernel(fault: KernelFault, story: Origin | None) -> str:
    what = {
        "kernel": "a wrong fused kernel",
        "history": "a fused kernel that MLX takes for another",
        "simplifier": "a wrong simplification",
        "shape": "a baked shape",
    }[fault.cause]
    headline = f"{what} in {fault.region.function}()"
    if story is not None and (last := story.nan or story.origin):
        headline += f" gives {spelled(last.value)} in {_short(last)}"
    return headline + ("" if fault.cause == "shape" else f", with {compat.platform_name()}")


def _short(place: Place) -> str:
    if place.kind == "input":
        return place.input or (
            f"the data at {location(place.frame)}" if place.frame else "an input"
        )
    return f"{place.module} ({place.name})" if place.module else place.name
