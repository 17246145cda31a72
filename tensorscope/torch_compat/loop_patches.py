"""The patches by which a watch sees what a training loop does besides calling its modules."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from tensorscope.torch_compat import internals
from tensorscope.torch_compat.patches import Function, watching_loop
from tensorscope.torch_compat.patching import Patch
from tensorscope.torch_compat.undo import UndoStack


class _ThreadHandler(threading.local):
    handler: Function | None = None


class Interception:
    """One of torch's functions, whose calls on a watched thread go to a handler.

    The handler gets the original and then the call's arguments. It is asked only for the loop's own
    calls, unless `anywhere` adds those inside modules.
    """

    def __init__(self, owner: Callable[[], Any], name: str, anywhere: bool = False) -> None:
        self._owner, self._name, self._anywhere = owner, name, anywhere
        self._thread = _ThreadHandler()
        self._patch = Patch(owner, name, self._wrap)

    def hold(self, undo: UndoStack, handler: Function) -> None:
        undo.callback(setattr, self._thread, "handler", self._thread.handler)
        self._thread.handler = handler
        self._patch.hold(undo)

    def _wrap(self, original: Function) -> Function:
        @functools.wraps(original)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not (self._anywhere or watching_loop()):
                return original(*args, **kwargs)
            if (handler := self._thread.handler) is None:
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        return intercepted


class _ScalerInterception(Interception):
    """Also of the subclasses that override the method, among them those defined meanwhile."""

    def __init__(self, name: str) -> None:
        super().__init__(lambda: GradScaler, name)
        self._overrides: dict[type, Patch] = {}

    def hold(self, undo: UndoStack, handler: Function) -> None:
        super().hold(undo, handler)
        undo.callback(self._release, undo)
        undo.callback(_on_subclass.pop, (self, undo), None)
        _on_subclass[self, undo] = lambda kind: self._acquire(kind, undo)
        _NEW_SCALERS.hold(undo)
        for kind in subclasses(GradScaler):
            self._acquire(kind, undo)

    def _acquire(self, kind: type, user: object) -> None:
        if self._name in vars(kind):
            patch = Patch(lambda: kind, self._name, self._wrap)
            self._overrides.setdefault(kind, patch).acquire(user)

    def _release(self, user: object) -> None:
        for patch in list(self._overrides.values()):
            patch.release(user)


class _Decorated:
    """The function inside a decorator, as an attribute. Replacing that reaches the callers that
    have imported the decorated one by name."""

    def __init__(self, decorated: Any) -> None:
        (cell,) = decorated.__closure__
        vars(self).update(cell=cell, function=cell.cell_contents)

    def __setattr__(self, name: str, function: Function) -> None:
        vars(self)[name] = vars(self)["cell"].cell_contents = function


def subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(kind)
    for subclass in direct:
        yield subclass
        yield from subclasses(subclass)


def hold_step_hooks(undo: UndoStack, before: Function, after: Function) -> None:
    """Round the `step` of every optimizer, on every thread."""
    undo.callback(internals.remove_optimizer_hooks, before, after)
    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def remove_function_mode(mode: TorchFunctionMode) -> None:
    """Take it off this thread's stack, if it is there."""
    if height := torch._C._len_torch_function_stack():
        if torch._C._get_function_stack_at(height - 1) is mode:
            torch._C._pop_torch_function_stack()
        else:
            internals.set_function_modes([x for x in internals.function_modes() if x is not mode])


def insert_function_mode(mode: TorchFunctionMode, place: int) -> None:
    """Put it on the stack above that many others, unless it is there."""
    if torch._C._len_torch_function_stack() == 0:
        torch._C._push_on_torch_function_stack(mode)
    else:
        modes = [x for x in internals.function_modes() if x is not mode]
        internals.set_function_modes([*modes[:place], mode, *modes[place:]])


def pending_scale(scaler: GradScaler, optimizer: Optimizer) -> torch.Tensor | None:
    """What this optimizer's gradients are still multiplied by; None once they are unscaled."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return scaler._scale if state is None or state["stage"] is OptState.READY else None


def hold_compile_events(undo: UndoStack, on_compiled_code: Callable[[], None]) -> None:
    """Call that whenever this thread is about to compile something, or to run compiled code."""

    def compile(original: Function, *args: Any, **kwargs: Any) -> Any:
        on_compiled_code()
        return original(*args, **kwargs)

    def enter(original: Function, callback: object) -> Any:
        if callback not in (None, False):  # which are for code that must not be compiled
            on_compiled_code()
        return original(callback)

    if internals.has_compiler():
        _ENTER_COMPILED.hold(undo, enter)
    else:
        _COMPILE.hold(undo, compile)


def _announcing_subclasses(original: Any) -> Any:
    def __init_subclass__(kind: type, /, **kwargs: Any) -> None:
        original.__get__(None, kind)(**kwargs)
        for announce in list(_on_subclass.values()):
            announce(kind)

    return classmethod(__init_subclass__)


_on_subclass: dict[object, Callable[[type], None]] = {}
_NEW_SCALERS = Patch(lambda: GradScaler, "__init_subclass__", _announcing_subclasses)
_ENTER_COMPILED = Interception(internals.eval_frame, "_callback_from_stance", anywhere=True)
_COMPILE = Interception(lambda: torch, "compile", anywhere=True)

# Every step of an optimizer marks itself for the profiler with these.
PROFILER_OPS = frozenset(
    [
        torch.ops.profiler._record_function_enter_new,
        torch.ops.profiler._record_function_exit._RecordFunction,
    ]
)
SCALE, SCALER_STEP = _ScalerInterception("scale"), _ScalerInterception("step")
CLIP_NORM = Interception(lambda: _Decorated(nn.utils.clip_grad_norm_), "function")
CLIP_BY_NORM = Interception(lambda: _Decorated(nn.utils.clip_grads_with_norm_), "function")
CLIP_VALUE = Interception(lambda: _Decorated(nn.utils.clip_grad_value_), "function")
OPTIMIZER_INIT = Interception(lambda: Optimizer, "__init__")
OPTIMIZER_ZERO_GRAD = Interception(lambda: Optimizer, "zero_grad")
SCHEDULER_INIT = Interception(lambda: LRScheduler, "__init__")
MODULE_ZERO_GRAD = Interception(lambda: nn.Module, "zero_grad")
MODULE_TRAIN = Interception(lambda: nn.Module, "train")
LOAD_STATE_DICT = Interception(lambda: nn.Module, "load_state_dict")
# A model is being built, or moved by `to` and its kin.
REGISTER_PARAMETER = Interception(lambda: nn.Module, "register_parameter")
CONVERT_MODULE = Interception(lambda: nn.Module, "_apply")
SWAP_TENSORS = Interception(lambda: torch.utils, "swap_tensors")
REGISTER_HOOK = [
    Interception(lambda: nn.Module, f"register_{kind}_hook", anywhere=True)
    for kind in ("forward", "forward_pre", "backward", "full_backward", "full_backward_pre")
]
