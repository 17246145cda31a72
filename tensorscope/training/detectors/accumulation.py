"""Gradients that are applied twice, or never."""

import math
from collections import deque
from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from tensorscope.checks.catalog import define
from tensorscope.record.notation import counted, number_text
from tensorscope.record.steps import Site, Step
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.source import place
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.wording import owners, quoted, step_name
from tensorscope.training.events import Audit, Backward, Call, Update
from tensorscope.training.measurements import HostTransfer, gradient_norms, total
from tensorscope.training.optimizer_registry import optimizers_holding

NOT_CLEARED = define(
    "gradients-not-cleared", "A gradient that a step has applied is added to again.", "warning"
)
DISCARDED = define("gradients-discarded", "Gradients are computed and never applied.", "warning")

_REPEATS = 3
_MAX_WARM_UP = (
    10  # passes that a loop may throw away on purpose, as before it captures a CUDA graph
)
_LOSS_DEPTH = 4  # autograd nodes within which a loss function is met
_ORDER = "The order is `zero_grad`, `backward`, `step`."


class GradientsNotCleared(Detector):
    """Finds a step whose gradients still hold those of an earlier step.

    A gradient can be cleared where no event shows it, so what is left is measured.
    """

    checks = (NOT_CLEARED,)
    min_updates = _REPEATS
    reads_gradients = True

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._applied: set[int] = set()
        self._carried: dict[int, tuple[float, Site]] = {}  # the old norm, and the pass that added
        self._reused: dict[int, tuple[float, Site]] = {}  # by the update that is running
        self._first: int | None = None
        self._is_reported = self._was_by_hand = False
        self._has_optimizer: bool | None = None  # for the weights that the loop writes to by hand

    def before_backward(self, backward: Backward, undo: UndoStack) -> None:
        if not self._applied or self._is_reported:
            return
        stale = [x for x in backward.leaves if id(x) in self._applied]
        self._applied.difference_update(map(id, stale))
        norms, site = gradient_norms(stale), backward.site
        self._carried |= dict.fromkeys(norms, (0.0, site))

        def note(transfer: HostTransfer) -> None:
            for key in norms.keys() & self._carried.keys():
                self._carried[key] = transfer.number(norms[key]), site

        self.loop.when_read(list(norms.values()), note)

    def cleared(self, owner: Optimizer | nn.Module | None, ids: set[int], site: Site) -> None:
        self._applied -= ids
        for key in ids if self._carried else ():
            self._carried.pop(key, None)

    def gradients_edited(self, parameters: Sequence[torch.Tensor]) -> None:
        self._applied.difference_update(map(id, parameters))  # as for momentum by hand

    def before_update(self, update: Update) -> None:
        ids = update.norms.keys() & map(id, update.parameters)
        # Adversarial training moves the weights by hand, between the passes of an optimizer's step.
        if self._was_by_hand and self._carried and self._has_optimizer is None:
            self._has_optimizer = bool(optimizers_holding(ids))
            if self._has_optimizer:
                self._applied, self._carried = set(), {}
        self._was_by_hand = update.optimizer is None
        if self._was_by_hand and self._has_optimizer:
            return
        self._reused = {key: self._carried.pop(key) for key in ids & self._carried.keys()}
        self._applied |= ids
        if update.iteration:
            self.loop.checked.add(NOT_CLEARED.code)

    def after_update(self, update: Update) -> None:
        reused, self._reused = self._reused, {}
        ids = [key for key in map(id, update.parameters if reused else ()) if key in reused]
        if not (ids := [key for key in ids if reused[key][0] > 0]):
            return
        if self._first is None:  # once may be the seam between two phases of training
            self._first = update.iteration
            return
        self._is_reported = True
        names, old = self.loop.modules.names_of(ids), total([reused[key][0] for key in ids])
        trainable = sum(x.requires_grad for _, x in self.loop.modules.names.parameters())
        is_all = len(ids) >= max(len(update.norms), trainable)
        part = quoted(owners(names)) or f"{counted(len(ids), 'parameter')} outside the model"
        whose = "The gradients" if is_all else f"The gradients of {part}"
        by_hand = "`model.zero_grad()`" if names else "`.grad.zero_()` on each weight"
        fix = "`optimizer.zero_grad()`" if update.optimizer else by_hand
        violation = NOT_CLEARED(
            f"{whose} still had the norm {number_text(old)} when `backward` added to them. So "
            f"{step_name(update.optimizer)} ({place(update.site)}) applies those of earlier "
            "iterations again.",
            hint=f"Call {fix} after each step, or before the next `backward`.",
        )
        cause = "Nothing clears them between the step and this `backward`."
        module = "" if is_all or not names else owners(names)[0]
        own = (x.site for x in update.passes if ids[0] in x.parameter_ids)
        site = next(own, reused[ids[0]][1])
        self.loop.report(violation, site, self._first, op="backward", module=module, cause=cause)


