import compileall
import gc
import math
import signal
import warnings
from pathlib import Path

import mlx.core as mx
import pytest

from mlxnan import compat
from mlxnan.core import progress
from mlxnan.patch import install
from mlxnan.patch.known_holders import KnownHolders
from mlxnan.record import patch

# A shell makes its background jobs ignore Ctrl-C, which the programs that we interrupt inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Under PYTHONDONTWRITEBYTECODE, each of several hundred children would compile the package again.
compileall.compile_dir(Path(__file__).parents[1] / "mlxnan", quiet=2)


@pytest.fixture(scope="session", autouse=True)
def parameters_are_remembered():
    """Spare each recording a search of the heap for the MLX functions among tests' parameters.

    mlxnan will not remember a list or a dict that it might keep alive. These live on anyway.
    """
    functions = [vars(owner)[attribute] for _, owner, attribute in install.callables()]
    holders = gc.get_referrers(*(each for each in functions if type(each) is type(mx.eval)))
    holders += gc.get_referrers(*(each for each in holders if type(each) is tuple))
    functions.clear()
    lasting, is_small = set(map(id, holders)), KnownHolders._is_small
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(
            KnownHolders, "_is_small", lambda *a, **k: id(a[1]) in lasting or is_small(*a, **k)
        )
        yield


@pytest.fixture
def uncompiled():
    """For tests of what does not depend on fusion: each new fused kernel takes a second."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture(autouse=True)
def no_failure_of_our_own(monkeypatch):
    """mlxnan goes on after a fault of its own, and only shows a warning. No test may hide one."""
    shown = []
    monkeypatch.setattr(warnings, "showwarning", lambda text, *a, **k: shown.append(str(text)))
    yield
    assert not [text for text in shown if text.startswith("mlxnan: ")]


@pytest.fixture(autouse=True)
def no_leftovers():
    """A block's lazy arrays keep MLX patched, and may live on in a test's traceback."""
    yield
    patch.drop_leftovers()


@pytest.fixture(autouse=True)
def no_progress_lines(monkeypatch):
    """Whether one appears depends on the machine's load."""
    monkeypatch.setattr(progress, "QUIET_SECONDS", math.inf)


@pytest.fixture
def allow_only(monkeypatch):
    """Sets the limit so many bytes above what is in use, and returns it."""

    def set_limit(size):
        gc.collect()  # or what an earlier test left would make room later
        limit = mx.get_active_memory() + size
        monkeypatch.setattr(compat, "memory_limit", lambda: limit)
        mx.reset_peak_memory()
        return limit

    return set_limit
