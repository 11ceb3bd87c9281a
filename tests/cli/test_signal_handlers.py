"""What a signal handler raises reaches the program, though the command catches errors like it."""

import signal
import sys
from types import SimpleNamespace

import pytest

from mlxnan.captures import files
from mlxnan.cli import launch, process
from mlxnan.cli.options import Settings
from mlxnan.cli.shared_run import SharedRun


@pytest.fixture
def interrupting():
    """Makes a function during which a signal handler raises the given class."""
    usual = signal.getsignal(signal.SIGUSR1)

    def make(kind):
        def handler(number, frame):
            raise kind("the program's")

        signal.signal(signal.SIGUSR1, handler)
        return lambda *args: signal.raise_signal(signal.SIGUSR1)

    yield make
    signal.signal(signal.SIGUSR1, usual)


def test_while_stderr_is_looked_at(interrupting, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="the program's"):
        patch.setattr(sys, "__stderr__", SimpleNamespace(fileno=interrupting(TimeoutError)))
        with process.original_stderr():
            pass


def test_while_the_programs_output_is_flushed(interrupting, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="the program's"):
        patch.setattr(sys, "stdout", SimpleNamespace(flush=interrupting(TimeoutError)))
        process.flush()


def test_while_the_checks_start(interrupting, monkeypatch):
    said = []
    monkeypatch.setattr(process, "write_stderr", said.append)
    with pytest.raises(TimeoutError, match="the program's"):
        launch._Launch(SharedRun(Settings()), interrupting(TimeoutError))._start()
    assert said == ["mlxnan: the program is not checked: it interrupted its import of MLX\n"]


def test_while_a_capture_is_read(interrupting, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "_read", interrupting(RuntimeError))
    with pytest.raises(RuntimeError, match="the program's"):
        files.read(tmp_path)
