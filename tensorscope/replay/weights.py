"""Tells whether weights have changed, without keeping a copy of them.

Version counters miss fused optimizers and writes through `.data`, so the values have a checksum
too. It covers a small tensor whole, and of a large one an element of each row and column, so
that it shows an optimizer's step or an ablated unit. It stays on its device.
"""

import zlib
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import nn

from tensorscope.replay.saved_tensors import as_bits, same_bits
from tensorscope.torch_compat import cuda
from tensorscope.torch_compat.internals import (
    flattened,
    no_autograd,
    no_torch_function,
    unobserved,
    versions,
)

_WHOLE = 1024  # elements of one tensor
_PLAIN = (nn.Parameter, torch.Tensor)


class WeightsChecksum:
    """Some parameters as they are now."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.parameters = parameters
        self.versions = versions(parameters)
        self.sums = _checksums(parameters)

    def first_written(self, later: "WeightsChecksum | None" = None) -> torch.Tensor | None:
        """A parameter whose version has risen, by now or by a later checksum."""
        now = versions(self.parameters) if later is None else later.versions
        if now == self.versions:
            return None
        triples = zip(self.parameters, self.versions, now, strict=True)
        return next(parameter for parameter, old, new in triples if old != new)

    def is_current(self) -> bool:
        """Whether the parameters still have these values. On a GPU it waits."""
        return self.matches(WeightsChecksum(self.parameters))

    def matches(self, other: "WeightsChecksum") -> bool:
        """Whether the values are the same. On a GPU it waits."""
        with no_torch_function(), unobserved():
            if self.sums is None or other.sums is None:
                return True
            pairs = ((x, other.sums[key]) for key, x in self.sums.items())
            return self.sums.keys() == other.sums.keys() and all(x.equal(y) for x, y in pairs)


class WeightsSample(WeightsChecksum):
    """For every call of a loop: the versions, and a few elements of the last trained parameter.

    That shows an update of the model which no version counts, at a tenth of a checksum's cost.
    Make it with torch functions off.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.parameters, self.versions, self.sums = parameters, versions(parameters), None
        self._sampled = next((x for x in reversed(parameters) if x.requires_grad), None)
        self._sample = _sample_of(self._sampled)

    def is_current(self) -> bool:
        with no_torch_function(), unobserved():
            then, now = self._sample, _sample_of(self._sampled)
            return (
                then is None or now is None or (then.device == now.device and same_bits(then, now))
            )


def _sample_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None or type(tensor) not in _PLAIN or tensor.is_meta or cuda.is_capturing():
        return None
    try:
        if not tensor.untyped_storage().nbytes():  # an offloader has freed it
            return None
        with no_autograd():
            return (tensor if tensor.numel() <= _WHOLE else _first_row(tensor)).clone()
    except RuntimeError:  # it is sparse, or under vmap
        return None


def _first_row(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((min(tensor.shape[-1], _WHOLE),), tensor.stride()[-1:])


def _checksums(parameters: Sequence[torch.Tensor]) -> dict[object, torch.Tensor] | None:
    """One for each dtype and device; None if they cannot be had, as under `vmap`."""
    if cuda.is_capturing():
        return None
    groups: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    with no_torch_function(), unobserved(), no_autograd(), suppress(RuntimeError):
        for tensor in parameters:
            if type(tensor) not in _PLAIN or tensor.layout is not torch.strided:
                continue
            if not tensor.untyped_storage().nbytes():  # an offloader has freed it
                continue
            group = groups.setdefault((tensor.dtype, tensor.device), [])
            if tensor.numel() <= _WHOLE or tensor.ndim == 1:
                group.append(tensor)
            else:
                group += _first_row_and_column(tensor)
        return {key: _checksum(flattened(x)) for key, x in groups.items() if key[1].type != "meta"}
    return None


def _first_row_and_column(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Along its two longest axes, if it has more."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    (rows, down), (columns, across) = sorted(axes, reverse=True)[:2]
    return tensor.as_strided((rows,), (down,)), tensor.as_strided((columns,), (across,))


def _checksum(flat: torch.Tensor) -> torch.Tensor:
    """On a device it is the sum of running sums, which depends on the order too."""
    if flat.is_cpu:
        return torch.tensor(zlib.crc32(as_bits(flat.contiguous()).numpy().data), device="cpu")
    return as_bits(flat).cumsum(0).sum()
