"""Notices that a model's external data has been exported again since its graph was read."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from tensorscope.errors import LoadError


class _Stamp(NamedTuple):
    inode: int
    size: int
    modified: int


class DataStamps:
    """The data files as they are now. One that is yet to be downloaded has no stamp."""

    def __init__(self, tensors: Iterable[ir.TensorProtocol]) -> None:
        paths = {x.path for x in tensors if isinstance(x, ir.ExternalTensor)}
        self._stamps = {path: stamp for path in paths if (stamp := file_stamp(path))}

    def require_unchanged(self, is_mapped: bool) -> None:
        """Weights that are mapped outlive their file's replacement, but not a write to it."""
        for path, then in self._stamps.items():
            now = file_stamp(path)
            if now is not None and now != then and not (is_mapped and now.inode != then.inode):
                raise LoadError(
                    f"The external data file {path} has changed since the model was loaded, so "
                    "its weights may not fit the graph. Load the model again."
                )


def file_stamp(path: str | os.PathLike[str]) -> _Stamp | None:
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)
