"""What a model was loaded from, so that it can be loaded again."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path
from types import MethodType

from tensorscope.loading.hub import is_hub_source
from tensorscope.loading.sources import Source


class Origin:
    """The source of one load. Every run of that model has the same one."""

    def __init__(self, source: Source, is_copy: bool = False, trust: bool = False) -> None:
        is_hub = is_hub_source(source)
        self._path, self._trust = None, trust
        if isinstance(source, str | os.PathLike) and not is_hub:
            source = self._path = Path(source).expanduser().absolute()
        self._stamp = self._path and file_stamp(self._path)
        is_weak = is_copy and not isinstance(source, MethodType)  # a copy does not keep it alive
        self._find: Callable[[], Source | None] = weakref.ref(source) if is_weak else lambda: source

    @property
    def source(self) -> Source | None:
        """None if it is a model that was copied, and has been freed since."""
        return self._find()

    @property
    def is_rewritten(self) -> bool:
        """Whether it is a file that has been written since."""
        return self._path is not None and file_stamp(self._path) not in (None, self._stamp)

    @property
    def trust(self) -> bool:
        """Trust was given to the file as it was."""
        return self._trust and not self.is_rewritten


def file_stamp(path: str | Path) -> tuple[int, int, int] | None:
    """It changes when the file is written or replaced. None if there is no such file."""
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns
