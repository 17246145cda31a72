"""The half of the tracer that records module calls. This too is the hot path."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from tensorscope.record.steps import Gap, ModuleCall, Record, Step
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.nesting import Arguments, first_tensor, main_tensors
from tensorscope.torch_compat.patches import FUSED_PATHS
from tensorscope.tracing.dataflow import Dataflow
from tensorscope.tracing.frame_notes import FrameNotes
from tensorscope.tracing.handover import Handover
from tensorscope.tracing.input_names import named_inputs
from tensorscope.tracing.kernels import Launch
from tensorscope.tracing.module_names import ModuleInfo, Names, argument_names
from tensorscope.tracing.nodes import mark_other_threads_nodes
from tensorscope.tracing.recursion import SHALLOW, recursion_limit
from tensorscope.tracing.returns import outline
from tensorscope.tracing.sites import SiteCache, Sites

RAN_EAGERLY = Gap(
    "eager",
    "Compiled code ran eagerly, so its own results were not seen. ts.compare checks them.",
)


class Subscriber(Protocol):
    """An `Observer`, whose methods are named after the tracer's events."""

    def listens(self, event: str) -> bool: ...


class FailedCall(NamedTuple):
    """An op or a module call that an error is leaving, with its live arguments."""

    call: ModuleCall | None
    arguments: Arguments
    target: Callable[..., Any] | None = None
    step: Step | None = None
    modes: Modes | None = None  # at the op: the model's own `with` blocks end before it is read


