"""Runs the user's compiled code and leaves dynamo's caches as they were.

Dynamo keeps its compilations on code objects, and can drop only all of one object's at once. Each
one more counts towards the limit at which it gives a function up, and another input shape makes it
compile that size as dynamic from then on. So a run either adds nothing, or works on twins.
"""

import copy
import gc
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import torch

from tensorscope.torch_compat.dynamo_frames import (
    allow_graph_breaks,
    enter_region,
    has_compilations,
)
from tensorscope.torch_compat.internals import eval_frame
from tensorscope.torch_compat.undo import UndoStack

Function = Callable[..., Any]
# Takes the user's backend, a graph and its example inputs, and compiles the graph.
Compile = Callable[[Function, torch.fx.GraphModule, list[Any]], Function]

_regions = itertools.count(1 << 30)  # far from those of `isolate_recompiles=True`


class NotCached(BaseException):
    """Dynamo would have to compile. The model's `except Exception` cannot catch this."""


def use_only_cached(undo: UndoStack) -> None:
    """Until the stack closes, this thread raises `NotCached` where dynamo would compile."""
    dynamo = torch._dynamo

    def refusing(callback: Function) -> Function:
        def refuse(frame: Any, *args: Any, **kwargs: Any) -> Any:
            is_skipped = dynamo.trace_rules.check(frame.f_code)
            if is_skipped or not dynamo.convert_frame.has_tensor_in_frame(frame):
                return dynamo.types.ConvertFrameReturn(apply_to_code=False)
            raise NotCached

        return _with_cache_of(callback, refuse)

    _replace_callbacks(undo, refusing)


def compile_aside(
    undo: UndoStack, compile_graph: Compile | None = None, allow_breaks: bool = False
) -> None:
    """Until the stack closes, this thread compiles as if for the first time, with the user's
    backends and settings. Then all that it compiled is dropped.

    Args:
        undo: Closing it puts dynamo's state back.
        compile_graph: Takes the place of each backend, which it is given.
        allow_breaks: Whether the graph may break in spite of `fullgraph=True`.
    """
    dynamo, frames, region = torch._dynamo, torch._C._dynamo.eval_frame, next(_regions)
    users = _set_cached_code_aside(undo)
    undo.callback(_restore_counters, copy.deepcopy(dynamo.utils.counters))
    undo.callback(setattr, dynamo.pgo, "_CODE_STATE", sizes_seen := dynamo.pgo._CODE_STATE)
    dynamo.pgo._CODE_STATE = copy.deepcopy(sizes_seen)

    def aside(callback: Any) -> Function:
        convert = callback._torchdynamo_orig_backend
        backend = convert._torchdynamo_orig_backend
        wrapped = _Backend(region, eval_frame().innermost_backend(backend), backend, compile_graph)
        convert = convert._clone_with_backend(wrapped)
        if allow_breaks:
            convert = dynamo.convert_frame.convert_frame(wrapped, callback.hooks)
            allow_graph_breaks()
        own = type(callback)(convert, callback.hooks)

        def convert_frame(frame: Any, *args: Any, **kwargs: Any) -> Any:
            # A function that is made anew at each call cannot be given a twin beforehand.
            is_users = id(frame.f_code) in users
            if not is_users:
                undo.callback(frames.reset_code, frame.f_code)
            result = own(frame, *args, **kwargs)
            result.apply_to_code &= not is_users
            return result

        enter_region(region)
        return _with_cache_of(own, convert_frame)

    _replace_callbacks(undo, aside)


@dataclass(frozen=True)
class _Backend:
    """Dynamo reuses a compilation for an equal backend."""

    region: int
    identity: object
    backend: Function = field(compare=False)
    compile_graph: Compile | None = field(compare=False)

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        if self.compile_graph is None:
            return self.backend(graph, inputs)
        return self.compile_graph(self.backend, graph, inputs)


def _replace_callbacks(undo: UndoStack, replace: Callable[[Any], Function]) -> None:
    """A compiled function asks the stance, at each call, what to do with a frame not yet cached."""
    module, thread = eval_frame(), threading.get_ident()
    original, users = module._callback_from_stance, torch._dynamo.convert_frame.CatchErrorsWrapper

    def callback_from_stance(callback: Any) -> Any:
        chosen = original(callback)
        if not chosen or threading.get_ident() != thread or not isinstance(callback, users):
            return chosen
        return replace(chosen if isinstance(chosen, users) else callback)

    undo.callback(setattr, module, "_callback_from_stance", original)
    module._callback_from_stance = callback_from_stance  # type: ignore[attr-defined]


def _with_cache_of(callback: Function, replacement: Function) -> Function:
    replacement._torchdynamo_orig_backend = callback  # type: ignore[attr-defined]
    return replacement


def _set_cached_code_aside(undo: UndoStack) -> dict[int, CodeType]:
    """Gives each function with a cache a twin of its code, which has none. Returns the originals
    by their ids, since equal code objects have caches of their own."""
    seen = (x() for x in torch._dynamo.convert_frame.input_codes.seen)
    cached = {id(code): code for code in seen if code is not None and has_compilations(code)}
    twins = {key: code.replace() for key, code in cached.items()}
    for function in gc.get_referrers(*cached.values()) if cached else ():
        if type(function) is FunctionType and id(code := function.__code__) in twins:
            undo.callback(setattr, function, "__code__", code)
            function.__code__ = twins[id(code)]
    return cached


def _restore_counters(before: dict[str, Any]) -> None:
    torch._dynamo.utils.counters.clear()
    torch._dynamo.utils.counters.update(before)
