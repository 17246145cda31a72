"""Goes through the members of a `.pt2` file."""

import io
import json
import pickle
import re
import warnings
import zipfile
from typing import IO, Any

import torch

from tensorscope.loading.pt2_safety.names import is_quotable
from tensorscope.loading.pt2_safety.rules import NotAllowedError
from tensorscope.loading.pt2_safety.schema import check_program, check_stored_tensors
from tensorscope.torch_compat.export_format import archive_members

_PLAIN_DATA = re.compile(
    r"archive_format|archive_version|byteorder|\.data/(version|serialization_id)"
    r"|data/weights/weight_[0-9]+|data/constants/tensor_[0-9]+|extra/.*"
)


def check_archive(file: IO[bytes]) -> None:
    """Make sure that nothing in a `.pt2` file can reach files or evaluate Python.

    Args:
        file: Open for reading. Hand this same object to torch afterwards.

    Raises:
        NotAllowedError: It names the first thing that is not known to be harmless.
    """
    with zipfile.ZipFile(file) as archive:
        if "version" in archive.namelist():  # torch falls back on its old loader if it sees this
            raise NotAllowedError("the format of torch 2.7 and before, with the member", "version")
    file.seek(0)
    names, read = archive_members(file)
    for name in names:
        if name == "models/model.json":
            check_program(json.loads(read(name).decode()))
        elif re.fullmatch(r"data/(weights|constants)/model_\1_config\.json", name):
            check_stored_tensors(json.loads(read(name).decode()))
        elif name == "data/sample_inputs/model.pt":
            _check_sample_inputs(read(name))
        elif not _PLAIN_DATA.fullmatch(name):
            raise NotAllowedError("the member", name)


def _check_sample_inputs(saved: bytes) -> None:
    """Torch first tries this very call, and unpickles without limits if it fails in any way."""
    if not saved:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            inputs = torch.load(io.BytesIO(saved), weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        if "weights_only" not in str(error):
            raise
        raise NotAllowedError("pickled objects in", "sample_inputs") from None
    _check_keys(inputs)


def _check_keys(inputs: Any) -> None:
    """Guards are written with the keys that lead to each sample input."""
    if isinstance(inputs, dict):
        if getattr(inputs, "__dict__", None):  # an attribute could stand in for a method
            raise NotAllowedError("a sample input with the attributes", list(vars(inputs)))
        for key in inputs:
            if not (isinstance(key, int) or (isinstance(key, str) and is_quotable(key))):
                raise NotAllowedError("the key", key)
        inputs = list(inputs.values())
    if isinstance(inputs, tuple | list):
        for member in inputs:
            _check_keys(member)
