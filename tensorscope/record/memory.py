"""How much memory a step's outputs took, worked out from the record at no cost to the run."""

import torch.nn.functional as F

from tensorscope.record.op_traits import CASTS, COPYING_RESHAPES, DROPOUTS, VIEWS
from tensorscope.record.steps import Step, Value

_OTHER_VIEWS = {"atleast_1d", "atleast_2d", "atleast_3d", "unsafe_chunk", "unsafe_split"}
# They return their operand if it is real and dense, and already as they are to make it.
_IDLE_IF_ALIKE = {"asarray", "to_dense", "sum_to_size", "resolve_conj", "resolve_neg"}
_IDLE_IF_ALIKE |= {"conj_physical"}


def memory_of(step: Step) -> int:
    """The bytes of its outputs, or 0 if they lie in memory that was there before."""
    if step.memory is not None:
        return step.memory
    if not step.outputs or is_view(step) or _reads_attribute(step):
        return 0
    return sum(x.numel * x.dtype.itemsize for x in step.outputs if x.stride is not None)


def is_view(step: Step) -> bool:
    """Whether its outputs lie in the memory of its operands, as those of an in-place op do."""
    if not (step.operands and step.outputs):
        return False
    op, keywords, source, result = step.op, step.kwargs, step.operands[0], step.outputs[0]
    is_write = op.endswith("_") or op in ("setitem", "set_data")
    if (
        op in VIEWS
        or op in _OTHER_VIEWS
        or is_write
        or keywords.get("inplace")
        or keywords.get("out")
    ):
        return True
    if op in CASTS or op == "contiguous":  # they return their input if there is nothing to change
        layouts = {(x.dtype, x.device, x.stride) for x in (source, result)}
        return len(layouts) == 1 and not keywords.get("copy") and op != "_to_copy"
    if op in _IDLE_IF_ALIKE or (op == "einsum" and len(step.operands) == 1):
        is_alike = (source.dtype, source.device) == (result.dtype, result.device)
        is_plain = source.stride is not None and not source.dtype.is_complex
        return is_alike and is_plain and source.numel == result.numel and not keywords.get("copy")
    if op in COPYING_RESHAPES:
        return _runs(source) == _runs(result)
    if op == "unfold":
        return step.func is not F.unfold  # which copies, unlike the method of that name
    if op == "getitem":
        items = step.args[1] if isinstance(step.args[-1], tuple) else step.args[1:]
        return all(x is None or x is ... or type(x) in (int, slice) for x in items)
    if op in DROPOUTS:
        is_training = step.argument(2, "training", keywords.get("train"))
        return not (is_training and step.argument(1, "p"))
    return False


def _reads_attribute(step: Step) -> bool:
    """As `weight.grad` does, whose op has the same name as `torch.autograd.grad`."""
    return getattr(step.func, "__name__", "") == "__get__"


def _runs(value: Value) -> list[tuple[int, int]]:
    """The length and stride of each run of axes that could be one. A view keeps these."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(value.shape or (), value.stride or (), strict=False):
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size > 1:
            runs.append((size, stride))
    return runs
