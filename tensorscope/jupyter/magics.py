"""Registers `%tensorscope` and `%%tensorscope` with IPython."""

import re
import sys
from typing import NoReturn

from IPython.core import error as ipython_errors
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand

from tensorscope.api.trace import Trace
from tensorscope.errors import LoadError, ReplayError, UsageError
from tensorscope.jupyter import (  # noqa: F401  each registers its commands
    cell_magic,
    commands,
    compare_command,
    profile_command,
    sidebar,
    stepping_commands,
)
from tensorscope.jupyter.cell import Cell
from tensorscope.jupyter.completion import complete
from tensorscope.jupyter.kernel_events import attach
from tensorscope.jupyter.registry import find_command
from tensorscope.record.notation import shortened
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
            return _run_command(line, cell) if body is None else _run_cell(line, body, cell)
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
    if name.lstrip("-") == "watch":
        _refuse("A watch wraps a cell. Start the cell with: %%tensorscope --watch")
    try:
        result = find_command(name)(rest, cell)
    except (UsageError, LoadError, ReplayError) as error:
        _refuse(str(error))
    return None if line.rstrip().endswith(";") else result


def _run_cell(text: str, body: str, cell: Cell) -> Trace | None:
    """Only a mistake in the magic's own line is refused. The body's errors are the user's."""
    try:
        line = cell_magic.read_line(text)
        watch = cell_magic.new_watch(line, cell) if "watch" in line.options else None
    except (UsageError, LoadError) as error:
        _refuse(str(error))
    if watch is None:
        return cell_magic.trace_cell(line, body, cell)
    cell_magic.watch_cell(watch, line, body, cell)
    return None


def _refuse(message: str) -> NoReturn:
    """IPython shows its own `UsageError` as one line, with no traceback."""
    raise ipython_errors.UsageError(shortened(message, 600)) from None
