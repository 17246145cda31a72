"""The subcommands of `%tensorscope`. Each is one function with one decorator."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass

from tensorscope.errors import UsageError
from tensorscope.jupyter.cell import Cell
from tensorscope.jupyter.options import CommandLine, parse
from tensorscope.record.notation import listed, suggestion

Action = Callable[[CommandLine, Cell], object]


@dataclass(frozen=True)
class Command:
    """One subcommand: its function, and what its usage line allows."""

    action: Action
    usage: str
    operand: str  # the placeholder of its last words, or "" if it takes none
    options: dict[str, str]  # the same for each option's value

    def __call__(self, text: str, cell: Cell) -> object:
        if self.operand == "ARGUMENTS":
            return self.action(CommandLine([text]), cell)
        line = parse(text, self.options)
        if line.words and not self.operand:
            raise UsageError(f"{line.words[0]!r} is not expected. Use: %tensorscope {self.usage}")
        return self.action(line, cell)

    def help(self) -> str:
        """The usage line, and what the command does."""
        return f"%tensorscope {self.usage}\n    {inspect.getdoc(self.action)}"


COMMANDS: dict[str, Command] = {}


def command(usage: str) -> Callable[[Action], Action]:
    """The usage drives parsing, help and completion; the docstring is the rest of the help.

    `[--device DEVICE]` takes a value and `[--trust]` does not. `ARGUMENTS` is the rest of the
    line as one word, for `Cell.call`. `completion.py` knows what each placeholder can be.

    >>> @command("break PATTERN... [--when FUNCTION]")
    ... def break_(line: Line, cell: Cell) -> object: ...
    """
    name, *operands = re.findall(r"[\w-]+", usage.partition("[--")[0])
    options = dict(re.findall(r"\[--([\w-]+) ?([^\]]*)\]", usage))

    def register(action: Action) -> Action:
        COMMANDS[name] = Command(action, usage, "".join(operands[-1:]), options)
        return action

    return register


def find_command(name: str) -> Command:
    """The command of this name. Raises `UsageError`, with a near name, if there is none."""
    if name not in COMMANDS:
        advice = suggestion(name, COMMANDS) or f" Use {listed(COMMANDS, 'or', most=20)}."
        raise UsageError(f"%tensorscope has no command {name!r}.{advice}")
    return COMMANDS[name]
