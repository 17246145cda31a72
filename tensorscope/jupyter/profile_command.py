"""The command that profiles a call."""

from collections.abc import Callable
from typing import Any

from tensorscope.api.profile import Profile
from tensorscope.api.scope import Scope
from tensorscope.jupyter.cell import Cell
from tensorscope.jupyter.commands import current_scope
from tensorscope.jupyter.options import CommandLine
from tensorscope.jupyter.registry import command

_OPTIONS = ("backward", "loss", "repeats")
_FLAG = "--backward"


@command("profile ARGUMENTS")
def profile(line: CommandLine, cell: Cell) -> Profile:
    """Measure time, FLOPs and memory. After the inputs: backward=True, loss=, repeats=."""
    inputs = line.words[0].strip().removeprefix(_FLAG).removesuffix(_FLAG)
    has_flag = inputs != line.words[0].strip()
    return cell.call(profile_call(current_scope(), has_flag), inputs.strip())


def profile_call(scope: Scope, backward: bool) -> Callable[..., Profile]:
    """`scope.profile`, taking the model's keyword arguments as `run` does, beside its options."""

    def profile(*args: Any, **kwargs: Any) -> Profile:
        typed = {x: kwargs.pop(x) for x in _OPTIONS if x in kwargs}
        typed.setdefault("backward", backward)
        return scope.profile(*args, kwargs=kwargs, **typed)

    return profile
