"""Explains a traced backward pass, with the history of its graph from the steps."""

import torch

from tensorscope.checks.failed_backward.missing_graph import (
    explain_constant_loss,
    explain_missing_graph,
)
from tensorscope.checks.failed_backward.stale_graphs import Edge, Pass, explain_stale_graph
from tensorscope.checks.gradients import overwriter
from tensorscope.checks.operand_names import names_in_step
from tensorscope.checks.silent.graph_tracker import GraphTracker
from tensorscope.record.findings import Finding, Link
from tensorscope.record.steps import NOWHERE, Step
from tensorscope.torch_compat.internals import autograd_number, storage_key
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.tracing.failure import Failure
from tensorscope.tracing.nodes import Node, step_finder
from tensorscope.tracing.observer import writes_in_place
from tensorscope.tracing.tracer import Tracer

_PASSES = 16  # the latest


def explain_traced_backward(
    failure: Failure, tracer: Tracer, graph: GraphTracker
) -> Finding | None:
    """For the user's own pass, if it met no graph, or a freed or overwritten tensor."""
    step = failure.step
    if step is None or not _is_pass(step) or not tracer.record.complete:
        return None
    found = explain_missing_graph(failure.error, tracer.record, graph, tracer.names)
    if found := found or explain_constant_loss(failure.error, tracer.record):
        return found
    losses = main_tensors(failure.arguments[0][0])
    return explain_stale_graph(failure.error, losses, step.site, _TracedHistory(tracer))


class _TracedHistory:
    def __init__(self, tracer: Tracer) -> None:
        self.names, self._record, self._flow = tracer.names, tracer.record, tracer.flow
        self._step_of, steps = step_finder(self._record), self._record.steps
        self._passes: dict[int, Pass] = {}  # by the index of each step that one went through
        for step in [x for x in steps if _is_pass(x) and not x.failed][-_PASSES:]:
            if not step.kwargs.get("create_graph"):
                loss = self._record.producer(step.operands[0])
                earlier = Pass(step.site, loss.site if loss else NOWHERE)
                self._passes |= dict.fromkeys(self._differentiated_by(step), earlier)

    def earlier_pass(self, node: Node) -> Pass | None:
        if (step := self._step_of(node)) is not None:
            return self._passes.get(step.index)
        if autograd_number(node) >= self._record.steps[0].first_node:
            return None
        return next(reversed(self._passes.values()), Pass(NOWHERE, NOWHERE))

    def made_at(self, node: Node) -> Link | None:
        return _link(self._step_of(node))

    def name_of(self, edge: Edge) -> str:
        reader = None if edge.reader is None else self._step_of(edge.reader)
        if reader is None:
            return ""
        maker, names = self._step_of(edge.maker), names_in_step(reader, self._record.steps)
        made = None if maker is None else maker.index
        values = (x for x in reader.operands if x.step == made and x.origin != "parameter")
        found = [names.get(id(x)) or x.name for x in values]
        return found[0] if found and (maker is not None or len(found) == 1) else ""

    def writer(self, node: Node, tensor: torch.Tensor) -> Link | None:
        if (saver := self._step_of(node)) is None:
            return None
        key = storage_key(tensor)
        weight = next((x for _, x in self.names.parameters() if storage_key(x) == key), None)
        if weight is None:
            return _link(overwriter(saver, self._record))
        read = {x for x in saver.operands if x.shape == weight.shape}
        later = (x for x in self._record.steps[saver.index + 1 :] if writes_in_place(x))
        first = next((x for x in later if not read.isdisjoint(x.operands)), None)
        return _link(first or self._record.producer(self._flow.read(weight)))

    def _differentiated_by(self, backward: Step) -> set[int]:
        steps = self._record.steps
        pending = [x.step for x in backward.operands[:1] if x.step is not None]
        found = set(pending)
        while pending:
            step = steps[pending.pop()]
            if step.op not in ("detach", "data") and not _is_update(step):
                new = set(step.sources) - found
                found |= new
                pending += new
        return found


def _is_pass(step: Step) -> bool:
    return bool(step.operands) and (step.op == "backward" or step.func is torch.autograd.grad)


def _is_update(step: Step) -> bool:
    """A write that autograd did not record, as an optimizer's."""
    return writes_in_place(step) and step.first_node == step.stop_node


def _link(step: Step | None) -> Link | None:
    if step is None:
        return None
    return Link(step.index, step.op, step.module, step.site, None, "", None, "")
