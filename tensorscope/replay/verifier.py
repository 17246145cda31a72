"""Tells whether a replayed step is the same as its original."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from tensorscope.errors import ReplayError
from tensorscope.record.masks import may_be_mask
from tensorscope.record.notation import number_text, shape_text
from tensorscope.record.steps import Statistics, Step, Value
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.source import place

NOT_DETERMINISTIC = "The model has changed or is not deterministic"

_ROUNDING = 1e-5  # of the values' range, for kernels that add in another order each time
_OTHER_KERNELS = 1e-3  # with gradients on, torch picks other kernels for some ops


def difference(original: Step, step: Step) -> str:
    """How a replayed step differs from its original in op, shapes or numbers, if it does."""
    if _signature(step) == _signature(original):
        return ""
    if _summary(step) == _summary(original):
        return f"step {original.index} ({step.op}) had other arguments"
    return f"step {original.index} was {_summary(original)} and is now {_summary(step)}"


def statistics_difference(
    what: str, before: Value, now: Statistics | None, other_kernels: bool = False
) -> str:
    """How a replayed tensor's statistics differ from those of the original, if they do."""
    then = before.repeatable
    if then is None or now is None or then == now:
        return ""
    tolerances = _tolerances(before, then, other_kernels)
    for name, old, new, tolerance in zip(Statistics._fields, then, now, tolerances, strict=True):
        if not (old == new or abs(old - new) <= tolerance or (math.isnan(old) and math.isnan(new))):
            return f"the {name} of {what} went from {number_text(old)} to {number_text(new)}"
    return ""


def check_repeats(
    what: str, before: Value, now: Statistics | None, other_kernels: bool = False
) -> None:
    if how := statistics_difference(what, before, now, other_kernels):
        raise ReplayError(
            f"{NOT_DETERMINISTIC}: on replay {how}. Keep the value with a hook instead."
        )


def _tolerances(value: Value, stats: Statistics, other_kernels: bool) -> Statistics:
    """Neither an offset nor a mask widens them for the values beside it."""
    dtype = value.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        slack = 1e-6 * max(abs(stats.min), abs(stats.max))  # of the sums, never of the elements
        return Statistics(0, 0, slack, slack, 0, 0)
    share = _OTHER_KERNELS if other_kernels else _ROUNDING
    last_place = 4 * torch.finfo(torch.float32).eps
    if other_kernels or value.device.type != "cpu":
        last_place = max(last_place, torch.finfo(dtype).eps * (4 if other_kernels else 1))

    def over(low: float, high: float) -> float:
        return share * (high - low or abs(high)) + last_place * max(abs(low), abs(high))

    whole = over(stats.min, stats.max)
    top = over(stats.max, stats.max) if may_be_mask(stats.min) else whole
    return Statistics(whole, top, whole, whole, 0, 0)


def live_operands(step: Step, arguments: Arguments) -> Iterator[tuple[Value, torch.Tensor]]:
    """Each operand among the arguments of a step that is running, with its tensor."""
    tensors = [x for x in (*arguments[0], *arguments[1].values()) if isinstance(x, torch.Tensor)]
    if len(tensors) != len(step.operands):  # some are in lists
        tensors = _nested_operands((step.args, step.kwargs), arguments)
    return zip(step.operands, tensors, strict=False)  # a `FunctionStep` has more


def _nested_operands(template: Any, argument: Any) -> list[torch.Tensor]:
    if isinstance(template, Value):
        return [argument]
    if isinstance(template, slice):
        template, argument = ((x.start, x.stop, x.step) for x in (template, argument))
    elif isinstance(template, dict):
        template, argument = template.values(), argument.values()
    elif not isinstance(template, list | tuple):
        return []
    return [x for pair in zip(template, argument, strict=True) for x in _nested_operands(*pair)]


def _signature(step: Step) -> tuple[Any, ...]:
    """What has to be the same in a replayed step, besides its values."""
    numbers = [repr(x) for x in (*step.args, *step.kwargs.values()) if type(x) in (int, float)]
    return step.op, step.failed, [(value.shape, value.dtype) for value in step.outputs], numbers


def _summary(step: Step) -> str:
    result = " (failed)" if step.failed else ""
    if step.outputs:
        result = f" giving {shape_text(step.outputs[0].shape)}"
    return f"{step.op}{result} at {place(step.site)}"
