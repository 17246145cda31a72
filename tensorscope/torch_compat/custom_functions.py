"""Sees each call of a custom autograd function, which no torch function mode does."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from tensorscope.torch_compat.global_state import Modes
from tensorscope.tracing.observer import Arguments

# It is given the class, its arguments, the caller's modes, and a way to go on.
Handler = Callable[[type, Arguments, Modes, Callable[[], Any]], Any]

_PATCHING = threading.RLock()


@contextmanager
def intercept_custom_functions(handler: Handler) -> Iterator[None]:
    """`Function.apply` may have been bound long ago, as in `rounded = Round.apply`.

    Up to torch 2.13 it finds its base's at each call. From 2.14 it is written in C++, and only the
    `forward` that it looks up shows such a call.
    """
    is_native = not isinstance(vars(Function)["apply"], classmethod)
    owner: Any = Function if is_native else Function.__base__
    original = next(vars(x)["apply"] for x in owner.__mro__ if "apply" in vars(x))

    def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(original.__get__(None, kind), *args, **kwargs)
        return handler(kind, (args, kwargs), Modes.now(), proceed)

    with _PATCHING, ExitStack() as undo:
        _swap(undo, owner, "apply", classmethod(apply))
        for kind in set(_subclasses(Function)) if is_native else ():
            if isinstance(vars(kind).get("forward"), staticmethod):
                _swap(undo, kind, "forward", staticmethod(_intercepted_forward(kind, handler)))
        yield


def _intercepted_forward(kind: Any, handler: Handler) -> Callable[..., Any]:
    forward = kind.forward

    @functools.wraps(forward)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        given = args[1:] if args and isinstance(args[0], FunctionCtx) else args
        modes = replace(Modes.now(), grad=True)  # the caller's is hidden by now
        return handler(kind, (given, kwargs), modes, lambda: forward(*args, **kwargs))

    return intercepted


def _swap(undo: ExitStack, owner: type, name: str, member: Any) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, member)


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
