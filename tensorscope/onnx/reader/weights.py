"""Stored tensors and their dtypes, as torch and NumPy have them."""

import numpy as np
import onnx
import onnx_ir as ir
import torch

from tensorscope.errors import LoadError
from tensorscope.onnx.reader.external_data import stored_bytes
from tensorscope.record.notation import dtype_text

_T = ir.DataType

_TORCH_DTYPES = {
    _T.BOOL: torch.bool,
    _T.INT8: torch.int8,
    _T.INT16: torch.int16,
    _T.INT32: torch.int32,
    _T.INT64: torch.int64,
    _T.UINT8: torch.uint8,
    _T.UINT16: torch.uint16,
    _T.UINT32: torch.uint32,
    _T.UINT64: torch.uint64,
    _T.FLOAT16: torch.float16,
    _T.BFLOAT16: torch.bfloat16,
    _T.FLOAT: torch.float32,
    _T.DOUBLE: torch.float64,
    _T.COMPLEX64: torch.complex64,
    _T.COMPLEX128: torch.complex128,
    _T.FLOAT8E4M3FN: torch.float8_e4m3fn,
    _T.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    _T.FLOAT8E5M2: torch.float8_e5m2,
    _T.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    _T.FLOAT8E8M0: torch.float8_e8m0fnu,
}


def byte_count(tensor: ir.TensorProtocol) -> int:
    if tensor.dtype == _T.STRING:
        return sum(map(len, tensor.string_data())) if isinstance(tensor, ir.StringTensor) else 0
    return tensor.nbytes


def dtype_name(dtype: ir.DataType) -> str:
    """As torch spells it, or as ONNX does where torch has only a carrier or nothing."""
    return dtype_text(_TORCH_DTYPES[dtype]) if dtype in _TORCH_DTYPES else dtype.name.lower()


def torch_dtype(dtype: ir.DataType) -> torch.dtype:
    """The dtype that holds an ONNX type's values, one to an element.

    Types under 8 bits have a wider carrier that holds every value exactly: int8 for int2 and
    int4, uint8 for uint2 and uint4, and float32 for the 4-bit and 6-bit floats.
    """
    if dtype in _TORCH_DTYPES:
        return _TORCH_DTYPES[dtype]
    if dtype in (_T.STRING, _T.UNDEFINED):
        raise LoadError(f"PyTorch has no tensors of the ONNX type {dtype.name.lower()}.")
    if dtype.is_floating_point():
        return torch.float32
    return torch.int8 if dtype.is_signed() else torch.uint8


def to_torch(tensor: ir.TensorProtocol) -> torch.Tensor:
    """A writable CPU tensor that shares nothing. Large external data is mapped, not read."""
    if tensor.dtype == _T.STRING:
        raise LoadError(f"{tensor.name!r} holds strings, and PyTorch has no string tensors.")
    dtype, shape = torch_dtype(tensor.dtype), tensor.shape.numpy()
    if tensor.size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype in _TORCH_DTYPES:
        return stored_bytes(tensor).view(dtype).view(shape)
    array = to_numpy(tensor)
    if tensor.dtype not in _TORCH_DTYPES:
        return torch.from_numpy(array.astype(np.float32)).to(dtype)
    # Through bytes, because torch takes neither bfloat16 nor float8 from numpy.
    return torch.from_numpy(array.flatten().view(np.uint8)).view(dtype).view(shape)


def to_numpy(tensor: ir.TensorProtocol) -> np.ndarray:
    """Use this and never `tensor.numpy()`, which leaks a descriptor and refuses linked files."""
    if isinstance(tensor, ir.ExternalTensor):
        raw = stored_bytes(tensor).numpy().tobytes() if tensor.size else b""
        inline = onnx.TensorProto(
            name=tensor.name, data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=raw
        )
        tensor = ir.serde.TensorProtoTensor(inline)
    try:
        if isinstance(tensor.raw, onnx.TensorProto) and tensor.size and _is_blank(tensor.raw):
            raise ValueError("It has no data")  # which the IR would read as zeros
        return tensor.numpy()
    except LoadError:
        raise
    except (ValueError, AssertionError, IndexError) as error:
        raise LoadError(
            f"The data of {tensor.name!r} does not fit its shape {tensor.shape} and type "
            f"{tensor.dtype.name.lower()}. {error}. Export the model again."
        ) from error


def _is_blank(proto: onnx.TensorProto) -> bool:
    lists = ("float", "double", "int32", "int64", "uint64", "string")
    return not proto.HasField("raw_data") and not any(getattr(proto, f"{x}_data") for x in lists)
