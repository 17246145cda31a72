"""Opens one of torch's Python functions, so that the ops inside it become steps."""

from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

_GUARDS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


def is_composite(func: Callable[..., Any]) -> bool:
    return isinstance(func, FunctionType) and not set(_GUARDS).isdisjoint(func.__code__.co_names)


def opened(func: FunctionType) -> FunctionType:
    """A twin that does not hand itself to the tracer. The functions that it calls still do."""
    names = func.__globals__ | dict.fromkeys(_GUARDS, _never)
    twin = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    twin.__kwdefaults__ = func.__kwdefaults__
    return twin


def is_opened(frame: FrameType) -> bool:
    return frame.f_globals.get(_GUARDS[0]) is _never


def _never(*arguments: object) -> bool:
    return False
