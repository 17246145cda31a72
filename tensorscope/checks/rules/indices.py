"""What can serve as an index: the conditions on one item of a subscript, or one index tensor."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.operands import Dtype, Operand
from tensorscope.checks.registry import Violations
from tensorscope.checks.rules.conditions import INDEX_RANGE, indices_within
from tensorscope.checks.rules.sizes import integer
from tensorscope.record.notation import dtype_text, listed, shortened
from tensorscope.tracing.dataflow import describe

INDEX_TYPE = define("index-type", "An index must be of a type that the op can index with.")
SLICE_STEP = define("slice-step", "The step of a slice must be positive.")

_MASK_DTYPES = (torch.bool, torch.uint8)


class Temporary(Operand):
    """A tensor that exists only inside the op, such as a list of indices. It has no lineage."""

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> Self:
        return cls(name, describe(tensor), tensor)


def without_temporaries(violations: Violations) -> Violations:
    """The violations, less the suspects that exist only inside the op and have no lineage."""
    for found in violations:
        real = tuple(x for x in found.suspects if not isinstance(x.operand, Temporary))
        yield replace(found, suspects=real)


def is_mask(item: Any) -> bool:
    """Whether this item of a subscript selects by being true."""
    return isinstance(item, Operand) and item.dtype in _MASK_DTYPES


def index_exists(x: Operand, axis: int, index: Any) -> Violations:
    """An integer or an index tensor selects from an axis of `x`. It may count from the end."""
    size = x.shape[axis]
    if isinstance(index, Operand):
        yield from along_axis(index, x, axis, negative=True)
    elif not -size <= index < size:
        allowed = f"must be from {-size} to {size - 1}" if size else "has nothing to select"
        yield INDEX_RANGE(f"{x.is_shape}, so an index on axis {axis} {allowed}; got {index}.")


def along_axis(index: Operand, x: Operand, axis: int, negative: bool = False) -> Violations:
    """Every element of the index tensor selects from an axis of `x`. A 0-d `x` counts as (1,)."""
    size = x.shape[axis] if x.ndim else 1
    return indices_within(index, size, f"entries on axis {axis} of {x}", negative)


def index_dtype(index: Operand, *dtypes: torch.dtype) -> Violations:
    """The index tensor has one of these dtypes, by default int64 or int32."""
    dtypes = dtypes or (torch.int64, torch.int32)
    if index.dtype not in dtypes:
        yield INDEX_TYPE(
            f"{index.is_dtype}; expected {listed(map(dtype_text, dtypes), 'or')}.",
            Dtype(index, wanted=dtypes[0]),
            hint=_conversion_hint(index),
        )


def _conversion_hint(index: Operand) -> str:
    """`long()` would cut fractions off in silence."""
    if index.dtype.is_floating_point and index.is_readable and index.elements.frac().any():
        return f"{index} holds fractions, so it may not be the indices at all."
    return "If it holds indices, convert it with `long()`."


def as_torch_reads(item: Any) -> Any:
    """Bools, lists and arrays index as tensors, which are masks or else cast to int64."""
    if not isinstance(item, bool | list | tuple | range | np.ndarray):
        return item
    try:
        tensor = torch.tensor(_plain(item), device="cpu")
    except (TypeError, ValueError, RuntimeError):
        return item
    name = shortened(str(tensor.tolist()), 30) if tensor.numel() < 100 else "index"
    return Temporary.of(name, tensor if tensor.dtype in _MASK_DTYPES else tensor.long())


def _plain(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_plain(inner) for inner in item]
    return item.elements if isinstance(item, Operand) else item


def can_index(item: Any) -> Violations:
    """This is something that torch takes as one item of a subscript."""
    if isinstance(item, Operand):
        if item.ndim or item.dtype.is_floating_point or item.dtype.is_complex:
            yield from index_dtype(item, torch.int64, torch.int32, *_MASK_DTYPES)
    elif isinstance(item, slice):
        for bound in (item.start, item.stop, item.step):
            if bound is not None and integer(bound) is None:
                yield _not_an_index(bound, "A slice", "an integer or None")
        if (step := integer(item.step)) is not None and step <= 0:
            hint = "`flip` reverses an axis." if step else ""
            yield SLICE_STEP(f"The step is {step}.", hint=hint)
    elif item is not None and item is not ... and integer(item) is None:
        yield _not_an_index(item, "The subscript", "integers, slices, `...`, None or tensors")


def _not_an_index(item: Any, where: str, expected: str) -> Violation:
    whole = isinstance(item, float) and item.is_integer()
    return INDEX_TYPE(
        f"{where} holds `{shortened(repr(item), 40)}`, "
        f"of type {type(item).__name__}; expected {expected}.",
        hint="`/` always gives a float; `//` gives an integer." if whole else "",
    )