class CallTracer(TorchFunctionMode):
    """Records module calls, and knows which are running.

    Attributes:
        paused: Whether it lets everything pass: when stopped, and while an op or an observer runs.
        current: The innermost running call.
        failures: By the frames of an error's traceback, what was running in each.
        launch: What has been handed to code outside torch, and has no step yet.
        handover: It has the time of the model itself.
    """

    def __init__(
        self, names: Names, observers: Sequence[Subscriber], sites: SiteCache | None
    ) -> None:
        self.record, self.names, self.observers = Record(), names, observers
        self.paused = True
        self.current: ModuleCall | None = None
        self.failures: FrameNotes[FailedCall] = FrameNotes()
        self.launch: Launch | None = None
        self.handover = Handover()
        self._running: list[ModuleInfo] = []
        self._deepest = SHALLOW
        self._sites = Sites(sites)
        # A bound method would make a cycle, which keeps the run alive until the next collection.
        locate = functools.partial(_locate, names, self._running)
        self.flow = Dataflow(self.record.steps, names.state, locate)
        self._before_outermost = self._handlers("before_outermost")
        self._before_call = self._handlers("before_call")
        self._after_call = self._handlers("after_call")
        self._after_outermost = self._handlers("after_outermost")

    @property
    def boundary(self) -> FrameType | None:
        """Frames above this one are no part of the run."""
        return self._sites.boundary

    @boundary.setter
    def boundary(self, frame: FrameType | None) -> None:
        self._sites.boundary = frame

    @property
    def path(self) -> str:
        return self.current.path if self.current else ""

    def note(self, text: str) -> None:
        self.record.note(text)

    def run_call(
        self,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        module_call: Callable[..., Any] | None,
    ) -> Any:
        """Run a module through `module_call`, torch's own `__call__`; without one, a function."""
        named = self.names.modules.get(id(target)) if module_call else ModuleInfo.function(target)
        if named is None and module_call and hasattr(type(target), "kernel_layer_name"):
            return module_call(target, *args, **kwargs)  # a function that `kernels` has dressed up
        parent, record, running = self.current, self.record, self._running
        sites, handover, depth = self._sites, self.handover, len(running)
        self.paused = True
        handover.to_tracer()
        if self.launch:
            self.end_launch()
        if depth > self._deepest:
            self._deepest = depth
            recursion_limit.make_room(self, depth)
        named = named or self.names.of(target, self._frames)
        site = sites.locate(sys._getframe(2))[0] if parent else sites.outermost(sys._getframe(1))
        training = getattr(target, "training", False)  # a frozen script module has no mode
        call = ModuleCall(
            named.path, named.kind, parent, training, named.builtin, len(record.steps), None, site
        )
        outer_frame, outer_site = sites.call_frame, sites.call_site
        try:
            self.current, sites.call_frame, sites.call_site = call, sys._getframe(), site
            running.append(named)
            if named.kind and record.complete:
                record.calls.append(call)
            if parent is None:
                self._begin_outermost(call, target, args, kwargs)
            for handler in self._before_call:
                args, kwargs = handler(self, call, target, (args, kwargs))
            # Only here does the user's line name arguments that torch's own code goes on to use.
            if named.builtin and not (parent and parent.builtin):
                self._note_arguments(call, args, kwargs)
            if named.compiled:
                record.add_gap(RAN_EAGERLY)
            if named.fusable:
                FUSED_PATHS.acquire(self, call)
            if named.lazy and module_call and isinstance(target, LazyModuleMixin):
                module_call = functools.partial(self._initialise_unseen, module_call)

            self.paused, began = False, handover.seconds
            handover.to_model()
            output = (
                module_call(target, *args, **kwargs) if module_call else target(*args, **kwargs)
            )
            self.paused = True
            handover.to_tracer()
            if self.launch:
                self.end_launch()
            call.seconds, call.failed = handover.seconds - began, False

            if isinstance(output, torch.Tensor):
                call.output = call.returned = self.flow.read(output)
            else:
                tensor = first_tensor(output)
                call.output = None if tensor is None else self.flow.read(tensor)
                call.returned = outline(output, self.flow)
            call.stop = len(record.steps)
            for handler in self._after_call:
                output = handler(self, call, output)
            if parent is None:
                self._end_outermost(call, output)
            return output
        except Exception as error:
            self.paused = True
            handover.to_tracer()
            _pinned = self.failures.pin(FailedCall(call, (args, kwargs), target))
            if not call.args:
                self._note_arguments(call, args, kwargs)
            for handler in self._handlers("outermost_failed") if parent is None else ():
                handler(self, call, error)
            raise
        finally:
            del running[depth:]
            self.current, sites.call_frame, sites.call_site = parent, outer_frame, outer_site
            call.stop, self.paused = len(record.steps), False
            if named.fusable:
                FUSED_PATHS.release(self, call)
            handover.to_model()

    def end_launch(self) -> None:
        """Make a step of what a kernel has written, if one has."""
        raise NotImplementedError

    def must_unfuse(self) -> bool:
        """Like torch's own hooks, ours take an encoder layer off its fused path."""
        layer = self._running[-1].target if self._running else None
        if not isinstance(layer, nn.TransformerEncoderLayer):
            return False
        if not any(asks(self.path, layer) for asks in self._handlers("looks_inside")):
            return False
        self.note(
            "Encoder layers that have a hook inside ran unfused, as they do with torch's own "
            "hooks. Their results can differ from the fused kernel's."
        )
        return True

    def _handlers(self, event: str) -> list[Callable[..., Any]]:
        return [getattr(x, event) for x in self.observers if x.listens(event)]

    def _begin_outermost(self, call: ModuleCall, target: Any, args: Any, kwargs: Any) -> None:
        named = zip(argument_names(target, len(args)), args, strict=True)
        for name, argument in (*named, *kwargs.items()):
            for path, tensor in named_inputs(argument, name):
                self.flow.read(tensor, input_name=path)
                if not self.record.steps:
                    mark_other_threads_nodes(tensor)
        for handler in self._before_outermost:
            handler(self, call, target, (args, kwargs))

    def _end_outermost(self, call: ModuleCall, output: Any) -> None:
        if self.record.complete:
            self.record.results += [self.flow.read(tensor) for tensor in main_tensors(output)]
        for handler in self._after_outermost:
            handler(self, call, output)

    def _note_arguments(self, call: ModuleCall, args: Any, kwargs: Any) -> None:
        call.args = self.flow.templates(args, [])
        if kwargs:
            call.kwargs = self.flow.keyword_templates(kwargs, [])

    def _initialise_unseen(
        self, module_call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A lazy module makes its parameters in a pre-hook. As steps, that would be taken back by
        a rewind, and would give its first call other step numbers than the rest."""
        with (
            module.register_forward_pre_hook(
                lambda *_: setattr(self, "paused", True), prepend=True
            ),
            module.register_forward_pre_hook(lambda *_: setattr(self, "paused", False)),
        ):
            return module_call(module, *args, **kwargs)

    def _frames(self) -> Iterator[FrameType]:
        """The stack inwards from the running call, or from the boundary if there is none."""
        frames: list[FrameType] = []
        frame = sys._getframe(1)
        while frame is not self._sites.boundary and frame.f_back:
            frame = frame.f_back
            if is_call_frame(frame) and frames:
                break
            frames.append(frame)
        return reversed(frames)


def is_call_frame(frame: FrameType) -> bool:
    """Whether this is the tracer's frame round a call of a module or of the traced function."""
    return frame.f_code is CallTracer.run_call.__code__


def _locate(names: Names, running: Sequence[ModuleInfo], tensor: torch.Tensor) -> tuple[str, str]:
    """The origin and name of a tensor that no step made."""
    origin, name = names.locate(tensor, running)
    return origin or ("" if running else "input"), name
