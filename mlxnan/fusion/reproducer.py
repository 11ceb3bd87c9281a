"""Writes a script in plain MLX that exits 1 while the fault is there, if it was seen to fail."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx

from mlxnan.checks import compare
from mlxnan.core import progress
from mlxnan.fusion.isolation import Isolation
from mlxnan.graph import devices, printing, strides
from mlxnan.graph.nodes import Var
from mlxnan.graph.printing import Printer, Unprintable, literal
from mlxnan.graph.walk import walk
from mlxnan.replay import sandbox
from mlxnan.replay.kernel_cache import PrivateCache
from mlxnan.replay.program import Program, is_unordered

DATA_FILE = "repro.npz"
_MOST_INLINE = 8
_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Plan:
    """One way to write a reproducer."""

    program: Program
    output: int = 0  # the one to check
    compare: str | None = None  # with eager: "close", "equal" or "signs"; None checks for finite
    first: Program | None = None  # whose kernel must be built before
    empty_cache: bool = False
    keep_strides: bool = False
    atol: float = 1e-6


def plans_for(found: Isolation, rounding: bool) -> Iterator[Plan]:
    """Yield the ways to reproduce a wrong kernel, the most robust check first."""
    first = found.earlier.program if found.earlier else None
    on_disk_only = found.needs_history is not False and first is None
    program = found.region.program
    plan = Plan(program, found.port, "close", first, empty_cache=not on_disk_only)
    if is_unordered(program):  # a check for equal bits would fail by chance
        yield replace(plan, atol=max(plan.atol, compare.noise(program.eager()[found.port])))
        return
    if not rounding:
        yield plan
    yield replace(plan, compare="equal")
    yield replace(plan, compare="signs")


def write(folder: Path, plans: Iterable[Plan], title: str) -> Path | None:
    """Write the first plan's script that fails as it should, and return its path."""
    progress.stage("running the reproducer")
    tried = set()
    for plan in (replace(p, keep_strides=keep) for p in plans for keep in (False, True)):
        try:
            script = Script(plan, title)
        except Unprintable:
            continue
        if script.text not in tried and _publish_if_it_fails(script, folder):
            return folder / "repro.py"
        tried.add(script.text)
    return None


