"""The part of the tracer that records custom autograd functions and the writes of raw kernels."""

import sys
from collections.abc import Callable, Sequence
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.op_traits import UNINITIALISED
from tensorscope.record.steps import NO_KEYWORDS, Site, Step, Value
from tensorscope.torch_compat.custom_functions import is_checkpoint
from tensorscope.torch_compat.global_state import Modes
from tensorscope.torch_compat.internals import next_autograd_number, no_torch_function, storage_key
from tensorscope.torch_compat.nesting import Arguments, main_tensors, tensors_in
from tensorscope.tracing import kernels
from tensorscope.tracing.calls import CallTracer, Subscriber
from tensorscope.tracing.dataflow import describe, live_arguments
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.ops import Op, RawKernel, identify
from tensorscope.tracing.sites import SiteCache

Tensors = dict[Value, torch.Tensor]


class FunctionTracer(CallTracer):
    """Records each `FunctionStep`.

    Attributes:
        function: The innermost custom function that is running.
    """

    def __init__(
        self,
        names: Names,
        meter: Meter | None,
        observers: Sequence[Subscriber],
        sites: SiteCache | None,
    ) -> None:
        super().__init__(names, observers, sites)
        self.meter = meter
        self.function: FunctionStep | None = None
        self._handed_over: Tensors | None = None  # by that function, unless it is a checkpoint
        self._before_op = self._handlers("before_op")
        self._op_starts = self._handlers("op_starts")
        self._after_op = self._handlers("after_op")

    def run_function(
        self, kind: type, call: Callable[..., Any], arguments: Arguments, modes: Modes, node: int
    ) -> Any:
        """Run a custom autograd function.

        Args:
            kind: Its class.
            call: Takes the arguments, and runs it.
            arguments: As given to `apply`.
            modes: The caller's.
            node: The number of its autograd node.
        """
        outer, outers_tensors = self.function, self._handed_over
        try:
            self.paused = True
            self.handover.to_tracer()
            self.end_launch()
            for handler in self._before_op:
                arguments = handler(self, identify(kind), arguments)
            step = self._begin(kind, arguments, self._sites.locate(sys._getframe(1))[0])
            step.first_node, step.modes = node, modes
            given = live_arguments(step, arguments)  # a list among them may grow
            for handler in self._handlers("function_starts"):
                handler(self, step, arguments)
            self.function, self._handed_over = step, None if is_checkpoint(kind) else {}

            self.paused, began = False, self.handover.seconds
            self.handover.to_model()
            result = call(*arguments[0], **arguments[1])
            self.paused = True
            self.handover.to_tracer()
            seconds = self.handover.seconds - began

            results = [tensor for _, tensor in tensors_in(result, objects=False)]
            if not results or self._handed_over is None:
                self.end_launch()
            launch, handed_over = self.launch, self._handed_over or {}
            self.launch, self.function = None, outer
            if not results:
                return result
            with no_torch_function():
                self._track_results(step, given, handed_over, results)
                for tensor in launch.targets.values() if launch else ():
                    self.flow.wrote(tensor, step.index)
            if step.raw:
                inside = sum(x.seconds for x in self.record.steps[step.start :])
                step.seconds = max(seconds - inside, 0.0)
            return self._end(step, given, results, result)
        finally:
            self.function, self._handed_over, self.paused = outer, outers_tensors, False
            self.handover.to_model()

    def end_launch(self) -> None:
        launch, self.launch = self.launch, None
        if launch is None or not launch.targets:
            return
        seconds = perf_counter() - launch.began
        with no_torch_function():
            targets = [
                x for x in launch.targets.values() if not kernels.is_untouched(x, self.flow.read(x))
            ]
            if not targets:
                return
            function = None if self._handed_over is None else self.function
            kernel = RawKernel(function.func.__name__ if function else launch.name)
            arguments: Arguments = tuple(launch.sources.values()), {}
            step = self._begin(kernel, arguments, launch.site)
            step.first_node, step.seconds = next_autograd_number(), seconds
            self._track_results(step, arguments, {self.flow.read(x): x for x in targets}, targets)
        results = self._end(step, arguments, targets, tuple(targets))
        for target, replacement in zip(targets, results, strict=True):
            if replacement is not target:  # the model goes on with the memory that it has
                self.flow.replace(target, target.copy_(replacement), f"{step.module}:{step.op}")

    def _hand_over(self, op: Op, tensor: torch.Tensor, caller: FrameType) -> None:
        """Code outside torch has got this tensor's memory."""
        with no_torch_function():
            if not (self.record.complete and kernels.is_handed_over(op, tensor, caller)):
                return
            launch = self.launch = self.launch or kernels.Launch()
            value, function = self.flow.read(tensor), None
            if self._handed_over is not None:
                self._handed_over[value], function = tensor, self.function
                if self.meter and value.origin == "input" and value.stats is None:
                    self.meter.measure(value, tensor)  # the kernel may overwrite it
            made = kernels.allocation(value, self.record)
            if made is not None and kernels.is_target(made, op, function):
                launch.add_target(tensor, made, caller)
            else:
                launch.add_source(value, tensor)

    def _begin(self, func: Callable[..., Any], arguments: Arguments, site: Site) -> FunctionStep:
        operands: list[Value] = []
        args = self.flow.templates(arguments[0], operands)
        kwargs = self.flow.keyword_templates(arguments[1], operands) or NO_KEYWORDS
        index, name = len(self.record.steps), identify(func).name
        step = FunctionStep(index, name, func, args, kwargs, operands, self.current, site)
        step.start, step.outer = index, self.function
        return step

    def _track_results(
        self,
        step: FunctionStep,
        arguments: Arguments,
        handed_over: Tensors,
        results: Sequence[torch.Tensor],
    ) -> None:
        """Work out which results no op computed, and add to the operands what they came from."""
        step.index, step.stop_node = len(self.record.steps), next_autograd_number()
        given = list(zip(step.operands, main_tensors(arguments), strict=False))
        exposed = set(map(storage_key, handed_over.values()))
        returned, raw, written, step.memory = list(map(self.flow.read, results)), set(), set(), 0
        for position, (value, tensor) in enumerate(zip(returned, results, strict=True)):
            made = kernels.allocation(value, self.record)
            if storage_key(tensor) in exposed or (made and made.op in UNINITIALISED):
                raw.add(position)
                written.add(storage_key(tensor))
            elif value.step is None and not value.name and value not in step.operands:
                raw.add(position)  # as from NumPy, or from an extension in C++
                step.memory += value.numel * value.dtype.itemsize
        step.raw = frozenset(raw)
        step.overwritten = tuple(value for value, x in given if storage_key(x) in written)
        for value, tensor in given if not is_checkpoint(step.func) else ():
            if any(x is tensor for x in results) and value not in returned:  # as by `mark_dirty`
                written.add(storage_key(tensor))
        read = [x for x in handed_over if not (x in step.operands or x in returned or x.unwritten)]
        step.operands += [*read, *returned]
        for tensor in (x for x in results if storage_key(x) in written):
            self.flow.wrote(tensor, step.index)

    def _end(
        self, step: FunctionStep, arguments: Arguments, results: Sequence[torch.Tensor], result: Any
    ) -> Any:
        for handler in self._op_starts:
            handler(self, step, identify(step.func), arguments)
        if self._append(step):
            outputs = []
            with no_torch_function():
                before = step.operands[-len(results) :]
                for position, (old, tensor) in enumerate(zip(before, results, strict=True)):
                    value = describe(tensor, step.index, position)
                    outputs.append(self.flow.assign(tensor, value, step.index))
                    value.unwritten = old.unwritten  # a kernel need not fill all of it
                    if self.meter:  # anew, since an extension in C++ asks for no pointer
                        self.meter.measure(value, tensor)
            step.outputs = tuple(outputs)
        for handler in self._after_op:
            result = handler(self, step, arguments, result)
        return result

    def _append(self, step: Step) -> bool:
        """Add a step to the record, and return whether there was room."""
        raise NotImplementedError


def is_function_frame(frame: FrameType) -> bool:
    """Whether this is the tracer's frame round the call of a custom function."""
    return frame.f_code is FunctionTracer.run_function.__code__
