"""The tensors of a script: what goes in its file, and the code that gets each back as it was."""

import numpy as np
import torch

from tensorscope.codegen.names import graph_names
from tensorscope.errors import ReplayError
from tensorscope.record.notation import shape_text
from tensorscope.tracing.chunks import without_repeats

_SPARSE = {torch.sparse_coo: "", torch.sparse_csr: "_csr", torch.sparse_csc: "_csc"}


class DataFile:
    """Collects a script's tensors, made dense, contiguous and real, as safetensors needs them."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._unique = graph_names(["__metadata__"]).claim

    def tensor(self, name: str, tensor: torch.Tensor) -> str:
        tensor = tensor.detach()
        if tensor.is_meta:
            return f"torch.empty({shape_text(tensor.shape)}, dtype={tensor.dtype}, device='meta')"
        moved = "" if tensor.is_cpu else f".to({str(tensor.device)!r})"
        if tensor.is_nested:
            parts = ", ".join(self.tensor(name, part) for part in tensor.unbind())
            return f"torch.nested.nested_tensor([{parts}], layout={tensor.layout})"
        if tensor.layout in _SPARSE:
            return f"{self.tensor(name, tensor.to_dense())}.to_sparse{_SPARSE[tensor.layout]}()"
        if tensor.is_quantized or tensor.layout is not torch.strided:
            raise ReplayError(
                f"A safetensors file cannot hold {name}, which is quantized or blocked."
            )
        if tensor.is_contiguous():
            return self._stored(name, tensor) + moved
        order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
        if tensor.permute(order).is_contiguous():
            back = ", ".join(str(order.index(axis)) for axis in range(tensor.ndim))
            return f"{self._stored(name, tensor.permute(order))}{moved}.permute({back})"
        layout = tuple(tensor.shape), tensor.stride()
        # Zeros, since the gaps would otherwise take other data along with the file.
        span = tensor.new_zeros(
            1 + sum((size - 1) * step for size, step in zip(*layout, strict=True))
        )
        without_repeats(span.as_strided(*layout)).copy_(without_repeats(tensor))
        return f"{self._stored(name, span)}{moved}.as_strided{layout}"

    def array(self, array: np.ndarray) -> str:
        return f"{self._stored('array', torch.from_numpy(array.copy()))}.numpy()"

    def _stored(self, name: str, tensor: torch.Tensor) -> str:
        if tensor.is_complex():
            parts = torch.view_as_real(tensor.resolve_conj())
            return f"torch.view_as_complex({self._stored(name, parts)})"
        key = self._unique(name)
        self.tensors[key] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        return f"data[{key!r}]"
