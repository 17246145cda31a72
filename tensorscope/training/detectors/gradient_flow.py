"""Finds the op that keeps the loss, a term of it or a parameter from its gradient."""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from tensorscope.checks.silent.cut_search import OVERWRITES, CutSearch
from tensorscope.checks.silent.gradient_cuts import GRADIENT_CUT, cut_finding, loss_cuts, losses_of
from tensorscope.checks.silent.graph_tracker import NO_GRAD, Cut, GraphTracker
from tensorscope.checks.silent.producers import (
    has_weights,
    layers_phrase,
    line_of,
    name_of,
    upstream,
)
from tensorscope.record.steps import Record, Site, Value
from tensorscope.torch_compat.internals import node_of
from tensorscope.tracing.nodes import leaves_of
from tensorscope.tracing.observer import Observer
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.single_calls import from_audit
from tensorscope.training.events import Audit, Backward, Update

_UPDATES = 3  # without a gradient, before that is a finding
_STOP_GRADIENTS = (NO_GRAD, "detach", "data")
_NO_BACKWARD = "no backward"


class _Behind(NamedTuple):
    """A parameter that an audit saw go into the loss only across a cut."""

    name: str
    cut: Cut
    place: int  # in the order of the forward pass
    is_own: bool  # whether that loss was for its optimizer: another's rightly detaches it


@dataclass
class _Optimized:
    """What one optimizer has been given. Parameters go by id."""

    first: int
    updates: int = 0
    has_passes: bool = False  # of its own: they came after any other optimizer's step
    reached: set[int] = field(default_factory=set)
    waiting: set[int] = field(default_factory=set)  # they are not frozen, and have had no gradient
    reported: set[int] = field(default_factory=set)


