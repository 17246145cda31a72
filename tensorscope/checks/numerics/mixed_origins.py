"""Keeps apart the NaNs of several births in one tensor, since a later step may drop only some.

That is possible through elementwise ops and ops that pick elements. After any other op, the
earliest birth answers for all.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from tensorscope.checks.numerics.op_context import Scene
from tensorscope.checks.numerics.trails import Trail
from tensorscope.record.steps import Value
from tensorscope.torch_compat.nesting import mapped
from tensorscope.tracing.observer import Arguments
from tensorscope.tracing.ops import REARRANGING

_PICKING = REARRANGING | {"getitem", "cat", "stack", "masked_select", "index_select", "gather"}


class Claim(NamedTuple):
    trail: Trail
    where: torch.Tensor


def can_pass(scene: Scene) -> bool:
    return not scene.overwrote and (scene.is_elementwise or scene.step.op in _PICKING)


def passed_on(scene: Scene, arguments: Arguments, claims: dict[Value, list[Claim]]) -> list[Claim]:
    """The operands' claims on the output, earliest first, without any that has nothing left."""
    unclaimed, passed = scene.output.isnan(), []
    for trail, where in sorted(_moved(scene, arguments, claims), key=lambda x: x.trail.precedence):
        if (where := where & unclaimed).any():
            unclaimed = unclaimed & ~where
            onward = replace(trail, step=scene.step, value=scene.value, earlier=trail)
            passed.append(Claim(onward, where))
    return passed


def _moved(scene: Scene, arguments: Arguments, claims: dict[Value, list[Claim]]) -> Iterator[Claim]:
    for operand, held in claims.items():
        tensor = scene.intact[operand]
        for trail, where in held:
            if scene.is_elementwise:
                yield Claim(trail, where & scene.selects(tensor))
            else:
                yield Claim(trail, _picked(scene, arguments, tensor, where))


def _picked(
    scene: Scene, arguments: Arguments, operand: torch.Tensor, where: torch.Tensor
) -> torch.Tensor:
    """Run the op again on flags in place of numbers."""

    def flags(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        return torch.empty_like(tensor).copy_(where if tensor is operand else torch.tensor(0))

    args, kwargs = mapped(arguments, torch.Tensor, flags, objects=False)
    picked: torch.Tensor = scene.step.func(*args, **kwargs)
    return picked.bool()
