"""Converts a tensor of any dtype and layout to plain arrays, and back."""

import math
import zipfile
from collections.abc import Sequence
from typing import IO

import torch

from tensorscope.errors import LoadError
from tensorscope.record.notation import dtype_text
from tensorscope.record.steps import Value

_CHUNK = 1 << 24  # bytes at a time, so that a tensor is never held twice
_BY_ROWS = ("sparse_csr", "sparse_bsr")
_BY_COLUMNS = ("sparse_csc", "sparse_bsc")


def to_arrays(tensor: torch.Tensor) -> tuple[str, Sequence[torch.Tensor]]:
    """Its form and its arrays. The form is empty if its elements cannot be read."""
    layout = str(tensor.layout).removeprefix("torch.")
    if tensor.is_meta:
        return "meta", ()
    if tensor.is_nested:
        return "jagged" if layout == "jagged" else "nested", tensor.unbind()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return "", ()  # a wrapper such as DTensor might start a collective
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return layout, (tensor.indices(), tensor.values())
    if layout in _BY_ROWS:
        return layout, (tensor.crow_indices(), tensor.col_indices(), tensor.values())
    if layout in _BY_COLUMNS:
        return layout, (tensor.ccol_indices(), tensor.row_indices(), tensor.values())
    if not tensor.is_quantized:
        return "dense", (tensor.to_dense(),)
    if tensor.qscheme() == torch.per_tensor_affine:
        scale = torch.tensor(tensor.q_scale(), dtype=torch.float64)
        return "quantized", (tensor.int_repr(), scale, torch.tensor(tensor.q_zero_point()))
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    axis = torch.tensor(tensor.q_per_channel_axis())
    return "quantized", (tensor.int_repr(), scales, zeros, axis)


def from_arrays(form: str, arrays: Sequence[torch.Tensor], value: Value) -> torch.Tensor:
    shape = value.shape or ()
    if form == "dense":
        return arrays[0]
    if form == "meta":
        return torch.empty(shape, dtype=value.dtype, device="meta")
    if form in ("nested", "jagged"):
        layout = torch.jagged if form == "jagged" else torch.strided
        return torch.nested.nested_tensor(list(arrays), layout=layout, device="cpu")
    # Torch trusts a sparse tensor's indices, and wrong ones could end the process.
    if form == "sparse_coo":
        indices, values = arrays
        sparse = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        return sparse.coalesce()
    if form in (*_BY_ROWS, *_BY_COLUMNS):
        compressed, plain, values = arrays
        return torch.sparse_compressed_tensor(
            compressed, plain, values, shape, layout=getattr(torch, form), check_invariants=True
        )
    if form == "quantized":
        return _quantized(arrays, shape, value.dtype)
    raise LoadError(f"This tensor is stored as {form!r}. Upgrade Tensorscope to read it.")


def write_array(file: IO[bytes], array: torch.Tensor) -> None:
    flat = array.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
    # `contiguous` leaves any stride on a single element, and `view` refuses all but 1.
    for chunk in flat.as_strided(flat.shape, (1,)).view(torch.uint8).split(_CHUNK):
        file.write(chunk.cpu().numpy().data)


def read_array(
    archive: zipfile.ZipFile, member: str, dtype: torch.dtype, shape: Sequence[int]
) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if archive.getinfo(member).file_size != size:
        raise ValueError(f"{member} is not the size of {tuple(shape)} {dtype_text(dtype)}")
    array = torch.empty(tuple(shape), dtype=dtype, device="cpu")
    with archive.open(member) as file:
        for chunk in array.view(-1).view(torch.uint8).split(_CHUNK) if size else ():
            if file.readinto(chunk.numpy().data) != len(chunk):  # type: ignore[attr-defined]
                raise ValueError(f"{member} ends early")
    return array


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise LoadError(
            f"This trace has the dtype {name!r}, which torch {torch.__version__} lacks. "
            "Upgrade torch to open it."
        )
    return dtype


def _quantized(
    arrays: Sequence[torch.Tensor], shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    integers, scale, zero, *axis = arrays
    blank = torch.zeros(tuple(shape), dtype=torch.float32, device="cpu")
    if axis:
        tensor = torch.quantize_per_channel(blank, scale, zero, int(axis[0]), dtype)
    else:
        tensor = torch.quantize_per_tensor(blank, float(scale), int(zero), dtype)
    tensor.untyped_storage().copy_(integers.untyped_storage())
    return tensor
