"""Tensors kept in files beside the model: where those may be, and how their bytes are had."""

import os
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir
import torch

from tensorscope.errors import LoadError, MissingFileError

_MAP_FROM = 1 << 16  # bytes; a process may have only so many mappings


def refuse_external(tensors: Iterable[ir.TensorProtocol]) -> None:
    """For a model in memory, whose locations would lead into the working directory."""
    for tensor in tensors:
        if isinstance(tensor, ir.ExternalTensor):
            raise LoadError(
                f"{tensor.name!r} has its external data in {str(tensor.location)!r}, and a model "
                "in memory has no folder to find that in. Give the path of the .onnx file, or "
                "let onnx.load read the data too."
            )


def resolve_locations(tensors: Iterable[ir.TensorProtocol], model_path: Path) -> None:
    """Ties each external tensor to the model's folder, and refuses any that lies outside it."""
    folder = model_path.parent.resolve()
    # In a Hugging Face cache the model and its data are both links into one folder of blobs.
    blobs = model_path.resolve().parent
    allowed: set[str] = set()
    for tensor in tensors:
        if not isinstance(tensor, ir.ExternalTensor):
            continue
        tensor.base_dir = folder
        location = str(tensor.location)
        if not location or "\0" in location or min(tensor.offset or 0, tensor.length or 0) < 0:
            raise LoadError(f"the external data of {tensor.name!r} is misplaced. Export it again.")
        if location in allowed:
            continue
        real = Path(os.path.realpath(folder / location))
        climbs = Path(location).anchor or Path(os.path.normpath(location)).parts[:1] == ("..",)
        if climbs or not (real.is_relative_to(folder) or real.parent == blobs):
            leads = "" if climbs else f", which leads to {real}"
            raise LoadError(
                f"{tensor.name!r} has its external data at {location!r}{leads}, outside the "
                "model's folder. That could expose any of your files, so it is refused. If you "
                "trust the model, put the data itself beside it, under a relative location."
            )
        allowed.add(location)


def check_present(tensor: ir.ExternalTensor) -> None:
    """Raises unless all of the tensor's bytes are there. It reads none of them."""
    path = tensor.path
    if not os.path.isfile(path):
        raise MissingFileError(
            f"The external data file {path} is missing, and {tensor.name!r} is stored in it. "
            "Download or copy it too, into the model's folder."
        )
    if tensor.length and tensor.length < tensor.nbytes:
        raise LoadError(
            f"{tensor.name!r} is given {tensor.length:,} bytes of {path}, but its shape needs "
            f"{tensor.nbytes:,}. Export the model again."
        )
    size, end = os.path.getsize(path), (tensor.offset or 0) + tensor.nbytes
    if size < 200 and _read(path, 0, min(size, 23)) == b"version https://git-lfs":
        raise LoadError(f"The external data file {path} is a Git LFS pointer. Run `git lfs pull`.")
    if size < end:
        raise LoadError(
            f"The external data file {path} is too short: it has {size:,} bytes, and "
            f"{tensor.name!r} ends at byte {end:,}. It is truncated or belongs to another model. "
            "Download it again."
        )


def stored_bytes(tensor: ir.ExternalTensor) -> torch.Tensor:
    """The bytes of a tensor that is not empty. Writes reach neither the file nor other tensors."""
    check_present(tensor)
    start, count = tensor.offset or 0, tensor.nbytes
    if count < _MAP_FROM or start % max(tensor.dtype.bitwidth // 8, 1):
        return torch.frombuffer(_read(tensor.path, start, count), dtype=torch.uint8).clone()
    try:  # torch's mapping, unlike Python's, keeps no descriptor open
        mapped = torch.UntypedStorage.from_file(tensor.path, shared=False, nbytes=start + count)
    except RuntimeError as error:
        raise LoadError(f"The external data file {tensor.path} cannot be mapped. {error}") from None
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(mapped[start:])


def _read(path: str, start: int, count: int) -> bytearray:
    contents = bytearray(count)
    try:
        with open(path, "rb") as file:
            file.seek(start)
            file.readinto(contents)
    except OSError as error:
        raise LoadError(
            f"The external data file {path} cannot be read: {error.strerror}."
        ) from None
    return contents
