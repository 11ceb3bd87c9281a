"""`mlxnan bisect --verify` on whole programs. `# ORIGIN` marks the line to blame."""

from pathlib import Path

import mlx.core as mx
import pytest
from support import bisect, needs_mlx, python, write

PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))
TWO_FAULTS = """
    import mlx.core as mx

    for _ in range(3):
        print((mx.array([200], mx.uint8) + 100).item())
    print(mx.cumsum(mx.ones(4096, mx.float16))[-1].item())
"""
ONE_NAME_FOR_TWO_KERNELS = """
    import mlx.core as mx

    shifted = mx.compile(lambda x, low, width: (x - low) / width)
    x = mx.array([3.0, 8.0])
    mx.eval(shifted(x, 21, 5))
    print(mx.allclose(shifted(x, 2, 15), (x - 2) / 15).item())
"""
A_ZERO_LOSES_ITS_SIGN = """
    import mlx.core as mx

    angle = mx.compile(lambda y: mx.arctan2(mx.abs(y) * -0.0, y - 5))
    print((angle(mx.array([1.0, 2.0])) < 0).all().item())
"""


def test_a_finding_stops_the_program_and_is_written(tmp_path):
    words = "--verify", "--html", "page.html", "--capture", "saved", write(tmp_path, TWO_FAULTS)
    done, report = bisect(tmp_path, *words)

    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert (report["origin"]["kind"], report["origin"]["stack"][-1]["line"]) == ("wrong", 4)
    assert (report["wrong"]["op"]["value"], report["wrong"]["op"]["reference"]) == ("44", "300")
    assert "300 in int64" in (tmp_path / "page.html").read_text()
    assert "no capture" in done.stderr and not (tmp_path / "saved").exists()


def test_with_warn_each_line_is_reported_once_and_the_end_says_what_was_checked(tmp_path):
    done, _ = bisect(tmp_path, "--verify", "--on-nan", "warn", write(tmp_path, TWO_FAULTS))

    assert (done.returncode, done.stdout) == (1, "44\n44\n44\n2048.0\n")
    assert "2 faults reported above" in done.stderr and "Checked 4 of 4 evaluations" in done.stderr


def test_a_healthy_run_says_what_was_checked(tmp_path):
    source = "import mlx.core as mx\nfor _ in range(40): mx.eval(mx.exp(mx.array([1]) * 2))"
    done, report = bisect(tmp_path, "--verify", write(tmp_path, source))

    counts = report["verified"]
    assert (done.returncode, counts["evaluations"]) == (0, 40)
    assert 16 < counts["checked"] == counts["int64_ops"] < 30
    assert f"{counts['checked']} integer ops against int64" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"),
    [(ONE_NAME_FOR_TWO_KERNELS, "history"), (A_ZERO_LOSES_ITS_SIGN, "kernel")],
    ids=["name", "zero"],
)
def test_a_wrong_kernel_is_isolated_and_gets_a_reproducer(source, cause, tmp_path):
    program, cache = write(tmp_path, source), {"TMPDIR": str(tmp_path)}
    if python(tmp_path, program, env=cache).stdout != "False\n":
        pytest.skip("this MLX builds the right kernel")

    _, report = bisect(tmp_path, "--verify", "--repro", "out", program, env=cache)

    assert (report["kernel"]["cause"], report["compile_only"]) == (cause, True)
    assert (report["origin"]["kind"], report["fixes"][0]["verdict"]) == ("wrong", "cures")
    assert python(tmp_path, report["repro"]).returncode == 1


@pytest.mark.slow
@needs_mlx("0.29.3", "a biased nn.Linear in half precision")
@pytest.mark.skipif(
    mx.ones(4096, mx.bfloat16).sum().item() < 4096, reason="this MLX's own sums stall"
)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.stem)
def test_a_program_gets_its_marked_answer(program, tmp_path):
    lines = enumerate(program.read_text().splitlines(), 1)
    marked = [number for number, line in lines if "# ORIGIN" in line]
    assert bool(marked) != program.name.startswith("healthy_")

    done, report = bisect(tmp_path, "--verify", program)

    assert done.returncode == len(marked) and "Warning" not in done.stderr, done.stderr
    stack = report["origin"]["stack"] if marked else []
    assert [frame["line"] for frame in stack if frame["file"] == str(program)][-1:] == marked
