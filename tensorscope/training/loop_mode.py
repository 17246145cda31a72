"""Sees the events of a training loop that has not been changed for it.

A function mode sees the ops between modules, such as the loss and `backward`. It is off the stack
inside modules and optimizers, where nearly all ops are, so those run exactly as they do unwatched.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from tensorscope.torch_compat.internals import function_modes, set_function_modes
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.patches import hold_for_loop, running, watching_loop
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.ops import Op, identify

AnyCallable = Callable[..., Any]

# `zero_grad` and logging use these on every parameter, and no loss can come of them.
_GRAD, _DATA = (vars(torch.Tensor.__base__)[name] for name in ("grad", "data"))
_IGNORED = {_GRAD.__get__, _GRAD.__set__, _DATA.__get__}


class LoopListener(Protocol):
    """Receives a loop's events. Nothing that it does is seen as part of the loop."""

    def call(
        self, module: torch.nn.Module, arguments: Arguments, original: AnyCallable, frame: FrameType
    ) -> Any: ...

    def op(self, op: Op, func: AnyCallable, arguments: Arguments, frame: FrameType) -> Any: ...

    def tap(self, name: str, tensor: Any) -> Any: ...

    def scaled(self, loss: Any, result: Any) -> None: ...

    def step(self, optimizer: Optimizer, scaler: GradScaler | None, again: bool = False) -> None:
        """The optimizer is about to use the gradients, or the scaler has kept it from them."""


class LoopMode(TorchFunctionMode):
    """Reports its thread's calls and steps to a listener, from `start` until the stack closes."""

    def __init__(self, listener: LoopListener) -> None:
        self._listener = listener
        self._height = 0  # its place on the stack, beneath the modes that the loop enters later
        self._stepping: Optimizer | None = None  # a subclass's `step` may call its parent's
        self._scaler: GradScaler | None = None  # until its `step` has reached the optimizer

    def start(self, undo: UndoStack) -> None:
        self._height = len(function_modes())
        hold_for_loop(self, undo)
        undo.callback(self._hide)
        self._show()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if watching_loop() is not self or func in _IGNORED or (op := identify(func)).query:
            return func(*args, **kwargs)
        try:
            running.loop = None
            return self._listener.op(op, func, (args, kwargs), sys._getframe(1))
        finally:
            running.loop = self

    def call(self, module: torch.nn.Module, arguments: Arguments, original: AnyCallable) -> Any:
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

    def scale(self, scaler: GradScaler, original: AnyCallable, outputs: Any) -> Any:
        result = original(scaler, outputs)
        self._listener.scaled(outputs, result)
        return result

    def scaler_step(self, scaler: GradScaler, optimizer: Optimizer, step: AnyCallable) -> Any:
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

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        if watching_loop() is not self or optimizer is self._stepping:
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
        running.loop, self._stepping = self, optimizer

    def after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if watching_loop() is self:
            self._return()

    def _leave(self) -> None:
        running.loop = None
        self._hide()

    def _return(self) -> None:
        running.loop, self._stepping = self, None
        self._show()

    def _hide(self) -> None:
        set_function_modes([mode for mode in function_modes() if mode is not self])

    def _show(self) -> None:
        modes = [mode for mode in function_modes() if mode is not self]
        set_function_modes([*modes[: self._height], self, *modes[self._height :]])
