"""The pytest option `--gpu`, which runs the tests and their children on the simulated GPU."""

import os
import runpy

import pytest
from gpu import simulator


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on the simulated GPU of tests/gpu")


def pytest_load_initial_conftests(early_config):
    """Install the simulator before any conftest.py imports MLX."""
    if early_config.known_args_namespace.gpu and not os.environ.get("SIMULATED_GPU"):
        if reason := simulator.why_unavailable():
            raise pytest.UsageError(reason)
        os.environ.update(simulator.variables())
        runpy.run_path(str(simulator.HERE / "startup" / "sitecustomize.py"))


@pytest.fixture(autouse=True)
def float64_refusals(request, tmp_path_factory, monkeypatch):
    """Fail a test in which the simulated GPU refused float64, even if the error was caught."""
    log = tmp_path_factory.getbasetemp() / "refusals"
    log.unlink(missing_ok=True)
    monkeypatch.setenv("SIMULATED_GPU_REFUSALS", str(log))
    yield log
    if log.exists() and not request.node.get_closest_marker("float64_refused"):
        pytest.fail("a float64 op ran on a GPU stream, in this process or a child", pytrace=False)
