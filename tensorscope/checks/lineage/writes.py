"""Whether a write, perhaps through a view, reached one element of a tensor."""

from collections.abc import Callable

import torch

from tensorscope.checks.lineage.tracked import Position, shape_of
from tensorscope.record.memory import is_view
from tensorscope.record.op_traits import PERMUTATIONS, RESHAPES, SLICES, SPLITS
from tensorscope.record.steps import Record, Step, Value
from tensorscope.torch_compat.nesting import main_tensors, mapped
from tensorscope.tracing.statistics import first_position

TensorOf = Callable[[Value], torch.Tensor | None]

_REPEATABLE = PERMUTATIONS | RESHAPES | SLICES | SPLITS | {"getitem", "diagonal"}
_MAX_ELEMENTS = 1 << 24


class LostError(Exception):
    """The record and the tensors that are left do not show where the write went."""


def written_at(
    writer: Step, before: Value, position: Position, record: Record, tensor_of: TensorOf
) -> Position | None:
    """Where an element lies among those that a step wrote to. None if it is not among them.

    The views that led to the write are taken again, of a flag for each element.

    Args:
        writer: It wrote to `before`, or to a view of it.
        before: The tensor as it was until then.
        position: Of the element in it.
        record: The run.
        tensor_of: The tensor that still holds a value, for an index or a mask.

    Raises:
        LostError: If that cannot be told.
    """
    if not writer.operands or before.numel > _MAX_ELEMENTS:
        raise LostError
    views, target, versions = [], writer.operands[0], set(before.history())
    while versions.isdisjoint(target.history()):
        step = record.producer(list(target.history())[-1])
        if step is None or not is_view(step):
            raise LostError
        if step.op in _REPEATABLE:
            views.append((step, list(target.history())[-1].position or 0))
        elif step.outputs[0].shape != step.operands[0].shape:
            raise LostError
        target = step.operands[0]
    flags = torch.zeros(shape_of(before), dtype=torch.bool, device="cpu")
    flags[position] = True
    for step, output in reversed(views):
        args, kwargs = mapped((step.args[1:], step.kwargs), Value, _reader(tensor_of), False)
        flags = main_tensors(step.func(flags.contiguous(), *args, **kwargs))[output]
    if writer.op == "setitem":
        flags = flags[mapped(writer.args[1], Value, _reader(tensor_of), False)]
    return first_position(flags) if flags.any() else None


def _reader(tensor_of: TensorOf) -> Callable[[Value], torch.Tensor]:
    def read(value: Value) -> torch.Tensor:
        if (tensor := tensor_of(value)) is not None:
            return tensor.cpu()
        if value.stats is None or not value.stats.min == value.stats.max:
            raise LostError
        return torch.full(shape_of(value), value.stats.min, device="cpu").to(value.dtype)

    return read
