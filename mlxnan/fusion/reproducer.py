"""Writes a reproducer, but only one that was run and seen to fail."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlxnan.checks import compare
from mlxnan.core import progress
from mlxnan.core.budget import OutOfTime
from mlxnan.fusion.isolation import Isolation
from mlxnan.fusion.script import DATA_FILE, Plan, Script
from mlxnan.graph.printing import Unprintable
from mlxnan.replay import sandbox
from mlxnan.replay.kernel_cache import PrivateCache
from mlxnan.replay.program import is_unordered

_TIMEOUT_SECONDS = 120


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
    """Return a script's exit status, or None if it raised, which also gives status 1."""
    progress.waiting()
    try:
        status, errors = sandbox.run_script(path, env, _TIMEOUT_SECONDS)
    except OutOfTime:
        return None
    return None if b"Traceback" in errors else status
