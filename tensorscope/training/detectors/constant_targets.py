"""Finds a classification loss whose labels are all of one class, or all ignored."""

import functools
import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from tensorscope.checks.catalog import define
from tensorscope.checks.guard import guarded
from tensorscope.checks.lineage.search import setters
from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.checks.lineage.wording import link, step_phrase
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.silent.producers import has_weights, unrearranged, upstream
from tensorscope.record.findings import Cause
from tensorscope.record.notation import counted, number_text
from tensorscope.record.op_traits import CASTS, CONSTANTS
from tensorscope.record.steps import Record, Site, Step, Value
from tensorscope.torch_compat.internals import no_torch_function, unobserved, view_base
from tensorscope.torch_compat.nesting import Arguments, first_tensor
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.tracer import Tracer
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.target_reader import (
    BINARY_LOSSES,
    CLASS_LOSSES,
    is_trained_on,
    prediction_and_target,
)
from tensorscope.training.events import Audit, Call
from tensorscope.training.measurements import HostTransfer

CONSTANT_TARGET = define(
    "constant-target", "Every label is of one class, or is ignored.", "warning"
)

_LOSSES = frozenset({*CLASS_LOSSES, *BINARY_LOSSES})
_CRITERIA = {nn.CrossEntropyLoss, nn.NLLLoss, nn.BCELoss, nn.BCEWithLogitsLoss}
_TRUNCATING = CASTS | {"floor_divide", "floor", "trunc"}
# A class may be rare, so it takes this many batches and samples in a row: as the loop runs, when
# only audits can see the loss, and when the loop has ended.
_RUNNING, _AUDITED, _ENDED = (200, 10_000), (32, 32), (5, 32)
_MAX_LOSSES = 64


@dataclass
class _Labels:
    """Those of one loss, for as long as they are all the same.

    Attributes:
        step: The loss, once an audit has shown that its labels are data.
        label: NaN while all are ignored.
        collapse: The step that made them all the same, if the loop has one.
        head: The weight of the layer that makes its scores.
        holder: The tensor that they were a view of the first time, and where in it they began.
    """

    first: int
    step: Step | None = None
    label: float = math.nan
    batches: int = 0
    samples: int = 0
    collapse: Step | None = None
    head: str = ""
    holder: tuple[weakref.ref[torch.Tensor], int] | None = None
    is_reused: bool = False


class _LossObserver(Observer):
    def __init__(self, detector: "ConstantTargets") -> None:
        self._detector = detector
        self.steps: list[Step] = []

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        if op.name in _LOSSES:
            with guarded(tracer.record, "The check of labels"), no_torch_function(), unobserved():
                if self._detector.read(step.site, arguments, op.name in CLASS_LOSSES):
                    self.steps.append(step)


