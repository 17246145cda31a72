"""Sees the events of a training loop that has not been changed for it.

A function mode sees the ops between modules, such as the loss and `backward`. It is off the stack
inside modules and optimizers, where nearly all ops are, so those run exactly as they do unwatched.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Protocol

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from tensorscope.torch_compat.internals import function_modes, set_function_modes
from tensorscope.torch_compat.patches import MODULE_CALLS, Patch, running
from tensorscope.tracing.observer import Arguments
from tensorscope.tracing.ops import Op, identify

Run = Callable[..., Any]

# `zero_grad` and logging use these on every parameter, and no loss can come of them.
_OFF_THE_GRAPH = {vars(torch.Tensor.__base__)[name].__get__ for name in ("grad", "data")}


class Listener(Protocol):
    """Nothing that it does is seen as part of the loop."""

    def call(
        self, module: torch.nn.Module, arguments: Arguments, original: Run, frame: FrameType
    ) -> Any: ...

    def op(self, op: Op, func: Run, arguments: Arguments, frame: FrameType) -> Any: ...

    def tap(self, name: str, tensor: Any) -> Any: ...

    def scaled(self, loss: Any, result: Any) -> None: ...

    def step(self, optimizer: Optimizer, scaler: GradScaler | None, again: bool = False) -> None:
        """The optimizer is about to use the gradients, or the scaler has kept it from them."""


class Loop(TorchFunctionMode):
    """Tells a listener what its thread does inside `seen`."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._height = 0  # its place on the stack, beneath the modes that the loop enters later
        self._stepping: Optimizer | None = None  # a subclass's `step` may call its parent's
        self._scaler: GradScaler | None = None  # until its `step` has reached the optimizer

    @contextmanager
    def seen(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(setattr, running, "watcher", running.watcher)
            running.watcher, self._height = self, len(function_modes())
            for patch in (MODULE_CALLS, _SCALE, _SCALER_STEP):
                undo.callback(patch.release, self)
                patch.acquire(self)
            undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
            undo.enter_context(register_optimizer_step_post_hook(self._after_step))
            undo.callback(self._hide)
            self._show()
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _current() is not self or func in _OFF_THE_GRAPH or (op := identify(func)).query:
            return func(*args, **kwargs)
        try:
            running.watcher = None
            return self._listener.op(op, func, (args, kwargs), sys._getframe(1))
        finally:
            running.watcher = self

    def call(self, module: torch.nn.Module, arguments: Arguments, original: Run) -> Any:
        try:
            self._leave()
            return self._listener.call(module, arguments, original, sys._getframe(2))
        finally:
            self._return()

    def tap(self, name: str, tensor: Any) -> Any:
        try:
            self._leave()
            return self._listener.tap(name, tensor)
        finally:
            self._return()

    def scale(self, scaler: GradScaler, original: Run, outputs: Any) -> Any:
        result = original(scaler, outputs)
        self._listener.scaled(outputs, result)
        return result

    def scaler_step(self, scaler: GradScaler, optimizer: Optimizer, step: Run) -> Any:
        try:
            self._scaler = scaler
            self._hide()
            result = step()
            if self._scaler is not None:
                self._leave()
                self._listener.step(optimizer, scaler)
            return result
        finally:
            self._scaler = None
            self._return()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        if _current() is not self or optimizer is self._stepping:
            return None
        scaler, self._scaler = self._scaler, None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._report_step(optimizer, scaler, again=False)
            return None
        evaluated = False

        def evaluate() -> Any:
            nonlocal evaluated
            self._return()
            loss = closure()
            self._report_step(optimizer, scaler, again=evaluated)
            evaluated = True
            return loss

        self._stepping = optimizer
        if len(args) > 1:
            return (args[0], evaluate, *args[2:]), kwargs
        return args, kwargs | {"closure": evaluate}

    def _report_step(self, optimizer: Optimizer, scaler: GradScaler | None, again: bool) -> None:
        try:
            self._leave()
            self._listener.step(optimizer, scaler, again)
        except BaseException:
            self._return()
            raise
        running.watcher, self._stepping = self, optimizer

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _current() is self:
            self._return()

    def _leave(self) -> None:
        running.watcher = None
        self._hide()

    def _return(self) -> None:
        running.watcher, self._stepping = self, None
        self._show()

    def _hide(self) -> None:
        set_function_modes([mode for mode in function_modes() if mode is not self])

    def _show(self) -> None:
        modes = [mode for mode in function_modes() if mode is not self]
        set_function_modes([*modes[: self._height], self, *modes[self._height :]])


def _current() -> Loop | None:
    """The loop that is watching this thread, unless a trace or the compiler has taken over."""
    if torch.compiler.is_dynamo_compiling() or running.tracer is not None:
        return None
    return running.watcher if isinstance(running.watcher, Loop) else None


def _seeing_scale(original: Run) -> Run:
    def scale(scaler: GradScaler, outputs: Any) -> Any:
        loop = _current() if scaler.is_enabled() else None
        return loop.scale(scaler, original, outputs) if loop else original(scaler, outputs)

    return scale


def _seeing_step(original: Run) -> Run:
    def step(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        loop = _current() if scaler.is_enabled() else None
        run = functools.partial(original, scaler, optimizer, *args, **kwargs)
        return loop.scaler_step(scaler, optimizer, run) if loop else run()

    return step


_SCALE = Patch(GradScaler, "scale", _seeing_scale)
_SCALER_STEP = Patch(GradScaler, "step", _seeing_step)

# A DataLoader's worker is a copy of the watched thread, but it is not the loop.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(running, "watcher", None))
