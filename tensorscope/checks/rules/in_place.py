"""What must hold of a tensor that an op writes to."""

from collections.abc import Sequence

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Dtype, Operand, Rank, Size, Strides
from tensorscope.checks.registry import EVERY_OP, Violations, rule
from tensorscope.record.notation import dtype_text, shape_text
from tensorscope.torch_compat.internals import view_base

GROWTH = define("in-place-shape", "An in-place op cannot grow its target by broadcasting.")
CAST = define("in-place-dtype", "The result must be castable to the dtype of its target.")
PROTECTED = define("in-place-autograd", "Autograd does not let this tensor be changed in place.")
OVERLAP = define("in-place-overlap", "A target must not overlap itself or its operands in memory.")

_WRITES_NO_ELEMENTS = {"requires_grad_", "detach_", "share_memory_", "rename_"}
_SIBLING_VIEWS = ("SplitBackward", "SplitWithSizesBackward", "UnbindBackward")


@rule(EVERY_OP)
def any_in_place_op(op: str, operands: Sequence[Operand]) -> Violations:
    writes = op == "setitem" or (op.endswith("_") and not op.startswith("_"))
    if writes and operands and op not in _WRITES_NO_ELEMENTS:
        yield from autograd_allows_writing(operands[0])


def autograd_allows_writing(target: Operand) -> Violations:
    """Neither autograd nor inference mode forbids a write to `target`."""
    tensor = target.tensor
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        yield PROTECTED(
            f"{target} was made in inference mode, and is written to outside it.",
            hint="Write to a `clone` of it.",
        )
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return
    base = view_base(tensor)
    if tensor.is_leaf or (base is not None and base.is_leaf and base.requires_grad):
        yield PROTECTED(
            f"{target} is {'a leaf' if base is None else 'a view of a leaf'} that requires grad.",
            hint="Use the out-of-place op, or `torch.no_grad()` if this updates a parameter.",
        )
    elif base is not None and type(tensor.grad_fn).__name__.startswith(_SIBLING_VIEWS):
        yield PROTECTED(
            f"{target} requires grad, and is one of several views that one op returned.",
            hint="Use the out-of-place op, or write to a `clone` of it.",
        )


def keeps_shape(target: Operand, sources: Sequence[Operand]) -> Violations:
    """Operands that broadcast with the target do not enlarge it."""
    for source in sources:
        pairs = zip(target.shape[::-1], source.shape[::-1], strict=False)
        grown = [-1 - i for i, (own, other) in enumerate(pairs) if own == 1 != other]
        suspects: list[Rank | Size] = []
        if source.ndim > target.ndim:
            suspects += [Rank(target, wanted=source.ndim), Rank(source, wanted=target.ndim)]
        for axis in grown:
            suspects += [Size(target, axis, source.shape[axis]), Size(source, axis, wanted=1)]
        if suspects:
            result = [*source.shape[: max(source.ndim - target.ndim, 0)], *target.shape]
            for axis in grown:
                result[axis] = source.shape[axis]
            yield GROWTH(
                f"{target.is_shape} and {source.is_shape}, "
                f"so the result is {shape_text(result)}, which does not fit in {target}.",
                *suspects,
            )


def takes_dtype(target: Operand, result: torch.dtype, sources: Sequence[Operand]) -> Violations:
    """`target` can hold a result of this dtype, which `sources` gave."""
    if not torch.can_cast(result, target.dtype):
        wider = [x for x in sources if not torch.can_cast(x.dtype, target.dtype)]
        yield CAST(
            f"{target.is_dtype}, so it cannot hold the result, which is {dtype_text(result)}.",
            Dtype(target, wanted=result),
            *(Dtype(x, wanted=target.dtype) for x in wider),
        )


def owns_its_memory(target: Operand, sources: Sequence[Operand] = ()) -> Violations:
    """No element is written twice, or written before another place has read it."""
    strides = target.value.stride
    if strides is None or not target.numel:
        return
    repeated = [axis for axis, size in enumerate(target.shape) if size > 1 and not strides[axis]]
    if repeated:
        yield OVERLAP(
            f"{target.is_shape} with strides {shape_text(strides)}: it is expanded, "
            f"so all of axis {repeated[0]} is one place in memory.",
            Strides(target),
            hint="Write to a `clone` of it.",
        )
    for source in sources:
        if _partly_overlap(target, source):
            yield OVERLAP(
                f"{target} and {source} are different views of the same memory.",
                Strides(target),
                Strides(source),
                hint=f"Pass a `clone` of {source}.",
            )


def _partly_overlap(first: Operand, second: Operand) -> bool:
    ours, theirs = _dense_span(first), _dense_span(second)
    if not (ours and theirs):
        return False
    if ours == theirs:
        return first.value.stride != second.value.stride
    return ours.start < theirs.stop and theirs.start < ours.stop


def _dense_span(x: Operand) -> range | None:
    """The addresses that `x` fills. None if it has gaps, since torch then does not look."""
    if x.value.stride is None or x.device.type == "meta":
        return None
    count = 1
    for stride, size in sorted(zip(x.value.stride, x.shape, strict=True)):
        if size != 1 and stride != count:
            return None
        count *= size
    try:
        start = x.tensor.data_ptr()
    except RuntimeError:  # a wrapper with no storage of its own, as under vmap
        return None
    return range(start, start + count * x.dtype.itemsize) if start else None
