"""Describes a live model's parameters and buffers as attachments."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from tensorscope.record.collector import collector_paused
from tensorscope.record.graph import Attachment
from tensorscope.record.notation import dtype_text
from tensorscope.record.steps import Statistics, Value
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.statistics import statistics

MAX_SUMMARISED = 2**25  # elements in all, so that a graph never waits for a large model's weights
_MIN_COUNTED = 2**13  # a small tensor takes as long as one of so many elements


def attachment_of(value: Value, name: str, category: str) -> Attachment:
    shape = None if value.shape is None else tuple(value.shape)
    size = value.numel * value.dtype.itemsize
    dtype, device = dtype_text(value.dtype), str(value.device)
    return Attachment(name, category, shape, dtype, size, device, value.stats)


@collector_paused()
def parameters_of(names: Names, known: Iterable[Attachment] = ()) -> tuple[Attachment, ...]:
    """Every parameter, read or not. The smallest get a summary; those in `known` are not read."""
    found, tensors, sizes = {x.name: x for x in known}, {}, {}
    with no_torch_function():
        for name, tensor in names.parameters():
            if name not in found and not torch.nn.parameter.is_lazy(tensor):
                found[name] = attachment_of(value := describe(tensor), name, "parameter")
                tensors[name], sizes[name] = tensor, value.numel
        left = MAX_SUMMARISED
        for name in sorted(tensors, key=sizes.__getitem__):
            if (left := left - max(sizes[name], _MIN_COUNTED)) < 0:
                break
            found[name] = replace(found[name], summary=summary_of(tensors[name]))
    return tuple(found.values())


def summary_of(tensor: torch.Tensor) -> Statistics | None:
    """None if its elements cannot be read."""
    try:
        # Sharded training frees a weight's storage, and reading it then would end the process.
        return statistics(tensor) if tensor.untyped_storage().nbytes() else None
    except RuntimeError:  # it has no storage, or a device-side assert has ended the device's use
        return None
