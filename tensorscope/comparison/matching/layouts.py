"""Brings a candidate's tensor into the reference's layout, and values back the other way."""

import itertools
from collections.abc import Callable

import torch

from tensorscope.comparison.metrics.distance import Tolerance, measure, on_cpu
from tensorscope.record.masks import may_be_mask

Adapter = Callable[[torch.Tensor], torch.Tensor]

_MAX_AXES = 5


def best_layout(
    reference: torch.Tensor, candidate: torch.Tensor, tolerance: Tolerance, any_shape: bool
) -> Adapter | None:
    """Of a reshape and the permutations that give the reference's shape, the nearest in value.

    Tensors of one shape are taken as they are, unless `any_shape`.
    """
    shape, fits = reference.shape, reference.shape == candidate.shape
    if reference.numel() != candidate.numel() or (fits and not any_shape):
        return None
    ours, theirs = reference.squeeze().shape, candidate.squeeze().shape
    orders = itertools.permutations(range(len(theirs))) if len(theirs) <= _MAX_AXES else ()
    layouts: list[Adapter] = [lambda x: x.reshape(shape)]
    layouts += [_permuting(x, shape) for x in orders if tuple(theirs[i] for i in x) == ours]
    if len(layouts) == 1:
        return layouts[0]
    errors = [measure(reference, x(candidate), tolerance).rel_error for x in layouts]
    if fits and not min(errors) < errors[0] / 2:
        return None
    return layouts[errors.index(min(errors))]


def overwrite(tensor: torch.Tensor, values: torch.Tensor, adapter: Adapter | None) -> bool:
    """Write the reference's values into the candidate's tensor. False if they have no place."""
    if adapter is not None:
        own = on_cpu(tensor)
        if (places := _places(own, adapter)) is None or places.shape != values.shape:
            return False
        flat = own.flatten().clone()
        flat[places] = _cast(values, own.dtype)
        values = flat.view(own.shape)
    if values.shape != tensor.shape:
        return False
    if tensor.is_quantized:
        grid = tensor.q_scale(), tensor.q_zero_point(), tensor.dtype
        tensor.copy_(torch.quantize_per_tensor(values.float(), *grid))
        return True
    tensor.copy_(cast := _cast(values, tensor.dtype))
    return cast is values or torch.equal(cast.isinf(), values.isinf())  # else they did not fit


def _permuting(order: tuple[int, ...], shape: torch.Size) -> Adapter:
    return lambda x: x.squeeze().permute(order).reshape(shape)


def _places(tensor: torch.Tensor, adapter: Adapter) -> torch.Tensor | None:
    """Where the adapter takes each element from, if all that it does is move them."""
    numbers = torch.arange(tensor.numel(), dtype=torch.float64, device="cpu").view(tensor.shape)
    try:
        places = adapter(numbers).long()
        moved, adapted = tensor.flatten()[places], adapter(tensor.clone())
    except (IndexError, RuntimeError):
        return None
    return places if ((moved == adapted) | (moved.isnan() & adapted.isnan())).all() else None


def _cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A finite mask stays finite: a row of -inf would give NaN."""
    cast = values.to(dtype)
    if values.dtype != dtype and dtype.is_floating_point and values.is_floating_point():
        overflows = may_be_mask(values) & values.isfinite() & ~cast.isfinite()
        return cast.masked_fill(overflows, torch.finfo(dtype).min)
    return cast
