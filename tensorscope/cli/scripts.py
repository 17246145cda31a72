"""Runs a script as `python` would, inside a watch."""

import builtins
import os
import runpy
import shlex
import sys
from argparse import Namespace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from tensorscope.cli.console import say
from tensorscope.errors import MissingFileError, UsageError
from tensorscope.loading.sources import Loaded
from tensorscope.record.file.container import file_path, require_writable
from tensorscope.record.notation import counted
from tensorscope.session.setup import Setup
from tensorscope.session.watching import WatchSession
from tensorscope.tracing.sites import is_machinery
from tensorscope.training.incidents import Incident
from tensorscope.views.reports.findings import FindingList


class Script:
    """A script or module to run under a watch. Bad arguments are refused before `run`."""

    def __init__(self, options: Namespace) -> None:
        argv = self._argv = options.words
        self._file = None if options.module else os.path.abspath(os.path.expanduser(argv[0]))
        self._source = b"" if self._file is None else _read(self._file, argv[0])
        self._watch = _ScriptWatch(
            os.path.basename(argv[0]), file_path(options.out), not options.keep_going
        )

    def run(self) -> None:
        """An exception goes on to the interpreter, which knows how to print it and to exit."""
        try:
            with self._watch.undo:
                self._watch.start()
                self._execute()
        except BaseException:
            _leave_out_our_frames()
            raise

    def _execute(self) -> None:
        # It stays in place afterwards: threads and exit handlers may still pickle its classes.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv = list(self._argv)
        if not sys.flags.safe_path:
            sys.path[0] = (
                os.path.dirname(os.path.realpath(self._file)) if self._file else os.getcwd()
            )
        if self._file is None:
            # What `python -m` itself calls. `run_module` would put the old `__main__` back.
            runpy._run_module_as_main(self._argv[0])  # type: ignore[attr-defined]  # noqa: SLF001
            return
        loader = SourceFileLoader("__main__", self._file)
        vars(main).update(__file__=self._file, __cached__=None, __loader__=loader)
        exec(compile(self._source, self._file, "exec", dont_inherit=True), vars(main))


class _ScriptWatch(WatchSession):
    """The watch of a script, which reports to the terminal since its user has no `watch`."""

    def __init__(self, name: str, out: Path, stop: bool) -> None:
        setup = Setup(Loaded(lambda: None, name))
        super().__init__(
            setup, out.absolute(), stop, False, lambda found: FindingList(found).text()
        )
        self._out = out  # as it was typed, wherever the script goes
        require_writable(next(filter(os.path.lexists, [out, *out.absolute().parents])))

    def conclude(self, error: BaseException | None) -> None:
        if not isinstance(error, SystemExit):
            super().conclude(error)
        elif not error.code:
            super().conclude(None)
        elif error.__context__ is not None:  # Hydra prints the exception, and exits in its handler
            super().conclude(error.__context__)
            if self.failed:
                self.warn(self.failure)

    def prepare_directory(self) -> None:
        """It is made only for a failure, so that a healthy run leaves nothing behind."""

    def report(self, incident: Incident) -> None:
        # An error from before any model ran, such as a typing mistake, is left to Python.
        if incident.suspects or self.watcher.modules.calls or self.job.world_size > 1:
            super().report(incident)

    def trace_location(self) -> str:
        if self.path is None:
            return ""
        shown = Path(self._out, "" if self.job.world_size > 1 else self.path.name)
        return f" Its trace is saved: tensorscope report {shlex.quote(str(shown))}"

    def warn(self, message: str) -> None:
        sys.stderr.write(f"Tensorscope: {message}\n")

    def report_unchecked(self) -> None:
        watcher = self.watcher
        if self.failed or self.gaps or self.job.rank:  # a gap has been told already
            return
        if watcher.loop.iterations.updates:
            say(f"No failure in {counted(watcher.loop.iterations.number, 'iteration')}.")
        elif watcher.modules.calls:
            say("No exception. No optimizer stepped, so no gradient was checked.")
        else:
            say("No module was called in the main thread of this process, so nothing was checked.")


def _read(file: str, typed: str) -> bytes:
    try:
        return Path(file).read_bytes()
    except FileNotFoundError:
        raise MissingFileError(f"There is no file {typed}. For a module, use -m.") from None
    except OSError as error:
        raise UsageError(f"{typed} cannot be run: {error.strerror}.") from None


def _leave_out_our_frames() -> None:
    """The interpreter's hook is about to get a traceback that starts at the launcher."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, entry: TracebackType | None) -> None:
        while entry and not is_machinery(entry.tb_frame.f_code):
            entry = entry.tb_next
        while entry and is_machinery(entry.tb_frame.f_code):
            entry = entry.tb_next
        hook(kind, error.with_traceback(entry), entry)

    sys.excepthook = show
