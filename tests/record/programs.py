"""Writes seeded random MLX programs as source text.

One 4 by 4 array, `h`, runs through every line, so a fault on any line is likely to reach a result.
Lines at the top of the module run before recording begins, and `main` runs during it.
"""

import linecache
import random
import re
from dataclasses import dataclass, field, replace

from record import vocabulary as words
from record.api_examples import EXAMPLES
from record.vocabulary import FAULTS, TRANSFORMS

# These kinds of fault involve any op of MLX's API, which may well survive them.
ANY_OP = ("extreme operands", "masked operands", "beside a decoy")
_PLANTED = "  # planted"
# Each new stream is a thread that never ends.
_CALLS = [source for _, source in EXAMPLES if "new_stream" not in source]


def _operands(call):
    return [name for name in words.OPERANDS if re.search(rf"(?<![\w.']){name}\b(?!')", call)]


_FLOAT_CALLS = [call for call in _CALLS if set(_operands(call)) & set(words.FLOAT_OPERANDS)]
# An Inf in a gradient raises the alarm even if it was written.
_MASKED_CALLS = [call for call in _FLOAT_CALLS if not re.search("vjp|grad\\(", call)]


@dataclass(frozen=True)
class Scope:
    arrays: tuple[str, ...]
    transforms: tuple[str, ...] = ()  # those around it, outermost first


@dataclass
class Program:
    file: str
    source: str

    def load(self):
        """Run the top of the module, and return `main`, which returns what it evaluated."""
        linecache.cache[self.file] = len(self.source), None, self.source.splitlines(True), self.file
        names = {"__name__": "program"}
        exec(compile(self.source, self.file, "exec"), names)
        return names["main"]

    def line_of(self, comment):
        lines = enumerate(self.source.splitlines(), 1)
        return next((number for number, line in lines if f"# {comment}" in line), None)

    def without_fault(self):
        """The same program, with nothing on the lines of its planted fault."""
        source = re.sub(rf"(?m)^( *).*{_PLANTED}$", r"\1pass", self.source)
        return Program(f"{self.file[:-1]} without its fault>", source)


def generate(seed, decoys=False, fault=None, whole_api=False, as_step=False):
    """A healthy program, or one with a fault of `FAULTS` or `ANY_OP` where it says "origin".

    With `as_step`, all of it is one function, which it hands to its global `compile_step`.
    """
    writer = _Writer(random.Random(seed), decoys, whole_api)
    main = writer.step(seed, fault) if as_step else writer.main(seed, fault)
    source = words.PRELUDE + "\n".join(writer.early + main) + "\n"
    return Program(f"<program {seed} {decoys} {fault}>", source)


def _indented(lines):
    return ["    " + line for line in lines]


