"""Tells infinities that are meant, which are masks, from damage."""

import math
import re
from typing import Any

import torch

from tensorscope.checks.numerics.op_context import OpContext
from tensorscope.record.masks import is_mask, may_be_mask
from tensorscope.record.steps import Step, Value


def has_infinite_constant(step: Step) -> bool:
    """Whether the step was given an infinite number, or makes one from a boolean mask."""

    def is_infinite(argument: Any) -> bool:
        if isinstance(argument, list | tuple):
            return any(map(is_infinite, argument))
        return isinstance(argument, float) and math.isinf(argument)

    makes_own = re.search("head_attention|encoder_layer", step.op) and any(
        operand.dtype == torch.bool for operand in step.operands
    )
    return bool(makes_own) or is_infinite((*step.args, *step.kwargs.values()))


def is_mask_from_outside(value: Value, tensor: torch.Tensor) -> bool:
    """Whether the infinities in an input or buffer are constants, not damaged data."""
    stats = value.stats
    if stats is None or stats.nan or value.origin == "parameter" or tensor.is_complex():
        return False
    if stats.min == stats.max == 0 or re.search("mask|bias", value.name):
        return True
    # A running minimum starts as nothing but inf.
    return value.origin != "input" and (math.isnan(stats.min) or not tensor.isposinf().any())


def overflows_as_mask(context: OpContext, where: torch.Tensor) -> bool:
    """Whether a large negative constant, such as `finfo.min` or -1e9, merely went on to -inf."""
    output = context.output
    if output.is_complex() or bool((output[where] > 0).any()):
        return False
    if not context.is_elementwise or context.overwrote:
        return any(x.stats and _is_finite_mask(x.stats.min, x.dtype) for x in context.step.operands)
    for argument in context.args:
        if isinstance(argument, int | float) and may_be_mask(argument):
            return True
        if isinstance(argument, torch.Tensor) and argument.ndim <= output.ndim:
            elements = argument.expand(output.shape)[where]
            highest = float(elements.max())
            is_constant = (
                highest == float(elements.min())
                and may_be_mask(highest)
                and (elements.numel() > 1 or math.log10(-highest).is_integer())
            )
            if is_constant or _is_finite_mask(highest, argument.dtype):
                return True
    return False


def _is_finite_mask(number: float, dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and math.isfinite(number) and is_mask(number, dtype)
