"""Traces the `backward` of a custom autograd function, to find the line at fault inside it."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from tensorscope.record.op_traits import ELEMENTWISE
from tensorscope.record.steps import NOWHERE, Record, Site, Step, Value
from tensorscope.torch_compat import custom_functions
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.failure import Failure, read_failure
from tensorscope.tracing.meter import Meter
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.nodes import Node
from tensorscope.tracing.observer import Observer
from tensorscope.tracing.sites import is_own, is_users
from tensorscope.tracing.statistics import first_position, statistics
from tensorscope.tracing.tracer import Tracer, start_aside


@dataclass(frozen=True)
class BackwardFault:
    """Where a custom backward went wrong.

    Attributes:
        site: The line or, if no op shows one, the function's last.
        step: The op inside it that gave the first NaN or inf.
        samples: The index of each of that op's operands, with its element at the first bad place.
        failure: If it raised, with the tracer that ran it.
    """

    site: Site
    step: Step | None = None
    samples: tuple[tuple[int, float], ...] = ()
    failure: tuple[Failure, Tracer] | None = None


def trace_backward(node: Node, faults: dict[Node, BackwardFault], undo: UndoStack) -> None:
    """Until the stack closes, `faults` gets an entry if this node raises or gives NaN or inf."""
    if custom_functions.has_users_backward(node):
        custom_functions.wrap_backward(node, functools.partial(_traced, node, faults), undo)


def last_line(node: Node) -> Site:
    """Of the backward of a custom function, if the user has written one."""
    code = getattr(inspect.unwrap(custom_functions.backward_of(node)), "__code__", None)
    if code is None or not is_users(code.co_filename):
        return NOWHERE
    line = max(line or 0 for _, _, line in code.co_lines())
    return Site(code.co_filename, line, in_library=not is_own(code.co_filename))


def _traced(
    node: Node, faults: dict[Node, BackwardFault], backward: Callable[..., Any], *incoming: Any
) -> Any:
    sampler = _Sampler()
    with UndoStack() as undo:
        tracer = start_aside(Names(None), Meter(defer=False), [sampler], undo)
        try:
            outgoing = backward(*incoming)
        except Exception as error:
            tracer.paused = True
            failure = read_failure(error, tracer, last_line(node))
            faults[node] = BackwardFault(failure.site, failure=(failure, tracer))
            raise
        tracer.paused = True
        tracer.end_launch()
        gradients = outgoing if isinstance(outgoing, tuple) else (outgoing,)
        for gradient, is_wanted in zip(gradients, node.needs_input_grad, strict=False):
            stats = is_wanted and isinstance(gradient, torch.Tensor) and statistics(gradient)
            if stats and not stats.finite:
                step = _first_nonfinite(tracer.flow.read(gradient), tracer.record)
                site = step.site if step else last_line(node)
                faults[node] = BackwardFault(site, step, sampler.samples.get(step, ()))
                break
    return outgoing


def _first_nonfinite(value: Value, record: Record) -> Step | None:
    """The earliest step on the way by which this value came to hold a NaN or inf."""
    step, earlier = None, [value]
    while makers := [
        x.step for x in earlier if x.step is not None and _may_be_nonfinite(x, record)
    ]:
        step = record.steps[min(makers)]
        earlier = [x for x in step.operands if x.is_nonfinite]
    return step


def _may_be_nonfinite(value: Value, record: Record) -> bool:
    return any(x.is_nonfinite for x in record.steps[value.step or 0].outputs)


class _Sampler(Observer):
    """Looks at the operands of each op that gives a NaN or inf, while they are alive."""

    def __init__(self) -> None:
        self.samples: dict[Step | None, tuple[tuple[int, float], ...]] = {}

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        if not any(value.is_nonfinite for value in step.outputs):
            return result
        outputs = {id(x) for x in main_tensors(result)}
        pairs = enumerate(zip(step.operands, main_tensors(arguments), strict=False))
        intact = [(index, value, x) for index, (value, x) in pairs if id(x) not in outputs]
        for _, value, tensor in intact:
            value.stats = value.stats or statistics(tensor)
        if step.op in ELEMENTWISE:
            # A tensor may be complex or sparse, or only lend its dtype.
            with no_torch_function(), unobserved(), suppress(RuntimeError):
                place = first_position(~result.isfinite())
                elements = [
                    (i, float(x.detach().expand(result.shape)[place])) for i, _, x in intact
                ]
                self.samples[step] = tuple(elements)
        return result