@dataclass
class _Writer:
    rng: random.Random
    decoys: bool
    whole_api: bool
    early: list[str] = field(default_factory=list)
    names: int = 0

    def main(self, seed, fault):
        start = ["global mask", f"mx.random.seed({seed})", "results = []"]
        start += ["h = mx.random.uniform(-1, 1, (4, 4))"]
        body = self.block(Scope(("weight",)), self.rng.randint(5, 9), fault)
        end = ["mx.eval(h)", "return [*results, h]"]
        return ["def main():", *_indented(start + body + end)]

    def step(self, seed, fault):
        body = self.block(Scope(("weight",), ("compile",)), self.rng.randint(3, 7), fault)
        main = [
            f"mx.random.seed({seed})",
            "compiled = compile_step(step, inputs=mx.random.state, outputs=mx.random.state)",
            "h = compiled(compiled(mx.random.uniform(-1, 1, (4, 4))))",
            "mx.eval(h)",
            "return [h]",
        ]
        return ["def step(h):", *_indented([*body, "return h"]), "def main():", *_indented(main)]

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def block(self, scope, length, fault):
        lines, faulty = [], self.rng.randrange(length)
        for position in range(length):
            if self.rng.random() < 0.3:
                kept = self.name("a")
                lines.append(f"{kept} = tanh(h)")
                scope = replace(scope, arrays=(*scope.arrays, kept))
            planted = fault and position == faulty
            lines += self.plant(scope, fault) if planted else self.statement(scope)
        return lines

    def plant(self, scope, fault):
        backward = fault.startswith("backward")
        if backward and not words.REVERSE & set(scope.transforms):
            return self.transform(scope, sorted(words.REVERSE), fault)
        if fault != "masked operands" and len(scope.transforms) < 2 and self.rng.random() < 0.5:
            # A jvp would meet a backward fault first, and a custom rule would skip it.
            hiding = {"jvp", "custom_function"} if backward else set()
            return self.transform(scope, sorted(set(TRANSFORMS) - hiding), fault)
        if fault == "beside a decoy":
            return self.beside_a_decoy()
        lines = [f"spot = {self.rng.choice(words.SPOTS)}", *self.faulty_lines(scope, fault)]
        return [line + _PLANTED for line in lines]

    def beside_a_decoy(self):
        """Two lines spoil one operand. All that the earlier one spoils in the result is dropped."""
        call = self.rng.choice([call for call in _FLOAT_CALLS if "random" not in call])
        *operands, last = self.call(call, self.rng.choice(words.FLOATS))
        name = self.rng.choice([name for name in _operands(call) if name in words.FLOAT_OPERANDS])
        places = f"mx.arange({name}.size).reshape({name}.shape)"
        decoy, fault = (
            f"{name} = {name} + {self.rng.choice(words.SPOILERS).format(f'({places} == {at})')}"
            f".astype({name}.dtype)"
            for at in self.rng.sample(range(16), 2)
        )
        keep = "keep = [mx.stop_gradient(mx.abs(part) < mx.inf) for part in parts(r)]"
        use = "h = fold(h, [mx.where(ok, part, 0) for ok, part in zip(keep, parts(r))])"
        first = [*operands, decoy, last, keep]
        return [*first, *operands, decoy, f"{fault}  # origin{_PLANTED}", last, use]

    def faulty_lines(self, scope, fault):
        dtype = self.rng.choice(words.FLOATS)
        if fault in FAULTS:
            read = "pass" if scope.transforms else "masked.append(low); mx.eval(low)"
            real = dtype.replace("complex64", "float32")
            return [line.format(dtype=real, read=read) for line in FAULTS[fault]]
        call = self.rng.choice(_MASKED_CALLS if fault == "masked operands" else _FLOAT_CALLS)
        *lines, last = self.call(call, dtype)
        floats = [name for name in _operands(call) if name in words.FLOAT_OPERANDS]
        for name in self.rng.sample(floats, self.rng.randint(1, len(floats))):
            where = f"mx.tile(spot.flatten(), 256)[:{name}.size].reshape({name}.shape)"
            if fault == "masked operands":
                lines.append(f"{name} = mx.where({where}, -mx.inf, {name})")
            else:
                value = self.rng.choice(words.EXTREMES).format(most=words.MOST.get(dtype, "3e38"))
                lines.append(f"{name} = mx.where({where}, {name} * 0 + {value}, {name})")
        use = (
            "masked.extend(parts(r)); mx.eval(r)"
            if fault == "masked operands"
            else "h = fold(h, r)"
        )
        return [*lines, f"{last}  # origin", use]

    def call(self, call, dtype):
        """Lines that leave the result of an example of MLX's API in `r`."""
        dtypes = {"dtype": dtype, "integer": self.rng.choice(words.INTEGERS)}
        lines = [f"{name} = {words.OPERANDS[name].format(**dtypes)}" for name in _operands(call)]
        statements, separator, result = call.rpartition("; ")
        return [*lines, f"{statements}{separator}r = {result}"]

    def statement(self, scope):
        roll, top = self.rng.random(), not scope.transforms
        if roll < 0.3 and len(scope.transforms) < 3:
            return self.transform(scope, list(TRANSFORMS), None)
        if roll < 0.4:
            key = self.rng.choice(["", "", f", key=mx.random.key({self.rng.randrange(99)})"])
            return [self.rng.choice(words.DRAWS).format(key=key)]
        if roll < 0.55 and top:
            return [self.rng.choice(words.READS + words.HARMLESS_RESULTS * self.decoys)]
        if roll < 0.75 and self.decoys:
            return ["d = mx.stop_gradient(tanh(h))", self.rng.choice(words.DECOYS)]
        if self.whole_api and self.rng.random() < 0.6 / (1 + len(scope.transforms)):
            call = self.call(self.rng.choice(_CALLS), self.rng.choice(words.FLOATS))
            return [*call, "h = fold(h, r)"]
        line = self.rng.choice(words.OPS + words.OPS_OUTSIDE_TRANSFORMS * top)
        return [line.format(a=self.rng.choice(scope.arrays))]

    def transform(self, scope, kinds, fault):
        if "jvp" in scope.transforms:  # MLX lacks this derivative
            kinds = [kind for kind in kinds if kind != "checkpoint"]
        kind, is_early = self.rng.choice(kinds), self.rng.random() < 0.3
        names = {"f": self.name("f"), "g": self.name("g"), "a": self.rng.choice(scope.arrays)}
        closure = ("weight",) if is_early else scope.arrays
        inner = Scope((*closure, "other"), (*scope.transforms, kind))
        body = self.block(inner, self.rng.randint(1, 3), fault)
        make, call = (text.format(**names) for text in TRANSFORMS[kind])
        made = [f"def {names['f']}(h, other):", *_indented(body)]
        made += ["    return (h + other * 0.1).astype(mx.float32)", make]
        if kind == "custom_function":
            made += self.rules(names["g"])
        if is_early:
            self.early += made
        return ([] if is_early else made) + [call, "h = tanh(h)"]

    def rules(self, custom):
        lines = []
        for role, (parameters, result) in words.RULES.items():
            if self.rng.random() < 0.6:
                lines += [f"@{custom}.{role}", f"def rule({parameters}):", f"    return {result}"]
        return lines
