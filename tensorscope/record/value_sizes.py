"""Tells the tensors whose size depends on another tensor's values, as that of `x[x > 0]` does."""

import torch

from tensorscope.record.op_traits import FACTORIES, SCATTERS
from tensorscope.record.steps import Step, Value

_COUNTING = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"}
_COUNTING |= {"bincount", "_pack_padded_sequence", "_pad_packed_sequence"}
# Where one of these is given a tensor of integers, it may take a size from it.
_TAKING_SIZES = FACTORIES - {"tensor", "as_tensor"} | {"new_zeros", "new_ones", "new_full"}
_TAKING_SIZES |= {"narrow", "topk", "view", "reshape", "expand", "repeat", "repeat_interleave"}
_TAKING_SIZES |= {"split", "tensor_split", "pad"}
_FILLING = SCATTERS | {"index_add", "index_add_", "scatter_add", "scatter_add_"}


class ValueSized(set[Value]):
    """Those of one run. It may have too many: an op can give such a tensor a fixed size again."""

    def note(self, step: Step) -> None:
        """Add the outputs of a step that has just run, if they belong here."""
        sizing = step.operands[:1] if step.op in _FILLING else step.operands
        if _takes_size_from_values(step) or any(map(self.holds, sizing)):
            self.update(x for x in step.outputs if x.shape)

    def holds(self, value: Value) -> bool:
        """Also after a write through a view, which makes a new value of the same size."""
        return not self.isdisjoint(value.history())


def _takes_size_from_values(step: Step) -> bool:
    if step.op in ("getitem", "index"):
        index = step.args[1] if isinstance(step.args[1], tuple) else step.args[1:]
        ends = (end for x in index if isinstance(x, slice) for end in (x.start, x.stop, x.step))
        is_masked = any(x.dtype == torch.bool for x in step.operands[1:])
        return is_masked or any(isinstance(x, Value) for x in ends)
    if step.op in _TAKING_SIZES:
        given = step.operands[step.op not in FACTORIES and len(step.args) + len(step.kwargs) > 1 :]
        return any(not x.dtype.is_floating_point for x in given)
    if step.op == "one_hot":
        return bool(step.argument(1, "num_classes", -1) == -1)
    return step.op in _COUNTING or (step.op == "where" and len(step.args) + len(step.kwargs) == 1)
