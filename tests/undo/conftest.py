import pytest

from mlxnan.monitor import last_calls


@pytest.fixture
def capfd(capfd):
    """A guard of an earlier test lists its skips when it is collected, which may be at any time."""
    last_calls._finish_all()
    capfd.readouterr()
    return capfd
