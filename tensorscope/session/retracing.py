"""Gets a trace of an error that a test raised with no tracer running, by repeating it.

The whole test shows the most. Where that cannot run again or goes another way, the module call
that crashed is repeated, and failing that the line.
"""

import ast
import functools
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType, TracebackType
from typing import Any
from unittest import mock

import torch

from tensorscope.checks.catalog import UNEXPLAINED
from tensorscope.errors import ReplayError
from tensorscope.loading.sources import Loaded
from tensorscope.record.exceptions import exception_chain, message_of, traceback_entries
from tensorscope.replay.isolation import Isolation
from tensorscope.replay.side_effects import refuse_side_effects
from tensorscope.session.postmortem import is_same_error, rerun_crashed_call
from tensorscope.session.recording import Recording
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.torch_compat.global_state import Modes, RngState
from tensorscope.torch_compat.internals import module_call_in
from tensorscope.torch_compat.nesting import tensors_in
from tensorscope.torch_compat.settings import keep_settings
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.failure import release_frames
from tensorscope.tracing.sites import is_own, site_at
from tensorscope.tracing.source import expression

_TORCHS_ERRORS = (RuntimeError, IndexError, TypeError, ValueError, Warning)
_REPEATABLE = ast.Assign | ast.AugAssign | ast.Assert

Start = tuple[Modes, RngState]


@dataclass(frozen=True)
class Original:
    """The call that raised.

    Attributes:
        kwargs: Its arguments, which are put back after a rerun.
        shared: Those that belong to the test runner, which are left to it.
        scratch: Folders that the call may write to again.
        start: The global state in which it began; None if torch had not been imported yet.
    """

    function: Callable[..., object]
    kwargs: dict[str, Any]
    shared: dict[str, Any]
    scratch: Sequence[Path]
    start: Start | None


def involves_torch(error: BaseException) -> bool:
    """Whether it left a module, or torch raised it, or a library that had been given tensors.

    A failed comparison of results does not, nor does the test's own `raise`.
    """
    if not isinstance(error, Exception) or not (entries := _entries(error)):
        return False
    if any(module_call_in(entry.tb_frame) for entry in entries):
        return True
    if isinstance(error, AssertionError):
        return False
    last = entries[-1]
    if not is_own(last.tb_frame.f_code.co_filename):
        return _is_torchs(last.tb_frame.f_globals.get("__name__")) or any(
            map(_is_from_torch, last.tb_frame.f_locals.values())
        )
    node = _running(last)
    if node is None or isinstance(node, ast.Raise) or not isinstance(error, _TORCHS_ERRORS):
        return False
    return any(map(_is_from_torch, _variables(node, last).values()))


def retraced(error: BaseException, name: str, original: Original | None) -> Run:
    """A run that ends in the same error. What it changed has been put back.

    Raises:
        ReplayError: No rerun did. It says why the first did not.
    """
    unexplained, obstacles = [], []
    for rerun in _reruns(error, name, original):
        try:
            with _unnoticed(original.scratch if original else ()):
                run = rerun()
                checks = [found.check for found in run.findings()]  # it may take a replay
        except ReplayError as refusal:
            obstacles.append(str(refusal))
            continue
        if not _repeats(run, error):
            obstacles.append("It did not fail in the same way when it was run again.")
            continue
        if obstacles:
            run.record.note(f"The whole test was not traced. {obstacles[0]}")
        if checks[:1] != [UNEXPLAINED.code]:
            return run
        unexplained.append(run)
    if not unexplained:
        raise ReplayError(next(iter(obstacles), "It has no call that can be run again."))
    return unexplained[0]


def _reruns(error: BaseException, name: str, test: Original | None) -> Iterator[Callable[[], Run]]:
    if test is not None:
        call = lambda: test.function(**test.kwargs, **test.shared)  # noqa: E731
        yield functools.partial(_recorded, call, name, (test.function, test.kwargs), test.start)
    entries = _entries(error)
    if any((call_in := module_call_in(x.tb_frame)) and call_in[0] is not None for x in entries):
        yield functools.partial(rerun_crashed_call, error, "unasked")
    elif own := [x for x in entries if is_own(x.tb_frame.f_code.co_filename)]:
        yield from _line_again(own[-1], name)


def _line_again(entry: TracebackType, name: str) -> Iterator[Callable[[], Run]]:
    if isinstance(node := _running(entry), ast.expr):
        node = ast.copy_location(ast.Expr(node), node)
    elif not isinstance(node, _REPEATABLE):
        return
    code = compile(ast.Module([node], []), entry.tb_frame.f_code.co_filename, "exec")
    variables = _variables(node, entry)

    def rerun() -> Run:
        run = _recorded(lambda: exec(code, dict(variables)), name, (variables,), None)
        run.record.note("This is a rerun of only the line that raised, on the values that it had.")
        return run

    yield rerun


def _recorded(
    call: Callable[[], object], name: str, roots: Sequence[object], start: Start | None
) -> Run:
    with Isolation("unasked") as isolation:
        isolation.protect(*roots)
        if start is not None:
            modes, rng = start
            modes.enter(isolation.undo)
            rng.restore()
        recording = Recording(Setup(Loaded(call, name)), [isolation], True, expects_model=False)
        try:
            with recording:
                call()
        except BaseException as error:  # pytest's own outcomes are no `Exception`
            if error is not recording.run.error or isinstance(error, KeyboardInterrupt):
                raise
            release_frames(error)
        recording.run.findings()  # while the weights are as the run left them
    return recording.run


@contextmanager
def _unnoticed(scratch: Sequence[Path]) -> Iterator[None]:
    """The test has printed, warned and written already."""
    sink = io.StringIO()
    with (
        Isolation("unasked"),
        redirect_stdout(sink),
        redirect_stderr(sink),
        warnings.catch_warnings(record=True),
        mock.patch.dict(os.environ),
        UndoStack() as undo,
    ):
        os.environ.pop("PYTEST_CURRENT_TEST", None)  # so that a check that crashes is only a gap
        keep_settings(undo)
        refuse_side_effects(scratch, undo)
        yield


def _repeats(run: Run, error: BaseException) -> bool:
    if run.error is None or any(gap.kind == "interrupted" for gap in run.record.gaps):
        return False
    if is_same_error(run.error, error):
        return True
    # The compiler has its own words for an error, but gives the user's line in them.
    site = run.findings()[0].site.own
    is_eager = any(gap.kind == "eager" for gap in run.record.gaps)
    return is_eager and f'"{site.file}", line {site.line},' in message_of(error)


def _entries(error: BaseException) -> list[TracebackType]:
    links = exception_chain(error, explicit=True)
    return [entry for link in links for entry in traceback_entries(link)]


def _running(entry: TracebackType) -> ast.AST | None:
    return expression(site_at(entry.tb_frame, entry.tb_lineno, entry.tb_lasti))


def _variables(node: ast.AST, entry: TracebackType) -> dict[str, Any]:
    known = {**entry.tb_frame.f_globals, **entry.tb_frame.f_locals}
    return {x.id: known[x.id] for x in ast.walk(node) if isinstance(x, ast.Name) and x.id in known}


def _is_from_torch(item: object) -> bool:
    if isinstance(item, ModuleType):
        return _is_torchs(item.__name__)
    if isinstance(item, torch.nn.Module | torch.optim.Optimizer):
        return True
    if isinstance(item, FunctionType | BuiltinFunctionType | type):
        return _is_torchs(item.__module__)
    return any(True for _ in tensors_in(item))


def _is_torchs(module: object) -> bool:
    return str(module).partition(".")[0] == "torch"
