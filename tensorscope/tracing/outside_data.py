"""Checksums of data that Python or NumPy hands to torch.

Statistics do not show an order, so by them a replay could shuffle in another way and pass.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from tensorscope.record.op_traits import TAKES_TEMPLATE
from tensorscope.record.steps import Opaque, Step, Value
from tensorscope.torch_compat.internals import no_torch_function, unobserved
from tensorscope.torch_compat.wrappers import untransformed

_SAMPLES = 64
_IGNORING_FIRST = {"zero_", "fill_", "copy_", "normal_", "uniform_", "random_", "setitem"}
_DTYPES = {torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.float32, torch.float64}


def checksum(data: object) -> int:
    """Of some elements of an array, a list, or a tensor from NumPy. It is 0 for anything else."""
    if isinstance(data, np.ndarray) and data.dtype.kind in "biufc":
        data = data.flat[:: _stride(data.size)].tolist()
    elif isinstance(data, list | tuple) and data and isinstance(data[0], int | float | list):
        data = data[:: _stride(len(data))]
    elif type(data) is torch.Tensor:
        with no_torch_function(), unobserved():
            is_plain = data.is_cpu and data.layout is torch.strided and untransformed(data) is data
            is_read = is_plain and not data.is_nested and data.dtype in _DTYPES
            if not is_read or data.untyped_storage().resizable():
                return 0
            return checksum(data.numpy(force=True))
    else:
        return 0
    return zlib.crc32(repr(data).encode())


def has_other_data(original: Step, step: Step) -> bool:
    """Whether a replayed step was handed other lists or arrays than its original."""
    ours, theirs = (_checksums(_data_among(x)) for x in (original, step))
    return any(x and y and x != y for x, y in zip(ours, theirs, strict=False))


def _data_among(step: Step) -> list[Any]:
    """Not a buffer that is only filled, as from `np.empty`."""
    is_blank = step.op in _IGNORING_FIRST or step.op.endswith("_like") or step.op.startswith("new_")
    args = step.args[:1] if step.op in TAKES_TEMPLATE else step.args[is_blank:]
    return [*args, *(x for key, x in step.kwargs.items() if key != "out")]


def _checksums(templates: Iterable[Any]) -> Iterator[object]:
    for item in templates:
        if isinstance(item, Value | Opaque):
            yield item.checksum
        elif isinstance(item, list | tuple):
            yield from _checksums(item)
        else:
            yield type(item) in (bool, int, float) and repr(item)


def _stride(count: int) -> int:
    return count // _SAMPLES | 1  # odd, so that it does not keep to one column of an image