class Script:
    """The `text` of one plan's reproducer, and the `data` that is too large to print in it."""

    def __init__(self, plan: Plan, title: str) -> None:
        self.plan = plan
        self.data: dict[str, mx.array] = {}
        self._device = _default_device([plan.program, *filter(None, [plan.first])])
        self._printer = Printer(self._array, self._device, compiling=plan.compare is not None)
        body = self._comparison() if plan.compare else self._finite_check()
        self.text = "\n".join([*self._head(title), "", *body]) + "\n"

    def _head(self, title: str) -> list[str]:
        leaves = self._printer.needs_leaves
        empty_cache = self.plan.empty_cache
        imports = {
            "os": empty_cache or self.data,
            "platform": True,
            "sys": True,
            "tempfile": empty_cache,
        }
        # A string, not a comment: a name of the user's could pass for an encoding line.
        lines = [repr(f"{title}. Exits 1 while the fault is there, and 0 once it is gone."), ""]
        lines += [f"import {name}" for name, is_needed in imports.items() if is_needed]
        lines += ["", "import mlx.core as mx"]
        lines += ["from mlx.utils import tree_flatten", ""] if leaves else [""]
        if empty_cache:
            lines += [
                "cache = tempfile.TemporaryDirectory()  # MLX keeps CPU and CUDA kernels on disk",
                'os.environ.update(dict.fromkeys(["TMPDIR", "MLX_CPU_CACHE_DIR", '
                '"MLX_PTX_CACHE_DIR"], cache.name))',
            ]
        if self._device == "cpu":  # otherwise MLX's own default is right
            lines.append("mx.set_default_device(mx.cpu)")
        lines.append('print("mlx", mx.__version__, "on", mx.default_device(), platform.platform())')
        if self.data:
            lines.append(f'data = mx.load(os.path.join(os.path.dirname(__file__), "{DATA_FILE}"))')
        return [*lines, printing.LEAVES] if leaves else lines

    def _array(self, array: mx.array) -> str:
        if self.plan.keep_strides and (layout := strides.layout(array)) is not None:
            view = ", ".join(map(literal, layout[1:]))
            return f"mx.as_strided({self._array(layout.data)}, {view})"
        if array.size > _MOST_INLINE:
            key = f"a{len(self.data)}"
            self.data[key] = mx.contiguous(array, stream=mx.cpu)
            return f'data["{key}"]'
        if array.size == 0:
            return f"mx.zeros({literal(array.shape)}, {literal(array.dtype)})"
        return f"mx.array({literal(array.tolist())}, {literal(array.dtype)})"

    def _values(self, arrays: dict[Var, mx.array], stem: str) -> list[str]:
        return [f"{self._printer.name(var, stem)} = {self._array(x)}" for var, x in arrays.items()]

    def _constants(self, program: Program) -> list[str]:
        return self._values({var: held.array for var, held in program.graph.inputs.items()}, "c")

    def _finite_check(self) -> list[str]:
        program = self.plan.program
        output = program.outputs[self.plan.output]
        lines = self._constants(program) + self._values(program.arguments, "x")
        lines += self._printer.statements(program.graph.nodes, [output])
        result = self._printer.names[output]
        return [
            *lines,
            "",
            f"print({result})",
            f"sys.exit(0 if mx.isfinite({result}).all() else 1)",
        ]

    def _function(self, name: str, program: Program) -> list[str]:
        lines = self._constants(program)
        params = ", ".join(self._printer.name(var, "x") for var in program.arguments)
        body = self._printer.statements(program.graph.nodes, program.outputs)
        body.append(f"return [{', '.join(self._printer.names[var] for var in program.outputs)}]")
        return [*lines, f"def {name}({params}):", *printing.indented(body), ""]

    def _comparison(self) -> list[str]:
        plan, lines = self.plan, []
        if plan.first is not None:
            zeros = _zeros_like(plan.first.arguments.values())
            lines += self._function("first", plan.first)
            lines += [f"mx.eval(mx.compile(first{_shapeless(plan.first)})({zeros}))", ""]
        program = plan.program
        lines += self._function("f", program)
        lines.append(f"args = [{', '.join(map(self._array, program.arguments.values()))}]")
        lines += ["mx.eval(args)", f"compiled_f = mx.compile(f{_shapeless(program)})"]
        if program.traced_at is not None:
            lines.append(f"compiled_f({_zeros_like(program.stand_ins())})")
        same = "mx.array_equal(compiled, eager, equal_nan=True)"
        if plan.compare == "signs":  # of zeros, which are equal
            same = "mx.array_equal(1 / compiled, 1 / eager, equal_nan=True)"
        if plan.compare == "close":
            same = f"mx.allclose(compiled, eager, rtol=0.01, atol={plan.atol:.2g}, equal_nan=True)"
        return [
            *lines,
            f"compiled, eager = compiled_f(*args)[{plan.output}], f(*args)[{plan.output}]",
            'print("compiled", compiled, "eager", eager, sep="\\n")',
            f"sys.exit(0 if compiled.shape == eager.shape and {same} else 1)",
        ]


def _default_device(programs: list[Program]) -> str:
    """Return "gpu" if an op ran there, unless the script's own lines handle float64."""
    nodes = [n for p in programs for n in walk(p.graph.nodes) if n.op != "array.__copy__"]
    if any(var.dtype == mx.float64 for node in nodes for var in node.inputs + node.outputs):
        return "cpu"
    return "gpu" if any(devices.device_name(node.device) == "gpu" for node in nodes) else "cpu"


def _zeros_like(arrays: Iterable[mx.array]) -> str:
    zeros = (f"mx.contiguous(mx.zeros({literal(x.shape)}, {literal(x.dtype)}))" for x in arrays)
    return ", ".join(zeros)


def _shapeless(program: Program) -> str:
    return "" if program.traced_at is None else ", shapeless=True"


def _publish_if_it_fails(script: Script, folder: Path) -> bool:
    with tempfile.TemporaryDirectory(prefix="mlxnan-") as temp:
        files = [Path(temp, "repro.py")]
        files[0].write_text(script.text, encoding="utf-8")
        if script.data:
            files.append(Path(temp, DATA_FILE))
            mx.savez(str(files[1]), **script.data)
        env = PrivateCache(Path(temp), like_users=True).environment()
        if _status(files[0], env) != 1:
            return False
        if script.plan.compare and _status(files[0], env | {"MLX_DISABLE_COMPILE": "1"}) != 0:
            return False
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, folder / file.name)
    return True


def _status(path: Path, env: dict[str, str]) -> int | None:
    progress.waiting()
    return sandbox.run_script(path, env, _TIMEOUT_SECONDS)
