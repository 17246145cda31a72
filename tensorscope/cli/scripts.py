"""Runs a script as `python` would, inside a watch."""

import builtins
import os
import runpy
import sys
from argparse import Namespace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from tensorscope.cli.script_watch import ScriptWatch
from tensorscope.errors import MissingFileError, UsageError
from tensorscope.record.file.container import file_path
from tensorscope.tracing.sites import is_machinery


class Script:
    """A script or module to run under a watch. Bad arguments are refused before `run`."""

    def __init__(self, options: Namespace) -> None:
        argv = self._argv = options.words
        self._file = None if options.module else os.path.abspath(os.path.expanduser(argv[0]))
        self._source = b"" if self._file is None else _read(self._file, argv[0])
        name, out = os.path.basename(argv[0]), file_path(options.out)
        self._watch = ScriptWatch(name, out, not options.keep_going, options.keep_batch)

    def run(self) -> None:
        """An exception goes on to the interpreter, which knows how to print it and to exit."""
        try:
            with self._watch.undo:
                self._watch.start()
                self._execute()
        except BaseException:
            _leave_out_our_frames()
            raise
        finally:
            self._watch.sum_up()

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
