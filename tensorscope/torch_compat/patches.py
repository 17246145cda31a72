"""The few things in torch that a trace replaces, only while it runs and only for its thread.

Module hooks would survive `deepcopy`, break pickling and be refused by scripted modules, and
global hooks miss keyword arguments. So `nn.Module.__call__` is wrapped, as torch.fx does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import torch

from tensorscope.errors import TensorscopeError
from tensorscope.torch_compat.internals import (
    SurfaceAtenOps,
    function_modes,
    has_compiler,
    set_function_modes,
)

if TYPE_CHECKING:
    from tensorscope.tracing.observer import Arguments
    from tensorscope.tracing.tracer import Tracer


class Watcher(Protocol):
    """It is handed the module calls and taps that happen while no tracer runs."""

    def call(
        self, module: torch.nn.Module, arguments: Arguments, original: Callable[..., Any]
    ) -> Any: ...

    def tap(self, name: str, tensor: Any) -> Any: ...


class _Running(threading.local):
    tracer: Tracer | None = None
    watcher: Watcher | None = None


running = _Running()


class Patch:
    """A process-wide replacement that is there from its first user until after its last."""

    def __init__(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._wrap = owner, name, wrap
        self._lock = threading.RLock()
        self._uses: list[tuple[object, object]] = []
        self._original: Any = None

    def acquire(self, user: object, purpose: object = None) -> None:
        with self._lock:
            self._uses.append((user, purpose))
            if self._original is None:
                self._original = vars(self._owner)[self._name]
                setattr(self._owner, self._name, self._wrap(self._original))

    def purposes(self, user: object) -> list[object]:
        return [purpose for other, purpose in self._uses if other is user]

    def release(self, user: object, purpose: object = None) -> None:
        """With no purpose, for all of them. Calling it again finishes an interrupted call."""
        with self._lock:
            self._uses = [x for x in self._uses if x[0] is not user or purpose not in (None, x[1])]
            if not self._uses and self._original is not None:
                setattr(self._owner, self._name, self._original)
                self._original = None


class EagerStance:
    """Compiled code would be compiled again for the tracer, so it runs eagerly for the while."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users: set[object] = set()
        self._stance: Any = None

    def acquire(self, user: object) -> None:
        with self._lock:
            self._users.add(user)
            if has_compiler():  # the stance would load it
                self.set()

    def set(self) -> None:
        with self._lock:
            if self._users and self._stance is None:
                self._stance = torch.compiler.set_stance("force_eager")

    def release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users and self._stance is not None:
                self._stance.__exit__(None, None, None)
                self._stance = None


def _seeing_modules(original: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a watch leaves compiled code as it is
            return original(module, *args, **kwargs)
        tracer = running.tracer
        if tracer is None and running.watcher is not None:
            return running.watcher.call(module, (args, kwargs), original)
        if tracer is None or tracer.paused:
            return original(module, *args, **kwargs)
        return tracer.calls.run(tracer, module, args, kwargs, original)

    return __call__


def _seeing_torchscript(original: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        tracer = running.tracer
        if tracer is None or tracer.paused:
            return original(script, *args, **kwargs)
        tracer.record.note(
            "TorchScript shows its aten ops, but not its submodules or its source lines."
        )
        mode = SurfaceAtenOps()  # type: ignore[no-untyped-call]
        try:
            with mode:
                return original(script, *args, **kwargs)
        except RuntimeError as error:
            if mode.error is not None and mode.error is not error:
                if isinstance(mode.error, TensorscopeError) or not isinstance(
                    mode.error, Exception
                ):
                    raise mode.error from mode.error.__cause__
                if str(mode.error) not in str(error):
                    error.args = (f"{str(error).rstrip()} {mode.error}\n",)
                error.__cause__ = mode.error
            raise

    return __call__


def _ignoring_tracer(original: Callable[..., bool]) -> Callable[..., bool]:
    """Torch leaves its fused attention kernels aside under any function mode, and the plain
    path gives other numbers. This answers as if the tracer were not there."""

    def has_torch_function(arguments: Any) -> bool:
        tracer = running.tracer
        if tracer is None or (not tracer.paused and tracer.calls.must_unfuse(tracer)):
            return original(arguments)
        modes = function_modes()
        try:
            set_function_modes(mode for mode in modes if not isinstance(mode, type(tracer)))
            return original(arguments)
        finally:
            set_function_modes(modes)

    return has_torch_function


def _compiling_eagerly(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile(*args: Any, **kwargs: Any) -> Any:
        _STANCE.set()
        return original(*args, **kwargs)

    return compile


_STANCE = EagerStance()
MODULE_CALLS = Patch(torch.nn.Module, "__call__", _seeing_modules)
_ALWAYS = (
    MODULE_CALLS,
    Patch(torch.jit.ScriptFunction, "__call__", _seeing_torchscript),
    Patch(torch.ScriptMethod, "__call__", _seeing_torchscript),
    _STANCE,
)
_FIRST_COMPILE = Patch(torch, "compile", _compiling_eagerly)
# Only round the layers that have such a path.
FUSED_PATHS = Patch(torch.overrides, "has_torch_function", _ignoring_tracer)


def acquire(tracer: Tracer) -> None:
    for patch in _ALWAYS:
        patch.acquire(tracer)
    if not has_compiler():
        _FIRST_COMPILE.acquire(tracer)


def release(tracer: Tracer) -> None:
    for patch in (FUSED_PATHS, _FIRST_COMPILE, *_ALWAYS):
        patch.release(tracer)


@contextmanager
def lifted(tracer: Tracer) -> Iterator[None]:
    """While a run is paused, torch is as it was."""
    purposes = FUSED_PATHS.purposes(tracer)
    release(tracer)
    try:
        yield
    finally:
        acquire(tracer)
        for purpose in purposes:
            FUSED_PATHS.acquire(tracer, purpose)
