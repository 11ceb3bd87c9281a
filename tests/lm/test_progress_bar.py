"""The report as a terminal shows it: in colour, and beside a live progress bar."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest
from lm import commands
from support import PROGRESS, bisect, environment, write

CONTROL = re.compile(r"(\x1b\[[?\d;]*[A-Za-z]|\r|\n)")


def screen_after(output):
    """The lines that are left once each erasure and cursor move has acted."""
    lines, row, column = [""], 0, 0
    for part in CONTROL.split(output):
        if part == "\n":
            row += 1
            lines += [""] * (row == len(lines))
        elif part == "\r":
            column = 0
        elif part == "\x1b[2K":
            lines[row] = ""
        elif part == "\x1b[1A":
            row -= 1
        elif not part.startswith("\x1b"):
            line = lines[row].ljust(column)
            lines[row] = line[:column] + part + line[column + len(part) :]
            column += len(part)
    return [line.rstrip() for line in lines]


def bisect_in_a_terminal(folder, *words, **changes):
    """The exit status, and all that was written."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "mlxnan", "bisect", *map(str, words)]
    env = environment({"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": ""} | changes)
    with subprocess.Popen(command, cwd=folder, env=env, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        output = b""
        with suppress(OSError):  # how Linux tells that the other end has closed
            while chunk := os.read(ours, 1 << 16):
                output += chunk
    os.close(ours)
    return process.returncode, output.decode()


def shows_whole(screen, report):
    screen, lines = (
        [line for line in part if not PROGRESS.fullmatch(line)]
        for part in (screen, report.strip().splitlines())
    )
    return any(screen[i : i + len(lines)] == lines for i in range(len(screen)))


def test_the_report_stays_whole_above_a_bar_of_two_lines(tmp_path):
    script = write(
        tmp_path,
        """
        import mlx.core as mx
        from rich.progress import Progress

        with Progress(refresh_per_second=2000) as bars:
            bars.add_task("train"), bars.add_task("validate")
            print(mx.log(mx.array(-1.0)))
        """,
    )
    status, output = bisect_in_a_terminal(tmp_path, script)

    screen, piped = screen_after(output), bisect(tmp_path, script)[0].stderr
    assert status == 1 and shows_whole(screen, piped), "\n".join(screen)
    assert sum(line.startswith("train") for line in screen) == 1
    assert "\x1b" not in piped and max(map(len, piped.splitlines())) <= 80


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_only_on_a_terminal_that_wants_it(tmp_path, no_color):
    script = write(tmp_path, "import mlx.core as mx\nprint(mx.log(mx.array(-1.0)))")
    status, output = bisect_in_a_terminal(tmp_path, "--budget", 0, script, NO_COLOR=no_color)
    assert (status, "31m" in output) == (1, not no_color)


@pytest.mark.slow
def test_the_report_stays_whole_above_the_bar_of_lora(tmp_path):
    pytest.importorskip("mlx_lm")
    texts = [*commands.TEXTS[:3], "t20 t49"]
    words = "-m", "mlx_lm", *commands.lora(tmp_path, texts=texts, more_words=2)

    status, output = bisect_in_a_terminal(tmp_path, *words)

    screen, report = screen_after(output), bisect(tmp_path, *words)[0].stderr
    assert status == 1
    assert shows_whole(screen, report[report.index("index 49") :]), "\n".join(screen)
