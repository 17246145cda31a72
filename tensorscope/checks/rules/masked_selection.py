"""Ops that read or write the elements where a mask is True."""

import math

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.operands import Count, Operand
from tensorscope.checks.registry import Violations, rule
from tensorscope.checks.rules.conditions import broadcast_together, has_dtype, same_dtype
from tensorscope.checks.rules.in_place import keeps_shape, owns_its_memory
from tensorscope.record.notation import counted

SOURCE_COUNT = define(
    "masked-scatter-count", "The source must hold an element for each place that the mask selects."
)


@rule("masked_select")
def masked_select(input: Operand, mask: Operand) -> Violations:
    yield from broadcast_together([input, mask])
    yield from has_dtype(mask, torch.bool)


@rule("masked_scatter")
def masked_scatter(input: Operand, mask: Operand, source: Operand, *, op: str) -> Violations:
    wrong = [*masked_select(input, mask)]
    if not wrong and op.endswith("_"):
        wrong = [*keeps_shape(input, [mask]), *owns_its_memory(input)]
    yield from wrong or _enough_elements(input, mask, source)
    yield from same_dtype(input, source)


def _enough_elements(x: Operand, mask: Operand, source: Operand) -> Violations:
    if mask.device.type == "meta" or not mask.numel:
        return
    repeats = math.prod(torch.broadcast_shapes(x.shape, mask.shape)) // mask.numel
    places = int(mask.elements.count_nonzero()) * repeats
    if places > source.numel:
        yield SOURCE_COUNT(
            f"{mask} selects {counted(places, 'element')} of {x}, "
            f"but {source.is_shape}, with only {source.numel:,}.",
            Count(source, wanted=places),
        )
