"""Run `mlxnan bisect` on whole programs whose answers follow from the alarm rules."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))
HEALTHY = [program for program in PROGRAMS if program.name.startswith("healthy_")]
FAULTY = [program for program in PROGRAMS if program not in HEALTHY]
OWN_FAILURE = re.compile(r"mlxnan: .*(failed|could not)|^Traceback", re.MULTILINE)


def marked_origins(program):
    """The line number and phase of each marker."""
    phases = {"# ORIGIN": "forward", "# ORIGIN backward": "backward"}
    return [
        (number, phase)
        for number, line in enumerate(program.read_text().splitlines(), 1)
        for marker, phase in phases.items()
        if line.endswith(marker)
    ]


def python(folder, *args):
    env = dict(os.environ)
    if "PYTHONPATH" in env:  # Relative entries would point elsewhere from the new folder.
        entries = env["PYTHONPATH"].split(os.pathsep)
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries))
    return subprocess.run(
        [sys.executable, *args], cwd=folder, env=env, capture_output=True, text=True, timeout=120
    )


def bisect(folder, program):
    """The finished process and its report. mlxnan itself must not have failed."""
    path = folder / "report.json"
    run = python(folder, "-m", "mlxnan", "bisect", "--json", path, program)
    assert not OWN_FAILURE.search(run.stderr), run.stderr
    assert path.exists(), run.stderr
    return run, json.loads(path.read_text())


def test_only_faulty_programs_have_a_marker_and_each_has_one():
    assert HEALTHY and FAULTY
    counts = {program.name: len(marked_origins(program)) for program in PROGRAMS}
    assert counts == {program.name: int(program in FAULTY) for program in PROGRAMS}


@pytest.mark.parametrize("program", FAULTY, ids=lambda program: program.stem)
def test_faulty_program_is_blamed_on_its_marked_line(program, tmp_path):
    [(line, phase)] = marked_origins(program)

    run, report = bisect(tmp_path, program)

    assert (run.returncode, report["found"]) == (1, True), run.stderr
    origin = report["origin"]
    assert origin is not None, run.stderr
    lines = [frame["line"] for frame in origin["stack"] if Path(frame["file"]).name == program.name]
    assert (lines[-1:], origin["phase"]) == ([line], phase), run.stderr
    assert not report["compile_only"], run.stderr


@pytest.mark.parametrize("program", HEALTHY, ids=lambda program: program.stem)
def test_healthy_program_raises_no_alarm_and_prints_the_same(program, tmp_path):
    alone = python(tmp_path, program)
    assert alone.returncode == 0, alone.stderr

    run, report = bisect(tmp_path, program)

    assert (run.returncode, report["found"]) == (0, False), run.stderr
    assert run.stdout == alone.stdout
