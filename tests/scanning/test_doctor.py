import re
import tempfile
from pathlib import Path

import mlx.core as mx

from mlxnan.checks import SelfCheck, scan_path
from mlxnan.cli import doctor, main


def test_it_prints_what_a_bug_report_needs(capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    rows = dict(re.split(r"  +", line, maxsplit=1) for line in text.splitlines())
    assert {"mlxnan", "mlx-lm", "numpy", "Python", "OS", "device"} < set(rows)
    assert (rows["MLX"], rows["scan path"]) == (mx.__version__, scan_path())
    assert rows["self-check"].startswith("passed")
    assert re.match(r"\d+\.\d\dx: mlxnan.compile", rows["overhead"])
    assert "/" not in text


def test_a_failed_self_check_is_status_2_and_names_no_user_path(capsys):
    problem = f"raised in {Path.home()}/env/a.h and {tempfile.gettempdir()}/b.h"
    assert doctor.report_self_check(SelfCheck("metal", "plain", 32, (problem,))) == 2
    assert capsys.readouterr().out.splitlines() == [
        "self-check  FAILED, metal against plain: 31 of 32 cases agree",
        "  raised in ~/env/a.h and $TMPDIR/b.h",
    ]
