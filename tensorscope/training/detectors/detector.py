"""How a check takes part in a watch."""

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from tensorscope.checks.catalog import Check, Violation
from tensorscope.checks.guard import guarded
from tensorscope.checks.located import finding
from tensorscope.record.findings import Cause, Finding
from tensorscope.record.steps import Record, Site
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.sites import Sites
from tensorscope.training.distributed.job import Job
from tensorscope.training.events import Audit, Backward, Call, Clip, Update
from tensorscope.training.findings import LoopFindings
from tensorscope.training.history import MetricsHistory
from tensorscope.training.incidents import Incident
from tensorscope.training.iterations import Iterations
from tensorscope.training.measurements import HostTransfer, Readings
from tensorscope.training.module_registry import ModuleRegistry
from tensorscope.training.optimizer_registry import OptimizerRegistry
from tensorscope.training.weight_samples import Movement


@dataclass(eq=False)
class Loop:
    """What the detectors know of the loop, and where they report.

    Attributes:
        audit: The one that is recording, if any is.
        wants_audit: Set it to have the next iteration audited.
        wants_samples: While it is set, every update has its `moved`.
        train_called_in: The latest iteration in which the loop has called a module's `train()`.
        checked: The checks that have had something to look at.
        record: Holds the watch's gaps.
    """

    modules: ModuleRegistry
    job: Job
    findings: LoopFindings
    iterations: Iterations = field(default_factory=Iterations)
    readings: Readings = field(default_factory=Readings)
    optimizers: OptimizerRegistry = field(default_factory=OptimizerRegistry)
    history: MetricsHistory = field(default_factory=MetricsHistory)
    sites: Sites = field(default_factory=Sites)
    audit: Audit | None = None
    wants_audit: bool = False
    wants_samples: bool = False
    train_called_in: int = -1
    checked: set[str] = field(default_factory=set)
    record: Record = field(default_factory=Record)

    def here(self) -> Site:
        """The user's line that is running."""
        return self.sites.users(sys._getframe(1))

    def report(
        self,
        violation: Violation,
        site: Site,
        iteration: int,
        *,
        op: str = "",
        module: str = "",
        cause: str = "",
        key: Hashable = None,
    ) -> None:
        """Establish a finding, unless its check has one under this key. `iteration` is the first
        that had the fault."""
        found = finding(violation, cause=Cause(cause))
        self.findings.add(replace(found, op=op, module=module, site=site, iteration=iteration), key)

    def when_read(self, readings: Sequence[object], use: Callable[[HostTransfer], None]) -> None:
        """Call `use` once these detached tensors are on the host. On an accelerator that is just
        before the next `before_update`, or before `finish`."""

        def guarded_use(transfer: HostTransfer) -> None:
            with guarded(self.record, "A check of the loop"):
                use(transfer)

        self.readings.request(readings, guarded_use)


class Detector:
    """Override the events that matter. They run with no torch function mode and no autocast.

    A detector changes nothing, makes no device wait, and holds no tensor or module for longer than
    an iteration. One that raises becomes a gap.

    Attributes:
        checks: Those that it makes.
        min_updates: How many a loop needs before their silence means anything.
        reads_gradients: Whether it needs each `.grad` and the optimizer's parameters to be the
            model's own.
    """

    checks: ClassVar[Sequence[Check]] = ()
    min_updates: ClassVar[int] = 0
    reads_gradients: ClassVar[bool] = False

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def start(self, undo: UndoStack) -> None:
        """The watch begins. The place to hold an `Interception`, whose handler is not guarded."""

    def before_call(self, call: Call) -> None: ...

    def after_call(self, call: Call, output: Any) -> None: ...

    def before_op(self, op: Op, arguments: Arguments, site: Site) -> None:
        """An op of the loop's own, between its calls. Other function modes are still on."""

    def before_backward(self, backward: Backward, undo: UndoStack) -> None:
        """The graph is whole. `undo` closes once the pass has run."""

    def after_backward(self, backward: Backward) -> None: ...

    def differentiated(self, inputs: Sequence[torch.Tensor]) -> None:
        """`torch.autograd.grad` is asked for the gradients of these."""

    def before_clip(self, clip: Clip) -> None: ...

    def cleared(self, owner: Optimizer | nn.Module | None, ids: set[int], site: Site) -> None:
        """The gradients of these parameters are cleared, by the owner's `zero_grad` or by hand."""

    def gradients_edited(self, parameters: Sequence[torch.Tensor]) -> None:
        """The loop's own op is about to write to their gradients, or to replace them."""

    def written(self, tensors: Sequence[torch.Tensor], by_update: bool) -> None:
        """The loop's own op is about to write to these, which may be weights or their views."""

    def written_by_hand(self, parameters: Sequence[torch.Tensor]) -> None:
        """The same, for those that have had gradients which no optimizer has applied."""

    def unapplied(self, passes: Sequence[Backward]) -> None:
        """No update has followed them by the loop's end, or by the limit on passes."""

    def discarded(self, passes: Sequence[Backward]) -> None:
        """Their gradients were cleared together, and no update will apply them."""

    def before_update(self, update: Update) -> None:
        """Its losses and gradients have been measured, and have not made it a failure."""

    def after_update(self, update: Update) -> None: ...

    def moved(self, update: Update, movement: Movement) -> None:
        """What a sampled update did to the weights. On an accelerator it comes an update later."""

    def model_changes(self) -> None:
        """A model is being built or moved. Let go of the modules, which may have been dropped."""

    def observers(self, audit: Audit) -> Iterable[Observer]:
        """For an audit that is about to begin, and has no tracer yet."""
        return ()

    def audited(self, audit: Audit) -> None:
        """It has ended. An update that ended it has had its `before_update`."""

    def explain(self, incident: Incident) -> Iterable[Finding]:
        """What earlier iterations tell about why this one has failed."""
        return ()

    def finish(self) -> None:
        """The loop has ended, in any way. Report what it was too short to establish."""


class Detectors:
    """Sends each event to the detectors that listen for it."""

    def __init__(self, loop: Loop, kinds: Iterable[type[Detector]]) -> None:
        self._record = loop.record
        self._all = [kind(loop) for kind in kinds]
        self._handlers: dict[str, list[Callable[..., Any]]] = {}
        self.checks = [check for x in self._all for check in x.checks]
        self.min_updates = {check.code: x.min_updates for x in self._all for check in x.checks}

    def send(self, event: str, *args: Any) -> list[Any]:
        """Return what they have yielded, in one list."""
        if (handlers := self._handlers.get(event)) is None:
            base = getattr(Detector, event)
            handlers = [getattr(x, event) for x in self._all if getattr(type(x), event) is not base]
            self._handlers[event] = handlers
        results: list[Any] = []
        for handler in handlers:
            try:
                results += handler(*args) or ()
            except Exception:  # entering the guard takes longer than most detectors
                codes = ", ".join(f"`{x.code}`" for x in handler.__self__.checks)  # type: ignore[attr-defined]
                with guarded(self._record, f"The check for {codes}"):
                    raise
        return results

    def drop_gradient_readers(self) -> list[Check]:
        """Switch off those that read gradients, and return their checks."""
        dropped = [check for x in self._all if x.reads_gradients for check in x.checks]
        self._all, self._handlers = [x for x in self._all if not x.reads_gradients], {}
        return dropped

    def drop_all(self) -> None:
        self._all, self._handlers = [], {}
