"""Sees the events of a training loop that has not been changed for it.

A function mode sees the ops between modules, such as the loss and `backward`. It is off the stack
inside modules and optimizers, where nearly all ops are, so those run exactly as they do unwatched.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, GeneratorType
from typing import Any, Protocol

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from tensorscope.torch_compat import custom_functions, loop_patches
from tensorscope.torch_compat.internals import function_modes
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.patches import hold_for_loop, running, watching_loop
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.ops import Op, identify

AnyCallable = Callable[..., Any]

_GET_GRAD = vars(torch.Tensor.__base__)["grad"].__get__


class LoopListener(Protocol):
    """Receives a loop's events. Nothing that it does is seen as part of the loop."""

    def call(
        self, module: nn.Module, arguments: Arguments, original: AnyCallable, frame: FrameType
    ) -> Any: ...

    def op(self, op: Op, func: AnyCallable, arguments: Arguments, frame: FrameType) -> Any: ...

    def tap(self, name: str, tensor: Any) -> Any: ...

    def queried(self, op: Op, args: Sequence[Any], result: Any) -> None:
        """The loop has read a tensor's value, as `item` does, or has set grad mode."""

    def gradient_read(self) -> None: ...

    def scaled(self, loss: Any, result: Any) -> None: ...

    def clip(self, op: str, parameters: list[torch.Tensor], limit: Any, frame: FrameType) -> None:
        """The gradients are about to be clipped."""

    def cleared(self, owner: Optimizer | nn.Module, frame: FrameType) -> None:
        """Its `zero_grad` has run."""

    def step(self, optimizer: Optimizer, scaling: "Scaling | None", again: bool) -> None:
        """The optimizer is about to use the gradients, or the scaler has kept it from them.

        `again` is for a further evaluation of one step's closure.
        """

    def stepped(self, optimizer: Optimizer) -> None: ...

    def model_changes(self) -> None:
        """A model is being built or moved."""


class Scaling:
    """A GradScaler as its `step` begins. `scale` is None if `unscale_` has been called."""

    def __init__(self, scaler: GradScaler, optimizer: Optimizer) -> None:
        self.scaler, self.scale = scaler, loop_patches.pending_scale(scaler, optimizer)
        self.skips = False  # a sharded one does for an overflow in another rank's shard too


