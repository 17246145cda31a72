"""Makes up inputs of other sizes, in which ids, masks, positions and lengths still go together."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from tensorscope.comparison.exports.call_inputs import Variant
from tensorscope.comparison.exports.input_roles import (
    are_positions,
    is_continuous,
    is_mask,
    is_named_as_length,
    is_triangular,
    may_be_lengths,
    triangular_like,
)
from tensorscope.record.notation import listed, shape_text

_SHORT = 16  # a sequence up to this long is tried at four times its length, and others at twice
_JITTER = 0.25

Tensors = Mapping[str, torch.Tensor]
Axis = tuple[str, int]  # of the input with this name
FreeAxes = Mapping[Axis, str]  # those that an export lets vary, each with its name there or ""


@dataclass
class Dimension:
    """Axes that have to keep one size.

    Attributes:
        totals: Axes whose size is this one plus another, as a mask's is beside a KV cache.
    """

    name: str
    size: int
    axes: list[Axis]
    totals: list[Axis] = field(default_factory=list)

    @property
    def is_named(self) -> bool:
        """By the user, that is: an exporter numbers its own names."""
        return self.name.isidentifier() and not self.name[-1].isdigit()

    @property
    def title(self) -> str:
        name, axis = self.axes[0]
        return f"`{self.name}`" if self.is_named else f"axis {axis} of `{name}`"

    def is_of_pixels(self, tensors: Tensors) -> bool:
        return any(axis > 1 and tensors[name].ndim > 3 for name, axis in self.axes)

    def near_sizes(self) -> list[int]:
        return [x for x in (self.size + 1, self.size // 2) if x]

    def far_size(self) -> int:
        is_short = self.size <= _SHORT and all(axis for _, axis in self.axes)
        return max(self.size * (4 if is_short else 2), self.size + 2)


def dimensions(tensors: Tensors, free: FreeAxes) -> list[Dimension]:
    """Exporters give one name to sizes that differ, and two names to sizes that must not. So axes
    of different inputs that are equal stay equal, unless they are plainly two sequences."""
    named: dict[tuple[str | Axis, int], Dimension] = {}
    for axis, name in free.items():
        size = tensors[axis[0]].shape[axis[1]]
        is_square = is_triangular(tensors[axis[0]]) and axis[1] >= tensors[axis[0]].ndim - 2
        key = (axis[0], -1) if is_square else name or axis
        named.setdefault((key, size), Dimension(name, size, [])).axes.append(axis)
    found: list[Dimension] = []
    for new in named.values():
        inputs = {name for name, _ in new.axes}
        equal = [x for x in found if x.size == new.size and inputs.isdisjoint(dict(x.axes))]
        equal = [x for x in equal if not _are_apart(x, new, tensors)]
        if same := min(equal, key=lambda x: x.axes[0][1] != new.axes[0][1], default=None):
            same.axes += new.axes
        else:
            found.append(new)
    totals = []
    for total in (x for x in found if all(axis and is_mask(y, tensors[y]) for y, axis in x.axes)):
        parts = [x for x in found if x is not total and all(axis for _, axis in x.axes)]
        for first, second in itertools.combinations(parts, 2):
            if first.size + second.size == total.size:
                first.totals += total.axes
                second.totals += total.axes
                totals.append(total)
                break
    return [x for x in found if x.size and x not in totals]


def _are_apart(one: Dimension, other: Dimension, tensors: Tensors) -> bool:
    """As those of an encoder and a decoder: each has its own name, and more than a mask."""
    return one.name != other.name and all(
        x.is_named and any(axis and not is_mask(name, tensors[name]) for name, axis in x.axes)
        for x in (one, other)
    )


def joined(together: Sequence[Dimension]) -> Dimension:
    """For equal sizes that a model refuses to have apart, as those of a square picture."""
    axes, totals = ([y for x in together for y in getattr(x, part)] for part in ("axes", "totals"))
    return Dimension("", together[0].size, axes, totals)


def resized(tensors: Tensors, dimension: Dimension, size: int) -> Variant | None:
    """None if what is left at this size would not be valid."""
    changes: dict[str, torch.Tensor] = {}
    for name, axis in (*dimension.axes, *dimension.totals):
        given, tensor = tensors[name], changes.get(name, tensors[name])
        new = given.shape[axis] + size - dimension.size
        if is_triangular(given) and {(name, given.ndim - 2), (name, given.ndim - 1)} <= {
            *dimension.axes
        }:
            changes[name] = triangular_like(given, new)
        elif _is_spoilt(name, tensor, axis, new, tensors):
            return None
        else:
            changes[name] = _resampled(name, tensor, axis, new)
    shapes = [f"`{name}` of shape {shape_text(x.shape)}" for name, x in changes.items()]
    sources = _sources(dimension.size, size)
    for name, tensor in tensors.items():
        if name not in changes and _are_lengths(name, tensor, dimension.size, size):
            filled = sources.to(tensor.device) < tensor[..., None]
            changes[name] = filled.sum(-1).to(tensor.dtype)
    return Variant(listed(shapes, most=2), changes)


def _sources(old: int, new: int) -> torch.Tensor:
    """The position that each new one repeats. The order and both ends stay, and so does padding."""
    return torch.linspace(0, old - 1, new, dtype=torch.float64, device="cpu").round().long()


def _resampled(name: str, tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    sources = _sources(tensor.shape[axis], size).to(tensor.device)
    result = tensor.index_select(axis, sources)
    along = [size if x == axis else 1 for x in range(tensor.ndim)]
    if are_positions(name, tensor, axis):
        steps = torch.arange(size, dtype=tensor.dtype, device=tensor.device)
        return tensor.narrow(axis, 0, 1) + steps.reshape(along)
    if is_continuous(name, tensor) and not torch.equal(tensor, tensor.round()):
        # Equal elements are ties, which a sort or an argmax may break either way.
        noise = torch.rand(result.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        is_repeat = (sources.diff(prepend=sources.new_full([1], -1)) == 0).reshape(along)
        return result.where(~is_repeat, result * (1 - _JITTER * noise).to(result))
    return result


def _is_spoilt(name: str, tensor: torch.Tensor, axis: int, size: int, others: Tensors) -> bool:
    """Whether cutting it down would leave a mask with only padding, or drop the longest sample."""
    if size >= tensor.shape[axis]:
        return False
    left = tensor.index_select(axis, _sources(tensor.shape[axis], size).to(tensor.device))
    if is_mask(name, tensor) and axis:
        return not all(
            torch.equal(x(left, axis), x(tensor, axis)) for x in (torch.amin, torch.amax)
        )
    sizes = {x for other in others.values() if other is not tensor for x in other.shape}
    most = int(tensor.max()) if may_be_lengths(tensor, max(sizes, default=0)) else 0
    return most > 0 and most in sizes and int(left.max()) < most


def _are_lengths(name: str, tensor: torch.Tensor, old: int, new: int) -> bool:
    """Making them smaller does no harm if they turn out to be something else."""
    if not may_be_lengths(tensor, old) or old == 1:
        return False
    return new < old or is_named_as_length(name) or int(tensor.max()) == old


def all_axes(tensors: Tensors) -> dict[Axis, str]:
    """For an export that does not say which may vary."""
    return {(name, axis): "" for name, x in tensors.items() for axis in range(x.ndim)}
