"""What Python got from an op, of which a step has only the tensors."""

from collections.abc import Iterable

import torch

from tensorscope.record.op_traits import SPLITS
from tensorscope.record.steps import Opaque, Returned, Step, Value

UNKNOWN = Opaque("?")

_ALWAYS_SEVERAL = SPLITS | {"meshgrid", "broadcast_tensors", "gradient", "unravel_index"}
_NOT_FLAT = {"histogramdd", "multi_head_attention_forward"}  # a list or None is among the members
_MAY_BE_TUPLE = _ALWAYS_SEVERAL | _NOT_FLAT | {"grad", "where", "nonzero"}
_MAY_BE_TUPLE |= {"atleast_1d", "atleast_2d", "atleast_3d"}


def result_of(step: Step) -> Returned | None:
    """A tuple of one tensor is no tensor."""
    op, outputs = step.op, step.outputs
    if op in _MAY_BE_TUPLE:
        if op in _NOT_FLAT:
            return None
        if _gives_tuple(step):
            return outputs
    return outputs[0] if len(outputs) == 1 and "foreach_" not in op else outputs


def writes_of(steps: Iterable[Step]) -> dict[Value, Step]:
    """The step that changed each value in place, under whichever name."""
    writes = {}
    for step in [x for x in steps if x.kwargs or x.op[-1] == "_" or x.op == "setitem"]:
        written = step.kwargs.get("out")
        if step.args and (step.op[-1] == "_" or step.op == "setitem" or step.kwargs.get("inplace")):
            written = step.args[0]
        if isinstance(written, Value) and len(step.outputs) == 1 and step.outputs[0] is not written:
            writes[written] = step
    return writes


def _gives_tuple(step: Step) -> bool:
    match step.op:
        case "grad":
            return step.func is torch.autograd.grad  # and not `x.grad`
        case "where":
            return len(step.args) + len(step.kwargs) == 1
        case "nonzero":
            return bool(step.kwargs.get("as_tuple"))
    return step.op in _ALWAYS_SEVERAL or not isinstance(step.args[0], Value)
