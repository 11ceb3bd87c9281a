"""Every headline and stock sentence, made once from typed facts."""

import enum

from mlxnan.core.source import Origin, Place
from mlxnan.report.model import BadResult, KernelFault
from mlxnan.report.sections.silent import Silent
from mlxnan.report.sections.upstream import Upstream
from mlxnan.report.words import at, location, spelled


class Unknown(enum.Enum):
    """Why a fault has no origin. The value is the reason as the report gives it."""

    NO_SINGLE_BIRTH = "The replay gives the same bad values, but no op in it accounts for them."
    NOT_AGAIN = "It did not reproduce when the same ops ran again on the same inputs."
    NOT_UNCOMPILED = "It did not reproduce when the same ops ran uncompiled on the same inputs."
    NOT_PAST_UNSEEN = "It did not reproduce in a replay, which lacks what could not be seen into."
    CANNOT_REPLAY = "The step cannot be replayed past a call that mlxnan could not see into."
    NOT_RECORDED = "The function was not recorded, so the call cannot be replayed."
    NOT_KEPT = (
        "Its inputs were not kept (keep_inputs=False), so the call can be neither replayed nor "
        "undone."
    )
    CALLS_DIFFER = (
        "The calls since the last check do not replay as they ran, as after an in-place update "
        "between them, so another may be the first bad call. A rollback goes to the last check. "
        "Use every=1 to tell."
    )
    TOO_LARGE = "{error}"
    DIAGNOSIS_FAILED = "The diagnosis failed: {error}"


TRACED_LATE = (
    "A function was compiled before recording began, so it was traced again for this report. "
    "Use mlxnan.compile to record its real trace."
)
STRAY_NAN = "A weight of 0 does not discard a NaN in that memory. Replace such indices by 0."
ONE_RESULT = "Other results are bad too. For want of memory, only this one was followed back."

# What compiling has to do with it.
BOTH_WAYS = "The same with and without mx.compile."
FROZEN = "Only when compiled: traced again, with the variables as they are now, it is finite."
THIS_CALL_BOTH_WAYS = (
    "This call fails without mx.compile too, but what was frozen may have spoiled earlier ones."
)
KERNEL = "Only when compiled: the same ops on the same inputs are finite one by one."
WRONG_KERNEL = "Compiled, these ops give other values than they do one by one, on the same inputs."
NESTED = "A compiled call inside another transform is not isolated. Try it outside the transform."
NOT_IN_CHILD = "It did not reproduce compiled in a new process, so no kernel can be named."

NO_REPRODUCER = "No reproducer was written: none that was tried failed when it ran."
NO_SILENT_REPRODUCER = "A silent fault gets no reproducer. Save it with --capture."
NOT_SAVED_WHEN_FINITE = "A wrong finite value gets no capture, since a replay looks for NaN."
ONLY_KERNELS_REPRODUCED = "Of the wrong finite values, only a kernel gets a reproducer."
CHECKS_PAUSED = "Some checks were left out, since they were taking longer than the program."
NO_LOGIT = "A draw needs one finite logit. With none it gives a fixed token, usually 0."
NO_KEY = "The mask leaves a query no key to attend to. The GPU gives 0 for it, and the CPU NaN."

_SILENT_VERBS = {
    "swallowed": "is swallowed by",
    "no-finite-logit": "leaves no finite logit for",
    "tested": "is only tested by",
    "compared": "is swallowed by",
    "overflow": "ends as wrong values in",
    "unsolvable": "goes into",
}
_KERNEL_CAUSES = {
    "kernel": "a wrong fused kernel",
    "history": "a fused kernel that MLX takes for another",
    "simplifier": "a wrong simplification",
    "shape": "a baked shape",
}


def headline(origin: Origin, platform: str, silent: Silent | None = None) -> str:
    """Return, say, "overflow in wo, which became NaN in norm, and is swallowed by argmax"."""
    place, effects = origin.place, []
    if origin.unseen:
        start = f"{origin.title} from a call that mlxnan could not see into"
    elif origin.title_names_the_op and place.frame:
        start = origin.title + (f" in {place.module}" if place.module else at(place.frame))
    else:
        start = f"{origin.title} in {short_name(place)}"
    if not origin.unseen and origin.nan is not None and origin.nan != place:
        effects.append(f"became NaN in {short_name(origin.nan)}")
    if silent is not None:
        effects.append(f"{_SILENT_VERBS[silent.kind]} {silent.op}")
    text = f"{start}, which {', and '.join(effects)}" if effects else start
    return f"{text}: a fault inside the op, with {platform}" if origin.inside_op else text