class GradientsDiscarded(Detector):
    """Finds gradients that are cleared before their step, and loops in which no step comes.

    A pass whose `.grad` the loop has read was for something else, such as a saliency map, and one
    whose loss is not finite is a batch that the loop skips.
    """

    checks = (DISCARDED,)
    reads_gradients = True

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._empty_steps: list[tuple[Update, Site]] = []  # in a row, each with the clearing
        self._has_applied = False
        self._lost: deque[tuple[int, Backward]] = deque(maxlen=_MAX_WARM_UP)  # since an update
        self._lost_by_update: deque[tuple[int, int]] = deque(maxlen=_REPEATS)  # how many, and when
        self._unapplied: list[Backward] = []
        self._read: deque[Backward] = deque(maxlen=_MAX_WARM_UP)  # and then lost, before any update
        self._is_loss: dict[Site, bool] = {}  # of what the pass at each line starts from
        self._rebinding: Step | None = None
        self._in_training_mode = self._has_searched = self._collects = False

    def before_call(self, call: Call) -> None:
        self._in_training_mode |= call.trains and getattr(call.module, "training", False)

    def before_backward(self, backward: Backward, undo: UndoStack) -> None:
        if backward.site not in self._is_loss:
            names = (x.name() for x in backward.nodes[:_LOSS_DEPTH])
            self._is_loss[backward.site] = any("Loss" in x or "Entropy" in x for x in names)

    def discarded(self, passes: Sequence[Backward]) -> None:
        self.loop.checked.add(DISCARDED.code)
        iteration, last = self.loop.iterations.number - 1, passes[-1]

        def note(transfer: HostTransfer) -> None:
            if math.isfinite(transfer.number(last.reading)):
                self._lost.append((iteration, last))
            if len(self._lost) == _MAX_WARM_UP and not (self._has_applied or self._has_searched):
                self._has_searched = True
                self._report_no_step()

        if not any(x.is_read for x in passes):
            self.loop.when_read([last.reading], note)
        elif not (self._has_applied or last.for_input):
            self._read.append(last)

    def unapplied(self, passes: Sequence[Backward]) -> None:
        self.loop.checked.add(DISCARDED.code)
        self._unapplied = [] if any(x.is_read for x in passes) else list(passes)

    def before_update(self, update: Update) -> None:
        if not (passes := update.unchecked):
            return
        self.loop.checked.add(DISCARDED.code)
        cleared_at = passes[-1].cleared_at
        if cleared_at is None or any(update.norms.get(id(x)) for x in update.parameters):
            if not self._has_applied:
                self.loop.findings.withdraw(DISCARDED.code, "no step")
            self._has_applied, self._empty_steps = True, []
            self._check_accumulation(update)
        elif math.isfinite(passes[-1].loss) and len(self._empty_steps) < _REPEATS:
            self._empty_steps.append((update, cleared_at))
            if len(self._empty_steps) == _REPEATS:
                self._report_empty_steps()

    def audited(self, audit: Audit) -> None:
        if audit.passes and not self.loop.iterations.updates:
            self._rebinding = self._rebinding or _update_of_a_copy(audit)
            self._collects = self._collects or _keeps_gradients(audit)

    def finish(self) -> None:
        if self._has_applied:
            return
        if self._empty_steps:
            self._report_empty_steps()
        elif self._rebinding is not None:
            violation = DISCARDED(
                f"This `{self._rebinding.op}` computes new weights, which never reach the model.",
                hint="Update in place: `p -= lr * p.grad`, under `torch.no_grad()`.",
            )
            cause = "Assigning to a variable leaves the parameter that it named as it was."
            self.loop.report(violation, self._rebinding.site, 0, op=self._rebinding.op, cause=cause)
        elif len(self._lost) > 1 or len(self._unapplied) >= _REPEATS:
            self._report_no_step()
        elif self._only_logs_gradients():
            self._unapplied = list(self._read)
            self._report_no_step()

    def _only_logs_gradients(self) -> bool:
        """A loop in training mode that has an optimizer reads them to see why it does not learn."""
        if len(self._read) < _REPEATS or self._collects or not self._in_training_mode:
            return False
        return bool(self.loop.optimizers.kind_holding(self._read[0].parameter_ids))

    def _check_accumulation(self, update: Update) -> None:
        """The same number of batches lost before every step is no skipping of bad ones."""
        if not self._lost:
            self._lost_by_update.clear()
            return
        applied = update.unchecked[-1]
        site, lost = applied.site, [(n, x) for n, x in self._lost if self._is_like(x, applied)]
        self._lost.clear()
        self._lost_by_update.append((len(lost), lost[0][0] if lost else 0))
        counts = [count for count, _ in self._lost_by_update]
        if lost and counts == [len(lost)] * _REPEATS:
            share = f"{len(lost)} of every {len(lost) + 1}"
            violation = DISCARDED(
                f"The gradients of {'most' if len(lost) == _MAX_WARM_UP else share} backward "
                "passes are cleared before a step can apply them, so they do not accumulate.",
                hint="Call `zero_grad` once for each step, right after it.",
            )
            first = self._lost_by_update[0][1]
            self.loop.report(violation, lost[0][1].cleared_at or site, first, op="zero_grad")

    def _is_like(self, lost: Backward, applied: Backward) -> bool:
        """The same line, or another loss of the same weights. A score's pass may be for hooks."""
        if (lost.site, lost.site.own) == (applied.site, applied.site.own):
            return True
        is_loss = self._is_loss.get(lost.site, False) and not lost.for_input
        return is_loss and lost.parameter_ids == applied.parameter_ids

    def _report_empty_steps(self) -> None:
        update, site = self._empty_steps[0]
        violation = DISCARDED(
            f"{step_name(update.optimizer)} ({place(update.site)}) has no gradients to apply.",
            hint=_ORDER,
        )
        cause = f"`zero_grad` runs between `backward` ({place(update.passes[-1].site)}) and it."
        self.loop.report(violation, site, update.iteration, op="zero_grad", cause=cause)

    def _report_no_step(self) -> None:
        first, backward = self._lost[0] if self._lost else (0, self._unapplied[0])
        kind = self.loop.optimizers.kind_holding(backward.parameter_ids)
        # One that is left over from earlier training says nothing about a loop in eval mode.
        if not kind and self._in_training_mode:
            kind = next((type(x).__name__ for x in optimizers_holding(backward.parameter_ids)), "")
        if not kind:
            return
        fate = "pile up"
        if backward.cleared_at is not None:
            fate = f"are cleared ({place(backward.cleared_at)})"
        count = counted(len(self._lost) or len(self._unapplied), "pass", "passes")
        violation = DISCARDED(
            f"The gradients of {count} in a row {fate}, and the weights never change.",
            hint=f"Call `optimizer.step()`, with its brackets. {_ORDER}",
        )
        cause = f"`{kind}.step` is not called."
        self.loop.report(violation, backward.site, first, op="backward", cause=cause, key="no step")


def _keeps_gradients(audit: Audit) -> bool:
    """Whether the loop holds a result in the shape of a weight, as a Fisher matrix is."""
    shapes, record = {x.shape for _, x in audit.names.parameters() if x.ndim > 1}, audit.record
    held = (record.producer(value) for x, value in audit.tracer.flow.live() if x.shape in shapes)
    return any(step is not None and step.call is None for step in held)


def _update_of_a_copy(audit: Audit) -> Step | None:
    """A `p - lr * p.grad` after a backward pass, whose result no later step takes."""
    record, has_passed = audit.record, False
    used = {source for step in record.steps for source in step.sources}
    for step in record.steps:
        has_passed |= step.op == "backward"
        if has_passed and step.op in ("sub", "add") and step.call is None:
            weight, *others = step.operands
            if (maker := record.producer(weight)) and maker.op in ("data", "detach"):
                weight = maker.operands[0]
            is_alike = len(others) == 1 and others[0].shape == weight.shape
            if weight.origin == "parameter" and is_alike and step.index not in used:
                return step
    return None
