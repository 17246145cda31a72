"""How far an update moves the weights, from a fixed sample of each. Copying them all would double
a model's memory."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from tensorscope.torch_compat.internals import is_wrapper_tensor
from tensorscope.training.events import Update
from tensorscope.training.measurements import HostTransfer, Numbers, Readings, local_values

_ELEMENTS = 1 << 16  # for one update, shared among its parameters
_ALL_SAMPLED, _LATER_EVERY, _SPIKE = 100, 10, 4
_MAX_OPTIMIZERS = 1024
_FEWEST, _MOST = 64, 1024  # of one parameter


@dataclass(frozen=True, slots=True)
class Movement:
    """The sampled weights round one update, each parameter's after the last one's.

    Attributes:
        ids: Of the parameters.
        starts: Where the sample of each begins.
        weights: The estimated square of each one's norm before the update.
        changes: The same for what the update added to it.
    """

    ids: Sequence[int]
    starts: npt.NDArray[np.intp]
    before: Numbers
    after: Numbers
    weights: list[float]
    changes: list[float]


class SampleSchedule:
    """Samples each optimizer's first updates, every tenth later one, and those with a spike.

    In a small model a sample costs a tenth of the step.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, float]] = {}  # a count, and the last sample's gradient

    def is_due(self, update: Update) -> bool:
        key, norm = id(update.optimizer), sum(update.norms.values())
        if key not in self._known and len(self._known) > _MAX_OPTIMIZERS:
            self._known.clear()
        count, sampled = self._known.get(key, (0, 0.0))
        is_due = count < _ALL_SAMPLED or count % _LATER_EVERY == 0 or norm > _SPIKE * sampled
        self._known[key] = count + 1, norm if is_due else sampled
        return is_due


class WeightSample:
    """Taken as an update begins. Parameters whose elements cannot be read in place are left out."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._most = min(max(_ELEMENTS // (len(parameters) or 1), _FEWEST), _MOST)
        self._parameters: list[torch.Tensor] = []
        self._views: list[torch.Tensor] = []
        self._shares: list[float] = []  # how many elements each sampled one stands for
        for parameter in sorted(parameters, key=torch.Tensor.get_device):
            if (sampled := _sampled(parameter, self._most)) is not None:
                self._parameters.append(parameter)
                self._views.append(sampled[0])
                self._shares.append(sampled[1])
        self._places = [x.data_ptr() for x in self._parameters]
        self._before = _gathered(self._views)

    def finish(self, readings: Readings, use: Callable[[Movement], None]) -> None:
        """Sample the weights again, and call `use` once both samples are on the host."""
        views, shares = self._views, self._shares
        sizes = [x.numel() for x in views]
        if [x.data_ptr() for x in self._parameters] != self._places:  # as by `p.data = ...`
            views = [x[0] for p in self._parameters if (x := _sampled(p, self._most))]
        if not views or [x.numel() for x in views] != sizes:
            return
        ids, first, second = list(map(id, self._parameters)), self._before, _gathered(views)

        def compare(transfer: HostTransfer) -> None:
            before, after = (_joined(transfer, x) for x in (first, second))
            starts = _starts(tuple(sizes))
            with np.errstate(all="ignore"):
                change = after - before
                weights = np.add.reduceat(before * before, starts) * shares
                changes = np.add.reduceat(change * change, starts) * shares
            use(Movement(ids, starts, before, after, weights.tolist(), changes.tolist()))

        readings.request([*first, *second], compare)


def _sampled(parameter: torch.Tensor, most: int) -> tuple[torch.Tensor, float] | None:
    part = parameter
    if type(part) is not torch.nn.Parameter or not part.is_floating_point():
        part = local_values(part)
        if is_wrapper_tensor(part) or not part.is_floating_point():
            return None
    if part.layout is not torch.strided or part.is_meta or not (size := part.numel()):
        return None
    if not (part.is_contiguous() or _is_dense(part)):
        return None
    count, stride = _spacing(size, most)
    try:
        return part.as_strided((count,), (stride,)), size / count
    except RuntimeError:  # an offloader has freed its storage
        return None


def _is_dense(tensor: torch.Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


@functools.lru_cache(maxsize=1024)
def _spacing(size: int, most: int) -> tuple[int, int]:
    """A stride that shares no factor with the size, and so meets every row and column alike."""
    stride = -(-size // most)
    while math.gcd(stride, size) > 1:
        stride += 1
    return -(-size // stride), stride


@functools.lru_cache(maxsize=16)
def _starts(sizes: tuple[int, ...]) -> npt.NDArray[np.intp]:
    return np.cumsum((0, *sizes[:-1]), dtype=np.intp)


def _gathered(views: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    by_device: dict[int, list[torch.Tensor]] = {}
    for view in views:
        by_device.setdefault(view.get_device(), []).append(view)
    return list(map(torch.cat, by_device.values()))


def _joined(transfer: HostTransfer, parts: Sequence[torch.Tensor]) -> Numbers:
    numbers = list(map(transfer.numbers, parts))
    return numbers[0] if len(numbers) == 1 else np.concatenate(numbers)
