"""The source of the functions that generated code calls, so that it needs no Tensorscope."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tensorscope.codegen.lines import IMPORTS, names_in
from tensorscope.errors import UsageError


@dataclass
class Preamble:
    """What stands above the model, by the name that it defines."""

    imports: dict[str, str] = field(default_factory=dict)
    definitions: dict[str, str] = field(default_factory=dict)


def preamble(names: set[str], functions: Iterable[Callable[..., Any]]) -> Preamble:
    """The imports and copied functions for code that mentions `names`."""
    result = Preamble({name: line for name, line in IMPORTS.items() if name in names})
    for function in functions:
        if function.__name__ in names:
            _copy(function, result)
    return result


def _copy(function: Callable[..., Any], into: Preamble) -> None:
    source, needs = _read(function)
    if _define(function.__name__, source, into.definitions, into):
        for name in needs:
            _provide(name, function.__globals__[name], function, into)


@functools.cache
def _read(function: Callable[..., Any]) -> tuple[str, list[str]]:
    """A function's source, and the globals that it mentions, in annotations too."""
    if not inspect.isfunction(function) or function.__closure__ or "<" in function.__name__:
        raise UsageError(f"{function!r} cannot be copied: define it with def, at the top level.")
    source = textwrap.dedent(inspect.getsource(function)).rstrip()
    tree = ast.parse(source)
    bound = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
    return source, sorted((names_in(source) - bound) & function.__globals__.keys())


def _provide(name: str, thing: Any, user: Callable[..., Any], into: Preamble) -> None:
    is_module = inspect.ismodule(thing)
    home = thing.__name__ if is_module else getattr(thing, "__module__", "")
    is_ours = home.partition(".")[0] == "tensorscope" or home == user.__module__
    is_named = getattr(thing, "__name__", None) == name
    if is_ours and is_named and inspect.isfunction(thing):
        _copy(thing, into)
    elif is_module and not is_ours:
        line = f"import {home}" if is_named else f"import {home} as {name}"
        _define(
            name, IMPORTS["nn"] if line == "import torch.nn as nn" else line, into.imports, into
        )
    elif is_named and not is_ours:
        _define(name, f"from {home} import {name}", into.imports, into)
    elif _is_literal(thing):
        _define(name, f"{name} = {thing!r}", into.definitions, into)
    else:
        raise UsageError(
            f"{user.__name__} cannot be copied, because it uses {name!r}. It may use functions, "
            "literal constants and imports under their own names."
        )


def _define(name: str, text: str, where: dict[str, str], into: Preamble) -> bool:
    """Add a definition, and tell whether it is new."""
    earlier = into.definitions.get(name) or into.imports.get(name)
    if earlier not in (None, text):
        raise UsageError(f"Copied functions use {name!r} for two things. Rename one of them.")
    where[name] = text
    return earlier is None


def _is_literal(thing: object) -> bool:
    try:
        return bool(ast.literal_eval(repr(thing)) == thing)
    except (ValueError, SyntaxError):
        return False
