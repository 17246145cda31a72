"""Makes one call again and again, each time from the same state."""

import gc
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tensorscope.checks.probing.first_use import IteratorCopy
from tensorscope.profiling.backward import BackwardPass, Loss, differentiated_outputs
from tensorscope.profiling.gradient_hooks import GradientHooks
from tensorscope.record.steps import ModuleCall, Record, Step
from tensorscope.replay.isolated_run import silence_warnings
from tensorscope.replay.isolation import Isolation
from tensorscope.replay.snapshot import CallSnapshot
from tensorscope.torch_compat.internals import next_autograd_number, no_torch_function
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.tracer import Tracer


@dataclass
class Subject:
    """The call that is profiled.

    Attributes:
        given: The user's own arguments. Each pass gets copies.
        differentiable: Whether its floating-point inputs are to require gradients.
        is_steady: Whether the next call runs the same ops, so that calls can follow each other.
        met: What a traced call has used or written to. Each later pass protects that up front.
    """

    snapshot: CallSnapshot
    given: Arguments
    names: Names
    iterators: Sequence[IteratorCopy]
    loss: Loss | None = None
    differentiable: bool = False
    is_steady: bool = False
    met: list[object] = field(default_factory=list)
    hooks: GradientHooks = field(default_factory=GradientHooks)

    @property
    def parameters(self) -> list[torch.Tensor]:
        named = (x for _, x in self.names.parameters())
        return list(dict.fromkeys([*self.snapshot.parameters, *named]))

    def fresh_arguments(self) -> Arguments:
        with no_torch_function():
            return self.snapshot.arguments({}, self.snapshot.tensors({}, self.differentiable))


class IsolatedPass:
    """One forward call and perhaps its backward pass. When `undo` closes, nothing has changed."""

    def __init__(self, subject: Subject, undo: UndoStack, is_quiet: bool = True) -> None:
        self._subject, self._undo, snapshot = subject, undo, subject.snapshot
        self.isolation = Isolation()
        undo.callback(lambda: self.isolation.undo.close(undo.error))
        self.isolation.__enter__()
        if is_quiet:
            silence_warnings(undo)
        self.isolation.protect(snapshot.target, *snapshot.modules, *subject.met, subject.loss)
        snapshot.modes.enter(undo)
        self.first_node = next_autograd_number()  # the copy of an input may have a node
        self.arguments = self.isolation.restore(snapshot, None, subject.differentiable)
        self.isolation.hide_gradients()
        undo.callback(torch.clear_autocast_cache)
        for iterator in subject.iterators:
            undo.callback(iterator.rewind)
        self._forget_last_call()

    def renew(self) -> None:
        """Get ready for the call that would follow this one."""
        self._subject.snapshot.modes.set_flags()
        self.arguments = self._subject.fresh_arguments()
        self._forget_last_call()

    def pause_collector(self) -> None:
        """A collection would be charged to whichever step it happened to fall in."""
        if gc.isenabled():
            self._undo.callback(gc.enable)
            gc.disable()

    def plain(self) -> Any:
        return self._subject.snapshot.target(*self.arguments[0], **self.arguments[1])

    def traced(self, *observers: Observer) -> tuple[Any, Record]:
        """The output and the record. The isolation sees the ops only if it is an observer."""
        tracer = Tracer(self._subject.names, None, observers)
        with UndoStack() as undo:
            undo.callback(tracer.flow.forget)
            tracer.start(undo, sys._getframe())
            return tracer.run(self._subject.snapshot.target, *self.arguments), tracer.record

    def backward(self, output: Any) -> BackwardPass:
        """It ends autocast, as a training loop does before its backward pass."""
        subject, modes = self._subject, self._subject.snapshot.modes
        outputs = differentiated_outputs(output, subject.loss)
        plain = tuple((kind, False, dtype) for kind, _, dtype in modes.autocast)
        replace(modes, autocast=plain).set_flags()
        torch.clear_autocast_cache()
        return BackwardPass(outputs, self.first_node, subject.parameters, subject.hooks, self._undo)

    def _forget_last_call(self) -> None:
        for iterator in self._subject.iterators:
            iterator.rewind()
            iterator.copy_early()
        torch.clear_autocast_cache()  # each call in a block of its own would cast the weights


class StepTracker(Observer):
    """Tells which step is running. Work between two steps belongs to the later one."""

    def __init__(self, callback: Callable[[int | None], object]) -> None:
        self._callback = callback

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        self._callback(step.index)

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        self._callback(step.index + 1)
        return result


class ModuleClasses(Observer):
    """Collects the class of each module that is called, in the order of `Record.calls`."""

    def __init__(self) -> None:
        self.classes: list[type] = []

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        if call.kind and tracer.record.complete:
            self.classes.append(type(target))
        return arguments


class OtherPathError(Exception):
    """A pass ran other ops than the one that the profile describes."""


def same_path(ours: Record, theirs: Record) -> bool:
    return _outline(ours) == _outline(theirs)


def require_same_path(ours: Record, theirs: Record) -> None:
    if not same_path(ours, theirs):
        raise OtherPathError("the call runs other ops each time, though it starts from one state")


def _outline(record: Record) -> list[object]:
    return [(x.op, x.site.line, [y.shape for y in x.outputs]) for x in record.steps]
