"""The patches of torch that tracing needs. Each is in place only while it is needed, and acts only
on the thread that needs it, unless it says otherwise.

Module hooks would survive `deepcopy`, break pickling and be refused by scripted modules, and
global hooks miss keyword arguments. So `nn.Module.__call__` is wrapped, as torch.fx does.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.utils.checkpoint

from tensorscope.errors import TensorscopeError
from tensorscope.record.exceptions import message_of
from tensorscope.torch_compat import internals, offloading
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.patching import Patch
from tensorscope.torch_compat.undo import UndoStack

Function = Callable[..., Any]
ThreadListener = Callable[[torch.nn.Module, Arguments], None]


class TracerEvents(Protocol):
    """What the patches tell the tracer of their thread."""

    paused: bool

    def run_call(
        self, target: Any, args: Any, kwargs: Any, module_call: Function | None
    ) -> Any: ...

    def run_function(
        self, kind: type, call: Function, arguments: Any, modes: Modes, node: int
    ) -> Any: ...

    def checkpoint_starts(self) -> Any: ...

    def tap(self, name: str, tensor: torch.Tensor) -> torch.Tensor: ...

    def at_node(self, name: str, side: str, payload: Any) -> Any: ...

    def must_unfuse(self) -> bool: ...

    def note(self, text: str) -> None: ...


class LoopCalls(Protocol):
    """What they tell the watch of their thread, while no tracer runs."""

    def call(self, module: torch.nn.Module, arguments: Arguments, original: Function) -> Any: ...

    def function(self, apply: Function, arguments: Arguments) -> Any: ...

    def tap(self, name: str, tensor: Any) -> Any: ...


class _Running(threading.local):
    tracer: TracerEvents | None = None
    loop: LoopCalls | None = None
    inlines_checkpoints = False


running = _Running()
_thread_listeners: dict[ThreadListener, int] = {}  # each with its own thread

# A DataLoader's worker is a copy of the watched thread, but it is not the loop.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(running, "loop", None))


def watching_loop() -> LoopCalls | None:
    """The watch of this thread, unless a trace or the compiler has taken over."""
    if torch.compiler.is_dynamo_compiling() or running.tracer is not None:
        return None
    return running.loop


def acquire_for_tracer(tracer: TracerEvents) -> None:
    for patch in (_MODULE_CALLS, *_TORCHSCRIPT, *_OFFLOADING * offloading.is_possible()):
        patch.acquire(tracer)
    # Compiled code would be compiled again for the tracer. Setting the stance loads the compiler.
    (_EAGER_STANCE if internals.has_compiler() else _FIRST_COMPILE).acquire(tracer)


def release_for_tracer(tracer: TracerEvents) -> None:
    for patch in (FUSED_PATHS, _FIRST_COMPILE, _EAGER_STANCE, _MODULE_CALLS, *_TORCHSCRIPT):
        patch.release(tracer)
    for patch in _OFFLOADING * offloading.is_possible():
        patch.release(tracer)


def hold_for_loop(loop: LoopCalls, undo: UndoStack) -> None:
    undo.callback(setattr, running, "loop", running.loop)
    running.loop = loop
    _MODULE_CALLS.hold(undo)


def listen_to_other_threads(listener: ThreadListener, undo: UndoStack) -> None:
    """While this thread is traced, it gets each module that an untraced one calls, on that one."""
    undo.callback(_thread_listeners.pop, listener, None)
    _thread_listeners[listener] = threading.get_ident()


def inline_reentrant_checkpoints(undo: UndoStack) -> None:
    """Checkpointed code runs as plain code, which has the same gradients and shows its nodes."""
    undo.callback(setattr, running, "inlines_checkpoints", running.inlines_checkpoints)
    running.inlines_checkpoints = True
    _CHECKPOINTS.hold(undo)


def disable_attention_fast_path(undo: UndoStack) -> None:
    """`MultiheadAttention` and the encoder layers run op by op. This holds for every thread."""
    _NO_FAST_PATH.hold(undo)


def run_compiled_code_eagerly(undo: UndoStack) -> None:
    """This holds for every thread."""
    if internals.has_compiler():
        _EAGER_STANCE.hold(undo)


def _seeing_modules(original: Function) -> Function:
    def __call__(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a watch leaves compiled code as it is
            return original(module, *args, **kwargs)
        tracer = running.tracer
        if tracer is None and running.loop is not None:
            return running.loop.call(module, (args, kwargs), original)
        if tracer is None:
            for listener, thread in _thread_listeners.copy().items():
                if thread != threading.get_ident():
                    listener(module, (args, kwargs))
        if tracer is None or tracer.paused:
            return original(module, *args, **kwargs)
        return tracer.run_call(module, args, kwargs, original)

    return __call__


def _seeing_torchscript(original: Function) -> Function:
    def __call__(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        tracer = running.tracer
        if tracer is None or tracer.paused:
            return original(script, *args, **kwargs)
        tracer.note("TorchScript shows its aten ops, but not its submodules or its source lines.")
        mode = internals.SurfaceAtenOps()  # type: ignore[no-untyped-call]
        try:
            with UndoStack() as undo:
                internals.push_dispatch_mode(mode, undo)
                return original(script, *args, **kwargs)
        except RuntimeError as error:
            if mode.error is not None and mode.error is not error:
                if isinstance(mode.error, TensorscopeError) or not isinstance(
                    mode.error, Exception
                ):
                    raise mode.error from mode.error.__cause__
                if (message := message_of(mode.error)) not in str(error):
                    error.args = (f"{str(error).rstrip()} {message}\n",)
                error.__cause__ = mode.error
            raise

    return __call__


def _ignoring_tracer(original: Callable[..., bool]) -> Callable[..., bool]:
    """Torch leaves its fused attention kernels aside under any function mode, and the plain
    path gives other numbers. This answers as if the tracer were not there, nor a mode that has
    the attribute `keeps_fused_paths`."""

    def has_torch_function(arguments: Any) -> bool:
        tracer = running.tracer
        if tracer is None or (not tracer.paused and tracer.must_unfuse()):
            return original(arguments)
        modes = internals.function_modes()
        with UndoStack() as undo:
            undo.callback(internals.set_function_modes, modes)
            others = (x for x in modes if not hasattr(x, "keeps_fused_paths"))
            internals.set_function_modes([x for x in others if not isinstance(x, type(tracer))])
            return original(arguments)

    return has_torch_function


def _compiling_eagerly(original: Function) -> Function:
    def compile(*args: Any, **kwargs: Any) -> Any:
        for tracer in _FIRST_COMPILE.users():
            _EAGER_STANCE.acquire(tracer)
        return original(*args, **kwargs)

    return compile


def _inlining(original: Any) -> type:
    def apply(*args: Any) -> Any:
        if not running.inlines_checkpoints:
            return original.apply(*args)
        if (tracer := running.tracer) is None or tracer.paused:
            return inlined(*args)
        node = internals.next_autograd_number()
        return tracer.run_function(original, inlined, (args, {}), Modes.now(), node)

    def inlined(function: Function, preserve_rng: bool, *args: Any) -> Any:
        # As under a real checkpoint, nothing inside gets a gradient unless an argument needs one.
        is_needed = any(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
        with torch.set_grad_enabled(is_needed and torch.is_grad_enabled()):
            return function(*args)

    return type(original.__name__, (original,), {"apply": staticmethod(apply)})


_MODULE_CALLS = Patch(lambda: torch.nn.Module, "__call__", _seeing_modules)
_TORCHSCRIPT = (
    Patch(lambda: torch.jit.ScriptFunction, "__call__", _seeing_torchscript),
    Patch(lambda: torch.ScriptMethod, "__call__", _seeing_torchscript),
)
_OFFLOADING = offloading.tracer_patches(running)
FUSED_PATHS = Patch(lambda: torch.overrides, "has_torch_function", _ignoring_tracer)
_FIRST_COMPILE = Patch(lambda: torch, "compile", _compiling_eagerly)
# Torch has one stance for all threads.
_EAGER_STANCE = Patch(internals.eval_frame, "_stance", lambda stance: type(stance)("force_eager"))
_CHECKPOINTS = Patch(lambda: torch.utils.checkpoint, "CheckpointFunction", _inlining)
_NO_FAST_PATH = Patch(lambda: torch.backends.mha, "_is_fastpath_enabled", lambda enabled: False)