class GradientFlow(Detector):
    """A loss or a term that is cut is a fault by itself. A parameter behind a cut is one only if an
    optimizer holds it, and no other path ever gives it a gradient."""

    checks = (GRADIENT_CUT,)
    min_updates = _UPDATES

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._graph = GraphTracker()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, _Optimized]
        self._optimizers = weakref.WeakKeyDictionary()
        self._behind: dict[int, _Behind] = {}
        self._reported: dict[object, set[int]] = {}
        self._has_passes = self._has_graphs = False
        self._without_pass: set[int] = set()
        self._clearings: list[Site] = []  # the first few by an optimizer, before any pass or step

    def observers(self, audit: Audit) -> Iterable[Observer]:
        self._graph = GraphTracker()
        return [self._graph]

    def audited(self, audit: Audit) -> None:
        graph, self._graph = self._graph, GraphTracker()
        record = audit.record
        self._has_graphs |= any(call.trains for call in audit.calls)
        if any(x.waiting and not x.reached for x in self._optimizers.values()):
            self._without_pass |= _behind_unused_losses(audit)
        if not (losses := losses_of(record)):
            return
        self.loop.checked.add(GRADIENT_CUT.code)
        for found in loss_cuts(graph, record, losses):
            self.loop.findings.add(from_audit(found, audit), line_of(found.site))
        if graph.cuts or graph.exits or any(x.op in OVERWRITES for x in record.steps):
            self._note_parameters(audit, graph, losses)

    def after_backward(self, backward: Backward) -> None:
        if not self._has_passes:
            self._has_passes = True
            self.loop.findings.withdraw(GRADIENT_CUT.code, _NO_BACKWARD)

    def differentiated(self, inputs: Sequence[torch.Tensor]) -> None:
        self._has_passes = True

    def cleared(self, owner: Optimizer | nn.Module | None, ids: set[int], site: Site) -> None:
        if not self._has_passes and isinstance(owner, Optimizer):
            self._clearings = [*self._clearings[: _UPDATES - 1], site]

    def finish(self) -> None:
        is_idle = not (self._has_passes or self.loop.iterations.updates)
        if is_idle and self._has_graphs and len(self._clearings) == _UPDATES:
            violation = GRADIENT_CUT(
                "The loop runs the model and clears its gradients, but `backward` never ran.",
                hint="Call `loss.backward()` and then `optimizer.step()`, with their brackets.",
            )
            self.loop.report(violation, self._clearings[0], 0, op="zero_grad", key=_NO_BACKWARD)

    def before_update(self, update: Update) -> None:
        if update.optimizer is None:
            return
        if (state := self._optimizers.get(update.optimizer)) is None:
            state = self._optimizers[update.optimizer] = _Optimized(update.iteration)
        state.updates += not update.repeats
        state.has_passes |= bool(update.unchecked)
        if state.updates == 1 or self.loop.audit is not None:
            trainable = {id(x) for x in update.parameters if x.requires_grad}
            state.reached |= trainable.intersection(update.norms)
            state.waiting = trainable - state.reached
        if state.waiting:
            self._follow(state, update)

    def _follow(self, state: _Optimized, update: Update) -> None:
        if not state.waiting.isdisjoint(update.norms):
            arrived = state.waiting.intersection(update.norms)
            state.reached |= arrived
            state.waiting -= arrived
        for key in [
            key for key, ids in self._reported.items() if not ids.isdisjoint(state.reached)
        ]:
            self.loop.findings.withdraw(GRADIENT_CUT.code, key)  # it was a warm-up
            del self._reported[key]
        if state.updates < _UPDATES:
            self.loop.wants_audit |= bool(state.waiting)
        elif not (self._has_passes or state.reached or update.passes) and self._has_graphs:
            self._report_no_backward(state, update)
        elif self._lacks_a_pass(state):
            state.reported |= state.waiting
            self._report_no_backward(state, update)
            self._reported[_NO_BACKWARD] = set(state.waiting)
        elif ids := state.waiting.intersection(self._behind) - state.reported:
            state.reported |= ids
            self._report_parameters({x: self._behind.pop(x) for x in ids}, state)

    def _lacks_a_pass(self, state: _Optimized) -> bool:
        """Whether its weights make a loss that no pass starts from. Another optimizer's pass
        rightly detaches them."""
        is_idle = not (state.has_passes or state.reached or state.reported)
        return is_idle and not state.waiting.isdisjoint(self._without_pass)

    def _note_parameters(self, audit: Audit, graph: GraphTracker, losses: Sequence[Value]) -> None:
        record, flow = audit.record, audit.tracer.flow
        if not (behind := CutSearch(graph, record).sources_behind(losses)):
            return
        places = {value: -number for number, value in enumerate(behind)}
        held = set(map(id, audit.update.parameters)) if audit.update else set()
        # If the optimizer has nothing else, it is the student that was detached.
        has_others = audit.update is None or not held.isdisjoint(audit.update.norms)
        meant = _meant_to_be_cut(behind, graph, record, losses) if has_others else set()
        names = {id(x): name for name, x in audit.names.parameters()}
        for tensor, value in flow.live():
            if value not in behind or value in meant or flow.was_written([tensor]):
                if id(tensor) in held:  # it may be an average of others, kept by hand
                    self._behind.pop(id(tensor), None)
                continue
            # A tensor with a graph was made before the audit began, as a generator's sample is.
            for key in [id(tensor)] if node_of(tensor) is None else names.keys() & _leaves(tensor):
                name = names.get(key) or name_of(value, record)
                known = self._behind.get(key)
                if key in held or known is None or not known.is_own:
                    self._behind[key] = _Behind(name, behind[value], places[value], key in held)

    def _report_parameters(self, behind: dict[int, _Behind], state: _Optimized) -> None:
        by_line: dict[object, dict[int, _Behind]] = {}
        for key, one in sorted(behind.items(), key=lambda item: item[1].place):
            by_line.setdefault(line_of(one.cut.site), {})[key] = one
        for line, group in by_line.items():
            layers = layers_phrase(x.name for x in group.values())
            effect = f"no gradient reaches {layers}, which the optimizer holds."
            advice = " If that part is not meant to train, freeze it with `requires_grad_(False)`."
            found = cut_finding(list(group.values())[-1].cut, effect, advice)
            self.loop.findings.add(replace(found, step=None, iteration=state.first), line)
            self._reported.setdefault(line, set()).update(group)

    def _report_no_backward(self, state: _Optimized, update: Update) -> None:
        violation = GRADIENT_CUT(
            f"The optimizer has stepped {_UPDATES} times with no gradient: `backward` never ran.",
            hint="Call `loss.backward()` before `step()`.",
        )
        self.loop.report(violation, update.site, state.first, op="step", key=_NO_BACKWARD)


def _meant_to_be_cut(
    behind: dict[Value, Cut], graph: GraphTracker, record: Record, losses: Sequence[Value]
) -> set[Value]:
    """The parameters of a part that was put in eval mode, or of a copy that only makes targets."""
    stopped = {x for x in behind if behind[x].how in _STOP_GRADIENTS and x.origin == "parameter"}
    meant = set()
    if any(call.training for call in record.calls):
        frozen = (x for x in record.steps if x.call and x.call.kind and not x.call.training)
        meant = stopped.intersection(value for step in frozen for value in step.operands)
    reached = upstream(losses, record, graph.connected.__contains__)
    trained = {x for x in reached if x.origin == "parameter" and x in graph.connected} - set(behind)
    layers = (x for x in record.steps if has_weights(x) and not trained.isdisjoint(x.operands))
    targets = stopped.difference(upstream((x for step in layers for x in step.operands), record))
    if Counter(x.shape for x in targets) <= Counter(x.shape for x in trained):
        meant |= targets
    return meant


def _behind_unused_losses(audit: Audit) -> set[int]:
    """The leaves of each single number that has a graph, and that no backward pass has reached."""
    used = upstream(losses_of(audit.record), audit.record)
    numbers = (
        x for x, value in audit.tracer.flow.live() if value.shape == () and value not in used
    )
    return {key for x in numbers if node_of(x) is not None for key in _leaves(x)}


def _leaves(tensor: torch.Tensor) -> set[int]:
    return set(map(id, leaves_of(tensor)))
