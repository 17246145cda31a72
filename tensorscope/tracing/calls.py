"""Records module calls, and knows which are running. This too is the hot path."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from tensorscope.record.steps import ModuleCall
from tensorscope.torch_compat import patches
from tensorscope.torch_compat.nesting import first_tensor, main_tensors, tensors_in
from tensorscope.tracing.module_names import Named, Names, argument_names
from tensorscope.tracing.observer import Observer, handlers

if TYPE_CHECKING:
    from tensorscope.tracing.tracer import Tracer


class CallStack:
    """It is handed the tracer at each call, since holding it would make a cycle."""

    def __init__(self, names: Names, observers: Sequence[Observer]) -> None:
        self.current: ModuleCall | None = None
        self.boundary: FrameType | None = None
        self._names = names
        self._running: list[Named] = []
        self._before_outermost = handlers(observers, "before_outermost")
        self._before_call = handlers(observers, "before_call")
        self._after_call = handlers(observers, "after_call")
        self._after_outermost = handlers(observers, "after_outermost")

    def run(
        self,
        tracer: Tracer,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        module_call: Callable[..., Any] | None,
    ) -> Any:
        """Run a module through `module_call`, torch's own `__call__`; without one, a function."""
        if (
            module_call
            and hasattr(type(target), "kernel_layer_name")
            and not self._names.knows(target)
        ):
            return module_call(target, *args, **kwargs)  # a function that `kernels` has dressed up
        parent, record, depth = self.current, tracer.record, len(self._running)
        tracer.paused = True
        named = self._names.of(target, self._frames) if module_call else Named.function(target)
        training = getattr(target, "training", False)  # a frozen script module has no mode
        call = ModuleCall(
            named.path, named.kind, parent, training, named.builtin, len(record.steps)
        )
        try:
            self.current = call
            self._running.append(named)
            if named.kind and record.complete:
                record.calls.append(call)
            if parent is None:
                self._begin_outermost(tracer, call, target, args, kwargs)
            for handler in self._before_call:
                args, kwargs = handler(tracer, call, target, (args, kwargs))
            # Only here does the user's line name arguments that torch's own code goes on to use.
            if named.builtin and not (parent and parent.builtin):
                _note_arguments(tracer, call, args, kwargs)
            if named.compiled:
                record.note(
                    "Compiled code ran eagerly, so rounding can differ from a compiled run."
                )
            if named.fusable:
                patches.FUSED_PATHS.acquire(tracer, call)
            if module_call and isinstance(target, LazyModuleMixin):
                module_call = functools.partial(_initialise_unseen, tracer, module_call)

            tracer.paused, began = False, perf_counter() - tracer.idle
            output = (
                module_call(target, *args, **kwargs) if module_call else target(*args, **kwargs)
            )
            call.seconds, call.stop = perf_counter() - tracer.idle - began, len(record.steps)
            tracer.paused, call.failed = True, False

            tensor = output if isinstance(output, torch.Tensor) else first_tensor(output)
            call.output = None if tensor is None else tracer.flow.read(tensor)
            for handler in self._after_call:
                output = handler(tracer, call, output)
            if parent is None:
                self._end_outermost(tracer, call, output)
            return output
        except Exception as error:
            if not call.args:
                _note_arguments(tracer, call, args, kwargs)
            if parent is None:
                tracer.paused = True
                for observer in tracer.observers:
                    observer.outermost_failed(tracer, call, error)
            raise
        finally:
            del self._running[depth:]
            call.stop, self.current, tracer.paused = len(record.steps), parent, False
            if named.fusable:
                patches.FUSED_PATHS.release(tracer, call)

    def must_unfuse(self, tracer: Tracer) -> bool:
        """Like torch's own hooks, ours take an encoder layer off its fused path."""
        layer = self._running[-1].target if self._running else None
        if not isinstance(layer, nn.TransformerEncoderLayer):
            return False
        if not any(observer.looks_inside(tracer.path, layer) for observer in tracer.observers):
            return False
        tracer.record.note(
            "Encoder layers that have a hook inside ran unfused, as they do with torch's own "
            "hooks. Their results can differ from the fused kernel's."
        )
        return True

    def locate(self, tensor: torch.Tensor) -> tuple[str, str]:
        """The origin and name of a tensor that no step made."""
        origin, name = self._names.locate(tensor, self._running)
        return origin or ("" if self.current else "input"), name

    def _begin_outermost(
        self, tracer: Tracer, call: ModuleCall, target: Any, args: Any, kwargs: Any
    ) -> None:
        named = zip(argument_names(target, len(args)), args, strict=True)
        for name, argument in (*named, *kwargs.items()):
            for path, tensor in tensors_in(argument, name):
                tracer.flow.read(tensor, input_name=path)
        for handler in self._before_outermost:
            handler(tracer, call, target, (args, kwargs))

    def _end_outermost(self, tracer: Tracer, call: ModuleCall, output: Any) -> None:
        if tracer.record.complete:
            tracer.record.results += [tracer.flow.read(tensor) for tensor in main_tensors(output)]
        for handler in self._after_outermost:
            handler(tracer, call, output)

    def _frames(self) -> Iterator[FrameType]:
        """The stack inwards from the running call, or from the boundary if there is none."""
        frames: list[FrameType] = []
        frame = sys._getframe(1)
        while frame is not self.boundary and frame.f_back:
            frame = frame.f_back
            if frame.f_code is CallStack.run.__code__ and frames:
                break
            frames.append(frame)
        return reversed(frames)


def _initialise_unseen(
    tracer: Tracer, module_call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """A lazy module makes its parameters in a pre-hook. As steps, that would be taken back by a
    rewind, and would give its first call other step numbers than the rest."""
    with (
        module.register_forward_pre_hook(lambda *_: setattr(tracer, "paused", True), prepend=True),
        module.register_forward_pre_hook(lambda *_: setattr(tracer, "paused", False)),
    ):
        return module_call(module, *args, **kwargs)


def _note_arguments(tracer: Tracer, call: ModuleCall, args: Any, kwargs: Any) -> None:
    call.args = tracer.flow.templates(args, [])
    if kwargs:
        call.kwargs = tracer.flow.keyword_templates(kwargs, [])
