"""Registers `%tensorscope` and `%%tensorscope` with IPython."""

import re
import sys
from typing import NoReturn

from IPython.core import error as ipython_errors
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from IPython.display import display

from tensorscope.api.scope import setup_of
from tensorscope.api.trace import Trace
from tensorscope.errors import LoadError, ReplayError, UsageError
from tensorscope.jupyter import commands, compare_command, sidebar, stepping_commands  # noqa: F401
from tensorscope.jupyter.cell import Cell
from tensorscope.jupyter.completion import complete
from tensorscope.jupyter.current import current
from tensorscope.jupyter.kernel_events import attach
from tensorscope.jupyter.registry import COMMANDS, find_command
from tensorscope.loading.sources import Loaded
from tensorscope.record.notation import shortened
from tensorscope.session.recording import Recording
from tensorscope.session.setup import Setup
from tensorscope.session.workspace import workspace
from tensorscope.tracing.sites import is_machinery

_HELP_FLAGS = ("-h", "--help")


@magics_class
class TensorscopeMagics(Magics):
    """The line and cell magic, as IPython registers them."""

    shell: InteractiveShell

    @no_var_expand
    @line_cell_magic
    def tensorscope(self, line: str, body: str | None = None) -> object:
        """Debug a model. `%tensorscope help` lists the commands."""
        cell = Cell(self.shell, sys._getframe(2))  # above IPython's run_line_magic
        try:
            return _run_command(line, cell) if body is None else _trace_body(line, body, cell)
        except BaseException as error:
            entry = error.__traceback__
            while entry and entry.tb_next and is_machinery(entry.tb_frame.f_code):
                entry = error.__traceback__ = entry.tb_next
            raise  # which, being bare, does not put this frame back


def register(shell: InteractiveShell) -> None:
    """Add the magics, their completion and the sidebar's comm to a shell."""
    shell.register_magics(TensorscopeMagics(shell))
    attach(shell)
    sidebar.listen()
    if complete not in shell.Completer.custom_matchers:
        shell.Completer.custom_matchers.append(complete)


def _run_command(line: str, cell: Cell) -> object:
    name, rest = re.findall(r"(?s)\s*([^\s(]*)\s*(.*)", line.rstrip("; "))[0]
    if not name or name in _HELP_FLAGS:
        name = "help"
    elif rest in _HELP_FLAGS:
        name, rest = "help", name
    try:
        result = find_command(name)(rest, cell)
    except (UsageError, LoadError, ReplayError) as error:
        _refuse(str(error))
    return None if line.rstrip().endswith(";") else result


def _trace_body(line: str, body: str, cell: Cell) -> Trace:
    name = line.partition("#")[0].strip()
    if name.partition(" ")[0] in COMMANDS:
        _refuse(f"Commands take one %, as in: %tensorscope {name}")
    if name and not name.isidentifier():
        _refuse(f"%%tensorscope takes only a name for the trace, not {name!r}.")
    statements, last = cell.compile_body(body)
    setup = setup_of(current.scope) if current.scope else Setup(Loaded(lambda: None, ""))
    recording = Recording(setup, has_body=True, expects_model=False)
    recording.run.name = "Cell"
    trace = workspace.announce(Trace(recording.run))
    if name:
        cell.variables[name] = trace
    try:
        with recording:
            exec(statements, cell.variables)
            value = eval(last, cell.variables)
    except (Exception, KeyboardInterrupt):
        display(trace)
        raise
    if value is not None and not body.rstrip().endswith(";"):
        display(value)
    return trace


def _refuse(message: str) -> NoReturn:
    """IPython shows its own `UsageError` as one line, with no traceback."""
    raise ipython_errors.UsageError(shortened(message, 600)) from None
