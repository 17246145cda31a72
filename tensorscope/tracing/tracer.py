"""Turns the ops of one run into steps. This is the hot path: it appends raw facts only."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from tensorscope.record.op_traits import (
    EXPOSING,
    POINTERS,
    REARRANGING,
)
from tensorscope.record.steps import NO_KEYWORDS, Gap, Step, Value
from tensorscope.torch_compat import checkpoints, composites, custom_functions, internals, patches
from tensorscope.torch_compat.edited_checkpoints import end_recomputation
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.internals import next_autograd_number, no_torch_function
from tensorscope.torch_compat.nesting import Arguments, tensors_in
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.calls import RAN_EAGERLY, FailedCall, Subscriber
from tensorscope.tracing.checkpoints import TracedCheckpoint
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.functions import FunctionTracer, is_function_frame
from tensorscope.tracing.gradient_memory import gradient_bytes, lacking_gradients
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.nodes import mark_nodes, with_sources_marked
from tensorscope.tracing.ops import MODAL_KEYWORDS, Op, identify
from tensorscope.tracing.recursion import recursion_limit
from tensorscope.tracing.sites import SiteCache

MAX_STEPS = 2_000_000
EXPORTED = Gap("skipped", "An export ran the model without values, so those were not checked.")

# Asked in every run and replay before an op that `may_assert`. What they raise is the op's error.
guards: list[Callable[[Step, Arguments], None]] = []


class Tracer(FunctionTracer):
    """Records what its thread does from `start` until the stack that it was given closes."""

    def __init__(
        self,
        names: Names,
        meter: Meter | None,
        observers: Sequence[Subscriber] = (),
        sites: SiteCache | None = None,
    ) -> None:
        super().__init__(names, meter, observers, sites)
        self.is_aside = False  # it traces a part of a backward pass, for a record of its own
        self._exposed = False  # NumPy has some tensor's memory, and can write to it unseen
        self._before_write = self._handlers("before_write")
        self._after_query = self._handlers("after_query")
        self._at_node = self._handlers("at_node")

    def start(self, undo: UndoStack, boundary: FrameType | None, ops: bool = True) -> None:
        """Begin to record.

        Args:
            undo: Closing it stops the tracer and leaves torch as it was.
            boundary: Frames above this one are not searched for the names of modules.
            ops: Without, it sees only taps and the module calls that a watch hands it.
        """
        undo.callback(self._finish)
        if outer := patches.running.tracer:
            outer.note("Another trace ran inside this one and has the ops of that part.")
            undo.callback(setattr, outer, "paused", outer.paused)
            outer.paused = True
        undo.callback(setattr, patches.running, "tracer", outer)
        patches.running.tracer, self.boundary = self, boundary
        if ops:
            undo.callback(self._leave_torch)
            self._patch_torch()
            internals.set_function_modes([*internals.function_modes(), self])
        self.paused = False

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For an observer that is about to wait. Meanwhile torch is as it was."""
        fused = patches.FUSED_PATHS.purposes(self)
        self.record.seconds, self.record.suspended = self.handover.seconds, True
        self._unpatch_torch()
        try:
            yield
        finally:
            self._patch_torch()
            for call in fused:
                patches.FUSED_PATHS.acquire(self, call)
            self.record.suspended = False

    def run(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a module or a function, as an outermost call."""
        if isinstance(model, torch.nn.Module):
            return model(*args, **kwargs)
        return self.run_call(model, args, kwargs, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or NO_KEYWORDS
        if self.paused:
            return func(*args, **kwargs)
        op = identify(func)
        if op.query:
            try:
                answer = func(*args, **kwargs)
            except Exception:
                pass  # it changed nothing, so it can fail once more as a step
            else:
                if op.announced:
                    for handler in self._after_query:
                        handler(self, op, args, answer)
                    if op.name in POINTERS:
                        self._hand_over(op, args[0], sys._getframe(1))
                return answer
        elif op.special:
            if op.name == "view_as" and is_function_frame(sys._getframe(1)):
                # Autograd's own, of an argument that a custom function returns as it is.
                view = func(*args)
                self.flow.assign(view, self.flow.read(args[0]), len(self.record.steps) - 1)
                return view
            if op.name == "cond":
                # Uncompiled, the op cannot differentiate its branches. The chosen is plain code.
                with self:
                    return (args[1] if args[0] else args[2])(*args[3])
            if op.name == "custom_function_call":  # under vmap or grad, which hide its ops
                func, args = args[0].apply, args[1:]
                op = Op(identify(func).name)
        elif self.record.opened and self._opens(op, func):
            with self:
                return composites.opened(func)(*args, **kwargs)
        self.paused = True
        try:
            self.handover.to_tracer()
            return self.run_op(op, func, (args, kwargs), sys._getframe(1))
        finally:
            self.paused = False
            self.handover.to_model()

    def run_op(
        self, op: Op, func: Callable[..., Any], arguments: Arguments, caller: FrameType
    ) -> Any:
        if op.custom:  # it was logged as one op, and `run_function` makes its steps
            try:
                self.paused = False
                self.handover.to_model()
                return getattr(func, "apply", func)(*arguments[0], **arguments[1])
            finally:
                self.paused = True
                self.handover.to_tracer()
        if self.launch and self.launch.is_over(op, arguments):
            self.end_launch()
        for handler in self._before_op:
            arguments = handler(self, op, arguments)
        args, kwargs = arguments
        operands: list[Value] = []
        steps, flow = self.record.steps, self.flow
        site, invoke = self._sites.locate(caller)
        step = Step(
            len(steps),
            op.name,
            func,
            flow.templates(args, operands),
            flow.keyword_templates(kwargs, operands) if kwargs else NO_KEYWORDS,
            operands,
            self.current,
            site,
        )
        for handler in self._op_starts:
            handler(self, step, op, arguments)
        written: Sequence[torch.Tensor] = ()
        makes_graph: object = False
        if op.may_write or (kwargs and not MODAL_KEYWORDS.isdisjoint(kwargs)):
            written, makes_graph = op.written(args, kwargs), kwargs.get("create_graph")
            for handler in self._before_write if written else ():
                handler(self, written)
            if makes_graph:
                invoke = functools.partial(with_sources_marked, invoke)
        if self.handover.held_trace is not None:
            invoke = functools.partial(self.handover.in_held_trace, invoke)
        lacking = lacking_gradients(args[:1], self.names) if op.name == "backward" else None

        step.first_node = next_autograd_number()
        try:
            if op.may_assert:
                for guard in guards:
                    guard(step, arguments)
            began = perf_counter()
            result = invoke(func, args, kwargs)
        except Exception as error:
            step.failed = True
            _pinned = self.failures.pin(FailedCall(step.call, arguments, None, step, Modes.now()))
            self._append(step)
            for handler in self._handlers("op_failed"):
                handler(self, step, arguments, error)
            raise
        step.seconds, step.stop_node = perf_counter() - began, next_autograd_number()
        self.handover.seconds += step.seconds
        if makes_graph:
            mark_nodes(step, arguments, result)

        tensors = (result,) if isinstance(result, torch.Tensor) else _tensors_of(result) or written
        if lacking is not None:
            step.memory = gradient_bytes(lacking)
        elif not tensors:
            if op.name in EXPOSING:
                self._exposed = True
                self._hand_over(op, args[0], caller)
            return result
        if self._append(step):
            self._track(step, op, args, tensors, written)
        for handler in self._after_op:
            result = handler(self, step, arguments, result)
        return result

    def checkpoint_starts(self) -> TracedCheckpoint | None:
        if self.is_aside:
            return None
        meter = self.meter and Meter()
        return TracedCheckpoint(self.record, functools.partial(start_aside, self.names, meter))

    def tap(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        tapped: torch.Tensor = self._pass_through(self._handlers("at_tap"), (name,), tensor)
        return tapped

    def at_node(self, name: str, side: str, payload: Any) -> Any:
        handlers = self._at_node
        return self._pass_through(handlers, (name, side), payload) if handlers else payload

    def replace(self, old: torch.Tensor, new: torch.Tensor, point: str) -> None:
        """Keep the dataflow and the gradients right when an observer swaps a tensor."""
        end_recomputation(sys._getframe(1), point)
        with no_torch_function():
            value = self.flow.replace(old, new, point)
            if self.meter:
                self.meter.measure(value, new)

    def _pass_through(
        self, handlers: Sequence[Callable[..., Any]], point: tuple[str, ...], payload: Any
    ) -> Any:
        self.paused = True
        try:
            self.handover.to_tracer()
            for handler in handlers:
                payload = handler(self, *point, payload)
            return payload
        finally:
            self.paused = False
            self.handover.to_model()

    def _patch_torch(self) -> None:
        patches.acquire_for_tracer(self)
        custom_functions.acquire(self)
        checkpoints.acquire(self)

    def _unpatch_torch(self) -> None:
        checkpoints.release(self)
        custom_functions.release(self)
        patches.release_for_tracer(self)

    def _leave_torch(self) -> None:
        self.paused = True
        internals.set_function_modes([x for x in internals.function_modes() if x is not self])
        self._unpatch_torch()

    def _finish(self) -> None:
        self.paused, self.launch, self.record.seconds = True, None, self.handover.seconds
        self._sites.close()
        patches.FUSED_PATHS.release(self)
        recursion_limit.release(self)
        if self._sites.met_compiled_code:
            self.record.add_gap(RAN_EAGERLY)
        if self.meter:
            self.meter.fetch()
            if self.meter.saw_shards:
                self.note("The statistics of a DTensor cover only this rank's part of it.")

    def _opens(self, op: Op, func: Callable[..., Any]) -> bool:
        place = (len(self.record.steps), op.name)
        return place in self.record.opened and composites.is_composite(func)

    def _append(self, step: Step) -> bool:
        record = self.record
        if step.index < MAX_STEPS:
            record.steps.append(step)
        elif record.complete:
            record.complete = False
            text = f"Recording stopped at the limit of {MAX_STEPS:,} steps. The model ran on."
            record.add_gap(Gap("truncated", text))
        return record.complete

    def _track(
        self,
        step: Step,
        op: Op,
        args: tuple[Any, ...],
        tensors: Sequence[torch.Tensor],
        written: Sequence[torch.Tensor],
    ) -> None:
        index, flow, operands = step.index, self.flow, step.operands
        for tensor in written:
            flow.wrote(tensor, index)
            if self.meter:
                self.meter.wrote(tensor)
        unwritten = op.allocates or (op.preserves and operands and operands[0].unwritten)
        meter = None if op.allocates else self.meter
        outputs: list[Value] = []
        with no_torch_function():
            for tensor in tensors:
                value = flow.assign(tensor, describe(tensor, index, len(outputs)), index)
                outputs.append(value)
                if unwritten:
                    value.unwritten = True
                if meter is not None:
                    unchanged = bool(args) and tensor is args[0] and not written
                    self._measure(meter, step, value, tensor, unchanged)
                    if meter.saw_shards or meter.saw_vmap:
                        flow.unwrap(tensor, value)
        step.outputs = tuple(outputs)
        if op.fused:
            self.record.note(
                "Torch ran some attention layers as one fused step, as it does untraced in eval "
                "mode without gradients. Run with gradients enabled to see inside them."
            )

    def _measure(
        self, meter: Meter, step: Step, value: Value, tensor: torch.Tensor, unchanged: bool
    ) -> None:
        if (unchanged or step.op in REARRANGING) and step.operands and not self._exposed:
            source = step.operands[0]
            # A step's output that has no statistics is uninitialised memory, and so is its view.
            if source.dtype is value.dtype and (
                meter.share(value, source) or source.position is not None
            ):
                return
        if meter.measure(value, tensor, step):
            return
        if torch.compiler.is_exporting():
            self.record.add_gap(EXPORTED)
        else:
            self.record.note(
                "Some steps have no statistics: the elements of meta, vmapped and wrapper "
                "tensors, of freed storages and of bit-packed dtypes cannot be read."
            )


def active_tracer() -> Tracer | None:
    """The tracer that is recording this thread."""
    tracer = patches.running.tracer
    return tracer if isinstance(tracer, Tracer) else None


def start_aside(
    names: Names, meter: Meter | None, observers: Sequence[Subscriber], undo: UndoStack
) -> Tracer:
    """Trace Python code that autograd calls, on its thread, until the stack closes."""
    tracer = Tracer(names, meter, observers)
    tracer.is_aside = True
    undo.callback(tracer.flow.forget)
    undo.callback(setattr, patches.running, "tracer", patches.running.tracer)
    patches.running.tracer = None  # that one is inside an op, and misses nothing
    tracer.start(undo, sys._getframe(1))
    return tracer


def _tensors_of(result: Any) -> Sequence[torch.Tensor]:
    if not isinstance(result, tuple | list | dict):
        return ()
    return [tensor for _, tensor in tensors_in(result, objects=False)]
