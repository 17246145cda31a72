"""The history of an autograd graph, from a replay log."""

from collections.abc import Sequence

import torch
from torch import nn

from tensorscope.checks.failed_backward.stale_graphs import Edge, Pass
from tensorscope.checks.operand_names import names_in_call, names_in_step
from tensorscope.record.exceptions import traceback_entries
from tensorscope.record.findings import Link
from tensorscope.record.steps import Site, Step, Value
from tensorscope.replay.saved_tensors import Saved
from tensorscope.replay.tensor_store import Slot
from tensorscope.torch_compat.internals import autograd_number
from tensorscope.torch_compat.nesting import mapped
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.nodes import Node
from tensorscope.tracing.ops import identify
from tensorscope.tracing.sites import is_own
from tensorscope.training.log_entries import LogEntry
from tensorscope.training.replay_log import ReplayLog


class LoggedHistory:
    """A `GraphHistory`. It knows outermost calls, and not the ops inside them."""

    def __init__(self, log: ReplayLog, names: Names, error: BaseException) -> None:
        """The variables in the error's frames name what no call was given."""
        self.names, self._log, self._error = names, log, error
        self._entries = [entry for entry in log.entries if entry.nodes]

    def earlier_pass(self, node: Node) -> Pass | None:
        number, passes = autograd_number(node), list(reversed(self._log.passes))
        found = [x for x in passes if any(number in nodes for nodes, _ in x.calls)]
        if not found and self._entry_of(node) is None:  # it was made unseen, or long ago
            found = [x for x in passes if number < x.node]
        return Pass(found[0].site, found[0].loss) if found else None

    def made_at(self, node: Node) -> Link | None:
        if (entry := self._entry_of(node)) is not None and entry.snapshot is not None:
            if isinstance(target := entry.snapshot.target, nn.Module):
                return _link("", self.names.of(target).path, entry.site)
            return _link(identify(target).name, "", entry.site)
        number = autograd_number(node)
        calls = (call for earlier in self._log.passes for call in earlier.calls)
        return next((_link("", "", site) for nodes, site in calls if number in nodes), None)

    def name_of(self, edge: Edge) -> str:
        entry = None if edge.reader is None else self._entry_of(edge.reader)
        if entry is not None and entry.snapshot is not None:
            number = autograd_number(edge.maker)
            for held in (x for x, made_by in entry.carried.items() if made_by == number):
                if isinstance(held, Saved):
                    return entry.snapshot.member_name(held, self.names)
                if name := argument_names(entry).get(held):
                    return name
        return self._variable_made_by(edge.maker)

    def writer(self, node: Node, tensor: torch.Tensor) -> Link | None:
        write = self._log.overwrites.after_node(autograd_number(node), tensor)
        return write and _link(write.op, "", write.site)

    def _entry_of(self, node: Node) -> LogEntry | None:
        number = autograd_number(node)
        return next((entry for entry in self._entries if number in entry.nodes), None)

    def _variable_made_by(self, node: Node) -> str:
        for frame in reversed([x.tb_frame for x in traceback_entries(self._error)]):
            if is_own(frame.f_code.co_filename):
                for name, x in (*frame.f_locals.items(), *frame.f_globals.items()):
                    if type(x) is torch.Tensor and x.grad_fn is node and name[:1] != "_":
                        return name
        return ""


def argument_names(entry: LogEntry) -> dict[Slot, str]:
    """What the user's line calls the tensors that it gave to this call."""
    if (snapshot := entry.snapshot) is None:
        return {}
    values = {x: Value(None, torch.float32, torch.device("meta"), None) for x in snapshot.slots}
    args, kwargs = mapped(snapshot.held_arguments, Slot, values.get, objects=False)
    if snapshot.state is not None:
        names = names_in_call(entry.site, args, kwargs)
    else:
        func = snapshot.target
        operands: Sequence[Value] = list(values.values())
        step = Step(0, identify(func).name, func, args, kwargs, list(operands), None, entry.site)
        names = names_in_step(step)
    return {slot: names[id(value)] for slot, value in values.items() if id(value) in names}


def _link(op: str, module: str, site: Site) -> Link:
    return Link(None, op, module, site, None, "", None, "")
