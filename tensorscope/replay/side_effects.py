"""Stops a rerun of arbitrary code before it acts on the world outside the process."""

import functools
import os
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tensorscope.errors import Refused
from tensorscope.torch_compat.native_writes import audit_native_writes
from tensorscope.torch_compat.undo import UndoStack

_WRITING = os.O_WRONLY | os.O_RDWR
# Python's audit events, with how many of the first arguments are paths that they change.
_CHANGES = dict.fromkeys(("os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"), 1)
_CHANGES |= {"os.rename": 2, "sqlite3.connect": 1}
_STARTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "os.spawn", "os.startfile")
_LEAVES = dict.fromkeys(_STARTS, "start a process")
_LEAVES |= dict.fromkeys(("socket.connect", "socket.sendto"), "use the network")


class _Allowed(threading.local):
    paths: list[Path] | None = None  # None while this thread may do anything


_allowed = _Allowed()


def refuse_side_effects(scratch: Iterable[Path], undo: UndoStack) -> None:
    """Until the stack closes, this thread may change only `scratch` and new temporary files."""
    _listen()
    audit_native_writes(undo)
    undo.callback(setattr, _allowed, "paths", _allowed.paths)
    _allowed.paths = [x.resolve() for x in (*scratch, Path(os.devnull))]


@functools.cache
def _listen() -> None:
    """An audit hook cannot be removed, so there is one, which is idle between reruns."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if (allowed := _allowed.paths) is None:
        return
    if event in _LEAVES:
        raise Refused(f"A second run would {_LEAVES[event]}.")
    if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
        allowed.append(Path(os.fsdecode(args[0])).resolve())
    elif event == "open" and args[2] & _WRITING and not os.path.isdir(args[0]):  # as tempfile does
        _require_allowed(args[0], allowed)
    elif event in _CHANGES and not _is_in_open_folder(event, args):
        for path in args[: _CHANGES[event]]:
            _require_allowed(path, allowed)


def _is_in_open_folder(event: str, args: tuple[Any, ...]) -> bool:
    """As `rmtree` removes the files of a folder that it has been allowed."""
    return event in ("os.remove", "os.rmdir") and args[1] not in (None, -1)


def _require_allowed(given: Any, allowed: list[Path]) -> None:
    if isinstance(given, int) or given == ":memory:":  # a descriptor was opened by its name first
        return
    path = Path(os.fsdecode(given)).resolve()
    if "__pycache__" not in path.parts and not any(map(path.is_relative_to, allowed)):
        raise Refused(f"A second run would change {path}.")
