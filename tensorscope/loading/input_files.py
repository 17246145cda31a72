"""Inputs that are named by their file, where there is no code to load them with."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file

from tensorscope.errors import LoadError, MissingFileError
from tensorscope.loading.arrays import with_tensors
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import counted, listed
from tensorscope.torch_compat.nesting import Arguments

INPUT_SUFFIXES = (".npy", ".npz", ".safetensors")


def is_input_file(argument: object) -> bool:
    """Whether it is a path with one of `INPUT_SUFFIXES`."""
    return isinstance(argument, str | Path) and str(argument).lower().endswith(INPUT_SUFFIXES)


def with_files_read(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """Each path is replaced by the tensors in it. Those with names become keyword arguments."""
    positional: list[Any] = []
    named = {name: _only(x) if is_input_file(x) else x for name, x in kwargs.items()}
    for argument in args:
        arrays = _read(argument) if is_input_file(argument) else {"": argument}
        for name, array in arrays.items():
            if re.fullmatch(r"(arr_\d+)?", name):  # as np.savez calls those that have no name
                positional.append(array)
            elif named.setdefault(name, array) is not array:
                raise LoadError(f"The input {name!r} is given twice: it is also in {argument}.")
    return tuple(positional), named


def _only(path: str | Path) -> Any:
    arrays = _read(path)
    if len(arrays) != 1:
        raise LoadError(
            f"{path} holds {counted(len(arrays), 'array')} ({listed(arrays)}), so it cannot be one "
            "input. Give it without a name, and each array is passed by its own."
        )
    return next(iter(arrays.values()))


def _read(path: str | Path) -> dict[str, Any]:
    file = Path(path).expanduser()
    if not file.is_file():
        raise MissingFileError(f"There is no file {path}. The folder is {Path.cwd()}.")
    problem = f"{path} is not a {file.suffix} file of numbers"
    try:
        if file.suffix.lower() == ".safetensors":
            return load_file(file)
        with file.open("rb") as stream:
            found = np.load(stream)
            arrays = {"": found} if isinstance(found, np.ndarray) else dict(found)
    except Exception as error:
        raise LoadError(f"{problem}: {message_of(error)}") from error
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):  # NumPy opens any zip file
            raise LoadError(f"{problem}: it holds {name!r}.")
    return dict(with_tensors(arrays))
