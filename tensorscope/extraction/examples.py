"""An extracted function's example inputs, which also fix its signature."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from tensorscope.extraction.assembly import FunctionParts
from tensorscope.extraction.signature import Signature, TensorSpec, argument_findings, shape_of
from tensorscope.record.findings import Finding


class Examples(nn.Module):
    """As buffers, the examples and the outputs' dtypes follow `to`, `half` and the like."""

    def __init__(self, parts: FunctionParts) -> None:
        super().__init__()
        self.names = parts.listing.inputs
        self._output_shapes = {
            name: None if value.shape is None else tuple(value.shape)
            for name, value in zip(parts.listing.outputs, parts.outputs, strict=True)
        }
        outputs = (torch.empty(0, dtype=x.dtype, device=x.device) for x in parts.outputs)
        for index, tensor in enumerate((*parts.examples, *outputs)):
            self.register_buffer(str(index), tensor, persistent=False)

    @property
    def inputs(self) -> tuple[torch.Tensor, ...]:
        return tuple(self.buffers())[: len(self.names)]

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    def signature(self, name: str) -> Signature:
        inputs = zip(self.names, self.inputs, strict=True)
        outputs = zip(
            self._output_shapes.items(), [*self.buffers()][len(self.names) :], strict=True
        )
        return Signature(
            name,
            tuple(TensorSpec(key, shape_of(x), x.dtype) for key, x in inputs),
            tuple(TensorSpec(key, shape, x.dtype) for (key, shape), x in outputs),
        )

    def mismatches(self, inputs: Sequence[Any], any_size: bool = False) -> list[Finding]:
        triples = zip(self.names, inputs, self.inputs, strict=True)
        return [found for triple in triples for found in argument_findings(*triple, any_size)]
