"""The statistics of a finite float32 tensor on the CPU, which nearly every activation is.

For a small one the calls cost more than the sums, and a call of NumPy a fifth of one of torch.
"""

import ctypes
import math
import sys
from typing import Any

import numpy as np
import torch

from tensorscope.record.steps import Statistics
from tensorscope.torch_compat.internals import unobserved
from tensorscope.tracing.chunks import memory_order, span
from tensorscope.tracing.moments import cpu_moments

# A chunk stays in cache for its three passes, and float32 sums over it stay accurate.
CPU_CHUNK = 1 << 20
_SMALL = 1 << 15  # beyond this torch uses several threads
_ONES = np.ones(_SMALL, np.float32)  # a product with these is faster than `sum`
_FLOAT32 = _ONES.dtype
# `Tensor.numpy` would forbid for good that the storage is resized.
_memory_at = (ctypes.c_char * sys.maxsize).from_address
_new = tuple.__new__  # a named tuple's own constructor is a Python call


def ordinary_statistics(tensor: torch.Tensor) -> Statistics | None:
    """Of a plain, strided float32 tensor on the CPU. None if it needs the general path."""
    count = tensor.numel()
    if not 1 < count <= CPU_CHUNK or tensor.is_neg():
        return None
    try:
        is_dense = tensor.is_contiguous()
        end = tensor.storage_offset() + (count if is_dense else span(tensor))
        if 4 * end > tensor.untyped_storage().nbytes():
            return None
        if count > _SMALL:
            return _by_torch(tensor, count, is_dense)
        if not (address := tensor.data_ptr()):
            return None
        memory: Any = _memory_at(address)
        if is_dense:
            x = np.frombuffer(memory, _FLOAT32, count)
        else:
            strides = [4 * step for step in tensor.stride()]
            x = np.ndarray(tensor.shape, _FLOAT32, memory, 0, strides).ravel("K")
        low, high = x.item(x.argmin()), x.item(x.argmax())  # NaN, if there is one
        if not -1e16 < low <= high < 1e16:  # else the squares might overflow
            return None
        if low == high:
            return _new(Statistics, (low, high, low, 0.0, 0, 0))
        ones, origin = _ONES[:count], 0.0
        for _ in ("as it is", "centred"):
            total, squares = float(x.dot(ones)), float(np.vdot(x, x))  # `dot` may warn
            spread = squares - total * total / count
            if spread > 0.05 * squares + 1e-25:  # else its digits have cancelled or underflowed
                std = math.sqrt(spread / (count - 1))
                return _new(Statistics, (low, high, origin + total / count, std, 0, 0))
            centre = np.float32(total / count)
            x, origin = x - centre, float(centre)
    except (RuntimeError, FloatingPointError):  # under vmap or grad
        pass
    return None


def _by_torch(tensor: torch.Tensor, count: int, is_dense: bool) -> Statistics | None:
    if not is_dense and 0 in tensor.stride():
        return None
    with unobserved():
        x = tensor.detach() if tensor.requires_grad else tensor
        flat = (x if is_dense else x.permute(memory_order(x))).ravel()
        finite, low, high, mean, spread, nan, inf, origin, unit = cpu_moments(flat)
    if finite < 2:
        return None
    std = math.sqrt(spread / (finite - 1)) * unit
    return _new(Statistics, (low, high, origin + mean * unit, std, int(nan), int(inf)))
