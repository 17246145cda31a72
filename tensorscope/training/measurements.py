"""Numbers that stay on their device until an iteration ends, and are then fetched together."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import numpy.typing as npt
import torch

from tensorscope.record.steps import Statistics
from tensorscope.torch_compat.internals import local_part, norms
from tensorscope.tracing.statistics import PendingStatistics, combine, statistics

Reading = float | torch.Tensor
Numbers = npt.NDArray[np.float64]

_MAX_WAITING = 1024


class HostTransfer:
    """Brings tensors to the host with one wait for each device."""

    def __init__(self, readings: Iterable[object]) -> None:
        by_device: dict[torch.device, dict[object, list[torch.Tensor]]] = {}
        for x in readings:
            if isinstance(x, torch.Tensor) and not is_at_hand(x):
                by_device.setdefault(x.device, {}).setdefault((x.dtype, x.shape), []).append(x)
        self._numbers: dict[int, Numbers] = {}
        for device, groups in by_device.items():
            widest = torch.float32 if device.type == "mps" else torch.float64
            flat = torch.cat([torch.stack(group).to(widest).ravel() for group in groups.values()])
            rest = flat.cpu().double().numpy()
            for group in groups.values():
                size = group[0].numel()
                for x in group:
                    self._numbers[id(x)], rest = rest[:size], rest[size:]

    def number(self, reading: Reading) -> float:
        if not isinstance(reading, torch.Tensor):
            return reading
        return float(reading if is_at_hand(reading) else self._numbers[id(reading)][0])

    def numbers(self, tensor: torch.Tensor) -> Numbers:
        """Its elements in a row."""
        return tensor.double().numpy().ravel() if is_at_hand(tensor) else self._numbers[id(tensor)]

    def statistics(self, summaries: Iterable[PendingStatistics]) -> Statistics:
        """Of several tensors taken as one."""
        return combine(*summaries, read=lambda part: self.numbers(part).tolist())


class Readings:
    """Fetches numbers with the next update's, so that asking for them makes no device wait."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Sequence[object], Callable[[HostTransfer], None]]] = []

    def request(self, readings: Sequence[object], use: Callable[[HostTransfer], None]) -> None:
        """Call `use` once these detached tensors are on the host: at once, if they are there."""
        if all(is_at_hand(x) for x in readings if isinstance(x, torch.Tensor)):
            use(_NOTHING_TO_FETCH)
            return
        self._waiting.append((readings, use))
        if len(self._waiting) > _MAX_WAITING:
            self.fetch()

    def fetch(self, readings: Iterable[object] = ()) -> HostTransfer:
        """These, and all that are waiting."""
        waiting, self._waiting = self._waiting, []
        transfer = HostTransfer([*readings, *(x for wanted, _ in waiting for x in wanted)])
        for _, use in waiting:
            use(transfer)
        return transfer


def is_at_hand(tensor: torch.Tensor) -> bool:
    """Whether reading it makes no device wait."""
    return tensor.is_cpu


_NOTHING_TO_FETCH = HostTransfer(())


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    """This process's elements, dense and real."""
    part = local_part(tensor).detach()
    if part.layout is not torch.strided:
        part = (part.coalesce() if part.is_sparse else part).values()
    return torch.view_as_real(part.resolve_conj()) if part.is_complex() else part


def loss_of(seeds: Sequence[tuple[torch.Tensor, torch.Tensor | None]]) -> torch.Tensor:
    """One number for what a backward pass was given. Masked elements are left out."""
    first, cotangent = seeds[0]
    is_usual = type(first) is torch.Tensor and first.dtype is torch.float32 and not first.ndim
    if is_usual and cotangent is None and len(seeds) == 1:
        return first.detach().clone()
    means = []
    for tensor, cotangent in seeds:
        part = local_values(tensor)
        if cotangent is not None and (weights := local_values(cotangent)).shape == part.shape:
            part = part.where(weights.to(part.device) != 0, 0)
        means.append(part.mean(dtype=torch.promote_types(part.dtype, torch.float32)))
    return sum((mean.to(means[0].device) for mean in means[1:]), means[0])


def gradient_norms(parameters: Iterable[torch.Tensor]) -> dict[int, Reading]:
    """By the id of each parameter that has a gradient."""
    return norms_of({id(x): gradient for x in parameters if (gradient := x.grad) is not None})


def norms_of(tensors: Mapping[int, torch.Tensor]) -> dict[int, Reading]:
    """A norm can overflow although every element is finite."""
    found: dict[int, Reading] = {}
    batches: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = {}
    for key, tensor in tensors.items():
        if type(tensor) is not torch.Tensor or not _is_plain(tensor):
            tensor = local_values(tensor)
        if tensor.is_cpu and tensor.itemsize >= 4 and tensor.is_contiguous():
            flat = tensor.ravel()
            found[key] = math.sqrt(flat.dot(flat))  # several times faster than `norm`
        elif not tensor.is_meta:
            batches.setdefault((tensor.device, tensor.dtype), {})[key] = tensor
    for (_, dtype), batch in batches.items():
        lengths = norms(list(batch.values()), torch.promote_types(dtype, torch.float32))
        found.update(zip(batch, lengths, strict=True))
    return found


def exact_norm(gradient: torch.Tensor) -> float:
    """Not finite only if an element is not. It waits for the device."""
    part = local_values(gradient)
    stats = statistics(part)
    if stats is not None and not stats.finite:
        return math.nan if stats.nan else math.inf
    largest = part.abs().max()
    return float(largest) * float((part / largest).float().norm())


def total(norms: Sequence[float]) -> float:
    """`hypot` alone would let an inf hide a NaN."""
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_complex())
