"""Holds a replay to the original run, and keeps it from leaving marks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from tensorscope.errors import ReplayError
from tensorscope.record.notation import number_text, shape_text
from tensorscope.record.steps import Statistics, Step, Value
from tensorscope.torch_compat import internals
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.tracing.backward import autograd_graph
from tensorscope.tracing.observer import Arguments, Observer
from tensorscope.tracing.ops import Op
from tensorscope.tracing.source import place
from tensorscope.tracing.statistics import without_repeats
from tensorscope.tracing.tracer import Tracer


class Diverged(BaseException):
    """Ends a replay that has left the original's path. The model's `except` cannot catch it."""


class Undoer(Observer):
    """Takes back a replay's writes to tensors and generators that are the user's own."""

    def __init__(self, undo: ExitStack) -> None:
        self.written: list[torch.Tensor] = []
        self._undo = undo
        self._outside: set[int] = set()
        self._protected: set[int] = set()

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        generator = arguments[1].get("generator")
        if isinstance(generator, torch.Generator) and id(generator) not in self._protected:
            self._protected.add(id(generator))
            self._undo.callback(generator.set_state, generator.get_state())
        if any(value.step is None for value in step.operands):
            self._outside.update(map(internals.storage_key, _from_outside(step, arguments)))
        if not (op.may_write or arguments[1] or op.name == "backward"):
            return
        with internals.no_torch_function():
            if op.name == "backward":
                self._protect_gradients(
                    [x for x in main_tensors(arguments[0][0]) if x.requires_grad]
                )
            for tensor in op.written(*arguments):
                if internals.storage_key(tensor) in self._outside:
                    before = (tensor.data, tensor.data.clone(), internals.version(tensor))
                    self._undo.callback(_put_back, tensor, *before)
                    self.written.append(tensor)

    def _protect_gradients(self, outputs: Sequence[torch.Tensor]) -> None:
        for node in autograd_graph(outputs):
            if (leaf := getattr(node, "variable", None)) is not None:
                self._undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None if leaf.grad is None else leaf.grad.clone()


def difference(original: Step, step: Step) -> str:
    """How a replayed step differs from its original in op, shapes or numbers, if it does."""
    if _signature(step) == _signature(original):
        return ""
    if _summary(step) == _summary(original):
        return f"step {original.index} ({step.op}) had other arguments"
    return f"step {original.index} was {_summary(original)} and is now {_summary(step)}"


def statistics_difference(what: str, before: Statistics | None, now: Statistics | None) -> str:
    """Empty if they agree. The tolerance allows for kernels that add in another order each time."""
    if before is None or now is None or before == now:
        return ""
    scale = 1e-5 * max(abs(before.min), abs(before.max))
    for name, old, new in zip(Statistics._fields, before, now, strict=True):
        tolerance = 0 if name in ("nan", "inf") else scale
        if not (old == new or abs(old - new) <= tolerance or (math.isnan(old) and math.isnan(new))):
            return f"the {name} of {what} went from {number_text(old)} to {number_text(new)}"
    return ""


def check_repeats(what: str, before: Statistics | None, now: Statistics | None) -> None:
    if how := statistics_difference(what, before, now):
        raise ReplayError(
            f"The model has changed or does not repeat: on replay {how}. Keep the value with a "
            "hook instead."
        )


def live_operands(step: Step, arguments: Arguments) -> Iterator[tuple[Value, torch.Tensor]]:
    """Each operand of a step that is running, with its tensor."""
    tensors = [x for x in (*arguments[0], *arguments[1].values()) if isinstance(x, torch.Tensor)]
    if len(tensors) != len(step.operands):  # some are in lists
        tensors = _nested_operands((step.args, step.kwargs), arguments)
    return zip(step.operands, tensors, strict=True)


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


def _from_outside(step: Step, arguments: Arguments) -> Iterator[torch.Tensor]:
    return (tensor for value, tensor in live_operands(step, arguments) if value.step is None)


def _put_back(tensor: torch.Tensor, data: torch.Tensor, contents: torch.Tensor, count: int) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if data.layout is torch.strided and not data.is_nested and 0 in data.stride():
            once = without_repeats(data)  # torch refuses to write to an expanded axis
            once.copy_(contents[tuple(map(slice, once.shape))])
        else:
            data.copy_(contents)
        tensor.data = data
    internals.set_version(tensor, count)


def _signature(step: Step) -> tuple[Any, ...]:
    numbers = [repr(x) for x in (*step.args, *step.kwargs.values()) if type(x) in (int, float)]
    return step.op, step.failed, [(value.shape, value.dtype) for value in step.outputs], numbers


def _summary(step: Step) -> str:
    result = " (failed)" if step.failed else ""
    if step.outputs:
        result = f" giving {shape_text(step.outputs[0].shape)}"
    return f"{step.op}{result} at {place(step.site)}"
