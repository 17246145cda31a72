"""Named points that users put inside their own forward."""

import inspect
from collections.abc import Iterable
from types import FunctionType
from typing import TypeVar

import torch

from tensorscope.errors import UsageError
from tensorscope.torch_compat.patches import running
from tensorscope.tracing.sites import is_users, nested_code

TensorT = TypeVar("TensorT")


def tap(name: str, tensor: TensorT) -> TensorT:
    """Name a tensor so that hooks can reach it.

    Args:
        name: What patterns call it, after its module's path and a colon.
        tensor: A value inside your `forward`.

    Returns:
        The tensor, or a hook's replacement.

    >>> q = ts.tap("q_after_rope", q)
    """
    if not isinstance(name, str):
        raise UsageError("ts.tap takes the name first and then the tensor.")
    if torch.compiler.is_dynamo_compiling():
        return tensor
    tracer = running.tracer
    if tracer is None and running.loop is not None:
        return running.loop.tap(name, tensor)  # type: ignore[no-any-return]
    if tracer is None or tracer.paused:
        return tensor
    return tracer.tap(name, tensor)  # type: ignore[arg-type, return-value]


def possible_taps(modules: Iterable[torch.nn.Module]) -> set[str]:
    """Strings that the model might use as tap names; empty if its code never calls `tap`.

    This lets a bare tap name through as a pattern while a mistyped module name is refused.
    """
    names: set[str] = set()
    by_class: dict[type, set[str] | None] = {}
    for module in modules:
        kind = type(module)
        if kind not in by_class:
            by_class[kind] = _strings_near_taps(kind)
        if (strings := by_class[kind]) is not None:
            names |= strings | {x for x in vars(module).values() if isinstance(x, str)}
    return names - {""}


def _strings_near_taps(kind: type) -> set[str] | None:
    functions = [member for base in kind.__mro__ for member in vars(base).values()]
    strings: set[str] = set()
    seen, taps = set(), False
    for member in functions:  # grows as the functions that they call are found
        function = (
            getattr(member, "__func__", member) if isinstance(member, staticmethod) else member
        )
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if (inner := inspect.unwrap(function)) is not function:
            functions.append(inner)
        if is_users(function.__code__.co_filename):
            for code in nested_code(function.__code__):
                used = [function.__globals__.get(name) for name in code.co_names]
                taps |= "tap" in code.co_names or any(member is tap for member in used)
                strings.update(x for x in code.co_consts if isinstance(x, str) and len(x) < 100)
                functions += used
    return strings if taps else None
