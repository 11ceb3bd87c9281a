"""Runs the program that the root process has called `os.exec*` for.

That may be a shell or another Python, which would neither show reports nor end the run. So the
root becomes a Python that starts it as a child, passes signals on, and ends as it ends.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from mlxnan.cli.startup import Hooks

_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Successor:
    """The program that `sys.argv` names: a path, and then all its arguments."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks

    def run(self) -> None:
        """Run it, and exit with its status."""
        path, *args = sys.argv[1:]
        env = self._hooks.environment(os.environ)
        child = subprocess.Popen(args, executable=os.path.abspath(path), env=env, close_fds=False)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to both
        for number in _PASSED_ON:
            signal.signal(number, lambda number, frame: os.kill(child.pid, number))
        try:
            status = child.wait()
        finally:
            with suppress(OSError):
                child.terminate()  # if the run was stopped
            child.wait()
            for number in _PASSED_ON:
                signal.signal(number, signal.SIG_DFL)
        sys.exit(status if status >= 0 else 128 - status)
