"""The part of a program that an edit applies to, in terms that outlive the process."""

import re
from dataclasses import dataclass
from functools import cached_property

from mlxnan.core.source import headline_frame
from mlxnan.graph import ops
from mlxnan.graph.walk import Visit

# Each kind of scope, and a pattern for its names, one to a line.
_KINDS = {
    "everything": "",
    "products": "",  # matrix products, convolutions and attention
    "line": r".+(\n.+\n.+)?",  # a `source_key`
    "modules": r"(?s).*",  # dotted paths, with all below them. `*` stands for one part.
    "function": r".+\n.*",  # a file and a qualified name, with all that the function calls
    "input": r"\d+",  # a position among the graph's inputs
}


def source_key(visit: Visit) -> tuple[str, ...]:
    """Return what all runs of one piece of source share: the op, the user's line and the last line.

    The frames between those two are left out, as an optimizer reaches each weight at another depth.
    """
    stack = visit.site.stack
    frames = (headline_frame(stack), stack[-1]) if stack else ()
    return visit.node.op, *(f"{f.file}:{f.line}:{f.column}-{f.end_column}" for f in frames)


@dataclass(frozen=True)
class Scope:
    """The ops that a `kind` and its `names` select, but for those in a scope of `unless`."""

    kind: str
    names: tuple[str, ...] = ()
    unless: tuple["Scope", ...] = ()

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise ValueError(f"a scope's kind must be one of {list(_KINDS)}, not {self.kind!r}")
        are_text = all(isinstance(name, str) for name in self.names)
        if not are_text or not re.fullmatch(_KINDS[self.kind], "\n".join(self.names)):
            raise ValueError(f"a scope of kind {self.kind!r} cannot have the names {self.names}")

    @staticmethod
    def line_of(visit: Visit) -> "Scope":
        """Return the scope of every run of a visit's source, in every layer and call."""
        return Scope("line", source_key(visit))

    def __contains__(self, visit: Visit) -> bool:
        return self._selects(visit) and not any(visit in other for other in self.unless)

    def _selects(self, visit: Visit) -> bool:
        if self.kind == "line":
            return visit.node.op == self.names[0] and source_key(visit) == self.names
        if self.kind == "modules":
            module = visit.site.module
            return module is not None and any(p.match(f"{module.name()}.") for p in self._patterns)
        if self.kind == "function":
            return any((f.file, f.qualified_name) == self.names for f in visit.site.stack)
        if self.kind == "products":
            name = ops.display_name(visit.node)
            return name in ops.PRODUCTS or name.startswith(("conv", "einsum", "fast.scaled_dot"))
        return self.kind == "everything"

    @cached_property
    def _patterns(self) -> list[re.Pattern[str]]:
        prefixes = (f"{name}." if name else "" for name in self.names)
        return [re.compile(re.escape(prefix).replace(r"\*", "[^.]+")) for prefix in prefixes]


EVERYTHING, PRODUCTS = Scope("everything"), Scope("products")
