"""`pytest --mlxnan`: each test is a `watch` block, and one recording lasts through all of them.

So what a module or a fixture builds or compiles is seen, and the heap is searched only once.
"""

import sys
import traceback
from collections.abc import Generator
from contextlib import ExitStack
from types import FrameType

import pytest

from mlxnan.core.source import Frame, frames, module_of
from mlxnan.diagnose.fault import Fault
from mlxnan.monitor.output import rendered, text_of
from mlxnan.monitor.policy import Folder, NonFiniteError, Policy
from mlxnan.monitor.watch import Watcher
from mlxnan.record.state import setting
from mlxnan.report.report import Report
from mlxnan.report.words import location

Wrapper = Generator[None, None, None]
_OUTCOMES = pytest.fail.Exception, pytest.skip.Exception


class _TestPolicy(Policy):
    """Raises, and keeps the first report in case the test catches the error."""

    def __init__(self, capture: Folder) -> None:
        super().__init__("raise", capture, strict=True)
        self.on_origin = None
        self.report: Report | None = None

    def act(self, report: Report, fault: Fault) -> None:
        self.report = self.report or report
        # pytest prints the operands of a failed assertion, and would show our error in their place.
        if not any(module_of(frame).endswith(".saferepr") for frame in frames(sys._getframe())):
            super().act(report, fault)


class WatchedTests:
    """The hooks."""

    def __init__(self, capture: Folder) -> None:
        self._policy = _TestPolicy(capture)
        self._watcher = Watcher(self._policy)
        self._recording = ExitStack()

    def pytest_collectstart(self) -> None:
        """Start to record. The controller of xdist collects nothing, and so never does."""
        if not self._watcher.is_recording:
            self._recording.enter_context(self._watcher.recording())

    def pytest_unconfigure(self) -> None:
        self._recording.close()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        self._watcher.start_run()
        return (yield from self._watched(item, sys._getframe(1), is_the_test=False))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        return (yield from self._watched(item, sys._getframe(1), is_the_test=True))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Wrapper:
        return (yield from self._watched(item, sys._getframe(1), is_the_test=False))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Show a fault that `unittest` has caught and filed as an error of its own."""
        outcome = yield
        report, self._policy.report = self._policy.report, None
        is_expected = hasattr(outcome, "wasxfail")
        if report and not is_expected and _text(report, item) not in outcome.longreprtext:
            outcome.outcome, outcome.longrepr = "failed", _text(report, item)
        return outcome

    def _watched(self, item: pytest.Item, caller: FrameType, is_the_test: bool) -> Wrapper:
        """Watch one phase. A fixture's suspect values are for its tests to deal with."""
        if item.get_closest_marker("no_mlxnan"):
            with setting(recorder=None):
                return (yield)
        error: BaseException | None = None
        try:
            with self._watcher.block(self._policy, caller, concludes=is_the_test):
                try:
                    yield
                except _OUTCOMES as outcome:  # no `Exception`, so the block would not judge
                    error = outcome
            if error is not None:
                raise error
        except (Exception, SystemExit, *_OUTCOMES) as caught:
            if self._policy.report is None:
                raise
            error = error or caught
        if (report := self._policy.report) is not None:
            pytest.fail("\n".join([_text(report, item), *_where(error, item)]), pytrace=False)


def _text(report: Report, item: pytest.Item) -> str:
    """Return the report, whole under `--verbose` as its last row promises."""
    is_verbose = item.config.getoption("verbose") > 0
    whole = rendered(lambda each: each.text(verbose=True), report) if is_verbose else None
    return whole or text_of(report)


def _where(error: BaseException | None, item: pytest.Item) -> list[str]:
    """Return the line of the test at which it stopped, and its own error if it had one."""
    while isinstance(error, NonFiniteError) and error.__context__ is not None:
        error = error.__context__
    entries = traceback.extract_tb(error.__traceback__) if error else []
    if not (own := [entry for entry in entries if entry.filename == str(item.path)]):
        return []
    line = Frame(own[0].filename, own[0].lineno or 0, own[0].name)
    lines = ["", f"The test stopped at {location(line)}:", f"  {own[0].line}"]
    if error is not None and not isinstance(error, NonFiniteError):
        lines.append(f"  {type(error).__name__}: {error}".partition("\n")[0])
    return lines
