"""Checks the arguments of `scope.hook` and `scope.expect`, and adds the hook."""

import inspect
from collections.abc import Sequence

from tensorscope.checks.expectations import Expectation
from tensorscope.errors import UsageError
from tensorscope.hooks.kept import SIDES
from tensorscope.hooks.runner import Callback, Hook
from tensorscope.record.notation import listed
from tensorscope.session.setup import Setup

Patterns = str | Sequence[str]


def add_hook(
    setup: Setup,
    pattern: Patterns,
    exclude: Patterns | None,
    on: str,
    callback: Callback | None,
    every: bool,
) -> Hook:
    _require_side(on, SIDES)
    if callback is not None:
        _require_callback(callback)
    setup.hooks.append(hook := Hook(setup.target(pattern, exclude), callback, on, every))
    return hook


def add_expectation(
    setup: Setup, pattern: Patterns, exclude: Patterns | None, on: str, expectation: Expectation
) -> Hook:
    _require_side(on, ("output", "input"))
    setup.hooks.append(hook := Hook(setup.target(pattern, exclude), None, on, False, expectation))
    return hook


def _require_side(on: str, sides: Sequence[str]) -> None:
    if on not in sides:
        raise UsageError(f"`on` is {listed(map(repr, sides), 'or')}, not {on!r}.")


def _require_callback(callback: object) -> None:
    usage = "A callback takes (name, tensor, layer_index)"
    if not callable(callback):
        raise UsageError(f"{usage}; got {callback!r}. For several patterns, pass one list.")
    try:
        inspect.signature(callback).bind("", None, 0)
    except TypeError:
        raise UsageError(f"{usage}, but this one takes {inspect.signature(callback)}.") from None
    except ValueError:  # a builtin with no signature
        return