class LoopMode(TorchFunctionMode):
    """Reports its thread's calls and steps to a listener, from `start` until the stack closes."""

    def __init__(self, listener: LoopListener) -> None:
        self._listener = listener
        self._height = 0  # its place on the stack, beneath the modes that the loop enters later
        self._stepping: Optimizer | None = None  # a subclass's `step` may call its parent's
        self._scaling: Scaling | None = None  # until the scaler's `step` has reached the optimizer

    def start(self, undo: UndoStack) -> None:
        self._height = len(function_modes())
        hold_for_loop(self, undo)
        undo.callback(custom_functions.release, self)
        custom_functions.acquire(self)
        loop_patches.hold_step_hooks(undo, self._before_step, self._after_step)
        for interception, handler in (
            (loop_patches.SCALE, self._scale),
            (loop_patches.SCALER_STEP, self._scaler_step),
            (loop_patches.CLIP_NORM, self._clip),
            (loop_patches.CLIP_BY_NORM, self._clip),
            (loop_patches.CLIP_VALUE, self._clip),
            (loop_patches.OPTIMIZER_ZERO_GRAD, self._zero_grad),
            (loop_patches.MODULE_ZERO_GRAD, self._zero_grad),
            (loop_patches.REGISTER_PARAMETER, self._change_model),
            (loop_patches.CONVERT_MODULE, self._change_model),
            (loop_patches.SWAP_TENSORS, self._change_model),
        ):
            interception.hold(undo, handler)
        undo.callback(loop_patches.remove_function_mode, self)
        self._return()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if watching_loop() is not self or func in loop_patches.PROFILER_OPS:
            return func(*args, **kwargs)
        if (op := identify(func)).query:
            result = func(*args, **kwargs)
            if op.announced:
                self._listener.queried(op, args, result)
            return result
        if func == _GET_GRAD:
            self._listener.gradient_read()
            return func(*args)
        try:
            running.loop = None
            return self._listener.op(op, func, (args, kwargs), sys._getframe(1))
        finally:
            running.loop = self

    def call(self, module: nn.Module, arguments: Arguments, original: AnyCallable) -> Any:
        return self.unseen(self._listener.call, module, arguments, original, sys._getframe(2))

    def function(self, apply: AnyCallable, arguments: Arguments) -> Any:
        """A custom autograd function between the modules, such as a fused loss, is one op."""
        return self.unseen(self._listener.op, identify(apply), apply, arguments, sys._getframe(2))

    def tap(self, name: str, tensor: Any) -> Any:
        return self.unseen(self._listener.tap, name, tensor)

    def _scale(self, original: AnyCallable, scaler: GradScaler, outputs: Any) -> Any:
        result = original(scaler, outputs)
        if scaler.is_enabled():
            self._listener.scaled(outputs, result)
        return result

    def _scaler_step(
        self, original: AnyCallable, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._scaling is not None or not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        try:
            self._scaling = Scaling(scaler, optimizer)
            loop_patches.remove_function_mode(self)
            result = original(scaler, optimizer, *args, **kwargs)
            if self._scaling is not None:
                self._scaling.skips = True
                self._leave()
                self._listener.step(optimizer, self._scaling, False)
                self._listener.stepped(optimizer)
            return result
        finally:
            self._scaling = None
            self._return()

    def _clip(
        self,
        original: AnyCallable,
        parameters: torch.Tensor | Iterable[torch.Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        frame = sys._getframe(1)

        def clip() -> Any:
            listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
            self._listener.clip(original.__name__.lstrip("_"), listed, limit, frame)
            is_spent = isinstance(parameters, GeneratorType) and not listed  # torch warns of that
            return original(parameters if is_spent else listed, *args, **kwargs)

        return self.unseen(clip)

    def _zero_grad(self, original: AnyCallable, owner: Any, *args: Any, **kwargs: Any) -> None:
        frame = sys._getframe(1)

        def zero_grad() -> None:
            original(owner, *args, **kwargs)
            self._listener.cleared(owner, frame)

        self.unseen(zero_grad)

    def _change_model(self, original: AnyCallable, /, *args: Any, **kwargs: Any) -> Any:
        self.unseen(self._listener.model_changes)
        return self.unseen(lambda: original(*args, **kwargs))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        if watching_loop() is not self or optimizer is self._stepping:
            return None
        scaling, self._scaling = self._scaling, None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._report_step(optimizer, scaling, again=False)
            return None
        evaluated = False

        def evaluate() -> Any:
            nonlocal evaluated
            self._return()
            loss = closure()
            self._report_step(optimizer, scaling, again=evaluated)
            evaluated = True
            return loss

        self._stepping = optimizer
        if len(args) > 1:
            return (args[0], evaluate, *args[2:]), kwargs
        return args, kwargs | {"closure": evaluate}

    def _report_step(self, optimizer: Optimizer, scaling: Scaling | None, again: bool) -> None:
        try:
            self._leave()
            self._listener.step(optimizer, scaling, again)
        except BaseException:
            self._return()
            raise
        running.loop, self._stepping = self, optimizer

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if watching_loop() is self:
            self.unseen(self._listener.stepped, optimizer)

    def unseen(self, function: AnyCallable, /, *args: Any) -> Any:
        """Call it as no part of the loop."""
        try:
            self._leave()
            return function(*args)
        finally:
            self._return()

    def _leave(self) -> None:
        running.loop = None
        loop_patches.remove_function_mode(self)

    def _return(self) -> None:
        running.loop, self._stepping = self, None
        loop_patches.insert_function_mode(self, self._height)
