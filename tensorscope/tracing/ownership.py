"""Tells the code that the user wrote from the code that they installed."""

import functools
import linecache
import os
import sys
import sysconfig
import tempfile
from importlib.metadata import Distribution
from pathlib import Path
from types import FrameType

import torch

from tensorscope.record.paths import is_in_packages

_SCRIPTS = (
    sysconfig.get_path("scripts", x) for x in (sysconfig.get_default_scheme(), f"{os.name}_user")
)
_FOLDERS = (sysconfig.get_path("stdlib"), *_SCRIPTS, torch.hub.get_dir())
_INSTALLED = ("<frozen ", *(os.path.join(x, "") for x in _FOLDERS))


@functools.lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    """Whether it came with Python or a package, or from a hub. An editable install's did not."""
    if file.startswith(_INSTALLED) or is_in_packages(file):
        return True
    path = Path(file)
    folders = (x for x in path.parents if str(x) in sys.path)  # as of `pip install --target`
    return any(path.relative_to(x).as_posix() in _files_installed_in(x) for x in folders)


def is_generated(frame: FrameType) -> bool:
    """Whether a library wrote the frame's code while the program ran."""
    file, module = frame.f_code.co_filename, frame.f_globals
    if file.startswith("<"):  # such as a dataclass's `__init__`, but no cell and no `python -c`
        return "__file__" in module and not linecache.getlines(file)
    # torch_geometric imports each layer's `propagate` from a temporary file named after it.
    return file.startswith(f"{tempfile.tempdir}{os.sep}{module.get('__name__')}_")


@functools.cache
def _files_installed_in(folder: Path) -> frozenset[str]:
    records = (Distribution.at(x).read_text("RECORD") or "" for x in folder.glob("*.dist-info"))
    return frozenset(line.partition(",")[0] for text in records for line in text.splitlines())
