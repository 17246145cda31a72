"""The tensors that a snapshot holds, and how they come back as they were."""

import itertools
from collections.abc import Iterable

import torch

from tensorscope.errors import ReplayError
from tensorscope.torch_compat.internals import storage_key, version
from tensorscope.tracing.statistics import is_readable, without_repeats

SMALL = 1 << 20  # bytes; a larger tensor in a plain attribute is most likely a constant


class Saved:
    """A copy of a tensor or, where that costs too much, the tensor itself and its version."""

    def __init__(self, tensor: torch.Tensor, label: str) -> None:
        self.requires_grad, self._is_leaf = tensor.requires_grad, tensor.is_leaf
        self.size = 0 if tensor.is_nested else tensor.numel() * tensor.element_size()
        self._is_inference = tensor.is_inference()
        self._tensor, self._label, self._version = tensor, label, version(tensor)
        self._layout: tuple[torch.Size, tuple[int, ...]] | None = None
        self._storage = self._start = self._stop = 0
        self._is_dropped = False

    @property
    def is_copy(self) -> bool:
        return self._layout is not None

    def copy(self) -> bool:
        """Copy it now, if that can be done. No memory for it is no reason to fail the model."""
        tensor = self._tensor
        plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        if (
            self._is_dropped
            or not plain
            or tensor.is_quantized
            or tensor.is_nested
            or not is_readable(tensor)
        ):
            return False
        try:
            self._tensor = without_repeats(tensor.detach()).clone()
        except RuntimeError:
            return False
        self._layout = shape, strides = tensor.shape, tensor.stride()
        self._storage, self._start = storage_key(tensor), int(tensor.storage_offset())
        self._stop = self._start + sum((x - 1) * y for x, y in zip(shape, strides, strict=True)) + 1
        return True

    def drop(self) -> None:
        """Let go of it. A replay that needs it is then refused."""
        self._tensor, self._is_dropped = torch.empty(0), True

    def restored(self, differentiable: bool = False) -> torch.Tensor:
        """The tensor as it was, with the same strides: a `view` may depend on them."""
        if self._is_dropped:
            raise ReplayError(f"{self._label} was too large to keep for a replay.")
        if self._layout is None:
            if version(self._tensor) != self._version:
                raise ReplayError(f"{self._label} has changed since the run. Run it again.")
            return self._tensor
        if torch.is_inference_mode_enabled() and not self._is_inference:
            with torch.inference_mode(False):  # compiled code is specialised on the difference
                return self.restored(differentiable)
        tensor = self._filled(self._tensor.new_empty_strided(*self._layout))
        if self.requires_grad or (differentiable and tensor.is_floating_point()):
            tensor.requires_grad_()
        # The model may write to its input, which autograd allows on anything but a leaf.
        is_as_it_was = self._is_leaf and tensor.requires_grad == self.requires_grad
        return tensor if is_as_it_was else tensor.clone()

    @staticmethod
    def all_restored(
        saved: Iterable["Saved"], differentiable: Iterable["Saved"] = ()
    ) -> dict["Saved", torch.Tensor]:
        """Each `restored`. Those that overlapped in memory do so again."""
        wanted, marked = dict.fromkeys(saved), set(differentiable)
        tensors: dict[Saved, torch.Tensor] = {}
        for group in Saved._overlapping(x for x in wanted if x.is_copy and x.size):
            if len(group) > 1 and not any(x.requires_grad or x in marked for x in group):
                start, stop = group[0]._start, max(x._stop for x in group)
                memory = group[0]._tensor.new_empty(stop - start)
                for x in group:
                    assert x._layout is not None
                    tensors[x] = x._filled(memory.as_strided(*x._layout, x._start - start))
        return tensors | {x: x.restored(x in marked) for x in wanted if x not in tensors}

    def _filled(self, tensor: torch.Tensor) -> torch.Tensor:
        without_repeats(tensor).copy_(self._tensor)
        return tensor

    @staticmethod
    def _overlapping(saved: Iterable["Saved"]) -> Iterable[list["Saved"]]:
        ordered = sorted(saved, key=lambda x: (x._storage, str(x._tensor.dtype), x._start))
        for _, sharing in itertools.groupby(ordered, lambda x: (x._storage, x._tensor.dtype)):
            groups: list[list[Saved]] = []
            stop = -1
            for x in sharing:
                if x._start >= stop:
                    groups.append([])
                groups[-1].append(x)
                stop = max(stop, x._stop)
            yield from groups
