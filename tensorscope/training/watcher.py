"""Hands each event of a loop to the log, the audits, the metrics and the detectors."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensorscope.checks.device_asserts import unless_device_failed
from tensorscope.hooks.runner import Hook
from tensorscope.record.steps import Site
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.backward import autograd_graph
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.training.audits import Audits
from tensorscope.training.call_log import CallLog
from tensorscope.training.detectors.detector import Detectors, Loop
from tensorscope.training.detectors.registry import DETECTORS
from tensorscope.training.distributed.deepspeed import DeepSpeedEvents
from tensorscope.training.distributed.job import Job
from tensorscope.training.distributed.rank_monitor import RankMonitor
from tensorscope.training.distributed.stopping import Stopping
from tensorscope.training.events import Backward, Call, ShardedStep, Update
from tensorscope.training.findings import LoopFindings
from tensorscope.training.incidents import Incident
from tensorscope.training.inference import InferenceCheck
from tensorscope.training.loop_hooks import LoopHooks
from tensorscope.training.loop_mode import AnyCallable, LoopMode, Scaling
from tensorscope.training.measurements import loss_of
from tensorscope.training.metrics import LoopMetrics
from tensorscope.training.module_registry import ModuleRegistry, has_trainable
from tensorscope.training.replay_log import is_differentiated
from tensorscope.training.seeds import Seeds, functional_inputs, seeds_of
from tensorscope.training.tested_losses import TESTS, TestedLosses
from tensorscope.training.updates import Updates

_OUTSIDE_THE_GRAPH = ("data", "detach", "set_grad", "set_data")


class Watcher:
    """The loop's `LoopListener`. `root` is None if the model is not known in advance.

    `report` is given each incident, and `tell` is called when there are findings to tell.
    """

    def __init__(
        self,
        root: nn.Module | None,
        hooks: list[Hook],
        job: Job,
        findings: LoopFindings,
        report: Callable[[Incident], None],
        tell: Callable[[], None],
    ) -> None:
        self.job, self.modules, self.hooks = job, ModuleRegistry(root), LoopHooks(hooks)
        self.monitor, self.log, self.stopping = RankMonitor(), CallLog(), Stopping(job)
        self.loop = loop = Loop(self.modules, job, findings)
        self.detectors = Detectors(loop, DETECTORS)
        self.audits = Audits(loop, self.detectors, self.hooks, self._observers)
        self.metrics = LoopMetrics(loop, self.hooks, self.log)
        self.updates = Updates(loop, self.detectors, self.metrics, self.log, self._conclude)
        self._inference = InferenceCheck(loop, self.log, report)
        self._tested = TestedLosses(loop, self.log)
        self._report, self._tell = report, tell
        self._scaled: tuple[Any, Any] = (None, None)  # a loss, and what a GradScaler made of it

    def start(self, undo: UndoStack) -> None:
        self.loop.optimizers.start(undo, self.loop.here)
        self.detectors.send("start", undo)
        mode = LoopMode(self)
        self._deepspeed = DeepSpeedEvents(self, mode, undo)
        mode.start(undo)

    def call(
        self, module: nn.Module, arguments: Arguments, original: AnyCallable, frame: FrameType
    ) -> Any:
        self.modules.register(module, frame)
        self._deepspeed.attach()
        observers = self._observers()
        with no_torch_function(), unobserved():
            trains = torch.is_grad_enabled() and (
                has_trainable(module) or is_differentiated(arguments)
            )
            call = Call(module, arguments, self.loop.sites.users(frame), trains)
            self.updates.end_by_hand()
            audit = self.audits.before_call(call)
            self.detectors.send("before_call", call)

        def run() -> Any:
            if not (audit or observers or self.hooks.wanted):
                return original(module, *arguments[0], **arguments[1])
            self.monitor.site = call.site
            with UndoStack() as undo:
                if audit is None:
                    tracer = self.hooks.start_tracer(undo, self.modules.names, observers)
                else:
                    tracer = self.audits.start_tracer(audit, undo, for_module=True)
                first = len(tracer.record.steps)
                output = tracer.run_call(module, *arguments, original)
                call.steps = range(first, len(tracer.record.steps) if audit else 0)
                return output

        try:
            output = self.log.run(module, None, arguments, call.site, trains, run)
            with no_torch_function(), unobserved():
                self.detectors.send("after_call", call, output)
            if not trains:
                self._inference.check(call, output)
        finally:
            call.arguments = (), {}
        self._tell()
        return output

    def op(self, op: Op, func: AnyCallable, arguments: Arguments, frame: FrameType) -> Any:
        site, invoke = self.loop.sites.locate(frame)
        with no_torch_function():
            trains = op.name == "backward" or is_differentiated(arguments)
        builds_graph = trains and op.name not in _OUTSIDE_THE_GRAPH
        is_bookkeeping = self.updates.before_op(op, arguments, site, builds_graph)
        if self.stopping.is_due and self.updates.op_writes_weights:
            return arguments[1].get("out", arguments[0][0])
        audit = None if is_bookkeeping else self.audits.before_op(builds_graph)
        self.detectors.send("before_op", op, arguments, site)
        if op.name in TESTS and arguments[0]:
            self._tested.add(arguments[0][0])

        def run() -> Any:
            if audit is None and (op.name == "backward" or not self.hooks.reach_ops):
                return invoke(func, *arguments)
            with UndoStack() as undo:
                if audit is None:
                    tracer = self.hooks.start_tracer(undo, self.modules.names)
                else:
                    tracer = self.audits.start_tracer(audit, undo, for_module=False)
                tracer.paused = True
                return tracer.run_op(op, func, arguments, frame)

        if op.name == "backward" and (seeds := seeds_of(func, arguments)):
            return self.backward(seeds, site, run)
        if func is torch.autograd.grad:
            return self._functional_backward(op, arguments, site, run)
        if op.name == "set_grad" or (op.name == "data" and arguments[0][0].is_leaf):
            return run()
        return self.log.run(func, op, arguments, site, trains, run)

    def tap(self, name: str, tensor: Any) -> Any:
        with UndoStack() as undo:
            return self.hooks.start_tracer(undo, self.modules.names).tap(name, tensor)

    def queried(self, op: Op, args: Sequence[Any], result: Any) -> None:
        if type(result) is float and args and not math.isfinite(result):
            self._tested.add(args[0])
        if (audit := self.loop.audit) is not None:
            with no_torch_function():
                for observer in audit.tracer.observers:
                    if isinstance(observer, Observer):
                        observer.after_query(audit.tracer, op, args, result)

    def gradient_read(self) -> None:
        self.updates.gradient_read()

    def scaled(self, loss: Any, result: Any) -> None:
        self._scaled = loss, result

    def clip(self, op: str, parameters: list[torch.Tensor], limit: Any, frame: FrameType) -> None:
        with no_torch_function(), unobserved():
            self.updates.clip(op, parameters, limit, self.loop.sites.users(frame))

    def cleared(self, owner: Optimizer | nn.Module, frame: FrameType) -> None:
        with no_torch_function():
            self.updates.cleared(owner, self.loop.sites.users(frame))

    def step(self, optimizer: Optimizer, scaling: Scaling | None, again: bool) -> None:
        self.updates.step(optimizer, scaling, again)
        self.hold_back(optimizer)

    def sharded_step(self, update: Update, step: ShardedStep) -> None:
        self.updates.sharded_step(update, step)

    def hold_back(self, optimizer: Optimizer) -> None:
        """Keep it from updating the weights of a rank that goes on only for the others."""
        if self.stopping.is_due:  # an optimizer passes over a parameter that has no gradient
            with no_torch_function():
                for group in optimizer.param_groups:
                    for parameter in group["params"]:
                        parameter.grad = None

    def stepped(self, optimizer: Optimizer) -> None:
        self.updates.stepped(optimizer)
        self._tell()

    def model_changes(self) -> None:
        """Let go of the modules, which may have been dropped, and of the weak references to their
        parameters, which `swap_tensors` refuses."""
        self.audits.end()
        self.detectors.send("model_changes")
        self.log.model_changes()
        self.modules.release_names()

    def finish(self) -> None:
        """Check what has happened since the last update."""
        self.updates.check_remaining()

    def finish_detectors(self) -> None:
        """The loop has ended, in any way."""
        with no_torch_function(), unobserved(), unless_device_failed():
            self.updates.end_by_hand()
            self.audits.end()
            self.loop.readings.fetch()
            self.detectors.send("finish")
            self.loop.readings.fetch()

    def crash(self, error: Exception) -> Incident:
        self.job.detect_group()
        return self.log.crash(error, self.loop, lambda: self.abandoned(has_raised=True))

    def abandoned(self, has_raised: bool) -> Incident | None:
        """The NaN or inf at which the loop has ended by itself, before any update could."""
        iterations = self.loop.iterations
        with no_torch_function(), unobserved(), suppress(RuntimeError):  # a device has asserted
            passes = [x for x in iterations.pending if x.cleared_at is None]
            passes += self._tested.bad(has_raised)
            return self.metrics.check_abandoned(iterations.number, passes) if passes else None
        return None

    def stop_explaining(self) -> None:
        """After a failure, NaNs would mislead every check, and a second one is not replayed."""
        self.log.is_on = False
        self.audits.close()
        self.detectors.drop_all()

    def close(self) -> None:
        self.stop_explaining()
        self._tested.clear()
        self.log.close()
        self.updates.close()
        self.hooks.close()
        self.monitor.clear()
        self.modules.release_names()
        self._scaled = (None, None)

    def _observers(self) -> Sequence[Observer]:
        self.job.detect_group()
        return [self.monitor] if self.job.has_joined and self.log.is_on else ()

    def backward(self, seeds: Seeds, site: Site, run: AnyCallable) -> Any:
        (plain, scaled), self._scaled = self._scaled, (None, None)
        seeds = [(plain if loss is scaled else loss, cotangent) for loss, cotangent in seeds]
        with no_torch_function(), unobserved():
            backward = _described(seeds, site)
        backward.is_scaled = plain is not None
        self.updates.before_backward(backward)
        self._tested.before_backward()
        with UndoStack() as undo:
            with no_torch_function(), unobserved():
                if not self.loop.iterations.pending:
                    self.monitor.forget_passes()
                if (audit := self.loop.audit) is not None:
                    audit.passes.append(backward)
                self.detectors.send("before_backward", backward, undo)
            if self._observers():
                self.monitor.site = site
                self.monitor.before_backward(undo, backward.losses, backward.reading)
            undo.callback(_let_go_of_graph, backward)
            result = self.log.run_backward(backward, seeds, run)
        self.hooks.close()
        with no_torch_function(), unobserved():
            self.updates.after_backward(backward)
            self.detectors.send("after_backward", backward)
            self.audits.after_backward()
        if self.loop.iterations.is_full:
            self.finish()
        self._tell()
        return result

    def _functional_backward(
        self, op: Op, arguments: Arguments, site: Site, run: AnyCallable
    ) -> Any:
        """`torch.autograd.grad` is an iteration's backward pass if an update follows no other."""
        with no_torch_function(), unobserved():
            inputs, seeds = functional_inputs(arguments)
            self.detectors.send("differentiated", inputs)
            if seeds:
                backward = Backward(site, loss_of(seeds), (), (), inputs)
        if not seeds:
            return self.log.run(torch.autograd.grad, op, arguments, site, True, run)
        gradients = self.log.run_backward(backward, seeds, run)
        with no_torch_function(), unobserved():
            self.updates.after_functional(backward, gradients)
        return gradients

    def _conclude(self, check: Callable[[], list[Incident]], update: Update | None) -> None:
        """End an iteration, with the incidents that `check` finds."""
        try:
            with no_torch_function(), unobserved():
                incidents = check()
            if (
                all(x.kind == "expectation" for x in incidents)
                and self.stopping.others_have_failed()
            ):
                text = "Another rank met a NaN or inf, so this one stops with it."
                number = max(self.loop.iterations.number - 1, 0)
                incidents.append(Incident(number, "peer", [], text))
            if update is not None and all(x.kind == "expectation" for x in incidents):
                with no_torch_function(), unobserved():
                    self.detectors.send("before_update", update)
            if update is None or not (update.shares or update.skipped) or update.unchecked:
                self.audits.end(None if incidents or not update or update.skipped else update)
                self.audits.next_round()
            for incident in incidents:
                self._report(incident)
        finally:
            self.log.stepped(update)
            self.monitor.clear()
            self.modules.release_names()


def _described(seeds: Seeds, site: Site) -> Backward:
    losses = [loss for loss, _ in seeds]
    nodes = autograd_graph(losses)
    leaves = [node.variable for node in nodes if type(node).__name__ == "AccumulateGrad"]
    return Backward(site, loss_of(seeds), losses, nodes, leaves)


def _let_go_of_graph(backward: Backward) -> None:
    backward.losses = backward.nodes = ()
