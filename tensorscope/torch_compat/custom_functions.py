"""Sees each call of a custom autograd function, which no torch function mode does.

`Function.apply` may have been bound long ago, as in `rounded = Round.apply`. Up to torch 2.13 it
finds its base's at each call. From 2.14 it is written in C++, and only the `forward` that it looks
up shows such a call.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.patching import Patch
from tensorscope.torch_compat.undo import UndoStack

# It is given the class, its arguments, the caller's modes, and a way to make the call.
Handler = Callable[[type, Arguments, Modes, Callable[[], Any]], Any]

APPLY_IS_NATIVE = not isinstance(vars(Function)["apply"], classmethod)


class _ThreadHandler(threading.local):
    handler: Handler | None = None


_thread = _ThreadHandler()


def intercept_custom_functions(handler: Handler, undo: UndoStack) -> None:
    """Until the stack closes, this thread's calls of custom functions go through `handler`."""
    undo.callback(setattr, _thread, "handler", _thread.handler)
    _thread.handler = handler
    _APPLY.hold(undo)
    for kind in set(_subclasses(Function)) if APPLY_IS_NATIVE else ():
        if isinstance(vars(kind).get("forward"), staticmethod):
            owner = weakref.ref(kind)
            patch = Patch(owner, "forward", functools.partial(_seeing_forward, owner))
            _FORWARDS.setdefault(kind, patch).hold(undo)


def _seeing_apply(original: Any) -> Any:
    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original.__get__(None, kind), *args, **kwargs)
        if _thread.handler is None:
            return call()
        return _thread.handler(kind, (args, kwargs), Modes.now(), call)

    return classmethod(apply)


def _seeing_forward(owner: Callable[[], Any], original: Any) -> Any:
    @functools.wraps(original.__func__)
    def forward(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, *args, **kwargs)
        if _thread.handler is None:
            return call()
        given = args[1:] if args and isinstance(args[0], FunctionCtx) else args
        modes = replace(Modes.now(), grad=True)  # the caller's is hidden by now
        return _thread.handler(owner(), (given, kwargs), modes, call)

    return staticmethod(forward)


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


_APPLY = Patch(lambda: Function if APPLY_IS_NATIVE else Function.__base__, "apply", _seeing_apply)
_FORWARDS: weakref.WeakKeyDictionary[type, Patch] = weakref.WeakKeyDictionary()