def with_root_cause(upstream: Upstream, headline: str) -> str:
    """Return a headline that starts with the upstream op."""
    return f"{upstream.title} leads to {headline}"


def headline_without_origin(results: tuple[BadResult, ...], unknown: Unknown | None) -> str:
    """Return the headline of bad results that could not be followed back."""
    value = "NaN" if any(result.nan for result in results) else "Inf"
    return f"{value} in a result, origin {'not kept' if unknown is Unknown.NOT_KEPT else 'unknown'}"


def headline_of_silent_op(silent: Silent, place: Place | None) -> str:
    """Return the headline of a silent fault for which only the op that hides it is known."""
    if silent.kind == "index" and place is not None:
        return f"index {int(silent.value):,} out of range in {short_name(place)}"
    what = "no finite logit in" if silent.kind == "no-finite-logit" else "NaN swallowed by"
    return f"{what} {silent.op}"


def headline_of_kernel(fault: KernelFault, origin: Origin | None, platform: str) -> str:
    """Return the headline of a fault that only compiled code makes."""
    text = f"{_KERNEL_CAUSES[fault.cause]} in {fault.region.function}()"
    if origin is not None:
        last = origin.nan or origin.place
        text += f" gives {spelled(last.value)} in {short_name(last)}"
    return text if fault.cause == "shape" else f"{text}, with {platform}"


def why_compiled_differs(origin: Origin | None) -> str:
    """Return the reason for a wrong kernel. `origin` is what comes of a wrong finite value."""
    if origin is None:
        return WRONG_KERNEL
    return f"The compiled ops give a wrong finite value. From it, {origin.why}"


def from_another_rank(place: Place, is_a_sum: bool) -> tuple[str, str]:
    """Return the headline and the reason for a value that came out of a collective."""
    value = spelled(place.value)
    why = f"Another rank sent the {value}"
    if is_a_sum:
        why += ", or the sum overflowed" if place.kind == "inf" else ", or two sent opposite Infs"
    headline = f"{value} arrived through a collective, {place.op}"
    return headline, f"{why}. In a replay, no op of this rank makes it."


def discarded_index(place: Place) -> str:
    """Return the note on an index that is out of range, but whose values reach no result."""
    return (
        f"{place.name}{at(place.frame)} reads stray memory for the index {int(place.value):,}. "
        "What it fetches is discarded, but replace such indices by 0 to be safe."
    )


def used_later(when: str) -> str:
    """Return the note on a suspect value that has since done harm."""
    return f"It did harm in {when}. A loss scaler would test the gradients and drop the step."


def another_fault(place: Place) -> str:
    """Return the note on a second origin, which the tried fixes leave."""
    where = f"{place.op} at {location(place.frame)}" if place.frame else "Another input"
    return f"{where} also makes a result bad, so mending the first is not enough."


def budget_ended(seconds: float) -> str:
    """Return the note on experiments that were cut short."""
    return f"The budget of {seconds:g} s ended before all experiments had run."


def differs_unconfirmed(when: str) -> str:
    """Return the note on compiled results that differ for no reason that a replay shows."""
    return f"In {when}, a result differed from an uncompiled replay. {NOT_IN_CHILD}"


def not_traced_again(function: str, error: str) -> str:
    """Return the note on a function whose Python raised when it ran once more."""
    return f"{function}() was not checked for frozen values. Tracing it again raised {error}"


def first_news(place: Place | None) -> str:
    """Return the line that names the origin while the diagnosis goes on."""
    if place is None:
        return "a result is not finite. Looking further."
    return f"the origin is {place.input or place.op}{at(place.frame)}. Looking further."


def short_name(place: Place) -> str:
    """Return what a headline calls a place: its weight, its module and op, or its op."""
    if place.kind == "input":
        return place.input or (f"the data{at(place.frame)}" if place.frame else "an input")
    return f"{place.module} ({place.name})" if place.module else place.name
