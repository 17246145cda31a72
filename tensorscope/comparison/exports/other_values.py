"""Makes up inputs of the given shapes with other values, each valid if the given ones are."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from tensorscope.comparison.exports.call_inputs import Variant
from tensorscope.comparison.exports.input_roles import (
    are_positions,
    is_continuous,
    is_mask,
    is_named_as_length,
    is_triangular,
    may_be_lengths,
)
from tensorscope.record.notation import listed, number_text

Tensors = Mapping[str, torch.Tensor]


def other_values(
    tensors: Tensors, wanted: Collection[str], sought: Sequence[float] = ()
) -> Iterator[Variant]:
    """Those that change one of the `wanted` inputs. The inputs take turns, mildest change first.

    `sought` are the values that the model looks for in its tensors.
    """
    masks = {x: y for x, y in tensors.items() if is_mask(x, y)}
    lengths = {x: y for x, y in tensors.items() if any(_counts(y, z) for z in masks.values())}
    each = [_of_padding(masks, lengths)]
    for name, tensor in tensors.items():
        if name not in wanted or name in masks or name in lengths or not tensor.numel():
            continue
        if is_continuous(name, tensor):
            each.append(
                itertools.chain(_of_measurements(name, tensor), _with(name, tensor, sought))
            )
        elif tensor.dtype == torch.bool:
            each.append(iter([Variant(f"`{name}` as {not tensor}", {name: ~tensor})]))
        else:
            each.append(
                itertools.chain(_of_integers(name, tensor, tensors), _with(name, tensor, sought))
            )
    for variant in itertools.chain.from_iterable(itertools.zip_longest(*each)):
        changes = variant.changes.items() if variant else ()
        if variant and any(x in wanted and not torch.equal(y, tensors[x]) for x, y in changes):
            yield variant


def negated(tensors: Tensors) -> Variant | None:
    """All measurements with the other sign. None if there are none, or they have both already."""
    measured = {x: y for x, y in tensors.items() if is_continuous(x, y) and y.isfinite().all()}
    changes = {x: -y for x, y in measured.items() if y.min() >= 0 and y.any()}
    names = listed((f"`{x}`" for x in changes), most=3)
    return Variant(f"{names} negated", changes) if changes else None


def _of_measurements(name: str, tensor: torch.Tensor) -> Iterator[Variant]:
    def variant(how: str, values: torch.Tensor, is_extreme: bool = False) -> Variant:
        usable = tensor.isfinite() & values.isfinite()
        return Variant(f"`{name}` {how}", {name: values.where(usable, tensor)}, is_extreme)

    reach = float(f"{tensor.nan_to_num(0, 0, 0).abs().max().item() or 1:.1g}") * 2
    yield variant("negated", -tensor)
    yield variant("times 10", tensor * 10)
    yield variant("times 0.1", tensor * 0.1)
    yield variant(f"plus {number_text(reach)}", tensor + reach)
    yield variant(f"minus {number_text(reach)}", tensor - reach)
    if tensor.ndim:
        yield variant("reversed along its last axis", tensor.flip(-1))
    yield variant("times 1000", tensor * 1000, is_extreme=True)
    yield variant("times 0.001", tensor * 0.001, is_extreme=True)
    yield variant("as zeros", torch.zeros_like(tensor), is_extreme=True)
    yield variant("times 1e6", tensor * 1e6, is_extreme=True)


def _with(name: str, tensor: torch.Tensor, sought: Sequence[float]) -> Iterator[Variant]:
    """Each at the end and at the start. It may not be valid there, so it counts as extreme."""
    for value in () if is_named_as_length(name) else sought:
        is_float = isinstance(value, float)
        if is_float != tensor.is_floating_point() or not (is_float or _fits(value, tensor.dtype)):
            continue
        for how, index in (("ending in", -1), ("starting with", 0))[: tensor.numel()]:
            changed = torch.atleast_1d(tensor.clone())
            changed[..., index] = value
            text = f"`{name}` {how if tensor.numel() > 1 else 'as'} {number_text(value)}"
            yield Variant(text, {name: changed.reshape(tensor.shape)}, is_extreme=True)


def _fits(number: float, dtype: torch.dtype) -> bool:
    return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _of_integers(name: str, tensor: torch.Tensor, others: Tensors) -> Iterator[Variant]:
    """An id past the given ones may not exist, and a length past them may not fit."""
    least, most = int(tensor.min()), int(tensor.max())
    sizes = {size for x in others.values() if x is not tensor for size in x.shape}
    is_length = is_named_as_length(name) or (most in sizes and may_be_lengths(tensor, most))
    if tensor.numel() == 1:
        numbers = [most - 1, most + 1, 1, 0]
        limit = max(sizes, default=0) if is_length else most + 1
        for number in dict.fromkeys(x for x in numbers if min(most, is_length) <= x <= limit):
            if number <= most or most not in sizes:
                yield Variant(f"`{name}` as {number}", {name: torch.full_like(tensor, number)})
    elif is_length or not are_positions(name, tensor, -1):
        if most > (1 if is_length else least):
            yield Variant(f"`{name}` at most {most - 1}", {name: tensor.clamp(max=most - 1)})
        is_sorted = tensor.ndim == 1 and bool((tensor.diff() >= 0).all())
        if is_length:
            yield Variant(f"`{name}` all {most}", {name: torch.full_like(tensor, most)})
        elif not is_sorted and not any(_pads(x, y, tensor) for x, y in others.items()):
            padded = tensor.clone()
            padded[..., -1] = 0
            yield Variant(f"`{name}` ending in 0", {name: padded})
            for number in (most, 1 if tensor.dtype == torch.uint8 else least):
                yield Variant(f"`{name}` all {number}", {name: torch.full_like(tensor, number)})


def _of_padding(masks: Tensors, lengths: Tensors) -> Iterator[Variant]:
    """Masks change together, and with the lengths that count them. No row is left empty."""
    masks = {x: y for x, y in masks.items() if y.shape[-1] > 1 and not is_triangular(y)}
    kept = {name: _kept(mask) for name, mask in masks.items()}
    for how, is_padded in (("with one more position masked", True), ("with nothing masked", False)):
        changes = {}
        for name, mask in masks.items():
            keeps = torch.ones_like(kept[name])
            if is_padded:
                is_left = kept[name][..., -1].all() and not kept[name][..., 0].all()
                edge = 1 if is_left else kept[name].sum(-1, keepdim=True)
                keeps = kept[name] & (kept[name].cumsum(-1) != edge)
                keeps = keeps.where(keeps.any(-1, keepdim=True), kept[name])
            changes[name] = _mask_like(mask, kept[name], keeps)
            counting = {x: y for x, y in lengths.items() if _counts(y, mask)}
            changes |= {x: keeps.sum(-1).reshape(y.shape).to(y) for x, y in counting.items()}
        if changes:
            names = listed(f"`{x}`" for x in masks)
            yield Variant(f"{names} {how}", changes)


def _kept(mask: torch.Tensor) -> torch.Tensor:
    """Where the data is. A boolean mask may mark either that or the padding."""
    if mask.dtype != torch.bool:
        return mask == (1 if (mask == 1).any() else 0)
    columns = (x for x in (mask[..., 0], mask[..., -1]) if x.all() or not x.any())
    return mask == bool(next(columns, mask.new_ones(())).all())


def _mask_like(mask: torch.Tensor, kept: torch.Tensor, keeps: torch.Tensor) -> torch.Tensor:
    on = mask[kept].flatten()[:1] if kept.any() else mask.new_ones(1)
    if not kept.all():
        off = mask[~kept].flatten()[:1]
    elif mask.is_floating_point() and not on.any():
        off = torch.full_like(on, torch.finfo(mask.dtype).min)
    else:
        off = on.logical_not().to(mask.dtype)
    return torch.where(keeps, on, off)


def _counts(lengths: torch.Tensor, mask: torch.Tensor) -> bool:
    if lengths is mask or not may_be_lengths(lengths, mask.shape[-1]):
        return False
    return torch.equal(_kept(mask).sum(-1).flatten().cpu(), lengths.flatten().long().cpu())


def _pads(name: str, mask: torch.Tensor, ids: torch.Tensor) -> bool:
    return mask.shape == ids.shape and is_mask(name, mask)
