"""The `out` argument of ops that copy elements, and so must not write over what they read."""

from typing import Any

from tensorscope.checks.operands import Operand, Strides
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import same_dtype
from tensorscope.checks.rules.in_place import OVERLAP, owns_its_memory
from tensorscope.record.op_traits import CONCATENATIONS


@rule("gather", "index_select", "masked_select", "take")
def selected_into(input: Operand, *rest: Any, out: Operand | None = None) -> Violations:
    if out is not None:
        yield from same_dtype(input, out)
        yield from _apart(out, [x for x in (input, *rest) if isinstance(x, Operand)])


@rule(*CONCATENATIONS)
def joined_into(tensors: Any, *, out: Operand | None = None) -> Violations:
    if out is not None and isinstance(tensors, list | tuple):
        yield from _apart(out, [x for x in tensors if isinstance(x, Operand)])


def _apart(out: Operand, sources: list[Operand]) -> Violations:
    yield from owns_its_memory(out, sources)
    if out.numel and out.device.type != "meta":
        twins = (x for x in sources if x.device == out.device and x.tensor.is_set_to(out.tensor))
        if twin := next(twins, None):
            yield OVERLAP(f"{twin} is read, and its memory is also given as `out`.", Strides(out))
