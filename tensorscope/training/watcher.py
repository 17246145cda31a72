"""Turns a loop's events into iterations, and says when one has gone wrong."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from tensorscope.hooks.runner import Hook
from tensorscope.record.exceptions import exception_chain, traceback_entries
from tensorscope.torch_compat.global_state import grad_mode
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.frame_notes import FrameNotes
from tensorscope.tracing.ops import Op
from tensorscope.tracing.sites import Sites
from tensorscope.training.distributed.job import Job
from tensorscope.training.distributed.rank_monitor import RankMonitor
from tensorscope.training.incidents import Incident
from tensorscope.training.loop_hooks import LoopHooks
from tensorscope.training.loop_mode import AnyCallable
from tensorscope.training.measurements import local_values, loss_of
from tensorscope.training.metrics import LoopMetrics
from tensorscope.training.module_registry import ModuleRegistry
from tensorscope.training.replay_log import LogEntry, ReplayLog, is_differentiated


class Watcher:
    """Logs, measures and checks what a loop does, and reports each incident.

    It is the loop's `LoopListener`. `root` is None if the model is not known in advance.
    """

    def __init__(
        self,
        root: nn.Module | None,
        hooks: list[Hook],
        job: Job,
        report: Callable[[Incident], None],
    ) -> None:
        self.job = job
        self.modules, self.hooks, self.monitor = (
            ModuleRegistry(root),
            LoopHooks(hooks),
            RankMonitor(),
        )
        self.metrics = LoopMetrics(self.modules, self.hooks)
        self.is_logging = True  # until there is nothing more to explain
        self._report = report
        self._log, self._sites = ReplayLog(), Sites()
        self._running: FrameNotes[LogEntry] = FrameNotes()  # for `crash` to find
        self._scaled: tuple[Any, Any] = (None, None)  # a loss, and what a GradScaler made of it

    def call(
        self, module: nn.Module, arguments: Arguments, original: AnyCallable, frame: FrameType
    ) -> Any:
        self.modules.register(module, frame)
        trains = is_differentiated(arguments, module.parameters())
        observers = [self.monitor] if self._is_monitoring() else []

        def run() -> Any:
            if not (observers or self.hooks.wanted):
                return original(module, *arguments[0], **arguments[1])
            self.monitor.site = self._sites.users(frame)
            with UndoStack() as undo:
                tracer = self.hooks.start_tracer(undo, self.modules.names, observers)
                return tracer.run_call(module, *arguments, original)

        return self._logged(module, arguments, frame, trains, run)

    def op(self, op: Op, func: AnyCallable, arguments: Arguments, frame: FrameType) -> Any:
        _, invoke = self._sites.locate(frame)
        trains = is_differentiated(arguments)
        if op.name == "backward" and (seeds := self._seeds(func, arguments)):
            return self._backward(seeds, frame, lambda: invoke(func, *arguments))

        def run() -> Any:
            if not self.hooks.reach_ops:
                return invoke(func, *arguments)
            with UndoStack() as undo:
                tracer = self.hooks.start_tracer(undo, self.modules.names)
                tracer.paused = True
                return tracer.run_op(op, func, arguments, frame)

        return self._logged(func, arguments, frame, trains, run)

    def tap(self, name: str, tensor: Any) -> Any:
        with UndoStack() as undo:
            return self.hooks.start_tracer(undo, self.modules.names).tap(name, tensor)

    def scaled(self, loss: Any, result: Any) -> None:
        self._scaled = loss, result

    def step(self, optimizer: Optimizer, scaler: GradScaler | None, again: bool = False) -> None:
        self._end_iteration(lambda: self.metrics.step(optimizer, scaler, again))
        if self.job.last_iteration is not None:  # it has failed, and goes on only for the others
            with no_torch_function():
                for group in optimizer.param_groups:
                    for gradient in (x.grad for x in group["params"] if x.grad is not None):
                        local_values(gradient).nan_to_num_(0, 0, 0)

    def finish(self) -> None:
        """Check what has happened since the last step."""
        self._end_iteration(self.metrics.check_remaining)

    def crash(self, error: Exception) -> Incident:
        """The incident of an exception that has ended the loop.

        The traceback has the entry, so an error that the loop catches is never held.
        """
        self.job.detect_group()
        entry = None
        for link in exception_chain(error, explicit=True):
            found = (self._running.at(x.tb_frame) for x in traceback_entries(link))
            entry = entry or next(filter(None, reversed(list(found))), None)
        entry = entry or self._log.latest()
        return Incident(self.metrics.iteration, "error", [entry] if entry else [], error=error)

    def close(self) -> None:
        self._log.release()
        self.metrics.close()
        self.hooks.close()
        self.monitor.clear()
        self.modules.release_names()
        self._scaled = (None, None)

    def _is_monitoring(self) -> bool:
        self.job.detect_group()
        return self.job.has_joined and self.is_logging

    def _logged(
        self,
        target: AnyCallable,
        arguments: Arguments,
        frame: FrameType,
        trains: bool,
        run: AnyCallable,
    ) -> Any:
        entry = self._begin(target, arguments, frame) if trains else None
        try:
            result = run()
        except Exception:
            if entry := entry or self._begin(target, arguments, frame):
                self._log.end(entry, arguments, None)
                _pinned = self._running.pin(entry)
            raise
        if entry is not None:
            self._log.end(entry, arguments, result)
        return result

    def _begin(
        self, target: AnyCallable, arguments: Arguments, frame: FrameType
    ) -> LogEntry | None:
        if not self.is_logging:
            return None
        return self._log.begin(target, arguments, self._sites.users(frame))

    def _seeds(self, func: AnyCallable, arguments: Arguments) -> list[tuple[Any, Any]]:
        """Each loss with its cotangent or None; empty if torch is about to refuse the call."""
        args, kwargs = arguments
        given = kwargs.get("gradient" if func is torch.Tensor.backward else "grad_tensors")
        losses = list(args[0]) if isinstance(args[0], tuple | list) else [args[0]]
        cotangents = list(given) if isinstance(given, tuple | list) else [given] * len(losses)
        seeds = list(zip(losses, cotangents, strict=False))
        for loss, cotangent in seeds:
            if not (isinstance(loss, torch.Tensor) and loss.requires_grad):
                return []
            if cotangent is None and loss.numel() != 1:
                return []
        plain, scaled = self._scaled
        return [(plain if loss is scaled else loss, cotangent) for loss, cotangent in seeds]

    def _backward(self, seeds: list[tuple[Any, Any]], frame: FrameType, run: AnyCallable) -> Any:
        entry = self._begin(torch.autograd.backward, (tuple(seeds), {}), frame)
        is_scaled, self._scaled = self._scaled[0] is not None, (None, None)
        with no_torch_function(), unobserved():
            loss = loss_of(seeds)
        site = self.monitor.site = self._sites.users(frame)
        losses = [tensor for tensor, _ in seeds]
        with UndoStack() as undo:
            if self._is_monitoring():
                self.monitor.before_backward(undo, losses, loss)
            try:
                result = run()
            except Exception:
                _pinned = entry and self._running.pin(entry)
                raise
        self.hooks.close()
        with no_torch_function(), unobserved():
            self.metrics.backward(loss, entry, site, is_scaled)
        if self.metrics.is_full:
            self.finish()
        return result

    def _end_iteration(self, check: Callable[[], list[Incident]]) -> None:
        try:
            with no_torch_function(), unobserved(), grad_mode(False):
                incidents = check()
            if all(x.kind == "expectation" for x in incidents) and self.job.is_stopping():
                text = "Another rank met a NaN or inf, so this one stops with it."
                incidents.append(Incident(max(self.metrics.iteration - 1, 0), "peer", [], text))
            for incident in incidents:
                self._report(incident)
        finally:
            self._log.stepped()
            self.monitor.clear()
            self.modules.release_names()
