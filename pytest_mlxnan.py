"""Adds `--mlxnan` to pytest. It lies outside the package, whose import would import MLX."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mlxnan")
    group.addoption("--mlxnan", action="store_true", help="fail each test in which MLX makes a NaN")
    group.addoption("--mlxnan-capture", metavar="DIR", help="save each failing step under DIR")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "no_mlxnan: do not watch this test under --mlxnan")
    if config.getoption("mlxnan"):
        from mlxnan.plugins.pytest_hooks import WatchedTests

        config.pluginmanager.register(WatchedTests(config.getoption("mlxnan_capture")))