class ConstantTargets(Detector):
    """Looks at every batch of a loss until one has another label, which is mostly the first."""

    checks = (CONSTANT_TARGET,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._open: dict[Site, _Labels] = {}
        self._closed: set[Site] = set()
        self._taught: set[str] = set()  # the heads of the losses that are closed
        self._observer = _LossObserver(self)
        self._first_input: weakref.ref[torch.Tensor] | None = None
        self._is_full_batch = True

    def before_op(self, op: Op, arguments: Arguments, site: Site) -> None:
        if self._open and op.name in _LOSSES and site in self._open and not self.loop.audit:
            with no_torch_function(), unobserved():
                self.read(site, arguments, op.name in CLASS_LOSSES)

    def before_call(self, call: Call) -> None:
        if type(call.module) in _CRITERIA:
            if self._open and call.site in self._open and not self.loop.audit:
                args, kwargs = call.arguments
                ignored = getattr(call.module, "ignore_index", None)
                self.read(
                    call.site, (args, kwargs | {"ignore_index": ignored}), ignored is not None
                )
        elif self._is_full_batch and call.trains and (self._open or not self._closed):
            if (tensor := first_tensor(call.arguments)) is None:
                return
            self._first_input = self._first_input or weakref.ref(tensor)
            self._is_full_batch = self._first_input() is tensor

    def observers(self, audit: Audit) -> Iterable[Observer]:
        self._observer = _LossObserver(self)
        return [self._observer]

    def audited(self, audit: Audit) -> None:
        steps, self._observer.steps = self._observer.steps, []
        for step in steps:
            head = _head(step, audit.record)
            if step.site in self._open and (step.failed or _is_meant(step, audit.record)):
                self._close(step.site)
            if (labels := self._open.get(step.site)) is None:
                self._taught.update(filter(None, [head]))
                continue
            labels.step, labels.head = step, head
            labels.collapse = _collapse(step.argument(1, "target"), audit.record) or labels.collapse
            self._judge(labels, _RUNNING if _is_in_the_loop(step) else _AUDITED)
        hidden = (x for x in self._open.values() if x.step and not _is_in_the_loop(x.step))
        if steps and any(x.batches < _AUDITED[0] for x in hidden):
            self.loop.wants_audit = True

    def finish(self) -> None:
        for labels in self._open.values():
            self._judge(labels, _ENDED)

    def read(self, site: Site, arguments: Arguments, has_classes: bool) -> bool:
        """Add a batch's labels to those of the loss at this site. Return whether they count."""
        prediction, target = prediction_and_target(arguments)
        if site in self._closed or not is_trained_on(prediction, target):
            return False
        if site not in self._open and len(self._open) >= _MAX_LOSSES:
            return False
        self.loop.checked.add(CONSTANT_TARGET.code)
        labels = self._open.setdefault(site, _Labels(self.loop.iterations.number))
        base = target if (viewed := view_base(target)) is None else viewed
        if labels.holder is None:
            labels.holder = weakref.ref(base), int(target.storage_offset())
        else:
            labels.is_reused = labels.holder[0]() is base
            labels.is_reused &= labels.holder[1] == target.storage_offset()
        ignored = arguments[1].get("ignore_index", -100) if has_classes else None
        span = _span(target, has_classes, ignored)
        samples = len(target) if target.ndim else 1
        self.loop.when_read([span], functools.partial(self._add, site, span, samples))
        return True

    def _add(self, site: Site, span: torch.Tensor, samples: int, transfer: HostTransfer) -> None:
        if (labels := self._open.get(site)) is None:
            return
        low, high = transfer.numbers(span)
        if low <= high:
            if low != high or not (math.isnan(labels.label) or labels.label == low):
                self._close(site)
                return
            labels.label = float(low)
        labels.batches, labels.samples = labels.batches + 1, labels.samples + samples
        self._judge(labels, _RUNNING)

    def _judge(self, labels: _Labels, enough: tuple[int, int]) -> None:
        step, collapse = labels.step, labels.collapse
        if step is None or (labels.is_reused and not self._is_full_batch):
            return
        kinds = {x.label for x in self._open.values() if not math.isnan(x.label)}
        if len(kinds) > 1 or (labels.head in self._taught and collapse is None):
            return  # a loss for each class, as a discriminator has
        if collapse is not None and _is_certain(collapse):
            enough = (3, 1)
        if labels.batches >= enough[0] and labels.samples >= enough[1]:
            self._report(labels, step)

    def _report(self, labels: _Labels, step: Step) -> None:
        what = "ignored" if math.isnan(labels.label) else number_text(labels.label)
        batches = counted(labels.batches, "batch", "batches")
        details = f"Every label that `{step.op}` was given in {batches} is {what}."
        hint = "Check how the labels are made, and that the data are not sorted by class."
        cause, where = Cause(), labels.collapse or step
        if (collapse := labels.collapse) is not None:
            stats = collapse.operands[0].stats
            assert stats is not None
            span = f"{number_text(stats.min)} to {number_text(stats.max)}"
            text = f"They ranged from {span} until {step_phrase(collapse)}."
            cause = Cause(text, collapse.index, "", (link(collapse, collapse.outputs[0], what),))
            hint = "Check that step, and that the labels are not scaled as the inputs are."
        found = at_step(finding(CONSTANT_TARGET(details, hint=hint), cause=cause), where)
        found = replace(found, step=None, site=found.site.shown, iteration=labels.first)
        self.loop.findings.add(found, step.site)

    def _close(self, site: Site) -> None:
        self._taught.update(filter(None, [self._open.pop(site).head]))
        self._closed.add(site)
        self.loop.findings.withdraw(CONSTANT_TARGET.code, site)


def _span(target: torch.Tensor, has_classes: bool, ignored: Any) -> torch.Tensor:
    """The least and the greatest label that counts; inf and -inf if none does."""
    if has_classes and target.is_floating_point():  # the probability of each class
        target = target.argmax(min(1, target.ndim - 1))
    numbers = target.float()
    if ignored is None:
        return torch.stack(numbers.aminmax())
    counts = target != ignored
    return torch.stack(
        [numbers.where(counts, math.inf).min(), numbers.where(counts, -math.inf).max()]
    )


def _is_meant(step: Step, record: Record) -> bool:
    """Labels that the loop makes up are no data. Nor is the place of the right candidate."""
    scores, target = step.argument(0, "input"), step.argument(1, "target")
    behind = upstream([target], record)
    if any(x.origin == "parameter" for x in behind):  # a model's own, such as pseudo-labels
        return True
    makers = map(record.producer, behind)
    if all(x and (x.operands or x.op in CONSTANTS) for x in makers):
        return True
    maker = record.producer(unrearranged(target, record))
    if maker is not None and maker.op == "fill_":
        return True
    if step.op in BINARY_LOSSES:
        maker = record.producer(unrearranged(scores, record, frozenset({"sigmoid"})))
        return maker is not None and maker.op == "sub"  # of a pair, whose first is the better one
    classes = setters(scores, min(1, len(shape_of(scores)) - 1), record)
    is_table = (
        x.origin == "parameter" if isinstance(x, Value) else has_weights(x) for x in classes
    )
    is_single = shape_of(scores)[min(1, len(shape_of(scores)) - 1)] == 1
    return is_single or not any(is_table)


def _head(loss: Step, record: Record) -> str:
    behind = upstream(loss.operands[:1], record)
    return next((x.name for x in behind if x.origin == "parameter"), "")


def _collapse(target: Value, record: Record) -> Step | None:
    """The step at which labels that differed became all the same."""
    while (step := record.producer(target)) is not None and step.operands:
        before, after = step.operands[0].stats, target.stats
        if before is None or after is None or after.min != after.max:
            return None
        if before.min != before.max:
            return step if step.operands[0].numel == target.numel and step.op != "getitem" else None
        target = step.operands[0]
    return None


def _is_certain(collapse: Step) -> bool:
    """A threshold may be rarely passed. Fractions that are cut off were scaled by mistake."""
    return collapse.op in _TRUNCATING or collapse.op == "argmax"


def _is_in_the_loop(step: Step) -> bool:
    """Whether the watch sees this op, or its module, also outside audits."""
    call = step.call
    return call is None or (call.parent is None and call.kind in {x.__name__ for x in _CRITERIA})
