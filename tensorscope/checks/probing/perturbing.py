"""Changes some samples or positions of the inputs, keeping them valid."""

from collections.abc import Sequence

import torch

from tensorscope.checks.operands import widened
from tensorscope.checks.probing.fingerprints import is_plain
from tensorscope.record.masks import may_be_mask
from tensorscope.torch_compat.nesting import Arguments, main_tensors, mapped


def inputs_along(arguments: Arguments, axis: int) -> list[torch.Tensor]:
    """The inputs that have this axis."""
    return [
        x for x in main_tensors(arguments) if is_plain(x) and x.numel() and -x.ndim <= axis < x.ndim
    ]


def data_inputs(arguments: Arguments, axis: int) -> list[torch.Tensor]:
    """The inputs that may hold data along this axis. The first defines its length.

    Masks and lengths are left alone, since they steer the model's path.
    """
    tensors = inputs_along(arguments, axis)
    tensors = [x for x in tensors if not is_mask_like(x)] or tensors
    return tensors[:1] + [
        x
        for x in tensors[1:]
        if x.shape[axis] == tensors[0].shape[axis] and (x.is_floating_point() or x.ndim > 1)
    ]


def perturbed(
    arguments: Arguments, inputs: Sequence[torch.Tensor], axis: int, touched: torch.Tensor
) -> Arguments:
    """The arguments, with new values in these inputs wherever `touched` is true along the axis."""
    generator = torch.Generator().manual_seed(0)
    return replaced(
        arguments, {id(x): perturbed_tensor(x, axis, touched, generator) for x in inputs}
    )


def resized(arguments: Arguments, inputs: Sequence[torch.Tensor], axis: int) -> Arguments:
    """The arguments with these inputs one slice shorter, or longer if that would leave just one."""
    size = inputs[0].shape[axis]
    kept = torch.tensor([0, 1, 1] if size == 2 else range(size - 1), device="cpu")
    return replaced(arguments, {id(x): x.index_select(axis, kept.to(x.device)) for x in inputs})


def replaced(arguments: Arguments, changed: dict[int, torch.Tensor]) -> Arguments:
    """The arguments in new containers, with other tensors for those that have these ids."""
    result: Arguments = mapped(
        arguments, torch.Tensor, lambda x: changed.get(id(x), x), copy_all=True
    )
    return result


def perturbed_tensor(
    tensor: torch.Tensor, axis: int, touched: torch.Tensor, generator: torch.Generator | None = None
) -> torch.Tensor:
    """New values are drawn from the tensor's own, so token ids stay in the vocabulary."""
    generator = generator or torch.Generator().manual_seed(0)
    old = widened(tensor.detach().cpu())
    distinct = old[old.isfinite()].unique()
    if len(distinct) > 1:
        shift = torch.randint(1, len(distinct), old.shape, generator=generator, device="cpu")
        place = torch.searchsorted(distinct.double(), old.double().contiguous())
        new = distinct[(place + shift) % len(distinct)]
        if old.is_floating_point() and distinct.frac().any():
            new = new.lerp(old, 0.125)  # or the maximum may be drawn again, and hide its leak
    elif old.is_floating_point():
        new = old + torch.rand(old.shape, generator=generator, device="cpu").to(old.dtype)
    else:
        new = (old == 0).to(old.dtype)
    chosen = touched.view([-1 if x == axis % old.ndim else 1 for x in range(old.ndim)])
    result = torch.empty_like(tensor).copy_(new.where(chosen & old.isfinite(), old))
    return result.requires_grad_().clone() if tensor.requires_grad else result


def is_mask_like(tensor: torch.Tensor) -> bool:
    """Whether it holds only zeros and ones, or zeros and additive masks."""
    tensor = widened(tensor)
    zero = tensor == 0
    return bool((zero | (tensor == 1)).all() or (zero | may_be_mask(tensor.float())).all())
