"""Run `mlxnan bisect` on whole programs whose answers follow from the alarm rules.

`# ORIGIN` marks the line to blame, and `# NAN` another line on which its Inf becomes NaN.
On a GPU, each faulty program must also get the headline and the reason that it gets on the CPU.
"""

import re
from pathlib import Path

import pytest
import support
from support import ON_GPU, ON_THE_CPU, python

pytestmark = pytest.mark.slow
PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))
HEALTHY = [program for program in PROGRAMS if program.name.startswith("healthy_")]
FAULTY = [program for program in PROGRAMS if program not in HEALTHY]
OWN_FAILURE = re.compile(r"mlxnan: .*(failed|could not)|^Traceback", re.MULTILINE)
PLATFORM = re.compile(r"with MLX \S+ on .*")
NUMBER = re.compile(r"(?<![\w.])\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?")


def marked_origins(program):
    """The line number and phase of each marker."""
    phases = {"# ORIGIN": "forward", "# ORIGIN backward": "backward"}
    return [
        (number, phase)
        for number, line in enumerate(program.read_text().splitlines(), 1)
        for marker, phase in phases.items()
        if line.endswith(marker)
    ]


def lines_of(place, program):
    """The innermost line of the program in a place's stack, as a list of at most one."""
    return [frame["line"] for frame in place["stack"] if Path(frame["file"]).name == program.name][
        -1:
    ]


def assert_consistent(report, program):
    """The path starts at the origin and passes the NaN, which is where the program marks it."""
    origin, nan, path = report["origin"], report["nan"], report["path"]
    assert (path[0]["op"], path[0]["phase"]) == (origin["op"], origin["phase"])
    assert report["why"] and report["results"]
    lines = enumerate(program.read_text().splitlines(), 1)
    marked = [number for number, line in lines if line.endswith("# NAN")]
    if nan is None:
        assert not marked and not any(result["nan"] for result in report["results"])
        return
    assert lines_of(nan, program) == (marked or lines_of(origin, program))
    assert (nan["op"], "nan") in [(step["op"], step["value"]) for step in path]


def checked_bisect(folder, program, env=None):
    """The finished process and its report. mlxnan itself must not have failed."""
    run, report = support.bisect(folder, program, env=env)
    assert report and not OWN_FAILURE.search(run.stderr), run.stderr
    return run, report


def verdict(report):
    """The words of the headline and the reason, and apart from them their numbers."""
    text = f"{PLATFORM.sub('', report['headline'])}\n{report['why']}"
    numbers = [float(number.replace(",", "")) for number in NUMBER.findall(text)]
    return NUMBER.sub("#", text), numbers


def test_only_faulty_programs_have_a_marker_and_each_has_one():
    assert HEALTHY and FAULTY
    counts = {program.name: len(marked_origins(program)) for program in PROGRAMS}
    assert counts == {program.name: int(program in FAULTY) for program in PROGRAMS}


@pytest.mark.parametrize("program", FAULTY, ids=lambda program: program.stem)
def test_faulty_program_is_blamed_on_its_marked_line(program, tmp_path):
    [(line, phase)] = marked_origins(program)

    run, report = checked_bisect(tmp_path, program)

    assert (run.returncode, report["found"]) == (1, True), run.stderr
    origin = report["origin"]
    assert origin is not None, run.stderr
    assert (lines_of(origin, program), origin["phase"]) == ([line], phase), run.stderr
    assert_consistent(report, program)
    assert not report["compile_only"], run.stderr
    if ON_GPU:
        (folder := tmp_path / "cpu").mkdir()
        words, numbers = verdict(checked_bisect(folder, program, ON_THE_CPU)[1])
        assert verdict(report) == (words, pytest.approx(numbers, rel=0.01, abs=0))


@pytest.mark.parametrize("program", HEALTHY, ids=lambda program: program.stem)
def test_healthy_program_raises_no_alarm_and_prints_the_same(program, tmp_path):
    alone = python(tmp_path, program)
    assert alone.returncode == 0, alone.stderr

    run, report = checked_bisect(tmp_path, program)

    assert (run.returncode, report["found"]) == (0, False), run.stderr
    assert run.stdout == alone.stdout
