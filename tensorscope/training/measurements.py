"""Numbers that stay on their device until an iteration ends, and are then fetched together."""

import math
from collections.abc import Iterable, Sequence

import torch

from tensorscope.record.steps import Statistics
from tensorscope.torch_compat.internals import local_part, norms
from tensorscope.tracing.statistics import PendingStatistics, combine, statistics

Reading = float | torch.Tensor


class HostTransfer:
    """Brings tensors to the host with one wait for each device."""

    def __init__(self, readings: Iterable[object]) -> None:
        by_device: dict[torch.device, dict[object, list[torch.Tensor]]] = {}
        for x in readings:
            if isinstance(x, torch.Tensor):
                by_device.setdefault(x.device, {}).setdefault((x.dtype, x.shape), []).append(x)
        self._numbers: dict[int, list[float]] = {}
        for device, groups in by_device.items():
            widest = torch.float32 if device.type == "mps" else torch.float64
            flat = torch.cat([torch.stack(group).to(widest).ravel() for group in groups.values()])
            numbers = iter(flat.tolist())
            for group in groups.values():
                size = group[0].numel()
                self._numbers |= {id(x): [next(numbers) for _ in range(size)] for x in group}

    def number(self, reading: Reading) -> float:
        return self._numbers[id(reading)][0] if isinstance(reading, torch.Tensor) else reading

    def statistics(self, summaries: Iterable[PendingStatistics]) -> Statistics:
        """Of several tensors taken as one."""
        return combine(*summaries, read=lambda part: self._numbers[id(part)])


def local_values(tensor: torch.Tensor) -> torch.Tensor:
    """This process's elements, dense and real."""
    part = local_part(tensor).detach()
    if part.layout is not torch.strided:
        part = (part.coalesce() if part.is_sparse else part).values()
    return torch.view_as_real(part.resolve_conj()) if part.is_complex() else part


def loss_of(seeds: Iterable[tuple[torch.Tensor, torch.Tensor | None]]) -> torch.Tensor:
    """One number for what a backward pass was given. Masked elements are left out."""
    means = []
    for tensor, cotangent in seeds:
        part = local_values(tensor)
        if cotangent is not None and (weights := local_values(cotangent)).shape == part.shape:
            part = part.where(weights.to(part.device) != 0, 0)
        means.append(part.mean(dtype=torch.promote_types(part.dtype, torch.float32)))
    return sum((mean.to(means[0].device) for mean in means[1:]), means[0])


def gradient_norms(parameters: Iterable[torch.Tensor]) -> dict[torch.Tensor, Reading]:
    """For those that have a gradient. A norm can overflow although every element is finite."""
    found: dict[torch.Tensor, Reading] = {}
    batches: dict[tuple[torch.device, torch.dtype], dict[torch.Tensor, torch.Tensor]] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is None or gradient.is_meta:
            continue
        if type(gradient) is not torch.Tensor or not _is_plain(gradient):
            gradient = local_values(gradient)
        if gradient.is_cpu and gradient.itemsize >= 4 and gradient.is_contiguous():
            flat = gradient.view(-1)
            found[parameter] = math.sqrt(flat.dot(flat))  # several times faster than `norm`
        else:
            batches.setdefault((gradient.device, gradient.dtype), {})[parameter] = gradient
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


def _is_plain(gradient: torch.Tensor) -> bool:
    return gradient.layout is torch.strided and not gradient.is_complex()
