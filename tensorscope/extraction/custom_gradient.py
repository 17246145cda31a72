"""Puts the user's own gradient in place of a function's, for its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorscope.errors import UsageError
from tensorscope.record.notation import counted, shape_text
from tensorscope.torch_compat.nesting import main_tensors

Tensors = tuple[torch.Tensor, ...]
GradientRule = Callable[[Tensors, Tensors, Tensors], Any]


def call_with_gradient(
    body: Callable[..., Any], inputs: Sequence[torch.Tensor], rule: GradientRule
) -> Any:
    """The body sees detached inputs, so its parameters keep their true gradients."""
    outputs = main_tensors(body(*(x.detach() for x in inputs)))
    results = _Overridden.apply(rule, len(inputs), *inputs, *outputs)  # type: ignore[no-untyped-call]
    return results[0] if len(results) == 1 else results


class _Overridden(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: GradientRule, count: int, *tensors: torch.Tensor) -> Tensors:
        ctx.rule, ctx.count = rule, count
        ctx.save_for_backward(*tensors)
        return tuple(x.clone() for x in tensors[count:])

    @staticmethod
    def backward(ctx: Any, *arriving: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs, outputs = saved[: ctx.count], saved[ctx.count :]
        given = ctx.rule(inputs, outputs, arriving)
        gradients = tuple(given) if isinstance(given, tuple | list) else (given,)
        if len(gradients) != len(inputs):
            raise UsageError(
                f"The custom gradient returned {counted(len(gradients), 'value')} for "
                f"{counted(len(inputs), 'input')}. Return None for an input that has none."
            )
        for number, (gradient, tensor) in enumerate(zip(gradients, inputs, strict=True)):
            is_tensor = isinstance(gradient, torch.Tensor)
            if gradient is not None and not (is_tensor and gradient.shape == tensor.shape):
                got = shape_text(gradient.shape) if is_tensor else type(gradient).__name__
                raise UsageError(
                    f"The custom gradient of input {number} is {got}; expected a tensor of "
                    f"{shape_text(tensor.shape)}."
                )
        return None, None, *gradients, *arriving
