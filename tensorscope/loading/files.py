"""Opens a model file, judging its kind by its contents."""

import glob
import os
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from tensorscope.errors import LoadError, MissingFileError
from tensorscope.loading.exported import as_module, read_program
from tensorscope.loading.hub import HUB_CONFIGS
from tensorscope.loading.pt2_safety.archive import check_archive
from tensorscope.loading.pt2_safety.rules import NotAllowedError
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import shortened, suggestion

MODEL_SUFFIXES = (".bin", ".ckpt", ".onnx", ".pt", ".pt2", ".pth", ".safetensors")

_TORCH_SAVE = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # near the start of its format from before zip
_TORCH_ARCHIVES = {"constants.pkl", "archive_format", "data.pkl"}


class UntrustedFileError(LoadError):
    """A file, or an `hf:` model, was refused only for want of `trust=True`."""

    def __init__(self, path: Path | str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} {self.reason}. If you trust its source, load it with trust=True."


def is_onnx(path: Path) -> bool:
    """Whether it is an ONNX file, by its suffix if it is damaged. Raises if there is no file."""
    _check_is_file(path)
    try:
        with path.open("rb") as file:
            head = file.read(10)
    except OSError as error:
        raise LoadError(f"{path} could not be read ({error.strerror}).") from error
    if path.suffix.lower() in (".onnx", ".ort"):
        return not _zip_members(path) & _TORCH_ARCHIVES
    # An ONNX file starts with its IR version, and a safetensors file with a length, then JSON.
    return head.startswith(b"\x08") and head[8:10] != b'{"'


def is_lfs_pointer(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(32).startswith(b"version https://git-lfs")
    return False


def open_file(
    path: Path, device: torch.device, dtype: torch.dtype | None, trust: bool
) -> nn.Module:
    """Read a model that torch wrote. The caller still has to cast it, or move it to `meta`.

    Args:
        path: An exported program, a TorchScript file or a pickled module.
        device: Where its tensors go.
        dtype: The dtype that the caller will cast to, which a program may refuse.
        trust: Whether the file may run code.

    Raises:
        LoadError: The file is damaged, holds no model, or needs trust.
    """
    readable = torch.device("cpu") if device.type == "meta" else device
    try:
        members = _zip_members(path)
        if "constants.pkl" in members:
            return _open_torchscript(path, readable, trust)
        if members & {"archive_format", "serialized_exported_program.json"}:
            return as_module(_open_program(path, members, trust), device, dtype)
        if "data.pkl" not in members:
            _check_is_torch_save(path)
        return _open_pickled(path, readable, trust)
    except LoadError:
        raise
    except Exception as error:
        reason = shortened(f"{type(error).__name__}: {message_of(error)}", 300)
        raise LoadError(f"{path} could not be read. {reason}") from error


def state_dict_error(subject: object) -> LoadError:
    """The refusal of weights that were given in place of a model."""
    return LoadError(
        f"{subject} holds weights (a state dict), not a model. Build the model, call "
        "model.load_state_dict(...) and pass the model to ts.load."
    )


def _check_is_file(path: Path) -> None:
    if os.path.isdir(path):  # unlike Path's methods, these never raise
        is_pretrained = any(os.path.exists(path / x) for x in HUB_CONFIGS)
        advice = f" Load it as 'hf:{path}'." if is_pretrained else ""
        raise LoadError(f"{path} is a folder, not a model file.{advice}")
    if not os.path.exists(path):
        advice = suggestion(path.name, glob.iglob("*", root_dir=path.parent))
        if path.suffix.lower() not in MODEL_SUFFIXES and not path.is_absolute():
            advice += f" For Hugging Face, write 'hf:{path}'."
        raise MissingFileError(f"There is no file {path}.{advice}")


def _zip_members(path: Path) -> set[str]:
    """The names in the archive's one top folder."""
    if not zipfile.is_zipfile(path):
        return set()
    with zipfile.ZipFile(path) as archive:
        return {name.split("/", 1)[-1] for name in archive.namelist()}


def _check_is_torch_save(path: Path) -> None:
    with path.open("rb") as file:
        head = file.read(32)
    if not head:
        raise LoadError(f"{path} is empty.")
    if is_lfs_pointer(path):
        raise LoadError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if head.startswith(b"PK") and not zipfile.is_zipfile(path):
        raise LoadError(f"{path} is cut short or damaged. Save or download it again.")
    if head[8:10] == b'{"':  # safetensors
        raise state_dict_error(path)
    if _TORCH_SAVE not in head:
        raise LoadError(
            f"{path} is not a model file. Expected ONNX, or one written by torch.export.save, "
            "torch.jit.save or torch.save."
        )


def _open_pickled(path: Path, device: torch.device, trust: bool) -> nn.Module:
    try:
        contents = torch.load(path, map_location=device, weights_only=not trust)
    except pickle.UnpicklingError:
        if trust:
            raise
        reason = "holds pickled Python objects, which can run any code as they load"
        raise UntrustedFileError(path, reason) from None
    if isinstance(contents, nn.Module):
        return contents
    if not isinstance(contents, Mapping):
        raise LoadError(f"{path} holds a {type(contents).__name__}, not a model.")
    for key, member in contents.items():
        if isinstance(member, nn.Module):
            raise LoadError(f"{path} holds a dict. Open it with torch.load and pass its [{key!r}].")
    raise state_dict_error(path)


def _open_torchscript(path: Path, device: torch.device, trust: bool) -> nn.Module:
    if not trust:
        raise UntrustedFileError(path, "is TorchScript, whose code runs as it loads")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        script: nn.Module = torch.jit.load(path, map_location=device)
    return script


def _open_program(path: Path, members: set[str], trust: bool) -> torch.export.ExportedProgram:
    if any(name.startswith("data/aotinductor/") for name in members):
        raise LoadError(
            f"{path} holds code compiled by AOTInductor, whose ops cannot be seen. Save the "
            "program with torch.export.save."
        )
    with path.open("rb") as file:  # torch refuses a path that does not end in .pt2
        try:
            if not trust:
                check_archive(file)
        except NotAllowedError as found:
            reason = f"has {found}, which might run code or reach files"
            raise UntrustedFileError(path, reason) from None
        return read_program(file)
