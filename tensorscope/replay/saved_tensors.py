"""The tensors that a snapshot holds, and how they come back as they were."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from tensorscope.errors import ReplayError
from tensorscope.torch_compat.global_state import inference_mode
from tensorscope.torch_compat.internals import storage_key, version
from tensorscope.tracing.chunks import without_repeats
from tensorscope.tracing.statistics import is_readable

SMALL = 1 << 20  # bytes; a larger tensor in a plain attribute is most likely a constant
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Layout(NamedTuple):
    """Where a tensor lay in memory. `start` and `stop` count elements of its storage."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    storage: int
    start: int

    @property
    def stop(self) -> int:
        return (
            self.start + 1 + sum((x - 1) * y for x, y in zip(self.shape, self.strides, strict=True))
        )


class Saved:
    """A copy of a tensor or, where that costs too much, the tensor itself and its version."""

    def __init__(self, tensor: torch.Tensor, label: str) -> None:
        self.requires_grad, self.is_leaf = tensor.requires_grad, tensor.is_leaf
        self.size = 0 if tensor.is_nested else tensor.numel() * tensor.element_size()
        self._is_inference = tensor.is_inference()
        self._tensor, self.label, self._version = tensor, label, version(tensor)
        self.layout: Layout | None = None  # once it is a copy
        self._is_dropped = False

    @property
    def is_copy(self) -> bool:
        return self.layout is not None

    def copy(self) -> bool:
        """Copy it now, if that can be done. No memory for it is no reason to fail the model."""
        tensor = self._tensor
        if self._is_dropped or not is_plain_array(tensor):
            return False
        if not (is_readable(tensor) or tensor.is_meta):  # a meta tensor can be written to as well
            return False
        try:
            self._tensor = without_repeats(tensor.detach()).clone()
        except RuntimeError:
            return False
        place = storage_key(tensor), int(tensor.storage_offset())
        self.layout = Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.device, *place)
        return True

    def drop(self) -> None:
        """Let go of it. A replay that needs it is then refused."""
        self._tensor, self._is_dropped = torch.empty(0), True

    def restored(self, differentiable: bool = False) -> torch.Tensor:
        """The tensor as it was, with the same strides: a `view` may depend on them."""
        if self._is_dropped:
            raise ReplayError(f"{self.label} was too large to keep for a replay.")
        if self.layout is None:
            if version(self._tensor) != self._version:
                raise ReplayError(f"{self.label} has changed since the run. Run it again.")
            return self._tensor
        if torch.is_inference_mode_enabled() and not self._is_inference:
            with inference_mode(False):  # compiled code is specialised on the difference
                return self.restored(differentiable)
        tensor = self.filled(self._tensor.new_empty_strided(self.layout.shape, self.layout.strides))
        if self.requires_grad or (differentiable and tensor.is_floating_point()):
            tensor.requires_grad_()
        # The model may write to its input, which autograd allows on anything but a leaf.
        is_as_it_was = self.is_leaf and tensor.requires_grad == self.requires_grad
        return tensor if is_as_it_was else tensor.clone()

    def matches(self, sharer: torch.Tensor) -> bool:
        """Whether the memory that was copied, which this tensor shares, is still the same."""
        layout = self.layout
        if layout is None or layout.dtype != sharer.dtype or not is_readable(sharer):
            return True
        if layout.stop * sharer.element_size() > sharer.untyped_storage().nbytes():
            return True  # another storage has come to have its key
        now = sharer.detach().as_strided(layout.shape, layout.strides, layout.start)
        return same_bits(without_repeats(now), self._tensor)

    def filled(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, which has this one's layout, with this one's elements."""
        without_repeats(tensor).copy_(self._tensor)
        return tensor


class BlockCopy(Saved):
    """A copy of an ordinary contiguous tensor that has no graph, as nearly every batch is.

    It asks torch a third of the questions, since the copy can answer the rest later.
    """

    requires_grad, is_leaf, is_copy, _is_dropped = False, True, True, False

    def __init__(self, tensor: torch.Tensor, label: str, size: int, start: int) -> None:
        self.label, self.size, self._is_inference = label, size, tensor.is_inference()
        self._tensor, self._place = tensor.clone(), (storage_key(tensor), start)

    @classmethod
    def of(cls, tensor: torch.Tensor, label: str, largest: int) -> "BlockCopy | None":
        """None for any other tensor, or one of more bytes. Call it with torch functions off."""
        if type(tensor) is not torch.Tensor or tensor.is_nested or tensor.is_quantized:
            return None
        try:
            size, start = tensor.nbytes, int(tensor.storage_offset())
            is_there = start * tensor.itemsize + size <= tensor.untyped_storage().nbytes()
            is_block = (
                size <= largest and is_there and tensor.is_contiguous() and not tensor.is_meta
            )
            return cls(tensor, label, size, start) if is_block else None
        except RuntimeError:  # it is sparse or under vmap, or there is no memory
            return None

    @functools.cached_property
    def layout(self) -> Layout:  # type: ignore[override]
        copy = self._tensor
        return Layout(copy.shape, copy.stride(), copy.dtype, copy.device, *self._place)


def is_plain_array(tensor: torch.Tensor) -> bool:
    """Whether its storage, shape and strides are all there is to it."""
    is_strided = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_strided and not (tensor.is_nested or tensor.is_quantized)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Integers in the same memory, among which a NaN equals itself."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().view(_INTEGERS[tensor.element_size()])


def same_bits(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return as_bits(ours).equal(as_bits(theirs))


def all_restored(
    saved: Iterable[Saved], differentiable: Iterable[Saved] = ()
) -> dict[Saved, torch.Tensor]:
    """Each `restored`. Those that overlapped in memory do so again."""
    wanted, marked = dict.fromkeys(saved), set(differentiable)
    tensors: dict[Saved, torch.Tensor] = {}
    for group in _overlapping((x.layout, x) for x in wanted if x.layout and x.size):
        if len(group) > 1 and not any(x.requires_grad or x in marked for _, x in group):
            first, stop = group[0][0], max(layout.stop for layout, _ in group)
            memory = torch.empty(stop - first.start, dtype=first.dtype, device=first.device)
            for layout, x in group:
                view = memory.as_strided(layout.shape, layout.strides, layout.start - first.start)
                tensors[x] = x.filled(view)
    return tensors | {x: x.restored(x in marked) for x in wanted if x not in tensors}


def _overlapping(saved: Iterable[tuple[Layout, Saved]]) -> list[list[tuple[Layout, Saved]]]:
    groups: list[list[tuple[Layout, Saved]]] = []
    memory, stop = None, 0
    for layout, x in sorted(saved, key=lambda x: (x[0].storage, str(x[0].dtype), x[0].start)):
        if (layout.storage, layout.dtype) != memory or layout.start >= stop:
            groups.append([])
            memory, stop = (layout.storage, layout.dtype), 0
        groups[-1].append((layout, x))
        stop = max(stop, layout.stop)
    return groups
