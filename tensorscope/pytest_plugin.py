"""`pytest --tensorscope`: a test that fails inside torch gets the finding and a saved trace.

Tests run untraced, so their outcomes are their own. A failure is traced by running it again once
its report has been made. pytest imports this file in every session, so it imports no torch.
"""

from __future__ import annotations

import hashlib
import inspect
import re
import sys
import unittest
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from tensorscope.record.commands import report_command

if TYPE_CHECKING:
    from tensorscope.session.retracing import Original, Start
    from tensorscope.session.run import Run

_MAX_NAME = 120  # characters of a test's id in its file's name


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tensorscope")
    group.addoption(
        "--tensorscope",
        action="store_true",
        help="explain each test that fails inside torch, and save its trace",
    )
    group.addoption(
        "--tensorscope-out",
        metavar="DIR",
        default="tensorscope-failures",
        help="where the traces go (default: %(default)s)",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("tensorscope"):
        config.pluginmanager.register(_Explainer(config))


class _Explainer:
    """Adds a section to the report of each failure that torch had a part in."""

    def __init__(self, config: pytest.Config) -> None:
        self._out = Path(config.getoption("tensorscope_out")).expanduser()  # as it is shown
        self._directory = config.invocation_params.dir / self._out  # wherever a test goes
        self._starts: dict[pytest.Item, Start | None] = {}  # of tests whose call has just ended

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        start = None
        with suppress(Exception):  # torch may be a mock, or its GPU lost to an earlier assert
            if sys.modules.get("torch"):
                from tensorscope.torch_compat.global_state import Modes, RngState

                start = Modes.now(), RngState.now()
        yield
        self._starts[item] = start

    # Outermost, so that it sees the outcome as xfail and unittest have left it.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        has_ended = item in self._starts  # a subtest reports while its test is still running
        start = self._starts.pop(item, None)
        if not (report.failed and call.excinfo and sys.modules.get("torch")):
            return
        try:
            original = _original(item, start) if has_ended else None
            text = self._explanation(item, call.excinfo.value, original)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # even a timeout's, which from here would end the session
            text = f"This failure could not be traced. {type(error).__name__}: {error}"
        if text and hasattr(report.longrepr, "addsection"):  # which JUnit's files show too
            report.longrepr.addsection("Tensorscope", text)
        elif text:
            report.sections.append(("Tensorscope", text))

    def _explanation(
        self, item: pytest.Item, error: BaseException, original: Original | None
    ) -> str:
        from tensorscope.api.trace import Trace
        from tensorscope.errors import ReplayError, SaveError
        from tensorscope.session.retracing import involves_torch, retraced

        run = _run_behind(error)
        if run is None and not involves_torch(error):
            return ""
        try:
            trace = Trace(run or retraced(error, item.name, original))
        except ReplayError as refusal:
            return f"This failure could not be traced. {refusal}"
        # `assert_ok` has put the report in the error already.
        report = "" if run is not None and run.error is not error else f"{trace.report()}\n\n"
        name = _file_name(item.nodeid, len(item.user_properties))  # a test can fail more than once
        try:
            path = trace.save(self._directory / name)
        except SaveError as failure:
            return f"{report}{failure}"
        item.user_properties.append(("tensorscope", str(path)))
        return f"{report}The trace is saved: {report_command(self._out / name)}"


def _run_behind(error: BaseException) -> Run | None:
    """The run of a trace that the test made itself, if the error is from that."""
    from tensorscope.api.trace import Trace, run_of
    from tensorscope.record.exceptions import traceback_entries

    for frame in (entry.tb_frame for entry in traceback_entries(error)):
        for trace in (x for x in frame.f_locals.values() if type(x) is Trace):
            is_asserting = frame.f_code is Trace.assert_ok.__code__
            if run_of(trace).finished and (is_asserting or trace.error is error):
                return run_of(trace)
    return None


def _original(item: pytest.Item, start: Start | None) -> Original | None:
    """The test as a call to make again. None if that needs pytest, or would report to it."""
    from tensorscope.session.retracing import Original

    if not isinstance(item, pytest.Function) or inspect.iscoroutinefunction(item.obj):
        return None
    fixtures = item.funcargs
    scratch = [x for x in (fixtures.get("tmp_path"),) if isinstance(x, Path)]
    if isinstance(case := item.instance, unittest.TestCase):
        return Original(_UnitTest(case, item.obj).run, {}, {}, scratch, start)
    given = {x: fixtures[x] for x in inspect.signature(item.obj).parameters if x in fixtures}
    if given.keys() & {"request", "subtests", "pytester"}:
        return None
    pytests = {name: given.pop(name) for name, x in list(given.items()) if _is_pytests(x)}
    return Original(item.obj, given, pytests, scratch, start)


def _is_pytests(fixture: object) -> bool:
    return str(type(fixture).__module__).startswith(("_pytest.", "pytest_"))


class _UnitTest:
    """unittest has torn its test down by the time of the report, so it is set up again."""

    def __init__(self, case: unittest.TestCase, method: Callable[[], object]) -> None:
        self._case, self._method = case, method

    def run(self) -> None:
        try:
            self._case.setUp()
            self._method()
        finally:
            try:
                with suppress(Exception):  # it has been reported, if it is the test's own
                    self._case.tearDown()
            finally:
                self._case.doCleanups()


def _file_name(test: str, number: int) -> str:
    """Parameters can hold any character, so the digest is what tells two tests apart."""
    digest = hashlib.sha256(f"{test} {number}".encode(errors="replace")).hexdigest()[:8]
    name = re.sub(r"\W+", "-", test.replace(".py::", "::"), flags=re.ASCII)
    return f"{name[:_MAX_NAME].strip('-')}-{digest}.tscope"
