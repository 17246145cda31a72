"""Shows the tracer each call of a custom autograd function, which no torch function mode sees.

`Function.apply` may have been bound long ago, as in `rounded = Round.apply`. Up to torch 2.13 it
finds its base's at each call. From 2.14 it is written in C++, and only the `forward` that it looks
up shows such a call.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.autograd import Function
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.internals import next_autograd_number
from tensorscope.torch_compat.patches import running, watching_loop
from tensorscope.torch_compat.patching import Patch
from tensorscope.torch_compat.undo import UndoStack

APPLY_IS_NATIVE = not isinstance(vars(Function)["apply"], classmethod)


def acquire(user: object) -> None:
    """Until `release`, the running tracer of each thread is shown its custom functions."""
    _APPLY.acquire(user)
    for kind in filter(is_shown, set(_subclasses(Function))) if APPLY_IS_NATIVE else ():
        if isinstance(vars(kind).get("forward"), staticmethod):
            owner = weakref.ref(kind)
            patch = Patch(owner, "forward", functools.partial(_seeing_forward, owner))
            _FORWARDS.setdefault(kind, patch).acquire(user)


def release(user: object) -> None:
    for patch in (*_FORWARDS.values(), _APPLY):
        patch.release(user)


def is_function(thing: object) -> bool:
    """Whether it is the class of a custom autograd function."""
    return isinstance(thing, type) and issubclass(thing, Function)


def is_shown(kind: type) -> bool:
    """Torch's own are the plumbing of DDP, FSDP, DTensor and hooks, which a replay may not have."""
    return kind is CheckpointFunction or not kind.__module__.startswith("torch.")


def is_checkpoint(kind: object) -> bool:
    return kind is CheckpointFunction


def backward_of(node: Any) -> Callable[..., Any]:
    """The function that differentiates the node of a custom function."""
    kind = node._forward_cls
    backward: Callable[..., Any] = kind.backward if kind.vjp is Function.vjp else kind.vjp
    return backward


def has_users_backward(node: Any) -> bool:
    """Torch makes a custom function of its own round the backward of a `custom_op`."""
    kind = node._forward_cls
    return is_shown(kind) or kind.__name__.startswith("GeneratedBackwardFor")


def wrap_backward(node: Any, wrapper: Callable[..., Any], undo: UndoStack) -> None:
    """Until the stack closes, the engine calls `wrapper(backward, *gradients)` for this node."""
    undo.callback(vars(node).pop, "apply", None)
    node.apply = functools.partial(wrapper, node.apply)


def _seeing_apply(original: Any) -> Any:
    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = original.__get__(None, kind)
        tracer = None if torch.compiler.is_dynamo_compiling() else running.tracer
        # One that is given code, as a checkpoint is, may call modules that the loop has to see.
        if (loop := watching_loop()) and is_shown(kind) and not any(map(callable, args)):
            return loop.function(kind.apply, (args, kwargs))
        if tracer is None or tracer.paused or not is_shown(kind):
            return call(*args, **kwargs)
        return tracer.run_function(kind, call, (args, kwargs), Modes.now(), next_autograd_number())

    return classmethod(apply)


def _seeing_forward(owner: Callable[[], Any], original: Any) -> Any:
    @functools.wraps(original.__func__)
    def forward(*args: Any, **kwargs: Any) -> Any:
        tracer = None if torch.compiler.is_dynamo_compiling() else running.tracer
        if tracer is None or tracer.paused:
            return original(*args, **kwargs)
        context = args[:1] if args and isinstance(args[0], FunctionCtx) else ()
        call, given = functools.partial(original, *context), args[len(context) :]
        # By now the caller's grad mode is hidden, and the node has been made.
        modes, node = replace(Modes.now(), grad=True), next_autograd_number() - 1
        return tracer.run_function(owner(), call, (given, kwargs), modes, node)

    return staticmethod(forward)


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


_APPLY = Patch(lambda: Function if APPLY_IS_NATIVE else Function.__base__, "apply", _seeing_apply)
_FORWARDS: weakref.WeakKeyDictionary[type, Patch] = weakref.WeakKeyDictionary()
