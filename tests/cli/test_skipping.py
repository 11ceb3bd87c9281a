"""`bisect --on-nan skip` lets an unchanged program finish, or says why it cannot."""

import pytest
from support import bisect, python, write

TRAINING = """
import sys
import mlx.core as mx

w = mx.ones(2)
for x in map(mx.array, map(float, sys.argv[1:])):
    w = 0.9 * w - 0.1 * mx.grad(lambda w, x: mx.sqrt(w * w * x).sum())(w, x)
    mx.eval(w)
print(w.tolist())
"""


def test_the_run_ends_as_without_the_bad_steps_and_lists_them(tmp_path):
    script = write(tmp_path, TRAINING)
    done, report = bisect(tmp_path, "--on-nan", "skip", script, 1, -2, 3, -4)
    assert (done.returncode, done.stdout) == (1, python(tmp_path, script, 1, 3).stdout)
    assert done.stderr.count("Why ") == 1 and "Skipped Step 2," in done.stderr
    assert done.stderr.endswith(
        "4 steps: 2 and 4\nmlxnan:   step 2: x = -2\nmlxnan:   step 4: x = -4\n"
    )
    skips = [(each["step"], each["batch"][0]["values"]) for each in report["skipped"]["steps"]]
    assert skips == [(2, [-2]), (4, [-4])] and report["origin"]["op"] == "sqrt"


@pytest.mark.slow
def test_a_run_that_only_skips_is_stopped(tmp_path):
    done, report = bisect(tmp_path, "--on-nan", "skip", write(tmp_path, TRAINING), *[-1] * 30)
    assert (done.returncode, done.stdout) == (1, "")
    assert "25 steps in a row" in report["notes"][-1] and "25 steps in a row" in done.stderr
