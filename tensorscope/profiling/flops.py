"""Counts the FLOPs of each step and of its backward."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorscope.profiling.flop_formulas import flops_of
from tensorscope.profiling.passes import IsolatedPass, StepTracker, Subject, require_same_path
from tensorscope.profiling.result import Measurements
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.notation import listed
from tensorscope.record.steps import Gap
from tensorscope.torch_compat.aten_ops import LEAVES_ONEDNN, AtenOps, qualified_name
from tensorscope.torch_compat.internals import push_dispatch_mode
from tensorscope.torch_compat.undo import UndoStack


def count_flops(subject: Subject, found: Measurements) -> None:
    """It takes a pass of its own: under a dispatch mode, torch computes some ops out of place."""
    counter = _Counter(found)
    with UndoStack() as undo:
        run = IsolatedPass(subject, undo)
        with UndoStack() as counting:
            push_dispatch_mode(AtenOps(counter.add), counting)
            output, record = run.traced(StepTracker(counter.enter))
            require_same_path(record, found.record)
            if found.has_backward:
                counter.index, counter.is_backward = None, True
                backward = run.backward(output)
                backward.before_each_node(record, counter.enter)
                backward.run()
    for cost in found.costs:
        if isinstance(cost.step, FunctionStep) and cost.step.raw:  # no op computed its result
            cost.uncounted += (cost.step.op,)
            cost.backward_uncounted += (cost.step.op,) * found.has_backward
        elif cost.step and cost.step.op == LEAVES_ONEDNN:
            cost.uncounted += ("TorchScript's oneDNN kernels",)
    found.flops = sum(x.flops for x in found.costs)
    found.backward_flops = (
        sum(x.backward_flops for x in found.costs) if found.has_backward else None
    )
    names = dict.fromkeys(
        x for cost in found.costs for x in cost.uncounted + cost.backward_uncounted
    )
    if names:
        text = f"The FLOPs leave out {listed(names)}, for which there is no formula."
        found.record.add_gap(Gap("skipped", text))


class _Counter:
    """Adds each aten op's FLOPs to the step that is running, or to its backward."""

    def __init__(self, found: Measurements) -> None:
        self._found = found
        self.index: int | None = 0
        self.is_backward = False

    def enter(self, index: int | None) -> None:
        self.index = index

    def add(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        try:
            flops = flops_of(op, args, kwargs, result)
        except Exception:  # the model would take a formula's error for the op's
            flops = None
        cost = self._found.cost_at(self.index)
        unknown = (qualified_name(op),) if flops is None else ()
        if self.is_backward:
            cost.backward_flops += flops or 0
            cost.backward_uncounted += unknown
        else:
            cost.flops += flops or 0
            cost.uncounted += unknown
