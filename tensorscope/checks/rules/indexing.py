"""Reading and assigning through a subscript, and the aten ops that subscripts turn into."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from tensorscope.checks.crashes.non_tensor_args import not_a_tensor
from tensorscope.checks.operands import Operand
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import same_dtype
from tensorscope.checks.rules.fitting import expands_to
from tensorscope.checks.rules.in_place import owns_its_memory
from tensorscope.checks.rules.indices import (
    Temporary,
    can_index,
    index_exists,
    is_mask,
    without_temporaries,
)
from tensorscope.checks.rules.joining import tensor_list
from tensorscope.checks.rules.placement import DEVICE_MISMATCH, one_device
from tensorscope.checks.rules.promotion import constant_fits
from tensorscope.checks.rules.sizes import names_real_axes
from tensorscope.checks.rules.subscripts import SubscriptResult, subscript

_NUMBER = int | float | complex | Integral | torch.SymInt | torch.SymFloat | torch.SymBool


@rule("getitem")
def getitem(input: Operand, index: Any) -> Violations:
    return without_temporaries(subscript(input, _items(index)))


@rule("setitem")
def setitem(input: Operand, index: Any, value: Any) -> Violations:
    return without_temporaries(_assignment(input, index, value))


@rule("index")
def index(input: Operand, indices: Any) -> Violations:
    if isinstance(indices, list | tuple):
        yield from subscript(input, _whole_axes_for_none(indices))


@rule("index_put")
def index_put(
    input: Operand, indices: Any, values: Operand, accumulate: bool = False, *, op: str
) -> Violations:
    if not (indices and isinstance(indices, list | tuple)):
        yield from tensor_list("indices", indices)
        return
    selection = yield from subscript(input, _whole_axes_for_none(indices))
    if selection and (accumulate or not _is_masked_fill(selection, values)):
        yield from _fills(values, selection, input, squeeze=False)
        yield from same_dtype(input, values, autocast=op == "index_put" and not input.tensor.is_cpu)
        if values.device.type == "cpu":  # the rule for every op takes it for an index
            yield from _beside(input, [values])


@rule("slice")
def aten_slice(
    input: Operand, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Violations:
    yield from names_real_axes(input, dim)
    yield from can_index(slice(start, end, step))


@rule("select")
def select(input: Operand, dim: int, index: Any) -> Violations:
    yield from [*names_real_axes(input, dim), *can_index(index)] or index_exists(input, dim, index)


def _items(index: Any) -> Sequence[Any]:
    """As NumPy once did, torch reads a short list as a tuple unless it holds only numbers."""
    if isinstance(index, tuple):
        return index
    is_short_list = isinstance(index, list) and len(index) < 32
    return index if is_short_list and not all(map(np.isscalar, index)) else [index]


def _whole_axes_for_none(indices: Sequence[Any]) -> list[Any]:
    return [slice(None) if index is None else index for index in indices]


def _assignment(x: Operand, index: Any, value: Any) -> Violations:
    items = [None] if index is True else _items(index)
    selection = yield from subscript(x, items)
    if selection:
        yield from _beside(x, [p.index for p in selection.picks if p.index.device.type != "cpu"])
    if isinstance(value, _NUMBER):
        yield from constant_fits(value, x.dtype, like=x, count=1)
    elif not isinstance(value, Operand):
        yield not_a_tensor("value", value)
    elif selection and index is not False:
        yield from _fills(value, selection, x, squeeze=True)
        if selection.picks and not _is_masked_fill(selection, value) and value.ndim:
            yield from _beside(x, [value])
        if not selection.picks:
            yield from _copies_safely(x, items, value)
        elif not _is_masked_fill(selection, value):
            # Assignment to a view converts the value; through an index tensor or mask it does not.
            yield from same_dtype(x, value)


def _beside(x: Operand, others: Sequence[Operand]) -> Violations:
    """Assignment to a view copies across devices; through an index tensor or mask it does not."""
    return (found for found in one_device("", [x, *others]) if found.check is DEVICE_MISMATCH)


def _fills(value: Operand, selection: SubscriptResult, x: Operand, squeeze: bool) -> Violations:
    shape = [axis.size for axis in selection.axes]
    sources = [axis.source for axis in selection.axes]
    return expands_to(value, shape, f"the selection from {x}", squeeze=squeeze, sources=sources)


def _is_masked_fill(selection: SubscriptResult, value: Operand) -> bool:
    """Whether torch takes the value as a plain number, whatever its dtype."""
    indices = [pick.index for pick in selection.picks]
    by_mask = len(indices) == 1 and is_mask(indices[0]) and indices[0].ndim > 0
    return by_mask and value.numel == 1 and value.device.type == "cpu"


def _copies_safely(x: Operand, items: Sequence[Any], value: Operand) -> Violations:
    if x.value.stride is None or any(isinstance(item, Operand) for item in items):
        return
    if not x.is_readable:
        return
    target = Temporary.of(f"{x.name}[...]", x.tensor.detach()[tuple(items)])
    if value.ndim:  # a 0-d value is read once, before anything is written
        yield from owns_its_memory(target, [value] if value.shape == target.shape else [])
