"""The commands that step through a forward pass."""

from tensorscope.api.breakpoint import Breakpoint
from tensorscope.api.debugger import Debugger
from tensorscope.errors import UsageError
from tensorscope.jupyter.cell import Cell
from tensorscope.jupyter.commands import current_scope
from tensorscope.jupyter.current import current
from tensorscope.jupyter.history import history
from tensorscope.jupyter.options import CommandLine, unquoted
from tensorscope.jupyter.registry import command
from tensorscope.stepping.breakpoints import NONFINITE
from tensorscope.views.reports.parts import PlainText


@command("debug ARGUMENTS")
def debug(line: CommandLine, cell: Cell) -> Debugger:
    """Start a call, and pause it after its first op."""
    return cell.call(current_scope().debug, line.words[0])


@command("step [COUNT] [--into]")
def step(line: CommandLine, cell: Cell) -> Debugger:
    """Run one op, or several. With --into, open the op that just ran."""
    debugger, count = _debugger(), _number(line.words[0]) if line.words else 1
    if "into" in line.options:
        return _static(debugger.into())
    return _static(debugger if debugger.done else debugger.goto(debugger.position + count))


@command("next")
def next_(line: CommandLine, cell: Cell) -> Debugger:
    """Run over the next module."""
    return _static(_debugger().next())


@command("out")
def out(line: CommandLine, cell: Cell) -> Debugger:
    """Run to the end of this module."""
    return _static(_debugger().out())


@command("back [COUNT]")
def back(line: CommandLine, cell: Cell) -> Debugger:
    """Go back one op, or several."""
    debugger, count = _debugger(), _number(line.words[0]) if line.words else 1
    return _static(debugger.goto(max(debugger.position - count, 0)))


@command("continue [--back]")
def continue_(line: CommandLine, cell: Cell) -> Debugger:
    """Run to the next breakpoint, or back to the previous one."""
    return _static(_debugger().resume(backwards="back" in line.options))


@command(
    "break [PATTERN...] [--when F|nonfinite] [--hit N] [--entry] [--exclude PATTERN] "
    "[--disable N] [--enable N] [--remove N]"
)
def break_(line: CommandLine, cell: Cell) -> object:
    """Set a breakpoint or change one. With nothing after it, list them."""
    debugger, when, hit = _debugger(), line.option("when"), line.option("hit")
    if line.words or when or hit:
        return debugger.break_at(
            [cell.text(word) for word in line.words] or ("*" if "entry" in line.options else "*:*"),
            when=when
            and (NONFINITE if unquoted(when) == NONFINITE else cell.evaluate(unquoted(when))),
            hit=_number(hit) if hit else None,
            on="entry" if "entry" in line.options else "return",
            exclude=[cell.text(word) for word in line.options.get("exclude", [])],
        )
    for option, enabled in (("disable", False), ("enable", True)):
        for word in line.options.get(option, []):
            _breakpoint(debugger, word).enabled = enabled
    for word in line.options.get("remove", []):
        _breakpoint(debugger, word).remove()
    return PlainText("\n".join(map(repr, debugger.breakpoints)) or "There are no breakpoints.")


@command("stop")
def stop(line: CommandLine, cell: Cell) -> Debugger:
    """Abandon the paused call."""
    return _static(_debugger().stop())


def _static(debugger: Debugger) -> Debugger:
    """The cell shows where the command left it, and unlike the live view, stays so."""
    history.shown_without_widget = debugger
    return debugger


def _debugger() -> Debugger:
    if current.debugger is None:
        raise UsageError("Nothing is being debugged. Start with: %tensorscope debug ARGUMENTS")
    return current.debugger


def _breakpoint(debugger: Debugger, word: str) -> Breakpoint:
    for point in debugger.breakpoints:
        if point.number == _number(word):
            return point
    raise UsageError(f"There is no breakpoint {word}. List them with: %tensorscope break")


def _number(word: str) -> int:
    if not word.isdecimal():
        raise UsageError(f"Expected a whole number, not {word!r}.")
    return int(word)
