"""A plan as data: the changes with which a program in half precision stays close to float32."""

from dataclasses import dataclass, replace
from typing import NamedTuple

# A module: the class of its model, and then the parts of its path. `*` stands for any one part.
Name = tuple[str, ...]

# What a plan can do to a module, as the file spells it.
FLOAT32 = "float32"  # its weights and arguments
OUTPUTS_UP = "outputs_to_float32"
INPUTS_BACK = "cast_back_inputs"
OUTPUTS_BACK = "cast_back_outputs"
KINDS = (FLOAT32, OUTPUTS_UP, INPUTS_BACK, OUTPUTS_BACK)

HALF_DTYPES = ("float16", "bfloat16")
# The ops whose mask constant can be replaced, each with its Python operator, if it has one.
MASK_OPS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "setitem": "setitem",
    **dict.fromkeys(("where", "full", "maximum", "clip", "pad"), ""),
}


class Cast(NamedTuple):
    """One change to one module."""

    kind: str
    name: Name


class MaskChange(NamedTuple):
    """Another number for one that a function gives to an op."""

    file: str  # without its folder
    function: str
    op: str
    old: float
    new: float


@dataclass(frozen=True)
class Plan:
    """What to keep in float32, where to cast back to `dtype`, and which masks to make finite."""

    dtype: str = "float16"
    casts: frozenset[Cast] = frozenset()
    masks: frozenset[MaskChange] = frozenset()
    optimizer: bool = False  # keeps its state and computes its update in float32

    def __bool__(self) -> bool:
        return bool(self.casts or self.masks or self.optimizer)

    def __or__(self, other: "Plan") -> "Plan":
        optimizer = self.optimizer or other.optimizer
        casts, masks = self.casts | other.casts, self.masks | other.masks
        return replace(self, casts=casts, masks=masks, optimizer=optimizer)

    def names(self, kind: str) -> list[Name]:
        """Return the modules that get one kind of change, with layers in their order."""
        found = [cast.name for cast in self.casts if cast.kind == kind]
        return sorted(found, key=lambda name: [p.zfill(9) if p.isdigit() else p for p in name])

    def models(self) -> list[str]:
        """Return the classes of the models that it changes."""
        return sorted({cast.name[0] for cast in self.casts})


def matches(pattern: Name, name: Name) -> bool:
    """Return whether a module's name fits one that may hold `*`."""
    return len(pattern) == len(name) and all(
        wanted in ("*", part) for wanted, part in zip(pattern, name, strict=True)
    )


def in_any_layer(name: Name) -> Name:
    """Return a name with `*` for each layer's number."""
    return tuple("*" if part.isdigit() else part for part in name)


def path_of(name: Name) -> str:
    """Return a module's dotted path in its model, which itself has the empty one."""
    return ".".join(name[1:])


def name_of(model: str, path: str) -> Name:
    """Reverse `path_of`."""
    return (model, *path.split(".")) if path else (model,)
