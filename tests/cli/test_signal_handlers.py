"""What a signal handler raises reaches the program, though the command catches errors like it."""

import os
import sys
from types import SimpleNamespace

from support import raised_by_a_handler

from mlxnan.captures import files
from mlxnan.cli import launch, process
from mlxnan.cli.options import Settings
from mlxnan.cli.shared_run import SharedRun


def test_while_stderr_is_looked_at(monkeypatch):
    with monkeypatch.context() as patch, raised_by_a_handler(TimeoutError) as interrupt:
        patch.setattr(sys, "__stderr__", SimpleNamespace(fileno=interrupt))
        with process.original_stderr():
            pass


def test_while_the_programs_output_is_flushed(monkeypatch):
    with monkeypatch.context() as patch, raised_by_a_handler(TimeoutError) as interrupt:
        patch.setattr(sys, "stdout", SimpleNamespace(flush=interrupt))
        process.flush()


def test_while_the_checks_start(monkeypatch):
    said = []
    monkeypatch.setattr(process, "write_stderr", said.append)
    monkeypatch.setattr(os, "register_at_fork", lambda **hooks: None)  # it cannot be undone
    with raised_by_a_handler(TimeoutError) as interrupt:
        launch._Launch(SharedRun(Settings()), interrupt)._start()
    assert said == ["mlxnan: the program is not checked: it interrupted its import of MLX\n"]


def test_while_a_capture_is_read(monkeypatch, tmp_path):
    with raised_by_a_handler(RuntimeError) as interrupt:
        monkeypatch.setattr(files, "_read", interrupt)
        files.read(tmp_path)
