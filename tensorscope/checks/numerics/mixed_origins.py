"""Keeps apart the NaNs of several origins in one tensor, since a later step may drop only some.

That is possible through elementwise ops and ops that pick elements. After any other op, the
earliest origin is blamed for all.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from tensorscope.checks.numerics.op_context import OpContext
from tensorscope.checks.numerics.trails import Trail
from tensorscope.record.op_traits import GATHERS, JOINS, REARRANGING
from tensorscope.record.steps import Value
from tensorscope.torch_compat.nesting import Arguments, mapped

_PICKING = REARRANGING | GATHERS | JOINS


class NanShare(NamedTuple):
    """The NaNs of one origin in a tensor, as a boolean mask."""

    trail: Trail
    where: torch.Tensor


def can_pass(context: OpContext) -> bool:
    """Whether each NaN's place in the output can be worked out from its place in an operand."""
    return not context.overwrote and (context.is_elementwise or context.step.op in _PICKING)


def passed_on(
    context: OpContext, arguments: Arguments, shares: dict[Value, list[NanShare]]
) -> list[NanShare]:
    """The origins' shares of the output's NaNs, earliest first, without any that is empty."""
    remaining, passed = context.output.isnan(), []
    for trail, where in sorted(
        _moved(context, arguments, shares), key=lambda x: x.trail.precedence
    ):
        if (where := where & remaining).any():
            remaining = remaining & ~where
            onward = replace(trail, step=context.step, value=context.value, earlier=trail)
            passed.append(NanShare(onward, where))
    return passed


def _moved(
    context: OpContext, arguments: Arguments, shares: dict[Value, list[NanShare]]
) -> Iterator[NanShare]:
    for operand, held in shares.items():
        tensor = context.intact[operand]
        for trail, where in held:
            if context.is_elementwise:
                yield NanShare(trail, where & context.selects(tensor))
            else:
                yield NanShare(trail, _picked(context, arguments, tensor, where))


def _picked(
    context: OpContext, arguments: Arguments, operand: torch.Tensor, where: torch.Tensor
) -> torch.Tensor:
    """Run the op again on flags in place of numbers."""

    def flags(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return torch.empty_like(tensor).copy_(where if tensor is operand else torch.tensor(0))

    args, kwargs = mapped(arguments, torch.Tensor, flags, objects=False)
    picked: torch.Tensor = context.step.func(*args, **kwargs)
    return picked.bool()
